#include "bootstrap/visit.h"

#include <stdlib.h>

size_t cc_desk_body_limit(const cc_group_t *group)
{
    return CC_SMALL_FRAME_BYTES + (size_t)group->size * (CC_PEER_INFO_BYTES + CC_LOSS_WIRE_BYTES);
}

void cc_visit_open(cc_desk_t *desk, cc_line_t *line, int rank)
{
    cc_visit_t *visit = calloc(1, sizeof *visit);
    if (!visit) {
        cc_line_close(&line);
        return;
    }
    line->body_limit = cc_desk_body_limit(desk->group);
    visit->rank = rank;
    visit->line = line;
    cc_list_append(&desk->visits, &visit->node);
    cc_losses_note_answer(&desk->mailbox->losses, rank);
}

void cc_visit_unseat(cc_visit_t *visit)
{
    if (visit->seat)
        *visit->seat = NULL;
    visit->seat = NULL;
}

void cc_visit_close(cc_visit_t *visit)
{
    cc_visit_unseat(visit);
    cc_list_remove(&visit->node);
    cc_line_close(&visit->line);
    cc_frame_free(visit->frame);
    cc_proposal_free(&visit->proposal);
    free(visit);
}

/* Takes over the frame. */
static bool take_proposal(const cc_desk_t *desk, cc_visit_t *visit, cc_frame_t *frame)
{
    if (visit->frame || frame->header.type != CC_FRAME_PROPOSAL) {
        cc_frame_free(frame);
        return false;
    }
    visit->frame = frame;
    visit->losses = cc_reader_of(&frame->body);
    return cc_proposal_read(&visit->losses, desk->group->size, &visit->proposal) &&
           cc_proposal_includes(&visit->proposal, visit->rank);
}

void cc_visit_listen(cc_desk_t *desk, cc_visit_t *visit, const cc_poller_t *poller)
{
    /* Whether ready or not, since no event ends a shortage in the kernel. */
    cc_line_flush(visit->line);
    if (!cc_poller_ready(poller, visit->line->slot))
        return;
    cc_frame_t *frame;
    ccomm_status_t status;
    do
        status = cc_line_receive(visit->line, &frame);
    while (status == CCOMM_OK && take_proposal(desk, visit, frame));
    if (status != CCOMM_PENDING)
        cc_visit_close(visit);
}

/* If the answer could not be queued, the caller sees the line end, and calls again. */
static void finish_answer(cc_visit_t *visit, ccomm_status_t queued)
{
    cc_visit_unseat(visit);
    visit->answered = true;
    cc_line_flush(visit->line);
    if (queued != CCOMM_OK)
        shutdown(visit->line->fd, SHUT_WR);
}

void cc_visit_veto(const cc_desk_t *desk, cc_visit_t *visit, ccomm_status_t status)
{
    cc_failure_t failure = {0};
    cc_failure_keep(&failure, status);
    cc_writer_t body = {0};
    cc_failure_write(&body, &failure);
    cc_losses_write(&body, &desk->mailbox->losses);
    finish_answer(visit, cc_line_queue(visit->line, CC_FRAME_VETO, &body));
    cc_failure_raise(&failure);
}

void cc_visit_grant(cc_visit_t *visit, const cc_writer_t *roster)
{
    finish_answer(visit, cc_line_lend(visit->line, CC_FRAME_ROSTER, roster));
}
