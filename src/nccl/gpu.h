/* The few things that ccomm's API leaves to its caller, done through the CUDA driver. */
#ifndef CC_NCCL_GPU_H
#define CC_NCCL_GPU_H

#include "errors.h"

typedef struct cc_nccl_gpu {
    int device;
    struct CUctx_st *context; /* The primary one. Null for CPU ranks. */
} cc_nccl_gpu_t;

/* What cudaGetDevice() would give, or 0 without a driver. */
int cc_nccl_current_gpu(void);

/* Keeps this thread's CUDA calls from breaking another thread's graph capture. */
void cc_nccl_ignore_captures(void);

ncclResult_t cc_nccl_gpu_open(int ordinal, cc_nccl_gpu_t *gpu);
void cc_nccl_gpu_close(cc_nccl_gpu_t *gpu);

/* Makes what `later` gets from now on wait for what `earlier` has now. */
ncclResult_t cc_nccl_order_streams(const cc_nccl_gpu_t *gpu, cudaStream_t earlier,
                                   cudaStream_t later);

ncclResult_t cc_nccl_record_event(const cc_nccl_gpu_t *gpu, cudaEvent_t event, cudaStream_t stream);

bool cc_nccl_is_capturing(cudaStream_t stream);

#endif
