/* This rank's part in one split or shrink. See desk.h. */
#ifndef CC_BOOTSTRAP_ATTEMPT_H
#define CC_BOOTSTRAP_ATTEMPT_H

#include "bootstrap/desk.h"

/* A rank that this one deals with: the leader, or for the leader every rank. */
typedef struct cc_split_peer {
    cc_framed_socket_t *outgoing;
    bool welcomed; /* Its desk has answered `call`. */
    cc_split_incoming_t *incoming;
    const cc_writer_t *rank_table; /* Of its child, once the leader has decided. */
} cc_split_peer_t;

typedef struct cc_split_op {
    cc_list_t node;
    cc_split_server_t *server;
    cc_split_request_t *request;
    int leader;
    bool started;
    bool decided; /* The leader has queued every roster, and waits for them to leave. */
    bool must_redial;
    cc_failure_t failure; /* What a visit has shown. */
    int peer_count;
    cc_split_peer_t peers[];
} cc_split_op_t;

/* Fails if a rank that the proposal includes is known to be unable to take part. */
ccomm_status_t cc_split_op_check_ranks(const cc_split_server_t *server,
                                       const cc_split_args_t *args);

/* Adds it to the desk, or without memory answers the petition. */
void cc_split_op_open(cc_split_server_t *server, cc_split_request_t *request);

/* Takes in a visit with a matching proposal, if this rank leads. */
void cc_split_op_add_incoming(cc_split_op_t *op, cc_split_incoming_t *incoming);

/* Unless it `may_begin`, it only checks its deadline. Returns false if it has ended and is gone. */
bool cc_split_op_step(cc_split_op_t *op, bool may_start, const cc_poller_t *poller);

void cc_split_op_watch(cc_split_op_t *op, cc_poller_t *poller);

#endif
