/*
 * Runs each test's body once on every rank, as threads or as processes, on CPUs or on one GPU.
 *
 *     static void barrier_returns(rank_t *rank) { check_ok(ccomm_comm_barrier(rank->comm)); }
 *
 *     static const rank_test_t tests[] = {{RANK_TEST(barrier_returns), .ranks = 3}, {0}};
 *
 *     int main(int argc, char **argv)
 *     {
 *         return ranks_main(argc, argv, (const rank_test_t *[]){tests, NULL});
 *     }
 *
 * Ranks live in child processes, threads too, so a failure or a hang costs one test. The children
 * serve one test after another, because starting CUDA takes a second. Inside a body use the checks
 * of check.h, never CMocka's. Run a program with --help for its options.
 */
#ifndef TESTS_SUPPORT_RANKS_H
#define TESTS_SUPPORT_RANKS_H

#include <ccomm/ccomm.h>

#include "support/check.h"

enum {
    MAX_TEST_RANKS = 16
};

typedef struct rank {
    int index;
    int size;
    int peer; /* The next rank around the ring. */
    ccomm_device_kind_t device_kind;
    ccomm_channel_kind_t kind; /* This run's, out of the test's `kinds`. */
    bool on_gpu;
    bool mixed;       /* Rank 0 is on the GPU, and the others are on the CPU. */
    bool own_process; /* Otherwise all ranks are threads of one. */
    uint64_t seed;    /* The same on every rank. */

    /* Destroyed once every body has returned. A body that destroys one must set it to null. */
    ccomm_context_t *context;
    ccomm_comm_t *comm;
} rank_t;

enum rank_test_flag {
    RANKS_NO_COMM = 1 << 0,    /* The body starts with a context alone. */
    RANKS_NO_CONTEXT = 1 << 1, /* The body starts with neither. */
    RANKS_FRESH = 1 << 2,      /* New processes, which must then leave exit() with status 0. */

    /* In any other mode, the test reports itself skipped. */
    RANKS_ONLY_THREADS = 1 << 3,
    RANKS_ONLY_PROCESSES = 1 << 4,
    RANKS_ONLY_CPU = 1 << 5,
    RANKS_ONLY_GPU = 1 << 6,
};

#define BOTH_KINDS (CCOMM_CHANNEL_MEMORY | CCOMM_CHANNEL_PORT)

typedef struct rank_test {
    const char *name; /* Null ends a list. */
    void (*body)(rank_t *rank);
    int ranks;      /* 2 by default. */
    unsigned flags; /* Of enum rank_test_flag. */
    unsigned
        kinds; /* Runs it once for each of these channel kinds, as name/memory and name/port. */
    const char *environment; /* "NAME=value NAME=value", for this test alone. */
} rank_test_t;

#define RANK_TEST(function) .name = #function, .body = (function)

/* Runs the tests of a null-terminated array of lists, and gives the program's exit status. */
int ranks_main(int argc, char **argv, const rank_test_t *const *lists);

/* A barrier that does not use the library. Ranks that have returned or exited count as there. */
void ranks_meet(rank_t *rank);

/* Copies up to 256 bytes from rank `root` to the others, without the library. */
void ranks_broadcast(rank_t *rank, int root, void *data, size_t bytes);

/* A config by which all ranks meet at a new id. All must call it. Valid until the next call. */
ccomm_comm_config_t ranks_comm_config(rank_t *rank);

/* Gives every rank a new `comm`, and destroys any old one once all ranks have called it. */
void ranks_connect(rank_t *rank);

/* Scales a count of round trips by --scale, and down where processes take turns on the GPU. */
unsigned rank_rounds(const rank_t *rank, unsigned usual);

/* Leaves the body, and reports the test as skipped. Every rank must reach the same verdict. */
__attribute__((noreturn)) void rank_skip(rank_t *rank, const char *reason);

typedef enum rank_ending {
    RANK_EXITS,         /* By exit(0), with its handlers. */
    RANK_EXITS_AT_ONCE, /* By _exit(0). */
    RANK_IS_KILLED,     /* By SIGKILL. */
} rank_ending_t;

/* Ends this rank's process on purpose, destroying nothing. For RANKS_ONLY_PROCESSES. */
__attribute__((noreturn)) void rank_end(rank_t *rank, rank_ending_t ending);

/* Blocks until the process of a rank that calls rank_end() is gone. */
void rank_await_end(int index);

#endif
