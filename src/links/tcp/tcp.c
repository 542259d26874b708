/*
 * The tcp link's operations: opening endpoints and queues, posting, progress, and regions.
 *
 * To connect, the lower rank offers a challenge, with which the higher rank dials it through the
 * bootstrap (see bootstrap/link_sockets.h). For a standby, the lower rank offers one end of a
 * socket pair instead.
 *
 * Each call of progress() is a sweep. An endpoint with recent traffic is active, and every sweep
 * serves it. All the idle endpoints together cost one epoll_wait() now and then.
 */
#include "links/tcp/tcp.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/socket.h"
#include "links/tcp/receive.h"
#include "links/tcp/send.h"

#define IDLE_TIMEOUT (50 * CC_MILLISECOND)
#define IDLE_POLL_INTERVAL (100 * CC_MICROSECOND)
/* The interval while no endpoint has buffers, so that none is expected to carry anything. */
#define SILENT_POLL_INTERVAL CC_MILLISECOND

enum {
    /* Up to this many active sockets are read without asking epoll, which saves a system call. */
    MAX_READ_WITHOUT_POLL = 2,
    EVENTS_PER_POLL = 64,
    LAST_READS = 64,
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
    /* Each chunk's last copy was awaited when it was put back, so `marked` covers them all. */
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

/*
 * Tells the peer which of its requests have landed. This rank may leave as soon as it has seen a
 * signal, and the peer's later flush of that signal must still succeed.
 */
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

    /*
     * Closing a socket with unread bytes resets it, which would discard the CLOSE if it is unsent.
     */
    char unread[16 << 10];
    for (int i = 0; i < LAST_READS; i++)
        if (cc_socket_receive(endpoint->in_fd, unread, sizeof unread) <= 0)
            break;
}

static void tcp_endpoint_close(cc_endpoint_t *base)
{
    cc_tcp_endpoint_t *endpoint = (cc_tcp_endpoint_t *)base;
    send_close_frame(endpoint);
    cc_tcp_close_sockets(endpoint);
    cc_link_socket_free(&endpoint->link_socket);
    cc_tcp_free_buffers(endpoint);
    cc_keyset_free(&endpoint->exported);
    cc_list_remove(&endpoint->active_node);
    cc_list_remove(&endpoint->node);
    free(endpoint);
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

static ccomm_status_t tcp_endpoint_open(cc_link_t *base, const cc_endpoint_params_t *params,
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
        /* Allocating buffers later would call the driver, which a proxy process is to avoid. */
        .needed = !params->standby || cc_device_info(link->params.device)->proxy_pid != 0,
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
        tcp_endpoint_close(&endpoint->base);
    return status;
}

static ccomm_status_t tcp_endpoint_connect(cc_endpoint_t *base, cc_reader_t *offer)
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
static ccomm_status_t tcp_endpoint_test(cc_endpoint_t *base)
{
    cc_tcp_endpoint_t *endpoint = (cc_tcp_endpoint_t *)base;
    return endpoint->rank > endpoint->peer ? cc_tcp_take_socket(endpoint) : CCOMM_OK;
}

static cc_tcp_endpoint_t *endpoint_of(const cc_tcp_queue_t *queue)
{
    return (cc_tcp_endpoint_t *)queue->base.endpoint;
}

static ccomm_status_t tcp_queue_open(cc_endpoint_t *base, const cc_link_queue_params_t *params,
                                     cc_writer_t *offer, cc_link_queue_t **opened)
{
    (void)params;
    (void)offer;
    cc_tcp_endpoint_t *endpoint = (cc_tcp_endpoint_t *)base;
    /* The peer sends nothing until a queue is open at both ends, so this is early enough. */
    ccomm_status_t status = cc_tcp_take_socket(endpoint);
    if (status == CCOMM_PENDING)
        return cc_fail(CCOMM_ERR_LINK, "rank %d has not made its tcp connection", endpoint->peer);
    if (status == CCOMM_OK && endpoint->needed)
        status = cc_tcp_alloc_buffers(endpoint);
    if (status != CCOMM_OK)
        return status;
    cc_tcp_queue_t *queue = calloc(1, sizeof *queue);
    if (!queue)
        return cc_fail_no_memory("a tcp lane");
    queue->base.endpoint = base;
    queue->id = ++endpoint->queues_opened;
    cc_list_append(&endpoint->queues, &queue->node);
    *opened = &queue->base;
    return CCOMM_OK;
}

/* The device never touches a queue's own memory, and deregister_mr() reports on the regions. */
static cc_usage_t tcp_queue_close(cc_link_queue_t *base)
{
    cc_tcp_queue_t *queue = (cc_tcp_queue_t *)base;
    cc_tcp_endpoint_t *endpoint = endpoint_of(queue);
    if (queue->last_get > endpoint->completed)
        cc_tcp_abandon_gets(endpoint, queue, NULL);
    cc_list_remove(&queue->node);
    free(queue);
    return CC_IDLE;
}

static ccomm_status_t check_queue(const cc_tcp_queue_t *queue)
{
    static const char *const reasons[] = {
        [CC_TCP_UNKNOWN_KEY] = "its region is closed, or was never shared with this rank: keep a "
                               "region open until its importers have flushed",
        [CC_TCP_OUT_OF_RANGE] = "they are out of its region's range",
        [CC_TCP_MISALIGNED] = "they are not whole, aligned words",
    };
    const cc_tcp_frame_t *refusal = &queue->refusal;
    if (refusal->type == CC_TCP_REFUSAL)
        return cc_fail(refusal->value == CC_TCP_OUT_OF_RANGE ? CCOMM_ERR_RANGE : CCOMM_ERR_LINK,
                       "rank %d refused %" PRIu32 " bytes at offset %" PRIu64 ", because %s",
                       endpoint_of(queue)->peer, refusal->bytes, refusal->offset,
                       reasons[refusal->value]);
    if (queue->lost_target)
        return cc_fail(CCOMM_ERR_INVALID,
                       "a region was closed while a get was filling it: flush before you close");
    return CCOMM_OK;
}

/*
 * Returns whether the transfer must wait for responses, as opposed to room. A value waits for the
 * queue's earlier gets, because it may tell the peer that their sources can be overwritten.
 */
static bool awaits_peer(const cc_tcp_queue_t *queue, const cc_transfer_t *transfer)
{
    const cc_tcp_endpoint_t *endpoint = endpoint_of(queue);
    if (transfer->operation == CC_GET)
        return !cc_tcp_can_issue_read(endpoint);
    return transfer->operation == CC_VALUE && queue->last_get > endpoint->completed;
}

/*
 * Queues the next part of a transfer, of which `done` bytes are queued. Returns that part's size.
 */
static uint32_t post_piece(cc_tcp_queue_t *queue, const cc_transfer_t *transfer, uint64_t done)
{
    static const cc_tcp_type_t types[] = {[CC_PUT] = CC_TCP_PUT,
                                          [CC_GET] = CC_TCP_GET,
                                          [CC_PACKETS] = CC_TCP_PACKETS,
                                          [CC_VALUE] = CC_TCP_VALUE};
    cc_tcp_endpoint_t *endpoint = endpoint_of(queue);
    cc_tcp_frame_t frame = {.type = types[transfer->operation],
                            .queue = queue->id,
                            .key = transfer->remote->remote_key,
                            .offset = transfer->remote_offset + done,
                            .value = transfer->operation == CC_VALUE ? transfer->value : 0};
    bool is_get = transfer->operation == CC_GET;
    uint32_t taken = (is_get ? cc_tcp_issue_read : cc_tcp_enqueue)(
        endpoint, frame, transfer->local, transfer->local_offset + done, transfer->bytes - done);
    if (taken == 0)
        return 0;
    queue->base.posted = endpoint->requests;
    if (is_get)
        queue->last_get = endpoint->requests;
    return taken;
}

static ccomm_status_t tcp_post(cc_link_queue_t *base, const cc_transfer_t *transfers, size_t count,
                               cc_accepted_t *accepted)
{
    cc_tcp_queue_t *queue = (cc_tcp_queue_t *)base;
    cc_tcp_endpoint_t *endpoint = endpoint_of(queue);
    ccomm_status_t status = check_queue(queue);
    if (status == CCOMM_OK)
        status = cc_tcp_alloc_buffers(endpoint);
    if (status != CCOMM_OK)
        return status;
    /* While requests are outstanding, poll() reports the failure after those that did complete. */
    if (cc_tcp_has_failed(endpoint))
        return base->completed == base->posted ? cc_failure_raise(&endpoint->failure) : CCOMM_OK;
    if (!cc_tcp_turn_begin(endpoint, queue))
        return CCOMM_OK;

    bool found_no_room = false;
    while (accepted->transfers < count && !awaits_peer(queue, &transfers[accepted->transfers])) {
        const cc_transfer_t *next = &transfers[accepted->transfers];
        uint32_t taken = post_piece(queue, next, accepted->bytes_of_next);
        if (taken == 0) {
            found_no_room = accepted->transfers == 0 && accepted->bytes_of_next == 0;
            break;
        }
        accepted->bytes_of_next += taken;
        if (accepted->bytes_of_next == next->bytes)
            *accepted = (cc_accepted_t){accepted->transfers + 1, 0};
    }
    cc_tcp_turn_end(endpoint, queue, found_no_room);
    return CCOMM_OK;
}

static ccomm_status_t tcp_poll(cc_link_queue_t *base)
{
    cc_tcp_queue_t *queue = (cc_tcp_queue_t *)base;
    cc_tcp_endpoint_t *endpoint = endpoint_of(queue);
    ccomm_status_t status = check_queue(queue);
    if (status != CCOMM_OK)
        return status;

    bool nothing_landing = cc_tcp_complete_reads(endpoint);
    uint64_t completed = endpoint->completed < base->posted ? endpoint->completed : base->posted;
    if (completed > base->completed) {
        base->completed = completed;
        return CCOMM_OK;
    }
    if (cc_tcp_has_failed(endpoint))
        return nothing_landing ? cc_failure_raise(&endpoint->failure) : CCOMM_OK;
    if (base->wanted > endpoint->wanted) {
        endpoint->wanted = base->wanted;
        cc_tcp_mark_active(endpoint);
    }
    return CCOMM_OK;
}

static void note_event(cc_tcp_endpoint_t *endpoint, uint32_t events)
{
    if (endpoint->blocked && (events & ~(uint32_t)EPOLLIN))
        cc_tcp_set_blocked(endpoint, false);
    endpoint->readable |= events != EPOLLOUT;

    /*
     * An endpoint without buffers expected no traffic. Either its peer has left, or the peer could
     * not map a region that seemed mappable, and is now sending.
     */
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

/*
 * An endpoint may become idle once it has no work left that an event on its socket would not bring.
 */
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
    /*
     * Nothing wakes the progress thread when the device reaches a ticket, so it must stay awake
     * while one is outstanding. This is read before the sweep, so that no ticket's arrival is
     * missed.
     */
    bool stays_awake = cc_copier_busy(&link->copier, link->now);
    uint64_t marked = link->copier.marked;
    bool worked = serve_active(link);
    return worked || stays_awake || link->copier.marked != marked;
}

static ccomm_status_t tcp_register_mr(cc_link_t *link, cc_region_t *region)
{
    (void)link;
    return region->on_gpu ? cc_buffer_check_for_proxy(region->buffer) : CCOMM_OK;
}

/*
 * Allocates a standby's buffers now, because creating a stream can block once a kernel is waiting.
 */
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
    /* A frame that is already queued cannot be withdrawn, so only closing the socket stops it. */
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
    .endpoint_open = tcp_endpoint_open,
    .endpoint_connect = tcp_endpoint_connect,
    .endpoint_test = tcp_endpoint_test,
    .endpoint_close = tcp_endpoint_close,
    .export_mr = tcp_export_mr,
    .import_mr = tcp_import_mr,
    .queue_open = tcp_queue_open,
    .queue_close = tcp_queue_close,
    .post = tcp_post,
    .poll = tcp_poll,
};
