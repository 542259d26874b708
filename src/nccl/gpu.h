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
void cc_nccl_relax_capture_mode(void);

ncclResult_t cc_nccl_gpu_retain(int ordinal, cc_nccl_gpu_t *gpu);
void cc_nccl_gpu_release(cc_nccl_gpu_t *gpu);

/* Makes what `later` gets from now on wait for what `earlier` has now. */
ncclResult_t cc_nccl_order_streams(const cc_nccl_gpu_t *gpu, cudaStream_t earlier,
                                   cudaStream_t later);

ncclResult_t cc_nccl_record_event(const cc_nccl_gpu_t *gpu, cudaEvent_t event, cudaStream_t stream);

/* Launches that run one after another, whatever their streams. It starts zeroed. */
typedef struct cc_nccl_launch_order {
    _Atomic(cudaEvent_t) end; /* Recorded after the latest launch. */
} cc_nccl_launch_order_t;

/* Bracket a launch on a stream that is not being captured. */
ncclResult_t cc_nccl_launch_order_wait(const cc_nccl_gpu_t *gpu,
                                       const cc_nccl_launch_order_t *order, cudaStream_t stream);
ncclResult_t cc_nccl_launch_order_record(const cc_nccl_gpu_t *gpu, cc_nccl_launch_order_t *order,
                                         cudaStream_t stream);

/* Blocks until its launches have finished. */
void cc_nccl_launch_order_synchronize(const cc_nccl_gpu_t *gpu,
                                      const cc_nccl_launch_order_t *order);

void cc_nccl_launch_order_destroy(cc_nccl_launch_order_t *order);

bool cc_nccl_is_capturing(cudaStream_t stream);

#endif
