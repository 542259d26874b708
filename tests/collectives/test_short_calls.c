/* The fast path of short calls, and packets for the collectives that have a root. */
#include <ccomm/collectives/short_call.h>

#include "collectives/reference.h"
#include "collectives/trial.h"
#include "support/launch.h"

enum {
    SCRATCH = 1 << 20
};

typedef struct short_args {
    ccomm_plan_t plan;
    ccoll_short_form_t form;
    uint64_t *outcomes; /* A bit for each enum ccoll_short_outcome that has come up. */
} short_args_t;

/* What the library's kernel does, for any form. */
CCOMM_INLINE void perform_form(kernel_self_t self, const short_args_t *args)
{
    const ccomm_plan_t *plan = &args->plan;
    ccoll_short_call_t call =
        ccoll_prepare_short_call(self.block, plan, 0, args->form, plan->receive);
    uint32_t outcome = ccoll_try_short_call(&call, args->form);
    ccoll_fetch_or(args->outcomes, (uint64_t)1 << outcome);
    ccomm_status_t status = CCOMM_OK;
    if (outcome == CCOLL_SHORT_NOT_BEGUN)
        status = ccoll_perform_in_packets(self.block, plan, 0, CCOLL_GENERATION_OF_PLAN);
    else if (outcome != CCOLL_SHORT_DONE)
        status = ccoll_finish_short_call(call.block, outcome);
    KERNEL_CHECK(self, status, CCOMM_OK, outcome);
}
DEFINE_KERNEL(form_kernel, perform_form, short_args_t);

/*
 * A CPU rank of the library is one thread, which is too few for this path. Here it is a team, and
 * its threads share so few cores that attempts end in every way.
 */
static void every_form_of_the_fast_path_gives_the_result(rank_t *rank)
{
    static const ccomm_type_t types[] = {CCOMM_FLOAT32, CCOMM_BFLOAT16, CCOMM_FLOAT16};
    static uint64_t outcomes;
    if (rank->index == 0)
        outcomes = 0;
    player_t player = player_open(rank->comm, SCRATCH);
    uint32_t size = (uint32_t)rank->size;
    for (unsigned i = 0; i < 96; i++) {
        uint64_t bits = scramble(rank->seed + i);
        bool takes_two = i % 3 == 0;
        size_t words = (1 + (bits >> 8) % 2) * (takes_two ? size : 1);
        ccomm_type_t type = types[(bits >> 16) % 3];
        trial_t trial = plain_trial(takes_two ? CCOMM_ALL_REDUCE : (ccomm_collective_t)(1 + i % 8),
                                    words * 8 / element_bytes(type), bits);
        trial.call.type = type;
        trial.call.root = (int)((bits >> 24) % size);
        trial.in_place = bits >> 40 & 1;
        check(trial_prepare(&player, &trial));
        short_args_t args = {.outcomes = &outcomes};
        check_ok(ccomm_coll_plan(player.coll, &trial.call, &args.plan));
        check(args.plan.blocks == 1 && args.plan.short_threads != 0);
        args.plan.packet_hops = takes_two ? 2 : 1;
        args.form = (ccoll_short_form_t){size <= 2   ? 2
                                         : size <= 4 ? 4
                                                     : 8,
                                         args.plan.packet_hops,
                                         takes_two || args.plan.send_pitch != 0, true};
        if (i % 4 == 0 && rank->index == 0)
            sleep_us(500);
        shape_t shape = {.cpu_threads = size + (uint32_t)(rank->index == 1)};
        launch_finish(launch_start(rank, &form_kernel, shape, &args, sizeof args));
        trial_check(&player, &trial);
    }
    ranks_meet(rank);
    check_equal(outcomes, 1 << 0 | 1 << 1 | (outcomes & 1 << 2) | 1 << CCOLL_SHORT_DONE |
                              1 << CCOLL_SHORT_NOT_BEGUN);
    player_close(&player);
}

static void short_calls_with_a_root_use_packets(rank_t *rank)
{
    static const ccomm_collective_t rooted[] = {CCOMM_BROADCAST, CCOMM_REDUCE, CCOMM_GATHER,
                                                CCOMM_SCATTER};
    player_t player = player_open(rank->comm, SCRATCH);
    for (unsigned i = 0; i < 24; i++) {
        trial_t trial = plain_trial(rooted[i % 4], i % 3 ? 250 + i : 2048, rank->seed + i);
        trial.call.root = (int)i % rank->size;
        trial.in_place = i / 4 % 2;
        check(trial_prepare(&player, &trial));
        check_equal(trial.chosen, CCOMM_ALGORITHM_PACKETS);
        check(trial_run(&player, trial));
    }
    trial_t trial = plain_trial(CCOMM_BROADCAST, 1 << 20, rank->seed);
    trial.call.algorithm = CCOMM_ALGORITHM_PACKETS;
    check(!trial_prepare(&player, &trial));
    player_close(&player);
}

/* The root finishes each call before the others start it, in the rounds that clear the flags too.
 */
static void a_root_waits_for_nobody_when_the_flags_restart(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    for (unsigned i = 0; i < CCOLL_LAST_EPOCH - 4; i++)
        check_ok(ccomm_broadcast(player.coll, player.base, player.base, 8, 0, player.streams[0]));
    player_wait(&player);
    for (unsigned i = 0; i < 8; i++) {
        ranks_meet(rank);
        if (rank->index != 0)
            ranks_meet(rank);
        check(trial_run(&player, plain_trial(CCOMM_BROADCAST, 2, rank->seed + i)));
        if (rank->index == 0)
            ranks_meet(rank);
    }
    player_close(&player);
}

/* Without flow control a root would overwrite packets that a slow rank has not read. */
static void a_root_does_not_outrun_a_slow_rank(rank_t *rank)
{
    enum {
        CALLS = 12
    };
    player_t player = player_open(rank->comm, SCRATCH);
    uint64_t words[CALLS];
    for (uint64_t i = 0; i < CALLS; i++)
        words[i] = rank->index == 0 ? scramble(i) : 0;
    player_write(&player, player.base, words, sizeof words);
    for (size_t i = 0; i < CALLS; i++) {
        if (rank->index == 2)
            sleep_us(1000);
        char *word = player.base + i * sizeof *words;
        check_ok(ccomm_broadcast(player.coll, word, word, sizeof *words, 0, player.streams[0]));
    }
    check_ok(player_outcome(&player, CCOMM_OK));
    player_read(&player, words, player.base, sizeof words);
    for (uint64_t i = 0; i < CALLS; i++)
        check_equal(words[i], scramble(i));
    player_close(&player);
}

#define FORMS_AMONG(count)                                                                      \
    {"every_form_of_the_fast_path_among_" #count, every_form_of_the_fast_path_gives_the_result, \
     count, .flags = RANKS_ONLY_CPU | RANKS_ONLY_THREADS}

const rank_test_t short_call_tests[] = {
    FORMS_AMONG(2),
    FORMS_AMONG(3),
    FORMS_AMONG(5),
    {RANK_TEST(short_calls_with_a_root_use_packets), .ranks = 3},
    {RANK_TEST(a_root_waits_for_nobody_when_the_flags_restart), .flags = RANKS_ONLY_THREADS},
    {RANK_TEST(a_root_does_not_outrun_a_slow_rank), .ranks = 3},
    {0},
};
