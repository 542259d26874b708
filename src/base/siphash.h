#ifndef CC_BASE_SIPHASH_H
#define CC_BASE_SIPHASH_H

#include <ccomm/types.h>

enum {
    CC_KEY_BYTES = 16
};

/* SipHash-2-4: shows that the sender knows `key`, without revealing it. */
uint64_t cc_siphash(const unsigned char key[CC_KEY_BYTES], const void *data, size_t bytes);

#endif
