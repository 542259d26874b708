#include "launch.h"

#include "close.h"
#include "job.h"

enum {
    /*
     * A launch blocks once its stream holds about 1000 unfinished ones. Those may be waiting for a
     * rank that this thread has yet to launch for, so a group's communicators take turns.
     */
    LAUNCHES_IN_A_TURN = 64
};

/*
 * Closing must allow for a graph's replays. One may even come after the last communicator is gone,
 * and needs the context's memory to find that out, so a reference to the device stays for good.
 */
void cc_nccl_note_capture(cc_nccl_comm_t *comm, cudaStream_t stream)
{
    if (!comm->is_on_gpu || comm->was_captured || !cc_nccl_is_capturing(stream))
        return;
    cc_nccl_device_t *kept;
    cc_nccl_device_acquire(comm->ordinal, &kept);
    comm->was_captured = true;
}

static ncclResult_t check_call(cc_nccl_comm_t *comm, ccomm_status_t status)
{
    ncclResult_t result = cc_nccl_check(status);
    if (result != ncclSuccess)
        cc_nccl_notice_failure(comm);
    return result;
}

static const ccomm_coll_call_t *call_of(cc_nccl_collective_t *collective)
{
    if (!collective->call.scalar_on_device)
        collective->call.scalar = &collective->scalar;
    return &collective->call;
}

ncclResult_t cc_nccl_check_collective(cc_nccl_comm_t *comm, cc_nccl_collective_t *collective)
{
    ccomm_plan_t plan;
    return check_call(comm, ccomm_coll_plan(comm->coll, call_of(collective), &plan));
}

ncclResult_t cc_nccl_launch_collective(cc_nccl_comm_t *comm, cc_nccl_collective_t *collective)
{
    cc_nccl_note_capture(comm, collective->stream);
    return check_call(comm, ccomm_coll_run(comm->coll, call_of(collective), collective->stream));
}

static bool uses_stream(const cc_nccl_queue_t *queue, cudaStream_t stream)
{
    bool uses = false;
    for (size_t i = 0; i < queue->stream_count; i++)
        uses |= queue->streams[i] == stream;
    for (size_t i = 0; i < queue->collective_count; i++)
        uses |= queue->collectives[i].stream == stream;
    return uses;
}

/* Whether a queue's transfers would hold up the rest of the group, or be held up by it. */
static bool must_run_beside(const cc_nccl_queue_t *queue, const cc_nccl_queue_t *queues)
{
    bool must = queue->collective_count != 0;
    for (const cc_nccl_queue_t *other = queues; other && queue->comm->is_on_gpu;
         other = other->next)
        for (size_t i = 0; i < queue->stream_count && !must; i++)
            must = other != queue && other->comm->device == queue->comm->device &&
                   uses_stream(other, queue->streams[i]);
    return must;
}

/* The transfers must progress together, so they go to the first stream, which the others join. */
static ncclResult_t order_streams(const cc_nccl_queue_t *queue, bool first_follows)
{
    const cudaStream_t *streams = queue->streams;
    size_t count = queue->comm->is_on_gpu ? queue->stream_count : 1;
    ncclResult_t result = ncclSuccess;
    for (size_t i = 1; i < count && result == ncclSuccess; i++)
        result = cc_nccl_order_streams(&queue->comm->device->gpu, streams[first_follows ? i : 0],
                                       streams[first_follows ? 0 : i]);
    return result;
}

static ncclResult_t start_transfers(cc_nccl_queue_t *queue, bool runs_beside)
{
    cc_nccl_comm_t *comm = queue->comm;
    ncclResult_t result = order_streams(queue, true);
    if (result != ncclSuccess)
        return result;
    cc_nccl_note_capture(comm, queue->streams[0]);
    queue->has_started_transfers = true;
    for (size_t i = 0; i < queue->transfer_count; i++)
        comm->unreceived += queue->transfers[i].is_send ? 1 : -1;
    queue->must_join_transfers = runs_beside;
    unsigned flags = CCOMM_TRANSFERS_MAY_OVERLAP | (runs_beside ? CCOMM_TRANSFERS_BESIDE : 0);
    result =
        check_call(comm, ccomm_send_receive_with(comm->coll, queue->transfers,
                                                 queue->transfer_count, flags, queue->streams[0]));
    return result == ncclSuccess && !runs_beside ? order_streams(queue, false) : result;
}

static ncclResult_t join_transfers(const cc_nccl_queue_t *queue)
{
    cc_nccl_comm_t *comm = queue->comm;
    ncclResult_t result = check_call(comm, ccomm_send_receive_join(comm->coll, queue->streams[0]));
    return result == ncclSuccess ? order_streams(queue, false) : result;
}

static ncclResult_t launch_some(cc_nccl_queue_t *queue)
{
    ncclResult_t result = ncclSuccess;
    for (int i = 0; i < LAUNCHES_IN_A_TURN && queue->launched < queue->collective_count &&
                    result == ncclSuccess;
         i++)
        result = cc_nccl_launch_collective(queue->comm, &queue->collectives[queue->launched++]);
    return result;
}

/* Launches the queues before `end`. All transfers start first, so that nothing can hold them up. */
static ncclResult_t launch_in_turns(cc_nccl_queue_t *queues, const cc_nccl_queue_t *end)
{
    ncclResult_t result = ncclSuccess;
    for (cc_nccl_queue_t *queue = queues; queue != end && result == ncclSuccess;
         queue = queue->next)
        if (queue->transfer_count != 0)
            result = start_transfers(queue, must_run_beside(queue, queues));
    for (bool again = true; again && result == ncclSuccess;) {
        again = false;
        for (cc_nccl_queue_t *queue = queues; queue != end && result == ncclSuccess;
             queue = queue->next) {
            result = launch_some(queue);
            again |= queue->launched < queue->collective_count;
        }
    }
    cc_nccl_failure_t failure;
    failure.result = ncclSuccess;
    cc_nccl_keep(&failure, result);
    for (cc_nccl_queue_t *queue = queues; queue != end; queue = queue->next)
        if (queue->must_join_transfers)
            cc_nccl_keep(&failure, join_transfers(queue));
    return cc_nccl_raise(&failure);
}

typedef struct queue_job {
    cc_nccl_job_t job;
    cc_nccl_queue_t *queue;
} queue_job_t;

static ncclResult_t run_queue(cc_nccl_job_t *job)
{
    cc_nccl_queue_t *queue = ((queue_job_t *)job)->queue;
    return launch_in_turns(queue, queue->next);
}

/* A CPU rank's call returns when it is done, so each communicator needs a thread. */
static ncclResult_t launch_on_threads(cc_nccl_queue_t *queues)
{
    static const cc_nccl_job_type_t type = {.run = run_queue};
    cc_nccl_failure_t failure = {0};
    cc_nccl_job_t *jobs = NULL;
    for (cc_nccl_queue_t *queue = queues; queue; queue = queue->next) {
        queue_job_t *job = cc_nccl_job_new(&type, sizeof *job, queue->comm, NULL);
        if (job)
            job->queue = queue;
        ncclResult_t result = job ? cc_nccl_job_submit(&job->job) : cc_nccl_fail_no_memory();
        if (result == ncclSuccess) {
            job->job.next_in_group = jobs;
            jobs = &job->job;
            continue;
        }
        cc_nccl_keep(&failure, result);
        ccomm_comm_abort(queue->comm->core); /* Or the other ranks would wait for this one. */
        if (job)
            cc_nccl_job_release(&job->job);
    }
    while (jobs) {
        cc_nccl_job_t *job = jobs;
        jobs = job->next_in_group;
        cc_nccl_keep(&failure, cc_nccl_job_await(job, NULL));
        cc_nccl_job_release(job);
    }
    return cc_nccl_raise(&failure);
}

/* The first of a rank's sends to itself, or of its receives, from `index` on. */
static size_t find_own(const cc_nccl_queue_t *queue, size_t index, bool is_send)
{
    while (index < queue->transfer_count && (queue->transfers[index].peer != queue->comm->rank ||
                                             (queue->transfers[index].is_send != 0) != is_send))
        index++;
    return index;
}

/* The collectives would refuse these too, but only after the rest of the group had been launched.
 */
static ncclResult_t check_own_transfers(const cc_nccl_queue_t *queue)
{
    size_t end = queue->transfer_count;
    size_t send = find_own(queue, 0, true);
    size_t receive = find_own(queue, 0, false);
    while (send < end && receive < end &&
           queue->transfers[send].bytes == queue->transfers[receive].bytes) {
        send = find_own(queue, send + 1, true);
        receive = find_own(queue, receive + 1, false);
    }
    if (send == end && receive == end)
        return ncclSuccess;
    return cc_nccl_fail(ncclInvalidUsage,
                        "what rank %d sends to itself is not what it receives from itself: pair "
                        "them in the same group, with equal lengths",
                        queue->comm->rank);
}

static ncclResult_t enter_queue(const cc_nccl_queue_t *queue)
{
    cc_nccl_notice_failure(queue->comm);
    ncclResult_t result = check_own_transfers(queue);
    return result == ncclSuccess ? cc_nccl_comm_enter(queue->comm) : result;
}

ncclResult_t cc_nccl_launch_queues(cc_nccl_queue_t *queues)
{
    ncclResult_t result = ncclSuccess;
    cc_nccl_queue_t *unentered = queues;
    while (unentered && (result = enter_queue(unentered)) == ncclSuccess)
        unentered = unentered->next;
    if (queues && result == ncclSuccess)
        result = queues->next && !queues->comm->is_on_gpu ? launch_on_threads(queues)
                                                          : launch_in_turns(queues, NULL);
    for (cc_nccl_queue_t *queue = queues; queue != unentered; queue = queue->next)
        cc_nccl_comm_leave(queue->comm);
    return result;
}

void cc_nccl_skip_queues(const cc_nccl_queue_t *queues)
{
    for (const cc_nccl_queue_t *queue = queues; queue; queue = queue->next) {
        size_t calls = queue->collective_count - queue->launched;
        size_t transfers = queue->has_started_transfers ? 0 : queue->transfer_count;
        if ((calls == 0 && transfers == 0) || cc_nccl_comm_enter(queue->comm) != ncclSuccess)
            continue;
        cudaStream_t stream =
            calls != 0 ? queue->collectives[queue->launched].stream : queue->streams[0];
        cc_nccl_note_capture(queue->comm, stream);
        ccomm_coll_skip(queue->comm->coll, calls, queue->transfers, transfers, stream);
        cc_nccl_comm_leave(queue->comm);
    }
}
