/* The benchmarks' checked traffic, with no timing. Wrong bytes are added to the rank's count. */
#ifndef BENCH_BENCHMARKS_CHECKED_H
#define BENCH_BENCHMARKS_CHECKED_H

#include <ccomm/collectives.h>

#include "harness/fixture.h"

/* Each is a BENCH_CHECKED_PING_PONG. */
extern const bench_kernel_t *const bench_checked_put;
extern const bench_kernel_t *const bench_checked_get;
extern const bench_kernel_t *const bench_checked_port_put;
extern const bench_kernel_t *const bench_checked_packets;
extern const bench_kernel_t *const bench_checked_pipe;

/* The host puts the pieces of the fixture's layout, as one list of pages. */
void bench_check_host_put(const bench_fixture_t *fixture, bool on_stream);

/* Makes a few calls on new buffers. A null `coll` stands for a new one, which registers them. */
void bench_check_collective(bench_rank_t *rank, ccomm_coll_t *coll, ccomm_collective_t collective,
                            uint64_t bytes);

#endif
