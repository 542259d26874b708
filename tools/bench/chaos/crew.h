/* The supervisor's rank processes. It has no thread and no GPU of its own, so it can fork. */
#ifndef BENCH_CHAOS_CREW_H
#define BENCH_CHAOS_CREW_H

#include <sys/types.h>

#include "chaos/orders.h"
#include "program/options.h"

#define CHAOS_ALL_SLOTS ((1U << CHAOS_SLOTS) - 1)

/* Runs a statement for each slot in a set of bits. */
#define CHAOS_EACH(slot, slots)                         \
    for (int(slot) = 0; (slot) < CHAOS_SLOTS; (slot)++) \
        if ((slots) >> (slot) & 1)

typedef struct chaos_pool {
    const bench_options_t *options;
    pid_t processes[CHAOS_SLOTS];
    int sockets[CHAOS_SLOTS];
    chaos_report_t reports[CHAOS_SLOTS]; /* Each one's latest. */
    chaos_progress_t *progress;
    ccomm_context_info_t context;

    /* Sets of slots, as bits. */
    unsigned alive;
    unsigned busy; /* They owe a report. */
    unsigned frozen;
    unsigned may_freeze;
    unsigned may_die;
    unsigned crashed; /* They ended unasked. */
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

/* Gives an order that needs no round, and waits for the reports. */
bool chaos_pool_ask(chaos_pool_t *pool, unsigned slots, chaos_task_t task);

/* Gives the round an id from this worker. */
bool chaos_pool_make_id(chaos_pool_t *pool, int slot, chaos_round_t *round);

void chaos_pool_resume(chaos_pool_t *pool, unsigned slots);

/* These return when the processes are gone. Dismissed workers must end by themselves, and well. */
void chaos_pool_kill(chaos_pool_t *pool, unsigned slots);
bool chaos_pool_quit(chaos_pool_t *pool, unsigned slots);

unsigned chaos_slots_of(const chaos_group_t *group);

#endif
