/* The collectives, send and receive. Each is checked at its call, also within a group. */
#include <ccomm/collectives/arithmetic.h>

#include "group.h"
#include "operators.h"

typedef struct request {
    ccomm_collective_t collective;
    const void *send;
    void *receive;
    size_t count;
    ncclDataType_t type;
    ncclRedOp_t op;
    int root;
    const ncclCollConfig_t *config;
} request_t;

/*
 * All but the event in a config tunes what only NCCL has. The event is recorded just before the
 * launch, as NCCL does with a CUDA that cannot signal a launch's completion. Recording it
 * afterwards would make its waiters wait for the peers too.
 */
static ncclResult_t apply_config(const cc_nccl_comm_t *comm, const ncclCollConfig_t *config,
                                 cudaStream_t stream)
{
    if (!config)
        return ncclSuccess;
    if (config->magic != NCCL_API_MAGIC || config->size < offsetof(ncclCollConfig_t, ext))
        return cc_nccl_fail(ncclInvalidArgument,
                            "give an ncclCollConfig_t that starts as NCCL_COLLCONFIG_INITIALIZER");
    /* An older NCCL's struct ends before the event. */
    if (config->size < sizeof *config || !config->launchCompletionEvent || !comm->is_on_gpu)
        return ncclSuccess;
    return cc_nccl_record_event(&comm->device->gpu, config->launchCompletionEvent, stream);
}

static ncclResult_t submit_collective(cc_nccl_comm_t *comm, const request_t *request,
                                      cudaStream_t stream)
{
    cc_nccl_collective_t collective = {.call = CCOMM_COLL_CALL_INIT, .stream = stream};
    collective.call.collective = request->collective;
    collective.call.send = request->send;
    collective.call.receive = request->receive;
    collective.call.count = request->count;
    collective.call.root = request->root;
    ncclResult_t result = cc_nccl_comm_enter(comm);
    if (result != ncclSuccess)
        return result;
    result = apply_config(comm, request->config, stream);
    if (result == ncclSuccess)
        result = cc_nccl_read_type(request->type, &collective.call.type);
    if (result == ncclSuccess)
        result = read_operator(comm, request->op, &collective);
    /* A call that is refused here is queued too, so that its failed group tells the peers of it. */
    bool defers = cc_nccl_is_in_group() || result != ncclSuccess;
    if (result == ncclSuccess)
        result = defers ? cc_nccl_check_collective(comm, &collective)
                        : cc_nccl_launch_collective(comm, &collective);
    cc_nccl_comm_leave(comm);
    ncclResult_t queued = defers ? cc_nccl_defer_collective(comm, &collective) : ncclSuccess;
    return queued != ncclSuccess ? queued : result;
}

static ncclResult_t call(const char *function, request_t request, ncclComm_t handle,
                         cudaStream_t stream)
{
    cc_nccl_comm_t *comm;
    ncclResult_t result = cc_nccl_comm_find(handle, &comm);
    if (result == ncclSuccess)
        result = cc_nccl_comm_release(comm, submit_collective(comm, &request, stream));
    return cc_nccl_end_call(function, result);
}

ncclResult_t ncclAllReduce(const void *send, void *receive, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream)
{
    request_t request = {CCOMM_ALL_REDUCE, send, receive, count, type, op, 0, NULL};
    return call(__func__, request, comm, stream);
}
CC_NCCL_PROFILING_NAME(ncclAllReduce);

ncclResult_t ncclAllReduceConfig(const void *send, void *receive, size_t count, ncclDataType_t type,
                                 ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t *config)
{
    request_t request = {CCOMM_ALL_REDUCE, send, receive, count, type, op, 0, config};
    return call(__func__, request, comm, stream);
}
CC_NCCL_PROFILING_NAME(ncclAllReduceConfig);

ncclResult_t ncclReduceScatter(const void *send, void *receive, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream)
{
    request_t request = {CCOMM_REDUCE_SCATTER, send, receive, count, type, op, 0, NULL};
    return call(__func__, request, comm, stream);
}
CC_NCCL_PROFILING_NAME(ncclReduceScatter);

ncclResult_t ncclReduceScatterConfig(const void *send, void *receive, size_t count,
                                     ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                                     cudaStream_t stream, const ncclCollConfig_t *config)
{
    request_t request = {CCOMM_REDUCE_SCATTER, send, receive, count, type, op, 0, config};
    return call(__func__, request, comm, stream);
}
CC_NCCL_PROFILING_NAME(ncclReduceScatterConfig);

ncclResult_t ncclReduce(const void *send, void *receive, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream)
{
    request_t request = {CCOMM_REDUCE, send, receive, count, type, op, root, NULL};
    return call(__func__, request, comm, stream);
}
CC_NCCL_PROFILING_NAME(ncclReduce);

ncclResult_t ncclReduceConfig(const void *send, void *receive, size_t count, ncclDataType_t type,
                              ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream,
                              const ncclCollConfig_t *config)
{
    request_t request = {CCOMM_REDUCE, send, receive, count, type, op, root, config};
    return call(__func__, request, comm, stream);
}
CC_NCCL_PROFILING_NAME(ncclReduceConfig);

ncclResult_t ncclAllGather(const void *send, void *receive, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream)
{
    request_t request = {CCOMM_ALL_GATHER, send, receive, count, type, ncclSum, 0, NULL};
    return call(__func__, request, comm, stream);
}
CC_NCCL_PROFILING_NAME(ncclAllGather);

ncclResult_t ncclAllGatherConfig(const void *send, void *receive, size_t count, ncclDataType_t type,
                                 ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t *config)
{
    request_t request = {CCOMM_ALL_GATHER, send, receive, count, type, ncclSum, 0, config};
    return call(__func__, request, comm, stream);
}
CC_NCCL_PROFILING_NAME(ncclAllGatherConfig);

ncclResult_t ncclAlltoAll(const void *send, void *receive, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream)
{
    request_t request = {CCOMM_ALL_TO_ALL, send, receive, count, type, ncclSum, 0, NULL};
    return call(__func__, request, comm, stream);
}
CC_NCCL_PROFILING_NAME(ncclAlltoAll);

ncclResult_t ncclAlltoAllConfig(const void *send, void *receive, size_t count, ncclDataType_t type,
                                ncclComm_t comm, cudaStream_t stream,
                                const ncclCollConfig_t *config)
{
    request_t request = {CCOMM_ALL_TO_ALL, send, receive, count, type, ncclSum, 0, config};
    return call(__func__, request, comm, stream);
}
CC_NCCL_PROFILING_NAME(ncclAlltoAllConfig);

ncclResult_t ncclBroadcast(const void *send, void *receive, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream)
{
    request_t request = {CCOMM_BROADCAST, send, receive, count, type, ncclSum, root, NULL};
    return call(__func__, request, comm, stream);
}
CC_NCCL_PROFILING_NAME(ncclBroadcast);

ncclResult_t ncclBroadcastConfig(const void *send, void *receive, size_t count, ncclDataType_t type,
                                 int root, ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t *config)
{
    request_t request = {CCOMM_BROADCAST, send, receive, count, type, ncclSum, root, config};
    return call(__func__, request, comm, stream);
}
CC_NCCL_PROFILING_NAME(ncclBroadcastConfig);

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream)
{
    request_t request = {CCOMM_BROADCAST, buffer, buffer, count, type, ncclSum, root, NULL};
    return call(__func__, request, comm, stream);
}
CC_NCCL_PROFILING_NAME(ncclBcast);

ncclResult_t ncclGather(const void *send, void *receive, size_t count, ncclDataType_t type,
                        int root, ncclComm_t comm, cudaStream_t stream)
{
    request_t request = {CCOMM_GATHER, send, receive, count, type, ncclSum, root, NULL};
    return call(__func__, request, comm, stream);
}
CC_NCCL_PROFILING_NAME(ncclGather);

ncclResult_t ncclGatherConfig(const void *send, void *receive, size_t count, ncclDataType_t type,
                              int root, ncclComm_t comm, cudaStream_t stream,
                              const ncclCollConfig_t *config)
{
    request_t request = {CCOMM_GATHER, send, receive, count, type, ncclSum, root, config};
    return call(__func__, request, comm, stream);
}
CC_NCCL_PROFILING_NAME(ncclGatherConfig);

ncclResult_t ncclScatter(const void *send, void *receive, size_t count, ncclDataType_t type,
                         int root, ncclComm_t comm, cudaStream_t stream)
{
    request_t request = {CCOMM_SCATTER, send, receive, count, type, ncclSum, root, NULL};
    return call(__func__, request, comm, stream);
}
CC_NCCL_PROFILING_NAME(ncclScatter);

ncclResult_t ncclScatterConfig(const void *send, void *receive, size_t count, ncclDataType_t type,
                               int root, ncclComm_t comm, cudaStream_t stream,
                               const ncclCollConfig_t *config)
{
    request_t request = {CCOMM_SCATTER, send, receive, count, type, ncclSum, root, config};
    return call(__func__, request, comm, stream);
}
CC_NCCL_PROFILING_NAME(ncclScatterConfig);

static ncclResult_t check_transfer(const cc_nccl_comm_t *comm, size_t count,
                                   ncclDataType_t given_type, ccomm_coll_transfer_t *transfer)
{
    ccomm_type_t type;
    ncclResult_t result = cc_nccl_read_type(given_type, &type);
    if (result != ncclSuccess)
        return result;
    if (__builtin_mul_overflow(count, ccoll_type_bytes(type), &transfer->bytes) ||
        transfer->bytes > PTRDIFF_MAX)
        return cc_nccl_fail(ncclInvalidArgument, "a count of %zu is larger than any memory", count);
    if (transfer->peer < 0 || transfer->peer >= comm->size)
        return cc_nccl_fail(ncclInvalidArgument, "the peer is %d, but the ranks are 0 to %d",
                            transfer->peer, comm->size - 1);
    if (!transfer->data && count != 0)
        return cc_nccl_fail_null(transfer->is_send ? "send" : "receive");
    return ncclSuccess;
}

/* As with a collective, one that is refused is queued too. */
static ncclResult_t submit_transfer(cc_nccl_comm_t *comm, ccomm_coll_transfer_t transfer,
                                    size_t count, ncclDataType_t type, cudaStream_t stream)
{
    cc_nccl_lock();
    ncclResult_t result = cc_nccl_comm_check_ready(comm);
    cc_nccl_unlock();
    if (result != ncclSuccess)
        return result;
    result = check_transfer(comm, count, type, &transfer);
    ncclResult_t queued = cc_nccl_defer_transfer(comm, transfer, stream);
    return queued != ncclSuccess ? queued : result;
}

static ncclResult_t call_transfer(const char *function, ccomm_coll_transfer_t transfer,
                                  size_t count, ncclDataType_t type, ncclComm_t handle,
                                  cudaStream_t stream)
{
    cc_nccl_comm_t *comm;
    ncclResult_t result = cc_nccl_comm_find(handle, &comm);
    if (result == ncclSuccess)
        result = cc_nccl_comm_release(comm, submit_transfer(comm, transfer, count, type, stream));
    return cc_nccl_end_call(function, result);
}

ncclResult_t ncclSend(const void *send, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream)
{
    ccomm_coll_transfer_t transfer = {.data = (void *)send, .peer = peer, .is_send = 1};
    return call_transfer(__func__, transfer, count, type, comm, stream);
}
CC_NCCL_PROFILING_NAME(ncclSend);

ncclResult_t ncclRecv(void *receive, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream)
{
    ccomm_coll_transfer_t transfer = {.data = receive, .peer = peer};
    return call_transfer(__func__, transfer, count, type, comm, stream);
}
CC_NCCL_PROFILING_NAME(ncclRecv);
