/* The fake driver's kernels, which load and launch but never run. */
#include "device/fake_cuda/internal.h"

struct CUfunc_st {
    bool loaded;
};

/* One stands for all the kernels of a GPU. */
static struct CUfunc_st functions[FAKE_CUDA_MAX_GPUS];

CUresult cuLibraryLoadData(CUlibrary *library, const void *code, CUjit_option *jit_options,
                           void **jit_values, unsigned jit_count, CUlibraryOption *options,
                           void **values, unsigned count)
{
    CALL(UNSAFE | BLOCKS);
    if (jit_options || jit_values || jit_count || options || values || count)
        return CUDA_ERROR_INVALID_VALUE;
    controls.libraries++;
    *library = (CUlibrary)code;
    return CUDA_SUCCESS;
}

CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name)
{
    CALL(PLAIN);
    *kernel = (CUkernel)name;
    return library ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuKernelGetFunction(CUfunction *function, CUkernel kernel)
{
    (void)kernel;
    CALL(NEEDS_CONTEXT | UNSAFE);
    *function = &functions[current_gpu()];
    return controls.foreign_kernels ? CUDA_ERROR_NO_BINARY_FOR_GPU : CUDA_SUCCESS;
}

CUresult cuFuncLoad(CUfunction function)
{
    CALL(NEEDS_CONTEXT | UNSAFE);
    function->loaded = true;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void **parameters, void **extra)
{
    (void)shared_bytes;
    (void)stream;
    CALL(NEEDS_CONTEXT);
    if (function != &functions[current_gpu()])
        return CUDA_ERROR_INVALID_CONTEXT;
    if (grid_x * grid_y * grid_z == 0 || block_x * block_y * block_z == 0 || !parameters || extra)
        return CUDA_ERROR_INVALID_VALUE;
    controls.blocking_calls += !function->loaded;
    controls.launches++;
    return CUDA_SUCCESS;
}
