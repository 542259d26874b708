/* GPU memory that the application allocated itself, and its own use of CUDA beside the proxy. */
#include <cuda.h>
#include <dlfcn.h>
#include <string.h>

#include "channels/model.h"
#include "channels/suites.h"
#include "support/gpu.h"

static void interior_pointer_maps_correctly(rank_t *rank)
{
    const size_t lead = (3u << 20) + 8 * (size_t)(rank->index + 1);
    char *allocation;
    check_cuda(cudaMalloc((void **)&allocation, lead + 2 * REGION_BYTES));
    pair_t pair = pair_open_registered(rank, allocation + lead, REGION_BYTES);
    pair_check_copies(&pair);
    pair_close(&pair);
    check_cuda(cudaFree(allocation));
}

static void memory_reallocated_by_one_rank_at_one_address_is_not_confused(rank_t *rank)
{
    /* Large enough to have pages of its own, which a free really releases. */
    const size_t bytes = 8u << 20;
    bool reused = false;
    void *allocation;
    check_cuda(cudaMalloc(&allocation, bytes));
    for (int i = 0; i < 4; i++) {
        if (rank->index == 0 && i != 0) {
            uintptr_t old = (uintptr_t)allocation;
            check_cuda(cudaFree(allocation));
            check_cuda(cudaMalloc(&allocation, bytes));
            reused |= (uintptr_t)allocation == old;
        }
        ranks_meet(rank);
        pair_t pair = pair_open_registered(rank, allocation, REGION_BYTES);
        pair_check_copies(&pair);
        pair_close(&pair);
    }
    check_cuda(cudaFree(allocation));
    ranks_broadcast(rank, 0, &reused, sizeof reused);
    if (!reused)
        rank_skip(rank, "the driver never gave the same address again");
}

/* The tests link only the runtime, which has loaded the driver by now. */
static void (*driver_function(const char *name))(void)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    check(library);
    void *symbol = dlsym(library, name);
    check(symbol);
    dlclose(library);
    void (*function)(void);
    memcpy((void *)&function, (void *)&symbol, sizeof function);
    return function;
}

#define DRIVER(function, ...) \
    check_equal(((__typeof__(function) *)driver_function(#function))(__VA_ARGS__), CUDA_SUCCESS)

enum {
    CHUNKS = 3
};

static CUdeviceptr map_chunks(CUmemAllocationHandleType handle_type, size_t *chunk_bytes)
{
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .requestedHandleTypes = handle_type,
                                      .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = 0}};
    CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUdeviceptr base;
    DRIVER(cuMemGetAllocationGranularity, chunk_bytes, &properties,
           CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    DRIVER(cuMemAddressReserve, &base, CHUNKS * *chunk_bytes, 0, 0, 0);
    for (size_t i = 0; i < CHUNKS; i++) {
        CUmemGenericAllocationHandle chunk;
        DRIVER(cuMemCreate, &chunk, *chunk_bytes, &properties, 0);
        DRIVER(cuMemMap, base + i * *chunk_bytes, *chunk_bytes, 0, chunk, 0);
        DRIVER(cuMemRelease, chunk);
    }
    DRIVER(cuMemSetAccess, base, CHUNKS * *chunk_bytes, &access, 1);
    return base;
}

static void unmap_chunks(CUdeviceptr base, size_t chunk_bytes)
{
    for (size_t i = 0; i < CHUNKS; i++)
        DRIVER(cuMemUnmap, base + i * chunk_bytes, chunk_bytes);
    DRIVER(cuMemAddressFree, base, CHUNKS * chunk_bytes);
}

static void region_over_several_chunks_maps_correctly(rank_t *rank)
{
    size_t chunk_bytes;
    CUdeviceptr base = map_chunks(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, &chunk_bytes);
    /* The inbox spans the first seam, and the region ends in the last chunk. */
    size_t lead = chunk_bytes - INBOX - ZONE_BYTES / 2;
    size_t far_seam = 2 * chunk_bytes - lead;
    pair_t pair = pair_open_registered(rank, (void *)(base + lead), far_seam + 8192);
    pair_check_copies(&pair);
    ranks_meet(rank);

    script_t *script = script_new(&pair);
    add_fill(script, &pair, SOURCE, 4099);
    add_copy(script, &pair, OP_PUT_SIGNAL, far_seam - 2000, SOURCE, 4099);
    ADD(script, OP_WAIT);
    add_verify(script, &pair, far_seam - 2000, 4099);
    ADD(script, OP_FLUSH);
    script_run(&pair, &one_block, script);
    pair_close(&pair);
    unmap_chunks(base, chunk_bytes);
}

static void unexportable_memory_is_refused_and_set_up_can_go_on(rank_t *rank)
{
    size_t chunk_bytes;
    CUdeviceptr base = map_chunks(CU_MEM_HANDLE_TYPE_NONE, &chunk_bytes);
    ccomm_memory_t *region;
    check_ok(ccomm_memory_register(rank->context, (void *)base, REGION_BYTES, &region));
    pair_t pair = pair_open(rank, (pair_options_t){.region = region});
    check(!pair.remote.address);
    RUN(&pair, &one_block, OP_PUT, .remote = pair.remote, .local = pair.local, .bytes = 100,
        .expect = CCOMM_ERR_INVALID);
    check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_INVALID, "map");
    pair_close(&pair);
    unmap_chunks(base, chunk_bytes);

    pair = pair_open(rank, (pair_options_t){0});
    pair_check_copies(&pair);
}

/* While this thread captures in the strictest mode, any unsafe call by the proxy would fail both.
 */
static void proxy_works_while_another_thread_captures(rank_t *rank)
{
    enum {
        START = 0,
        FINISHED = 8
    };
    pair_t pair = pair_open(rank, (pair_options_t){.with_self = true});
    pair_t gate =
        pair_open(rank, (pair_options_t){.with_self = true, .region_kind = CCOMM_MEMORY_HOST});
    ccomm_memory_info_t gate_info = CCOMM_MEMORY_INFO_INIT;
    check_ok(ccomm_memory_info(gate.mine, &gate_info));
    uint64_t *gate_words = gate_info.host_address;
    cudaStream_t stream;
    check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));

    script_t *script = script_new(&pair);
    add_local(script, &gate, OP_WAIT_UNTIL, START, 0)->value = 1;
    for (uint64_t bytes = 1; bytes <= ZONE_BYTES; bytes *= 8)
        add_exchange(script, &pair, bytes);
    ADD(script, OP_FILL, .local = ccomm_ref_at(gate.local, FINISHED), .bytes = 1, .value = 1,
        .repeats_value = true);
    launch_t *launch = script_start(&pair, &one_block, script);

    cudaGraph_t graph;
    check_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    check_cuda(cudaMemsetAsync(pair.local.address, 0, 8, stream));
    __atomic_store_n(&gate_words[START / 8], 1, __ATOMIC_RELEASE);
    await(__atomic_load_n(&gate_words[FINISHED / 8], __ATOMIC_ACQUIRE) ||
          ccomm_comm_error(rank->comm, NULL) != CCOMM_OK);
    check_cuda(cudaStreamEndCapture(stream, &graph));
    launch_finish(launch);
    check_cuda(cudaGraphDestroy(graph));
    check_cuda(cudaStreamDestroy(stream));
}

const rank_test_t cuda_tests[] = {
    {RANK_TEST(interior_pointer_maps_correctly), .kinds = BOTH_KINDS, .flags = RANKS_ONLY_GPU},
    {RANK_TEST(memory_reallocated_by_one_rank_at_one_address_is_not_confused), .kinds = BOTH_KINDS,
     .flags = RANKS_ONLY_GPU},
    {RANK_TEST(region_over_several_chunks_maps_correctly), .kinds = BOTH_KINDS,
     .flags = RANKS_ONLY_GPU},
    {RANK_TEST(unexportable_memory_is_refused_and_set_up_can_go_on), .kinds = CCOMM_CHANNEL_MEMORY,
     .flags = RANKS_ONLY_GPU | RANKS_ONLY_PROCESSES},
    {RANK_TEST(proxy_works_while_another_thread_captures), .ranks = 1, .kinds = CCOMM_CHANNEL_PORT,
     .flags = RANKS_ONLY_GPU},
    {0},
};
