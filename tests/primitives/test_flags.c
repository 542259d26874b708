/* Waits that give a word's value, and waits on several words. */
#include "primitives/fixture.h"

enum {
    WORD = sizeof(uint64_t)
};

static void probe(const rank_t *rank, flag_probe_args_t args)
{
    run_blocks(rank, &flag_probe_kernel, 1, &args, sizeof args);
}

/* Gives a wait for a word from each of `count` ranks to leave 0. */
static flag_probe_args_t wait_for(const fixture_t *fixture, flag_wait_t wait, uint32_t count)
{
    return (flag_probe_args_t){
        fixture->peers, wait, {region_address(fixture), .count = count}, .compare = CCOMM_CMP_NE};
}

static void each_wait_gives_its_words_and_what_they_cover(rank_t *rank)
{
    uint32_t narrowest = rank->kind == CCOMM_CHANNEL_PORT ? 8 : 4;
    /* A CPU has only two kinds of team. */
    uint32_t step = rank->on_gpu ? 1 : BY_BLOCKS;
    for (uint32_t word_bytes = narrowest; word_bytes <= 8; word_bytes *= 2) {
        fixture_t fixture = open_mesh(rank, sizeof(flags_region_t));
        for (uint32_t teams = 0; teams < TEAM_KINDS; teams += step) {
            for (flag_wait_t wait = 0; wait < FLAG_WAITS; wait++) {
                check_note("wait %d on words of %u bytes by team kind %u", wait, word_bytes, teams);
                flags_args_t args = {
                    {fixture.peers, teams, rank_rounds(rank, 4)}, wait, word_bytes};
                run_blocks(rank, &flags_kernel, 1, &args, sizeof args);
                check_ok(ccomm_comm_error(rank->comm, NULL));
                for (size_t i = 0; i < (size_t)MOST_RANKS * FLAGS_PER_RANK; i++)
                    write_word(&fixture, i * WORD, 0);
                ranks_meet(rank);
            }
        }
    }
}

static void wait_any_gives_the_first_word_that_is_not_skipped(rank_t *rank)
{
    enum {
        COUNT = 300,
        SKIPPED = COUNT * WORD
    };
    fixture_t fixture = open_mesh(rank, SKIPPED + COUNT);
    flag_probe_args_t args = wait_for(&fixture, WAIT_ANY, COUNT);
    args.flags.skipped = (const uint8_t *)region_address(&fixture) + SKIPPED;
    const uint32_t ready[] = {0, 131, 256, COUNT - 1};
    for (size_t i = 0; i < 4; i++)
        write_word(&fixture, (size_t)ready[i] * WORD, ~(uint64_t)i);
    for (size_t i = 0; i < 4; i++) {
        args.index = ready[i];
        args.seen = ~(uint64_t)i;
        probe(rank, args);
        check_ok(ccomm_memory_write(fixture.memory, SKIPPED + ready[i], "\1", 1));
    }

    args.flags.count = 1;
    args.index = CCOMM_NOWHERE;
    args.seen = 0;
    probe(rank, args);
    args.flags = (ccomm_flags_t){0};
    probe(rank, args);
    check_ok(ccomm_comm_error(rank->comm, NULL));
}

static void narrow_word_is_read_alone(rank_t *rank)
{
    fixture_t fixture = open_mesh(rank, WORD);
    const uint32_t halves[] = {5, 0xfffffff0};
    check_ok(ccomm_memory_write(fixture.memory, 0, halves, sizeof halves));
    flag_probe_args_t args = wait_for(&fixture, WAIT_VALUE, 1);
    args.flags.word_bytes = 4;
    args.compare = CCOMM_CMP_LT;
    args.value = 6;
    args.seen = 5;
    probe(rank, args);

    args.wait = WAIT_ANY;
    args.flags.count = 2;
    args.compare = CCOMM_CMP_GT;
    args.index = 1;
    args.seen = halves[1];
    probe(rank, args);
}

static void wait_all_names_and_poisons_only_the_missing(rank_t *rank)
{
    fixture_t fixture = open_mesh(rank, (size_t)8 * WORD);
    if (rank->index != 0)
        return;
    for (size_t i = 0; i < 6; i++)
        write_word(&fixture, i * WORD, i != 5);
    shorten_timeout(rank);
    flag_probe_args_t args = wait_for(&fixture, WAIT_ALL, 6);
    args.flags.run = 2;
    args.status = CCOMM_ERR_TIMEOUT;
    probe(rank, args);
    ccomm_error_t error = CCOMM_ERROR_INIT;
    check_fails(ccomm_comm_error(rank->comm, &error), CCOMM_ERR_TIMEOUT,
                "word 5 to meet * from rank 2");
    check_equal(error.peer, 2);

    write_word(&fixture, (size_t)5 * WORD, 1);
    probe(rank, args);
    args.flags.count = 4;
    args.status = CCOMM_OK;
    probe(rank, args);
}

static void wait_for_a_word_of_its_own_blames_no_peer(rank_t *rank)
{
    static const char *const mentions[FLAG_WAITS] = {
        [WAIT_VALUE] = "the peer is this rank itself",
        [WAIT_ALL] = "word 0 * this rank's own: * `skipped`",
        [WAIT_ANY] = "word 0 * `skipped` * this rank's own"};
    for (flag_wait_t wait = 0; wait < FLAG_WAITS; wait++) {
        ranks_connect(rank);
        fixture_t fixture = open_mesh(rank, WORD);
        shorten_timeout(rank);
        flag_probe_args_t args = wait_for(&fixture, wait, 1);
        args.status = CCOMM_ERR_TIMEOUT;
        probe(rank, args);
        check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_TIMEOUT, mentions[wait]);
    }
}

static void wait_any_outlasts_a_lost_rank(rank_t *rank)
{
    fixture_t fixture = open_mesh(rank, (size_t)4 * WORD);
    ranks_meet(rank);
    if (rank->index == 1)
        check_ok(ccomm_mesh_close(fixture.mesh));
    if (rank->index != 0)
        return;
    /* This rank's own word is skipped. */
    flag_probe_args_t args = wait_for(&fixture, WAIT_ANY, 3);
    args.flags.skipped = (const uint8_t *)region_address(&fixture) + (size_t)3 * WORD;
    check_ok(ccomm_memory_write(fixture.memory, (size_t)3 * WORD, "\1", 1));
    args.index = 2;
    args.seen = 9;
    launch_t *launch = launch_start(rank, &flag_probe_kernel, (shape_t){0}, &args, sizeof args);
    sleep_us(20000);
    check(launch_is_running(launch));
    write_word(&fixture, (size_t)2 * WORD, 9);
    launch_finish(launch);
    check_ok(ccomm_comm_error(rank->comm, NULL));

    args.flags.count = 2;
    args.status = CCOMM_ERR_PEER_LOST;
    probe(rank, args);
    check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_PEER_LOST,
                "any of its words * word 1 from rank 1 * closed");
}

static void wait_any_times_out_and_stays_failed(rank_t *rank)
{
    fixture_t fixture = open_mesh(rank, (size_t)2 * WORD);
    shorten_timeout(rank);
    flag_probe_args_t args = wait_for(&fixture, WAIT_ANY, 2);
    args.status = CCOMM_ERR_TIMEOUT;
    probe(rank, args);
    check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_TIMEOUT, "any of its words");
    write_word(&fixture, WORD, 1);
    probe(rank, args);
}

static void abort_ends_waits_on_several_words(rank_t *rank)
{
    fixture_t fixture = open_mesh(rank, (size_t)3 * WORD);
    check_ok(ccomm_comm_set_timeout(rank->comm, CCOMM_NEVER));
    check_ok(ccomm_comm_abort(rank->comm));
    for (flag_wait_t wait = WAIT_ALL; wait <= WAIT_ANY; wait++) {
        flag_probe_args_t args = wait_for(&fixture, wait, 3);
        args.flags.channel = wait == WAIT_ANY;
        args.status = CCOMM_ERR_ABORTED;
        probe(rank, args);
    }
}

static void bad_words_are_refused(rank_t *rank)
{
    static const struct {
        flag_wait_t wait;
        int offset; /* -1 gives a null pointer. */
        uint32_t word_bytes, channel;
        ccomm_compare_t compare;
        ccomm_status_t status;
        const char *mention;
    } cases[] = {
        {WAIT_VALUE, 2, 4, 0, CCOMM_CMP_EQ, CCOMM_ERR_INVALID, "a multiple of 4"},
        {WAIT_VALUE, 4, 8, 0, CCOMM_CMP_EQ, CCOMM_ERR_INVALID, "a multiple of 8"},
        {WAIT_ALL, 4, 0, 0, CCOMM_CMP_EQ, CCOMM_ERR_INVALID, "a multiple of 8"},
        {WAIT_ALL, 0, 2, 0, CCOMM_CMP_EQ, CCOMM_ERR_INVALID, "word_bytes is 2: give 4 or 8"},
        {WAIT_ANY, -1, 0, 0, CCOMM_CMP_EQ, CCOMM_ERR_INVALID, "null"},
        {WAIT_ANY, 0, 0, 0, (ccomm_compare_t)7, CCOMM_ERR_INVALID, "comparison 7"},
        {WAIT_ANY, 0, 0, BLOCKS, CCOMM_CMP_EQ, CCOMM_ERR_RANGE, "index 2 is out of range"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        check_note("case %zu", i);
        ranks_connect(rank);
        fixture_t fixture = open_mesh(rank, (size_t)2 * WORD);
        char *words = cases[i].offset < 0 ? NULL : region_address(&fixture) + cases[i].offset;
        ccomm_flags_t flags = {words, NULL, 1, cases[i].word_bytes, .channel = cases[i].channel};
        probe(rank, (flag_probe_args_t){fixture.peers, cases[i].wait, flags, cases[i].compare,
                                        .status = cases[i].status});
        check_fails(ccomm_comm_error(rank->comm, NULL), cases[i].status, cases[i].mention);
    }
}

const rank_test_t flag_tests[] = {
    {RANK_TEST(each_wait_gives_its_words_and_what_they_cover), .ranks = 3, .kinds = BOTH_KINDS},
    {RANK_TEST(wait_any_gives_the_first_word_that_is_not_skipped), .ranks = 1},
    {RANK_TEST(narrow_word_is_read_alone), .ranks = 1},
    {RANK_TEST(wait_all_names_and_poisons_only_the_missing), .ranks = 3},
    {RANK_TEST(wait_for_a_word_of_its_own_blames_no_peer), .ranks = 1, .flags = RANKS_NO_COMM},
    {RANK_TEST(wait_any_outlasts_a_lost_rank), .ranks = 3},
    {RANK_TEST(wait_any_times_out_and_stays_failed)},
    {RANK_TEST(abort_ends_waits_on_several_words), .ranks = 1},
    {RANK_TEST(bad_words_are_refused), .ranks = 1, .flags = RANKS_NO_COMM},
    {0},
};
