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

CCOMM_INLINE void copy_share(kernel_self_t self, const share_args_t *args)
{
    ccoll_subteam_t first_member = {0, args->members, 0, 1};
    if (self.block.rank == 0)
        ccoll_copy(first_member, args->to, args->from, args->bytes);
}
DEFINE_KERNEL(share_kernel, copy_share, share_args_t);
