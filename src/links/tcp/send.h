/*
 * The sending side of an endpoint. Posting only queues frames, and the link's next sweep sends
 * those of all queues in one system call. Host memory is sent from where it lies, and GPU memory is
 * first copied into chunks.
 */
#ifndef CC_LINKS_TCP_SEND_H
#define CC_LINKS_TCP_SEND_H

#include "links/tcp/endpoint.h"

/* Queues a frame that has no payload. Returns false if the ring is full. */
bool cc_tcp_enqueue_control(cc_tcp_endpoint_t *endpoint, const cc_tcp_frame_t *frame);

/*
 * These two enclose a sender's calls of cc_tcp_enqueue(), so that a busy sender cannot starve
 * another. A sender is a queue, or the endpoint's responses. The first returns whether it may go
 * ahead. A sender that then finds no room at all gets the next turn.
 */
bool cc_tcp_turn_begin(cc_tcp_endpoint_t *endpoint, const void *sender);
void cc_tcp_turn_end(cc_tcp_endpoint_t *endpoint, const void *sender, bool found_no_room);

/*
 * Queues a frame for as many of `bytes` as fit, and returns how many that is: either all of them,
 * or a multiple of a word. `source` is null for a frame without a payload.
 */
uint32_t cc_tcp_enqueue(cc_tcp_endpoint_t *endpoint, cc_tcp_frame_t frame, cc_region_t *source,
                        uint64_t offset, uint64_t bytes);

/* Writes as many frames as the socket takes. Returns whether it wrote anything. */
bool cc_tcp_send(cc_tcp_endpoint_t *endpoint);

/* Returns whether a queued frame will still read its payload from `region`. */
bool cc_tcp_tx_reads_region(const cc_tcp_tx_t *tx, const cc_region_t *region);

#endif
