/* The sleep of a thread that serves non-blocking sockets: name what to wait for, then wait. */
#ifndef CC_BASE_POLLER_H
#define CC_BASE_POLLER_H

#include <ccomm/types.h>

#include <poll.h>

typedef struct cc_poller {
    int wakeup_fd;
    struct pollfd *watched;
    size_t count;
    size_t capacity;
    uint64_t deadline;
    bool poll_failed; /* Memory ran out, so this round naps and then calls everything ready. */
} cc_poller_t;

ccomm_status_t cc_poller_init(cc_poller_t *poller);
void cc_poller_destroy(cc_poller_t *poller);

/* Ends the running wait, or else the next one. Only this may be called from another thread. */
void cc_poller_wake(const cc_poller_t *poller);

/* Forgets the last round's descriptors and deadline. */
void cc_poller_begin(cc_poller_t *poller);

/* Returns a slot for cc_poller_ready(). */
size_t cc_poller_watch(cc_poller_t *poller, int fd, short events);

/* The earliest deadline of a round holds. */
void cc_poller_until(cc_poller_t *poller, uint64_t deadline);

void cc_poller_wait(cc_poller_t *poller);

/* May be true in vain. Slot 0 stands for a descriptor that was not watched, and is always ready. */
bool cc_poller_ready(const cc_poller_t *poller, size_t slot);

#endif
