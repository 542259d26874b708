/*
 * The calls that serve both kinds of channel. Include <ccomm/device.h>.
 *
 * A channel orders transfers, and is tied to no buffer: each call names its data by refs, of any
 * size and alignment. `remote` lies in a region imported from the channel's peer, and `local` in
 * this rank's memory. A ref that is out of range, from the wrong rank, or unregistered on a port
 * fails the call, and nothing is written.
 *
 * Signals and waits work as a counting semaphore in each direction.
 *
 * Any number of teams may put and get at once. A channel has one waiting team at a time, and a
 * memory channel one signalling team. To pass either role to another team, put a barrier between
 * the two.
 */
#include <ccomm/device.h> /* Before the guard, so that this header also works on its own. */

#ifndef CCOMM_DEVICE_CHANNEL_H
#define CCOMM_DEVICE_CHANNEL_H

#include <ccomm/device/team.h>

/** How ccomm_wait_until() compares the word, on the left, with the value. Both are unsigned. */
typedef enum ccomm_compare {
    CCOMM_CMP_EQ = 0,
    CCOMM_CMP_NE = 1,
    CCOMM_CMP_GE = 2,
    CCOMM_CMP_GT = 3,
    CCOMM_CMP_LE = 4,
    CCOMM_CMP_LT = 5,
} ccomm_compare_t;

/**
 * The channel `index` places after this one in its set. An index past the end is recorded as the
 * communicator's error, and gives a handle on which every call fails.
 */
CCOMM_INLINE ccomm_channel_t ccomm_channel_at(ccomm_channel_t channel, uint32_t index);

/**
 * Starts a copy to the peer. It need not synchronise the team, and any member may read any byte: if
 * members wrote the source, call ccomm_team_sync() first. The source is reusable after a flush.
 * Overlapping puts land in no set order unless a signal, a value or a flush comes between them.
 *
 * On a memory channel it does not look for poison. The signal or flush that follows reports it.
 */
CCOMM_INLINE ccomm_status_t ccomm_put(ccomm_team_t team, ccomm_channel_t channel,
                                      ccomm_ref_t remote, ccomm_ref_t local, uint64_t bytes);

/** Starts a copy from the peer, on the terms of ccomm_put(). It has landed after a flush. */
CCOMM_INLINE ccomm_status_t ccomm_get(ccomm_team_t team, ccomm_channel_t channel, ccomm_ref_t local,
                                      ccomm_ref_t remote, uint64_t bytes);

/**
 * Puts `count` rows of `bytes` each, whose refs move on by their pitches, on the terms of
 * ccomm_put(). Pitches are in bytes, and a slice takes whole rows. If a row is out of range, or
 * the remote ones overlap, none is put. On a port, each row is a request.
 */
CCOMM_INLINE ccomm_status_t ccomm_put_strided(ccomm_team_t team, ccomm_channel_t channel,
                                              ccomm_ref_t remote, uint64_t remote_pitch,
                                              ccomm_ref_t local, uint64_t local_pitch,
                                              uint64_t bytes, uint32_t count);

/** ccomm_put() and then ccomm_signal(), at less cost. */
CCOMM_INLINE ccomm_status_t ccomm_put_signal(ccomm_team_t team, ccomm_channel_t channel,
                                             ccomm_ref_t remote, ccomm_ref_t local, uint64_t bytes);

/**
 * Synchronises the team, then stores one aligned 64-bit word at the peer. It is ordered as a signal
 * is, so the peer can take it as a flag with ccomm_wait_until().
 */
CCOMM_INLINE ccomm_status_t ccomm_put_value(ccomm_team_t team, ccomm_channel_t channel,
                                            ccomm_ref_t remote, uint64_t value);

/**
 * Synchronises the team, then signals the peer. The signal covers every put and get on this channel
 * and every plain load and store that happens before it, by this team or by one it has met at a
 * barrier. Signals are counted, so none is lost.
 */
CCOMM_INLINE ccomm_status_t ccomm_signal(ccomm_team_t team, ccomm_channel_t channel);

/**
 * Blocks until the peer's next signal arrives, and synchronises the team. All that the signal
 * covers is then visible to every member. Fails with CCOMM_ERR_TIMEOUT, CCOMM_ERR_ABORTED or
 * CCOMM_ERR_PEER_LOST, or with the status that poisoned the channel earlier.
 */
CCOMM_INLINE ccomm_status_t ccomm_wait(ccomm_team_t team, ccomm_channel_t channel);

/**
 * Like ccomm_wait() if a signal has arrived. Otherwise it returns CCOMM_PENDING, and can be called
 * again. Polling has no deadline, but it reports an abort or a lost peer within 256 calls.
 * Success is 0, so for a condition use ccomm_poll_done().
 */
CCOMM_INLINE ccomm_status_t ccomm_poll(ccomm_team_t team, ccomm_channel_t channel);

/**
 * ccomm_poll() as a condition: true once the signal is taken, and also once the channel has failed,
 * so that `while (!ccomm_poll_done(team, channel, &status))` always ends. `status` gets the result
 * of ccomm_poll(), and may be null. The data has arrived only if that is CCOMM_OK.
 */
CCOMM_INLINE bool ccomm_poll_done(ccomm_team_t team, ccomm_channel_t channel,
                                  ccomm_status_t *status);

/**
 * Polls for up to `timeout_ns`, in place of the communicator's timeout. If no signal has come by
 * then, it returns CCOMM_PENDING, which poisons nothing, and can be called again.
 */
CCOMM_INLINE ccomm_status_t ccomm_try_wait(ccomm_team_t team, ccomm_channel_t channel,
                                           uint64_t timeout_ns);

/**
 * Like ccomm_wait(), but waits until an aligned word of the caller's own, in GPU or pinned memory,
 * compares as asked with `value`. Give the channel to the peer who will write the word; a failure
 * poisons it. No signal is consumed, and any number of teams may wait at once.
 */
CCOMM_INLINE ccomm_status_t ccomm_wait_until(ccomm_team_t team, ccomm_channel_t channel,
                                             const uint64_t *word, ccomm_compare_t compare,
                                             uint64_t value);

/**
 * Synchronises the team, and blocks until its earlier operations on the channel have finished:
 * sources can be reused, gets have landed, and the rest arrives even if this rank now exits.
 */
CCOMM_INLINE ccomm_status_t ccomm_flush(ccomm_team_t team, ccomm_channel_t channel);

/*
 * The relaxed forms count and synchronise as the others do, but order no memory. They suit credits
 * and barriers that guard no data.
 */
CCOMM_INLINE ccomm_status_t ccomm_signal_relaxed(ccomm_team_t team, ccomm_channel_t channel);
CCOMM_INLINE ccomm_status_t ccomm_wait_relaxed(ccomm_team_t team, ccomm_channel_t channel);
CCOMM_INLINE ccomm_status_t ccomm_put_value_relaxed(ccomm_team_t team, ccomm_channel_t channel,
                                                    ccomm_ref_t remote, uint64_t value);

#endif
