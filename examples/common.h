/*
 * What every example needs: checks that end the program, and a context. nvcc or hipcc builds an
 * example for a GPU or the CPU, whichever the machine has; a C compiler builds it for the CPU.
 */
#ifndef COMMON_H
#define COMMON_H

#include <stdio.h>
#include <stdlib.h>

#include <ccomm/ccomm.h>

#ifdef __HIP__
#include "hip_names.h"
#endif
#if defined(__CUDACC__) || defined(__HIP__)
#define BUILT_FOR_GPU
#endif

static inline void require(bool condition, const char *otherwise)
{
    if (condition)
        return;
    fprintf(stderr, "%s\n", otherwise);
    _Exit(EXIT_FAILURE);
}

static inline void check(ccomm_status_t status)
{
    if (status != CCOMM_OK)
        require(false, ccomm_last_error());
}

static inline void *allocate(size_t bytes)
{
    void *zeros = calloc(1, bytes);
    require(zeros != NULL, "out of memory");
    return zeros;
}

#ifdef BUILT_FOR_GPU
#define DEVICE_KIND CCOMM_DEVICE_AUTO

static inline void check_cuda(cudaError_t error)
{
    require(error == cudaSuccess, cudaGetErrorString(error));
}
#else
#define DEVICE_KIND CCOMM_DEVICE_CPU
#endif

static inline bool is_on_gpu(ccomm_context_t *context)
{
    ccomm_context_info_t info = CCOMM_CONTEXT_INFO_INIT;
    check(ccomm_context_info(context, &info));
    return info.device_kind != CCOMM_DEVICE_CPU;
}

/* The ranks of a node take its GPUs in turn. */
static inline ccomm_context_t *open_context(ccomm_device_kind_t kind, int local_rank)
{
    int devices;
    check(ccomm_device_count(kind, &devices));
    ccomm_context_config_t config = CCOMM_CONTEXT_CONFIG_INIT;
    config.device_kind = kind;
    config.device_index = local_rank % devices;
    ccomm_context_t *context;
    check(ccomm_context_create(&config, &context));
#ifdef BUILT_FOR_GPU
    /* ccomm leaves the thread's current GPU alone, and kernels launch on that one. */
    if (is_on_gpu(context))
        check_cuda(cudaSetDevice(config.device_index));
#endif
    return context;
}

#endif
