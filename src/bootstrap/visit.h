/* The receiving end of another rank's call to the desk. */
#ifndef CC_BOOTSTRAP_VISIT_H
#define CC_BOOTSTRAP_VISIT_H

#include "bootstrap/desk.h"

/* The longest frame between the desks of a group. */
size_t cc_split_server_body_limit(const cc_group_t *group);

/* Takes over the line, whose WELCOME is queued. Without memory it hangs up. */
void cc_split_incoming_open(cc_split_server_t *server, cc_framed_socket_t *sock, int rank);
void cc_split_incoming_close(cc_split_incoming_t *incoming);

/* Closes the visit if the caller has hung up. */
void cc_split_incoming_receive(cc_split_server_t *server, cc_split_incoming_t *incoming,
                               const cc_poller_t *poller);

void cc_split_incoming_detach(cc_split_incoming_t *incoming);

/* Sends `status`, this thread's error text, and this rank's losses. */
void cc_split_incoming_reject(const cc_split_server_t *server, cc_split_incoming_t *incoming,
                              ccomm_status_t status);

/* The roster must outlive its sending. */
void cc_split_incoming_accept(cc_split_incoming_t *incoming, const cc_writer_t *rank_table);

#endif
