/* A thread that kills, freezes or aborts its own process, at a set time into a phase. */
#ifndef BENCH_CHAOS_SABOTEUR_H
#define BENCH_CHAOS_SABOTEUR_H

#include <pthread.h>

#include "chaos/orders.h"

typedef struct chaos_saboteur {
    pthread_mutex_t lock;
    pthread_t thread;
    const chaos_round_t *round; /* Null until it is armed. */
    chaos_trace_t *trace;
    ccomm_comm_t *target;
    bool aborted;
} chaos_saboteur_t;

void chaos_saboteur_init(chaos_saboteur_t *saboteur, chaos_trace_t *trace);

/* Starts the round's delay. */
void chaos_saboteur_arm(chaos_saboteur_t *saboteur, const chaos_round_t *round);

/* Names the communicator to abort, even if that time has passed. */
void chaos_saboteur_aim(chaos_saboteur_t *saboteur, ccomm_comm_t *comm);

/* Waits until it has struck, if it was armed. */
void chaos_saboteur_finish(chaos_saboteur_t *saboteur);

#endif
