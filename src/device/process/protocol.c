#include "device/process/protocol.h"

#include <errno.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/socket.h"

/*
 * Time counts in steps of this, and a step that overruns counts as one. So a job that is suspended
 * as a whole does not take the pause for a silence of its proxy process.
 */
#define POLL_STEP (100 * CC_MILLISECOND)

/* Explains a transfer's result of 0 or less, or waits until the transfer can be tried again. */
static ccomm_status_t await_socket(int fd, ssize_t result, short event, uint64_t timeout)
{
    if (result == 0 || errno == EPIPE || errno == ECONNRESET)
        return cc_fail(CCOMM_ERR_PEER_LOST, "the socket is closed");
    if (errno != EAGAIN)
        return cc_fail_errno("its socket failed");
    struct pollfd watched = {fd, event, 0};
    for (uint64_t waited = 0; waited < timeout;) {
        uint64_t since = cc_now();
        if (poll(&watched, 1, timeout == CCOMM_NEVER ? -1 : (int)(POLL_STEP / CC_MILLISECOND)) > 0)
            return CCOMM_OK;
        uint64_t step = cc_now() - since;
        waited += step < POLL_STEP ? step : POLL_STEP;
    }
    return cc_fail(CCOMM_ERR_TIMEOUT, "it did not answer within CCOMM_SETUP_TIMEOUT, which is %s",
                   cc_duration_text(timeout).text);
}

/* Descriptors travel with the first byte, so only one byte may be sent with them. */
static ccomm_status_t send_all(int fd, const void *data, size_t bytes, const int *fds,
                               size_t fd_count, uint64_t timeout)
{
    ccomm_status_t status = CCOMM_OK;
    for (size_t done = 0; done < bytes && status == CCOMM_OK;) {
        struct iovec rest = {(char *)data + done, bytes - done};
        ssize_t sent = cc_socket_send(fd, &rest, 1, fds, fd_count);
        if (sent > 0)
            done += (size_t)sent;
        else
            status = await_socket(fd, sent, POLLOUT, timeout);
    }
    return status;
}

static ccomm_status_t receive_all(int fd, void *data, size_t bytes, uint64_t timeout)
{
    ccomm_status_t status = CCOMM_OK;
    for (size_t done = 0; done < bytes && status == CCOMM_OK;) {
        ssize_t received = cc_socket_receive(fd, (char *)data + done, bytes - done);
        if (received > 0)
            done += (size_t)received;
        else
            status = await_socket(fd, received, POLLIN, timeout);
    }
    return status;
}

static size_t next_batch(size_t done, size_t fd_count)
{
    return fd_count - done < CC_SOCKET_MAX_FDS ? fd_count - done : CC_SOCKET_MAX_FDS;
}

ccomm_status_t cc_command_send(int fd, cc_command_t *command, const cc_reader_t *payload,
                               uint64_t timeout)
{
    command->payload_bytes = payload ? (uint32_t)payload->bytes : 0;
    command->fd_count = payload ? payload->fd_count : 0;
    ccomm_status_t status = send_all(fd, command, sizeof *command, NULL, 0, timeout);
    if (status != CCOMM_OK || !payload)
        return status;
    status = send_all(fd, payload->data, payload->bytes, NULL, 0, timeout);
    for (size_t done = 0; done < payload->fd_count && status == CCOMM_OK; done += CC_SOCKET_MAX_FDS)
        status =
            send_all(fd, "", 1, payload->fds + done, next_batch(done, payload->fd_count), timeout);
    return status;
}

ccomm_status_t cc_command_receive(int fd, cc_command_t *command, cc_writer_t *payload)
{
    ccomm_status_t status = receive_all(fd, command, sizeof *command, CCOMM_NEVER);
    if (status != CCOMM_OK || command->payload_bytes == 0)
        return status;
    payload->data = malloc(command->payload_bytes);
    payload->fds = calloc(command->fd_count + 1, sizeof *payload->fds);
    if (!payload->data || !payload->fds)
        return cc_fail_no_memory("a command");
    payload->bytes = payload->capacity = command->payload_bytes;
    status = receive_all(fd, payload->data, payload->bytes, CCOMM_NEVER);
    while (payload->fd_count < command->fd_count && status == CCOMM_OK) {
        size_t batch = next_batch(payload->fd_count, command->fd_count);
        ssize_t received = cc_socket_receive_fds(fd, payload->fds + payload->fd_count, batch);
        if (received > 0)
            payload->fd_count += batch;
        else
            status = await_socket(fd, received, POLLIN, CCOMM_NEVER);
    }
    return status;
}

ccomm_status_t cc_reply_send(int fd, const cc_reply_t *reply)
{
    return send_all(fd, reply, sizeof *reply, NULL, 0, CCOMM_NEVER);
}

ccomm_status_t cc_reply_receive(int fd, cc_reply_t *reply, uint64_t timeout)
{
    ccomm_status_t status = receive_all(fd, reply, sizeof *reply, timeout);
    reply->result.message[sizeof reply->result.message - 1] = '\0';
    return status;
}
