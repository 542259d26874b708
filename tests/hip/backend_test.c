/* The HIP back end against the fake runtime. ../device/buffer_test.c has what all back ends do. */
#include "base/clock.h"
#include "device/failing_malloc.h"
#include "device/hip/runtime.h"
#include "device/peer.h"
#include "hip/fake_hip.h"

static cc_device_t *gpus[2];

static int open_gpus(void **state)
{
    (void)state;
    for (int i = 0; i < 2; i++)
        gpus[i] = open_device(CCOMM_DEVICE_HIP, i);
    return 0;
}

/* No test may leak, leave an error for the application to find, or change its current GPU. */
static int close_gpus(void **state)
{
    (void)state;
    for (int i = 0; i < 2; i++)
        cc_device_close(gpus[i]);
    int current;
    assert_int_equal(cc_hip.hipGetLastError(), hipSuccess);
    assert_int_equal(cc_hip.hipGetDevice(&current), hipSuccess);
    assert_int_equal(current, 0);
    assert_int_equal(fake_hip()->gpus->live_objects, 0);
    return 0;
}

static char *application_alloc(size_t bytes, unsigned flags)
{
    void *address;
    assert_int_equal(cc_hip.hipExtMallocWithFlags(&address, bytes, flags), hipSuccess);
    return address;
}

static ccomm_device_kind_t automatic_kind(void)
{
    cc_device_t *device = open_device(CCOMM_DEVICE_AUTO, 0);
    ccomm_device_kind_t kind = cc_device_info(device)->kind;
    cc_device_close(device);
    return kind;
}

/* It must run first, while nothing has loaded the runtime. */
static void the_automatic_choice_loads_no_runtime_without_a_sign_of_a_gpu(void **state)
{
    (void)state;
    if (!cc_hip_is_absent() || automatic_kind() == CCOMM_DEVICE_CUDA) {
        print_message("skipped, because this machine has a GPU\n");
        skip();
    }
    assert_null(dlopen("libamdhip64.so.7", RTLD_NOW | RTLD_NOLOAD));
    fake_hip();
    assert_int_equal(automatic_kind(), CCOMM_DEVICE_HIP);
}

static void missing_gpus_are_counted_and_explained(void **state)
{
    (void)state;
    cc_device_t *device;
    int count;
    assert_fails(cc_device_open(CCOMM_DEVICE_HIP, 2, NULL, &device), CCOMM_ERR_RANGE,
                 "sees 2 (check HIP_VISIBLE_DEVICES)");
    fake_hip()->gpus->gpus = 0;
    assert_ok(ccomm_device_count(CCOMM_DEVICE_HIP, &count));
    assert_int_equal(count, 0);
    assert_fails(cc_device_open(CCOMM_DEVICE_HIP, 0, NULL, &device), CCOMM_ERR_UNSUPPORTED,
                 "/dev/kfd");
    fake_hip()->gpus->gpus = 2;
}

static void gpus_without_serial_numbers_are_told_apart(void **state)
{
    (void)state;
    fake_hip()->no_serial_numbers = 1;
    cc_device_t *first = open_device(CCOMM_DEVICE_HIP, 0);
    cc_device_t *second = open_device(CCOMM_DEVICE_HIP, 1);
    fake_hip()->no_serial_numbers = 0;
    assert_memory_not_equal(cc_device_info(first)->uuid, cc_device_info(second)->uuid, 16);
    assert_string_equal(cc_device_info(second)->pci_address, "0000:a1:00.0");
    cc_device_close(first);
    cc_device_close(second);
}

static void memory_is_fine_grained_and_streams_avoid_the_usual_queues(void **state)
{
    (void)state;
    fake_hip()->coarse_allocations = 0;
    cc_buffer_t *buffer = alloc_buffer(gpus[0], 8, CCOMM_MEMORY_DEVICE);
    copy_by_stream(buffer, buffer);
    cc_buffer_release(buffer);
    assert_int_equal(fake_hip()->coarse_allocations, 0);
    assert_int_equal(fake_hip()->usual_priority_streams, 0);
}

static void a_gpu_reaches_another_only_with_peer_access(void **state)
{
    (void)state;
    cc_buffer_t *original = alloc_buffer(gpus[0], 5000, CCOMM_MEMORY_DEVICE);
    cc_buffer_t *imported;
    fake_hip()->gpus->no_peer_access = 1;
    assert_fails(try_import_here(gpus[1], original, &imported), CCOMM_ERR_UNSUPPORTED,
                 "GPU 1 has no peer access to GPU 0");
    fake_hip()->gpus->no_peer_access = 0;
    for (unsigned seed = 1; seed <= 2; seed++) {
        imported = import_here(gpus[1], original);
        fill(imported, seed);
        assert_true(holds(original, seed));
        cc_buffer_release(imported);
    }
    cc_buffer_release(original);
}

static void another_process_finds_the_gpu_whatever_its_ordinal(void **state)
{
    (void)state;
    cc_buffer_t *buffer = alloc_buffer(gpus[0], 5000, CCOMM_MEMORY_DEVICE);
    setenv("FAKE_CUDA_FIRST_GPU", "1", 1);
    peer_t connected = peer_start(CCOMM_DEVICE_HIP, 0);
    setenv("FAKE_CUDA_NO_PEER_ACCESS", "1", 1);
    peer_t cut_off = peer_start(CCOMM_DEVICE_HIP, 0);
    peer_t same_board = peer_start(CCOMM_DEVICE_HIP, 1);
    unsetenv("FAKE_CUDA_FIRST_GPU");
    unsetenv("FAKE_CUDA_NO_PEER_ACCESS");
    assert_ok(peer_exchange(&connected, buffer, NULL));
    assert_ok(peer_exchange(&same_board, buffer, NULL));
    assert_fails(peer_exchange(&cut_off, buffer, NULL), CCOMM_ERR_UNSUPPORTED,
                 "GPU 0 has no peer access to GPU 1");
    peer_stop(&connected);
    peer_stop(&cut_off);
    peer_stop(&same_board);
    cc_buffer_release(buffer);
}

static void parts_of_one_allocation_share_a_mapping_and_its_successor_does_not(void **state)
{
    (void)state;
    peer_t peer = peer_start(CCOMM_DEVICE_HIP, 1);
    for (int round = 0; round < 2; round++) {
        char *base = application_alloc(MIB, FAKE_HIP_COARSE);
        cc_buffer_t *parts[] = {register_buffer(gpus[0], base + 3, 100),
                                register_buffer(gpus[0], base + 7003, 100)};
        uint64_t addresses[2];
        for (int i = 0; i < 2; i++) {
            assert_ok(peer_exchange(&peer, parts[i], &addresses[i]));
            cc_buffer_release(parts[i]);
        }
        assert_int_equal(addresses[1] - addresses[0], 7000);
        cc_hip.hipFree(base);
    }
    peer_stop(&peer);
}

static void registering_the_wrong_range_names_the_cause(void **state)
{
    (void)state;
    char *base = application_alloc(MIB, FAKE_HIP_COARSE);
    cc_buffer_t *buffer;
    assert_fails(cc_buffer_register(gpus[0], base + 1, MIB, &buffer), CCOMM_ERR_RANGE,
                 "after 1048575");
    assert_fails(cc_buffer_register(gpus[1], base, 1, &buffer), CCOMM_ERR_INVALID,
                 "memory of GPU 0");
    cc_hip.hipFree(base);
}

static void managed_memory_stays_within_its_process(void **state)
{
    (void)state;
    char *base = application_alloc(MIB, FAKE_HIP_MANAGED);
    cc_buffer_t *buffer = register_buffer(gpus[1], base, MIB);
    cc_writer_t offer = {0};
    assert_null(buffer->host);
    assert_fails(cc_buffer_export(buffer, CC_SAME_HOST, &offer), CCOMM_ERR_UNSUPPORTED,
                 "hipMallocManaged()");
    cc_buffer_release(buffer);
    cc_hip.hipFree(base);
}

static void the_applications_pin_is_used_and_left_alone(void **state)
{
    (void)state;
    static uint64_t words[100];
    cc_buffer_t *buffer;
    assert_int_equal(cc_hip.hipHostRegister(words + 10, 400, 0), hipSuccess);
    cc_buffer_release(register_buffer(gpus[0], words + 11, 392));
    assert_fails(cc_buffer_register(gpus[0], words + 11, 393, &buffer), CCOMM_ERR_RANGE,
                 "pinned allocation, after 392");
    assert_fails(cc_buffer_register(gpus[0], words, 400, &buffer), CCOMM_ERR_INVALID,
                 "already pinned");
    assert_int_equal(cc_hip.hipHostUnregister(words + 10), hipSuccess);
}

static void a_copy_crosses_the_pins_of_overlapping_registrations(void **state)
{
    (void)state;
    static uint64_t words[300];
    cc_buffer_t *middle = register_buffer(gpus[0], words + 100, 800);
    cc_buffer_t *whole = register_buffer(gpus[0], words, sizeof words);
    cc_buffer_t *target = alloc_buffer(gpus[0], sizeof words, CCOMM_MEMORY_DEVICE);
    fill(whole, 5);
    copy_by_stream(target, whole);
    assert_true(holds(target, 5));
    cc_buffer_release(target);
    cc_buffer_release(middle);
    cc_buffer_release(whole);
}

static void streams_copy_rows_and_store_words(void **state)
{
    (void)state;
    const uint64_t rows[8] = {1, 2, 3, 4};
    const uint64_t wanted[8] = {1, 2, 3, 4, 1, 3, 0, 9};
    uint64_t got[8];
    cc_buffer_t *buffer = alloc_buffer(gpus[1], sizeof rows, CCOMM_MEMORY_DEVICE);
    char *base = buffer->address;
    cc_stream_t *stream;
    int saved;
    assert_ok(cc_buffer_write(buffer, 0, rows, sizeof rows, soon()));
    assert_ok(cc_stream_create(gpus[1], &stream));
    assert_ok(cc_device_enter(gpus[1], &saved));
    assert_ok(cc_stream_copy_rows(stream, base + 32, 8, base, 16, 8, 2));
    assert_fails(cc_stream_copy_rows(stream, base + 32, 4, base, 16, 8, 2), CCOMM_ERR_UNSUPPORTED,
                 "row by row");
    assert_ok(cc_stream_store(stream, base + 56, 9));
    finish_stream(stream);
    cc_device_leave(gpus[1], saved);
    cc_stream_destroy(stream);
    assert_ok(cc_buffer_read(buffer, 0, got, sizeof got, soon()));
    assert_memory_equal(got, wanted, sizeof got);
    cc_buffer_release(buffer);
}

static void a_stuck_copy_ends_at_its_deadline(void **state)
{
    (void)state;
    cc_buffer_t *buffer = alloc_buffer(gpus[0], 8, CCOMM_MEMORY_DEVICE);
    fake_hip()->gpus->stall = 1;
    assert_fails(cc_buffer_write(buffer, 0, "1234567", 8, cc_deadline_after(CC_MILLISECOND)),
                 CCOMM_ERR_TIMEOUT, "hipFree()");
    fake_hip()->gpus->stall = 0;
    cc_buffer_release(buffer);
}

static void only_a_trim_waits_and_nothing_breaks_a_capture(void **state)
{
    (void)state;
    fake_cuda_t *counts = fake_hip()->gpus;
    counts->blocking_calls = counts->capture_breakers = 0;
    cc_buffer_release(alloc_buffer(gpus[1], 8, CCOMM_MEMORY_DEVICE));
    cc_buffer_release(alloc_buffer(gpus[1], 8, CCOMM_MEMORY_HOST));
    assert_int_equal(counts->blocking_calls, 0);
    cc_device_trim(gpus[1]);
    assert_int_equal(cc_device_retired_bytes(gpus[1]), 0);
    assert_int_not_equal(counts->blocking_calls, 0);
    assert_int_equal(counts->capture_breakers, 0);
}

static void each_gpu_loads_an_image_once(void **state)
{
    (void)state;
    static cc_image_t image = {"code", NULL};
    fake_cuda_t *counts = fake_hip()->gpus;
    cc_kernel_t *kernel;
    counts->foreign_kernels = 1;
    assert_fails(cc_kernel_load(gpus[0], &image, "step", &kernel), CCOMM_ERR_UNSUPPORTED,
                 "CCOMM_HIP_ARCHITECTURES");
    counts->foreign_kernels = 0;
    for (int i = 0; i < 4; i++) {
        int saved;
        assert_ok(cc_kernel_load(gpus[i % 2], &image, "step", &kernel));
        assert_ok(cc_device_enter(gpus[i % 2], &saved));
        assert_ok(cc_kernel_launch(gpus[i % 2], kernel, 1, 64, &i, NULL));
        cc_device_leave(gpus[i % 2], saved);
    }
    assert_int_equal(counts->libraries, 2);
    assert_int_equal(counts->launches, 4);
}

static void nics_are_refused_gpu_memory(void **state)
{
    (void)state;
    cc_buffer_t *buffer = alloc_buffer(gpus[0], 4096, CCOMM_MEMORY_DEVICE);
    int fd;
    assert_fails(cc_buffer_export_dmabuf(buffer, buffer->address, 4096, &fd), CCOMM_ERR_UNSUPPORTED,
                 "dma-buf");
    assert_fails(cc_buffer_prepare_peermem(buffer), CCOMM_ERR_UNSUPPORTED, "peermem");
    cc_buffer_release(buffer);
}

static ccomm_status_t use_a_gpu(const cc_writer_t *theirs)
{
    cc_device_t *device = NULL;
    cc_buffer_t *buffers[3] = {0};
    cc_writer_t offer = {0};
    cc_reader_t reader = cc_reader_of(theirs);
    ccomm_status_t status = cc_device_open(CCOMM_DEVICE_HIP, 1, NULL, &device);
    if (status == CCOMM_OK)
        status = cc_buffer_alloc(device, 100, CCOMM_MEMORY_DEVICE, &buffers[0]);
    if (status == CCOMM_OK)
        status = cc_buffer_alloc(device, 100, CCOMM_MEMORY_HOST, &buffers[1]);
    if (status == CCOMM_OK)
        status = cc_buffer_export(buffers[0], CC_SAME_HOST, &offer);
    if (status == CCOMM_OK)
        status = cc_buffer_import(device, &reader, &buffers[2]);
    cc_writer_free(&offer);
    for (size_t i = 0; i < COUNT_OF(buffers); i++)
        cc_buffer_release(buffers[i]);
    cc_device_close(device);
    return status;
}

static void each_call_and_allocation_can_fail_and_leak_nothing(void **state)
{
    (void)state;
    peer_t peer = peer_start(CCOMM_DEVICE_HIP, 0);
    cc_writer_t theirs = peer_alloc(&peer, 100, CCOMM_MEMORY_DEVICE, 1);
    atomic_int *countdowns[] = {&fake_hip()->gpus->fail_after, &allocation_fails_after};
    int baseline = fake_hip()->gpus->live_objects;
    for (size_t i = 0; i < COUNT_OF(countdowns); i++) {
        int failures = 0;
        for (int nth = 1, left = 0; left == 0; nth++) {
            *countdowns[i] = nth;
            ccomm_status_t status = use_a_gpu(&theirs);
            left = atomic_exchange(countdowns[i], 0);
            assert_true(status == CCOMM_OK || (status == CCOMM_ERR_NO_MEMORY && left == 0));
            assert_int_equal(fake_hip()->gpus->live_objects, baseline);
            assert_int_equal(cc_hip.hipGetLastError(), hipSuccess);
            failures += status != CCOMM_OK;
        }
        assert_true(failures > 5);
    }
    cc_writer_free(&theirs);
    peer_stop(&peer);
}

static void a_runtime_that_lacks_a_call_is_named(void **state)
{
    (void)state;
    int count;
    assert_fails(ccomm_device_count(CCOMM_DEVICE_HIP, &count), CCOMM_ERR_UNSUPPORTED,
                 "lacks hipGetErrorName: install ROCm");
}

int main(int argc, char **argv)
{
    peer_serve_if_asked(argc, argv);
    const struct CMUnitTest incomplete[] = {cmocka_unit_test(a_runtime_that_lacks_a_call_is_named)};
    if (argc > 1)
        return cmocka_run_group_tests(incomplete, NULL, NULL);

#define TEST(name) cmocka_unit_test_setup_teardown(name, open_gpus, close_gpus)
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_automatic_choice_loads_no_runtime_without_a_sign_of_a_gpu),
        TEST(missing_gpus_are_counted_and_explained),
        TEST(gpus_without_serial_numbers_are_told_apart),
        TEST(memory_is_fine_grained_and_streams_avoid_the_usual_queues),
        TEST(a_gpu_reaches_another_only_with_peer_access),
        TEST(another_process_finds_the_gpu_whatever_its_ordinal),
        TEST(parts_of_one_allocation_share_a_mapping_and_its_successor_does_not),
        TEST(registering_the_wrong_range_names_the_cause),
        TEST(managed_memory_stays_within_its_process),
        TEST(the_applications_pin_is_used_and_left_alone),
        TEST(a_copy_crosses_the_pins_of_overlapping_registrations),
        TEST(streams_copy_rows_and_store_words),
        TEST(a_stuck_copy_ends_at_its_deadline),
        TEST(only_a_trim_waits_and_nothing_breaks_a_capture),
        TEST(each_gpu_loads_an_image_once),
        TEST(nics_are_refused_gpu_memory),
        TEST(each_call_and_allocation_can_fail_and_leak_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
