/* What the harness's parent and its ranks share. Not for tests. */
#ifndef TESTS_SUPPORT_BOARD_H
#define TESTS_SUPPORT_BOARD_H

#include <semaphore.h>
#include <stdatomic.h>

#include "support/ranks.h"

typedef enum devices {
    DEVICES_CPU,
    DEVICES_GPU,
    DEVICES_MIXED,
} devices_t;

typedef struct options {
    devices_t devices;
    bool processes;
    unsigned scale_percent;
    unsigned patience_s; /* The deadline of waits that should succeed. */
    uint64_t seed;
} options_t;

/* One test's run. Its pointers hold in the children, since they predate every fork. */
typedef struct job {
    const rank_test_t *test;
    ccomm_channel_kind_t kind;
    int ranks;
    _Atomic(const char *) skip_reason;
    atomic_uint meetings[MAX_TEST_RANKS];
    atomic_bool done[MAX_TEST_RANKS];
    atomic_bool ending[MAX_TEST_RANKS];
    atomic_bool ended[MAX_TEST_RANKS];
    atomic_uint changes; /* Counts the stores to `done` and `ending`. The parent sleeps on it. */
    unsigned char message[256];
} job_t;

typedef struct board {
    options_t options;
    sem_t start[MAX_TEST_RANKS];
    job_t job; /* Without a test, it tells a child to exit. */
} board_t;

extern board_t *board;

/* In the parent. Those that return false have printed why, and have ended every child. */
void crew_prepare(const options_t *options);
bool crew_run(const rank_test_t *test, ccomm_channel_kind_t kind, const char **skip_reason);
bool crew_dismiss(void);

/* The CPU time that all children have used so far, including those that have ended. */
double crew_cpu_ms(void);

/* In a child, after it has set its `done` or its `ending`. */
void crew_wake_parent(void);

/* In a child: runs the board's job on ranks `first` to `first + count - 1`. */
void ranks_run_job(int first, int count);

#endif
