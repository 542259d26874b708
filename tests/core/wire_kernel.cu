#include "core/wire_kernel.h"

CCOMM_INLINE void trade(kernel_self_t self, const trade_args_t *args)
{
    for (uint32_t i = 0; i < args->count; i++) {
        ccomm_ref_t inbox = ccomm_ref_at(args->theirs[i], WIRE_BYTES);
        ccomm_status_t status =
            ccomm_put_signal(self.block, args->channels[i], inbox, args->mine[i], WIRE_BYTES);
        KERNEL_CHECK(self, status, CCOMM_OK, i);
    }
    for (uint32_t i = 0; i < args->count; i++) {
        KERNEL_CHECK(self, ccomm_flush(self.block, args->channels[i]), CCOMM_OK, i);
        KERNEL_CHECK(self, ccomm_wait(self.block, args->channels[i]), CCOMM_OK, i);
    }
}
DEFINE_KERNEL(trade_kernel, trade, trade_args_t);
