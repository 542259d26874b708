/* A latency for each launch, and a rate for the busiest rank's bytes. It only ranks choices. */
#include "estimate.h"

#include <ccomm/collectives/arithmetic.h>

typedef struct link {
    double microseconds;
    double bytes_per_microsecond;
} link_t;

static const link_t within_a_node = {5, 200e3};
static const link_t between_nodes = {30, 20e3};

static double parts_moved(ccomm_collective_t collective, double ranks)
{
    if (collective == CCOMM_ALL_REDUCE || collective == CCOMM_REDUCE ||
        collective == CCOMM_BROADCAST)
        return 2 * (ranks - 1) / ranks;
    return ranks - 1;
}

static double estimate(const cc_nccl_queue_t *queue)
{
    ccomm_rank_info_t info = CCOMM_RANK_INFO_INIT;
    ccomm_comm_rank_info(queue->comm->core, 0, &info);
    link_t link = info.node_count > 1 ? between_nodes : within_a_node;

    double received = 0;
    double sent = 0;
    for (size_t i = 0; i < queue->transfer_count; i++)
        *(queue->transfers[i].is_send ? &sent : &received) += (double)queue->transfers[i].bytes;
    double bytes = sent > received ? sent : received;
    for (size_t i = 0; i < queue->collective_count; i++) {
        const ccomm_coll_call_t *call = &queue->collectives[i].call;
        bytes += (double)(call->count * ccoll_type_bytes(call->type)) *
                 parts_moved(call->collective, queue->comm->size);
    }
    size_t launches = queue->collective_count + (queue->transfer_count != 0);
    return (double)launches * link.microseconds + bytes / link.bytes_per_microsecond;
}

float cc_nccl_estimate_microseconds(const cc_nccl_queue_t *queues)
{
    double slowest = 0;
    for (const cc_nccl_queue_t *queue = queues; queue; queue = queue->next) {
        double microseconds = estimate(queue);
        slowest = microseconds > slowest ? microseconds : slowest;
    }
    return (float)slowest;
}
