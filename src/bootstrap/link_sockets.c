#include "bootstrap/link_sockets.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/random.h"
#include "bootstrap/state.h"

#define LONGEST_DIAL (60 * CC_SECOND)

enum {
    /* A listener that is under load hangs up on a HELLO that comes late. */
    MOST_DIALS = 16
};

/* The lock of the message queues guards `node`, `sock`, `spare` and `failure`. */
struct cc_link_socket {
    cc_list_t node; /* In the queues' `link_sockets`, until the handshake has ended. */
    cc_bootstrap_t *bootstrap;
    int peer;
    uint64_t challenge;
    uint64_t deadline;
    int dials;
    int spare;                /* A descriptor that is held for the expected connection, or -1. */
    cc_framed_socket_t *sock; /* Null while the peer is expected and has not yet connected. */
    cc_failure_t failure;
};

static void release_spare(cc_link_socket_t *link_socket)
{
    if (link_socket->spare >= 0)
        close(link_socket->spare);
    link_socket->spare = -1;
}

/* Copies `initial`, and takes over its descriptors whatever the result. */
static ccomm_status_t submit(cc_link_socket_t initial, cc_link_socket_t **link_socket)
{
    cc_link_socket_t *created = malloc(sizeof *created);
    if (!created) {
        cc_framed_socket_close(&initial.sock);
        release_spare(&initial);
        return cc_fail_no_memory("a tcp connection");
    }
    *created = initial;
    cc_message_queues_t *queues = &created->bootstrap->queues;
    pthread_mutex_lock(&queues->lock);
    cc_list_append(&queues->link_sockets, &created->node);
    pthread_mutex_unlock(&queues->lock);
    if (initial.sock)
        cc_poller_wake(queues->poller);
    *link_socket = created;
    return CCOMM_OK;
}

ccomm_status_t cc_link_socket_expect(cc_bootstrap_t *bootstrap, int peer, uint64_t *challenge,
                                     cc_link_socket_t **link_socket)
{
    ccomm_status_t status = cc_random(challenge, sizeof *challenge);
    if (status != CCOMM_OK)
        return status;
    /* The peer would learn of a lack of descriptors only from its dial's deadline. */
    cc_link_socket_t expected = {.bootstrap = bootstrap,
                                 .peer = peer,
                                 .challenge = *challenge,
                                 .spare = eventfd(0, EFD_CLOEXEC)};
    return expected.spare < 0 ? cc_fail_errno("cannot accept a tcp connection")
                              : submit(expected, link_socket);
}

/* `error` is an errno, which is EPROTO if the listener failed to prove that it is the peer. */
static ccomm_status_t fail_dial(const cc_link_socket_t *dial, int error)
{
    const cc_group_t *group = &dial->bootstrap->group;
    cc_address_text_t address = cc_address_text(&group->members[dial->peer].address);
    if (error == EPROTO)
        return cc_fail(CCOMM_ERR_LINK,
                       "what listens at %s is not rank %d: set CCOMM_SOCKET_INTERFACE to a network "
                       "that both ranks are on",
                       address.text, dial->peer);
    return cc_fail(
        CCOMM_ERR_LINK,
        "rank %d cannot reach rank %d at %s: %s; set CCOMM_SOCKET_INTERFACE to a network "
        "that both are on, and let TCP through any firewall",
        group->rank, dial->peer, address.text, strerror(error));
}

static ccomm_status_t connect_to_peer(cc_link_socket_t *dial)
{
    dial->dials++;
    ccomm_status_t status = cc_group_dial(&dial->bootstrap->group, dial->peer, CC_DIAL_LINK,
                                          dial->challenge, &dial->sock);
    return status == CCOMM_PENDING || status == CCOMM_ERR_PEER_LOST ? fail_dial(dial, errno)
                                                                    : status;
}

ccomm_status_t cc_link_socket_dial(cc_bootstrap_t *bootstrap, int peer, uint64_t challenge,
                                   cc_link_socket_t **link_socket)
{
    /* The dial must fail early enough for the set-up to say why, or to go on with another link. */
    uint64_t timeout = bootstrap->group.timeout / 2;
    cc_link_socket_t dial = {
        .bootstrap = bootstrap,
        .peer = peer,
        .challenge = challenge,
        .spare = -1,
        .deadline = cc_deadline_after(timeout < LONGEST_DIAL ? timeout : LONGEST_DIAL),
    };
    ccomm_status_t status = connect_to_peer(&dial);
    return status == CCOMM_OK ? submit(dial, link_socket) : status;
}

ccomm_status_t cc_link_socket_take(cc_link_socket_t *link_socket, int *fd)
{
    cc_message_queues_t *queues = &link_socket->bootstrap->queues;
    pthread_mutex_lock(&queues->lock);
    bool has_ended = cc_list_empty(&link_socket->node);
    pthread_mutex_unlock(&queues->lock);
    ccomm_status_t status = has_ended ? cc_failure_raise(&link_socket->failure) : CCOMM_PENDING;
    if (status != CCOMM_OK)
        return status;
    /* A framed socket never reads past the end of a frame, so no byte of the link's is lost. */
    *fd = link_socket->sock->fd;
    link_socket->sock->fd = -1;
    return CCOMM_OK;
}

void cc_link_socket_free(cc_link_socket_t **link_socket)
{
    cc_link_socket_t *freed = *link_socket;
    if (!freed)
        return;
    cc_message_queues_t *queues = &freed->bootstrap->queues;
    pthread_mutex_lock(&queues->lock);
    cc_list_remove(&freed->node);
    pthread_mutex_unlock(&queues->lock);
    /* The control thread may still be polling the descriptor. That can only wake it in vain. */
    cc_framed_socket_close(&freed->sock);
    release_spare(freed);
    free(freed);
    *link_socket = NULL;
}

/* Needs the lock. */
static cc_link_socket_t *find_expected(cc_message_queues_t *queues, const cc_hello_t *hello)
{
    CC_LIST_EACH (node, &queues->link_sockets) {
        cc_link_socket_t *expected = CC_CONTAINER(node, cc_link_socket_t, node);
        if (!expected->sock && expected->peer == hello->rank &&
            expected->challenge == hello->challenge)
            return expected;
    }
    return NULL;
}

void cc_link_sockets_accept(cc_bootstrap_t *bootstrap, cc_framed_socket_t *sock,
                            const cc_hello_t *hello)
{
    cc_message_queues_t *queues = &bootstrap->queues;
    /* The WELCOME leaves under the lock, so the socket can be taken as soon as the peer has it. */
    pthread_mutex_lock(&queues->lock);
    cc_link_socket_t *expected = find_expected(queues, hello);
    if (expected)
        cc_framed_socket_flush(sock);
    /* A new socket has room for so short a frame, unless the kernel is out of memory. */
    if (expected && !sock->send_error && cc_list_empty(&sock->output)) {
        cc_list_remove(&expected->node);
        release_spare(expected);
        expected->sock = sock;
        sock = NULL;
    }
    pthread_mutex_unlock(&queues->lock);
    cc_framed_socket_close(&sock);
}

static ccomm_status_t await_welcome(cc_link_socket_t *dial)
{
    cc_framed_socket_flush(dial->sock);
    /* An expired dial is read once more, since this process may be the one that was stopped. */
    bool expired = cc_now() >= dial->deadline;
    if (!expired && !cc_poller_ready(&dial->bootstrap->poller, dial->sock->slot))
        return CCOMM_PENDING;
    cc_frame_t *welcome = NULL;
    ccomm_status_t status = cc_framed_socket_receive(dial->sock, &welcome);
    bool was_dropped = status == CCOMM_ERR_PEER_LOST && (errno == ECONNRESET || errno == EPIPE);
    if (was_dropped && !expired && dial->dials < MOST_DIALS) {
        cc_framed_socket_close(&dial->sock);
        status = connect_to_peer(dial);
        return status == CCOMM_OK ? CCOMM_PENDING : status;
    }
    if (status == CCOMM_ERR_PEER_LOST)
        return fail_dial(dial, errno);
    cc_frame_free(welcome);
    return status == CCOMM_PENDING && expired ? fail_dial(dial, ETIMEDOUT) : status;
}

void cc_link_sockets_serve(cc_bootstrap_t *bootstrap)
{
    pthread_mutex_lock(&bootstrap->queues.lock);
    CC_LIST_EACH (node, &bootstrap->queues.link_sockets) {
        cc_link_socket_t *dial = CC_CONTAINER(node, cc_link_socket_t, node);
        ccomm_status_t status = dial->sock ? await_welcome(dial) : CCOMM_PENDING;
        if (status == CCOMM_PENDING)
            continue;
        cc_failure_keep(&dial->failure, status);
        cc_list_remove(node);
    }
    pthread_mutex_unlock(&bootstrap->queues.lock);
}

void cc_link_sockets_release_spares(cc_bootstrap_t *bootstrap)
{
    pthread_mutex_lock(&bootstrap->queues.lock);
    CC_LIST_EACH (node, &bootstrap->queues.link_sockets)
        release_spare(CC_CONTAINER(node, cc_link_socket_t, node));
    pthread_mutex_unlock(&bootstrap->queues.lock);
}

void cc_link_sockets_watch(cc_bootstrap_t *bootstrap)
{
    pthread_mutex_lock(&bootstrap->queues.lock);
    CC_LIST_EACH (node, &bootstrap->queues.link_sockets) {
        cc_link_socket_t *dial = CC_CONTAINER(node, cc_link_socket_t, node);
        if (!dial->sock)
            continue;
        cc_framed_socket_watch(dial->sock, &bootstrap->poller);
        cc_poller_until(&bootstrap->poller, dial->deadline);
    }
    pthread_mutex_unlock(&bootstrap->queues.lock);
}
