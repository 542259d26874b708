#include "chaos/script.h"

#include "harness/host.h"
#include "kernel/pattern.h"

#define SHORTEST_DEADLINE (20 * BENCH_MILLISECOND)

enum {
    FAULT_FREE_LAUNCHES = 2
};

uint64_t chaos_draw(chaos_schedule_t *schedule, uint64_t bound)
{
    return bench_random(schedule->seed, schedule->draws++) % bound;
}

static bool chance(chaos_schedule_t *schedule, unsigned percent)
{
    return chaos_draw(schedule, 100) < percent;
}

static int count_of(unsigned slots)
{
    return __builtin_popcount(slots);
}

/* One of the slots as a bit, or 0 if there is none. */
static unsigned draw_slot(chaos_schedule_t *schedule, unsigned slots)
{
    for (uint64_t skip = chaos_draw(schedule, slots ? (uint64_t)count_of(slots) : 1); skip > 0;
         skip--)
        slots &= slots - 1;
    return slots & -slots;
}

static chaos_round_t new_round(chaos_schedule_t *schedule, chaos_build_t build)
{
    return (chaos_round_t){.group.number = ++schedule->rounds,
                           .build = build,
                           .key = chaos_draw(schedule, UINT64_MAX),
                           .timeout = CCOMM_NEVER,
                           .setup_timeout = CCOMM_NEVER,
                           .meshes = CHAOS_MESHES,
                           .launches = FAULT_FREE_LAUNCHES};
}

chaos_round_t chaos_schedule_fault_free_round(chaos_schedule_t *schedule, unsigned slots)
{
    chaos_round_t round = new_round(schedule, CHAOS_CREATE);
    for (unsigned slot; (slot = draw_slot(schedule, slots)); slots &= ~slot)
        round.group.slots[round.group.size++] = __builtin_ctz(slot);
    return round;
}

static chaos_round_t shrinking_round(chaos_schedule_t *schedule)
{
    unsigned slots = schedule->survivors;
    if (count_of(slots) > 2 && chance(schedule, 15))
        slots &= ~draw_slot(schedule, slots & ~CHAOS_PERMANENT);
    chaos_round_t round = new_round(schedule, CHAOS_SHRINK);
    round.parent = schedule->parent;
    for (int rank = 0; rank < round.parent.size; rank++)
        if (slots >> round.parent.slots[rank] & 1)
            round.group.slots[round.group.size++] = round.parent.slots[rank];
    return round;
}

static bool growing_round(chaos_schedule_t *schedule, chaos_pool_t *pool, chaos_round_t *round)
{
    int size = 2 + (int)chaos_draw(schedule, (uint64_t)schedule->most_ranks - 1);
    if (size <= count_of(schedule->survivors) && chance(schedule, 70))
        size = schedule->most_ranks;
    unsigned slots = schedule->survivors;
    while (count_of(slots) > size)
        slots &= ~draw_slot(schedule, slots & ~CHAOS_PERMANENT);
    while (count_of(slots) < size) {
        unsigned spares = pool->alive & ~pool->frozen & ~slots;
        if (!chaos_pool_await(pool, spares, true))
            return false;
        slots |= draw_slot(schedule, spares & ~pool->busy);
    }
    *round = chaos_schedule_fault_free_round(schedule, slots);
    return true;
}

bool chaos_round_must_fail(const chaos_round_t *round)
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
    return chaos_round_must_fail(round) && round->fault_phase == CHAOS_BUILD &&
           (round->build == CHAOS_CREATE || round->fault == CHAOS_ABORT);
}

static void add_fault(chaos_schedule_t *schedule, chaos_round_t *round)
{
    static const chaos_fault_t faults[] = {CHAOS_NO_FAULT, CHAOS_PAUSE, CHAOS_KILL,  CHAOS_KILL,
                                           CHAOS_KILL,     CHAOS_ABORT, CHAOS_ABORT, CHAOS_ABORT,
                                           CHAOS_FREEZE,   CHAOS_FREEZE};
    round->fault = faults[chaos_draw(schedule, sizeof faults / sizeof *faults)];
    round->fault_phase = (chaos_phase_t)chaos_draw(schedule, CHAOS_PHASES);
    uint64_t launches = round->fault_phase == CHAOS_TRAFFIC ? FAULT_FREE_LAUNCHES : 1;
    round->fault_delay = chaos_draw(schedule, schedule->usual[round->fault_phase] * launches + 1);
    if (round->fault == CHAOS_NO_FAULT)
        return;

    unsigned eligible = chaos_slots_of(&round->group);
    if (round->fault == CHAOS_KILL || round->fault == CHAOS_FREEZE)
        eligible &= ~CHAOS_PERMANENT;
    round->victims = draw_slot(schedule, eligible);
    if (chance(schedule, 15))
        round->victims |= draw_slot(schedule, eligible);
    if (chaos_round_must_fail(round))
        round->launches = CHAOS_UNTIL_FAILURE;
    if (needs_deadline(round)) {
        uint64_t setup = schedule->usual[CHAOS_BUILD] + schedule->usual[CHAOS_MESH];
        round->setup_timeout = SHORTEST_DEADLINE + 3 * setup;
        round->timeout = SHORTEST_DEADLINE + 2 * schedule->usual[CHAOS_TRAFFIC];
    }
}

bool chaos_schedule_next_round(chaos_schedule_t *schedule, chaos_pool_t *pool, chaos_round_t *round)
{
    if (schedule->parent.number != 0 && count_of(schedule->survivors) >= 2 && chance(schedule, 60))
        *round = shrinking_round(schedule);
    else if (!growing_round(schedule, pool, round))
        return false;
    add_fault(schedule, round);

    /* A death in this round's shrink, or just after it, would change the list once more. */
    unsigned absent = chaos_slots_of(&round->parent) & ~chaos_slots_of(&round->group);
    bool undisturbed = !needs_deadline(round) && round->fault_phase == CHAOS_TRAFFIC;
    if (round->build == CHAOS_SHRINK && absent == schedule->dead &&
        (undisturbed || !chaos_round_must_fail(round)))
        round->build = CHAOS_SHRINK_DISCOVER;
    return true;
}

static void blend(uint64_t *usual, uint64_t latest)
{
    *usual = *usual ? (*usual * 3 + latest) / 4 : latest;
}

void chaos_schedule_learn(chaos_schedule_t *schedule, const chaos_report_t *report)
{
    for (unsigned phase = CHAOS_BUILD; phase < report->phase; phase++)
        blend(&schedule->usual[phase], report->began_at[phase + 1] - report->began_at[phase]);
    if (report->status == CCOMM_OK)
        blend(&schedule->usual[CHAOS_TRAFFIC],
              (report->ended_at - report->began_at[CHAOS_TRAFFIC]) / report->launches);
}
