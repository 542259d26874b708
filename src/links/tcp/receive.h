/* Frames from the socket, and both ends of gets and flushes. */
#ifndef CC_LINKS_TCP_RECEIVE_H
#define CC_LINKS_TCP_RECEIVE_H

#include "links/tcp/endpoint.h"

bool cc_tcp_receive(cc_tcp_endpoint_t *endpoint);

void cc_tcp_rx_drop_region(cc_tcp_endpoint_t *endpoint, const cc_region_t *region);

/* Returns how many bytes it asked for. */
uint32_t cc_tcp_issue_read(cc_tcp_endpoint_t *endpoint, cc_tcp_frame_t frame, cc_region_t *target,
                           uint64_t offset, uint64_t bytes);
bool cc_tcp_can_issue_read(const cc_tcp_endpoint_t *endpoint);

/* Queues the refusals, answers and flush that are due. */
bool cc_tcp_reply(cc_tcp_endpoint_t *endpoint);

/* Advances `completed`. Returns false while answers are on their way into the GPU. */
bool cc_tcp_complete_reads(cc_tcp_endpoint_t *endpoint);

/* Drops what is yet to come for that queue or that region. Either may be null. */
void cc_tcp_abandon_gets(cc_tcp_endpoint_t *endpoint, const cc_tcp_queue_t *queue,
                         const cc_region_t *region);

#endif
