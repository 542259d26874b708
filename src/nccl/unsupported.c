/*
 * The parts of NCCL's API that ccomm has no counterpart for: encryption, the registry of parameters
 * and the device API. They are exported all the same, so that a program with this library preloaded
 * never passes one of its handles to the real NCCL.
 */
#include "device_api.h"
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

static ncclResult_t refuse_device_api(const char *function)
{
    return cc_nccl_report(function,
                          cc_nccl_fail(ncclInvalidUsage,
                                       "ccomm does not serve NCCL's device API: write the "
                                       "kernel on <ccomm/device.h>, or run it on NCCL"));
}

static int refuse_number(const char *function)
{
    refuse_device_api(function);
    return -1;
}

static ncclTeam_t refuse_team(const char *function)
{
    refuse_device_api(function);
    return (ncclTeam_t){.rank = -1};
}

ncclResult_t ncclDevCommCreate(ncclComm_t comm, const void *requirements, void *device_comm)
{
    return refuse_device_api(__func__);
}
CC_NCCL_PROFILING_NAME(ncclDevCommCreate);

ncclResult_t ncclDevCommDestroy(ncclComm_t comm, const void *device_comm)
{
    return refuse_device_api(__func__);
}
CC_NCCL_PROFILING_NAME(ncclDevCommDestroy);

ncclResult_t ncclGinBarrierCreateRequirement(ncclComm_t comm, ncclTeam_t team, int barriers,
                                             void *handle, void *requirement)
{
    return refuse_device_api(__func__);
}
CC_NCCL_PROFILING_NAME(ncclGinBarrierCreateRequirement);

ncclResult_t ncclLsaBarrierCreateRequirement(ncclTeam_t team, int barriers, void *handle,
                                             void *requirement)
{
    return refuse_device_api(__func__);
}
CC_NCCL_PROFILING_NAME(ncclLsaBarrierCreateRequirement);

ncclResult_t ncclLLA2ACreateRequirement(int blocks, int slots, void *handle, void *requirement)
{
    return refuse_device_api(__func__);
}
CC_NCCL_PROFILING_NAME(ncclLLA2ACreateRequirement);

ncclResult_t ncclGinInboxA2ACreateRequirement(ncclTeam_t team, int blocks, int size_log2,
                                              void *handle, void *requirement)
{
    return refuse_device_api(__func__);
}
CC_NCCL_PROFILING_NAME(ncclGinInboxA2ACreateRequirement);

ncclResult_t ncclGinOutboxCreateRequirement(int blocks, int size_log2, void *handle,
                                            void *requirement)
{
    return refuse_device_api(__func__);
}
CC_NCCL_PROFILING_NAME(ncclGinOutboxCreateRequirement);

ncclResult_t ncclGetMultimemDevicePointer(ncclWindow_t window, size_t offset,
                                          ncclMultimemHandle_t multimem, void **address)
{
    return refuse_device_api(__func__);
}
CC_NCCL_PROFILING_NAME(ncclGetMultimemDevicePointer);

ncclResult_t ncclGetMultimemDeviceLeInfo(ncclWindow_t window, size_t offset, void *endpoint,
                                         size_t *endpoint_offset)
{
    return refuse_device_api(__func__);
}
CC_NCCL_PROFILING_NAME(ncclGetMultimemDeviceLeInfo);

ncclResult_t ncclGetCftDeviceLeInfo(ncclWindow_t window, size_t offset, int member, ncclTeam_t team,
                                    void *endpoint, size_t *endpoint_offset)
{
    return refuse_device_api(__func__);
}
CC_NCCL_PROFILING_NAME(ncclGetCftDeviceLeInfo);

ncclResult_t ncclGetPeerDeviceLeInfo(ncclWindow_t window, size_t offset, int peer, void *endpoint,
                                     size_t *endpoint_offset)
{
    return refuse_device_api(__func__);
}
CC_NCCL_PROFILING_NAME(ncclGetPeerDeviceLeInfo);

int ncclLLA2ACalcSlots(int elements, int element_bytes)
{
    return refuse_number(__func__);
}
CC_NCCL_PROFILING_NAME(ncclLLA2ACalcSlots);

ncclTeam_t ncclTeamWorld(ncclComm_t comm)
{
    return refuse_team(__func__);
}
CC_NCCL_PROFILING_NAME(ncclTeamWorld);

ncclTeam_t ncclTeamLsa(ncclComm_t comm)
{
    return refuse_team(__func__);
}
CC_NCCL_PROFILING_NAME(ncclTeamLsa);

ncclTeam_t ncclTeamRail(ncclComm_t comm)
{
    return refuse_team(__func__);
}
CC_NCCL_PROFILING_NAME(ncclTeamRail);

ncclTeam_t ncclTeamCft(ncclComm_t comm, int mode)
{
    return refuse_team(__func__);
}
CC_NCCL_PROFILING_NAME(ncclTeamCft);

ncclTeam_t ncclTeamCftMultimem(ncclComm_t comm)
{
    return refuse_team(__func__);
}
CC_NCCL_PROFILING_NAME(ncclTeamCftMultimem);

int ncclTeamRankToWorld(ncclComm_t comm, ncclTeam_t team, int rank)
{
    return refuse_number(__func__);
}
CC_NCCL_PROFILING_NAME(ncclTeamRankToWorld);

int ncclTeamRankToLsa(ncclComm_t comm, ncclTeam_t team, int rank)
{
    return refuse_number(__func__);
}
CC_NCCL_PROFILING_NAME(ncclTeamRankToLsa);

// NOLINTEND(misc-unused-parameters)
