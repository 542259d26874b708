#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

#include "base/socket.h"
#include "links/tcp/state.h"

enum {
    /* Beyond the awaited peers. Past this the oldest caller is dropped, and a peer calls again. */
    MAX_STRANGERS = 32,
    ACCEPTS_PER_TURN = 16,
};

typedef struct caller {
    cc_list_t node;
    cc_greeter_t greeter;
} caller_t;

typedef struct cc_tcp_lobby {
    cc_list_t node;
    cc_tcp_link_t *link;
    cc_tcp_watched_t watched;
    cc_address_t address; /* With port 0. */
    uint16_t port;
    int listener;
    unsigned awaited;
    unsigned caller_count;
    cc_list_t callers;
    bool serving;
} lobby_t;

static bool watch(lobby_t *lobby, int operation, int fd)
{
    struct epoll_event event = {EPOLLIN, {.ptr = &lobby->watched}};
    return epoll_ctl(lobby->link->base.wake_fd, operation, fd, &event) == 0;
}

/* Returns the caller's socket. */
static int release_caller(lobby_t *lobby, caller_t *caller)
{
    int fd = caller->greeter.fd;
    watch(lobby, EPOLL_CTL_DEL, fd);
    cc_list_remove(&caller->node);
    lobby->caller_count--;
    free(caller);
    return fd;
}

static void drop_caller(lobby_t *lobby, cc_list_t *node)
{
    int fd = release_caller(lobby, CC_CONTAINER(node, caller_t, node));
    cc_socket_close(&fd);
}

static void stop_listening(lobby_t *lobby)
{
    if (lobby->listener >= 0)
        watch(lobby, EPOLL_CTL_DEL, lobby->listener);
    cc_socket_close(&lobby->listener);
}

static void close_if_unused(lobby_t *lobby)
{
    if (lobby->awaited > 0 || lobby->serving)
        return;
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): a freed caller has left the list. */
    CC_LIST_EACH (node, &lobby->callers)
        drop_caller(lobby, node);
    stop_listening(lobby);
    cc_list_remove(&lobby->node);
    free(lobby);
}

static ccomm_status_t lobby_open(cc_tcp_link_t *link, const cc_address_t *address, lobby_t **opened)
{
    lobby_t *lobby = malloc(sizeof *lobby);
    if (!lobby)
        return cc_fail_no_memory("a tcp listener");
    *lobby = (lobby_t){
        .link = link, .watched = CC_TCP_WATCHED_LOBBY, .address = *address, .listener = -1};
    cc_list_init(&lobby->callers);
    cc_list_append(&link->lobbies, &lobby->node);

    cc_address_t bound = *address;
    ccomm_status_t status = cc_socket_listen(&bound, &lobby->listener);
    if (status == CCOMM_OK && !watch(lobby, EPOLL_CTL_ADD, lobby->listener))
        status = cc_fail_errno("cannot watch the tcp listener");
    if (status != CCOMM_OK) {
        close_if_unused(lobby);
        return status;
    }
    lobby->port = cc_address_port(&bound);
    *opened = lobby;
    return CCOMM_OK;
}

ccomm_status_t cc_tcp_lobby_join(cc_tcp_endpoint_t *endpoint, const cc_address_t *address,
                                 uint16_t *port)
{
    CC_LIST_EACH (node, &endpoint->link->lobbies) {
        lobby_t *lobby = CC_CONTAINER(node, lobby_t, node);
        if (lobby->listener >= 0 &&
            memcmp(&lobby->address.any, &address->any, cc_address_length(address)) == 0)
            endpoint->lobby = lobby;
    }
    ccomm_status_t status =
        endpoint->lobby ? CCOMM_OK : lobby_open(endpoint->link, address, &endpoint->lobby);
    if (status != CCOMM_OK)
        return status;
    endpoint->lobby->awaited++;
    *port = endpoint->lobby->port;
    return CCOMM_OK;
}

void cc_tcp_lobby_leave(cc_tcp_endpoint_t *endpoint)
{
    lobby_t *lobby = endpoint->lobby;
    if (!lobby)
        return;
    endpoint->lobby = NULL;
    lobby->awaited--;
    close_if_unused(lobby);
}

/* The endpoint whose peer this caller has proved to be, which has then been greeted back. */
static cc_tcp_endpoint_t *welcome(const lobby_t *lobby, const cc_greeter_t *greeter)
{
    CC_LIST_EACH (node, &lobby->link->endpoints) {
        cc_tcp_endpoint_t *endpoint = CC_CONTAINER(node, cc_tcp_endpoint_t, node);
        cc_greeting_t theirs = {.from = endpoint->peer, .to = endpoint->rank};
        if (endpoint->lobby != lobby ||
            !cc_greeting_parse(greeter->bytes, endpoint->token, &theirs) ||
            theirs.offer != endpoint->greeting.offer)
            continue;
        endpoint->greeting.challenge = theirs.challenge;
        return cc_greeter_say(greeter, &endpoint->greeting, endpoint->token) == CCOMM_OK ? endpoint
                                                                                         : NULL;
    }
    return NULL;
}

static void hear(lobby_t *lobby, caller_t *caller)
{
    ccomm_status_t status = cc_greeter_hear(&caller->greeter);
    if (status == CCOMM_PENDING)
        return;
    cc_tcp_endpoint_t *endpoint = status == CCOMM_OK ? welcome(lobby, &caller->greeter) : NULL;
    if (!endpoint) {
        drop_caller(lobby, &caller->node);
        return;
    }
    int fd = release_caller(lobby, caller);
    cc_tcp_lobby_leave(endpoint);
    cc_failure_keep(&endpoint->failure, cc_tcp_attach(endpoint, fd, fd));
}

static void seat(lobby_t *lobby, int fd)
{
    if (lobby->caller_count >= lobby->awaited + MAX_STRANGERS)
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): a freed caller has left the list. */
        drop_caller(lobby, lobby->callers.next);
    caller_t *caller = calloc(1, sizeof *caller);
    if (!caller || !watch(lobby, EPOLL_CTL_ADD, fd)) {
        free(caller);
        cc_socket_close(&fd);
        return;
    }
    caller->greeter.fd = fd;
    cc_list_append(&lobby->callers, &caller->node);
    lobby->caller_count++;
}

/* Without descriptors, closing the listener tells the peers at once, instead of at a deadline. */
static void make_do(lobby_t *lobby)
{
    if (lobby->caller_count > 0) {
        drop_caller(lobby, lobby->callers.next);
        return;
    }
    cc_log(lobby->link->params.logger, CCOMM_LOG_WARN, "tcp: %s", ccomm_last_error());
    stop_listening(lobby);
}

static void serve(lobby_t *lobby)
{
    lobby->serving = true;
    for (int i = 0; i < ACCEPTS_PER_TURN && lobby->listener >= 0; i++) {
        int fd;
        ccomm_status_t status = cc_socket_accept(lobby->listener, &fd);
        if (status == CCOMM_OK) {
            seat(lobby, fd);
            continue;
        }
        if (status != CCOMM_PENDING && i == 0)
            make_do(lobby);
        break;
    }
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): a freed caller has left the list. */
    CC_LIST_EACH (node, &lobby->callers)
        hear(lobby, CC_CONTAINER(node, caller_t, node));
    lobby->serving = false;
    close_if_unused(lobby);
}

void cc_tcp_lobbies_serve(cc_tcp_link_t *link)
{
    CC_LIST_EACH (node, &link->lobbies)
        serve(CC_CONTAINER(node, lobby_t, node));
}
