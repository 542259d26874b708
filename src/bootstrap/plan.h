/* Turns a config, the settings and the launcher's variables into a rank, a size and a place. */
#ifndef CC_BOOTSTRAP_PLAN_H
#define CC_BOOTSTRAP_PLAN_H

#include "bootstrap/meeting.h"

/* Checks the config, and fills in all of the group that is known before the meeting. */
ccomm_status_t cc_group_configure(const cc_bootstrap_params_t *params, cc_group_t *group);

/* Sets the meeting's place. It calls the config's all-gather, if there is one. */
ccomm_status_t cc_rendezvous_configure(const ccomm_comm_config_t *config,
                                       cc_rendezvous_t *rendezvous);

#endif
