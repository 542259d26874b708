/* A rank's view of its group: what it brings to the meeting, and what it learns there. */
#ifndef CC_CORE_BOOTSTRAP_GROUP_H
#define CC_CORE_BOOTSTRAP_GROUP_H

#include "core/bootstrap/line.h"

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

/* Listens at the member's address, and fills in its port, local name and user. The caller closes.
 */
ccomm_status_t cc_group_listen(cc_member_t *self, int listeners[CC_LISTENER_COUNT]);

bool cc_group_shares_node(const cc_group_t *group, int rank);

/* As cc_line_dial(). */
ccomm_status_t cc_group_dial(const cc_group_t *group, int rank, cc_errand_t errand,
                             cc_line_t **line);

#endif
