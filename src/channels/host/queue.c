#include "channels/host/queue.h"

#include <ccomm/device.h>

#include "core/errors.h"

/* What a job may spin on a GPU when it first stalls: about the cost of sending it again. */
#define FIRST_SPIN (20 * CC_MICROSECOND)
#define LONGEST_RETRY (250 * CC_MICROSECOND)
#define INSPECTION_INTERVAL (5 * CC_MILLISECOND)

enum {
    /* Bounds one channel's turn, and so keeps the driver's launch queue from filling. */
    PAGES_PER_TURN = 16 * CC_JOB_PAGES,
    /* A stalled job is sent again after this part of the stall so far. */
    RETRY_DIVISOR = 16,
};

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

void cc_op_queue_append(cc_op_queue_t *queue, cc_entry_t *entry)
{
    if (cc_list_empty(&queue->entries)) {
        queue->cancelled_since = 0;
        queue->inspect_at = cc_now() + INSPECTION_INTERVAL;
    }
    cc_list_append(&queue->entries, &entry->node);
    if (!queue->next)
        queue->next = entry;
}

/* Why a stall that began at `since` must end, or CCOMM_OK. */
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
    /* No ticket can be read after the close, so the close must tell. Ending a wait is its job. */
    if (status == CCOMM_ERR_ABORTED && front_of(queue)->operation.call.opcode != CC_OP_WAIT &&
        cc_handle_is_closing(queue->set->handle))
        atomic_store(&queue->set->has_dropped_work, true);
    cc_failure_keep(&queue->failure, status);
    atomic_store(&queue->first_failed, front_of(queue)->number);
}

static void end_inflight(cc_op_queue_t *queue, cc_launch_pool_t *pool)
{
    pool->taken &= ~(UINT32_C(1) << queue->inflight.slot);
    queue->inflight.entry = NULL;
}

/*
 * Gives up without the device's word. The stream runs in order, so a report that comes late cannot
 * overwrite that of the slot's next user.
 */
static void abandon(cc_op_queue_t *queue, cc_launch_pool_t *pool, ccomm_status_t status)
{
    const cc_host_op_t *front = &front_of(queue)->operation;
    bool on_gpu = pool->launcher->on_gpu;
    fail_all(queue, status);
    if (queue->inflight.entry) {
        if (on_gpu)
            cc_host_op_add_usage(&queue->inflight.entry->operation,
                                 CC_KERNELS_PENDING | CC_TRANSFERS_PENDING);
        end_inflight(queue, pool);
    }
    if (cc_handle_is_closing(front->call.set))
        return;
    /* Or a kernel's signal could vouch for pages that never went. */
    if (on_gpu)
        queue->set->usage |= CC_KERNELS_PENDING;
    cc_host_op_job(front, &pool->job);
    pool->job.opcode = CC_OP_POISON;
    pool->job.give_up = status;
    cc_launch_step(pool->launcher, &pool->job, stream_of(pool));
}

/* Launches the runway's job as the last of a flight, for which a slot is free. */
static ccomm_status_t launch_with_report(cc_op_queue_t *queue, cc_launch_pool_t *pool,
                                         cc_entry_t *entry, size_t copied)
{
    uint32_t slot = (uint32_t)__builtin_ctz(~pool->taken);
    pool->taken |= UINT32_C(1) << slot;
    pool->job.report = &pool->device_reports[slot];
    pool->job.serial = ++pool->serial;
    queue->inflight = (cc_inflight_launch_t){entry, slot, pool->serial, cc_now(), copied};
    return cc_launch_step(pool->launcher, &pool->job, stream_of(pool));
}

static ccomm_status_t launch_copies(cc_op_queue_t *queue, cc_launch_pool_t *pool, cc_entry_t *entry)
{
    size_t left = entry->operation.call.count - entry->done;
    size_t count = left < PAGES_PER_TURN ? left : PAGES_PER_TURN;
    ccomm_status_t status = cc_launch_copies(pool->launcher, &pool->job, entry->pages + entry->done,
                                             count, stream_of(pool));
    if (status != CCOMM_OK) {
        cc_host_op_add_usage(&entry->operation, CC_KERNELS_PENDING | CC_TRANSFERS_PENDING);
        return status;
    }
    pool->job.opcode = CC_OP_FLUSH;
    return launch_with_report(queue, pool, entry, count);
}

static ccomm_status_t launch_next(cc_op_queue_t *queue, cc_launch_pool_t *pool, uint64_t now)
{
    cc_entry_t *entry = queue->next;
    const cc_call_t *call = &entry->operation.call;
    cc_job_t *job = &pool->job;
    cc_host_op_job(&entry->operation, job);
    if (cc_host_op_is_mapped_copy(&entry->operation))
        return launch_copies(queue, pool, entry);

    bool waits = call->opcode == CC_OP_WAIT;
    bool is_last = call->count <= entry->done + CC_JOB_PAGES;
    if (entry->operation.local)
        cc_job_take_pages(job, entry->pages + entry->done, call->count - entry->done);
    else
        job->count -= (uint32_t)entry->done;
    entry->awaits_port = is_last && !waits && job->channel.kind == CCOMM_CHANNEL_PORT;
    job->then_flush = entry->awaits_port;
    if (queue->stalled_since) {
        job->give_up = stall_status(queue, waits, queue->stalled_since, now);
        job->waited_ns = now - queue->stalled_since;
    } else if (pool->launcher->on_gpu) {
        job->spin_ns = FIRST_SPIN;
    }
    return launch_with_report(queue, pool, entry, 0);
}

static bool has_completed(const cc_op_queue_t *queue, const cc_entry_t *entry)
{
    return !entry->awaits_port ||
           ccomm_impl_reached(ccomm_impl_load_acquire(&host_state_of(queue)->completed),
                              entry->position);
}

/* Why the front entry, which the device has done, must stop waiting for the port, or CCOMM_OK. */
static ccomm_status_t check_port_stall(cc_op_queue_t *queue, const cc_entry_t *front, uint64_t now)
{
    uint64_t completed = ccomm_impl_load_relaxed(&host_state_of(queue)->completed);
    if (completed != queue->completed) {
        queue->completed = completed;
        queue->completed_at = now;
    }
    ccomm_status_t status = stall_status(queue, false, queue->completed_at, now);
    return status == CCOMM_OK || has_completed(queue, front) ? CCOMM_OK : status;
}

static bool may_launch_next(cc_op_queue_t *queue, uint64_t now)
{
    const cc_entry_t *next = queue->next;
    return next && next->status == CCOMM_PENDING && now >= queue->retry_at &&
           (next == front_of(queue) || !cc_host_op_bypasses_port(&next->operation));
}

static ccomm_status_t launch_work(cc_op_queue_t *queue, cc_launch_pool_t *pool, uint64_t now)
{
    cc_entry_t *front = front_of(queue);
    ccomm_status_t status =
        front->status == CCOMM_OK ? check_port_stall(queue, front, now) : CCOMM_OK;
    if (status == CCOMM_OK)
        return may_launch_next(queue, now) ? launch_next(queue, pool, now) : CCOMM_OK;
    cc_host_op_job(&front->operation, &pool->job);
    pool->job.opcode = CC_OP_FAIL_FLUSH;
    pool->job.value = front->position;
    pool->job.give_up = status;
    return launch_with_report(queue, pool, front, 0);
}

static void note_stall(cc_op_queue_t *queue, uint64_t now)
{
    if (!queue->stalled_since)
        queue->stalled_since = now;
    uint64_t pause = (now - queue->stalled_since) / RETRY_DIVISOR;
    queue->retry_at = now + (pause < LONGEST_RETRY ? pause : LONGEST_RETRY);
}

static bool has_reported(const cc_op_queue_t *queue, const cc_launch_pool_t *pool)
{
    const cc_report_t *report = &pool->reports[queue->inflight.slot];
    return ccomm_impl_load_acquire(&report->serial) == queue->inflight.serial;
}

/* Takes the flight's report, if it has come. Tells whether the flight achieved anything. */
static bool collect(cc_op_queue_t *queue, cc_launch_pool_t *pool)
{
    cc_entry_t *entry = queue->inflight.entry;
    const cc_report_t *report = &pool->reports[queue->inflight.slot];
    if (!entry || !has_reported(queue, pool))
        return false;
    end_inflight(queue, pool);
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
    if (status == CCOMM_OK) {
        queue->next = entry_at(queue, entry->node.next);
        if (entry == front_of(queue))
            queue->completed_at = cc_now();
    }
    return true;
}

/* An entry stays while a flight names it. */
static bool complete_entries(cc_op_queue_t *queue, cc_list_t *ended)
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
    if (age < CC_CLOSE_GRACE || has_reported(queue, pool))
        return CCOMM_OK;
    /* Nothing is left that could write the report, so no timeout is worth waiting for. */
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

/* Looks for the reasons to give up that no job would report. */
static ccomm_status_t inspect(cc_op_queue_t *queue, const cc_launch_pool_t *pool, uint64_t now)
{
    if (pool->unbound.status != CCOMM_OK)
        return cc_failure_raise(&pool->unbound);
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
    /* Transfers get some time to finish, but a signal may never come. */
    bool only_waits = !queue->inflight.entry && queue->stalled_since &&
                      front_of(queue)->operation.call.opcode == CC_OP_WAIT &&
                      cc_handle_is_closing(queue->set->handle);
    if (only_waits || now - queue->cancelled_since >= CC_CLOSE_GRACE)
        return cc_fail_on_channel(queue->set, queue->index, CCOMM_ERR_ABORTED);
    return CCOMM_OK;
}

bool cc_op_queue_advance(cc_op_queue_t *queue, cc_launch_pool_t *pool, cc_list_t *ended)
{
    bool worked = collect(queue, pool);
    worked |= complete_entries(queue, ended);
    if (cc_list_empty(&queue->entries))
        return worked;

    uint64_t now = cc_now();
    ccomm_status_t status = inspect(queue, pool, now);
    if (status == CCOMM_OK && !queue->inflight.entry && pool->taken != UINT32_MAX)
        status = launch_work(queue, pool, now);
    if (status != CCOMM_OK)
        abandon(queue, pool, status);
    worked |= collect(queue, pool);
    return complete_entries(queue, ended) || worked;
}
