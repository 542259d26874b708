/*
 * A child's request to its parent's control thread, and the answer. Either communicator may be
 * destroyed first, so whichever lets go last frees it.
 */
#ifndef CC_BOOTSTRAP_PETITION_H
#define CC_BOOTSTRAP_PETITION_H

#include "bootstrap/mailbox.h"
#include "bootstrap/proposal.h"

typedef struct cc_petition {
    /* The parent's, once it is filed. */
    cc_list_t node;
    cc_proposal_t proposal;
    uint64_t timeout;
    uint64_t deadline;
    uint64_t stops; /* The parent's count when it was filed. */
    cc_group_t formed;

    pthread_mutex_t lock;
    const cc_poller_t *parent; /* Each is null once that side has let go. */
    const cc_poller_t *child;
    cc_failure_t failure;
} cc_petition_t;

/* Opens the child's listeners, which the caller closes whatever the result. */
ccomm_status_t cc_petition_create(const cc_group_t *parent, const cc_division_t *division,
                                  const unsigned char card[CC_CARD_BYTES],
                                  int listeners[CC_LISTENER_COUNT], cc_petition_t **petition);

/* For one that was never filed. */
void cc_petition_free(cc_petition_t *petition);

/* Hands it to the parent, which may answer at once that it has stopped. */
void cc_petition_file(cc_petition_t *petition, bool is_split, uint64_t timeout, int parent_rank,
                      cc_mailbox_t *parent, const cc_poller_t *child);

/* The child's side. After CCOMM_OK, `group` has its rank, size, token and members. */
ccomm_status_t cc_petition_test(cc_petition_t *petition, cc_group_t *group);
void cc_petition_withdraw(cc_petition_t *petition);

/* The parent's side. Answering keeps this thread's error text, and lets go. */
bool cc_petition_withdrawn(cc_petition_t *petition);
void cc_petition_answer(cc_petition_t *petition, ccomm_status_t status);

#endif
