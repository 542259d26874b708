/*
 * ccomm's NCCL layer, with an all-reduce that has the fault that FAULT names. The loader finds the
 * other functions in the library that this one links.
 */
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "nccl/types.h"

#include "nccl/functions.h"

extern __typeof__(ncclAllReduce) pncclAllReduce;

static bool has_fault(const char *name)
{
    const char *fault = getenv("FAULT");
    return fault && strcmp(fault, name) == 0;
}

ncclResult_t ncclAllReduce(const void *send, void *receive, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream)
{
    static int calls;
    /* The first setting's single call and trial come before this. */
    const int calls_before_final = 200;
    calls++;
    if (has_fault("idle-when-timed") && calls > 1)
        return ncclSuccess;
    if (has_fault("idle-at-first") && calls == 1)
        return ncclSuccess;

    int rank;
    ncclResult_t result = ncclCommUserRank(comm, &rank);
    if (result == ncclSuccess)
        result = pncclAllReduce(send, receive, count, type, op, comm, stream);
    if (rank != 1)
        return result;
    size_t bytes = count * (type == ncclFloat32 ? sizeof(float) : sizeof(uint16_t));
    if (has_fault("last-byte") || (has_fault("late") && calls > calls_before_final))
        ((char *)receive)[bytes - 1] ^= 1;
    if (has_fault("overrun"))
        ((char *)receive)[bytes] = 0;
    if (has_fault("input"))
        ((char *)send)[0] ^= 1;
    if (has_fault("death"))
        raise(SIGKILL);
    return result;
}

ncclResult_t ncclAllReduceConfig(const void *send, void *receive, size_t count, ncclDataType_t type,
                                 ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t *config)
{
    if (has_fault(config->algSelection))
        return ncclInvalidArgument;
    return pncclAllReduce(send, receive, count, type, op, comm, stream);
}
