/* Calls on registered buffers: when they bypass the scratch, and how they fall back and fail. */
#include <ccomm/collectives/zero_copy.h>
#include <math.h>

#include "collectives/fused_kernel.h"
#include "collectives/reference.h"
#include "collectives/trial.h"
#include "support/launch.h"

enum {
    SMALL_SCRATCH = 1 << 20
};

static const ccomm_collective_t served[] = {CCOMM_ALL_REDUCE, CCOMM_REDUCE_SCATTER,
                                            CCOMM_REDUCE,     CCOMM_ALL_GATHER,
                                            CCOMM_ALL_TO_ALL, CCOMM_BROADCAST};

enum {
    SERVED = sizeof served / sizeof *served
};

static trial_t forced(const rank_t *rank, ccomm_collective_t collective, size_t count)
{
    trial_t trial = plain_trial(collective, count, rank->seed + count);
    trial.call.algorithm = CCOMM_ALGORITHM_ZERO_COPY;
    return trial;
}

/* Each rank's buffers lie at another offset, and the counts leave tails of every length. */
static void registered_buffers_bypass_scratch(rank_t *rank)
{
    player_t player = player_open(rank->comm, SMALL_SCRATCH);
    check_ok(ccomm_coll_register(player.coll, player.memory));
    for (unsigned i = 0; i < 5 * SERVED; i++) {
        static const ccomm_type_t types[] = {CCOMM_FLOAT32, CCOMM_BFLOAT16, CCOMM_FLOAT16,
                                             CCOMM_BFLOAT16, CCOMM_INT64};
        size_t count = rank->on_gpu && !rank->own_process ? 100000 : 1000;
        trial_t trial = forced(rank, served[i % SERVED], count + (size_t)8 * i);
        if (trial.call.collective != CCOMM_REDUCE_SCATTER)
            trial.call.count += i / SERVED;
        trial.call.type = types[i / SERVED];
        trial.call.op = i / SERVED == 3 ? CCOMM_OP_AVERAGE : CCOMM_OP_SUM;
        trial.call.root = (int)(i / SERVED) % rank->size;
        trial.in_place = i / SERVED % 2 && trial.call.collective != CCOMM_ALL_TO_ALL;
        trial.send_skew = trial.receive_skew = 16 * (size_t)rank->index;
        check(trial_run(&player, trial));
        check(player_went_zero_copy(&player));
    }
    player_close(&player);
}

/* One rank at a time has buffers that are not aligned, and so makes no offer. */
static void one_rank_without_an_offer_makes_all_fall_back(rank_t *rank)
{
    player_t player = player_open(rank->comm, SMALL_SCRATCH);
    check_ok(ccomm_coll_register(player.coll, player.memory));
    for (unsigned i = 0; i < rank_rounds(rank, 90); i++) {
        uint64_t bits = scramble(rank->seed + i);
        trial_t trial = forced(rank, served[bits % SERVED], i % 8 ? 64 : 20000);
        int odd_rank = (uint8_t)(bits >> 8) % (2 * rank->size);
        trial.call.root = (uint8_t)(bits >> 40) % rank->size;
        trial.send_skew = trial.receive_skew = rank->index == odd_rank ? 4 : 0;
        check(trial_run(&player, trial));
        check_equal(player_went_zero_copy(&player), odd_rank >= rank->size);
    }
    player_close(&player);
}

/* A CPU rank of the library is one thread, which is too few for the fast path of the offers. */
static void teams_swap_offers(rank_t *rank)
{
    player_t player = player_open(rank->comm, SMALL_SCRATCH);
    check_ok(ccomm_coll_register(player.coll, player.memory));
    plan_args_t args = {0};
    launch_finish(launch_start(rank, &fused_kernel, (shape_t){0}, &args, sizeof args));
    ranks_meet(rank);
    for (unsigned i = 0; i < 2 * SERVED + rank_rounds(rank, 60); i++) {
        trial_t trial = forced(rank, served[i % SERVED], 4 + 12 * (size_t)(i % 5));
        trial.call.root = (int)(i / SERVED) % rank->size;
        bool falls_back = i % 7 == 6;
        trial.send_skew = trial.receive_skew = falls_back && rank->index == 1 ? 4 : 0;
        check(trial_prepare(&player, &trial));
        check_ok(ccomm_coll_plan(player.coll, &trial.call, &args.plan));
        shape_t shape = {args.plan.blocks, {96}, .cpu_threads = (uint32_t)rank->size + i % 2};
        launch_finish(launch_start(rank, &fused_kernel, shape, &args, sizeof args));
        trial_check(&player, &trial);
        check_equal(player_went_zero_copy(&player), !falls_back);
    }
    player_close(&player);
}

/* The inputs are not aligned, so only the second hop can bypass the scratch. */
static void outputs_alone_take_the_second_hop(rank_t *rank)
{
    player_t player = player_open(rank->comm, SMALL_SCRATCH);
    check_ok(ccomm_coll_register(player.coll, player.memory));
    for (unsigned i = 0; i < 6; i++) {
        size_t count = (rank->on_gpu && !rank->mixed ? 600001 : 100001) + 7 * i;
        trial_t trial = forced(rank, i % 3 == 2 ? CCOMM_BROADCAST : CCOMM_ALL_REDUCE, count);
        trial.call.op = i % 3 == 1 ? CCOMM_OP_PREMULTIPLIED_SUM : CCOMM_OP_SUM;
        trial.send_skew = i < 3 || rank->index == 0 ? 4 : 0;
        check(trial_prepare(&player, &trial));
        ccomm_plan_t plan;
        check_ok(ccomm_coll_plan(player.coll, &trial.call, &plan));
        check(ccoll_offers(&plan));
        check(trial_run(&player, trial));
        check(!player_went_zero_copy(&player));
    }
    player_close(&player);
}

static void deregistering_on_one_rank_makes_all_fall_back(rank_t *rank)
{
    player_t player = player_open(rank->comm, SMALL_SCRATCH);
    check_ok(ccomm_coll_register(player.coll, player.memory));
    for (int turn = 0; turn < 2; turn++) {
        check(trial_run(&player, forced(rank, CCOMM_ALL_GATHER, 23)));
        check_equal(player_went_zero_copy(&player), turn == 0);
        if (turn == 0 && rank->index == 0)
            check_ok(ccomm_coll_deregister(player.coll, player.memory));
    }
    player_close(&player);
}

static ccomm_memory_t *new_region(const rank_t *rank, char **address)
{
    ccomm_memory_t *memory;
    ccomm_ref_t ref;
    check_ok(ccomm_memory_alloc(rank->context, REGION_BYTES, CCOMM_MEMORY_DEVICE, &memory));
    check_ok(ccomm_memory_ref(memory, &ref));
    *address = ref.address;
    return memory;
}

static trial_t zero_copy_trial(const rank_t *rank)
{
    return forced(rank, CCOMM_ALL_GATHER, 1024);
}

/* Rank 0 has a free place for the second region where rank 1 still has the first. */
static void ranks_deregister_when_they_like(rank_t *rank)
{
    player_t player = player_open(rank->comm, SMALL_SCRATCH);
    player_t second = player;
    second.memory = new_region(rank, &second.base);
    check_ok(ccomm_coll_register(player.coll, player.memory));
    if (rank->index == 0)
        check_ok(ccomm_coll_deregister(player.coll, player.memory));
    check_ok(ccomm_coll_register(player.coll, second.memory));
    check(trial_run(rank->index == 0 ? &second : &player, zero_copy_trial(rank)));
    check(!player_went_zero_copy(&player));
    check(trial_run(&second, zero_copy_trial(rank)));
    check(player_went_zero_copy(&player));
    check(trial_run(&player, zero_copy_trial(rank)));
    ranks_meet(rank);
    check_ok(ccomm_memory_close(second.memory));
    player_close(&player);
}

/* Peers still map the old pages, and new memory may take their address here. */
static void a_closed_region_is_written_no_more(rank_t *rank)
{
    player_t player = player_open(rank->comm, SMALL_SCRATCH);
    check_ok(ccomm_coll_register(player.coll, player.memory));
    trial_t stale = zero_copy_trial(rank);
    check(trial_prepare(&player, &stale));
    check_ok(ccomm_memory_close(player.memory));
    player.memory = new_region(rank, &player.base);
    ranks_meet(rank);
    check(trial_run(&player, zero_copy_trial(rank)));
    ccomm_plan_t plan;
    check_ok(ccomm_coll_plan(player.coll, &stale.call, &plan));
    check_equal(plan.output_place.word, 0);
    player_close(&player);
}

static void a_plan_outlives_its_region(rank_t *rank)
{
    player_t player = player_open(rank->comm, SMALL_SCRATCH);
    check_ok(ccomm_coll_register(player.coll, player.memory));
    trial_t trial = zero_copy_trial(rank);
    check(trial_prepare(&player, &trial));
    plan_args_t args = {0};
    launch_finish(launch_start(rank, &fused_kernel, (shape_t){0}, &args, sizeof args));
    check_ok(ccomm_coll_plan(player.coll, &trial.call, &args.plan));
    check_ok(ccomm_coll_deregister(player.coll, player.memory));
    char *base;
    ccomm_memory_t *successor = new_region(rank, &base);
    check_ok(ccomm_coll_register(player.coll, successor));
    ranks_meet(rank);
    shape_t shape = {.blocks = args.plan.blocks, .threads = {200}, .cpu_threads = 2};
    launch_finish(launch_start(rank, &fused_kernel, shape, &args, sizeof args));
    trial_check(&player, &trial);
    player_close(&player);
}

static void note_a_wait(void *is_waiting, const ccomm_channel_info_t *info)
{
    *(bool *)is_waiting |= info->waited_ns != 0;
}

/* Rank 0's kernel has found the region usable, and waits for the others, when it deregisters. */
static void deregistering_waits_for_a_plan_that_is_running(rank_t *rank)
{
#ifdef __SANITIZE_THREAD__
    rank_skip(rank, "the host's accesses to the running plan's words are races on purpose");
#endif
    player_t player = player_open(rank->comm, SMALL_SCRATCH);
    check_ok(ccomm_coll_register(player.coll, player.memory));
    trial_t trial = zero_copy_trial(rank);
    check(trial_prepare(&player, &trial));
    plan_args_t args = {0};
    launch_finish(launch_start(rank, &fused_kernel, (shape_t){0}, &args, sizeof args));
    check_ok(ccomm_coll_plan(player.coll, &trial.call, &args.plan));
    ranks_meet(rank);
    shape_t shape = {.blocks = args.plan.blocks, .threads = {200}};
    if (rank->index != 0) {
        ranks_meet(rank);
        sleep_us(50000);
    }
    launch_t *launch = launch_start(rank, &fused_kernel, shape, &args, sizeof args);
    if (rank->index == 0) {
        for (bool is_waiting = false; !is_waiting; sleep_us(100))
            check_ok(ccomm_comm_list_channels(rank->comm, note_a_wait, &is_waiting));
        ranks_meet(rank);
        check_ok(ccomm_coll_deregister(player.coll, player.memory));
    }
    launch_finish(launch);
    trial_check(&player, &trial);
    player_close(&player);
}

static void ranks_may_use_different_regions(rank_t *rank)
{
    player_t player = player_open(rank->comm, SMALL_SCRATCH);
    player_t second = player;
    second.memory = new_region(rank, &second.base);
    check_ok(ccomm_coll_register(player.coll, player.memory));
    check_ok(ccomm_coll_register(player.coll, second.memory));
    check(trial_run(rank->index == 0 ? &second : &player, forced(rank, CCOMM_ALL_REDUCE, 1000)));
    check(player_went_zero_copy(&player));
    ranks_meet(rank);
    check_ok(ccomm_memory_close(second.memory));
    player_close(&player);
}

/* A root that falls back to packets waits for nobody, so it can offer again before all have read.
 */
static void a_root_may_run_ahead_of_ranks_that_read_its_offer(rank_t *rank)
{
    player_t player = player_open(rank->comm, SMALL_SCRATCH);
    check_ok(ccomm_coll_register(player.coll, player.memory));
    char *data = player.base + (rank->index == 2 ? 4 : 0);
    ccomm_coll_call_t call = {sizeof call, CCOMM_BROADCAST, CCOMM_ALGORITHM_ZERO_COPY, data,
                              data,        .count = 8};
    player_write(&player, data, &(uint64_t){rank->seed + (uint64_t)rank->index}, 8);
    for (unsigned i = 0; i < rank_rounds(rank, 500); i++)
        check_ok(ccomm_coll_run(player.coll, &call, player.streams[0]));
    check_ok(player_outcome(&player, CCOMM_OK));
    uint64_t got;
    player_read(&player, &got, data, sizeof got);
    check_equal(got, rank->seed);
    player_close(&player);
}

/*
 * Rank 1 stands for a slow rank: it takes the offers, and reads the inputs only after rank 0 has
 * given up waiting for it, and has filled its buffer with NaN.
 */
static void a_slow_rank_does_not_take_a_failed_ranks_input(rank_t *rank)
{
    player_t player = player_open(rank->comm, SMALL_SCRATCH);
    check_ok(ccomm_coll_register(player.coll, player.memory));
    trial_t trial = forced(rank, CCOMM_ALL_REDUCE, 64);
    trial.in_place = true;
    check(trial_prepare(&player, &trial));
    ccomm_plan_t plan;
    check_ok(ccomm_coll_plan(player.coll, &trial.call, &plan));
    check_equal(plan.blocks, 1);
    ccoll_block_t block = {ccomm_team_thread(), &plan, 0, 0, 0};
    ccoll_slow_start_t start = ccoll_start_slowly(
        block, CCOLL_OFFERS_NOT_BEGUN, CCOLL_GENERATION_OF_PLAN, ccoll_found_buffers(&block));
    check_ok(start.status);
    check_equal(start.reach, CCOLL_REACHES_ALL);
    block.state = start.state;
    block.number = start.number;
    if (rank->index == 0) {
        check_ok(ccomm_comm_set_timeout(rank->comm, 20000000));
        check_equal(ccoll_run_zero_copy(&block, ccoll_found_buffers(&block), false),
                    CCOMM_ERR_TIMEOUT);
    }
    ranks_meet(rank);
    if (rank->index == 1) {
        check_equal(ccoll_run_zero_copy(&block, ccoll_found_buffers(&block), false),
                    CCOMM_ERR_PEER_LOST);
        check_fails(ccomm_coll_error(player.coll), CCOMM_ERR_PEER_LOST,
                    "rank 0, whose own call has failed");
    }
    ranks_meet(rank);
    player_close(&player);
}

/* Rank 0 has given up before rank 1 starts, and its buffers are its own again. */
static void a_late_rank_leaves_a_failed_ranks_output_alone(rank_t *rank)
{
    player_t player = player_open(rank->comm, SMALL_SCRATCH);
    check_ok(ccomm_coll_register(player.coll, player.memory));
    trial_t trial = forced(rank, CCOMM_ALL_REDUCE, 64);
    check(trial_prepare(&player, &trial));
    check_ok(ccomm_comm_set_timeout(rank->comm, 20000000));
    for (int turn = 0; turn < 2; turn++) {
        if (rank->index == turn)
            check_fails(player_outcome(&player,
                                       ccomm_coll_run(player.coll, &trial.call, player.streams[0])),
                        turn == 0 ? CCOMM_ERR_TIMEOUT : CCOMM_ERR_PEER_LOST, "rank");
        ranks_meet(rank);
    }
    float results[64];
    player_read(&player, results, trial.call.receive, sizeof results);
    for (size_t i = 0; i < 64; i++)
        check(isnan(results[i]));
    player_close(&player);
}

#define AMONG(function, count) {#function "_among_" #count, function, .ranks = (count)}

const rank_test_t zero_copy_tests[] = {
    AMONG(registered_buffers_bypass_scratch, 2),
    AMONG(registered_buffers_bypass_scratch, 3),
    AMONG(registered_buffers_bypass_scratch, 5),
    {"registered_buffers_bypass_scratch_among_9", registered_buffers_bypass_scratch, 9,
     .flags = RANKS_ONLY_CPU | RANKS_ONLY_THREADS},
    AMONG(one_rank_without_an_offer_makes_all_fall_back, 2),
    AMONG(one_rank_without_an_offer_makes_all_fall_back, 3),
    AMONG(teams_swap_offers, 2),
    AMONG(teams_swap_offers, 3),
    {RANK_TEST(outputs_alone_take_the_second_hop), .ranks = 3},
    {RANK_TEST(deregistering_on_one_rank_makes_all_fall_back)},
    {RANK_TEST(ranks_deregister_when_they_like), .flags = RANKS_ONLY_CPU},
    {RANK_TEST(a_closed_region_is_written_no_more), .flags = RANKS_ONLY_CPU},
    {RANK_TEST(a_plan_outlives_its_region)},
    {RANK_TEST(deregistering_waits_for_a_plan_that_is_running)},
    {RANK_TEST(ranks_may_use_different_regions), .flags = RANKS_ONLY_CPU},
    {RANK_TEST(a_root_may_run_ahead_of_ranks_that_read_its_offer), .ranks = 3},
    {RANK_TEST(a_slow_rank_does_not_take_a_failed_ranks_input), .flags = RANKS_ONLY_CPU},
    {RANK_TEST(a_late_rank_leaves_a_failed_ranks_output_alone)},
    {0},
};
