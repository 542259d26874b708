/*
 * What travels on a socket after the greetings: frames of a header, a payload, and zeros up to a
 * whole word. Each end numbers its requests from 1, and the other takes them in order.
 *
 * A GET is a question, and has one ANSWER, in order. That also says that all earlier requests have
 * landed, so a flush is a GET of no bytes. A receiver holds every open question, and so never needs
 * to send in order to receive.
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
    CC_TCP_GET_RESPONSE, /* A refused GET has one too, without the bytes. */
    CC_TCP_REFUSAL,      /* Repeats a request's fields. The queue's later requests are ignored. */
    CC_TCP_CLOSE,        /* `value` is the last request that landed. */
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
    uint64_t value; /* In a REFUSAL the verdict, and in an ANSWER the number of its question. */
} cc_tcp_frame_t;

void cc_tcp_frame_encode(const cc_tcp_frame_t *frame, unsigned char header[CC_TCP_HEADER_BYTES]);

/* False for what no version of this link sends. */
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
