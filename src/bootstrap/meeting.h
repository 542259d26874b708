/* One rank's part in a meeting, from finding the root to knowing every member. */
#ifndef CC_BOOTSTRAP_MEETING_H
#define CC_BOOTSTRAP_MEETING_H

#include <pthread.h>

#include "bootstrap/group.h"
#include "bootstrap/place.h"
#include "bootstrap/root.h"
#include "bootstrap/search.h"
#include "bootstrap/turn.h"

typedef enum cc_meeting_stage {
    CC_MEETING_QUEUED,
    CC_MEETING_DIALLING,
    CC_MEETING_JOINED,
    CC_MEETING_LOCATED,
} cc_meeting_stage_t;

typedef struct cc_meeting {
    cc_group_t *group;
    cc_place_t place;
    bool alone; /* One rank, and no root to tell. */
    cc_turn_t turn;
    cc_meeting_stage_t stage;
    cc_hello_t hello;
    uint32_t next_attempt;
    uint64_t deadline;

    cc_root_t *root; /* Rank 0's, unless the ranks meet by id. */
    pthread_t root_thread;

    cc_search_t search;
    cc_line_t *line;
    cc_session_t session;
    bool may_move; /* It is on the root's host, and its interface was left to ccomm. */

    int beacon;
    int listeners[CC_LISTENER_COUNT]; /* The caller takes these after a success. */
} cc_meeting_t;

/* After this, cc_meeting_end() is safe. */
void cc_meeting_init(cc_meeting_t *meeting, cc_group_t *group);

/* As rank 0, serves the meeting from a new thread. Takes over `listener` whatever the result. */
ccomm_status_t cc_meeting_host(cc_meeting_t *meeting, int listener);

/* Starts the clock and asks for a turn, once the place is known. */
ccomm_status_t cc_meeting_begin(cc_meeting_t *meeting, const cc_poller_t *poller);

/* Does what can be done without waiting. After CCOMM_PENDING, watch, wait, and step again. */
ccomm_status_t cc_meeting_step(cc_meeting_t *meeting);
void cc_meeting_watch(cc_meeting_t *meeting, cc_poller_t *poller);

/* Closes all that it still holds, and lets the rank's next meeting start. */
void cc_meeting_end(cc_meeting_t *meeting);

#endif
