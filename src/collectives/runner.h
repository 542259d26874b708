/* What carries out plans and transfers: a GPU's kernels, or the calling thread. */
#ifndef CC_COLLECTIVES_RUNNER_H
#define CC_COLLECTIVES_RUNNER_H

#include <ccomm/collectives/types.h>

CCOMM_BEGIN_DECLS

enum {
    CC_COLL_PACKET_THREADS = 1024,
    CC_COLL_THREADS = 512,
};

struct cc_coll_batch;

typedef struct cc_coll_runner {
    ccomm_status_t (*perform)(struct cc_coll_runner *runner, const ccomm_plan_t *plan,
                              void *stream);
    ccomm_status_t (*transfer)(struct cc_coll_runner *runner, const struct cc_coll_batch *batch,
                               void *stream);
    /* Waits for what was queued outside graphs. */
    void (*drain)(struct cc_coll_runner *runner);
    void (*close)(struct cc_coll_runner *runner);
    uint32_t resident_blocks; /* How many can surely run at once. */
} cc_coll_runner_t;

cc_coll_runner_t *cc_coll_cpu_runner(void);

/* Loads the kernels now: doing so at their first launch would wait for other ranks' kernels. */
ccomm_status_t cc_coll_open_gpu_runner(int device, cc_coll_runner_t **runner);

CCOMM_END_DECLS

#endif
