#include "bootstrap/attempt.h"

#include <stdlib.h>

#include "base/clock.h"
#include "bootstrap/visit.h"

#define REDIAL_PAUSE CC_MILLISECOND

static const cc_proposal_t *proposal_of(const cc_attempt_t *attempt)
{
    return &attempt->petition->proposal;
}

static cc_losses_t *losses_of(const cc_attempt_t *attempt)
{
    return &attempt->desk->mailbox->losses;
}

static bool leads(const cc_attempt_t *attempt)
{
    return attempt->leader == attempt->desk->group->rank;
}

static int contact_rank(const cc_attempt_t *attempt, int index)
{
    return leads(attempt) ? index : attempt->leader;
}

static bool is_awaited(const cc_attempt_t *attempt, int index)
{
    int rank = contact_rank(attempt, index);
    return rank != attempt->desk->group->rank && !attempt->contacts[index].visit &&
           cc_proposal_includes(proposal_of(attempt), rank);
}

static ccomm_status_t fail_lost(const cc_proposal_t *proposal, int rank, unsigned loss)
{
    if (proposal->split)
        return cc_fail(CCOMM_ERR_PEER_LOST,
                       "the split needs every rank, but rank %d %s: shrink the communicator first",
                       rank, cc_loss_text(loss));
    return cc_fail(CCOMM_ERR_PEER_LOST,
                   "the shrink includes rank %d, which %s: the others can try again without the "
                   "ranks that ccomm_comm_lost_ranks() gives",
                   rank, cc_loss_text(loss));
}

ccomm_status_t cc_attempt_check_ranks(const cc_desk_t *desk, const cc_proposal_t *proposal)
{
    unsigned fatal = CCOMM_LOST_DIED | CCOMM_LOST_CLOSED |
                     (proposal->split ? CCOMM_LOST_ABORTED : CCOMM_LOST_EXCLUDED);
    for (int rank = 0; rank < desk->group->size; rank++) {
        unsigned loss = cc_losses_of(&desk->mailbox->losses, rank);
        if ((loss & fatal) && cc_proposal_includes(proposal, rank))
            return fail_lost(proposal, rank, loss);
    }
    return CCOMM_OK;
}

void cc_attempt_open(cc_desk_t *desk, cc_petition_t *petition)
{
    int leader = cc_proposal_leader(&petition->proposal);
    int count = leader == desk->group->rank ? desk->group->size : 1;
    cc_attempt_t *attempt = calloc(1, sizeof *attempt + (size_t)count * sizeof(cc_contact_t));
    if (!attempt) {
        cc_petition_answer(petition, cc_fail_no_memory("a new communicator's ranks"));
        return;
    }
    attempt->desk = desk;
    attempt->petition = petition;
    attempt->leader = leader;
    attempt->contact_count = count;
    cc_list_append(&desk->attempts, &attempt->node);
}

static void hang_up(cc_contact_t *contact)
{
    cc_line_reset(&contact->call);
    contact->welcomed = false;
}

void cc_attempt_seat(cc_attempt_t *attempt, cc_visit_t *visit)
{
    if (!leads(attempt) || attempt->contacts[visit->rank].visit)
        return;
    cc_contact_t *contact = &attempt->contacts[visit->rank];
    contact->visit = visit;
    visit->seat = &contact->visit;
    hang_up(contact);
}

static ccomm_status_t note_death(cc_attempt_t *attempt, int rank)
{
    cc_losses_note(losses_of(attempt), rank, CCOMM_LOST_DIED);
    return fail_lost(proposal_of(attempt), rank, cc_losses_of(losses_of(attempt), rank));
}

static ccomm_status_t call(cc_attempt_t *attempt, int rank, cc_contact_t *contact)
{
    ccomm_status_t status =
        cc_group_dial(attempt->desk->group, rank, CC_ERRAND_DESK, &contact->call);
    attempt->must_redial |= status == CCOMM_PENDING;
    if (status != CCOMM_OK)
        return status == CCOMM_ERR_PEER_LOST ? note_death(attempt, rank) : status;
    contact->call->body_limit = cc_desk_body_limit(attempt->desk->group);
    cc_writer_t body = {0};
    cc_proposal_write(&body, proposal_of(attempt));
    cc_losses_write(&body, losses_of(attempt));
    status = cc_line_queue(contact->call, CC_FRAME_PROPOSAL, &body);
    cc_line_flush(contact->call);
    return status == CCOMM_OK ? CCOMM_PENDING : status;
}

static ccomm_status_t hear(cc_attempt_t *attempt, int rank, cc_contact_t *contact,
                           const cc_frame_t *frame)
{
    const cc_group_t *group = attempt->desk->group;
    cc_reader_t body = cc_reader_of(&frame->body);
    if (frame->header.type == CC_FRAME_WELCOME) {
        contact->welcomed = true;
        cc_losses_note_answer(losses_of(attempt), rank);
        return CCOMM_PENDING;
    }
    if (frame->header.type == CC_FRAME_ROSTER && !leads(attempt))
        return cc_child_roster_read(body, group, &attempt->petition->formed);

    cc_failure_t failure;
    body.failed = frame->header.type != CC_FRAME_VETO;
    cc_failure_read(&body, &failure);
    if (body.failed)
        return cc_fail(CCOMM_ERR_MISMATCH,
                       "rank %d sent a malformed message: load the same libccomm everywhere", rank);
    cc_losses_merge(&body, group->rank, losses_of(attempt));
    return cc_failure_raise(&failure);
}

/* Only a call that ends unanswered shows a death: a live desk may hang up for want of memory. */
static ccomm_status_t listen_to(cc_attempt_t *attempt, int rank, cc_contact_t *contact)
{
    cc_line_flush(contact->call);
    cc_frame_t *frame;
    ccomm_status_t status;
    while ((status = cc_line_receive(contact->call, &frame)) == CCOMM_OK) {
        status = hear(attempt, rank, contact, frame);
        cc_frame_free(frame);
        if (status != CCOMM_PENDING)
            return status;
    }
    if (status != CCOMM_ERR_PEER_LOST)
        return status;
    if (!contact->welcomed)
        return note_death(attempt, rank);
    hang_up(contact);
    attempt->must_redial = true;
    return CCOMM_PENDING;
}

/* Gives each entrant the roster of its colour, which the desk then keeps. */
static ccomm_status_t write_rosters(cc_attempt_t *attempt, const cc_entrant_t *entrants, int count)
{
    for (int first = 0, end = 0; first < count; first = end) {
        cc_frame_t *roster = cc_frame_create(CC_FRAME_ROSTER, &(cc_writer_t){0});
        if (!roster)
            return cc_fail_no_memory("the list of ranks");
        cc_list_append(&attempt->desk->rosters, &roster->node);
        while (end < count && entrants[end].proposal->colour == entrants[first].proposal->colour)
            attempt->contacts[entrants[end++].rank].roster = &roster->body;
        ccomm_status_t status = cc_child_roster_write(&roster->body, entrants + first, end - first);
        if (status != CCOMM_OK)
            return status;
    }
    return CCOMM_OK;
}

static ccomm_status_t sort_into_children(cc_attempt_t *attempt)
{
    unsigned size = (unsigned)attempt->contact_count;
    cc_entrant_t *entrants = malloc(size * sizeof *entrants);
    if (!entrants)
        return cc_fail_no_memory("the list of ranks");
    int count = 0;
    for (int rank = 0; rank < (int)size; rank++) {
        const cc_visit_t *visit = attempt->contacts[rank].visit;
        if (visit || rank == attempt->leader)
            entrants[count++] =
                (cc_entrant_t){rank, visit ? &visit->proposal : proposal_of(attempt)};
    }
    cc_entrants_sort(entrants, count);
    ccomm_status_t status = write_rosters(attempt, entrants, count);
    free(entrants);
    return status;
}

/* All that can fail comes before the first rank is told. */
static ccomm_status_t decide(cc_attempt_t *attempt)
{
    ccomm_status_t status = sort_into_children(attempt);
    if (status == CCOMM_OK)
        status = cc_child_roster_read(cc_reader_of(attempt->contacts[attempt->leader].roster),
                                      attempt->desk->group, &attempt->petition->formed);
    for (int rank = 0; rank < attempt->contact_count && status == CCOMM_OK; rank++)
        if (attempt->contacts[rank].visit)
            cc_visit_grant(attempt->contacts[rank].visit, attempt->contacts[rank].roster);
    attempt->decided = status == CCOMM_OK;
    return status;
}

/*
 * The leader's process may end as soon as it has its child. The kernel still sends what has been
 * written by then, because a follower says nothing after its proposal, so no input is left unread.
 */
static ccomm_status_t test_rosters_written(const cc_attempt_t *attempt)
{
    return cc_desk_sending(attempt->desk) ? CCOMM_PENDING : CCOMM_OK;
}

/* Once a follower has called, a rank that is gone may be one that the leader told first. */
static ccomm_status_t advance(cc_attempt_t *attempt, const cc_poller_t *poller)
{
    if (attempt->decided)
        return test_rosters_written(attempt);
    if (!attempt->begun || leads(attempt)) {
        ccomm_status_t status = cc_attempt_check_ranks(attempt->desk, proposal_of(attempt));
        if (status != CCOMM_OK)
            return status;
    }
    attempt->begun = true;
    attempt->must_redial = false;
    bool complete = true;
    for (int i = 0; i < attempt->contact_count; i++) {
        if (!is_awaited(attempt, i))
            continue;
        complete = false;
        cc_contact_t *contact = &attempt->contacts[i];
        ccomm_status_t status = CCOMM_PENDING;
        if (!contact->call)
            status = call(attempt, contact_rank(attempt, i), contact);
        else if (cc_poller_ready(poller, contact->call->slot))
            status = listen_to(attempt, contact_rank(attempt, i), contact);
        if (status != CCOMM_PENDING)
            return status;
    }
    ccomm_status_t status = complete ? decide(attempt) : CCOMM_PENDING;
    return status == CCOMM_OK ? test_rosters_written(attempt) : status;
}

/* A call opened just now has had no time to be answered: this rank may be the one that slept. */
static bool is_silent(const cc_attempt_t *attempt, const cc_contact_t *contact)
{
    return contact->call && !contact->welcomed &&
           cc_now() - contact->call->sent_at >= attempt->petition->timeout / 2;
}

static ccomm_status_t fail_at_deadline(cc_attempt_t *attempt)
{
    const char *name = cc_proposal_name(proposal_of(attempt));
    int self = attempt->desk->group->rank;
    cc_duration_text_t waited = cc_duration_text(attempt->petition->timeout);
    if (!attempt->begun)
        return cc_fail(CCOMM_ERR_TIMEOUT, "rank %d waited %s for its earlier shrink to end", self,
                       waited.text);
    if (attempt->decided)
        return cc_fail(CCOMM_ERR_TIMEOUT,
                       "rank %d waited %s for the result of a %s to leave: a rank is frozen or cut "
                       "off",
                       self, waited.text, name);

    int late[CC_MOST_RANKS_NAMED];
    int late_count = 0;
    bool any_silent = false;
    for (int i = 0; i < attempt->contact_count; i++) {
        if (!is_awaited(attempt, i))
            continue;
        if (late_count < CC_MOST_RANKS_NAMED)
            late[late_count] = contact_rank(attempt, i);
        late_count++;
        if (is_silent(attempt, &attempt->contacts[i])) {
            any_silent = true;
            cc_losses_note(losses_of(attempt), contact_rank(attempt, i), CCOMM_LOST_SILENT);
        }
    }
    return cc_fail(CCOMM_ERR_TIMEOUT, "rank %d waited %s for %s %s a %s: %s", self, waited.text,
                   cc_ranks_text(late, late_count).text, leads(attempt) ? "in" : "to complete",
                   name,
                   any_silent ? "a rank is frozen or cut off, and ccomm_comm_lost_ranks() now "
                                "gives it as CCOMM_LOST_SILENT"
                              : "check that every rank makes the call, or raise "
                                "CCOMM_SETUP_TIMEOUT");
}

static ccomm_status_t check_wanted(cc_attempt_t *attempt)
{
    if (attempt->petition->stops == attempt->desk->stops &&
        !cc_petition_withdrawn(attempt->petition))
        return cc_failure_raise(&attempt->failure);
    return cc_fail(CCOMM_ERR_ABORTED, "rank %d aborted or destroyed a communicator during the %s",
                   attempt->desk->group->rank, cc_proposal_name(proposal_of(attempt)));
}

static void end(cc_attempt_t *attempt, ccomm_status_t status)
{
    const cc_proposal_t *proposal = proposal_of(attempt);
    /* First, so that a rank which tries again finds no old proposal at its desk. */
    for (int i = 0; i < attempt->contact_count; i++)
        hang_up(&attempt->contacts[i]);
    for (int i = 0; i < attempt->contact_count; i++)
        if (attempt->contacts[i].visit)
            cc_visit_veto(attempt->desk, attempt->contacts[i].visit,
                          status == CCOMM_ERR_ABORTED ? CCOMM_ERR_PEER_LOST : status);
    if (status == CCOMM_OK && !proposal->split) {
        attempt->desk->shrinks++;
        for (int i = 0; i < proposal->excluded_count; i++)
            cc_losses_note(losses_of(attempt), proposal->excluded[i], CCOMM_LOST_EXCLUDED);
    }
    cc_petition_answer(attempt->petition, status);
    cc_list_remove(&attempt->node);
    free(attempt);
}

bool cc_attempt_step(cc_attempt_t *attempt, bool may_begin, const cc_poller_t *poller)
{
    if (!attempt->begun)
        attempt->petition->proposal.shrinks = attempt->desk->shrinks;
    ccomm_status_t status = check_wanted(attempt);
    if (status == CCOMM_OK)
        status = may_begin ? advance(attempt, poller) : CCOMM_PENDING;
    if (status == CCOMM_PENDING && cc_now() >= attempt->petition->deadline)
        status = fail_at_deadline(attempt);
    if (status == CCOMM_PENDING)
        return true;
    end(attempt, status);
    return false;
}

void cc_attempt_watch(cc_attempt_t *attempt, cc_poller_t *poller)
{
    cc_poller_until(poller, attempt->petition->deadline);
    if (attempt->must_redial)
        cc_poller_until(poller, cc_deadline_after(REDIAL_PAUSE));
    for (int i = 0; i < attempt->contact_count; i++)
        if (attempt->contacts[i].call)
            cc_line_watch(attempt->contacts[i].call, poller);
}
