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
#ifndef CC_BOOTSTRAP_HANDSHAKE_H
#define CC_BOOTSTRAP_HANDSHAKE_H

#include "bootstrap/line.h"
#include "bootstrap/place.h"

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

/* Where a root awaits the ranks of its own host. */
cc_address_t cc_handshake_local_address(const cc_rendezvous_address_t *root_address,
                                        const cc_challenge_t *challenge);

/*
 * The root's half. It answers a PROOF with a WELCOME, and sets the key of the session, whose token
 * the caller has set. CCOMM_ERR_MISMATCH means that the rank must be refused, for the cause in the
 * error text. Any other error is a shortage in this process.
 */
ccomm_status_t cc_handshake_verify(cc_rendezvous_address_t *root_address, const cc_hello_t *hello,
                                   const cc_challenge_t *challenge, cc_reader_t proof,
                                   cc_framed_socket_t *sock, cc_session_t *session);

/* The remedy for any refusal, to follow its cause. */
#define CC_HANDSHAKE_REMEDY                                                                       \
    "give every rank the same CCOMM_TOKEN, or run them as one user and give every host the same " \
    "~/" CC_TOKEN_FILE_NAME " (copy it with `scp -p`)"

#endif
