/*
 * Waits on words of the caller's own, which peers write. Include <ccomm/device.h>.
 *
 * Each is like ccomm_wait_until(): it acquires, synchronises the team, and consumes nothing, and
 * any number of teams may wait at once. Every member passes variables of its own for the outputs.
 * They are written only on success, with the same value for all. `seen` costs a
 * ccomm_team_broadcast(), which a null one saves. That is a barrier, so a team whose members differ
 * in whether `seen` is null can hang.
 */
#include <ccomm/device.h> /* Before the guard, so that this header also works on its own. */

#ifndef CCOMM_DEVICE_FLAGS_H
#define CCOMM_DEVICE_FLAGS_H

#include <ccomm/device/channel.h>

/**
 * ccomm_wait_until(), which also gives the value that ended the wait. `seen` is null in all members
 * or in none.
 */
CCOMM_INLINE ccomm_status_t ccomm_wait_value(ccomm_team_t team, ccomm_channel_t channel,
                                             const uint64_t *word, ccomm_compare_t compare,
                                             uint64_t value, uint64_t *seen);

/**
 * The same for a word of 32 bits. The peer sets it with ccomm_mem_put_value32(), or as half of a
 * 64-bit value. `seen` is null in all members or in none.
 */
CCOMM_INLINE ccomm_status_t ccomm_wait_value32(ccomm_team_t team, ccomm_channel_t channel,
                                               const uint32_t *word, ccomm_compare_t compare,
                                               uint32_t value, uint32_t *seen);

/** ccomm_mem_put_value() for a word of 32 bits. Ports carry only values of 64. */
CCOMM_INLINE ccomm_status_t ccomm_mem_put_value32(ccomm_team_t team, ccomm_channel_t channel,
                                                  ccomm_ref_t remote, uint32_t value);

/** An array of words that the ranks of a mesh write, this rank included. */
typedef struct ccomm_flags {
    const void *words;
    /** If this is given, a word whose byte here is not 0 is left out, and so is its rank. */
    const uint8_t *skipped;
    uint32_t count;      /**< How many words there are. With 0, a wait succeeds at once. */
    uint32_t word_bytes; /**< 4 or 8. 0 means 8. */
    /** Word i comes from rank `i / run % peers.size`. 0 means 1. */
    uint32_t run;
    uint32_t channel; /**< The index of the channels that a failure poisons. */
} ccomm_flags_t;

/**
 * Waits until each word has compared as asked with `value`. The members divide the words among
 * them, and one deadline serves all. A failure poisons the channel to each rank whose word did not
 * come, and the error names one such word and its rank.
 */
CCOMM_INLINE ccomm_status_t ccomm_wait_all(ccomm_team_t team, ccomm_peers_t peers,
                                           ccomm_flags_t flags, ccomm_compare_t compare,
                                           uint64_t value);

/**
 * Waits until some word compares as asked, and gives the index and the value of the first such. If
 * all words are skipped, it gives CCOMM_NOWHERE and 0 at once. It fails only once none of the words
 * can come, so one lost rank does not end it, and then it fails as ccomm_wait_all() does.
 * `index` may be null. `seen` is null in all members or in none.
 */
CCOMM_INLINE ccomm_status_t ccomm_wait_any(ccomm_team_t team, ccomm_peers_t peers,
                                           ccomm_flags_t flags, ccomm_compare_t compare,
                                           uint64_t value, uint32_t *index, uint64_t *seen);

#endif
