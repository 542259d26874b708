#include "operators.h"

#include <ccomm/collectives/arithmetic.h>
#include <stdlib.h>
#include <string.h>

/* A pre-multiplied sum. */
typedef struct cc_nccl_operator {
    struct cc_nccl_operator *next;
    ncclRedOp_t name;
    ccomm_type_t type;
    const void *device_scalar;
    uint64_t host_scalar;
} operator_t;

/* Shared by all communicators, so that a stale or a foreign operator is recognised. */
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

ncclResult_t read_operator(cc_nccl_comm_t *comm, ncclRedOp_t op, cc_nccl_collective_t *collective)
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
