/* Rounds of building a group, exchanging checked data and losing ranks; and their summary. */
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "chaos/supervisor.h"

#define LONGEST_PAUSE (10 * BENCH_MILLISECOND)

enum {
    CPU_RANKS = 6,
    GPU_RANKS = 4,
};

typedef struct tally {
    uint64_t rounds;
    uint64_t wrong;
    uint64_t leaks;
    uint64_t failures; /* Errors without a fault, and stragglers that were not refused. */
    uint64_t faults[CHAOS_FAULTS];
    uint64_t shrinks;
    uint64_t stragglers;
    uint64_t checked_bytes;
    int64_t growth[CHAOS_GAUGES]; /* The most that any check for leaks saw. */
} tally_t;

typedef struct chaos {
    chaos_pool_t pool;
    chaos_schedule_t schedule;
    tally_t tally;
    unsigned pool_slots;
    chaos_round_t round; /* The latest. */
} chaos_t;

static volatile sig_atomic_t interrupted;

static void note_interrupt(int signal)
{
    (void)signal;
    interrupted = 1;
}

static void catch_first_interrupt(void)
{
    struct sigaction action = {.sa_handler = note_interrupt, .sa_flags = SA_RESETHAND | SA_RESTART};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
}

static void describe_round(const chaos_round_t *round)
{
    static const char *const builds[] = {"a new communicator", "a shrink", "a shrink, untold"};
    static const char *const faults[] = {"no fault", "a kill", "an abort", "a freeze", "a pause"};
    static const char *const phases[] = {"building", "mesh set-up", "traffic"};
    bench_note("that was round %" PRIu32 ": %d ranks by %s, with %s", round->group.number - 1,
               round->group.size, builds[round->build], faults[round->fault]);
    CHAOS_EACH (slot, round->victims)
        bench_note("rank %d was to be struck %" PRIu64 " us into %s",
                   chaos_rank_in(&round->group, slot), round->fault_delay / BENCH_MICROSECOND,
                   phases[round->fault_phase]);
}

static bool check_leaks(chaos_t *chaos, unsigned slots, chaos_task_t task)
{
    if (!chaos_pool_ask(&chaos->pool, slots, task))
        return false;
    CHAOS_EACH (slot, slots) {
        const chaos_report_t *report = &chaos->pool.reports[slot];
        for (int gauge = 0; gauge < CHAOS_GAUGES; gauge++) {
            if (report->growth[gauge] > chaos->tally.growth[gauge])
                chaos->tally.growth[gauge] = report->growth[gauge];
            if (!(report->leaks >> gauge & 1))
                continue;
            chaos->tally.leaks++;
            bench_note("a leak in process %d, seen after round %" PRIu64 ": %s grew by %" PRId64,
                       (int)chaos->pool.processes[slot], chaos->tally.rounds,
                       bench_gauge_names[gauge], report->growth[gauge]);
        }
    }
    return true;
}

static bool is_due_to_fault(const chaos_round_t *round, ccomm_status_t status)
{
    return chaos_round_must_fail(round) &&
           (status == CCOMM_ERR_PEER_LOST ||
            (status == CCOMM_ERR_ABORTED && round->fault == CHAOS_ABORT) ||
            (status == CCOMM_ERR_TIMEOUT && round->timeout != CCOMM_NEVER));
}

static void check_reports(chaos_t *chaos, const chaos_round_t *round, unsigned slots)
{
    tally_t *tally = &chaos->tally;
    uint64_t findings = tally->wrong + tally->failures;
    CHAOS_EACH (slot, slots) {
        const chaos_report_t *report = &chaos->pool.reports[slot];
        int rank = chaos_rank_in(&round->group, slot);
        tally->checked_bytes += report->checked_bytes;
        tally->wrong += report->wrong;
        if (report->wrong)
            bench_note("rank %d got %" PRIu64 " wrong words with CCOMM_OK", rank, report->wrong);
        if (report->status == CCOMM_OK || is_due_to_fault(round, report->status))
            continue;
        tally->failures++;
        bench_note("rank %d failed without cause: %s (%s)", rank, report->error,
                   ccomm_status_name(report->status));
    }
    if (tally->wrong + tally->failures != findings)
        describe_round(round);
}

/*
 * Workers that a shrink leaves out, and all workers before a new communicator, destroy their
 * communicators and check for leaks.
 */
static bool prepare(chaos_t *chaos, chaos_round_t *round)
{
    unsigned members = chaos_slots_of(&round->group);
    if (round->build != CHAOS_CREATE)
        return check_leaks(chaos, chaos->schedule.survivors & ~members, CHAOS_CHECK_LEAKS);
    int host = round->group.slots[chaos_draw(&chaos->schedule, (uint64_t)round->group.size)];
    return check_leaks(chaos, chaos->schedule.survivors, CHAOS_CHECK_LEAKS) &&
           chaos_pool_make_id(&chaos->pool, host, round);
}

static bool end_pauses(chaos_t *chaos, unsigned victims)
{
    chaos_pool_t *pool = &chaos->pool;
    for (; victims; victims &= pool->may_freeze & pool->busy) {
        if (!chaos_pool_await(pool, victims, true))
            return false;
        bench_sleep(chaos_draw(&chaos->schedule, LONGEST_PAUSE));
        chaos_pool_resume(pool, victims);
    }
    return true;
}

/* Stragglers are the workers that froze in the round before. They resume during this one. */
static bool run_ranks(chaos_t *chaos, const chaos_round_t *round, unsigned stragglers)
{
    chaos_pool_t *pool = &chaos->pool;
    unsigned members = chaos_slots_of(&round->group);
    if (round->fault == CHAOS_KILL)
        pool->may_die |= round->victims;
    if (round->fault == CHAOS_FREEZE || round->fault == CHAOS_PAUSE)
        pool->may_freeze |= round->victims;
    chaos_pool_send(pool, members, &(chaos_command_t){CHAOS_RUN_ROUND, *round});
    if (stragglers) {
        const uint64_t *usual = chaos->schedule.usual;
        bench_sleep(chaos_draw(&chaos->schedule,
                               usual[CHAOS_BUILD] + usual[CHAOS_MESH] + usual[CHAOS_TRAFFIC] + 1));
        chaos_pool_resume(pool, stragglers);
    }
    bool ended = (round->fault != CHAOS_PAUSE || end_pauses(chaos, round->victims)) &&
                 chaos_pool_await(pool, members | stragglers, false);
    pool->may_die = pool->may_freeze = 0;
    CHAOS_EACH (slot, round->victims)
        chaos->tally.faults[round->fault] +=
            bench_load_acquire(&pool->progress[slot].injected_at) != 0;
    return ended;
}

static bool test_stragglers(chaos_t *chaos, const chaos_round_t *round, unsigned stragglers)
{
    chaos_pool_send(&chaos->pool, stragglers, &(chaos_command_t){CHAOS_TRY_REJOIN, *round});
    if (!chaos_pool_await(&chaos->pool, stragglers, false))
        return false;
    CHAOS_EACH (slot, stragglers) {
        const chaos_report_t *report = &chaos->pool.reports[slot];
        if (report->formed && report->status != CCOMM_ERR_PEER_LOST) {
            chaos->tally.failures++;
            bench_note("a straggler's shrink gave %s", ccomm_status_name(report->status));
        } else {
            chaos->tally.stragglers += report->formed;
        }
    }
    return true;
}

/* Finds the communicator that the next round could shrink. Returns whether it is this round's. */
static bool find_next_parent(chaos_t *chaos, const chaos_round_t *round)
{
    chaos_schedule_t *schedule = &chaos->schedule;
    chaos_pool_t *pool = &chaos->pool;
    unsigned members = chaos_slots_of(&round->group);
    schedule->survivors = members & pool->alive & ~pool->frozen;
    bool formed = true;
    CHAOS_EACH (slot, schedule->survivors)
        formed &= pool->reports[slot].formed;
    schedule->parent = formed ? round->group : round->parent;
    schedule->dead = (formed ? 0 : schedule->dead) | (members & ~pool->alive);
    chaos->tally.shrinks += formed && round->build != CHAOS_CREATE;
    /* Waiting out a deadline says nothing about the machine's speed. */
    if (round->timeout == CCOMM_NEVER)
        chaos_schedule_learn(schedule, &pool->reports[0]);
    return formed;
}

static bool run_round(chaos_t *chaos, chaos_round_t round)
{
    chaos_pool_t *pool = &chaos->pool;
    chaos_round_t previous = chaos->round;
    chaos->round = round;
    unsigned stragglers = pool->frozen;
    if (!prepare(chaos, &round) || !run_ranks(chaos, &round, stragglers))
        return false;
    check_reports(chaos, &previous, stragglers);
    check_reports(chaos, &round, chaos_slots_of(&round.group) & pool->alive & ~pool->frozen);

    unsigned to_kill = chaos_draw(&chaos->schedule, 3) == 0 ? pool->frozen : 0;
    chaos_pool_kill(pool, to_kill);
    bool shrank = find_next_parent(chaos, &round) && round.build != CHAOS_CREATE;
    /* A frozen rank would answer no straggler. */
    if (shrank && !pool->frozen && !test_stragglers(chaos, &round, stragglers))
        return false;
    return check_leaks(chaos, stragglers, CHAOS_CHECK_LEAKS);
}

/* The GPU's free memory means something only while no other process holds any. */
static bool check_leaks_alone(chaos_t *chaos)
{
    chaos_pool_t *pool = &chaos->pool;
    chaos_pool_kill(pool, pool->frozen);
    chaos->schedule.parent.number = 0;
    unsigned others = chaos->schedule.survivors & ~CHAOS_PERMANENT;
    chaos->schedule.survivors = CHAOS_PERMANENT;
    return check_leaks(chaos, others, CHAOS_CHECK_LEAKS) &&
           chaos_pool_quit(pool, pool->alive & ~CHAOS_PERMANENT) &&
           check_leaks(chaos, CHAOS_PERMANENT, CHAOS_CHECK_LEAKS_ALONE);
}

/* Runs round 0, which gives the first timings, and the permanent worker's baselines for leaks. */
static bool warm_up(chaos_t *chaos)
{
    const unsigned pair = CHAOS_PERMANENT | CHAOS_PERMANENT << 1;
    chaos_pool_spawn(&chaos->pool, pair);
    return chaos_pool_await(&chaos->pool, pair, false) &&
           run_round(chaos, chaos_schedule_fault_free_round(&chaos->schedule, pair)) &&
           chaos->tally.failures == 0 && check_leaks_alone(chaos);
}

static bool run_all_rounds(chaos_t *chaos)
{
    if (!warm_up(chaos))
        return false;
    while (chaos->tally.rounds < chaos->pool.options->rounds && !interrupted) {
        char text[32];
        snprintf(text, sizeof text, "round %" PRIu64, ++chaos->tally.rounds);
        bench_progress_show("chaos", text);
        chaos_pool_spawn(&chaos->pool, chaos->pool_slots);
        chaos_round_t round;
        if (!chaos_schedule_next_round(&chaos->schedule, &chaos->pool, &round) ||
            !run_round(chaos, round))
            return false;
    }
    return check_leaks_alone(chaos) && chaos_pool_quit(&chaos->pool, CHAOS_PERMANENT);
}

static void print_summary(const chaos_t *chaos, uint64_t hangs, uint64_t elapsed)
{
    const tally_t *tally = &chaos->tally;
    const bench_options_t *options = chaos->pool.options;
    const struct {
        const char *key;
        uint64_t value;
    } counts[] = {
        {"rounds", tally->rounds},
        {"hangs", hangs},
        {"wrong", tally->wrong},
        {"leaks", tally->leaks},
        {"failures", tally->failures},
        {"seed", options->seed},
        {"ranks", (uint64_t)chaos->schedule.most_ranks},
        {"kills", tally->faults[CHAOS_KILL]},
        {"aborts", tally->faults[CHAOS_ABORT]},
        {"freezes", tally->faults[CHAOS_FREEZE]},
        {"pauses", tally->faults[CHAOS_PAUSE]},
        {"shrinks", tally->shrinks},
        {"stragglers_refused", tally->stragglers},
        {"checked_bytes", tally->checked_bytes},
    };
    bench_progress_clear();
    printf("{\"benchmark\": \"chaos\", \"device\": \"%s\", \"link\": \"%s\"",
           chaos->pool.context.device_kind == CCOMM_DEVICE_CPU ? "cpu" : "gpu",
           cc_link_names[options->link]);
    for (size_t i = 0; i < sizeof counts / sizeof *counts; i++)
        printf(", \"%s\": %" PRIu64, counts[i].key, counts[i].value);
    for (int gauge = 0; gauge < CHAOS_GAUGES; gauge++)
        printf(", \"growth_%s\": %" PRId64, bench_gauge_names[gauge], tally->growth[gauge]);
    printf(", \"seconds\": %.1f}\n", (double)elapsed / BENCH_SECOND);
    if (fflush(stdout) != 0)
        bench_fail("cannot write the results: %s", strerror(errno));
}

int bench_chaos(const bench_options_t *options)
{
    uint64_t since = bench_now();
    chaos_t chaos = {.schedule.seed = options->seed};
    chaos_pool_open(&chaos.pool, options);
    catch_first_interrupt();
    int usual_ranks = chaos.pool.context.device_kind == CCOMM_DEVICE_CPU ? CPU_RANKS : GPU_RANKS;
    chaos.schedule.most_ranks = options->ranks ? options->ranks : usual_ranks;
    chaos.pool_slots = (1U << (chaos.schedule.most_ranks + CHAOS_SPARES)) - 1;

    if (!run_all_rounds(&chaos) && chaos.round.group.size > 0)
        describe_round(&chaos.round);
    chaos_pool_kill(&chaos.pool, CHAOS_ALL_SLOTS);
    uint64_t hangs = (uint64_t)__builtin_popcount(chaos.pool.stuck);
    chaos.tally.failures += (uint64_t)__builtin_popcount(chaos.pool.crashed);
    print_summary(&chaos, hangs, bench_now() - since);
    uint64_t findings = hangs + chaos.tally.wrong + chaos.tally.leaks + chaos.tally.failures;
    return findings == 0 && !interrupted ? EXIT_SUCCESS : BENCH_EXIT_FAILED;
}
