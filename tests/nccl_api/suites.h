#ifndef TESTS_NCCL_API_SUITES_H
#define TESTS_NCCL_API_SUITES_H

#include <stdlib.h>

#include "nccl/member.h"

extern const rank_test_t setting_tests[], call_tests[], one_sided_tests[], window_tests[];

/* Keeps the machine's and the user's nccl.conf away, also where CTest does not run the program. */
static inline void hide_nccl_files(void)
{
    setenv("NCCL_CONF_FILE", "/dev/null", 1);
    setenv("CCOMM_NCCL_SYSTEM_CONF", "/dev/null", 1);
}

#endif
