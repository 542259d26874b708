/* What ranks say to each other to form a child communicator. See desk.h for the order. */
/*
 * A child's request to its parent's control thread, and the answer. Either communicator may be
 * destroyed first, so whichever lets go last frees it.
 */
/*
 * Where a communicator's ranks form children, by split or shrink. It is part of the control thread,
 * but has sockets of its own, so it works after an abort and between ranks that gave up on each
 * other.
 *
 * The lowest rank that takes part leads. The others call it, and it calls those that have yet to
 * come, to see deaths and disagreement. To the rank that is called, a call is a visit:
 *
 *   caller: HELLO, PROPOSAL    desk: WELCOME at once, and later VETO or, from the leader, ROSTER
 *
 * A proposal stands only while its socket is open. So a failed shrink leaves nothing behind, and
 * ranks need not agree on how often they have tried. Proposals and vetoes carry the sender's
 * losses, by which ranks that try again come to the same list.
 */
/* The receiving end of another rank's call to the desk. */
/* This rank's part in one split or shrink. See desk.h. */
#ifndef CC_BOOTSTRAP_SPLIT_H
#define CC_BOOTSTRAP_SPLIT_H

#include "bootstrap/group.h"
#include "bootstrap/message_queues.h"

/* A shrink is a split among some of the ranks, all of one colour and key. */
typedef struct cc_split_args {
    uint32_t split;   /* Its number among the parent's splits, from 1; or 0 for a shrink. */
    uint32_t shrinks; /* How many the sender has completed. */
    int color;
    int key;
    cc_group_member_t member; /* The sender, in the child. */
    int *excluded;            /* Ascending, and owned. */
    int excluded_count;
} cc_split_args_t;

/* A rank that came to a split. */
typedef struct cc_split_participant {
    int rank;
    const cc_split_args_t *args;
} cc_split_participant_t;

void cc_split_args_free(cc_split_args_t *args);

/* The lowest rank that takes part. */
int cc_split_args_leader(const cc_split_args_t *args);

/* `size` is the parent's. Free the proposal whatever the result. */
bool cc_split_args_read(cc_reader_t *body, int size, cc_split_args_t *args);

/* The roster of one child, with the seed of its token. Without a colour, it is empty. */
ccomm_status_t cc_child_rank_table_write(cc_writer_t *body,
                                         const cc_split_participant_t *participants, int count);

/* Fills in the child's rank, size, token and members, which keep the parent's nodes. */
ccomm_status_t cc_child_rank_table_read(cc_reader_t body, const cc_group_t *parent,
                                        cc_group_t *child);

typedef struct cc_split_request {
    /* The parent's, once it is filed. */
    cc_list_t node;
    cc_split_args_t args;
    uint64_t timeout;
    uint64_t deadline;
    uint64_t stops; /* The parent's count when it was filed. */
    cc_group_t formed;

    pthread_mutex_t lock;
    const cc_poller_t *parent; /* Each is null once that side has let go. */
    const cc_poller_t *child;
    cc_failure_t failure;
} cc_split_request_t;

/* Opens the child's listeners, which the caller closes whatever the result. */
ccomm_status_t cc_split_request_create(const cc_group_t *parent, const cc_split_params_t *split,
                                       const unsigned char peer_info[CC_PEER_INFO_BYTES],
                                       int listeners[CC_LISTENER_COUNT],
                                       cc_split_request_t **request);

/* For one that was never filed. */
void cc_split_request_free(cc_split_request_t *request);

/* Hands it to the parent, which may answer at once that it has stopped. */
void cc_split_request_submit(cc_split_request_t *request, bool is_split, uint64_t timeout,
                             int parent_rank, cc_message_queues_t *parent,
                             const cc_poller_t *child);

/* The child's side. After CCOMM_OK, `group` has its rank, size, token and members. */
ccomm_status_t cc_split_request_test(cc_split_request_t *request, cc_group_t *group);
void cc_split_request_withdraw(cc_split_request_t *request);

typedef struct cc_split_server {
    const cc_group_t *group;
    cc_message_queues_t *queues;
    cc_list_t incoming_list;
    cc_list_t ops;         /* Oldest first. */
    cc_list_t rank_tables; /* Frames whose bodies are lent to visits. */
    uint32_t shrinks;

    /* The mailbox's, as they were at the start of this round. */
    uint32_t splits;
    uint64_t stops;
    bool stopped;
} cc_split_server_t;

void cc_split_server_init(cc_split_server_t *server, const cc_group_t *group,
                          cc_message_queues_t *queues);

void cc_split_server_serve(cc_split_server_t *server, const cc_poller_t *poller);
void cc_split_server_watch(cc_split_server_t *server, cc_poller_t *poller);

/* Whether an answer has yet to leave. */
bool cc_split_server_sending(const cc_split_server_t *server);

/* After a round in which the mailbox was closing, which has ended every attempt. */
void cc_split_server_close(cc_split_server_t *server);

/* Takes over the line, whose WELCOME is queued. Without memory it hangs up. */
void cc_split_incoming_open(cc_split_server_t *server, cc_framed_socket_t *sock, int rank);

#endif
