#include "core/trace/trace.h"

#include <ccomm/device/impl/layout.h>

#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/fork.h"
#include "base/list.h"
#include "base/thread.h"
#include "core/trace/marks.h"

#define COMMIT_INTERVAL (10 * CC_MILLISECOND)
#define IDLE_SLEEP CC_MILLISECOND
#define EXIT_TIMEOUT CC_SECOND

enum {
    EVENT_SLOTS = 1 << 17,
    EVENTS_PER_TURN =
        16, /* Few, because a mark that is seen late tells little of the GPU's clock. */
    MARK_RING_BYTES = sizeof(uint64_t) * CCOMM_IMPL_MARK_WORDS * CCOMM_IMPL_MARK_SLOTS,
};

struct cc_trace {
    cc_trace_file_t *file;
    cc_device_t *device;
    pthread_t thread;
    atomic_bool stopping;
    atomic_bool has_stopped;
    cc_list_t node; /* Among the open traces, until its thread is joined. */

    pthread_mutex_t marks_lock; /* Guards the setting of the next four. */
    cc_buffer_t *mark_ring;
    cc_buffer_t *mark_head;
    cc_marks_t marks;
    atomic_bool takes_marks;

    /* The events lie between the two ends' counters, to keep those on different cache lines. */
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
        cc_trace_file_write(trace->file, &trace->events[(tail + i) % EVENT_SLOTS]);
    if (count > 0)
        atomic_store_explicit(&trace->tail, tail + count, memory_order_release);
    return (atomic_load(&trace->takes_marks) && cc_marks_drain(&trace->marks, is_closing)) ||
           count > 0;
}

static void commit(cc_trace_t *trace)
{
    cc_trace_file_note_loss(trace->file, "port events lost", atomic_exchange(&trace->lost, 0));
    cc_trace_file_commit(trace->file);
}

static void *run(void *argument)
{
    cc_trace_t *trace = argument;
    bool on_gpu = cc_device_info(trace->device)->kind != CCOMM_DEVICE_CPU;
    uint64_t next_commit = 0;
    while (!atomic_load(&trace->stopping)) {
        bool worked = drain(trace, false);
        if (cc_now() >= next_commit) {
            commit(trace);
            next_commit = cc_deadline_after(COMMIT_INTERVAL);
        }
        /* The moment at which a GPU's mark arrives is all that relates its clock to the host's. */
        if (!worked && on_gpu && atomic_load(&trace->takes_marks))
            sched_yield();
        else if (!worked)
            cc_sleep(IDLE_SLEEP);
    }
    /* Bounded, since a kernel may still be making marks. */
    for (int turn = 0; turn < EVENT_SLOTS / EVENTS_PER_TURN && drain(trace, true); turn++)
        continue;
    commit(trace);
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
    ccomm_status_t status = cc_trace_file_open(settings, logger, &trace->file);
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
    cc_trace_file_close(trace->file);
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
    cc_marks_finish(&trace->marks);
    if (trace->mark_ring)
        cc_buffer_retire(trace->mark_ring);
    if (trace->mark_head)
        cc_buffer_retire(trace->mark_head);
    cc_trace_file_close(trace->file);
    pthread_mutex_destroy(&trace->marks_lock);
    free(trace);
}

cc_trace_file_t *cc_trace_file(cc_trace_t *trace)
{
    return trace->file;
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
        trace->marks = (cc_marks_t){.ring = (void *)trace->mark_ring->host, .file = trace->file};
        atomic_store(&trace->takes_marks, true);
    }
    if (status == CCOMM_OK)
        *handle =
            (ccomm_trace_t){(void *)trace->mark_ring->address, (void *)trace->mark_head->address};
    pthread_mutex_unlock(&trace->marks_lock);
    return status;
}
