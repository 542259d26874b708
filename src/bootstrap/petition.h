/*
 * A child's request to its parent's control thread, and the answer. Either communicator may be
 * destroyed first, so whichever lets go last frees it.
 */
#ifndef CC_BOOTSTRAP_PETITION_H
#define CC_BOOTSTRAP_PETITION_H

#include "bootstrap/mailbox.h"
#include "bootstrap/proposal.h"

typedef struct cc_split_request {
    /* The parent's, once it is filed. */
    cc_list_t node;
    cc_split_args_t args;
    uint64_t timeout;
    uint64_t deadline;
    uint64_t stops; /* The parent's count when it was filed. */
    cc_group_t formed;

    pthread_mutex_t lock;
    const cc_poller_t *parent; /* Each is null once that side has let go. */
    const cc_poller_t *child;
    cc_failure_t failure;
} cc_split_request_t;

/* Opens the child's listeners, which the caller closes whatever the result. */
ccomm_status_t cc_split_request_create(const cc_group_t *parent, const cc_split_params_t *split,
                                       const unsigned char peer_info[CC_PEER_INFO_BYTES],
                                       int listeners[CC_LISTENER_COUNT],
                                       cc_split_request_t **request);

/* For one that was never filed. */
void cc_split_request_free(cc_split_request_t *request);

/* Hands it to the parent, which may answer at once that it has stopped. */
void cc_split_request_submit(cc_split_request_t *request, bool is_split, uint64_t timeout,
                             int parent_rank, cc_message_queues_t *parent,
                             const cc_poller_t *child);

/* The child's side. After CCOMM_OK, `group` has its rank, size, token and members. */
ccomm_status_t cc_split_request_test(cc_split_request_t *request, cc_group_t *group);
void cc_split_request_withdraw(cc_split_request_t *request);

/* The parent's side. Answering keeps this thread's error text, and lets go. */
bool cc_split_request_withdrawn(cc_split_request_t *request);
void cc_split_request_answer(cc_split_request_t *request, ccomm_status_t status);

#endif
