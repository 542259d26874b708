#ifndef TESTS_HIP_LOCKSTEP_H
#define TESTS_HIP_LOCKSTEP_H

#include "support/ranks.h"

extern const rank_test_t lockstep_tests[];

#endif
