#include "misuse/call_body.h"

DEFINE_KERNEL(call_kernel, check_call, call_args_t);
