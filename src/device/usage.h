/*
 * The one answer to "may the device still touch this memory?".
 *
 * Closing an object never waits for the GPU, because a kernel that spins on a channel could hold it
 * up for ever. So each function that frees memory takes a cc_usage_t, and each that stops waiting
 * for work returns one. Usages combine with `|`, and an object that learns of one while it is open
 * keeps it in a field named `usage`.
 *
 * Idle memory may be freed or reused at once. Memory that a GPU may still touch stays mapped and is
 * not reused until a trim has waited for the whole GPU. cc_buffer_retire() has the exceptions.
 */
#ifndef CC_DEVICE_USAGE_H
#define CC_DEVICE_USAGE_H

#include "device/device.h"

typedef unsigned cc_usage_t;

enum {
    CC_IDLE = 0,

    /*
     * Kernels that name the memory may be queued, or may be replayed by a graph. They are the
     * user's, if the owner is being destroyed, or those that a host-issued operation launched.
     */
    CC_KERNELS_PENDING = 1 << 0,

    /*
     * The library stopped waiting for a copy or a write, which may still land. No stream of the
     * user's orders it, so ccomm_memory_close() has to tell the user.
     */
    CC_TRANSFERS_PENDING = 1 << 1,
};

/* Releases the buffer if it is idle, and otherwise retires it. Ignores null. */
void cc_buffer_end(cc_buffer_t *buffer, cc_usage_t usage);

#endif
