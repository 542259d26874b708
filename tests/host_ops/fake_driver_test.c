/* Against the fake driver, whose kernels never run: a GPU that is stuck, or that lacks their code.
 */
#include <ccomm/ccomm.h>
#include <unistd.h>

#include "device/device.h"
#include "device/fake_cuda/fake_cuda.h"
#include "support/test.h"

enum {
    SECONDS_UNTIL_HUNG = 60
};

static atomic_int threads_bound;
static atomic_bool binding_fails;
static atomic_bool launches_block;

/* The linker puts these between the library and its back end. */
/* NOLINTBEGIN(bugprone-reserved-identifier) */
__typeof__(cc_device_bind_thread) __real_cc_device_bind_thread, __wrap_cc_device_bind_thread;
__typeof__(cc_kernel_launch) __real_cc_kernel_launch, __wrap_cc_kernel_launch;

ccomm_status_t __wrap_cc_device_bind_thread(cc_device_t *device)
{
    if (binding_fails)
        fake_cuda()->fail_after = 1;
    ccomm_status_t status = __real_cc_device_bind_thread(device);
    threads_bound++;
    return status;
}

ccomm_status_t __wrap_cc_kernel_launch(cc_device_t *device, cc_kernel_t *kernel, unsigned blocks,
                                       unsigned threads, const void *parameter, void *stream)
{
    while (launches_block)
        usleep(1000);
    return __real_cc_kernel_launch(device, kernel, blocks, threads, parameter, stream);
}
/* NOLINTEND(bugprone-reserved-identifier) */

typedef struct lone_rank {
    ccomm_context_t *context;
    ccomm_comm_t *comm;
    ccomm_channel_set_t *set;
} lone_rank_t;

static lone_rank_t open_rank(int gpu)
{
    lone_rank_t rank;
    int bound_before = threads_bound;
    ccomm_context_config_t context_config = CCOMM_CONTEXT_CONFIG_INIT;
    context_config.device_kind = CCOMM_DEVICE_CUDA;
    context_config.device_index = gpu;
    assert_ok(ccomm_context_create(&context_config, &rank.context));
    ccomm_id_t id;
    assert_ok(ccomm_id_create(&id));
    ccomm_comm_config_t config = CCOMM_COMM_CONFIG_INIT;
    config.size = 1;
    config.id = &id;
    config.timeout_ns = CCOMM_NEVER;
    assert_ok(ccomm_comm_create(rank.context, &config, &rank.comm));
    ccomm_setup_t *setup;
    assert_ok(ccomm_setup_begin(rank.comm, 0, &setup));
    assert_ok(ccomm_setup_memory_channels(setup, 0, 2, &rank.set));
    assert_ok(ccomm_setup_finish(setup));
    /* The proxy calls the driver as it starts, and would take a failure meant for another call. */
    while (threads_bound == bound_before)
        usleep(100);
    return rank;
}

static void need_kernels(void)
{
    if (!HAVE_KERNELS) {
        print_message("skipped, because the library was built without nvcc\n");
        skip();
    }
}

static void kernels_that_do_not_suit_the_gpu_fail_only_these_calls(void **state)
{
    (void)state;
    const char *remedy = HAVE_KERNELS ? "CMAKE_CUDA_ARCHITECTURES" : "without nvcc";
    fake_cuda()->foreign_kernels = 1;
    lone_rank_t rank = open_rank(0);
    fake_cuda()->foreign_kernels = 0;
    assert_fails(ccomm_host_signal(rank.set, 0, NULL), CCOMM_ERR_UNSUPPORTED, remedy);
    assert_fails(ccomm_stream_signal(rank.set, 0, NULL), CCOMM_ERR_UNSUPPORTED, remedy);
    assert_ok(ccomm_context_destroy(rank.context));
    assert_int_equal(fake_cuda()->live_objects, 0);
}

static void each_gpu_has_its_kernels_before_the_first_call(void **state)
{
    (void)state;
    need_kernels();
    lone_rank_t ranks[] = {open_rank(0), open_rank(1)};
    fake_cuda()->blocking_calls = fake_cuda()->launches = 0;
    for (size_t i = 0; i < COUNT_OF(ranks); i++)
        assert_ok(ccomm_stream_signal(ranks[i].set, 0, NULL));
    assert_int_equal(fake_cuda()->launches, 2);
    assert_int_equal(fake_cuda()->blocking_calls, 0);
    assert_int_equal(fake_cuda()->libraries, 1);
    for (size_t i = 0; i < COUNT_OF(ranks); i++)
        assert_ok(ccomm_context_destroy(ranks[i].context));
    assert_int_equal(fake_cuda()->capture_breakers, 0);
    assert_int_equal(fake_cuda()->live_objects, 0);
}

static void a_gpu_that_runs_nothing_meets_the_deadline_and_the_close(void **state)
{
    (void)state;
    need_kernels();
    lone_rank_t rank = open_rank(0);
    ccomm_ticket_t ticket;
    fake_cuda()->stall = 1;
    assert_ok(ccomm_host_signal(rank.set, 0, &ticket));
    assert_ok(ccomm_comm_set_timeout(rank.comm, 1000000));
    assert_fails(ccomm_ticket_wait(ticket), CCOMM_ERR_TIMEOUT, "the GPU did not run");
    assert_fails(ccomm_host_signal(rank.set, 0, NULL), CCOMM_ERR_TIMEOUT, "the GPU did not run");

    assert_ok(ccomm_comm_set_timeout(rank.comm, CCOMM_NEVER));
    assert_ok(ccomm_host_signal(rank.set, 1, NULL));
    assert_fails(ccomm_channel_set_close(rank.set), CCOMM_ERR_TIMEOUT, "had not finished");
    fake_cuda()->stall = 0;
    assert_ok(ccomm_context_destroy(rank.context));
    assert_int_equal(fake_cuda()->live_objects, 0);
}

static void closing_a_region_reports_abandoned_work_but_not_a_streams(void **state)
{
    (void)state;
    need_kernels();
    lone_rank_t rank = open_rank(0);
    ccomm_memory_t *regions[2];
    for (size_t i = 0; i < COUNT_OF(regions); i++)
        assert_ok(ccomm_memory_alloc(rank.context, 16, CCOMM_MEMORY_DEVICE, &regions[i]));
    const ccomm_page_t page = {8, 0, 8};
    assert_ok(ccomm_stream_put(rank.set, 0, regions[0], regions[0], &page, 1, NULL));
    assert_ok(ccomm_memory_close(regions[0]));

    fake_cuda()->stall = 1;
    assert_ok(ccomm_host_put(rank.set, 0, regions[1], regions[1], &page, 1, NULL));
    assert_fails(ccomm_memory_close(regions[1]), CCOMM_ERR_TIMEOUT, "has not finished");
    fake_cuda()->stall = 0;
    assert_ok(ccomm_context_destroy(rank.context));
    assert_int_equal(fake_cuda()->live_objects, 0);
}

static void each_driver_failure_of_a_first_call_ends_in_a_status(void **state)
{
    (void)state;
    need_kernels();
    for (int call = 1; call <= 8; call++) {
        lone_rank_t rank = open_rank(0);
        ccomm_ticket_t ticket;
        fake_cuda()->stall = 1;
        fake_cuda()->fail_after = call;
        ccomm_status_t status = ccomm_host_signal(rank.set, 0, &ticket);
        if (status == CCOMM_OK)
            status = ccomm_ticket_wait(ticket);
        assert_true(status != CCOMM_OK);
        assert_non_null(strstr(ccomm_last_error(), "CUDA_ERROR_"));
        fake_cuda()->stall = 0;
        assert_ok(ccomm_context_destroy(rank.context));
        assert_int_equal(fake_cuda()->live_objects, 0);
    }
}

static void a_stream_that_ends_with_no_result_fails_the_ticket(void **state)
{
    (void)state;
    need_kernels();
    lone_rank_t rank = open_rank(0);
    ccomm_ticket_t ticket;
    assert_ok(ccomm_host_signal(rank.set, 0, &ticket));
    assert_fails(ccomm_ticket_wait(ticket), CCOMM_ERR_DEVICE, "left no result");
    assert_ok(ccomm_context_destroy(rank.context));
}

static void a_thread_that_cannot_use_the_gpu_says_why(void **state)
{
    (void)state;
    need_kernels();
    lone_rank_t rank = open_rank(0);
    ccomm_ticket_t ticket;
    binding_fails = true;
    assert_ok(ccomm_host_signal(rank.set, 0, &ticket));
    assert_fails(ccomm_ticket_wait(ticket), CCOMM_ERR_NO_MEMORY, "cannot make GPU 0 current");
    binding_fails = false;
    assert_ok(ccomm_context_destroy(rank.context));
}

static void a_blocked_launch_meets_the_deadline_and_the_abort(void **state)
{
    (void)state;
    need_kernels();
    lone_rank_t rank = open_rank(0);
    ccomm_ticket_t tickets[2];
    launches_block = true;
    for (int i = 0; i < 2; i++)
        assert_ok(ccomm_host_signal(rank.set, i, &tickets[i]));
    assert_ok(ccomm_comm_set_timeout(rank.comm, 1000000));
    assert_fails(ccomm_ticket_wait(tickets[0]), CCOMM_ERR_TIMEOUT, "has blocked the launch");
    assert_fails(ccomm_host_signal(rank.set, 0, NULL), CCOMM_ERR_TIMEOUT, "has blocked the launch");
    assert_ok(ccomm_comm_set_timeout(rank.comm, CCOMM_NEVER));
    assert_ok(ccomm_comm_abort(rank.comm));
    assert_fails(ccomm_ticket_wait(tickets[1]), CCOMM_ERR_ABORTED, "aborted");

    /* The result stays the same once the thread goes on. */
    fake_cuda()->launches = 0;
    launches_block = false;
    while (fake_cuda()->launches < 2)
        usleep(100);
    assert_fails(ccomm_ticket_test(tickets[0]), CCOMM_ERR_TIMEOUT, "has blocked the launch");
    assert_ok(ccomm_context_destroy(rank.context));
    assert_int_equal(fake_cuda()->live_objects, 0);
}

int main(void)
{
    alarm(SECONDS_UNTIL_HUNG);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(kernels_that_do_not_suit_the_gpu_fail_only_these_calls),
        cmocka_unit_test(each_gpu_has_its_kernels_before_the_first_call),
        cmocka_unit_test(a_gpu_that_runs_nothing_meets_the_deadline_and_the_close),
        cmocka_unit_test(closing_a_region_reports_abandoned_work_but_not_a_streams),
        cmocka_unit_test(each_driver_failure_of_a_first_call_ends_in_a_status),
        cmocka_unit_test(a_stream_that_ends_with_no_result_fails_the_ticket),
        cmocka_unit_test(a_thread_that_cannot_use_the_gpu_says_why),
        cmocka_unit_test(a_blocked_launch_meets_the_deadline_and_the_abort),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
