/* All that ccomm uses of the HIP runtime, as lists that a test checks against its headers. */
#ifndef CC_DEVICE_HIP_RUNTIME_LISTS_H
#define CC_DEVICE_HIP_RUNTIME_LISTS_H

/* X(name, value). Only those whose values HIP 6 left alone. */
#define CC_HIP_CONSTANTS(X)                       \
    X(hipSuccess, 0)                              \
    X(hipErrorInvalidValue, 1)                    \
    X(hipErrorOutOfMemory, 2)                     \
    X(hipErrorDeinitialized, 4)                   \
    X(hipErrorInvalidPitchValue, 12)              \
    X(hipErrorInsufficientDriver, 35)             \
    X(hipErrorNoDevice, 100)                      \
    X(hipErrorNotReady, 600)                      \
    X(hipErrorIllegalAddress, 700)                \
    X(hipErrorPeerAccessAlreadyEnabled, 704)      \
    X(hipErrorHostMemoryAlreadyRegistered, 712)   \
    X(hipErrorLaunchFailure, 719)                 \
    X(hipErrorNotSupported, 801)                  \
    X(HIP_POINTER_ATTRIBUTE_BUFFER_ID, 7)         \
    X(HIP_POINTER_ATTRIBUTE_RANGE_START_ADDR, 11) \
    X(hipDeviceMallocFinegrained, 1)              \
    X(hipHostMallocMapped, 2)                     \
    X(hipHostRegisterPortable, 1)                 \
    X(hipHostRegisterMapped, 2)                   \
    X(hipMemcpyDefault, 4)                        \
    X(hipStreamNonBlocking, 1)                    \
    X(hipStreamCaptureModeRelaxed, 2)

/* X(result type, symbol, parameter types...) */
#define CC_HIP_CALLS(X)                                                                         \
    X(const char *, hipGetErrorName, hipError_t)                                                \
    X(hipError_t, hipGetLastError, void)                                                        \
    X(hipError_t, hipGetDeviceCount, int *)                                                     \
    X(hipError_t, hipGetDevice, int *)                                                          \
    X(hipError_t, hipSetDevice, int)                                                            \
    X(hipError_t, hipDeviceGetName, char *, int, hipDevice_t)                                   \
    X(hipError_t, hipDeviceGetUuid, hipUUID *, hipDevice_t)                                     \
    X(hipError_t, hipDeviceGetPCIBusId, char *, int, int)                                       \
    X(hipError_t, hipDeviceGetStreamPriorityRange, int *, int *)                                \
    X(hipError_t, hipDeviceCanAccessPeer, int *, int, int)                                      \
    X(hipError_t, hipDeviceEnablePeerAccess, int, unsigned)                                     \
    X(hipError_t, hipDeviceSynchronize, void)                                                   \
    X(hipError_t, hipThreadExchangeStreamCaptureMode, hipStreamCaptureMode *)                   \
    X(hipError_t, hipPointerGetAttributes, hipPointerAttribute_t *, const void *)               \
    X(hipError_t, hipPointerGetAttribute, void *, hipPointer_attribute, void *)                 \
    X(hipError_t, hipMemGetAddressRange, void **, size_t *, void *)                             \
    X(hipError_t, hipExtMallocWithFlags, void **, size_t, unsigned)                             \
    X(hipError_t, hipFree, void *)                                                              \
    X(hipError_t, hipHostMalloc, void **, size_t, unsigned)                                     \
    X(hipError_t, hipHostFree, void *)                                                          \
    X(hipError_t, hipHostRegister, void *, size_t, unsigned)                                    \
    X(hipError_t, hipHostUnregister, void *)                                                    \
    X(hipError_t, hipHostGetDevicePointer, void **, void *, unsigned)                           \
    X(hipError_t, hipIpcGetMemHandle, hipIpcMemHandle_t *, void *)                              \
    X(hipError_t, hipIpcOpenMemHandle, void **, hipIpcMemHandle_t, unsigned)                    \
    X(hipError_t, hipIpcCloseMemHandle, void *)                                                 \
    X(hipError_t, hipModuleLoadData, hipModule_t *, const void *)                               \
    X(hipError_t, hipModuleGetFunction, hipFunction_t *, hipModule_t, const char *)             \
    X(hipError_t, hipModuleLaunchKernel, hipFunction_t, unsigned, unsigned, unsigned, unsigned, \
      unsigned, unsigned, unsigned, hipStream_t, void **, void **)                              \
    X(hipError_t, hipStreamCreateWithPriority, hipStream_t *, unsigned, int)                    \
    X(hipError_t, hipStreamDestroy, hipStream_t)                                                \
    X(hipError_t, hipStreamQuery, hipStream_t)                                                  \
    X(hipError_t, hipStreamWriteValue64, hipStream_t, void *, uint64_t, unsigned)               \
    X(hipError_t, hipMemcpyAsync, void *, const void *, size_t, hipMemcpyKind, hipStream_t)     \
    X(hipError_t, hipMemcpy2DAsync, void *, size_t, const void *, size_t, size_t, size_t,       \
      hipMemcpyKind, hipStream_t)

#endif
