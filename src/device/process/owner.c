/*
 * Nothing here calls the GPU's driver, and every wait is for the proxy process alone. One that
 * stays silent for too long is killed, after which every call gives the reason.
 */
#include "device/process/owner.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/socket.h"
#include "device/process/child.h"
#include "device/process/protocol.h"

/* How long a process that has closed its socket gets to exit by itself. */
#define EXIT_GRACE CC_SECOND

struct cc_process {
    pid_t pid;
    int fd;
    uint64_t timeout;

    /*
     * The first is held from a command to its reply, and the second, inside it, while a command is
     * being written. So the proxy's commands do not wait for another thread's reply.
     */
    pthread_mutex_t call_lock;
    pthread_mutex_t send_lock;

    /* Both are set under `call_lock`, and never change again. */
    cc_failure_t loss;
    atomic_bool is_lost;
};

/*
 * Ends the process after `status` from its socket, and keeps the reason. `last` is what it said
 * before it went, if anything. The caller holds `call_lock`.
 */
static ccomm_status_t lose(cc_process_t *process, ccomm_status_t status, const cc_reply_t *last)
{
    if (atomic_load(&process->is_lost))
        return cc_failure_raise(&process->loss);
    cc_failure_t cause = last ? last->result : (cc_failure_t){0};
    bool is_leaving = status == CCOMM_ERR_PEER_LOST;
    if (!is_leaving)
        cc_failure_keep(&cause, status);
    cc_child_finish(process->pid, is_leaving ? cc_deadline_after(EXIT_GRACE) : 0);
    cc_failure_keep(&cause, status);
    cc_describe("the proxy process %d is lost: %s; destroy the context and create another",
                (int)process->pid, cause.message);
    cc_failure_keep(&process->loss, CCOMM_ERR_DEVICE);
    atomic_store(&process->is_lost, true);
    return CCOMM_ERR_DEVICE;
}

/* Like lose(), for a caller that awaits no reply, so that any is the process's last. */
static ccomm_status_t lose_unasked(cc_process_t *process, ccomm_status_t status)
{
    cc_reply_t last = {0};
    bool has_last =
        status == CCOMM_ERR_PEER_LOST && cc_reply_receive(process->fd, &last, 0) == CCOMM_OK;
    return lose(process, status, has_last ? &last : NULL);
}

static ccomm_status_t lock_and_lose(cc_process_t *process, ccomm_status_t status)
{
    pthread_mutex_lock(&process->call_lock);
    status = lose_unasked(process, status);
    pthread_mutex_unlock(&process->call_lock);
    return status;
}

static ccomm_status_t send_command(cc_process_t *process, cc_command_t *command,
                                   const cc_reader_t *payload)
{
    pthread_mutex_lock(&process->send_lock);
    ccomm_status_t status = cc_command_send(process->fd, command, payload, process->timeout);
    /* No later command may follow one that is missing, or cut short. */
    if (status != CCOMM_OK)
        shutdown(process->fd, SHUT_WR);
    pthread_mutex_unlock(&process->send_lock);
    return status;
}

/* Sends a command that gets no reply. */
static ccomm_status_t post(cc_process_t *process, cc_command_t *command)
{
    if (atomic_load(&process->is_lost))
        return cc_failure_raise(&process->loss);
    ccomm_status_t status = send_command(process, command, NULL);
    return status == CCOMM_OK ? CCOMM_OK : lock_and_lose(process, status);
}

static ccomm_status_t call_locked(cc_process_t *process, cc_command_t *command,
                                  const cc_reader_t *payload)
{
    if (atomic_load(&process->is_lost))
        return cc_failure_raise(&process->loss);
    ccomm_status_t status = send_command(process, command, payload);
    if (status != CCOMM_OK)
        return lose_unasked(process, status);
    cc_reply_t reply = {0};
    status = cc_reply_receive(process->fd, &reply, process->timeout);
    if (status != CCOMM_OK)
        return lose(process, status, NULL);
    return reply.is_last ? lose(process, CCOMM_ERR_PEER_LOST, &reply)
                         : cc_failure_raise(&reply.result);
}

/* Sends a command, and gives the result in its reply. */
static ccomm_status_t call(cc_process_t *process, cc_command_t *command, const cc_reader_t *payload)
{
    pthread_mutex_lock(&process->call_lock);
    ccomm_status_t status = call_locked(process, command, payload);
    pthread_mutex_unlock(&process->call_lock);
    return status;
}

/* Its callers are cleaning up, perhaps after a failure whose text must stay. */
static void call_quietly(cc_process_t *process, cc_command_t *command)
{
    cc_failure_t earlier = {0};
    cc_failure_keep(&earlier, CCOMM_PENDING);
    call(process, command, NULL);
    cc_failure_raise(&earlier);
}

ccomm_status_t cc_device_check_process(cc_device_t *device)
{
    cc_process_t *process = device->process;
    if (!process)
        return CCOMM_OK;
    if (atomic_load(&process->is_lost))
        return cc_failure_raise(&process->loss);
    struct pollfd watched = {process->fd, 0, 0};
    return poll(&watched, 1, 0) > 0 ? lock_and_lose(process, CCOMM_ERR_PEER_LOST) : CCOMM_OK;
}

ccomm_status_t cc_device_start_process(cc_device_t *device, const cc_program_t *program,
                                       uint64_t timeout)
{
    cc_process_t *process = calloc(1, sizeof *process);
    if (!process)
        return cc_fail_no_memory("the proxy process");
    ccomm_status_t status = cc_child_start(program, &process->pid, &process->fd);
    if (status != CCOMM_OK) {
        free(process);
        return status;
    }
    process->timeout = timeout;
    pthread_mutex_init(&process->call_lock, NULL);
    pthread_mutex_init(&process->send_lock, NULL);
    device->process = process;

    cc_command_t command = {
        CC_COMMAND_OPEN, .open = {CC_PROCESS_VERSION, device->info.kind, device->info.index, {0}}};
    memcpy(command.open.uuid, device->info.uuid, sizeof command.open.uuid);
    status = call(process, &command, NULL);
    if (status != CCOMM_OK) {
        cc_describe("cannot start a proxy process on GPU %d: %s", device->info.index,
                    ccomm_last_error());
        cc_process_stop(device);
        return status;
    }
    device->info.proxy_pid = process->pid;
    cc_log(&device->logger, CCOMM_LOG_INFO, "the proxy's copies run in process %d",
           (int)process->pid);
    return CCOMM_OK;
}

void cc_process_stop(cc_device_t *device)
{
    cc_process_t *process = device->process;
    cc_failure_t earlier = {0};
    cc_failure_keep(&earlier, CCOMM_PENDING);
    /* The process takes the end of the socket as the order to exit, however that end comes. */
    cc_socket_close(&process->fd);
    if (!atomic_load(&process->is_lost) &&
        !cc_child_finish(process->pid, cc_deadline_after(2 * CC_PROCESS_EXIT_SECONDS * CC_SECOND)))
        cc_log(&device->logger, CCOMM_LOG_WARN, "the proxy process %d ended badly: %s",
               (int)process->pid, ccomm_last_error());
    cc_failure_raise(&earlier);
    pthread_mutex_destroy(&process->send_lock);
    pthread_mutex_destroy(&process->call_lock);
    free(process);
    device->process = NULL;
}

ccomm_status_t cc_process_map(const cc_view_t *view, const cc_reader_t *export)
{
    cc_command_t command = {CC_COMMAND_MAP, .object = (uintptr_t)view,
                            .map = {(uintptr_t)view->buffer.address}};
    return call(view->buffer.device->process, &command, export);
}

void cc_process_unmap(const cc_view_t *view)
{
    call_quietly(view->buffer.device->process,
                 &(cc_command_t){CC_COMMAND_UNMAP, .object = (uintptr_t)view});
}

void cc_process_drain(cc_device_t *device)
{
    call_quietly(device->process, &(cc_command_t){.type = CC_COMMAND_DRAIN});
}

/* Streams. The address of the owner's struct is the number of each. */

static void stream_destroy(cc_stream_t *stream)
{
    call_quietly(stream->device->process,
                 &(cc_command_t){CC_COMMAND_DESTROY_STREAM, .object = (uintptr_t)stream});
    free(stream);
}

static ccomm_status_t stream_copy_rows(cc_stream_t *stream, void *to, size_t to_pitch,
                                       const void *from, size_t from_pitch, size_t row_bytes,
                                       size_t rows)
{
    cc_command_t command = {
        CC_COMMAND_COPY, .object = (uintptr_t)stream,
        .copy = {(uintptr_t)to, to_pitch, (uintptr_t)from, from_pitch, row_bytes, rows}};
    return post(stream->device->process, &command);
}

static ccomm_status_t stream_copy(cc_stream_t *stream, void *to, const void *from, size_t bytes)
{
    return stream_copy_rows(stream, to, 0, from, 0, bytes, 1);
}

static ccomm_status_t stream_store(cc_stream_t *stream, void *word, uint64_t value)
{
    cc_command_t command = {CC_COMMAND_STORE, .object = (uintptr_t)stream,
                            .store = {(uintptr_t)word, value}};
    return post(stream->device->process, &command);
}

static ccomm_status_t stream_test(cc_stream_t *stream)
{
    ccomm_status_t status = cc_device_check_process(stream->device);
    return status == CCOMM_OK ? CCOMM_PENDING : status;
}

static const cc_stream_ops_t stream_ops = {
    .destroy = stream_destroy,
    .copy = stream_copy,
    .copy_rows = stream_copy_rows,
    .store = stream_store,
    .test = stream_test,
};

ccomm_status_t cc_process_create_stream(cc_device_t *device, cc_stream_t **stream)
{
    cc_stream_t *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return cc_fail_no_memory("a stream");
    *fresh = (cc_stream_t){.ops = &stream_ops, .device = device};
    ccomm_status_t status =
        call(device->process, &(cc_command_t){CC_COMMAND_CREATE_STREAM, .object = (uintptr_t)fresh},
             NULL);
    if (status == CCOMM_OK)
        *stream = fresh;
    else
        free(fresh);
    return status;
}
