#ifndef TESTS_FAILURE_SUITES_H
#define TESTS_FAILURE_SUITES_H

#include "support/ranks.h"

extern const rank_test_t diagnosis_tests[];
extern const rank_test_t hazard_tests[];
extern const rank_test_t injection_tests[];
extern const rank_test_t stuck_driver_tests[];

#endif
