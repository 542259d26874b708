#include "links/tcp/send.h"

#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/socket.h"

enum {
    /* Transfers leave this many slots of the ring free, so that they cannot hold up a flush. */
    CONTROL_FRAMES = 8,
    /* Queueing more payload than this would only make the other queues wait longer. */
    MAX_PAYLOAD_BYTES = 4 * CC_TCP_MAX_PAYLOAD,
    MAX_BORROWED_CHUNKS = 4,
    PARTS_PER_FRAME = 3,
};

static void append(cc_tcp_endpoint_t *endpoint, const cc_tcp_tx_frame_t *outgoing)
{
    cc_tcp_tx_t *tx = &endpoint->buffers->tx;
    *cc_tcp_tx_slot(tx, tx->tail++) = *outgoing;
    if (outgoing->chunk)
        outgoing->chunk->frames++;
    endpoint->requests += outgoing->frame.type <= CC_TCP_GET;
    cc_tcp_mark_active(endpoint);
}

bool cc_tcp_enqueue_control(cc_tcp_endpoint_t *endpoint, const cc_tcp_frame_t *frame)
{
    const cc_tcp_tx_t *tx = &endpoint->buffers->tx;
    if (tx->tail - tx->head == CC_TCP_TX_FRAMES)
        return false;
    append(endpoint, &(cc_tcp_tx_frame_t){.frame = *frame});
    return true;
}

bool cc_tcp_turn_begin(cc_tcp_endpoint_t *endpoint, const void *sender)
{
    const cc_tcp_tx_t *tx = &endpoint->buffers->tx;
    return !tx->next_sender || tx->next_sender == sender;
}

void cc_tcp_turn_end(cc_tcp_endpoint_t *endpoint, const void *sender, bool found_no_room)
{
    endpoint->buffers->tx.next_sender = found_no_room ? sender : NULL;
    endpoint->buffers->tx.next_sender_retried = found_no_room;
}

/* Returns an empty chunk, which is a large one if the payload needs it and one is free, or null. */
static cc_chunk_t *next_chunk(cc_tcp_endpoint_t *endpoint, uint32_t bytes)
{
    cc_tcp_link_t *link = endpoint->link;
    cc_tcp_tx_t *tx = &endpoint->buffers->tx;
    if (bytes > CC_TCP_SMALL_CHUNK) {
        if (tx->borrowed == MAX_BORROWED_CHUNKS)
            return NULL;
        cc_chunk_t *large = cc_chunk_pool_get(&link->large_chunks, &link->copier);
        tx->borrowed += large != NULL;
        if (large)
            return large;
    }
    for (int i = 0; i < CC_TCP_OWN_CHUNKS; i++)
        if (tx->own[i]->frames == 0)
            return tx->own[i];
    return NULL;
}

/*
 * Starts to copy a payload from GPU memory into a chunk, and shortens the frame if the chunk is
 * smaller. Returns false if no chunk is free.
 */
static bool stage(cc_tcp_endpoint_t *endpoint, cc_tcp_tx_frame_t *outgoing, cc_region_t *source,
                  uint64_t offset)
{
    cc_tcp_tx_t *tx = &endpoint->buffers->tx;
    cc_chunk_t *chunk = tx->filling;
    if (!chunk || chunk->bytes - chunk->used < outgoing->frame.bytes)
        chunk = next_chunk(endpoint, outgoing->frame.bytes);
    if (!chunk)
        return false;
    if (outgoing->frame.bytes > chunk->bytes)
        outgoing->frame.bytes = chunk->bytes;

    size_t at = chunk->used;
    chunk->used += outgoing->frame.bytes;
    chunk->ticket =
        cc_copier_copy(&endpoint->link->copier, source, chunk->id, chunk->device_data + at,
                       source->address + offset, outgoing->frame.bytes);
    tx->filling = outgoing->chunk = chunk;
    outgoing->payload = chunk->data + at;
    outgoing->ticket = chunk->ticket;
    return true;
}

/* Merges a put into the last frame, if both their sources and their targets are adjacent. */
static bool extend_last(cc_tcp_tx_t *tx, const cc_tcp_tx_frame_t *next)
{
    uint32_t untouched = tx->tail - tx->head - (tx->sent_of_head > 0);
    cc_tcp_tx_frame_t *last = cc_tcp_tx_slot(tx, tx->tail - 1);
    if (untouched == 0 || next->frame.type > CC_TCP_PACKETS ||
        last->frame.type != next->frame.type || last->frame.queue != next->frame.queue ||
        last->frame.key != next->frame.key || last->region != next->region ||
        last->chunk != next->chunk || last->ticket != next->ticket ||
        last->frame.offset + last->frame.bytes != next->frame.offset ||
        last->payload + last->frame.bytes != next->payload ||
        last->frame.bytes + next->frame.bytes > CC_TCP_MAX_PAYLOAD)
        return false;
    last->frame.bytes += next->frame.bytes;
    return true;
}

uint32_t cc_tcp_enqueue(cc_tcp_endpoint_t *endpoint, cc_tcp_frame_t frame, cc_region_t *source,
                        uint64_t offset, uint64_t bytes)
{
    cc_tcp_tx_t *tx = &endpoint->buffers->tx;
    if (tx->tail - tx->head >= CC_TCP_TX_FRAMES - CONTROL_FRAMES ||
        (source && tx->payload_bytes >= MAX_PAYLOAD_BYTES))
        return 0;
    frame.bytes = bytes < CC_TCP_MAX_PAYLOAD ? (uint32_t)bytes : CC_TCP_MAX_PAYLOAD;
    cc_tcp_tx_frame_t outgoing = {.frame = frame};
    if (source && !source->on_gpu) {
        outgoing.payload = source->host + offset;
        outgoing.region = source;
    } else if (source && !stage(endpoint, &outgoing, source, offset)) {
        return 0;
    }
    tx->payload_bytes += cc_tcp_payload_bytes(&outgoing.frame);
    if (!extend_last(tx, &outgoing))
        append(endpoint, &outgoing);
    return outgoing.frame.bytes;
}

bool cc_tcp_tx_reads_region(const cc_tcp_tx_t *tx, const cc_region_t *region)
{
    for (uint32_t position = tx->head; position != tx->tail; position++)
        if (tx->frames[position % CC_TCP_TX_FRAMES].region == region)
            return true;
    return false;
}

/* The arguments of one sendmsg(). */
typedef struct batch {
    unsigned char headers[CC_TCP_TX_FRAMES][CC_TCP_HEADER_BYTES];
    struct iovec parts[PARTS_PER_FRAME * CC_TCP_TX_FRAMES];
    size_t count;
    size_t bytes;
    size_t to_skip;
    bool has_packets;
} send_batch_t;

static void gather_part(send_batch_t *batch, const void *data, size_t bytes)
{
    size_t skipped = batch->to_skip < bytes ? batch->to_skip : bytes;
    batch->to_skip -= skipped;
    if (skipped == bytes)
        return;
    batch->bytes += bytes - skipped;
    struct iovec *next = batch->parts + batch->count;
    if (batch->count > 0 && (char *)next[-1].iov_base + next[-1].iov_len == data) {
        next[-1].iov_len += bytes;
        return;
    }
    *next = (struct iovec){(char *)data + skipped, bytes - skipped};
    batch->count++;
}

/* Collects the queued frames, up to the first whose payload has not yet left the GPU. */
static void gather(cc_tcp_endpoint_t *endpoint, send_batch_t *batch)
{
    static const char zeros[CC_TCP_WORD_BYTES];
    cc_tcp_tx_t *tx = &endpoint->buffers->tx;
    batch->count = batch->bytes = 0;
    batch->to_skip = tx->sent_of_head;
    batch->has_packets = false;
    for (uint32_t i = 0; i < tx->tail - tx->head; i++) {
        const cc_tcp_tx_frame_t *next = cc_tcp_tx_slot(tx, tx->head + i);
        if (!cc_copier_await(&endpoint->link->copier, next->ticket))
            return;
        uint32_t payload_bytes = cc_tcp_payload_bytes(&next->frame);
        batch->has_packets |= next->frame.type == CC_TCP_PACKETS;
        cc_tcp_frame_encode(&next->frame, batch->headers[i]);
        gather_part(batch, batch->headers[i], CC_TCP_HEADER_BYTES);
        gather_part(batch, next->payload, payload_bytes);
        gather_part(batch, zeros, cc_tcp_padded_bytes(&next->frame) - payload_bytes);
    }
}

/*
 * A kernel may reuse the source of its packets once it has seen a packet from the peer, but
 * ThreadSanitizer does not count that as synchronization. If packets went through libc's sendmsg(),
 * which it intercepts, it would report races in users' correct programs.
 */
static ssize_t send_batch(int fd, send_batch_t *batch)
{
    if (!batch->has_packets)
        return cc_socket_send(fd, batch->parts, batch->count, NULL, 0);
    struct msghdr message = {.msg_iov = batch->parts, .msg_iovlen = batch->count};
    return syscall(SYS_sendmsg, fd, &message, MSG_NOSIGNAL);
}

static void advance(cc_tcp_endpoint_t *endpoint, size_t sent)
{
    cc_tcp_tx_t *tx = &endpoint->buffers->tx;
    tx->sent_of_head += sent;
    while (tx->head != tx->tail) {
        size_t bytes =
            CC_TCP_HEADER_BYTES + cc_tcp_padded_bytes(&cc_tcp_tx_slot(tx, tx->head)->frame);
        if (tx->sent_of_head < bytes)
            return;
        tx->sent_of_head -= bytes;
        cc_tcp_tx_pop(endpoint);
    }
}

bool cc_tcp_send(cc_tcp_endpoint_t *endpoint)
{
    cc_tcp_tx_t *tx = &endpoint->buffers->tx;
    /* A port that has stopped never retries, so a sender that does not retry loses its turn. */
    if (!tx->next_sender_retried)
        tx->next_sender = NULL;
    tx->next_sender_retried = false;
    if (tx->head == tx->tail || endpoint->blocked || endpoint->cannot_send)
        return false;

    /* Awaiting the last copy now lets its ticket arrive while the earlier frames are being sent. */
    if (tx->filling)
        cc_copier_await(&endpoint->link->copier, tx->filling->ticket);
    send_batch_t batch;
    gather(endpoint, &batch);
    if (batch.count == 0)
        return false;
    ssize_t sent = send_batch(endpoint->out_fd, &batch);
    if (sent < 0 && (errno == EFAULT || errno == ENOMEM || errno == ENOBUFS))
        cc_tcp_fail(endpoint, cc_fail_errno("cannot send to rank %d", endpoint->peer));
    else if (sent < 0 && errno != EAGAIN && errno != EINTR)
        endpoint->cannot_send = true;
    else if (sent < (ssize_t)batch.bytes)
        cc_tcp_set_blocked(endpoint, true);
    if (sent > 0)
        advance(endpoint, (size_t)sent);
    return sent > 0;
}
