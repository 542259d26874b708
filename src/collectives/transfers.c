/* Sorts a group of sends and receives into batches, by distance and then by the caller's order. */
#include <ccomm/collectives/scratch_layout.h>

#include "batch.h"
#include "layout.h"

typedef struct group {
    cc_coll_t *coll;
    const ccomm_coll_transfer_t *transfers;
    size_t count;
    void *stream;
    cc_coll_batch_t batch;
} group_t;

/* The first transfer of that kind from `index` on, or `count`. */
static size_t find(const group_t *group, size_t index, int peer, bool is_send)
{
    while (index < group->count && (group->transfers[index].peer != peer ||
                                    (group->transfers[index].is_send != 0) != is_send))
        index++;
    return index;
}

static ccomm_status_t check_copies(const group_t *group)
{
    int rank = group->coll->rank;
    size_t send = find(group, 0, rank, true);
    size_t receive = find(group, 0, rank, false);
    while (send < group->count && receive < group->count &&
           group->transfers[send].bytes == group->transfers[receive].bytes) {
        send = find(group, send + 1, rank, true);
        receive = find(group, receive + 1, rank, false);
    }
    if (send == group->count && receive == group->count)
        return CCOMM_OK;
    return cc_coll_fail(CCOMM_ERR_MISMATCH,
                        "transfer %zu names this rank: give it a counterpart of the same length in "
                        "the same group",
                        send < receive ? send : receive);
}

static ccomm_status_t check_group(const group_t *group)
{
    if (group->count != 0 && !group->transfers)
        return cc_coll_fail(CCOMM_ERR_INVALID, "ccomm_send_receive: `transfers` is null");
    for (size_t i = 0; i < group->count; i++) {
        const ccomm_coll_transfer_t *transfer = &group->transfers[i];
        if (transfer->peer < 0 || transfer->peer >= group->coll->size)
            return cc_coll_fail(CCOMM_ERR_RANGE,
                                "transfer %zu names rank %d, but the ranks are 0 to %d", i,
                                transfer->peer, group->coll->size - 1);
        if (!transfer->data && transfer->bytes != 0)
            return cc_coll_fail(CCOMM_ERR_INVALID, "transfer %zu's `data` is null", i);
    }
    return check_copies(group);
}

static ccomm_status_t launch(group_t *group)
{
    cc_coll_runner_t *runner = group->coll->runner;
    ccomm_status_t status =
        group->batch.count != 0 ? runner->transfer(runner, &group->batch, group->stream) : CCOMM_OK;
    group->batch.count = 0;
    return cc_coll_explain(group->coll, status);
}

static void add(group_t *group, int distance, const ccomm_coll_transfer_t *send,
                const ccomm_coll_transfer_t *receive)
{
    const ccomm_coll_transfer_t *either = send ? send : receive;
    group->batch.entries[group->batch.count++] = (cc_coll_entry_t){
        .from = send ? send->data : NULL,
        .to = receive ? receive->data : NULL,
        .bytes = either->bytes,
        .peer = (uint32_t)either->peer,
        .distance_class = (uint16_t)((uint32_t)distance % group->batch.classes),
        .is_send = !receive,
    };
}

/* The n-th send and the n-th receive at one distance share a batch, or a ring would deadlock. */
static ccomm_status_t add_distance(group_t *group, int distance)
{
    const ccomm_coll_transfer_t *transfers = group->transfers;
    int size = group->coll->size;
    int to = (group->coll->rank + distance) % size;
    int from = (group->coll->rank + size - distance) % size;
    size_t send = find(group, 0, to, true);
    size_t receive = find(group, 0, from, false);
    while (send < group->count || receive < group->count) {
        if (group->batch.count + 2 > CC_COLL_BATCH_ENTRIES) {
            ccomm_status_t status = launch(group);
            if (status != CCOMM_OK)
                return status;
        }
        if (send < group->count)
            add(group, distance, &transfers[send], distance == 0 ? &transfers[receive] : NULL);
        if (receive < group->count && distance != 0)
            add(group, distance, NULL, &transfers[receive]);
        send = find(group, send + 1, to, true);
        receive = find(group, receive + 1, from, false);
    }
    return CCOMM_OK;
}

static void shape_batch(const cc_coll_t *coll, cc_coll_batch_t *batch)
{
    uint32_t workers = coll->lanes / 2;
    uint32_t streams = (uint32_t)cc_coll_pipe_streams(coll);
    batch->peers = coll->blank_plan.peers;
    batch->pipes = (void *)(coll->scratch_address + coll->layout.pipes);
    batch->states = coll->blank_plan.states + coll->lanes * CCOLL_STATE_WORDS;
    batch->streams = streams < workers ? streams : workers;
    if (batch->streams == 0)
        batch->streams = 1;
    batch->classes = workers > batch->streams ? workers / batch->streams : 1;
}

ccomm_status_t ccomm_send_receive(ccomm_coll_t *coll, const ccomm_coll_transfer_t *transfers,
                                  size_t count, void *stream)
{
    group_t group = {.transfers = transfers, .count = count, .stream = stream};
    ccomm_status_t status = cc_coll_use_ready(coll, &group.coll);
    if (status != CCOMM_OK)
        return status;
    shape_batch(group.coll, &group.batch);
    status = check_group(&group);
    for (int distance = 0; distance < group.coll->size && status == CCOMM_OK; distance++)
        status = add_distance(&group, distance);
    return cc_coll_unuse(group.coll, status == CCOMM_OK ? launch(&group) : status);
}
