/* Host-issued operations. CCOMM_LINK and CCOMM_RANKS_PER_NODE choose the link under the ports. */
#include "host_ops/ends.h"

int main(int argc, char **argv)
{
    static const rank_test_t *const lists[] = {
        transfer_tests, refusal_tests, ending_tests,
#if TESTS_HAVE_CUDA
        stream_tests,
#endif
        NULL,
    };
    return ranks_main(argc, argv, lists);
}
