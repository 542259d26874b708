#include "bootstrap/desk.h"

#include "bootstrap/attempt.h"
#include "bootstrap/visit.h"

void cc_desk_init(cc_desk_t *desk, const cc_group_t *group, cc_mailbox_t *mailbox)
{
    *desk = (cc_desk_t){.group = group, .mailbox = mailbox};
    cc_list_init(&desk->visits);
    cc_list_init(&desk->attempts);
    cc_list_init(&desk->rosters);
}

static void take_petitions(cc_desk_t *desk)
{
    cc_mailbox_t *mailbox = desk->mailbox;
    pthread_mutex_lock(&mailbox->lock);
    for (cc_list_t *node; (node = cc_list_take(&mailbox->petitions));)
        cc_attempt_open(desk, CC_CONTAINER(node, cc_petition_t, node));
    desk->splits = mailbox->splits;
    desk->stops = mailbox->stops;
    desk->stopped = mailbox->stopped;
    pthread_mutex_unlock(&mailbox->lock);
}

/* Shrinks have no numbers, so they take turns. */
static cc_attempt_t *find_attempt(const cc_desk_t *desk, uint32_t split)
{
    CC_LIST_EACH (node, &desk->attempts) {
        cc_attempt_t *attempt = CC_CONTAINER(node, cc_attempt_t, node);
        if (attempt->petition->proposal.split == split)
            return attempt;
    }
    return NULL;
}

/* What the visitor knows may show which of the two is out of date, and spare the other. */
static ccomm_status_t settle_dispute(cc_desk_t *desk, cc_attempt_t *attempt, cc_visit_t *visit)
{
    const cc_proposal_t *mine = &attempt->petition->proposal;
    const cc_proposal_t *theirs = &visit->proposal;
    cc_reader_t losses = visit->losses;
    cc_losses_merge(&losses, desk->group->rank, &desk->mailbox->losses);
    ccomm_status_t status = cc_attempt_check_ranks(desk, mine);
    if (status != CCOMM_OK) {
        cc_failure_keep(&attempt->failure, status);
        return CCOMM_OK;
    }
    status = cc_fail(CCOMM_ERR_MISMATCH,
                     "in a shrink, rank %d excludes %s, and rank %d excludes %s: try again with "
                     "one list",
                     desk->group->rank, cc_ranks_text(mine->excluded, mine->excluded_count).text,
                     visit->rank, cc_ranks_text(theirs->excluded, theirs->excluded_count).text);
    cc_failure_keep(&attempt->failure, status);
    return status;
}

/* An error is a veto. A visit that is neither vetoed nor seated waits for a later round. */
static ccomm_status_t judge(cc_desk_t *desk, cc_visit_t *visit)
{
    const cc_proposal_t *theirs = &visit->proposal;
    unsigned version = atomic_load(&desk->mailbox->losses.version);
    ccomm_status_t status =
        version == visit->known_version ? CCOMM_OK : cc_attempt_check_ranks(desk, theirs);
    visit->known_version = version;
    if (status != CCOMM_OK)
        return status;

    cc_attempt_t *attempt = find_attempt(desk, theirs->split);
    if (!attempt && theirs->split && (desk->stopped || theirs->split <= desk->splits))
        return cc_fail(CCOMM_ERR_PEER_LOST, "rank %d has %s: see its error", desk->group->rank,
                       desk->stopped ? "aborted or destroyed the parent of the split"
                                     : "given up on the split");
    if (!attempt || attempt->decided ||
        !cc_proposal_includes(&attempt->petition->proposal, visit->rank))
        return CCOMM_OK;
    if (cc_proposals_match(&attempt->petition->proposal, theirs))
        cc_attempt_seat(attempt, visit);
    /* With another count, one of the two is a shrink ahead, and the other will catch up. */
    else if (theirs->shrinks == desk->shrinks)
        return settle_dispute(desk, attempt, visit);
    return CCOMM_OK;
}

static void judge_visits(cc_desk_t *desk)
{
    CC_LIST_EACH (node, &desk->visits) {
        cc_visit_t *visit = CC_CONTAINER(node, cc_visit_t, node);
        if (!visit->frame || visit->seat || visit->answered)
            continue;
        ccomm_status_t status = judge(desk, visit);
        if (status != CCOMM_OK)
            cc_visit_veto(desk, visit, status);
    }
}

/* Returns whether one has ended, which may change the verdict on a visit. */
static bool step_attempts(cc_desk_t *desk, const cc_poller_t *poller)
{
    bool any_ended = false;
    bool shrinking = false;
    CC_LIST_EACH (node, &desk->attempts) {
        cc_attempt_t *attempt = CC_CONTAINER(node, cc_attempt_t, node);
        bool is_shrink = attempt->petition->proposal.split == 0;
        if (cc_attempt_step(attempt, !(is_shrink && shrinking), poller))
            shrinking |= is_shrink;
        else
            any_ended = true;
    }
    return any_ended;
}

void cc_desk_serve(cc_desk_t *desk, const cc_poller_t *poller)
{
    take_petitions(desk);
    CC_LIST_EACH (node, &desk->visits)
        cc_visit_listen(desk, CC_CONTAINER(node, cc_visit_t, node), poller);
    do
        judge_visits(desk);
    while (step_attempts(desk, poller));
    if (!cc_desk_sending(desk))
        cc_frames_free(&desk->rosters);
}

void cc_desk_watch(cc_desk_t *desk, cc_poller_t *poller)
{
    CC_LIST_EACH (node, &desk->visits)
        cc_line_watch(CC_CONTAINER(node, cc_visit_t, node)->line, poller);
    CC_LIST_EACH (node, &desk->attempts)
        cc_attempt_watch(CC_CONTAINER(node, cc_attempt_t, node), poller);
}

bool cc_desk_sending(const cc_desk_t *desk)
{
    CC_LIST_EACH (node, &desk->visits) {
        const cc_visit_t *visit = CC_CONTAINER(node, cc_visit_t, node);
        if (visit->answered && !cc_list_empty(&visit->line->output))
            return true;
    }
    return false;
}

void cc_desk_close(cc_desk_t *desk)
{
    CC_LIST_EACH (node, &desk->visits)
        cc_visit_close(CC_CONTAINER(node, cc_visit_t, node));
    cc_frames_free(&desk->rosters);
}
