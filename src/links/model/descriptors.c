#include "links/model/descriptors.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/address.h"
#include "base/random.h"
#include "base/socket.h"
#include "base/status.h"

typedef struct arrival {
    cc_list_t node;
    uint64_t number;
    int fd; /* -1 if this process had no room for it. */
} arrival_t;

ccomm_status_t cc_descriptors_open(cc_descriptor_socket_t *sock, cc_writer_t *offer)
{
    *sock = (cc_descriptor_socket_t){.fd = -1};
    cc_list_init(&sock->arrived);
    uint64_t name;
    ccomm_status_t status = cc_random(&name, sizeof name);
    if (status != CCOMM_OK)
        return status;
    cc_write_u64(offer, name);
    cc_address_t address = cc_address_local(name);
    sock->fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (sock->fd < 0 || bind(sock->fd, &address.any, cc_address_length(&address)) != 0)
        return cc_fail_errno("cannot create a Unix socket");
    return CCOMM_OK;
}

bool cc_descriptors_connect(cc_descriptor_socket_t *sock, cc_reader_t *offer)
{
    cc_address_t address = cc_address_local(cc_read_u64(offer));
    if (connect(sock->fd, &address.any, cc_address_length(&address)) != 0)
        return false;
    /* Only the peer can send from now on, so whatever came earlier is another program's. */
    while (recv(sock->fd, &(char){0}, 1, 0) >= 0)
        continue;
    return true;
}

typedef union control {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
} control_t;

static struct msghdr message_of(struct iovec *part, control_t *control)
{
    return (struct msghdr){.msg_iov = part,
                           .msg_iovlen = 1,
                           .msg_control = control,
                           .msg_controllen = sizeof *control};
}

ccomm_status_t cc_descriptors_send(cc_descriptor_socket_t *sock, int fd)
{
    control_t control = {.bytes = {0}};
    control.header = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
    struct iovec part = {&sock->sent, sizeof sock->sent};
    struct msghdr message = message_of(&part, &control);
    if (sendmsg(sock->fd, &message, MSG_NOSIGNAL) >= 0) {
        sock->sent++;
        return CCOMM_OK;
    }
    if (errno == EAGAIN)
        return cc_fail(CCOMM_ERR_NO_MEMORY,
                       "the socket to the peer's process is full: share fewer regions in a batch");
    return cc_fail_errno("cannot pass a descriptor to the peer's process");
}

static ccomm_status_t receive_all(cc_descriptor_socket_t *sock)
{
    for (;;) {
        arrival_t *arrival = malloc(sizeof *arrival);
        if (!arrival)
            return cc_fail_no_memory("a peer's descriptor");
        control_t control;
        struct iovec part = {&arrival->number, sizeof arrival->number};
        struct msghdr message = message_of(&part, &control);
        if (recvmsg(sock->fd, &message, MSG_CMSG_CLOEXEC) != (ssize_t)sizeof arrival->number) {
            free(arrival);
            return CCOMM_OK;
        }
        arrival->fd = -1;
        if (CMSG_FIRSTHDR(&message) && control.header.cmsg_len == CMSG_LEN(sizeof(int)))
            memcpy(&arrival->fd, CMSG_DATA(&control.header), sizeof(int));
        cc_list_append(&sock->arrived, &arrival->node);
    }
}

ccomm_status_t cc_descriptors_take(cc_descriptor_socket_t *sock, uint64_t number, int *fd)
{
    ccomm_status_t status = receive_all(sock);
    if (status != CCOMM_OK)
        return status;
    CC_LIST_EACH (node, &sock->arrived) {
        arrival_t *arrival = CC_CONTAINER(node, arrival_t, node);
        if (arrival->number != number)
            continue;
        *fd = arrival->fd;
        cc_list_remove(node);
        free(arrival);
        return *fd >= 0 ? CCOMM_OK
                        : cc_fail(CCOMM_ERR_NO_MEMORY, "out of descriptors (raise `ulimit -n`)");
    }
    return CCOMM_PENDING;
}

void cc_descriptors_close(cc_descriptor_socket_t *sock)
{
    for (cc_list_t *node; (node = cc_list_take(&sock->arrived));) {
        arrival_t *arrival = CC_CONTAINER(node, arrival_t, node);
        if (arrival->fd >= 0)
            close(arrival->fd);
        free(arrival);
    }
    if (sock->fd >= 0)
        close(sock->fd);
}
