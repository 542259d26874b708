/* Trusts no byte from the socket, and waits for nothing but this rank's own device. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/socket.h"
#include "links/tcp/state.h"

enum {
    /* From here on, a system call of its own costs a payload less than a copy does. */
    FEWEST_DIRECT_BYTES = 16 << 10,
    /* What is read beyond such a payload, which is likely to be the start of another. */
    LOOKAHEAD_BYTES = 1024,
    FEWEST_FREE_BYTES = 4096,
    MAX_REFUSED_QUEUES = 1 << 16,
};

static void refuse(cc_tcp_endpoint_t *endpoint, const cc_tcp_frame_t *request,
                   cc_tcp_verdict_t verdict)
{
    cc_tcp_buffers_t *buffers = endpoint->buffers;
    size_t count = buffers->refused_queues.count;
    if (cc_keyset_has(&buffers->refused_queues, request->queue))
        return;
    if (count == MAX_REFUSED_QUEUES) {
        cc_tcp_end_garbled(endpoint, "too many requests that had to be refused");
        return;
    }
    cc_tcp_frame_t *grown = realloc(buffers->refusals, (count + 1) * sizeof *grown);
    if (grown)
        buffers->refusals = grown;
    if (!grown || !cc_keyset_add(&buffers->refused_queues, request->queue)) {
        cc_tcp_end(endpoint, cc_fail_no_memory("a refusal"));
        return;
    }
    grown[count] = *request;
    grown[count].type = CC_TCP_REFUSAL;
    grown[count].value = verdict;
    cc_tcp_heat(endpoint);
}

static cc_tcp_verdict_t judge(const cc_region_t *region, const cc_tcp_frame_t *request)
{
    if (!region)
        return CC_TCP_UNKNOWN_KEY;
    if (request->offset > region->bytes || request->bytes > region->bytes - request->offset)
        return CC_TCP_OUT_OF_RANGE;
    bool in_words = request->type == CC_TCP_PACKETS || request->type == CC_TCP_VALUE;
    uint64_t bits = ((uintptr_t)region->address + request->offset) | request->bytes;
    return in_words && bits % CC_TCP_WORD_BYTES != 0 ? CC_TCP_MISALIGNED : CC_TCP_ALLOWED;
}

cc_region_t *cc_tcp_authorize(cc_tcp_endpoint_t *endpoint, const cc_tcp_frame_t *request)
{
    if (cc_keyset_has(&endpoint->buffers->refused_queues, request->queue))
        return NULL;
    const cc_link_params_t *params = &endpoint->link->params;
    cc_region_t *region = cc_keyset_has(&endpoint->exposed, request->key)
                              ? params->find_region(params->regions, request->key)
                              : NULL;
    cc_tcp_verdict_t verdict = judge(region, request);
    if (verdict == CC_TCP_ALLOWED)
        return region;
    refuse(endpoint, request, verdict);
    return NULL;
}

void cc_tcp_inbox_forget(cc_tcp_endpoint_t *endpoint, const cc_region_t *region)
{
    cc_tcp_inbox_t *in = &endpoint->buffers->in;
    if (in->target != region)
        return;
    in->target = NULL;
    if (in->frame.type != CC_TCP_ANSWER)
        refuse(endpoint, &in->frame, CC_TCP_UNKNOWN_KEY);
}

/* False if the CPU would overtake the stream. */
static bool store_value(cc_tcp_endpoint_t *endpoint, const cc_tcp_frame_t *frame)
{
    cc_tcp_inbox_t *in = &endpoint->buffers->in;
    cc_copier_t *copier = &endpoint->link->copier;
    cc_region_t *region = cc_tcp_authorize(endpoint, frame);
    if (!region)
        return true;
    if (region->on_gpu) {
        in->ticket = cc_copier_store(copier, region, region->address + frame->offset, frame->value);
        return true;
    }
    if (!cc_copier_await(copier, in->ticket))
        return false;
    __atomic_store_n((uint64_t *)(void *)(region->host + frame->offset), frame->value,
                     __ATOMIC_RELEASE);
    return true;
}

static void hear_refusal(cc_tcp_endpoint_t *endpoint, const cc_tcp_frame_t *frame)
{
    cc_tcp_queue_t *queue = cc_tcp_find_queue(endpoint, frame->queue);
    if (queue) {
        queue->refusal = *frame;
        cc_tcp_abandon_gets(endpoint, queue, NULL);
    }
}

/* False if it must be tried again. */
static bool begin_frame(cc_tcp_endpoint_t *endpoint)
{
    cc_tcp_inbox_t *in = &endpoint->buffers->in;
    in->taken = 0;
    switch (in->frame.type) {
    case CC_TCP_PUT:
    case CC_TCP_PACKETS:
        in->target = cc_tcp_authorize(endpoint, &in->frame);
        in->target_offset = in->frame.offset;
        break;
    case CC_TCP_VALUE:
        return store_value(endpoint, &in->frame);
    case CC_TCP_GET:
        cc_tcp_hear_question(endpoint, &in->frame);
        break;
    case CC_TCP_ANSWER:
        cc_tcp_answer_begins(endpoint);
        break;
    case CC_TCP_REFUSAL:
        hear_refusal(endpoint, &in->frame);
        break;
    case CC_TCP_FAREWELL:
        cc_tcp_hear_farewell(endpoint, in->frame.value);
        break;
    }
    return true;
}

static bool is_within_frame(const cc_tcp_inbox_t *in)
{
    return in->taken < cc_tcp_padded_bytes(&in->frame);
}

static size_t payload_left(const cc_tcp_inbox_t *in)
{
    uint32_t bytes = cc_tcp_payload_bytes(&in->frame);
    return in->taken < bytes ? bytes - in->taken : 0;
}

static void count_taken(cc_tcp_endpoint_t *endpoint, size_t bytes)
{
    cc_tcp_inbox_t *in = &endpoint->buffers->in;
    in->taken += (uint32_t)bytes;
    if (is_within_frame(in) || cc_tcp_has_ended(endpoint))
        return;
    in->requests += in->frame.type <= CC_TCP_GET;
    if (in->frame.type == CC_TCP_ANSWER)
        cc_tcp_answer_ends(endpoint);
    in->target = NULL;
}

static void deliver(cc_tcp_endpoint_t *endpoint, size_t bytes)
{
    cc_tcp_inbox_t *in = &endpoint->buffers->in;
    cc_region_t *target = in->target;
    const char *from = in->chunk->data + in->parsed;
    uint64_t offset = in->target_offset + in->taken;
    if (target->on_gpu) {
        in->chunk->ticket =
            cc_copier_copy(&endpoint->link->copier, target, in->chunk->id, target->address + offset,
                           in->chunk->device_data + in->parsed, bytes);
        if (in->frame.type != CC_TCP_ANSWER)
            in->ticket = in->chunk->ticket;
    } else if (in->frame.type == CC_TCP_PACKETS) {
        cc_copy_words(target->host + offset, from, bytes);
    } else {
        memcpy(target->host + offset, from, bytes);
    }
}

static bool take_payload(cc_tcp_endpoint_t *endpoint)
{
    cc_tcp_inbox_t *in = &endpoint->buffers->in;
    size_t left = cc_tcp_padded_bytes(&in->frame) - in->taken;
    size_t bytes = in->filled - in->parsed < left ? in->filled - in->parsed : left;
    if (in->frame.type == CC_TCP_PACKETS)
        bytes -= bytes % CC_TCP_WORD_BYTES;
    if (bytes == 0)
        return false;
    size_t useful = bytes < payload_left(in) ? bytes : payload_left(in);
    if (in->target && useful > 0)
        deliver(endpoint, useful);
    in->parsed += bytes;
    count_taken(endpoint, bytes);
    return true;
}

static bool take_header(cc_tcp_endpoint_t *endpoint)
{
    cc_tcp_inbox_t *in = &endpoint->buffers->in;
    if (in->filled - in->parsed < CC_TCP_HEADER_BYTES)
        return false;
    if (!cc_tcp_frame_parse((unsigned char *)in->chunk->data + in->parsed, &in->frame)) {
        cc_tcp_end_garbled(endpoint, "a malformed frame");
        return false;
    }
    in->waits_for_device = !begin_frame(endpoint);
    if (in->waits_for_device)
        return false;
    in->parsed += CC_TCP_HEADER_BYTES;
    count_taken(endpoint, 0);
    return true;
}

static bool take_frames(cc_tcp_endpoint_t *endpoint)
{
    const cc_tcp_inbox_t *in = &endpoint->buffers->in;
    bool took = false;
    while (!cc_tcp_has_ended(endpoint) &&
           (is_within_frame(in) ? take_payload(endpoint) : take_header(endpoint)))
        took = true;
    cc_copier_submit(&endpoint->link->copier);
    return took;
}

/* What is unparsed is less than a header, and moves along. */
static void restart_in(cc_tcp_endpoint_t *endpoint, cc_chunk_t *chunk)
{
    cc_tcp_link_t *link = endpoint->link;
    cc_tcp_inbox_t *in = &endpoint->buffers->in;
    size_t start = in->taken % CC_TCP_WORD_BYTES;
    size_t unparsed = in->filled - in->parsed;
    memmove(chunk->data + start, in->chunk->data + in->parsed, unparsed);
    in->parsed = start;
    in->filled = start + unparsed;
    if (chunk != in->chunk && in->chunk->pool == &link->large_chunks)
        cc_pool_give(in->chunk, &link->copier);
    in->chunk = chunk;
}

/* False if the device has yet to read all the chunks that could be used. */
static bool make_room(cc_tcp_endpoint_t *endpoint)
{
    cc_tcp_link_t *link = endpoint->link;
    cc_tcp_inbox_t *in = &endpoint->buffers->in;
    bool is_large = in->chunk->pool == &link->large_chunks;
    bool is_bulk = (endpoint->readable || is_large) && in->target && in->target->on_gpu &&
                   in->frame.bytes > CC_TCP_SMALL_CHUNK;
    bool fits = is_large ? is_within_frame(in) : !is_bulk;
    bool has_room = in->chunk->bytes - in->filled >= FEWEST_FREE_BYTES;
    if (fits && cc_copier_peek(&link->copier, in->chunk->ticket)) {
        restart_in(endpoint, in->chunk);
        return true;
    }
    if (fits && has_room)
        return true;

    cc_chunk_t *next = is_bulk ? cc_pool_take(&link->large_chunks, &link->copier) : NULL;
    for (int i = 0; i < CC_TCP_OWN_CHUNKS && !next; i++)
        if (cc_copier_peek(&link->copier, in->own[i]->ticket))
            next = in->own[i];
    if (next || !has_room)
        cc_copier_await(&link->copier, in->chunk->ticket);
    if (next)
        restart_in(endpoint, next);
    return next || has_room;
}

static bool goes_direct(const cc_tcp_inbox_t *in)
{
    return in->target && !in->target->on_gpu && in->frame.type != CC_TCP_PACKETS &&
           in->frame.bytes >= FEWEST_DIRECT_BYTES && payload_left(in) > 0;
}

static size_t next_congruent(size_t position, size_t taken)
{
    return position + (taken - position) % CC_TCP_WORD_BYTES;
}

/* Reads a payload straight into host memory, and what follows it into the chunk, which is empty. */
static ssize_t read_direct(cc_tcp_endpoint_t *endpoint)
{
    cc_tcp_inbox_t *in = &endpoint->buffers->in;
    size_t left = payload_left(in);
    size_t start = next_congruent(in->filled, in->frame.bytes);
    struct iovec parts[] = {{in->target->host + in->target_offset + in->taken, left},
                            {in->chunk->data + start, LOOKAHEAD_BYTES}};
    ssize_t received =
        recvmsg(endpoint->in_fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, 0);
    if (received <= 0)
        return received;
    size_t direct = (size_t)received < left ? (size_t)received : left;
    in->parsed = direct == left ? start : next_congruent(in->filled, in->taken + direct);
    in->filled = in->parsed + (size_t)received - direct;
    count_taken(endpoint, direct);
    return received;
}

static ssize_t read_into_chunk(cc_tcp_endpoint_t *endpoint)
{
    cc_tcp_inbox_t *in = &endpoint->buffers->in;
    ssize_t received = cc_socket_receive(endpoint->in_fd, in->chunk->data + in->filled,
                                         in->chunk->bytes - in->filled);
    if (received > 0)
        in->filled += (size_t)received;
    return received;
}

static void end_unreadable(cc_tcp_endpoint_t *endpoint, ssize_t received)
{
    if (received == 0)
        cc_describe("rank %d closed its tcp connection", endpoint->peer);
    else
        cc_describe_errno("the tcp connection to rank %d broke", endpoint->peer);
    bool is_own_fault = received < 0 && (errno == EFAULT || errno == ENOMEM);
    cc_tcp_end(endpoint, is_own_fault ? CCOMM_ERR_SYSTEM : CCOMM_ERR_PEER_LOST);
}

bool cc_tcp_receive(cc_tcp_endpoint_t *endpoint)
{
    cc_tcp_inbox_t *in = &endpoint->buffers->in;
    if (in->waits_for_device)
        return take_frames(endpoint);
    /* Making room also gives back a large chunk that a quiet peer no longer needs. */
    if (!make_room(endpoint) || !endpoint->readable)
        return false;
    endpoint->readable = false;
    ssize_t received = goes_direct(in) ? read_direct(endpoint) : read_into_chunk(endpoint);
    if (received > 0)
        take_frames(endpoint);
    else if (received == 0 || (errno != EAGAIN && errno != EINTR))
        end_unreadable(endpoint, received);
    return received > 0;
}
