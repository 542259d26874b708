/* A latency for each launch, and a rate for the busiest rank's bytes. It only ranks choices. */
#include "estimate.h"

#include <ccomm/collectives/arithmetic.h>

typedef struct model {
    double microseconds;
    double bytes_per_microsecond;
} link_model_t;

static const link_model_t within_a_node = {5, 200e3};
static const link_model_t between_nodes = {30, 20e3};

static double parts_moved(ccomm_collective_t collective, double ranks)
{
    if (collective == CCOMM_ALL_REDUCE || collective == CCOMM_REDUCE ||
        collective == CCOMM_BROADCAST)
        return 2 * (ranks - 1) / ranks;
    return ranks - 1;
}

static double estimate_task_list(const task_list_t *tasks)
{
    ccomm_rank_info_t info = CCOMM_RANK_INFO_INIT;
    ccomm_comm_rank_info(tasks->comm->core, 0, &info);
    link_model_t model = info.node_count > 1 ? between_nodes : within_a_node;

    double received = 0;
    double sent = 0;
    for (size_t i = 0; i < tasks->transfer_count; i++)
        *(tasks->transfers[i].is_send ? &sent : &received) += (double)tasks->transfers[i].bytes;
    double bytes = sent > received ? sent : received;
    for (size_t i = 0; i < tasks->collective_count; i++) {
        const ccomm_coll_call_t *call = &tasks->collectives[i].call;
        bytes += (double)(call->count * ccoll_type_bytes(call->type)) *
                 parts_moved(call->collective, tasks->comm->size);
    }
    size_t launches = tasks->collective_count + (tasks->transfer_count != 0);
    return (double)launches * model.microseconds + bytes / model.bytes_per_microsecond;
}

float estimate_microseconds(const task_list_t *task_lists)
{
    double slowest = 0;
    for (const task_list_t *tasks = task_lists; tasks; tasks = tasks->next) {
        double microseconds = estimate_task_list(tasks);
        slowest = microseconds > slowest ? microseconds : slowest;
    }
    return (float)slowest;
}
