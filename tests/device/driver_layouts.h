/*
 * The sizes and offsets of the driver's types, as whichever header came before this declares them.
 */
#ifndef TESTS_DEVICE_DRIVER_LAYOUTS_H
#define TESTS_DEVICE_DRIVER_LAYOUTS_H

#include <stddef.h>

typedef struct layout {
    const char *name;
    size_t offset;
    size_t bytes;
} layout_t;

#define TYPE(type) {#type, _Alignof(type), sizeof(type)}
#define FIELD(type, field) \
    {#type "." #field, offsetof(type, field), sizeof(__typeof__(((type *)0)->field))}

#define DRIVER_LAYOUTS                                                                           \
    TYPE(CUresult), TYPE(CUdevice), TYPE(CUdevice_attribute), TYPE(CUpointer_attribute),         \
        TYPE(CUdevice_P2PAttribute), TYPE(CUmemorytype), TYPE(CUmemAllocationHandleType),        \
        TYPE(CUmemAllocationGranularity_flags), TYPE(CUmemRangeHandleType),                      \
        TYPE(CUstreamCaptureMode), TYPE(cuuint64_t), TYPE(CUdeviceptr),                          \
        TYPE(CUmemGenericAllocationHandle), TYPE(CUcontext), TYPE(CUstream), TYPE(CUjit_option), \
        TYPE(CUlibraryOption), TYPE(CUlibrary), TYPE(CUkernel), TYPE(CUfunction), TYPE(CUuuid),  \
        TYPE(CUipcMemHandle), TYPE(CUmemLocation), FIELD(CUmemLocation, type),                   \
        FIELD(CUmemLocation, id), TYPE(CUmemAccessDesc), FIELD(CUmemAccessDesc, location),       \
        FIELD(CUmemAccessDesc, flags), TYPE(CUmemAllocationProp),                                \
        FIELD(CUmemAllocationProp, type), FIELD(CUmemAllocationProp, requestedHandleTypes),      \
        FIELD(CUmemAllocationProp, location),                                                    \
        FIELD(CUmemAllocationProp, allocFlags.gpuDirectRDMACapable), TYPE(CUDA_MEMCPY2D),        \
        FIELD(CUDA_MEMCPY2D, srcMemoryType), FIELD(CUDA_MEMCPY2D, srcDevice),                    \
        FIELD(CUDA_MEMCPY2D, srcPitch), FIELD(CUDA_MEMCPY2D, dstMemoryType),                     \
        FIELD(CUDA_MEMCPY2D, dstDevice), FIELD(CUDA_MEMCPY2D, dstPitch),                         \
        FIELD(CUDA_MEMCPY2D, WidthInBytes), FIELD(CUDA_MEMCPY2D, Height)

/* The same from the library's declarations, which cannot share a file with cuda.h. */
extern const layout_t own_layouts[];

#endif
