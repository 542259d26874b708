/*
 * Stream sockets that never block and raise no SIGPIPE. They close on exec and in a forked child,
 * whose copy would hide this process's death from its peers. After a failure errno is that of the
 * call that failed.
 */
#ifndef CC_BASE_SOCKET_H
#define CC_BASE_SOCKET_H

#include <ccomm/types.h>

#include <poll.h>
#include <sys/types.h>
#include <sys/uio.h>

#include "base/address.h"
#include "base/fork.h"

enum {
    /* The kernel's SCM_MAX_FD. */
    CC_SOCKET_MAX_FDS = 253
};

/* A port of 0 in `address` becomes the one that the kernel chose. "::" takes IPv4 too. */
ccomm_status_t cc_socket_listen(cc_address_t *address, int *fd);

/*
 * Starts to connect. Until that ends, transfers give EAGAIN; they also report a late failure.
 * Returns CCOMM_PENDING, and no socket, if a Unix listener's queue is full, and CCOMM_ERR_PEER_LOST
 * if the address cannot be reached.
 */
ccomm_status_t cc_socket_connect(const cc_address_t *address, int *fd);

/* Returns CCOMM_PENDING if nobody is waiting. */
ccomm_status_t cc_socket_accept(int listener, int *fd);

/* Makes two Unix sockets that are connected to each other. */
ccomm_status_t cc_socket_pair(int ends[2]);

/* As sendmsg(). The descriptors, at most CC_SOCKET_MAX_FDS, travel with the first byte. */
ssize_t cc_socket_send(int fd, const struct iovec *parts, size_t part_count, const int *fds,
                       size_t fd_count);

/* As recv(). Descriptors that came with the bytes are discarded. */
ssize_t cc_socket_receive(int fd, void *data, size_t bytes);

/*
 * Receives one byte, and exactly `fd_count` descriptors with it. Fails with EMFILE if this process
 * has no room for them, and with EPROTO if another number was sent.
 */
ssize_t cc_socket_receive_fds(int fd, int *fds, size_t fd_count);

/* Whether all that was sent is in the peer's kernel, where closing this end cannot lose it. */
bool cc_socket_delivered(int fd);

/* Ends the socket even if another descriptor refers to it. Sets `*fd` to -1, and ignores -1. */
void cc_socket_close(int *fd);

/*
 * Closes a socket whose peer has finished with it, discarding what is unsent. This leaves no port
 * in TIME_WAIT, where a job that rebuilds its groups quickly would use up all of them.
 */
void cc_socket_reset(int *fd);

/*
 * A poller is how a thread that serves non-blocking sockets sleeps. In each round the thread
 * begins, names the descriptors and deadlines to wait for, and then waits.
 */

typedef struct cc_poller {
    int wakeup_fd;
    struct pollfd *watched;
    size_t count;
    size_t capacity;
    uint64_t deadline;
    /*
     * Memory ran out or poll() failed, so this round sleeps briefly and then reports everything as
     * ready.
     */
    bool poll_failed;
} cc_poller_t;

ccomm_status_t cc_poller_init(cc_poller_t *poller);
void cc_poller_destroy(cc_poller_t *poller);

/* Ends the running wait, or else the next one. Only this may be called from another thread. */
void cc_poller_wake(const cc_poller_t *poller);

/* Forgets the last round's descriptors and deadline. */
void cc_poller_begin(cc_poller_t *poller);

/* Returns a slot for cc_poller_ready(). */
size_t cc_poller_watch(cc_poller_t *poller, int fd, short events);

/* Adds a deadline. The round's wait ends at the earliest of them. */
void cc_poller_until(cc_poller_t *poller, uint64_t deadline);

void cc_poller_wait(cc_poller_t *poller);

/*
 * Whether a descriptor may be ready: the caller must still expect EAGAIN. Slot 0 stands for a
 * descriptor that could not be watched, and always counts as ready.
 */
bool cc_poller_ready(const cc_poller_t *poller, size_t slot);

#endif
