#ifndef TESTS_COLLECTIVES_FUSED_KERNEL_H
#define TESTS_COLLECTIVES_FUSED_KERNEL_H

#include <ccomm/collectives/types.h>

#include "support/kernel.h"

CCOMM_BEGIN_DECLS

typedef struct plan_args {
    ccomm_plan_t plan;
    bool may_fail;
    ccomm_status_t expected; /* Unless it may fail. */
} plan_args_t;

extern const kernel_t fused_kernel;

typedef struct share_args {
    char *to;
    const char *from;
    uint32_t bytes;
    uint32_t members;
} share_args_t;

/* Does the share of a subteam's first member in a copy. */
extern const kernel_t share_kernel;

CCOMM_END_DECLS

#endif
