/* What the bulk tests' kernel does: it relays bytes from one ref to another through shared memory.
 */
#ifndef TESTS_PIPE_BULK_H
#define TESTS_PIPE_BULK_H

#include "support/kernel.h"

CCOMM_BEGIN_DECLS

enum {
    STAGES = 3,
    STAGE_BYTES = 4096,
};

typedef struct scratch {
    __attribute__((aligned(16))) unsigned char stages[STAGES][STAGE_BYTES + 16];
    ccomm_bulk_arrival_t arrivals[STAGES];
} scratch_t;

typedef struct relay {
    ccomm_channel_t channel;
    ccomm_ref_t source;
    ccomm_ref_t target;
    scratch_t *scratch; /* In ordinary memory. A GPU uses shared memory if it is null. */
    uint32_t bytes;
    uint32_t stage_skew;
    uint32_t room; /* For `put_kernel`: how much of the scratch it may use. */
    bool by_one_thread;
    bool null_stage;
    bool waits_first; /* For the peer's signal. */
    ccomm_status_t expect;
} relay_t;

/* Adds 1 to each byte on its way, and signals at the end. */
extern const kernel_t relay_kernel;

/* Each block puts its slice with ccomm_bulk_put(). */
extern const kernel_t put_kernel;

CCOMM_END_DECLS

#endif
