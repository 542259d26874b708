/* All that ccomm uses of the CUDA driver API, as lists that a test checks against cuda.h. */
#ifndef CC_DEVICE_CUDA_DRIVER_LISTS_H
#define CC_DEVICE_CUDA_DRIVER_LISTS_H

/* X(name, value) */
#define CC_CUDA_CONSTANTS(X)                                                 \
    X(CUDA_SUCCESS, 0)                                                       \
    X(CUDA_ERROR_INVALID_VALUE, 1)                                           \
    X(CUDA_ERROR_OUT_OF_MEMORY, 2)                                           \
    X(CUDA_ERROR_NOT_INITIALIZED, 3)                                         \
    X(CUDA_ERROR_DEINITIALIZED, 4)                                           \
    X(CUDA_ERROR_STUB_LIBRARY, 34)                                           \
    X(CUDA_ERROR_DEVICE_UNAVAILABLE, 46)                                     \
    X(CUDA_ERROR_NO_DEVICE, 100)                                             \
    X(CUDA_ERROR_INVALID_DEVICE, 101)                                        \
    X(CUDA_ERROR_INVALID_CONTEXT, 201)                                       \
    X(CUDA_ERROR_NO_BINARY_FOR_GPU, 209)                                     \
    X(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED, 217)                               \
    X(CUDA_ERROR_OPERATING_SYSTEM, 304)                                      \
    X(CUDA_ERROR_NOT_READY, 600)                                             \
    X(CUDA_ERROR_ILLEGAL_ADDRESS, 700)                                       \
    X(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, 704)                           \
    X(CUDA_ERROR_CONTEXT_IS_DESTROYED, 709)                                  \
    X(CUDA_ERROR_TOO_MANY_PEERS, 711)                                        \
    X(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, 712)                        \
    X(CUDA_ERROR_LAUNCH_FAILED, 719)                                         \
    X(CUDA_ERROR_NOT_PERMITTED, 800)                                         \
    X(CUDA_ERROR_NOT_SUPPORTED, 801)                                         \
    X(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, 803)                                \
    X(CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, 41)                            \
    X(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES, 100) \
    X(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 102)          \
    X(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, 103)  \
    X(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, 110)      \
    X(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED, 116)                    \
    X(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING, 118)              \
    X(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, 124)                            \
    X(CU_DEVICE_ATTRIBUTE_MPS_ENABLED, 133)                                  \
    X(CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED, 3)                    \
    X(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2)                                   \
    X(CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, 6)                                   \
    X(CU_POINTER_ATTRIBUTE_BUFFER_ID, 7)                                     \
    X(CU_POINTER_ATTRIBUTE_IS_MANAGED, 8)                                    \
    X(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9)                                \
    X(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, 10)                   \
    X(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, 11)                             \
    X(CU_POINTER_ATTRIBUTE_RANGE_SIZE, 12)                                   \
    X(CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, 17)                               \
    X(CU_MEMORYTYPE_HOST, 1)                                                 \
    X(CU_MEMORYTYPE_DEVICE, 2)                                               \
    X(CU_MEMORYTYPE_UNIFIED, 4)                                              \
    X(CU_MEM_ALLOCATION_TYPE_PINNED, 1)                                      \
    X(CU_MEM_LOCATION_TYPE_DEVICE, 1)                                        \
    X(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 1)                           \
    X(CU_MEM_ALLOC_GRANULARITY_MINIMUM, 0)                                   \
    X(CU_MEM_ACCESS_FLAGS_PROT_READWRITE, 3)                                 \
    X(CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 1)                                \
    X(CU_MEMHOSTREGISTER_PORTABLE, 1)                                        \
    X(CU_MEMHOSTREGISTER_DEVICEMAP, 2)                                       \
    X(CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, 1)                                 \
    X(CU_STREAM_NON_BLOCKING, 1)                                             \
    X(CU_STREAM_CAPTURE_MODE_RELAXED, 2)                                     \
    X(CU_STREAM_CAPTURE_STATUS_NONE, 0)                                      \
    X(CU_EVENT_DISABLE_TIMING, 2)                                            \
    X(CU_STREAM_WRITE_VALUE_DEFAULT, 0)

/* X(symbol, parameter types...). Each returns a CUresult. */
#define CC_CUDA_CALLS(X)                                                                           \
    X(cuInit, unsigned)                                                                            \
    X(cuDriverGetVersion, int *)                                                                   \
    X(cuGetErrorName, CUresult, const char **)                                                     \
    X(cuDeviceGetCount, int *)                                                                     \
    X(cuDeviceGet, CUdevice *, int)                                                                \
    X(cuDeviceGetName, char *, int, CUdevice)                                                      \
    X(cuDeviceGetUuid_v2, CUuuid *, CUdevice)                                                      \
    X(cuDeviceGetPCIBusId, char *, int, CUdevice)                                                  \
    X(cuDeviceGetAttribute, int *, CUdevice_attribute, CUdevice)                                   \
    X(cuDeviceCanAccessPeer, int *, CUdevice, CUdevice)                                            \
    X(cuDeviceGetP2PAttribute, int *, CUdevice_P2PAttribute, CUdevice, CUdevice)                   \
    X(cuDevicePrimaryCtxRetain, CUcontext *, CUdevice)                                             \
    X(cuDevicePrimaryCtxRelease_v2, CUdevice)                                                      \
    X(cuCtxSetCurrent, CUcontext)                                                                  \
    X(cuCtxPushCurrent_v2, CUcontext)                                                              \
    X(cuCtxPopCurrent_v2, CUcontext *)                                                             \
    X(cuCtxGetDevice, CUdevice *)                                                                  \
    X(cuCtxSynchronize, void)                                                                      \
    X(cuCtxEnablePeerAccess, CUcontext, unsigned)                                                  \
    X(cuThreadExchangeStreamCaptureMode, CUstreamCaptureMode *)                                    \
    X(cuPointerGetAttributes, unsigned, CUpointer_attribute *, void **, CUdeviceptr)               \
    X(cuPointerSetAttribute, const void *, CUpointer_attribute, CUdeviceptr)                       \
    X(cuMemGetHandleForAddressRange, void *, CUdeviceptr, size_t, CUmemRangeHandleType,            \
      unsigned long long)                                                                          \
    X(cuMemGetAddressRange_v2, CUdeviceptr *, size_t *, CUdeviceptr)                               \
    X(cuMemAlloc_v2, CUdeviceptr *, size_t)                                                        \
    X(cuMemFree_v2, CUdeviceptr)                                                                   \
    X(cuMemHostAlloc, void **, size_t, unsigned)                                                   \
    X(cuMemFreeHost, void *)                                                                       \
    X(cuMemHostRegister_v2, void *, size_t, unsigned)                                              \
    X(cuMemHostUnregister, void *)                                                                 \
    X(cuMemHostGetDevicePointer_v2, CUdeviceptr *, void *, unsigned)                               \
    X(cuIpcGetMemHandle, CUipcMemHandle *, CUdeviceptr)                                            \
    X(cuIpcOpenMemHandle_v2, CUdeviceptr *, CUipcMemHandle, unsigned)                              \
    X(cuIpcCloseMemHandle, CUdeviceptr)                                                            \
    X(cuMemGetAllocationGranularity, size_t *, const CUmemAllocationProp *,                        \
      CUmemAllocationGranularity_flags)                                                            \
    X(cuMemCreate, CUmemGenericAllocationHandle *, size_t, const CUmemAllocationProp *,            \
      unsigned long long)                                                                          \
    X(cuMemRelease, CUmemGenericAllocationHandle)                                                  \
    X(cuMemRetainAllocationHandle, CUmemGenericAllocationHandle *, void *)                         \
    X(cuMemGetAllocationPropertiesFromHandle, CUmemAllocationProp *, CUmemGenericAllocationHandle) \
    X(cuMemExportToShareableHandle, void *, CUmemGenericAllocationHandle,                          \
      CUmemAllocationHandleType, unsigned long long)                                               \
    X(cuMemImportFromShareableHandle, CUmemGenericAllocationHandle *, void *,                      \
      CUmemAllocationHandleType)                                                                   \
    X(cuMemAddressReserve, CUdeviceptr *, size_t, size_t, CUdeviceptr, unsigned long long)         \
    X(cuMemAddressFree, CUdeviceptr, size_t)                                                       \
    X(cuMemMap, CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long)     \
    X(cuMemUnmap, CUdeviceptr, size_t)                                                             \
    X(cuMemSetAccess, CUdeviceptr, size_t, const CUmemAccessDesc *, size_t)                        \
    X(cuLibraryLoadData, CUlibrary *, const void *, CUjit_option *, void **, unsigned,             \
      CUlibraryOption *, void **, unsigned)                                                        \
    X(cuLibraryGetKernel, CUkernel *, CUlibrary, const char *)                                     \
    X(cuKernelGetFunction, CUfunction *, CUkernel)                                                 \
    X(cuFuncLoad, CUfunction)                                                                      \
    X(cuLaunchKernel, CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,      \
      unsigned, CUstream, void **, void **)                                                        \
    X(cuStreamCreate, CUstream *, unsigned)                                                        \
    X(cuStreamDestroy_v2, CUstream)                                                                \
    X(cuStreamQuery, CUstream)                                                                     \
    X(cuStreamIsCapturing, CUstream, CUstreamCaptureStatus *)                                      \
    X(cuStreamWaitEvent, CUstream, CUevent, unsigned)                                              \
    X(cuEventCreate, CUevent *, unsigned)                                                          \
    X(cuEventRecord, CUevent, CUstream)                                                            \
    X(cuEventSynchronize, CUevent)                                                                 \
    X(cuEventDestroy_v2, CUevent)                                                                  \
    X(cuStreamWriteValue64_v2, CUstream, CUdeviceptr, cuuint64_t, unsigned)                        \
    X(cuMemcpyAsync, CUdeviceptr, CUdeviceptr, size_t, CUstream)                                   \
    X(cuMemcpy2DAsync_v2, const CUDA_MEMCPY2D *, CUstream)

#endif
