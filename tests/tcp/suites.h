/* Each returns how many of its tests failed. */
#ifndef TESTS_TCP_SUITES_H
#define TESTS_TCP_SUITES_H

#include <stdbool.h>

int run_traffic_tests(void);
int run_guard_tests(void);
int run_driver_tests(bool driver_is_fake);

#endif
