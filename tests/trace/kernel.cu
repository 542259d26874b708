#include "trace/kernel.h"

CCOMM_INLINE void exchange(kernel_self_t self, const marks_args_t *args)
{
    for (uint64_t round = 0; round < args->rounds; round++) {
        ccomm_mark_begin(self.block, args->trace, "round", round);
        ccomm_status_t status = ccomm_put_signal(self.block, args->channel, args->remote,
                                                 args->local, args->local.bytes);
        KERNEL_CHECK(self, status, CCOMM_OK, round);
        KERNEL_CHECK(self, ccomm_flush(self.block, args->channel), CCOMM_OK, round);
        ccomm_mark(self.block, args->trace, "flushed", round);
        KERNEL_CHECK(self, ccomm_wait(self.block, args->channel), CCOMM_OK, round);
        kernel_delay(ROUND_NS);
        ccomm_mark_end(self.block, args->trace);
    }
}
DEFINE_KERNEL(exchange_kernel, exchange, marks_args_t);

CCOMM_INLINE void flood(kernel_self_t self, const marks_args_t *args)
{
    ccomm_trace_t trace = args->trace;
    for (uint64_t round = 0, rounds = args->rounds; round < rounds; round++)
        ccomm_mark(self.block, trace, "flood", round);
}
DEFINE_KERNEL(flood_kernel, flood, marks_args_t);

CCOMM_INLINE void odd_marks(kernel_self_t self, const marks_args_t *args)
{
    ccomm_mark(self.block, args->trace, "a \"b\"\\\n", ~(uint64_t)0);
    ccomm_mark(self.block, args->trace, "0123456789012345678901234567 is too long", 1);
    ccomm_mark(self.block, args->trace, "\xc2\xb5s, and one cut in half: 1\xc2\xb5", 2);
    ccomm_mark(self.block, args->trace, NULL, 3);
    ccomm_mark(ccomm_team_thread(), args->trace, "each", self.block.rank);
}
DEFINE_KERNEL(odd_marks_kernel, odd_marks, marks_args_t);
