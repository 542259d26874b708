/* The suite's fixture: channels to one peer, a region at each end, and scripts that use them. */
#ifndef TESTS_CHANNELS_PAIR_H
#define TESTS_CHANNELS_PAIR_H

#include "channels/script.h"
#include "support/launch.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define MILLISECONDS(count) ((count) * (uint64_t)1000000)

/* A region has three zones: what is sent, where the peer's puts land, and where gets land. */
enum {
    ZONE_BYTES = 128 << 10,
    SOURCE = 0,
    INBOX = ZONE_BYTES,
    FETCHED = 2 * ZONE_BYTES,
    REGION_BYTES = 3 * ZONE_BYTES,
};

/* How a kernel's threads form teams. A CPU rank makes as many teams as a GPU would. */
typedef struct layout {
    const char *name;
    team_kind_t team;
    shape_t shape;
} layout_t;

extern const layout_t one_thread;
extern const layout_t one_block;
extern const layout_t three_blocks;
extern const layout_t *const every_layout[]; /* Ends with null. */

enum {
    MOST_TEAMS = 4
}; /* Of any of those. */

uint32_t layout_teams(const layout_t *layout);

typedef struct pair_options {
    int count; /* Channels, and slices of packets. */
    int ring_depth;
    int own_queue;
    ccomm_memory_kind_t region_kind; /* Always host memory between a GPU and a CPU. */
    ccomm_memory_kind_t signal_memory;
    ccomm_memory_kind_t buffer_memory;
    size_t packet_bytes;    /* Opens a packet buffer too. */
    ccomm_memory_t *region; /* Instead of a new one. */
    bool with_self;
    bool hurried; /* Returns without waiting for the other ranks. */
} pair_options_t;

typedef struct pair {
    rank_t *rank;
    int peer;
    ccomm_channel_set_t *set;
    ccomm_packet_buffer_t *buffer;
    ccomm_memory_t *mine;
    ccomm_memory_t *theirs;
    ccomm_channel_t channel;
    ccomm_packets_t packets;
    ccomm_ref_t local;
    ccomm_ref_t remote;
} pair_t;

/* Opens channels of the run's kind to rank->peer. Skips the test if that kind cannot reach it. */
pair_t pair_open(rank_t *rank, pair_options_t options);

/* The same over the caller's memory. Skips the test if the channel cannot reach the peer's. */
pair_t pair_open_registered(rank_t *rank, void *address, size_t bytes);

/* Closes the channels and both regions, in step with the peer, so that the memory can be freed. */
void pair_close(const pair_t *pair);

ccomm_memory_t *region_alloc(rank_t *rank, size_t bytes, ccomm_memory_kind_t kind);
ccomm_channel_info_t pair_info(const pair_t *pair, int channel);

static inline bool uses_packets(op_t op)
{
    return op >= OP_SEND && op <= OP_RECEIVE_WORDS;
}

/* What sets apart the patterns that a rank writes. */
static inline uint64_t pattern_of(int rank)
{
    return (uint64_t)(rank + 1) << 32;
}

/* An empty script of one round. Running or starting it frees it. */
script_t *script_new(const pair_t *pair);
step_t *script_add(script_t *script, step_t step);
void script_give_barrier(script_t *script, rank_t *rank, int teams);
launch_t *script_start(const pair_t *pair, const layout_t *layout, script_t *script);
void script_run(const pair_t *pair, const layout_t *layout, script_t *script);

/* ADD(script, OP_WAIT, .expect = CCOMM_ERR_TIMEOUT) */
#define ADD(script, ...) script_add(script, (step_t){.op = __VA_ARGS__})

/* Runs a single step. */
#define RUN(pair, layout, ...) step_run(pair, layout, (step_t){.op = __VA_ARGS__})
void step_run(const pair_t *pair, const layout_t *layout, step_t step);

/* These take offsets in the pair's regions. A fill is followed by a synchronisation. */
step_t *add_copy(script_t *script, const pair_t *pair, op_t op, uint64_t remote, uint64_t local,
                 uint64_t bytes);
step_t *add_local(script_t *script, const pair_t *pair, op_t op, uint64_t local, uint64_t bytes);
step_t *add_fill(script_t *script, const pair_t *pair, uint64_t local, uint64_t bytes);
step_t *add_verify(script_t *script, const pair_t *pair, uint64_t local, uint64_t bytes);

/* A flush, a signal and a wait: each end then knows that the other has finished the round. */
void add_handshake(script_t *script);

/* Both ends put fresh data, check what arrives, and shake hands. */
void add_exchange(script_t *script, const pair_t *pair, uint64_t bytes);

/* Both ends send fresh packets, and check what arrives. */
void add_packet_exchange(script_t *script, const pair_t *pair, uint64_t bytes);

/* Runs rounds of add_exchange(). */
void pair_exchange(const pair_t *pair, const layout_t *layout, unsigned rounds);

/* Every call that signals, waits or flushes fails with `status`, which the host sees too. */
void check_channel_poisoned(const pair_t *pair, ccomm_status_t status);

#endif
