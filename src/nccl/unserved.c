/* The parts of NCCL's host API that have no counterpart in ccomm. */
#include "errors.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"
// NOLINTBEGIN(misc-unused-parameters)

/* A caller that asks for encryption must not go on without it. */
ncclResult_t ncclSetEncryption(const ncclEncryptionConfig_t *config)
{
    ncclResult_t result = ncclSuccess;
    if (!config || config->magic != NCCL_API_MAGIC || config->size < sizeof *config)
        result = cc_nccl_fail(
            ncclInvalidArgument,
            "give an ncclEncryptionConfig_t that starts as NCCL_ENCRYPTION_CONFIG_INITIALIZER");
    else if (config->mode != NCCL_ENCRYPTION_MODE_NONE)
        result = cc_nccl_fail(ncclInvalidUsage, "ccomm does not encrypt its traffic: use an "
                                                "encrypted network, or run the program on NCCL");
    return cc_nccl_report(__func__, result);
}
CC_NCCL_PROFILING_NAME(ncclSetEncryption);

/* The registry of parameters is empty, so no key is known and no handle is valid. */
static ncclResult_t refuse_parameter(const char *function)
{
    return cc_nccl_report(function, cc_nccl_fail(ncclInvalidArgument,
                                                 "ccomm does not serve NCCL's registry of "
                                                 "parameters: read the environment"));
}

ncclResult_t ncclParamBind(ncclParamHandle_t *handle, const char *key)
{
    return refuse_parameter(__func__);
}
CC_NCCL_PROFILING_NAME(ncclParamBind);

#define REFUSE_GETTER(name, pointer)                           \
    ncclResult_t name(ncclParamHandle_t handle, pointer value) \
    {                                                          \
        return refuse_parameter(__func__);                     \
    }                                                          \
    CC_NCCL_PROFILING_NAME(name)

REFUSE_GETTER(ncclParamGetI8, int8_t *);
REFUSE_GETTER(ncclParamGetI16, int16_t *);
REFUSE_GETTER(ncclParamGetI32, int32_t *);
REFUSE_GETTER(ncclParamGetI64, int64_t *);
REFUSE_GETTER(ncclParamGetU8, uint8_t *);
REFUSE_GETTER(ncclParamGetU16, uint16_t *);
REFUSE_GETTER(ncclParamGetU32, uint32_t *);
REFUSE_GETTER(ncclParamGetU64, uint64_t *);
REFUSE_GETTER(ncclParamGetStr, const char **);

ncclResult_t ncclParamGet(ncclParamHandle_t handle, void *value, int capacity, int *length)
{
    return refuse_parameter(__func__);
}
CC_NCCL_PROFILING_NAME(ncclParamGet);

ncclResult_t ncclParamGetParameter(const char *key, const char **value, int *length)
{
    return refuse_parameter(__func__);
}
CC_NCCL_PROFILING_NAME(ncclParamGetParameter);

ncclResult_t ncclParamGetAllParameterKeys(const char ***keys, int *count)
{
    static const char *none[1];
    if (!keys || !count)
        return cc_nccl_report(__func__, cc_nccl_fail_null(keys ? "count" : "keys"));
    *keys = none;
    *count = 0;
    return ncclSuccess;
}
CC_NCCL_PROFILING_NAME(ncclParamGetAllParameterKeys);

void ncclParamDumpAll(void)
{
}
CC_NCCL_PROFILING_NAME(ncclParamDumpAll);

// NOLINTEND(misc-unused-parameters)
