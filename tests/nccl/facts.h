/* All that the binary interface depends on. Expand it after either set of declarations. */
#ifndef TESTS_NCCL_FACTS_H
#define TESTS_NCCL_FACTS_H

#include <stddef.h>

#define FIELD(X, type, field) X(offsetof(type, field)) X(sizeof(((type *)0)->field))

// clang-format off
#define NCCL_2_28_FACTS(X)                                                                         \
    X(NCCL_CONFIG_UNDEF_INT) X(NCCL_SPLIT_NOCOLOR) X(NCCL_WIN_COLL_SYMMETRIC) X(NCCL_SHRINK_ABORT) \
    X(CC_NCCL_SIM_INFO_MAGIC) X(ncclInProgress)                                                    \
    X(sizeof(ncclUniqueId)) X(_Alignof(ncclUniqueId))                                              \
    X(sizeof(ncclResult_t)) X(ncclSuccess) X(ncclUnhandledCudaError) X(ncclSystemError)            \
    X(ncclInternalError) X(ncclInvalidArgument) X(ncclInvalidUsage) X(ncclRemoteError)             \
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

#define NCCL_2_32_FACTS(X)                                                                         \
    X(NCCL_VERSION_CODE) X(NCCL_API_MAGIC) X(ncclTimeout) X(ncclNumResults) X(NCCL_SUSPEND_MEM)    \
    X(NCCL_WIN_STRICT_ORDERING) X(NCCL_WIN_GIN_ONLY) X(NCCL_WIN_CFT_COUNTED)                       \
    X(sizeof(ncclCommMemStat_t)) X(ncclStatGpuMemSuspend) X(ncclStatGpuMemSuspended)               \
    X(ncclStatGpuMemPersist) X(ncclStatGpuMemTotal)                                                \
    X(sizeof(ncclCollConfig_t)) FIELD(X, ncclCollConfig_t, magic) FIELD(X, ncclCollConfig_t, ext)  \
    FIELD(X, ncclCollConfig_t, launchCompletionEvent)                                              \
    X(sizeof(ncclEncryptionConfig_t)) FIELD(X, ncclEncryptionConfig_t, magic)                      \
    FIELD(X, ncclEncryptionConfig_t, mode) X(NCCL_ENCRYPTION_MODE_NONE)                            \
    X(sizeof(ncclWaitSignalDesc_t)) FIELD(X, ncclWaitSignalDesc_t, opCnt)                          \
    FIELD(X, ncclWaitSignalDesc_t, peer) FIELD(X, ncclWaitSignalDesc_t, sigIdx)                    \
    FIELD(X, ncclWaitSignalDesc_t, ctx)                                                            \
    X(sizeof(ncclCommProperties_t)) FIELD(X, ncclCommProperties_t, magic)                          \
    FIELD(X, ncclCommProperties_t, rank) FIELD(X, ncclCommProperties_t, nRanks)                    \
    FIELD(X, ncclCommProperties_t, cudaDev) FIELD(X, ncclCommProperties_t, nvmlDev)                \
    FIELD(X, ncclCommProperties_t, nLsaTeams) FIELD(X, ncclCommProperties_t, hostRmaSupport)       \
    FIELD(X, ncclCommProperties_t, commHash)                                                       \
    X(sizeof(cc_nccl_whole_config_t)) FIELD(X, cc_nccl_whole_config_t, numRmaCtx)                  \
    FIELD(X, cc_nccl_whole_config_t, numRmaSig)                                                    \
    X(sizeof(ncclTeam_t)) X(sizeof(ncclMultimemHandle_t))
// clang-format on

/* Programs that were built for 2.28 must keep working, so its header is compared too. */
#ifdef HEADER_IS_AT_LEVEL
#define NCCL_FACTS(X) NCCL_2_28_FACTS(X) NCCL_2_32_FACTS(X)
#else
#define NCCL_FACTS(X) NCCL_2_28_FACTS(X)
#endif

#define FACT_VALUE(fact) (long long)(fact),

/* As the installed nccl.h has it. */
long long installed_fact(size_t index);

#endif
