#include "core/keys.h"

#include <stdlib.h>

enum {
    GENERATION_STEP = CC_KEY_SLOT_MASK + 1,
    KEY_MASK = 0x7fffffff,
    /* A slot is reused only once more than this many are free, unless the table is full. */
    RESERVED_FREE_SLOTS = 256,
};

static ccomm_status_t take_new_slot(cc_keys_t *keys, uint32_t *index)
{
    if (keys->count == CCOMM_MAX_REGIONS)
        return cc_fail(CCOMM_ERR_LIMIT,
                       "a context can have %d regions open, counting imports and two for each "
                       "channel set: close some, or register fewer and larger ones",
                       CCOMM_MAX_REGIONS);
    if (keys->count == keys->capacity) {
        uint32_t capacity = keys->capacity ? 2 * keys->capacity : 32;
        cc_key_slot_t *grown = realloc(keys->slots, capacity * sizeof *grown);
        if (!grown)
            return cc_fail_no_memory("the table of regions");
        keys->slots = grown;
        keys->capacity = capacity;
    }
    *index = keys->count++;
    keys->slots[*index].key = *index;
    return CCOMM_OK;
}

ccomm_status_t cc_keys_add(cc_keys_t *keys, cc_region_t *region)
{
    uint32_t index = keys->oldest_free;
    if (keys->free_count > (keys->count == CCOMM_MAX_REGIONS ? 0 : RESERVED_FREE_SLOTS)) {
        keys->oldest_free = keys->slots[index].next_free;
        keys->free_count--;
    } else {
        ccomm_status_t status = take_new_slot(keys, &index);
        if (status != CCOMM_OK)
            return status;
    }
    cc_key_slot_t *slot = &keys->slots[index];
    slot->key = (slot->key + GENERATION_STEP) & KEY_MASK;
    if (slot->key < GENERATION_STEP)
        slot->key += GENERATION_STEP;
    slot->region = region;
    region->key = slot->key;
    return CCOMM_OK;
}

void cc_keys_remove(cc_keys_t *keys, uint32_t key)
{
    uint32_t index = key & CC_KEY_SLOT_MASK;
    keys->slots[index].region = NULL;
    if (keys->free_count++ == 0)
        keys->oldest_free = index;
    else
        keys->slots[keys->newest_free].next_free = index;
    keys->newest_free = index;
}

void cc_keys_free(cc_keys_t *keys)
{
    free(keys->slots);
    *keys = (cc_keys_t){0};
}
