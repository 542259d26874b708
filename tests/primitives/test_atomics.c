/* Atomic operations among one rank's threads, and the last of several teams. */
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

const rank_test_t atomic_tests[] = {
    {RANK_TEST(atomics_lose_no_change), .ranks = 1},
    {RANK_TEST(last_team_s_value_covers_the_puts_of_all), .kinds = BOTH_KINDS},
    {0},
};
