/*
 * A job is as much of a host-issued operation as one launch does. It travels whole as the kernel's
 * parameter, so a graph that captures the launch owns its list of pages.
 *
 * This header also holds the code that runs a job, which kernels.cu compiles for a GPU, and
 * launch.c for a CPU rank.
 */
#ifndef CC_CHANNELS_HOST_JOB_H
#define CC_CHANNELS_HOST_JOB_H

#include <ccomm/device.h>
#include <ccomm/transfer.h>

enum {
    CC_JOB_PAGES = 128,
    /* A team keeps 16 KiB of loads in flight. */
    CC_COPY_TEAM_THREADS = 128,
    CC_COPY_SLICE_BYTES = 16 << 10,
    CC_COPY_BLOCK_TEAMS = 4,
    CC_COPY_BLOCK_THREADS = CC_COPY_BLOCK_TEAMS * CC_COPY_TEAM_THREADS,
    CC_COPY_BLOCKS = 32,
};

typedef enum cc_opcode {
    CC_OP_PUT,
    CC_OP_GET,
    CC_OP_VALUE,
    CC_OP_SIGNAL,
    CC_OP_WAIT,
    CC_OP_FLUSH,
    CC_OP_FAIL_FLUSH, /* Fails the port for not completing the requests before `value`. */
    CC_OP_POISON,     /* Poisons the channel with the status in `give_up`. */
} cc_opcode_t;

/* Says how a job ended. It lies in pinned memory, and is valid once `serial` is the job's. */
typedef struct cc_report {
    uint64_t serial;
    uint64_t status;   /* CCOMM_PENDING if the job stalled for `spin_ns`. */
    uint64_t done;     /* How much of the job's `count` is done. */
    uint64_t position; /* After a flush, what the port's completions must reach. */
} cc_report_t;

typedef struct cc_job {
    ccomm_channel_t channel;
    ccomm_ref_t remote;
    ccomm_ref_t local;
    uint64_t value;
    uint64_t *peer_inbox; /* For a signal on a port that kernels can reach past the proxy. */
    uint32_t opcode;
    uint32_t count;  /* How many pages, or requests, the job has. */
    uint32_t slices; /* How many teams share each page of a mapped copy. */

    /*
     * The fields from here to `give_up` are for immediate operations, whose jobs have a report.
     * Such a job shares its stream with other channels, and so must never block.
     */
    uint32_t then_flush;
    cc_report_t *report;
    uint64_t serial;
    uint64_t spin_ns;
    uint64_t waited_ns; /* How long its operation has been stalled. */
    uint64_t give_up;   /* If set, a stall fails the job with this status. */

    ccomm_page_t pages[CC_JOB_PAGES];
} cc_job_t;

/* Larger parameters need newer drivers, and make every launch slower. */
CCOMM_STATIC_ASSERT(sizeof(cc_job_t) <= 4096);

/*
 * Gives the reason why the job must not start, or CCOMM_OK. A wait may still take a signal that a
 * lost peer had sent.
 */
CCOMM_INLINE ccomm_status_t cc_job_check_stop(const cc_job_t *job)
{
    const ccomm_impl_state_t *state = job->channel.state;
    uint64_t poison = ccomm_impl_load_gpu(&state->poison);
    uint64_t stop = ccomm_impl_load_relaxed(&state->host_state->stop);
    if (poison != CCOMM_OK)
        return (ccomm_status_t)poison;
    if (stop == CCOMM_OK || stop == CCOMM_ERR_ABORTED)
        return (ccomm_status_t)stop;
    if (job->opcode == CC_OP_WAIT)
        return CCOMM_OK;
    return (ccomm_status_t)ccomm_impl_load_relaxed(&state->host_state->port_stop);
}

/* Copies the share of the mapped pages that falls to team `first` of `teams`. */
CCOMM_INLINE void cc_job_copy(const cc_job_t *job, ccomm_team_t team, uint32_t first,
                              uint32_t teams)
{
    uint64_t poison = ccomm_impl_load_gpu(&job->channel.state->poison);
    if (ccomm_team_agree(team, (ccomm_status_t)poison) != CCOMM_OK)
        return;
    for (uint32_t i = first; i < job->count * job->slices; i += teams) {
        ccomm_page_t page = job->pages[i / job->slices];
        ccomm_team_t slice = ccomm_team_slice(team, i % job->slices, job->slices);
        ccomm_ref_t remote = ccomm_ref_at(job->remote, page.remote_offset);
        ccomm_ref_t local = ccomm_ref_at(job->local, page.local_offset);
        if (job->opcode == CC_OP_PUT)
            ccomm_mem_put(slice, job->channel, remote, local, page.bytes);
        else
            ccomm_mem_get(slice, job->channel, local, remote, page.bytes);
    }
}

/* Ends a job that cannot go on: either to be launched again, or with a failure. */
CCOMM_INLINE ccomm_status_t cc_job_stall(const cc_job_t *job, uint32_t cause, uint64_t expected,
                                         uint64_t seen)
{
    if (job->give_up == CCOMM_OK)
        return CCOMM_PENDING;
    return ccomm_impl_fail(job->channel.state, (ccomm_status_t)job->give_up, cause, expected, seen);
}

/*
 * Cuts `*count` down to the number of requests that the FIFO takes without blocking. On success
 * that is at least 1.
 */
CCOMM_INLINE ccomm_status_t cc_job_find_room(const cc_job_t *job, uint32_t *count)
{
    const ccomm_impl_state_t *state = job->channel.state;
    for (uint64_t since = ccomm_impl_clock();;) {
        uint64_t head = ccomm_impl_load_gpu(&state->head);
        uint64_t tail = ccomm_impl_load_acquire(&state->host_state->tail);
        int64_t room = ccomm_impl_fifo_room(job->channel, head, tail);
        if (room > 0) {
            *count = room < *count ? (uint32_t)room : *count;
            return CCOMM_OK;
        }
        if (ccomm_impl_clock() - since >= job->spin_ns)
            return cc_job_stall(job, CCOMM_IMPL_AWAIT_ROOM, tail + 1 - (uint64_t)room, tail);
    }
}

CCOMM_INLINE void cc_job_post_one(const cc_job_t *job, ccomm_port_batch_t *batch, uint32_t index)
{
    if (job->opcode == CC_OP_SIGNAL) {
        ccomm_port_batch_signal(batch);
    } else if (job->opcode == CC_OP_VALUE) {
        ccomm_port_batch_put_value(batch, job->remote, job->value);
    } else {
        ccomm_page_t page = job->pages[index];
        ccomm_ref_t remote = ccomm_ref_at(job->remote, page.remote_offset);
        ccomm_ref_t local = ccomm_ref_at(job->local, page.local_offset);
        if (job->opcode == CC_OP_PUT)
            ccomm_port_batch_put(batch, remote, local, page.bytes);
        else
            ccomm_port_batch_get(batch, local, remote, page.bytes);
    }
}

/* Whether every request that has a place in the port's FIFO has finished. Gives the head too. */
CCOMM_INLINE bool cc_job_port_is_idle(const cc_job_t *job, uint64_t *head)
{
    const ccomm_impl_state_t *state = job->channel.state;
    *head = ccomm_impl_load_gpu(&state->head);
    return ccomm_impl_load_acquire(&state->host_state->completed) == *head;
}

/* Orders accesses around a change of the FIFO's head. On a CPU rank the plain fence is empty. */
CCOMM_INLINE void cc_job_fence_at_head(ccomm_impl_state_t *state)
{
    if (CCOMM_IMPL_ON_CPU)
        ccomm_impl_fetch_add_acq_rel(&state->head, 0);
    else
        ccomm_impl_fence();
}

/*
 * Signals an idle port's peer without the proxy, which the driver may hold up. The proxy stores
 * counts in the same word, so this first reserves the FIFO's next slot, which the proxy cannot pass
 * while it is empty. Since the port was idle, the word then holds the last count. The slot is given
 * back afterwards, or filled with nothing if another producer has reserved one behind it.
 */
CCOMM_INLINE bool cc_job_signal_directly(const cc_job_t *job, cc_report_t *result)
{
    ccomm_impl_state_t *state = job->channel.state;
    uint64_t head;
    if (!job->peer_inbox || !cc_job_port_is_idle(job, &head) ||
        ccomm_atomic_cas(&state->head, head, head + 1) != head)
        return false;
    cc_job_fence_at_head(state);
    uint64_t *count = &state->host_state->direct_signals;
    ccomm_impl_store_relaxed(count, ccomm_impl_load_relaxed(count) + 1);
    ccomm_impl_store_release(job->peer_inbox, ccomm_impl_load_relaxed(job->peer_inbox) + 1);
    /* Both stores must land before the proxy can take another signal. */
    cc_job_fence_at_head(state);
    if (ccomm_atomic_cas(&state->head, head + 1, head) != head + 1)
        ccomm_impl_fifo_push_at(job->channel, head, ccomm_impl_bare_request(CCOMM_IMPL_NOTHING));
    result->done = 1;
    result->position = head;
    return true;
}

/* Posts a flush without waiting for it, since the host can see its completion for itself. */
CCOMM_INLINE ccomm_status_t cc_job_post_flush(const cc_job_t *job, cc_report_t *result)
{
    uint32_t count = 1;
    ccomm_status_t status = cc_job_find_room(job, &count);
    if (status != CCOMM_OK)
        return status;
    status = ccomm_impl_fifo_push(job->channel, ccomm_impl_bare_request(CCOMM_IMPL_FLUSH), false,
                                  &result->position);
    result->position++;
    return status;
}

CCOMM_INLINE ccomm_status_t cc_job_post(const cc_job_t *job, cc_report_t *result)
{
    while (result->done < job->count) {
        uint32_t count = job->count - (uint32_t)result->done;
        ccomm_status_t status = job->report ? cc_job_find_room(job, &count) : CCOMM_OK;
        if (status != CCOMM_OK)
            return status;
        ccomm_port_batch_t batch = ccomm_port_batch_begin(job->channel, count);
        for (uint32_t i = 0; i < count; i++)
            cc_job_post_one(job, &batch, (uint32_t)result->done++);
        status = ccomm_port_batch_end(&batch);
        if (status != CCOMM_OK)
            return status;
    }
    return job->then_flush ? cc_job_post_flush(job, result) : CCOMM_OK;
}

CCOMM_INLINE ccomm_status_t cc_job_wait(const cc_job_t *job)
{
    ccomm_channel_t channel = job->channel;
    if (!job->report)
        return ccomm_wait(ccomm_team_thread(), channel);
    ccomm_status_t status = ccomm_try_wait(ccomm_team_thread(), channel, job->spin_ns);
    if (status != CCOMM_PENDING)
        return status;
    uint64_t expected = ccomm_impl_load_cta(&channel.state->signals_taken) + 1;
    uint64_t seen = ccomm_impl_load_relaxed(channel.inbox);
    ccomm_impl_store_relaxed(&channel.state->host_state->awaited, expected);
    ccomm_impl_store_relaxed(&channel.state->host_state->seen, seen);
    ccomm_impl_store_relaxed(&channel.state->host_state->waited_ns, job->waited_ns);
    return cc_job_stall(job, CCOMM_IMPL_AWAIT_SIGNAL, expected, seen);
}

/* Unlike a kernel's failure, this does not become the communicator's error: the host caused it. */
CCOMM_INLINE ccomm_status_t cc_job_poison(ccomm_impl_state_t *state, ccomm_status_t status)
{
    if (ccomm_impl_cas_zero(&state->poison, status) == 0)
        ccomm_impl_store_relaxed(&state->host_state->poison, status);
    return status;
}

CCOMM_INLINE ccomm_status_t cc_job_perform(const cc_job_t *job, cc_report_t *result)
{
    ccomm_team_t thread = ccomm_team_thread();
    ccomm_impl_state_t *state = job->channel.state;
    if (job->opcode == CC_OP_POISON)
        return cc_job_poison(state, (ccomm_status_t)job->give_up);
    if (job->opcode == CC_OP_FAIL_FLUSH)
        return cc_job_stall(job, CCOMM_IMPL_AWAIT_FLUSH, job->value,
                            ccomm_impl_load_relaxed(&state->host_state->completed));
    ccomm_status_t status = cc_job_check_stop(job);
    if (status == CCOMM_ERR_ABORTED)
        return cc_job_poison(state, status);
    /*
     * This records a fault, because a link's loss of its peer is not yet the communicator's error,
     * and an operation on a stream has no other way to report it.
     */
    if (status != CCOMM_OK)
        return ccomm_impl_fail(state, status, CCOMM_IMPL_AWAIT_FLUSH,
                               ccomm_impl_load_gpu(&state->head) + 1,
                               ccomm_impl_load_relaxed(&state->host_state->completed));

    if (job->opcode == CC_OP_WAIT)
        return cc_job_wait(job);
    bool is_port = job->channel.kind == CCOMM_CHANNEL_PORT;
    if (is_port && job->opcode == CC_OP_FLUSH && cc_job_port_is_idle(job, &result->position))
        return CCOMM_OK;
    if (job->opcode == CC_OP_FLUSH && !job->then_flush)
        return ccomm_flush(thread, job->channel);
    if (is_port)
        return cc_job_signal_directly(job, result) ? CCOMM_OK : cc_job_post(job, result);
    if (job->opcode == CC_OP_VALUE)
        return ccomm_mem_put_value(thread, job->channel, job->remote, job->value);
    return ccomm_mem_signal(thread, job->channel);
}

/* Runs any job other than a mapped copy, on one thread. */
CCOMM_INLINE void cc_job_step(const cc_job_t *job)
{
    cc_report_t result = {0, 0, 0, 0};
    ccomm_status_t status = cc_job_perform(job, &result);
    if (!job->report)
        return;
    job->report->status = status;
    job->report->done = result.done;
    job->report->position = result.position;
    ccomm_impl_store_release(&job->report->serial, job->serial);
}

#endif
