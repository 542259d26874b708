/*
 * What the host and the kernels of MoE dispatch and combine share.
 *
 * A rank has an inbox for each source: two areas for tokens, which steps take in turn, and one for
 * answers. A mapped source writes straight into it. A source on a port writes into an outbox of the
 * same layout, and puts that. It then sets a word of the channel's mailbox to the step's number.
 *
 * No credits are needed. A rank sends step n + 2 only after it has received its peer's
 * step n + 1, which the peer sent after it had read step n. Likewise the answers of step n + 1
 * follow the peer's tokens of that step, and so its reading of the earlier answers. A wait that
 * fails breaks this chain, so from then on nothing is written for that peer.
 */
#ifndef CC_COLLECTIVES_MOE_LAYOUT_H
#define CC_COLLECTIVES_MOE_LAYOUT_H

#include <ccomm/collectives/moe.h>

enum {
    CC_MOE_PROTOCOL_VERSION = 1,
    CC_MOE_THREADS = 1024,
};

/* Each half is a kernel. A step runs them in this order, and may leave out the last two. */
typedef enum cc_moe_half {
    CC_MOE_SEND_TOKENS,
    CC_MOE_RECEIVE_TOKENS,
    CC_MOE_SEND_ANSWERS,
    CC_MOE_RECEIVE_ANSWERS,
    CC_MOE_HALVES,
} cc_moe_half_t;

/*
 * An area for tokens starts with a count for each local expert, their total, and the layer. Then
 * come that many assignments, and then the messages. A token is one message however many of the
 * rank's experts it has chosen. The answer to assignment i goes into row i of the area for answers.
 */
typedef struct __attribute__((aligned(8))) cc_moe_assignment {
    uint16_t message;
    uint16_t expert; /* Among the destination's. */
    uint16_t place;  /* Among the source's tokens for that expert. */
    uint16_t token;
} cc_moe_assignment_t;

/* Where one of this rank's choices went. */
typedef struct __attribute__((aligned(4))) cc_moe_route {
    uint16_t rank; /* Or one of the two codes below. */
    uint16_t assignment;
} cc_moe_route_t;

enum {
    CC_MOE_NO_EXPERT = 0x7ffe,
    CC_MOE_BAD_EXPERT = 0x7fff,
};

/* An answer that this rank owes. */
typedef struct __attribute__((aligned(8))) cc_moe_reply {
    uint32_t row; /* Among those of all local experts. CCOMM_NOWHERE if the expert was full. */
    cc_moe_route_t route;
} cc_moe_reply_t;

typedef enum cc_moe_standing {
    CC_MOE_PRESENT,
    CC_MOE_MISSING,
    CC_MOE_EXCLUDED,
} cc_moe_standing_t;

typedef struct cc_moe_peer {
    const char *inbox;
    char *outbox;           /* On a memory channel, the peer's inbox. */
    uint64_t inbox_offset;  /* On a port, where this rank's inbox lies in the peer's region. */
    uint64_t bytes_to_send; /* Of the area that the next sending half puts. */
    uint64_t overflow_step; /* The latest in which one of its tokens found its expert full. */
    uint64_t standing;      /* A cc_moe_standing_t. */
} cc_moe_peer_t;

/* It is kept on the device, so that graphs and eager calls can follow each other. */
typedef struct cc_moe_state {
    uint64_t step; /* The number of the latest dispatch, from 1. */
    uint64_t arrivals;
    uint64_t failed_step; /* The latest whose dispatch failed. */
    uint32_t next_half;   /* CC_MOE_HALVES once a half has been called out of turn. */
    uint32_t tokens;
    uint32_t layer;
    uint32_t replies;
} cc_moe_state_t;

/*
 * Kernels report errors in pinned memory: a word for each cause, and then one for each rank, which
 * holds the status of a failed wait for it. An error is a whole word, so that blocks need no lock.
 */
typedef enum cc_moe_cause {
    CC_MOE_OUT_OF_ORDER,    /* The half that was due, and the one that ran. */
    CC_MOE_OTHER_LAYER,     /* The rank, and its layer. */
    CC_MOE_OTHER_COUNT,     /* The dispatch's tokens, and the combine's. */
    CC_MOE_UNKNOWN_EXPERT,  /* The choice, and its index clamped to 32 bits. */
    CC_MOE_REPEATED_EXPERT, /* The same. */
    CC_MOE_OVERFLOW,        /* The local expert, and its count. */
    CC_MOE_PEER_OVERFLOWED, /* The rank. */
    CC_MOE_PEER_FAILED,     /* The rank. */
    CC_MOE_CAUSES,
} cc_moe_cause_t;

/* An error's word has this bit, its first number in the rest of the high half, and its second. */
#define CC_MOE_IS_ERROR ((uint64_t)1 << 63)

/* The argument of the kernels. */
typedef struct cc_moe_launch {
    ccomm_peers_t peers; /* Its regions are those that ports use. */
    cc_moe_state_t *state;
    cc_moe_peer_t *table;
    cc_moe_route_t *routes;
    cc_moe_reply_t *replies;
    uint64_t *errors;

    uint32_t blocks;
    uint32_t experts;
    uint32_t local_experts;
    uint32_t top_k;
    uint32_t max_tokens;
    uint32_t capacity;
    ccomm_type_t type;
    uint32_t row_bytes;
    uint32_t scale_count; /* In a token. 0 without fp8. */
    uint32_t message_bytes;
    uint32_t assignments_offset; /* These two are within an area for tokens. */
    uint32_t messages_offset;
    uint64_t token_area_bytes;

    /* The rest is the call's. */
    cc_moe_half_t first_half;
    cc_moe_half_t last_half;
    uint32_t tokens;
    uint32_t layer;
    bool has_wide_indices;
    bool transposes_scales;
    const char *input;
    const void *indices;
    const float *weights;
    char *output;
    float *scales;
    int32_t *counts;
    int32_t *origins;
} cc_moe_launch_t;

#endif
