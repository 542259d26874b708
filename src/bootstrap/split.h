/*
 * Split and shrink, by which some ranks of a parent communicator form a child.
 *
 * The child's bootstrap submits a request to the parent's control thread, whose split server runs
 * an operation for it. The server has sockets of its own, so it still works after an abort, and
 * between ranks that have given up on each other.
 *
 * The lowest rank that takes part is the leader, and the others are followers. Each follower dials
 * the leader. The leader also dials the ranks that have yet to arrive, to notice deaths and
 * disagreements. On every such connection:
 *
 *   dialler: HELLO, SPLIT_ARGS
 *   server:  WELCOME at once, and later SPLIT_REJECT or, from the leader, the child's RANK_TABLE
 *
 * A rank's args hold only while their socket is open. So a failed shrink leaves nothing behind, and
 * ranks need not agree on how often they have tried. Args and rejections both carry the sender's
 * losses, so that ranks which try again arrive at the same list to exclude.
 */
#ifndef CC_BOOTSTRAP_SPLIT_H
#define CC_BOOTSTRAP_SPLIT_H

#include "bootstrap/group.h"
#include "bootstrap/message_queues.h"

/* One rank's arguments. A shrink is a split among some of the ranks, all with one color and key. */
typedef struct cc_split_args {
    uint32_t split;   /* The split's number among the parent's, from 1. It is 0 for a shrink. */
    uint32_t shrinks; /* How many shrinks the sender has completed. */
    int color;
    int key;
    cc_group_member_t member; /* The sender's entry in the child's rank table. */
    int *excluded;            /* The args own this array, which is in ascending order. */
    int excluded_count;
} cc_split_args_t;

/* A rank of the parent that takes part in a split. */
typedef struct cc_split_participant {
    int rank;
    const cc_split_args_t *args;
} cc_split_participant_t;

void cc_split_args_free(cc_split_args_t *args);

/* Returns the lowest rank that takes part. */
int cc_split_args_leader(const cc_split_args_t *args);

/* `size` is the parent's size. The caller frees the args whatever the result. */
bool cc_split_args_read(cc_reader_t *body, int size, cc_split_args_t *args);

/*
 * Writes the rank table of one child, with the seed of its token. The table for ranks without a
 * color is empty.
 */
ccomm_status_t cc_child_rank_table_write(cc_writer_t *body,
                                         const cc_split_participant_t *participants, int count);

/*
 * Fills in the child's rank, size, token and members. Ranks share a node if they did in the parent.
 */
ccomm_status_t cc_child_rank_table_read(cc_reader_t body, const cc_group_t *parent,
                                        cc_group_t *child);

/*
 * A child's request to its parent's control thread, and the answer. Either communicator may be
 * destroyed first, so the side that releases the request last frees it.
 */
typedef struct cc_split_request {
    /* Once the request is submitted, these belong to the parent until it answers. */
    cc_list_t node;
    cc_split_args_t args;
    uint64_t timeout;
    uint64_t deadline;
    uint64_t stops; /* The parent's count of stops when the request was submitted. */
    cc_group_t formed;

    pthread_mutex_t lock;
    const cc_poller_t *parent; /* Each of these is null once that side has released the request. */
    const cc_poller_t *child;
    cc_failure_t failure;
} cc_split_request_t;

/* It also opens the child's listeners, which the caller closes whatever the result. */
ccomm_status_t cc_split_request_create(const cc_group_t *parent, const cc_split_params_t *split,
                                       const unsigned char peer_info[CC_PEER_INFO_BYTES],
                                       int listeners[CC_LISTENER_COUNT],
                                       cc_split_request_t **request);

/* Frees a request that was never submitted. */
void cc_split_request_free(cc_split_request_t *request);

/* Hands the request to the parent. If the parent has stopped, the request fails at once. */
void cc_split_request_submit(cc_split_request_t *request, bool is_split, uint64_t timeout,
                             int parent_rank, cc_message_queues_t *parent,
                             const cc_poller_t *child);

/*
 * The child calls these two. After CCOMM_OK from the first, `group` has its rank, size, token and
 * members. The second releases the request, and cancels it if it is unanswered.
 */
ccomm_status_t cc_split_request_test(cc_split_request_t *request, cc_group_t *group);
void cc_split_request_withdraw(cc_split_request_t *request);

typedef struct cc_split_server {
    const cc_group_t *group;
    cc_message_queues_t *queues;
    cc_list_t incoming_list;
    cc_list_t ops;         /* The oldest is first. */
    cc_list_t rank_tables; /* Frames whose bodies the incoming connections are sending. */
    uint32_t shrinks;

    /* Copies of the message queues' fields, as they were at the start of this round. */
    uint32_t splits;
    uint64_t stops;
    bool stopped;
} cc_split_server_t;

void cc_split_server_init(cc_split_server_t *server, const cc_group_t *group,
                          cc_message_queues_t *queues);

void cc_split_server_serve(cc_split_server_t *server, const cc_poller_t *poller);
void cc_split_server_watch(cc_split_server_t *server, cc_poller_t *poller);

/* Returns whether an answer to another rank has yet to be sent. */
bool cc_split_server_sending(const cc_split_server_t *server);

/* Call this only after a round in which the bootstrap was closing, which ends every operation. */
void cc_split_server_close(cc_split_server_t *server);

/* Takes over a socket whose WELCOME is queued. If memory runs out, it closes the socket. */
void cc_split_incoming_open(cc_split_server_t *server, cc_framed_socket_t *sock, int rank);

#endif
