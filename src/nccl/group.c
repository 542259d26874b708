#include "group.h"

#include <stdlib.h>

#include "estimate.h"

typedef struct group {
    unsigned depth;
    cc_nccl_queue_t *queues; /* In the order of their first calls, as are the jobs. */
    cc_nccl_job_t *jobs;
    cc_nccl_failure_t failure;
} group_t;

static _Thread_local group_t own_group;

/* The calls that an open group holds are the parent's to carry out. */
CC_IN_FORKED_CHILD(disown_group)
{
    if (own_group.queues || own_group.jobs)
        cc_nccl_keep(&own_group.failure,
                     cc_nccl_fail(ncclInvalidUsage, "the group's calls belong to the process that "
                                                    "forked this one: end the group there"));
    own_group.queues = NULL;
    own_group.jobs = NULL;
}

bool cc_nccl_is_in_group(void)
{
    return own_group.depth != 0;
}

static cc_nccl_queue_t *queue_of(cc_nccl_comm_t *comm)
{
    cc_nccl_queue_t **place = &own_group.queues;
    while (*place && (*place)->comm != comm)
        place = &(*place)->next;
    if (*place)
        return *place;
    *place = calloc(1, sizeof **place);
    if (*place) {
        (*place)->comm = comm;
        cc_nccl_lock();
        comm->references++;
        cc_nccl_unlock();
    }
    return *place;
}

/* Gives an array with room for one more, or null. It doubles at every power of two. */
static void *grown(void *array, size_t count, size_t element_bytes)
{
    bool is_full = (count & (count - 1)) == 0;
    return is_full ? realloc(array, (count ? 2 * count : 1) * element_bytes) : array;
}

ncclResult_t cc_nccl_defer_collective(cc_nccl_comm_t *comm, const cc_nccl_collective_t *collective)
{
    cc_nccl_queue_t *queue = queue_of(comm);
    cc_nccl_collective_t *collectives =
        queue ? grown(queue->collectives, queue->collective_count, sizeof *collectives) : NULL;
    if (!collectives)
        return cc_nccl_fail_no_memory();
    queue->collectives = collectives;
    collectives[queue->collective_count++] = *collective;
    return ncclSuccess;
}

static bool note_stream(cc_nccl_queue_t *queue, cudaStream_t stream)
{
    for (size_t i = 0; i < queue->stream_count; i++)
        if (queue->streams[i] == stream)
            return true;
    cudaStream_t *streams = grown(queue->streams, queue->stream_count, sizeof(cudaStream_t));
    if (!streams)
        return false;
    queue->streams = streams;
    streams[queue->stream_count++] = stream;
    return true;
}

ncclResult_t cc_nccl_defer_transfer(cc_nccl_comm_t *comm, ccomm_coll_transfer_t transfer,
                                    cudaStream_t stream)
{
    cc_nccl_queue_t *queue = queue_of(comm);
    ccomm_coll_transfer_t *transfers =
        queue && note_stream(queue, stream)
            ? grown(queue->transfers, queue->transfer_count, sizeof *transfers)
            : NULL;
    if (!transfers)
        return cc_nccl_fail_no_memory();
    queue->transfers = transfers;
    transfers[queue->transfer_count++] = transfer;
    return ncclSuccess;
}

void cc_nccl_defer_job(cc_nccl_job_t *job)
{
    cc_nccl_job_t **place = &own_group.jobs;
    while (*place)
        place = &(*place)->next_in_group;
    *place = job;
}

void cc_nccl_defer_before_waits(cc_nccl_job_t *job)
{
    cc_nccl_job_t **place = &own_group.jobs;
    while (*place && !(*place)->waits_for_signal)
        place = &(*place)->next_in_group;
    job->next_in_group = *place;
    *place = job;
}

static void undo(cc_nccl_job_t *job)
{
    if (job->type->undo)
        job->type->undo(job);
}

/* Empties the group. Its jobs are those that were never submitted. */
static void discard(group_t *group)
{
    while (group->queues) {
        cc_nccl_queue_t *queue = group->queues;
        group->queues = queue->next;
        cc_nccl_comm_release(queue->comm, ncclSuccess);
        free(queue->collectives);
        free(queue->transfers);
        free((void *)queue->streams);
        free(queue);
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
        cc_nccl_keep(&group->failure, result);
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
    bool any_goes_on = false;
    /* Those that did start may need one that did not, so after a failure none is waited for. */
    for (cc_nccl_job_t *job = jobs; job; job = job->next_in_group)
        if (job->is_in_progress)
            any_goes_on = true;
        else if (group->failure.result == ncclSuccess)
            cc_nccl_keep(&group->failure, cc_nccl_job_await(job, NULL));
    while (jobs) {
        cc_nccl_job_t *job = jobs;
        jobs = job->next_in_group;
        if (group->failure.result != ncclSuccess)
            undo(job);
        cc_nccl_job_release(job);
    }
    return any_goes_on;
}

/* Operations come first, because a job may be the end of their communicator. */
static ncclResult_t carry_out(group_t *group)
{
    if (group->failure.result == ncclSuccess)
        cc_nccl_keep(&group->failure, cc_nccl_launch_queues(group->queues));
    if (group->failure.result != ncclSuccess)
        cc_nccl_skip_queues(group->queues);
    bool goes_on = run_jobs(group);
    ncclResult_t result = group->failure.result;
    discard(group);
    if (result == ncclSuccess)
        return goes_on ? ncclInProgress : ncclSuccess;
    return cc_nccl_fail(result, "%s", group->failure.text);
}

ncclResult_t cc_nccl_end_call(const char *function, ncclResult_t result)
{
    group_t *group = &own_group;
    cc_nccl_keep(&group->failure, result);
    return cc_nccl_report(function, group->depth == 0 ? carry_out(group) : result);
}

ncclResult_t ncclGroupStart(void)
{
    own_group.depth++;
    return ncclSuccess;
}
CC_NCCL_PROFILING_NAME(ncclGroupStart);

static ncclResult_t leave(group_t *group)
{
    if (group->depth == 0)
        return cc_nccl_fail(ncclInvalidUsage,
                            "this thread is in no group: call ncclGroupStart() first");
    group->depth--;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void)
{
    return cc_nccl_end_call(__func__, leave(&own_group));
}
CC_NCCL_PROFILING_NAME(ncclGroupEnd);

ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t *info)
{
    group_t *group = &own_group;
    ncclResult_t result = leave(group);
    if (result == ncclSuccess &&
        (!info || info->magic != CC_NCCL_SIM_INFO_MAGIC || info->size < sizeof *info))
        result = cc_nccl_fail(ncclInvalidArgument,
                              "give an ncclSimInfo_t that starts as NCCL_SIM_INFO_INITIALIZER");
    if (result == ncclSuccess && group->depth == 0 && group->failure.result == ncclSuccess)
        info->estimatedTime = cc_nccl_estimate_microseconds(group->queues);
    /* Simulated calls were never meant for the peers, so even a failed simulation skips none. */
    if (group->depth == 0) {
        cc_nccl_failure_t failure = group->failure;
        discard(group);
        group->failure = failure;
    }
    return cc_nccl_end_call(__func__, result);
}
CC_NCCL_PROFILING_NAME(ncclGroupSimulateEnd);
