/* A kernel that NVRTC compiles while the program runs. It reads the headers from the source tree.
 */
#include <cuda.h>
#include <dlfcn.h>
#include <stdlib.h>

#include "support/gpu.h"
#include "support/ranks.h"
#include "toolchains/nvrtc.h"

enum {
    WORDS = 1001,
    THREADS = 128,
};

/* Not linked, so that the program starts, and can say that it skips, where there is no driver. */
#define DRIVER(name) (__extension__(__typeof__(name) *) driver_function(#name))

static void *driver_function(const char *name)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    check(driver);
    void *function = dlsym(driver, name);
    check(function);
    return function;
}

static CUfunction load_kernel(void)
{
    int major;
    int minor;
    check_cuda(cudaSetDevice(0));
    check_cuda(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0));
    check_cuda(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, 0));
    char *cubin = compile_with_nvrtc(SOURCE_ROOT "/tests/toolchains/nvrtc_kernel.cu",
                                     major * 10 + minor, NULL);
    check(cubin);

    CUmodule module;
    CUfunction kernel;
    check_equal(DRIVER(cuModuleLoadData)(&module, cubin), CUDA_SUCCESS);
    check_equal(DRIVER(cuModuleGetFunction)(&kernel, module, "exchange"), CUDA_SUCCESS);
    free(cubin);
    return kernel;
}

static uint32_t word_of(int rank, uint32_t index)
{
    return index * index + (uint32_t)rank + 1;
}

static void exchanges_data(rank_t *rank)
{
    CUfunction kernel = load_kernel();
    cudaStream_t stream;
    check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));

    uint32_t words[WORDS];
    size_t bytes = sizeof words;
    for (uint32_t i = 0; i < WORDS; i++)
        words[i] = word_of(rank->index, i);
    ccomm_memory_t *memory;
    check_ok(ccomm_memory_alloc(rank->context, 2 * bytes, CCOMM_MEMORY_DEVICE, &memory));
    check_ok(ccomm_memory_write(memory, 0, words, bytes));

    ccomm_channel_config_t config = CCOMM_CHANNEL_CONFIG_INIT;
    config.kind = rank->kind;
    ccomm_setup_t *setup;
    ccomm_memory_t *import;
    ccomm_channel_set_t *set;
    check_ok(ccomm_setup_begin(rank->comm, 0, &setup));
    check_ok(ccomm_setup_share(setup, rank->peer, memory));
    check_ok(ccomm_setup_import(setup, rank->peer, &import));
    check_ok(ccomm_setup_channels(setup, rank->peer, &config, &set));
    check_ok(ccomm_setup_finish(setup));

    ccomm_channel_t channel;
    ccomm_ref_t theirs;
    ccomm_ref_t mine;
    check_ok(ccomm_channel_set_handle(set, 0, &channel));
    check_ok(ccomm_memory_ref(import, &theirs));
    check_ok(ccomm_memory_ref(memory, &mine));

    /* No kernel may spin while another rank is in a driver call that would wait for it. */
    ranks_meet(rank);
    void *arguments[] = {&channel, &theirs, &mine, &bytes};
    check_equal(DRIVER(cuLaunchKernel)(kernel, 1, 1, 1, THREADS, 1, 1, 0, stream, arguments, NULL),
                CUDA_SUCCESS);
    check_cuda(cudaStreamSynchronize(stream));
    ranks_meet(rank);

    check_ok(ccomm_comm_error(rank->comm, NULL));
    check_ok(ccomm_memory_read(memory, bytes, words, bytes));
    for (uint32_t i = 0; i < WORDS; i++)
        check_equal(words[i], word_of(rank->peer, i));
    check_cuda(cudaStreamDestroy(stream));
}

static const rank_test_t tests[] = {
    {RANK_TEST(exchanges_data), .flags = RANKS_ONLY_GPU, .kinds = BOTH_KINDS},
    {0},
};

int main(int argc, char **argv)
{
    return ranks_main(argc, argv, (const rank_test_t *[]){tests, NULL});
}
