/*
 * The receiving side of an endpoint, and both ends of gets and flushes.
 *
 * No byte from the socket is trusted: every request is checked against the regions that were
 * exported to that peer. Nothing here waits for the peer, but only for this rank's own device.
 */
#ifndef CC_LINKS_TCP_RECEIVE_H
#define CC_LINKS_TCP_RECEIVE_H

#include "links/tcp/endpoint.h"

/*
 * Reads the socket once, and performs the frames that came. Returns whether there were any bytes.
 */
bool cc_tcp_receive(cc_tcp_endpoint_t *endpoint);

/* If the current payload goes to `region`, discards the rest of it and refuses its request. */
void cc_tcp_rx_drop_region(cc_tcp_endpoint_t *endpoint, const cc_region_t *region);

/* Queues a GET for as many of `bytes` as one frame can carry, and returns how many that is. */
uint32_t cc_tcp_issue_read(cc_tcp_endpoint_t *endpoint, cc_tcp_frame_t frame, cc_region_t *target,
                           uint64_t offset, uint64_t bytes);
bool cc_tcp_can_issue_read(const cc_tcp_endpoint_t *endpoint);

/*
 * Queues the refusals, the responses and the flush that are due. Returns whether it made progress.
 */
bool cc_tcp_reply(cc_tcp_endpoint_t *endpoint);

/*
 * Advances the endpoint's `completed`. Returns false while the bytes of a response are still being
 * copied into GPU memory.
 */
bool cc_tcp_complete_reads(cc_tcp_endpoint_t *endpoint);

/*
 * Makes the open gets of `queue` discard their bytes. If `queue` is null, it does so for the gets
 * into `region`, and fails their queues.
 */
void cc_tcp_abandon_gets(cc_tcp_endpoint_t *endpoint, const cc_tcp_queue_t *queue,
                         const cc_region_t *region);

#endif
