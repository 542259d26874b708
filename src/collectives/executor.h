/* An executor runs an object's calls: in a GPU's kernels, or on the calling thread. */
#ifndef CC_COLLECTIVES_EXECUTOR_H
#define CC_COLLECTIVES_EXECUTOR_H

#include <ccomm/collectives.h>
#include <ccomm/collectives/arch.h>

CCOMM_BEGIN_DECLS

enum {
    CC_COLL_PACKET_THREADS = 1024,
    CC_COLL_THREADS = 512,
    CC_COLL_GROUP_BYTES = 512, /* The part of a row that a warp normalises at a time. */
    /* The most that a block of a short call can keep in shared memory for its norm. */
    CC_COLL_STAGE_BYTES = 32 << 10,
    CC_COLL_LARGEST_CLUSTER = 8,
};

/* A signature and a message's label have 48 bits for a size. */
#define CC_COLL_MAX_BYTES (((size_t)1 << 48) - 1)

/* The norm that follows an all-reduce. See ccomm_rms_norm_t and norm_kernel.h. */
typedef struct cc_coll_norm {
    uint32_t row_bytes; /* 0 if the call has no norm, and then the rest is not set. */
    uint32_t cluster;   /* The number of blocks that share a row: a power of two. */
    const char *residual;
    char *residual_out;
    const char *weight;
    char *fp8_output;
    const float *fp8_scale;
    ccomm_type_t fp8_type;
    float epsilon;
    float weight_offset;
} cc_coll_norm_t;

/* The argument of the library's own kernels. Unlike a plan it is not ABI, so it can grow. */
typedef struct cc_coll_launch {
    /* See ccomm/collectives/failure.h. An executor replaces it in a capture, and on a CPU. */
    uint64_t generation;
    /* The next kernel is known to be harmless, so it may start at once. See gpu_launch.cu. */
    bool launches_next_early;
    ccomm_plan_t plan;
    cc_coll_norm_t norm;
} cc_coll_launch_t;

/* A kernel calls this before it reads anything that can change. */
CCOMM_INLINE void cc_coll_await_turn(const cc_coll_launch_t *launch)
{
    ccoll_await_earlier_kernels();
    if (launch->launches_next_early)
        ccoll_launch_dependents();
}

struct cc_coll_p2p;
struct cc_coll_entry;
struct cc_moe_launch;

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
    ccomm_status_t (*run_moe)(struct cc_coll_executor *executor, struct cc_moe_launch *launch,
                              void *stream);
    /* Waits for all queued work. That includes graphs' replays only if graph mixing is on. */
    ccomm_status_t (*drain)(struct cc_coll_executor *executor);
    /*
     * Whether a replay may be unfinished, which is known only if graph mixing is on. Any thread may
     * call it, without the object's lock.
     */
    bool (*has_queued_replay)(struct cc_coll_executor *executor);
    void (*close)(struct cc_coll_executor *executor);
    uint32_t resident_blocks; /* How many blocks can surely run at once. */
    uint32_t room;            /* This rank's share of those, which the object sets. */
    bool has_clusters;        /* It can run CC_COLL_LARGEST_CLUSTER blocks as a cluster. */
    /* The stream in which a call is skipped if CUDA has refused the caller's stream. */
    void *own_stream;
} cc_coll_executor_t;

ccomm_status_t cc_coll_open_cpu_executor(cc_coll_executor_t **executor);

/*
 * Loads the kernels at once, because loading one at its first launch would wait for the kernels of
 * other ranks on the GPU, which may be waiting for it.
 */
ccomm_status_t cc_coll_open_gpu_executor(int device, const ccomm_coll_config_t *config,
                                         cc_coll_executor_t **executor);

CCOMM_END_DECLS

#endif
