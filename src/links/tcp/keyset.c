#include "links/tcp/keyset.h"

#include <stdlib.h>
#include <string.h>

/* Tells whether the key is there, and where it belongs. */
static bool find(const cc_keyset_t *set, uint32_t key, size_t *place)
{
    size_t low = 0;
    for (size_t high = set->count; low < high;) {
        size_t middle = (low + high) / 2;
        if (set->keys[middle] < key)
            low = middle + 1;
        else
            high = middle;
    }
    *place = low;
    return low < set->count && set->keys[low] == key;
}

bool cc_keyset_add(cc_keyset_t *set, uint32_t key)
{
    size_t place;
    if (find(set, key, &place))
        return true;
    if (set->count == set->capacity) {
        size_t capacity = 2 * set->capacity + 8;
        uint32_t *grown = realloc(set->keys, capacity * sizeof *grown);
        if (!grown)
            return false;
        set->keys = grown;
        set->capacity = capacity;
    }
    memmove(set->keys + place + 1, set->keys + place, (set->count++ - place) * sizeof key);
    set->keys[place] = key;
    return true;
}

void cc_keyset_remove(cc_keyset_t *set, uint32_t key)
{
    size_t place;
    if (find(set, key, &place))
        memmove(set->keys + place, set->keys + place + 1, (--set->count - place) * sizeof key);
}

bool cc_keyset_has(const cc_keyset_t *set, uint32_t key)
{
    size_t place;
    return find(set, key, &place);
}

void cc_keyset_free(cc_keyset_t *set)
{
    free(set->keys);
    *set = (cc_keyset_t){0};
}
