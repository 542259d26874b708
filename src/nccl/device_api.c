/* These are exported so that a preloaded program never hands a ccomm handle to the real NCCL. */
#include "device_api.h"

#include "errors.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"
// NOLINTBEGIN(misc-unused-parameters)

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
