#include "chaos/saboteur.h"

#include <signal.h>

#include "harness/host.h"

void injector_init(fault_injector_t *injector, chaos_progress_t *progress)
{
    *injector = (fault_injector_t){.progress = progress};
    pthread_mutex_init(&injector->lock, NULL);
}

static void *inject(void *argument)
{
    fault_injector_t *injector = argument;
    bench_sleep(injector->round->fault_delay);
    bench_store_release(&injector->progress->injected_at, bench_now());
    if (injector->round->fault != CHAOS_ABORT) {
        raise(injector->round->fault == CHAOS_KILL ? SIGKILL : SIGSTOP);
        return NULL;
    }
    pthread_mutex_lock(&injector->lock);
    injector->aborted = true;
    if (injector->target)
        ccomm_comm_abort(injector->target);
    pthread_mutex_unlock(&injector->lock);
    return NULL;
}

void injector_start(fault_injector_t *injector, const chaos_round_t *round)
{
    injector->round = round;
    injector->thread = bench_start_thread(inject, injector);
}

void injector_set_comm(fault_injector_t *injector, ccomm_comm_t *comm)
{
    pthread_mutex_lock(&injector->lock);
    injector->target = comm;
    if (injector->aborted)
        ccomm_comm_abort(comm);
    pthread_mutex_unlock(&injector->lock);
}

void injector_finish(fault_injector_t *injector)
{
    if (injector->round)
        pthread_join(injector->thread, NULL);
    pthread_mutex_destroy(&injector->lock);
}
