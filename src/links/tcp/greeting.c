#include "links/tcp/greeting.h"

#include <endian.h>
#include <errno.h>
#include <string.h>

#include "base/socket.h"

/* "ccomtcp1". The bootstrap has already compared the versions. */
#define MAGIC UINT64_C(0x317063746d6f6363)

void cc_greeting_encode(const cc_greeting_t *greeting, const unsigned char token[CC_KEY_BYTES],
                        unsigned char bytes[CC_GREETING_BYTES])
{
    uint64_t words[] = {
        htole64(MAGIC),
        htole64(greeting->offer),
        htole64(greeting->challenge),
        htole64((uint64_t)greeting->from << 32 | (uint32_t)greeting->to),
    };
    words[3] = htole64(cc_siphash(token, words, sizeof words));
    memcpy(bytes, words, sizeof words);
}

bool cc_greeting_parse(const unsigned char bytes[CC_GREETING_BYTES],
                       const unsigned char token[CC_KEY_BYTES], cc_greeting_t *greeting)
{
    uint64_t words[CC_GREETING_BYTES / sizeof(uint64_t)];
    memcpy(words, bytes, sizeof words);
    greeting->offer = le64toh(words[1]);
    greeting->challenge = le64toh(words[2]);

    unsigned char expected[CC_GREETING_BYTES];
    cc_greeting_encode(greeting, token, expected);
    /* All of it, so that the time taken says nothing about the proof. */
    unsigned difference = 0;
    for (size_t i = 0; i < sizeof expected; i++)
        difference |= bytes[i] ^ expected[i];
    return difference == 0;
}

ccomm_status_t cc_greeter_say(const cc_greeter_t *greeter, const cc_greeting_t *greeting,
                              const unsigned char token[CC_KEY_BYTES])
{
    unsigned char bytes[CC_GREETING_BYTES];
    cc_greeting_encode(greeting, token, bytes);
    ssize_t sent = cc_socket_send(greeter->fd, &(struct iovec){bytes, sizeof bytes}, 1, NULL, 0);
    if (sent == (ssize_t)sizeof bytes)
        return CCOMM_OK;
    if (sent >= 0)
        errno = ENOBUFS;
    return errno == EAGAIN ? CCOMM_PENDING : CCOMM_ERR_PEER_LOST;
}

ccomm_status_t cc_greeter_hear(cc_greeter_t *greeter)
{
    ssize_t received = cc_socket_receive(greeter->fd, greeter->bytes + greeter->received,
                                         CC_GREETING_BYTES - greeter->received);
    if (received == 0)
        errno = ECONNRESET;
    if (received <= 0)
        return errno == EAGAIN ? CCOMM_PENDING : CCOMM_ERR_PEER_LOST;
    greeter->received += (size_t)received;
    return greeter->received == CC_GREETING_BYTES ? CCOMM_OK : CCOMM_PENDING;
}
