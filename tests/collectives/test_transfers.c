/* Groups of sends and receives. */
#include <stdlib.h>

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

/* More than a kernel's arguments hold, with some to the rank itself, and receives listed first. */
static void random_groups_arrive(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    group_t group = {.player = &player};
    for (uint64_t round = 0; round < 3; round++) {
        for (int is_send = 0; is_send < 2; is_send++)
            for (int i = 0; i < 24 * rank->size; i++) {
                int peer = i % rank->size;
                int pair = is_send ? rank->index * 16 + peer : peer * 16 + rank->index;
                uint64_t seed =
                    scramble(rank->seed + (round << 32) + (uint64_t)(i / rank->size * 256 + pair));
                if (seed % 4 != 0)
                    add(&group, peer, is_send, (seed >> 32) % 200000 >> seed % 19, seed);
            }
        run_and_check(&group);
    }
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
    {RANK_TEST(long_messages_go_round_a_ring), .ranks = 3},
    {"long_messages_go_round_a_ring_of_nodes", long_messages_go_round_a_ring, 2,
     .environment = "CCOMM_RANKS_PER_NODE=1"},
    {RANK_TEST(a_group_meets_separate_calls), .ranks = 3},
    {RANK_TEST(unequal_lengths_fail_the_receiver)},
    {0},
};
