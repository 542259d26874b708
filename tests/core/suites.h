#ifndef TESTS_CORE_SUITES_H
#define TESTS_CORE_SUITES_H

#include "support/ranks.h"

extern const rank_test_t active_message_tests[];
extern const rank_test_t argument_tests[];
extern const rank_test_t fake_driver_tests[];
extern const rank_test_t handle_tests[];
extern const rank_test_t lifetime_tests[];
extern const rank_test_t rendezvous_tests[];
extern const rank_test_t memory_tests[];
extern const rank_test_t setting_tests[];
extern const rank_test_t setup_tests[];

#endif
