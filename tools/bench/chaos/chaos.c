/* Rounds of building a group, exchanging checked data and losing ranks; and their summary. */
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "chaos/commands.h"
#include "chaos/script.h"
#include "chaos/worker.h"
#include "harness/host.h"
#include "program/fail.h"
#include "program/progress.h"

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
    int64_t growth[CHAOS_GAUGES]; /* The most that any audit saw. */
} tally_t;

typedef struct chaos {
    chaos_crew_t crew;
    chaos_script_t script;
    tally_t tally;
    unsigned pool;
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

static bool audit(chaos_t *chaos, unsigned slots, chaos_task_t task)
{
    if (!chaos_crew_ask(&chaos->crew, slots, task))
        return false;
    CHAOS_EACH (slot, slots) {
        const chaos_report_t *report = &chaos->crew.reports[slot];
        for (int gauge = 0; gauge < CHAOS_GAUGES; gauge++) {
            if (report->growth[gauge] > chaos->tally.growth[gauge])
                chaos->tally.growth[gauge] = report->growth[gauge];
            if (!(report->leaks >> gauge & 1))
                continue;
            chaos->tally.leaks++;
            bench_note("a leak in process %d, seen after round %" PRIu64 ": %s grew by %" PRId64,
                       (int)chaos->crew.processes[slot], chaos->tally.rounds,
                       bench_gauge_names[gauge], report->growth[gauge]);
        }
    }
    return true;
}

static bool is_due_to_fault(const chaos_round_t *round, ccomm_status_t status)
{
    return chaos_round_is_doomed(round) &&
           (status == CCOMM_ERR_PEER_LOST ||
            (status == CCOMM_ERR_ABORTED && round->fault == CHAOS_ABORT) ||
            (status == CCOMM_ERR_TIMEOUT && round->timeout != CCOMM_NEVER));
}

static void judge(chaos_t *chaos, const chaos_round_t *round, unsigned slots)
{
    tally_t *tally = &chaos->tally;
    uint64_t findings = tally->wrong + tally->failures;
    CHAOS_EACH (slot, slots) {
        const chaos_report_t *report = &chaos->crew.reports[slot];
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

/* Ranks that are not in a shrink, and all ranks before a new communicator, give up what they hold.
 */
static bool prepare(chaos_t *chaos, chaos_round_t *round)
{
    unsigned members = chaos_slots_of(&round->group);
    if (round->build != CHAOS_CREATE)
        return audit(chaos, chaos->script.survivors & ~members, CHAOS_AUDIT);
    int host = round->group.slots[chaos_draw(&chaos->script, (uint64_t)round->group.size)];
    return audit(chaos, chaos->script.survivors, CHAOS_AUDIT) &&
           chaos_crew_make_id(&chaos->crew, host, round);
}

static bool end_pauses(chaos_t *chaos, unsigned victims)
{
    chaos_crew_t *crew = &chaos->crew;
    for (; victims; victims &= crew->may_freeze & crew->busy) {
        if (!chaos_crew_await(crew, victims, true))
            return false;
        bench_sleep(chaos_draw(&chaos->script, LONGEST_PAUSE));
        chaos_crew_thaw(crew, victims);
    }
    return true;
}

/* The stragglers, frozen in the round before, thaw in the middle of this one. */
static bool run_ranks(chaos_t *chaos, const chaos_round_t *round, unsigned stragglers)
{
    chaos_crew_t *crew = &chaos->crew;
    unsigned members = chaos_slots_of(&round->group);
    if (round->fault == CHAOS_KILL)
        crew->may_die |= round->victims;
    if (round->fault == CHAOS_FREEZE || round->fault == CHAOS_PAUSE)
        crew->may_freeze |= round->victims;
    chaos_crew_order(crew, members, &(chaos_order_t){CHAOS_PLAY, *round});
    if (stragglers) {
        const uint64_t *usual = chaos->script.usual;
        bench_sleep(chaos_draw(&chaos->script,
                               usual[CHAOS_BUILD] + usual[CHAOS_MESH] + usual[CHAOS_TRAFFIC] + 1));
        chaos_crew_thaw(crew, stragglers);
    }
    bool ended = (round->fault != CHAOS_PAUSE || end_pauses(chaos, round->victims)) &&
                 chaos_crew_await(crew, members | stragglers, false);
    crew->may_die = crew->may_freeze = 0;
    CHAOS_EACH (slot, round->victims)
        chaos->tally.faults[round->fault] += bench_load_acquire(&crew->traces[slot].struck_at) != 0;
    return ended;
}

static bool test_stragglers(chaos_t *chaos, const chaos_round_t *round, unsigned stragglers)
{
    chaos_crew_order(&chaos->crew, stragglers, &(chaos_order_t){CHAOS_STRAGGLE, *round});
    if (!chaos_crew_await(&chaos->crew, stragglers, false))
        return false;
    CHAOS_EACH (slot, stragglers) {
        const chaos_report_t *report = &chaos->crew.reports[slot];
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
static bool take_stock(chaos_t *chaos, const chaos_round_t *round)
{
    chaos_script_t *script = &chaos->script;
    chaos_crew_t *crew = &chaos->crew;
    unsigned members = chaos_slots_of(&round->group);
    script->survivors = members & crew->alive & ~crew->frozen;
    bool formed = true;
    CHAOS_EACH (slot, script->survivors)
        formed &= crew->reports[slot].formed;
    script->parent = formed ? round->group : round->parent;
    script->buried = (formed ? 0 : script->buried) | (members & ~crew->alive);
    chaos->tally.shrinks += formed && round->build != CHAOS_CREATE;
    /* Waiting out a deadline says nothing about the machine's speed. */
    if (round->timeout == CCOMM_NEVER)
        chaos_script_learn(script, &crew->reports[0]);
    return formed;
}

static bool play(chaos_t *chaos, chaos_round_t round)
{
    chaos_crew_t *crew = &chaos->crew;
    chaos_round_t previous = chaos->round;
    chaos->round = round;
    unsigned stragglers = crew->frozen;
    if (!prepare(chaos, &round) || !run_ranks(chaos, &round, stragglers))
        return false;
    judge(chaos, &previous, stragglers);
    judge(chaos, &round, chaos_slots_of(&round.group) & crew->alive & ~crew->frozen);

    unsigned doomed = chaos_draw(&chaos->script, 3) == 0 ? crew->frozen : 0;
    chaos_crew_kill(crew, doomed);
    bool shrank = take_stock(chaos, &round) && round.build != CHAOS_CREATE;
    /* A frozen rank would answer no straggler. */
    if (shrank && !crew->frozen && !test_stragglers(chaos, &round, stragglers))
        return false;
    return audit(chaos, stragglers, CHAOS_AUDIT);
}

/* The GPU's free memory means something only while no other process holds any. */
static bool audit_elder_alone(chaos_t *chaos)
{
    chaos_crew_t *crew = &chaos->crew;
    chaos_crew_kill(crew, crew->frozen);
    chaos->script.parent.number = 0;
    unsigned others = chaos->script.survivors & ~CHAOS_ELDER;
    chaos->script.survivors = CHAOS_ELDER;
    return audit(chaos, others, CHAOS_AUDIT) &&
           chaos_crew_dismiss(crew, crew->alive & ~CHAOS_ELDER) &&
           audit(chaos, CHAOS_ELDER, CHAOS_AUDIT_ALONE);
}

/* Round 0, which gives the first timings and the elder's baselines. */
static bool warm_up(chaos_t *chaos)
{
    const unsigned pair = CHAOS_ELDER | CHAOS_ELDER << 1;
    chaos_crew_hire(&chaos->crew, pair);
    return chaos_crew_await(&chaos->crew, pair, false) &&
           play(chaos, chaos_script_calm_round(&chaos->script, pair)) &&
           chaos->tally.failures == 0 && audit_elder_alone(chaos);
}

static bool play_all(chaos_t *chaos)
{
    if (!warm_up(chaos))
        return false;
    while (chaos->tally.rounds < chaos->crew.options->rounds && !interrupted) {
        char text[32];
        snprintf(text, sizeof text, "round %" PRIu64, ++chaos->tally.rounds);
        bench_progress_show("chaos", text);
        chaos_crew_hire(&chaos->crew, chaos->pool);
        chaos_round_t round;
        if (!chaos_script_next_round(&chaos->script, &chaos->crew, &round) || !play(chaos, round))
            return false;
    }
    return audit_elder_alone(chaos) && chaos_crew_dismiss(&chaos->crew, CHAOS_ELDER);
}

static void print_summary(const chaos_t *chaos, uint64_t hangs, uint64_t elapsed)
{
    const tally_t *tally = &chaos->tally;
    const bench_options_t *options = chaos->crew.options;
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
        {"ranks", (uint64_t)chaos->script.most_ranks},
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
           chaos->crew.context.device_kind == CCOMM_DEVICE_CPU ? "cpu" : "gpu",
           bench_link_names[options->link]);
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
    chaos_t chaos = {.script.seed = options->seed};
    chaos_crew_open(&chaos.crew, options);
    catch_first_interrupt();
    int usual_ranks = chaos.crew.context.device_kind == CCOMM_DEVICE_CPU ? CPU_RANKS : GPU_RANKS;
    chaos.script.most_ranks = options->ranks ? options->ranks : usual_ranks;
    chaos.pool = (1U << (chaos.script.most_ranks + CHAOS_SPARES)) - 1;

    if (!play_all(&chaos) && chaos.round.group.size > 0)
        describe_round(&chaos.round);
    chaos_crew_kill(&chaos.crew, CHAOS_ALL_SLOTS);
    uint64_t hangs = (uint64_t)__builtin_popcount(chaos.crew.stuck);
    chaos.tally.failures += (uint64_t)__builtin_popcount(chaos.crew.crashed);
    print_summary(&chaos, hangs, bench_now() - since);
    uint64_t findings = hangs + chaos.tally.wrong + chaos.tally.leaks + chaos.tally.failures;
    return findings == 0 && !interrupted ? EXIT_SUCCESS : BENCH_EXIT_FAILED;
}
