#ifndef TESTS_FAILURE_LOOP_KERNEL_H
#define TESTS_FAILURE_LOOP_KERNEL_H

#include "support/kernel.h"

CCOMM_BEGIN_DECLS

/* In host memory. */
typedef struct gate {
    uint64_t open;
    uint64_t result; /* The kernel's status. */
} gate_t;

typedef struct loop_args {
    ccomm_channel_t channel;
    ccomm_ref_t mine;
    ccomm_ref_t theirs;
    uint64_t bytes; /* With 0 it only waits. */
    gate_t *gate;
} loop_args_t;

/* Once the gate is open, puts and signals, and then waits for a signal. */
extern const kernel_t loop_kernel;

/* In a module of its own, which nothing else loads. Only where there is nvcc. */
const void *cold_kernel(void);

CCOMM_END_DECLS

#endif
