/* What the link asks of the GPU's driver. */
#include "base/clock.h"
#include "device/fake_cuda/fake_cuda.h"
#include "tcp/pair.h"
#include "tcp/suites.h"

static bool is_fake;

static void require_fake_driver(void)
{
    if (is_fake)
        return;
    print_message("skipped, because it needs the fake driver, at its usual pace\n");
    skip();
}

static int driver_calls(void)
{
    fake_cuda_t *fake = fake_cuda();
    return atomic_exchange(&fake->copies, 0) + atomic_exchange(&fake->row_copies, 0) +
           atomic_exchange(&fake->stores, 0);
}

static void driver_is_called_only_for_gpu_memory_and_seldom(void **state)
{
    (void)state;
    require_fake_driver();
    connect_on_loopback();
    driver_calls();
    for (cc_operation_t operation = CC_PUT; operation <= CC_VALUE; operation++)
        carry(ends[0].queue,
              plan(0, operation, HOST, HOST, 0, operation == CC_VALUE ? 8 : 1 << 20));
    assert_int_equal(driver_calls(), 0);

    /* One copy and one store at each end. */
    cc_transfer_t transfers[25];
    for (size_t i = 1; i < COUNT_OF(transfers); i++)
        transfers[i - 1] = plan(0, CC_PUT, GPU, GPU, i * 4096, 1024);
    transfers[COUNT_OF(transfers) - 1] = plan(0, CC_VALUE, GPU, GPU, 0, 8);
    post(ends[0].queue, transfers, COUNT_OF(transfers));
    UNTIL(memcmp(ends[1].mine[GPU].address, expected[1][GPU], 8) == 0);
    assert_int_equal(driver_calls(), 4);
    check_all_memory();
}

static void silent_standby_takes_nothing_from_the_driver(void **state)
{
    (void)state;
    require_fake_driver();
    int before = fake_cuda()->live_objects;
    connect_at(NULL);
    close_end(&ends[1]);
    cc_sleep(2 * CC_MILLISECOND);
    step_before(soon());
    assert_int_equal(fake_cuda()->live_objects, before);
}

static void stream_that_never_reports_being_idle_delays_nothing(void **state)
{
    (void)state;
    require_fake_driver();
    connect_on_loopback();
    fake_cuda()->stall = 1;
    carry(ends[0].queue, plan(0, CC_PUT, GPU, GPU, 0, REGION_BYTES / 2));
    carry(ends[0].queue, plan(0, CC_GET, GPU, GPU, REGION_BYTES / 2, REGION_BYTES / 2));
    fake_cuda()->stall = 0;
    check_all_memory();
}

static void failed_copy_fails_the_queue_and_holds_back_its_signal(void **state)
{
    (void)state;
    require_fake_driver();
    connect_on_loopback();
    cc_transfer_t transfers[] = {{&ends[0].theirs[HOST], &ends[0].mine[GPU], 8, {0}, 64, CC_PUT},
                                 {&ends[0].theirs[HOST], NULL, 0, {1}, 8, CC_VALUE}};
    fake_cuda()->fail_after = 1;
    post(ends[0].queue, transfers, COUNT_OF(transfers));
    assert_fails(flush(ends[0].queue), CCOMM_ERR_NO_MEMORY, "cannot copy");
    check_all_memory();
}

int run_driver_tests(bool driver_is_fake)
{
    is_fake = driver_is_fake;
    const struct CMUnitTest tests[] = {
        TEST(driver_is_called_only_for_gpu_memory_and_seldom),
        TEST(silent_standby_takes_nothing_from_the_driver),
        TEST(stream_that_never_reports_being_idle_delays_nothing),
        TEST(failed_copy_fails_the_queue_and_holds_back_its_signal),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
