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

/* The collectives cannot see a graph's replays, so closing must allow for them. */
static void note_capture(cc_nccl_comm_t *comm, cudaStream_t stream)
{
    if (comm->is_on_gpu && !comm->was_captured && cc_nccl_is_capturing(stream))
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
    note_capture(comm, collective->stream);
    return check_call(comm, ccomm_coll_run(comm->coll, call_of(collective), collective->stream));
}

/* They must progress together, so they go to the first stream, which the others join. */
static ncclResult_t launch_transfers(const cc_nccl_queue_t *queue)
{
    cc_nccl_comm_t *comm = queue->comm;
    const cudaStream_t *streams = queue->streams;
    size_t joined = comm->is_on_gpu ? queue->stream_count : 1;
    ncclResult_t result = ncclSuccess;
    for (size_t i = 1; i < joined && result == ncclSuccess; i++)
        result = cc_nccl_order_streams(&comm->device->gpu, streams[i], streams[0]);
    note_capture(comm, streams[0]);
    if (result == ncclSuccess)
        result = check_call(comm, ccomm_send_receive(comm->coll, queue->transfers,
                                                     queue->transfer_count, streams[0]));
    for (size_t i = 1; i < joined && result == ncclSuccess; i++)
        result = cc_nccl_order_streams(&comm->device->gpu, streams[0], streams[i]);
    return result;
}

static bool has_more(const cc_nccl_queue_t *queue)
{
    return queue->launched < queue->collective_count + (queue->transfer_count != 0);
}

static ncclResult_t launch_some(cc_nccl_queue_t *queue, size_t most)
{
    ncclResult_t result = ncclSuccess;
    for (; most != 0 && has_more(queue) && result == ncclSuccess; most--, queue->launched++)
        result = queue->launched < queue->collective_count
                     ? cc_nccl_launch_collective(queue->comm, &queue->collectives[queue->launched])
                     : launch_transfers(queue);
    return result;
}

static ncclResult_t launch_in_turns(cc_nccl_queue_t *queues)
{
    ncclResult_t result = ncclSuccess;
    for (bool again = true; again && result == ncclSuccess;) {
        again = false;
        for (cc_nccl_queue_t *queue = queues; queue && result == ncclSuccess; queue = queue->next) {
            result = launch_some(queue, LAUNCHES_IN_A_TURN);
            again |= has_more(queue);
        }
    }
    return result;
}

typedef struct queue_job {
    cc_nccl_job_t job;
    cc_nccl_queue_t *queue;
} queue_job_t;

static ncclResult_t run_queue(cc_nccl_job_t *job)
{
    return launch_some(((queue_job_t *)job)->queue, SIZE_MAX);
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
                                                          : launch_in_turns(queues);
    for (cc_nccl_queue_t *queue = queues; queue != unentered; queue = queue->next)
        cc_nccl_comm_leave(queue->comm);
    return result;
}
