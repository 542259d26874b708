#ifndef CC_CORE_INSPECT_H
#define CC_CORE_INSPECT_H

#include <ccomm/channel.h>

#include "core/watch.h"

ccomm_channel_info_t cc_inspect_channel(const cc_watch_t *watch, uint32_t index);

#endif
