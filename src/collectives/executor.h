/* What carries out plans and transfers: a GPU's kernels, or the calling thread. */
#ifndef CC_COLLECTIVES_EXECUTOR_H
#define CC_COLLECTIVES_EXECUTOR_H

#include <ccomm/collectives/types.h>

CCOMM_BEGIN_DECLS

enum {
    CC_COLL_PACKET_THREADS = 1024,
    CC_COLL_THREADS = 512,
};

/* A signature and a message's label have 48 bits for a size. */
#define CC_COLL_MAX_BYTES (((size_t)1 << 48) - 1)

/* The private plan, which the library's own kernels take. No program has it, so it can grow. */
typedef struct cc_coll_launch {
    ccomm_plan_t plan;
    uint64_t
        generation; /* See collectives/failure.h. A runner replaces it where it does not apply. */
} cc_coll_launch_t;

struct cc_coll_p2p;
struct cc_coll_entry;

typedef struct cc_coll_executor {
    ccomm_status_t (*perform)(struct cc_coll_executor *executor, cc_coll_launch_t *launch,
                              void *stream);
    /* Takes a batch whose `table` is the room in scratch. The entries may be freed afterwards. */
    ccomm_status_t (*transfer)(struct cc_coll_executor *executor, struct cc_coll_p2p *p2p,
                               const struct cc_coll_entry *entries, void *stream);
    /* Ends the batch that runs beside other calls, if there is one. */
    ccomm_status_t (*join)(struct cc_coll_executor *executor, void *stream);
    /* Waits for what was queued, but not for replays that it does not order. */
    void (*drain)(struct cc_coll_executor *executor);
    /* Whether a replay that it orders may not have finished. Any thread may ask, with no lock. */
    bool (*has_queued_replay)(struct cc_coll_executor *executor);
    void (*close)(struct cc_coll_executor *executor);
    uint32_t resident_blocks; /* How many can surely run at once. */
    void *own_stream;         /* It can take the skip of a call whose stream CUDA has refused. */
} cc_coll_executor_t;

ccomm_status_t cc_coll_open_cpu_executor(cc_coll_executor_t **executor);

/* Loads the kernels now: doing so at their first launch would wait for other ranks' kernels. */
ccomm_status_t cc_coll_open_gpu_executor(int device, bool orders_replays,
                                         cc_coll_executor_t **executor);

typedef enum cc_coll_kernel {
    CC_COLL_SHORT, /* These six take a cc_coll_launch_t. */
    CC_COLL_SHORT_IN_TWO_HOPS,
    CC_COLL_IN_PACKETS,
    CC_COLL_IN_DENSE_PACKETS,
    CC_COLL_WITH_ZERO_COPY,
    CC_COLL_IN_SLOTS,
    CC_COLL_TRANSFER, /* These two take a cc_coll_p2p_t. */
    CC_COLL_SKIP,
    CC_COLL_STORE_ENTRIES, /* Takes one too, and copies its `entries` to its `table`. */
    CC_COLL_KERNELS,
} cc_coll_kernel_t;

const void *cc_coll_kernel(cc_coll_kernel_t kernel);
const void *cc_coll_dense_kernel(cc_coll_kernel_t kernel);

CCOMM_END_DECLS

#endif
