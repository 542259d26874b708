#include "device/fixture.h"

#include <stdio.h>

#include "base/clock.h"

void require_gpu(void)
{
    int count = 0;
    if (ccomm_device_count(CCOMM_DEVICE_CUDA, &count) == CCOMM_OK && count > 0)
        return;
    printf("skipped: %s\n", ccomm_last_error());
    exit(EXIT_SKIPPED);
}

uint64_t soon(void)
{
    return cc_deadline_after(20 * CC_SECOND);
}

cc_device_t *open_device(ccomm_device_kind_t kind, int index)
{
    cc_device_t *device;
    assert_ok(cc_device_open(kind, index, NULL, &device));
    return device;
}

cc_buffer_t *alloc_buffer(cc_device_t *device, size_t bytes, ccomm_memory_kind_t kind)
{
    cc_buffer_t *buffer;
    assert_ok(cc_buffer_alloc(device, bytes, kind, &buffer));
    return buffer;
}

cc_buffer_t *register_buffer(cc_device_t *device, void *address, size_t bytes)
{
    cc_buffer_t *buffer;
    assert_ok(cc_buffer_register(device, address, bytes, &buffer));
    return buffer;
}

ccomm_status_t try_import_here(cc_device_t *device, cc_buffer_t *buffer, cc_buffer_t **imported)
{
    cc_writer_t offer = {0};
    assert_ok(cc_buffer_export(buffer, CC_SAME_PROCESS, &offer));
    assert_int_equal(offer.fd_count, 0);
    cc_reader_t reader = cc_reader_of(&offer);
    ccomm_status_t status = cc_buffer_import(device, &reader, imported);
    cc_writer_free(&offer);
    return status;
}

cc_buffer_t *import_here(cc_device_t *device, cc_buffer_t *buffer)
{
    cc_buffer_t *imported;
    assert_ok(try_import_here(device, buffer, &imported));
    return imported;
}

static unsigned char *allocate(size_t bytes)
{
    unsigned char *data = malloc(bytes);
    if (!data)
        abort();
    return data;
}

static unsigned char *make_pattern(size_t bytes, unsigned seed)
{
    unsigned char *data = allocate(bytes);
    uint32_t state = seed * 2654435761U;
    for (size_t i = 0; i < bytes; i++) {
        state ^= state << 13;
        state ^= state >> 17;
        state ^= state << 5;
        data[i] = (unsigned char)state;
    }
    return data;
}

void fill(cc_buffer_t *buffer, unsigned seed)
{
    unsigned char *pattern = make_pattern(buffer->bytes, seed);
    assert_ok(cc_buffer_write(buffer, 0, pattern, buffer->bytes, soon()));
    free(pattern);
}

bool holds(cc_buffer_t *buffer, unsigned seed)
{
    unsigned char *pattern = make_pattern(buffer->bytes, seed);
    unsigned char *contents = allocate(buffer->bytes);
    assert_ok(cc_buffer_read(buffer, 0, contents, buffer->bytes, soon()));
    bool same = memcmp(pattern, contents, buffer->bytes) == 0;
    free(contents);
    free(pattern);
    return same;
}

void finish_stream(cc_stream_t *stream)
{
    uint64_t deadline = soon();
    ccomm_status_t status;
    do
        status = cc_stream_test(stream);
    while (status == CCOMM_PENDING && cc_now() < deadline);
    assert_ok(status);
}

void copy_by_stream(cc_buffer_t *to, cc_buffer_t *from)
{
    cc_stream_t *stream;
    int saved;
    assert_ok(cc_stream_create(to->device, &stream));
    assert_ok(cc_device_enter(to->device, &saved));
    assert_ok(cc_stream_copy(stream, to->address, from->address, to->bytes));
    finish_stream(stream);
    cc_device_leave(to->device, saved);
    cc_stream_destroy(stream);
}

int count_shared_mappings(void)
{
    return count_mappings_named("memfd:ccomm");
}
