/* The collectives' Config forms. All but the event in a config tunes what only NCCL has. */
#include "group.h"

/*
 * The event is recorded just before the launch, as NCCL does with a CUDA that cannot signal a
 * launch's completion. Recording it afterwards would make its waiters wait for the peers too.
 */
static ncclResult_t apply(const ncclCollConfig_t *config, ncclComm_t handle, cudaStream_t stream)
{
    if (!config)
        return ncclSuccess;
    if (config->magic != NCCL_API_MAGIC || config->size < offsetof(ncclCollConfig_t, ext))
        return cc_nccl_fail(ncclInvalidArgument,
                            "give an ncclCollConfig_t that starts as NCCL_COLLCONFIG_INITIALIZER");
    /* An older NCCL's struct ends before the event. */
    if (config->size < sizeof *config || !config->launchCompletionEvent)
        return ncclSuccess;
    cc_nccl_comm_t *comm;
    ncclResult_t result = cc_nccl_comm_find(handle, &comm);
    if (result != ncclSuccess)
        return result;
    result = cc_nccl_comm_enter(comm);
    if (result == ncclSuccess) {
        if (comm->is_on_gpu)
            result =
                cc_nccl_record_event(&comm->device->gpu, config->launchCompletionEvent, stream);
        cc_nccl_comm_leave(comm);
    }
    return cc_nccl_comm_release(comm, result);
}

ncclResult_t ncclAllReduceConfig(const void *send, void *receive, size_t count, ncclDataType_t type,
                                 ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t *config)
{
    ncclResult_t result = apply(config, comm, stream);
    return result == ncclSuccess ? ncclAllReduce(send, receive, count, type, op, comm, stream)
                                 : cc_nccl_end_call(__func__, result);
}
CC_NCCL_PROFILING_NAME(ncclAllReduceConfig);

ncclResult_t ncclReduceScatterConfig(const void *send, void *receive, size_t count,
                                     ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                                     cudaStream_t stream, const ncclCollConfig_t *config)
{
    ncclResult_t result = apply(config, comm, stream);
    return result == ncclSuccess ? ncclReduceScatter(send, receive, count, type, op, comm, stream)
                                 : cc_nccl_end_call(__func__, result);
}
CC_NCCL_PROFILING_NAME(ncclReduceScatterConfig);

ncclResult_t ncclReduceConfig(const void *send, void *receive, size_t count, ncclDataType_t type,
                              ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream,
                              const ncclCollConfig_t *config)
{
    ncclResult_t result = apply(config, comm, stream);
    return result == ncclSuccess ? ncclReduce(send, receive, count, type, op, root, comm, stream)
                                 : cc_nccl_end_call(__func__, result);
}
CC_NCCL_PROFILING_NAME(ncclReduceConfig);

ncclResult_t ncclAllGatherConfig(const void *send, void *receive, size_t count, ncclDataType_t type,
                                 ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t *config)
{
    ncclResult_t result = apply(config, comm, stream);
    return result == ncclSuccess ? ncclAllGather(send, receive, count, type, comm, stream)
                                 : cc_nccl_end_call(__func__, result);
}
CC_NCCL_PROFILING_NAME(ncclAllGatherConfig);

ncclResult_t ncclAlltoAllConfig(const void *send, void *receive, size_t count, ncclDataType_t type,
                                ncclComm_t comm, cudaStream_t stream,
                                const ncclCollConfig_t *config)
{
    ncclResult_t result = apply(config, comm, stream);
    return result == ncclSuccess ? ncclAlltoAll(send, receive, count, type, comm, stream)
                                 : cc_nccl_end_call(__func__, result);
}
CC_NCCL_PROFILING_NAME(ncclAlltoAllConfig);

ncclResult_t ncclBroadcastConfig(const void *send, void *receive, size_t count, ncclDataType_t type,
                                 int root, ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t *config)
{
    ncclResult_t result = apply(config, comm, stream);
    return result == ncclSuccess ? ncclBroadcast(send, receive, count, type, root, comm, stream)
                                 : cc_nccl_end_call(__func__, result);
}
CC_NCCL_PROFILING_NAME(ncclBroadcastConfig);

ncclResult_t ncclGatherConfig(const void *send, void *receive, size_t count, ncclDataType_t type,
                              int root, ncclComm_t comm, cudaStream_t stream,
                              const ncclCollConfig_t *config)
{
    ncclResult_t result = apply(config, comm, stream);
    return result == ncclSuccess ? ncclGather(send, receive, count, type, root, comm, stream)
                                 : cc_nccl_end_call(__func__, result);
}
CC_NCCL_PROFILING_NAME(ncclGatherConfig);

ncclResult_t ncclScatterConfig(const void *send, void *receive, size_t count, ncclDataType_t type,
                               int root, ncclComm_t comm, cudaStream_t stream,
                               const ncclCollConfig_t *config)
{
    ncclResult_t result = apply(config, comm, stream);
    return result == ncclSuccess ? ncclScatter(send, receive, count, type, root, comm, stream)
                                 : cc_nccl_end_call(__func__, result);
}
CC_NCCL_PROFILING_NAME(ncclScatterConfig);
