/* A put that adds to the peer's memory, on memory channels. Include <ccomm/device.h>. */
#include <ccomm/device.h> /* Before the guard, so that this header also works on its own. */

#ifndef CCOMM_DEVICE_REDUCE_H
#define CCOMM_DEVICE_REDUCE_H

#include <ccomm/device/team.h>

/**
 * Synchronises the team, then adds each element of `local` to that of `remote`, on the terms of
 * ccomm_mem_put(). Both addresses and `bytes` are multiples of the element's size. On a GPU,
 * `remote` must lie in GPU memory.
 *
 * Each add is atomic among this rank's teams, in no set order. Ranks may add to the same elements
 * at once only if their atomics are native, and none uses the bulk engine to reach another GPU.
 *
 * On sm_90 and later, the bulk engine adds a source in shared memory, if both addresses are
 * multiples of 16.
 */
CCOMM_INLINE ccomm_status_t ccomm_mem_put_reduce(ccomm_team_t team, ccomm_channel_t channel,
                                                 ccomm_ref_t remote, ccomm_ref_t local,
                                                 uint64_t bytes, ccomm_reduction_t reduction);

#endif
