#include "bootstrap/lobby.h"

#include "base/clock.h"
#include "base/socket.h"

/* A rank says hello as it connects, so only one that is frozen can run into these. */
#define HELLO_TIMEOUT (60 * CC_SECOND)
#define HELLO_TIMEOUT_UNDER_LOAD (2 * CC_SECOND)

#define PAUSE_AFTER_FAILURE (20 * CC_MILLISECOND)

enum {
    MANY_PENDING = 64,
    /* So that a flood of connections cannot keep the thread from its other sockets. */
    ACCEPTS_PER_ROUND = 64,
};

void cc_acceptor_init(cc_acceptor_t *acceptor, const unsigned char *key, cc_on_hello_fn on_hello,
                      void *data)
{
    *acceptor = (cc_acceptor_t){.listener = -1, .key = key, .on_hello = on_hello, .data = data};
    cc_list_init(&acceptor->pending_connections);
}

uint64_t cc_acceptor_expiry(const cc_acceptor_t *acceptor, const cc_framed_socket_t *sock)
{
    bool under_load = acceptor->pending_count + acceptor->handshake_count > MANY_PENDING ||
                      acceptor->paused_until;
    return sock->opened_at + (under_load ? HELLO_TIMEOUT_UNDER_LOAD : HELLO_TIMEOUT);
}

void cc_acceptor_watch(cc_acceptor_t *acceptor, cc_poller_t *poller)
{
    acceptor->slot = 0;
    if (acceptor->listener < 0)
        return;
    if (acceptor->paused_until)
        cc_poller_until(poller, acceptor->paused_until);
    else
        acceptor->slot = cc_poller_watch(poller, acceptor->listener, POLLIN);
    CC_LIST_EACH (node, &acceptor->pending_connections) {
        cc_framed_socket_t *pending = CC_CONTAINER(node, cc_framed_socket_t, node);
        cc_framed_socket_watch(pending, poller);
        cc_poller_until(poller, cc_acceptor_expiry(acceptor, pending));
    }
}

static ccomm_status_t accept_connections(cc_acceptor_t *acceptor, size_t most)
{
    acceptor->paused_until = 0;
    for (size_t i = 0; i < most; i++) {
        int fd;
        cc_framed_socket_t *pending;
        ccomm_status_t status = cc_socket_accept(acceptor->listener, &fd);
        if (status == CCOMM_PENDING)
            break;
        if (status == CCOMM_OK)
            status = cc_framed_socket_create(fd, &pending);
        if (status != CCOMM_OK) {
            acceptor->paused_until = cc_deadline_after(PAUSE_AFTER_FAILURE);
            return status;
        }
        cc_list_append(&acceptor->pending_connections, &pending->node);
        acceptor->pending_count++;
    }
    return CCOMM_OK;
}

static ccomm_status_t receive_hello(cc_acceptor_t *acceptor, cc_framed_socket_t *pending,
                                    bool ready)
{
    /* A last look before it is dropped, since this process may be the one that was stopped. */
    bool expired = cc_now() >= cc_acceptor_expiry(acceptor, pending);
    cc_frame_t *frame = NULL;
    ccomm_status_t status =
        ready || expired ? cc_framed_socket_receive(pending, &frame) : CCOMM_PENDING;
    if (status == CCOMM_PENDING && !expired)
        return CCOMM_OK;

    cc_list_remove(&pending->node);
    acceptor->pending_count--;
    cc_hello_t hello;
    if (status == CCOMM_OK && frame->header.type == CC_FRAME_HELLO &&
        cc_hello_parse(cc_reader_of(&frame->body), acceptor->key, &hello)) {
        pending->slot = 0;
        acceptor->on_hello(acceptor->data, pending, &hello);
    } else {
        cc_framed_socket_close(&pending);
    }
    cc_frame_free(frame);
    return status == CCOMM_ERR_NO_MEMORY ? status : CCOMM_OK;
}

ccomm_status_t cc_acceptor_serve(cc_acceptor_t *acceptor, const cc_poller_t *poller)
{
    if (acceptor->listener < 0)
        return CCOMM_OK;
    cc_failure_t failure = {0};
    if (!poller)
        cc_failure_keep(&failure, accept_connections(acceptor, CCOMM_MAX_RANKS));
    else if (cc_poller_ready(poller, acceptor->slot) && cc_now() >= acceptor->paused_until)
        cc_failure_keep(&failure, accept_connections(acceptor, ACCEPTS_PER_ROUND));

    CC_LIST_EACH (node, &acceptor->pending_connections) {
        cc_framed_socket_t *pending = CC_CONTAINER(node, cc_framed_socket_t, node);
        bool ready = !poller || cc_poller_ready(poller, pending->slot);
        cc_failure_keep(&failure, receive_hello(acceptor, pending, ready));
    }
    return cc_failure_raise(&failure);
}

void cc_acceptor_close(cc_acceptor_t *acceptor)
{
    cc_socket_close(&acceptor->listener);
    for (cc_list_t *node; (node = cc_list_take(&acceptor->pending_connections));) {
        cc_framed_socket_t *pending = CC_CONTAINER(node, cc_framed_socket_t, node);
        cc_framed_socket_close(&pending);
    }
    acceptor->pending_count = 0;
}
