/*
 * A script is a list of device calls, each with the status that it must give. One kernel runs them
 * all, so tests are plain C, and the force-inlined device API is compiled once.
 */
#ifndef TESTS_CHANNELS_SCRIPT_H
#define TESTS_CHANNELS_SCRIPT_H

#include "support/kernel.h"

CCOMM_BEGIN_DECLS

typedef enum op {
    /* These come in several forms. */
    OP_PUT,
    OP_GET,
    OP_PUT_SIGNAL,
    OP_PUT_VALUE,
    OP_PUT_VALUE_RELAXED,
    OP_SIGNAL,
    OP_SIGNAL_RELAXED,
    OP_FLUSH,

    OP_PUT_MAILBOX, /* To word `bytes`, by the team's first member. */
    OP_WAIT,
    OP_WAIT_RELAXED,
    OP_WAIT_UNTIL, /* For the word at `local`. */
    OP_TRY_WAIT,   /* For `value` nanoseconds. */
    OP_POLL,
    OP_POLL_LOOP,   /* Until the result is not CCOMM_PENDING. */
    OP_BATCH_BEGIN, /* For `value` requests. A team's first member runs its batches. */
    OP_BATCH_END,
    OP_SEND,
    OP_RECEIVE,
    OP_SEND_WORDS, /* These two touch `value` words too many. */
    OP_RECEIVE_WORDS,
    OP_FLUSH_PACKETS,
    OP_CLOSE_CURSOR,
    OP_BLOCKS_SYNC,
    OP_TEAM_SYNC,
    OP_AGREE, /* The last member brings status `value`, and the others bring lower ones. */

    OP_FILL,   /* Writes pattern `value` at `local`, and does not synchronise. */
    OP_VERIFY, /* Finds it there. */
    OP_DELAY,  /* Holds the team's last warp for `value` nanoseconds. */
} op_t;

typedef enum form {
    FORM_ANY_KIND,
    FORM_MEMORY,
    FORM_PORT,
    FORM_BATCH,
} form_t;

/* The round's number is added to patterns, and to values that are put or awaited. */
typedef struct step {
    ccomm_ref_t remote;
    ccomm_ref_t local;
    uint64_t bytes;
    uint64_t value;
    op_t op;
    form_t form;
    ccomm_status_t expect;
    ccomm_compare_t compare;
    uint32_t channel;      /* Within the script's set. */
    uint32_t team_stride;  /* Moves both refs for each team. */
    uint32_t round_stride; /* Moves both refs for each round. */
    uint32_t pieces;       /* Makes a batch's put strided: `value` apart there, `bytes` here. */
    bool whole;            /* Each team takes all the bytes, not its slice. */
    bool first_team_only;
    bool bypasses_cursor;
    bool repeats_value; /* The pattern is `value` itself, over and over. */
} step_t;

typedef enum team_kind {
    TEAM_BLOCK,
    TEAM_THREAD,
    TEAM_WARP,
    TEAM_WARP_PAIR,
} team_kind_t;

enum {
    SCRIPT_MAX_STEPS = 2000
};

/* Every team runs every step, as one slice, and by default on the channel of its own number. */
typedef struct script {
    ccomm_channel_t channel;
    ccomm_packets_t packets;
    ccomm_blocks_t blocks;
    uint64_t *next_round; /* If set, a word for each team that numbers rounds across launches. */
    uint64_t rounds;
    uint64_t size_seed;       /* If set, each round takes a random part of each step's bytes. */
    ccomm_status_t ends_with; /* If set, some step must give this, which ends the script. */
    team_kind_t team;
    uint32_t slice_shift; /* Added to each team's slice. */
    bool shares_channel;
    bool by_cursor; /* Each team keeps a cursor for its packets, which only a step closes. */
    uint32_t count;
    step_t steps[SCRIPT_MAX_STEPS];
} script_t;

extern const kernel_t script_kernel;

CCOMM_END_DECLS

/* The finaliser of SplitMix64. */
CCOMM_INLINE uint64_t scramble(uint64_t bits)
{
    bits += 0x9e3779b97f4a7c15u;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9u;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebu;
    return bits ^ bits >> 31;
}

CCOMM_INLINE unsigned char pattern_byte(uint64_t pattern, uint64_t index)
{
    return (unsigned char)scramble(pattern * 0x100000001b3u + index);
}

CCOMM_INLINE uint32_t teams_per_block(team_kind_t team, uint32_t threads)
{
    uint32_t size = team == TEAM_THREAD ? 1 : team == TEAM_WARP ? 32 : 64;
    return team == TEAM_BLOCK ? 1 : (threads + size - 1) / size;
}

#endif
