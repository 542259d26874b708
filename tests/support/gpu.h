/* The CUDA runtime for tests, where TESTS_HAVE_CUDA is 1. */
#ifndef TESTS_SUPPORT_GPU_H
#define TESTS_SUPPORT_GPU_H

#if TESTS_HAVE_CUDA
#include <cuda_runtime_api.h>

#include "support/check.h"

#define check_cuda(call) check_cuda_at(call, #call, __FILE__, __LINE__)

void check_cuda_at(cudaError_t error, const char *text, const char *file, int line);

/* Allocates all that launches need, once a process, while no kernel runs that it could wait for. */
void gpu_prepare(void);

struct launch;
cudaStream_t gpu_stream_of(const struct launch *launch);
#endif

#endif
