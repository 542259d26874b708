/*
 * A bootstrap's life, and its control thread. The thread first forms the communicator, and then
 * runs the control loop, which serves the sockets to peers, the split server and the link sockets.
 *
 * A rank sends all its frames to a peer on the first socket that it has with that peer, which is
 * the primary. If both ranks dial at once, each also gets a secondary, on which it sends only its
 * WELCOME. So order is kept without any negotiation. A GOODBYE is the last frame on the primary.
 * The secondary stays open until the primary has delivered everything, so a peer that sees all its
 * sockets end has missed nothing.
 *
 * A message is delivered once the end of this process can no longer lose it. On a Unix socket that
 * is so as soon as it is written, since it then lies in the peer's queue. TCP discards unsent bytes
 * if the process ends with input unread, so there the peer's control thread answers messages with
 * an ack. A frozen peer sends none, and then its kernel's TCP acknowledgement serves instead.
 *
 * An ack holds the number of messages that have arrived, and the bytes that the application has
 * received. On either kind of socket, a sender that has reached CCOMM_MAX_UNRECEIVED_BYTES asks for
 * an ack. A receiver also sends one unasked every few MiB, since it may be stopped by the time it
 * is asked.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/socket.h"
#include "base/thread.h"
#include "bootstrap/bootstrap.h"
#include "bootstrap/framed_socket.h"
#include "bootstrap/link_sockets.h"
#include "bootstrap/rendezvous.h"
#include "bootstrap/split.h"
#include "bootstrap/state.h"

typedef struct control_loop {
    cc_bootstrap_t *bootstrap;
    const cc_group_t *group; /* This and the next two point into the bootstrap. */
    cc_message_queues_t *queues;
    cc_poller_t *poller;
    unsigned char hello_key[CC_KEY_BYTES];
    cc_acceptor_t acceptors[CC_LISTENER_COUNT];
    cc_list_t active; /* The peers that have a socket, or need one. */
    cc_split_server_t split_server;
    bool warned;

    /* Copies of the message queues' fields, as they were at the start of this round. */
    bool stopped;
    cc_departure_t how;
    uint64_t closing_since; /* It is 0 until the close begins. */
} control_loop_t;

/* Closing waits for the first time if a peer takes no bytes, and for the second time in all. */
#define IDLE_LINGER (500 * CC_MILLISECOND)
#define TOTAL_LINGER (5 * CC_SECOND)

/* The interval for retrying what poll() cannot wait for, such as room in a listener's queue. */
#define RETRY_PAUSE CC_MILLISECOND

/* If no ack comes within this time, the kernel is asked what TCP has had acknowledged. */
#define ACK_TIMEOUT (10 * CC_MILLISECOND)

enum {
    /* The limit keeps one busy peer from hiding another's death. */
    FRAMES_PER_ROUND = 256
};

static void activate(control_loop_t *loop, cc_peer_t *peer)
{
    if (cc_list_empty(&peer->active))
        cc_list_append(&loop->active, &peer->active);
}

static void attach(control_loop_t *loop, cc_peer_t *peer, cc_framed_socket_t *sock)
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
    control_loop_t *loop = data;
    const cc_group_t *group = loop->group;
    bool is_peer = hello->size == group->size && hello->rank != group->rank;
    if (!is_peer || cc_group_welcome(group, hello, sock) != CCOMM_OK) {
        cc_framed_socket_close(&sock);
        return;
    }
    if (hello->attempt == CC_DIAL_LINK) {
        cc_link_sockets_accept(loop->bootstrap, sock, hello);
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

static void serve_acceptors(control_loop_t *loop, const cc_poller_t *poller)
{
    for (int i = 0; i < CC_LISTENER_COUNT; i++) {
        if (cc_acceptor_serve(&loop->acceptors[i], poller) == CCOMM_OK)
            continue;
        cc_link_sockets_release_spares(loop->bootstrap);
        if (loop->warned)
            continue;
        loop->warned = true;
        cc_log(loop->group->logger, CCOMM_LOG_WARN, "rank %d: %s", loop->group->rank,
               ccomm_last_error());
    }
}

static void report_departure(control_loop_t *loop, cc_peer_t *peer, cc_departure_t how,
                             const char *reason)
{
    static const ccomm_loss_t losses[] = {[CC_PEER_CLOSED] = CCOMM_LOST_CLOSED,
                                          [CC_PEER_ABORTED] = CCOMM_LOST_ABORTED,
                                          [CC_PEER_DIED] = CCOMM_LOST_DIED};
    pthread_mutex_lock(&loop->queues->lock);
    bool is_news = cc_message_queues_mark_gone(loop->queues, peer, CC_PEER_DEPARTED, reason) &&
                   !loop->queues->stopped;
    /* After a stop, a closed socket proves no death: a live peer hangs up on our GOODBYE. */
    if (is_news || how != CC_PEER_DIED)
        cc_losses_note(&loop->queues->losses, peer->rank, losses[how]);
    cc_frames_free(&peer->outbox);
    pthread_mutex_unlock(&loop->queues->lock);
    if (!is_news)
        return;
    cc_log(loop->group->logger, CCOMM_LOG_DEBUG, "rank %d: %s", loop->group->rank, peer->reason);
    if (loop->bootstrap->callbacks.on_departure)
        loop->bootstrap->callbacks.on_departure(loop->bootstrap->callbacks.data, peer->rank, how,
                                                peer->reason);
}

static void depart(control_loop_t *loop, cc_peer_t *peer, cc_departure_t how, const char *reason)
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

/*
 * Gives up on a peer because of a fault at this end, which this thread's error text describes. The
 * peer is told the reason.
 */
static void give_up(control_loop_t *loop, cc_peer_t *peer)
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
 * Called after a socket has ended or a dial has failed. The peer's last messages may still be on a
 * socket that it opened and that an acceptor still holds. If so, the peer departs only when that
 * socket ends too.
 */
static void handle_broken_socket(control_loop_t *loop, cc_peer_t *peer)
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
    /* Frames may have been lost with the other socket, so none may follow them on this one. */
    if (!peer->said_goodbye)
        say_goodbye(peer, CC_PEER_ABORTED, reason);
}

static void deliver(control_loop_t *loop, cc_peer_t *peer, cc_frame_t *frame)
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
    if (frame && wanted && loop->bootstrap->callbacks.on_notice)
        loop->bootstrap->callbacks.on_notice(loop->bootstrap->callbacks.data, peer->rank,
                                             frame->header.tag, &frame->body);
    cc_frame_free(frame);
}

static void refuse_malformed(control_loop_t *loop, cc_peer_t *peer)
{
    cc_describe("it sent a malformed message");
    give_up(loop, peer);
}

static void take_ack(control_loop_t *loop, cc_peer_t *peer, cc_reader_t body)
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

static void handle_message(control_loop_t *loop, cc_peer_t *peer, cc_frame_t *frame)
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

static void handle_frame(control_loop_t *loop, cc_peer_t *peer, cc_frame_t *frame)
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

static void close_broken_socket(control_loop_t *loop, cc_peer_t *peer, cc_framed_socket_t **sock)
{
    cc_framed_socket_close(sock);
    if (!peer->primary) {
        peer->primary = peer->secondary;
        peer->secondary = NULL;
    }
    handle_broken_socket(loop, peer);
}

static void receive_frames(control_loop_t *loop, cc_peer_t *peer, cc_framed_socket_t **sock)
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

static void dial(control_loop_t *loop, cc_peer_t *peer)
{
    cc_framed_socket_t *sock;
    ccomm_status_t status = cc_group_dial(loop->group, peer->rank, CC_DIAL_MESSAGES, 0, &sock);
    if (status == CCOMM_OK)
        attach(loop, peer, sock);
    else if (status == CCOMM_ERR_PEER_LOST)
        handle_broken_socket(loop, peer);
    else if (status != CCOMM_PENDING)
        give_up(loop, peer);
}

static cc_peer_state_t take_outbox(control_loop_t *loop, cc_peer_t *peer, cc_list_t *frames)
{
    pthread_mutex_lock(&loop->queues->lock);
    for (cc_list_t *node; (node = cc_list_take(&peer->outbox));)
        cc_list_append(frames, node);
    cc_peer_state_t state = peer->state;
    pthread_mutex_unlock(&loop->queues->lock);
    return state;
}

/* If memory runs out, the ack stays owed, and is tried again shortly. */
static void queue_ack(control_loop_t *loop, cc_peer_t *peer)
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

static void flush_primary(control_loop_t *loop, cc_peer_t *peer)
{
    cc_framed_socket_t *sock = peer->primary;
    cc_framed_socket_flush(sock);
    /* A secondary that has replaced the primary carries no messages, so its `written` is 0. */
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

static void fill_primary(control_loop_t *loop, cc_peer_t *peer)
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

static void serve_self(control_loop_t *loop, cc_peer_t *self)
{
    cc_list_t notices;
    cc_list_init(&notices);
    take_outbox(loop, self, &notices);
    for (cc_list_t *node; (node = cc_list_take(&notices));)
        deliver(loop, self, CC_CONTAINER(node, cc_frame_t, node));
    self->finished = true;
}

static void serve_peer(control_loop_t *loop, cc_peer_t *peer)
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

static void read_requests(control_loop_t *loop)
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

static bool worth_lingering_for(const control_loop_t *loop, const cc_peer_t *peer, uint64_t now)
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

static bool may_close(const control_loop_t *loop)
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

static void await_work(control_loop_t *loop)
{
    cc_poller_t *poller = loop->poller;
    cc_poller_begin(poller);
    for (int i = 0; i < CC_LISTENER_COUNT; i++)
        cc_acceptor_watch(&loop->acceptors[i], poller);
    cc_split_server_watch(&loop->split_server, poller);
    cc_link_sockets_watch(loop->bootstrap);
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
        /* This peer connected too late in the round to be sent its GOODBYE. */
        if (peer->primary && loop->stopped && !peer->said_goodbye)
            cc_poller_until(poller, 0);
    }
    cc_poller_wait(poller);
}

/* Takes over the listeners that the rendezvous or the split has opened. */
static void control_loop_init(control_loop_t *loop, cc_bootstrap_t *bootstrap)
{
    const cc_group_t *group = &bootstrap->group;
    int *listeners = bootstrap->rendezvous.listeners;
    *loop = (control_loop_t){.bootstrap = bootstrap,
                             .group = group,
                             .queues = &bootstrap->queues,
                             .poller = &bootstrap->poller};
    cc_list_init(&loop->active);
    cc_split_server_init(&loop->split_server, group, loop->queues);
    cc_group_hello_key(group, group->rank, loop->hello_key);
    for (int i = 0; i < CC_LISTENER_COUNT; i++) {
        cc_acceptor_init(&loop->acceptors[i], loop->hello_key, on_hello, loop);
        loop->acceptors[i].listener = listeners[i];
        listeners[i] = -1;
    }
}

/*
 * Serves until the bootstrap is closing and its messages have left, and then closes every socket.
 */
static void control_loop_run(control_loop_t *loop)
{
    for (;;) {
        read_requests(loop);
        serve_acceptors(loop, loop->closing_since ? NULL : loop->poller);
        CC_LIST_EACH (node, &loop->active)
            serve_peer(loop, CC_CONTAINER(node, cc_peer_t, active));
        cc_split_server_serve(&loop->split_server, loop->poller);
        cc_link_sockets_serve(loop->bootstrap);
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

/* Forming the communicator, and starting the thread. */

static ccomm_status_t run_rendezvous(cc_bootstrap_t *bootstrap)
{
    for (;;) {
        ccomm_status_t status = cc_bootstrap_test(bootstrap);
        if (status == CCOMM_PENDING)
            status = cc_rendezvous_step(&bootstrap->rendezvous);
        if (status != CCOMM_PENDING)
            return status;
        cc_poller_begin(&bootstrap->poller);
        cc_rendezvous_watch(&bootstrap->rendezvous, &bootstrap->poller);
        cc_poller_wait(&bootstrap->poller);
    }
}

static ccomm_status_t await_parent(cc_bootstrap_t *bootstrap)
{
    ccomm_status_t status;
    for (;;) {
        status = cc_bootstrap_test(bootstrap);
        if (status == CCOMM_PENDING)
            status = cc_split_request_test(bootstrap->request, &bootstrap->group);
        if (status != CCOMM_PENDING)
            break;
        cc_poller_begin(&bootstrap->poller);
        cc_poller_wait(&bootstrap->poller);
    }
    cc_split_request_withdraw(bootstrap->request);
    bootstrap->request = NULL;
    if (status == CCOMM_OK && bootstrap->callbacks.on_formed)
        bootstrap->callbacks.on_formed(bootstrap->callbacks.data, bootstrap->group.rank,
                                       bootstrap->group.size);
    return status;
}

static void publish_outcome(cc_message_queues_t *queues, const cc_failure_t *failure)
{
    pthread_mutex_lock(&queues->lock);
    cc_failure_keep(&queues->rendezvous_failure, cc_failure_raise(failure));
    queues->formed = queues->rendezvous_failure.status == CCOMM_OK;
    cc_message_queues_notify(queues);
    pthread_mutex_unlock(&queues->lock);
}

static void *run_control_thread(void *argument)
{
    cc_bootstrap_t *bootstrap = argument;
    cc_failure_t failure = {0};
    control_loop_t loop;
    cc_failure_keep(&failure,
                    bootstrap->request ? await_parent(bootstrap) : run_rendezvous(bootstrap));
    if (failure.status == CCOMM_OK)
        control_loop_init(&loop, bootstrap);
    cc_rendezvous_end(&bootstrap->rendezvous);
    publish_outcome(&bootstrap->queues, &failure);
    if (failure.status == CCOMM_OK)
        control_loop_run(&loop);
    return NULL;
}

static ccomm_status_t start_control_thread(cc_bootstrap_t *bootstrap,
                                           const unsigned char *peer_info)
{
    cc_group_t *group = &bootstrap->group;
    group->members = calloc((size_t)group->size, sizeof *group->members);
    if (!group->members)
        return cc_fail_no_memory("the list of ranks");
    memcpy(group->members[group->rank].peer_info, peer_info, CC_PEER_INFO_BYTES);

    ccomm_status_t status = cc_poller_init(&bootstrap->poller);
    if (status != CCOMM_OK)
        return status;
    status = cc_message_queues_init(&bootstrap->queues, group->size, &bootstrap->poller);
    if (status != CCOMM_OK)
        goto destroy_poller;
    status = cc_rendezvous_begin(&bootstrap->rendezvous, &bootstrap->poller);
    if (status == CCOMM_OK)
        status =
            cc_thread_start("ccomm-control", run_control_thread, bootstrap, &bootstrap->thread);
    if (status == CCOMM_OK)
        return CCOMM_OK;

    /* The rendezvous ends first, because its turn refers to the poller. */
    cc_rendezvous_end(&bootstrap->rendezvous);
    cc_message_queues_destroy(&bootstrap->queues);
destroy_poller:
    cc_poller_destroy(&bootstrap->poller);
    return status;
}

ccomm_status_t cc_bootstrap_start(const cc_bootstrap_params_t *params, cc_bootstrap_t **bootstrap)
{
    cc_group_t group;
    ccomm_status_t status = cc_group_configure(params, &group);
    if (status != CCOMM_OK)
        return status;
    cc_bootstrap_t *created = calloc(1, sizeof *created);
    if (!created)
        return cc_fail_no_memory("a communicator");
    created->group = group;
    created->callbacks = params->callbacks;
    cc_rendezvous_init(&created->rendezvous, &created->group);

    status = cc_rendezvous_configure(params->config, &created->rendezvous);
    if (status == CCOMM_OK)
        status = start_control_thread(created, params->peer_info);
    if (status != CCOMM_OK) {
        cc_rendezvous_end(&created->rendezvous);
        free(created->group.members);
        free(created);
        return status;
    }
    *bootstrap = created;
    return CCOMM_OK;
}

static ccomm_status_t start_child_thread(cc_bootstrap_t *child, const cc_split_params_t *split)
{
    cc_bootstrap_t *parent = split->parent;
    ccomm_status_t status = cc_poller_init(&child->poller);
    if (status != CCOMM_OK)
        return status;
    status = cc_message_queues_init(&child->queues, parent->group.size, &child->poller);
    if (status != CCOMM_OK)
        goto destroy_poller;

    /*
     * The new thread waits for this lock. So the request can be submitted after the thread has
     * started, and a call that fails has not used up a split's number.
     */
    pthread_mutex_lock(&child->queues.lock);
    cc_split_request_t *request = child->request;
    status = cc_thread_start("ccomm-control", run_control_thread, child, &child->thread);
    if (status == CCOMM_OK)
        cc_split_request_submit(request, split->is_split, child->group.timeout, parent->group.rank,
                                &parent->queues, &child->poller);
    pthread_mutex_unlock(&child->queues.lock);
    if (status == CCOMM_OK)
        return CCOMM_OK;

    cc_message_queues_destroy(&child->queues);
destroy_poller:
    cc_poller_destroy(&child->poller);
    return status;
}

ccomm_status_t cc_bootstrap_split(const cc_bootstrap_params_t *params,
                                  const cc_split_params_t *split, cc_bootstrap_t **bootstrap)
{
    cc_bootstrap_t *child = calloc(1, sizeof *child);
    if (!child)
        return cc_fail_no_memory("a communicator");
    child->group = (cc_group_t){.timeout = params->config->setup_timeout_ns,
                                .settings = params->settings,
                                .logger = params->logger};
    child->callbacks = params->callbacks;
    cc_rendezvous_init(&child->rendezvous, &child->group);

    ccomm_status_t status = cc_split_request_create(&split->parent->group, split, params->peer_info,
                                                    child->rendezvous.listeners, &child->request);
    if (status == CCOMM_OK)
        status = start_child_thread(child, split);
    if (status == CCOMM_OK) {
        *bootstrap = child;
        return CCOMM_OK;
    }
    if (child->request)
        cc_split_request_free(child->request);
    cc_rendezvous_end(&child->rendezvous);
    free(child);
    return status;
}

ccomm_status_t cc_bootstrap_test(cc_bootstrap_t *bootstrap)
{
    cc_message_queues_t *queues = &bootstrap->queues;
    pthread_mutex_lock(&queues->lock);
    ccomm_status_t status = cc_failure_raise(&queues->rendezvous_failure);
    if (status == CCOMM_OK && !queues->formed)
        status = CCOMM_PENDING;
    pthread_mutex_unlock(&queues->lock);
    return status;
}

int cc_bootstrap_rank(const cc_bootstrap_t *bootstrap)
{
    return bootstrap->group.rank;
}

int cc_bootstrap_size(const cc_bootstrap_t *bootstrap)
{
    return bootstrap->group.size;
}

const unsigned char *cc_bootstrap_peer_info(const cc_bootstrap_t *bootstrap, int rank)
{
    return bootstrap->group.members[rank].peer_info;
}

unsigned cc_bootstrap_loss(const cc_bootstrap_t *bootstrap, int rank)
{
    return cc_losses_of(&bootstrap->queues.losses, rank);
}

int cc_bootstrap_node(const cc_bootstrap_t *bootstrap, int rank)
{
    return bootstrap->group.members[rank].node;
}

cc_address_t cc_bootstrap_address(const cc_bootstrap_t *bootstrap, int rank)
{
    return cc_address_with_port(&bootstrap->group.members[rank].address, 0);
}

uint64_t cc_bootstrap_events(cc_bootstrap_t *bootstrap)
{
    pthread_mutex_lock(&bootstrap->queues.lock);
    uint64_t events = bootstrap->queues.events;
    pthread_mutex_unlock(&bootstrap->queues.lock);
    return events;
}

void cc_bootstrap_wait(cc_bootstrap_t *bootstrap, uint64_t events, uint64_t deadline)
{
    cc_message_queues_t *queues = &bootstrap->queues;
    pthread_mutex_lock(&queues->lock);
    while (queues->events == events)
        if (!cc_cond_wait_until(&queues->changed, &queues->lock, deadline))
            break;
    pthread_mutex_unlock(&queues->lock);
}

void cc_bootstrap_wake(cc_bootstrap_t *bootstrap)
{
    pthread_mutex_lock(&bootstrap->queues.lock);
    cc_message_queues_notify(&bootstrap->queues);
    pthread_mutex_unlock(&bootstrap->queues.lock);
}

static void stop(cc_bootstrap_t *bootstrap, cc_departure_t how, bool closing)
{
    cc_message_queues_t *queues = &bootstrap->queues;
    pthread_mutex_lock(&queues->lock);
    if (!queues->stopped) {
        queues->stopped = true;
        queues->how = how;
    }
    /* This avoids cc_fail(), because the caller may be about to return an error text of its own. */
    if (!queues->formed && queues->rendezvous_failure.status == CCOMM_OK)
        queues->rendezvous_failure =
            (cc_failure_t){CCOMM_ERR_ABORTED,
                           "the communicator was aborted or destroyed before its ranks had met"};
    queues->stops++;
    queues->shut |= how == CC_PEER_CLOSED;
    queues->closing |= closing;
    cc_message_queues_notify(queues);
    cc_poller_wake(&bootstrap->poller);
    pthread_mutex_unlock(&queues->lock);
}

void cc_bootstrap_stop(cc_bootstrap_t *bootstrap, cc_departure_t how)
{
    stop(bootstrap, how, false);
}

void cc_bootstrap_close(cc_bootstrap_t *bootstrap)
{
    stop(bootstrap, CC_PEER_CLOSED, true);
    pthread_join(bootstrap->thread, NULL);
    cc_message_queues_destroy(&bootstrap->queues);
    cc_poller_destroy(&bootstrap->poller);
    free(bootstrap->group.members);
    free(bootstrap);
}
