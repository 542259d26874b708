#include "chaos/script.h"

#include "harness/host.h"
#include "kernel/pattern.h"

#define SHORTEST_DEADLINE (20 * BENCH_MILLISECOND)

enum {
    CALM_LAUNCHES = 2
};

uint64_t chaos_draw(chaos_script_t *script, uint64_t bound)
{
    return bench_random(script->seed, script->draws++) % bound;
}

static bool chance(chaos_script_t *script, unsigned percent)
{
    return chaos_draw(script, 100) < percent;
}

static int count_of(unsigned slots)
{
    return __builtin_popcount(slots);
}

/* One of the slots as a bit, or 0 if there is none. */
static unsigned draw_slot(chaos_script_t *script, unsigned slots)
{
    for (uint64_t skip = chaos_draw(script, slots ? (uint64_t)count_of(slots) : 1); skip > 0;
         skip--)
        slots &= slots - 1;
    return slots & -slots;
}

static chaos_round_t new_round(chaos_script_t *script, chaos_build_t build)
{
    return (chaos_round_t){.group.number = ++script->rounds,
                           .build = build,
                           .key = chaos_draw(script, UINT64_MAX),
                           .timeout = CCOMM_NEVER,
                           .setup_timeout = CCOMM_NEVER,
                           .meshes = CHAOS_MESHES,
                           .launches = CALM_LAUNCHES};
}

chaos_round_t chaos_script_calm_round(chaos_script_t *script, unsigned slots)
{
    chaos_round_t round = new_round(script, CHAOS_CREATE);
    for (unsigned slot; (slot = draw_slot(script, slots)); slots &= ~slot)
        round.group.slots[round.group.size++] = __builtin_ctz(slot);
    return round;
}

static chaos_round_t shrinking_round(chaos_script_t *script)
{
    unsigned slots = script->survivors;
    if (count_of(slots) > 2 && chance(script, 15))
        slots &= ~draw_slot(script, slots & ~CHAOS_ELDER);
    chaos_round_t round = new_round(script, CHAOS_SHRINK);
    round.parent = script->parent;
    for (int rank = 0; rank < round.parent.size; rank++)
        if (slots >> round.parent.slots[rank] & 1)
            round.group.slots[round.group.size++] = round.parent.slots[rank];
    return round;
}

static bool growing_round(chaos_script_t *script, chaos_crew_t *crew, chaos_round_t *round)
{
    int size = 2 + (int)chaos_draw(script, (uint64_t)script->most_ranks - 1);
    if (size <= count_of(script->survivors) && chance(script, 70))
        size = script->most_ranks;
    unsigned slots = script->survivors;
    while (count_of(slots) > size)
        slots &= ~draw_slot(script, slots & ~CHAOS_ELDER);
    while (count_of(slots) < size) {
        unsigned spares = crew->alive & ~crew->frozen & ~slots;
        if (!chaos_crew_await(crew, spares, true))
            return false;
        slots |= draw_slot(script, spares & ~crew->busy);
    }
    *round = chaos_script_calm_round(script, slots);
    return true;
}

bool chaos_round_is_doomed(const chaos_round_t *round)
{
    return round->fault != CHAOS_NO_FAULT && round->fault != CHAOS_PAUSE;
}

/*
 * A rank that is frozen, that never came to a meeting, or that may yet try a shrink again, can only
 * be waited out. All other rounds have no deadline, so a loss that goes unnoticed is a hang.
 */
static bool needs_deadline(const chaos_round_t *round)
{
    if (round->fault == CHAOS_FREEZE)
        return true;
    return chaos_round_is_doomed(round) && round->fault_phase == CHAOS_BUILD &&
           (round->build == CHAOS_CREATE || round->fault == CHAOS_ABORT);
}

static void add_fault(chaos_script_t *script, chaos_round_t *round)
{
    static const chaos_fault_t faults[] = {CHAOS_NO_FAULT, CHAOS_PAUSE, CHAOS_KILL,  CHAOS_KILL,
                                           CHAOS_KILL,     CHAOS_ABORT, CHAOS_ABORT, CHAOS_ABORT,
                                           CHAOS_FREEZE,   CHAOS_FREEZE};
    round->fault = faults[chaos_draw(script, sizeof faults / sizeof *faults)];
    round->fault_phase = (chaos_phase_t)chaos_draw(script, CHAOS_PHASES);
    uint64_t launches = round->fault_phase == CHAOS_TRAFFIC ? CALM_LAUNCHES : 1;
    round->fault_delay = chaos_draw(script, script->usual[round->fault_phase] * launches + 1);
    if (round->fault == CHAOS_NO_FAULT)
        return;

    unsigned exposed = chaos_slots_of(&round->group);
    if (round->fault == CHAOS_KILL || round->fault == CHAOS_FREEZE)
        exposed &= ~CHAOS_ELDER;
    round->victims = draw_slot(script, exposed);
    if (chance(script, 15))
        round->victims |= draw_slot(script, exposed);
    if (chaos_round_is_doomed(round))
        round->launches = CHAOS_UNTIL_FAILURE;
    if (needs_deadline(round)) {
        uint64_t setup = script->usual[CHAOS_BUILD] + script->usual[CHAOS_MESH];
        round->setup_timeout = SHORTEST_DEADLINE + 3 * setup;
        round->timeout = SHORTEST_DEADLINE + 2 * script->usual[CHAOS_TRAFFIC];
    }
}

bool chaos_script_next_round(chaos_script_t *script, chaos_crew_t *crew, chaos_round_t *round)
{
    if (script->parent.number != 0 && count_of(script->survivors) >= 2 && chance(script, 60))
        *round = shrinking_round(script);
    else if (!growing_round(script, crew, round))
        return false;
    add_fault(script, round);

    /* A death in this round's shrink, or just after it, would change the list once more. */
    unsigned absent = chaos_slots_of(&round->parent) & ~chaos_slots_of(&round->group);
    bool undisturbed = !needs_deadline(round) && round->fault_phase == CHAOS_TRAFFIC;
    if (round->build == CHAOS_SHRINK && absent == script->buried &&
        (undisturbed || !chaos_round_is_doomed(round)))
        round->build = CHAOS_SHRINK_UNTOLD;
    return true;
}

static void blend(uint64_t *usual, uint64_t latest)
{
    *usual = *usual ? (*usual * 3 + latest) / 4 : latest;
}

void chaos_script_learn(chaos_script_t *script, const chaos_report_t *report)
{
    for (unsigned phase = CHAOS_BUILD; phase < report->phase; phase++)
        blend(&script->usual[phase], report->began_at[phase + 1] - report->began_at[phase]);
    if (report->status == CCOMM_OK)
        blend(&script->usual[CHAOS_TRAFFIC],
              (report->ended_at - report->began_at[CHAOS_TRAFFIC]) / report->launches);
}
