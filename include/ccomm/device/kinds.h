/*
 * The functions of channel.h for one kind of channel each. They leave the other kind's code and
 * registers out of the kernel, and fail with CCOMM_ERR_INVALID on a channel of that other kind.
 * Waits are the same for both. Include <ccomm/device.h>.
 */
#include <ccomm/device.h> /* Before the guard, so that this header also works on its own. */

#ifndef CCOMM_DEVICE_KINDS_H
#define CCOMM_DEVICE_KINDS_H

#include <ccomm/device/team.h>

/* A memory channel's team moves the data itself. */
CCOMM_INLINE ccomm_status_t ccomm_mem_put(ccomm_team_t team, ccomm_channel_t channel,
                                          ccomm_ref_t remote, ccomm_ref_t local, uint64_t bytes);
CCOMM_INLINE ccomm_status_t ccomm_mem_get(ccomm_team_t team, ccomm_channel_t channel,
                                          ccomm_ref_t local, ccomm_ref_t remote, uint64_t bytes);
CCOMM_INLINE ccomm_status_t ccomm_mem_put_strided(ccomm_team_t team, ccomm_channel_t channel,
                                                  ccomm_ref_t remote, uint64_t remote_pitch,
                                                  ccomm_ref_t local, uint64_t local_pitch,
                                                  uint64_t bytes, uint32_t count);
CCOMM_INLINE ccomm_status_t ccomm_mem_put_signal(ccomm_team_t team, ccomm_channel_t channel,
                                                 ccomm_ref_t remote, ccomm_ref_t local,
                                                 uint64_t bytes);
CCOMM_INLINE ccomm_status_t ccomm_mem_put_value(ccomm_team_t team, ccomm_channel_t channel,
                                                ccomm_ref_t remote, uint64_t value);
CCOMM_INLINE ccomm_status_t ccomm_mem_put_value_relaxed(ccomm_team_t team, ccomm_channel_t channel,
                                                        ccomm_ref_t remote, uint64_t value);
CCOMM_INLINE ccomm_status_t ccomm_mem_signal(ccomm_team_t team, ccomm_channel_t channel);
CCOMM_INLINE ccomm_status_t ccomm_mem_signal_relaxed(ccomm_team_t team, ccomm_channel_t channel);
CCOMM_INLINE ccomm_status_t ccomm_mem_flush(ccomm_team_t team, ccomm_channel_t channel);

/*
 * A port's team synchronises, and one member posts a request. It blocks while the port's request
 * FIFO is full.
 */
CCOMM_INLINE ccomm_status_t ccomm_port_put(ccomm_team_t team, ccomm_channel_t channel,
                                           ccomm_ref_t remote, ccomm_ref_t local, uint64_t bytes);
CCOMM_INLINE ccomm_status_t ccomm_port_get(ccomm_team_t team, ccomm_channel_t channel,
                                           ccomm_ref_t local, ccomm_ref_t remote, uint64_t bytes);
CCOMM_INLINE ccomm_status_t ccomm_port_put_strided(ccomm_team_t team, ccomm_channel_t channel,
                                                   ccomm_ref_t remote, uint64_t remote_pitch,
                                                   ccomm_ref_t local, uint64_t local_pitch,
                                                   uint64_t bytes, uint32_t count);
CCOMM_INLINE ccomm_status_t ccomm_port_put_signal(ccomm_team_t team, ccomm_channel_t channel,
                                                  ccomm_ref_t remote, ccomm_ref_t local,
                                                  uint64_t bytes);
CCOMM_INLINE ccomm_status_t ccomm_port_put_value(ccomm_team_t team, ccomm_channel_t channel,
                                                 ccomm_ref_t remote, uint64_t value);
CCOMM_INLINE ccomm_status_t ccomm_port_put_value_relaxed(ccomm_team_t team, ccomm_channel_t channel,
                                                         ccomm_ref_t remote, uint64_t value);
CCOMM_INLINE ccomm_status_t ccomm_port_signal(ccomm_team_t team, ccomm_channel_t channel);
CCOMM_INLINE ccomm_status_t ccomm_port_signal_relaxed(ccomm_team_t team, ccomm_channel_t channel);
CCOMM_INLINE ccomm_status_t ccomm_port_flush(ccomm_team_t team, ccomm_channel_t channel);

#endif
