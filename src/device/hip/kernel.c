/* Kernels. An image becomes one module on each GPU, which lasts as long as the process. */
#include <stdlib.h>

#include "device/hip/hip_device.h"

/* An image's `loaded` is a list of these. */
typedef struct module {
    struct module *next;
    int gpu;
    hipModule_t handle;
} module_t;

static hipError_t find_or_load(cc_image_t *image, int gpu, hipModule_t *handle)
{
    module_t *module = image->loaded;
    while (module && module->gpu != gpu)
        module = module->next;
    if (module) {
        *handle = module->handle;
        return hipSuccess;
    }
    module = malloc(sizeof *module);
    hipError_t result =
        module ? cc_hip.hipModuleLoadData(handle, image->bytes) : hipErrorOutOfMemory;
    if (result != hipSuccess) {
        free(module);
        return result;
    }
    *module = (module_t){image->loaded, gpu, *handle};
    image->loaded = module;
    return hipSuccess;
}

ccomm_status_t load_kernel(cc_device_t *device, cc_image_t *image, const char *name,
                           cc_kernel_t **loaded)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    hipModule_t module;
    hipFunction_t function;
    pthread_mutex_lock(&lock);
    hipError_t result = find_or_load(image, device->info.index, &module);
    pthread_mutex_unlock(&lock);
    if (result == hipSuccess)
        result = cc_hip.hipModuleGetFunction(&function, module, name);
    if (result != hipSuccess)
        return cc_hip_fail_unsupported(
            result,
            "cannot load the kernel %s on %s (build ccomm with this GPU in "
            "CCOMM_HIP_ARCHITECTURES)",
            name, device->info.name);
    *loaded = (cc_kernel_t *)function;
    return CCOMM_OK;
}

ccomm_status_t launch_kernel(cc_device_t *device, cc_kernel_t *kernel, unsigned blocks,
                             unsigned threads, const void *parameter, void *stream)
{
    void *parameters[] = {(void *)parameter};
    hipError_t result = cc_hip.hipModuleLaunchKernel((hipFunction_t)kernel, blocks, 1, 1, threads,
                                                     1, 1, 0, stream, parameters, NULL);
    if (result != hipSuccess)
        return cc_hip_fail(result, "cannot launch a kernel on stream %p, which must be GPU %d's",
                           stream, device->info.index);
    return CCOMM_OK;
}
