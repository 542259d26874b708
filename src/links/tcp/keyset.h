/* A sorted set of 32-bit numbers. It starts zeroed. */
#ifndef CC_LINKS_TCP_KEYSET_H
#define CC_LINKS_TCP_KEYSET_H

#include <ccomm/types.h>

typedef struct cc_keyset {
    uint32_t *keys;
    size_t count;
    size_t capacity;
} cc_keyset_t;

/* False if memory ran out. */
bool cc_keyset_add(cc_keyset_t *set, uint32_t key);
void cc_keyset_remove(cc_keyset_t *set, uint32_t key);
bool cc_keyset_has(const cc_keyset_t *set, uint32_t key);
void cc_keyset_free(cc_keyset_t *set);

#endif
