#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "base/socket.h"
#include "links/tcp/state.h"

enum {
    PAIR_BUFFER_BYTES = 2 << 20,
    LAST_READS = 64,
};

static bool watch(cc_tcp_endpoint_t *endpoint, int operation, int fd, uint32_t events)
{
    struct epoll_event event = {events, {.ptr = endpoint}};
    return epoll_ctl(endpoint->link->base.wake_fd, operation, fd, &event) == 0;
}

static void close_sockets(cc_tcp_endpoint_t *endpoint)
{
    if (endpoint->in_fd < 0)
        return;
    /* A child that is being forked has a copy, which would keep a closed socket in the epoll. */
    watch(endpoint, EPOLL_CTL_DEL, endpoint->in_fd, 0);
    if (endpoint->out_fd != endpoint->in_fd) {
        watch(endpoint, EPOLL_CTL_DEL, endpoint->out_fd, 0);
        cc_socket_close(&endpoint->out_fd);
    }
    cc_socket_close(&endpoint->in_fd);
    endpoint->out_fd = -1;
}

ccomm_status_t cc_tcp_attach(cc_tcp_endpoint_t *endpoint, int in_fd, int out_fd)
{
    endpoint->in_fd = in_fd;
    endpoint->out_fd = out_fd;
    if (watch(endpoint, EPOLL_CTL_ADD, in_fd, EPOLLIN) &&
        (out_fd == in_fd || watch(endpoint, EPOLL_CTL_ADD, out_fd, 0)))
        return CCOMM_OK;
    ccomm_status_t status = cc_fail_errno("cannot watch the socket to rank %d", endpoint->peer);
    close_sockets(endpoint);
    return status;
}

ccomm_status_t cc_tcp_take_socket(cc_tcp_endpoint_t *endpoint)
{
    if (!endpoint->link_socket)
        return CCOMM_OK;
    int fd;
    ccomm_status_t status = cc_link_socket_take(endpoint->link_socket, &fd);
    if (status == CCOMM_PENDING)
        return status;
    cc_link_socket_free(&endpoint->link_socket);
    if (status == CCOMM_OK)
        status = cc_tcp_attach(endpoint, fd, fd);
    cc_failure_keep(&endpoint->failure, status);
    return status;
}

void cc_tcp_set_blocked(cc_tcp_endpoint_t *endpoint, bool blocked)
{
    uint32_t events = endpoint->out_fd == endpoint->in_fd ? EPOLLIN : 0;
    endpoint->blocked = blocked;
    if (!watch(endpoint, EPOLL_CTL_MOD, endpoint->out_fd, blocked ? events | EPOLLOUT : events))
        endpoint->blocked = false;
}

void cc_tcp_mark_active(cc_tcp_endpoint_t *endpoint)
{
    if (!cc_list_empty(&endpoint->active_node))
        return;
    cc_list_append(&endpoint->link->active, &endpoint->active_node);
    endpoint->last_traffic = endpoint->link->now;
}

void cc_tcp_fail(cc_tcp_endpoint_t *endpoint, ccomm_status_t status)
{
    if (status != CCOMM_ERR_PEER_LOST)
        cc_log(endpoint->link->params.logger, CCOMM_LOG_ERROR, "tcp: %s", ccomm_last_error());
    cc_failure_keep(&endpoint->failure, status);
    close_sockets(endpoint);
    if (endpoint->buffers)
        cc_tcp_tx_discard(endpoint);
}

void cc_tcp_protocol_error(cc_tcp_endpoint_t *endpoint, const char *what)
{
    cc_tcp_fail(endpoint, cc_fail(CCOMM_ERR_LINK,
                                  "rank %d sent %s, so its tcp connection was closed: check that "
                                  "both run the same ccomm, on a sound network",
                                  endpoint->peer, what));
}

static void free_buffers(cc_tcp_endpoint_t *endpoint)
{
    cc_tcp_link_t *link = endpoint->link;
    cc_tcp_buffers_t *buffers = endpoint->buffers;
    if (!buffers)
        return;
    cc_tcp_tx_discard(endpoint);
    if (buffers->rx.chunk && buffers->rx.chunk->pool == &link->large_chunks)
        cc_chunk_pool_put(buffers->rx.chunk, &link->copier);
    for (int i = 0; i < CC_TCP_OWN_CHUNKS; i++) {
        cc_chunk_pool_put(buffers->rx.own[i], &link->copier);
        cc_chunk_pool_put(buffers->tx.own[i], &link->copier);
    }
    cc_keyset_free(&buffers->refused_queues);
    free(buffers->refusals);
    free(buffers);
    endpoint->buffers = NULL;
    link->endpoints_with_buffers--;
}

static ccomm_status_t take_own_chunks(cc_tcp_link_t *link, cc_chunk_t *own[CC_TCP_OWN_CHUNKS])
{
    for (int i = 0; i < CC_TCP_OWN_CHUNKS; i++) {
        while (!(own[i] = cc_chunk_pool_get(&link->small_chunks, &link->copier))) {
            ccomm_status_t status = cc_chunk_pool_grow(&link->small_chunks, link->params.device);
            if (status != CCOMM_OK)
                return status;
        }
    }
    return CCOMM_OK;
}

static ccomm_status_t alloc_gpu_buffers(cc_tcp_endpoint_t *endpoint)
{
    cc_tcp_link_t *link = endpoint->link;
    ccomm_status_t status = cc_copier_open(&link->copier, link->params.device);
    if (status == CCOMM_OK && link->large_chunks.chunk_count == 0)
        status = cc_chunk_pool_grow(&link->large_chunks, link->params.device);
    return status == CCOMM_OK ? take_own_chunks(link, endpoint->buffers->tx.own) : status;
}

ccomm_status_t cc_tcp_alloc_buffers(cc_tcp_endpoint_t *endpoint)
{
    if (endpoint->buffers)
        return CCOMM_OK;
    cc_tcp_link_t *link = endpoint->link;
    endpoint->buffers = calloc(1, sizeof *endpoint->buffers);
    if (!endpoint->buffers)
        return cc_fail_no_memory("a tcp endpoint");
    link->endpoints_with_buffers++;
    ccomm_status_t status = take_own_chunks(link, endpoint->buffers->rx.own);
    if (status == CCOMM_OK && cc_device_info(link->params.device)->kind != CCOMM_DEVICE_CPU)
        status = alloc_gpu_buffers(endpoint);
    if (status != CCOMM_OK) {
        free_buffers(endpoint);
        return status;
    }
    endpoint->buffers->rx.chunk = endpoint->buffers->rx.own[0];
    /* Unlike TCP's, a socket pair's buffer does not grow by itself. */
    if (endpoint->is_local)
        setsockopt(endpoint->out_fd, SOL_SOCKET, SO_SNDBUF, &(int){PAIR_BUFFER_BYTES}, sizeof(int));
    return CCOMM_OK;
}

static ccomm_status_t offer_pair(cc_tcp_endpoint_t *endpoint, cc_writer_t *offer)
{
    int ends[2];
    ccomm_status_t status = cc_socket_pair(ends);
    if (status != CCOMM_OK)
        return status;
    if (endpoint->peer == endpoint->rank)
        return cc_tcp_attach(endpoint, ends[0], ends[1]);
    cc_write_fd(offer, ends[1]);
    close(ends[1]);
    return cc_tcp_attach(endpoint, ends[0], ends[0]);
}

static ccomm_status_t offer_challenge(cc_tcp_endpoint_t *endpoint, cc_writer_t *offer)
{
    uint64_t challenge = 0;
    ccomm_status_t status = cc_link_socket_expect(endpoint->bootstrap, endpoint->peer, &challenge,
                                                  &endpoint->link_socket);
    cc_write_u64(offer, challenge);
    return status;
}

ccomm_status_t cc_tcp_endpoint_open(cc_link_t *base, const cc_endpoint_params_t *params,
                                    cc_writer_t *offer, cc_endpoint_t **opened)
{
    cc_tcp_link_t *link = (cc_tcp_link_t *)base;
    cc_tcp_endpoint_t *endpoint = malloc(sizeof *endpoint);
    if (!endpoint)
        return cc_fail_no_memory("a tcp endpoint");
    *endpoint = (cc_tcp_endpoint_t){
        .base = {base},
        .link = link,
        .rank = params->rank,
        .peer = params->peer,
        .bootstrap = params->bootstrap,
        .in_fd = -1,
        .out_fd = -1,
        .is_local = params->standby || params->peer == params->rank,
        .needed = !params->standby,
    };
    cc_list_init(&endpoint->active_node);
    cc_list_init(&endpoint->queues);
    cc_list_append(&link->endpoints, &endpoint->node);

    ccomm_status_t status = CCOMM_OK;
    if (params->rank <= params->peer)
        status =
            endpoint->is_local ? offer_pair(endpoint, offer) : offer_challenge(endpoint, offer);
    if (status == CCOMM_OK)
        *opened = &endpoint->base;
    else
        cc_tcp_endpoint_close(&endpoint->base);
    return status;
}

ccomm_status_t cc_tcp_endpoint_connect(cc_endpoint_t *base, cc_reader_t *offer)
{
    cc_tcp_endpoint_t *endpoint = (cc_tcp_endpoint_t *)base;
    if (endpoint->rank <= endpoint->peer)
        return CCOMM_OK;
    if (endpoint->is_local) {
        int fd = cc_duplicate_fd(cc_read_fd(offer));
        return fd < 0 ? cc_fail_errno("cannot keep the socket from rank %d", endpoint->peer)
                      : cc_tcp_attach(endpoint, fd, fd);
    }
    uint64_t challenge = cc_read_u64(offer);
    if (offer->failed)
        return cc_fail(CCOMM_ERR_LINK, "the offer of rank %d is malformed", endpoint->peer);
    return cc_link_socket_dial(endpoint->bootstrap, endpoint->peer, challenge,
                               &endpoint->link_socket);
}

/*
 * Only the rank that dials waits here. If its dial fails, a listening rank that waited too would
 * never read the message that says so. That rank takes its socket when it opens its first queue.
 */
ccomm_status_t cc_tcp_endpoint_test(cc_endpoint_t *base)
{
    cc_tcp_endpoint_t *endpoint = (cc_tcp_endpoint_t *)base;
    return endpoint->rank > endpoint->peer ? cc_tcp_take_socket(endpoint) : CCOMM_OK;
}

/* The peer may be about to flush what this rank has already seen arrive. */
static void send_close_frame(cc_tcp_endpoint_t *endpoint)
{
    cc_tcp_buffers_t *buffers = endpoint->buffers;
    if (!buffers || buffers->rx.requests == 0 || endpoint->in_fd < 0 ||
        !cc_copier_finish(&endpoint->link->copier, buffers->rx.ticket))
        return;
    cc_tcp_reply(endpoint);
    if (cc_tcp_has_failed(endpoint) || buffers->refusals_queued < buffers->refused_queues.count)
        return;
    cc_tcp_enqueue_control(endpoint,
                           &(cc_tcp_frame_t){.type = CC_TCP_CLOSE, .value = buffers->rx.requests});
    endpoint->blocked = false;
    cc_tcp_send(endpoint);

    /* Closing with unread bytes resets the connection, which discards what has not left yet. */
    char unread[16 << 10];
    for (int i = 0; i < LAST_READS; i++)
        if (cc_socket_receive(endpoint->in_fd, unread, sizeof unread) <= 0)
            break;
}

void cc_tcp_endpoint_close(cc_endpoint_t *base)
{
    cc_tcp_endpoint_t *endpoint = (cc_tcp_endpoint_t *)base;
    send_close_frame(endpoint);
    close_sockets(endpoint);
    cc_link_socket_free(&endpoint->link_socket);
    free_buffers(endpoint);
    cc_keyset_free(&endpoint->exported);
    cc_list_remove(&endpoint->active_node);
    cc_list_remove(&endpoint->node);
    free(endpoint);
}
