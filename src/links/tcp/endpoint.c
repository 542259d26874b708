#include "links/tcp/endpoint.h"

#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

#include "base/socket.h"

enum {
    PAIR_BUFFER_BYTES = 2 << 20
};

/* Returns whether the set holds `key`, and sets `*place` to the index at which it belongs. */
static bool find(const cc_keyset_t *set, uint32_t key, size_t *place)
{
    size_t low = 0;
    for (size_t high = set->count; low < high;) {
        size_t middle = (low + high) / 2;
        if (set->keys[middle] < key)
            low = middle + 1;
        else
            high = middle;
    }
    *place = low;
    return low < set->count && set->keys[low] == key;
}

bool cc_keyset_add(cc_keyset_t *set, uint32_t key)
{
    size_t place;
    if (find(set, key, &place))
        return true;
    if (set->count == set->capacity) {
        size_t capacity = 2 * set->capacity + 8;
        uint32_t *grown = realloc(set->keys, capacity * sizeof *grown);
        if (!grown)
            return false;
        set->keys = grown;
        set->capacity = capacity;
    }
    memmove(set->keys + place + 1, set->keys + place, (set->count++ - place) * sizeof key);
    set->keys[place] = key;
    return true;
}

void cc_keyset_remove(cc_keyset_t *set, uint32_t key)
{
    size_t place;
    if (find(set, key, &place))
        memmove(set->keys + place, set->keys + place + 1, (--set->count - place) * sizeof key);
}

bool cc_keyset_has(const cc_keyset_t *set, uint32_t key)
{
    size_t place;
    return find(set, key, &place);
}

void cc_keyset_free(cc_keyset_t *set)
{
    free(set->keys);
    *set = (cc_keyset_t){0};
}

static bool watch(cc_tcp_endpoint_t *endpoint, int operation, int fd, uint32_t events)
{
    struct epoll_event event = {events, {.ptr = endpoint}};
    return epoll_ctl(endpoint->link->base.wake_fd, operation, fd, &event) == 0;
}

void cc_tcp_close_sockets(cc_tcp_endpoint_t *endpoint)
{
    if (endpoint->in_fd < 0)
        return;
    /*
     * A child that is being forked has a copy of the descriptor, which would keep the socket in the
     * epoll set after it is closed. So it is removed explicitly.
     */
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
    cc_tcp_close_sockets(endpoint);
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

static void tx_discard(cc_tcp_endpoint_t *endpoint)
{
    cc_tcp_tx_t *tx = &endpoint->buffers->tx;
    while (tx->head != tx->tail)
        cc_tcp_tx_pop(endpoint);
    tx->sent_of_head = 0;
}

void cc_tcp_fail(cc_tcp_endpoint_t *endpoint, ccomm_status_t status)
{
    if (status != CCOMM_ERR_PEER_LOST)
        cc_log(endpoint->link->params.logger, CCOMM_LOG_ERROR, "tcp: %s", ccomm_last_error());
    cc_failure_keep(&endpoint->failure, status);
    cc_tcp_close_sockets(endpoint);
    if (endpoint->buffers)
        tx_discard(endpoint);
}

void cc_tcp_protocol_error(cc_tcp_endpoint_t *endpoint, const char *what)
{
    cc_tcp_fail(endpoint, cc_fail(CCOMM_ERR_LINK,
                                  "rank %d sent %s, so its tcp connection was closed: check that "
                                  "both run the same ccomm, on a sound network",
                                  endpoint->peer, what));
}

void cc_tcp_free_buffers(cc_tcp_endpoint_t *endpoint)
{
    cc_tcp_link_t *link = endpoint->link;
    cc_tcp_buffers_t *buffers = endpoint->buffers;
    if (!buffers)
        return;
    tx_discard(endpoint);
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
        cc_tcp_free_buffers(endpoint);
        return status;
    }
    endpoint->buffers->rx.chunk = endpoint->buffers->rx.own[0];
    /* The send buffer of a socket pair does not grow by itself, as that of a TCP socket does. */
    if (endpoint->is_local)
        setsockopt(endpoint->out_fd, SOL_SOCKET, SO_SNDBUF, &(int){PAIR_BUFFER_BYTES}, sizeof(int));
    return CCOMM_OK;
}

cc_tcp_queue_t *cc_tcp_find_queue(cc_tcp_endpoint_t *endpoint, uint32_t id)
{
    CC_LIST_EACH (node, &endpoint->queues) {
        cc_tcp_queue_t *queue = CC_CONTAINER(node, cc_tcp_queue_t, node);
        if (queue->id == id)
            return queue;
    }
    return NULL;
}
