/* A bounded barrier among the blocks of one rank. Include <ccomm/device.h>. */
#include <ccomm/device.h> /* Before the guard, so that this header also works on its own. */

#ifndef CCOMM_DEVICE_BLOCKS_H
#define CCOMM_DEVICE_BLOCKS_H

#include <ccomm/device/team.h>

/**
 * Blocks until `blocks.count` teams have called it. What any of them did before then happens before
 * what all do after, so one team's signal can cover the puts of all. The teams must be resident on
 * the GPU together; if they are not, the call ends in CCOMM_ERR_TIMEOUT, which poisons the barrier.
 */
CCOMM_INLINE ccomm_status_t ccomm_blocks_sync(ccomm_team_t team, ccomm_blocks_t blocks);

/**
 * ccomm_team_agree(), and then ccomm_blocks_sync() if all members have CCOMM_OK. Otherwise the team
 * waits for nobody, and poisons the barrier with its status, so that the other teams' calls fail
 * soon too. It gives CCOMM_OK only if every member of every team had that.
 */
CCOMM_INLINE ccomm_status_t ccomm_blocks_agree(ccomm_team_t team, ccomm_blocks_t blocks,
                                               ccomm_status_t status);

#endif
