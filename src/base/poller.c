#include "base/poller.h"

#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/status.h"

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
