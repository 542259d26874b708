/*
 * The memory and channels of one case. A flag's latency depends on where its address falls in the
 * GPU's cache, so there are several places, and the library and the floor visit each in turn.
 */
#ifndef BENCH_HARNESS_FIXTURE_H
#define BENCH_HARNESS_FIXTURE_H

#include "harness/case.h"

enum {
    BENCH_MAX_PLACEMENTS = 32
};

/* A region on each rank of the pair, divided among the places. */
typedef struct bench_region {
    ccomm_memory_t *mine;
    ccomm_memory_t *theirs;
    uint64_t stride;
} bench_region_t;

typedef struct bench_fixture {
    bench_rank_t *rank;
    const bench_case_t *spec;
    uint32_t placements;
    bench_region_t data;
    bench_region_t wire;
    ccomm_memory_t *report;
    ccomm_memory_t *pinned;
    ccomm_channel_set_t *channels;
    ccomm_packet_buffer_t *packets[BENCH_MAX_PLACEMENTS];
    ccomm_pipe_set_t *pipes; /* A stream for each place. */
    ccomm_link_t link;       /* CCOMM_LINK_AUTO for memory channels. */
    uint32_t messages;       /* How many the ping-pongs have sent. */
    bool on_host;            /* The CPU can reach the data and the flags. */
    int socket;              /* For the tcp link's floor, or -1. */
} bench_fixture_t;

/* Returns false on all ranks, with nothing open, if a pair cannot have memory channels. */
bool bench_fixture_open(bench_rank_t *rank, const bench_case_t *spec, bench_fixture_t *fixture);
void bench_fixture_close(bench_fixture_t *fixture);

/* A job with one place's handles and addresses. */
bench_job_t bench_fixture_job(const bench_fixture_t *fixture, uint32_t placement);

bench_service_t bench_fixture_service(const bench_fixture_t *fixture, uint32_t placement,
                                      const bench_job_t *job);

#endif
