/* A libcuda.so.1 that starts, and lacks everything else. */
#include "device/fake_cuda/internal.h"

CUresult cuInit(unsigned flags)
{
    return flags == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
