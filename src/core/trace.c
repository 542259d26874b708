/*
 * This file has three parts: the writer of the file, the reader of the ring that kernels write
 * marks to, and the thread that feeds the first from the second and from the proxy's events.
 *
 * The file is a JSON array in the Trace Event Format. It is complete after every commit, so a
 * process that hangs or is killed leaves one that can be opened. Any thread may write to it.
 */
#include "core/trace.h"

#include <ccomm/device/impl/layout.h>
#include <ccomm/device/trace.h>

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <sched.h>
#include <search.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fork.h"
#include "base/json.h"
#include "base/list.h"
#include "base/random.h"
#include "base/thread.h"

#define ENDING "\n]\n"

/*
 * Times are the wall clock's, modulo this period, so that tools which hold them as doubles lose no
 * precision.
 */
#define TIME_PERIOD (UINT64_C(1) << 50)

enum {
    FORMAT_VERSION = 1,
    NOTES_TRACK = 1,
    /* No entry is as long as LONGEST_ENTRY, so the buffer never overflows. */
    BUFFER_BYTES = 256 << 10,
    LONGEST_ENTRY = 1 << 10,
    ENTRIES_PER_COMMIT = BUFFER_BYTES / LONGEST_ENTRY - 1,
};

typedef struct trace_file {
    const cc_logger_t *logger;
    uint64_t limit;
    uint64_t wall_offset;
    uint32_t process; /* Random, so that the files of many contexts and hosts can be joined. */
    char host[HOST_NAME_MAX + 1];
    char path[PATH_MAX];

    pthread_mutex_t lock;
    int fd;
    off_t end; /* The offset at which the file's last entry ends. */
    /*
     * This writes into `buffer`. A stream on the file itself would be flushed by exit(), even in a
     * forked child.
     */
    FILE *stream;
    uint32_t last_track;
    unsigned uncommitted;
    bool has_rank;
    bool has_ended;
    char buffer[BUFFER_BYTES];
} trace_file_t;

static void begin_entry(trace_file_t *file, char phase, uint32_t track, const char *name)
{
    file->uncommitted++;
    fprintf(file->stream,
            ",\n{\"ph\":\"%c\",\"pid\":%" PRIu32 ",\"tid\":%" PRIu32 ",\"name\":", phase,
            file->process, track);
    cc_json_write_text(file->stream, name);
}

/* This prints integers, because the application's locale may have a decimal comma. */
static void write_microseconds(FILE *stream, const char *key, uint64_t nanoseconds)
{
    fprintf(stream, ",\"%s\":%" PRIu64 ".%03" PRIu64, key, nanoseconds / CC_MICROSECOND,
            nanoseconds % CC_MICROSECOND);
}

static void write_event(trace_file_t *file, const cc_event_t *event)
{
    begin_entry(file, (char)event->phase, event->track, event->name);
    write_microseconds(file->stream, "ts", (event->time + file->wall_offset) % TIME_PERIOD);
    if (event->phase == CC_PHASE_SPAN)
        write_microseconds(file->stream, "dur", event->duration);
    fputs(",\"args\":{", file->stream);
    for (int i = 0; i < CC_EVENT_ARGS && event->args[i].name; i++)
        fprintf(file->stream, "%s\"%s\":%" PRIu64, i ? "," : "", event->args[i].name,
                event->args[i].value);
    fputs("}}", file->stream);
}

static void write_name(trace_file_t *file, const char *key, uint32_t track, const char *name)
{
    begin_entry(file, 'M', track, key);
    fputs(",\"args\":{\"name\":", file->stream);
    cc_json_write_text(file->stream, name);
    fputs("}}", file->stream);
}

static cc_event_t note(const char *name, const char *arg, uint64_t value)
{
    return (cc_event_t){name, CC_PHASE_INSTANT, NOTES_TRACK, cc_now(), 0, {{arg, value}}};
}

static bool write_at(int fd, const char *data, size_t bytes, off_t offset)
{
    for (size_t done = 0; done < bytes;) {
        ssize_t written = pwrite(fd, data + done, bytes - done, offset + (off_t)done);
        if (written < 0 && errno != EINTR)
            return false;
        done += written > 0 ? (size_t)written : 0;
    }
    return true;
}

static bool write_buffer(trace_file_t *file)
{
    off_t bytes = ftello(file->stream);
    fputs(ENDING, file->stream);
    fseeko(file->stream, 0, SEEK_SET);
    file->uncommitted = 0;
    if (!write_at(file->fd, file->buffer, (size_t)bytes + strlen(ENDING), file->end))
        return false;
    file->end += bytes;
    return true;
}

/* Undoes a write that was cut short. That needs no space, so it works on a full disk. */
static bool restore_ending(trace_file_t *file)
{
    return ftruncate(file->fd, file->end + (off_t)strlen(ENDING)) == 0 &&
           write_at(file->fd, ENDING, strlen(ENDING), file->end);
}

static void commit(trace_file_t *file)
{
    if (file->has_ended || file->uncommitted == 0)
        return;
    if ((uint64_t)(file->end + ftello(file->stream)) >= file->limit) {
        cc_event_t last = note("the trace ends at CCOMM_TRACE_LIMIT", "bytes", file->limit);
        write_event(file, &last);
        cc_log(file->logger, CCOMM_LOG_WARN, "%s is full: raise CCOMM_TRACE_LIMIT", file->path);
        file->has_ended = true;
    }
    if (!write_buffer(file)) {
        cc_describe_errno("the trace ends here, because %s cannot be written", file->path);
        cc_log(file->logger, CCOMM_LOG_WARN, "%s%s", ccomm_last_error(),
               restore_ending(file) ? "" : "; its last line may be cut");
        file->has_ended = true;
    }
}

static void unlock(trace_file_t *file)
{
    if (file->uncommitted >= ENTRIES_PER_COMMIT)
        commit(file);
    pthread_mutex_unlock(&file->lock);
}

static ccomm_status_t fail_to_create(const char *path)
{
    return cc_fail_errno("CCOMM_TRACE_DIR must name a folder that can be written, but creating %s "
                         "failed",
                         path);
}

/* Makes the folder that holds `path`, and any folders above it. */
static ccomm_status_t make_folder(char *path)
{
    ccomm_status_t status = CCOMM_OK;
    for (char *slash = path; status == CCOMM_OK && (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        if (access(path, F_OK) != 0 && mkdir(path, 0777) != 0 && errno != EEXIST)
            status = fail_to_create(path);
        *slash = '/';
    }
    return status;
}

static ccomm_status_t create_file(const char *folder, trace_file_t *file)
{
    for (unsigned number = 0;; number++) {
        snprintf(file->path, sizeof file->path, "%s/ccomm-%s-%d-%u.json", folder, file->host,
                 (int)getpid(), number);
        ccomm_status_t status = number == 0 ? make_folder(file->path) : CCOMM_OK;
        if (status != CCOMM_OK)
            return status;
        file->fd = open(file->path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
        if (file->fd >= 0)
            return CCOMM_OK;
        if (errno != EEXIST)
            return fail_to_create(file->path);
    }
}

static ccomm_status_t start_file(const char *folder, trace_file_t *file)
{
    ccomm_status_t status = create_file(folder, file);
    if (status != CCOMM_OK)
        return status;
    fprintf(file->stream,
            "[\n{\"ph\":\"M\",\"pid\":%" PRIu32 ",\"tid\":%d,\"name\":\"ccomm\","
            "\"args\":{\"format\":%d,\"version\":\"%s\"}}",
            file->process, NOTES_TRACK, FORMAT_VERSION, ccomm_version());
    write_name(file, "thread_name", NOTES_TRACK, "notes");
    if (write_buffer(file))
        return CCOMM_OK;
    status = fail_to_create(file->path);
    unlink(file->path);
    close(file->fd);
    return status;
}

static uint64_t wall_offset(void)
{
    /*
     * Being descheduled between the two clocks' readings would shift this file against the others,
     * so it tries again until they are close.
     */
    for (uint64_t allowed = CC_MICROSECOND;; allowed *= 2) {
        struct timespec wall;
        uint64_t before = cc_now();
        clock_gettime(CLOCK_REALTIME, &wall);
        uint64_t gap = cc_now() - before;
        if (gap <= allowed)
            return (uint64_t)wall.tv_sec * CC_SECOND + (uint64_t)wall.tv_nsec - before - gap / 2;
    }
}

static ccomm_status_t file_open(const cc_settings_t *settings, const cc_logger_t *logger,
                                trace_file_t **opened)
{
    trace_file_t *file = calloc(1, sizeof *file);
    if (!file)
        return cc_fail_no_memory("a trace");
    gethostname(file->host, sizeof file->host - 1);
    file->stream = fmemopen(file->buffer, sizeof file->buffer, "w");
    ccomm_status_t status = file->stream ? cc_random(&file->process, sizeof file->process)
                                         : cc_fail_no_memory("a trace");
    /* Viewers take a track that has its process's number for the main thread. */
    file->process = file->process >> 2 | UINT32_C(1) << 30;
    if (status == CCOMM_OK)
        status = start_file(settings->trace_dir, file);
    if (status != CCOMM_OK) {
        if (file->stream)
            fclose(file->stream);
        free(file);
        return status;
    }
    file->logger = logger;
    file->limit = settings->trace_limit;
    file->wall_offset = wall_offset();
    file->last_track = NOTES_TRACK;
    pthread_mutex_init(&file->lock, NULL);
    cc_log(logger, CCOMM_LOG_INFO, "writing a trace to %s", file->path);
    *opened = file;
    return CCOMM_OK;
}

static void file_close(trace_file_t *file)
{
    commit(file);
    fclose(file->stream);
    close(file->fd);
    pthread_mutex_destroy(&file->lock);
    free(file);
}

static uint32_t file_add_track(trace_file_t *file, const char *name)
{
    pthread_mutex_lock(&file->lock);
    uint32_t track = ++file->last_track;
    if (!file->has_ended)
        write_name(file, "thread_name", track, name);
    unlock(file);
    return track;
}

static void file_write(trace_file_t *file, const cc_event_t *event)
{
    pthread_mutex_lock(&file->lock);
    if (!file->has_ended)
        write_event(file, event);
    unlock(file);
}

static void file_note_loss(trace_file_t *file, const char *name, uint64_t count)
{
    cc_event_t event = note(name, "count", count);
    if (count > 0)
        file_write(file, &event);
}

static void file_commit(trace_file_t *file)
{
    pthread_mutex_lock(&file->lock);
    commit(file);
    pthread_mutex_unlock(&file->lock);
}

/* Reads the ring of marks, whose format is in <ccomm/device/impl/layout.h>. */
typedef struct mark_reader {
    const uint64_t *ring;
    trace_file_t *file;
    uint64_t position;
    uint64_t offset;     /* Added to the GPU's clock, it gives the host's. */
    uint64_t measured;   /* When `offset` was last estimated, or 0. */
    uint64_t next_look;  /* When to look past a slot that stays empty. */
    uint64_t seen_ahead; /* The furthest mark that the last look found. */
    uint64_t given_up;   /* Slots before this position are awaited no longer. */
    void *tracks;        /* A tsearch() tree of track_t. */
} mark_reader_t;

#define LOOK_INTERVAL (100 * CC_MILLISECOND)

enum {
    BATCH = 256,
    LOOK_AHEAD = 1024,
    LETTERS_PER_WORD = CCOMM_IMPL_MARK_LAP_SHIFT / 8,
    /* Two quartz clocks drift apart by less than one part in this. */
    DRIFT_DIVISOR = 10000,
};

CCOMM_STATIC_ASSERT(CCOMM_MARK_NAME_BYTES ==
                    (CCOMM_IMPL_MARK_WORDS - CCOMM_IMPL_MARK_NAME_WORD) * LETTERS_PER_WORD);

typedef struct mark {
    uint64_t time;
    uint32_t block;
    uint16_t thread;
    uint8_t phase;
    uint64_t value;
    char name[CCOMM_MARK_NAME_BYTES + 1];
} mark_t;

typedef struct track {
    uint64_t thread_id;
    uint64_t latest;
    uint32_t number;
} track_t;

typedef enum slot_state {
    SLOT_AWAITED,
    SLOT_READ,
    SLOT_OVERWRITTEN,
} slot_state_t;

static slot_state_t read_slot(const mark_reader_t *marks, uint64_t position, mark_t *mark)
{
    const uint64_t *slot = marks->ring + position % CCOMM_IMPL_MARK_SLOTS * CCOMM_IMPL_MARK_WORDS;
    uint64_t words[CCOMM_IMPL_MARK_WORDS];
    for (unsigned i = 0; i < CCOMM_IMPL_MARK_WORDS; i++) {
        uint64_t word = __atomic_load_n(&slot[i], __ATOMIC_RELAXED);
        uint8_t laps_ahead =
            (uint8_t)((word >> CCOMM_IMPL_MARK_LAP_SHIFT) - CCOMM_IMPL_MARK_LAP(position));
        if (laps_ahead != 0)
            return laps_ahead == UINT8_MAX && position >= marks->given_up ? SLOT_AWAITED
                                                                          : SLOT_OVERWRITTEN;
        words[i] = word & CCOMM_IMPL_MARK_PAYLOAD;
    }
    *mark = (mark_t){.time = words[0],
                     .block = (uint32_t)words[1],
                     .thread = (uint16_t)(words[1] >> 32),
                     .phase = (uint8_t)(words[1] >> 48),
                     .value = words[2] | words[3] << 32};
    for (unsigned i = 0; i < CCOMM_MARK_NAME_BYTES; i++)
        mark->name[i] = (char)(words[CCOMM_IMPL_MARK_NAME_WORD + i / LETTERS_PER_WORD] >>
                               i % LETTERS_PER_WORD * 8);
    return SLOT_READ;
}

static bool is_from_gpu(const mark_t *mark)
{
    return mark->thread != CCOMM_IMPL_MARK_CPU_THREAD;
}

/*
 * Estimates the offset between the clocks. A mark is seen after it was made, so each mark bounds
 * the offset from above. The least bound is the best, once the older ones have been loosened by as
 * much as the clocks may have drifted since.
 */
static void fit_clock(mark_reader_t *marks, uint64_t made, uint64_t seen)
{
    uint64_t loosened = marks->offset + (seen - marks->measured) / DRIFT_DIVISOR;
    bool is_better = marks->measured == 0 || (int64_t)(seen - made - loosened) < 0;
    marks->offset = is_better ? seen - made : loosened;
    marks->measured = seen;
}

static int compare_threads(const void *left, const void *right)
{
    uint64_t first = ((const track_t *)left)->thread_id;
    uint64_t second = ((const track_t *)right)->thread_id;
    return (first > second) - (first < second);
}

/* Gives the track of the thread that made the mark, or null if memory ran out. */
static track_t *find_track(mark_reader_t *marks, const mark_t *mark)
{
    track_t wanted = {.thread_id = (uint64_t)mark->thread << 32 | mark->block};
    track_t **found = (track_t **)tfind(&wanted, &marks->tracks, compare_threads);
    if (found)
        return *found;
    track_t *track = malloc(sizeof *track);
    if (!track)
        return NULL;
    *track = wanted;
    if (!tsearch(track, &marks->tracks, compare_threads)) {
        free(track);
        return NULL;
    }
    char name[48];
    if (is_from_gpu(mark))
        snprintf(name, sizeof name, "block %" PRIu32 ", thread %d", mark->block, mark->thread);
    else
        snprintf(name, sizeof name, "CPU thread %" PRIu32, mark->block);
    track->number = file_add_track(marks->file, name);
    return track;
}

static bool write_mark(mark_reader_t *marks, const mark_t *mark)
{
    track_t *track = find_track(marks, mark);
    if (!track)
        return false;
    /*
     * Times on a track rise strictly: a better offset must not put a span's end before its start,
     * and Perfetto nests events that have the same time.
     */
    uint64_t time = mark->time + (is_from_gpu(mark) ? marks->offset : 0);
    track->latest = time > track->latest ? time : track->latest + 1;
    cc_event_t event = {.name = mark->name,
                        .phase = mark->phase == CCOMM_IMPL_MARK_BEGIN ? CC_PHASE_BEGIN
                                                                      : CC_PHASE_INSTANT,
                        .track = track->number,
                        .time = track->latest};
    if (mark->phase == CCOMM_IMPL_MARK_END) {
        event.phase = CC_PHASE_END;
    } else {
        event.args[0].name = "value";
        event.args[0].value = mark->value;
    }
    file_write(marks->file, &event);
    return true;
}

/*
 * A kernel that was held up for a whole lap of the ring overwrites a later mark, which then never
 * arrives. So the reader gives up on an empty slot once a later mark has been visible from one look
 * to the next.
 */
static bool give_up_on_gaps(mark_reader_t *marks, bool is_closing)
{
    if (!is_closing && cc_now() < marks->next_look)
        return false;
    marks->next_look = cc_deadline_after(LOOK_INTERVAL);
    uint64_t seen_before = marks->seen_ahead;
    mark_t mark;
    for (uint64_t ahead = marks->position + 1; ahead <= marks->position + LOOK_AHEAD; ahead++)
        if (read_slot(marks, ahead, &mark) == SLOT_READ)
            marks->seen_ahead = ahead;
    marks->given_up = is_closing ? marks->seen_ahead : seen_before;
    return marks->given_up > marks->position;
}

/* Writes some of the marks that have arrived to the file. Returns false if there were none. */
static bool marks_drain(mark_reader_t *marks, bool is_closing)
{
    mark_t batch[BATCH];
    size_t count = 0;
    uint64_t lost = 0;
    for (slot_state_t state;
         count < BATCH && lost < CCOMM_IMPL_MARK_SLOTS &&
         (state = read_slot(marks, marks->position, &batch[count])) != SLOT_AWAITED;
         marks->position++) {
        count += state == SLOT_READ;
        lost += state == SLOT_OVERWRITTEN;
    }
    if (count == 0 && lost == 0)
        return give_up_on_gaps(marks, is_closing);

    uint64_t seen = cc_now();
    for (size_t i = 0; i < count; i++)
        if (is_from_gpu(&batch[i]))
            fit_clock(marks, batch[i].time, seen);
    for (size_t i = 0; i < count; i++)
        lost += !write_mark(marks, &batch[i]);
    file_note_loss(marks->file, "marks lost", lost);
    return true;
}

#define COMMIT_INTERVAL (10 * CC_MILLISECOND)
#define IDLE_SLEEP CC_MILLISECOND
#define EXIT_TIMEOUT CC_SECOND

enum {
    EVENT_SLOTS = 1 << 17,
    /* These are few, because a mark that is seen late tells little about the GPU's clock. */
    EVENTS_PER_TURN = 16,
    MARK_RING_BYTES = sizeof(uint64_t) * CCOMM_IMPL_MARK_WORDS * CCOMM_IMPL_MARK_SLOTS,
};

struct cc_trace {
    trace_file_t *file;
    cc_device_t *device;
    pthread_t thread;
    atomic_bool stopping;
    atomic_bool has_stopped;
    cc_list_t node; /* It is among the open traces until its thread is joined. */

    pthread_mutex_t marks_lock; /* Guards the setting of the next four. */
    cc_buffer_t *mark_ring;
    cc_buffer_t *mark_head;
    mark_reader_t marks;
    atomic_bool takes_marks;

    /*
     * The proxy's ring. Its events lie between its two counters, to keep those on different cache
     * lines.
     */
    _Atomic uint64_t tail;
    cc_event_t events[EVENT_SLOTS];
    _Atomic uint64_t head;
    _Atomic uint64_t lost;
};

static pthread_mutex_t open_traces_lock = PTHREAD_MUTEX_INITIALIZER;
static cc_list_t open_traces = {&open_traces, &open_traces};

/* The child has none of the traces' threads, so it must not wait for them when it exits. */
CC_IN_FORKED_CHILD(disown_traces)
{
    cc_fork_reset_lock(&open_traces_lock);
    cc_list_init(&open_traces);
}

bool cc_trace_record(cc_trace_t *trace, const cc_event_t *event)
{
    uint64_t head = atomic_load_explicit(&trace->head, memory_order_relaxed);
    if (head - atomic_load_explicit(&trace->tail, memory_order_acquire) == EVENT_SLOTS) {
        atomic_fetch_add_explicit(&trace->lost, 1, memory_order_relaxed);
        return false;
    }
    trace->events[head % EVENT_SLOTS] = *event;
    atomic_store_explicit(&trace->head, head + 1, memory_order_release);
    return true;
}

static bool drain(cc_trace_t *trace, bool is_closing)
{
    uint64_t tail = atomic_load_explicit(&trace->tail, memory_order_relaxed);
    uint64_t count = atomic_load_explicit(&trace->head, memory_order_acquire) - tail;
    count = count < EVENTS_PER_TURN ? count : EVENTS_PER_TURN;
    for (uint64_t i = 0; i < count; i++)
        file_write(trace->file, &trace->events[(tail + i) % EVENT_SLOTS]);
    if (count > 0)
        atomic_store_explicit(&trace->tail, tail + count, memory_order_release);
    return (atomic_load(&trace->takes_marks) && marks_drain(&trace->marks, is_closing)) ||
           count > 0;
}

static void commit_trace(cc_trace_t *trace)
{
    file_note_loss(trace->file, "port events lost", atomic_exchange(&trace->lost, 0));
    file_commit(trace->file);
}

static void *run(void *argument)
{
    cc_trace_t *trace = argument;
    bool on_gpu = cc_device_info(trace->device)->kind != CCOMM_DEVICE_CPU;
    uint64_t next_commit = 0;
    while (!atomic_load(&trace->stopping)) {
        bool worked = drain(trace, false);
        if (cc_now() >= next_commit) {
            commit_trace(trace);
            next_commit = cc_deadline_after(COMMIT_INTERVAL);
        }
        /*
         * Only the moment at which a GPU's mark arrives relates the GPU's clock to the host's, so
         * the thread must not sleep while it takes such marks.
         */
        if (!worked && on_gpu && atomic_load(&trace->takes_marks))
            sched_yield();
        else if (!worked)
            cc_sleep(IDLE_SLEEP);
    }
    /* This loop is bounded, since a kernel may still be making marks. */
    for (int turn = 0; turn < EVENT_SLOTS / EVENTS_PER_TURN && drain(trace, true); turn++)
        continue;
    commit_trace(trace);
    atomic_store(&trace->has_stopped, true);
    return NULL;
}

/*
 * A program that meets an error often exits and destroys nothing, and its last events matter most.
 * No wait here is unbounded, since exit() may have been called under any lock.
 */
__attribute__((destructor)) static void finish_open_traces(void)
{
    if (pthread_mutex_trylock(&open_traces_lock) != 0)
        return;
    uint64_t deadline = cc_deadline_after(EXIT_TIMEOUT);
    CC_LIST_EACH (node, &open_traces)
        atomic_store(&CC_CONTAINER(node, cc_trace_t, node)->stopping, true);
    CC_LIST_EACH (node, &open_traces) {
        cc_trace_t *trace = CC_CONTAINER(node, cc_trace_t, node);
        while (!atomic_load(&trace->has_stopped) && cc_now() < deadline)
            cc_sleep(IDLE_SLEEP);
        if (atomic_load(&trace->has_stopped)) {
            pthread_join(trace->thread, NULL);
            cc_list_remove(node);
        }
    }
    pthread_mutex_unlock(&open_traces_lock);
}

ccomm_status_t cc_trace_open(const cc_settings_t *settings, const cc_logger_t *logger,
                             cc_device_t *device, cc_trace_t **opened)
{
    *opened = NULL;
    if (!settings->trace_dir[0])
        return CCOMM_OK;
    cc_trace_t *trace = calloc(1, sizeof *trace);
    if (!trace)
        return cc_fail_no_memory("a trace");
    trace->device = device;
    ccomm_status_t status = file_open(settings, logger, &trace->file);
    if (status != CCOMM_OK)
        goto free_trace;
    status = cc_thread_start("ccomm-trace", run, trace, &trace->thread);
    if (status != CCOMM_OK)
        goto close_file;
    pthread_mutex_init(&trace->marks_lock, NULL);
    pthread_mutex_lock(&open_traces_lock);
    cc_list_append(&open_traces, &trace->node);
    pthread_mutex_unlock(&open_traces_lock);
    *opened = trace;
    return CCOMM_OK;

close_file:
    file_close(trace->file);
free_trace:
    free(trace);
    return status;
}

void cc_trace_close(cc_trace_t *trace)
{
    if (!trace)
        return;
    pthread_mutex_lock(&open_traces_lock);
    bool is_joined = cc_list_empty(&trace->node);
    cc_list_remove(&trace->node);
    pthread_mutex_unlock(&open_traces_lock);
    atomic_store(&trace->stopping, true);
    if (!is_joined)
        pthread_join(trace->thread, NULL);
    tdestroy(trace->marks.tracks, free);
    if (trace->mark_ring)
        cc_buffer_retire(trace->mark_ring);
    if (trace->mark_head)
        cc_buffer_retire(trace->mark_head);
    file_close(trace->file);
    pthread_mutex_destroy(&trace->marks_lock);
    free(trace);
}

ccomm_status_t cc_trace_take_marks(cc_trace_t *trace, ccomm_trace_t *handle)
{
    ccomm_status_t status = CCOMM_OK;
    pthread_mutex_lock(&trace->marks_lock);
    if (!trace->mark_ring)
        status =
            cc_buffer_alloc(trace->device, MARK_RING_BYTES, CCOMM_MEMORY_HOST, &trace->mark_ring);
    if (status == CCOMM_OK && !trace->mark_head)
        status = cc_buffer_alloc(trace->device, sizeof(uint64_t), CCOMM_MEMORY_DEVICE,
                                 &trace->mark_head);
    if (status == CCOMM_OK && !atomic_load(&trace->takes_marks)) {
        trace->marks = (mark_reader_t){.ring = (void *)trace->mark_ring->host, .file = trace->file};
        atomic_store(&trace->takes_marks, true);
    }
    if (status == CCOMM_OK)
        *handle =
            (ccomm_trace_t){(void *)trace->mark_ring->address, (void *)trace->mark_head->address};
    pthread_mutex_unlock(&trace->marks_lock);
    return status;
}

void cc_trace_name_rank(cc_trace_t *trace, int rank)
{
    trace_file_t *file = trace->file;
    char name[HOST_NAME_MAX + 32];
    snprintf(name, sizeof name, "rank %d on %s", rank, file->host);
    pthread_mutex_lock(&file->lock);
    if (!file->has_ended && !file->has_rank)
        write_name(file, "process_name", NOTES_TRACK, name);
    file->has_rank = true;
    unlock(file);
}

uint32_t cc_trace_add_track(cc_trace_t *trace, const char *name)
{
    return file_add_track(trace->file, name);
}
