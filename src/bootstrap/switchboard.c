/*
 * A rank sends all its frames to a peer on the first line that it has with it, its `sender`. If
 * both dial at once, each also gets a `spare`, on which it sends only its WELCOME. Nothing is
 * negotiated, and order is kept. A goodbye is the last frame on the sender; the spare stays open
 * until the sender has delivered, so a peer that sees every line end has missed nothing.
 *
 * A message is delivered once the end of this process can no longer lose it. On a Unix socket that
 * is so when it has been written, since it then lies in the peer's queue. TCP discards what it has
 * not sent if the process ends with input unread, so there the peer's control thread answers
 * messages with a receipt. A frozen peer sends none, and then its kernel's acknowledgement serves.
 *
 * A receipt holds the number of messages that have arrived, and the bytes that the application has
 * received. On any socket, a sender that has reached CCOMM_MAX_UNRECEIVED_BYTES asks for one. A
 * receiver also sends one unasked every few MiB, since it may be stopped by the time it is asked.
 */
#include "bootstrap/switchboard.h"

#include <stdio.h>

#include "base/clock.h"
#include "base/socket.h"
#include "bootstrap/visit.h"

/* Closing waits this long for a peer that takes nothing, and this long in all. */
#define IDLE_LINGER (500 * CC_MILLISECOND)
#define TOTAL_LINGER (5 * CC_SECOND)

/* For what poll() cannot wait for: room in a listener's queue, and acknowledgements. */
#define RETRY_PAUSE CC_MILLISECOND

/* How long a receipt may take before the kernel is asked what it has had acknowledged. */
#define ACK_TIMEOUT (10 * CC_MILLISECOND)

enum {
    /* So that one busy peer cannot hide another's death. */
    FRAMES_PER_ROUND = 256
};

static void activate(cc_control_loop_t *loop, cc_peer_t *peer)
{
    if (cc_list_empty(&peer->active))
        cc_list_append(&loop->active, &peer->active);
}

static void attach(cc_control_loop_t *loop, cc_peer_t *peer, cc_framed_socket_t *sock)
{
    sock->body_limit = CCOMM_MAX_MESSAGE_BYTES;
    sock->takes_fds = cc_group_shares_node(loop->group, peer->rank);
    *(peer->primary ? &peer->secondary : &peer->primary) = sock;
    activate(loop, peer);
}

static void disconnect(cc_peer_t *peer)
{
    cc_framed_socket_close(&peer->primary);
    cc_framed_socket_close(&peer->secondary);
    peer->said_goodbye = false;
    peer->finished = true;
}

static void on_hello(void *data, cc_framed_socket_t *sock, const cc_hello_t *hello)
{
    cc_control_loop_t *loop = data;
    const cc_group_t *group = loop->group;
    bool is_peer = hello->size == group->size && hello->rank != group->rank;
    if (!is_peer || cc_group_welcome(group, hello, sock) != CCOMM_OK) {
        cc_framed_socket_close(&sock);
        return;
    }
    if (hello->attempt == CC_DIAL_SPLIT) {
        cc_split_incoming_open(&loop->split_server, sock, hello->rank);
        return;
    }
    pthread_mutex_lock(&loop->queues->lock);
    cc_peer_t *peer = cc_message_queues_peer(loop->queues, hello->rank);
    pthread_mutex_unlock(&loop->queues->lock);
    if (peer && !peer->secondary)
        attach(loop, peer, sock);
    else
        cc_framed_socket_close(&sock);
}

static void serve_acceptors(cc_control_loop_t *loop, const cc_poller_t *poller)
{
    for (int i = 0; i < CC_LISTENER_COUNT; i++) {
        if (cc_acceptor_serve(&loop->acceptors[i], poller) == CCOMM_OK || loop->warned)
            continue;
        loop->warned = true;
        cc_log(loop->group->logger, CCOMM_LOG_WARN, "rank %d: %s", loop->group->rank,
               ccomm_last_error());
    }
}

static void report_departure(cc_control_loop_t *loop, cc_peer_t *peer, cc_departure_t how,
                             const char *reason)
{
    static const ccomm_loss_t losses[] = {[CC_PEER_CLOSED] = CCOMM_LOST_CLOSED,
                                          [CC_PEER_ABORTED] = CCOMM_LOST_ABORTED,
                                          [CC_PEER_DIED] = CCOMM_LOST_DIED};
    pthread_mutex_lock(&loop->queues->lock);
    bool is_news = cc_message_queues_mark_gone(loop->queues, peer, CC_PEER_DEPARTED, reason) &&
                   !loop->queues->stopped;
    /* A live peer hangs up too, when it has this rank's goodbye. */
    if (is_news || how != CC_PEER_DIED)
        cc_losses_note(&loop->queues->losses, peer->rank, losses[how]);
    cc_frames_free(&peer->outbox);
    pthread_mutex_unlock(&loop->queues->lock);
    if (!is_news)
        return;
    cc_log(loop->group->logger, CCOMM_LOG_DEBUG, "rank %d: %s", loop->group->rank, peer->reason);
    if (loop->callbacks.on_departure)
        loop->callbacks.on_departure(loop->callbacks.data, peer->rank, how, peer->reason);
}

static void depart(cc_control_loop_t *loop, cc_peer_t *peer, cc_departure_t how, const char *reason)
{
    disconnect(peer);
    report_departure(loop, peer, how, reason);
}

static void say_goodbye(cc_peer_t *peer, cc_departure_t how, const char *reason)
{
    cc_writer_t body = {0};
    cc_goodbye_write(&body, how, reason);
    peer->said_goodbye = true;
    if (cc_framed_socket_queue(peer->primary, CC_FRAME_GOODBYE, &body) != CCOMM_OK)
        disconnect(peer);
}

/* For a fault on this side, which this thread's error text describes. The peer is told of it. */
static void give_up(cc_control_loop_t *loop, cc_peer_t *peer)
{
    char reason[CC_MESSAGE_BYTES];
    snprintf(reason, sizeof reason, "rank %d lost its connection with rank %d: %s",
             loop->group->rank, peer->rank, ccomm_last_error());
    if (peer->primary && !peer->said_goodbye)
        say_goodbye(peer, CC_PEER_ABORTED, reason);
    if (peer->primary)
        cc_framed_socket_flush(peer->primary);
    depart(loop, peer, CC_PEER_ABORTED, reason);
}

/*
 * After a line has ended or a dial has failed. The peer's messages may yet be on a line that it
 * opened and that is still in a lobby; if so, the end of that line is its departure.
 */
static void handle_broken_socket(cc_control_loop_t *loop, cc_peer_t *peer)
{
    char reason[CC_MESSAGE_BYTES];
    snprintf(reason, sizeof reason,
             "rank %d at %s has died, has destroyed its communicator or cannot be reached (%s)",
             peer->rank, cc_address_text(&loop->group->members[peer->rank].address).text,
             ccomm_last_error());
    serve_acceptors(loop, NULL);
    if (!peer->primary) {
        depart(loop, peer, CC_PEER_DIED, reason);
        return;
    }
    /* Frames may have been lost with the other line, so none may follow them on this one. */
    if (!peer->said_goodbye)
        say_goodbye(peer, CC_PEER_ABORTED, reason);
}

static void deliver(cc_control_loop_t *loop, cc_peer_t *peer, cc_frame_t *frame)
{
    cc_message_queues_t *queues = loop->queues;
    bool is_notice = frame->header.space == CC_SPACE_NOTICE;
    pthread_mutex_lock(&queues->lock);
    bool wanted = peer->state == CC_PEER_PRESENT && !queues->stopped;
    if (wanted && !is_notice) {
        cc_list_append(&peer->inboxes[frame->header.space], &frame->node);
        cc_message_queues_notify(queues);
        frame = NULL;
    }
    pthread_mutex_unlock(&queues->lock);
    if (frame && wanted && loop->callbacks.on_notice)
        loop->callbacks.on_notice(loop->callbacks.data, peer->rank, frame->header.tag,
                                  cc_reader_of(&frame->body));
    cc_frame_free(frame);
}

static void refuse_malformed(cc_control_loop_t *loop, cc_peer_t *peer)
{
    cc_describe("it sent a malformed message");
    give_up(loop, peer);
}

static void take_ack(cc_control_loop_t *loop, cc_peer_t *peer, cc_reader_t body)
{
    uint64_t arrived = cc_read_u64(&body);
    uint64_t bytes_received = cc_read_u64(&body);
    pthread_mutex_lock(&loop->queues->lock);
    bool valid = !body.failed && arrived <= peer->written && bytes_received <= peer->bytes_sent;
    if (valid) {
        peer->acknowledged = arrived;
        peer->bytes_credited = bytes_received;
        if (arrived > peer->delivered)
            peer->delivered = arrived;
        cc_message_queues_notify(loop->queues);
    }
    pthread_mutex_unlock(&loop->queues->lock);
    if (!valid)
        refuse_malformed(loop, peer);
}

static void handle_message(cc_control_loop_t *loop, cc_peer_t *peer, cc_frame_t *frame)
{
    if (frame->header.space != CC_SPACE_ACK) {
        peer->arrived++;
        peer->owes_ack |= !cc_group_shares_node(loop->group, peer->rank);
        deliver(loop, peer, frame);
        return;
    }
    if (frame->header.tag == CC_TAG_ACK_REQUEST) {
        peer->arrived++;
        peer->owes_ack = true;
    } else {
        take_ack(loop, peer, cc_reader_of(&frame->body));
    }
    cc_frame_free(frame);
}

static void handle_frame(cc_control_loop_t *loop, cc_peer_t *peer, cc_frame_t *frame)
{
    if (frame->header.type == CC_FRAME_MESSAGE) {
        handle_message(loop, peer, frame);
        return;
    }
    cc_departure_t how;
    char reason[CC_MESSAGE_BYTES];
    if (frame->header.type == CC_FRAME_GOODBYE &&
        cc_goodbye_parse(cc_reader_of(&frame->body), &how, reason)) {
        cc_framed_socket_reset(&peer->primary);
        cc_framed_socket_reset(&peer->secondary);
        depart(loop, peer, how, reason);
    } else if (frame->header.type != CC_FRAME_WELCOME) {
        refuse_malformed(loop, peer);
    }
    cc_frame_free(frame);
}

static void close_broken_socket(cc_control_loop_t *loop, cc_peer_t *peer, cc_framed_socket_t **sock)
{
    cc_framed_socket_close(sock);
    if (!peer->primary) {
        peer->primary = peer->secondary;
        peer->secondary = NULL;
    }
    handle_broken_socket(loop, peer);
}

static void receive_frames(cc_control_loop_t *loop, cc_peer_t *peer, cc_framed_socket_t **sock)
{
    if (!*sock || !cc_poller_ready(loop->poller, (*sock)->slot))
        return;
    for (int i = 0; i < FRAMES_PER_ROUND && *sock; i++) {
        cc_frame_t *frame;
        ccomm_status_t status = cc_framed_socket_receive(*sock, &frame);
        if (status == CCOMM_OK) {
            handle_frame(loop, peer, frame);
            continue;
        }
        if (status == CCOMM_ERR_PEER_LOST)
            close_broken_socket(loop, peer, sock);
        else if (status != CCOMM_PENDING)
            give_up(loop, peer);
        return;
    }
}

static void dial(cc_control_loop_t *loop, cc_peer_t *peer)
{
    cc_framed_socket_t *sock;
    ccomm_status_t status = cc_group_dial(loop->group, peer->rank, CC_DIAL_MESSAGES, &sock);
    if (status == CCOMM_OK)
        attach(loop, peer, sock);
    else if (status == CCOMM_ERR_PEER_LOST)
        handle_broken_socket(loop, peer);
    else if (status != CCOMM_PENDING)
        give_up(loop, peer);
}

static cc_peer_state_t take_outbox(cc_control_loop_t *loop, cc_peer_t *peer, cc_list_t *frames)
{
    pthread_mutex_lock(&loop->queues->lock);
    for (cc_list_t *node; (node = cc_list_take(&peer->outbox));)
        cc_list_append(frames, node);
    cc_peer_state_t state = peer->state;
    pthread_mutex_unlock(&loop->queues->lock);
    return state;
}

/* Without memory it stays owed, and is tried again shortly. */
static void queue_ack(cc_control_loop_t *loop, cc_peer_t *peer)
{
    pthread_mutex_lock(&loop->queues->lock);
    uint64_t bytes_received = peer->bytes_reported = peer->bytes_received;
    pthread_mutex_unlock(&loop->queues->lock);
    cc_writer_t body = {0};
    cc_write_u64(&body, peer->arrived);
    cc_write_u64(&body, bytes_received);
    cc_frame_t *frame = cc_frame_create(CC_FRAME_MESSAGE, &body);
    if (!frame)
        return;
    frame->header.space = CC_SPACE_ACK;
    frame->header.tag = CC_TAG_ACK;
    cc_list_append(&peer->primary->output, &frame->node);
    peer->owes_ack = false;
}

static void flush_primary(cc_control_loop_t *loop, cc_peer_t *peer)
{
    cc_framed_socket_t *sock = peer->primary;
    cc_framed_socket_flush(sock);
    /* A spare that has replaced the sender carries no messages, and so has written none. */
    if (sock->written <= peer->delivered)
        return;
    bool delivered = cc_group_shares_node(loop->group, peer->rank) ||
                     (cc_now() - sock->sent_at >= ACK_TIMEOUT && cc_socket_delivered(sock->fd));
    pthread_mutex_lock(&loop->queues->lock);
    peer->written = sock->written;
    if (delivered) {
        peer->delivered = sock->written;
        cc_message_queues_notify(loop->queues);
    }
    pthread_mutex_unlock(&loop->queues->lock);
}

static void fill_primary(cc_control_loop_t *loop, cc_peer_t *peer)
{
    if (peer->owes_ack)
        queue_ack(loop, peer);
    cc_peer_state_t state = take_outbox(loop, peer, &peer->primary->output);
    if (state == CC_PEER_PRESENT && !loop->stopped)
        return;

    int rank = loop->group->rank;
    if (state != CC_PEER_PRESENT)
        cc_describe("rank %d gave up on rank %d: %s", rank, peer->rank, peer->reason);
    else if (loop->how == CC_PEER_CLOSED)
        cc_describe("rank %d has destroyed its communicator", rank);
    else
        cc_describe("rank %d has aborted", rank);
    say_goodbye(peer, state == CC_PEER_PRESENT ? loop->how : CC_PEER_ABORTED, ccomm_last_error());
}

static void serve_self(cc_control_loop_t *loop, cc_peer_t *self)
{
    cc_list_t notices;
    cc_list_init(&notices);
    take_outbox(loop, self, &notices);
    for (cc_list_t *node; (node = cc_list_take(&notices));)
        deliver(loop, self, CC_CONTAINER(node, cc_frame_t, node));
    self->finished = true;
}

static void serve_peer(cc_control_loop_t *loop, cc_peer_t *peer)
{
    if (peer->rank == loop->group->rank)
        serve_self(loop, peer);
    if (!peer->primary && !peer->finished)
        dial(loop, peer);
    receive_frames(loop, peer, &peer->secondary);
    receive_frames(loop, peer, &peer->primary);
    if (peer->secondary)
        cc_framed_socket_flush(peer->secondary);
    if (peer->primary && !peer->said_goodbye)
        fill_primary(loop, peer);
    if (peer->primary)
        flush_primary(loop, peer);
    else if (peer->finished)
        cc_list_remove(&peer->active);
}

static void read_requests(cc_control_loop_t *loop)
{
    cc_message_queues_t *queues = loop->queues;
    pthread_mutex_lock(&queues->lock);
    for (cc_list_t *node; (node = cc_list_take(&queues->requests));) {
        cc_peer_t *peer = CC_CONTAINER(node, cc_peer_t, request);
        peer->owes_ack |= cc_peer_ack_is_due(peer);
        activate(loop, peer);
    }
    loop->stopped = queues->stopped;
    loop->how = queues->how;
    if (queues->closing && !loop->closing_since)
        loop->closing_since = cc_now();
    pthread_mutex_unlock(&queues->lock);
}

static bool worth_lingering_for(const cc_control_loop_t *loop, const cc_peer_t *peer, uint64_t now)
{
    uint64_t progress_at = loop->closing_since;
    if (peer->primary) {
        if (peer->said_goodbye && cc_framed_socket_delivered(peer->primary))
            return false;
        if (peer->primary->sent_at > progress_at)
            progress_at = peer->primary->sent_at;
    }
    return now < progress_at + IDLE_LINGER && now < loop->closing_since + TOTAL_LINGER;
}

static bool may_close(const cc_control_loop_t *loop)
{
    if (!loop->closing_since)
        return false;
    uint64_t now = cc_now();
    CC_LIST_EACH (node, &loop->active)
        if (worth_lingering_for(loop, CC_CONTAINER(node, cc_peer_t, active), now))
            return false;
    return !cc_split_server_sending(&loop->split_server) ||
           now >= loop->closing_since + IDLE_LINGER;
}

static void await_work(cc_control_loop_t *loop)
{
    cc_poller_t *poller = loop->poller;
    cc_poller_begin(poller);
    for (int i = 0; i < CC_LISTENER_COUNT; i++)
        cc_acceptor_watch(&loop->acceptors[i], poller);
    cc_split_server_watch(&loop->split_server, poller);
    if (loop->closing_since)
        cc_poller_until(poller, cc_deadline_after(RETRY_PAUSE));
    CC_LIST_EACH (node, &loop->active) {
        cc_peer_t *peer = CC_CONTAINER(node, cc_peer_t, active);
        if (peer->primary)
            cc_framed_socket_watch(peer->primary, poller);
        if (peer->secondary)
            cc_framed_socket_watch(peer->secondary, poller);
        if (!peer->primary || (peer->owes_ack && !peer->said_goodbye))
            cc_poller_until(poller, cc_deadline_after(RETRY_PAUSE));
        else if (peer->primary->written > peer->delivered)
            cc_poller_until(poller, cc_deadline_after(ACK_TIMEOUT));
        /* It was admitted too late in the round to be served. */
        if (peer->primary && loop->stopped && !peer->said_goodbye)
            cc_poller_until(poller, 0);
    }
    cc_poller_wait(poller);
}

void cc_control_loop_init(cc_control_loop_t *loop, const cc_group_t *group,
                          cc_message_queues_t *queues, cc_poller_t *poller,
                          const cc_bootstrap_callbacks_t *callbacks,
                          int listeners[CC_LISTENER_COUNT])
{
    *loop = (cc_control_loop_t){
        .group = group, .queues = queues, .poller = poller, .callbacks = *callbacks};
    cc_list_init(&loop->active);
    cc_split_server_init(&loop->split_server, group, queues);
    cc_group_hello_key(group, group->rank, loop->hello_key);
    for (int i = 0; i < CC_LISTENER_COUNT; i++) {
        cc_acceptor_init(&loop->acceptors[i], loop->hello_key, on_hello, loop);
        loop->acceptors[i].listener = listeners[i];
        listeners[i] = -1;
    }
}

void cc_control_loop_run(cc_control_loop_t *loop)
{
    for (;;) {
        read_requests(loop);
        serve_acceptors(loop, loop->closing_since ? NULL : loop->poller);
        CC_LIST_EACH (node, &loop->active)
            serve_peer(loop, CC_CONTAINER(node, cc_peer_t, active));
        cc_split_server_serve(&loop->split_server, loop->poller);
        if (may_close(loop))
            break;
        await_work(loop);
    }
    for (int i = 0; i < CC_LISTENER_COUNT; i++)
        cc_acceptor_close(&loop->acceptors[i]);
    cc_split_server_close(&loop->split_server);
    for (cc_list_t *node; (node = cc_list_take(&loop->active));)
        disconnect(CC_CONTAINER(node, cc_peer_t, active));
}
