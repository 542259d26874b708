#include "device/peer.h"

#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    MAX_FDS = 16,
    MAX_BUFFERS = 32,
    REQUEST_ALLOC = 1,
    REQUEST_IMPORT = 2,
};

typedef union control {
    struct cmsghdr header;
    char room[CMSG_SPACE(MAX_FDS * sizeof(int))];
} control_t;

static void send_and_free(int socket, cc_writer_t *writer)
{
    control_t control = {0};
    struct iovec data = {writer->data, writer->bytes};
    struct msghdr message = {.msg_iov = &data, .msg_iovlen = 1};
    size_t fd_bytes = writer->fd_count * sizeof(int);
    assert_true(writer->fd_count <= MAX_FDS);
    if (fd_bytes > 0) {
        control.header.cmsg_len = CMSG_LEN(fd_bytes);
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        memcpy(control.room + CMSG_LEN(0), writer->fds, fd_bytes);
        message.msg_control = &control;
        message.msg_controllen = CMSG_SPACE(fd_bytes);
    }
    assert_int_equal(sendmsg(socket, &message, MSG_NOSIGNAL), writer->bytes);
    cc_writer_free(writer);
}

/* Gives an empty writer once the other end has closed. */
static cc_writer_t receive(int socket)
{
    char bytes[4096];
    control_t control = {0};
    struct iovec data = {bytes, sizeof bytes};
    struct msghdr message = {.msg_iov = &data,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    ssize_t count = recvmsg(socket, &message, MSG_CMSG_CLOEXEC);
    assert_true(count >= 0);

    cc_writer_t received = {0};
    cc_write_bytes(&received, bytes, (size_t)count);
    for (size_t at = CMSG_LEN(0); at < control.header.cmsg_len; at += sizeof(int)) {
        int fd;
        memcpy(&fd, control.room + at, sizeof fd);
        cc_write_fd(&received, fd);
        close(fd);
    }
    return received;
}

static cc_buffer_t *serve_alloc(cc_device_t *device, cc_reader_t *request, cc_writer_t *reply)
{
    uint64_t bytes = cc_read_u64(request);
    cc_buffer_t *buffer = alloc_buffer(device, bytes, cc_read_u32(request));
    fill(buffer, cc_read_u32(request));
    assert_ok(cc_buffer_export(buffer, CC_SAME_HOST, reply));
    return buffer;
}

static cc_buffer_t *serve_import(cc_device_t *device, cc_reader_t *request, cc_writer_t *reply)
{
    uint32_t seed = cc_read_u32(request);
    cc_buffer_t *buffer = NULL;
    ccomm_status_t status = cc_buffer_import(device, request, &buffer);
    if (status == CCOMM_OK && holds(buffer, seed))
        fill(buffer, seed + 1);
    cc_write_u32(reply, status);
    cc_write_u64(reply, buffer ? (uintptr_t)buffer->address : 0);
    cc_write_text(reply, ccomm_last_error());
    return buffer;
}

void peer_serve_if_asked(int argc, char **argv)
{
    if (argc != 4 || strcmp(argv[1], "--peer") != 0)
        return;
    cc_device_t *device =
        open_device((int)strtol(argv[2], NULL, 10), (int)strtol(argv[3], NULL, 10));
    cc_buffer_t *buffers[MAX_BUFFERS];
    int count = 0;
    while (count < MAX_BUFFERS) {
        cc_writer_t received = receive(STDIN_FILENO);
        if (received.bytes == 0)
            break;
        cc_reader_t request = cc_reader_of(&received);
        cc_writer_t reply = {0};
        buffers[count++] = cc_read_u32(&request) == REQUEST_ALLOC
                               ? serve_alloc(device, &request, &reply)
                               : serve_import(device, &request, &reply);
        cc_writer_free(&received);
        send_and_free(STDIN_FILENO, &reply);
    }
    while (count > 0)
        cc_buffer_release(buffers[--count]);
    cc_device_close(device);
    exit(0);
}

/* Spawned, because a child forked from a user of CUDA cannot use it. */
peer_t peer_start(ccomm_device_kind_t kind, int index)
{
    int ends[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends), 0);
    char kind_text[16];
    char index_text[16];
    snprintf(kind_text, sizeof kind_text, "%d", (int)kind);
    snprintf(index_text, sizeof index_text, "%d", index);
    char *arguments[] = {"/proc/self/exe", "--peer", kind_text, index_text, NULL};

    peer_t peer = {.socket = ends[0]};
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
    assert_int_equal(posix_spawn(&peer.pid, arguments[0], &actions, NULL, arguments, environ), 0);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    return peer;
}

void peer_stop(peer_t *peer)
{
    int status;
    close(peer->socket);
    assert_int_equal(waitpid(peer->pid, &status, 0), peer->pid);
    assert_int_equal(status, 0);
}

void peer_kill(peer_t *peer)
{
    assert_int_equal(kill(peer->pid, SIGKILL), 0);
    assert_int_equal(waitpid(peer->pid, NULL, 0), peer->pid);
    close(peer->socket);
}

static cc_writer_t ask(peer_t *peer, cc_writer_t *request)
{
    send_and_free(peer->socket, request);
    cc_writer_t reply = receive(peer->socket);
    assert_true(reply.bytes > 0);
    return reply;
}

cc_writer_t peer_alloc(peer_t *peer, size_t bytes, ccomm_memory_kind_t kind, unsigned seed)
{
    cc_writer_t request = {0};
    cc_write_u32(&request, REQUEST_ALLOC);
    cc_write_u64(&request, bytes);
    cc_write_u32(&request, kind);
    cc_write_u32(&request, seed);
    return ask(peer, &request);
}

ccomm_status_t peer_exchange(peer_t *peer, cc_buffer_t *buffer, uint64_t *address)
{
    static unsigned seed = 1000;
    seed += 2;
    fill(buffer, seed);
    cc_writer_t request = {0};
    cc_write_u32(&request, REQUEST_IMPORT);
    cc_write_u32(&request, seed);
    assert_ok(cc_buffer_export(buffer, CC_SAME_HOST, &request));

    cc_writer_t received = ask(peer, &request);
    cc_reader_t reply = cc_reader_of(&received);
    ccomm_status_t status = cc_read_u32(&reply);
    uint64_t mapped_at = cc_read_u64(&reply);
    char message[CC_MESSAGE_BYTES];
    cc_read_text(&reply, message, sizeof message);
    cc_writer_free(&received);
    if (status != CCOMM_OK)
        return cc_fail(status, "%s", message);
    assert_true(holds(buffer, seed + 1));
    if (address)
        *address = mapped_at;
    return CCOMM_OK;
}
