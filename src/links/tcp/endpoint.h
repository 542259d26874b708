/* The state of the tcp link and its endpoints. frame.h describes the protocol. */
#ifndef CC_LINKS_TCP_ENDPOINT_H
#define CC_LINKS_TCP_ENDPOINT_H

#include "bootstrap/link_sockets.h"
#include "links/tcp/frame.h"
#include "links/tcp/staging.h"

typedef struct cc_keyset {
    uint32_t *keys;
    size_t count;
    size_t capacity;
} cc_keyset_t;

/* False if memory ran out. */
bool cc_keyset_add(cc_keyset_t *set, uint32_t key);
void cc_keyset_remove(cc_keyset_t *set, uint32_t key);
bool cc_keyset_has(const cc_keyset_t *set, uint32_t key);
void cc_keyset_free(cc_keyset_t *set);

enum {
    CC_TCP_TX_FRAMES = 256,
    CC_TCP_OWN_CHUNKS = 2, /* Each way. */
    CC_TCP_SMALL_CHUNK = 32 << 10,
};

typedef struct cc_tcp_link {
    cc_link_t base; /* Its wake_fd is an epoll of all sockets. */
    cc_link_params_t params;
    cc_list_t endpoints;
    cc_list_t active;                /* The endpoints that each sweep serves. */
    unsigned endpoints_with_buffers; /* Endpoints. */
    unsigned sweeps;
    bool polls_every_sweep; /* The hot endpoints are better polled all at once. */
    uint64_t now;
    uint64_t next_poll;
    cc_copier_t copier;
    cc_chunk_pool_t small_chunks;
    cc_chunk_pool_t large_chunks;
} cc_tcp_link_t;

typedef struct cc_tcp_tx_frame {
    cc_tcp_frame_t frame;
    const char *payload;
    const cc_region_t *region; /* If the payload is sent from where it lies. */
    cc_chunk_t *chunk;         /* If it is staged, */
    uint64_t ticket;           /* by this copy. */
} cc_tcp_tx_frame_t;

typedef struct cc_tcp_tx {
    cc_tcp_tx_frame_t frames[CC_TCP_TX_FRAMES];
    uint32_t head;
    uint32_t tail;
    size_t sent_of_head;
    size_t payload_bytes;
    cc_chunk_t *own[CC_TCP_OWN_CHUNKS];
    cc_chunk_t *filling;
    unsigned borrowed;
    const void *next_sender; /* It found no room, and gets the next. */
    bool next_sender_retried;
} cc_tcp_tx_t;

typedef struct cc_tcp_rx {
    cc_chunk_t *own[CC_TCP_OWN_CHUNKS];
    cc_chunk_t *chunk;
    size_t parsed; /* Congruent, modulo a word, to the position in the stream. */
    size_t filled;
    cc_tcp_frame_t frame;
    uint32_t taken;      /* Of its payload and padding. */
    cc_region_t *target; /* Null discards the payload. */
    uint64_t target_offset;
    uint64_t requests;     /* Those taken whole. */
    uint64_t ticket;       /* Of the last copy or store for a request. */
    bool waits_for_device; /* The next header must be parsed again. */
} cc_tcp_rx_t;

typedef struct cc_tcp_queue {
    cc_link_queue_t base; /* Counts in the endpoint's request numbers. */
    cc_list_t node;
    uint32_t id;
    uint64_t last_get;
    cc_tcp_frame_t refusal; /* Zeros if there was none. */
    bool lost_target;
} cc_tcp_queue_t;

/* One that this end asked. */
typedef struct cc_tcp_pending_read {
    uint64_t number;
    cc_region_t *target; /* Null for a flush, and once nobody wants the bytes. */
    uint64_t offset;
    uint32_t bytes;
    uint32_t queue;
    uint64_t ticket;
} cc_tcp_pending_read_t;

/* One that the peer asked. */
typedef struct cc_tcp_incoming_read {
    cc_tcp_frame_t frame;
    uint64_t number;
    uint64_t ticket;
} cc_tcp_incoming_read_t;

/* Two rings, with counts that rise for ever. */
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

/* The part of an endpoint that a silent one goes without. */
typedef struct cc_tcp_buffers {
    cc_tcp_tx_t tx;
    cc_tcp_rx_t rx;
    cc_tcp_reads_t reads;
    cc_keyset_t refused_queues;
    cc_tcp_frame_t *refusals; /* One for each of those. */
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
    int in_fd;                     /* The same socket, unless the peer is this rank. */
    int out_fd;
    bool is_local; /* A socket pair. */
    bool needed;
    bool readable;
    bool blocked;     /* Until epoll says that there is room. */
    bool cannot_send; /* What the peer said before it left is still to be read. */
    uint64_t last_traffic;
    cc_failure_t failure;

    cc_tcp_buffers_t *buffers;
    cc_keyset_t exported;
    cc_list_t queues;
    uint32_t queues_opened;
    uint64_t requests; /* Like the next three, a number of this end's requests. */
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

/* Takes the TCP socket from the bootstrap, unless that has been done. May return CCOMM_PENDING. */
ccomm_status_t cc_tcp_take_socket(cc_tcp_endpoint_t *endpoint);

/* Takes over the socket, also when it fails. */
ccomm_status_t cc_tcp_attach(cc_tcp_endpoint_t *endpoint, int in_fd, int out_fd);
void cc_tcp_close_sockets(cc_tcp_endpoint_t *endpoint);

/* Gives it its queues and buffers, if it has none. */
ccomm_status_t cc_tcp_alloc_buffers(cc_tcp_endpoint_t *endpoint);
void cc_tcp_free_buffers(cc_tcp_endpoint_t *endpoint);

/* Has each sweep serve it for a while. */
void cc_tcp_mark_active(cc_tcp_endpoint_t *endpoint);
void cc_tcp_set_blocked(cc_tcp_endpoint_t *endpoint, bool blocked);

/* Closes the socket. What has not completed fails with `status` and this thread's error text. */
void cc_tcp_fail(cc_tcp_endpoint_t *endpoint, ccomm_status_t status);
void cc_tcp_protocol_error(cc_tcp_endpoint_t *endpoint, const char *what);

/* Null if it was closed. */
cc_tcp_queue_t *cc_tcp_find_queue(cc_tcp_endpoint_t *endpoint, uint32_t id);

#endif
