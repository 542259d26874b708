#include "collectives/player.h"

#include "support/gpu.h"

player_t player_open(ccomm_comm_t *comm, size_t scratch_bytes)
{
    player_t player = {.comm = comm};
    check_ok(ccomm_comm_rank(comm, &player.rank));
    check_ok(ccomm_comm_size(comm, &player.size));
    bool any_cpu = false;
    for (int rank = 0; rank < player.size; rank++) {
        ccomm_rank_info_t info = CCOMM_RANK_INFO_INIT;
        check_ok(ccomm_comm_rank_info(comm, rank, &info));
        player.nodes[rank] = info.node;
        player.on_gpu |= rank == player.rank && info.device_kind != CCOMM_DEVICE_CPU;
        any_cpu |= info.device_kind == CCOMM_DEVICE_CPU;
    }
    ccomm_coll_config_t config = {sizeof config, scratch_bytes, .max_blocks = any_cpu ? 4 : 0};
    if (player.size > MAX_TEST_RANKS)
        config.max_blocks = 1;
    if (!any_cpu)
        config.scratch_bytes *= 8;
    check_ok(ccomm_coll_create(comm, &config, &player.coll));

    ccomm_context_t *context;
    ccomm_ref_t ref;
    check_ok(ccomm_comm_context(comm, &context));
    check_ok(ccomm_memory_alloc(context, REGION_BYTES, CCOMM_MEMORY_DEVICE, &player.memory));
    check_ok(ccomm_memory_ref(player.memory, &ref));
    player.base = ref.address;
    check_ok(ccomm_comm_barrier(comm));
#if TESTS_HAVE_CUDA
    for (int i = 0; player.on_gpu && i < 2; i++)
        check_cuda(
            cudaStreamCreateWithFlags((cudaStream_t *)&player.streams[i], cudaStreamNonBlocking));
#endif
    check_ok(ccomm_comm_barrier(comm));
    return player;
}

void player_wait(const player_t *player)
{
    (void)player;
#if TESTS_HAVE_CUDA
    for (int i = 0; player->on_gpu && i < 2; i++)
        check_cuda(cudaStreamSynchronize(player->streams[i]));
#endif
}

ccomm_status_t player_outcome(const player_t *player, ccomm_status_t status)
{
    player_wait(player);
    return status == CCOMM_OK ? ccomm_coll_error(player->coll) : status;
}

void player_close(player_t *player)
{
    check_ok(ccomm_coll_destroy(player->coll));
    check_ok(ccomm_memory_close(player->memory));
#if TESTS_HAVE_CUDA
    for (int i = 0; player->on_gpu && i < 2; i++)
        check_cuda(cudaStreamDestroy(player->streams[i]));
#endif
}

void player_write(const player_t *player, const void *to, const void *from, size_t bytes)
{
    check_ok(
        ccomm_memory_write(player->memory, (size_t)((const char *)to - player->base), from, bytes));
}

void player_read(const player_t *player, void *to, const void *from, size_t bytes)
{
    check_ok(
        ccomm_memory_read(player->memory, (size_t)((const char *)from - player->base), to, bytes));
}
