/* Failures. A first argument of --fake-driver or --hazards runs those tests instead. */
#include <string.h>

#include "failure/suites.h"

int main(int argc, char **argv)
{
    if (argc > 1 && strcmp(argv[1], "--fake-driver") == 0) {
        argv[1] = argv[0];
        return ranks_main(argc - 1, argv + 1, (const rank_test_t *[]){stuck_driver_tests, NULL});
    }
#if TESTS_HAVE_CUDA
    if (argc > 1 && strcmp(argv[1], "--hazards") == 0) {
        argv[1] = argv[0];
        return ranks_main(argc - 1, argv + 1, (const rank_test_t *[]){hazard_tests, NULL});
    }
#endif
    static const rank_test_t *const lists[] = {diagnosis_tests, injection_tests, NULL};
    return ranks_main(argc, argv, lists);
}
