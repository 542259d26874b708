/* Chooses each round's ranks, way of building, fault and deadlines. */
#ifndef BENCH_CHAOS_SCRIPT_H
#define BENCH_CHAOS_SCRIPT_H

#include "chaos/crew.h"

/* This slot's process is in every round and is never killed, so that small leaks add up. */
#define CHAOS_PERMANENT 1U

typedef struct chaos_schedule {
    uint64_t seed;
    uint64_t draws;
    int most_ranks;
    uint32_t rounds;
    uint64_t usual[CHAOS_PHASES]; /* How long each phase takes; for traffic, one launch. */

    chaos_group_t parent; /* A communicator that all survivors hold; its number is 0 if none. */
    unsigned survivors;   /* The last round's ranks that can go on. */
    unsigned dead;        /* Slots of `parent` whose processes have died. */
} chaos_schedule_t;

/* A number below `bound`, which follows from the seed. */
uint64_t chaos_draw(chaos_schedule_t *schedule, uint64_t bound);

/* A round without a fault, of a new communicator for these slots. */
chaos_round_t chaos_schedule_fault_free_round(chaos_schedule_t *schedule, unsigned slots);

/* Waits for spares if it needs them. Returns false as chaos_pool_await() does. */
bool chaos_schedule_next_round(chaos_schedule_t *schedule, chaos_pool_t *pool,
                               chaos_round_t *round);

/* Follows the machine's speed. */
void chaos_schedule_learn(chaos_schedule_t *schedule, const chaos_report_t *report);

/* Whether the round's ranks must end in an error, where otherwise none may. */
bool chaos_round_must_fail(const chaos_round_t *round);

#endif
