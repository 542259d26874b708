/*
 * The tcp link's wire protocol. The bootstrap has already authenticated the socket.
 *
 * A frame is a header, a payload, and zeros up to a whole word. PUT, PACKETS, VALUE and GET are
 * requests. Each end numbers its requests from 1, and the other end performs them in that order.
 *
 * Only a GET gets a response. Responses come in order, and each also shows that all earlier
 * requests have landed, so a flush is a GET of no bytes. A receiver has room for all the GETs that
 * its peer may have open. It therefore never has to send in order to go on receiving, and two ends
 * with full sockets cannot deadlock.
 */
#ifndef CC_LINKS_TCP_FRAME_H
#define CC_LINKS_TCP_FRAME_H

#include <ccomm/types.h>

enum {
    CC_TCP_HEADER_BYTES = 32,
    CC_TCP_WORD_BYTES = 8,
    CC_TCP_MAX_PAYLOAD = 512 << 10,
    CC_TCP_MAX_READS = 128,
};

typedef enum cc_tcp_type {
    CC_TCP_PUT = 1,
    CC_TCP_PACKETS,
    CC_TCP_VALUE,
    CC_TCP_GET,
    CC_TCP_GET_RESPONSE, /* It may take several frames. For a refused GET it has no bytes. */
    CC_TCP_REFUSAL, /* It repeats the refused request. That queue's later requests are ignored. */
    CC_TCP_CLOSE,   /* The sender is leaving. `value` is the last request that landed. */
} cc_tcp_type_t;

typedef enum cc_tcp_access {
    CC_TCP_ALLOWED,
    CC_TCP_UNKNOWN_KEY,
    CC_TCP_OUT_OF_RANGE,
    CC_TCP_MISALIGNED,
} cc_tcp_access_t;

typedef struct cc_tcp_frame {
    cc_tcp_type_t type;
    uint32_t queue;
    uint32_t key;
    uint32_t bytes;
    uint64_t offset;
    /*
     * The word of a VALUE, the cc_tcp_access_t of a REFUSAL, or the number of the GET that a
     * GET_RESPONSE belongs to.
     */
    uint64_t value;
} cc_tcp_frame_t;

void cc_tcp_frame_encode(const cc_tcp_frame_t *frame, unsigned char header[CC_TCP_HEADER_BYTES]);

/* Returns false for a header that this link would never send. */
bool cc_tcp_frame_parse(const unsigned char header[CC_TCP_HEADER_BYTES], cc_tcp_frame_t *frame);

static inline uint32_t cc_tcp_payload_bytes(const cc_tcp_frame_t *frame)
{
    bool has_payload = frame->type == CC_TCP_PUT || frame->type == CC_TCP_PACKETS ||
                       frame->type == CC_TCP_GET_RESPONSE;
    return has_payload ? frame->bytes : 0;
}

static inline uint32_t cc_tcp_padded_bytes(const cc_tcp_frame_t *frame)
{
    return (cc_tcp_payload_bytes(frame) + CC_TCP_WORD_BYTES - 1) & -(uint32_t)CC_TCP_WORD_BYTES;
}

#endif
