/* The barrier among a rank's blocks. */
#ifndef CCOMM_DEVICE_IMPL_BLOCKS_H
#define CCOMM_DEVICE_IMPL_BLOCKS_H

#include <ccomm/device/blocks.h>
#include <ccomm/device/impl/spin.h>
#include <ccomm/device/impl/team.h>

/*
 * The count of arrivals only grows, so nothing has to be reset. Each team polls that count itself
 * until its generation is complete.
 */
CCOMM_INLINE ccomm_status_t ccomm_impl_blocks_barrier(ccomm_blocks_t blocks)
{
    ccomm_impl_state_t *state = blocks.state;
    ccomm_status_t poison = (ccomm_status_t)ccomm_impl_load_gpu(&state->poison);
    if (poison != CCOMM_OK)
        return ccomm_impl_record_if_closed(state, poison);
    uint64_t generation = ccomm_impl_fetch_inc_release(&state->head) / blocks.count + 1;
    ccomm_status_t status =
        ccomm_impl_check_before_wait(state, CCOMM_OK, CCOMM_IMPL_AWAIT_BLOCKS, generation);
    if (status != CCOMM_OK)
        return status;
    return ccomm_impl_await_count(state, CCOMM_IMPL_AWAIT_BLOCKS, &state->head,
                                  generation * blocks.count, true);
}

CCOMM_INLINE ccomm_status_t ccomm_blocks_sync(ccomm_team_t team, ccomm_blocks_t blocks)
{
    if (CCOMM_IMPL_UNLIKELY(blocks.layout_version < CCOMM_LAYOUT_VERSION))
        return ccomm_impl_refuse_version(blocks.state, CCOMM_IMPL_NEWER_HEADERS,
                                         CCOMM_LAYOUT_VERSION);
    ccomm_team_sync(team);
    return ccomm_team_agree(team, team.rank == 0 ? ccomm_impl_blocks_barrier(blocks) : CCOMM_OK);
}

#endif
