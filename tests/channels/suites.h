#ifndef TESTS_CHANNELS_SUITES_H
#define TESTS_CHANNELS_SUITES_H

#include "support/ranks.h"

extern const rank_test_t batch_tests[];
extern const rank_test_t copy_tests[];
extern const rank_test_t cuda_tests[];
extern const rank_test_t cursor_tests[];
extern const rank_test_t departure_tests[];
extern const rank_test_t memory_tests[];
extern const rank_test_t ordering_tests[];
extern const rank_test_t packet_tests[];
extern const rank_test_t refusal_tests[];
extern const rank_test_t signal_tests[];
extern const rank_test_t stall_tests[];
extern const rank_test_t wrap_tests[];

#endif
