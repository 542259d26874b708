/* The host API. With --fake-driver as its first argument, it runs the tests that need that. */
#include <string.h>

#include "core/suites.h"

int main(int argc, char **argv)
{
    if (argc > 1 && strcmp(argv[1], "--fake-driver") == 0) {
        argv[1] = argv[0];
        return ranks_main(argc - 1, argv + 1, (const rank_test_t *[]){fake_driver_tests, NULL});
    }
    static const rank_test_t *const lists[] = {
        handle_tests,     argument_tests,       setting_tests,
        rendezvous_tests, memory_tests,         setup_tests,
        lifetime_tests,   active_message_tests, NULL,
    };
    return ranks_main(argc, argv, lists);
}
