#include "bootstrap/handshake.h"

#include <ctype.h>
#include <endian.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/random.h"
#include "base/socket.h"

/* This remedy follows the cause in the error text of every refusal. */
#define HANDSHAKE_REMEDY                                                                          \
    "give every rank the same CCOMM_TOKEN, or run them as one user and give every host the same " \
    "~/" CC_TOKEN_FILE_NAME " (copy it with `scp -p`)"

static bool peer_is_this_user(int fd)
{
    return cc_peer_is_user(fd, geteuid());
}

/*
 * With CC_CREDENTIAL_USER the key is not secret. It need not be, as the kernel guards the socket.
 */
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

/*
 * Returns the Unix socket at which a root awaits the ranks of its own host. The port is part of the
 * name, so that no other listener can redirect a rank to the root of another job.
 */
static cc_address_t handshake_local_address(const cc_rendezvous_address_t *root_address,
                                            const cc_challenge_t *challenge)
{
    uint64_t words[] = {htole64(challenge->local_seed), htole64(challenge->port)};
    return cc_address_local(cc_siphash(root_address->key, words, sizeof words));
}

/* The rank's half. */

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

/*
 * Answers a challenge that came over TCP when there is no secret. If the root's Unix socket is on
 * this host, the handshake starts again there. Otherwise the rank proves that it has the token
 * file.
 */
static ccomm_status_t try_unix_socket_or_prove(cc_handshake_t *handshake,
                                               cc_rendezvous_address_t *root_address,
                                               const cc_hello_t *hello)
{
    cc_address_t address = handshake_local_address(root_address, &handshake->challenge);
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

    /*
     * If the root is on another host, any user here could have taken that name, so it means
     * nothing.
     */
    if (cc_address_is_own(&handshake->address)) {
        if (status == CCOMM_OK)
            return prove(handshake, root_address, hello, CC_CREDENTIAL_NONE);
        /*
         * If the Unix socket is missing once, the root may just have ended. If the same socket is
         * missing twice, the root is on another host, behind a proxy.
         */
        if (status == CCOMM_PENDING || handshake->missed_seed != handshake->challenge.local_seed) {
            handshake->missed_seed = handshake->challenge.local_seed;
            return cc_fail(CCOMM_ERR_PEER_LOST, "its Unix socket took no connection");
        }
    }
    handshake->lacks_token_file = cc_token_file_load(&root_address->token_file) != CCOMM_OK;
    return prove(handshake, root_address, hello,
                 handshake->lacks_token_file ? CC_CREDENTIAL_NONE : CC_CREDENTIAL_FILE);
}

/* A rank that has no credential still says so, which lets the root explain that rank's absence. */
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
    /* Anybody may have sent this text, and it may end up on a terminal. */
    for (char *letter = cause; *letter; letter++)
        if (iscntrl((unsigned char)*letter))
            *letter = '?';
    if (!handshake->challenged)
        return cc_fail(CCOMM_ERR_MISMATCH, "%s", cause);

    bool has_local_cause =
        handshake->lacks_token_file && cc_token_file_load(&root_address->token_file) != CCOMM_OK;
    return cc_fail(CCOMM_ERR_MISMATCH, "%s: " HANDSHAKE_REMEDY,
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

/* The root's half. */

static ccomm_status_t load_roots_file(cc_token_file_t *file)
{
    ccomm_status_t status = cc_token_file_load(file);
    if (status == CCOMM_OK || (status == CCOMM_ERR_SYSTEM && (errno == EMFILE || errno == ENFILE)))
        return status;
    return cc_fail(CCOMM_ERR_MISMATCH, "on rank 0's host, %s", ccomm_last_error());
}

/* Checks that the root accepts this kind of credential over this socket. */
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

/*
 * Checks a PROOF, and queues the WELCOME. It sets the session's key, and the caller must have set
 * the session's token. CCOMM_ERR_MISMATCH means that the rank must be refused, for the cause in the
 * error text. Any other error is a shortage in this process.
 */
static ccomm_status_t handshake_verify(cc_rendezvous_address_t *root_address,
                                       const cc_hello_t *hello, const cc_challenge_t *challenge,
                                       cc_reader_t proof, cc_framed_socket_t *sock,
                                       cc_session_t *session)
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
    /* This key encrypts nothing else, since the root's nonce is new for each session. */
    cc_cipher(session->key, 0, encrypted, sizeof encrypted);
    cc_writer_t body = {0};
    cc_write_bytes(&body, encrypted, sizeof encrypted);
    cc_mac_append(&body, CC_FRAME_WELCOME, session->key);
    return cc_framed_socket_queue(sock, CC_FRAME_WELCOME, &body);
}

typedef struct pending {
    cc_list_t node;
    cc_framed_socket_t *sock;
    cc_hello_t hello;
    cc_challenge_t challenge;
} pending_handshake_t;

void cc_handshake_server_refuse(const cc_handshake_server_t *handshakes, cc_framed_socket_t *sock,
                                bool with_mac)
{
    cc_refusal_t refusal = {.next_attempt = handshakes->attempt};
    cc_failure_keep(&refusal.failure, CCOMM_ERR_MISMATCH);
    cc_writer_t body = {0};
    cc_refusal_write(&body, &refusal);
    if (with_mac)
        cc_mac_append(&body, CC_FRAME_REFUSAL, handshakes->token);
    if (cc_framed_socket_queue(sock, CC_FRAME_REFUSAL, &body) == CCOMM_OK)
        cc_framed_socket_flush(sock);
}

/*
 * Refuses a process, for the cause in this thread's error text. The process may have nothing to do
 * with the job, so the rendezvous goes on. It may also be a rank for which the others will wait in
 * vain, so the user is warned.
 */
static void refuse_unauthenticated(cc_handshake_server_t *handshakes, cc_framed_socket_t *sock,
                                   int rank, const char *remedy)
{
    cc_address_t peer = cc_address_of_peer(sock->fd);
    cc_handshake_server_refuse(handshakes, sock, false);
    if (handshakes->first_refused[0])
        return;
    peer = cc_address_with_port(&peer, 0);
    snprintf(handshakes->first_refused, sizeof handshakes->first_refused,
             "a process on %s was refused as rank %d, because %s",
             cc_address_is_own(&peer) ? "the root's host" : cc_address_text(&peer).text, rank,
             ccomm_last_error());
    cc_log(handshakes->logger, CCOMM_LOG_WARN, "%s%s", handshakes->first_refused, remedy);
}

static void remove_handshake(cc_handshake_server_t *handshakes, pending_handshake_t *pending)
{
    cc_framed_socket_close(&pending->sock);
    cc_list_remove(&pending->node);
    handshakes->acceptors[CC_MAIN_ACCEPTOR].handshake_count--;
    free(pending);
}

/* Takes over the socket. */
static ccomm_status_t send_challenge(cc_handshake_server_t *handshakes, cc_framed_socket_t *sock,
                                     const cc_hello_t *hello)
{
    pending_handshake_t *pending = malloc(sizeof *pending);
    if (!pending) {
        cc_framed_socket_close(&sock);
        return cc_fail_no_memory("a rank that joins");
    }
    *pending =
        (pending_handshake_t){.sock = sock, .hello = *hello, .challenge = handshakes->challenge};
    cc_list_append(&handshakes->pending_handshakes, &pending->node);
    handshakes->acceptors[CC_MAIN_ACCEPTOR].handshake_count++;

    ccomm_status_t status = cc_random(&pending->challenge.nonce, sizeof pending->challenge.nonce);
    if (status != CCOMM_OK)
        return status;
    cc_writer_t body = {0};
    cc_challenge_write(&body, &pending->challenge);
    return cc_framed_socket_queue(sock, CC_FRAME_CHALLENGE, &body);
}

static void handle_hello(void *data, cc_framed_socket_t *sock, const cc_hello_t *hello)
{
    cc_handshake_server_t *handshakes = data;
    if (hello->version == CC_PROTOCOL_VERSION) {
        cc_failure_keep(&handshakes->failure, send_challenge(handshakes, sock, hello));
        return;
    }
    cc_describe("rank %d speaks protocol version %u, and the meeting's libccomm %s speaks %d: "
                "load the same library in every rank",
                hello->rank, hello->version, ccomm_version(), CC_PROTOCOL_VERSION);
    /* Only at a single-use address is the key secret, so that a HELLO shows a member of the job. */
    if (handshakes->root_address.single_use)
        handshakes->callbacks.on_other_version(handshakes->callbacks.data, hello);
    refuse_unauthenticated(handshakes, sock, hello->rank, "");
    cc_framed_socket_close(&sock);
}

static void handle_proof(cc_handshake_server_t *handshakes, pending_handshake_t *pending,
                         cc_reader_t proof)
{
    cc_session_t session;
    memcpy(session.token, handshakes->token, sizeof session.token);
    ccomm_status_t status = handshake_verify(&handshakes->root_address, &pending->hello,
                                             &pending->challenge, proof, pending->sock, &session);
    if (status == CCOMM_ERR_MISMATCH)
        refuse_unauthenticated(handshakes, pending->sock, pending->hello.rank,
                               ". If it belongs to this job, " HANDSHAKE_REMEDY);
    if (status != CCOMM_OK)
        return;
    handshakes->callbacks.on_authenticated(handshakes->callbacks.data, pending->sock,
                                           &pending->hello, &session);
    pending->sock = NULL;
}

/*
 * At a single-use address a handshake never expires. The ranks there dial only once, and their
 * HELLO has already shown the secret.
 */
static uint64_t handshake_expiry(const cc_handshake_server_t *handshakes,
                                 const pending_handshake_t *pending)
{
    if (handshakes->root_address.single_use)
        return CCOMM_NEVER;
    uint64_t at_main = cc_acceptor_expiry(&handshakes->acceptors[CC_MAIN_ACCEPTOR], pending->sock);
    uint64_t at_local =
        cc_acceptor_expiry(&handshakes->acceptors[CC_LOCAL_ACCEPTOR], pending->sock);
    return at_main < at_local ? at_main : at_local;
}

static void serve_handshake(cc_handshake_server_t *handshakes, pending_handshake_t *pending,
                            const cc_poller_t *poller)
{
    cc_framed_socket_flush(pending->sock);
    /*
     * An expired connection is read once more, since this process may be the one that was stopped.
     */
    bool expired = cc_now() >= handshake_expiry(handshakes, pending);
    if (!expired && !cc_poller_ready(poller, pending->sock->slot))
        return;
    cc_frame_t *frame = NULL;
    ccomm_status_t status = cc_framed_socket_receive(pending->sock, &frame);
    if (status == CCOMM_PENDING && !expired)
        return;
    if (status == CCOMM_ERR_NO_MEMORY)
        cc_failure_keep(&handshakes->failure, status);
    if (status == CCOMM_OK && frame->header.type == CC_FRAME_PROOF)
        handle_proof(handshakes, pending, cc_reader_of(&frame->body));
    cc_frame_free(frame);
    remove_handshake(handshakes, pending);
}

static bool has_pending_connections(const cc_handshake_server_t *handshakes)
{
    size_t count = handshakes->root_address.single_use
                       ? 0
                       : handshakes->acceptors[CC_MAIN_ACCEPTOR].handshake_count;
    for (int i = 0; i < CC_ACCEPTOR_COUNT; i++)
        count += handshakes->acceptors[i].pending_count;
    return count > 0;
}

ccomm_status_t cc_handshake_server_serve(cc_handshake_server_t *handshakes,
                                         const cc_poller_t *poller)
{
    /* A shortage of descriptors is not fatal while untrusted connections hold some of them. */
    for (int i = 0; i < CC_ACCEPTOR_COUNT; i++) {
        ccomm_status_t status = cc_acceptor_serve(&handshakes->acceptors[i], poller);
        if (status == CCOMM_ERR_NO_MEMORY || !has_pending_connections(handshakes))
            cc_failure_keep(&handshakes->failure, status);
    }
    CC_LIST_EACH (node, &handshakes->pending_handshakes)
        serve_handshake(handshakes, CC_CONTAINER(node, pending_handshake_t, node), poller);
    return cc_failure_raise(&handshakes->failure);
}

void cc_handshake_server_watch(cc_handshake_server_t *handshakes, cc_poller_t *poller)
{
    for (int i = 0; i < CC_ACCEPTOR_COUNT; i++)
        cc_acceptor_watch(&handshakes->acceptors[i], poller);
    CC_LIST_EACH (node, &handshakes->pending_handshakes) {
        pending_handshake_t *pending = CC_CONTAINER(node, pending_handshake_t, node);
        cc_framed_socket_watch(pending->sock, poller);
        cc_poller_until(poller, handshake_expiry(handshakes, pending));
    }
}

/* The Unix socket's name is random, so that no other program can take it first. */
static ccomm_status_t open_local_acceptor(cc_handshake_server_t *handshakes)
{
    cc_challenge_t *common = &handshakes->challenge;
    ccomm_status_t status = cc_random(&common->local_seed, sizeof common->local_seed);
    if (status != CCOMM_OK)
        return status;
    cc_address_t local = handshake_local_address(&handshakes->root_address, common);
    return cc_socket_listen(&local, &handshakes->acceptors[CC_LOCAL_ACCEPTOR].listener);
}

ccomm_status_t cc_handshake_server_open(cc_handshake_server_t *handshakes, int listener,
                                        const cc_rendezvous_address_t *root_address,
                                        uint32_t attempt, const cc_logger_t *logger,
                                        const cc_handshake_server_callbacks_t *callbacks)
{
    cc_address_t bound = cc_address_of_socket(listener);
    *handshakes = (cc_handshake_server_t){
        .root_address = *root_address,
        .attempt = attempt,
        .logger = logger,
        .callbacks = *callbacks,
        .challenge = {.user = geteuid(),
                      .port = cc_address_port(&bound),
                      .has_secret = root_address->has_secret},
    };
    cc_list_init(&handshakes->pending_handshakes);
    for (int i = 0; i < CC_ACCEPTOR_COUNT; i++)
        cc_acceptor_init(&handshakes->acceptors[i], handshakes->root_address.key, handle_hello,
                         handshakes);
    handshakes->acceptors[CC_MAIN_ACCEPTOR].listener = listener;

    ccomm_status_t status = cc_random(handshakes->token, sizeof handshakes->token);
    if (status != CCOMM_OK || root_address->has_secret || bound.any.sa_family == AF_UNIX)
        return status;
    return open_local_acceptor(handshakes);
}

void cc_handshake_server_close(cc_handshake_server_t *handshakes)
{
    for (int i = 0; i < CC_ACCEPTOR_COUNT; i++)
        cc_acceptor_close(&handshakes->acceptors[i]);
    for (cc_list_t *node; (node = cc_list_take(&handshakes->pending_handshakes));)
        remove_handshake(handshakes, CC_CONTAINER(node, pending_handshake_t, node));
}
