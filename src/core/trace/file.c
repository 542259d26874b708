#include "core/trace/file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/json.h"
#include "base/random.h"

#define ENDING "\n]\n"

/* Times are the wall clock's, modulo this, so that tools which hold them as doubles lose nothing.
 */
#define TIME_PERIOD (UINT64_C(1) << 50)

enum {
    FORMAT_VERSION = 1,
    NOTES_TRACK = 1,
    /* No entry is as long as the second, so the buffer never overflows. */
    BUFFER_BYTES = 256 << 10,
    LONGEST_ENTRY = 1 << 10,
    ENTRIES_PER_COMMIT = BUFFER_BYTES / LONGEST_ENTRY - 1,
};

struct cc_trace_file {
    const cc_logger_t *logger;
    uint64_t limit;
    uint64_t wall_offset;
    uint32_t process; /* Random, so that the files of many contexts and hosts can be joined. */
    char host[HOST_NAME_MAX + 1];
    char path[PATH_MAX];

    pthread_mutex_t lock;
    int fd;
    off_t end; /* Of the last entry in the file. */
    /* Into `buffer`. One into the file would be flushed by exit(), also in a forked child. */
    FILE *stream;
    uint32_t last_track;
    unsigned uncommitted;
    bool has_rank;
    bool has_ended;
    char buffer[BUFFER_BYTES];
};

static void begin_entry(cc_trace_file_t *file, char phase, uint32_t track, const char *name)
{
    file->uncommitted++;
    fprintf(file->stream,
            ",\n{\"ph\":\"%c\",\"pid\":%" PRIu32 ",\"tid\":%" PRIu32 ",\"name\":", phase,
            file->process, track);
    cc_json_write_text(file->stream, name);
}

/* By integers, because the application's locale may have a decimal comma. */
static void write_microseconds(FILE *stream, const char *key, uint64_t nanoseconds)
{
    fprintf(stream, ",\"%s\":%" PRIu64 ".%03" PRIu64, key, nanoseconds / CC_MICROSECOND,
            nanoseconds % CC_MICROSECOND);
}

static void write_event(cc_trace_file_t *file, const cc_event_t *event)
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

static void write_name(cc_trace_file_t *file, const char *key, uint32_t track, const char *name)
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

static bool write_buffer(cc_trace_file_t *file)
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

/* Takes back a write that was cut short. That needs no room, so it works on a full disk. */
static bool restore_ending(cc_trace_file_t *file)
{
    return ftruncate(file->fd, file->end + (off_t)strlen(ENDING)) == 0 &&
           write_at(file->fd, ENDING, strlen(ENDING), file->end);
}

static void commit(cc_trace_file_t *file)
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

static void unlock(cc_trace_file_t *file)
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

/* With its parents. */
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

static ccomm_status_t create_file(const char *folder, cc_trace_file_t *file)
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

static ccomm_status_t start_file(const char *folder, cc_trace_file_t *file)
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
    /* Being descheduled between the two readings would shift this file against the others. */
    for (uint64_t allowed = CC_MICROSECOND;; allowed *= 2) {
        struct timespec wall;
        uint64_t before = cc_now();
        clock_gettime(CLOCK_REALTIME, &wall);
        uint64_t gap = cc_now() - before;
        if (gap <= allowed)
            return (uint64_t)wall.tv_sec * CC_SECOND + (uint64_t)wall.tv_nsec - before - gap / 2;
    }
}

ccomm_status_t cc_trace_file_open(const cc_settings_t *settings, const cc_logger_t *logger,
                                  cc_trace_file_t **opened)
{
    cc_trace_file_t *file = calloc(1, sizeof *file);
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

void cc_trace_file_close(cc_trace_file_t *file)
{
    commit(file);
    fclose(file->stream);
    close(file->fd);
    pthread_mutex_destroy(&file->lock);
    free(file);
}

void cc_trace_file_name_rank(cc_trace_file_t *file, int rank)
{
    char name[HOST_NAME_MAX + 32];
    snprintf(name, sizeof name, "rank %d on %s", rank, file->host);
    pthread_mutex_lock(&file->lock);
    if (!file->has_ended && !file->has_rank)
        write_name(file, "process_name", NOTES_TRACK, name);
    file->has_rank = true;
    unlock(file);
}

uint32_t cc_trace_file_add_track(cc_trace_file_t *file, const char *name)
{
    pthread_mutex_lock(&file->lock);
    uint32_t track = ++file->last_track;
    if (!file->has_ended)
        write_name(file, "thread_name", track, name);
    unlock(file);
    return track;
}

void cc_trace_file_write(cc_trace_file_t *file, const cc_event_t *event)
{
    pthread_mutex_lock(&file->lock);
    if (!file->has_ended)
        write_event(file, event);
    unlock(file);
}

void cc_trace_file_note_loss(cc_trace_file_t *file, const char *name, uint64_t count)
{
    cc_event_t event = note(name, "count", count);
    if (count > 0)
        cc_trace_file_write(file, &event);
}

void cc_trace_file_commit(cc_trace_file_t *file)
{
    pthread_mutex_lock(&file->lock);
    commit(file);
    pthread_mutex_unlock(&file->lock);
}
