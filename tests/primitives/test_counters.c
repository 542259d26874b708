/* Counters, by each way in which an add can travel. */
#include "base/handle.h"
#include "core/context.h"
#include "primitives/fixture.h"

enum {
    COUNT = 5
};

typedef struct counted {
    ccomm_counter_array_t *array;
    ccomm_counters_t counters;
} counted_t;

static counted_t open_counters(const rank_t *rank, const fixture_t *fixture, bool use_slots)
{
    ccomm_counter_config_t config = {sizeof config, COUNT,
                                     rank->mixed ? CCOMM_MEMORY_HOST : CCOMM_MEMORY_DEVICE,
                                     .use_slots = use_slots};
    counted_t counted;
    check_ok(ccomm_counter_array_create(fixture->mesh, &config, &counted.array));
    check_ok(ccomm_counter_array_handle(counted.array, &counted.counters));
    check_equal(counted.counters.count, COUNT);
    return counted;
}

static void probe(const rank_t *rank, counter_probe_args_t args)
{
    run_blocks(rank, &counter_probe_kernel, 1, &args, sizeof args);
}

/* A CPU has only two kinds of team. */
static uint32_t next_kind(const rank_t *rank, uint32_t teams)
{
    return teams + (rank->device_kind == CCOMM_DEVICE_CPU && !rank->mixed ? BY_BLOCKS : 1);
}

static void check_adders(rank_t *rank, bool use_slots, uint32_t slots)
{
    fixture_t fixture = open_mesh(rank, sizeof(adders_region_t));
    counted_t counted = open_counters(rank, &fixture, use_slots);
    check_equal(counted.counters.slots, slots);
    unsigned rounds = rank_rounds(rank, 100);
    for (uint32_t teams = 0; teams < TEAM_KINDS; teams = next_kind(rank, teams)) {
        check_note("team kind %u", teams);
        counter_args_t args = {{fixture.peers, teams, rounds < MOST_ADDS ? rounds : MOST_ADDS},
                               counted.counters,
                               .index = teams};
        /* Each byte is one team's count, and a rank may have only two teams. */
        bool has_two =
            teams >= (rank->device_kind == CCOMM_DEVICE_HIP ? BY_PAIRS_OF_WARPS : BY_BLOCKS);
        args.total = args.common.rounds * (has_two ? 0x0000010100000101U : 0x0101010101010101U);
        run_blocks(rank, &adders_kernel, BLOCKS, &args, sizeof args);
        check_ok(ccomm_comm_error(rank->comm, NULL));
        ranks_meet(rank);
    }
    check_ok(ccomm_counter_array_close(counted.array));
}

static void value_never_goes_back_or_overtakes_data(rank_t *rank)
{
    bool shares_word = rank->kind == CCOMM_CHANNEL_MEMORY && !rank->mixed;
    check_adders(rank, false, shares_word ? 1 : 3);
}

static void forced_slots_never_go_back_or_overtake_data(rank_t *rank)
{
    check_adders(rank, true, 3);
}

static void one_rank_forces_slots_on_all(rank_t *rank)
{
    check_adders(rank, rank->index == 1, 3);
}

/* The watcher has a memory channel from one adder, and a port from the other. */
static void slots_sum_memory_channels_and_ports(rank_t *rank)
{
    check_adders(rank, false, 3);
}

static void contended_slot_loses_no_add_and_never_goes_back(rank_t *rank)
{
    fixture_t fixture = open_mesh(rank, 1);
    bool is_slow = rank->on_gpu || rank->kind == CCOMM_CHANNEL_PORT;
    counter_args_t args = {{fixture.peers, BY_WARPS, rank_rounds(rank, is_slow ? 1000 : 100000)},
                           .counters = open_counters(rank, &fixture, true).counters};
    run_blocks(rank, &contention_kernel, BLOCKS, &args, sizeof args);
    check_ok(ccomm_comm_error(rank->comm, NULL));
}

static void last_team_adds_for_all_and_a_set_answers(rank_t *rank)
{
    for (int use_slots = 0; use_slots <= (rank->kind == CCOMM_CHANNEL_MEMORY); use_slots++) {
        fixture_t fixture = open_mesh(rank, sizeof(arrival_region_t));
        counted_t counted = open_counters(rank, &fixture, use_slots);
        for (uint32_t teams = 0; teams < TEAM_KINDS; teams = next_kind(rank, teams)) {
            check_note("team kind %u, use_slots %d", teams, use_slots);
            counter_args_t args = {{fixture.peers, teams, 2 + rank_rounds(rank, 10)},
                                   counted.counters,
                                   .index = teams};
            run_blocks(rank, &dialogue_kernel, BLOCKS, &args, sizeof args);
            check_ok(ccomm_comm_error(rank->comm, NULL));
            ranks_meet(rank);
        }
    }
}

static void counters_outlive_their_mesh_and_are_separate(rank_t *rank)
{
    fixture_t fixture = open_mesh(rank, 1);
    ccomm_counters_t counters = open_counters(rank, &fixture, false).counters;
    check_ok(ccomm_mesh_close(fixture.mesh));
    for (uint32_t i = 0; i < COUNT; i++)
        for (uint32_t to = 0; to < 2; to++)
            probe(rank,
                  (counter_probe_args_t){counters, COUNTER_ADD, to, i, 10 * i + to, CCOMM_OK});
    for (uint32_t i = 0; i < COUNT; i++)
        probe(rank, (counter_probe_args_t){counters, COUNTER_WAIT, CCOMM_ALL_RANKS, i,
                                           2 * (10 * (uint64_t)i + counters.peers.rank), CCOMM_OK});
    check_ok(ccomm_comm_error(rank->comm, NULL));
}

static void timeout_names_who_was_missing(rank_t *rank)
{
    static const struct {
        bool use_slots;
        uint32_t from;
        int peer;
        const char *mention;
    } cases[] = {
        {false, 2, 2, "rank 2 to bring a counter to 7 on *, saw 6"},
        {false, CCOMM_ALL_RANKS, -1, "the ranks to bring a counter to 7 *use_slots"},
        {true, CCOMM_ALL_RANKS, 2, "a counter to reach 7, to which rank 2 had added least"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        check_note("case %zu", i);
        ranks_connect(rank);
        fixture_t fixture = open_mesh(rank, 1);
        counter_probe_args_t args = {open_counters(rank, &fixture, cases[i].use_slots).counters,
                                     COUNTER_ADD,
                                     0,
                                     3,
                                     rank->index == 1 ? 5 : 1,
                                     CCOMM_OK};
        if (rank->index != 0)
            probe(rank, args);
        ranks_meet(rank);
        if (rank->index != 0)
            continue;
        shorten_timeout(rank);
        args = (counter_probe_args_t){args.counters,    COUNTER_WAIT, cases[i].from, 3, 7,
                                      CCOMM_ERR_TIMEOUT};
        probe(rank, args);
        ccomm_error_t error = CCOMM_ERROR_INIT;
        check_fails(ccomm_comm_error(rank->comm, &error), CCOMM_ERR_TIMEOUT, cases[i].mention);
        check_equal(error.peer, cases[i].peer);
        args.number = 6;
        probe(rank, args);
    }
}

static void timeout_names_all_who_have_added_equally_little(rank_t *rank)
{
    fixture_t fixture = open_mesh(rank, 1);
    ccomm_counters_t counters = open_counters(rank, &fixture, true).counters;
    if (rank->index == 3)
        probe(rank, (counter_probe_args_t){counters, COUNTER_ADD, 2, 0, 1, CCOMM_OK});
    ranks_meet(rank);
    if (rank->index != 2)
        return;
    shorten_timeout(rank);
    probe(rank,
          (counter_probe_args_t){counters, COUNTER_WAIT, CCOMM_ALL_RANKS, 0, 2, CCOMM_ERR_TIMEOUT});
    ccomm_error_t error = CCOMM_ERROR_INIT;
    check_fails(ccomm_comm_error(rank->comm, &error), CCOMM_ERR_TIMEOUT,
                "ranks 0, 1 and 4 had added nothing * only if all peers are to add equally");
    check_equal(error.peer, -1);
}

static void arrival_that_cannot_be_the_last_is_refused(rank_t *rank)
{
    static const struct {
        uint64_t word;
        uint32_t teams;
        const char *mention;
        bool is_null;
        size_t skew;
    } cases[] = {
        {0, 4, "a pointer is null", .is_null = true},
        {0, 4, "misaligned", .skew = 4},
        {0, 0, .mention = "`teams` is 0: give"},
        {UINT64_MAX, 0, .mention = "`teams` is 0: give"},
        {4, 4, .mention = "`teams` is 4, but the word had already counted 4"},
        {UINT64_MAX, 4, .mention = "start it as 0"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        check_note("case %zu", i);
        ranks_connect(rank);
        fixture_t fixture = open_mesh(rank, sizeof(uint64_t));
        write_word(&fixture, 0, cases[i].word);
        bad_arrival_args_t args = {
            open_counters(rank, &fixture, false).counters,
            cases[i].is_null ? NULL
                             : (uint64_t *)(void *)(region_address(&fixture) + cases[i].skew),
            cases[i].teams};
        run_blocks(rank, &bad_arrival_kernel, 1, &args, sizeof args);
        check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_INVALID, cases[i].mention);
    }
}

static void wait_for_all_outlasts_a_close_but_not_an_abort(rank_t *rank)
{
    fixture_t fixture = open_mesh(rank, 1);
    counted_t counted = open_counters(rank, &fixture, false);
    counter_probe_args_t add = {counted.counters, COUNTER_ADD, 0, 0, 1, CCOMM_OK};
    counter_probe_args_t wait = {counted.counters, COUNTER_WAIT, CCOMM_ALL_RANKS, 0, 2, CCOMM_OK};
    if (rank->index == 1) {
        probe(rank, add);
        check_ok(ccomm_counter_array_close(counted.array));
        check_ok(ccomm_mesh_close(fixture.mesh));
    }
    ranks_meet(rank);
    if (rank->index == 2) {
        sleep_us(20000);
        probe(rank, add);
    }
    if (rank->index == 0)
        probe(rank, wait);
    ranks_meet(rank);

    if (rank->index == 2)
        check_ok(ccomm_comm_abort(rank->comm));
    if (rank->index != 0)
        return;
    wait.number = 3;
    wait.status = CCOMM_ERR_PEER_LOST;
    probe(rank, wait);
    check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_PEER_LOST, "rank 2");
}

static void refused_put_and_failed_channel_add_nothing(rank_t *rank)
{
    for (int use_slots = 0; use_slots < 2; use_slots++) {
        fixture_t fixture = open_mesh(rank, 1);
        ccomm_counters_t counters = open_counters(rank, &fixture, use_slots).counters;
        if (rank->index == 0) {
            probe(rank, (counter_probe_args_t){counters, COUNTER_ADD, 1, 0, 4, CCOMM_OK});
            probe(rank,
                  (counter_probe_args_t){counters, COUNTER_BAD_PUT, 1, 0, 1, CCOMM_ERR_INVALID});
            probe(rank, (counter_probe_args_t){counters, COUNTER_ADD, 1, 0, 1, CCOMM_ERR_INVALID});
            sleep_us(2000);
        }
        ranks_meet(rank);
        if (rank->index == 1)
            probe(rank, (counter_probe_args_t){counters, COUNTER_WAIT, 0, 0, 4, CCOMM_OK});
    }
}

static void bad_look_ups_are_reported(rank_t *rank)
{
    static const struct {
        counter_probe_args_t args;
        bool is_closed;
        const char *mention;
    } cases[] = {
        {{.call = COUNTER_ADD, 1, 0, 1, CCOMM_ERR_INVALID}, false, "no rank 1"},
        {{.call = COUNTER_BAD_PUT, 0, COUNT, 1, CCOMM_ERR_INVALID},
         false,
         "no counter 5: the array has 5"},
        {{.call = COUNTER_WAIT, 0, COUNT, 0, CCOMM_ERR_RANGE}, false, "no counter 5"},
        {{.call = COUNTER_WAIT, CCOMM_NOWHERE, 0, 0, CCOMM_ERR_RANGE}, false, "no rank 4294967295"},
        {{.call = COUNTER_ADD, 0, 0, 1, CCOMM_ERR_INVALID}, true, "since it is closed"},
        {{.call = COUNTER_WAIT, 0, 0, 0, CCOMM_ERR_RANGE}, true, "since it is closed"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        check_note("case %zu", i);
        ranks_connect(rank);
        counter_probe_args_t args = cases[i].args;
        probe(rank, args); /* A zeroed handle fails alike. */
        fixture_t fixture = open_mesh(rank, 1);
        counted_t counted = open_counters(rank, &fixture, false);
        if (cases[i].is_closed)
            check_ok(ccomm_counter_array_close(counted.array));
        args.counters = counted.counters;
        probe(rank, args);
        check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_RANGE, cases[i].mention);
    }
}

static size_t count_regions(const rank_t *rank)
{
    const cc_context_t *context = cc_handle_use(rank->context, CC_KIND_CONTEXT);
    size_t count = 0;
    CC_LIST_EACH (node, &context->memories)
        count++;
    cc_handle_unuse(rank->context);
    return count;
}

static void bad_configs_fail_on_all_ranks_and_leave_nothing(rank_t *rank)
{
    static const struct {
        ccomm_counter_config_t config;
        ccomm_status_t status;
        const char *mention;
    } cases[] = {
        {{.count = -1}, CCOMM_ERR_INVALID, "count is -1"},
        {{.count = CCOMM_MAX_COUNTERS + 1}, CCOMM_ERR_LIMIT, "give 1 to 65536"},
        {{.memory = (ccomm_memory_kind_t)9}, CCOMM_ERR_INVALID, "ccomm_memory_kind_t"},
        {{.reserved = 1}, CCOMM_ERR_MISMATCH, "ccomm_counter_config_t"},
    };
    fixture_t fixture = open_mesh(rank, 1);
    size_t regions = count_regions(rank);
    ccomm_counter_array_t *array;
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        ccomm_counter_config_t config = cases[i].config;
        config.struct_size = sizeof config;
        if (rank->index == 0)
            check_fails(ccomm_counter_array_create(fixture.mesh, &config, &array), cases[i].status,
                        cases[i].mention);
        else
            check_fails(ccomm_counter_array_create(fixture.mesh, NULL, &array), CCOMM_ERR_PEER_LOST,
                        "rank 0 could not create its counters");
    }
    ccomm_counter_config_t config = {sizeof config, .count = 1 + rank->index};
    check_fails(ccomm_counter_array_create(fixture.mesh, &config, &array), CCOMM_ERR_MISMATCH,
                "the same `count`");
    check_fails(ccomm_counter_array_create(NULL, NULL, &array), CCOMM_ERR_INVALID, "null");
    check_fails(ccomm_counter_array_create(fixture.mesh, NULL, NULL), CCOMM_ERR_INVALID, "null");
    check_equal(count_regions(rank), regions);

    counted_t counted = open_counters(rank, &fixture, true);
    check_fails(ccomm_counter_array_handle(counted.array, NULL), CCOMM_ERR_INVALID, "null");
    check_fails(ccomm_counter_array_handle_versioned(counted.array, CCOMM_LAYOUT_VERSION + 1,
                                                     &counted.counters),
                CCOMM_ERR_MISMATCH, "layout");
    check(count_regions(rank) > regions);
    ranks_connect(rank);
    check_equal(count_regions(rank), regions);
    check_fails(ccomm_counter_array_close(counted.array), CCOMM_ERR_INVALID, "closed");
}

const rank_test_t counter_tests[] = {
    {RANK_TEST(value_never_goes_back_or_overtakes_data), .ranks = 3, .kinds = BOTH_KINDS},
    {RANK_TEST(forced_slots_never_go_back_or_overtake_data), .ranks = 3},
    {RANK_TEST(one_rank_forces_slots_on_all), .ranks = 3},
    {RANK_TEST(slots_sum_memory_channels_and_ports), .ranks = 3,
     .environment = "CCOMM_RANKS_PER_NODE=2"},
    {RANK_TEST(contended_slot_loses_no_add_and_never_goes_back), .ranks = 1, .kinds = BOTH_KINDS},
    {RANK_TEST(last_team_adds_for_all_and_a_set_answers), .kinds = BOTH_KINDS},
    {RANK_TEST(counters_outlive_their_mesh_and_are_separate), .kinds = BOTH_KINDS},
    {RANK_TEST(timeout_names_who_was_missing), .ranks = 3, .flags = RANKS_NO_COMM},
    {RANK_TEST(timeout_names_all_who_have_added_equally_little), .ranks = 5},
    {RANK_TEST(arrival_that_cannot_be_the_last_is_refused), .ranks = 1, .flags = RANKS_NO_COMM},
    {RANK_TEST(wait_for_all_outlasts_a_close_but_not_an_abort), .ranks = 3, .kinds = BOTH_KINDS},
    {RANK_TEST(refused_put_and_failed_channel_add_nothing), .kinds = BOTH_KINDS},
    {RANK_TEST(bad_look_ups_are_reported), .ranks = 1, .flags = RANKS_NO_COMM},
    {RANK_TEST(bad_configs_fail_on_all_ranks_and_leave_nothing)},
    {0},
};
