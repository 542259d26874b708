/*
 * Notices streams that the driver holds up, by blocking a call or by not running what was queued.
 * The cause lies in the process, such as a cudaFree() behind a waiting kernel, and the rank whose
 * wait then times out need not be the stream's. So the record is the process's.
 */
#ifndef CC_DEVICE_STALL_H
#define CC_DEVICE_STALL_H

#include <ccomm/types.h>

#include <stdatomic.h>

#include "base/list.h"

/* One stream's. One thread at a time may call on the stream. */
typedef struct cc_stall_meter {
    cc_list_t node;
    atomic_uint_least64_t entered; /* When the running call began, or 0. */
    uint64_t from;                 /* The latest stall, which may still grow. */
    uint64_t until;
    atomic_uint_least64_t worst_length; /* Of the recent ones. */
    atomic_uint_least64_t worst_until;
} cc_stall_meter_t;

void cc_stall_meter_start(cc_stall_meter_t *meter);
void cc_stall_meter_stop(cc_stall_meter_t *meter);

/* Around a driver call. Leaving passes its status on; CCOMM_PENDING means that work is overdue. */
void cc_stall_enter(cc_stall_meter_t *meter);
ccomm_status_t cc_stall_leave(cc_stall_meter_t *meter, ccomm_status_t status);

/* The longest stall of any stream that is going on, or ended lately and after the time `since`. */
uint64_t cc_longest_stall(uint64_t since);

#endif
