#include "failure/loop_kernel.h"

CCOMM_INLINE void loop(kernel_self_t self, const loop_args_t *args)
{
    ccomm_status_t status =
        ccomm_wait_until(self.block, args->channel, &args->gate->open, CCOMM_CMP_NE, 0);
    if (status == CCOMM_OK && args->bytes != 0)
        status = ccomm_put_signal(self.block, args->channel,
                                  ccomm_ref_at(args->theirs, args->bytes), args->mine, args->bytes);
    if (status == CCOMM_OK)
        status = ccomm_wait(self.block, args->channel);
    ccomm_impl_store_release(&args->gate->result, status);
}
DEFINE_KERNEL(loop_kernel, loop, loop_args_t);
