/*
 * Each channel has a queue of immediate operations, which run in order. A launch is one or more
 * jobs, of which the last writes a report. No job blocks. One that cannot finish says so and is
 * launched again, so a stalled channel holds up no other, and leaves no kernel spinning.
 *
 * The driver can block a launch for as long as a kernel runs, and that kernel may be waiting for
 * the operation. So an operation starts as early as its kind allows:
 *
 *   - On a port whose peer only the proxy reaches, it needs no kernel. Its batch goes to the proxy.
 *   - One that needs neither the peer nor the proxy is launched ahead: at once and whole, without
 *     waiting for the reports of those before it. If one of those fails, its poison stops the rest.
 *   - Any other, such as a wait, is launched in its turn, and holds back those behind it.
 *
 * The first part of this file advances one queue, and the second is the thread that advances them
 * all. That thread is not the proxy, which must go on serving ports while a launch blocks.
 */
#include "channels/host/engine.h"

#include <ccomm/device.h>

#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "base/thread.h"
#include "core/errors.h"

/* The thread yields for YIELD_FOR after its last progress, and then sleeps between sweeps. */
#define YIELD_FOR CC_MILLISECOND
#define LONGEST_SLEEP (250 * CC_MICROSECOND)

enum {
    SLEEP_DIVISOR = 32
};

/* How long a job may spin on a GPU when it first stalls: about the cost of launching it again. */
#define FIRST_SPIN (20 * CC_MICROSECOND)
#define LONGEST_RETRY (250 * CC_MICROSECOND)
#define INSPECTION_INTERVAL (5 * CC_MILLISECOND)
/* A launch that takes longer than this is blocked, so its caller stops waiting for it. */
#define START_PATIENCE (100 * CC_MILLISECOND)

enum {
    /* This bounds one channel's turn, and so keeps the driver's launch queue from filling. */
    PAGES_PER_TURN = 16 * CC_JOB_PAGES,
    /* A stalled job is launched again after this fraction of the stall so far. */
    RETRY_DIVISOR = 16,
};

enum {
    MAX_LAUNCHES_IN_TURN = 32,
    /* The driver's launch queue has room for these. A CPU runs a job at once, so gets one turn. */
    GPU_JOBS_AHEAD = 256,
    CPU_JOBS_AHEAD = PAGES_PER_TURN / CC_JOB_PAGES + 2,
    REPORTS = MAX_LAUNCHES_IN_TURN + GPU_JOBS_AHEAD,
};

/* What all queues of a context share in order to launch jobs. */
typedef struct cc_launch_pool {
    const cc_launcher_t *launcher;
    cc_stream_t *stream; /* Null on the CPU. */
    bool has_tried_thread;
    cc_failure_t unusable; /* Why the engine's thread cannot launch anything. */
    cc_buffer_t *reports;
    uint16_t free_slots[REPORTS]; /* A stack of the reports that are not in use. */
    uint32_t free_count;
    uint32_t launches_in_turn;
    size_t jobs_ahead;
    uint64_t serial;
    cc_job_t job;
} cc_launch_pool_t;

typedef struct cc_inflight_launch {
    struct cc_entry *entry; /* Null if nothing is in flight. */
    uint32_t slot;          /* The index of its report. */
    uint64_t serial;
    uint64_t since;
    size_t copied;     /* Its mapped pages, which the report does not count. */
    size_t jobs_ahead; /* 0 if it was launched in its turn. */
} cc_inflight_launch_t;

/* An operation in a queue. */
typedef struct cc_entry {
    cc_list_t node;
    struct cc_op_queue *queue;
    cc_host_op_t operation;
    uint64_t number;
    size_t done;            /* How many of its pages or requests are done. */
    ccomm_status_t status;  /* CCOMM_PENDING until the device has done its part. */
    bool awaits_port;       /* It ends only once the port has completed its requests. */
    uint64_t position;      /* What the port's completions must then reach. */
    cc_host_batch_t *batch; /* Null if it needs a kernel. */
    bool may_go_ahead;
    bool has_started;           /* Its batch is with the proxy, or it was launched ahead. */
    cc_inflight_launch_t ahead; /* That launch, until it is the entry's turn. */
    ccomm_page_t pages[];
} cc_entry_t;

typedef struct cc_op_queue {
    cc_set_t *set;
    int index;

    /* The last operation that no longer holds back the start of the next. */
    atomic_uint_least64_t started;

    /* The engine's lock guards these three. */
    uint64_t issued;
    uint64_t last_slow;  /* The last operation whose start or end nobody should wait for. */
    uint64_t busy_since; /* When an operation was last issued with none outstanding. */

    /*
     * While a driver call blocks the engine's thread, a thread that reads a ticket may find that
     * the deadline has passed. It then fails the operations from this number on with `overdue`,
     * under the engine's lock.
     */
    atomic_uint_least64_t first_overdue;
    cc_failure_t overdue;

    /*
     * Tickets read these. Numbers start from 1, and `failure` is valid once `first_failed` is set.
     */
    atomic_uint_least64_t finished;
    atomic_uint_least64_t first_failed;
    cc_failure_t failure;

    /* The engine's thread owns the rest. */
    cc_list_t node;
    cc_list_t entries;
    cc_entry_t *next;      /* The first entry that the device has not done, or null. */
    cc_entry_t *unstarted; /* The first that holds back the start of the next, or null. */
    cc_inflight_launch_t inflight;
    uint64_t stalled_since; /* When `next` first stalled, or 0. */
    uint64_t retry_at;
    uint64_t completed; /* The port's progress at `completed_at`. */
    uint64_t completed_at;
    uint64_t inspect_at;
    uint64_t cancelled_since; /* Since when a close or an abort has been waiting, or 0. */
} cc_op_queue_t;

static const ccomm_impl_host_state_t *host_state_of(const cc_op_queue_t *queue)
{
    return &queue->set->states.host[queue->index];
}

static cc_entry_t *entry_at(cc_op_queue_t *queue, cc_list_t *node)
{
    return node == &queue->entries ? NULL : CC_CONTAINER(node, cc_entry_t, node);
}

static cc_entry_t *front_of(cc_op_queue_t *queue)
{
    return entry_at(queue, queue->entries.next);
}

static void *stream_of(const cc_launch_pool_t *pool)
{
    return pool->stream ? cc_stream_handle(pool->stream) : NULL;
}

static void queue_append(cc_op_queue_t *queue, cc_entry_t *entry)
{
    if (cc_list_empty(&queue->entries)) {
        queue->cancelled_since = 0;
        queue->inspect_at = cc_now() + INSPECTION_INTERVAL;
    }
    cc_list_append(&queue->entries, &entry->node);
    if (!queue->next)
        queue->next = entry;
    if (!queue->unstarted)
        queue->unstarted = entry;
}

/* Gives the status with which a stall that began at `since` must end, or CCOMM_OK. */
static ccomm_status_t stall_status(const cc_op_queue_t *queue, bool on_peer, uint64_t since,
                                   uint64_t now)
{
    const ccomm_impl_host_state_t *host_state = host_state_of(queue);
    /* Acquire: the last try must see what the peer sent before it left. */
    uint64_t stop = ccomm_impl_load_acquire(on_peer ? &host_state->stop : &host_state->port_stop);
    if (stop != CCOMM_OK)
        return (ccomm_status_t)stop;
    bool late = now - since >= ccomm_impl_load_relaxed(&host_state->timeout_ns);
    return late ? CCOMM_ERR_TIMEOUT : CCOMM_OK;
}

/* Fails the front entry and all after it, with this thread's error text. */
static void fail_all(cc_op_queue_t *queue, ccomm_status_t status)
{
    if (atomic_load(&queue->first_failed))
        return;
    /*
     * No ticket can be read after the set is closed, so the close must report the loss. An aborted
     * wait is no loss, since closing is meant to end waits.
     */
    if (status == CCOMM_ERR_ABORTED && front_of(queue)->operation.call.opcode != CC_OP_WAIT &&
        cc_handle_is_closing(queue->set->handle))
        atomic_store(&queue->set->has_dropped_work, true);
    cc_failure_keep(&queue->failure, status);
    atomic_store(&queue->first_failed, front_of(queue)->number);
}

static const cc_report_t *report_of(const cc_inflight_launch_t *launch,
                                    const cc_launch_pool_t *pool)
{
    return (const cc_report_t *)(void *)pool->reports->host + launch->slot;
}

static bool has_reported(const cc_inflight_launch_t *launch, const cc_launch_pool_t *pool)
{
    return ccomm_impl_load_acquire(&report_of(launch, pool)->serial) == launch->serial;
}

static void end_launch(cc_inflight_launch_t *launch, cc_launch_pool_t *pool)
{
    pool->free_slots[pool->free_count++] = (uint16_t)launch->slot;
    pool->launches_in_turn -= launch->jobs_ahead == 0;
    pool->jobs_ahead -= launch->jobs_ahead;
    launch->entry = NULL;
}

/*
 * Stops waiting for a launch, if there is one. The stream runs in order, so a report that comes
 * late cannot overwrite that of the slot's next user.
 */
static void drop_launch(cc_inflight_launch_t *launch, cc_launch_pool_t *pool, cc_usage_t usage)
{
    if (!launch->entry)
        return;
    if (pool->launcher->on_gpu && !has_reported(launch, pool))
        cc_host_op_add_usage(&launch->entry->operation, usage);
    end_launch(launch, pool);
}

static ccomm_status_t alloc_reports(cc_launch_pool_t *pool)
{
    for (; pool->free_count < REPORTS; pool->free_count++)
        pool->free_slots[pool->free_count] = (uint16_t)pool->free_count;
    return cc_buffer_alloc(pool->launcher->device, REPORTS * sizeof(cc_report_t), CCOMM_MEMORY_HOST,
                           &pool->reports);
}

/* The thread first enters the driver here, so batches alone never make it wait for the driver. */
static ccomm_status_t prepare_to_launch(cc_launch_pool_t *pool)
{
    ccomm_status_t status = cc_failure_raise(&pool->launcher->unavailable);
    if (status != CCOMM_OK || pool->has_tried_thread)
        return status == CCOMM_OK ? cc_failure_raise(&pool->unusable) : status;
    pool->has_tried_thread = true;
    status = cc_device_bind_thread(pool->launcher->device);
    if (status == CCOMM_OK && !pool->reports)
        status = alloc_reports(pool);
    cc_failure_keep(&pool->unusable, status);
    return status;
}

static void drop_batch(cc_entry_t *entry)
{
    if (entry->batch && entry->has_started)
        cc_batch_release(entry->batch, CC_BATCH_ABANDONED);
    else
        free(entry->batch);
    entry->batch = NULL;
}

/* Fails the queue without waiting for the device's reports. */
static void abandon(cc_op_queue_t *queue, cc_launch_pool_t *pool, ccomm_status_t status)
{
    const cc_host_op_t *front = &front_of(queue)->operation;
    const cc_usage_t usage = CC_KERNELS_PENDING | CC_TRANSFERS_PENDING;
    fail_all(queue, status);
    drop_launch(&queue->inflight, pool, usage);
    CC_LIST_EACH (node, &queue->entries) {
        cc_entry_t *entry = CC_CONTAINER(node, cc_entry_t, node);
        drop_launch(&entry->ahead, pool, usage);
        /* This comes before the launch below, which may block. */
        drop_batch(entry);
    }
    if (cc_handle_is_closing(front->call.set) || pool->launcher->unavailable.status != CCOMM_OK)
        return;
    /* This launch has no report, so it is worth trying even after a failure here. */
    prepare_to_launch(pool);
    /* The channel is poisoned, or a kernel's later signal could vouch for pages that never went. */
    if (pool->launcher->on_gpu)
        queue->set->usage |= CC_KERNELS_PENDING;
    cc_host_op_job(front, &pool->job);
    pool->job.opcode = CC_OP_POISON;
    pool->job.give_up = status;
    cc_launch_step(pool->launcher, &pool->job, stream_of(pool));
}

/*
 * Launches the pool's job with a report, for which a slot must be free. The caller has filled in
 * the launch's entry and counts.
 */
static ccomm_status_t launch_with_report(cc_launch_pool_t *pool, cc_inflight_launch_t *launch)
{
    launch->slot = pool->free_slots[--pool->free_count];
    launch->serial = pool->job.serial = ++pool->serial;
    launch->since = cc_now();
    pool->launches_in_turn += launch->jobs_ahead == 0;
    pool->jobs_ahead += launch->jobs_ahead;
    pool->job.report = (cc_report_t *)(void *)pool->reports->address + launch->slot;
    return cc_launch_step(pool->launcher, &pool->job, stream_of(pool));
}

/* Launches the copies of up to `most` of the entry's pages, and prepares the job that ends them. */
static ccomm_status_t launch_copies(cc_launch_pool_t *pool, cc_entry_t *entry, size_t most,
                                    size_t *copied)
{
    size_t left = entry->operation.call.count - entry->done;
    *copied = left < most ? left : most;
    ccomm_status_t status = cc_launch_copies(pool->launcher, &pool->job, entry->pages + entry->done,
                                             *copied, stream_of(pool));
    if (status != CCOMM_OK)
        cc_host_op_add_usage(&entry->operation, CC_KERNELS_PENDING | CC_TRANSFERS_PENDING);
    pool->job.opcode = CC_OP_FLUSH;
    return status;
}

static void prepare_step(cc_entry_t *entry, cc_job_t *job)
{
    const cc_call_t *call = &entry->operation.call;
    bool is_last = call->count <= entry->done + CC_JOB_PAGES;
    if (entry->operation.local)
        cc_job_take_pages(job, entry->pages + entry->done, call->count - entry->done);
    else
        job->count -= (uint32_t)entry->done;
    /* Only the flush is left of a signal that has been posted. */
    if (entry->done > 0)
        job->peer_inbox = NULL;
    entry->awaits_port =
        is_last && call->opcode != CC_OP_WAIT && job->channel.kind == CCOMM_CHANNEL_PORT;
    job->then_flush = entry->awaits_port;
}

/* Launches an entry's next part in its turn, or with `jobs_ahead` all of it now. */
static ccomm_status_t launch_entry(cc_op_queue_t *queue, cc_launch_pool_t *pool, cc_entry_t *entry,
                                   size_t jobs_ahead)
{
    /* The peer may have closed its region while the entry waited, and no proxy will check that. */
    const cc_memory_t *remote = entry->operation.remote;
    ccomm_status_t status = remote && remote->comm ? cc_memory_check_alive(remote) : CCOMM_OK;
    if (status != CCOMM_OK)
        return status;
    cc_job_t *job = &pool->job;
    size_t copied = 0;
    cc_host_op_job(&entry->operation, job);
    if (cc_host_op_is_mapped_copy(&entry->operation)) {
        status = launch_copies(pool, entry, jobs_ahead ? SIZE_MAX : PAGES_PER_TURN, &copied);
        if (status != CCOMM_OK)
            return status;
    } else {
        prepare_step(entry, job);
    }
    if (queue->stalled_since && !jobs_ahead) {
        uint64_t now = cc_now();
        job->give_up = stall_status(queue, job->opcode == CC_OP_WAIT, queue->stalled_since, now);
        job->waited_ns = now - queue->stalled_since;
    } else if (pool->launcher->on_gpu) {
        job->spin_ns = FIRST_SPIN;
    }
    cc_inflight_launch_t *launch = jobs_ahead ? &entry->ahead : &queue->inflight;
    *launch = (cc_inflight_launch_t){entry, .copied = copied, .jobs_ahead = jobs_ahead};
    entry->may_go_ahead = false;
    return launch_with_report(pool, launch);
}

/* A list has a job before its copies, and one after them. */
static size_t count_jobs(const cc_host_op_t *operation)
{
    return operation->local ? (operation->call.count + CC_JOB_PAGES - 1) / CC_JOB_PAGES + 2 : 1;
}

static size_t most_jobs_ahead(const cc_launcher_t *launcher)
{
    return launcher->on_gpu ? GPU_JOBS_AHEAD : CPU_JOBS_AHEAD;
}

/* Only the thread that has seen `started` reach the entry's predecessor may call this. */
static void start_batch(cc_entry_t *entry)
{
    cc_op_queue_t *queue = entry->queue;
    entry->has_started = true;
    cc_batch_submit(&queue->set->ports->ports[queue->index].batches, entry->batch);
    atomic_store(&queue->started, entry->number);
}

/* Starts the entries that need not wait for their turn. */
static ccomm_status_t start_entries(cc_op_queue_t *queue, cc_launch_pool_t *pool)
{
    for (cc_entry_t *entry; (entry = queue->unstarted);
         queue->unstarted = entry_at(queue, entry->node.next)) {
        if (entry->batch) {
            if (!entry->has_started)
                start_batch(entry);
            continue;
        }
        size_t jobs = count_jobs(&entry->operation);
        if (entry->may_go_ahead && pool->jobs_ahead + jobs <= most_jobs_ahead(pool->launcher)) {
            ccomm_status_t status = prepare_to_launch(pool);
            if (status == CCOMM_OK)
                status = launch_entry(queue, pool, entry, jobs);
            if (status != CCOMM_OK)
                return status;
            entry->has_started = true;
        } else if (entry->status != CCOMM_OK || entry->awaits_port) {
            break;
        }
        atomic_store(&queue->started, entry->number);
    }
    return CCOMM_OK;
}

static bool has_completed(const cc_op_queue_t *queue, const cc_entry_t *entry)
{
    if (entry->batch)
        return atomic_load(&entry->batch->state) == CC_BATCH_FINISHED;
    return !entry->awaits_port ||
           ccomm_impl_reached(ccomm_impl_load_acquire(&host_state_of(queue)->completed),
                              entry->position);
}

/*
 * The device has done its part of the front entry. This gives the reason to stop waiting for the
 * port to complete it, or CCOMM_OK.
 */
static ccomm_status_t check_port_stall(cc_op_queue_t *queue, const cc_entry_t *front, uint64_t now)
{
    const ccomm_impl_host_state_t *host_state = host_state_of(queue);
    size_t taken = front->batch ? atomic_load(&front->batch->taken) : 0;
    uint64_t completed = ccomm_impl_load_relaxed(&host_state->completed) + taken;
    if (completed != queue->completed) {
        queue->completed = completed;
        queue->completed_at = now;
    }
    ccomm_status_t status = stall_status(queue, false, queue->completed_at, now);
    /* The proxy takes nothing more of a batch once the channel is poisoned. */
    if (status == CCOMM_OK && front->batch && (taken == 0 || taken < front->batch->count))
        status = (ccomm_status_t)ccomm_impl_load_relaxed(&host_state->poison);
    return status == CCOMM_OK || has_completed(queue, front) ? CCOMM_OK : status;
}

/* Has a job fail the channel, so that kernels and the communicator learn of it too. */
static ccomm_status_t launch_failure(cc_op_queue_t *queue, cc_launch_pool_t *pool,
                                     ccomm_status_t status)
{
    cc_entry_t *front = front_of(queue);
    if (prepare_to_launch(pool) != CCOMM_OK)
        return status == CCOMM_ERR_TIMEOUT
                   ? cc_fail(status,
                             "rank %d's proxy did not finish an operation in time: check "
                             "that the peer runs, or raise CCOMM_TIMEOUT",
                             queue->set->comm->rank)
                   : cc_fail_on_channel(queue->set, queue->index, status);
    cc_host_op_job(&front->operation, &pool->job);
    pool->job.opcode = CC_OP_FAIL_FLUSH;
    pool->job.value =
        front->batch ? ccomm_impl_load_relaxed(&host_state_of(queue)->tail) + 1 : front->position;
    pool->job.give_up = status;
    queue->inflight = (cc_inflight_launch_t){.entry = front};
    return launch_with_report(pool, &queue->inflight);
}

static void pass_turn(cc_op_queue_t *queue, uint64_t now)
{
    if (queue->next == front_of(queue))
        queue->completed_at = now;
    queue->next = entry_at(queue, queue->next->node.next);
}

static bool may_launch_next(cc_op_queue_t *queue, uint64_t now)
{
    const cc_entry_t *next = queue->next;
    return next && next->status == CCOMM_PENDING && !next->batch && now >= queue->retry_at &&
           (next == front_of(queue) || !cc_host_op_bypasses_port(&next->operation));
}

/* Gives the turn to the next entry. Nothing of the queue's may be in flight. */
static ccomm_status_t take_turn(cc_op_queue_t *queue, cc_launch_pool_t *pool, uint64_t now)
{
    while (queue->next && queue->next->batch && queue->next->has_started) {
        queue->next->status = CCOMM_OK;
        pass_turn(queue, now);
    }
    if (queue->next && queue->next->ahead.entry) {
        queue->inflight = queue->next->ahead;
        queue->inflight.since = now;
        queue->next->ahead.entry = NULL;
        return CCOMM_OK;
    }
    if (pool->launches_in_turn == MAX_LAUNCHES_IN_TURN)
        return CCOMM_OK;
    cc_entry_t *front = front_of(queue);
    ccomm_status_t status =
        front->status == CCOMM_OK ? check_port_stall(queue, front, now) : CCOMM_OK;
    if (status != CCOMM_OK)
        return launch_failure(queue, pool, status);
    if (!may_launch_next(queue, now))
        return CCOMM_OK;
    status = prepare_to_launch(pool);
    return status == CCOMM_OK ? launch_entry(queue, pool, queue->next, 0) : status;
}

static void note_stall(cc_op_queue_t *queue, uint64_t now)
{
    if (!queue->stalled_since)
        queue->stalled_since = now;
    uint64_t pause = (now - queue->stalled_since) / RETRY_DIVISOR;
    queue->retry_at = now + (pause < LONGEST_RETRY ? pause : LONGEST_RETRY);
}

/* Takes the report of the launch in flight, if it has come. Returns whether there was progress. */
static bool collect(cc_op_queue_t *queue, cc_launch_pool_t *pool)
{
    cc_entry_t *entry = queue->inflight.entry;
    if (!entry || !has_reported(&queue->inflight, pool))
        return false;
    const cc_report_t *report = report_of(&queue->inflight, pool);
    end_launch(&queue->inflight, pool);
    ccomm_status_t status = (ccomm_status_t)report->status;
    if (status == CCOMM_PENDING && report->done == 0) {
        note_stall(queue, cc_now());
        return false;
    }
    queue->stalled_since = queue->retry_at = 0;
    entry->done += report->done + queue->inflight.copied;
    if (status == CCOMM_OK && entry->done < entry->operation.call.count)
        return true;
    entry->status = status;
    entry->position = report->position;
    if (status == CCOMM_OK)
        pass_turn(queue, cc_now());
    return true;
}

/* Moves the entries that have ended to `ended`. An entry stays while its launch is in flight. */
static bool complete_entries(cc_op_queue_t *queue, cc_launch_pool_t *pool, cc_list_t *ended)
{
    bool any = false;
    for (cc_entry_t *entry; (entry = front_of(queue)) && entry != queue->inflight.entry;
         any = true) {
        if (!atomic_load(&queue->first_failed)) {
            if (entry->status == CCOMM_PENDING ||
                (entry->status == CCOMM_OK && !has_completed(queue, entry)))
                break;
            if (entry->status != CCOMM_OK)
                fail_all(queue, cc_fail_on_channel(queue->set, queue->index, entry->status));
        }
        if (entry == queue->next)
            queue->next = NULL;
        if (entry == queue->unstarted) {
            queue->unstarted = entry_at(queue, entry->node.next);
            if (!atomic_load(&queue->first_failed) && !entry->has_started)
                atomic_store(&queue->started, entry->number);
        }
        /* The channel is poisoned if a launch is left here, so that launch will move nothing. */
        drop_launch(&entry->ahead, pool, CC_KERNELS_PENDING);
        drop_batch(entry);
        cc_list_append(ended, cc_list_take(&queue->entries));
        queue->completed_at = cc_now();
        atomic_store(&queue->finished, entry->number);
    }
    return any;
}

static bool is_cancelled(cc_op_queue_t *queue)
{
    CC_LIST_EACH (node, &queue->entries)
        if (cc_host_op_blocks_close(&CC_CONTAINER(node, cc_entry_t, node)->operation))
            return true;
    return ccomm_impl_load_relaxed(&host_state_of(queue)->stop) == CCOMM_ERR_ABORTED;
}

static ccomm_status_t inspect_inflight(const cc_op_queue_t *queue, const cc_launch_pool_t *pool,
                                       uint64_t now)
{
    uint64_t age = now - queue->inflight.since;
    ccomm_status_t status = cc_stream_test(pool->stream);
    if (status != CCOMM_OK && status != CCOMM_PENDING)
        return status;
    /* The report is read after the stream, because it may have come since collect() looked. */
    if (age < CC_CLOSE_GRACE || has_reported(&queue->inflight, pool))
        return CCOMM_OK;
    /*
     * Nothing is left that could write the report, so there is no point in waiting for a timeout.
     */
    if (status == CCOMM_OK)
        return cc_fail(CCOMM_ERR_DEVICE,
                       "the GPU's stream has ended, but rank %d's operation left no result: look "
                       "for a fault of the GPU or its driver in `dmesg`",
                       queue->set->comm->rank);
    status = stall_status(queue, false, queue->inflight.since + CC_CLOSE_GRACE, now);
    if (status == CCOMM_OK)
        return CCOMM_OK;
    return cc_fail(status,
                   "the GPU did not run rank %d's operation in %s: leave room beside kernels that "
                   "wait for it, and raise CUDA_DEVICE_MAX_CONNECTIONS",
                   queue->set->comm->rank, cc_duration_text(age).text);
}

/* Looks for those reasons to give up that no job would report. */
static ccomm_status_t inspect(cc_op_queue_t *queue, const cc_launch_pool_t *pool, uint64_t now)
{
    if (atomic_load(&queue->first_overdue))
        return cc_failure_raise(&queue->overdue);
    if (now >= queue->inspect_at) {
        queue->inspect_at = now + INSPECTION_INTERVAL;
        uint64_t since = queue->cancelled_since ? queue->cancelled_since : now;
        queue->cancelled_since = is_cancelled(queue) ? since : 0;
        ccomm_status_t status =
            queue->inflight.entry && pool->stream ? inspect_inflight(queue, pool, now) : CCOMM_OK;
        if (status != CCOMM_OK)
            return status;
    }
    if (!queue->cancelled_since)
        return CCOMM_OK;
    /* Transfers get some time to finish. A wait gets none, since its signal may never come. */
    bool only_waits = !queue->inflight.entry && queue->stalled_since &&
                      front_of(queue)->operation.call.opcode == CC_OP_WAIT &&
                      cc_handle_is_closing(queue->set->handle);
    if (only_waits || now - queue->cancelled_since >= CC_CLOSE_GRACE)
        return cc_fail_on_channel(queue->set, queue->index, CCOMM_ERR_ABORTED);
    return CCOMM_OK;
}

/*
 * Advances a queue that is not empty, and moves the entries that have ended to `ended`. Closing the
 * last of those can let another thread free the queue. Returns whether there was progress.
 */
static bool queue_advance(cc_op_queue_t *queue, cc_launch_pool_t *pool, cc_list_t *ended)
{
    bool worked = collect(queue, pool);
    worked |= complete_entries(queue, pool, ended);
    if (cc_list_empty(&queue->entries))
        return worked;

    uint64_t now = cc_now();
    ccomm_status_t status = inspect(queue, pool, now);
    if (status == CCOMM_OK)
        status = start_entries(queue, pool);
    if (status == CCOMM_OK && !queue->inflight.entry)
        status = take_turn(queue, pool, now);
    if (status != CCOMM_OK)
        abandon(queue, pool, status);
    worked |= collect(queue, pool);
    return complete_entries(queue, pool, ended) || worked;
}

typedef struct engine {
    cc_service_t service;
    cc_launcher_t launcher;

    pthread_mutex_t lock;
    pthread_cond_t woken;
    cc_list_t submitted;
    bool stopping;
    bool has_thread;
    pthread_t thread;
    uint64_t working_since; /* When the thread left the lock to call the driver, or 0. */

    /* Only the thread touches the rest. */
    /* The queues that have entries. The one that launched longest ago is first. */
    cc_list_t queues;
    cc_launch_pool_t pool;
} engine_t;

static engine_t *engine_of(const cc_context_t *context)
{
    return CC_CONTAINER(context->service, engine_t, service);
}

static void take_submitted(engine_t *engine)
{
    for (cc_list_t *node; (node = cc_list_take(&engine->submitted));) {
        cc_entry_t *entry = CC_CONTAINER(node, cc_entry_t, node);
        if (cc_list_empty(&entry->queue->entries))
            cc_list_append(&engine->queues, &entry->queue->node);
        queue_append(entry->queue, entry);
    }
}

static void move_all(cc_list_t *to, cc_list_t *from)
{
    for (cc_list_t *node; (node = cc_list_take(from));)
        cc_list_append(to, node);
}

static bool sweep(engine_t *engine)
{
    cc_list_t served;
    cc_list_t ended;
    cc_list_init(&served);
    cc_list_init(&ended);
    bool worked = false;
    CC_LIST_EACH (node, &engine->queues) {
        cc_op_queue_t *queue = CC_CONTAINER(node, cc_op_queue_t, node);
        uint64_t serial = engine->pool.serial;
        worked |= queue_advance(queue, &engine->pool, &ended);
        if (cc_list_empty(&queue->entries)) {
            cc_list_remove(node);
        } else if (engine->pool.serial != serial) {
            cc_list_remove(node);
            cc_list_append(&served, node);
        }
    }
    move_all(&engine->queues, &served);

    for (cc_list_t *node; (node = cc_list_take(&ended));) {
        cc_entry_t *entry = CC_CONTAINER(node, cc_entry_t, node);
        cc_host_op_close(&entry->operation);
        free(entry);
    }
    return worked;
}

/* The caller holds the engine's lock. */
static void idle_sleep(engine_t *engine, uint64_t quiet)
{
    uint64_t length = quiet / SLEEP_DIVISOR < LONGEST_SLEEP ? quiet / SLEEP_DIVISOR : LONGEST_SLEEP;
    cc_cond_wait_until(&engine->woken, &engine->lock,
                       cc_list_empty(&engine->queues) ? CCOMM_NEVER : cc_now() + length);
}

static void *run(void *argument)
{
    engine_t *engine = argument;
    uint64_t quiet_since = cc_now();
    pthread_mutex_lock(&engine->lock);
    while (!engine->stopping) {
        engine->working_since = 0;
        if (!cc_list_empty(&engine->submitted))
            quiet_since = cc_now();
        else if (cc_now() - quiet_since > YIELD_FOR)
            idle_sleep(engine, cc_now() - quiet_since);
        take_submitted(engine);
        engine->working_since = cc_now();
        pthread_mutex_unlock(&engine->lock);
        if (sweep(engine))
            quiet_since = cc_now();
        else
            sched_yield();
        pthread_mutex_lock(&engine->lock);
    }
    pthread_mutex_unlock(&engine->lock);
    return NULL;
}

static ccomm_status_t start_thread(engine_t *engine)
{
    engine->working_since = cc_now();
    ccomm_status_t status = cc_thread_start("ccomm-host-ops", run, engine, &engine->thread);
    engine->has_thread = status == CCOMM_OK;
    return status;
}

/* Every operation uses the context's handle, so none is left by now. */
static void engine_close(cc_service_t *service)
{
    engine_t *engine = CC_CONTAINER(service, engine_t, service);
    if (engine->has_thread) {
        pthread_mutex_lock(&engine->lock);
        engine->stopping = true;
        pthread_cond_signal(&engine->woken);
        pthread_mutex_unlock(&engine->lock);
        pthread_join(engine->thread, NULL);
    }
    cc_buffer_retire(engine->pool.reports);
    pthread_cond_destroy(&engine->woken);
    pthread_mutex_destroy(&engine->lock);
    free(engine);
}

static ccomm_status_t engine_open(cc_context_t *context, cc_service_t **service)
{
    engine_t *engine = calloc(1, sizeof *engine);
    if (!engine)
        return cc_fail_no_memory("host-issued operations");
    engine->pool.launcher = &engine->launcher;
    ccomm_status_t status = cc_launcher_init(&engine->launcher, context->device);
    /* Pinning can take longer than a first operation's caller waits for its launch. */
    if (status == CCOMM_OK && engine->launcher.on_gpu &&
        engine->launcher.unavailable.status == CCOMM_OK)
        status = alloc_reports(&engine->pool);
    if (status != CCOMM_OK) {
        free(engine);
        return status;
    }
    engine->service.close = engine_close;
    engine->pool.stream = context->stream;
    pthread_mutex_init(&engine->lock, NULL);
    cc_cond_init(&engine->woken);
    cc_list_init(&engine->submitted);
    cc_list_init(&engine->queues);
    *service = &engine->service;
    return CCOMM_OK;
}

ccomm_status_t cc_engine_prepare(cc_context_t *context)
{
    pthread_mutex_lock(&context->service_lock);
    ccomm_status_t status = context->service ? CCOMM_OK : engine_open(context, &context->service);
    pthread_mutex_unlock(&context->service_lock);
    return status;
}

ccomm_status_t cc_engine_launcher(const cc_context_t *context, const cc_launcher_t **launcher)
{
    *launcher = &engine_of(context)->launcher;
    return cc_failure_raise(&(*launcher)->unavailable);
}

static cc_op_queue_t *find_queue(const cc_set_t *set, int index)
{
    return set->queues ? set->queues[index] : NULL;
}

static ccomm_status_t open_queue(cc_set_t *set, int index)
{
    if (!set->queues)
        set->queues = calloc((size_t)set->config.count, sizeof(cc_op_queue_t *));
    cc_op_queue_t *queue = set->queues ? calloc(1, sizeof *queue) : NULL;
    if (!queue)
        return cc_fail_no_memory("a channel's queue");
    queue->set = set;
    queue->index = index;
    cc_list_init(&queue->entries);
    set->queues[index] = queue;
    return CCOMM_OK;
}

/*
 * Gives the failure that operation `number` inherits from an earlier one, or has itself, or
 * CCOMM_OK. The caller holds the engine's lock.
 */
static ccomm_status_t failure_of(cc_op_queue_t *queue, uint64_t number)
{
    uint64_t first_overdue = atomic_load(&queue->first_overdue);
    if (first_overdue && number >= first_overdue)
        return cc_failure_raise(&queue->overdue);
    uint64_t first_failed = atomic_load(&queue->first_failed);
    return first_failed && number >= first_failed ? cc_failure_raise(&queue->failure) : CCOMM_OK;
}

/* The caller holds the engine's lock. */
static ccomm_status_t enqueue(engine_t *engine, cc_entry_t *entry, uint64_t *number)
{
    cc_set_t *set = entry->operation.set;
    int index = entry->operation.call.index;
    ccomm_status_t status = engine->has_thread ? CCOMM_OK : start_thread(engine);
    if (status == CCOMM_OK && !find_queue(set, index))
        status = open_queue(set, index);
    if (status != CCOMM_OK)
        return status;
    entry->queue = set->queues[index];
    status = failure_of(entry->queue, entry->queue->issued + 1);
    if (status != CCOMM_OK)
        return status;
    if (atomic_load(&entry->queue->finished) == entry->queue->issued)
        entry->queue->busy_since = cc_now();
    *number = entry->number = ++entry->queue->issued;
    if (!entry->may_go_ahead)
        entry->queue->last_slow = entry->number;
    /* The engine's thread may be blocked in the driver, so a batch does not wait for it. */
    if (entry->batch && atomic_load(&entry->queue->started) == entry->number - 1)
        start_batch(entry);
    cc_list_append(&engine->submitted, &entry->node);
    pthread_cond_signal(&engine->woken);
    return CCOMM_OK;
}

/*
 * A signal or a flush on a busy port has to wait for the proxy. An operation that bypasses such a
 * port is behind a flush by now.
 */
static bool may_go_ahead(const cc_host_op_t *operation, const cc_launcher_t *launcher)
{
    const cc_set_t *set = operation->set;
    if (operation->call.opcode == CC_OP_WAIT || count_jobs(operation) > most_jobs_ahead(launcher))
        return false;
    if (!cc_set_is_port(set))
        return true;
    return operation->remote ? cc_host_op_bypasses_port(operation)
                             : cc_port_is_idle(set->ports, (uint32_t)operation->call.index);
}

/* Gives null if memory ran out. */
static cc_entry_t *make_entry(const cc_host_op_t *operation, const cc_launcher_t *launcher)
{
    bool is_batched = cc_host_op_is_batched(operation);
    size_t bytes = is_batched ? 0 : operation->call.count * sizeof(ccomm_page_t);
    cc_entry_t *entry = malloc(sizeof *entry + bytes);
    if (!entry)
        return NULL;
    *entry = (cc_entry_t){.operation = *operation,
                          .status = CCOMM_PENDING,
                          .batch = is_batched ? cc_host_op_make_batch(operation) : NULL,
                          .may_go_ahead = !is_batched && may_go_ahead(operation, launcher)};
    if (is_batched && !entry->batch) {
        free(entry);
        return NULL;
    }
    if (bytes != 0)
        memcpy(entry->pages, operation->call.pages, bytes);
    entry->operation.call.pages = entry->pages;
    return entry;
}

static ccomm_status_t submit(const cc_host_op_t *operation, uint64_t *number)
{
    engine_t *engine = engine_of(operation->set->comm->context);
    ccomm_status_t status = cc_host_op_is_batched(operation)
                                ? CCOMM_OK
                                : cc_failure_raise(&engine->launcher.unavailable);
    if (status != CCOMM_OK)
        return status;
    cc_entry_t *entry = make_entry(operation, &engine->launcher);
    if (!entry)
        return cc_fail_no_memory("an operation and its pages");

    pthread_mutex_lock(&engine->lock);
    status = enqueue(engine, entry, number);
    pthread_mutex_unlock(&engine->lock);
    if (status != CCOMM_OK) {
        free(entry->batch);
        free(entry);
    }
    return status;
}

ccomm_status_t cc_engine_submit(const cc_host_op_t *operation, uint64_t *number)
{
    ccomm_status_t status = submit(operation, number);
    if (status != CCOMM_OK)
        cc_host_op_close(operation);
    return status;
}

void cc_engine_await_start(cc_set_t *set, int index, uint64_t number)
{
    engine_t *engine = engine_of(set->comm->context);
    if (!engine->launcher.on_gpu)
        return;
    uint64_t since = cc_now();
    pthread_mutex_lock(&engine->lock);
    cc_op_queue_t *queue = set->queues[index];
    bool is_held_back = queue->last_slow > atomic_load(&queue->started);
    uint64_t blocked_since = engine->working_since;
    pthread_mutex_unlock(&engine->lock);
    if (is_held_back || (blocked_since && blocked_since + START_PATIENCE < since))
        return;

    while (atomic_load(&queue->started) < number && !atomic_load(&queue->first_failed)) {
        uint64_t waited = cc_now() - since;
        if (waited >= START_PATIENCE) {
            pthread_mutex_lock(&engine->lock);
            queue->last_slow = queue->issued;
            pthread_mutex_unlock(&engine->lock);
            return;
        }
        ccomm_impl_cpu_idle(waited);
    }
}

/*
 * The engine's thread enforces every deadline, which it cannot do while a driver call blocks it.
 * This gives the reason to stop waiting for it then, or CCOMM_OK. On a CPU rank a long turn of the
 * thread is only a long copy, so only an abort counts. The caller holds the engine's lock.
 */
static ccomm_status_t check_thread(const engine_t *engine, const cc_op_queue_t *queue)
{
    if (!engine->working_since)
        return CCOMM_OK;
    uint64_t since =
        engine->working_since > queue->busy_since ? engine->working_since : queue->busy_since;
    uint64_t blocked = cc_now() - since;
    if (blocked < 2 * CC_CLOSE_GRACE)
        return CCOMM_OK;
    const ccomm_impl_host_state_t *host_state = &queue->set->states.host[queue->index];
    int rank = queue->set->comm->rank;
    if (ccomm_impl_load_relaxed(&host_state->stop) == CCOMM_ERR_ABORTED)
        return cc_fail(CCOMM_ERR_ABORTED, "rank %d aborted its communicator during the operation",
                       rank);
    if (!engine->launcher.on_gpu || blocked < ccomm_impl_load_relaxed(&host_state->timeout_ns))
        return CCOMM_OK;
    return cc_fail(CCOMM_ERR_TIMEOUT,
                   "the GPU's driver has blocked the launch of rank %d's operation for %s: free no "
                   "memory and load no kernel while a kernel waits for an operation of the host's",
                   rank, cc_duration_text(blocked).text);
}

/*
 * The caller holds the engine's lock, so that no thread sees an operation succeed which another has
 * seen to be overdue.
 */
static ccomm_status_t find_result(const engine_t *engine, cc_op_queue_t *queue, uint64_t number)
{
    uint64_t finished = atomic_load(&queue->finished);
    if (number <= finished || atomic_load(&queue->first_overdue))
        return failure_of(queue, number);
    ccomm_status_t status = check_thread(engine, queue);
    if (status == CCOMM_OK)
        return CCOMM_PENDING;
    cc_failure_keep(&queue->overdue, status);
    atomic_store(&queue->first_overdue, finished + 1);
    return status;
}

ccomm_status_t cc_engine_result(cc_set_t *set, int index, uint64_t number)
{
    engine_t *engine = engine_of(set->comm->context);
    pthread_mutex_lock(&engine->lock);
    cc_op_queue_t *queue = index >= 0 && index < set->config.count ? find_queue(set, index) : NULL;
    ccomm_status_t status =
        queue && number != 0 && number <= queue->issued
            ? find_result(engine, queue, number)
            : cc_fail(CCOMM_ERR_INVALID, "the ticket is not one that a ccomm_host_ call gave");
    pthread_mutex_unlock(&engine->lock);
    return status;
}

void cc_engine_free_queues(cc_set_t *set)
{
    for (int i = 0; set->queues && i < set->config.count; i++)
        free(set->queues[i]);
    free(set->queues);
}
