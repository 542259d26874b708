/*
 * The root is the server of one rendezvous. It collects the ranks, and gives all of them either the
 * rank table or the same error. It runs in a thread of rank 0's process, or of the process that
 * called ccomm_id_create().
 */
#ifndef CC_BOOTSTRAP_ROOT_H
#define CC_BOOTSTRAP_ROOT_H

#include <ccomm/comm.h>

#include "bootstrap/handshake.h"
#include "bootstrap/rendezvous_address.h"

typedef struct cc_root cc_root_t;

/* Takes over `listener` whatever the result. The logger may be null, and outlives the root. */
ccomm_status_t cc_root_create(int listener, const cc_rendezvous_address_t *root_address,
                              uint32_t attempt, const cc_logger_t *logger, cc_root_t **root);

/*
 * Connects the rank that owns the root, before the root runs, so that this rank learns the outcome
 * however early it comes. The socket is then as if it had sent `hello` and finished the handshake.
 */
ccomm_status_t cc_root_connect(cc_root_t *root, const cc_hello_t *hello, cc_session_t *session,
                               cc_framed_socket_t **sock);

/* Returns when the rendezvous has ended and the ranks have been told the outcome. */
void cc_root_run(cc_root_t *root);

/* Another thread may call this to make cc_root_run() end soon. `reason` must outlive the root. */
void cc_root_cancel(cc_root_t *root, const char *reason);

void cc_root_destroy(cc_root_t *root);

/* These convert between a single-use rendezvous address and the bytes of an id. */
ccomm_status_t cc_id_encode(const cc_rendezvous_address_t *root_address, ccomm_id_t *id);
ccomm_status_t cc_id_parse(const ccomm_id_t *id, cc_rendezvous_address_t *root_address);

#endif
