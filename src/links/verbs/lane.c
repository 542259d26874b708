/*
 * Which queue pair a queue uses. Any failed request ends a queue pair, and only destroying one
 * abandons its work, so queues share no further than their set, which closes as one.
 */
#include <stdlib.h>

#include "links/verbs/state.h"

enum {
    MOST_CLOSED_QPS = 8
};

static void use_qp(cc_verbs_queue_t *queue, cc_qp_t *qp)
{
    queue->qp = qp;
    qp->users++;
}

ccomm_status_t cc_verbs_queue_open(cc_endpoint_t *base, const cc_link_queue_params_t *params,
                                   cc_writer_t *offer, cc_link_queue_t **opened)
{
    const cc_nic_t *nic = &((cc_verbs_link_t *)base->link)->nic;
    cc_verbs_queue_t *queue = calloc(1, sizeof *queue);
    if (!queue)
        return cc_fail_no_memory("a verbs lane");
    queue->base.endpoint = base;
    queue->first_of_set = (cc_verbs_queue_t *)params->first_of_set;

    bool shares = queue->first_of_set && !params->own_queue;
    cc_qp_t *qp = shares ? queue->first_of_set->qp : NULL;
    ccomm_status_t status =
        shares ? CCOMM_OK : cc_qp_create(nic, (uint32_t)nic->settings->verbs_queue_depth, &qp);
    if (status != CCOMM_OK) {
        free(queue);
        return status;
    }
    use_qp(queue, qp);
    cc_write_qp_address(offer, shares ? (cc_qp_address_t){0} : qp->address);
    *opened = &queue->base;
    return CCOMM_OK;
}

ccomm_status_t cc_verbs_queue_connect(cc_link_queue_t *base, cc_reader_t *offer)
{
    cc_verbs_queue_t *queue = (cc_verbs_queue_t *)base;
    cc_verbs_endpoint_t *endpoint = (cc_verbs_endpoint_t *)base->endpoint;
    cc_qp_t *common = queue->first_of_set ? queue->first_of_set->qp : NULL;
    cc_qp_address_t theirs = cc_read_qp_address(offer);
    if (offer->failed || (theirs.qpn == 0 && !common))
        return cc_verbs_fail_malformed(endpoint);
    if (queue->qp == common)
        return CCOMM_OK;
    if (theirs.qpn != 0)
        return cc_qp_connect(queue->qp, &endpoint->address, theirs);

    cc_warn_once(cc_verbs_link_of(endpoint)->params->logger, CC_FALLBACK_SHARED_QUEUE,
                 "ports to rank %d share a queue pair, since that rank does not ask for own_queue: "
                 "set it at both ends",
                 endpoint->peer);
    cc_qp_destroy(queue->qp);
    use_qp(queue, common);
    return CCOMM_OK;
}

void limit_closed_qps(cc_verbs_endpoint_t *endpoint, size_t most)
{
    for (; endpoint->closed_qp_count > most; endpoint->closed_qp_count--)
        cc_qp_destroy(CC_CONTAINER(cc_list_take(&endpoint->closed_qps), cc_qp_t, node));
}

/* An idle queue stays a while, so that the peer's last credits need not run out of retries. */
static void defer_destroy_qp(cc_verbs_endpoint_t *endpoint, cc_qp_t *qp)
{
    if (!qp->peer || qp->failure || qp->room != qp->depth) {
        cc_qp_destroy(qp);
        return;
    }
    cc_list_append(&endpoint->closed_qps, &qp->node);
    endpoint->closed_qp_count++;
    limit_closed_qps(endpoint, MOST_CLOSED_QPS);
}

cc_usage_t cc_verbs_queue_close(cc_link_queue_t *base)
{
    cc_verbs_queue_t *queue = (cc_verbs_queue_t *)base;
    cc_qp_disown(queue->qp, &base->completed);
    if (--queue->qp->users == 0)
        defer_destroy_qp((cc_verbs_endpoint_t *)base->endpoint, queue->qp);
    free(queue);
    return CC_IDLE;
}
