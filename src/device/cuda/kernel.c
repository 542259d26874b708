/*
 * Kernels. An image becomes a library of the driver's, which belongs to no context. The driver
 * loads it once into each, and frees that copy with the context, so nothing is ever unloaded here.
 */
#include "device/cuda/cuda_device.h"

static CUresult open_library(cc_image_t *image, CUlibrary *library)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    CUresult result = CUDA_SUCCESS;
    pthread_mutex_lock(&lock);
    *library = image->loaded;
    if (!*library)
        result = cc_cuda.cuLibraryLoadData(library, image->bytes, NULL, NULL, 0, NULL, NULL, 0);
    if (result == CUDA_SUCCESS)
        image->loaded = *library;
    pthread_mutex_unlock(&lock);
    return result;
}

ccomm_status_t load_kernel(cc_device_t *device, cc_image_t *image, const char *name,
                           cc_kernel_t **loaded)
{
    CUlibrary library;
    CUkernel kernel;
    CUfunction function;
    CUresult result = open_library(image, &library);
    if (result == CUDA_SUCCESS)
        result = cc_cuda.cuLibraryGetKernel(&kernel, library, name);
    if (result == CUDA_SUCCESS)
        result = cc_cuda.cuKernelGetFunction(&function, kernel);
    /* Otherwise the first launch would load it, and wait for the kernels that run then. */
    if (result == CUDA_SUCCESS)
        result = cc_cuda.cuFuncLoad(function);
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail_unsupported(
            result,
            "cannot load the kernel %s on %s (build ccomm with this GPU in "
            "CMAKE_CUDA_ARCHITECTURES, by a toolkit that the driver supports)",
            name, device->info.name);
    *loaded = (cc_kernel_t *)function;
    return CCOMM_OK;
}

ccomm_status_t launch_kernel(cc_device_t *device, cc_kernel_t *kernel, unsigned blocks,
                             unsigned threads, const void *parameter, void *stream)
{
    void *parameters[] = {(void *)parameter};
    CUresult result = cc_cuda.cuLaunchKernel((CUfunction)kernel, blocks, 1, 1, threads, 1, 1, 0,
                                             stream, parameters, NULL);
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail(result, "cannot launch a kernel on stream %p, which must be GPU %d's",
                            stream, device->info.index);
    return CCOMM_OK;
}
