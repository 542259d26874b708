/* The benchmarks that start and end rank processes as they go. Each gives an exit status. */
#ifndef BENCH_CHAOS_COMMANDS_H
#define BENCH_CHAOS_COMMANDS_H

#include "program/options.h"

int bench_chaos(const bench_options_t *options);
int bench_recovery(const bench_options_t *options);

#endif
