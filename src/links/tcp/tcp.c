/*
 * The link's sweep. An endpoint with recent traffic is hot, and is served every time. The others
 * cost one system call for all of them, now and then.
 */
#include "links/tcp/tcp.h"

#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "base/clock.h"
#include "links/tcp/state.h"

#define IDLE_TIMEOUT (50 * CC_MILLISECOND)
#define IDLE_POLL_INTERVAL (100 * CC_MICROSECOND)
/* While no endpoint is expected to carry anything. */
#define SILENT_POLL_INTERVAL CC_MILLISECOND

enum {
    /* Up to this many sockets are read blindly, which saves a system call on arrival. */
    MAX_READ_WITHOUT_POLL = 2,
    EVENTS_PER_POLL = 64,
    IDLE_SWEEPS_PER_CLOCK_READ = 16,
};

static ccomm_status_t tcp_open(const cc_link_params_t *params, cc_link_t **opened)
{
    cc_tcp_link_t *link = calloc(1, sizeof *link);
    if (!link)
        return cc_fail_no_memory("the tcp link");
    link->base = (cc_link_t){&cc_tcp_link, epoll_create1(EPOLL_CLOEXEC)};
    if (link->base.wake_fd < 0) {
        ccomm_status_t status = cc_fail_errno("cannot create the tcp link's epoll");
        free(link);
        return status;
    }
    link->params = *params;
    cc_list_init(&link->endpoints);
    cc_list_init(&link->active);
    cc_chunk_pool_init(&link->small_chunks, CC_TCP_SMALL_CHUNK);
    cc_chunk_pool_init(&link->large_chunks, CC_TCP_MAX_PAYLOAD);
    *opened = &link->base;
    return CCOMM_OK;
}

static cc_usage_t empty_pools(cc_tcp_link_t *link)
{
    /* Each chunk's last copy was awaited when it came back to its pool. */
    cc_usage_t usage =
        cc_copier_peek(&link->copier, link->copier.marked) ? CC_IDLE : CC_TRANSFERS_PENDING;
    cc_chunk_pool_empty(&link->small_chunks, usage);
    cc_chunk_pool_empty(&link->large_chunks, usage);
    return usage;
}

static void tcp_trim(cc_link_t *base)
{
    cc_tcp_link_t *link = (cc_tcp_link_t *)base;
    if (link->endpoints_with_buffers == 0)
        empty_pools(link);
}

static void tcp_close(cc_link_t *base)
{
    cc_tcp_link_t *link = (cc_tcp_link_t *)base;
    cc_copier_close(&link->copier, empty_pools(link));
    close(base->wake_fd);
    free(link);
}

static void note_event(cc_tcp_endpoint_t *endpoint, uint32_t events)
{
    if (endpoint->blocked && (events & ~(uint32_t)EPOLLIN))
        cc_tcp_set_blocked(endpoint, false);
    endpoint->readable |= events != EPOLLOUT;

    /* Either a silent peer has left, or it could not map a region that seemed mappable. */
    char first;
    if (!endpoint->buffers && recv(endpoint->in_fd, &first, 1, MSG_PEEK) <= 0) {
        cc_tcp_fail(endpoint, cc_fail(CCOMM_ERR_PEER_LOST, "rank %d has left", endpoint->peer));
        return;
    }
    ccomm_status_t status = cc_tcp_alloc_buffers(endpoint);
    if (status == CCOMM_OK)
        cc_tcp_mark_active(endpoint);
    else
        cc_tcp_fail(endpoint, status);
}

static bool is_silent(const cc_tcp_link_t *link)
{
    return link->endpoints_with_buffers == 0;
}

static void poll_sockets(cc_tcp_link_t *link)
{
    link->next_poll = link->now + (is_silent(link) ? SILENT_POLL_INTERVAL : IDLE_POLL_INTERVAL);

    struct epoll_event events[EVENTS_PER_POLL];
    int count = epoll_wait(link->base.wake_fd, events, EVENTS_PER_POLL, 0);
    for (int i = 0; i < count; i++)
        note_event(events[i].data.ptr, events[i].events);
}

static bool waits_for_device(cc_tcp_endpoint_t *endpoint)
{
    const cc_tcp_buffers_t *buffers = endpoint->buffers;
    cc_copier_t *copier = &endpoint->link->copier;
    return !cc_copier_peek(copier, buffers->rx.ticket) ||
           !cc_copier_peek(copier, buffers->rx.chunk->ticket) ||
           buffers->reads.landed != buffers->reads.responded ||
           (buffers->tx.filling && !cc_copier_peek(copier, buffers->tx.filling->ticket));
}

static bool serve(cc_tcp_endpoint_t *endpoint)
{
    const cc_failure_t *failure = &endpoint->link->copier.failure;
    cc_tcp_complete_reads(endpoint);
    if (failure->status != CCOMM_OK && !cc_tcp_has_failed(endpoint) && waits_for_device(endpoint))
        cc_tcp_fail(endpoint, cc_failure_raise(failure));
    bool worked = !cc_tcp_has_failed(endpoint) && cc_tcp_reply(endpoint);
    worked |= cc_tcp_send(endpoint);
    worked |= !cc_tcp_has_failed(endpoint) && cc_tcp_receive(endpoint);
    return worked;
}

/* Whatever it does next, an event on its socket will come first. */
static bool can_deactivate(const cc_tcp_endpoint_t *endpoint)
{
    const cc_tcp_buffers_t *buffers = endpoint->buffers;
    bool has_output =
        buffers->tx.head != buffers->tx.tail || buffers->reads.served != buffers->reads.received;
    return endpoint->link->now - endpoint->last_traffic > IDLE_TIMEOUT &&
           !buffers->rx.waits_for_device && buffers->reads.landed == buffers->reads.responded &&
           (!has_output || endpoint->blocked);
}

static bool serve_active(cc_tcp_link_t *link)
{
    bool worked = false;
    bool any_blocked = false;
    unsigned count = 0;
    CC_LIST_EACH (node, &link->active) {
        cc_tcp_endpoint_t *endpoint = CC_CONTAINER(node, cc_tcp_endpoint_t, active_node);
        endpoint->readable |= !link->polls_every_sweep;
        if (serve(endpoint)) {
            endpoint->last_traffic = link->now;
            worked = true;
        } else if (cc_tcp_has_failed(endpoint) || can_deactivate(endpoint)) {
            cc_list_remove(node);
            continue;
        }
        any_blocked |= endpoint->blocked;
        count++;
    }
    link->polls_every_sweep = any_blocked || count > MAX_READ_WITHOUT_POLL;
    return worked;
}

static bool tcp_progress(cc_link_t *base, bool about_to_sleep)
{
    cc_tcp_link_t *link = (cc_tcp_link_t *)base;
    if (cc_list_empty(&link->active) && !about_to_sleep &&
        ++link->sweeps % IDLE_SWEEPS_PER_CLOCK_READ != 0)
        return false;
    link->now = cc_now();
    if ((about_to_sleep && !is_silent(link)) || link->polls_every_sweep ||
        link->now >= link->next_poll)
        poll_sockets(link);
    /* Nothing would end a sleep when the device gets there. Asked first, so that none is missed. */
    bool stays_awake = cc_copier_busy(&link->copier, link->now);
    uint64_t marked = link->copier.marked;
    bool worked = serve_active(link);
    return worked || stays_awake || link->copier.marked != marked;
}

static ccomm_status_t tcp_register_mr(cc_link_t *link, cc_region_t *region)
{
    (void)link;
    (void)region;
    return CCOMM_OK;
}

/* Equips a standby now, because creating a stream can block once a kernel is waiting. */
static ccomm_status_t expect_traffic(cc_tcp_endpoint_t *endpoint)
{
    endpoint->needed = true;
    return cc_list_empty(&endpoint->queues) ? CCOMM_OK : cc_tcp_alloc_buffers(endpoint);
}

static ccomm_status_t tcp_export_mr(cc_endpoint_t *base, cc_region_t *region, cc_writer_t *writer)
{
    (void)writer;
    cc_tcp_endpoint_t *endpoint = (cc_tcp_endpoint_t *)base;
    ccomm_status_t status = region->unmappable ? expect_traffic(endpoint) : CCOMM_OK;
    if (status == CCOMM_OK && !cc_keyset_add(&endpoint->exported, region->key))
        return cc_fail_no_memory("a shared region");
    return status;
}

static ccomm_status_t tcp_import_mr(cc_endpoint_t *endpoint, cc_region_t *region,
                                    cc_reader_t *reader)
{
    (void)reader;
    return region->address ? CCOMM_OK : expect_traffic((cc_tcp_endpoint_t *)endpoint);
}

static bool endpoint_deregister(cc_tcp_endpoint_t *endpoint, const cc_region_t *region, bool force)
{
    cc_keyset_remove(&endpoint->exported, region->key);
    if (!endpoint->buffers)
        return true;
    cc_tcp_abandon_gets(endpoint, NULL, region);
    cc_tcp_rx_drop_region(endpoint, region);
    if (!cc_tcp_tx_reads_region(&endpoint->buffers->tx, region))
        return true;
    /* A frame that has been promised cannot be taken out of the stream. */
    if (force)
        cc_tcp_fail(endpoint, cc_fail(CCOMM_ERR_LINK,
                                      "a region was closed while rank %d was not taking its bytes, "
                                      "which ended the tcp connection: flush before you close",
                                      endpoint->peer));
    return force;
}

static cc_usage_t tcp_deregister_mr(cc_link_t *base, cc_region_t *region, bool force)
{
    cc_tcp_link_t *link = (cc_tcp_link_t *)base;
    if (region->imported || !(region->carried_by & cc_link_bit(CCOMM_LINK_TCP)))
        return CC_IDLE;
    bool forgot = true;
    CC_LIST_EACH (node, &link->endpoints)
        forgot &= endpoint_deregister(CC_CONTAINER(node, cc_tcp_endpoint_t, node), region, force);
    return cc_copier_await(&link->copier, cc_copier_ticket_of(region)) && forgot
               ? CC_IDLE
               : CC_TRANSFERS_PENDING;
}

const cc_link_ops_t cc_tcp_link = {
    .id = CCOMM_LINK_TCP,
    .capabilities = CC_LINK_CALLS_DRIVER,
    .open = tcp_open,
    .close = tcp_close,
    .trim = tcp_trim,
    .progress = tcp_progress,
    .register_mr = tcp_register_mr,
    .deregister_mr = tcp_deregister_mr,
    .endpoint_open = cc_tcp_endpoint_open,
    .endpoint_connect = cc_tcp_endpoint_connect,
    .endpoint_test = cc_tcp_endpoint_test,
    .endpoint_close = cc_tcp_endpoint_close,
    .export_mr = tcp_export_mr,
    .import_mr = tcp_import_mr,
    .queue_open = cc_tcp_queue_open,
    .queue_close = cc_tcp_queue_close,
    .post = cc_tcp_post,
    .poll = cc_tcp_poll,
};
