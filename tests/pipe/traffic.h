/* What the pipe suite's kernel does: rounds of calls, whose data it makes up and checks. */
#ifndef TESTS_PIPE_TRAFFIC_H
#define TESTS_PIPE_TRAFFIC_H

#include "support/kernel.h"

CCOMM_BEGIN_DECLS

enum {
    MAX_CALLS = 4,
    MAX_STREAMS = 4,
    MAX_MESSAGE_BYTES = 96 << 10,
    /* A message's buffer, with its misalignment and guard bytes. Each stream has two. */
    BUFFER_BYTES = MAX_MESSAGE_BYTES + 256,
};

typedef enum call_kind {
    CALL_NOTHING,
    CALL_SEND,
    CALL_RECEIVE,
    CALL_SENDRECV,
    CALL_WRITE,   /* Sends from registers. */
    CALL_READ,    /* Receives into registers. */
    CALL_FORWARD, /* Receives into registers, and sends that on with every bit flipped. */
    CALL_FLUSH,
    CALL_CLOSE_CURSOR,
} call_kind_t;

typedef enum payload {
    PAYLOAD_RANDOM,
    PAYLOAD_ZEROS,
    PAYLOAD_ONES,
    PAYLOAD_TOP_BITS, /* Negative zeros, which are also bare lap bits. */
    PAYLOAD_NANS,     /* All bits but those. */
    PAYLOAD_KINDS,
} payload_t;

typedef enum team_kind {
    TEAM_BLOCK,
    TEAM_WARP,       /* The block's first. */
    TEAM_LATE_WARPS, /* All but the block's first. */
    TEAM_THREAD,
} team_kind_t;

typedef struct call {
    call_kind_t kind;
    uint64_t bytes;         /* With `random_sizes`, the most. */
    uint64_t receive_bytes; /* Of CALL_SENDRECV, where `bytes` are sent. */
    uint32_t flips;         /* How often the received message was forwarded. */
    uint32_t piece_bytes;   /* Sends or receives pieces of this size, as messages of their own. */
    ccomm_status_t expect;
    bool bypasses_cursor;
    bool null_data;
    bool skips_a_step;
    bool bad_depth;
} call_t;

typedef struct traffic {
    ccomm_pipe_t to;
    ccomm_pipe_t from;
    unsigned char *buffers;
    uint64_t *next_round; /* One for each block, so that a replay goes on with new data. */
    uint64_t seed;
    uint64_t rounds;
    team_kind_t team;
    payload_t payload;
    uint32_t first_stream;
    bool sliced; /* Otherwise each block has messages of its own. */
    bool random_sizes;
    bool misaligned;
    bool by_cursor;      /* Each team keeps a cursor on `to`, which only a call closes. */
    bool block_per_call; /* Block n makes call n alone, and all use one stream. */
    ccomm_status_t ends_with;
    call_t calls[MAX_CALLS];
} traffic_t;

extern const kernel_t traffic_kernel;

CCOMM_END_DECLS

#endif
