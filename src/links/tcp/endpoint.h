/*
 * The state of the tcp link, and the life of an endpoint's socket and buffers.
 *
 * An endpoint has one stream socket to its peer, which all of its queues share. That is a TCP
 * socket from the bootstrap. But for a standby, or for a rank that is its own peer, it is a socket
 * pair.
 *
 * A standby endpoint serves only the regions that the dma link cannot map, so it may never carry a
 * byte. It therefore gets its buffers only when traffic becomes likely.
 */
#ifndef CC_LINKS_TCP_ENDPOINT_H
#define CC_LINKS_TCP_ENDPOINT_H

#include "bootstrap/link_sockets.h"
#include "links/tcp/frame.h"
#include "links/tcp/staging.h"

/* A sorted set of 32-bit numbers. A zeroed set is empty. */
typedef struct cc_keyset {
    uint32_t *keys;
    size_t count;
    size_t capacity;
} cc_keyset_t;

/* Returns false if memory ran out. */
bool cc_keyset_add(cc_keyset_t *set, uint32_t key);
void cc_keyset_remove(cc_keyset_t *set, uint32_t key);
bool cc_keyset_has(const cc_keyset_t *set, uint32_t key);
void cc_keyset_free(cc_keyset_t *set);

enum {
    CC_TCP_TX_FRAMES = 256,
    CC_TCP_OWN_CHUNKS = 2, /* The small chunks that an endpoint keeps for each direction. */
    CC_TCP_SMALL_CHUNK = 32 << 10,
};

typedef struct cc_tcp_link {
    cc_link_t base; /* Its wake_fd is an epoll set of all the endpoints' sockets. */
    cc_link_params_t params;
    cc_list_t endpoints;
    cc_list_t active; /* Endpoints with recent traffic, which every sweep serves. */
    unsigned endpoints_with_buffers;
    unsigned sweeps;
    /* The active endpoints are many, or one is blocked, so each sweep asks epoll about them. */
    bool polls_every_sweep;
    uint64_t now;
    uint64_t next_poll;
    cc_copier_t copier;
    cc_chunk_pool_t small_chunks;
    cc_chunk_pool_t large_chunks;
} cc_tcp_link_t;

/* A frame that waits to be sent. */
typedef struct cc_tcp_tx_frame {
    cc_tcp_frame_t frame;
    const char *payload;
    const cc_region_t *region; /* The host memory that holds the payload, if it is not staged. */
    cc_chunk_t *chunk;         /* The chunk that holds the payload, if it is staged. */
    uint64_t ticket;           /* The ticket of the copy into that chunk. */
} cc_tcp_tx_frame_t;

/* The sending side of an endpoint: a ring of frames, whose indexes rise for ever. */
typedef struct cc_tcp_tx {
    cc_tcp_tx_frame_t frames[CC_TCP_TX_FRAMES];
    uint32_t head;
    uint32_t tail;
    size_t sent_of_head;
    size_t payload_bytes;
    cc_chunk_t *own[CC_TCP_OWN_CHUNKS];
    /* The chunk that takes the next staged payload, and the number of large chunks in use. */
    cc_chunk_t *filling;
    unsigned borrowed;
    /* A sender that found no room. No other may queue a frame before it has. */
    const void *next_sender;
    bool next_sender_retried;
} cc_tcp_tx_t;

/* The receiving side of an endpoint. Bytes are read into `chunk`, and parsed from there. */
typedef struct cc_tcp_rx {
    cc_chunk_t *own[CC_TCP_OWN_CHUNKS];
    cc_chunk_t *chunk;
    /*
     * An offset in the chunk. It has the same alignment within a word as the position in the
     * stream, so that the words of packets stay aligned.
     */
    size_t parsed;
    size_t filled;
    cc_tcp_frame_t frame;
    uint32_t taken; /* How much of the current frame's payload and padding has been consumed. */
    cc_region_t *target; /* Where the payload goes, or null to discard it. */
    uint64_t target_offset;
    uint64_t requests; /* How many of the peer's requests have been received completely. */
    uint64_t ticket;   /* The ticket of the last copy or store that a request caused. */
    /* A VALUE waits for earlier copies, so its header will be parsed again. */
    bool waits_for_device;
} cc_tcp_rx_t;

typedef struct cc_tcp_queue {
    cc_link_queue_t base; /* Its counts are the endpoint's request numbers. */
    cc_list_t node;
    uint32_t id;
    uint64_t last_get;
    cc_tcp_frame_t refusal; /* The peer's REFUSAL of one of this queue's requests, or zeros. */
    /* A region was deregistered while one of this queue's gets was filling it. */
    bool lost_target;
} cc_tcp_queue_t;

/* A GET that this end has sent, and whose bytes have yet to land. */
typedef struct cc_tcp_pending_read {
    uint64_t number;
    cc_region_t *target; /* Null for a flush, and for a get that has been abandoned. */
    uint64_t offset;
    uint32_t bytes;
    uint32_t queue;
    uint64_t ticket;
} cc_tcp_pending_read_t;

/* A GET that the peer has sent, and to which this end has yet to respond. */
typedef struct cc_tcp_incoming_read {
    cc_tcp_frame_t frame;
    uint64_t number;
    uint64_t ticket;
} cc_tcp_incoming_read_t;

/*
 * Gets and flushes in both directions, as two rings whose counts rise for ever. A pending read is
 * first issued, then responded to, and has landed once the response is in its target.
 */
typedef struct cc_tcp_reads {
    cc_tcp_pending_read_t pending[CC_TCP_MAX_READS];
    uint32_t issued;
    uint32_t responded;
    uint32_t landed;
    uint64_t last_number;
    cc_tcp_incoming_read_t incoming[CC_TCP_MAX_READS];
    uint32_t received;
    uint32_t served;
} cc_tcp_reads_t;

/* The large part of an endpoint, which a standby does without until it is needed. */
typedef struct cc_tcp_buffers {
    cc_tcp_tx_t tx;
    cc_tcp_rx_t rx;
    cc_tcp_reads_t reads;
    cc_keyset_t refused_queues;
    cc_tcp_frame_t *refusals; /* The REFUSAL for each refused queue, oldest first. */
    size_t refusals_queued;
} cc_tcp_buffers_t;

typedef struct cc_tcp_endpoint {
    cc_endpoint_t base;
    cc_tcp_link_t *link;
    cc_list_t node;
    cc_list_t active_node;
    int rank;
    int peer;
    cc_bootstrap_t *bootstrap;
    cc_link_socket_t *link_socket; /* The TCP socket, until it has been taken. */
    int in_fd; /* This and out_fd are one socket, unless the peer is this rank. */
    int out_fd;
    bool is_local; /* The socket is one end of a socket pair. */
    /* Traffic is expected, so opening a queue allocates the buffers. */
    bool needed;
    bool readable;
    bool blocked;     /* The socket is full, until epoll reports room. */
    bool cannot_send; /* The peer has left, but what it sent before then is still to be read. */
    uint64_t last_traffic;
    cc_failure_t failure;

    cc_tcp_buffers_t *buffers;
    /* The keys of the regions that the peer may name. */
    cc_keyset_t exported;
    cc_list_t queues;
    uint32_t queues_opened;
    /*
     * The last request that was queued. The next three are request numbers too: the last one that a
     * queue waits for, the last that is known to have landed, and the last that the peer's CLOSE
     * covers.
     */
    uint64_t requests;
    uint64_t wanted;
    uint64_t completed;
    uint64_t landed_at_close;
} cc_tcp_endpoint_t;

static inline bool cc_tcp_has_failed(const cc_tcp_endpoint_t *endpoint)
{
    return endpoint->failure.status != CCOMM_OK;
}

static inline cc_tcp_tx_frame_t *cc_tcp_tx_slot(cc_tcp_tx_t *tx, uint32_t position)
{
    return &tx->frames[position % CC_TCP_TX_FRAMES];
}

/* Removes the oldest frame, and frees its chunk if no other frame uses it. */
static inline void cc_tcp_tx_pop(cc_tcp_endpoint_t *endpoint)
{
    cc_tcp_tx_t *tx = &endpoint->buffers->tx;
    const cc_tcp_tx_frame_t *head = cc_tcp_tx_slot(tx, tx->head++);
    tx->payload_bytes -= cc_tcp_payload_bytes(&head->frame);
    cc_chunk_t *chunk = head->chunk;
    if (!chunk || --chunk->frames > 0)
        return;
    chunk->used = 0;
    if (tx->filling == chunk)
        tx->filling = NULL;
    if (chunk->pool == &endpoint->link->large_chunks) {
        tx->borrowed--;
        cc_chunk_pool_put(chunk, &endpoint->link->copier);
    }
}

/*
 * Takes the TCP socket from the bootstrap, unless that has been done. It may return CCOMM_PENDING.
 */
ccomm_status_t cc_tcp_take_socket(cc_tcp_endpoint_t *endpoint);

/* Adds the sockets to the link's epoll set. It takes them over whatever the result. */
ccomm_status_t cc_tcp_attach(cc_tcp_endpoint_t *endpoint, int in_fd, int out_fd);
void cc_tcp_close_sockets(cc_tcp_endpoint_t *endpoint);

/* Allocates the endpoint's buffers, unless it has them. On a GPU this may create a stream. */
ccomm_status_t cc_tcp_alloc_buffers(cc_tcp_endpoint_t *endpoint);
void cc_tcp_free_buffers(cc_tcp_endpoint_t *endpoint);

/* Makes every sweep serve the endpoint, until it has been idle for a while. */
void cc_tcp_mark_active(cc_tcp_endpoint_t *endpoint);
void cc_tcp_set_blocked(cc_tcp_endpoint_t *endpoint, bool blocked);

/*
 * Closes the socket. Requests that have not completed then fail with `status` and this thread's
 * error text.
 */
void cc_tcp_fail(cc_tcp_endpoint_t *endpoint, ccomm_status_t status);
void cc_tcp_protocol_error(cc_tcp_endpoint_t *endpoint, const char *what);

/* Returns null if the queue has been closed. */
cc_tcp_queue_t *cc_tcp_find_queue(cc_tcp_endpoint_t *endpoint, uint32_t id);

#endif
