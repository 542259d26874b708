#include "base/socket.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fork.h"
#include "base/status.h"

typedef union fd_control {
    unsigned char bytes[CMSG_SPACE(CC_SOCKET_MAX_FDS * sizeof(int))];
    size_t alignment;
} fd_control_t;

static void set_option(int fd, int level, int option, int value)
{
    setsockopt(fd, level, option, &value, sizeof value);
}

/* Takes the result of a call that gives one descriptor or -1. The fork lock must be held. */
static int keep_from_children(int fd)
{
    return fd >= 0 && cc_fork_close_in_child(&fd, 1) ? fd : -1;
}

static ccomm_status_t open_socket(const cc_address_t *address, int *fd)
{
    int family = address->any.sa_family;
    cc_fork_lock();
    *fd = keep_from_children(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    cc_fork_unlock();
    if (*fd < 0)
        return cc_fail_errno("cannot create a socket for %s", cc_address_text(address).text);
    if (family == AF_UNIX)
        return CCOMM_OK;
    /*
     * Clients set it too, so that one which happens to get a listener's port before the listener
     * binds does not keep it from binding.
     */
    set_option(*fd, SOL_SOCKET, SO_REUSEADDR, 1);
    /* Accepted sockets inherit this. */
    set_option(*fd, IPPROTO_TCP, TCP_NODELAY, 1);
    if (family == AF_INET6)
        set_option(*fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    return CCOMM_OK;
}

ccomm_status_t cc_socket_listen(cc_address_t *address, int *fd)
{
    int listener;
    ccomm_status_t status = open_socket(address, &listener);
    if (status != CCOMM_OK)
        return status;

    /* Otherwise the kernel may choose a port that another socket has bound and will listen on. */
    if (address->any.sa_family != AF_UNIX && cc_address_port(address) == 0)
        set_option(listener, SOL_SOCKET, SO_REUSEADDR, 0);
    socklen_t length = cc_address_length(address);
    if (bind(listener, &address->any, length) != 0 || listen(listener, UINT16_MAX) != 0 ||
        getsockname(listener, &address->any, &length) != 0) {
        status = cc_fail_errno("cannot listen at %s", cc_address_text(address).text);
        cc_socket_close(&listener);
        return status;
    }
    *fd = listener;
    return CCOMM_OK;
}

static bool is_shortage(int error)
{
    return error == EMFILE || error == ENFILE || error == ENOMEM || error == ENOBUFS;
}

ccomm_status_t cc_socket_connect(const cc_address_t *address, int *fd)
{
    int client;
    ccomm_status_t status = open_socket(address, &client);
    if (status != CCOMM_OK)
        return status;
    if (connect(client, &address->any, cc_address_length(address)) == 0 || errno == EINPROGRESS) {
        *fd = client;
        return CCOMM_OK;
    }
    cc_socket_close(&client);
    if (errno == EAGAIN || errno == EINTR)
        return CCOMM_PENDING;
    cc_describe_errno("cannot connect to %s", cc_address_text(address).text);
    return is_shortage(errno) ? CCOMM_ERR_SYSTEM : CCOMM_ERR_PEER_LOST;
}

ccomm_status_t cc_socket_accept(int listener, int *fd)
{
    int accepted;
    cc_fork_lock();
    do
        accepted = keep_from_children(accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
    while (accepted < 0 && (errno == EINTR || errno == ECONNABORTED));
    cc_fork_unlock();
    if (accepted >= 0) {
        *fd = accepted;
        return CCOMM_OK;
    }
    return errno == EAGAIN ? CCOMM_PENDING : cc_fail_errno("cannot accept a connection");
}

ccomm_status_t cc_socket_pair(int ends[2])
{
    cc_fork_lock();
    bool made = socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) == 0 &&
                cc_fork_close_in_child(ends, 2);
    cc_fork_unlock();
    return made ? CCOMM_OK : cc_fail_errno("cannot create a socket pair");
}

ssize_t cc_socket_send(int fd, const struct iovec *parts, size_t part_count, const int *fds,
                       size_t fd_count)
{
    fd_control_t control;
    struct msghdr message = {.msg_iov = (struct iovec *)parts, .msg_iovlen = part_count};
    if (fd_count > 0) {
        memset(&control, 0, sizeof control);
        message.msg_control = control.bytes;
        message.msg_controllen = CMSG_SPACE(fd_count * sizeof *fds);
        struct cmsghdr *header = message.msg_control;
        header->cmsg_level = SOL_SOCKET;
        header->cmsg_type = SCM_RIGHTS;
        header->cmsg_len = CMSG_LEN(fd_count * sizeof *fds);
        memcpy(CMSG_DATA(header), fds, fd_count * sizeof *fds);
    }
    ssize_t sent;
    do
        sent = sendmsg(fd, &message, MSG_NOSIGNAL);
    while (sent < 0 && errno == EINTR);
    return sent;
}

ssize_t cc_socket_receive(int fd, void *data, size_t bytes)
{
    ssize_t received;
    do
        received = recv(fd, data, bytes, 0);
    while (received < 0 && errno == EINTR);
    return received;
}

static ssize_t receive_fds(int fd, int *fds, size_t fd_count)
{
    unsigned char carrier;
    fd_control_t control;
    struct iovec part = {&carrier, 1};
    struct msghdr message = {.msg_iov = &part,
                             .msg_iovlen = 1,
                             .msg_control = control.bytes,
                             .msg_controllen = sizeof control.bytes};
    ssize_t received;
    do
        received = recvmsg(fd, &message, MSG_CMSG_CLOEXEC);
    while (received < 0 && errno == EINTR);
    if (received <= 0)
        return received;

    int arrived[CC_SOCKET_MAX_FDS];
    size_t count = 0;
    const struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    if (header && header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS) {
        count = (header->cmsg_len - CMSG_LEN(0)) / sizeof *fds;
        memcpy(arrived, CMSG_DATA(header), count * sizeof *fds);
    }
    if (count == fd_count) {
        memcpy(fds, arrived, count * sizeof *fds);
        return cc_fork_close_in_child(fds, count) ? received : -1;
    }
    for (size_t i = 0; i < count; i++)
        close(arrived[i]);
    errno = message.msg_flags & MSG_CTRUNC ? EMFILE : EPROTO;
    return -1;
}

ssize_t cc_socket_receive_fds(int fd, int *fds, size_t fd_count)
{
    cc_fork_lock();
    ssize_t received = receive_fds(fd, fds, fd_count);
    cc_fork_unlock();
    return received;
}

bool cc_socket_delivered(int fd)
{
    int family = AF_UNSPEC;
    int unacknowledged = 0;
    socklen_t length = sizeof family;
    getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &family, &length);
    return family == AF_UNIX || (ioctl(fd, SIOCOUTQ, &unacknowledged) == 0 && unacknowledged == 0);
}

void cc_socket_close(int *fd)
{
    if (*fd < 0)
        return;
    int error = errno;
    shutdown(*fd, SHUT_RDWR);
    close(*fd);
    *fd = -1;
    errno = error;
}

void cc_socket_reset(int *fd)
{
    struct linger at_once = {.l_onoff = 1, .l_linger = 0};
    setsockopt(*fd, SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
    close(*fd);
    *fd = -1;
}

ccomm_status_t cc_poller_init(cc_poller_t *poller)
{
    *poller = (cc_poller_t){.wakeup_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    return poller->wakeup_fd < 0 ? cc_fail_errno("cannot create an eventfd") : CCOMM_OK;
}

void cc_poller_destroy(cc_poller_t *poller)
{
    close(poller->wakeup_fd);
    free(poller->watched);
}

void cc_poller_wake(const cc_poller_t *poller)
{
    eventfd_write(poller->wakeup_fd, 1);
}

void cc_poller_begin(cc_poller_t *poller)
{
    poller->count = 0;
    poller->deadline = CCOMM_NEVER;
    poller->poll_failed = false;
    cc_poller_watch(poller, poller->wakeup_fd, POLLIN);
}

size_t cc_poller_watch(cc_poller_t *poller, int fd, short events)
{
    if (poller->count == poller->capacity) {
        size_t capacity = 2 * poller->capacity + 16;
        struct pollfd *grown = realloc(poller->watched, capacity * sizeof *grown);
        if (!grown) {
            poller->poll_failed = true;
            return 0;
        }
        poller->watched = grown;
        poller->capacity = capacity;
    }
    poller->watched[poller->count] = (struct pollfd){fd, events, 0};
    return poller->count++;
}

void cc_poller_until(cc_poller_t *poller, uint64_t deadline)
{
    if (deadline < poller->deadline)
        poller->deadline = deadline;
}

void cc_poller_wait(cc_poller_t *poller)
{
    uint64_t now = cc_now();
    uint64_t left = poller->deadline > now ? poller->deadline - now : 0;
    struct timespec span = {(time_t)(left / CC_SECOND), (long)(left % CC_SECOND)};
    if (!poller->poll_failed)
        poller->poll_failed = ppoll(poller->watched, poller->count,
                                    poller->deadline == CCOMM_NEVER ? NULL : &span, NULL) < 0;
    if (poller->poll_failed)
        cc_sleep(CC_MILLISECOND);

    eventfd_t wakeups;
    if (poller->poll_failed || poller->watched[0].revents)
        eventfd_read(poller->wakeup_fd, &wakeups);
}

bool cc_poller_ready(const cc_poller_t *poller, size_t slot)
{
    return poller->poll_failed || slot == 0 || slot >= poller->count ||
           poller->watched[slot].revents;
}
