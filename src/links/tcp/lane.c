/* A queue only queues. The link's progress() sends what all queues have queued in one call. */
#include <inttypes.h>
#include <stdlib.h>

#include "links/tcp/state.h"

static cc_tcp_endpoint_t *endpoint_of(const cc_tcp_queue_t *queue)
{
    return (cc_tcp_endpoint_t *)queue->base.endpoint;
}

ccomm_status_t cc_tcp_queue_open(cc_endpoint_t *base, const cc_link_queue_params_t *params,
                                 cc_writer_t *offer, cc_link_queue_t **opened)
{
    (void)params;
    (void)offer;
    cc_tcp_endpoint_t *endpoint = (cc_tcp_endpoint_t *)base;
    /* The peer sends nothing before a queue is open at both ends, so this is early enough. */
    ccomm_status_t status = cc_tcp_take_socket(endpoint);
    if (status == CCOMM_PENDING)
        return cc_fail(CCOMM_ERR_LINK, "rank %d has not made its tcp connection", endpoint->peer);
    if (status == CCOMM_OK && endpoint->needed)
        status = cc_tcp_alloc_buffers(endpoint);
    if (status != CCOMM_OK)
        return status;
    cc_tcp_queue_t *queue = calloc(1, sizeof *queue);
    if (!queue)
        return cc_fail_no_memory("a tcp lane");
    queue->base.endpoint = base;
    queue->id = ++endpoint->queues_opened;
    cc_list_append(&endpoint->queues, &queue->node);
    *opened = &queue->base;
    return CCOMM_OK;
}

/* The device never touches a queue's own memory, and deregister_mr() answers for the regions. */
cc_usage_t cc_tcp_queue_close(cc_link_queue_t *base)
{
    cc_tcp_queue_t *queue = (cc_tcp_queue_t *)base;
    cc_tcp_endpoint_t *endpoint = endpoint_of(queue);
    if (queue->last_get > endpoint->completed)
        cc_tcp_abandon_gets(endpoint, queue, NULL);
    cc_list_remove(&queue->node);
    free(queue);
    return CC_IDLE;
}

cc_tcp_queue_t *cc_tcp_find_queue(cc_tcp_endpoint_t *endpoint, uint32_t id)
{
    CC_LIST_EACH (node, &endpoint->queues) {
        cc_tcp_queue_t *queue = CC_CONTAINER(node, cc_tcp_queue_t, node);
        if (queue->id == id)
            return queue;
    }
    return NULL;
}

static ccomm_status_t check_queue(const cc_tcp_queue_t *queue)
{
    static const char *const reasons[] = {
        [CC_TCP_UNKNOWN_KEY] = "its region is closed, or was never shared with this rank: keep a "
                               "region open until its importers have flushed",
        [CC_TCP_OUT_OF_RANGE] = "they are out of its region's range",
        [CC_TCP_MISALIGNED] = "they are not whole, aligned words",
    };
    const cc_tcp_frame_t *refusal = &queue->refusal;
    if (refusal->type == CC_TCP_REFUSAL)
        return cc_fail(refusal->value == CC_TCP_OUT_OF_RANGE ? CCOMM_ERR_RANGE : CCOMM_ERR_LINK,
                       "rank %d refused %" PRIu32 " bytes at offset %" PRIu64 ", because %s",
                       endpoint_of(queue)->peer, refusal->bytes, refusal->offset,
                       reasons[refusal->value]);
    if (queue->lost_target)
        return cc_fail(CCOMM_ERR_INVALID,
                       "a region was closed while a get was filling it: flush before you close");
    return CCOMM_OK;
}

/* Whether it waits for answers, and not for room. */
static bool awaits_peer(const cc_tcp_queue_t *queue, const cc_transfer_t *transfer)
{
    const cc_tcp_endpoint_t *endpoint = endpoint_of(queue);
    if (transfer->operation == CC_GET)
        return !cc_tcp_can_issue_read(endpoint);
    return transfer->operation == CC_VALUE && queue->last_get > endpoint->completed;
}

/* Returns how many more bytes it took. */
static uint32_t post_piece(cc_tcp_queue_t *queue, const cc_transfer_t *transfer, uint64_t done)
{
    static const cc_tcp_type_t types[] = {[CC_PUT] = CC_TCP_PUT,
                                          [CC_GET] = CC_TCP_GET,
                                          [CC_PACKETS] = CC_TCP_PACKETS,
                                          [CC_VALUE] = CC_TCP_VALUE};
    cc_tcp_endpoint_t *endpoint = endpoint_of(queue);
    cc_tcp_frame_t frame = {.type = types[transfer->operation],
                            .queue = queue->id,
                            .key = transfer->remote->remote_key,
                            .offset = transfer->remote_offset + done,
                            .value = transfer->operation == CC_VALUE ? transfer->value : 0};
    bool is_get = transfer->operation == CC_GET;
    uint32_t taken = (is_get ? cc_tcp_issue_read : cc_tcp_enqueue)(
        endpoint, frame, transfer->local, transfer->local_offset + done, transfer->bytes - done);
    if (taken == 0)
        return 0;
    queue->base.posted = endpoint->requests;
    if (is_get)
        queue->last_get = endpoint->requests;
    return taken;
}

ccomm_status_t cc_tcp_post(cc_link_queue_t *base, const cc_transfer_t *transfers, size_t count,
                           cc_accepted_t *accepted)
{
    cc_tcp_queue_t *queue = (cc_tcp_queue_t *)base;
    cc_tcp_endpoint_t *endpoint = endpoint_of(queue);
    ccomm_status_t status = check_queue(queue);
    if (status == CCOMM_OK)
        status = cc_tcp_alloc_buffers(endpoint);
    if (status != CCOMM_OK)
        return status;
    /* The failure then shows in poll(), after all that did complete. */
    if (cc_tcp_has_failed(endpoint))
        return base->completed == base->posted ? cc_failure_raise(&endpoint->failure) : CCOMM_OK;
    if (!cc_tcp_turn_begin(endpoint, queue))
        return CCOMM_OK;

    bool found_no_room = false;
    while (accepted->transfers < count && !awaits_peer(queue, &transfers[accepted->transfers])) {
        const cc_transfer_t *next = &transfers[accepted->transfers];
        uint32_t taken = post_piece(queue, next, accepted->bytes_of_next);
        if (taken == 0) {
            found_no_room = accepted->transfers == 0 && accepted->bytes_of_next == 0;
            break;
        }
        accepted->bytes_of_next += taken;
        if (accepted->bytes_of_next == next->bytes)
            *accepted = (cc_accepted_t){accepted->transfers + 1, 0};
    }
    cc_tcp_turn_end(endpoint, queue, found_no_room);
    return CCOMM_OK;
}

ccomm_status_t cc_tcp_poll(cc_link_queue_t *base)
{
    cc_tcp_queue_t *queue = (cc_tcp_queue_t *)base;
    cc_tcp_endpoint_t *endpoint = endpoint_of(queue);
    ccomm_status_t status = check_queue(queue);
    if (status != CCOMM_OK)
        return status;

    bool nothing_landing = cc_tcp_complete_reads(endpoint);
    uint64_t completed = endpoint->completed < base->posted ? endpoint->completed : base->posted;
    if (completed > base->completed) {
        base->completed = completed;
        return CCOMM_OK;
    }
    if (cc_tcp_has_failed(endpoint))
        return nothing_landing ? cc_failure_raise(&endpoint->failure) : CCOMM_OK;
    if (base->wanted > endpoint->wanted) {
        endpoint->wanted = base->wanted;
        cc_tcp_mark_active(endpoint);
    }
    return CCOMM_OK;
}
