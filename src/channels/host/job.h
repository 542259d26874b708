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

typedef enum cc_verb {
    CC_VERB_PUT,
    CC_VERB_GET,
    CC_VERB_VALUE,
    CC_VERB_SIGNAL,
    CC_VERB_WAIT,
    CC_VERB_FLUSH,
    CC_VERB_FAIL_FLUSH, /* Blames the port for not completing the requests before `value`. */
    CC_VERB_POISON,
} cc_verb_t;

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
    uint32_t verb;
    uint32_t count;  /* Pages, or requests still to post. */
    uint32_t slices; /* How many teams share each page of a mapped copy. */

    /* A job with a report shares its stream with other channels, and so must never block. */
    uint32_t then_flush;
    cc_report_t *report;
    uint64_t serial;
    uint64_t patience_ns;
    uint64_t waited_ns; /* How long its operation has been stalled. */
    uint64_t give_up;   /* A status with which to fail, in place of running out of patience. */

    ccomm_page_t pages[CC_JOB_PAGES];
} cc_job_t;

/* Larger parameters need newer drivers, and make every launch slower. */
CCOMM_STATIC_ASSERT(sizeof(cc_job_t) <= 4096);

#endif
