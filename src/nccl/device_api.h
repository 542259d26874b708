/* The host half of NCCL's device API. It is only refused, so its structs stay opaque. */
#ifndef CC_NCCL_DEVICE_API_H
#define CC_NCCL_DEVICE_API_H

#include "types.h"

typedef struct {
    int size;
    int rank;
    int stride;
} ncclTeam_t;

typedef struct {
    void *address;
} ncclMultimemHandle_t;

#pragma GCC visibility push(default)

ncclResult_t ncclDevCommCreate(ncclComm_t comm, const void *requirements, void *device_comm);
ncclResult_t ncclDevCommDestroy(ncclComm_t comm, const void *device_comm);
ncclResult_t ncclGinBarrierCreateRequirement(ncclComm_t comm, ncclTeam_t team, int barriers,
                                             void *handle, void *requirement);
ncclResult_t ncclLsaBarrierCreateRequirement(ncclTeam_t team, int barriers, void *handle,
                                             void *requirement);
ncclResult_t ncclLLA2ACreateRequirement(int blocks, int slots, void *handle, void *requirement);
ncclResult_t ncclGinInboxA2ACreateRequirement(ncclTeam_t team, int blocks, int size_log2,
                                              void *handle, void *requirement);
ncclResult_t ncclGinOutboxCreateRequirement(int blocks, int size_log2, void *handle,
                                            void *requirement);
ncclResult_t ncclGetMultimemDevicePointer(ncclWindow_t window, size_t offset,
                                          ncclMultimemHandle_t multimem, void **address);
ncclResult_t ncclGetMultimemDeviceLeInfo(ncclWindow_t window, size_t offset, void *endpoint,
                                         size_t *endpoint_offset);
ncclResult_t ncclGetCftDeviceLeInfo(ncclWindow_t window, size_t offset, int member, ncclTeam_t team,
                                    void *endpoint, size_t *endpoint_offset);
ncclResult_t ncclGetPeerDeviceLeInfo(ncclWindow_t window, size_t offset, int peer, void *endpoint,
                                     size_t *endpoint_offset);
int ncclLLA2ACalcSlots(int elements, int element_bytes);
ncclTeam_t ncclTeamWorld(ncclComm_t comm);
ncclTeam_t ncclTeamLsa(ncclComm_t comm);
ncclTeam_t ncclTeamRail(ncclComm_t comm);
ncclTeam_t ncclTeamCft(ncclComm_t comm, int mode);
ncclTeam_t ncclTeamCftMultimem(ncclComm_t comm);
int ncclTeamRankToWorld(ncclComm_t comm, ncclTeam_t team, int rank);
int ncclTeamRankToLsa(ncclComm_t comm, ncclTeam_t team, int rank);

#pragma GCC visibility pop

#endif
