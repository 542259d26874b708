#include "bootstrap/visit.h"

#include <stdlib.h>

size_t cc_split_server_body_limit(const cc_group_t *group)
{
    return CC_SMALL_FRAME_BYTES +
           (size_t)group->size * (CC_GROUP_MEMBER_BYTES + CC_LOSS_WIRE_BYTES);
}

void cc_split_incoming_open(cc_split_server_t *server, cc_framed_socket_t *sock, int rank)
{
    cc_split_incoming_t *incoming = calloc(1, sizeof *incoming);
    if (!incoming) {
        cc_framed_socket_close(&sock);
        return;
    }
    sock->body_limit = cc_split_server_body_limit(server->group);
    incoming->rank = rank;
    incoming->sock = sock;
    cc_list_append(&server->incoming_list, &incoming->node);
    cc_losses_note_answer(&server->queues->losses, rank);
}

void cc_split_incoming_detach(cc_split_incoming_t *incoming)
{
    if (incoming->slot)
        *incoming->slot = NULL;
    incoming->slot = NULL;
}

void cc_split_incoming_close(cc_split_incoming_t *incoming)
{
    cc_split_incoming_detach(incoming);
    cc_list_remove(&incoming->node);
    cc_framed_socket_close(&incoming->sock);
    cc_frame_free(incoming->frame);
    cc_split_args_free(&incoming->args);
    free(incoming);
}

/* Takes over the frame. */
static bool take_args(const cc_split_server_t *server, cc_split_incoming_t *incoming,
                      cc_frame_t *frame)
{
    if (incoming->frame || frame->header.type != CC_FRAME_SPLIT_ARGS) {
        cc_frame_free(frame);
        return false;
    }
    incoming->frame = frame;
    incoming->losses = cc_reader_of(&frame->body);
    return cc_split_args_read(&incoming->losses, server->group->size, &incoming->args) &&
           cc_split_args_includes(&incoming->args, incoming->rank);
}

void cc_split_incoming_receive(cc_split_server_t *server, cc_split_incoming_t *incoming,
                               const cc_poller_t *poller)
{
    /* Whether ready or not, since no event ends a shortage in the kernel. */
    cc_framed_socket_flush(incoming->sock);
    if (!cc_poller_ready(poller, incoming->sock->slot))
        return;
    cc_frame_t *frame;
    ccomm_status_t status;
    do
        status = cc_framed_socket_receive(incoming->sock, &frame);
    while (status == CCOMM_OK && take_args(server, incoming, frame));
    if (status != CCOMM_PENDING)
        cc_split_incoming_close(incoming);
}

/* If the answer could not be queued, the caller sees the line end, and calls again. */
static void finish_answer(cc_split_incoming_t *incoming, ccomm_status_t queued)
{
    cc_split_incoming_detach(incoming);
    incoming->answered = true;
    cc_framed_socket_flush(incoming->sock);
    if (queued != CCOMM_OK)
        shutdown(incoming->sock->fd, SHUT_WR);
}

void cc_split_incoming_reject(const cc_split_server_t *server, cc_split_incoming_t *incoming,
                              ccomm_status_t status)
{
    cc_failure_t failure = {0};
    cc_failure_keep(&failure, status);
    cc_writer_t body = {0};
    cc_failure_write(&body, &failure);
    cc_losses_write(&body, &server->queues->losses);
    finish_answer(incoming, cc_framed_socket_queue(incoming->sock, CC_FRAME_SPLIT_REJECT, &body));
    cc_failure_raise(&failure);
}

void cc_split_incoming_accept(cc_split_incoming_t *incoming, const cc_writer_t *rank_table)
{
    finish_answer(incoming,
                  cc_framed_socket_queue_shared(incoming->sock, CC_FRAME_RANK_TABLE, rank_table));
}
