#include "host_ops/kernel.h"

CCOMM_INLINE void echo(kernel_self_t self, const echo_args_t *args)
{
    for (uint32_t round = 0; round < args->rounds; round++) {
        if (args->only_signals) {
            KERNEL_CHECK(self, ccomm_flush(self.block, args->channel), args->expected, round);
            kernel_delay(round % 16 * 1000);
        } else {
            KERNEL_CHECK(self, ccomm_wait(self.block, args->channel), args->expected, round);
        }
        KERNEL_CHECK(self, ccomm_signal(self.block, args->channel), args->expected, round);
    }
    KERNEL_CHECK(self, ccomm_flush(self.block, args->channel), args->expected, 0);
}

DEFINE_KERNEL(echo_kernel, echo, echo_args_t);
