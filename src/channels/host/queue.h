/*
 * One channel's immediate operations, in order. A queue has at most one flight on the device: some
 * jobs, of which the last writes a report. No job blocks. One that cannot finish says so and is
 * sent again, so a stalled channel holds up no other, and leaves no kernel spinning.
 */
#ifndef CC_CHANNELS_HOST_QUEUE_H
#define CC_CHANNELS_HOST_QUEUE_H

#include "channels/host/launch.h"
#include "channels/host/operation.h"

enum {
    CC_MAX_INFLIGHT = 32
};

/* What the queues of a context share. */
typedef struct cc_launch_pool {
    const cc_launcher_t *launcher;
    cc_stream_t *stream;  /* Null on the CPU. */
    cc_failure_t unbound; /* Why the engine's thread could not be bound to the GPU. */
    cc_report_t *reports;
    cc_report_t *device_reports; /* The same, as the device reaches them. */
    uint32_t taken;              /* A bit for each report. */
    uint64_t serial;
    cc_job_t job;
} cc_launch_pool_t;

typedef struct cc_entry {
    cc_list_t node;
    struct cc_op_queue *queue;
    cc_host_op_t operation;
    uint64_t number;
    size_t done;           /* Pages or requests. */
    ccomm_status_t status; /* CCOMM_PENDING until the device has done its part. */
    bool awaits_port;
    uint64_t position; /* What the port's completions must then reach. */
    ccomm_page_t pages[];
} cc_entry_t;

typedef struct cc_inflight_launch {
    cc_entry_t *entry; /* Null if there is no flight. */
    uint32_t slot;
    uint64_t serial;
    uint64_t since;
    size_t copied; /* Mapped pages, which the report does not count. */
} cc_inflight_launch_t;

typedef struct cc_op_queue {
    cc_set_t *set;
    int index;

    /* Guarded by the engine's lock. */
    uint64_t issued;
    uint64_t busy_since; /* When an operation was last issued with none outstanding. */

    /*
     * While a driver call blocks the engine's thread, a ticket's reader may find the deadline past.
     * It then fails the operations from this number on, with `overdue`, under the engine's lock.
     */
    atomic_uint_least64_t first_overdue;
    cc_failure_t overdue;

    /* For tickets. Numbers start from 1, and `failure` is valid once `first_failed` is not 0. */
    atomic_uint_least64_t finished;
    atomic_uint_least64_t first_failed;
    cc_failure_t failure;

    /* The engine's thread owns the rest. */
    cc_list_t node;
    cc_list_t entries;
    cc_entry_t *next; /* The first that the device has not done, or null. */
    cc_inflight_launch_t inflight;
    uint64_t stalled_since; /* Of `next`, or 0. */
    uint64_t retry_at;
    uint64_t completed; /* The port's count as it was at `completed_at`. */
    uint64_t completed_at;
    uint64_t inspect_at;
    uint64_t cancelled_since; /* Since when a close or an abort has waited for it, or 0. */
} cc_op_queue_t;

void cc_op_queue_append(cc_op_queue_t *queue, cc_entry_t *entry);

/*
 * Advances a queue that is not empty, and moves the entries that have ended to `ended`. Closing the
 * last of those can let the queue be freed. Tells whether anything was achieved.
 */
bool cc_op_queue_advance(cc_op_queue_t *queue, cc_launch_pool_t *pool, cc_list_t *ended);

#endif
