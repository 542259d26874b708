/* Forked children, and exit. The argument `fake` says that the driver is the fake one. */
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "device/fake_cuda/fake_cuda.h"
#include "device/fixture.h"

static bool driver_is_fake;
static cc_device_t *gpu;
static cc_stream_t *stream;
static cc_buffer_t *buffers[3];

static int run_in_child(void (*body)(void))
{
    fflush(NULL);
    pid_t child = fork();
    if (child == 0) {
        /* Otherwise a failed assertion would go on to the next test. */
        setenv("CMOCKA_TEST_ABORT", "1", 1);
        body();
        exit(0);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

static void open_everything(void)
{
    static char plain[100];
    gpu = open_device(CCOMM_DEVICE_CUDA, 0);
    buffers[0] = alloc_buffer(gpu, 100, CCOMM_MEMORY_DEVICE);
    buffers[1] = alloc_buffer(gpu, 100, CCOMM_MEMORY_HOST);
    buffers[2] = register_buffer(gpu, plain, sizeof plain);
    assert_ok(cc_stream_create(gpu, &stream));
    fill(buffers[0], 1);
    assert_true(holds(buffers[0], 1));
}

static void close_after_the_driver(void)
{
    if (driver_is_fake)
        fake_cuda()->shut_down = 1;
    cc_stream_destroy(stream);
    for (size_t i = 0; i < COUNT_OF(buffers); i++)
        cc_buffer_release(buffers[i]);
    cc_device_close(gpu);
    assert_int_equal(count_shared_mappings(), 0);
}

static void open_with_exit_handler(void)
{
    /* Handlers run in reverse, so this one follows any that the driver adds. */
    assert_int_equal(atexit(close_after_the_driver), 0);
    open_everything();
}

static void a_child_of_a_cpu_rank_can_use_the_gpu_and_exit_without_closing(void **state)
{
    (void)state;
    cc_device_t *cpu = open_device(CCOMM_DEVICE_CPU, 0);
    cc_buffer_t *inherited = alloc_buffer(cpu, 100, CCOMM_MEMORY_HOST);
    assert_int_equal(run_in_child(open_everything), 0);
    cc_buffer_release(inherited);
    cc_device_close(cpu);
}

static void an_exit_handler_can_close_after_the_driver_has_shut_down(void **state)
{
    (void)state;
    assert_int_equal(run_in_child(open_with_exit_handler), 0);
}

int main(int argc, char **argv)
{
    driver_is_fake = argc > 1 && strcmp(argv[1], "fake") == 0;
    if (run_in_child(require_gpu) == EXIT_SKIPPED)
        return EXIT_SKIPPED;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_child_of_a_cpu_rank_can_use_the_gpu_and_exit_without_closing),
        cmocka_unit_test(an_exit_handler_can_close_after_the_driver_has_shut_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
