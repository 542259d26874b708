/* Two nodes with their regions, and a record of what each region should hold. */
#ifndef TESTS_TCP_PAIR_H
#define TESTS_TCP_PAIR_H

#include "bootstrap/ranks.h"
#include "tcp/node.h"

#define REGION_BYTES ((size_t)8 << 20)

#define TEST(name) cmocka_unit_test_setup_teardown(name, open_nodes, close_nodes)

/* Steps every node until the condition holds. */
#define UNTIL(condition) for (uint64_t deadline = soon(); !(condition); step_before(deadline))

enum {
    NODES = 2,
    GPU = 0, /* Indexes of each node's regions. On the CPU both are host memory. */
    HOST = 1,
    KINDS = 2,
};

/* One end of a connection, and its view of the other's regions. */
typedef struct end {
    cc_endpoint_t *endpoint;
    cc_link_queue_t *queue;
    cc_region_t *mine;
    cc_region_t theirs[KINDS];
} end_t;

typedef struct backlog {
    cc_link_queue_t *queue;
    cc_transfer_t *next;
    size_t count;
} backlog_t;

extern const cc_link_ops_t *const tcp;
extern ccomm_device_kind_t device_kind;
extern node_t nodes[NODES];
extern rank_t *ranks; /* The nodes' bootstraps, if they were started. */
extern end_t ends[NODES];
extern unsigned char expected[NODES][KINDS][REGION_BYTES];
extern unsigned char seen[REGION_BYTES];

uint64_t soon(void);
void step_before(uint64_t deadline);
int open_nodes(void **state);
void close_end(end_t *end);
int close_nodes(void **state);
bool holds_expected(int node, int kind, size_t offset, size_t bytes);
void check_all_memory(void);

/* Starts `ranks`, which listen at the numeric address `host`. */
void start_ranks(const char *host);

/* Connects the nodes over TCP at `host`, or with null as standbys over a socket pair. */
void connect_at(const char *host);
void connect_on_loopback(void);

/* Keeps the offsets equal at both ends, and notes the result in `expected`. */
cc_transfer_t plan(int node, cc_operation_t operation, int local, int remote, size_t offset,
                   size_t bytes);

/* Tells whether all of it has been accepted. */
bool post_some(backlog_t *backlog);

void post(cc_link_queue_t *queue, cc_transfer_t *transfers, size_t count);
ccomm_status_t flush(cc_link_queue_t *queue);
void carry(cc_link_queue_t *queue, cc_transfer_t transfer);
void exchange_at_random(void);

#endif
