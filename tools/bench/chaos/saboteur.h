/* A thread that kills, freezes or aborts its own process, at a set time into a phase. */
#ifndef BENCH_CHAOS_SABOTEUR_H
#define BENCH_CHAOS_SABOTEUR_H

#include <pthread.h>

#include "chaos/orders.h"

typedef struct fault_injector {
    pthread_mutex_t lock;
    pthread_t thread;
    const chaos_round_t *round; /* Null until it is armed. */
    chaos_progress_t *progress;
    ccomm_comm_t *target;
    bool aborted;
} fault_injector_t;

void injector_init(fault_injector_t *injector, chaos_progress_t *progress);

/* Starts the round's delay. */
void injector_start(fault_injector_t *injector, const chaos_round_t *round);

/* Names the communicator to abort, even if that time has passed. */
void injector_set_comm(fault_injector_t *injector, ccomm_comm_t *comm);

/* Waits until it has struck, if it was armed. */
void injector_finish(fault_injector_t *injector);

#endif
