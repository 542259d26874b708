#include "loader.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

#include "../symbol.h"

#define LIBRARY_NAME "libcuda.so.1"

cc_cuda_driver_t cc_cuda;

static void *library;
static char open_error[256];
static const char *missing;

static void load(void)
{
    library = dlopen(LIBRARY_NAME, RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        snprintf(open_error, sizeof open_error, "%s", dlerror());
        missing = LIBRARY_NAME;
        return;
    }
#define RESOLVE(symbol, ...) cc_symbol_resolve(library, #symbol, (void *)&cc_cuda.symbol, &missing);
    CC_CUDA_CALLS(RESOLVE)
#undef RESOLVE
}

const char *cc_cuda_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return missing;
}

const char *cc_cuda_open_error(void)
{
    return library ? NULL : open_error;
}
