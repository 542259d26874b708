/* Pinning of host memory for a back end's GPUs. pin.c keeps track of what is pinned. */
#ifndef CC_DEVICE_PIN_H
#define CC_DEVICE_PIN_H

#include "device/backend.h"

/* What a back end needs to end a pin, which can outlive the device that began it. */
typedef struct cc_pin_owner {
    int gpu;
    void *context;
} cc_pin_owner_t;

/* A back end's pinned ranges, and its driver's calls. All but end() run with a device entered. */
typedef struct cc_pins {
    cc_list_t spans;
    ccomm_status_t (*begin)(cc_device_t *device, void *start, size_t bytes, cc_pin_owner_t *owner);
    void (*end)(void *start, cc_pin_owner_t owner);

    /* Counts the bytes from `address` to the end of the pin that contains it, or gives 0. */
    ccomm_status_t (*measure)(void *address, size_t *room);

    /* Gives the entered GPU's address for a pinned one. */
    ccomm_status_t (*translate)(void *address, uintptr_t *mapped);
} cc_pins_t;

#define cc_fail_partly_pinned(start, bytes)                                                  \
    cc_fail(CCOMM_ERR_INVALID,                                                               \
            "part of the %zu bytes at %p is already pinned; pin all of them or none", bytes, \
            start)

/* Pins the view's host memory unless the application has, and sets its address. */
ccomm_status_t cc_pin(cc_pins_t *pins, cc_view_t *view);

/* Undoes cc_pin(), and needs no device entered. Ending a pin waits for the GPU's queued kernels. */
void cc_unpin(cc_pins_t *pins, cc_view_t *view);

/*
 * Gives how many of a copy's `bytes` can be moved before its source or its target reaches the end
 * of one of the library's pins. The addresses are the device's.
 */
size_t cc_bytes_within_pins(cc_pins_t *pins, const void *to, const void *from, size_t bytes);

#endif
