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
#ifndef CC_BOOTSTRAP_DESK_H
#define CC_BOOTSTRAP_DESK_H

#include "bootstrap/petition.h"

typedef struct cc_split_incoming {
    cc_list_t node;
    int rank;
    cc_framed_socket_t *sock;
    cc_frame_t *frame; /* The proposal, once it has come. */
    cc_split_args_t args;
    cc_reader_t losses;              /* In `frame`. */
    unsigned known_version;          /* Of this rank's losses, when they last left it possible. */
    struct cc_split_incoming **slot; /* In the attempt that this rank leads, or null. */
    bool answered;
} cc_split_incoming_t;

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

#endif
