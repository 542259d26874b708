/* A rank's view of its group: what it brings to the meeting, and what it learns there. */
#ifndef CC_CORE_BOOTSTRAP_GROUP_H
#define CC_CORE_BOOTSTRAP_GROUP_H

#include "core/bootstrap/protocol.h"

/* Nothing in it changes once the ranks have met. */
typedef struct cc_group {
    int rank;
    int size;
    int ranks_per_node;
    uint64_t timeout;
    const cc_settings_t *settings;
    const cc_logger_t *logger;
    unsigned char token[CC_TOKEN_BYTES];
    cc_member_t *members;
} cc_group_t;

/* Where a rank awaits peers from other nodes, and from its own. */
enum {
    CC_LISTENER_TCP,
    CC_LISTENER_UNIX,
    CC_LISTENER_COUNT,
};

#endif
