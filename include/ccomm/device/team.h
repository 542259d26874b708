/* A team is the threads that make one call together. Include <ccomm/device.h>. */
#include <ccomm/device.h> /* Before the guard, so that this header also works on its own. */

#ifndef CCOMM_DEVICE_TEAM_H
#define CCOMM_DEVICE_TEAM_H

#include <ccomm/device/impl/arch.h>

/** One member's view of its team. Read the first four fields; the functions below set them. */
typedef struct ccomm_team {
    uint32_t rank; /**< This member, from 0. */
    uint32_t size;
    uint32_t slice; /**< The part of each transfer that this team moves, from 0. */
    uint32_t slices;
    uint32_t kind;
    uint32_t barrier;
    uint64_t *cpu_barrier;
} ccomm_team_t;

/** The barrier of a team of CPU threads. Start it as zeros, and keep it while the team lives. */
typedef struct ccomm_cpu_team {
    uint64_t words[2];
} ccomm_cpu_team_t;

/** The part of a transfer that falls to one slice. */
typedef struct ccomm_range {
    uint64_t offset;
    uint64_t bytes;
} ccomm_range_t;

/** The calling thread alone. */
CCOMM_INLINE ccomm_team_t ccomm_team_thread(void);

/**
 * The caller's warp, which on an AMD GPU is a wavefront of 64. On the CPU, this and the next two
 * are the calling thread alone.
 */
CCOMM_INLINE ccomm_team_t ccomm_team_warp(void);

/**
 * `count` whole warps of the block from warp `first`, among them the caller's. They synchronise on
 * the named barrier `barrier`, from 1 to 15, which nothing else may use meanwhile.
 */
CCOMM_INLINE ccomm_team_t ccomm_team_warps(uint32_t first, uint32_t count, uint32_t barrier);

/** The caller's block. */
CCOMM_INLINE ccomm_team_t ccomm_team_block(void);

/** Member `rank` of `size` CPU threads, which all pass the same `shared`. Not for kernels. */
CCOMM_INLINE ccomm_team_t ccomm_team_cpu(ccomm_cpu_team_t *shared, uint32_t rank, uint32_t size);

/**
 * The same team, as slice `index` of `count` teams that share each put, get or packet round. They
 * all pass the whole transfer, each moves its own range, and none waits for another. Signals are
 * not sliced, so give each team a channel of its own with ccomm_channel_at().
 */
CCOMM_INLINE ccomm_team_t ccomm_team_slice(ccomm_team_t team, uint32_t index, uint32_t count);

/** What the team's slice moves of `bytes`. Ranges start at multiples of 128, and may be empty. */
CCOMM_INLINE ccomm_range_t ccomm_slice_range(ccomm_team_t team, uint64_t bytes);

/** Waits for every member. What each wrote before is then visible to all. */
CCOMM_INLINE void ccomm_team_sync(ccomm_team_t team);

/**
 * Synchronises, and gives all members the `value` of member 0. For a block or a span of warps, it
 * adds 128 bytes to the kernel's static shared memory.
 */
CCOMM_INLINE uint64_t ccomm_team_broadcast(ccomm_team_t team, uint64_t value);

/** Synchronises, and gives all members the highest of their statuses: CCOMM_OK only if all are. */
CCOMM_INLINE ccomm_status_t ccomm_team_agree(ccomm_team_t team, ccomm_status_t status);

#endif
