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

CCOMM_END_DECLS

#endif
