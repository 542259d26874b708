/*
 * The object behind a ccomm_coll_t, and the functions that this library's files share. A thread
 * that uses an object holds its lock, so calls on it run one at a time.
 *
 *   lifecycle.c      creates and destroys an object, in the stages of staged_setup.c
 *   layout.c         divides its scratch, and writes the tables that kernels read
 *   regions.c        registers buffers, which zero_copy.c offers in a call
 *   local_regions.c  registers buffers for one rank alone, and has locks of its own
 *   region_table.c   changes the kernels' table of regions, for both of those
 *   calls.c          the public collective calls, which plan.c and choice.c turn into plans
 *   norm.c           checks the norm after an all-reduce, whose device code is norm_kernel.h
 *   tuning.c         reads the files whose rules replace the thresholds of choice.c
 *   p2p.c            groups of sends and receives, whose device code is p2p_kernel.h
 *   executor.h       runs plans and groups: cpu.c, or gpu.cu with gpu_launch.cu and the kernels
 *   failure_table.c  tracks which failures the program has seen
 *   object.c         finds and locks the object behind a handle
 *
 * The algorithms themselves are in include/ccomm/collectives, where device.h leads to them.
 */
#ifndef CC_COLLECTIVES_COLL_H
#define CC_COLLECTIVES_COLL_H

#include <ccomm/collectives.h>
#include <linux/limits.h>
#include <pthread.h>
#include <stdatomic.h>

#include "executor.h"
#include "fail.h"
#include "tuning.h"

typedef struct cc_coll cc_coll_t;

typedef struct cc_coll_peer {
    int node;
    int local_rank;
    int local_size;
    bool is_mapped; /* This rank has memory channels to it, and not ports. */
    ccomm_pipe_set_t *pipe;
    ccomm_memory_t *scratch; /* The peer's scratch, imported if the two ranks share it. */
} cc_coll_peer_t;

typedef struct cc_coll_region {
    ccomm_memory_t *memory;
    uintptr_t address;
    size_t bytes;
    /* The peers' regions by rank, or null if not all ranks share scratch. */
    ccomm_memory_t **imports;
    uint64_t serial;
} cc_coll_region_t;

/*
 * The offsets and sizes of everything in the scratch and the host region. All ranks have the same.
 */
typedef struct cc_coll_layout {
    size_t slot_bytes[CCOLL_SCOPES];
    size_t scratch_areas[CCOLL_SCOPES]; /* Where each scope's slots start in the scratch. */
    /*
     * Where they start in each half of the host region. The first half holds the receive slots, and
     * the second the send slots that puts start from.
     */
    size_t host_areas[CCOLL_SCOPES];
    size_t host_half;
    size_t packet_words;
    size_t tiles;                         /* The tiles of dense packets in one slot. */
    size_t cursors, table, table_entries; /* For sends and receives. See p2p_kernel.h. */
    size_t states, peer_slots, mailboxes, assignments, pipes, regions, round_states, peer_buffers,
        offers, packets, scratch_bytes;
    uint32_t positions;
} cc_coll_layout_t;

struct cc_coll {
    ccomm_coll_t *handle;
    pthread_mutex_t lock;
    bool is_closed; /* Tells a call that was waiting for the lock that the object is destroyed. */

    ccomm_comm_t *comm;
    ccomm_context_t *context;
    ccomm_coll_config_t config; /* But for `tuning_file`, which is the caller's to free. */
    char tuning_path[PATH_MAX];
    cc_coll_tuning_t tuning; /* It is the same on all ranks. */
    cc_coll_executor_t *executor;
    struct cc_coll_run *run; /* The creation or registration in progress, or null. */
    ccomm_setup_t *setup;    /* The set-up batch that `run` is waiting for. */
    atomic_bool is_ready;
    struct cc_coll_failure_table *failure_table;
    atomic_bool saw_stale_replay;

    /* It is the same on all ranks, and differs from those of the communicator's other objects. */
    uint64_t id;
    int rank;
    int size;
    int node_count;
    int smallest_node;
    int largest_node;
    int gpu_ranks;
    /* The most blocks that a call can use. */
    uint32_t blocks;
    uint32_t room; /* The blocks that every rank can surely run at once, beside those of its GPU's
                      other ranks. */
    bool has_clusters;     /* Every rank's executor has. */
    bool nodes_are_mapped; /* On every node, each rank maps every other's scratch. */

    cc_coll_layout_t layout;
    ccomm_mesh_t *channels;
    ccomm_mesh_t *host_mesh;
    ccomm_memory_t *scratch;
    /*
     * The slots for ranks that do not share scratch with this one. They are in pinned memory, so
     * that a proxy needs neither GPUDirect nor CUDA.
     */
    ccomm_memory_t *host_region;
    char *scratch_address;
    /* The fields that all of the object's plans have in common. */
    ccomm_plan_t plan_template;

    cc_coll_region_t new_region; /* It enters `regions` when its registration succeeds. */
    int new_index;               /* Its index there, or -1 until the ranks have agreed on one. */
    uint64_t usable_regions;
    uint64_t registrations;
    cc_coll_region_t regions[CCOMM_COLL_MAX_REGIONS];
    struct cc_coll_local *local;

    cc_coll_peer_t peers[];
};

/* Gives a new object its handle. */
ccomm_status_t cc_coll_open(cc_coll_t *coll);

/* Whether the handle came through fork(). Closing it then succeeds and does nothing. */
bool cc_coll_is_inherited(const ccomm_coll_t *handle);

/* These two keep the object from being freed, without its lock. The second returns `status`. */
ccomm_status_t cc_coll_hold(const ccomm_coll_t *handle, cc_coll_t **held);
ccomm_status_t cc_coll_let_go(cc_coll_t *coll, ccomm_status_t status);

#define cc_coll_fail_not_set_up()                                                           \
    cc_coll_fail(CCOMM_ERR_INVALID,                                                         \
                 "the ccomm_coll_t is not set up: call ccomm_coll_test() until it returns " \
                 "CCOMM_OK, and destroy it if its creation fails")

/* Locks the object behind a handle, or says why there is none. */
ccomm_status_t cc_coll_use(const ccomm_coll_t *handle, cc_coll_t **used);

/* cc_coll_use(), which also fails while a creation or a registration is unfinished. */
ccomm_status_t cc_coll_use_set_up(const ccomm_coll_t *handle, cc_coll_t **used);

/* cc_coll_use_set_up(), which also fails if the object has failed. */
ccomm_status_t cc_coll_use_ready(const ccomm_coll_t *handle, cc_coll_t **used);

/* Unlocks the object, and returns `status`. */
ccomm_status_t cc_coll_unuse(cc_coll_t *coll, ccomm_status_t status);

/* Closes the handle of an object in use, and returns once no other thread has it. */
void cc_coll_close(cc_coll_t *coll);

/*
 * Returns an executor's status. If that is a failure and the object has recorded an error, it
 * returns that error with its message, which a CPU rank's call leaves only in the communicator.
 */
ccomm_status_t cc_coll_explain(cc_coll_t *coll, ccomm_status_t status);

/* Whether two ranks write to each other's scratch. */
static inline bool cc_coll_shares_scratch(const cc_coll_t *coll, int peer)
{
    return peer == coll->rank ||
           (coll->nodes_are_mapped && coll->peers[peer].node == coll->peers[coll->rank].node);
}

static inline bool cc_coll_all_share_scratch(const cc_coll_t *coll)
{
    return coll->nodes_are_mapped && coll->node_count == 1;
}

static inline bool cc_coll_has_two_levels(const cc_coll_t *coll)
{
    return coll->nodes_are_mapped && coll->node_count > 1;
}

/*
 * The address at which this rank's kernels reach a region, or null if they cannot or it is closed.
 * It makes no driver call, so planning a call can afford it.
 */
static inline char *cc_coll_address(ccomm_memory_t *memory)
{
    ccomm_memory_info_t info = CCOMM_MEMORY_INFO_INIT;
    return ccomm_memory_info(memory, &info) == CCOMM_OK ? info.address : NULL;
}

static inline uint64_t cc_parts_of(uint64_t bytes, uint64_t part)
{
    return (bytes + part - 1) / part;
}

static inline uint64_t cc_rounded_up(uint64_t bytes, uint64_t grain)
{
    return cc_parts_of(bytes, grain) * grain;
}

static inline uint64_t cc_at_most(uint64_t value, uint64_t most)
{
    return value < most ? value : most;
}

static inline bool cc_coll_overlap(const void *one, size_t one_bytes, const void *other,
                                   size_t other_bytes)
{
    return (uintptr_t)one < (uintptr_t)other + other_bytes &&
           (uintptr_t)other < (uintptr_t)one + one_bytes;
}

/* The size of a call's input or output, whose parts lie `pitch` apart. */
static inline uint64_t cc_coll_buffer_bytes(const ccomm_plan_t *plan, uint64_t pitch)
{
    return plan->bytes + pitch * (plan->peers.size - 1);
}

/* The object's shape, as a tuning file names it. It is final once the scratch is laid out. */
static inline cc_coll_job_t cc_coll_job_of(const cc_coll_t *coll)
{
    cc_coll_devices_t devices = coll->gpu_ranks == coll->size ? CC_COLL_ON_GPUS
                                : coll->gpu_ranks == 0        ? CC_COLL_ON_CPUS
                                                              : CC_COLL_ON_BOTH;
    return (cc_coll_job_t){devices, (uint32_t)coll->size, (uint32_t)coll->node_count, coll->blocks};
}

/* failure_table.c */

/* Gives the object an entry in its context's table, which the first object creates. */
ccomm_status_t cc_coll_add_to_failure_table(cc_coll_t *coll);

/* Frees the object's entry, if it has one. A failure in it counts as seen from now on. */
void cc_coll_remove_from_failure_table(cc_coll_t *coll);

/* Returns what ccomm_coll_error() does, and gives the generation for a launch that follows. */
ccomm_status_t cc_coll_check(cc_coll_t *coll, uint64_t *generation);

/* layout.c */

/*
 * These two may be called before cc_coll_lay_out(). They depend only on the config and on the
 * peer's kind of channel.
 */
int cc_coll_pipe_streams(const cc_coll_t *coll);
size_t cc_coll_pipe_capacity(const cc_coll_t *coll, int peer);

/*
 * Sets `layout`, once the ranks have agreed on the number of blocks and on who shares scratch. It
 * lowers the number of blocks if the scratch is too small for them.
 */
ccomm_status_t cc_coll_lay_out(cc_coll_t *coll);

/* Writes the kernels' tables and fills in the plan template, once the peers' memory is imported. */
ccomm_status_t cc_coll_write_tables(cc_coll_t *coll);

/* local_regions.c */

/* Starts to answer the peers' local registrations. The object needs its handle and its tables. */
ccomm_status_t cc_coll_open_local(cc_coll_t *coll);

/* Deregisters the local regions, and unmaps the peers'. No other thread may have the object. */
void cc_coll_close_local(cc_coll_t *coll);

bool cc_coll_has_local(const cc_coll_t *coll, const ccomm_memory_t *memory);

/* Deregisters a local region. It waits for the calls that are running, and not for queued ones. */
ccomm_status_t cc_coll_remove_local(cc_coll_t *coll, const ccomm_memory_t *memory);

/* cc_coll_find_place() among the local regions, even those that the peers have yet to map. */
ccoll_place_t cc_coll_find_local_place(const cc_coll_t *coll, const void *buffer, size_t bytes);

/* region_table.c */

/* Sets a word of this rank's table of regions, which CCOLL_REGION_SERIALS describes. */
ccomm_status_t cc_coll_write_region_table(const cc_coll_t *coll, size_t index, uint64_t word);

/* Reads a word of a block's state, which a running call may be writing. */
ccomm_status_t cc_coll_read_state(const cc_coll_t *coll, size_t block, size_t index,
                                  uint64_t *word);

/* Waits until each of this rank's blocks has left the call that it is in now. */
ccomm_status_t cc_coll_await_running_calls(const cc_coll_t *coll);

/* regions.c */

/* Closes a region's imports, if it has any, and empties it. */
void cc_coll_close_region(const cc_coll_t *coll, cc_coll_region_t *region);

/* Posts the requests that share `mine` with a peer, and import the region that it shares. */
ccomm_status_t cc_coll_post_share_and_import(ccomm_setup_t *setup, int peer, ccomm_memory_t *mine,
                                             ccomm_memory_t **theirs);

/* Where a buffer lies among the registered regions. Peers can use only one at a multiple of 16. */
ccoll_place_t cc_coll_find_place(const cc_coll_t *coll, const void *buffer, size_t bytes);

/* zero_copy.c */

/*
 * Gives a plan's buffers their places, and the plan its route, unless this rank already knows that
 * zero-copy cannot serve. With `output_suffices`, it offers an output even without the input.
 */
void cc_coll_offer_buffers(const cc_coll_t *coll, ccomm_plan_t *plan, bool output_suffices);

/* choice.c */

/* The choice for a call that forces no algorithm: a tuning file's, or else the built-in one. */
cc_coll_choice_t cc_coll_automatic_choice(const cc_coll_t *coll, const ccomm_plan_t *plan);

/* Completes a plan whose arguments have been checked, with its algorithm and grid. It also sets the
 * norm's `cluster`. */
ccomm_status_t cc_coll_choose(const cc_coll_t *coll, ccomm_algorithm_t asked, ccomm_plan_t *plan,
                              cc_coll_norm_t *norm);

/* plan.c */

/* Checks a call, and chooses its algorithm and grid. The norm's `row_bytes` is 0 if it has none. */
ccomm_status_t cc_coll_make_plan(const cc_coll_t *coll, const ccomm_coll_call_t *call,
                                 ccomm_plan_t *plan, cc_coll_norm_t *norm);

/* norm.c */

/* Checks a ccomm_rms_norm_t, and splits it into an all-reduce and the norm that follows. */
ccomm_status_t cc_coll_read_norm(const ccomm_rms_norm_t *given, ccomm_coll_call_t *call,
                                 cc_coll_norm_t *norm);

/* p2p.c */

/* ccomm_coll_skip() for calls that this library has just refused. It keeps the error message. */
void cc_coll_skip_refused(cc_coll_t *coll, size_t calls, const ccomm_coll_transfer_t *transfers,
                          size_t count, void *stream);

#endif
