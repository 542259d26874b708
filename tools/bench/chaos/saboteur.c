#include "chaos/saboteur.h"

#include <signal.h>

#include "harness/host.h"

void chaos_saboteur_init(chaos_saboteur_t *saboteur, chaos_trace_t *trace)
{
    *saboteur = (chaos_saboteur_t){.trace = trace};
    pthread_mutex_init(&saboteur->lock, NULL);
}

static void *strike(void *argument)
{
    chaos_saboteur_t *saboteur = argument;
    bench_sleep(saboteur->round->fault_delay);
    bench_store_release(&saboteur->trace->struck_at, bench_now());
    if (saboteur->round->fault != CHAOS_ABORT) {
        raise(saboteur->round->fault == CHAOS_KILL ? SIGKILL : SIGSTOP);
        return NULL;
    }
    pthread_mutex_lock(&saboteur->lock);
    saboteur->aborted = true;
    if (saboteur->target)
        ccomm_comm_abort(saboteur->target);
    pthread_mutex_unlock(&saboteur->lock);
    return NULL;
}

void chaos_saboteur_arm(chaos_saboteur_t *saboteur, const chaos_round_t *round)
{
    saboteur->round = round;
    saboteur->thread = bench_start_thread(strike, saboteur);
}

void chaos_saboteur_aim(chaos_saboteur_t *saboteur, ccomm_comm_t *comm)
{
    pthread_mutex_lock(&saboteur->lock);
    saboteur->target = comm;
    if (saboteur->aborted)
        ccomm_comm_abort(comm);
    pthread_mutex_unlock(&saboteur->lock);
}

void chaos_saboteur_finish(chaos_saboteur_t *saboteur)
{
    if (saboteur->round)
        pthread_join(saboteur->thread, NULL);
    pthread_mutex_destroy(&saboteur->lock);
}
