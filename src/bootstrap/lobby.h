/* A listener, and the strangers that have connected but not yet shown that they know the key. */
#ifndef CC_BOOTSTRAP_ACCEPTOR_H
#define CC_BOOTSTRAP_ACCEPTOR_H

#include "bootstrap/line.h"

/* Takes over the line. */
typedef void (*cc_on_hello_fn)(void *data, cc_framed_socket_t *sock, const cc_hello_t *hello);

typedef struct cc_acceptor {
    int listener; /* Or -1. */
    size_t slot;
    uint64_t paused_until;
    cc_list_t pending_connections; /* Oldest first. */
    size_t pending_count;
    size_t
        handshake_count; /* Admitted lines that the owner has yet to trust. It keeps the count. */
    const unsigned char *key;
    cc_on_hello_fn on_hello;
    void *data;
} cc_acceptor_t;

/* The caller then sets `listener`, which the lobby owns. */
void cc_acceptor_init(cc_acceptor_t *acceptor, const unsigned char *key, cc_on_hello_fn on_hello,
                      void *data);

/* When to drop a stranger or an unproven line. It is sooner while they are many. */
uint64_t cc_acceptor_expiry(const cc_acceptor_t *acceptor, const cc_framed_socket_t *sock);

void cc_acceptor_watch(cc_acceptor_t *acceptor, cc_poller_t *poller);

/*
 * Accepts, reads hellos, and admits or drops. With a null poller it tries every socket. An error
 * means that a connection had to be left waiting or was lost; the lobby goes on working.
 */
ccomm_status_t cc_acceptor_serve(cc_acceptor_t *acceptor, const cc_poller_t *poller);

/* May be called again. */
void cc_acceptor_close(cc_acceptor_t *acceptor);

#endif
