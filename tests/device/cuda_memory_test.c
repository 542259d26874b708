/* Every kind of memory on one GPU. Running on a real one too keeps the fake driver honest. */
#include <pthread.h>

#include "device/application.h"
#include "device/peer.h"

static cc_device_t *gpu;
static peer_t peer;

static bool is_pinned(const void *address)
{
    cc_cuda_pointer_t pointer;
    assert_ok(cc_cuda_inspect(address, &pointer));
    return pointer.memory_type == CU_MEMORYTYPE_HOST;
}

/* Moves data both ways between the buffer and GPU memory, as the proxy would. */
static void assert_streams_reach(cc_buffer_t *buffer)
{
    cc_buffer_t *other = alloc_buffer(buffer->device, buffer->bytes, CCOMM_MEMORY_DEVICE);
    fill(buffer, 11);
    copy_by_stream(other, buffer);
    assert_true(holds(other, 11));
    fill(other, 12);
    copy_by_stream(buffer, other);
    assert_true(holds(buffer, 12));
    cc_buffer_release(other);
}

static void the_gpu_is_described(void **state)
{
    (void)state;
    const cc_device_info_t *info = cc_device_info(gpu);
    assert_int_equal(info->kind, CCOMM_DEVICE_CUDA);
    assert_true(strlen(info->name) > 0);
    assert_memory_not_equal(info->uuid, (char[16]){0}, sizeof info->uuid);
    assert_int_equal(strspn(info->pci_address, "0123456789abcdef:."), strlen("0000:00:00.0"));
    cc_device_t *other;
    assert_fails(cc_device_open(CCOMM_DEVICE_AUTO, 99, NULL, &other), CCOMM_ERR_RANGE, "GPU 99");
}

static void every_kind_registers_up_to_its_end_and_no_further(void **state)
{
    (void)state;
    for (origin_t origin = FROM_MALLOC; origin <= FROM_HOST_ALLOC; origin++) {
        allocation_t memory = application_alloc(gpu, origin, 2 * CHUNK_BYTES);
        cc_buffer_t *buffer;
        assert_fails(cc_buffer_register(gpu, memory.base + 19, memory.bytes - 18, &buffer),
                     CCOMM_ERR_RANGE, "pass the end");
        buffer = register_buffer(gpu, memory.base + 19, memory.bytes - 19);
        assert_int_equal(buffer->host != NULL, origin == FROM_HOST_ALLOC);
        cc_buffer_t *imported = import_here(gpu, buffer);
        assert_ptr_equal(imported->address, memory.base + 19);
        assert_streams_reach(imported);
        cc_buffer_release(imported);
        cc_buffer_release(buffer);
        application_free(&memory);
    }
}

static void interior_pointers_share_one_mapping_in_another_process(void **state)
{
    (void)state;
    allocation_t neighbour = application_alloc(gpu, FROM_MALLOC, 3000);
    allocation_t memory = application_alloc(gpu, FROM_MALLOC, 10000);
    cc_buffer_t *low = register_buffer(gpu, memory.base + 19, 1000);
    cc_buffer_t *high = register_buffer(gpu, memory.base + 5019, 4099);
    cc_buffer_t *beside = register_buffer(gpu, neighbour.base, 3000);
    uint64_t low_address;
    uint64_t high_address;
    assert_ok(peer_exchange(&peer, low, &low_address));
    assert_ok(peer_exchange(&peer, high, &high_address));
    assert_ok(peer_exchange(&peer, beside, NULL));
    assert_int_equal(high_address - low_address, 5000);
    cc_buffer_release(beside);
    cc_buffer_release(high);
    cc_buffer_release(low);
    application_free(&memory);
    application_free(&neighbour);
}

static void memory_reallocated_at_the_same_address_is_mapped_anew(void **state)
{
    (void)state;
    const origin_t origins[] = {FROM_MALLOC, FROM_CHUNKS};
    for (size_t round = 0; round < 3 * COUNT_OF(origins); round++) {
        allocation_t memory = application_alloc(gpu, origins[round / 3], 2 * CHUNK_BYTES);
        cc_buffer_t *buffer = register_buffer(gpu, memory.base + 64, 4099);
        assert_ok(peer_exchange(&peer, buffer, NULL));
        cc_buffer_release(buffer);
        application_free(&memory);
    }
}

static void a_range_over_several_chunks_reaches_another_process(void **state)
{
    (void)state;
    allocation_t memory = application_alloc(gpu, FROM_CHUNKS, 5 * CHUNK_BYTES);
    cc_buffer_t *buffer =
        register_buffer(gpu, memory.base + 2 * CHUNK_BYTES - 19, CHUNK_BYTES + 99);
    cc_writer_t offer = {0};
    assert_ok(cc_buffer_export(buffer, CC_SAME_HOST, &offer));
    assert_int_equal(offer.fd_count, 3);
    cc_writer_free(&offer);
    assert_ok(peer_exchange(&peer, buffer, NULL));
    cc_buffer_release(buffer);
    application_free(&memory);
}

static void what_cannot_leave_the_process_says_so_and_stays_usable(void **state)
{
    (void)state;
    const char *const reasons[] = {
        [FROM_PRIVATE_CHUNKS] = "POSIX_FILE_DESCRIPTOR",
        [FROM_MANAGED] = "cudaMallocManaged",
        [FROM_POOL] = "cudaMallocAsync",
        [FROM_HOST_ALLOC] = "within its process",
    };
    for (origin_t origin = FROM_PRIVATE_CHUNKS; origin <= FROM_HOST_ALLOC; origin++) {
        allocation_t memory = application_alloc(gpu, origin, CHUNK_BYTES);
        cc_buffer_t *buffer = register_buffer(gpu, memory.base, 1000);
        cc_writer_t offer = {0};
        assert_fails(cc_buffer_export(buffer, CC_SAME_HOST, &offer), CCOMM_ERR_UNSUPPORTED,
                     reasons[origin]);
        assert_int_equal(offer.bytes, 0);
        assert_streams_reach(buffer);
        cc_buffer_release(buffer);
        application_free(&memory);
    }
}

static void overlapping_host_registrations_end_in_any_order(void **state)
{
    (void)state;
    static _Alignas(4096) char plain[5 * 4096];
    const size_t ranges[][2] = {{101, 50}, {151, 70}, {900, 9000}, {5000, 8}, {3, 20000}};
    for (size_t first = 0; first < COUNT_OF(ranges); first++) {
        cc_buffer_t *buffers[COUNT_OF(ranges)];
        for (size_t i = 0; i < COUNT_OF(ranges); i++)
            buffers[i] = register_buffer(gpu, plain + ranges[i][0], ranges[i][1]);
        for (size_t i = 0; i < COUNT_OF(ranges); i++) {
            cc_buffer_t *buffer = buffers[(first + i) % COUNT_OF(ranges)];
            assert_true(is_pinned(buffer->host) && is_pinned(buffer->host + buffer->bytes - 1));
            assert_streams_reach(buffer);
            cc_buffer_release(buffer);
        }
        for (size_t i = 0; i < COUNT_OF(ranges); i++)
            assert_false(is_pinned(plain + ranges[i][0]));
    }
}

static void the_applications_own_pin_is_left_alone(void **state)
{
    (void)state;
    static _Alignas(4096) char plain[3 * 4096];
    int saved;
    assert_ok(cc_device_enter(gpu, &saved));
    assert_int_equal(cc_cuda.cuMemHostRegister_v2(plain + 4096, 4096, 0), CUDA_SUCCESS);
    cc_buffer_t *buffer = register_buffer(gpu, plain + 4100, 100);
    assert_streams_reach(buffer);
    cc_buffer_release(buffer);
    assert_fails(cc_buffer_register(gpu, plain, sizeof plain, &buffer), CCOMM_ERR_INVALID,
                 "already pinned");
    assert_int_equal(cc_cuda.cuMemHostUnregister(plain + 4096), CUDA_SUCCESS);
    cc_device_leave(gpu, saved);
}

static void a_cpu_and_a_gpu_share_host_memory_alone(void **state)
{
    (void)state;
    cc_device_t *cpu = open_device(CCOMM_DEVICE_CPU, 0);
    cc_buffer_t *of_cpu = alloc_buffer(cpu, 5000, CCOMM_MEMORY_DEVICE);
    cc_buffer_t *pinned = alloc_buffer(gpu, 5000, CCOMM_MEMORY_HOST);
    cc_buffer_t *of_gpu = alloc_buffer(gpu, 5000, CCOMM_MEMORY_DEVICE);
    cc_buffer_t *on_gpu = import_here(gpu, of_cpu);
    cc_buffer_t *on_cpu = import_here(cpu, pinned);
    fill(of_cpu, 7);
    copy_by_stream(of_gpu, on_gpu);
    copy_by_stream(pinned, of_gpu);
    assert_true(holds(on_cpu, 7));
    cc_buffer_t *refused;
    assert_fails(try_import_here(cpu, of_gpu, &refused), CCOMM_ERR_UNSUPPORTED, "GPU memory");

    cc_buffer_release(on_gpu);
    cc_buffer_release(of_gpu);
    cc_buffer_release(pinned);
    cc_device_trim(gpu);
    assert_false(is_pinned(of_cpu->host));
    assert_true(holds(on_cpu, 7));
    cc_buffer_release(on_cpu);
    cc_buffer_release(of_cpu);
    cc_stream_t *stream;
    assert_fails(cc_stream_create(cpu, &stream), CCOMM_ERR_UNSUPPORTED, "no streams");
    cc_device_close(cpu);
}

static void retired_memory_stays_mapped_until_a_trim(void **state)
{
    (void)state;
    cc_device_trim(gpu);
    cc_buffer_t *buffer = alloc_buffer(gpu, MIB, CCOMM_MEMORY_HOST);
    char *host = buffer->host;
    cc_buffer_retire(import_here(gpu, buffer));
    cc_buffer_retire(buffer);
    assert_int_equal(cc_device_retired_bytes(gpu), MIB);
    assert_true(is_pinned(host));
    cc_device_trim(gpu);
    assert_int_equal(cc_device_retired_bytes(gpu), 0);
    assert_false(is_pinned(host));
}

static void rows_and_a_store_land_in_order(void **state)
{
    (void)state;
    cc_buffer_t *to = alloc_buffer(gpu, 32, CCOMM_MEMORY_DEVICE);
    cc_buffer_t *from = alloc_buffer(gpu, 16, CCOMM_MEMORY_HOST);
    memcpy(from->host, "abc-def-ghi-jkl", 16);
    cc_stream_t *stream;
    int saved;
    assert_ok(cc_stream_create(gpu, &stream));
    assert_ok(cc_device_enter(gpu, &saved));
    assert_ok(cc_stream_copy_rows(stream, to->address, 5, from->address, 4, 3, 4));
    assert_fails(cc_stream_copy_rows(stream, to->address, 2, from->address, 4, 3, 2),
                 CCOMM_ERR_UNSUPPORTED, "pitches");
    assert_ok(cc_stream_store(stream, to->address + 16, UINT64_C(0x4141414141414141)));
    finish_stream(stream);
    cc_device_leave(gpu, saved);
    cc_stream_destroy(stream);

    char landed[25];
    assert_ok(cc_buffer_read(to, 0, landed, sizeof landed, soon()));
    assert_memory_equal(landed, "abc\0\0def\0\0ghi\0\0jAAAAAAAA", sizeof landed);
    cc_buffer_release(from);
    cc_buffer_release(to);
}

static void *bind_and_report(void *bound)
{
    *(bool *)bound = cc_device_bind_thread(gpu) == CCOMM_OK && current_context() &&
                     current_capture_mode() == CU_STREAM_CAPTURE_MODE_RELAXED;
    return NULL;
}

static void a_bound_thread_has_the_context_in_relaxed_mode(void **state)
{
    (void)state;
    pthread_t thread;
    bool bound = false;
    assert_int_equal(pthread_create(&thread, NULL, bind_and_report, &bound), 0);
    pthread_join(thread, NULL);
    assert_true(bound);
}

static int check_thread_is_as_it_began(void **state)
{
    (void)state;
    cc_device_trim(gpu);
    return current_context() || current_capture_mode() != 0;
}

int main(int argc, char **argv)
{
    peer_serve_if_asked(argc, argv);
    require_gpu();
    peer = peer_start(CCOMM_DEVICE_CUDA, 0);
    gpu = open_device(CCOMM_DEVICE_AUTO, 0);

#define TEST(name) cmocka_unit_test_teardown(name, check_thread_is_as_it_began)
    const struct CMUnitTest tests[] = {
        TEST(the_gpu_is_described),
        TEST(every_kind_registers_up_to_its_end_and_no_further),
        TEST(interior_pointers_share_one_mapping_in_another_process),
        TEST(memory_reallocated_at_the_same_address_is_mapped_anew),
        TEST(a_range_over_several_chunks_reaches_another_process),
        TEST(what_cannot_leave_the_process_says_so_and_stays_usable),
        TEST(overlapping_host_registrations_end_in_any_order),
        TEST(a_cpu_and_a_gpu_share_host_memory_alone),
        TEST(retired_memory_stays_mapped_until_a_trim),
        TEST(a_bound_thread_has_the_context_in_relaxed_mode),
        TEST(the_applications_own_pin_is_left_alone),
        TEST(rows_and_a_store_land_in_order),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    peer_stop(&peer);
    cc_device_close(gpu);
    return failures;
}
