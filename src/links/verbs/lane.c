/*
 * Which queue pair a lane uses. Any failed request ends a queue pair, and only destroying one
 * abandons its work, so lanes share no further than their set, which closes as one.
 */
#include <stdlib.h>

#include "links/verbs/state.h"

enum {
    MOST_LINGERING = 8
};

static void use_queue(cc_verbs_lane_t *lane, cc_queue_t *queue)
{
    lane->queue = queue;
    queue->users++;
}

ccomm_status_t cc_verbs_lane_open(cc_endpoint_t *base, const cc_lane_params_t *params,
                                  cc_writer_t *offer, cc_lane_t **opened)
{
    const cc_nic_t *nic = &((cc_verbs_link_t *)base->link)->nic;
    cc_verbs_lane_t *lane = calloc(1, sizeof *lane);
    if (!lane)
        return cc_fail_no_memory("a verbs lane");
    lane->base.endpoint = base;
    lane->first_of_set = (cc_verbs_lane_t *)params->first_of_set;

    bool shares = lane->first_of_set && !params->own_queue;
    cc_queue_t *queue = shares ? lane->first_of_set->queue : NULL;
    ccomm_status_t status =
        shares ? CCOMM_OK
               : cc_queue_create(nic, (uint32_t)nic->settings->verbs_queue_depth, &queue);
    if (status != CCOMM_OK) {
        free(lane);
        return status;
    }
    use_queue(lane, queue);
    cc_write_queue_name(offer, shares ? (cc_queue_name_t){0} : queue->name);
    *opened = &lane->base;
    return CCOMM_OK;
}

ccomm_status_t cc_verbs_lane_connect(cc_lane_t *base, cc_reader_t *offer)
{
    cc_verbs_lane_t *lane = (cc_verbs_lane_t *)base;
    cc_verbs_endpoint_t *endpoint = (cc_verbs_endpoint_t *)base->endpoint;
    cc_queue_t *common = lane->first_of_set ? lane->first_of_set->queue : NULL;
    cc_queue_name_t theirs = cc_read_queue_name(offer);
    if (offer->failed || (theirs.number == 0 && !common))
        return cc_verbs_fail_malformed(endpoint);
    if (lane->queue == common)
        return CCOMM_OK;
    if (theirs.number != 0)
        return cc_queue_connect(lane->queue, &endpoint->address, theirs);

    cc_warn_once(cc_verbs_link_of(endpoint)->params->logger, CC_FALLBACK_SHARED_QUEUE,
                 "ports to rank %d share a queue pair, since that rank does not ask for own_queue: "
                 "set it at both ends",
                 endpoint->peer);
    cc_queue_destroy(lane->queue);
    use_queue(lane, common);
    return CCOMM_OK;
}

void cc_verbs_limit_lingering(cc_verbs_endpoint_t *endpoint, size_t most)
{
    for (; endpoint->lingering_count > most; endpoint->lingering_count--)
        cc_queue_destroy(CC_CONTAINER(cc_list_take(&endpoint->lingering), cc_queue_t, node));
}

/* An idle queue stays a while, so that the peer's last credits need not run out of retries. */
static void retire_queue(cc_verbs_endpoint_t *endpoint, cc_queue_t *queue)
{
    if (!queue->peer || queue->failure || queue->room != queue->depth) {
        cc_queue_destroy(queue);
        return;
    }
    cc_list_append(&endpoint->lingering, &queue->node);
    endpoint->lingering_count++;
    cc_verbs_limit_lingering(endpoint, MOST_LINGERING);
}

bool cc_verbs_lane_close(cc_lane_t *base)
{
    cc_verbs_lane_t *lane = (cc_verbs_lane_t *)base;
    cc_queue_disown(lane->queue, &base->completed);
    if (--lane->queue->users == 0)
        retire_queue((cc_verbs_endpoint_t *)base->endpoint, lane->queue);
    free(lane);
    return true;
}
