#include "group.h"

#include <stdlib.h>

#include "estimate.h"

typedef struct group {
    unsigned depth;
    task_list_t *task_lists; /* In the order of their first calls, as are the jobs. */
    cc_nccl_job_t *jobs;
    cc_nccl_failure_t failure;
} group_t;

static _Thread_local group_t thread_group;

/* The calls that an open group holds are the parent's to carry out. */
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
        cc_nccl_lock();
        comm->references++;
        cc_nccl_unlock();
    }
    return *entry;
}

/* Gives an array with room for one more, or null. It doubles at every power of two. */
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

/* Empties the group. Its jobs are those that were never submitted. */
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

/* Moves jobs from the group to the list that it gives, until one fails. */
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

/* Gives whether any job goes on. */
static bool run_jobs(group_t *group)
{
    cc_nccl_job_t *jobs = submit_jobs(group);
    bool any_is_in_progress = false;
    /* Those that did start may need one that did not, so after a failure none is waited for. */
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

/* Operations come first, because a job may be the end of their communicator. */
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
    /* Simulated calls were never meant for the peers, so even a failed simulation skips none. */
    if (group->depth == 0) {
        cc_nccl_failure_t failure = group->failure;
        discard_group(group);
        group->failure = failure;
    }
    return cc_nccl_end_call(__func__, result);
}
CC_NCCL_PROFILING_NAME(ncclGroupSimulateEnd);
