#include "collectives/player.h"

#include <ccomm/collectives/scratch_layout.h>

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

static uint64_t read_scratch(const player_t *player, const uint64_t *word)
{
    if (!player->on_gpu)
        return __atomic_load_n(word, __ATOMIC_RELAXED);
    uint64_t value = 0;
#if TESTS_HAVE_CUDA
    check_cuda(cudaMemcpyAsync(&value, word, sizeof value, cudaMemcpyDefault, player->streams[0]));
#endif
    player_wait(player);
    return value;
}

/* Only such a call ends with each rank saying, to itself too, that it is done with the buffers. */
bool player_went_zero_copy(const player_t *player)
{
    ccomm_plan_t plan;
    check_ok(ccomm_coll_plan(player->coll, &(ccomm_coll_call_t)CCOMM_COLL_CALL_INIT, &plan));
    const uint64_t *line = plan.offers + (size_t)player->rank * CCOLL_OFFER_LINE_WORDS;
    return read_scratch(player, line + CCOLL_OFFER_DONE) ==
           read_scratch(player, plan.states + CCOLL_STATE_CALLS);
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
