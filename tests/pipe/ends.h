/* The suite's fixture: a rank's ends of the pipes around a ring, and traffic through them. */
#ifndef TESTS_PIPE_ENDS_H
#define TESTS_PIPE_ENDS_H

#include "pipe/traffic.h"
#include "support/launch.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

extern const rank_test_t stream_tests[];
extern const rank_test_t failure_tests[];
extern const rank_test_t cursor_tests[];
extern const rank_test_t bulk_tests[];

typedef struct crew {
    const char *name;
    team_kind_t team;
    uint32_t threads;
    uint32_t cpu_threads;
} crew_t;

extern const crew_t whole_block;

typedef struct ends {
    rank_t *rank;
    ccomm_pipe_set_t *set; /* To the next rank. Between two ranks it serves both ways. */
    ccomm_memory_t *memory;
    traffic_t traffic; /* One round of no calls. */
    uint32_t blocks;
} ends_t;

/* `capacity` is of the pipe to the next rank, and `inward_capacity` of that from the previous. */
ends_t ends_open_ring(rank_t *rank, size_t capacity, size_t inward_capacity, int streams);
ends_t ends_open(rank_t *rank, size_t capacity, int streams);

launch_t *ends_start(const ends_t *ends, const crew_t *crew);
void ends_run(const ends_t *ends, const crew_t *crew);

/* Runs the calls by a whole block: RUN(&ends, {CALL_SEND, .bytes = 8}, {CALL_FLUSH}) */
#define RUN(ends, ...) (SET_CALLS(ends, __VA_ARGS__), ends_run(ends, &whole_block))
#define SET_CALLS(ends, ...) ends_set_calls(ends, (const call_t[MAX_CALLS]){__VA_ARGS__})
void ends_set_calls(ends_t *ends, const call_t *calls);

uint64_t ends_rounds_done(const ends_t *ends);

#endif
