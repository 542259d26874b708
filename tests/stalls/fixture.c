#include "stalls/fixture.h"

#include <stdio.h>
#include <string.h>

#include "device/cuda/driver.h"

static pthread_mutex_t log_lock = PTHREAD_MUTEX_INITIALIZER;
static char warnings[MAX_TEST_RANKS][1024];

static void keep_warning(void *data, ccomm_log_level_t level, const char *message)
{
    char *kept = data;
    pthread_mutex_lock(&log_lock);
    if (level == CCOMM_LOG_WARN)
        snprintf(kept + strlen(kept), sizeof *warnings - strlen(kept), "%s\n", message);
    pthread_mutex_unlock(&log_lock);
}

const char *take_warnings(const rank_t *rank)
{
    static _Thread_local char taken[sizeof *warnings];
    pthread_mutex_lock(&log_lock);
    memcpy(taken, warnings[rank->index], sizeof taken);
    warnings[rank->index][0] = '\0';
    pthread_mutex_unlock(&log_lock);
    return taken;
}

ccomm_status_t try_context(rank_t *rank, ccomm_proxy_kind_t proxy)
{
    ccomm_context_config_t config = CCOMM_CONTEXT_CONFIG_INIT;
    config.device_kind = CCOMM_DEVICE_CUDA;
    config.device_index = rank->index;
    config.log = keep_warning;
    config.log_data = warnings[rank->index];
    config.proxy = proxy;
    return ccomm_context_create(&config, &rank->context);
}

void start_rank(rank_t *rank, ccomm_proxy_kind_t proxy)
{
    take_warnings(rank);
    check_ok(try_context(rank, proxy));
    ranks_connect(rank);
}

void stop_rank(rank_t *rank)
{
    ranks_meet(rank);
    check_ok(ccomm_context_destroy(rank->context));
    rank->context = NULL;
    rank->comm = NULL;
    const char *left = take_warnings(rank);
    if (*left)
        check_failed(__FILE__, __LINE__, "it warned: %s", left);
}

int proxy_pid(const rank_t *rank)
{
    ccomm_context_info_t info = CCOMM_CONTEXT_INFO_INIT;
    check_ok(ccomm_context_info(rank->context, &info));
    check_equal(info.proxy, info.proxy_pid ? CCOMM_PROXY_PROCESS : CCOMM_PROXY_THREAD);
    return info.proxy_pid;
}

static CUdeviceptr map_chunks(int gpu, size_t bytes)
{
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .requestedHandleTypes =
                                          CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                      .location = {CU_MEM_LOCATION_TYPE_DEVICE, gpu}};
    CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUdeviceptr base;
    check_equal(cc_cuda.cuMemAddressReserve(&base, bytes, 0, 0, 0), CUDA_SUCCESS);
    for (size_t offset = 0; offset < bytes; offset += CHUNK_BYTES) {
        CUmemGenericAllocationHandle chunk;
        check_equal(cc_cuda.cuMemCreate(&chunk, CHUNK_BYTES, &properties, 0), CUDA_SUCCESS);
        check_equal(cc_cuda.cuMemMap(base + offset, CHUNK_BYTES, 0, chunk, 0), CUDA_SUCCESS);
        cc_cuda.cuMemRelease(chunk);
    }
    check_equal(cc_cuda.cuMemSetAccess(base, bytes, &access, 1), CUDA_SUCCESS);
    return base;
}

static CUresult alloc_from_pool(CUdeviceptr *base, size_t bytes)
{
    CUresult (*alloc)(CUdeviceptr *, size_t, CUstream);
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    void *found = dlsym(driver, "cuMemAllocAsync");
    dlclose(driver);
    memcpy((void *)&alloc, &found, sizeof found);
    return alloc(base, bytes, NULL);
}

ccomm_memory_t *new_region(const rank_t *rank, origin_kind_t origin, size_t bytes)
{
    if (origin == FROM_CCOMM)
        return alloc_region(rank, bytes, CCOMM_MEMORY_DEVICE);
    CUcontext context;
    CUdeviceptr base = 0;
    check_equal(cc_cuda.cuDevicePrimaryCtxRetain(&context, rank->index), CUDA_SUCCESS);
    cc_cuda.cuCtxPushCurrent_v2(context);
    /* An offset shows that the proxy process does not take the region for the whole allocation. */
    const size_t offset = 4096;
    if (origin == FROM_CHUNKS)
        base = map_chunks(rank->index, (offset + bytes) / CHUNK_BYTES * CHUNK_BYTES + CHUNK_BYTES);
    else if (origin == FROM_POOL)
        check_equal(alloc_from_pool(&base, offset + bytes), CUDA_SUCCESS);
    else
        check_equal(cc_cuda.cuMemAlloc_v2(&base, offset + bytes), CUDA_SUCCESS);
    cc_cuda.cuCtxPopCurrent_v2(&context);
    cc_cuda.cuDevicePrimaryCtxRelease_v2(rank->index);
    ccomm_memory_t *memory;
    check_ok(ccomm_memory_register(rank->context, (char *)base + offset, bytes, &memory));
    return memory;
}

/* Its period is a prime, so a piece in the wrong place shows. */
static unsigned char source_byte(int rank, uint64_t offset)
{
    return (unsigned char)(1 + (offset + (uint64_t)rank) % 251);
}

end_t end_open(rank_t *rank, ccomm_memory_t *mine)
{
    end_t end = {.rank = rank, .mine = mine, .local = region_ref(mine)};
    for (uint64_t i = 0; i < ZONE_BYTES; i++)
        ((unsigned char *)end.local.address)[i] = source_byte(rank->index, i);
    ccomm_channel_config_t config = CCOMM_CHANNEL_CONFIG_INIT;
    config.kind = rank->kind;
    config.signal_memory = region_info(mine).kind;
    ccomm_setup_t *setup = begin_batch(rank, 0);
    check_ok(ccomm_setup_share(setup, rank->peer, mine));
    check_ok(ccomm_setup_import(setup, rank->peer, &end.theirs));
    check_ok(ccomm_setup_channels(setup, rank->peer, &config, &end.set));
    check_ok(ccomm_setup_finish(setup));
    end.channel = first_channel(end.set);
    end.remote = region_ref(end.theirs);
    ranks_meet(rank);
    return end;
}

void check_zone(const end_t *end, uint64_t zone, uint64_t offset, uint64_t bytes)
{
    const unsigned char *landed = (unsigned char *)end->local.address + zone;
    for (uint64_t i = offset; i < offset + bytes; i++)
        check_equal(landed[i], source_byte(end->rank->peer, i));
}

void freeze_driver(rank_t *rank)
{
    ranks_meet(rank);
    fake_cuda()->frozen = 1;
    ranks_meet(rank);
}

void thaw_driver(rank_t *rank)
{
    ranks_meet(rank);
    fake_cuda()->frozen = 0;
    ranks_meet(rank);
}
