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

/*
 * Any thread may refuse a call of its own protocol. Each poisons the channel, becomes the
 * communicator's error if it is the first, and returns its status.
 */

/** CCOMM_ERR_RANGE: a count does not fit the room that was made for it. */
CCOMM_INLINE ccomm_status_t ccomm_refuse_count(ccomm_channel_t channel, uint64_t count,
                                               uint64_t capacity);

/** CCOMM_ERR_INVALID: an earlier call has not finished with the channel. */
CCOMM_INLINE ccomm_status_t ccomm_refuse_overlap(ccomm_channel_t channel);

#endif
