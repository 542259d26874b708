#include "collectives/fused_kernel.h"

#include <ccomm/collectives/device.h>

CCOMM_INLINE void perform(kernel_self_t self, const plan_args_t *args)
{
    ccomm_status_t status = ccomm_coll_perform(self.block, &args->plan, self.block_index);
    if (!args->may_fail)
        KERNEL_CHECK(self, status, args->expected,
                     ccomm_plan_range(&args->plan, self.block_index).offset);
}
DEFINE_KERNEL(fused_kernel, perform, plan_args_t);
