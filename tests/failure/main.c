/* Failures. With --fake-driver as its first argument, it runs the tests that need that. */
#include <string.h>

#include "failure/suites.h"

int main(int argc, char **argv)
{
    if (argc > 1 && strcmp(argv[1], "--fake-driver") == 0) {
        argv[1] = argv[0];
        return ranks_main(argc - 1, argv + 1, (const rank_test_t *[]){stuck_driver_tests, NULL});
    }
    static const rank_test_t *const lists[] = {
        diagnosis_tests,
        injection_tests,
#if TESTS_HAVE_CUDA
        hazard_tests,
#endif
        NULL,
    };
    return ranks_main(argc, argv, lists);
}
