/*
 * ccomm-proxy, the program of a proxy process. It has a context of its own on its owner's GPU, so
 * nothing that the application does in the driver holds up its copies. It knows nothing of ports:
 * it maps the owner's buffers, and queues the copies and stores that the owner's proxy thread asks
 * for. device/process/protocol.h has the commands.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/socket.h"
#include "base/thread.h"
#include "device/backend.h"
#include "device/process/protocol.h"

enum {
    OWNER = STDIN_FILENO,
    STREAM_CHECK_INTERVAL_MS = 10,
    EXIT_USAGE = 2,
};

#define FINISH_INTERVAL (50 * CC_MICROSECOND)

/* A buffer or a stream of the owner's. */
typedef struct object {
    uint64_t number;
    uint64_t owner_address;
    uint64_t bytes; /* 0 for a stream. */
    cc_buffer_t *buffer;
    cc_stream_t *stream;
} object_t;

/* The oldest is first. */
typedef struct table {
    object_t *objects;
    size_t count;
} table_t;

typedef struct server {
    cc_device_t *device;
    table_t buffers;
    table_t streams;
    bool is_busy; /* A stream may have unfinished work. */
} server_t;

static ccomm_status_t table_add(table_t *table, object_t object)
{
    object_t *grown = realloc(table->objects, (table->count + 1) * sizeof *grown);
    if (!grown)
        return cc_fail_no_memory("the proxy process's tables");
    table->objects = grown;
    table->objects[table->count++] = object;
    return CCOMM_OK;
}

static ccomm_status_t table_find(const table_t *table, uint64_t number, object_t **found)
{
    for (size_t i = 0; i < table->count; i++) {
        if (table->objects[i].number == number) {
            *found = &table->objects[i];
            return CCOMM_OK;
        }
    }
    return cc_fail(CCOMM_ERR_INVALID, "a command names an unknown buffer or stream");
}

static ccomm_status_t table_take(table_t *table, uint64_t number, object_t *taken)
{
    object_t *found;
    ccomm_status_t status = table_find(table, number, &found);
    if (status != CCOMM_OK)
        return status;
    *taken = *found;
    table->count--;
    memmove(found, found + 1, (size_t)(table->objects + table->count - found) * sizeof *found);
    return CCOMM_OK;
}

/*
 * The newest buffer wins. If the application has freed memory without closing its region, a later
 * allocation may have the same address.
 */
static ccomm_status_t translate(const server_t *server, uint64_t address, uint64_t bytes,
                                char **translated)
{
    for (size_t i = server->buffers.count; i-- > 0;) {
        const object_t *object = &server->buffers.objects[i];
        uint64_t offset = address - object->owner_address;
        if (offset < object->bytes && bytes <= object->bytes - offset) {
            *translated = object->buffer->address + offset;
            return CCOMM_OK;
        }
    }
    return cc_fail(CCOMM_ERR_RANGE, "it has not mapped the %" PRIu64 " bytes at %#" PRIx64, bytes,
                   address);
}

static ccomm_status_t open_device(server_t *server, const cc_command_t *command)
{
    if (command->open.version != CC_PROCESS_VERSION)
        return cc_fail(CCOMM_ERR_MISMATCH, "its program is from another version of ccomm: unset "
                                           "CCOMM_PROXY_PROGRAM, or name this version's");
    ccomm_status_t status = cc_device_open((ccomm_device_kind_t)command->open.kind,
                                           command->open.index, NULL, &server->device);
    if (status != CCOMM_OK)
        return cc_fail(status,
                       "%s; the GPU must have memory for one more process, and must not be in "
                       "exclusive mode",
                       ccomm_last_error());
    if (memcmp(server->device->info.uuid, command->open.uuid, sizeof command->open.uuid) != 0)
        return cc_fail(CCOMM_ERR_MISMATCH,
                       "that is another GPU there: do not change CUDA_VISIBLE_DEVICES or "
                       "CUDA_DEVICE_ORDER once the driver has started");
    /* No kernel runs here that could keep a stale pointer. */
    server->device->quarantine.is_open = false;
    return cc_device_bind_thread(server->device);
}

static ccomm_status_t map(server_t *server, const cc_command_t *command, const cc_writer_t *payload)
{
    cc_reader_t export = cc_reader_of(payload);
    cc_buffer_t *buffer;
    ccomm_status_t status = cc_buffer_import(server->device, &export, &buffer);
    if (status != CCOMM_OK)
        return status;
    status = table_add(&server->buffers, (object_t){command->object, command->map.address,
                                                    buffer->bytes, buffer, NULL});
    if (status != CCOMM_OK)
        cc_buffer_release(buffer);
    return status;
}

/* This needs no deadline, because the owner kills a process that does not answer. */
static ccomm_status_t finish_stream(cc_stream_t *stream)
{
    ccomm_status_t status;
    while ((status = cc_stream_test(stream)) == CCOMM_PENDING)
        cc_sleep(FINISH_INTERVAL);
    return status;
}

/* A stream that has failed has finished too, and watch_streams() reports it. */
static ccomm_status_t drain(const server_t *server)
{
    for (size_t i = 0; i < server->streams.count; i++)
        finish_stream(server->streams.objects[i].stream);
    return CCOMM_OK;
}

/* The application may free the memory next, which it must not do while it is mapped here. */
static ccomm_status_t unmap(server_t *server, uint64_t number)
{
    object_t object;
    ccomm_status_t status = table_take(&server->buffers, number, &object);
    if (status != CCOMM_OK)
        return status;
    drain(server);
    cc_buffer_release(object.buffer);
    cc_device_trim(server->device);
    return CCOMM_OK;
}

static ccomm_status_t create_stream(server_t *server, uint64_t number)
{
    cc_stream_t *stream;
    ccomm_status_t status = cc_stream_create(server->device, &stream);
    if (status != CCOMM_OK)
        return status;
    status = table_add(&server->streams, (object_t){.number = number, .stream = stream});
    if (status != CCOMM_OK)
        cc_stream_destroy(stream);
    return status;
}

static ccomm_status_t destroy_stream(server_t *server, uint64_t number)
{
    object_t object;
    ccomm_status_t status = table_take(&server->streams, number, &object);
    if (status != CCOMM_OK)
        return status;
    status = finish_stream(object.stream);
    cc_stream_destroy(object.stream);
    return status;
}

static ccomm_status_t queue_copy(const server_t *server, cc_stream_t *stream,
                                 const cc_command_t *command)
{
    uint64_t rows = command->copy.rows;
    uint64_t bytes = command->copy.row_bytes;
    uint64_t to_pitch = command->copy.to_pitch;
    uint64_t from_pitch = command->copy.from_pitch;
    char *to;
    char *from;
    ccomm_status_t status = translate(server, command->copy.to, (rows - 1) * to_pitch + bytes, &to);
    if (status == CCOMM_OK)
        status = translate(server, command->copy.from, (rows - 1) * from_pitch + bytes, &from);
    if (status != CCOMM_OK)
        return status;
    return cc_stream_copy_any_rows(stream, to, to_pitch, from, from_pitch, bytes, rows);
}

static ccomm_status_t queue_work(server_t *server, const cc_command_t *command)
{
    object_t *object;
    ccomm_status_t status = table_find(&server->streams, command->object, &object);
    if (status != CCOMM_OK)
        return status;
    server->is_busy = true;
    if (command->type == CC_COMMAND_COPY)
        return queue_copy(server, object->stream, command);
    char *word;
    status = translate(server, command->store.word, sizeof command->store.value, &word);
    return status == CCOMM_OK ? cc_stream_store(object->stream, word, command->store.value)
                              : status;
}

static ccomm_status_t answer(ccomm_status_t result)
{
    cc_reply_t reply = {0};
    cc_failure_keep(&reply.result, result);
    return cc_reply_send(OWNER, &reply);
}

/* A failure that this returns ends the process. */
static ccomm_status_t carry_out(server_t *server, const cc_command_t *command,
                                const cc_writer_t *payload)
{
    if (!server->device != (command->type == CC_COMMAND_OPEN))
        return cc_fail(CCOMM_ERR_INVALID, "a command is out of order");
    switch (command->type) {
    case CC_COMMAND_OPEN:
        return answer(open_device(server, command));
    case CC_COMMAND_MAP:
        return answer(map(server, command, payload));
    case CC_COMMAND_UNMAP:
        return answer(unmap(server, command->object));
    case CC_COMMAND_DRAIN:
        return answer(drain(server));
    case CC_COMMAND_CREATE_STREAM:
        return answer(create_stream(server, command->object));
    case CC_COMMAND_DESTROY_STREAM:
        return answer(destroy_stream(server, command->object));
    case CC_COMMAND_COPY:
    case CC_COMMAND_STORE:
        return queue_work(server, command);
    default:
        return cc_fail(CCOMM_ERR_INVALID, "command %" PRIu32 " is unknown", command->type);
    }
}

/*
 * A stream that has failed would never make the store that the owner waits for. So while work is
 * unfinished and no command comes, this asks the driver now and then.
 */
static ccomm_status_t watch_streams(server_t *server)
{
    struct pollfd owner = {OWNER, POLLIN, 0};
    while (server->is_busy && poll(&owner, 1, STREAM_CHECK_INTERVAL_MS) == 0) {
        server->is_busy = false;
        for (size_t i = 0; i < server->streams.count; i++) {
            ccomm_status_t status = cc_stream_test(server->streams.objects[i].stream);
            if (status != CCOMM_OK && status != CCOMM_PENDING)
                return status;
            server->is_busy |= status == CCOMM_PENDING;
        }
    }
    return CCOMM_OK;
}

/* Returns CCOMM_ERR_PEER_LOST once the owner has gone. */
static ccomm_status_t serve(server_t *server)
{
    ccomm_status_t status = CCOMM_OK;
    while (status == CCOMM_OK) {
        cc_command_t command;
        cc_writer_t payload = {0};
        status = cc_command_receive(OWNER, &command, &payload);
        if (status == CCOMM_OK)
            status = carry_out(server, &command, &payload);
        cc_writer_free(&payload);
        if (status == CCOMM_OK)
            status = watch_streams(server);
    }
    return status;
}

/* This waits for the queued work, because under MPS a client that exits with some faults others. */
static void server_close(server_t *server)
{
    drain(server);
    for (size_t i = 0; i < server->streams.count; i++)
        cc_stream_destroy(server->streams.objects[i].stream);
    for (size_t i = 0; i < server->buffers.count; i++)
        cc_buffer_retire(server->buffers.objects[i].buffer);
    cc_device_close(server->device);
    free(server->streams.objects);
    free(server->buffers.objects);
}

/*
 * Ends the process after its owner, even if the driver blocks the main thread. The kernel closes
 * the owner's socket however the owner dies. A parent-death signal would not do, because it comes
 * when the thread that started this process exits.
 */
static void *exit_after_owner(void *unused)
{
    (void)unused;
    struct pollfd owner = {OWNER, 0, 0};
    while (poll(&owner, 1, -1) <= 0)
        continue;
    sleep(CC_PROCESS_EXIT_SECONDS);
    _exit(EXIT_FAILURE);
}

/* The application's pipes and sockets must not stay open here after it has closed them. */
static void close_inherited_descriptors(void)
{
#ifdef SYS_close_range
    if (syscall(SYS_close_range, STDERR_FILENO + 1, ~0U, 0) == 0)
        return;
#endif
    for (long fd = sysconf(_SC_OPEN_MAX); fd > STDERR_FILENO; fd--)
        close((int)fd);
}

int main(void)
{
    struct stat input;
    if (fstat(OWNER, &input) != 0 || !S_ISSOCK(input.st_mode)) {
        fputs("libccomm starts this program by itself when CCOMM_PROXY is \"process\".\n", stderr);
        return EXIT_USAGE;
    }
    prctl(PR_SET_NAME, "ccomm-proxy");
    close_inherited_descriptors();

    server_t server = {0};
    pthread_t watchdog;
    ccomm_status_t status = cc_thread_start("ccomm-watchdog", exit_after_owner, NULL, &watchdog);
    if (status == CCOMM_OK) {
        pthread_detach(watchdog);
        status = serve(&server);
    }
    if (status != CCOMM_ERR_PEER_LOST) {
        cc_reply_t last = {.is_last = true};
        cc_failure_keep(&last.result, status);
        cc_reply_send(OWNER, &last);
        shutdown(OWNER, SHUT_RDWR);
    }
    server_close(&server);
    return status == CCOMM_ERR_PEER_LOST ? EXIT_SUCCESS : EXIT_FAILURE;
}
