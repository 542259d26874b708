#include "bootstrap/handshake.h"

#include <ctype.h>
#include <endian.h>
#include <errno.h>
#include <string.h>
#include <unistd.h>

static bool peer_is_this_user(int fd)
{
    return cc_peer_is_user(fd, geteuid());
}

/* With CC_CREDENTIAL_USER the key is no secret, and need not be: the kernel guards the socket. */
static void derive_session_key(const cc_rendezvous_address_t *root_address,
                               cc_credential_t credential, const cc_hello_t *hello,
                               const cc_challenge_t *challenge, unsigned char key[CC_KEY_BYTES])
{
    memcpy(key,
           credential == CC_CREDENTIAL_FILE ? root_address->token_file.secret
                                            : root_address->secret,
           CC_KEY_BYTES);
    uint64_t words[] = {credential,   (uint64_t)hello->rank, (uint64_t)hello->size, hello->attempt,
                        hello->nonce, challenge->nonce,      challenge->port};
    for (size_t i = 0; i < sizeof words / sizeof *words; i++)
        words[i] = htole64(words[i]);
    cc_key_mix(key, root_address->key, sizeof root_address->key);
    cc_key_mix(key, words, sizeof words);
}

/* With the port in the name, no listener can send a rank to the root of another job. */
cc_address_t cc_handshake_local_address(const cc_rendezvous_address_t *root_address,
                                        const cc_challenge_t *challenge)
{
    uint64_t words[] = {htole64(challenge->local_seed), htole64(challenge->port)};
    return cc_address_local(cc_siphash(root_address->key, words, sizeof words));
}

ccomm_status_t cc_handshake_start(cc_handshake_t *handshake,
                                  const cc_rendezvous_address_t *root_address,
                                  const cc_hello_t *hello, const cc_address_t *address)
{
    *handshake = (cc_handshake_t){.address = *address, .missed_seed = handshake->missed_seed};
    return cc_framed_socket_dial(address, root_address->key, hello, &handshake->sock);
}

static ccomm_status_t prove(cc_handshake_t *handshake, const cc_rendezvous_address_t *root_address,
                            const cc_hello_t *hello, cc_credential_t credential)
{
    handshake->challenged = true;
    handshake->credential = credential;
    derive_session_key(root_address, credential, hello, &handshake->challenge,
                       handshake->session.key);
    cc_writer_t body = {0};
    cc_write_u32(&body, credential);
    cc_mac_append(&body, CC_FRAME_PROOF, handshake->session.key);
    ccomm_status_t status = cc_framed_socket_queue(handshake->sock, CC_FRAME_PROOF, &body);
    return status == CCOMM_OK ? CCOMM_PENDING : status;
}

/* Without a secret, over TCP: the Unix socket decides if it is there, and else the token file. */
static ccomm_status_t try_unix_socket_or_prove(cc_handshake_t *handshake,
                                               cc_rendezvous_address_t *root_address,
                                               const cc_hello_t *hello)
{
    cc_address_t address = cc_handshake_local_address(root_address, &handshake->challenge);
    cc_framed_socket_t *local = NULL;
    ccomm_status_t status = cc_framed_socket_dial(&address, root_address->key, hello, &local);
    if (status == CCOMM_OK && peer_is_this_user(local->fd)) {
        cc_framed_socket_reset(&handshake->sock);
        handshake->sock = local;
        return CCOMM_PENDING;
    }
    cc_framed_socket_close(&local);
    if (status == CCOMM_ERR_SYSTEM || status == CCOMM_ERR_NO_MEMORY)
        return status;

    /* If the root is elsewhere, any user here could have taken the name, so it means nothing. */
    if (cc_address_is_own(&handshake->address)) {
        if (status == CCOMM_OK)
            return prove(handshake, root_address, hello, CC_CREDENTIAL_NONE);
        /* Missed once, the root may just have ended. Missed twice, it is behind a proxy. */
        if (status == CCOMM_PENDING || handshake->missed_seed != handshake->challenge.local_seed) {
            handshake->missed_seed = handshake->challenge.local_seed;
            return cc_fail(CCOMM_ERR_PEER_LOST, "its Unix socket took no connection");
        }
    }
    handshake->lacks_token_file = cc_token_file_load(&root_address->token_file) != CCOMM_OK;
    return prove(handshake, root_address, hello,
                 handshake->lacks_token_file ? CC_CREDENTIAL_NONE : CC_CREDENTIAL_FILE);
}

/* A rank that has no credential says so, which lets the root explain that rank's absence. */
static ccomm_status_t answer_challenge(cc_handshake_t *handshake,
                                       cc_rendezvous_address_t *root_address,
                                       const cc_hello_t *hello)
{
    const cc_challenge_t *challenge = &handshake->challenge;
    if (challenge->port != cc_address_port(&handshake->address))
        return cc_fail(CCOMM_ERR_PEER_LOST,
                       "port %u is forwarded to port %u, and ranks must dial the root's own",
                       cc_address_port(&handshake->address), challenge->port);
    if (root_address->has_secret)
        return prove(handshake, root_address, hello, CC_CREDENTIAL_SECRET);
    if (challenge->has_secret)
        return prove(handshake, root_address, hello, CC_CREDENTIAL_NONE);
    if (cc_address_of_socket(handshake->sock->fd).any.sa_family != AF_UNIX)
        return try_unix_socket_or_prove(handshake, root_address, hello);
    return prove(handshake, root_address, hello,
                 peer_is_this_user(handshake->sock->fd) ? CC_CREDENTIAL_USER : CC_CREDENTIAL_NONE);
}

static bool take_token(cc_handshake_t *handshake, cc_reader_t body)
{
    cc_session_t *session = &handshake->session;
    if (handshake->credential == CC_CREDENTIAL_NONE ||
        !cc_mac_verify(&body, CC_FRAME_WELCOME, session->key) || body.bytes != CC_TOKEN_BYTES)
        return false;
    cc_read_bytes(&body, session->token, CC_TOKEN_BYTES);
    cc_cipher(session->key, 0, session->token, CC_TOKEN_BYTES);
    return true;
}

static ccomm_status_t explain_refusal(cc_handshake_t *handshake,
                                      cc_rendezvous_address_t *root_address, char *cause)
{
    handshake->refused = true;
    /* The text is a stranger's, and may end up on a terminal. */
    for (char *letter = cause; *letter; letter++)
        if (iscntrl((unsigned char)*letter))
            *letter = '?';
    if (!handshake->challenged)
        return cc_fail(CCOMM_ERR_MISMATCH, "%s", cause);

    bool has_local_cause =
        handshake->lacks_token_file && cc_token_file_load(&root_address->token_file) != CCOMM_OK;
    return cc_fail(CCOMM_ERR_MISMATCH, "%s: " CC_HANDSHAKE_REMEDY,
                   has_local_cause ? ccomm_last_error() : cause);
}

static ccomm_status_t handle_frame(cc_handshake_t *handshake, cc_rendezvous_address_t *root_address,
                                   const cc_hello_t *hello, const cc_frame_t *frame)
{
    cc_frame_type_t type = frame->header.type;
    cc_reader_t body = cc_reader_of(&frame->body);
    cc_refusal_t refusal;
    if (type == CC_FRAME_CHALLENGE && !handshake->challenged &&
        cc_challenge_parse(body, &handshake->challenge))
        return answer_challenge(handshake, root_address, hello);
    if (type == CC_FRAME_WELCOME && take_token(handshake, body))
        return CCOMM_OK;
    if (type == CC_FRAME_REFUSAL && cc_refusal_parse(body, &refusal))
        return explain_refusal(handshake, root_address, refusal.failure.message);
    return cc_fail(CCOMM_ERR_PEER_LOST, "another program or job answered");
}

ccomm_status_t cc_handshake_step(cc_handshake_t *handshake, cc_rendezvous_address_t *root_address,
                                 const cc_hello_t *hello)
{
    cc_frame_t *frame;
    cc_framed_socket_flush(handshake->sock);
    ccomm_status_t status = cc_framed_socket_receive(handshake->sock, &frame);
    if (status != CCOMM_OK)
        return status;
    status = handle_frame(handshake, root_address, hello, frame);
    cc_frame_free(frame);
    return status;
}

static ccomm_status_t load_roots_file(cc_token_file_t *file)
{
    ccomm_status_t status = cc_token_file_load(file);
    if (status == CCOMM_OK || (status == CCOMM_ERR_SYSTEM && (errno == EMFILE || errno == ENFILE)))
        return status;
    return cc_fail(CCOMM_ERR_MISMATCH, "on rank 0's host, %s", ccomm_last_error());
}

/* Whether the root takes this kind of credential over this socket. */
static ccomm_status_t check_credential(cc_rendezvous_address_t *root_address, uint32_t credential,
                                       int fd)
{
    if (root_address->has_secret != (credential == CC_CREDENTIAL_SECRET))
        return cc_fail(CCOMM_ERR_MISMATCH, "CCOMM_TOKEN is set for only one of them");
    if (root_address->has_secret || (credential == CC_CREDENTIAL_USER && peer_is_this_user(fd)))
        return CCOMM_OK;
    if (credential == CC_CREDENTIAL_FILE)
        return load_roots_file(&root_address->token_file);
    cc_address_t peer = cc_address_of_peer(fd);
    return cc_fail(CCOMM_ERR_MISMATCH, "%s",
                   cc_address_is_own(&peer) ? "they belong to different users"
                                            : "the other host has no token file that it can use");
}

ccomm_status_t cc_handshake_verify(cc_rendezvous_address_t *root_address, const cc_hello_t *hello,
                                   const cc_challenge_t *challenge, cc_reader_t proof,
                                   cc_framed_socket_t *sock, cc_session_t *session)
{
    cc_reader_t unchecked = proof;
    uint32_t credential = cc_read_u32(&unchecked);
    ccomm_status_t status = check_credential(root_address, credential, sock->fd);
    if (status != CCOMM_OK)
        return status;
    derive_session_key(root_address, (cc_credential_t)credential, hello, challenge, session->key);
    if (!cc_mac_verify(&proof, CC_FRAME_PROOF, session->key))
        return cc_fail(CCOMM_ERR_MISMATCH, "%s",
                       root_address->has_secret ? "their values of CCOMM_TOKEN differ"
                                                : "their hosts share no secret");

    unsigned char encrypted[CC_TOKEN_BYTES];
    memcpy(encrypted, session->token, sizeof encrypted);
    /* The key encrypts nothing else, since the root's nonce is new for each session. */
    cc_cipher(session->key, 0, encrypted, sizeof encrypted);
    cc_writer_t body = {0};
    cc_write_bytes(&body, encrypted, sizeof encrypted);
    cc_mac_append(&body, CC_FRAME_WELCOME, session->key);
    return cc_framed_socket_queue(sock, CC_FRAME_WELCOME, &body);
}
