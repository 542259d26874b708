#include "channels/host/queue.h"

#include <ccomm/device.h>

#include "core/errors.h"

/* What a job may spin on a GPU when it first stalls: about the cost of sending it again. */
#define PATIENCE (20 * CC_MICROSECOND)
#define LONGEST_RETRY (250 * CC_MICROSECOND)
#define INSPECTION_INTERVAL (5 * CC_MILLISECOND)

enum {
    /* Bounds one channel's turn, and so keeps the driver's launch queue from filling. */
    FLIGHT_PAGES = 16 * CC_JOB_PAGES,
    /* A stalled job is sent again after this part of the stall so far. */
    RETRY_DIVISOR = 16,
};

static const ccomm_impl_host_state_t *monitor_of(const cc_queue_t *queue)
{
    return &queue->set->watch.monitors[queue->index];
}

static cc_entry_t *entry_at(cc_queue_t *queue, cc_list_t *node)
{
    return node == &queue->entries ? NULL : CC_CONTAINER(node, cc_entry_t, node);
}

static cc_entry_t *front_of(cc_queue_t *queue)
{
    return entry_at(queue, queue->entries.next);
}

static void *stream_of(const cc_runway_t *runway)
{
    return runway->stream ? cc_stream_handle(runway->stream) : NULL;
}

void cc_queue_append(cc_queue_t *queue, cc_entry_t *entry)
{
    if (cc_list_empty(&queue->entries)) {
        queue->unwanted_since = 0;
        queue->inspect_at = cc_now() + INSPECTION_INTERVAL;
    }
    cc_list_append(&queue->entries, &entry->node);
    if (!queue->next)
        queue->next = entry;
}

/* Why a stall that began at `since` must end, or CCOMM_OK. */
static ccomm_status_t verdict(const cc_queue_t *queue, bool on_peer, uint64_t since, uint64_t now)
{
    const ccomm_impl_host_state_t *monitor = monitor_of(queue);
    /* Acquire: the last try must see what the peer sent before it left. */
    uint64_t stop = ccomm_impl_load_acquire(on_peer ? &monitor->stop : &monitor->port_stop);
    if (stop != CCOMM_OK)
        return (ccomm_status_t)stop;
    bool late = now - since >= ccomm_impl_load_relaxed(&monitor->timeout_ns);
    return late ? CCOMM_ERR_TIMEOUT : CCOMM_OK;
}

/* Fails the front entry and all after it, with this thread's error text. */
static void fail_all(cc_queue_t *queue, ccomm_status_t status)
{
    if (atomic_load(&queue->first_failed))
        return;
    /* No ticket can be read after the close, so the close must tell. Ending a wait is its job. */
    if (status == CCOMM_ERR_ABORTED && front_of(queue)->operation.call.verb != CC_VERB_WAIT &&
        cc_handle_is_closing(queue->set->handle))
        atomic_store(&queue->set->has_dropped_work, true);
    cc_failure_keep(&queue->failure, status);
    atomic_store(&queue->first_failed, front_of(queue)->number);
}

static void end_flight(cc_queue_t *queue, cc_runway_t *runway)
{
    runway->taken &= ~(UINT32_C(1) << queue->flight.slot);
    queue->flight.entry = NULL;
}

/*
 * Gives up without the device's word. The stream runs in order, so a report that comes late cannot
 * overwrite that of the slot's next user.
 */
static void abandon(cc_queue_t *queue, cc_runway_t *runway, ccomm_status_t status)
{
    const cc_host_op_t *front = &front_of(queue)->operation;
    bool on_gpu = runway->launcher->on_gpu;
    fail_all(queue, status);
    if (queue->flight.entry) {
        if (on_gpu)
            cc_host_op_add_usage(&queue->flight.entry->operation,
                                 CC_KERNELS_PENDING | CC_TRANSFERS_PENDING);
        end_flight(queue, runway);
    }
    if (cc_handle_is_closing(front->call.set))
        return;
    /* Or a kernel's signal could vouch for pages that never went. */
    if (on_gpu)
        queue->set->usage |= CC_KERNELS_PENDING;
    cc_host_op_job(front, &runway->job);
    runway->job.verb = CC_VERB_POISON;
    runway->job.give_up = status;
    cc_launch_step(runway->launcher, &runway->job, stream_of(runway));
}

/* Launches the runway's job as the last of a flight, for which a slot is free. */
static ccomm_status_t take_off(cc_queue_t *queue, cc_runway_t *runway, cc_entry_t *entry,
                               size_t copied)
{
    uint32_t slot = (uint32_t)__builtin_ctz(~runway->taken);
    runway->taken |= UINT32_C(1) << slot;
    runway->job.report = &runway->device_reports[slot];
    runway->job.serial = ++runway->serial;
    queue->flight = (cc_flight_t){entry, slot, runway->serial, cc_now(), copied};
    return cc_launch_step(runway->launcher, &runway->job, stream_of(runway));
}

static ccomm_status_t send_copies(cc_queue_t *queue, cc_runway_t *runway, cc_entry_t *entry)
{
    size_t left = entry->operation.call.count - entry->done;
    size_t count = left < FLIGHT_PAGES ? left : FLIGHT_PAGES;
    ccomm_status_t status = cc_launch_copies(runway->launcher, &runway->job,
                                             entry->pages + entry->done, count, stream_of(runway));
    if (status != CCOMM_OK) {
        cc_host_op_add_usage(&entry->operation, CC_KERNELS_PENDING | CC_TRANSFERS_PENDING);
        return status;
    }
    runway->job.verb = CC_VERB_FLUSH;
    return take_off(queue, runway, entry, count);
}

static ccomm_status_t send_next(cc_queue_t *queue, cc_runway_t *runway, uint64_t now)
{
    cc_entry_t *entry = queue->next;
    const cc_call_t *call = &entry->operation.call;
    cc_job_t *job = &runway->job;
    cc_host_op_job(&entry->operation, job);
    if (cc_host_op_is_mapped_copy(&entry->operation))
        return send_copies(queue, runway, entry);

    bool waits = call->verb == CC_VERB_WAIT;
    bool is_last = call->count <= entry->done + CC_JOB_PAGES;
    if (entry->operation.local)
        cc_job_take_pages(job, entry->pages + entry->done, call->count - entry->done);
    else
        job->count -= (uint32_t)entry->done;
    entry->awaits_port = is_last && !waits && job->channel.kind == CCOMM_CHANNEL_PORT;
    job->then_flush = entry->awaits_port;
    if (queue->stalled_since) {
        job->give_up = verdict(queue, waits, queue->stalled_since, now);
        job->waited_ns = now - queue->stalled_since;
    } else if (runway->launcher->on_gpu) {
        job->patience_ns = PATIENCE;
    }
    return take_off(queue, runway, entry, 0);
}

static bool has_landed(const cc_queue_t *queue, const cc_entry_t *entry)
{
    return !entry->awaits_port ||
           ccomm_impl_reached(ccomm_impl_load_acquire(&monitor_of(queue)->completed),
                              entry->position);
}

/* Why the front entry, which the device has done, must stop waiting for the port, or CCOMM_OK. */
static ccomm_status_t judge_port(cc_queue_t *queue, const cc_entry_t *front, uint64_t now)
{
    uint64_t completed = ccomm_impl_load_relaxed(&monitor_of(queue)->completed);
    if (completed != queue->completed) {
        queue->completed = completed;
        queue->completed_at = now;
    }
    ccomm_status_t status = verdict(queue, false, queue->completed_at, now);
    return status == CCOMM_OK || has_landed(queue, front) ? CCOMM_OK : status;
}

static bool may_send_next(cc_queue_t *queue, uint64_t now)
{
    const cc_entry_t *next = queue->next;
    return next && next->status == CCOMM_PENDING && now >= queue->retry_at &&
           (next == front_of(queue) || !cc_host_op_bypasses_port(&next->operation));
}

static ccomm_status_t send_flight(cc_queue_t *queue, cc_runway_t *runway, uint64_t now)
{
    cc_entry_t *front = front_of(queue);
    ccomm_status_t status = front->status == CCOMM_OK ? judge_port(queue, front, now) : CCOMM_OK;
    if (status == CCOMM_OK)
        return may_send_next(queue, now) ? send_next(queue, runway, now) : CCOMM_OK;
    cc_host_op_job(&front->operation, &runway->job);
    runway->job.verb = CC_VERB_FAIL_FLUSH;
    runway->job.value = front->position;
    runway->job.give_up = status;
    return take_off(queue, runway, front, 0);
}

static void note_stall(cc_queue_t *queue, uint64_t now)
{
    if (!queue->stalled_since)
        queue->stalled_since = now;
    uint64_t pause = (now - queue->stalled_since) / RETRY_DIVISOR;
    queue->retry_at = now + (pause < LONGEST_RETRY ? pause : LONGEST_RETRY);
}

static bool has_reported(const cc_queue_t *queue, const cc_runway_t *runway)
{
    const cc_report_t *report = &runway->reports[queue->flight.slot];
    return ccomm_impl_load_acquire(&report->serial) == queue->flight.serial;
}

/* Takes the flight's report, if it has come. Tells whether the flight achieved anything. */
static bool collect(cc_queue_t *queue, cc_runway_t *runway)
{
    cc_entry_t *entry = queue->flight.entry;
    const cc_report_t *report = &runway->reports[queue->flight.slot];
    if (!entry || !has_reported(queue, runway))
        return false;
    end_flight(queue, runway);
    ccomm_status_t status = (ccomm_status_t)report->status;
    if (status == CCOMM_PENDING && report->done == 0) {
        note_stall(queue, cc_now());
        return false;
    }
    queue->stalled_since = queue->retry_at = 0;
    entry->done += report->done + queue->flight.copied;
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
static bool retire(cc_queue_t *queue, cc_list_t *ended)
{
    bool any = false;
    for (cc_entry_t *entry; (entry = front_of(queue)) && entry != queue->flight.entry; any = true) {
        if (!atomic_load(&queue->first_failed)) {
            if (entry->status == CCOMM_PENDING ||
                (entry->status == CCOMM_OK && !has_landed(queue, entry)))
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

static bool is_unwanted(cc_queue_t *queue)
{
    CC_LIST_EACH (node, &queue->entries)
        if (cc_host_op_is_in_the_way(&CC_CONTAINER(node, cc_entry_t, node)->operation))
            return true;
    return ccomm_impl_load_relaxed(&monitor_of(queue)->stop) == CCOMM_ERR_ABORTED;
}

static ccomm_status_t inspect_flight(const cc_queue_t *queue, const cc_runway_t *runway,
                                     uint64_t now)
{
    uint64_t age = now - queue->flight.since;
    ccomm_status_t status = cc_stream_test(runway->stream);
    if (status != CCOMM_OK && status != CCOMM_PENDING)
        return status;
    /* The report is read after the stream, because it may have come since collect() looked. */
    if (age < CC_LINGER || has_reported(queue, runway))
        return CCOMM_OK;
    /* Nothing is left that could write the report, so no timeout is worth waiting for. */
    if (status == CCOMM_OK)
        return cc_fail(CCOMM_ERR_DEVICE,
                       "the GPU's stream has ended, but rank %d's operation left no result: look "
                       "for a fault of the GPU or its driver in `dmesg`",
                       queue->set->comm->rank);
    status = verdict(queue, false, queue->flight.since + CC_LINGER, now);
    if (status == CCOMM_OK)
        return CCOMM_OK;
    return cc_fail(status,
                   "the GPU did not run rank %d's operation in %s: leave room beside kernels that "
                   "wait for it, and raise CUDA_DEVICE_MAX_CONNECTIONS",
                   queue->set->comm->rank, cc_duration_text(age).text);
}

/* Looks for the reasons to give up that no job would report. */
static ccomm_status_t inspect(cc_queue_t *queue, const cc_runway_t *runway, uint64_t now)
{
    if (runway->unbound.status != CCOMM_OK)
        return cc_failure_raise(&runway->unbound);
    if (atomic_load(&queue->first_overdue))
        return cc_failure_raise(&queue->overdue);
    if (now >= queue->inspect_at) {
        queue->inspect_at = now + INSPECTION_INTERVAL;
        uint64_t since = queue->unwanted_since ? queue->unwanted_since : now;
        queue->unwanted_since = is_unwanted(queue) ? since : 0;
        ccomm_status_t status =
            queue->flight.entry && runway->stream ? inspect_flight(queue, runway, now) : CCOMM_OK;
        if (status != CCOMM_OK)
            return status;
    }
    if (!queue->unwanted_since)
        return CCOMM_OK;
    /* Transfers get some time to finish, but a signal may never come. */
    bool only_waits = !queue->flight.entry && queue->stalled_since &&
                      front_of(queue)->operation.call.verb == CC_VERB_WAIT &&
                      cc_handle_is_closing(queue->set->handle);
    if (only_waits || now - queue->unwanted_since >= CC_LINGER)
        return cc_fail_on_channel(queue->set, queue->index, CCOMM_ERR_ABORTED);
    return CCOMM_OK;
}

bool cc_queue_advance(cc_queue_t *queue, cc_runway_t *runway, cc_list_t *ended)
{
    bool worked = collect(queue, runway);
    worked |= retire(queue, ended);
    if (cc_list_empty(&queue->entries))
        return worked;

    uint64_t now = cc_now();
    ccomm_status_t status = inspect(queue, runway, now);
    if (status == CCOMM_OK && !queue->flight.entry && runway->taken != UINT32_MAX)
        status = send_flight(queue, runway, now);
    if (status != CCOMM_OK)
        abandon(queue, runway, status);
    worked |= collect(queue, runway);
    return retire(queue, ended) || worked;
}
