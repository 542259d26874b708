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
#define RECEIPT_PATIENCE (10 * CC_MILLISECOND)

enum {
    /* So that one busy peer cannot hide another's death. */
    FRAMES_PER_ROUND = 256
};

static void activate(cc_switchboard_t *board, cc_peer_t *peer)
{
    if (cc_list_empty(&peer->active))
        cc_list_append(&board->active, &peer->active);
}

static void attach(cc_switchboard_t *board, cc_peer_t *peer, cc_line_t *line)
{
    line->body_limit = CCOMM_MAX_MESSAGE_BYTES;
    line->takes_fds = cc_group_shares_node(board->group, peer->rank);
    *(peer->sender ? &peer->spare : &peer->sender) = line;
    activate(board, peer);
}

static void hang_up(cc_peer_t *peer)
{
    cc_line_close(&peer->sender);
    cc_line_close(&peer->spare);
    peer->said_goodbye = false;
    peer->finished = true;
}

static void admit(void *data, cc_line_t *line, const cc_hello_t *hello)
{
    cc_switchboard_t *board = data;
    const cc_group_t *group = board->group;
    bool is_peer = hello->size == group->size && hello->rank != group->rank;
    if (!is_peer || cc_group_welcome(group, hello, line) != CCOMM_OK) {
        cc_line_close(&line);
        return;
    }
    if (hello->attempt == CC_ERRAND_DESK) {
        cc_visit_open(&board->desk, line, hello->rank);
        return;
    }
    pthread_mutex_lock(&board->mailbox->lock);
    cc_peer_t *peer = cc_mailbox_peer(board->mailbox, hello->rank);
    pthread_mutex_unlock(&board->mailbox->lock);
    if (peer && !peer->spare)
        attach(board, peer, line);
    else
        cc_line_close(&line);
}

static void serve_lobbies(cc_switchboard_t *board, const cc_poller_t *poller)
{
    for (int i = 0; i < CC_LISTENER_COUNT; i++) {
        if (cc_lobby_serve(&board->lobbies[i], poller) == CCOMM_OK || board->warned)
            continue;
        board->warned = true;
        cc_log(board->group->logger, CCOMM_LOG_WARN, "rank %d: %s", board->group->rank,
               ccomm_last_error());
    }
}

static void report_parting(cc_switchboard_t *board, cc_peer_t *peer, cc_departure_t how,
                           const char *reason)
{
    static const ccomm_loss_t losses[] = {[CC_PEER_CLOSED] = CCOMM_LOST_CLOSED,
                                          [CC_PEER_ABORTED] = CCOMM_LOST_ABORTED,
                                          [CC_PEER_DIED] = CCOMM_LOST_DIED};
    pthread_mutex_lock(&board->mailbox->lock);
    bool is_news =
        cc_mailbox_part(board->mailbox, peer, CC_PEER_DEPARTED, reason) && !board->mailbox->stopped;
    /* A live peer hangs up too, when it has this rank's goodbye. */
    if (is_news || how != CC_PEER_DIED)
        cc_losses_note(&board->mailbox->losses, peer->rank, losses[how]);
    cc_frames_free(&peer->outbox);
    pthread_mutex_unlock(&board->mailbox->lock);
    if (!is_news)
        return;
    cc_log(board->group->logger, CCOMM_LOG_DEBUG, "rank %d: %s", board->group->rank, peer->reason);
    if (board->callbacks.on_departure)
        board->callbacks.on_departure(board->callbacks.data, peer->rank, how, peer->reason);
}

static void depart(cc_switchboard_t *board, cc_peer_t *peer, cc_departure_t how, const char *reason)
{
    hang_up(peer);
    report_parting(board, peer, how, reason);
}

static void say_goodbye(cc_peer_t *peer, cc_departure_t how, const char *reason)
{
    cc_writer_t body = {0};
    cc_goodbye_write(&body, how, reason);
    peer->said_goodbye = true;
    if (cc_line_queue(peer->sender, CC_FRAME_GOODBYE, &body) != CCOMM_OK)
        hang_up(peer);
}

/* For a fault on this side, which this thread's error text describes. The peer is told of it. */
static void give_up(cc_switchboard_t *board, cc_peer_t *peer)
{
    char reason[CC_MESSAGE_BYTES];
    snprintf(reason, sizeof reason, "rank %d lost its connection with rank %d: %s",
             board->group->rank, peer->rank, ccomm_last_error());
    if (peer->sender && !peer->said_goodbye)
        say_goodbye(peer, CC_PEER_ABORTED, reason);
    if (peer->sender)
        cc_line_flush(peer->sender);
    depart(board, peer, CC_PEER_ABORTED, reason);
}

/*
 * After a line has ended or a dial has failed. The peer's messages may yet be on a line that it
 * opened and that is still in a lobby; if so, the end of that line is its departure.
 */
static void suspect(cc_switchboard_t *board, cc_peer_t *peer)
{
    char reason[CC_MESSAGE_BYTES];
    snprintf(reason, sizeof reason,
             "rank %d at %s has died, has destroyed its communicator or cannot be reached (%s)",
             peer->rank, cc_address_text(&board->group->members[peer->rank].address).text,
             ccomm_last_error());
    serve_lobbies(board, NULL);
    if (!peer->sender) {
        depart(board, peer, CC_PEER_DIED, reason);
        return;
    }
    /* Frames may have been lost with the other line, so none may follow them on this one. */
    if (!peer->said_goodbye)
        say_goodbye(peer, CC_PEER_ABORTED, reason);
}

static void deliver(cc_switchboard_t *board, cc_peer_t *peer, cc_frame_t *frame)
{
    cc_mailbox_t *mailbox = board->mailbox;
    bool is_notice = frame->header.space == CC_SPACE_NOTICE;
    pthread_mutex_lock(&mailbox->lock);
    bool wanted = peer->state == CC_PEER_PRESENT && !mailbox->stopped;
    if (wanted && !is_notice) {
        cc_list_append(&peer->inboxes[frame->header.space], &frame->node);
        cc_mailbox_announce(mailbox);
        frame = NULL;
    }
    pthread_mutex_unlock(&mailbox->lock);
    if (frame && wanted && board->callbacks.on_notice)
        board->callbacks.on_notice(board->callbacks.data, peer->rank, frame->header.tag,
                                   cc_reader_of(&frame->body));
    cc_frame_free(frame);
}

static void refuse_malformed(cc_switchboard_t *board, cc_peer_t *peer)
{
    cc_describe("it sent a malformed message");
    give_up(board, peer);
}

static void take_receipt(cc_switchboard_t *board, cc_peer_t *peer, cc_reader_t body)
{
    uint64_t arrived = cc_read_u64(&body);
    uint64_t bytes_received = cc_read_u64(&body);
    pthread_mutex_lock(&board->mailbox->lock);
    bool valid = !body.failed && arrived <= peer->written && bytes_received <= peer->bytes_sent;
    if (valid) {
        peer->acknowledged = arrived;
        peer->bytes_credited = bytes_received;
        if (arrived > peer->delivered)
            peer->delivered = arrived;
        cc_mailbox_announce(board->mailbox);
    }
    pthread_mutex_unlock(&board->mailbox->lock);
    if (!valid)
        refuse_malformed(board, peer);
}

static void handle_message(cc_switchboard_t *board, cc_peer_t *peer, cc_frame_t *frame)
{
    if (frame->header.space != CC_SPACE_RECEIPT) {
        peer->arrived++;
        peer->owes_receipt |= !cc_group_shares_node(board->group, peer->rank);
        deliver(board, peer, frame);
        return;
    }
    if (frame->header.tag == CC_TAG_RECEIPT_REQUEST) {
        peer->arrived++;
        peer->owes_receipt = true;
    } else {
        take_receipt(board, peer, cc_reader_of(&frame->body));
    }
    cc_frame_free(frame);
}

static void handle_frame(cc_switchboard_t *board, cc_peer_t *peer, cc_frame_t *frame)
{
    if (frame->header.type == CC_FRAME_MESSAGE) {
        handle_message(board, peer, frame);
        return;
    }
    cc_departure_t how;
    char reason[CC_MESSAGE_BYTES];
    if (frame->header.type == CC_FRAME_GOODBYE &&
        cc_goodbye_parse(cc_reader_of(&frame->body), &how, reason)) {
        cc_line_reset(&peer->sender);
        cc_line_reset(&peer->spare);
        depart(board, peer, how, reason);
    } else if (frame->header.type != CC_FRAME_WELCOME) {
        refuse_malformed(board, peer);
    }
    cc_frame_free(frame);
}

static void lose_line(cc_switchboard_t *board, cc_peer_t *peer, cc_line_t **line)
{
    cc_line_close(line);
    if (!peer->sender) {
        peer->sender = peer->spare;
        peer->spare = NULL;
    }
    suspect(board, peer);
}

static void receive_frames(cc_switchboard_t *board, cc_peer_t *peer, cc_line_t **line)
{
    if (!*line || !cc_poller_ready(board->poller, (*line)->slot))
        return;
    for (int i = 0; i < FRAMES_PER_ROUND && *line; i++) {
        cc_frame_t *frame;
        ccomm_status_t status = cc_line_receive(*line, &frame);
        if (status == CCOMM_OK) {
            handle_frame(board, peer, frame);
            continue;
        }
        if (status == CCOMM_ERR_PEER_LOST)
            lose_line(board, peer, line);
        else if (status != CCOMM_PENDING)
            give_up(board, peer);
        return;
    }
}

static void dial(cc_switchboard_t *board, cc_peer_t *peer)
{
    cc_line_t *line;
    ccomm_status_t status = cc_group_dial(board->group, peer->rank, CC_ERRAND_MESSAGES, &line);
    if (status == CCOMM_OK)
        attach(board, peer, line);
    else if (status == CCOMM_ERR_PEER_LOST)
        suspect(board, peer);
    else if (status != CCOMM_PENDING)
        give_up(board, peer);
}

static cc_peer_state_t take_outbox(cc_switchboard_t *board, cc_peer_t *peer, cc_list_t *frames)
{
    pthread_mutex_lock(&board->mailbox->lock);
    for (cc_list_t *node; (node = cc_list_take(&peer->outbox));)
        cc_list_append(frames, node);
    cc_peer_state_t state = peer->state;
    pthread_mutex_unlock(&board->mailbox->lock);
    return state;
}

/* Without memory it stays owed, and is tried again shortly. */
static void queue_receipt(cc_switchboard_t *board, cc_peer_t *peer)
{
    pthread_mutex_lock(&board->mailbox->lock);
    uint64_t bytes_received = peer->bytes_reported = peer->bytes_received;
    pthread_mutex_unlock(&board->mailbox->lock);
    cc_writer_t body = {0};
    cc_write_u64(&body, peer->arrived);
    cc_write_u64(&body, bytes_received);
    cc_frame_t *frame = cc_frame_create(CC_FRAME_MESSAGE, &body);
    if (!frame)
        return;
    frame->header.space = CC_SPACE_RECEIPT;
    frame->header.tag = CC_TAG_RECEIPT;
    cc_list_append(&peer->sender->output, &frame->node);
    peer->owes_receipt = false;
}

static void flush_sender(cc_switchboard_t *board, cc_peer_t *peer)
{
    cc_line_t *line = peer->sender;
    cc_line_flush(line);
    /* A spare that has replaced the sender carries no messages, and so has written none. */
    if (line->written <= peer->delivered)
        return;
    bool delivered =
        cc_group_shares_node(board->group, peer->rank) ||
        (cc_now() - line->sent_at >= RECEIPT_PATIENCE && cc_socket_delivered(line->fd));
    pthread_mutex_lock(&board->mailbox->lock);
    peer->written = line->written;
    if (delivered) {
        peer->delivered = line->written;
        cc_mailbox_announce(board->mailbox);
    }
    pthread_mutex_unlock(&board->mailbox->lock);
}

static void fill_sender(cc_switchboard_t *board, cc_peer_t *peer)
{
    if (peer->owes_receipt)
        queue_receipt(board, peer);
    cc_peer_state_t state = take_outbox(board, peer, &peer->sender->output);
    if (state == CC_PEER_PRESENT && !board->stopped)
        return;

    int rank = board->group->rank;
    if (state != CC_PEER_PRESENT)
        cc_describe("rank %d gave up on rank %d: %s", rank, peer->rank, peer->reason);
    else if (board->how == CC_PEER_CLOSED)
        cc_describe("rank %d has destroyed its communicator", rank);
    else
        cc_describe("rank %d has aborted", rank);
    say_goodbye(peer, state == CC_PEER_PRESENT ? board->how : CC_PEER_ABORTED, ccomm_last_error());
}

static void serve_self(cc_switchboard_t *board, cc_peer_t *self)
{
    cc_list_t notices;
    cc_list_init(&notices);
    take_outbox(board, self, &notices);
    for (cc_list_t *node; (node = cc_list_take(&notices));)
        deliver(board, self, CC_CONTAINER(node, cc_frame_t, node));
    self->finished = true;
}

static void serve_peer(cc_switchboard_t *board, cc_peer_t *peer)
{
    if (peer->rank == board->group->rank)
        serve_self(board, peer);
    if (!peer->sender && !peer->finished)
        dial(board, peer);
    receive_frames(board, peer, &peer->spare);
    receive_frames(board, peer, &peer->sender);
    if (peer->spare)
        cc_line_flush(peer->spare);
    if (peer->sender && !peer->said_goodbye)
        fill_sender(board, peer);
    if (peer->sender)
        flush_sender(board, peer);
    else if (peer->finished)
        cc_list_remove(&peer->active);
}

static void read_mailbox(cc_switchboard_t *board)
{
    cc_mailbox_t *mailbox = board->mailbox;
    pthread_mutex_lock(&mailbox->lock);
    for (cc_list_t *node; (node = cc_list_take(&mailbox->requests));) {
        cc_peer_t *peer = CC_CONTAINER(node, cc_peer_t, request);
        peer->owes_receipt |= cc_peer_receipt_is_due(peer);
        activate(board, peer);
    }
    board->stopped = mailbox->stopped;
    board->how = mailbox->how;
    if (mailbox->closing && !board->closing_since)
        board->closing_since = cc_now();
    pthread_mutex_unlock(&mailbox->lock);
}

static bool worth_lingering_for(const cc_switchboard_t *board, const cc_peer_t *peer, uint64_t now)
{
    uint64_t progress_at = board->closing_since;
    if (peer->sender) {
        if (peer->said_goodbye && cc_line_delivered(peer->sender))
            return false;
        if (peer->sender->sent_at > progress_at)
            progress_at = peer->sender->sent_at;
    }
    return now < progress_at + IDLE_LINGER && now < board->closing_since + TOTAL_LINGER;
}

static bool may_close(const cc_switchboard_t *board)
{
    if (!board->closing_since)
        return false;
    uint64_t now = cc_now();
    CC_LIST_EACH (node, &board->active)
        if (worth_lingering_for(board, CC_CONTAINER(node, cc_peer_t, active), now))
            return false;
    return !cc_desk_sending(&board->desk) || now >= board->closing_since + IDLE_LINGER;
}

static void await_work(cc_switchboard_t *board)
{
    cc_poller_t *poller = board->poller;
    cc_poller_begin(poller);
    for (int i = 0; i < CC_LISTENER_COUNT; i++)
        cc_lobby_watch(&board->lobbies[i], poller);
    cc_desk_watch(&board->desk, poller);
    if (board->closing_since)
        cc_poller_until(poller, cc_deadline_after(RETRY_PAUSE));
    CC_LIST_EACH (node, &board->active) {
        cc_peer_t *peer = CC_CONTAINER(node, cc_peer_t, active);
        if (peer->sender)
            cc_line_watch(peer->sender, poller);
        if (peer->spare)
            cc_line_watch(peer->spare, poller);
        if (!peer->sender || (peer->owes_receipt && !peer->said_goodbye))
            cc_poller_until(poller, cc_deadline_after(RETRY_PAUSE));
        else if (peer->sender->written > peer->delivered)
            cc_poller_until(poller, cc_deadline_after(RECEIPT_PATIENCE));
        /* It was admitted too late in the round to be served. */
        if (peer->sender && board->stopped && !peer->said_goodbye)
            cc_poller_until(poller, 0);
    }
    cc_poller_wait(poller);
}

void cc_switchboard_init(cc_switchboard_t *board, const cc_group_t *group, cc_mailbox_t *mailbox,
                         cc_poller_t *poller, const cc_bootstrap_callbacks_t *callbacks,
                         int listeners[CC_LISTENER_COUNT])
{
    *board = (cc_switchboard_t){
        .group = group, .mailbox = mailbox, .poller = poller, .callbacks = *callbacks};
    cc_list_init(&board->active);
    cc_desk_init(&board->desk, group, mailbox);
    cc_group_hello_key(group, group->rank, board->hello_key);
    for (int i = 0; i < CC_LISTENER_COUNT; i++) {
        cc_lobby_init(&board->lobbies[i], board->hello_key, admit, board);
        board->lobbies[i].listener = listeners[i];
        listeners[i] = -1;
    }
}

void cc_switchboard_run(cc_switchboard_t *board)
{
    for (;;) {
        read_mailbox(board);
        serve_lobbies(board, board->closing_since ? NULL : board->poller);
        CC_LIST_EACH (node, &board->active)
            serve_peer(board, CC_CONTAINER(node, cc_peer_t, active));
        cc_desk_serve(&board->desk, board->poller);
        if (may_close(board))
            break;
        await_work(board);
    }
    for (int i = 0; i < CC_LISTENER_COUNT; i++)
        cc_lobby_close(&board->lobbies[i]);
    cc_desk_close(&board->desk);
    for (cc_list_t *node; (node = cc_list_take(&board->active));)
        hang_up(CC_CONTAINER(node, cc_peer_t, active));
}
