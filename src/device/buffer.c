/*
 * Buffers: allocating and registering them, exporting and importing them, and copying in and out of
 * them. retire.c ends them.
 */
#include <stdlib.h>
#include <string.h>

#include "base/fork.h"
#include "base/random.h"
#include "device/backend.h"
#include "device/numa.h"
#include "device/process/owner.h"

/* This is more than any address space, and far enough from overflow to be rounded up safely. */
#define MAX_BYTES (SIZE_MAX / 4)

/*
 * An export starts with this header. A section of the mapping's type follows, which is empty within
 * one process.
 */
typedef struct export_header {
    cc_mapping_id_t id;
    uint64_t mapping_bytes;
    uint64_t offset;
    uint64_t bytes;
    uint32_t memory_of; /* A ccomm_device_kind_t: the CPU for host memory. */
} export_header_t;

/*
 * It is held from the search for a mapping until a new one is published, so that threads which
 * import the same memory map it once.
 */
static pthread_mutex_t import_lock = PTHREAD_MUTEX_INITIALIZER;

CC_IN_FORKED_CHILD(reset_import_lock)
{
    cc_fork_reset_lock(&import_lock);
}

static void write_export_header(cc_writer_t *writer, const cc_view_t *view)
{
    const cc_mapping_t *mapping = view->mapping;
    cc_write_u64(writer, mapping->id.process);
    cc_write_u64(writer, mapping->id.serial);
    cc_write_u64(writer, mapping->bytes);
    cc_write_u64(writer, view->offset);
    cc_write_u64(writer, view->buffer.bytes);
    cc_write_u32(writer, mapping->type->on_gpu ? view->buffer.device->info.kind : CCOMM_DEVICE_CPU);
}

static export_header_t read_export_header(cc_reader_t *reader)
{
    export_header_t header = {0};
    header.id.process = cc_read_u64(reader);
    header.id.serial = cc_read_u64(reader);
    header.mapping_bytes = cc_read_u64(reader);
    header.offset = cc_read_u64(reader);
    header.bytes = cc_read_u64(reader);
    header.memory_of = cc_read_u32(reader);
    return header;
}

static ccomm_status_t write_export(const cc_view_t *view, cc_distance_t distance,
                                   cc_writer_t *writer)
{
    cc_writer_t section = {0};
    if (distance != CC_SAME_PROCESS) {
        ccomm_status_t status = view->mapping->type->share(view->mapping, &section);
        if (status != CCOMM_OK) {
            cc_writer_free(&section);
            return status;
        }
    }
    write_export_header(writer, view);
    cc_write_section(writer, &section);
    if (writer->failed)
        return cc_fail(CCOMM_ERR_NO_MEMORY, "out of memory or descriptors while describing a "
                                            "region (raise `ulimit -n`)");
    return CCOMM_OK;
}

ccomm_status_t cc_buffer_export(cc_buffer_t *buffer, cc_distance_t distance, cc_writer_t *writer)
{
    cc_view_t *view = cc_view_of(buffer);
    if (view->imported)
        return cc_fail(CCOMM_ERR_INVALID, "imported memory cannot be shared; its owner must do it");
    return write_export(view, distance, writer);
}

/*
 * Has the device's proxy process, if it has one, map a new buffer. Only the process that owns some
 * memory can export it, so `received` passes on the export of another process's, and is otherwise
 * null. It is no failure if the memory is of a kind that cannot be mapped.
 */
static ccomm_status_t map_in_process(cc_view_t *view, const cc_reader_t *received)
{
    if (!view->buffer.device->process)
        return CCOMM_OK;
    cc_writer_t written = {0};
    ccomm_status_t status = received ? CCOMM_OK : write_export(view, CC_SAME_HOST, &written);
    cc_reader_t export = received ? *received : cc_reader_of(&written);
    if (status == CCOMM_OK)
        status = cc_process_map(view, &export);
    cc_writer_free(&written);
    view->is_in_process = status == CCOMM_OK;
    if (status != CCOMM_ERR_UNSUPPORTED)
        return status;
    view->why_not_in_process = strdup(ccomm_last_error());
    return view->why_not_in_process ? CCOMM_OK : cc_fail_no_memory("a buffer");
}

/* Gives the caller a new buffer, or ends it if that fails. */
static ccomm_status_t publish(cc_buffer_t *fresh, const cc_reader_t *received, cc_buffer_t **buffer)
{
    ccomm_status_t status = map_in_process(cc_view_of(fresh), received);
    if (status == CCOMM_OK)
        *buffer = fresh;
    else
        cc_buffer_release(fresh);
    return status;
}

ccomm_status_t cc_buffer_check_for_proxy(cc_buffer_t *buffer)
{
    const char *reason = cc_view_of(buffer)->why_not_in_process;
    if (reason)
        return cc_fail(CCOMM_ERR_UNSUPPORTED, "the proxy process cannot reach the region: %s",
                       reason);
    return CCOMM_OK;
}

/* Takes over the reference to `mapping`, also when it fails. */
static ccomm_status_t view_create(cc_device_t *device, cc_mapping_t *mapping, size_t offset,
                                  size_t bytes, cc_buffer_t **buffer)
{
    cc_view_t *view = malloc(sizeof *view);
    if (!view) {
        cc_mapping_release(mapping);
        return cc_fail_no_memory("a buffer");
    }
    char *start = mapping->base + offset;
    *view = (cc_view_t){
        .buffer = {device, start, mapping->type->on_gpu ? NULL : start, bytes},
        .mapping = mapping,
        .offset = offset,
    };
    ccomm_status_t status = device->backend->attach(view);
    if (status != CCOMM_OK) {
        cc_mapping_release(mapping);
        free(view);
        return status;
    }
    *buffer = &view->buffer;
    return CCOMM_OK;
}

static ccomm_status_t alloc_on_host(cc_device_t *device, size_t bytes, cc_buffer_t **buffer)
{
    cc_mapping_t *mapping;
    /* The pages are placed when they are reserved, or else when the view pins them. */
    bool prefers_node = cc_numa_prefer(device->numa_node);
    ccomm_status_t status = cc_host_memory_alloc(bytes, &mapping);
    if (status == CCOMM_OK)
        status = view_create(device, mapping, 0, bytes, buffer);
    if (prefers_node)
        cc_numa_end_preference();
    return status;
}

static ccomm_status_t alloc_on_gpu(cc_device_t *device, size_t bytes, bool zeroed,
                                   cc_buffer_t **buffer)
{
    cc_mapping_t *mapping;
    ccomm_status_t status = device->backend->gpu->alloc(device, bytes, &mapping);
    if (status != CCOMM_OK)
        return status;
    cc_buffer_t *fresh;
    status = view_create(device, mapping, 0, bytes, &fresh);
    if (status != CCOMM_OK)
        return status;
    status = zeroed ? cc_staging_zero(device, fresh->address, bytes) : CCOMM_OK;
    if (status != CCOMM_OK) {
        cc_buffer_retire(fresh);
        return status;
    }
    *buffer = fresh;
    return CCOMM_OK;
}

static ccomm_status_t alloc(cc_device_t *device, size_t bytes, ccomm_memory_kind_t kind,
                            bool zeroed, cc_buffer_t **buffer)
{
    if (kind != CCOMM_MEMORY_DEVICE && kind != CCOMM_MEMORY_HOST)
        return cc_fail(CCOMM_ERR_INVALID, "memory kind %d is not a ccomm_memory_kind_t", (int)kind);
    if (bytes == 0)
        return cc_fail(CCOMM_ERR_INVALID, "cannot allocate 0 bytes; ask for at least 1");
    if (bytes > MAX_BYTES)
        return cc_fail(CCOMM_ERR_NO_MEMORY, "cannot allocate %zu bytes; was it negative?", bytes);

    int saved;
    ccomm_status_t status = cc_device_enter(device, &saved);
    if (status != CCOMM_OK)
        return status;
    cc_buffer_t *fresh;
    if (kind == CCOMM_MEMORY_DEVICE && device->backend->gpu)
        status = alloc_on_gpu(device, bytes, zeroed, &fresh);
    else
        status = alloc_on_host(device, bytes, &fresh);
    cc_device_leave(device, saved);
    return status == CCOMM_OK ? publish(fresh, NULL, buffer) : status;
}

ccomm_status_t cc_buffer_alloc(cc_device_t *device, size_t bytes, ccomm_memory_kind_t kind,
                               cc_buffer_t **buffer)
{
    return alloc(device, bytes, kind, true, buffer);
}

ccomm_status_t cc_buffer_alloc_unzeroed(cc_device_t *device, size_t bytes, ccomm_memory_kind_t kind,
                                        cc_buffer_t **buffer)
{
    return alloc(device, bytes, kind, false, buffer);
}

void cc_buffer_mark_as_state(cc_buffer_t *buffer)
{
    cc_view_of(buffer)->mapping->holds_state = true;
}

ccomm_status_t cc_buffer_register(cc_device_t *device, void *address, size_t bytes,
                                  cc_buffer_t **buffer)
{
    if (!address)
        return cc_fail(CCOMM_ERR_INVALID, "cannot register a null address");
    if (bytes == 0)
        return cc_fail(CCOMM_ERR_INVALID, "cannot register 0 bytes; give at least 1");
    if (bytes > MAX_BYTES || (uintptr_t)address > UINTPTR_MAX - MAX_BYTES - bytes)
        return cc_fail(CCOMM_ERR_RANGE, "%zu bytes at %p pass the end of the address space", bytes,
                       address);

    int saved;
    ccomm_status_t status = cc_device_enter(device, &saved);
    if (status != CCOMM_OK)
        return status;
    cc_mapping_t *mapping;
    cc_buffer_t *fresh;
    status = device->backend->borrow(device, address, bytes, &mapping);
    if (status == CCOMM_OK)
        status =
            view_create(device, mapping, (size_t)((char *)address - mapping->base), bytes, &fresh);
    cc_device_leave(device, saved);
    return status == CCOMM_OK ? publish(fresh, NULL, buffer) : status;
}

ccomm_status_t cc_buffer_check_alive(cc_buffer_t *buffer)
{
    cc_mapping_t *mapping = cc_view_of(buffer)->mapping;
    if (!mapping->type->check_alive)
        return CCOMM_OK;
    int saved;
    ccomm_status_t status = cc_device_enter(buffer->device, &saved);
    if (status != CCOMM_OK)
        return status;
    status = mapping->type->check_alive(mapping);
    cc_device_leave(buffer->device, saved);
    return status;
}

static ccomm_status_t find_or_map(cc_device_t *device, const export_header_t *header,
                                  cc_reader_t *section, cc_mapping_t **mapping)
{
    *mapping = cc_mapping_find(header->id);
    if (*mapping)
        return CCOMM_OK;
    if (header->id.process == cc_process_id() || section->bytes + section->fd_count == 0)
        return cc_fail(CCOMM_ERR_PEER_LOST,
                       "the region is not open in this process; its owner must "
                       "keep it open until the import is done");
    if (header->memory_of == CCOMM_DEVICE_CPU)
        return cc_host_memory_import(header->id, header->mapping_bytes, section, mapping);
    return device->backend->gpu->import(device, header->id, header->mapping_bytes, section,
                                        mapping);
}

static ccomm_status_t import_entered(cc_device_t *device, const export_header_t *header,
                                     cc_reader_t *section, cc_buffer_t **buffer)
{
    cc_mapping_t *mapping;
    pthread_mutex_lock(&import_lock);
    ccomm_status_t status = find_or_map(device, header, section, &mapping);
    pthread_mutex_unlock(&import_lock);
    if (status != CCOMM_OK)
        return status;
    if (mapping->bytes != header->mapping_bytes ||
        mapping->type->on_gpu != (header->memory_of != CCOMM_DEVICE_CPU)) {
        cc_mapping_release(mapping);
        return cc_fail_malformed_export();
    }
    status = view_create(device, mapping, header->offset, header->bytes, buffer);
    if (status == CCOMM_OK)
        cc_view_of(*buffer)->imported = true;
    return status;
}

ccomm_status_t cc_buffer_import(cc_device_t *device, cc_reader_t *reader, cc_buffer_t **buffer)
{
    cc_reader_t export = *reader;
    export_header_t header = read_export_header(reader);
    cc_reader_t section = cc_read_section(reader);
    export.bytes -= reader->bytes;
    export.fd_count -= reader->fd_count;
    if (reader->failed || header.mapping_bytes > MAX_BYTES ||
        header.offset > header.mapping_bytes || header.bytes == 0 ||
        header.bytes > header.mapping_bytes - header.offset)
        return cc_fail_malformed_export();
    if (header.memory_of != CCOMM_DEVICE_CPU && header.memory_of != device->info.kind)
        return cc_fail(CCOMM_ERR_UNSUPPORTED,
                       "the peer's region is GPU memory, which this rank's %s cannot map; share "
                       "CCOMM_MEMORY_HOST instead",
                       device->info.name);

    int saved;
    ccomm_status_t status = cc_device_enter(device, &saved);
    if (status != CCOMM_OK)
        return status;
    cc_buffer_t *fresh;
    status = import_entered(device, &header, &section, &fresh);
    cc_device_leave(device, saved);
    if (status != CCOMM_OK)
        return status;
    return publish(fresh, header.id.process == cc_process_id() ? NULL : &export, buffer);
}

static ccomm_status_t check_range(const cc_buffer_t *buffer, size_t offset, size_t bytes)
{
    if (offset > buffer->bytes || bytes > buffer->bytes - offset)
        return cc_fail(CCOMM_ERR_RANGE, "%zu bytes at offset %zu pass the end of a region of %zu",
                       bytes, offset, buffer->bytes);
    return CCOMM_OK;
}

/* One aligned word is atomic, since a CPU rank's kernel may be polling it. */
static void copy_on_host(char *place, const void *source, void *target, size_t bytes)
{
    uint64_t word;
    if (bytes != sizeof word || (uintptr_t)place % sizeof word != 0) {
        memmove(target ? target : place, source ? source : place, bytes);
    } else if (source) {
        memcpy(&word, source, sizeof word);
        __atomic_store_n((uint64_t *)(void *)place, word, __ATOMIC_SEQ_CST);
    } else if (target) {
        word = __atomic_load_n((uint64_t *)(void *)place, __ATOMIC_SEQ_CST);
        memcpy(target, &word, sizeof word);
    }
}

/* One of `source` and `target` is the caller's data, and the other is null. */
static ccomm_status_t copy(cc_buffer_t *buffer, size_t offset, const void *source, void *target,
                           size_t bytes, uint64_t deadline)
{
    ccomm_status_t status = check_range(buffer, offset, bytes);
    if (status != CCOMM_OK || bytes == 0)
        return status;
    if (buffer->host) {
        copy_on_host(buffer->host + offset, source, target, bytes);
        return CCOMM_OK;
    }
    cc_device_t *device = buffer->device;
    int saved;
    status = cc_device_enter(device, &saved);
    if (status != CCOMM_OK)
        return status;
    status = source ? cc_staging_write(device, buffer->address + offset, source, bytes, deadline)
                    : cc_staging_read(device, buffer->address + offset, target, bytes, deadline);
    if (status == CCOMM_ERR_TIMEOUT)
        cc_view_of(buffer)->usage |= CC_TRANSFERS_PENDING;
    cc_device_leave(device, saved);
    return status;
}

ccomm_status_t cc_buffer_write(cc_buffer_t *buffer, size_t offset, const void *data, size_t bytes,
                               uint64_t deadline)
{
    return copy(buffer, offset, data, NULL, bytes, deadline);
}

ccomm_status_t cc_buffer_read(cc_buffer_t *buffer, size_t offset, void *data, size_t bytes,
                              uint64_t deadline)
{
    return copy(buffer, offset, NULL, data, bytes, deadline);
}
