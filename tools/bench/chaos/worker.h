/* A rank process. It keeps one context and one buffer through any number of groups. */
#ifndef BENCH_CHAOS_WORKER_H
#define BENCH_CHAOS_WORKER_H

#include "chaos/orders.h"
#include "program/options.h"

/* Serves the orders that come on the socket, until the one to quit. */
void chaos_work(const bench_options_t *options, int slot, int socket, chaos_progress_t *progress);

/* The slot's rank in the group, or -1. */
int chaos_rank_in(const chaos_group_t *group, int slot);

#endif
