/* An executor runs plans and groups of transfers: in a GPU's kernels, or on the calling thread. */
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

/* The argument of the library's own kernels. Unlike a plan it is not ABI, so it can grow. */
typedef struct cc_coll_launch {
    ccomm_plan_t plan;
    /* See ccomm/collectives/failure.h. An executor replaces it in a capture, and on a CPU. */
    uint64_t generation;
} cc_coll_launch_t;

struct cc_coll_p2p;
struct cc_coll_entry;

typedef struct cc_coll_executor {
    ccomm_status_t (*perform)(struct cc_coll_executor *executor, cc_coll_launch_t *launch,
                              void *stream);
    /*
     * Runs a group of transfers. `p2p->table` is the room that the scratch has for the entries. The
     * caller may free `entries` afterwards.
     */
    ccomm_status_t (*transfer)(struct cc_coll_executor *executor, struct cc_coll_p2p *p2p,
                               const struct cc_coll_entry *entries, void *stream);
    /* Waits, in `stream`, for the group that runs beside other calls, if there is one. */
    ccomm_status_t (*join)(struct cc_coll_executor *executor, void *stream);
    /* Waits for all queued work. That includes graphs' replays only if graph mixing is on. */
    void (*drain)(struct cc_coll_executor *executor);
    /*
     * Whether a replay may be unfinished, which is known only if graph mixing is on. Any thread may
     * call it, without the object's lock.
     */
    bool (*has_queued_replay)(struct cc_coll_executor *executor);
    void (*close)(struct cc_coll_executor *executor);
    uint32_t resident_blocks; /* How many blocks can surely run at once. */
    /* The stream in which a call is skipped if CUDA has refused the caller's stream. */
    void *own_stream;
} cc_coll_executor_t;

ccomm_status_t cc_coll_open_cpu_executor(cc_coll_executor_t **executor);

/*
 * Loads the kernels at once, because loading one at its first launch would wait for the kernels of
 * other ranks on the GPU, which may be waiting for it.
 */
ccomm_status_t cc_coll_open_gpu_executor(int device, bool orders_replays,
                                         cc_coll_executor_t **executor);

typedef enum cc_coll_kernel {
    CC_COLL_SHORT, /* These six take a cc_coll_launch_t. */
    CC_COLL_SHORT_IN_TWO_HOPS,
    CC_COLL_IN_PACKETS,
    CC_COLL_IN_DENSE_PACKETS,
    CC_COLL_WITH_ZERO_COPY,
    CC_COLL_IN_SLOTS,
    CC_COLL_TRANSFER, /* These three take a cc_coll_p2p_t. */
    CC_COLL_SKIP,
    CC_COLL_STORE_ENTRIES, /* Copies the argument's `entries` to its `table`. */
    CC_COLL_KERNELS,
} cc_coll_kernel_t;

const void *cc_coll_kernel(cc_coll_kernel_t kernel);
const void *cc_coll_dense_kernel(cc_coll_kernel_t kernel);

CCOMM_END_DECLS

#endif
