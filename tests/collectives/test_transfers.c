/* Groups of sends and receives. */
#include <stdlib.h>

#include "collectives/coll.h"
#include "collectives/p2p_kernel.h"
#include "collectives/persistent_kernel.h"
#include "collectives/player.h"
#include "collectives/reference.h"
#include "support/gpu.h"

enum {
    SCRATCH = 1 << 20,
    LONG_BYTES = 1000003, /* Far more than a pipe holds. */
    MOST_TRANSFERS = 2400,
};

typedef struct group {
    const player_t *player;
    ccomm_coll_transfer_t transfers[MOST_TRANSFERS];
    uint64_t seeds[MOST_TRANSFERS];
    size_t count;
    size_t used;
} group_t;

static uint8_t byte_at(uint64_t seed, size_t index)
{
    return (uint8_t)(scramble(seed + index / 8) >> index % 8 * 8);
}

static void add(group_t *group, int peer, bool is_send, size_t bytes, uint64_t seed)
{
    char *data = group->player->base + group->used;
    uint8_t *image = calloc(bytes + 1, 1);
    check(image && group->count < MOST_TRANSFERS);
    for (size_t i = 0; is_send && i < bytes; i++)
        image[i] = byte_at(seed, i);
    player_write(group->player, data, image, bytes + 1);
    free(image);
    group->seeds[group->count] = seed;
    group->transfers[group->count++] = (ccomm_coll_transfer_t){data, bytes, peer, is_send};
    group->used += bytes + 1;
}

static void check_group(group_t *group)
{
    const player_t *player = group->player;
    player_wait(player);
    check_ok(ccomm_comm_error(player->comm, NULL));
    for (size_t i = 0; i < group->count; i++) {
        size_t bytes = group->transfers[i].bytes;
        uint8_t *image = malloc(bytes + 1);
        check(image);
        player_read(player, image, group->transfers[i].data, bytes + 1);
        for (size_t at = 0; at <= bytes; at++)
            check_equal(image[at], at < bytes ? byte_at(group->seeds[i], at) : 0);
        free(image);
    }
    group->count = group->used = 0;
}

static void run_and_check(group_t *group)
{
    const player_t *player = group->player;
    check_ok(ccomm_send_receive(player->coll, group->transfers, group->count, player->streams[0]));
    check_group(group);
}

/* Some go to the rank itself, and the receives are listed first. */
static void add_random_transfers(group_t *group, const rank_t *rank, uint64_t round, int per_peer,
                                 unsigned most_shift)
{
    for (int is_send = 0; is_send < 2; is_send++)
        for (int i = 0; i < per_peer * rank->size; i++) {
            int peer = i % rank->size;
            int pair = is_send ? rank->index * 16 + peer : peer * 16 + rank->index;
            uint64_t seed =
                scramble(rank->seed + (round << 32) + (uint64_t)(i / rank->size * 256 + pair));
            if (seed % 4 != 0)
                add(group, peer, is_send, (seed >> 32) % 200000 >> seed % (most_shift + 1), seed);
        }
}

/* The groups have more transfers than a kernel's arguments hold. */
static void random_groups_arrive(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    group_t group = {.player = &player};
    for (uint64_t round = 0; round < 3; round++) {
        add_random_transfers(&group, rank, round, 24, 18);
        run_and_check(&group);
    }
    player_close(&player);
}

/*
 * A CPU rank normally runs each block on one thread. This executor gives a block two threads for
 * each of its teams and a spare one, as a GPU gives it warps. It runs the blocks from the last to
 * the first, one or two at a time.
 */
typedef struct threaded_launch {
    const cc_coll_p2p_t *p2p;
    atomic_int unstarted;
    atomic_int failure;
} threaded_launch_t;

typedef struct threaded_block {
    threaded_launch_t *launch;
    uint32_t threads;
    atomic_uint joined;
    int index;
    ccomm_cpu_team_t barrier;
    cc_coll_p2p_shared_t shared;
} threaded_block_t;

static _Thread_local struct {
    uint32_t blocks;
    uint32_t teams;
} latest_grid;

static void *run_blocks(void *argument)
{
    threaded_block_t *block = argument;
    threaded_launch_t *launch = block->launch;
    ccomm_team_t threads = ccomm_team_cpu(&block->barrier, block->joined++, block->threads);
    for (;;) {
        if (threads.rank == 0)
            block->index = --launch->unstarted;
        ccomm_team_sync(threads);
        if (block->index < 0)
            return NULL;
        ccomm_status_t status =
            cc_coll_run_p2p(threads, launch->p2p, (uint32_t)block->index, &block->shared);
        if (status != CCOMM_OK)
            launch->failure = status;
        ccomm_team_sync(threads);
    }
}

static ccomm_status_t transfer_in_teams(cc_coll_executor_t *executor, cc_coll_p2p_t *p2p,
                                        const cc_coll_entry_t *entries, void *stream)
{
    (void)executor;
    (void)stream;
    check(!p2p->skips && p2p->teams <= CC_COLL_MAX_TEAMS);
    p2p->table = entries == p2p->entries ? NULL : (cc_coll_entry_t *)entries;
    latest_grid.blocks = p2p->blocks;
    latest_grid.teams = p2p->teams;
    threaded_launch_t launch = {p2p, (int)p2p->blocks, CCOMM_OK};
    uint32_t size = 2 * p2p->teams + 1;
    threaded_block_t blocks[] = {{.launch = &launch, .threads = size},
                                 {.launch = &launch, .threads = size}};
    pthread_t threads[2 * (2 * CC_COLL_MAX_TEAMS + 1)];
    uint32_t count = (1 + p2p->launch.plan.peers.rank % 2) * size;
    for (uint32_t i = 0; i < count; i++)
        check_equal(pthread_create(&threads[i], NULL, run_blocks, &blocks[i / size]), 0);
    for (uint32_t i = 0; i < count; i++)
        check_equal(pthread_join(threads[i], NULL), 0);
    return (ccomm_status_t)launch.failure;
}

/* A player with 6 blocks, and so with 3 streams to each peer, that runs them in teams. */
static player_t open_with_teams(rank_t *rank)
{
    if (rank->on_gpu || rank->mixed)
        rank_skip(rank, "a GPU has teams in every test");
    player_t player = player_open(rank->comm, SCRATCH);
    ccomm_coll_config_t config = {sizeof config, SCRATCH, .max_blocks = 6};
    cc_coll_t *coll;
    check_ok(ccomm_coll_destroy(player.coll));
    check_ok(ccomm_coll_create(rank->comm, &config, &player.coll));
    check_ok(cc_coll_use(player.coll, &coll));
    coll->executor->transfer = transfer_in_teams;
    cc_coll_unuse(coll, CCOMM_OK);
    return player;
}

static void random_groups_arrive_through_teams(rank_t *rank)
{
    player_t player = open_with_teams(rank);
    group_t group = {.player = &player};
    for (uint64_t round = 0; round < 6; round++) {
        add_random_transfers(&group, rank, round, 1 + (int)round % 3, round % 2 ? 9 : 1);
        run_and_check(&group);
    }
    ranks_meet(rank);
    player_close(&player);
}

static void the_grid_follows_the_lengths(rank_t *rank)
{
    static const struct {
        size_t bytes, own_bytes;
        uint32_t blocks, teams;
    } cases[] = {{0, 1, 5, 1},         {20000, 20000, 6, 2},   {50000, 50000, 6, 3},
                 {16384, 16384, 5, 1}, {50000, 3000000, 6, 1}, {50000, 40000, 6, 3}};
    player_t player = open_with_teams(rank);
    group_t group = {.player = &player};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        for (int peer = 0; peer < rank->size; peer++) {
            size_t bytes = peer == rank->index ? cases[i].own_bytes : cases[i].bytes;
            add(&group, peer, true, bytes, (uint64_t)(rank->index * 16 + peer) << 32 | i);
            add(&group, peer, false, bytes, (uint64_t)(peer * 16 + rank->index) << 32 | i);
        }
        run_and_check(&group);
        check_equal(latest_grid.blocks, cases[i].blocks);
        check_equal(latest_grid.teams, cases[i].teams);
    }
    ranks_meet(rank);
    player_close(&player);
}

/* Rank 0's other transfers never get an answer, so their teams end only if they are stopped. */
static void a_team_that_fails_stops_the_others(rank_t *rank)
{
    player_t player = open_with_teams(rank);
    ccomm_coll_transfer_t transfers[] = {{player.base, 50000, 1, false},
                                         {player.base + 50000, 50000, 2, false},
                                         {player.base + 100000, 50000, 2, true}};
    if (rank->index == 0) {
        check_ok(ccomm_comm_set_timeout(rank->comm, CCOMM_NEVER));
        check_fails(ccomm_send_receive(player.coll, transfers, 3, NULL), CCOMM_ERR_MISMATCH,
                    "50000 bytes*sent 100");
        check_equal(latest_grid.teams, 2);
    }
    if (rank->index == 1)
        check_ok(ccomm_send_receive(player.coll,
                                    &(ccomm_coll_transfer_t){player.base, 100, 0, true}, 1, NULL));
    ranks_meet(rank);
    player_close(&player);
}

static void long_messages_go_round_a_ring(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    group_t group = {.player = &player};
    int previous = (rank->index + rank->size - 1) % rank->size;
    add(&group, rank->peer, true, LONG_BYTES, (uint64_t)rank->index << 32);
    add(&group, previous, false, LONG_BYTES, (uint64_t)previous << 32);
    run_and_check(&group);
    player_close(&player);
}

/* Rank 2 takes no part, and rank 1 makes one call for each direction, in both orders. */
static void a_group_meets_separate_calls(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    group_t group = {.player = &player};
    for (int turn = 0; rank->index < 2 && turn < 4; turn++) {
        int sender = turn == 1 || turn == 2;
        add(&group, 1 - rank->index, rank->index == sender, LONG_BYTES, (uint64_t)turn << 32);
        if (rank->index == 1 || turn % 2 == 1)
            run_and_check(&group);
    }
    ranks_meet(rank);
    player_close(&player);
}

/* Rank 1's first call uses one stream, and its other streams must still count that message. */
static void a_short_message_counts_on_every_stream(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    group_t group = {.player = &player};
    add(&group, rank->peer, rank->index == 0, 10, 1);
    if (rank->index == 1)
        run_and_check(&group);
    add(&group, rank->peer, rank->index == 0, 40000, 2);
    run_and_check(&group);
    ranks_meet(rank);
    player_close(&player);
}

static void unequal_lengths_fail_the_receiver(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    ccomm_coll_transfer_t transfer = {player.base, 100 + (size_t)rank->index, rank->peer,
                                      rank->index == 0};
    ccomm_send_receive(player.coll, &transfer, 1, player.streams[0]);
    player_wait(&player);
    if (rank->index == 1)
        check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_MISMATCH, "101 bytes*sent 100");
    ranks_meet(rank);
    player_close(&player);
}

/* Rank 0 takes two messages in one group, and the second sender waits for the first to finish. */
static void a_groups_transfers_progress_independently(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    group_t group = {.player = &player};
    for (int first = 1; first < 3; first++) {
        if (rank->index == 0) {
            add(&group, 1, false, LONG_BYTES, 1);
            add(&group, 2, false, LONG_BYTES, 2);
            run_and_check(&group);
        }
        for (int turn = 0; rank->index != 0 && turn < 2; turn++) {
            if ((rank->index == first) == (turn == 0))
                add(&group, 0, true, LONG_BYTES, (uint64_t)rank->index);
            else
                add(&group, 3 - rank->index, rank->index == first, 4, 0);
            run_and_check(&group);
        }
    }
    ranks_meet(rank);
    player_close(&player);
}

/* Rank 1 answers only once it has everything. On a GPU, the last group outgrows the scratch's
 * table. */
static void a_long_group_meets_its_answers_in_any_order(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    group_t group = {.player = &player};
    for (uint64_t count = 40; count <= MOST_TRANSFERS / 2; count *= 30) {
        for (int answers = 0; answers < 2; answers++) {
            for (uint64_t i = 0; i < count; i++)
                add(&group, rank->peer, rank->index == answers, i % 9, i + (uint64_t)answers);
            if (rank->index == 1 || answers)
                run_and_check(&group);
        }
    }
    ranks_meet(rank);
    player_close(&player);
}

static void a_receive_that_overlaps_another_transfer_is_refused(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    for (size_t offset = 0; offset < 200; offset += 99) {
        ccomm_coll_transfer_t pair[] = {{player.base, 199, rank->peer, offset != 99},
                                        {player.base + offset, 199, rank->peer, false}};
        check_fails(ccomm_send_receive(player.coll, pair, 2, player.streams[0]), CCOMM_ERR_INVALID,
                    "overlaps");
        ccomm_coll_transfer_t counterparts[] = {{NULL, 1, rank->peer, true},
                                                {NULL, 1, rank->peer, true}};
        check_ok(
            ccomm_coll_skip(player.coll, 0, counterparts, offset == 99 ? 2 : 0, player.streams[0]));
    }
    ccomm_coll_transfer_t shared[] = {{player.base, 8, rank->peer, true},
                                      {player.base, 8, rank->index, true},
                                      {player.base, 8, rank->index, false},
                                      {player.base + 8, 8, rank->peer, false}};
    check_ok(
        player_outcome(&player, ccomm_send_receive(player.coll, shared, 4, player.streams[0])));
    ranks_meet(rank);
    player_close(&player);
}

/* The peer is a CPU, so that it needs no SM. It receives only once it has sent everything. */
static void a_send_and_a_receive_finish_on_one_sm(rank_t *rank)
{
    if (!rank->mixed)
        rank_skip(rank, "it needs one rank on the GPU and one on the CPU");
    player_t player = player_open(rank->comm, SCRATCH);
    group_t group = {.player = &player};
    if (rank->index == 1) {
        for (int is_send = 1; is_send >= 0; is_send--) {
            add(&group, 0, is_send, LONG_BYTES, (uint64_t)is_send);
            run_and_check(&group);
        }
    }
#if TESTS_HAVE_CUDA
    if (rank->index == 0) {
        add(&group, 1, true, LONG_BYTES, 0);
        add(&group, 1, false, LONG_BYTES, 1);
        persistent_kernel_start(player.streams[1]);
        check_ok(ccomm_send_receive(player.coll, group.transfers, 2, player.streams[0]));
        check_cuda(cudaStreamSynchronize(player.streams[0]));
        persistent_kernel_stop();
        check_group(&group);
    }
#endif
    ranks_meet(rank);
    player_close(&player);
}

const rank_test_t transfer_tests[] = {
    {RANK_TEST(a_send_and_a_receive_finish_on_one_sm)},
    {RANK_TEST(a_groups_transfers_progress_independently), .ranks = 3},
    {RANK_TEST(a_long_group_meets_its_answers_in_any_order)},
    {RANK_TEST(a_receive_that_overlaps_another_transfer_is_refused)},
    {RANK_TEST(random_groups_arrive), .ranks = 4, .environment = "CCOMM_RANKS_PER_NODE=3"},
    {RANK_TEST(random_groups_arrive_through_teams), .ranks = 3,
     .environment = "CCOMM_RANKS_PER_NODE=2"},
    {RANK_TEST(the_grid_follows_the_lengths), .ranks = 3},
    {RANK_TEST(a_team_that_fails_stops_the_others), .ranks = 3},
    {RANK_TEST(long_messages_go_round_a_ring), .ranks = 3},
    {"long_messages_go_round_a_ring_of_nodes", long_messages_go_round_a_ring, 2,
     .environment = "CCOMM_RANKS_PER_NODE=1"},
    {RANK_TEST(a_group_meets_separate_calls), .ranks = 3},
    {RANK_TEST(a_short_message_counts_on_every_stream)},
    {RANK_TEST(unequal_lengths_fail_the_receiver)},
    {0},
};
