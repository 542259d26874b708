/*
 * Tests the link without a context, on one thread. The argument is cpu or gpu, or with the fake
 * driver fake or late.
 */
#include <stdio.h>

#include "tcp/late_streams.h"
#include "tcp/pair.h"
#include "tcp/suites.h"

int main(int argc, char **argv)
{
    const char *mode = argc > 1 ? argv[1] : "cpu";
    if (strcmp(mode, "late") == 0)
        make_streams_late();
    if (strcmp(mode, "cpu") != 0) {
        int count = 0;
        if (ccomm_device_count(CCOMM_DEVICE_CUDA, &count) != CCOMM_OK || count == 0) {
            printf("skipped, because there is no GPU: %s\n", ccomm_last_error());
            return EXIT_SKIPPED;
        }
        device_kind = CCOMM_DEVICE_CUDA;
    }
    int failed = run_traffic_tests();
    failed += run_guard_tests();
    failed += run_driver_tests(strcmp(mode, "fake") == 0);
    return failed != 0;
}
