/* Creations and registrations that fail, on all ranks or on one, and the calls that follow. */
#include "collectives/trial.h"

enum {
    SCRATCH = 1 << 20
};

/* If it is n > 0, this rank's n-th wrapped call from now fails. */
static _Thread_local int calls_until_failure;
static _Thread_local bool forgets_an_import;

static bool fails_now(void)
{
    bool is_due = calls_until_failure == 1;
    calls_until_failure -= calls_until_failure > 0;
    if (!is_due)
        return false;
    ccomm_set_last_error("the test's failure");
    return true;
}

/* NOLINTBEGIN(bugprone-reserved-identifier,bugprone-macro-parentheses) */
#define WRAP(name, parameters, arguments)                                   \
    __typeof__(name) __real_##name, __wrap_##name;                          \
    ccomm_status_t __wrap_##name parameters                                 \
    {                                                                       \
        return fails_now() ? CCOMM_ERR_NO_MEMORY : __real_##name arguments; \
    }

WRAP(ccomm_memory_alloc,
     (ccomm_context_t * context, size_t bytes, ccomm_memory_kind_t kind, ccomm_memory_t **memory),
     (context, bytes, kind, memory))
WRAP(ccomm_memory_write, (ccomm_memory_t * memory, size_t offset, const void *data, size_t bytes),
     (memory, offset, data, bytes))
WRAP(ccomm_setup_share, (ccomm_setup_t * setup, int peer, ccomm_memory_t *memory),
     (setup, peer, memory))
WRAP(ccomm_setup_mesh,
     (ccomm_setup_t * setup, ccomm_memory_t *memory, const ccomm_mesh_config_t *config,
      ccomm_mesh_t **mesh),
     (setup, memory, config, mesh))

__typeof__(ccomm_setup_import) __real_ccomm_setup_import, __wrap_ccomm_setup_import;

/* Without its import from rank 0, a batch fails between two ranks and may succeed on the others. */
ccomm_status_t __wrap_ccomm_setup_import(ccomm_setup_t *setup, int peer, ccomm_memory_t **memory)
{
    return forgets_an_import && peer == 0 ? CCOMM_OK
                                          : __real_ccomm_setup_import(setup, peer, memory);
}
/* NOLINTEND(bugprone-reserved-identifier,bugprone-macro-parentheses) */

static bool is_last(const rank_t *rank)
{
    return rank->index == rank->size - 1;
}

static ccomm_coll_config_t small_config(void)
{
    return (ccomm_coll_config_t){sizeof(ccomm_coll_config_t), SCRATCH, .max_blocks = 2};
}

/* With an object that the test replaces. */
static player_t open_without_object(const rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    check_ok(ccomm_coll_destroy(player.coll));
    return player;
}

static ccomm_memory_t *allocate(ccomm_context_t *context)
{
    ccomm_memory_t *memory;
    check_ok(ccomm_memory_alloc(context, 4096, CCOMM_MEMORY_HOST, &memory));
    return memory;
}

static bool chooses_zero_copy(const player_t *player)
{
    ccomm_coll_call_t call = {sizeof call, CCOMM_BROADCAST, .send = player->base,
                              .receive = player->base, .count = REGION_BYTES};
    ccomm_plan_t plan;
    check_ok(ccomm_coll_plan(player->coll, &call, &plan));
    return plan.algorithm == CCOMM_ALGORITHM_ZERO_COPY;
}

static void check_and_close(rank_t *rank, player_t *player)
{
    trial_t trial = plain_trial(CCOMM_ALL_GATHER, 1000, rank->seed);
    check(trial_run(player, trial));
    trial.call.algorithm = CCOMM_ALGORITHM_ZERO_COPY;
    trial_run(player, trial);
    check_ok(ccomm_comm_error(rank->comm, NULL));
    ranks_meet(rank);
    player_close(player);
}

static void all_ranks_hear_of_one_unlike_config_and_can_correct_it(rank_t *rank)
{
    static const struct {
        const char *mention;
        ccomm_coll_config_t config;
    } cases[] = {
        {"scratch_bytes", {sizeof(ccomm_coll_config_t), (size_t)8 * SCRATCH, .max_blocks = 2}},
        {"max_blocks", {sizeof(ccomm_coll_config_t), SCRATCH, .max_blocks = 3}},
        {"algorithm",
         {sizeof(ccomm_coll_config_t), SCRATCH, 2, .algorithm = CCOMM_ALGORITHM_DIRECT}},
    };
    player_t player = open_without_object(rank);
    ccomm_coll_config_t config = small_config();
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        check_fails(
            ccomm_coll_create(rank->comm, is_last(rank) ? &cases[i].config : &config, &player.coll),
            CCOMM_ERR_MISMATCH, cases[i].mention);
    config.scratch_bytes *= 2;
    check_ok(ccomm_coll_create(rank->comm, &config, &player.coll));
    check_and_close(rank, &player);
}

static void peers_wait_for_a_rank_that_corrects_its_argument(rank_t *rank)
{
    player_t player = open_without_object(rank);
    ccomm_coll_config_t config = {sizeof config, .max_blocks = -1};
    if (is_last(rank))
        check_fails(ccomm_coll_create(rank->comm, &config, &player.coll), CCOMM_ERR_INVALID,
                    "max_blocks");
    config = small_config();
    check_ok(ccomm_coll_create(rank->comm, &config, &player.coll));

    ccomm_context_config_t on_cpu = {sizeof on_cpu, .device_kind = CCOMM_DEVICE_CPU};
    ccomm_context_t *other;
    check_ok(ccomm_context_create(&on_cpu, &other));
    ccomm_memory_t *foreign = allocate(other);
    ccomm_memory_t *first = allocate(rank->context);
    check_fails(ccomm_coll_register(player.coll, foreign), CCOMM_ERR_INVALID, "another context");
    if (is_last(rank))
        check_fails(ccomm_coll_register(player.coll, foreign), CCOMM_ERR_INVALID,
                    "another context");
    check_ok(ccomm_coll_register(player.coll, first));
    check_ok(ccomm_coll_register(player.coll, player.memory));
    check_ok(ccomm_coll_deregister(player.coll, first));
    check_ok(ccomm_context_destroy(other));
    check_and_close(rank, &player);
}

static void a_creation_that_fails_on_one_rank_fails_on_all(rank_t *rank)
{
    player_t player = open_without_object(rank);
    ccomm_coll_config_t config = small_config();
    ccomm_status_t status;
    int call = 0;
    do {
        check_note("call %d", ++call);
        calls_until_failure = is_last(rank) ? call : 0;
        status = ccomm_coll_create(rank->comm, &config, &player.coll);
        if (status != CCOMM_OK)
            check_fails(status, CCOMM_ERR_NO_MEMORY, "the test's failure");
    } while (status != CCOMM_OK);
    calls_until_failure = 0;
    check(call > 3);
    check_and_close(rank, &player);
}

static void a_registration_that_fails_on_one_rank_changes_no_rank(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    ccomm_status_t status;
    int call = 0;
    do {
        check_note("call %d", ++call);
        check(!chooses_zero_copy(&player));
        calls_until_failure = is_last(rank) ? call : 0;
        status = ccomm_coll_register(player.coll, player.memory);
        if (status != CCOMM_OK)
            check_fails(status, CCOMM_ERR_NO_MEMORY, "the test's failure");
    } while (status != CCOMM_OK);
    calls_until_failure = 0;
    check(call > 3 && chooses_zero_copy(&player));
    check_and_close(rank, &player);
}

static void a_batch_that_fails_between_two_ranks_fails_the_call_on_all(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    ccomm_coll_config_t config = small_config();
    ccomm_coll_t *second;
    forgets_an_import = is_last(rank);
    check_fails(ccomm_coll_create(rank->comm, &config, &second), CCOMM_ERR_MISMATCH, "regions");
    check_fails(ccomm_coll_register(player.coll, player.memory), CCOMM_ERR_MISMATCH, "regions");
    check(!chooses_zero_copy(&player));
    forgets_an_import = false;
    check_ok(ccomm_coll_register(player.coll, player.memory));
    check_ok(ccomm_coll_create(rank->comm, &config, &second));
    check_ok(ccomm_coll_destroy(second));
    check_and_close(rank, &player);
}

static void a_rank_with_no_free_slot_fails_the_registration_on_all(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    ccomm_memory_t *last = NULL;
    for (int i = 0; i < CCOMM_COLL_MAX_REGIONS; i++) {
        last = allocate(rank->context);
        check_ok(ccomm_coll_register(player.coll, last));
    }
    if (!is_last(rank))
        check_ok(ccomm_coll_deregister(player.coll, last));
    check_fails(ccomm_coll_register(player.coll, player.memory), CCOMM_ERR_LIMIT, "deregister");
    if (is_last(rank))
        check_ok(ccomm_coll_deregister(player.coll, last));
    check_ok(ccomm_coll_register(player.coll, player.memory));
    check_and_close(rank, &player);
}

static void calls_in_unlike_orders_fail_on_all_ranks(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    ccomm_coll_config_t config = small_config();
    ccomm_coll_t *second;
    check_fails(is_last(rank) ? ccomm_coll_register(player.coll, player.memory)
                              : ccomm_coll_create(rank->comm, &config, &second),
                CCOMM_ERR_MISMATCH, "same order");
    check_ok(ccomm_coll_create(rank->comm, &config, &second));
    check_fails(ccomm_coll_register(is_last(rank) ? second : player.coll, player.memory),
                CCOMM_ERR_MISMATCH, "different ccomm_coll_t");

    check_ok(ccomm_coll_register_start(player.coll, player.memory));
    check_fails(ccomm_coll_register_start(second, player.memory), CCOMM_ERR_INVALID, "end first");
    ccomm_status_t status;
    await((status = ccomm_coll_test(player.coll)) != CCOMM_PENDING);
    check_ok(status);
    check_ok(ccomm_coll_destroy(second));
    check_and_close(rank, &player);
}

const rank_test_t retry_tests[] = {
    {RANK_TEST(all_ranks_hear_of_one_unlike_config_and_can_correct_it), .ranks = 3},
    {"both_ranks_hear_of_an_unlike_config_and_can_correct_it",
     all_ranks_hear_of_one_unlike_config_and_can_correct_it, .ranks = 2},
    {RANK_TEST(peers_wait_for_a_rank_that_corrects_its_argument), .ranks = 3},
    {RANK_TEST(a_creation_that_fails_on_one_rank_fails_on_all), .ranks = 3},
    {"a_creation_that_fails_on_one_rank_fails_on_all_nodes",
     a_creation_that_fails_on_one_rank_fails_on_all, .ranks = 4,
     .environment = "CCOMM_RANKS_PER_NODE=2"},
    {RANK_TEST(a_registration_that_fails_on_one_rank_changes_no_rank), .ranks = 3},
    {RANK_TEST(a_batch_that_fails_between_two_ranks_fails_the_call_on_all), .ranks = 5},
    {RANK_TEST(a_rank_with_no_free_slot_fails_the_registration_on_all), .ranks = 2},
    {RANK_TEST(calls_in_unlike_orders_fail_on_all_ranks), .ranks = 3},
    {0},
};
