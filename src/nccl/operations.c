/*
 * Reduction operators, the collectives, ncclSend() and ncclRecv(). Each operation's arguments are
 * checked when it is called, even within a group.
 */
#include "operations.h"

#include <ccomm/collectives/arithmetic.h>
#include <stdlib.h>
#include <string.h>

#include "group.h"

/* A pre-multiplied sum. */
typedef struct cc_nccl_operator {
    struct cc_nccl_operator *next;
    ncclRedOp_t name;
    ccomm_type_t type;
    const void *device_scalar;
    uint64_t host_scalar;
} operator_t;

/* Operators are numbered across all communicators, so that a stale or foreign one is recognised. */
static unsigned operators_created;

ncclResult_t cc_nccl_read_type(ncclDataType_t given, ccomm_type_t *type)
{
    static const ccomm_type_t types[ncclNumTypes] = {
        [ncclInt8] = CCOMM_INT8,
        [ncclUint8] = CCOMM_UINT8,
        [ncclInt32] = CCOMM_INT32,
        [ncclUint32] = CCOMM_UINT32,
        [ncclInt64] = CCOMM_INT64,
        [ncclUint64] = CCOMM_UINT64,
        [ncclFloat16] = CCOMM_FLOAT16,
        [ncclFloat32] = CCOMM_FLOAT32,
        [ncclFloat64] = CCOMM_FLOAT64,
        [ncclBfloat16] = CCOMM_BFLOAT16,
        [ncclFloat8e4m3] = CCOMM_FLOAT8_E4M3,
        [ncclFloat8e5m2] = CCOMM_FLOAT8_E5M2,
    };
    if ((unsigned)given >= ncclNumTypes)
        return cc_nccl_fail(ncclInvalidArgument, "%d is not an ncclDataType_t", (int)given);
    *type = types[given];
    return ncclSuccess;
}

static operator_t **find_entry(cc_nccl_comm_t *comm, ncclRedOp_t op)
{
    operator_t **entry = &comm->operators;
    while (*entry && (*entry)->name != op)
        entry = &(*entry)->next;
    return entry;
}

static ncclResult_t fail_unknown_operator(ncclRedOp_t op)
{
    return cc_nccl_fail(ncclInvalidArgument,
                        "operator %d was not created on this communicator, or was destroyed",
                        (int)op);
}

/* Sets the operator, and any scalar, of a collective whose type is set already. */
static ncclResult_t read_operator(cc_nccl_comm_t *comm, ncclRedOp_t op,
                                  cc_nccl_collective_t *collective)
{
    static const ccomm_op_t built_in[ncclNumOps] = {
        [ncclSum] = CCOMM_OP_SUM, [ncclProd] = CCOMM_OP_PRODUCT, [ncclMax] = CCOMM_OP_MAX,
        [ncclMin] = CCOMM_OP_MIN, [ncclAvg] = CCOMM_OP_AVERAGE,
    };
    if ((unsigned)op < ncclNumOps) {
        collective->call.op = built_in[op];
        return ncclSuccess;
    }
    cc_nccl_lock();
    const operator_t *found = *find_entry(comm, op);
    operator_t sum = found ? *found : (operator_t){.name = ncclSum};
    cc_nccl_unlock();
    if (!found)
        return fail_unknown_operator(op);
    if (sum.type != collective->call.type)
        return cc_nccl_fail(ncclInvalidArgument,
                            "operator %d was created for another type: create one for this type",
                            (int)op);
    collective->call.op = CCOMM_OP_PREMULTIPLIED_SUM;
    collective->call.scalar_on_device = sum.device_scalar != NULL;
    collective->call.scalar = sum.device_scalar;
    collective->scalar = sum.host_scalar;
    return ncclSuccess;
}

void cc_nccl_free_operators(cc_nccl_comm_t *comm)
{
    cc_nccl_lock();
    while (comm->operators) {
        operator_t *sum = comm->operators;
        comm->operators = sum->next;
        free(sum);
    }
    cc_nccl_unlock();
}

static ncclResult_t add_operator(cc_nccl_comm_t *comm, operator_t sum, ncclRedOp_t *op)
{
    operator_t *added = malloc(sizeof *added);
    if (!added)
        return cc_nccl_fail_no_memory();
    cc_nccl_lock();
    ncclResult_t result = cc_nccl_comm_check_ready(comm);
    if (result == ncclSuccess) {
        do
            sum.name = ncclNumOps + operators_created++ % (ncclMaxRedOp - ncclNumOps);
        while (*find_entry(comm, sum.name));
        sum.next = comm->operators;
        *added = sum;
        comm->operators = added;
        *op = sum.name;
    } else {
        free(added);
    }
    cc_nccl_unlock();
    return result;
}

static ncclResult_t create_operator(ncclRedOp_t *op, const void *scalar, ncclDataType_t type,
                                    ncclScalarResidence_t residence, ncclComm_t handle)
{
    if (!op || !scalar)
        return cc_nccl_fail_null(op ? "scalar" : "op");
    operator_t sum = {.name = ncclSum};
    ncclResult_t result = cc_nccl_read_type(type, &sum.type);
    if (result != ncclSuccess)
        return result;
    if (residence == ncclScalarDevice)
        sum.device_scalar = scalar;
    else if (residence == ncclScalarHostImmediate)
        memcpy(&sum.host_scalar, scalar, ccoll_type_bytes(sum.type));
    else
        return cc_nccl_fail(ncclInvalidArgument, "%d is not an ncclScalarResidence_t",
                            (int)residence);
    cc_nccl_comm_t *comm;
    result = cc_nccl_comm_find(handle, &comm);
    return result == ncclSuccess ? cc_nccl_comm_release(comm, add_operator(comm, sum, op)) : result;
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm)
{
    return cc_nccl_report(__func__, create_operator(op, scalar, type, residence, comm));
}
CC_NCCL_PROFILING_NAME(ncclRedOpCreatePreMulSum);

static ncclResult_t remove_operator(cc_nccl_comm_t *comm, ncclRedOp_t op)
{
    cc_nccl_lock();
    operator_t **entry = find_entry(comm, op);
    operator_t *sum = *entry;
    if (sum)
        *entry = sum->next;
    cc_nccl_unlock();
    if (!sum)
        return fail_unknown_operator(op);
    free(sum);
    return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm)
{
    if (cc_nccl_is_inherited(comm))
        return ncclSuccess;
    cc_nccl_comm_t *found;
    ncclResult_t result = cc_nccl_comm_find(comm, &found);
    if (result == ncclSuccess)
        result = cc_nccl_comm_release(found, remove_operator(found, op));
    return cc_nccl_report(__func__, result);
}
CC_NCCL_PROFILING_NAME(ncclRedOpDestroy);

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
 * Of a config's fields only the event applies, since the others tune what only NCCL has. It is
 * recorded just before the launch, as NCCL does with a CUDA that cannot signal a launch's
 * completion. Recording it afterwards would make its waiters wait for the peers too.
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
    /* A refused call is recorded too, so that its failed group can tell the peers to skip it. */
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

ncclResult_t cc_nccl_check_peer(const cc_nccl_comm_t *comm, int peer)
{
    if (peer < 0 || peer >= comm->size)
        return cc_nccl_fail(ncclInvalidArgument, "the peer is %d, but the ranks are 0 to %d", peer,
                            comm->size - 1);
    return ncclSuccess;
}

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
    result = cc_nccl_check_peer(comm, transfer->peer);
    if (result == ncclSuccess && !transfer->data && count != 0)
        return cc_nccl_fail_null(transfer->is_send ? "send" : "receive");
    return result;
}

/* As with a collective, a refused send or receive is recorded too, so that the peer is told. */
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
