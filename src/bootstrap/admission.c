#include "bootstrap/admission.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/random.h"
#include "base/socket.h"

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
 * Refuses a process for the cause in this thread's error text. It may be a stranger, so the meeting
 * goes on. It may also be a rank that the others will wait for in vain, so the user is told.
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

/* Takes over the line. */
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
    /* Only at a one-off place does a hello show that its sender belongs to the job. */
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
    ccomm_status_t status =
        cc_handshake_verify(&handshakes->root_address, &pending->hello, &pending->challenge, proof,
                            pending->sock, &session);
    if (status == CCOMM_ERR_MISMATCH)
        refuse_unauthenticated(handshakes, pending->sock, pending->hello.rank,
                               ". If it belongs to this job, " CC_HANDSHAKE_REMEDY);
    if (status != CCOMM_OK)
        return;
    handshakes->callbacks.on_authenticated(handshakes->callbacks.data, pending->sock,
                                           &pending->hello, &session);
    pending->sock = NULL;
}

/* An id's ranks dial only once, and their hello has shown the secret, so they may take long. */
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
    /* A last look before it is dropped, since this process may be the one that was stopped. */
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
    /* While strangers hold descriptors, a shortage may pass when they are dropped. */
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

/* The Unix socket's name is random, so that nobody can take it first. */
static ccomm_status_t open_local_acceptor(cc_handshake_server_t *handshakes)
{
    cc_challenge_t *common = &handshakes->challenge;
    ccomm_status_t status = cc_random(&common->local_seed, sizeof common->local_seed);
    if (status != CCOMM_OK)
        return status;
    cc_address_t local = cc_handshake_local_address(&handshakes->root_address, common);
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
