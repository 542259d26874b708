/*
 * Bulk copies between a block's shared memory and a ref. On sm_90 and later, one thread starts them
 * and the hardware moves the data while the block computes. Include <ccomm/device.h>.
 *
 * That needs both addresses to be multiples of 16. In every other case, and on older GPUs and the
 * CPU, the team copies the bytes itself, so the same calls are always correct.
 *
 * The ref lies in this rank's memory, or in a mapped region of the channel's peer. If a ref is
 * refused, nothing is written, and the channel, which may be of either kind, is poisoned. A team's
 * slice plays no part, except in ccomm_bulk_put().
 */
#include <ccomm/device.h> /* Before the guard, so that this header also works on its own. */

#ifndef CCOMM_DEVICE_BULK_H
#define CCOMM_DEVICE_BULK_H

#include <ccomm/device/team.h>

/** Tells when a group of loads has landed. Keep it in shared memory, or the loads are not bulk. */
typedef struct ccomm_bulk_arrival {
    uint64_t word;
} ccomm_bulk_arrival_t;

/** Prepares an arrival for any number of waits, and synchronises the team. */
CCOMM_INLINE void ccomm_bulk_arrival_init(ccomm_team_t team, ccomm_bulk_arrival_t *arrival);

/** Synchronises the team. Call it after the last wait, before the memory serves another use. */
CCOMM_INLINE void ccomm_bulk_arrival_destroy(ccomm_team_t team, ccomm_bulk_arrival_t *arrival);

/**
 * Synchronises the team, then starts a copy into `shared`. It sees all that happens before it, such
 * as the puts that a ccomm_wait() has covered. Wait for it before the kernel ends.
 */
CCOMM_INLINE ccomm_status_t ccomm_bulk_load(ccomm_team_t team, ccomm_channel_t channel,
                                            void *shared, ccomm_ref_t source, uint32_t bytes,
                                            ccomm_bulk_arrival_t *arrival);

/**
 * Blocks until all loads that were started on the arrival have landed, and synchronises the team.
 * An arrival has one team at a time. It fails as ccomm_wait() does.
 */
CCOMM_INLINE ccomm_status_t ccomm_bulk_wait(ccomm_team_t team, ccomm_channel_t channel,
                                            ccomm_bulk_arrival_t *arrival);

/**
 * Synchronises the team, then starts a copy of what its members wrote to `shared`. The same team
 * must call ccomm_bulk_flush() before a signal can cover it, and before the kernel ends.
 * Overlapping stores land in no set order unless a flush comes between them.
 */
CCOMM_INLINE ccomm_status_t ccomm_bulk_store(ccomm_team_t team, ccomm_channel_t channel,
                                             ccomm_ref_t target, const void *shared,
                                             uint32_t bytes);

/**
 * Blocks until the shared memory of all but the team's latest `pending` stores can be written
 * again, and synchronises the team. A constant of at most 7 is fastest.
 */
CCOMM_INLINE void ccomm_bulk_reclaim(ccomm_team_t team, uint32_t pending);

/**
 * Blocks until the team's stores have finished, and synchronises it. They then count as its plain
 * stores, which ccomm_signal() covers. It reports the channel's poison.
 */
CCOMM_INLINE ccomm_status_t ccomm_bulk_flush(ccomm_team_t team, ccomm_channel_t channel);

/**
 * ccomm_mem_put() by the hardware, through `shared`, which it overwrites. That suits long puts by
 * small blocks, which have too few registers to keep enough loads in flight. Give it tens of KiB at
 * least. It synchronises the team before and after, and the data then counts as the team's plain
 * stores.
 */
CCOMM_INLINE ccomm_status_t ccomm_bulk_put(ccomm_team_t team, ccomm_channel_t channel,
                                           ccomm_ref_t remote, ccomm_ref_t local, uint64_t bytes,
                                           void *shared, uint32_t shared_bytes);

#endif
