#include "pipe/ends.h"

int main(int argc, char **argv)
{
    static const rank_test_t *const lists[] = {stream_tests, failure_tests, cursor_tests,
                                               bulk_tests, NULL};
    return ranks_main(argc, argv, lists);
}
