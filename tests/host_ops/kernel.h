/* A user's kernel for the host's operations to meet. */
#ifndef TESTS_HOST_OPS_KERNEL_H
#define TESTS_HOST_OPS_KERNEL_H

#include "support/kernel.h"

CCOMM_BEGIN_DECLS

typedef struct echo_args {
    ccomm_channel_t channel;
    uint32_t rounds;
    ccomm_status_t expected; /* Of each wait. */
    bool only_signals;       /* It flushes and pauses in place of each wait. */
} echo_args_t;

/* Answers each signal with one. */
extern const kernel_t echo_kernel;

CCOMM_END_DECLS

#endif
