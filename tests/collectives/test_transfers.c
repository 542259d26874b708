/* Groups of sends and receives. */
#include <stdlib.h>

#include "collectives/player.h"
#include "collectives/reference.h"

enum {
    SCRATCH = 1 << 20,
    LONG_BYTES = 1000003, /* Far more than a pipe holds. */
    MOST_TRANSFERS = 256,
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

static void run_and_check(group_t *group)
{
    const player_t *player = group->player;
    check_ok(ccomm_send_receive(player->coll, group->transfers, group->count, player->streams[0]));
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

/* More than one launch takes, with some to the rank itself, and receives listed first. */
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

const rank_test_t transfer_tests[] = {
    {RANK_TEST(random_groups_arrive), .ranks = 4, .environment = "CCOMM_RANKS_PER_NODE=3"},
    {RANK_TEST(long_messages_go_round_a_ring), .ranks = 3},
    {"long_messages_go_round_a_ring_of_nodes", long_messages_go_round_a_ring, 2,
     .environment = "CCOMM_RANKS_PER_NODE=1"},
    {RANK_TEST(a_group_meets_separate_calls), .ranks = 3},
    {RANK_TEST(unequal_lengths_fail_the_receiver)},
    {0},
};
