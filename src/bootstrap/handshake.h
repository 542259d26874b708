/*
 * How a rank and the root authenticate each other, before either believes anything else.
 *
 *   rank: HELLO      under the place's key, which names the job and need not be secret
 *   root: CHALLENGE  a nonce, and what the rank needs to choose its credential
 *   rank: PROOF      the credential's kind, sealed with the session key
 *   root: WELCOME    the communicator's token, encrypted and sealed with the session key,
 *         or REFUSAL, which anybody could have sent and which is therefore only advice
 *
 * The session key comes from the credential, both nonces and the root's port. So a recording is of
 * no use later, and a listener at another port cannot stand in for the root. After this the rank
 * seals its frames with the session key, and the root seals its own with the token. Whoever relays
 * the bytes can drop them, but can neither alter them nor learn the token.
 *
 * The credential is the id's key or CCOMM_TOKEN, if there is one. Otherwise a rank on the root's
 * host moves to the Unix socket that the challenge names, where the kernel tells each end the
 * other's user, and a rank on another host uses the token file.
 */
/*
 * The root's listeners, and its half of each handshake (see handshake.h). A process that is in its
 * handshake may be anybody, so the root hears of it only once it has proved that it belongs.
 */
#ifndef CC_BOOTSTRAP_HANDSHAKE_H
#define CC_BOOTSTRAP_HANDSHAKE_H

#include "bootstrap/framed_socket.h"
#include "bootstrap/rendezvous_address.h"

/* What both ends know once the handshake has succeeded. */
typedef struct cc_session {
    unsigned char key[CC_KEY_BYTES];
    unsigned char token[CC_TOKEN_BYTES];
} cc_session_t;

/* A rank's handshakes with one address, one after another. Starts zeroed. */
typedef struct cc_handshake {
    cc_framed_socket_t *sock; /* Null while none is running. */
    cc_address_t address;
    bool challenged;
    cc_challenge_t challenge;
    cc_credential_t credential;
    bool lacks_token_file;
    bool refused;
    uint64_t missed_seed; /* Of a Unix socket that was not there. */
    cc_session_t session;
} cc_handshake_t;

/* Dials as cc_framed_socket_dial() does. */
ccomm_status_t cc_handshake_start(cc_handshake_t *handshake,
                                  const cc_rendezvous_address_t *root_address,
                                  const cc_hello_t *hello, const cc_address_t *address);

/*
 * Returns CCOMM_PENDING until the handshake ends. After CCOMM_OK the caller takes the line and the
 * session. After an error it closes the line, and `refused` tells whether the listener seemed to be
 * a root that will not have this rank. The error text then has the cause and the remedy.
 */
ccomm_status_t cc_handshake_step(cc_handshake_t *handshake, cc_rendezvous_address_t *root_address,
                                 const cc_hello_t *hello);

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
