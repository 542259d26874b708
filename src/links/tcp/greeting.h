/*
 * The first bytes each way on a TCP socket. The caller names the listener's offer by its random
 * number, and adds one of its own. Each then proves the job's token over both, and over the ranks.
 */
#ifndef CC_LINKS_TCP_GREETING_H
#define CC_LINKS_TCP_GREETING_H

#include "base/random.h"

enum {
    CC_GREETING_BYTES = 32
};

typedef struct cc_greeting {
    uint64_t offer;
    uint64_t challenge;
    int from;
    int to;
} cc_greeting_t;

/* A socket, and what has come of the other end's greeting. */
typedef struct cc_greeter {
    int fd;
    size_t received;
    unsigned char bytes[CC_GREETING_BYTES];
} cc_greeter_t;

void cc_greeting_encode(const cc_greeting_t *greeting, const unsigned char token[CC_KEY_BYTES],
                        unsigned char bytes[CC_GREETING_BYTES]);

/* Fills in the two numbers, and tells whether the bytes prove the token for these ranks. */
bool cc_greeting_parse(const unsigned char bytes[CC_GREETING_BYTES],
                       const unsigned char token[CC_KEY_BYTES], cc_greeting_t *greeting);

/* Both return CCOMM_PENDING, or CCOMM_ERR_PEER_LOST with errno set, until they are done. */
ccomm_status_t cc_greeter_say(const cc_greeter_t *greeter, const cc_greeting_t *greeting,
                              const unsigned char token[CC_KEY_BYTES]);
ccomm_status_t cc_greeter_hear(cc_greeter_t *greeter);

#endif
