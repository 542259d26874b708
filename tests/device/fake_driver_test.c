/* What one real GPU cannot show: a second GPU, a failing driver, and what the library leaves. */
#include "base/clock.h"
#include "device/application.h"
#include "device/failing_malloc.h"
#include "device/fake_cuda/fake_cuda.h"
#include "device/peer.h"

static fake_cuda_t *fake;
static int descriptors_at_start;
static cc_device_t *gpus[2];

static int open_gpus(void **state)
{
    (void)state;
    gpus[0] = open_device(CCOMM_DEVICE_CUDA, 0);
    gpus[1] = open_device(CCOMM_DEVICE_CUDA, 1);
    return 0;
}

static int check_nothing_is_left(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT_OF(gpus); i++) {
        cc_device_close(gpus[i]);
        gpus[i] = NULL;
    }
    assert_int_equal(fake->live_objects, 0);
    assert_int_equal(fake->capture_breakers, 0);
    assert_int_equal(count_descriptors(), descriptors_at_start);
    assert_int_equal(count_shared_mappings(), 0);
    assert_null(current_context());
    assert_int_equal(current_capture_mode(), 0);
    *fake = (fake_cuda_t){.gpus = 2, .version = 12040};
    return 0;
}

static peer_t start_peer_with(const char *variable, int index)
{
    setenv(variable, "1", 1);
    peer_t peer = peer_start(CCOMM_DEVICE_CUDA, index);
    unsetenv(variable);
    return peer;
}

static void auto_takes_the_cpu_only_when_there_is_no_gpu(void **state)
{
    (void)state;
    int count;
    assert_ok(ccomm_device_count(CCOMM_DEVICE_AUTO, &count));
    assert_int_equal(count, 2);
    fake->gpus = 0;
    assert_ok(ccomm_device_count(CCOMM_DEVICE_CUDA, &count));
    assert_int_equal(count, 0);
    cc_device_t *device = open_device(CCOMM_DEVICE_AUTO, 3);
    assert_int_equal(cc_device_info(device)->kind, CCOMM_DEVICE_CPU);
    cc_device_close(device);
    assert_fails(cc_device_open(CCOMM_DEVICE_CUDA, 0, NULL, &device), CCOMM_ERR_UNSUPPORTED,
                 "CUDA_VISIBLE_DEVICES");
}

static void an_old_driver_is_named(void **state)
{
    (void)state;
    fake->version = 12020;
    cc_device_t *device;
    assert_fails(cc_device_open(CCOMM_DEVICE_AUTO, 0, NULL, &device), CCOMM_ERR_UNSUPPORTED,
                 "supports CUDA 12.2");
    cc_device_close(open_device(CCOMM_DEVICE_CPU, 0));
}

static void no_context_appears_on_another_gpu(void **state)
{
    (void)state;
    peer_t peer = peer_start(CCOMM_DEVICE_CUDA, 0);
    gpus[1] = open_device(CCOMM_DEVICE_CUDA, 1);
    cc_writer_t offer = peer_alloc(&peer, 5000, CCOMM_MEMORY_DEVICE, 1);
    cc_reader_t reader = cc_reader_of(&offer);
    cc_buffer_t *imported;
    assert_ok(cc_buffer_import(gpus[1], &reader, &imported));
    cc_buffer_t *pinned = alloc_buffer(gpus[1], 5000, CCOMM_MEMORY_HOST);
    copy_by_stream(pinned, imported);
    assert_true(holds(pinned, 1));
    cc_buffer_release(pinned);
    cc_buffer_release(imported);
    cc_writer_free(&offer);
    peer_stop(&peer);
    assert_int_equal(fake->contexts_created[0], 0);
    assert_int_equal(fake->contexts_created[1], 1);
}

static void the_callers_context_stays_current(void **state)
{
    (void)state;
    int saved;
    assert_ok(cc_device_enter(gpus[0], &saved));
    CUcontext own = current_context();
    cc_buffer_t *buffer = alloc_buffer(gpus[1], 100, CCOMM_MEMORY_DEVICE);
    copy_by_stream(buffer, buffer);
    cc_buffer_retire(buffer);
    cc_device_trim(gpus[1]);
    assert_ptr_equal(current_context(), own);
    cc_device_leave(gpus[0], saved);
}

static void a_second_gpu_reaches_what_peer_access_allows(void **state)
{
    (void)state;
    for (origin_t origin = FROM_MALLOC; origin <= FROM_HOST_ALLOC; origin++) {
        allocation_t memory = application_alloc(gpus[0], origin, 2 * CHUNK_BYTES);
        cc_buffer_t *buffer = register_buffer(gpus[0], memory.base + CHUNK_BYTES - 19, 4099);
        for (int denied = 1; denied >= 0; denied--) {
            fake->no_peer_access = denied;
            cc_buffer_t *imported;
            ccomm_status_t status = try_import_here(gpus[1], buffer, &imported);
            if (origin == FROM_POOL) {
                assert_fails(status, CCOMM_ERR_UNSUPPORTED, "cudaMallocAsync");
            } else if (denied && origin != FROM_HOST_ALLOC) {
                assert_fails(status, CCOMM_ERR_UNSUPPORTED, "GPU 1 has no peer access to GPU 0");
            } else {
                assert_ok(status);
                fill(imported, 1);
                assert_true(holds(buffer, 1));
                cc_buffer_release(imported);
            }
        }
        cc_buffer_release(buffer);
        application_free(&memory);
    }
    fake->capture_breakers = 0; /* The application synchronised for its pool. */
}

static void memory_of_another_gpu_cannot_be_registered(void **state)
{
    (void)state;
    allocation_t memory = application_alloc(gpus[0], FROM_MALLOC, 100);
    cc_buffer_t *buffer;
    assert_fails(cc_buffer_register(gpus[1], memory.base, 100, &buffer), CCOMM_ERR_INVALID,
                 "memory of GPU 0");
    application_free(&memory);
}

static void gpus_are_matched_by_uuid_and_not_by_ordinal(void **state)
{
    (void)state;
    setenv("FAKE_CUDA_NO_PEER_ACCESS", "1", 1);
    peer_t peer = start_peer_with("FAKE_CUDA_FIRST_GPU", 0);
    unsetenv("FAKE_CUDA_NO_PEER_ACCESS");
    for (int index = 0; index < 2; index++) {
        allocation_t memory = application_alloc(gpus[index], FROM_MALLOC, 100);
        cc_buffer_t *buffers[] = {alloc_buffer(gpus[index], 100, CCOMM_MEMORY_DEVICE),
                                  register_buffer(gpus[index], memory.base, 100)};
        for (size_t i = 0; i < COUNT_OF(buffers); i++) {
            if (index == 1)
                assert_ok(peer_exchange(&peer, buffers[i], NULL));
            else
                assert_fails(peer_exchange(&peer, buffers[i], NULL), CCOMM_ERR_UNSUPPORTED,
                             "no peer access");
            cc_buffer_release(buffers[i]);
        }
        application_free(&memory);
    }
    peer_stop(&peer);
}

static void two_gpus_share_one_import_and_outlive_each_other(void **state)
{
    (void)state;
    peer_t peer = peer_start(CCOMM_DEVICE_CUDA, 0);
    for (ccomm_memory_kind_t kind = CCOMM_MEMORY_DEVICE; kind <= CCOMM_MEMORY_HOST; kind++) {
        cc_writer_t offer = peer_alloc(&peer, 5000, kind, 1);
        cc_buffer_t *imports[2];
        for (size_t i = 0; i < COUNT_OF(imports); i++) {
            cc_reader_t reader = cc_reader_of(&offer);
            assert_ok(cc_buffer_import(gpus[i], &reader, &imports[i]));
        }
        cc_writer_free(&offer);
        assert_ptr_equal(imports[0]->address, imports[1]->address);
        cc_buffer_release(imports[0]);
        cc_device_close(gpus[0]);
        copy_by_stream(imports[1], imports[1]);
        assert_true(holds(imports[1], 1));
        cc_buffer_release(imports[1]);
        gpus[0] = open_device(CCOMM_DEVICE_CUDA, 0);
    }
    peer_stop(&peer);
}

static void a_gpu_without_virtual_memory_shares_by_ipc(void **state)
{
    (void)state;
    peer_t peer = start_peer_with("FAKE_CUDA_NO_VMM", 1);
    for (fake->no_vmm = 1; fake->no_vmm <= 2; fake->no_vmm++) {
        cc_device_t *gpu = open_device(CCOMM_DEVICE_CUDA, 0);
        cc_buffer_t *buffer = alloc_buffer(gpu, 100, CCOMM_MEMORY_DEVICE);
        assert_true(holds(buffer, 0));
        assert_ok(peer_exchange(&peer, buffer, NULL));
        fake->blocking_calls = 0;
        cc_buffer_release(buffer);
        assert_int_equal(fake->blocking_calls, 0);
        cc_device_close(gpu);
    }
    peer_stop(&peer);
}

static void only_a_trim_waits_for_kernels(void **state)
{
    (void)state;
    cc_device_trim(gpus[0]);
    cc_buffer_t *buffer = alloc_buffer(gpus[0], 100, CCOMM_MEMORY_DEVICE);
    assert_int_equal(fake->rdma_capable_chunks, 1);
    cc_buffer_release(buffer);
    assert_int_equal(cc_device_retired_bytes(gpus[0]), 0);
    cc_buffer_release(alloc_buffer(gpus[0], MIB, CCOMM_MEMORY_HOST));
    cc_buffer_retire(alloc_buffer(gpus[0], 100, CCOMM_MEMORY_DEVICE));
    assert_int_equal(cc_device_retired_bytes(gpus[0]), 3 * MIB);
    assert_int_equal(fake->blocking_calls, 0);
    cc_device_trim(gpus[0]);
    assert_int_equal(fake->blocking_calls, 2);
}

static void a_stuck_copy_gives_up_and_keeps_its_target_mapped(void **state)
{
    (void)state;
    cc_buffer_t *buffer = alloc_buffer(gpus[0], 100, CCOMM_MEMORY_DEVICE);
    char byte = 0;
    fake->stall = 1;
    assert_fails(cc_buffer_write(buffer, 0, &byte, 1, cc_deadline_after(CC_MILLISECOND)),
                 CCOMM_ERR_TIMEOUT, "CUDA_MODULE_LOADING");
    assert_fails(cc_buffer_read(buffer, 0, &byte, 1, 0), CCOMM_ERR_TIMEOUT, "stuck");
    fake->stall = 0;
    assert_true(holds(buffer, 0));
    cc_buffer_release(buffer);
    assert_int_equal(cc_device_retired_bytes(gpus[0]), CHUNK_BYTES);
}

static void the_fake_can_lose_peer_writes_and_refuse_pitches(void **state)
{
    (void)state;
    cc_buffer_t *buffer = alloc_buffer(gpus[0], 64, CCOMM_MEMORY_DEVICE);
    cc_buffer_t *imported = import_here(gpus[1], buffer);
    fake->lose_peer_writes = 1;
    fake->refuse_pitches = 1;
    fill(buffer, 1);
    fill(imported, 2);
    cc_stream_t *stream;
    int saved;
    assert_ok(cc_stream_create(gpus[1], &stream));
    assert_ok(cc_device_enter(gpus[1], &saved));
    assert_ok(cc_stream_store(stream, imported->address, 0));
    assert_fails(cc_stream_copy_rows(stream, imported->address, 8, imported->address + 32, 8, 4, 2),
                 CCOMM_ERR_UNSUPPORTED, "pitches");
    cc_device_leave(gpus[1], saved);
    cc_stream_destroy(stream);
    assert_true(holds(buffer, 1));
    cc_buffer_release(imported);
    cc_buffer_release(buffer);
}

/* Carries on past a failure, so that each step also runs after an earlier one has failed. */
static void use_everything(const cc_writer_t *offer, const allocation_t *memory, size_t count)
{
    static char plain[300];
    cc_device_t *gpu;
    if (cc_device_open(CCOMM_DEVICE_CUDA, 0, NULL, &gpu) != CCOMM_OK)
        return;
    cc_buffer_t *buffers[8] = {0};
    cc_reader_t reader = cc_reader_of(offer);
    cc_buffer_import(gpu, &reader, &buffers[0]);
    cc_buffer_alloc(gpu, 100, CCOMM_MEMORY_DEVICE, &buffers[1]);
    cc_buffer_alloc(gpu, 100, CCOMM_MEMORY_HOST, &buffers[2]);
    cc_buffer_register(gpu, plain + 100, 100, &buffers[3]);
    cc_buffer_register(gpu, plain, sizeof plain, &buffers[4]);
    for (size_t i = 0; i < count; i++)
        cc_buffer_register(gpu, memory[i].base, memory[i].bytes, &buffers[5 + i]);
    for (size_t i = 0; i < COUNT_OF(buffers); i++) {
        cc_writer_t own_offer = {0};
        cc_buffer_t *imported = NULL;
        if (buffers[i] && cc_buffer_export(buffers[i], CC_SAME_HOST, &own_offer) == CCOMM_OK) {
            reader = cc_reader_of(&own_offer);
            cc_buffer_import(gpus[1], &reader, &imported);
        }
        cc_writer_free(&own_offer);
        cc_buffer_release(imported);
        cc_buffer_release(buffers[i]);
    }
    cc_stream_t *stream = NULL;
    cc_stream_create(gpu, &stream);
    cc_stream_destroy(stream);
    cc_device_trim(gpus[1]);
    cc_device_close(gpu);
}

static void fail_each_in_turn(atomic_int *countdown, int at_least)
{
    peer_t peer = peer_start(CCOMM_DEVICE_CUDA, 1);
    cc_writer_t offer = peer_alloc(&peer, 100, CCOMM_MEMORY_DEVICE, 1);
    allocation_t memory[] = {application_alloc(gpus[0], FROM_MALLOC, 100),
                             application_alloc(gpus[0], FROM_CHUNKS, 2 * CHUNK_BYTES)};
    int baseline = fake->live_objects;
    int failing = 0;
    do {
        *countdown = ++failing;
        use_everything(&offer, memory, COUNT_OF(memory));
        assert_int_equal(fake->live_objects, baseline);
    } while (*countdown == 0);
    *countdown = 0;
    assert_true(failing > at_least);

    for (size_t i = 0; i < COUNT_OF(memory); i++)
        application_free(&memory[i]);
    cc_writer_free(&offer);
    peer_stop(&peer);
}

static void any_driver_call_may_fail_without_a_leak(void **state)
{
    (void)state;
    fail_each_in_turn(&fake->fail_after, 50);
    fake->capture_breakers = 0; /* A trim that cannot pin falls back on synchronising. */
}

static void any_allocation_may_fail_without_a_leak(void **state)
{
    (void)state;
    fail_each_in_turn(&allocation_fails_after, 20);
}

int main(int argc, char **argv)
{
    peer_serve_if_asked(argc, argv);
    fake = fake_cuda();
    descriptors_at_start = count_descriptors();

#define TEST(name) cmocka_unit_test_teardown(name, check_nothing_is_left)
#define TEST_ON_TWO_GPUS(name) \
    cmocka_unit_test_setup_teardown(name, open_gpus, check_nothing_is_left)
    const struct CMUnitTest tests[] = {
        TEST(auto_takes_the_cpu_only_when_there_is_no_gpu),
        TEST(an_old_driver_is_named),
        TEST(no_context_appears_on_another_gpu),
        TEST(a_gpu_without_virtual_memory_shares_by_ipc),
        TEST_ON_TWO_GPUS(the_callers_context_stays_current),
        TEST_ON_TWO_GPUS(a_second_gpu_reaches_what_peer_access_allows),
        TEST_ON_TWO_GPUS(memory_of_another_gpu_cannot_be_registered),
        TEST_ON_TWO_GPUS(gpus_are_matched_by_uuid_and_not_by_ordinal),
        TEST_ON_TWO_GPUS(two_gpus_share_one_import_and_outlive_each_other),
        TEST_ON_TWO_GPUS(only_a_trim_waits_for_kernels),
        TEST_ON_TWO_GPUS(a_stuck_copy_gives_up_and_keeps_its_target_mapped),
        TEST_ON_TWO_GPUS(the_fake_can_lose_peer_writes_and_refuse_pitches),
        TEST_ON_TWO_GPUS(any_driver_call_may_fail_without_a_leak),
        TEST_ON_TWO_GPUS(any_allocation_may_fail_without_a_leak),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
