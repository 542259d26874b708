/* The host half of NCCL's device API. It is only refused, so its structs stay opaque. */
#ifndef CC_NCCL_DEVICE_API_H
#define CC_NCCL_DEVICE_API_H

#include "types.h"

typedef struct {
    int size;
    int rank;
    int stride;
} ncclTeam_t;

#pragma GCC visibility push(default)

ncclResult_t ncclDevCommCreate(ncclComm_t comm, const void *requirements, void *device_comm);
ncclResult_t ncclDevCommDestroy(ncclComm_t comm, const void *device_comm);
ncclResult_t ncclGinBarrierCreateRequirement(ncclComm_t comm, ncclTeam_t team, int barriers,
                                             void *handle, void *requirement);
ncclResult_t ncclLsaBarrierCreateRequirement(ncclTeam_t team, int barriers, void *handle,
                                             void *requirement);
ncclResult_t ncclLLA2ACreateRequirement(int blocks, int slots, void *handle, void *requirement);
int ncclLLA2ACalcSlots(int elements, int element_bytes);
ncclTeam_t ncclTeamWorld(ncclComm_t comm);
ncclTeam_t ncclTeamLsa(ncclComm_t comm);
ncclTeam_t ncclTeamRail(ncclComm_t comm);
int ncclTeamRankToWorld(ncclComm_t comm, ncclTeam_t team, int rank);
int ncclTeamRankToLsa(ncclComm_t comm, ncclTeam_t team, int rank);

#pragma GCC visibility pop

#endif
