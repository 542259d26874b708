/*
 * Measures how long a failure takes to be noticed, and a group to be rebuilt. Every rank is a
 * process.
 */
#include <stdlib.h>

#include "chaos/supervisor.h"

/* Time for a kernel to start, and to settle into its wait. */
#define HEAD_START (30 * BENCH_MILLISECOND)

enum {
    USUAL_RANKS = 8,
    SAMPLES = 15,
    /*
     * There are fewer of these, because each needs a new process, which on a GPU takes a second to
     * start.
     */
    KILL_SAMPLES = 5,
};

typedef struct recovery {
    chaos_pool_t pool;
    chaos_schedule_t schedule;
    unsigned slots;
    chaos_group_t group; /* The latest. */
    uint64_t wrong;
} recovery_t;

/* Gives the nanoseconds of one sample. */
typedef uint64_t sample_fn(recovery_t *recovery);

static void must(recovery_t *recovery, bool succeeded)
{
    if (succeeded)
        return;
    chaos_pool_kill(&recovery->pool, CHAOS_ALL_SLOTS);
    bench_fail("cannot measure recovery");
}

static chaos_round_t new_round(recovery_t *recovery, unsigned slots)
{
    chaos_pool_spawn(&recovery->pool, slots);
    must(recovery, chaos_pool_await(&recovery->pool, slots, false));
    chaos_round_t round = chaos_schedule_fault_free_round(&recovery->schedule, slots);
    round.meshes = 1;
    round.launches = 1;
    return round;
}

static void run_round(recovery_t *recovery, chaos_round_t *round, ccomm_status_t expected)
{
    chaos_pool_t *pool = &recovery->pool;
    unsigned slots = chaos_slots_of(&round->group);
    if (round->build == CHAOS_CREATE)
        must(recovery, chaos_pool_make_id(pool, 0, round));
    pool->may_die = round->fault == CHAOS_KILL ? round->victims : 0;
    chaos_pool_send(pool, slots, &(chaos_command_t){CHAOS_RUN_ROUND, *round});
    must(recovery, chaos_pool_await(pool, slots, false));
    recovery->group = round->group;
    CHAOS_EACH (slot, slots & pool->alive) {
        const chaos_report_t *report = &pool->reports[slot];
        recovery->wrong += report->wrong;
        bool was_idle = round->others_idle && !(round->victims >> slot & 1);
        if (!was_idle && report->status != expected)
            bench_note("a rank got %s, not %s: %s", ccomm_status_name(report->status),
                       ccomm_status_name(expected), report->error);
        must(recovery, was_idle || report->status == expected);
    }
}

/*
 * Slot 0's kernel waits for slot 1, which launches none. If the fault comes before that kernel has
 * been launched, the sample is repeated with more time.
 */
static uint64_t time_fault(recovery_t *recovery, chaos_fault_t fault, int victim,
                           ccomm_status_t expected)
{
    const chaos_report_t *report = &recovery->pool.reports[0];
    for (uint64_t delay = HEAD_START + 2 * recovery->schedule.usual[CHAOS_MESH];; delay *= 2) {
        chaos_round_t round = new_round(recovery, 3);
        round.fault = fault;
        round.fault_phase = CHAOS_TRAFFIC;
        round.fault_delay = delay;
        round.victims = 1U << victim;
        round.victims_idle = victim != 0;
        round.others_idle = victim == 0;
        run_round(recovery, &round, expected);
        uint64_t injected_at = bench_load_acquire(&recovery->pool.progress[victim].injected_at);
        if (report->launches > 0 && report->began_at[CHAOS_TRAFFIC] < injected_at)
            return report->ended_at - injected_at;
    }
}

static uint64_t time_abort(recovery_t *recovery)
{
    return time_fault(recovery, CHAOS_ABORT, 0, CCOMM_ERR_ABORTED);
}

static uint64_t time_kill(recovery_t *recovery)
{
    return time_fault(recovery, CHAOS_KILL, 1, CCOMM_ERR_PEER_LOST);
}

/* Each rank closes its mesh, destroys a communicator, and gets a new one with a mesh. */
static uint64_t time_rebuild(recovery_t *recovery, chaos_build_t build)
{
    chaos_round_t round = new_round(recovery, recovery->slots);
    if (build != CHAOS_CREATE) {
        round.build = build;
        round.parent = recovery->group;
        round.group = recovery->group;
        round.group.number = recovery->schedule.rounds;
    }
    uint64_t since = bench_now();
    run_round(recovery, &round, CCOMM_OK);
    chaos_schedule_learn(&recovery->schedule, &recovery->pool.reports[0]);
    uint64_t ready_at = since;
    CHAOS_EACH (slot, recovery->slots)
        if (recovery->pool.reports[slot].began_at[CHAOS_TRAFFIC] > ready_at)
            ready_at = recovery->pool.reports[slot].began_at[CHAOS_TRAFFIC];
    return ready_at - since;
}

static uint64_t time_create(recovery_t *recovery)
{
    return time_rebuild(recovery, CHAOS_CREATE);
}

static uint64_t time_shrink(recovery_t *recovery)
{
    return time_rebuild(recovery, CHAOS_SHRINK);
}

static void measure(recovery_t *recovery, const char *variant, sample_fn *sample, uint32_t count)
{
    uint64_t wrong_before = recovery->wrong;
    double times_us[SAMPLES];
    for (uint32_t i = 0; i < count; i++)
        times_us[i] = (double)sample(recovery) / BENCH_MICROSECOND;
    bench_sort(times_us, count);

    bench_row_t row = bench_row(variant);
    row.median_us = times_us[count / 2];
    row.p25_us = times_us[count / 4];
    row.p75_us = times_us[count * 3 / 4];
    row.p99_us = times_us[count - 1];
    row.samples = count;
    row.wrong = recovery->wrong - wrong_before;
    row.unit = "ranks";
    row.value = recovery->group.size;

    const bench_options_t *options = recovery->pool.options;
    bench_start_t start = {
        .options = options, .started_as = "processes", .size = recovery->group.size};
    bench_rank_t rank = {.start = &start,
                         .benchmark = options->benchmarks[0],
                         .context_info = recovery->pool.context,
                         .on_gpu = recovery->pool.context.device_kind != CCOMM_DEVICE_CPU,
                         .ranks_on_device = recovery->pool.reports[0].ranks_on_device};
    bench_print_row(&rank, &row);
}

int bench_recovery(const bench_options_t *options)
{
    recovery_t recovery = {.schedule.seed = options->seed,
                           .slots = (1U << (options->ranks ? options->ranks : USUAL_RANKS)) - 1};
    chaos_pool_open(&recovery.pool, options);
    if (!options->json)
        bench_print_columns();
    time_create(&recovery);
    measure(&recovery, "create and mesh", time_create, SAMPLES);
    measure(&recovery, "shrink and mesh", time_shrink, SAMPLES);
    measure(&recovery, "abort to kernel end", time_abort, SAMPLES);
    measure(&recovery, "kill to peer's error", time_kill, KILL_SAMPLES);
    must(&recovery, chaos_pool_quit(&recovery.pool, recovery.pool.alive));
    return recovery.wrong == 0 ? EXIT_SUCCESS : BENCH_EXIT_FAILED;
}
