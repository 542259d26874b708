/* What the tests of split and shrink share. */
#ifndef TESTS_GROUPS_FAMILY_H
#define TESTS_GROUPS_FAMILY_H

#include "support/ranks.h"

#define MILLISECONDS(count) ((uint64_t)(count) * 1000000)

/* An array and its length, as two arguments. */
#define LIST(...) (const int[]){__VA_ARGS__}, (int)(sizeof((int[]){__VA_ARGS__}) / sizeof(int))

extern const rank_test_t split_tests[];
extern const rank_test_t shrink_tests[];
extern const rank_test_t rebuild_tests[];

/* Checks, by an all-gather, that the communicator holds just these first ranks, in this order. */
void check_members(const rank_t *rank, ccomm_comm_t *comm, const int *members, int count);

/* The ranks that are lost in these ways, as bits. */
unsigned lost_ranks(ccomm_comm_t *comm, unsigned losses);

/* Tests until the result is not CCOMM_PENDING. */
ccomm_status_t finish(ccomm_comm_t *comm);

ccomm_child_config_t with_deadline(uint64_t setup_timeout_ns);

/* Gives each rank a new `comm`, with pretend nodes of this size. */
void connect_in_nodes(rank_t *rank, int ranks_per_node);

#endif
