#include "bootstrap/petition.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"

void cc_petition_free(cc_petition_t *petition)
{
    cc_proposal_free(&petition->proposal);
    free(petition->formed.members);
    pthread_mutex_destroy(&petition->lock);
    free(petition);
}

ccomm_status_t cc_petition_create(const cc_group_t *parent, const cc_division_t *division,
                                  const unsigned char card[CC_CARD_BYTES],
                                  int listeners[CC_LISTENER_COUNT], cc_petition_t **petition)
{
    cc_petition_t *created = calloc(1, sizeof *created);
    if (!created)
        return cc_fail_no_memory("a communicator");
    cc_list_init(&created->node);
    pthread_mutex_init(&created->lock, NULL);
    cc_proposal_t *proposal = &created->proposal;
    proposal->colour = division->colour;
    proposal->key = division->key;
    proposal->member.address = cc_address_with_port(&parent->members[parent->rank].address, 0);
    memcpy(proposal->member.card, card, CC_CARD_BYTES);

    ccomm_status_t status =
        cc_proposal_exclude(proposal, division->excluded, division->excluded_count);
    if (status == CCOMM_OK)
        status = cc_group_listen(&proposal->member, listeners);
    if (status == CCOMM_OK)
        *petition = created;
    else
        cc_petition_free(created);
    return status;
}

void cc_petition_file(cc_petition_t *petition, bool is_split, uint64_t timeout, int parent_rank,
                      cc_mailbox_t *parent, const cc_poller_t *child)
{
    petition->timeout = timeout;
    petition->deadline = cc_deadline_after(timeout);
    petition->child = child;

    pthread_mutex_lock(&parent->lock);
    if (parent->shut || (parent->stopped && is_split)) {
        cc_failure_keep(&petition->failure,
                        cc_fail(CCOMM_ERR_ABORTED, "rank %d has %s", parent_rank,
                                parent->shut ? "destroyed the parent communicator"
                                             : "aborted the parent communicator: shrink it, and "
                                               "split the result"));
    } else {
        petition->parent = parent->poller;
        petition->stops = parent->stops;
        petition->proposal.split = is_split ? ++parent->splits : 0;
        cc_list_append(&parent->petitions, &petition->node);
        cc_poller_wake(parent->poller);
    }
    pthread_mutex_unlock(&parent->lock);
}

ccomm_status_t cc_petition_test(cc_petition_t *petition, cc_group_t *group)
{
    pthread_mutex_lock(&petition->lock);
    ccomm_status_t status = petition->parent ? CCOMM_PENDING : cc_failure_raise(&petition->failure);
    pthread_mutex_unlock(&petition->lock);
    if (status != CCOMM_OK)
        return status;
    group->rank = petition->formed.rank;
    group->size = petition->formed.size;
    memcpy(group->token, petition->formed.token, sizeof group->token);
    group->members = petition->formed.members;
    petition->formed.members = NULL;
    return CCOMM_OK;
}

static void let_go(cc_petition_t *petition, const cc_poller_t **mine, const cc_poller_t **other)
{
    pthread_mutex_lock(&petition->lock);
    *mine = NULL;
    bool last = !*other;
    if (!last)
        cc_poller_wake(*other);
    pthread_mutex_unlock(&petition->lock);
    if (last)
        cc_petition_free(petition);
}

void cc_petition_withdraw(cc_petition_t *petition)
{
    let_go(petition, &petition->child, &petition->parent);
}

bool cc_petition_withdrawn(cc_petition_t *petition)
{
    pthread_mutex_lock(&petition->lock);
    bool withdrawn = !petition->child;
    pthread_mutex_unlock(&petition->lock);
    return withdrawn;
}

void cc_petition_answer(cc_petition_t *petition, ccomm_status_t status)
{
    cc_failure_keep(&petition->failure, status);
    let_go(petition, &petition->parent, &petition->child);
}
