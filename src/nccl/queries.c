/* What a caller can ask of a communicator. None of it calls CUDA or waits. */
#include "close.h"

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
