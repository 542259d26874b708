#include "bootstrap/attempt.h"

#include <stdlib.h>

#include "base/clock.h"
#include "bootstrap/visit.h"

#define REDIAL_PAUSE CC_MILLISECOND

static const cc_split_args_t *args_of(const cc_split_op_t *op)
{
    return &op->request->args;
}

static cc_losses_t *losses_of(const cc_split_op_t *op)
{
    return &op->server->queues->losses;
}

static bool is_leader(const cc_split_op_t *op)
{
    return op->leader == op->server->group->rank;
}

static int peer_rank(const cc_split_op_t *op, int index)
{
    return is_leader(op) ? index : op->leader;
}

static bool is_awaited(const cc_split_op_t *op, int index)
{
    int rank = peer_rank(op, index);
    return rank != op->server->group->rank && !op->peers[index].incoming &&
           cc_split_args_includes(args_of(op), rank);
}

static ccomm_status_t fail_lost(const cc_split_args_t *args, int rank, unsigned loss)
{
    if (args->split)
        return cc_fail(CCOMM_ERR_PEER_LOST,
                       "the split needs every rank, but rank %d %s: shrink the communicator first",
                       rank, cc_loss_text(loss));
    return cc_fail(CCOMM_ERR_PEER_LOST,
                   "the shrink includes rank %d, which %s: the others can try again without the "
                   "ranks that ccomm_comm_lost_ranks() gives",
                   rank, cc_loss_text(loss));
}

ccomm_status_t cc_split_op_check_ranks(const cc_split_server_t *server, const cc_split_args_t *args)
{
    unsigned fatal = CCOMM_LOST_DIED | CCOMM_LOST_CLOSED |
                     (args->split ? CCOMM_LOST_ABORTED : CCOMM_LOST_EXCLUDED);
    for (int rank = 0; rank < server->group->size; rank++) {
        unsigned loss = cc_losses_of(&server->queues->losses, rank);
        if ((loss & fatal) && cc_split_args_includes(args, rank))
            return fail_lost(args, rank, loss);
    }
    return CCOMM_OK;
}

void cc_split_op_open(cc_split_server_t *server, cc_split_request_t *request)
{
    int leader = cc_split_args_leader(&request->args);
    int count = leader == server->group->rank ? server->group->size : 1;
    cc_split_op_t *op = calloc(1, sizeof *op + (size_t)count * sizeof(cc_split_peer_t));
    if (!op) {
        cc_split_request_answer(request, cc_fail_no_memory("a new communicator's ranks"));
        return;
    }
    op->server = server;
    op->request = request;
    op->leader = leader;
    op->peer_count = count;
    cc_list_append(&server->ops, &op->node);
}

static void close_outgoing(cc_split_peer_t *peer)
{
    cc_framed_socket_reset(&peer->outgoing);
    peer->welcomed = false;
}

void cc_split_op_add_incoming(cc_split_op_t *op, cc_split_incoming_t *incoming)
{
    if (!is_leader(op) || op->peers[incoming->rank].incoming)
        return;
    cc_split_peer_t *peer = &op->peers[incoming->rank];
    peer->incoming = incoming;
    incoming->slot = &peer->incoming;
    close_outgoing(peer);
}

static ccomm_status_t fail_dead_rank(cc_split_op_t *op, int rank)
{
    cc_losses_note(losses_of(op), rank, CCOMM_LOST_DIED);
    return fail_lost(args_of(op), rank, cc_losses_of(losses_of(op), rank));
}

static ccomm_status_t send_args(cc_split_op_t *op, int rank, cc_split_peer_t *peer)
{
    ccomm_status_t status = cc_group_dial(op->server->group, rank, CC_DIAL_SPLIT, &peer->outgoing);
    op->must_redial |= status == CCOMM_PENDING;
    if (status != CCOMM_OK)
        return status == CCOMM_ERR_PEER_LOST ? fail_dead_rank(op, rank) : status;
    peer->outgoing->body_limit = cc_split_server_body_limit(op->server->group);
    cc_writer_t body = {0};
    cc_split_args_write(&body, args_of(op));
    cc_losses_write(&body, losses_of(op));
    status = cc_framed_socket_queue(peer->outgoing, CC_FRAME_SPLIT_ARGS, &body);
    cc_framed_socket_flush(peer->outgoing);
    return status == CCOMM_OK ? CCOMM_PENDING : status;
}

static ccomm_status_t handle_reply(cc_split_op_t *op, int rank, cc_split_peer_t *peer,
                                   const cc_frame_t *frame)
{
    const cc_group_t *group = op->server->group;
    cc_reader_t body = cc_reader_of(&frame->body);
    if (frame->header.type == CC_FRAME_WELCOME) {
        peer->welcomed = true;
        cc_losses_note_answer(losses_of(op), rank);
        return CCOMM_PENDING;
    }
    if (frame->header.type == CC_FRAME_RANK_TABLE && !is_leader(op))
        return cc_child_rank_table_read(body, group, &op->request->formed);

    cc_failure_t failure;
    body.failed = frame->header.type != CC_FRAME_SPLIT_REJECT;
    cc_failure_read(&body, &failure);
    if (body.failed)
        return cc_fail(CCOMM_ERR_MISMATCH,
                       "rank %d sent a malformed message: load the same libccomm everywhere", rank);
    cc_losses_merge(&body, group->rank, losses_of(op));
    return cc_failure_raise(&failure);
}

/* Only a call that ends unanswered shows a death: a live desk may hang up for want of memory. */
static ccomm_status_t receive_replies(cc_split_op_t *op, int rank, cc_split_peer_t *peer)
{
    cc_framed_socket_flush(peer->outgoing);
    cc_frame_t *frame;
    ccomm_status_t status;
    while ((status = cc_framed_socket_receive(peer->outgoing, &frame)) == CCOMM_OK) {
        status = handle_reply(op, rank, peer, frame);
        cc_frame_free(frame);
        if (status != CCOMM_PENDING)
            return status;
    }
    if (status != CCOMM_ERR_PEER_LOST)
        return status;
    if (!peer->welcomed)
        return fail_dead_rank(op, rank);
    close_outgoing(peer);
    op->must_redial = true;
    return CCOMM_PENDING;
}

/* Gives each entrant the roster of its colour, which the desk then keeps. */
static ccomm_status_t write_rank_tables(cc_split_op_t *op,
                                        const cc_split_participant_t *participants, int count)
{
    for (int first = 0, end = 0; first < count; first = end) {
        cc_frame_t *rank_table = cc_frame_create(CC_FRAME_RANK_TABLE, &(cc_writer_t){0});
        if (!rank_table)
            return cc_fail_no_memory("the list of ranks");
        cc_list_append(&op->server->rank_tables, &rank_table->node);
        while (end < count && participants[end].args->color == participants[first].args->color)
            op->peers[participants[end++].rank].rank_table = &rank_table->body;
        ccomm_status_t status =
            cc_child_rank_table_write(&rank_table->body, participants + first, end - first);
        if (status != CCOMM_OK)
            return status;
    }
    return CCOMM_OK;
}

static ccomm_status_t sort_into_children(cc_split_op_t *op)
{
    unsigned size = (unsigned)op->peer_count;
    cc_split_participant_t *participants = malloc(size * sizeof *participants);
    if (!participants)
        return cc_fail_no_memory("the list of ranks");
    int count = 0;
    for (int rank = 0; rank < (int)size; rank++) {
        const cc_split_incoming_t *incoming = op->peers[rank].incoming;
        if (incoming || rank == op->leader)
            participants[count++] =
                (cc_split_participant_t){rank, incoming ? &incoming->args : args_of(op)};
    }
    cc_split_participants_sort(participants, count);
    ccomm_status_t status = write_rank_tables(op, participants, count);
    free(participants);
    return status;
}

/* All that can fail comes before the first rank is told. */
static ccomm_status_t assign_ranks(cc_split_op_t *op)
{
    ccomm_status_t status = sort_into_children(op);
    if (status == CCOMM_OK)
        status = cc_child_rank_table_read(cc_reader_of(op->peers[op->leader].rank_table),
                                          op->server->group, &op->request->formed);
    for (int rank = 0; rank < op->peer_count && status == CCOMM_OK; rank++)
        if (op->peers[rank].incoming)
            cc_split_incoming_accept(op->peers[rank].incoming, op->peers[rank].rank_table);
    op->decided = status == CCOMM_OK;
    return status;
}

/*
 * The leader's process may end as soon as it has its child. The kernel still sends what has been
 * written by then, because a follower says nothing after its proposal, so no input is left unread.
 */
static ccomm_status_t test_rank_tables_written(const cc_split_op_t *op)
{
    return cc_split_server_sending(op->server) ? CCOMM_PENDING : CCOMM_OK;
}

/* Once a follower has called, a rank that is gone may be one that the leader told first. */
static ccomm_status_t advance_op(cc_split_op_t *op, const cc_poller_t *poller)
{
    if (op->decided)
        return test_rank_tables_written(op);
    if (!op->started || is_leader(op)) {
        ccomm_status_t status = cc_split_op_check_ranks(op->server, args_of(op));
        if (status != CCOMM_OK)
            return status;
    }
    op->started = true;
    op->must_redial = false;
    bool complete = true;
    for (int i = 0; i < op->peer_count; i++) {
        if (!is_awaited(op, i))
            continue;
        complete = false;
        cc_split_peer_t *peer = &op->peers[i];
        ccomm_status_t status = CCOMM_PENDING;
        if (!peer->outgoing)
            status = send_args(op, peer_rank(op, i), peer);
        else if (cc_poller_ready(poller, peer->outgoing->slot))
            status = receive_replies(op, peer_rank(op, i), peer);
        if (status != CCOMM_PENDING)
            return status;
    }
    ccomm_status_t status = complete ? assign_ranks(op) : CCOMM_PENDING;
    return status == CCOMM_OK ? test_rank_tables_written(op) : status;
}

/* A call opened just now has had no time to be answered: this rank may be the one that slept. */
static bool is_silent(const cc_split_op_t *op, const cc_split_peer_t *peer)
{
    return peer->outgoing && !peer->welcomed &&
           cc_now() - peer->outgoing->sent_at >= op->request->timeout / 2;
}

static ccomm_status_t fail_timed_out(cc_split_op_t *op)
{
    const char *name = cc_split_args_name(args_of(op));
    int self = op->server->group->rank;
    cc_duration_text_t waited = cc_duration_text(op->request->timeout);
    if (!op->started)
        return cc_fail(CCOMM_ERR_TIMEOUT, "rank %d waited %s for its earlier shrink to end", self,
                       waited.text);
    if (op->decided)
        return cc_fail(CCOMM_ERR_TIMEOUT,
                       "rank %d waited %s for the result of a %s to leave: a rank is frozen or cut "
                       "off",
                       self, waited.text, name);

    int late[CC_MOST_RANKS_NAMED];
    int late_count = 0;
    bool any_silent = false;
    for (int i = 0; i < op->peer_count; i++) {
        if (!is_awaited(op, i))
            continue;
        if (late_count < CC_MOST_RANKS_NAMED)
            late[late_count] = peer_rank(op, i);
        late_count++;
        if (is_silent(op, &op->peers[i])) {
            any_silent = true;
            cc_losses_note(losses_of(op), peer_rank(op, i), CCOMM_LOST_SILENT);
        }
    }
    return cc_fail(CCOMM_ERR_TIMEOUT, "rank %d waited %s for %s %s a %s: %s", self, waited.text,
                   cc_ranks_text(late, late_count).text, is_leader(op) ? "in" : "to complete", name,
                   any_silent ? "a rank is frozen or cut off, and ccomm_comm_lost_ranks() now "
                                "gives it as CCOMM_LOST_SILENT"
                              : "check that every rank makes the call, or raise "
                                "CCOMM_SETUP_TIMEOUT");
}

static ccomm_status_t check_not_cancelled(cc_split_op_t *op)
{
    if (op->request->stops == op->server->stops && !cc_split_request_withdrawn(op->request))
        return cc_failure_raise(&op->failure);
    return cc_fail(CCOMM_ERR_ABORTED, "rank %d aborted or destroyed a communicator during the %s",
                   op->server->group->rank, cc_split_args_name(args_of(op)));
}

static void end_op(cc_split_op_t *op, ccomm_status_t status)
{
    const cc_split_args_t *args = args_of(op);
    /* First, so that a rank which tries again finds no old proposal at its desk. */
    for (int i = 0; i < op->peer_count; i++)
        close_outgoing(&op->peers[i]);
    for (int i = 0; i < op->peer_count; i++)
        if (op->peers[i].incoming)
            cc_split_incoming_reject(op->server, op->peers[i].incoming,
                                     status == CCOMM_ERR_ABORTED ? CCOMM_ERR_PEER_LOST : status);
    if (status == CCOMM_OK && !args->split) {
        op->server->shrinks++;
        for (int i = 0; i < args->excluded_count; i++)
            cc_losses_note(losses_of(op), args->excluded[i], CCOMM_LOST_EXCLUDED);
    }
    cc_split_request_answer(op->request, status);
    cc_list_remove(&op->node);
    free(op);
}

bool cc_split_op_step(cc_split_op_t *op, bool may_start, const cc_poller_t *poller)
{
    if (!op->started)
        op->request->args.shrinks = op->server->shrinks;
    ccomm_status_t status = check_not_cancelled(op);
    if (status == CCOMM_OK)
        status = may_start ? advance_op(op, poller) : CCOMM_PENDING;
    if (status == CCOMM_PENDING && cc_now() >= op->request->deadline)
        status = fail_timed_out(op);
    if (status == CCOMM_PENDING)
        return true;
    end_op(op, status);
    return false;
}

void cc_split_op_watch(cc_split_op_t *op, cc_poller_t *poller)
{
    cc_poller_until(poller, op->request->deadline);
    if (op->must_redial)
        cc_poller_until(poller, cc_deadline_after(REDIAL_PAUSE));
    for (int i = 0; i < op->peer_count; i++)
        if (op->peers[i].outgoing)
            cc_framed_socket_watch(op->peers[i].outgoing, poller);
}
