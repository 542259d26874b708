/* What the tests of exit, fork and unreceived messages share. Their ranks are processes. */
#ifndef TESTS_CORE_LEAVING_H
#define TESTS_CORE_LEAVING_H

#include <ccomm/device.h>

#include <sys/types.h>

#include "support/ranks.h"

#define LEAVING_TEST(function, suffix, settings, count) \
    {.name = #function suffix,                          \
     .body = (function),                                \
     .ranks = (count),                                  \
     .environment = (settings),                         \
     .flags = RANKS_ONLY_PROCESSES | RANKS_ONLY_CPU}

#define ON_BOTH_SOCKETS(function, count)          \
    LEAVING_TEST(function, "/unix", NULL, count), \
        LEAVING_TEST(function, "/tcp", "CCOMM_RANKS_PER_NODE=1", count)

/* For tests that move hundreds of MiB, which ThreadSanitizer does slowly. */
#ifdef __SANITIZE_THREAD__
#define HEAVY_TEST(function, count) LEAVING_TEST(function, "/tcp", "CCOMM_RANKS_PER_NODE=1", count)
#else
#define HEAVY_TEST(function, count) ON_BOTH_SOCKETS(function, count)
#endif

/* A region at each end, and one channel between two ranks. */
typedef struct connection {
    ccomm_memory_t *mine;
    ccomm_memory_t *theirs;
    ccomm_channel_set_t *set;
    ccomm_ref_t local;
    ccomm_ref_t remote;
    ccomm_channel_t channel;
} connection_t;

enum {
    REGION_BYTES = 4 << 20
};

connection_t connect_to(ccomm_comm_t *comm, int peer, ccomm_channel_kind_t kind);

/* All ranks call it. It returns once that rank's process has stopped, and gives its id. */
pid_t freeze_rank(rank_t *rank, int frozen);

extern const rank_test_t exit_tests[];
extern const rank_test_t fork_tests[];
extern const rank_test_t unreceived_tests[];

#endif
