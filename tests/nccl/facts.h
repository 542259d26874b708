/* All that the binary interface depends on. Expand it after either set of declarations. */
#ifndef TESTS_NCCL_FACTS_H
#define TESTS_NCCL_FACTS_H

#include <stddef.h>

#define FIELD(X, type, field) X(offsetof(type, field)) X(sizeof(((type *)0)->field))

// clang-format off
#define NCCL_FACTS(X)                                                                              \
    X(NCCL_CONFIG_UNDEF_INT) X(NCCL_SPLIT_NOCOLOR) X(NCCL_WIN_COLL_SYMMETRIC) X(NCCL_SHRINK_ABORT) \
    X(NCCL_VERSION_CODE) X(CC_NCCL_CONFIG_MAGIC) X(CC_NCCL_SIM_INFO_MAGIC)                         \
    X(sizeof(ncclUniqueId)) X(_Alignof(ncclUniqueId))                                              \
    X(sizeof(ncclResult_t)) X(ncclSuccess) X(ncclUnhandledCudaError) X(ncclSystemError)            \
    X(ncclInternalError) X(ncclInvalidArgument) X(ncclInvalidUsage) X(ncclRemoteError)             \
    X(ncclInProgress) X(ncclNumResults)                                                            \
    X(sizeof(ncclRedOp_t)) X(ncclSum) X(ncclProd) X(ncclMax) X(ncclMin) X(ncclAvg) X(ncclNumOps)   \
    X(ncclMaxRedOp)                                                                                \
    X(sizeof(ncclDataType_t)) X(ncclInt8) X(ncclUint8) X(ncclInt32) X(ncclUint32) X(ncclInt64)     \
    X(ncclUint64) X(ncclFloat16) X(ncclFloat32) X(ncclFloat64) X(ncclBfloat16) X(ncclFloat8e4m3)   \
    X(ncclFloat8e5m2) X(ncclNumTypes)                                                              \
    X(sizeof(ncclScalarResidence_t)) X(ncclScalarDevice) X(ncclScalarHostImmediate)                \
    FIELD(X, ncclConfig_t, size) FIELD(X, ncclConfig_t, magic) FIELD(X, ncclConfig_t, blocking)    \
    FIELD(X, ncclConfig_t, minCTAs) FIELD(X, ncclConfig_t, maxCTAs)                                \
    X(sizeof(ncclSimInfo_t)) FIELD(X, ncclSimInfo_t, size) FIELD(X, ncclSimInfo_t, magic)          \
    FIELD(X, ncclSimInfo_t, estimatedTime)
// clang-format on

#define FACT_VALUE(fact) (long long)(fact),

/* As the installed nccl.h has it. */
long long installed_fact(size_t index);

#endif
