/* Ranks whose calls differ, and calls that are refused on one rank alone. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "collectives/fused_kernel.h"
#include "collectives/player.h"
#include "support/launch.h"

enum {
    SCRATCH = 1 << 20,
    OUTPUT_AT = REGION_BYTES / 2,
};

/* An object of its own for each case, without the cost of a new region. */
static void renew(rank_t *rank, player_t *player)
{
    ranks_meet(rank);
    check_ok(ccomm_coll_destroy(player->coll));
    ranks_connect(rank);
    player->comm = rank->comm;
    ccomm_coll_config_t config = {sizeof config, (size_t)8 * SCRATCH,
                                  .max_blocks = rank->on_gpu && !rank->mixed ? 0 : 4};
    check_ok(ccomm_coll_create(rank->comm, &config, &player->coll));
    check_ok(ccomm_comm_set_timeout(rank->comm, CCOMM_NEVER));
    ranks_meet(rank);
}

static ccomm_coll_call_t sum_of(const player_t *player, size_t count)
{
    return (ccomm_coll_call_t){
        sizeof(ccomm_coll_call_t),           CCOMM_ALL_REDUCE, .send = player->base,
        .receive = player->base + OUTPUT_AT, .count = count,   .type = CCOMM_FLOAT32};
}

static ccomm_status_t outcome(const player_t *player, ccomm_coll_call_t call)
{
    return player_outcome(player, ccomm_coll_run(player->coll, &call, player->streams[0]));
}

typedef enum difference {
    COUNT,
    HALF,
    EMPTY,
    TYPE,
    OPERATOR,
    COLLECTIVE,
    ALGORITHM,
    DIFFERENCES,
} difference_t;

/* Changes a call, and gives what an error says of it. */
static const char *change(ccomm_coll_call_t *call, difference_t difference)
{
    static const char *const mentions[DIFFERENCES] = {"bytes (fp32, sum)",
                                                      "bytes (fp32, sum)",
                                                      "of 0 bytes",
                                                      "(int32, sum)",
                                                      "(fp32, max)",
                                                      "an all-gather",
                                                      "by the two-phase algorithm"};
    call->count = difference == COUNT   ? call->count - 1
                  : difference == HALF  ? call->count / 2
                  : difference == EMPTY ? 0
                                        : call->count;
    call->type = difference == TYPE ? CCOMM_INT32 : call->type;
    call->op = difference == OPERATOR ? CCOMM_OP_MAX : call->op;
    call->collective = difference == COLLECTIVE ? CCOMM_ALL_GATHER : call->collective;
    call->algorithm = difference == ALGORITHM ? CCOMM_ALGORITHM_TWO_PHASE : call->algorithm;
    return mentions[difference];
}

/* The last rank differs. Of two ranks, one that hears only from its peer still shows both calls. */
static void unlike_calls_fail_on_every_rank(rank_t *rank)
{
    static const size_t counts[] = {64, 5000, 40000};
    player_t player = player_open(rank->comm, SCRATCH);
    bool has_nodes = player.nodes[rank->size - 1] != 0;
    for (difference_t difference = 0; difference < DIFFERENCES; difference++) {
        renew(rank, &player);
        ccomm_coll_call_t call = sum_of(&player, counts[(difference + has_nodes) % 3]);
        if (difference == ALGORITHM)
            call.algorithm =
                has_nodes ? CCOMM_ALGORITHM_HIERARCHICAL : CCOMM_ALGORITHM_DENSE_PACKETS;
        check_ok(outcome(&player, call));
        ccomm_coll_call_t odd = call;
        const char *mention = change(&odd, difference);
        check_note("%s, %zu elements", mention, call.count);
        bool is_odd = rank->index == rank->size - 1;
        ccomm_status_t status = outcome(&player, is_odd ? odd : call);
        /* An empty call takes no data, so it may hear only in the next. */
        if (is_odd && difference == EMPTY && status == CCOMM_OK)
            status = outcome(&player, call);
        check_fails(status, CCOMM_ERR_MISMATCH, rank->size == 2 ? mention : "rank");
        check_fails(outcome(&player, call), CCOMM_ERR_MISMATCH,
                    rank->size == 2 ? "an all-reduce of" : "rank");
    }
    ranks_meet(rank);
    player_close(&player);
}

/* First both ranks take the other for the root, and then both take themselves. */
static void unlike_roots_fail_by_the_next_call(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    for (int is_own = 0; is_own < 2; is_own++) {
        renew(rank, &player);
        ccomm_coll_call_t call = sum_of(&player, 64);
        call.collective = CCOMM_BROADCAST;
        call.root = is_own ? rank->index : rank->peer;
        ccomm_status_t status = outcome(&player, call);
        if (is_own && status == CCOMM_OK)
            status = outcome(&player, sum_of(&player, 64));
        check_fails(status, CCOMM_ERR_MISMATCH, "a broadcast of 256 bytes with root 0");
        check(strstr(ccomm_last_error(), "with root 1"));
    }
    ranks_meet(rank);
    player_close(&player);
}

static void a_longer_call_writes_nothing_past_a_registered_output(rank_t *rank)
{
    const size_t count = 1 << 16;
    player_t player = player_open(rank->comm, SCRATCH);
    check_ok(ccomm_coll_register(player.coll, player.memory));
    uint32_t *words = malloc(4 * count * sizeof *words);
    check(words);
    memset(words, 1, 4 * count * sizeof *words);
    player_write(&player, player.base, words, 4 * count * sizeof *words);
    ccomm_coll_call_t call = sum_of(&player, count << rank->index);
    call.collective = CCOMM_ALL_GATHER;
    call.algorithm = CCOMM_ALGORITHM_ZERO_COPY;
    check_fails(outcome(&player, call), CCOMM_ERR_MISMATCH, "524288 bytes");
    ranks_meet(rank);
    player_read(&player, words, call.receive, 4 * count * sizeof *words);
    for (size_t i = 0; i < 4 * count; i++)
        check_equal(words[i], 0);
    free(words);
    player_close(&player);
}

static void a_call_is_planned_on_all_ranks_or_on_none(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    ccomm_coll_call_t call = sum_of(&player, 64);
    plan_args_t args = {.expected = CCOMM_ERR_MISMATCH, .may_fail = true};
    launch_finish(launch_start(rank, &fused_kernel, (shape_t){0}, &args, sizeof args));
    ranks_meet(rank);
    args.may_fail = false;
    check_ok(ccomm_coll_plan(player.coll, &call, &args.plan));
    if (rank->index == 0)
        launch_finish(launch_start(rank, &fused_kernel, (shape_t){0}, &args, sizeof args));
    else
        check_fails(outcome(&player, call), CCOMM_ERR_MISMATCH, "from a plan");
    ranks_meet(rank);
    player_close(&player);
}

/* The rank that was refused does nothing more, or goes on to a call that looks just the same. */
static void peers_of_a_refused_call_fail(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    for (int goes_on = 0; goes_on < 2; goes_on++) {
        renew(rank, &player);
        ccomm_coll_call_t call = sum_of(&player, 20000);
        ccomm_coll_call_t bad = call;
        bad.receive = player.base + 4;
        if (rank->index == rank->size - 1)
            check_fails(outcome(&player, bad), CCOMM_ERR_INVALID, "overlap");
        if (rank->index != rank->size - 1 || goes_on)
            check_fails(outcome(&player, call), CCOMM_ERR_MISMATCH,
                        rank->size == 2 && !goes_on ? "refused" : "rank");
    }
    ranks_meet(rank);
    player_close(&player);
}

static ccomm_status_t transfer(const player_t *player, ccomm_coll_transfer_t one)
{
    return player_outcome(player, ccomm_send_receive(player->coll, &one, 1, player->streams[0]));
}

static void the_peer_of_a_refused_transfer_fails(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    for (int refused = 0; refused < 2; refused++) {
        renew(rank, &player);
        ccomm_coll_transfer_t good = {player.base, 4, rank->peer, rank->index == 0};
        ccomm_coll_transfer_t bad = {NULL, 4, rank->peer, rank->index == 0};
        check_fails(transfer(&player, bad), CCOMM_ERR_INVALID, "null");
        check_ok(transfer(&player, good));
        good.bytes = REGION_BYTES;
        if (rank->index == refused)
            check_fails(transfer(&player, bad), CCOMM_ERR_INVALID, "null");
        else
            check_fails(transfer(&player, good), CCOMM_ERR_MISMATCH, "refused");
    }
    ranks_meet(rank);
    player_close(&player);
}

/* Lengths that take different numbers of streams, of which the first may carry just as much. */
static void any_two_lengths_are_compared_whole(rank_t *rank)
{
    static const size_t lengths[][2] = {
        {16384, 8192}, {8192, 16384}, {0, 1}, {1 << 20, 0}, {2 << 20, 1 << 20}};
    player_t player = player_open(rank->comm, SCRATCH);
    for (size_t i = 0; i < sizeof lengths / sizeof *lengths; i++) {
        renew(rank, &player);
        char mention[64];
        snprintf(mention, sizeof mention, "receives %zu bytes, but rank 0 sent %zu:", lengths[i][1],
                 lengths[i][0]);
        ccomm_status_t status =
            transfer(&player, (ccomm_coll_transfer_t){player.base, lengths[i][rank->index],
                                                      rank->peer, rank->index == 0});
        if (rank->index == 1 || status != CCOMM_OK)
            check_fails(status, CCOMM_ERR_MISMATCH, rank->index == 1 ? mention : "rank 1");
    }
    ranks_meet(rank);
    player_close(&player);
}

#define ACROSS_NODES(function, size, each) \
    {#function "_across_nodes", function, size, .environment = "CCOMM_RANKS_PER_NODE=" #each}

const rank_test_t disagreement_tests[] = {
    {RANK_TEST(unlike_calls_fail_on_every_rank)},
    ACROSS_NODES(unlike_calls_fail_on_every_rank, 4, 2),
    {RANK_TEST(unlike_roots_fail_by_the_next_call)},
    {RANK_TEST(a_longer_call_writes_nothing_past_a_registered_output)},
    {RANK_TEST(a_call_is_planned_on_all_ranks_or_on_none)},
    {RANK_TEST(peers_of_a_refused_call_fail)},
    ACROSS_NODES(peers_of_a_refused_call_fail, 4, 2),
    {RANK_TEST(the_peer_of_a_refused_transfer_fails)},
    ACROSS_NODES(the_peer_of_a_refused_transfer_fails, 2, 1),
    {RANK_TEST(any_two_lengths_are_compared_whole)},
    {0},
};
