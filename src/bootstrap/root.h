/* The server of one meeting: it collects the ranks, and gives all the roster or the same error. */
/* A one-off place as the 128 bytes of a ccomm_id_t. */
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
 * Connects the rank that owns the root, before the root runs, so that this rank hears the outcome
 * however early it comes. The line is then as if it had sent `hello` and finished the handshake.
 */
ccomm_status_t cc_root_connect(cc_root_t *root, const cc_hello_t *hello, cc_session_t *session,
                               cc_framed_socket_t **sock);

/* Returns when the meeting has ended and the ranks have been told. */
void cc_root_run(cc_root_t *root);

/* Makes cc_root_run() end soon, from another thread. `reason` outlives the root. */
void cc_root_cancel(cc_root_t *root, const char *reason);

void cc_root_destroy(cc_root_t *root);

ccomm_status_t cc_id_encode(const cc_rendezvous_address_t *root_address, ccomm_id_t *id);
ccomm_status_t cc_id_parse(const ccomm_id_t *id, cc_rendezvous_address_t *root_address);

#endif
