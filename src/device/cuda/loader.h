/*
 * The CUDA driver's functions. libcuda is loaded when it is first needed, so that programs start on
 * a machine without it, and it is never unloaded. libccomm_collectives compiles in a hidden copy of
 * the loader, so this needs libc alone.
 */
#ifndef CC_DEVICE_CUDA_LOADER_H
#define CC_DEVICE_CUDA_LOADER_H

#include "driver_lists.h"

/* A file that is built with the toolkit includes <cuda.h> first, and takes the types from there. */
#ifndef CUDA_VERSION
#include "driver_types.h"
#endif

#ifdef __cplusplus
extern "C" {
#endif

// NOLINTNEXTLINE(bugprone-macro-parentheses): C++ compilers warn of parentheses around the name.
#define CC_CUDA_MEMBER(symbol, ...) CUresult (*symbol)(__VA_ARGS__);
typedef struct cc_cuda_driver {
    CC_CUDA_CALLS(CC_CUDA_MEMBER)
} cc_cuda_driver_t;

/* cc_cuda_load() fills it. A function that the driver lacks stays null. */
extern cc_cuda_driver_t cc_cuda;

/* Gives null if all functions were found, or else the name of the library or of the first missing.
 */
const char *cc_cuda_load(void);

/* After cc_cuda_load(), gives dlopen()'s error, or null if the library itself was found. */
const char *cc_cuda_open_error(void);

#ifdef __cplusplus
}
#endif

#endif
