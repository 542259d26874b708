/* What a caller can ask about a communicator. None of it calls CUDA or waits. */
#include <string.h>

#include "comm.h"

static ncclResult_t async_state_of(cc_nccl_comm_t *comm)
{
    cc_nccl_poll_failure(comm);
    cc_nccl_lock();
    ncclResult_t state =
        comm->phase == CC_NCCL_REVOKED ? ncclSuccess : cc_nccl_failure_raise(&comm->failure);
    if (comm->in_progress != 0 || (comm->phase == CC_NCCL_FORMING && state == ncclSuccess))
        state = ncclInProgress;
    cc_nccl_unlock();
    return state;
}

static ncclResult_t find_for(ncclComm_t handle, const void *answer, cc_nccl_comm_t **comm)
{
    return answer ? cc_nccl_comm_find(handle, comm)
                  : cc_nccl_fail(ncclInvalidArgument, "the pointer for the answer is null");
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state)
{
    cc_nccl_comm_t *found;
    ncclResult_t result = find_for(comm, state, &found);
    if (result != ncclSuccess)
        return cc_nccl_report(__func__, result);
    *state = async_state_of(found);
    if (cc_nccl_is_error(*state) && atomic_exchange(&found->has_logged_failure, true))
        cc_nccl_set_last_error(__func__);
    else
        cc_nccl_report(__func__, *state);
    return cc_nccl_comm_release(found, ncclSuccess);
}
CC_NCCL_PROFILING_NAME(ncclCommGetAsyncError);

const char *ncclGetLastError(ncclComm_t comm)
{
    cc_nccl_comm_t *found;
    if (cc_nccl_comm_find(comm, &found) == ncclSuccess &&
        cc_nccl_is_error(cc_nccl_comm_release(found, async_state_of(found))))
        cc_nccl_set_last_error("the communicator has failed");
    return cc_nccl_last_error();
}
CC_NCCL_PROFILING_NAME(ncclGetLastError);

static ncclResult_t read_rank_or_size(ncclComm_t handle, bool wants_rank, int *answer)
{
    cc_nccl_comm_t *comm;
    ncclResult_t result = find_for(handle, answer, &comm);
    if (result != ncclSuccess)
        return result;
    cc_nccl_lock();
    if (comm->phase == CC_NCCL_FORMING || comm->phase == CC_NCCL_CLOSED)
        result = cc_nccl_comm_check_ready(comm);
    else
        *answer = wants_rank ? comm->rank : comm->size;
    cc_nccl_unlock();
    return cc_nccl_comm_release(comm, result);
}

ncclResult_t ncclCommCount(ncclComm_t comm, int *size)
{
    return cc_nccl_report(__func__, read_rank_or_size(comm, false, size));
}
CC_NCCL_PROFILING_NAME(ncclCommCount);

ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank)
{
    return cc_nccl_report(__func__, read_rank_or_size(comm, true, rank));
}
CC_NCCL_PROFILING_NAME(ncclCommUserRank);

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int *device)
{
    cc_nccl_comm_t *found;
    ncclResult_t result = find_for(comm, device, &found);
    if (result != ncclSuccess)
        return cc_nccl_report(__func__, result);
    *device = found->ordinal;
    return cc_nccl_comm_release(found, ncclSuccess);
}
CC_NCCL_PROFILING_NAME(ncclCommCuDevice);

/* Every field that is left at zero says that its feature is absent. */
static void fill_properties(const cc_nccl_comm_t *comm, ncclCommProperties_t *given)
{
    const size_t head = offsetof(ncclCommProperties_t, rank);
    ncclCommProperties_t all;
    memset(&all, 0, sizeof all);
    all.rank = comm->rank;
    all.nRanks = comm->size;
    all.cudaDev = comm->ordinal;
    all.nvmlDev = -1;
    all.nLsaTeams = comm->size / cc_nccl_lsa_size(comm);
    all.hostRmaSupport = !comm->is_on_gpu || all.nLsaTeams == 1;
    all.commHash = comm->hash;
    /* An older NCCL's struct is shorter. */
    size_t bytes = given->size < sizeof all ? given->size : sizeof all;
    memcpy((char *)given + head, (char *)&all + head, bytes - head);
}

static ncclResult_t query_properties(ncclComm_t handle, ncclCommProperties_t *properties)
{
    if (!properties)
        return cc_nccl_fail_null("properties");
    if (properties->magic != NCCL_API_MAGIC ||
        properties->size < offsetof(ncclCommProperties_t, rank))
        return cc_nccl_fail(
            ncclInvalidUsage,
            "give an ncclCommProperties_t that starts as NCCL_COMM_PROPERTIES_INITIALIZER");
    cc_nccl_comm_t *comm;
    ncclResult_t result = cc_nccl_comm_find(handle, &comm);
    if (result != ncclSuccess)
        return result;
    cc_nccl_lock();
    result = cc_nccl_comm_check_formed(comm);
    cc_nccl_unlock();
    if (result == ncclSuccess)
        fill_properties(comm, properties);
    return cc_nccl_comm_release(comm, result);
}

ncclResult_t ncclCommQueryProperties(ncclComm_t comm, ncclCommProperties_t *properties)
{
    return cc_nccl_report(__func__, query_properties(comm, properties));
}
CC_NCCL_PROFILING_NAME(ncclCommQueryProperties);
