/* What every back end must do. The argument names the device: cpu, cuda or hip. */
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "device/peer.h"

static const ccomm_memory_kind_t kinds[] = {CCOMM_MEMORY_DEVICE, CCOMM_MEMORY_HOST};
static ccomm_device_kind_t device_kind;
static cc_device_t *device;

static ccomm_status_t import_offer(cc_device_t *importer, const cc_writer_t *offer,
                                   cc_buffer_t **buffer)
{
    cc_reader_t reader = cc_reader_of(offer);
    return cc_buffer_import(importer, &reader, buffer);
}

static void allocations_are_zeroed_and_aligned(void **state)
{
    (void)state;
    const size_t sizes[] = {1, 19, 4099, 3 * MIB + 5};
    for (size_t i = 0; i < 2 * COUNT_OF(sizes) * COUNT_OF(kinds); i++) {
        ccomm_memory_kind_t kind = kinds[i / COUNT_OF(sizes) % COUNT_OF(kinds)];
        cc_buffer_t *buffer = alloc_buffer(device, sizes[i % COUNT_OF(sizes)], kind);
        assert_int_equal((uintptr_t)buffer->address % 4096, 0);
        assert_int_equal(buffer->host == NULL,
                         kind == CCOMM_MEMORY_DEVICE && device_kind != CCOMM_DEVICE_CPU);
        assert_true(holds(buffer, 0));
        fill(buffer, 1);
        assert_true(holds(buffer, 1));
        cc_buffer_release(buffer);
        cc_device_trim(device);
    }
}

static void bad_arguments_name_their_cause(void **state)
{
    (void)state;
    cc_buffer_t *buffer;
    cc_device_t *other;
    char byte;
    assert_fails(cc_buffer_alloc(device, 0, kinds[0], &buffer), CCOMM_ERR_INVALID, "0 bytes");
    assert_fails(cc_buffer_alloc(device, 1, 7, &buffer), CCOMM_ERR_INVALID, "kind 7");
    assert_fails(cc_buffer_alloc(device, SIZE_MAX, kinds[0], &buffer), CCOMM_ERR_NO_MEMORY, "neg");
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        assert_fails(cc_buffer_alloc(device, MIB * MIB * 64, kinds[i], &buffer),
                     CCOMM_ERR_NO_MEMORY, "70368744177664 bytes");
    assert_fails(cc_buffer_register(device, NULL, 1, &buffer), CCOMM_ERR_INVALID, "null");
    assert_fails(cc_buffer_register(device, &byte, 0, &buffer), CCOMM_ERR_INVALID, "0 bytes");
    assert_fails(cc_buffer_register(device, &byte, SIZE_MAX, &buffer), CCOMM_ERR_RANGE, "end");
    assert_fails(cc_device_open(9, 0, NULL, &other), CCOMM_ERR_INVALID, "kind 9");
    assert_fails(cc_device_open(device_kind, -1, NULL, &other), CCOMM_ERR_RANGE, "negative");
    assert_fails(ccomm_device_count(device_kind, NULL), CCOMM_ERR_INVALID, "count");
}

static void a_copy_past_the_end_writes_nothing(void **state)
{
    (void)state;
    cc_buffer_t *buffer = alloc_buffer(device, 100, CCOMM_MEMORY_DEVICE);
    char text[8] = "1234567";
    assert_fails(cc_buffer_write(buffer, 93, text, 8, soon()), CCOMM_ERR_RANGE, "offset 93");
    assert_fails(cc_buffer_read(buffer, SIZE_MAX, text, 8, soon()), CCOMM_ERR_RANGE, "end");
    assert_ok(cc_buffer_write(buffer, 100, NULL, 0, soon()));
    assert_true(holds(buffer, 0));
    cc_buffer_release(buffer);
}

static void an_import_in_this_process_shares_the_mapping_and_outlives_its_exporter(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        cc_device_t *exporter = open_device(device_kind, 0);
        cc_buffer_t *original = alloc_buffer(exporter, 5000, kinds[i]);
        cc_buffer_t *imported = import_here(device, original);
        assert_ptr_equal(imported->address, original->address);
        fill(original, 2);
        cc_buffer_release(original);
        cc_device_close(exporter);
        assert_true(holds(imported, 2));

        cc_writer_t offer = {0};
        assert_fails(cc_buffer_export(imported, CC_SAME_HOST, &offer), CCOMM_ERR_INVALID, "owner");
        cc_buffer_release(imported);
    }
}

static void another_process_maps_an_allocation_once(void **state)
{
    (void)state;
    peer_t peer = peer_start(device_kind, 0);
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        cc_buffer_t *buffer = alloc_buffer(device, 2 * MIB + 19, kinds[i]);
        uint64_t first;
        uint64_t second;
        assert_ok(peer_exchange(&peer, buffer, &first));
        assert_ok(peer_exchange(&peer, buffer, &second));
        assert_int_equal(first, second);
        cc_buffer_release(buffer);
    }
    peer_stop(&peer);
}

static void an_import_outlives_the_death_of_its_exporter(void **state)
{
    (void)state;
    peer_t peer = peer_start(device_kind, 0);
    cc_buffer_t *buffers[COUNT_OF(kinds)];
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        cc_writer_t offer = peer_alloc(&peer, 70000, kinds[i], 3);
        assert_ok(import_offer(device, &offer, &buffers[i]));
        cc_writer_free(&offer);
    }
    peer_kill(&peer);
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        assert_true(holds(buffers[i], 3));
        fill(buffers[i], 4);
        assert_true(holds(buffers[i], 4));
        cc_buffer_release(buffers[i]);
    }
}

typedef struct importer {
    pthread_t thread;
    cc_device_t *device;
    const cc_writer_t *offer;
    cc_buffer_t *buffer;
    ccomm_status_t status;
} importer_t;

static void *import_on_thread(void *argument)
{
    importer_t *importer = argument;
    for (int round = 0; round < 20 && importer->status == CCOMM_OK; round++) {
        cc_buffer_release(importer->buffer);
        cc_device_trim(importer->device);
        importer->status = import_offer(importer->device, importer->offer, &importer->buffer);
    }
    return NULL;
}

static void racing_importers_end_with_one_mapping(void **state)
{
    (void)state;
    peer_t peer = peer_start(CCOMM_DEVICE_CPU, 0);
    cc_writer_t offer = peer_alloc(&peer, 9000, CCOMM_MEMORY_HOST, 5);
    importer_t importers[4];
    for (size_t i = 0; i < COUNT_OF(importers); i++) {
        importers[i] = (importer_t){.offer = &offer};
        importers[i].device = open_device(i == 0 ? CCOMM_DEVICE_CPU : device_kind, 0);
        assert_int_equal(
            pthread_create(&importers[i].thread, NULL, import_on_thread, &importers[i]), 0);
    }
    for (size_t i = 0; i < COUNT_OF(importers); i++) {
        pthread_join(importers[i].thread, NULL);
        assert_ok(importers[i].status);
    }
    /* The shared mapping, and the private one that a forked child would put in its place. */
    assert_int_equal(count_shared_mappings(), 2);
    for (size_t i = 0; i < COUNT_OF(importers); i++) {
        assert_true(holds(importers[i].buffer, 5));
        cc_buffer_release(importers[i].buffer);
        cc_device_close(importers[i].device);
    }
    cc_writer_free(&offer);
    peer_stop(&peer);
}

static void a_truncated_offer_is_refused(void **state)
{
    (void)state;
    peer_t peer = peer_start(device_kind, 0);
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        cc_writer_t offer = peer_alloc(&peer, 100, kinds[i], 1);
        cc_buffer_t *buffer;
        /* The last cut takes only the descriptors, if there are any. */
        for (size_t bytes = 0; bytes < offer.bytes + (offer.fd_count > 0); bytes++) {
            cc_writer_t cut = offer;
            cut.bytes = bytes;
            cut.fd_count = bytes < offer.bytes ? offer.fd_count : 0;
            assert_fails(import_offer(device, &cut, &buffer), CCOMM_ERR_MISMATCH, "malformed");
        }
        cc_writer_free(&offer);
    }
    peer_stop(&peer);
}

static void an_offer_of_closed_memory_is_refused(void **state)
{
    (void)state;
    cc_buffer_t *buffer = alloc_buffer(device, 100, CCOMM_MEMORY_DEVICE);
    cc_writer_t offer = {0};
    assert_ok(cc_buffer_export(buffer, CC_SAME_PROCESS, &offer));
    cc_buffer_release(buffer);
    cc_device_trim(device);
    assert_fails(import_offer(device, &offer, &buffer), CCOMM_ERR_PEER_LOST, "keep it open");
    cc_writer_free(&offer);
}

static void an_importer_cannot_shrink_shared_memory(void **state)
{
    (void)state;
    cc_buffer_t *buffer = alloc_buffer(device, 9000, CCOMM_MEMORY_HOST);
    cc_writer_t offer = {0};
    assert_ok(cc_buffer_export(buffer, CC_SAME_HOST, &offer));
    assert_int_equal(ftruncate(offer.fds[0], 0), -1);
    cc_writer_free(&offer);
    cc_buffer_release(buffer);
}

static void registered_host_memory_stays_within_its_process(void **state)
{
    (void)state;
    static char plain[1000];
    cc_buffer_t *buffer = register_buffer(device, plain + 3, 900);
    cc_writer_t offer = {0};
    assert_fails(cc_buffer_export(buffer, CC_SAME_HOST, &offer), CCOMM_ERR_UNSUPPORTED,
                 "ccomm_memory_alloc");
    assert_int_equal(offer.bytes, 0);
    cc_buffer_t *imported = import_here(device, buffer);
    assert_ptr_equal(imported->host, plain + 3);
    assert_int_equal(imported->bytes, 900);
    cc_buffer_release(imported);
    cc_buffer_release(buffer);
    assert_int_equal(cc_device_retired_bytes(device), 0);
}

static void memory_that_cannot_be_written_is_refused(void **state)
{
    (void)state;
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_int_equal(mprotect(pages + page, page, PROT_READ), 0);
    cc_buffer_t *buffer;
    assert_fails(cc_buffer_register(device, pages, page + 1, &buffer), CCOMM_ERR_RANGE, "writable");
    assert_fails(cc_buffer_register(device, pages + page, 1, &buffer), CCOMM_ERR_INVALID, "GPU");
    munmap(pages, 2 * page);
}

static ccomm_status_t alloc_under_limit(int resource, rlim_t value)
{
    struct rlimit usual;
    assert_int_equal(getrlimit(resource, &usual), 0);
    assert_int_equal(setrlimit(resource, &(struct rlimit){value, usual.rlim_max}), 0);
    cc_buffer_t *buffer;
    ccomm_status_t status = cc_buffer_alloc(device, MIB, CCOMM_MEMORY_HOST, &buffer);
    assert_int_equal(setrlimit(resource, &usual), 0);
    return status;
}

static void process_limits_give_errors_that_name_them(void **state)
{
    (void)state;
    assert_fails(alloc_under_limit(RLIMIT_NOFILE, 0), CCOMM_ERR_SYSTEM, "ulimit -n");
    assert_fails(alloc_under_limit(RLIMIT_FSIZE, 4096), CCOMM_ERR_NO_MEMORY, "ulimit -f");
}

static void descriptors_return_to_their_baseline(void **state)
{
    (void)state;
    int baseline = 0;
    for (int round = 0; round < 50; round++) {
        cc_device_t *other = open_device(device_kind, 0);
        cc_buffer_t *buffer = alloc_buffer(other, 100, kinds[round % 2]);
        cc_writer_t offer = {0};
        assert_ok(cc_buffer_export(buffer, CC_SAME_HOST, &offer));
        cc_writer_free(&offer);
        cc_buffer_retire(buffer);
        cc_device_close(other);
        if (round == 1)
            baseline = count_descriptors();
    }
    assert_int_equal(count_descriptors(), baseline);
}

static int trim_and_check_mappings(void **state)
{
    (void)state;
    cc_device_trim(device);
    return count_shared_mappings();
}

int main(int argc, char **argv)
{
    peer_serve_if_asked(argc, argv);
    device_kind = argc > 1 && strcmp(argv[1], "cuda") == 0 ? CCOMM_DEVICE_CUDA : CCOMM_DEVICE_CPU;
    if (device_kind == CCOMM_DEVICE_CUDA)
        require_gpu();
    if (argc > 1 && strcmp(argv[1], "hip") == 0)
        device_kind = CCOMM_DEVICE_HIP;
    device = open_device(device_kind, 0);

#define TEST(name) cmocka_unit_test_teardown(name, trim_and_check_mappings)
    const struct CMUnitTest tests[] = {
        TEST(allocations_are_zeroed_and_aligned),
        TEST(bad_arguments_name_their_cause),
        TEST(a_copy_past_the_end_writes_nothing),
        TEST(an_import_in_this_process_shares_the_mapping_and_outlives_its_exporter),
        TEST(another_process_maps_an_allocation_once),
        TEST(an_import_outlives_the_death_of_its_exporter),
        TEST(racing_importers_end_with_one_mapping),
        TEST(a_truncated_offer_is_refused),
        TEST(an_offer_of_closed_memory_is_refused),
        TEST(an_importer_cannot_shrink_shared_memory),
        TEST(registered_host_memory_stays_within_its_process),
        TEST(memory_that_cannot_be_written_is_refused),
        TEST(process_limits_give_errors_that_name_them),
        TEST(descriptors_return_to_their_baseline),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    cc_device_close(device);
    return failures;
}
