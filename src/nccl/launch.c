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
        cc_nccl_poll_failure(comm);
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

static bool uses_stream(const task_list_t *tasks, cudaStream_t stream)
{
    bool uses = false;
    for (size_t i = 0; i < tasks->stream_count; i++)
        uses |= tasks->streams[i] == stream;
    for (size_t i = 0; i < tasks->collective_count; i++)
        uses |= tasks->collectives[i].stream == stream;
    return uses;
}

/* Whether a queue's transfers would hold up the rest of the group, or be held up by it. */
static bool must_run_beside(const task_list_t *tasks, const task_list_t *task_lists)
{
    bool must = tasks->collective_count != 0;
    for (const task_list_t *other = task_lists; other && tasks->comm->is_on_gpu;
         other = other->next)
        for (size_t i = 0; i < tasks->stream_count && !must; i++)
            must = other != tasks && other->comm->device == tasks->comm->device &&
                   uses_stream(other, tasks->streams[i]);
    return must;
}

/* The transfers must progress together, so they go to the first stream, which the others join. */
static ncclResult_t order_transfer_streams(const task_list_t *tasks, bool first_follows)
{
    const cudaStream_t *streams = tasks->streams;
    size_t count = tasks->comm->is_on_gpu ? tasks->stream_count : 1;
    ncclResult_t result = ncclSuccess;
    for (size_t i = 1; i < count && result == ncclSuccess; i++)
        result = cc_nccl_order_streams(&tasks->comm->device->gpu, streams[first_follows ? i : 0],
                                       streams[first_follows ? 0 : i]);
    return result;
}

static ncclResult_t start_transfers(task_list_t *tasks, bool runs_beside)
{
    cc_nccl_comm_t *comm = tasks->comm;
    ncclResult_t result = order_transfer_streams(tasks, true);
    if (result != ncclSuccess)
        return result;
    cc_nccl_note_capture(comm, tasks->streams[0]);
    tasks->has_started_transfers = true;
    for (size_t i = 0; i < tasks->transfer_count; i++)
        comm->send_balance += tasks->transfers[i].is_send ? 1 : -1;
    tasks->must_join_transfers = runs_beside;
    unsigned flags = CCOMM_TRANSFERS_MAY_OVERLAP | (runs_beside ? CCOMM_TRANSFERS_BESIDE : 0);
    result =
        check_call(comm, ccomm_send_receive_with(comm->coll, tasks->transfers,
                                                 tasks->transfer_count, flags, tasks->streams[0]));
    return result == ncclSuccess && !runs_beside ? order_transfer_streams(tasks, false) : result;
}

static ncclResult_t join_transfers(const task_list_t *tasks)
{
    cc_nccl_comm_t *comm = tasks->comm;
    ncclResult_t result = check_call(comm, ccomm_send_receive_join(comm->coll, tasks->streams[0]));
    return result == ncclSuccess ? order_transfer_streams(tasks, false) : result;
}

static ncclResult_t launch_one_turn(task_list_t *tasks)
{
    ncclResult_t result = ncclSuccess;
    for (int i = 0; i < LAUNCHES_IN_A_TURN && tasks->launched < tasks->collective_count &&
                    result == ncclSuccess;
         i++)
        result = cc_nccl_launch_collective(tasks->comm, &tasks->collectives[tasks->launched++]);
    return result;
}

/* Launches the queues before `end`. All transfers start first, so that nothing can hold them up. */
static ncclResult_t launch_in_turns(task_list_t *task_lists, const task_list_t *end)
{
    ncclResult_t result = ncclSuccess;
    for (task_list_t *tasks = task_lists; tasks != end && result == ncclSuccess;
         tasks = tasks->next)
        if (tasks->transfer_count != 0)
            result = start_transfers(tasks, must_run_beside(tasks, task_lists));
    for (bool again = true; again && result == ncclSuccess;) {
        again = false;
        for (task_list_t *tasks = task_lists; tasks != end && result == ncclSuccess;
             tasks = tasks->next) {
            result = launch_one_turn(tasks);
            again |= tasks->launched < tasks->collective_count;
        }
    }
    cc_nccl_failure_t failure;
    failure.result = ncclSuccess;
    cc_nccl_failure_keep(&failure, result);
    for (task_list_t *tasks = task_lists; tasks != end; tasks = tasks->next)
        if (tasks->must_join_transfers)
            cc_nccl_failure_keep(&failure, join_transfers(tasks));
    return cc_nccl_failure_raise(&failure);
}

typedef struct launch_job {
    cc_nccl_job_t job;
    task_list_t *tasks;
} launch_job_t;

static ncclResult_t run_launch(cc_nccl_job_t *job)
{
    task_list_t *tasks = ((launch_job_t *)job)->tasks;
    return launch_in_turns(tasks, tasks->next);
}

/* A CPU rank's call returns when it is done, so each communicator needs a thread. */
static ncclResult_t launch_on_threads(task_list_t *task_lists)
{
    static const cc_nccl_job_type_t type = {.run = run_launch};
    cc_nccl_failure_t failure = {0};
    cc_nccl_job_t *jobs = NULL;
    for (task_list_t *tasks = task_lists; tasks; tasks = tasks->next) {
        launch_job_t *job = cc_nccl_job_new(&type, sizeof *job, tasks->comm, NULL);
        if (job)
            job->tasks = tasks;
        ncclResult_t result = job ? cc_nccl_job_submit(&job->job) : cc_nccl_fail_no_memory();
        if (result == ncclSuccess) {
            job->job.next_in_group = jobs;
            jobs = &job->job;
            continue;
        }
        cc_nccl_failure_keep(&failure, result);
        ccomm_comm_abort(tasks->comm->core); /* Or the other ranks would wait for this one. */
        if (job)
            cc_nccl_job_release(&job->job);
    }
    while (jobs) {
        cc_nccl_job_t *job = jobs;
        jobs = job->next_in_group;
        cc_nccl_failure_keep(&failure, cc_nccl_job_await(job, NULL));
        cc_nccl_job_release(job);
    }
    return cc_nccl_failure_raise(&failure);
}

/* The first of a rank's sends to itself, or of its receives, from `index` on. */
static size_t find_own(const task_list_t *tasks, size_t index, bool is_send)
{
    while (index < tasks->transfer_count && (tasks->transfers[index].peer != tasks->comm->rank ||
                                             (tasks->transfers[index].is_send != 0) != is_send))
        index++;
    return index;
}

/* The collectives would refuse these too, but only after the rest of the group had been launched.
 */
static ncclResult_t check_self_transfers(const task_list_t *tasks)
{
    size_t end = tasks->transfer_count;
    size_t send = find_own(tasks, 0, true);
    size_t receive = find_own(tasks, 0, false);
    while (send < end && receive < end &&
           tasks->transfers[send].bytes == tasks->transfers[receive].bytes) {
        send = find_own(tasks, send + 1, true);
        receive = find_own(tasks, receive + 1, false);
    }
    if (send == end && receive == end)
        return ncclSuccess;
    return cc_nccl_fail(ncclInvalidUsage,
                        "what rank %d sends to itself is not what it receives from itself: pair "
                        "them in the same group, with equal lengths",
                        tasks->comm->rank);
}

static ncclResult_t enter_task_list(const task_list_t *tasks)
{
    cc_nccl_poll_failure(tasks->comm);
    ncclResult_t result = check_self_transfers(tasks);
    return result == ncclSuccess ? cc_nccl_comm_enter(tasks->comm) : result;
}

ncclResult_t launch_task_lists(task_list_t *task_lists)
{
    ncclResult_t result = ncclSuccess;
    task_list_t *unentered = task_lists;
    while (unentered && (result = enter_task_list(unentered)) == ncclSuccess)
        unentered = unentered->next;
    if (task_lists && result == ncclSuccess)
        result = task_lists->next && !task_lists->comm->is_on_gpu
                     ? launch_on_threads(task_lists)
                     : launch_in_turns(task_lists, NULL);
    for (task_list_t *tasks = task_lists; tasks != unentered; tasks = tasks->next)
        cc_nccl_comm_leave(tasks->comm);
    return result;
}

void skip_task_lists(const task_list_t *task_lists)
{
    for (const task_list_t *tasks = task_lists; tasks; tasks = tasks->next) {
        size_t calls = tasks->collective_count - tasks->launched;
        size_t transfers = tasks->has_started_transfers ? 0 : tasks->transfer_count;
        if ((calls == 0 && transfers == 0) || cc_nccl_comm_enter(tasks->comm) != ncclSuccess)
            continue;
        cudaStream_t stream =
            calls != 0 ? tasks->collectives[tasks->launched].stream : tasks->streams[0];
        cc_nccl_note_capture(tasks->comm, stream);
        ccomm_coll_skip(tasks->comm->coll, calls, tasks->transfers, transfers, stream);
        cc_nccl_comm_leave(tasks->comm);
    }
}
