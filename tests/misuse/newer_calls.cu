#include <ccomm/types.h>

enum {
    LIBRARY_LAYOUT_VERSION = CCOMM_LAYOUT_VERSION
};
#undef CCOMM_LAYOUT_VERSION
#define CCOMM_LAYOUT_VERSION (LIBRARY_LAYOUT_VERSION + 1)

#include "misuse/call_body.h"

DEFINE_KERNEL(newer_call_kernel, check_call, call_args_t);
