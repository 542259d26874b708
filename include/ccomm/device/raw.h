/* Building blocks for protocols of your own. Include <ccomm/device.h>. */
#include <ccomm/device.h> /* Before the guard, so that this header also works on its own. */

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

/*
 * Each end of a channel has a mailbox: CCOMM_MAILBOX_WORDS words that start as 0, and that only the
 * peer writes. Unlike a region, a mailbox lasts until both ends have closed, so a protocol may
 * write to a peer that has finished.
 */

/** This end's mailbox, at a multiple of 16. Read it with ccomm_wait_until() or as words. */
CCOMM_INLINE const uint64_t *ccomm_mailbox(ccomm_channel_t channel);

/** The peer's mailbox on a memory channel, and null on a port. */
CCOMM_INLINE uint64_t *ccomm_peer_mailbox(ccomm_channel_t channel);

/** Sets a word of the peer's mailbox, ordered as ccomm_put_value() is. One thread calls it. */
CCOMM_INLINE ccomm_status_t ccomm_put_mailbox(ccomm_channel_t channel, uint32_t index,
                                              uint64_t value);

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
    CCOMM_CALL_SEND = 12,    /**< On a pipe's stream, where it applies only to sends. */
} ccomm_call_t;

/**
 * Names the call that the channel's waits serve from now on. If one fails, the error gives that
 * call and its size, in place of the protocol's counts and flags. The waiting thread calls it.
 */
CCOMM_INLINE void ccomm_name_call(ccomm_channel_t channel, ccomm_call_t call, uint64_t bytes);

/*
 * These serve waits of your own, which poll several things at once. One thread calls each of them.
 * After some fruitless polls, call ccomm_check_stall(). If it gives a reason to stop, poll once
 * more, since the peer may have sent before it left, and then call ccomm_fail_wait().
 */

/** Takes the next signal as ccomm_wait() does, or gives CCOMM_PENDING after some hundred polls. */
CCOMM_INLINE ccomm_status_t ccomm_wait_briefly(ccomm_channel_t channel);

/**
 * Gives the reason why a wait on the channel must end, or CCOMM_OK. `since` starts as 0, and keeps
 * the time of the first check. A CPU yields here.
 */
CCOMM_INLINE ccomm_status_t ccomm_check_stall(ccomm_channel_t channel, uint64_t *since);

/** Poisons the channel with `reason`, and records that as a failed wait in the named call. */
CCOMM_INLINE ccomm_status_t ccomm_fail_wait(ccomm_channel_t channel, ccomm_status_t reason,
                                            ccomm_call_t call, uint64_t bytes);

/** Whether this rank has aborted or destroyed the communicator. On a GPU it crosses PCIe. */
CCOMM_INLINE bool ccomm_is_aborted(ccomm_channel_t channel);

/*
 * These move a pipe's stream in parts of at most its capacity, for a team that serves several
 * streams and must block on none. Each part carries a label of 62 bits, in place of a message's
 * length.
 */

/** Whether a part of `bytes` can be sent without waiting for the peer. One thread calls it. */
CCOMM_INLINE bool ccomm_pipe_has_room(ccomm_pipe_t stream, uint32_t bytes);

/** Whether the next part has begun to arrive, and if so with which label. One thread calls it. */
CCOMM_INLINE bool ccomm_pipe_peek(ccomm_pipe_t stream, uint64_t *label);

/** Sends or receives one part, as ccomm_pipe_send() and ccomm_pipe_receive() do a message. */
CCOMM_INLINE ccomm_status_t ccomm_pipe_move_part(ccomm_team_t team, ccomm_pipe_t stream, void *data,
                                                 uint32_t bytes, uint64_t label, bool sends);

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

/** CCOMM_ERR_MISMATCH: a receive of `bytes` has met a send of `sent_bytes`. */
CCOMM_INLINE ccomm_status_t ccomm_refuse_length(ccomm_channel_t channel, uint64_t bytes,
                                                uint64_t sent_bytes);

/** Where each fact about a collective call lies in the 32 bits that describe it. */
enum ccomm_call_field {
    /** 16 bits. An all-to-all-v has a digest of its row's size, and a norm its row's size over 16.
     */
    CCOMM_CALL_ROOT_SHIFT = 0,
    CCOMM_CALL_COLLECTIVE_SHIFT = 16, /**< 4 bits of ccomm_collective_t. */
    CCOMM_CALL_TYPE_SHIFT = 20,       /**< 4 bits of ccomm_type_t. */
    CCOMM_CALL_OP_SHIFT = 24,         /**< 3 bits of ccomm_op_t. */
    CCOMM_CALL_ALGORITHM_SHIFT = 27,  /**< 3 bits of ccomm_algorithm_t. */
    CCOMM_CALL_PLANNED_SHIFT = 30,    /**< Set if a kernel of the user's performs it. */
};

/** CCOMM_ERR_MISMATCH: the peer is in another collective call. The error shows both. */
CCOMM_INLINE ccomm_status_t ccomm_refuse_call(ccomm_channel_t channel, uint32_t call,
                                              uint64_t bytes, uint32_t peers_call,
                                              uint64_t peers_bytes);

/** CCOMM_ERR_MISMATCH: one of the two ranks has left out a call that the other makes. */
CCOMM_INLINE ccomm_status_t ccomm_refuse_skipped(ccomm_channel_t channel);

/**
 * The peer has reported that it failed with `status`. Gives CCOMM_ERR_MISMATCH if that was its
 * status, and otherwise CCOMM_ERR_PEER_LOST.
 */
CCOMM_INLINE ccomm_status_t ccomm_refuse_failed_peer(ccomm_channel_t channel,
                                                     ccomm_status_t status);

/** The call was queued behind one that failed with `status`, which it gives too. */
CCOMM_INLINE ccomm_status_t ccomm_refuse_after_failure(ccomm_channel_t channel,
                                                       ccomm_status_t status);

#endif
