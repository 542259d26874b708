/* First how task lists are launched, then their estimated time, and then the thread's group. */
#include "group.h"

#include <ccomm/collectives/arithmetic.h>
#include <stdlib.h>

#include "../collectives/nccl_support.h"

/* A group's operations on one communicator, to which it holds a reference. */
typedef struct task_list {
    struct task_list *next;
    cc_nccl_comm_t *comm;
    cc_nccl_collective_t *collectives;
    ccomm_coll_transfer_t *transfers;
    cudaStream_t *streams; /* The transfers' streams, each listed once. */
    size_t collective_count;
    size_t transfer_count;
    size_t stream_count;
    size_t launched; /* How many of the collectives have been launched. */
    bool has_started_transfers;
    bool must_join_transfers;
} task_list_t;

enum {
    /*
     * A launch blocks once its stream holds about 1000 unfinished ones. Those may be waiting for a
     * rank that this thread has yet to launch for, so a group's communicators take turns.
     */
    LAUNCHES_IN_A_TURN = 64
};

/*
 * Records that a graph uses the communicator, since closing it must allow for replays. A replay may
 * even come after the last communicator is gone, and needs the context's memory to find that out.
 * So this takes a reference to the device that is never released.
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

/*
 * Whether a task list's sends and receives would block the rest of the group, or be blocked by it,
 * if they ran in stream order.
 */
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

/*
 * A group's sends and receives must progress together, so they are one launch on the first of their
 * streams. Before it, that stream waits for the others, and after it the others wait for that one.
 */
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

/*
 * Launches the task lists before `end`. All sends and receives start first, so that no collective
 * can hold them up.
 */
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

/*
 * A CPU rank's call blocks until it has finished, so each communicator of a group needs a thread.
 */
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
        /* Otherwise the other ranks would wait for this one. */
        ccomm_comm_abort(tasks->comm->core);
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

/* The collectives refuse these too, but only after the rest of the group has been launched. */
static ncclResult_t check_self_transfers(const task_list_t *tasks)
{
    size_t count = tasks->transfer_count;
    if (cc_coll_find_unpaired_self_transfer(tasks->transfers, count, tasks->comm->rank) == count)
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

/* If any of the communicators is not ready, this launches nothing. */
static ncclResult_t launch_task_lists(task_list_t *task_lists)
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

/* Tells the peers what a failed group has not launched, so that they do not wait for it. */
static void skip_task_lists(const task_list_t *task_lists)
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

/*
 * ncclGroupSimulateEnd() counts a latency for each launch, and the busiest rank's bytes at a
 * nominal rate. That is good only for comparing one choice with another.
 */
typedef struct link_model {
    double microseconds;
    double bytes_per_microsecond;
} link_model_t;

static const link_model_t within_a_node = {5, 200e3};
static const link_model_t between_nodes = {30, 20e3};

static double parts_moved(ccomm_collective_t collective, double ranks)
{
    if (collective == CCOMM_ALL_REDUCE || collective == CCOMM_REDUCE ||
        collective == CCOMM_BROADCAST)
        return 2 * (ranks - 1) / ranks;
    return ranks - 1;
}

static double estimate_task_list(const task_list_t *tasks)
{
    ccomm_rank_info_t info = CCOMM_RANK_INFO_INIT;
    ccomm_comm_rank_info(tasks->comm->core, 0, &info);
    link_model_t model = info.node_count > 1 ? between_nodes : within_a_node;

    double received = 0;
    double sent = 0;
    for (size_t i = 0; i < tasks->transfer_count; i++)
        *(tasks->transfers[i].is_send ? &sent : &received) += (double)tasks->transfers[i].bytes;
    double bytes = sent > received ? sent : received;
    for (size_t i = 0; i < tasks->collective_count; i++) {
        const ccomm_coll_call_t *call = &tasks->collectives[i].call;
        bytes += (double)(call->count * ccoll_type_bytes(call->type)) *
                 parts_moved(call->collective, tasks->comm->size);
    }
    size_t launches = tasks->collective_count + (tasks->transfer_count != 0);
    return (double)launches * model.microseconds + bytes / model.bytes_per_microsecond;
}

/* Communicators run side by side, so the slowest gives the group's time. */
static float estimate_microseconds(const task_list_t *task_lists)
{
    double slowest = 0;
    for (const task_list_t *tasks = task_lists; tasks; tasks = tasks->next) {
        double microseconds = estimate_task_list(tasks);
        slowest = microseconds > slowest ? microseconds : slowest;
    }
    return (float)slowest;
}

typedef struct group {
    unsigned depth;
    task_list_t *task_lists; /* Both lists are in the order of the calls. */
    cc_nccl_job_t *jobs;
    cc_nccl_failure_t failure;
} group_t;

static _Thread_local group_t thread_group;

/* If a process forks within a group, only the parent carries out the recorded calls. */
CC_IN_FORKED_CHILD(disown_group)
{
    if (thread_group.task_lists || thread_group.jobs)
        cc_nccl_failure_keep(&thread_group.failure,
                             cc_nccl_fail(ncclInvalidUsage,
                                          "the group's calls belong to the process that "
                                          "forked this one: end the group there"));
    thread_group.task_lists = NULL;
    thread_group.jobs = NULL;
}

bool cc_nccl_is_in_group(void)
{
    return thread_group.depth != 0;
}

static task_list_t *task_list_of(cc_nccl_comm_t *comm)
{
    task_list_t **entry = &thread_group.task_lists;
    while (*entry && (*entry)->comm != comm)
        entry = &(*entry)->next;
    if (*entry)
        return *entry;
    *entry = calloc(1, sizeof **entry);
    if (*entry) {
        (*entry)->comm = comm;
        cc_nccl_comm_retain(comm);
    }
    return *entry;
}

/*
 * Gives the array with room for one more element, or null. Its capacity is the next power of two.
 */
static void *grow_array(void *array, size_t count, size_t element_bytes)
{
    bool is_full = (count & (count - 1)) == 0;
    return is_full ? realloc(array, (count ? 2 * count : 1) * element_bytes) : array;
}

ncclResult_t cc_nccl_defer_collective(cc_nccl_comm_t *comm, const cc_nccl_collective_t *collective)
{
    task_list_t *tasks = task_list_of(comm);
    cc_nccl_collective_t *collectives =
        tasks ? grow_array(tasks->collectives, tasks->collective_count, sizeof *collectives) : NULL;
    if (!collectives)
        return cc_nccl_fail_no_memory();
    tasks->collectives = collectives;
    collectives[tasks->collective_count++] = *collective;
    return ncclSuccess;
}

static bool add_stream(task_list_t *tasks, cudaStream_t stream)
{
    for (size_t i = 0; i < tasks->stream_count; i++)
        if (tasks->streams[i] == stream)
            return true;
    cudaStream_t *streams = grow_array(tasks->streams, tasks->stream_count, sizeof(cudaStream_t));
    if (!streams)
        return false;
    tasks->streams = streams;
    streams[tasks->stream_count++] = stream;
    return true;
}

ncclResult_t cc_nccl_defer_transfer(cc_nccl_comm_t *comm, ccomm_coll_transfer_t transfer,
                                    cudaStream_t stream)
{
    task_list_t *tasks = task_list_of(comm);
    ccomm_coll_transfer_t *transfers =
        tasks && add_stream(tasks, stream)
            ? grow_array(tasks->transfers, tasks->transfer_count, sizeof *transfers)
            : NULL;
    if (!transfers)
        return cc_nccl_fail_no_memory();
    tasks->transfers = transfers;
    transfers[tasks->transfer_count++] = transfer;
    return ncclSuccess;
}

void cc_nccl_defer_job(cc_nccl_job_t *job)
{
    cc_nccl_job_t **entry = &thread_group.jobs;
    while (*entry)
        entry = &(*entry)->next_in_group;
    *entry = job;
}

ncclResult_t cc_nccl_defer_call(const cc_nccl_job_type_t *type, ncclComm_t handle,
                                bool always_blocks)
{
    cc_nccl_comm_t *comm;
    ncclResult_t result = cc_nccl_comm_find(handle, &comm);
    if (result != ncclSuccess)
        return result;
    if (!type)
        return cc_nccl_comm_release(comm, ncclSuccess);
    cc_nccl_job_t *job = cc_nccl_job_new(type, sizeof *job, comm, NULL);
    if (job) {
        job->is_in_progress = !always_blocks && !comm->options.is_blocking;
        cc_nccl_defer_job(job);
    }
    return cc_nccl_comm_release(comm, job ? ncclSuccess : cc_nccl_fail_no_memory());
}

void cc_nccl_defer_before_waits(cc_nccl_job_t *job)
{
    cc_nccl_job_t **entry = &thread_group.jobs;
    while (*entry && !(*entry)->waits_for_signal)
        entry = &(*entry)->next_in_group;
    job->next_in_group = *entry;
    *entry = job;
}

static void undo(cc_nccl_job_t *job)
{
    if (job->type->undo)
        job->type->undo(job);
}

/* Empties the group, and undoes the jobs that are still in it, which were never submitted. */
static void discard_group(group_t *group)
{
    while (group->task_lists) {
        task_list_t *tasks = group->task_lists;
        group->task_lists = tasks->next;
        cc_nccl_comm_release(tasks->comm, ncclSuccess);
        free(tasks->collectives);
        free(tasks->transfers);
        free((void *)tasks->streams);
        free(tasks);
    }
    while (group->jobs) {
        cc_nccl_job_t *job = group->jobs;
        group->jobs = job->next_in_group;
        undo(job);
        cc_nccl_job_release(job);
    }
    group->failure.result = ncclSuccess;
}

/* Starts and submits the group's jobs until one fails. It gives the list of those submitted. */
static cc_nccl_job_t *submit_jobs(group_t *group)
{
    cc_nccl_job_t *submitted = NULL;
    cc_nccl_job_t **end = &submitted;
    while (group->jobs && group->failure.result == ncclSuccess) {
        cc_nccl_job_t *job = group->jobs;
        ncclResult_t result = job->type->start ? job->type->start(job) : ncclSuccess;
        if (result == ncclSuccess)
            result = cc_nccl_job_submit(job);
        cc_nccl_failure_keep(&group->failure, result);
        if (result == ncclSuccess) {
            group->jobs = job->next_in_group;
            job->next_in_group = NULL;
            *end = job;
            end = &job->next_in_group;
        }
    }
    return submitted;
}

/* Runs the group's jobs, and waits for the blocking ones. Gives whether any is left in progress. */
static bool run_jobs(group_t *group)
{
    cc_nccl_job_t *jobs = submit_jobs(group);
    bool any_is_in_progress = false;
    /*
     * A job that has started may depend on one that has not, so after a failure none is waited for.
     */
    for (cc_nccl_job_t *job = jobs; job; job = job->next_in_group)
        if (job->is_in_progress)
            any_is_in_progress = true;
        else if (group->failure.result == ncclSuccess)
            cc_nccl_failure_keep(&group->failure, cc_nccl_job_await(job, NULL));
    while (jobs) {
        cc_nccl_job_t *job = jobs;
        jobs = job->next_in_group;
        if (group->failure.result != ncclSuccess)
            undo(job);
        cc_nccl_job_release(job);
    }
    return any_is_in_progress;
}

/* The tasks are launched before the jobs run, because a job may destroy their communicator. */
static ncclResult_t run_group(group_t *group)
{
    if (group->failure.result == ncclSuccess)
        cc_nccl_failure_keep(&group->failure, launch_task_lists(group->task_lists));
    if (group->failure.result != ncclSuccess)
        skip_task_lists(group->task_lists);
    bool is_in_progress = run_jobs(group);
    ncclResult_t result = group->failure.result;
    discard_group(group);
    if (result == ncclSuccess)
        return is_in_progress ? ncclInProgress : ncclSuccess;
    return cc_nccl_fail(result, "%s", group->failure.text);
}

ncclResult_t cc_nccl_end_call(const char *function, ncclResult_t result)
{
    group_t *group = &thread_group;
    cc_nccl_failure_keep(&group->failure, result);
    return cc_nccl_report(function, group->depth == 0 ? run_group(group) : result);
}

ncclResult_t ncclGroupStart(void)
{
    thread_group.depth++;
    return ncclSuccess;
}
CC_NCCL_PROFILING_NAME(ncclGroupStart);

static ncclResult_t leave_group(group_t *group)
{
    if (group->depth == 0)
        return cc_nccl_fail(ncclInvalidUsage,
                            "this thread is in no group: call ncclGroupStart() first");
    group->depth--;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void)
{
    return cc_nccl_end_call(__func__, leave_group(&thread_group));
}
CC_NCCL_PROFILING_NAME(ncclGroupEnd);

ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t *info)
{
    group_t *group = &thread_group;
    ncclResult_t result = leave_group(group);
    if (result == ncclSuccess &&
        (!info || info->magic != CC_NCCL_SIM_INFO_MAGIC || info->size < sizeof *info))
        result = cc_nccl_fail(ncclInvalidArgument,
                              "give an ncclSimInfo_t that starts as NCCL_SIM_INFO_INITIALIZER");
    if (result == ncclSuccess && group->depth == 0 && group->failure.result == ncclSuccess)
        info->estimatedTime = estimate_microseconds(group->task_lists);
    /*
     * Peers do not expect simulated calls, so they are dropped without notice, even after a
     * failure.
     */
    if (group->depth == 0) {
        cc_nccl_failure_t failure = group->failure;
        discard_group(group);
        group->failure = failure;
    }
    return cc_nccl_end_call(__func__, result);
}
CC_NCCL_PROFILING_NAME(ncclGroupSimulateEnd);
