/*
 * A job is as much of a host-issued operation as one launch does. It travels whole as the kernel's
 * parameter, so a graph that captures the launch owns its pages.
 */
#ifndef CC_CHANNELS_HOST_JOB_H
#define CC_CHANNELS_HOST_JOB_H

#include <ccomm/transfer.h>

enum {
    CC_JOB_PAGES = 128,
    /* A team keeps 16 KiB of loads in flight. */
    CC_COPY_TEAM_THREADS = 128,
    CC_COPY_SLICE_BYTES = 16 << 10,
    CC_COPY_BLOCK_TEAMS = 4,
    CC_COPY_BLOCK_THREADS = CC_COPY_BLOCK_TEAMS * CC_COPY_TEAM_THREADS,
    CC_COPY_BLOCKS = 32,
};

typedef enum cc_opcode {
    CC_OP_PUT,
    CC_OP_GET,
    CC_OP_VALUE,
    CC_OP_SIGNAL,
    CC_OP_WAIT,
    CC_OP_FLUSH,
    CC_OP_FAIL_FLUSH, /* Blames the port for not completing the requests before `value`. */
    CC_OP_POISON,
} cc_opcode_t;

/* How a job ended. In pinned memory, and valid once `serial` is the job's. */
typedef struct cc_report {
    uint64_t serial;
    uint64_t status;   /* CCOMM_PENDING if it ran out of patience. */
    uint64_t done;     /* Of the job's `count`. */
    uint64_t position; /* What the port's completions must reach, after a flush. */
} cc_report_t;

typedef struct cc_job {
    ccomm_channel_t channel;
    ccomm_ref_t remote;
    ccomm_ref_t local;
    uint64_t value;
    uint32_t opcode;
    uint32_t count;  /* Pages, or requests still to post. */
    uint32_t slices; /* How many teams share each page of a mapped copy. */

    /* A job with a report shares its stream with other channels, and so must never block. */
    uint32_t then_flush;
    cc_report_t *report;
    uint64_t serial;
    uint64_t spin_ns;
    uint64_t waited_ns; /* How long its operation has been stalled. */
    uint64_t give_up;   /* A status with which to fail, in place of running out of patience. */

    ccomm_page_t pages[CC_JOB_PAGES];
} cc_job_t;

/* Larger parameters need newer drivers, and make every launch slower. */
CCOMM_STATIC_ASSERT(sizeof(cc_job_t) <= 4096);

#endif
