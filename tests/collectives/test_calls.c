/* Creation, and what the host refuses. */
#include <stdlib.h>
#include <string.h>

#include "collectives/trial.h"

static void bad_calls_are_refused_and_harm_nothing(rank_t *rank)
{
    player_t player = player_open(rank->comm, 1 << 20);
    ccomm_coll_t *coll = player.coll;
    char *data = player.base;
    check_fails(ccomm_all_reduce(coll, NULL, data, 1, CCOMM_INT8, CCOMM_OP_SUM, NULL),
                CCOMM_ERR_INVALID, "all-reduce: `send` is null");
    check_fails(ccomm_all_gather(coll, data, NULL, 1, NULL), CCOMM_ERR_INVALID,
                "`receive` is null");
    check_fails(ccomm_all_reduce(coll, data, data + 1, 2, CCOMM_INT8, CCOMM_OP_SUM, NULL),
                CCOMM_ERR_INVALID, "overlap");
    check_fails(ccomm_all_reduce(coll, data, data, 1, 99, CCOMM_OP_SUM, NULL), CCOMM_ERR_INVALID,
                "ccomm_type_t");
    check_fails(ccomm_all_reduce(coll, data, data, 1, CCOMM_INT8, 99, NULL), CCOMM_ERR_INVALID,
                "ccomm_op_t");
    check_fails(ccomm_reduce(coll, data, data, 1, CCOMM_INT8, CCOMM_OP_PREMULTIPLIED_SUM, 0, NULL),
                CCOMM_ERR_INVALID, "scalar");
    check_fails(
        ccomm_reduce_scatter(coll, data, data, SIZE_MAX / 2, CCOMM_INT64, CCOMM_OP_SUM, NULL),
        CCOMM_ERR_INVALID, "larger");
    check_fails(ccomm_broadcast(coll, data, data, 1, 2, NULL), CCOMM_ERR_RANGE, "root is 2");
    check_fails(ccomm_all_to_all_v(coll, data, NULL, data, NULL, 1, 1, NULL), CCOMM_ERR_INVALID,
                "counts");
    uint32_t *counts = (void *)(data + 64);
    check_fails(ccomm_all_to_all_v(coll, data, counts, data, counts + 1, 1, 1, NULL),
                CCOMM_ERR_INVALID, "separate arrays");
    check_fails(ccomm_coll_run(coll, NULL, NULL), CCOMM_ERR_INVALID, "null");
    check_fails(ccomm_coll_run(coll, &(ccomm_coll_call_t){0}, NULL), CCOMM_ERR_INVALID, "_INIT");
    ccomm_coll_call_t call = CCOMM_COLL_CALL_INIT;
    call.algorithm = CCOMM_ALGORITHM_PACKETS;
    check_fails(ccomm_coll_run(coll, &call, NULL), CCOMM_ERR_UNSUPPORTED, "barrier: the packets");
    check_fails(ccomm_coll_plan_versioned(coll, &call, 0, &(ccomm_plan_t){0}), CCOMM_ERR_MISMATCH,
                "rebuild");
    check_fails(ccomm_send_receive(coll, &(ccomm_coll_transfer_t){data, 1, 2, true}, 1, NULL),
                CCOMM_ERR_RANGE, "rank 2");
    check_fails(
        ccomm_send_receive(coll, &(ccomm_coll_transfer_t){data, 1, rank->index, true}, 1, NULL),
        CCOMM_ERR_MISMATCH, "counterpart");
    check_fails(ccomm_coll_deregister(coll, player.memory), CCOMM_ERR_INVALID, "not registered");
    trial_run(&player, plain_trial(CCOMM_ALL_REDUCE, 7, rank->seed));
    player_close(&player);
    check_fails(ccomm_barrier(coll, NULL), CCOMM_ERR_INVALID, "destroyed");
    check_fails(ccomm_coll_destroy(coll), CCOMM_ERR_INVALID, "destroyed");
}

static void each_wrapper_makes_its_call(rank_t *rank)
{
    player_t player = player_open(rank->comm, 1 << 20);
    ccomm_coll_t *coll = player.coll;
    void *stream = player.streams[0];
    for (int collective = 0; collective <= CCOMM_ALL_TO_ALL_V; collective++) {
        trial_t trial = plain_trial((ccomm_collective_t)collective, 13, rank->seed);
        trial.call.root = 1;
        trial.call.op = CCOMM_OP_MAX;
        trial_prepare(&player, &trial);
        const void *in = trial.call.send;
        void *out = trial.call.receive;
        if (collective == CCOMM_BARRIER)
            check_ok(ccomm_barrier(coll, stream));
        else if (collective == CCOMM_ALL_REDUCE)
            check_ok(ccomm_all_reduce(coll, in, out, 13, CCOMM_FLOAT32, CCOMM_OP_MAX, stream));
        else if (collective == CCOMM_REDUCE_SCATTER)
            check_ok(ccomm_reduce_scatter(coll, in, out, 13, CCOMM_FLOAT32, CCOMM_OP_MAX, stream));
        else if (collective == CCOMM_REDUCE)
            check_ok(ccomm_reduce(coll, in, rank->index ? out : NULL, 13, CCOMM_FLOAT32,
                                  CCOMM_OP_MAX, 1, stream));
        else if (collective == CCOMM_ALL_GATHER)
            check_ok(ccomm_all_gather(coll, in, out, 52, stream));
        else if (collective == CCOMM_ALL_TO_ALL)
            check_ok(ccomm_all_to_all(coll, in, out, 52, stream));
        else if (collective == CCOMM_BROADCAST)
            check_ok(ccomm_broadcast(coll, rank->index ? in : NULL, out, 52, 1, stream));
        else if (collective == CCOMM_GATHER)
            check_ok(ccomm_gather(coll, in, rank->index ? out : NULL, 52, 1, stream));
        else if (collective == CCOMM_SCATTER)
            check_ok(ccomm_scatter(coll, rank->index ? in : NULL, out, 52, 1, stream));
        else
            check_ok(ccomm_all_to_all_v(coll, in, trial.call.send_counts, out,
                                        trial.call.receive_counts, 5, 52, stream));
        player_wait(&player);
        trial_check(&player, &trial);
    }
    player_close(&player);
}

static void bad_configs_name_their_remedy(rank_t *rank)
{
    ccomm_coll_t *coll;
    ccomm_coll_config_t config = {sizeof config, .max_blocks = 65};
    check_fails(ccomm_coll_create(rank->comm, &config, &coll), CCOMM_ERR_LIMIT, "1 to 64");
    config = (ccomm_coll_config_t){sizeof config, .scratch_bytes = 1000};
    check_fails(ccomm_coll_create(rank->comm, &config, &coll), CCOMM_ERR_INVALID,
                "raise scratch_bytes");
    config.scratch_bytes = (size_t)(1 + rank->index) << 20;
    check_fails(ccomm_coll_create(rank->comm, &config, &coll), CCOMM_ERR_MISMATCH, "");
}

static void blocks_that_differ_by_rank_are_named(rank_t *rank)
{
    ccomm_coll_t *coll;
    ccomm_coll_config_t config = {sizeof config, .max_blocks = 2 + rank->index};
    check_fails(ccomm_coll_create(rank->comm, &config, &coll), CCOMM_ERR_MISMATCH, "max_blocks");
}

/* The first scratch is too small for the pipes alone, and the advice for it leaves few blocks. */
static void any_scratch_that_is_accepted_serves_every_call(rank_t *rank)
{
    player_t player = player_open(rank->comm, 1 << 20);
    ccomm_coll_config_t config = {sizeof config, 24 << 10, .max_blocks = CCOMM_COLL_MAX_BLOCKS};
    check_ok(ccomm_coll_destroy(player.coll));
    check_fails(ccomm_coll_create(rank->comm, &config, &player.coll), CCOMM_ERR_INVALID,
                "SCRATCH to ");
    size_t advised = strtoull(strstr(ccomm_last_error(), "SCRATCH to ") + 11, NULL, 10);
    const size_t scratches[] = {advised, 128 << 10, 4 << 20};
    for (size_t i = 0; i < 3; i++) {
        config.scratch_bytes = scratches[i];
        check_ok(ccomm_coll_create(rank->comm, &config, &player.coll));
        run_random_trials(&player, rank->seed + i, rank_rounds(rank, 10), 64 << 10);
        ranks_meet(rank);
        check_ok(ccomm_coll_destroy(player.coll));
    }
    player.coll = NULL;
    player_close(&player);
}

static void a_bad_variable_is_named(rank_t *rank)
{
    ccomm_coll_t *coll;
    check_fails(ccomm_coll_create(rank->comm, NULL, &coll), CCOMM_ERR_INVALID,
                "CCOMM_COLL_SCRATCH is \"4Q\"");
}

static ccomm_plan_t plan_for(const player_t *player, ccomm_collective_t collective, size_t bytes)
{
    ccomm_coll_call_t call = {sizeof call, collective, .send = player->base,
                              .receive = player->base, .count = bytes};
    if (collective == CCOMM_ALL_GATHER)
        call.send = player->base + (size_t)player->rank * bytes;
    ccomm_plan_t plan;
    check_ok(ccomm_coll_plan(player->coll, &call, &plan));
    return plan;
}

static void the_choice_follows_size_and_registration(rank_t *rank)
{
    player_t player = player_open(rank->comm, 0);
    check_equal(plan_for(&player, CCOMM_ALL_REDUCE, 0).blocks, 1);
    check_equal(plan_for(&player, CCOMM_ALL_REDUCE, 1024).algorithm, CCOMM_ALGORITHM_PACKETS);
    check_equal(plan_for(&player, CCOMM_ALL_REDUCE, REGION_BYTES).algorithm,
                CCOMM_ALGORITHM_TWO_PHASE);
    check_equal(plan_for(&player, CCOMM_ALL_GATHER, 4 << 20).algorithm,
                CCOMM_ALGORITHM_DENSE_PACKETS);
    check_equal(plan_for(&player, CCOMM_ALL_GATHER, (4 << 20) + 1).algorithm,
                CCOMM_ALGORITHM_DIRECT);
    check(plan_for(&player, CCOMM_ALL_REDUCE, REGION_BYTES).blocks <= 32);
    check_ok(ccomm_coll_register(player.coll, player.memory));
    check_fails(ccomm_coll_register(player.coll, player.memory), CCOMM_ERR_INVALID, "already");
    check_equal(plan_for(&player, CCOMM_ALL_REDUCE, REGION_BYTES).algorithm,
                CCOMM_ALGORITHM_ZERO_COPY);
    player_close(&player);
}

static void a_variable_forces_the_calls_that_it_can_serve(rank_t *rank)
{
    player_t player = player_open(rank->comm, 0);
    check_equal(plan_for(&player, CCOMM_ALL_REDUCE, 8).algorithm, CCOMM_ALGORITHM_TWO_PHASE);
    check_equal(plan_for(&player, CCOMM_ALL_TO_ALL, 8).algorithm, CCOMM_ALGORITHM_PACKETS);
    player_close(&player);
}

static void test_all(ccomm_coll_t *const *colls, int count)
{
    for (int pending = count; pending > 0; sleep_us(100)) {
        pending = 0;
        for (int i = 0; i < count; i++) {
            ccomm_status_t status = ccomm_coll_test(colls[i]);
            pending += status == CCOMM_PENDING;
            check_ok(status == CCOMM_PENDING ? CCOMM_OK : status);
        }
    }
}

static void one_thread_sets_up_several_ranks(rank_t *rank)
{
    enum {
        RANKS = 3
    };
    ccomm_id_t id;
    ccomm_comm_t *comms[RANKS];
    ccomm_coll_t *colls[RANKS];
    ccomm_memory_t *memory;
    check_ok(ccomm_id_create(&id));
    check_ok(ccomm_memory_alloc(rank->context, 4096, CCOMM_MEMORY_DEVICE, &memory));
    for (int i = 0; i < RANKS; i++)
        check_ok(ccomm_comm_start(
            rank->context, &(ccomm_comm_config_t){sizeof(ccomm_comm_config_t), i, RANKS, .id = &id},
            &comms[i]));
    for (int i = 0; i < RANKS; i++)
        await(ccomm_comm_test(comms[i]) != CCOMM_PENDING);
    for (int i = 0; i < RANKS; i++)
        check_ok(ccomm_coll_start(comms[i], NULL, &colls[i]));
    check_fails(ccomm_barrier(colls[0], NULL), CCOMM_ERR_INVALID, "ccomm_coll_test");
    test_all(colls, RANKS);
    for (int i = 0; i < RANKS; i++)
        check_ok(ccomm_coll_register_start(colls[i], memory));
    test_all(colls, RANKS);
    /* In both orders. */
    check_ok(ccomm_comm_destroy(comms[0]));
    check_fails(ccomm_barrier(colls[0], NULL), CCOMM_ERR_INVALID, "");
    for (int i = 0; i < RANKS; i++)
        check_ok(ccomm_coll_destroy(colls[i]));
}

const rank_test_t call_tests[] = {
    {RANK_TEST(bad_calls_are_refused_and_harm_nothing)},
    {RANK_TEST(each_wrapper_makes_its_call)},
    {RANK_TEST(bad_configs_name_their_remedy)},
    {RANK_TEST(blocks_that_differ_by_rank_are_named)},
    {RANK_TEST(any_scratch_that_is_accepted_serves_every_call), 4, RANKS_ONLY_CPU},
    {"any_scratch_serves_uneven_nodes", any_scratch_that_is_accepted_serves_every_call, 3,
     RANKS_ONLY_CPU, .environment = "CCOMM_RANKS_PER_NODE=2"},
    {RANK_TEST(a_bad_variable_is_named), .environment = "CCOMM_COLL_SCRATCH=4Q"},
    {RANK_TEST(the_choice_follows_size_and_registration), .ranks = 3},
    {RANK_TEST(a_variable_forces_the_calls_that_it_can_serve),
     .environment = "CCOMM_COLL_ALGORITHM=two-phase CCOMM_COLL_SCRATCH=16MiB"},
    {RANK_TEST(one_thread_sets_up_several_ranks), 1, .flags = RANKS_NO_COMM},
    {0},
};
