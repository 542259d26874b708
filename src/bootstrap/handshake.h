/*
 * How a rank and the root authenticate each other, before either believes anything else.
 *
 *   rank: HELLO      under the rendezvous address's key, which need not be secret
 *   root: CHALLENGE  a nonce, and what the rank needs to choose its credential
 *   rank: PROOF      the kind of credential, with a MAC under the session key
 *   root: WELCOME    the communicator's token, encrypted and with a MAC under the session key,
 *         or REFUSAL, which anybody could have sent, and which is therefore only advice
 *
 * The session key is made from the credential, both nonces and the root's port. So a recording is
 * of no use later, and a listener at another port cannot stand in for the root. After the
 * handshake, the rank's frames have a MAC under the session key, and the root's have one under the
 * token. Whoever relays the bytes can drop them, but can neither alter them nor learn the token.
 *
 * The credential is the id's key or CCOMM_TOKEN, if there is one. Otherwise a rank on the root's
 * host moves to the Unix socket that the challenge names, where the kernel tells each end the
 * other's user. A rank on another host uses the token file.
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

/* A rank's side of its successive handshakes with one IP address and port. It starts zeroed. */
typedef struct cc_handshake {
    cc_framed_socket_t *sock; /* It is null while no handshake is running. */
    cc_address_t address;
    bool challenged;
    cc_challenge_t challenge;
    cc_credential_t credential;
    bool lacks_token_file;
    bool refused;
    uint64_t missed_seed; /* The seed of the last Unix socket that was missing. */
    cc_session_t session;
} cc_handshake_t;

/* Dials as cc_framed_socket_dial() does. */
ccomm_status_t cc_handshake_start(cc_handshake_t *handshake,
                                  const cc_rendezvous_address_t *root_address,
                                  const cc_hello_t *hello, const cc_address_t *address);

/*
 * Returns CCOMM_PENDING until the handshake ends. After CCOMM_OK the caller takes the socket and
 * the session. After an error the caller closes the socket. `refused` then tells whether the
 * listener seemed to be a root that will not admit this rank, in which case the error text has the
 * cause and the remedy.
 */
ccomm_status_t cc_handshake_step(cc_handshake_t *handshake, cc_rendezvous_address_t *root_address,
                                 const cc_hello_t *hello);

typedef struct cc_handshake_server_callbacks {
    void *data;
    /* Takes over the socket, whose WELCOME is queued but unsent. */
    void (*on_authenticated)(void *data, cc_framed_socket_t *sock, const cc_hello_t *hello,
                             const cc_session_t *session);
    /* A rank of this job speaks another protocol version, as this thread's error text says. */
    void (*on_other_version)(void *data, const cc_hello_t *hello);
} cc_handshake_server_callbacks_t;

/*
 * The local acceptor has the root's Unix socket. It exists only if the main one uses TCP and there
 * is no secret.
 */
enum {
    CC_MAIN_ACCEPTOR,
    CC_LOCAL_ACCEPTOR,
    CC_ACCEPTOR_COUNT,
};

/*
 * The root's listeners, and its side of every handshake. A process in a handshake may be anybody,
 * so the root learns of it only once it has proved that it belongs to the job.
 */
typedef struct cc_handshake_server {
    cc_rendezvous_address_t root_address;
    uint32_t attempt;
    const cc_logger_t *logger;
    cc_handshake_server_callbacks_t callbacks;
    unsigned char token[CC_TOKEN_BYTES]; /* The token of the communicator that is forming. */
    cc_challenge_t challenge; /* What all challenges share, which is everything but the nonce. */
    cc_acceptor_t acceptors[CC_ACCEPTOR_COUNT];
    cc_list_t pending_handshakes; /* The connections that have yet to answer their challenge. */
    cc_failure_t failure;         /* The first shortage that must end the rendezvous. */
    char first_refused[CC_MESSAGE_BYTES / 2]; /* Which process was refused first, and why. */
} cc_handshake_server_t;

/* Takes over `listener`. The server must be closed whatever the result, and must not be moved. */
ccomm_status_t cc_handshake_server_open(cc_handshake_server_t *handshakes, int listener,
                                        const cc_rendezvous_address_t *root_address,
                                        uint32_t attempt, const cc_logger_t *logger,
                                        const cc_handshake_server_callbacks_t *callbacks);

void cc_handshake_server_watch(cc_handshake_server_t *handshakes, cc_poller_t *poller);

/* Accepts connections, and advances their handshakes. An error is a shortage in this process. */
ccomm_status_t cc_handshake_server_serve(cc_handshake_server_t *handshakes,
                                         const cc_poller_t *poller);

/*
 * Sends this thread's error text as a REFUSAL. Only a rank that has had its WELCOME can check a
 * MAC.
 */
void cc_handshake_server_refuse(const cc_handshake_server_t *handshakes, cc_framed_socket_t *sock,
                                bool with_mac);

/*
 * Closes the listeners, and every connection that is still in its handshake. It may be called more
 * than once.
 */
void cc_handshake_server_close(cc_handshake_server_t *handshakes);

#endif
