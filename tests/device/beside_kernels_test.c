/* The library beside an application that runs kernels and captures graphs, on a real GPU. */
#include <pthread.h>

#include "base/clock.h"
#include "device/application.h"
#include "device/kernels.h"
#include "device/peer.h"

static cc_device_t *gpu;

static void use_memory(cc_device_t *device)
{
    cc_buffer_t *on_gpu = alloc_buffer(device, 3 * MIB, CCOMM_MEMORY_DEVICE);
    cc_buffer_t *on_host = alloc_buffer(device, 3 * MIB, CCOMM_MEMORY_HOST);
    assert_true(holds(on_gpu, 0));
    fill(on_gpu, 1);
    copy_by_stream(on_host, on_gpu);
    assert_true(holds(on_host, 1));
    cc_buffer_retire(import_here(device, on_host));
    cc_buffer_release(on_host);
    cc_buffer_release(on_gpu);
}

static void nothing_but_a_trim_waits_for_a_kernel_that_fills_the_gpu(void **state)
{
    (void)state;
    peer_t peer = peer_start(CCOMM_DEVICE_CUDA, 0);
    cc_writer_t offer = peer_alloc(&peer, 100, CCOMM_MEMORY_DEVICE, 2);
    cc_buffer_t *word = alloc_buffer(gpu, sizeof(uint64_t), CCOMM_MEMORY_DEVICE);
    assert_true(spin_start(5 * CC_SECOND, (void *)word->address));

    use_memory(gpu);
    cc_reader_t reader = cc_reader_of(&offer);
    cc_buffer_t *imported;
    assert_ok(cc_buffer_import(gpu, &reader, &imported));
    assert_true(holds(imported, 2));
    cc_buffer_release(imported);
    cc_buffer_retire(word);

    assert_true(spin_is_running());
    assert_true(spin_stop());
    cc_writer_free(&offer);
    peer_stop(&peer);
}

static void a_trim_waits_for_the_kernel_that_uses_retired_memory(void **state)
{
    (void)state;
    cc_device_trim(gpu);
    cc_buffer_t *word = alloc_buffer(gpu, sizeof(uint64_t), CCOMM_MEMORY_DEVICE);
    assert_true(spin_start(200 * CC_MILLISECOND, (void *)word->address));
    cc_buffer_retire(word);
    cc_device_trim(gpu);
    assert_false(spin_is_running());
    assert_true(spin_stop());
}

static void *capture_between_barriers(void *barrier)
{
    bool began = capture_begin();
    pthread_barrier_wait(barrier);
    pthread_barrier_wait(barrier);
    return began && capture_end() ? barrier : NULL;
}

static void live_a_whole_life(void)
{
    static char plain[100];
    cc_device_t *device = open_device(CCOMM_DEVICE_CUDA, 0);
    use_memory(device);
    cc_buffer_release(register_buffer(device, plain, sizeof plain));
    cc_device_close(device);
}

static void a_capture_survives_in_this_thread_or_another(void **state)
{
    (void)state;
    assert_true(capture_begin());
    live_a_whole_life();
    assert_true(capture_end());

    static pthread_barrier_t barrier;
    pthread_t thread;
    void *survived;
    pthread_barrier_init(&barrier, NULL, 2);
    assert_int_equal(pthread_create(&thread, NULL, capture_between_barriers, &barrier), 0);
    pthread_barrier_wait(&barrier);
    live_a_whole_life();
    pthread_barrier_wait(&barrier);
    pthread_join(thread, &survived);
    pthread_barrier_destroy(&barrier);
    assert_non_null(survived);
}

static void a_cpu_refuses_to_register_gpu_memory(void **state)
{
    (void)state;
    cc_device_t *cpu = open_device(CCOMM_DEVICE_CPU, 0);
    for (origin_t origin = FROM_MALLOC; origin <= FROM_CHUNKS; origin++) {
        allocation_t memory = application_alloc(gpu, origin, CHUNK_BYTES);
        cc_buffer_t *buffer;
        assert_fails(cc_buffer_register(cpu, memory.base, 100, &buffer), CCOMM_ERR_INVALID,
                     "GPU memory");
        application_free(&memory);
    }
    cc_device_close(cpu);
}

static void offsets_above_4_gib_are_zeroed_and_reached(void **state)
{
    (void)state;
    const size_t offset = 4096 * MIB + 19;
    cc_buffer_t *buffer = alloc_buffer(gpu, offset + 8, CCOMM_MEMORY_DEVICE);
    char seen[8];
    assert_ok(cc_buffer_write(buffer, offset, "far", 3, soon()));
    assert_ok(cc_buffer_read(buffer, offset - 2, seen, sizeof seen, soon()));
    assert_memory_equal(seen, "\0\0far\0\0", sizeof seen);
    assert_ok(cc_buffer_read(buffer, 17, seen, sizeof seen, soon()));
    assert_memory_equal(seen, (char[8]){0}, sizeof seen);
    cc_buffer_release(buffer);
}

int main(int argc, char **argv)
{
    peer_serve_if_asked(argc, argv);
    require_gpu();
    gpu = open_device(CCOMM_DEVICE_CUDA, 0);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(nothing_but_a_trim_waits_for_a_kernel_that_fills_the_gpu),
        cmocka_unit_test(a_trim_waits_for_the_kernel_that_uses_retired_memory),
        cmocka_unit_test(a_capture_survives_in_this_thread_or_another),
        cmocka_unit_test(a_cpu_refuses_to_register_gpu_memory),
        cmocka_unit_test(offsets_above_4_gib_are_zeroed_and_reached),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    cc_device_close(gpu);
    return failures;
}
