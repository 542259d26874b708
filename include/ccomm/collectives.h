/*
 * The host API of libccomm_collectives. It keeps the conventions of <ccomm/ccomm.h>.
 *
 * - All ranks make the same collective calls on an object in the same order, with the same size,
 *   type, operator, root and algorithm. A rank that would receive data from a call that differs
 *   from its own fails with CCOMM_ERR_MISMATCH. Buffers may have any alignment.
 * - A call that is refused for its arguments still counts in that order, so the peers that do make
 *   it fail. If all ranks were refused, the object stays usable.
 * - `stream` is a cudaStream_t. A call queues its work, allocates nothing, and can be captured. If
 *   its kernel fails, ccomm_coll_error() and every later call return that error.
 * - On a CPU rank a call ignores `stream`, and returns when it is done.
 * - Calls on one object run in the order they were made, whatever their threads and streams. A
 *   graph's replay takes its place in that order when it is launched.
 */
#ifndef CCOMM_COLLECTIVES_H
#define CCOMM_COLLECTIVES_H

#include <ccomm/ccomm.h>
#include <ccomm/collectives/types.h>

#define CCOMM_COLL_API __attribute__((visibility("default")))

CCOMM_BEGIN_DECLS

/** The channels and scratch that one communicator's collectives share. */
typedef struct ccomm_coll ccomm_coll_t;

/** Whether a graph's replays are ordered with the object's other calls. */
typedef enum ccomm_graph_mixing {
    CCOMM_GRAPH_MIXING_AUTO = 0, /**< As CCOMM_COLL_GRAPH_MIXING says, and on without it. */
    CCOMM_GRAPH_MIXING_ON = 1,
    CCOMM_GRAPH_MIXING_OFF = 2, /**< You order them. Work that overlaps gets CCOMM_ERR_INVALID. */
} ccomm_graph_mixing_t;

/** Whether a short call's kernel may start while the kernel before it is ending, on Hopper and
 * later. */
typedef enum ccomm_dependent_launch {
    CCOMM_DEPENDENT_LAUNCH_AUTO = 0, /**< As CCOMM_COLL_DEPENDENT_LAUNCH says, and on without it. */
    CCOMM_DEPENDENT_LAUNCH_ON = 1,
    CCOMM_DEPENDENT_LAUNCH_OFF = 2,
} ccomm_dependent_launch_t;

/**
 * All ranks must give the same values, except for `graph_mixing` and `dependent_launch`. Their
 * tuning files may lie at different paths, but must have the same rules.
 */
typedef struct ccomm_coll_config {
    size_t struct_size;
    size_t scratch_bytes; /**< GPU and pinned memory together: CCOMM_COLL_SCRATCH, or 64 MiB. */
    int max_blocks;       /**< CCOMM_COLL_BLOCKS; or 32, 16 across nodes, and 1 on CPUs. */
    ccomm_algorithm_t algorithm; /**< For the calls that it can serve: CCOMM_COLL_ALGORITHM. */
    ccomm_graph_mixing_t graph_mixing;
    ccomm_dependent_launch_t dependent_launch;
    const char *tuning_file; /**< From `ccomm-bench tune`. Null: CCOMM_COLL_TUNING. "": none. */
} ccomm_coll_config_t;

#define CCOMM_COLL_CONFIG_INIT                                                           \
    {sizeof(ccomm_coll_config_t), 0,   0, CCOMM_ALGORITHM_AUTO, CCOMM_GRAPH_MIXING_AUTO, \
     CCOMM_DEPENDENT_LAUNCH_AUTO, NULL}

/**
 * Blocks until every rank has called it. A communicator runs one creation or registration at a
 * time, and refuses a second.
 *
 * A call that is refused for its own arguments or settings returns at once, and the other ranks go
 * on waiting for the corrected one. Any other failure is reported on all ranks, and all can call
 * again, unless a rank was lost or missed the deadline.
 */
CCOMM_COLL_API ccomm_status_t ccomm_coll_create(ccomm_comm_t *comm,
                                                const ccomm_coll_config_t *config,
                                                ccomm_coll_t **coll);

/** The same without waiting. Until ccomm_coll_test() succeeds, only test or destroy the object. */
CCOMM_COLL_API ccomm_status_t ccomm_coll_start(ccomm_comm_t *comm,
                                               const ccomm_coll_config_t *config,
                                               ccomm_coll_t **coll);

/** Advances a creation or a registration, and gives CCOMM_PENDING until it has ended. */
CCOMM_COLL_API ccomm_status_t ccomm_coll_test(ccomm_coll_t *coll);

/**
 * Gives the error that has ended the object's calls, or CCOMM_OK. It is ccomm_comm_error(), except
 * that the death of a rank counts only once a call or a wait has needed that rank. It waits neither
 * for the GPU nor for another call on the object, so it works while a call is stuck.
 */
CCOMM_COLL_API ccomm_status_t ccomm_coll_error(ccomm_coll_t *coll);

/** Waits for this rank's queued calls and ordered replays, and then gives ccomm_coll_error(). */
CCOMM_COLL_API ccomm_status_t ccomm_coll_synchronize(ccomm_coll_t *coll);

/**
 * Waits for this rank's queued calls, which ccomm_comm_abort() can end, but does not wait for any
 * peer. Your graphs and kernels must have finished with the object. It may be destroyed before or
 * after its communicator. A graph that is replayed afterwards does nothing, and ccomm_coll_error()
 * then gives CCOMM_ERR_INVALID for the context's other objects.
 */
CCOMM_COLL_API ccomm_status_t ccomm_coll_destroy(ccomm_coll_t *coll);

/**
 * Lets peers read inputs straight from `memory`, and write results straight into it. It may block
 * until every rank has given a region; these may differ in size. A call can go zero-copy if the
 * buffers that peers would access lie in registered regions on every rank, at any multiples of 16,
 * and all ranks map each other. Otherwise it goes through scratch. All ranks must call it, in the
 * same order. It fails as ccomm_coll_create() does, and then registers nothing.
 */
CCOMM_COLL_API ccomm_status_t ccomm_coll_register(ccomm_coll_t *coll, ccomm_memory_t *memory);

/** The same without waiting. Until ccomm_coll_test() succeeds, calls and registrations fail. */
CCOMM_COLL_API ccomm_status_t ccomm_coll_register_start(ccomm_coll_t *coll, ccomm_memory_t *memory);

/** How many regions a rank can have registered with ccomm_coll_register_local(). */
#define CCOMM_COLL_MAX_LOCAL_REGIONS 191

/**
 * Registers a region for this rank alone, at any time, and waits for nothing. The peers map it in
 * the background, with no call of theirs. Until all have, and if one cannot, calls take it through
 * scratch. Graphs and plans that are made meanwhile gain from it once it is mapped.
 */
CCOMM_COLL_API ccomm_status_t ccomm_coll_register_local(ccomm_coll_t *coll, ccomm_memory_t *memory);

/**
 * Waits until all peers have mapped a local region, and gives CCOMM_PENDING if `timeout_ns` passes
 * first. That may be 0 or CCOMM_NEVER. CCOMM_ERR_UNSUPPORTED means that the region stays registered
 * but gains nothing, and ccomm_last_error() says why. A communicator's error also ends the wait.
 * A region from ccomm_coll_register() needs no wait, and is refused.
 */
CCOMM_COLL_API ccomm_status_t ccomm_coll_await_mapped(ccomm_coll_t *coll, ccomm_memory_t *memory,
                                                      uint64_t timeout_ns);

/**
 * Undoes either kind of registration. It waits for this rank's queued calls, and for any call that
 * one of its graphs or plans is running. Peers take no part, so each rank may deregister at a time
 * of its own. A graph or a plan that used this region goes through scratch from then on.
 */
CCOMM_COLL_API ccomm_status_t ccomm_coll_deregister(ccomm_coll_t *coll, ccomm_memory_t *memory);

/*
 * A buffer with a part for each rank holds them in rank order, and `count` or `bytes` is the size
 * of one part. A call is in place if buffers of equal size are the same, or if the smaller buffer
 * is this rank's part of the larger. Any other overlap is refused. A buffer that only the root uses
 * may be null on the other ranks.
 */
CCOMM_COLL_API ccomm_status_t ccomm_all_reduce(ccomm_coll_t *coll, const void *send, void *receive,
                                               size_t count, ccomm_type_t type, ccomm_op_t op,
                                               void *stream);
CCOMM_COLL_API ccomm_status_t ccomm_reduce_scatter(ccomm_coll_t *coll, const void *send,
                                                   void *receive, size_t count, ccomm_type_t type,
                                                   ccomm_op_t op, void *stream);
CCOMM_COLL_API ccomm_status_t ccomm_reduce(ccomm_coll_t *coll, const void *send, void *receive,
                                           size_t count, ccomm_type_t type, ccomm_op_t op, int root,
                                           void *stream);
CCOMM_COLL_API ccomm_status_t ccomm_all_gather(ccomm_coll_t *coll, const void *send, void *receive,
                                               size_t bytes, void *stream);
CCOMM_COLL_API ccomm_status_t ccomm_all_to_all(ccomm_coll_t *coll, const void *send, void *receive,
                                               size_t bytes, void *stream);
CCOMM_COLL_API ccomm_status_t ccomm_broadcast(ccomm_coll_t *coll, const void *send, void *receive,
                                              size_t bytes, int root, void *stream);
CCOMM_COLL_API ccomm_status_t ccomm_gather(ccomm_coll_t *coll, const void *send, void *receive,
                                           size_t bytes, int root, void *stream);
CCOMM_COLL_API ccomm_status_t ccomm_scatter(ccomm_coll_t *coll, const void *send, void *receive,
                                            size_t bytes, int root, void *stream);
CCOMM_COLL_API ccomm_status_t ccomm_barrier(ccomm_coll_t *coll, void *stream);

/**
 * Each rank's part has room for `capacity` rows of `row_bytes`. The first `send_counts[r]` rows of
 * part r go to rank r, and `receive_counts[r]` is set to the rows that came from it. The counts are
 * two separate arrays that only the kernel touches. A count over the capacity moves no row and is
 * received as 0, and both of its ends fail with CCOMM_ERR_RANGE.
 */
CCOMM_COLL_API ccomm_status_t ccomm_all_to_all_v(ccomm_coll_t *coll, const void *send,
                                                 const uint32_t *send_counts, void *receive,
                                                 uint32_t *receive_counts, size_t capacity,
                                                 size_t row_bytes, void *stream);

/** Any of the calls above, with its rarer options. Fields that a collective lacks are ignored. */
typedef struct ccomm_coll_call {
    size_t struct_size;
    ccomm_collective_t collective;
    ccomm_algorithm_t algorithm; /**< One that cannot serve it is CCOMM_ERR_UNSUPPORTED. */
    const void *send;
    void *receive;
    size_t count; /**< Elements of `type` in one part; for all-to-all-v, in one row. */
    ccomm_type_t type;
    ccomm_op_t op;
    int root;
    int scalar_on_device; /**< If so, the kernel reads `scalar`. Otherwise the call does. */
    const void *scalar;   /**< This rank's factor for CCOMM_OP_PREMULTIPLIED_SUM: one of `type`. */
    const uint32_t *send_counts;
    uint32_t *receive_counts;
    size_t capacity;
} ccomm_coll_call_t;

#define CCOMM_COLL_CALL_INIT    \
    {sizeof(ccomm_coll_call_t), \
     CCOMM_BARRIER,             \
     CCOMM_ALGORITHM_AUTO,      \
     NULL,                      \
     NULL,                      \
     0,                         \
     CCOMM_UINT8,               \
     CCOMM_OP_SUM,              \
     0,                         \
     0,                         \
     NULL,                      \
     NULL,                      \
     NULL,                      \
     0}

/** Runs `call`. The rules of its collective's own function apply. */
CCOMM_COLL_API ccomm_status_t ccomm_coll_run(ccomm_coll_t *coll, const ccomm_coll_call_t *call,
                                             void *stream);

CCOMM_COLL_API ccomm_status_t ccomm_coll_plan_versioned(ccomm_coll_t *coll,
                                                        const ccomm_coll_call_t *call,
                                                        int layout_version, ccomm_plan_t *plan);

/**
 * Says how a call would run. A kernel of your own can pass the plan to ccomm_coll_perform(). A
 * failure here does not count as a refused call, so the peers do not hear of it.
 */
static inline ccomm_status_t ccomm_coll_plan(ccomm_coll_t *coll, const ccomm_coll_call_t *call,
                                             ccomm_plan_t *plan)
{
    return ccomm_coll_plan_versioned(coll, call, CCOMM_COLL_LAYOUT_VERSION, plan);
}

/** As CCOMM_COLL_ALGORITHM spells it, such as "two-phase". Never null. */
CCOMM_COLL_API const char *ccomm_algorithm_name(ccomm_algorithm_t algorithm);

/** The longest row that ccomm_all_reduce_rms_norm() takes. */
#define CCOMM_NORM_MAX_ROW_BYTES (128u << 10)

/**
 * The buffers hold `tokens` rows of `hidden` elements of `type`, one after another, except for
 * `weight`, which is one row. They start at multiples of 16 bytes, and so does every row.
 * `receive` may be `send`, and `residual_out` may be `residual` or `send`. No other output may
 * overlap another buffer.
 */
typedef struct ccomm_rms_norm {
    size_t struct_size;
    const void *send;     /**< This rank's terms of the sum. */
    const void *residual; /**< Added to the sum. It may be null. */
    const void *weight;
    void *receive;      /**< The result. With `fp8_output`, it is still needed as workspace. */
    void *residual_out; /**< The sum with the residual added. It may be null. */
    size_t tokens;
    size_t hidden;
    ccomm_type_t type;           /**< CCOMM_BFLOAT16, CCOMM_FLOAT16 or CCOMM_FLOAT32. */
    float epsilon;               /**< Added to a row's mean square. */
    float weight_offset;         /**< Added to each weight: 0, or 1 for Gemma. */
    ccomm_algorithm_t algorithm; /**< Of the all-reduce, as in ccomm_coll_call_t. */
    void *fp8_output;            /**< If set, the result goes here instead, as `fp8_type`. */
    const float *fp8_scale;      /**< On the device. It divides `fp8_output`; null means 1. */
    ccomm_type_t fp8_type;
    int reserved;
} ccomm_rms_norm_t;

#define CCOMM_RMS_NORM_INIT    \
    {sizeof(ccomm_rms_norm_t), \
     NULL,                     \
     NULL,                     \
     NULL,                     \
     NULL,                     \
     NULL,                     \
     0,                        \
     0,                        \
     CCOMM_BFLOAT16,           \
     1e-6F,                    \
     0,                        \
     CCOMM_ALGORITHM_AUTO,     \
     NULL,                     \
     NULL,                     \
     CCOMM_FLOAT8_E4M3,        \
     0}

/**
 * Sums `send` over all ranks, adds the residual, and applies RMSNorm to each row, in one kernel.
 * With `x = all_reduce(send) + residual`, `residual_out` gets `x`, and `receive` gets
 * `x / sqrt(mean(x * x) + epsilon) * (weight + weight_offset)`.
 *
 * The sum and `x` are each rounded to `type`. The rest is computed in fp32, and rounded once.
 * Within a node, a row's bits do not depend on the other rows, or on their number. All ranks give
 * the same `tokens`, `hidden`, `type` and `algorithm`.
 */
CCOMM_COLL_API ccomm_status_t ccomm_all_reduce_rms_norm(ccomm_coll_t *coll,
                                                        const ccomm_rms_norm_t *call, void *stream);

typedef struct ccomm_coll_transfer {
    void *data; /**< A send only reads it. */
    size_t bytes;
    int peer;
    int is_send;
} ccomm_coll_transfer_t;

/**
 * Runs a group of any number of sends and receives. Those with one peer in one direction go in
 * order, and all others progress independently. Only the ranks that it names take part. The n-th
 * send to a peer matches that peer's n-th receive from this rank, and fails there with
 * CCOMM_ERR_MISMATCH if the lengths differ. A send to this rank itself needs its receive in the
 * same group. A receive that overlaps another of the group's transfers is refused.
 */
CCOMM_COLL_API ccomm_status_t ccomm_send_receive(ccomm_coll_t *coll,
                                                 const ccomm_coll_transfer_t *transfers,
                                                 size_t count, void *stream);

enum ccomm_transfers_flag {
    /** The object's next calls run beside the group, until ccomm_send_receive_join(). */
    CCOMM_TRANSFERS_BESIDE = 1,
    /** Overlapping buffers are accepted, as NCCL does. What they deliver is undefined. */
    CCOMM_TRANSFERS_MAY_OVERLAP = 2,
};

/** ccomm_send_receive() with flags of enum ccomm_transfers_flag. */
CCOMM_COLL_API ccomm_status_t ccomm_send_receive_with(ccomm_coll_t *coll,
                                                      const ccomm_coll_transfer_t *transfers,
                                                      size_t count, unsigned flags, void *stream);

/**
 * Makes `stream` wait for the group that was started with CCOMM_TRANSFERS_BESIDE, if there is one.
 * A CPU rank waits itself, and gets the group's status. A capture must join what it has started.
 */
CCOMM_COLL_API ccomm_status_t ccomm_send_receive_join(ccomm_coll_t *coll, void *stream);

/**
 * Skips this rank's next `calls` collective calls, and these transfers, of which only the peer and
 * the direction are read. It is for a layer that refuses calls by itself: peers that make those
 * calls fail with CCOMM_ERR_MISMATCH, and peers that skip them too stay in step. It waits for no
 * peer.
 */
CCOMM_COLL_API ccomm_status_t ccomm_coll_skip(ccomm_coll_t *coll, size_t calls,
                                              const ccomm_coll_transfer_t *transfers, size_t count,
                                              void *stream);

CCOMM_END_DECLS

#endif
