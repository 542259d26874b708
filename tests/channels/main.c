/* The channel suite. With CCOMM_LINK and CCOMM_RANKS_PER_NODE set, it checks a link's conformance.
 */
#include "channels/suites.h"

int main(int argc, char **argv)
{
    static const rank_test_t *const lists[] = {
        signal_tests, copy_tests,   ordering_tests, batch_tests, packet_tests,    cursor_tests,
        wrap_tests,   memory_tests, refusal_tests,  stall_tests, departure_tests,
#if TESTS_HAVE_CUDA
        cuda_tests,
#endif
        NULL,
    };
    return ranks_main(argc, argv, lists);
}
