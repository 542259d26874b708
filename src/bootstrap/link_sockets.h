/*
 * Authenticated TCP sockets between two ranks, for a link's own traffic. They arrive at the
 * bootstrap's TCP listener, so a link needs no listener or handshake of its own.
 *
 *   1. One rank calls cc_link_socket_expect(), and sends the challenge to its peer in a message.
 *   2. The peer calls cc_link_socket_dial() with that challenge.
 *   3. The two control threads exchange the HELLO and the WELCOME that group.h describes.
 *   4. Each rank calls cc_link_socket_take(), and from then on owns a plain socket.
 *
 * Each end challenges the other. The HELLO proves the communicator's token over the listener's
 * challenge, which is accepted only once, and the WELCOME proves it over the dialler's nonce. So a
 * recording of either frame is of no use later.
 *
 * None of these functions blocks, and any thread may call them. A pair of ranks may open any number
 * of sockets at once.
 */
#ifndef CC_BOOTSTRAP_LINK_SOCKETS_H
#define CC_BOOTSTRAP_LINK_SOCKETS_H

#include "bootstrap/framed_socket.h"

/* One end of a socket that is being opened. Free it before the bootstrap is closed. */
typedef struct cc_link_socket cc_link_socket_t;

/* Allows `peer` one connection, for which it must present `challenge`. It fails if no descriptor is
 * left. */
ccomm_status_t cc_link_socket_expect(cc_bootstrap_t *bootstrap, int peer, uint64_t *challenge,
                                     cc_link_socket_t **link_socket);

/* Starts to connect to a peer that expects it. This uses TCP even within a node. */
ccomm_status_t cc_link_socket_dial(cc_bootstrap_t *bootstrap, int peer, uint64_t challenge,
                                   cc_link_socket_t **link_socket);

/*
 * Gives the caller the socket, or returns CCOMM_PENDING. After any other result, the link socket
 * may only be freed. Once this has succeeded at the end that dialled, it succeeds at the other end
 * too. Only the end that dialled has a deadline.
 */
ccomm_status_t cc_link_socket_take(cc_link_socket_t *link_socket, int *fd);

/* Closes the socket, unless it was taken. Sets `*link_socket` to null, and ignores null. */
void cc_link_socket_free(cc_link_socket_t **link_socket);

/* The remaining functions are for the control thread. */

/* Takes over a connection whose HELLO has CC_DIAL_LINK, and whose WELCOME is queued but unsent. */
void cc_link_sockets_accept(cc_bootstrap_t *bootstrap, cc_framed_socket_t *sock,
                            const cc_hello_t *hello);

/* Frees the descriptors that are held for expected connections, once an accept has failed. */
void cc_link_sockets_release_spares(cc_bootstrap_t *bootstrap);

/* Advances this rank's dials. */
void cc_link_sockets_serve(cc_bootstrap_t *bootstrap);
void cc_link_sockets_watch(cc_bootstrap_t *bootstrap);

#endif
