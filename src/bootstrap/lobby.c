#include "bootstrap/lobby.h"

#include "base/clock.h"
#include "base/socket.h"

/* A rank says hello as it connects, so only one that is frozen can run into these. */
#define STRANGER_TIMEOUT (60 * CC_SECOND)
#define CROWDED_STRANGER_TIMEOUT (2 * CC_SECOND)

#define PAUSE_AFTER_FAILURE (20 * CC_MILLISECOND)

enum {
    CROWD = 64,
    /* So that a flood of connections cannot keep the thread from its other sockets. */
    ACCEPTS_PER_ROUND = 64,
};

void cc_lobby_init(cc_lobby_t *lobby, const unsigned char *key, cc_admit_fn admit, void *data)
{
    *lobby = (cc_lobby_t){.listener = -1, .key = key, .admit = admit, .data = data};
    cc_list_init(&lobby->strangers);
}

uint64_t cc_lobby_expiry(const cc_lobby_t *lobby, const cc_line_t *line)
{
    bool crowded = lobby->stranger_count + lobby->unproven_count > CROWD || lobby->paused_until;
    return line->opened_at + (crowded ? CROWDED_STRANGER_TIMEOUT : STRANGER_TIMEOUT);
}

void cc_lobby_watch(cc_lobby_t *lobby, cc_poller_t *poller)
{
    lobby->slot = 0;
    if (lobby->listener < 0)
        return;
    if (lobby->paused_until)
        cc_poller_until(poller, lobby->paused_until);
    else
        lobby->slot = cc_poller_watch(poller, lobby->listener, POLLIN);
    CC_LIST_EACH (node, &lobby->strangers) {
        cc_line_t *stranger = CC_CONTAINER(node, cc_line_t, node);
        cc_line_watch(stranger, poller);
        cc_poller_until(poller, cc_lobby_expiry(lobby, stranger));
    }
}

static ccomm_status_t accept_strangers(cc_lobby_t *lobby, size_t most)
{
    lobby->paused_until = 0;
    for (size_t i = 0; i < most; i++) {
        int fd;
        cc_line_t *stranger;
        ccomm_status_t status = cc_socket_accept(lobby->listener, &fd);
        if (status == CCOMM_PENDING)
            break;
        if (status == CCOMM_OK)
            status = cc_line_create(fd, &stranger);
        if (status != CCOMM_OK) {
            lobby->paused_until = cc_deadline_after(PAUSE_AFTER_FAILURE);
            return status;
        }
        cc_list_append(&lobby->strangers, &stranger->node);
        lobby->stranger_count++;
    }
    return CCOMM_OK;
}

static ccomm_status_t hear(cc_lobby_t *lobby, cc_line_t *stranger, bool ready)
{
    /* A last look before it is dropped, since this process may be the one that was stopped. */
    bool expired = cc_now() >= cc_lobby_expiry(lobby, stranger);
    cc_frame_t *frame = NULL;
    ccomm_status_t status = ready || expired ? cc_line_receive(stranger, &frame) : CCOMM_PENDING;
    if (status == CCOMM_PENDING && !expired)
        return CCOMM_OK;

    cc_list_remove(&stranger->node);
    lobby->stranger_count--;
    cc_hello_t hello;
    if (status == CCOMM_OK && frame->header.type == CC_FRAME_HELLO &&
        cc_hello_parse(cc_reader_of(&frame->body), lobby->key, &hello)) {
        stranger->slot = 0;
        lobby->admit(lobby->data, stranger, &hello);
    } else {
        cc_line_close(&stranger);
    }
    cc_frame_free(frame);
    return status == CCOMM_ERR_NO_MEMORY ? status : CCOMM_OK;
}

ccomm_status_t cc_lobby_serve(cc_lobby_t *lobby, const cc_poller_t *poller)
{
    if (lobby->listener < 0)
        return CCOMM_OK;
    cc_failure_t failure = {0};
    if (!poller)
        cc_failure_keep(&failure, accept_strangers(lobby, CCOMM_MAX_RANKS));
    else if (cc_poller_ready(poller, lobby->slot) && cc_now() >= lobby->paused_until)
        cc_failure_keep(&failure, accept_strangers(lobby, ACCEPTS_PER_ROUND));

    CC_LIST_EACH (node, &lobby->strangers) {
        cc_line_t *stranger = CC_CONTAINER(node, cc_line_t, node);
        bool ready = !poller || cc_poller_ready(poller, stranger->slot);
        cc_failure_keep(&failure, hear(lobby, stranger, ready));
    }
    return cc_failure_raise(&failure);
}

void cc_lobby_close(cc_lobby_t *lobby)
{
    cc_socket_close(&lobby->listener);
    for (cc_list_t *node; (node = cc_list_take(&lobby->strangers));) {
        cc_line_t *stranger = CC_CONTAINER(node, cc_line_t, node);
        cc_line_close(&stranger);
    }
    lobby->stranger_count = 0;
}
