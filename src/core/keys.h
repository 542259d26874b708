/*
 * The table of keys, by which a port's requests name regions. A key has 16 bits of slot under 15
 * bits of generation. Slots are reused oldest first, so a stale key stays stale for millions of
 * registrations. The table is not thread-safe: the progress thread owns it.
 */
#ifndef CC_CORE_KEYS_H
#define CC_CORE_KEYS_H

#include "links/link.h"

typedef struct cc_key_slot {
    cc_region_t *region; /* Null while the slot is free. */
    uint32_t key;
    uint32_t next_free;
} cc_key_slot_t;

/* Starts zeroed. */
typedef struct cc_keys {
    cc_key_slot_t *slots;
    uint32_t count;
    uint32_t capacity;
    uint32_t free_count;
    uint32_t oldest_free;
    uint32_t newest_free;
} cc_keys_t;

enum {
    CC_KEY_SLOT_MASK = 0xffff
};

/* Sets the region's key, which is never 0. */
ccomm_status_t cc_keys_add(cc_keys_t *keys, cc_region_t *region);
void cc_keys_remove(cc_keys_t *keys, uint32_t key);
void cc_keys_free(cc_keys_t *keys);

/* Gives null for a stale key, and for any number that was never a key. */
static inline cc_region_t *cc_keys_find(const cc_keys_t *keys, uint32_t key)
{
    uint32_t index = key & CC_KEY_SLOT_MASK;
    return index < keys->count && keys->slots[index].key == key ? keys->slots[index].region : NULL;
}

#endif
