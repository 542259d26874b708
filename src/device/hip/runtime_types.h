/* The runtime's types under HIP's names, so that the library builds without ROCm. */
#ifndef CC_DEVICE_HIP_RUNTIME_TYPES_H
#define CC_DEVICE_HIP_RUNTIME_TYPES_H

#include <stddef.h>
#include <stdint.h>

#include "device/hip/runtime_lists.h"

#define CC_HIP_ENUMERATOR(name, value) name = (value),
enum {
    CC_HIP_CONSTANTS(CC_HIP_ENUMERATOR)
};

typedef int hipError_t;
typedef int hipDevice_t;
typedef int hipMemcpyKind;
typedef int hipPointer_attribute;
typedef int hipStreamCaptureMode;
typedef struct ihipStream_t *hipStream_t;
typedef struct ihipModule_t *hipModule_t;
typedef struct ihipModuleSymbol_t *hipFunction_t;

typedef struct {
    char bytes[16];
} hipUUID;

typedef struct {
    char reserved[64];
} hipIpcMemHandle_t;

typedef struct {
    int type; /* HIP 6 renumbered its values, so nothing reads it. */
    int device;
    void *devicePointer;
    void *hostPointer;
    int isManaged;
    unsigned allocationFlags;
} hipPointerAttribute_t;

#endif
