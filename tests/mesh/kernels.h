#ifndef TESTS_MESH_KERNELS_H
#define TESTS_MESH_KERNELS_H

#include "support/kernel.h"

CCOMM_BEGIN_DECLS

enum {
    SLOT_WORDS = 67,
    MOST_RANKS = 16,
};

/* For each block, in each of two rounds, a slot to send from and one to receive in for each rank.
 */
#define EXCHANGE_BYTES(ranks, blocks) (sizeof(uint64_t) * SLOT_WORDS * (ranks) * (blocks) * 4)

/* Every block sends every rank new words in each round, with only the barrier to order them. */
typedef struct exchange_args {
    ccomm_peers_t peers;
    uint32_t rounds;
    bool in_node;
    bool in_halves; /* By signal and wait instead of the barrier. */
} exchange_args_t;

/* Compares what the device knows of the ranks with what the host does. */
typedef struct facts_args {
    ccomm_peers_t peers;
    struct {
        uint32_t node;
        uint32_t local_rank;
        uint32_t local_size;
        uint32_t kind;
        uint64_t bytes;
    } ranks[MOST_RANKS];
} facts_args_t;

typedef enum probe {
    PROBE_CHANNEL,
    PROBE_REF,
    PROBE_PLACE,
    PROBE_NODE,
    PROBE_SYNC,
    PROBE_SIGNAL,
    PROBE_WAIT,
    PROBE_FLUSH,
    PROBE_WAIT_FOR_ONE,
} probe_t;

/* Makes one call, which must give `status`. */
typedef struct probe_args {
    ccomm_peers_t peers;
    probe_t probe;
    uint32_t rank;  /* Or a node. */
    uint32_t index; /* Or a local rank. */
    ccomm_status_t status;
} probe_args_t;

extern const kernel_t exchange_kernel;
extern const kernel_t facts_kernel;
extern const kernel_t probe_kernel;

CCOMM_END_DECLS

#endif
