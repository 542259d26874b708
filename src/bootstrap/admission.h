/*
 * The root's listeners, and its half of each handshake (see handshake.h). A process that is in its
 * handshake may be anybody, so the root hears of it only once it has proved that it belongs.
 */
#ifndef CC_BOOTSTRAP_ADMISSION_H
#define CC_BOOTSTRAP_ADMISSION_H

#include "bootstrap/handshake.h"
#include "bootstrap/lobby.h"

typedef struct cc_handshake_server_callbacks {
    void *data;
    /* Takes over the line, whose WELCOME is queued and has not left. */
    void (*on_authenticated)(void *data, cc_framed_socket_t *sock, const cc_hello_t *hello,
                             const cc_session_t *session);
    /* A rank of this job speaks another protocol version, as this thread's error text says. */
    void (*on_other_version)(void *data, const cc_hello_t *hello);
} cc_handshake_server_callbacks_t;

/* The second is the Unix socket of the handshake, if the first is TCP and there is no secret. */
enum {
    CC_MAIN_ACCEPTOR,
    CC_LOCAL_ACCEPTOR,
    CC_ACCEPTOR_COUNT,
};

typedef struct cc_handshake_server {
    cc_rendezvous_address_t root_address;
    uint32_t attempt;
    const cc_logger_t *logger;
    cc_handshake_server_callbacks_t callbacks;
    unsigned char token[CC_TOKEN_BYTES]; /* Of the communicator that is forming. */
    cc_challenge_t challenge;            /* All but the nonce. */
    cc_acceptor_t acceptors[CC_ACCEPTOR_COUNT];
    cc_list_t pending_handshakes;             /* Those that have been challenged. */
    cc_failure_t failure;                     /* The first shortage that must end the meeting. */
    char first_refused[CC_MESSAGE_BYTES / 2]; /* Who was kept out, and why. */
} cc_handshake_server_t;

/* Takes over `listener`. Close the admission whatever the result, and do not move it. */
ccomm_status_t cc_handshake_server_open(cc_handshake_server_t *handshakes, int listener,
                                        const cc_rendezvous_address_t *root_address,
                                        uint32_t attempt, const cc_logger_t *logger,
                                        const cc_handshake_server_callbacks_t *callbacks);

void cc_handshake_server_watch(cc_handshake_server_t *handshakes, cc_poller_t *poller);

/* Accepts and advances handshakes. An error is a shortage in this process. */
ccomm_status_t cc_handshake_server_serve(cc_handshake_server_t *handshakes,
                                         const cc_poller_t *poller);

/* Sends this thread's error text as a REFUSAL. Only a rank that has its WELCOME can check a seal.
 */
void cc_handshake_server_refuse(const cc_handshake_server_t *handshakes, cc_framed_socket_t *sock,
                                bool with_mac);

/* Closes the listeners, and the connections that have not proved themselves. May be called again.
 */
void cc_handshake_server_close(cc_handshake_server_t *handshakes);

#endif
