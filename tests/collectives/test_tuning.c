/* Tuning files: what their rules choose, how people save them, and what is refused. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "collectives/trial.h"

enum {
    SCRATCH = 4 << 20
};

static ccomm_status_t create(const rank_t *rank, const char *path, ccomm_coll_t **coll)
{
    ccomm_coll_config_t config = {sizeof config, SCRATCH, .max_blocks = 2, .tuning_file = path};
    return ccomm_coll_create(rank->comm, &config, coll);
}

/* Each rank has a file of its own. A '@' in the text stands for the job of these ranks. */
static ccomm_status_t create_from(const rank_t *rank, const char *text, ccomm_coll_t **coll)
{
    char path[] = P_tmpdir "/ccomm-tuning-XXXXXX";
    int file = mkstemp(path);
    check(file >= 0);
    const char *device = rank->mixed ? "mixed" : rank->on_gpu ? "gpu" : "cpu";
    const char *mark = strchrnul(text, '@');
    dprintf(file, "%.*s", (int)(mark - text), text);
    if (*mark)
        dprintf(file, "job: device %s, ranks %d, nodes 1, blocks 2%s", device, rank->size,
                mark + 1);
    close(file);
    ccomm_status_t status = create(rank, path, coll);
    unlink(path);
    return status;
}

static player_t open_without_object(const rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    check_ok(ccomm_coll_destroy(player.coll));
    player.coll = NULL;
    return player;
}

static ccomm_plan_t plan_for(const player_t *player, ccomm_collective_t collective, size_t count,
                             ccomm_type_t type)
{
    ccomm_coll_call_t call = {sizeof call,          collective,
                              .send = player->base, .receive = player->base + REGION_BYTES / 2,
                              .count = count,       .type = type};
    ccomm_plan_t plan;
    check_ok(ccomm_coll_plan(player->coll, &call, &plan));
    return plan;
}

static ccomm_algorithm_t sums_with(const player_t *player, size_t bytes)
{
    return plan_for(player, CCOMM_ALL_REDUCE, bytes / 4, CCOMM_FLOAT32).algorithm;
}

static void the_rules_of_format_1_choose_by_size(rank_t *rank)
{
    player_t player = open_without_object(rank);
    check_ok(create(rank, TUNING_SAMPLE, &player.coll));
    check_equal(sums_with(&player, 1020), CCOMM_ALGORITHM_PACKETS);
    check_equal(sums_with(&player, 1024), CCOMM_ALGORITHM_DIRECT);
    check_equal(sums_with(&player, 3068), CCOMM_ALGORITHM_DIRECT);
    check_equal(sums_with(&player, 3072), CCOMM_ALGORITHM_PACKETS);
    check_equal(plan_for(&player, CCOMM_ALL_REDUCE, 768, CCOMM_FLOAT32).packet_hops, 2);
    check_equal(sums_with(&player, 6 << 10), CCOMM_ALGORITHM_DENSE_PACKETS);
    check_equal(sums_with(&player, 12 << 10), CCOMM_ALGORITHM_TWO_PHASE);
    check_equal(sums_with(&player, 4 << 20), CCOMM_ALGORITHM_DENSE_PACKETS);
    check_ok(ccomm_coll_register(player.coll, player.memory));
    check_equal(sums_with(&player, 6 << 10), CCOMM_ALGORITHM_DENSE_PACKETS);
    check_equal(sums_with(&player, 12 << 10), CCOMM_ALGORITHM_ZERO_COPY);
    check_equal(sums_with(&player, 4 << 20), CCOMM_ALGORITHM_ZERO_COPY);

    trial_t forced = plain_trial(CCOMM_ALL_REDUCE, 256, rank->seed);
    forced.call.algorithm = CCOMM_ALGORITHM_TWO_PHASE;
    check(trial_prepare(&player, &forced));
    check_equal(forced.chosen, CCOMM_ALGORITHM_TWO_PHASE);
    ranks_meet(rank);
    player_close(&player);
}

static void a_rule_that_cannot_serve_a_call_gives_way(rank_t *rank)
{
    static const struct {
        ccomm_collective_t collective;
        ccomm_type_t type;
        size_t count;
        ccomm_algorithm_t tuned;
    } cases[] = {
        {CCOMM_REDUCE_SCATTER, CCOMM_INT32, 64, CCOMM_ALGORITHM_DENSE_PACKETS},
        {CCOMM_REDUCE_SCATTER, CCOMM_FLOAT32, 63, CCOMM_ALGORITHM_DENSE_PACKETS},
        {CCOMM_ALL_GATHER, CCOMM_UINT8, 64, CCOMM_ALGORITHM_HIERARCHICAL},
        {CCOMM_BROADCAST, CCOMM_UINT8, SCRATCH, CCOMM_ALGORITHM_PACKETS},
    };
    player_t player = open_without_object(rank);
    player_t untuned = player;
    check_ok(create(rank, TUNING_SAMPLE, &player.coll));
    check_ok(create(rank, "", &untuned.coll));
    check_equal(plan_for(&player, CCOMM_REDUCE_SCATTER, 64, CCOMM_FLOAT32).algorithm,
                CCOMM_ALGORITHM_DENSE_PACKETS);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        check_note("case %zu", i);
        ccomm_plan_t plan = plan_for(&player, cases[i].collective, cases[i].count, cases[i].type);
        check(plan.algorithm != cases[i].tuned);
        check_equal(
            plan.algorithm,
            plan_for(&untuned, cases[i].collective, cases[i].count, cases[i].type).algorithm);
    }
    check_ok(ccomm_coll_destroy(untuned.coll));
    player_close(&player);
}

/* The built-in thresholds never give these sizes such hops and algorithms. */
static void unusual_choices_give_right_results(rank_t *rank)
{
    player_t player = open_without_object(rank);
    check_ok(create_from(rank,
                         "format: 1\n@\n"
                         "all-reduce from 0: dense-packets, two hops\n"
                         "all-reduce from 100: packets, two hops, zero-copy\n"
                         "all-reduce from 1K: dense-packets, zero-copy\n"
                         "all-reduce from 8K: packets\n"
                         "reduce-scatter from 0: dense-packets, zero-copy\n"
                         "reduce from 0: packets, zero-copy\n"
                         "all-gather from 0: packets, zero-copy\n"
                         "all-to-all from 0: dense-packets, zero-copy\n"
                         "broadcast from 0: packets, zero-copy\n",
                         &player.coll));
    for (int registered = 0; registered < 2; registered++) {
        for (size_t count = 1; count < 100000; count = 7 * count + 5) {
            trial_t trial = plain_trial(CCOMM_ALL_REDUCE, count, rank->seed + count);
            trial.call.type = CCOMM_FLOAT32;
            check(trial_run(&player, trial));
        }
        run_random_trials(&player, rank->seed + (uint64_t)registered, rank_rounds(rank, 40), 20000);
        if (!registered)
            check_ok(ccomm_coll_register(player.coll, player.memory));
    }
    ranks_meet(rank);
    player_close(&player);
}

static void ranks_need_the_same_rules_however_spelt(rank_t *rank)
{
    static const char *const spellings[] = {
        "format: 1\n@\nall-reduce from 1K: direct\nall-reduce from 1536: packets, two hops\n",
        "\xef\xbb\xbf# Ours\r\n Format = 1\r\n\r\n@ \r\n\tAllReduce\tFROM 1.5\xc2\xa0KiB : Packets "
        ", 2  "
        "hops,"
        " # Fast: yes\r\nall_reduce from 1024=direct",
        "format:1\rjob: blocks=3, nodes 1, ranks: 3, device CPU\rreduce from 0: direct\r"
        "\xef\xbb\xbf"
        "format:1\r@\rall-reduce from 1k:direct,one hop\rall-reduce from 1536B:packets,two-hops\r"};
    player_t player = open_without_object(rank);
    const char *other = "format: 1\n@\nall-reduce from 1K: direct\nall-reduce from 1536: packets\n";
    check_fails(create_from(rank, rank->index == 2 ? other : spellings[0], &player.coll),
                CCOMM_ERR_MISMATCH, "ranks 0 and 2 have different rules*CCOMM_COLL_TUNING");
    check_fails(rank->index == 1 ? create(rank, NULL, &player.coll)
                                 : create_from(rank, other, &player.coll),
                CCOMM_ERR_MISMATCH, "ranks 0 and 1 have different rules");
    check_ok(create_from(rank, spellings[rank->index], &player.coll));
    check_equal(sums_with(&player, 1532), CCOMM_ALGORITHM_DIRECT);
    player_close(&player);
}

static void all_ranks_hear_of_a_bad_file(rank_t *rank)
{
    static const char *const cases[][2] = {
        {"all-reduce from 0: direct", "line 1: a tuning file starts with \"format: 1\""},
        {"#\r\nformat: 2", "line 2: the file has format 2*later library"},
        {"format: 1\nreduce from 0: direct", "line 2: no job comes before it"},
        {"format: 1\njob: device gpu, ranks 8, nodes 1", "line 2: the job lacks \"blocks\""},
        {"format: 1\njob: ranks 8, ranks 4", "line 2: the job has \"ranks\" twice"},
        {"format: 1\njob: blocks 65", "line 2: blocks is \"65\"*1 to 64"},
        {"format: 1\njob: device gpu, ranks 8, nodes 1, blocks 8\n"
         "job: device gpu, nodes 1, ranks 8, blocks 8",
         "line 3: line 2 has the same job"},
        {"format: 1\n@\nreduce from 0 direct", "line 3: it has no colon"},
        {"format: 1\n@\nall-redce from 0: direct", "line 3: the collective is \"all-redce\""},
        {"format: 1\n@\nreduce to 1K: direct", "line 3: *from which size"},
        {"format: 1\n@\nreduce from 1,024: direct", "line 3: the size is \"1,024\"*separator"},
        {"format: 1\n@\nreduce from 0: ring", "line 3: the algorithm is \"ring\"*packets"},
        {"format: 1\n@\nreduce from 0: zero-copy", "line 3: *not registered"},
        {"format: 1\n@\ngather from 0: two-phase", "line 3: two-phase cannot serve gather"},
        {"format: 1\n@\ngather from 0: direct, zero-copy", "line 3: zero-copy cannot serve gather"},
        {"format: 1\n@\nreduce from 0: packets, two hops", "line 3: only an all-reduce"},
        {"format: 1\n@\nall-reduce from 0: packets, 3 hops", "line 3: an option is \"3 hops\""},
        {"format: 1\n@\nall-reduce from 0: packets, 1 hop, 2 hops", "line 3: *both"},
        {"format: 1\n@\nreduce from 0: auto, zero-copy", "line 3: auto takes no options"},
        {"format: 1\n@\nreduce from 1K: auto\n\nreduce from 1024: direct",
         "line 5: line 3 has the same collective and size"},
    };
    ccomm_coll_t *coll = NULL;
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        char mention[128];
        snprintf(mention, sizeof mention, "ccomm-tuning-*, %s", cases[i][1]);
        check_fails(rank->index == 1 ? create_from(rank, cases[i][0], &coll)
                                     : create(rank, "", &coll),
                    CCOMM_ERR_INVALID, mention);
    }
    check_fails(create(rank, TUNING_SAMPLE ".absent", &coll), CCOMM_ERR_INVALID,
                "absent: No such file*every host");
    check_fails(create(rank, P_tmpdir, &coll), CCOMM_ERR_INVALID, "not a regular file");
    check_ok(create(rank, "", &coll));
    check_ok(ccomm_coll_destroy(coll));
}

const rank_test_t tuning_tests[] = {
    {RANK_TEST(the_rules_of_format_1_choose_by_size), .ranks = 3, .flags = RANKS_ONLY_CPU},
    {RANK_TEST(a_rule_that_cannot_serve_a_call_gives_way), .ranks = 3, .flags = RANKS_ONLY_CPU},
    {RANK_TEST(unusual_choices_give_right_results), .ranks = 3},
    {"unusual_choices_give_right_results_to_a_pair", unusual_choices_give_right_results,
     .ranks = 2},
    {RANK_TEST(ranks_need_the_same_rules_however_spelt), .ranks = 3},
    {RANK_TEST(all_ranks_hear_of_a_bad_file)},
    {0},
};
