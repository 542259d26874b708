#include "links/tcp/receive.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/socket.h"
#include "links/tcp/send.h"

enum {
    /*
     * A payload of this size or more is read straight into its target, because an extra system call
     * then costs less than a copy.
     */
    FEWEST_DIRECT_BYTES = 16 << 10,
    /* How much is read beyond such a payload. It is little, since another large one may follow. */
    LOOKAHEAD_BYTES = 1024,
    FEWEST_FREE_BYTES = 4096,
    MAX_REFUSED_QUEUES = 1 << 16,
};

/* Checks of the peer's requests. */

static void refuse(cc_tcp_endpoint_t *endpoint, const cc_tcp_frame_t *request,
                   cc_tcp_access_t result)
{
    cc_tcp_buffers_t *buffers = endpoint->buffers;
    size_t count = buffers->refused_queues.count;
    if (cc_keyset_has(&buffers->refused_queues, request->queue))
        return;
    if (count == MAX_REFUSED_QUEUES) {
        cc_tcp_protocol_error(endpoint, "too many requests that had to be refused");
        return;
    }
    cc_tcp_frame_t *grown = realloc(buffers->refusals, (count + 1) * sizeof *grown);
    if (grown)
        buffers->refusals = grown;
    if (!grown || !cc_keyset_add(&buffers->refused_queues, request->queue)) {
        cc_tcp_fail(endpoint, cc_fail_no_memory("a refusal"));
        return;
    }
    grown[count] = *request;
    grown[count].type = CC_TCP_REFUSAL;
    grown[count].value = result;
    cc_tcp_mark_active(endpoint);
}

static cc_tcp_access_t check_access(const cc_region_t *region, const cc_tcp_frame_t *request)
{
    if (!region)
        return CC_TCP_UNKNOWN_KEY;
    if (request->offset > region->bytes || request->bytes > region->bytes - request->offset)
        return CC_TCP_OUT_OF_RANGE;
    bool in_words = request->type == CC_TCP_PACKETS || request->type == CC_TCP_VALUE;
    uint64_t bits = ((uintptr_t)region->address + request->offset) | request->bytes;
    return in_words && bits % CC_TCP_WORD_BYTES != 0 ? CC_TCP_MISALIGNED : CC_TCP_ALLOWED;
}

/*
 * Returns the region that a request names, if the request may use it. Otherwise it returns null,
 * and refuses this and all later requests of the same queue.
 */
static cc_region_t *authorize(cc_tcp_endpoint_t *endpoint, const cc_tcp_frame_t *request)
{
    if (cc_keyset_has(&endpoint->buffers->refused_queues, request->queue))
        return NULL;
    const cc_link_params_t *params = &endpoint->link->params;
    cc_region_t *region = cc_keyset_has(&endpoint->exported, request->key)
                              ? params->find_region(params->regions, request->key)
                              : NULL;
    cc_tcp_access_t result = check_access(region, request);
    if (result == CC_TCP_ALLOWED)
        return region;
    refuse(endpoint, request, result);
    return NULL;
}

/* Gets and flushes that this end issues. */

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

/* Sends a GET of no bytes, if a queue waits for a request that no earlier GET covers. */
static bool issue_flush(cc_tcp_endpoint_t *endpoint)
{
    if (endpoint->wanted <= endpoint->buffers->reads.last_number ||
        !cc_tcp_can_issue_read(endpoint) ||
        !cc_tcp_enqueue_control(endpoint, &(cc_tcp_frame_t){.type = CC_TCP_GET}))
        return false;
    record_read(endpoint, (cc_tcp_pending_read_t){0});
    return true;
}

/* Checks a response's header against the oldest open GET, and says where the payload goes. */
static void begin_response(cc_tcp_endpoint_t *endpoint)
{
    const cc_tcp_reads_t *reads = &endpoint->buffers->reads;
    cc_tcp_rx_t *rx = &endpoint->buffers->rx;
    const cc_tcp_pending_read_t *entry = pending_read_at(endpoint, reads->responded);
    /* A response may lack its bytes only after a REFUSAL, which has cleared the target. */
    if (reads->responded == reads->issued || rx->frame.value != entry->number ||
        rx->frame.bytes > entry->bytes || (rx->frame.bytes == 0 && entry->target)) {
        cc_tcp_protocol_error(endpoint, "an answer that fits no question");
        return;
    }
    rx->target = entry->target;
    rx->target_offset = entry->offset;
}

static void end_response(cc_tcp_endpoint_t *endpoint)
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

/*
 * The peer's CLOSE completes the requests that had landed there, but only up to the first get that
 * still lacks its response.
 */
static void handle_close(cc_tcp_endpoint_t *endpoint, uint64_t landed)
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

/* Gets and flushes that the peer issues. */

static void handle_get(cc_tcp_endpoint_t *endpoint, const cc_tcp_frame_t *frame)
{
    cc_tcp_reads_t *reads = &endpoint->buffers->reads;
    const cc_tcp_rx_t *rx = &endpoint->buffers->rx;
    /* The GET is checked now as well as later, so that a refusal stops the requests behind it. */
    if (frame->bytes > 0)
        authorize(endpoint, frame);
    if (reads->received - reads->served == CC_TCP_MAX_READS)
        cc_tcp_protocol_error(endpoint, "too many questions at once");
    else
        reads->incoming[reads->received++ % CC_TCP_MAX_READS] = (cc_tcp_incoming_read_t){
            .frame = *frame, .number = rx->requests + 1, .ticket = rx->ticket};
}

/*
 * Returns whether every REFUSAL is queued. No response may overtake one, or the peer would conclude
 * that the refused request had landed.
 */
static bool queue_refusals(cc_tcp_endpoint_t *endpoint)
{
    cc_tcp_buffers_t *buffers = endpoint->buffers;
    for (; buffers->refusals_queued < buffers->refused_queues.count; buffers->refusals_queued++)
        if (!cc_tcp_enqueue_control(endpoint, &buffers->refusals[buffers->refusals_queued]))
            return false;
    return true;
}

/*
 * Returns whether the whole response is queued. The region is looked up on every call, because it
 * may be closed between two parts of a response.
 */
static bool respond(cc_tcp_endpoint_t *endpoint, cc_tcp_incoming_read_t *incoming)
{
    if (!cc_copier_await(&endpoint->link->copier, incoming->ticket))
        return false;
    cc_tcp_frame_t frame = {.type = CC_TCP_GET_RESPONSE, .value = incoming->number};
    cc_tcp_frame_t *get = &incoming->frame;
    cc_region_t *source = get->bytes > 0 ? authorize(endpoint, get) : NULL;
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

void cc_tcp_rx_drop_region(cc_tcp_endpoint_t *endpoint, const cc_region_t *region)
{
    cc_tcp_rx_t *rx = &endpoint->buffers->rx;
    if (rx->target != region)
        return;
    rx->target = NULL;
    if (rx->frame.type != CC_TCP_GET_RESPONSE)
        refuse(endpoint, &rx->frame, CC_TCP_UNKNOWN_KEY);
}

/*
 * Returns false if the store must wait. A value for host memory is stored by the CPU, which must
 * not overtake the earlier copies on the stream.
 */
static bool store_value(cc_tcp_endpoint_t *endpoint, const cc_tcp_frame_t *frame)
{
    cc_tcp_rx_t *rx = &endpoint->buffers->rx;
    cc_copier_t *copier = &endpoint->link->copier;
    cc_region_t *region = authorize(endpoint, frame);
    if (!region)
        return true;
    if (region->on_gpu) {
        rx->ticket = cc_copier_store(copier, region, region->address + frame->offset, frame->value);
        return true;
    }
    if (!cc_copier_await(copier, rx->ticket))
        return false;
    __atomic_store_n((uint64_t *)(void *)(region->host + frame->offset), frame->value,
                     __ATOMIC_RELEASE);
    return true;
}

static void handle_refusal(cc_tcp_endpoint_t *endpoint, const cc_tcp_frame_t *frame)
{
    cc_tcp_queue_t *queue = cc_tcp_find_queue(endpoint, frame->queue);
    if (queue) {
        queue->refusal = *frame;
        cc_tcp_abandon_gets(endpoint, queue, NULL);
    }
}

/* Returns false if the frame must be tried again later. */
static bool begin_frame(cc_tcp_endpoint_t *endpoint)
{
    cc_tcp_rx_t *rx = &endpoint->buffers->rx;
    rx->taken = 0;
    switch (rx->frame.type) {
    case CC_TCP_PUT:
    case CC_TCP_PACKETS:
        rx->target = authorize(endpoint, &rx->frame);
        rx->target_offset = rx->frame.offset;
        break;
    case CC_TCP_VALUE:
        return store_value(endpoint, &rx->frame);
    case CC_TCP_GET:
        handle_get(endpoint, &rx->frame);
        break;
    case CC_TCP_GET_RESPONSE:
        begin_response(endpoint);
        break;
    case CC_TCP_REFUSAL:
        handle_refusal(endpoint, &rx->frame);
        break;
    case CC_TCP_CLOSE:
        handle_close(endpoint, rx->frame.value);
        break;
    }
    return true;
}

/* Parsing the stream. */

static bool is_within_frame(const cc_tcp_rx_t *rx)
{
    return rx->taken < cc_tcp_padded_bytes(&rx->frame);
}

static size_t payload_left(const cc_tcp_rx_t *rx)
{
    uint32_t bytes = cc_tcp_payload_bytes(&rx->frame);
    return rx->taken < bytes ? bytes - rx->taken : 0;
}

static void count_taken(cc_tcp_endpoint_t *endpoint, size_t bytes)
{
    cc_tcp_rx_t *rx = &endpoint->buffers->rx;
    rx->taken += (uint32_t)bytes;
    if (is_within_frame(rx) || cc_tcp_has_failed(endpoint))
        return;
    rx->requests += rx->frame.type <= CC_TCP_GET;
    if (rx->frame.type == CC_TCP_GET_RESPONSE)
        end_response(endpoint);
    rx->target = NULL;
}

static void deliver(cc_tcp_endpoint_t *endpoint, size_t bytes)
{
    cc_tcp_rx_t *rx = &endpoint->buffers->rx;
    cc_region_t *target = rx->target;
    const char *from = rx->chunk->data + rx->parsed;
    uint64_t offset = rx->target_offset + rx->taken;
    if (target->on_gpu) {
        rx->chunk->ticket =
            cc_copier_copy(&endpoint->link->copier, target, rx->chunk->id, target->address + offset,
                           rx->chunk->device_data + rx->parsed, bytes);
        if (rx->frame.type != CC_TCP_GET_RESPONSE)
            rx->ticket = rx->chunk->ticket;
    } else if (rx->frame.type == CC_TCP_PACKETS) {
        cc_copy_words(target->host + offset, from, bytes);
    } else {
        memcpy(target->host + offset, from, bytes);
    }
}

static bool take_payload(cc_tcp_endpoint_t *endpoint)
{
    cc_tcp_rx_t *rx = &endpoint->buffers->rx;
    size_t left = cc_tcp_padded_bytes(&rx->frame) - rx->taken;
    size_t bytes = rx->filled - rx->parsed < left ? rx->filled - rx->parsed : left;
    if (rx->frame.type == CC_TCP_PACKETS)
        bytes -= bytes % CC_TCP_WORD_BYTES;
    if (bytes == 0)
        return false;
    size_t useful = bytes < payload_left(rx) ? bytes : payload_left(rx);
    if (rx->target && useful > 0)
        deliver(endpoint, useful);
    rx->parsed += bytes;
    count_taken(endpoint, bytes);
    return true;
}

static bool take_header(cc_tcp_endpoint_t *endpoint)
{
    cc_tcp_rx_t *rx = &endpoint->buffers->rx;
    if (rx->filled - rx->parsed < CC_TCP_HEADER_BYTES)
        return false;
    if (!cc_tcp_frame_parse((unsigned char *)rx->chunk->data + rx->parsed, &rx->frame)) {
        cc_tcp_protocol_error(endpoint, "a malformed frame");
        return false;
    }
    rx->waits_for_device = !begin_frame(endpoint);
    if (rx->waits_for_device)
        return false;
    rx->parsed += CC_TCP_HEADER_BYTES;
    count_taken(endpoint, 0);
    return true;
}

static bool take_frames(cc_tcp_endpoint_t *endpoint)
{
    const cc_tcp_rx_t *rx = &endpoint->buffers->rx;
    bool took = false;
    while (!cc_tcp_has_failed(endpoint) &&
           (is_within_frame(rx) ? take_payload(endpoint) : take_header(endpoint)))
        took = true;
    cc_copier_submit(&endpoint->link->copier);
    return took;
}

/*
 * Continues at the front of `chunk`, which may be the current one. The unparsed bytes are fewer
 * than a header, and are moved there.
 */
static void restart_in(cc_tcp_endpoint_t *endpoint, cc_chunk_t *chunk)
{
    cc_tcp_link_t *link = endpoint->link;
    cc_tcp_rx_t *rx = &endpoint->buffers->rx;
    size_t start = rx->taken % CC_TCP_WORD_BYTES;
    size_t unparsed = rx->filled - rx->parsed;
    memmove(chunk->data + start, rx->chunk->data + rx->parsed, unparsed);
    rx->parsed = start;
    rx->filled = start + unparsed;
    if (chunk != rx->chunk && rx->chunk->pool == &link->large_chunks)
        cc_chunk_pool_put(rx->chunk, &link->copier);
    rx->chunk = chunk;
}

/*
 * Chooses the chunk for the next read: a large one for a long payload into GPU memory, and
 * otherwise a small one. Returns false if the device is still reading every chunk that could be
 * used.
 */
static bool make_room(cc_tcp_endpoint_t *endpoint)
{
    cc_tcp_link_t *link = endpoint->link;
    cc_tcp_rx_t *rx = &endpoint->buffers->rx;
    bool is_large = rx->chunk->pool == &link->large_chunks;
    bool is_bulk = (endpoint->readable || is_large) && rx->target && rx->target->on_gpu &&
                   rx->frame.bytes > CC_TCP_SMALL_CHUNK;
    bool fits = is_large ? is_within_frame(rx) : !is_bulk;
    bool has_room = rx->chunk->bytes - rx->filled >= FEWEST_FREE_BYTES;
    if (fits && cc_copier_peek(&link->copier, rx->chunk->ticket)) {
        restart_in(endpoint, rx->chunk);
        return true;
    }
    if (fits && has_room)
        return true;

    cc_chunk_t *next = is_bulk ? cc_chunk_pool_get(&link->large_chunks, &link->copier) : NULL;
    for (int i = 0; i < CC_TCP_OWN_CHUNKS && !next; i++)
        if (cc_copier_peek(&link->copier, rx->own[i]->ticket))
            next = rx->own[i];
    if (next || !has_room)
        cc_copier_await(&link->copier, rx->chunk->ticket);
    if (next)
        restart_in(endpoint, next);
    return next || has_room;
}

static bool goes_direct(const cc_tcp_rx_t *rx)
{
    return rx->target && !rx->target->on_gpu && rx->frame.type != CC_TCP_PACKETS &&
           rx->frame.bytes >= FEWEST_DIRECT_BYTES && payload_left(rx) > 0;
}

static size_t next_congruent(size_t position, size_t taken)
{
    return position + (taken - position) % CC_TCP_WORD_BYTES;
}

/*
 * Reads a payload straight into its target in host memory. Whatever follows the payload goes into
 * the chunk, which holds nothing unparsed.
 */
static ssize_t read_direct(cc_tcp_endpoint_t *endpoint)
{
    cc_tcp_rx_t *rx = &endpoint->buffers->rx;
    size_t left = payload_left(rx);
    size_t start = next_congruent(rx->filled, rx->frame.bytes);
    struct iovec parts[] = {{rx->target->host + rx->target_offset + rx->taken, left},
                            {rx->chunk->data + start, LOOKAHEAD_BYTES}};
    ssize_t received =
        recvmsg(endpoint->in_fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, 0);
    if (received <= 0)
        return received;
    size_t direct = (size_t)received < left ? (size_t)received : left;
    rx->parsed = direct == left ? start : next_congruent(rx->filled, rx->taken + direct);
    rx->filled = rx->parsed + (size_t)received - direct;
    count_taken(endpoint, direct);
    return received;
}

static ssize_t read_into_chunk(cc_tcp_endpoint_t *endpoint)
{
    cc_tcp_rx_t *rx = &endpoint->buffers->rx;
    ssize_t received = cc_socket_receive(endpoint->in_fd, rx->chunk->data + rx->filled,
                                         rx->chunk->bytes - rx->filled);
    if (received > 0)
        rx->filled += (size_t)received;
    return received;
}

static void fail_receive(cc_tcp_endpoint_t *endpoint, ssize_t received)
{
    if (received == 0)
        cc_describe("rank %d closed its tcp connection", endpoint->peer);
    else
        cc_describe_errno("the tcp connection to rank %d broke", endpoint->peer);
    bool is_own_fault = received < 0 && (errno == EFAULT || errno == ENOMEM);
    cc_tcp_fail(endpoint, is_own_fault ? CCOMM_ERR_SYSTEM : CCOMM_ERR_PEER_LOST);
}

bool cc_tcp_receive(cc_tcp_endpoint_t *endpoint)
{
    cc_tcp_rx_t *rx = &endpoint->buffers->rx;
    if (rx->waits_for_device)
        return take_frames(endpoint);
    /* This comes first, because it also returns a large chunk that an idle peer no longer needs. */
    if (!make_room(endpoint) || !endpoint->readable)
        return false;
    endpoint->readable = false;
    ssize_t received = goes_direct(rx) ? read_direct(endpoint) : read_into_chunk(endpoint);
    if (received > 0)
        take_frames(endpoint);
    else if (received == 0 || (errno != EAGAIN && errno != EINTR))
        fail_receive(endpoint, received);
    return received > 0;
}
