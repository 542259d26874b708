/*
 * All that the proxy and a port's handler share. It holds no pointer and no lock, so the two could
 * be in different processes, and the proxy never waits for the handler.
 *
 *   1. The proxy finds a user's request at the tail of the port's FIFO. Once the earlier requests
 *      have finished, it copies that one here, and rings the bell.
 *   2. From then on it serves the FIFO here in place of the kernels'. The handler posts its
 *      transfers to it, in the format that kernels use.
 *   3. When the handler has returned, its thread writes the result, and posts a CCOMM_IMPL_USER of
 *      its own. On reaching that, the proxy goes back to the kernels' FIFO.
 */
#ifndef CC_CHANNELS_HANDLER_QUEUE_H
#define CC_CHANNELS_HANDLER_QUEUE_H

#include <ccomm/device/impl/layout.h>

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/status.h"

typedef struct cc_handler_queue {
    /* The proxy writes these. */
    ccomm_impl_request_t request;
    uint64_t calls; /* How many requests it has handed over. */
    uint64_t tail;  /* This and the next mean for `fifo` what the host state's do for a port's. */
    uint64_t completed;

    uint32_t bell; /* A futex. Whoever has news for the handler's thread adds to it. */

    /* The handler's thread writes the rest. */
    uint32_t is_asleep;
    cc_failure_t result;
    uint64_t fifo[]; /* As deep as the port's. */
} cc_handler_queue_t;

static inline uint32_t cc_user_request_tag(const ccomm_impl_request_t *request)
{
    return (uint32_t)(request->command >> CCOMM_IMPL_TAG_SHIFT);
}

/*
 * This and cc_handler_queue_sleep() are sequentially consistent: either the ringer sees that the
 * thread sleeps, or the thread sees that the bell has rung.
 */
static inline void cc_handler_queue_ring(cc_handler_queue_t *queue)
{
    __atomic_fetch_add(&queue->bell, 1, __ATOMIC_SEQ_CST);
    if (__atomic_load_n(&queue->is_asleep, __ATOMIC_SEQ_CST))
        syscall(SYS_futex, &queue->bell, FUTEX_WAKE, 1, NULL, NULL, 0);
}

/* Sleeps unless the bell has rung since it read `bell`. It may return early. */
static inline void cc_handler_queue_sleep(cc_handler_queue_t *queue, uint32_t bell)
{
    __atomic_store_n(&queue->is_asleep, 1, __ATOMIC_SEQ_CST);
    if (__atomic_load_n(&queue->bell, __ATOMIC_SEQ_CST) == bell)
        syscall(SYS_futex, &queue->bell, FUTEX_WAIT, bell, NULL, NULL, 0);
    __atomic_store_n(&queue->is_asleep, 0, __ATOMIC_RELAXED);
}

#endif
