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

typedef struct chaos_crew {
    const bench_options_t *options;
    pid_t processes[CHAOS_SLOTS];
    int sockets[CHAOS_SLOTS];
    chaos_report_t reports[CHAOS_SLOTS]; /* Each one's latest. */
    chaos_trace_t *traces;
    ccomm_context_info_t context;

    /* Sets of slots, as bits. */
    unsigned alive;
    unsigned busy; /* They owe a report. */
    unsigned frozen;
    unsigned may_freeze;
    unsigned may_die;
    unsigned crashed; /* They ended unasked. */
    unsigned stuck;
} chaos_crew_t;

/* Starts the worker in slot 0, and learns its device. Ends the program if that fails. */
void chaos_crew_open(chaos_crew_t *crew, const bench_options_t *options);

/* Starts workers in those of these slots that are empty. They are busy until they are ready. */
void chaos_crew_hire(chaos_crew_t *crew, unsigned slots);

void chaos_crew_order(chaos_crew_t *crew, unsigned slots, const chaos_order_t *order);

/*
 * Waits until each of these has reported, died or frozen; or with `any`, until one has. Returns
 * false, and says why, once a worker has crashed or is stuck.
 */
bool chaos_crew_await(chaos_crew_t *crew, unsigned slots, bool any);

/* Gives an order that needs no round, and waits for the reports. */
bool chaos_crew_ask(chaos_crew_t *crew, unsigned slots, chaos_task_t task);

/* Gives the round an id from this worker. */
bool chaos_crew_make_id(chaos_crew_t *crew, int slot, chaos_round_t *round);

void chaos_crew_thaw(chaos_crew_t *crew, unsigned slots);

/* These return when the processes are gone. Dismissed workers must end by themselves, and well. */
void chaos_crew_kill(chaos_crew_t *crew, unsigned slots);
bool chaos_crew_dismiss(chaos_crew_t *crew, unsigned slots);

unsigned chaos_slots_of(const chaos_group_t *group);

#endif
