/* An answer comes in several frames if its bytes are staged through small chunks. */
#include "links/tcp/state.h"

static cc_tcp_pending_read_t *pending_read_at(cc_tcp_endpoint_t *endpoint, uint32_t position)
{
    return &endpoint->buffers->reads.pending[position % CC_TCP_MAX_READS];
}

bool cc_tcp_can_issue_read(const cc_tcp_endpoint_t *endpoint)
{
    const cc_tcp_reads_t *reads = &endpoint->buffers->reads;
    return reads->issued - reads->landed < CC_TCP_MAX_READS;
}

static void record_read(cc_tcp_endpoint_t *endpoint, cc_tcp_pending_read_t entry)
{
    cc_tcp_reads_t *reads = &endpoint->buffers->reads;
    reads->last_number = entry.number = endpoint->requests;
    *pending_read_at(endpoint, reads->issued++) = entry;
}

uint32_t cc_tcp_issue_read(cc_tcp_endpoint_t *endpoint, cc_tcp_frame_t frame, cc_region_t *target,
                           uint64_t offset, uint64_t bytes)
{
    uint32_t issued = cc_tcp_enqueue(endpoint, frame, NULL, 0, bytes);
    if (issued > 0)
        record_read(endpoint,
                    (cc_tcp_pending_read_t){
                        .target = target, .offset = offset, .bytes = issued, .queue = frame.queue});
    return issued;
}

static bool issue_flush(cc_tcp_endpoint_t *endpoint)
{
    if (endpoint->wanted <= endpoint->buffers->reads.last_number ||
        !cc_tcp_can_issue_read(endpoint) ||
        !cc_tcp_enqueue_control(endpoint, &(cc_tcp_frame_t){.type = CC_TCP_GET}))
        return false;
    record_read(endpoint, (cc_tcp_pending_read_t){0});
    return true;
}

void cc_tcp_begin_response(cc_tcp_endpoint_t *endpoint)
{
    const cc_tcp_reads_t *reads = &endpoint->buffers->reads;
    cc_tcp_rx_t *rx = &endpoint->buffers->rx;
    const cc_tcp_pending_read_t *entry = pending_read_at(endpoint, reads->responded);
    /* The refusal of a get comes first, and takes its target away. */
    if (reads->responded == reads->issued || rx->frame.value != entry->number ||
        rx->frame.bytes > entry->bytes || (rx->frame.bytes == 0 && entry->target)) {
        cc_tcp_protocol_error(endpoint, "an answer that fits no question");
        return;
    }
    rx->target = entry->target;
    rx->target_offset = entry->offset;
}

void cc_tcp_end_response(cc_tcp_endpoint_t *endpoint)
{
    cc_tcp_reads_t *reads = &endpoint->buffers->reads;
    const cc_tcp_rx_t *rx = &endpoint->buffers->rx;
    cc_tcp_pending_read_t *entry = pending_read_at(endpoint, reads->responded);
    if (rx->target)
        entry->ticket = cc_copier_ticket_of(rx->target);
    entry->offset += rx->frame.bytes;
    entry->bytes -= rx->frame.bytes;
    reads->responded += entry->bytes == 0 || rx->frame.bytes == 0;
}

void cc_tcp_handle_close(cc_tcp_endpoint_t *endpoint, uint64_t landed)
{
    const cc_tcp_reads_t *reads = &endpoint->buffers->reads;
    for (uint32_t position = reads->responded; position != reads->issued; position++) {
        const cc_tcp_pending_read_t *entry = pending_read_at(endpoint, position);
        if (entry->bytes > 0 && entry->number <= landed)
            landed = entry->number - 1;
    }
    endpoint->landed_at_close = landed;
    cc_tcp_fail(endpoint,
                cc_fail(CCOMM_ERR_PEER_LOST, "rank %d closed the communicator", endpoint->peer));
}

bool cc_tcp_complete_reads(cc_tcp_endpoint_t *endpoint)
{
    cc_tcp_reads_t *reads = &endpoint->buffers->reads;
    cc_copier_t *copier = &endpoint->link->copier;
    for (; reads->landed != reads->responded; reads->landed++) {
        const cc_tcp_pending_read_t *entry = pending_read_at(endpoint, reads->landed);
        if (!cc_copier_await(copier, entry->ticket))
            return copier->failure.status != CCOMM_OK;
        endpoint->completed = entry->number;
    }
    if (endpoint->landed_at_close > endpoint->completed &&
        endpoint->landed_at_close <= endpoint->requests)
        endpoint->completed = endpoint->landed_at_close;
    return true;
}

void cc_tcp_abandon_gets(cc_tcp_endpoint_t *endpoint, const cc_tcp_queue_t *queue,
                         const cc_region_t *region)
{
    const cc_tcp_reads_t *reads = &endpoint->buffers->reads;
    cc_tcp_rx_t *rx = &endpoint->buffers->rx;
    for (uint32_t position = reads->responded; position != reads->issued; position++) {
        cc_tcp_pending_read_t *entry = pending_read_at(endpoint, position);
        if (!entry->target || (queue ? entry->queue != queue->id : entry->target != region))
            continue;
        entry->target = NULL;
        if (position == reads->responded && rx->frame.type == CC_TCP_GET_RESPONSE)
            rx->target = NULL;
        cc_tcp_queue_t *issuer = queue ? NULL : cc_tcp_find_queue(endpoint, entry->queue);
        if (issuer)
            issuer->lost_target = true;
    }
}

void cc_tcp_handle_get(cc_tcp_endpoint_t *endpoint, const cc_tcp_frame_t *frame)
{
    cc_tcp_reads_t *reads = &endpoint->buffers->reads;
    const cc_tcp_rx_t *rx = &endpoint->buffers->rx;
    /* Judged now as well, so that a refusal stops the requests that follow. */
    if (frame->bytes > 0)
        cc_tcp_authorize(endpoint, frame);
    if (reads->received - reads->served == CC_TCP_MAX_READS)
        cc_tcp_protocol_error(endpoint, "too many questions at once");
    else
        reads->incoming[reads->received++ % CC_TCP_MAX_READS] = (cc_tcp_incoming_read_t){
            .frame = *frame, .number = rx->requests + 1, .ticket = rx->ticket};
}

/* No answer may pass a refusal, or the peer would take the refused request for landed. */
static bool queue_refusals(cc_tcp_endpoint_t *endpoint)
{
    cc_tcp_buffers_t *buffers = endpoint->buffers;
    for (; buffers->refusals_queued < buffers->refused_queues.count; buffers->refusals_queued++)
        if (!cc_tcp_enqueue_control(endpoint, &buffers->refusals[buffers->refusals_queued]))
            return false;
    return true;
}

/* Tells whether the whole answer is queued. The region is looked up each time, as it may close. */
static bool respond(cc_tcp_endpoint_t *endpoint, cc_tcp_incoming_read_t *incoming)
{
    if (!cc_copier_await(&endpoint->link->copier, incoming->ticket))
        return false;
    cc_tcp_frame_t frame = {.type = CC_TCP_GET_RESPONSE, .value = incoming->number};
    cc_tcp_frame_t *get = &incoming->frame;
    cc_region_t *source = get->bytes > 0 ? cc_tcp_authorize(endpoint, get) : NULL;
    if (cc_tcp_has_failed(endpoint) || !queue_refusals(endpoint))
        return false;
    if (!source)
        return cc_tcp_enqueue_control(endpoint, &frame);

    const void *sender = &endpoint->buffers->reads;
    if (!cc_tcp_turn_begin(endpoint, sender))
        return false;
    uint32_t queued = cc_tcp_enqueue(endpoint, frame, source, get->offset, get->bytes);
    cc_tcp_turn_end(endpoint, sender, queued == 0);
    get->offset += queued;
    get->bytes -= queued;
    return get->bytes == 0;
}

bool cc_tcp_reply(cc_tcp_endpoint_t *endpoint)
{
    cc_tcp_reads_t *reads = &endpoint->buffers->reads;
    bool worked = issue_flush(endpoint);
    queue_refusals(endpoint);
    while (reads->served != reads->received &&
           respond(endpoint, &reads->incoming[reads->served % CC_TCP_MAX_READS])) {
        reads->served++;
        worked = true;
    }
    return worked;
}
