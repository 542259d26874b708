/* The consumer's side of a port's request ring. <ccomm/device/impl/layout.h> has the format. */
#ifndef CC_CHANNELS_RING_H
#define CC_CHANNELS_RING_H

#include <ccomm/device/impl/layout.h>

static inline size_t cc_fifo_bytes(uint32_t depth)
{
    return depth * sizeof(ccomm_impl_request_t);
}

/* Turns zeroed memory into an empty ring whose first request will have the position `start`. */
static inline void cc_fifo_init(uint64_t *fifo, uint32_t depth, uint64_t start)
{
    for (uint64_t position = start; position != start + depth; position++)
        for (size_t word = 0; word < CCOMM_IMPL_REQUEST_WORDS; word++)
            if (!CCOMM_IMPL_LAP(position, depth))
                fifo[(position & (depth - 1)) * CCOMM_IMPL_REQUEST_WORDS + word] =
                    CCOMM_IMPL_LAP_BIT;
}

/* Returns false unless every word of the request at `position` has arrived. */
static inline bool cc_fifo_read(const uint64_t *fifo, uint32_t depth, uint64_t position,
                                ccomm_impl_request_t *request)
{
    const uint64_t *slot = fifo + (position & (depth - 1)) * CCOMM_IMPL_REQUEST_WORDS;
    uint64_t lap = CCOMM_IMPL_LAP(position, depth);
    /* Acquire: pairs with the producer's release, which covers the data that the request names. */
    request->keys = __atomic_load_n(&slot[3], __ATOMIC_ACQUIRE) ^ lap;
    if (request->keys & CCOMM_IMPL_LAP_BIT) {
        /* The look for a second request would otherwise miss the cache, and delay the first. */
        __builtin_prefetch(fifo + ((position + 1) & (depth - 1)) * CCOMM_IMPL_REQUEST_WORDS);
        return false;
    }
    request->local = __atomic_load_n(&slot[2], __ATOMIC_ACQUIRE) ^ lap;
    request->remote = __atomic_load_n(&slot[1], __ATOMIC_ACQUIRE) ^ lap;
    request->command = __atomic_load_n(&slot[0], __ATOMIC_ACQUIRE) ^ lap;
    return !((request->local | request->remote | request->command) & CCOMM_IMPL_LAP_BIT);
}

#endif
