#ifndef CC_CORE_INSPECT_H
#define CC_CORE_INSPECT_H

#include <ccomm/channel.h>

#include "core/watch.h"

ccomm_channel_info_t cc_states_inspect(const cc_channel_states_t *states, uint32_t index);

#endif
