/* For protocols of your own on mapped memory. Include <ccomm/device.h>. */
#include <ccomm/device.h> /* Ahead of the guard, so that this header alone brings the bodies. */

#ifndef CCOMM_DEVICE_RAW_H
#define CCOMM_DEVICE_RAW_H

#include <ccomm/device/team.h>

typedef struct ccomm_words {
    uint64_t first;
    uint64_t second;
} ccomm_words_t;

/**
 * Copies the team's slice between two addresses, as a put on a memory channel does, but with no
 * check. The ranges must not overlap. It does not synchronise.
 */
CCOMM_INLINE void ccomm_copy(ccomm_team_t team, void *to, const void *from, uint64_t bytes);

/*
 * Two words at a multiple of 16, in GPU or pinned memory. Each word is atomic at system scope and
 * orders nothing, and the two may land apart. To wait for one, use ccomm_wait_until().
 */
CCOMM_INLINE ccomm_words_t ccomm_load_words(const uint64_t *words);
CCOMM_INLINE void ccomm_store_words(uint64_t *words, uint64_t first, uint64_t second);

/** What a protocol uses a channel for. */
typedef enum ccomm_call {
    CCOMM_CALL_NONE = 0,
    CCOMM_CALL_BARRIER = 1,
    CCOMM_CALL_ALL_REDUCE = 2,
    CCOMM_CALL_REDUCE_SCATTER = 3,
    CCOMM_CALL_REDUCE = 4,
    CCOMM_CALL_ALL_GATHER = 5,
    CCOMM_CALL_ALL_TO_ALL = 6,
    CCOMM_CALL_BROADCAST = 7,
    CCOMM_CALL_GATHER = 8,
    CCOMM_CALL_SCATTER = 9,
    CCOMM_CALL_ALL_TO_ALL_V = 10,
    CCOMM_CALL_RECEIVE = 11, /**< On a pipe's stream, where it does not apply to sends. */
} ccomm_call_t;

/**
 * Names the call that the channel's waits serve from now on. If one fails, the error gives that
 * call and its size, in place of the protocol's counts and flags. The waiting thread calls it.
 */
CCOMM_INLINE void ccomm_name_call(ccomm_channel_t channel, ccomm_call_t call, uint64_t bytes);

/*
 * Any thread may refuse a call of its own protocol. Each poisons the channel, becomes the
 * communicator's error if it is the first, and returns its status.
 */

/** CCOMM_ERR_RANGE: a count does not fit the room that was made for it. */
CCOMM_INLINE ccomm_status_t ccomm_refuse_count(ccomm_channel_t channel, uint64_t count,
                                               uint64_t capacity);

/** CCOMM_ERR_INVALID: an earlier call has not finished with the channel. */
CCOMM_INLINE ccomm_status_t ccomm_refuse_overlap(ccomm_channel_t channel);

/** CCOMM_ERR_MISMATCH: the host made a plan of another version than the kernel's. */
CCOMM_INLINE ccomm_status_t ccomm_refuse_plan(ccomm_channel_t channel, uint32_t version);

#endif
