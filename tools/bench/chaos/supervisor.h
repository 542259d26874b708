/*
 * The supervisor's pool of worker processes, and its schedule of rounds. The supervisor has no
 * thread and no GPU of its own, so it can fork at any time.
 */
#ifndef BENCH_CHAOS_SUPERVISOR_H
#define BENCH_CHAOS_SUPERVISOR_H

#include <sys/types.h>

#include "chaos/protocol.h"

#define CHAOS_ALL_SLOTS ((1U << CHAOS_SLOTS) - 1)

/* Runs a statement for each slot in a set of bits. */
#define CHAOS_EACH(slot, slots)                         \
    for (int(slot) = 0; (slot) < CHAOS_SLOTS; (slot)++) \
        if ((slots) >> (slot) & 1)

typedef struct chaos_pool {
    const bench_options_t *options;
    pid_t processes[CHAOS_SLOTS];
    int sockets[CHAOS_SLOTS];
    chaos_report_t reports[CHAOS_SLOTS]; /* Each worker's latest report. */
    chaos_progress_t *progress;
    ccomm_context_info_t context;

    /* Sets of slots, as bits. */
    unsigned alive;
    unsigned busy; /* They owe a report. */
    unsigned frozen;
    unsigned may_freeze;
    unsigned may_die;
    unsigned crashed; /* They ended without being told to. */
    unsigned stuck;
} chaos_pool_t;

/* Starts the worker in slot 0, and learns its device. Ends the program if that fails. */
void chaos_pool_open(chaos_pool_t *pool, const bench_options_t *options);

/* Starts workers in those of these slots that are empty. They are busy until they are ready. */
void chaos_pool_spawn(chaos_pool_t *pool, unsigned slots);

void chaos_pool_send(chaos_pool_t *pool, unsigned slots, const chaos_command_t *command);

/*
 * Waits until each of these has reported, died or frozen; or with `any`, until one has. Returns
 * false, and says why, once a worker has crashed or is stuck.
 */
bool chaos_pool_await(chaos_pool_t *pool, unsigned slots, bool any);

/* Sends a command that needs no round, and waits for the reports. */
bool chaos_pool_ask(chaos_pool_t *pool, unsigned slots, chaos_task_t task);

/* Gives the round an id from this worker. */
bool chaos_pool_make_id(chaos_pool_t *pool, int slot, chaos_round_t *round);

void chaos_pool_resume(chaos_pool_t *pool, unsigned slots);

/*
 * These return when the processes are gone. A worker that is told to quit must exit by itself, with
 * status 0.
 */
void chaos_pool_kill(chaos_pool_t *pool, unsigned slots);
bool chaos_pool_quit(chaos_pool_t *pool, unsigned slots);

unsigned chaos_slots_of(const chaos_group_t *group);

/* The schedule chooses each round's ranks, way of building, fault and deadlines, from a seed. */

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

/* Draws a number below `bound`, which follows from the seed. */
uint64_t chaos_draw(chaos_schedule_t *schedule, uint64_t bound);

/* Makes a round without a fault, which creates a new communicator for these slots. */
chaos_round_t chaos_schedule_fault_free_round(chaos_schedule_t *schedule, unsigned slots);

/*
 * Draws the next round, and waits for spare workers if it needs them. It returns false as
 * chaos_pool_await() does.
 */
bool chaos_schedule_next_round(chaos_schedule_t *schedule, chaos_pool_t *pool,
                               chaos_round_t *round);

/*
 * Updates the usual length of each phase from a report, so that delays and deadlines suit the
 * machine.
 */
void chaos_schedule_learn(chaos_schedule_t *schedule, const chaos_report_t *report);

/* Whether the round's ranks must end in an error. In any other round, none may. */
bool chaos_round_must_fail(const chaos_round_t *round);

#endif
