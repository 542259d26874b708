#include "links/tcp/frame.h"

#include <endian.h>
#include <string.h>

void cc_tcp_frame_encode(const cc_tcp_frame_t *frame, unsigned char header[CC_TCP_HEADER_BYTES])
{
    uint64_t words[] = {
        htole64((uint64_t)frame->queue << 32 | frame->type),
        htole64((uint64_t)frame->bytes << 32 | frame->key),
        htole64(frame->offset),
        htole64(frame->value),
    };
    memcpy(header, words, sizeof words);
}

static bool is_well_formed(const cc_tcp_frame_t *frame)
{
    switch (frame->type) {
    case CC_TCP_PUT:
    case CC_TCP_PACKETS:
        return frame->bytes > 0;
    case CC_TCP_VALUE:
        return frame->bytes == CC_TCP_WORD_BYTES;
    case CC_TCP_REFUSAL:
        return frame->value > CC_TCP_ALLOWED && frame->value <= CC_TCP_MISALIGNED;
    default:
        return true;
    }
}

bool cc_tcp_frame_parse(const unsigned char header[CC_TCP_HEADER_BYTES], cc_tcp_frame_t *frame)
{
    uint64_t words[CC_TCP_HEADER_BYTES / sizeof(uint64_t)];
    memcpy(words, header, sizeof words);
    uint32_t type = (uint32_t)le64toh(words[0]);
    if (type < CC_TCP_PUT || type > CC_TCP_CLOSE)
        return false;
    *frame = (cc_tcp_frame_t){
        .type = (cc_tcp_type_t)type,
        .queue = (uint32_t)(le64toh(words[0]) >> 32),
        .key = (uint32_t)le64toh(words[1]),
        .bytes = (uint32_t)(le64toh(words[1]) >> 32),
        .offset = le64toh(words[2]),
        .value = le64toh(words[3]),
    };
    return frame->bytes <= CC_TCP_MAX_PAYLOAD && is_well_formed(frame);
}
