/* Frames on their way to the socket. */
#ifndef CC_LINKS_TCP_SEND_H
#define CC_LINKS_TCP_SEND_H

#include "links/tcp/endpoint.h"

/* A frame without payload. False if there is no room. */
bool cc_tcp_enqueue_control(cc_tcp_endpoint_t *endpoint, const cc_tcp_frame_t *frame);

/* Whether `sender` may queue now. One that then gets no room at all goes first in line. */
bool cc_tcp_turn_begin(cc_tcp_endpoint_t *endpoint, const void *sender);
void cc_tcp_turn_end(cc_tcp_endpoint_t *endpoint, const void *sender, bool found_no_room);

/*
 * Queues a frame for as many of `bytes` as fit, and returns how many: all, or whole words. `source`
 * is null for a frame without payload.
 */
uint32_t cc_tcp_enqueue(cc_tcp_endpoint_t *endpoint, cc_tcp_frame_t frame, cc_region_t *source,
                        uint64_t offset, uint64_t bytes);

bool cc_tcp_send(cc_tcp_endpoint_t *endpoint);
bool cc_tcp_tx_reads_region(const cc_tcp_tx_t *tx, const cc_region_t *region);

#endif
