/* What one rank's teams do among themselves: atomics, finding the last, and leaving together. */
#include "primitives/fixture.h"

static void atomics_lose_no_change(rank_t *rank)
{
    fixture_t fixture = open_mesh(rank, sizeof(atomics_region_t));
    team_args_t args = {fixture.peers, .rounds = rank->on_gpu ? 4 : rank_rounds(rank, 200)};
    for (; args.teams < TEAM_KINDS; args.teams++)
        run_blocks(rank, &atomics_kernel, BLOCKS, &args, sizeof args);

    /* The kernel checks nothing unless some team is told that it is the last. */
    check_equal(read_word(&fixture, offsetof(atomics_region_t, finishers)), TEAM_KINDS);
}

static void last_team_s_value_covers_the_puts_of_all(rank_t *rank)
{
    for (team_kind_t teams = 0; teams < TEAM_KINDS; teams++) {
        check_note("team kind %d", teams);
        team_args_t args = {open_mesh(rank, sizeof(arrival_region_t)).peers, teams,
                            rank_rounds(rank, 20)};
        run_blocks(rank, &arrival_kernel, BLOCKS, &args, sizeof args);
        check_ok(ccomm_comm_error(rank->comm, NULL));
    }
}

static void run_leaving(const rank_t *rank, leaving_args_t args)
{
    for (; args.common.teams < TEAM_KINDS; args.common.teams++) {
        check_note("team kind %d", args.common.teams);
        ccomm_block_barrier_t *barrier;
        check_ok(ccomm_block_barrier_create(rank->comm, BLOCKS, &barrier));
        check_ok(ccomm_block_barrier_handle(barrier, &args.blocks));
        run_blocks(rank, &leaving_kernel, BLOCKS, &args, sizeof args);
        check_ok(ccomm_block_barrier_close(barrier));
    }
}

/* There is no deadline, so only the failure itself can end the other block's wait. */
static void one_team_s_failure_ends_the_barrier_for_all(rank_t *rank)
{
    fixture_t fixture = open_mesh(rank, 2 * sizeof(uint64_t));
    ranks_meet(rank);
    if (rank->index == 1) {
        check_ok(ccomm_mesh_close(fixture.mesh));
        return;
    }
    check_ok(ccomm_comm_set_timeout(rank->comm, CCOMM_NEVER));
    write_word(&fixture, 0, 1);
    run_leaving(rank, (leaving_args_t){.common.peers = fixture.peers, .status = CCOMM_OK});
    write_word(&fixture, 0, 0);
    run_leaving(rank,
                (leaving_args_t){.common.peers = fixture.peers, .status = CCOMM_ERR_PEER_LOST});
    check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_PEER_LOST, "rank 1 closed");
}

static void kernel_s_own_failure_becomes_the_error(rank_t *rank)
{
    leaving_args_t args = {.common.peers = open_mesh(rank, 2 * sizeof(uint64_t)).peers,
                           .brought = CCOMM_ERR_LIMIT,
                           .status = CCOMM_ERR_LIMIT};
    run_leaving(rank, args);
    check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_LIMIT, "a team came with a failure");
    args.brought = CCOMM_PENDING;
    args.status = CCOMM_ERR_INVALID;
    run_leaving(rank, args);
}

const rank_test_t atomic_tests[] = {
    {RANK_TEST(atomics_lose_no_change), .ranks = 1},
    {RANK_TEST(last_team_s_value_covers_the_puts_of_all), .kinds = BOTH_KINDS},
    {RANK_TEST(one_team_s_failure_ends_the_barrier_for_all), .kinds = BOTH_KINDS},
    {RANK_TEST(kernel_s_own_failure_becomes_the_error), .ranks = 1},
    {0},
};
