/*
 * The object behind a ccomm_coll_t, and the functions that this library's files share. A thread
 * that uses an object holds its lock, so calls on it run one at a time.
 *
 *   lifecycle.c      creates and destroys an object, in the stages of staged_setup.c
 *   layout.c         divides its scratch, and writes the tables that kernels read
 *   regions.c        registers buffers for zero-copy
 *   calls.c          the public collective calls, which plan.c turns into plans
 *   p2p.c            groups of sends and receives, whose device code is p2p_kernel.h
 *   executor.h       runs plans and groups: cpu.c, or gpu.cu with kernels.cu and dense_kernels.cu
 *   failure_table.c  tracks which failures the program has seen
 *   object.c         finds and locks the object behind a handle
 *
 * The algorithms themselves are in include/ccomm/collectives, where device.h leads to them.
 */
#ifndef CC_COLLECTIVES_COLL_H
#define CC_COLLECTIVES_COLL_H

#include <ccomm/collectives.h>
#include <pthread.h>
#include <stdatomic.h>

#include "executor.h"
#include "fail.h"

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
    size_t states, peer_slots, mailboxes, assignments, pipes, regions, round_states, outputs,
        packets, scratch_bytes;
    uint32_t positions;
} cc_coll_layout_t;

struct cc_coll {
    ccomm_coll_t *handle;
    pthread_mutex_t lock;
    bool is_closed; /* Tells a call that was waiting for the lock that the object is destroyed. */

    ccomm_comm_t *comm;
    ccomm_context_t *context;
    ccomm_coll_config_t config;
    cc_coll_executor_t *executor;
    struct cc_coll_run *run; /* The creation or registration in progress, or null. */
    ccomm_setup_t *setup;    /* The set-up batch that `run` is waiting for. */
    bool is_ready;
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

    /*
     * This affects the choice of algorithm, so all ranks must agree on it. It is set once all have
     * voted that a registration succeeded. It is never cleared, because ranks deregister at
     * different times.
     */
    bool has_registered;
    cc_coll_region_t new_region; /* It enters `regions` when its registration succeeds. */
    int new_index;               /* Its index there, or -1 until the ranks have agreed on one. */
    uint64_t usable_regions;
    uint64_t registrations;
    cc_coll_region_t regions[CCOMM_COLL_MAX_REGIONS];

    cc_coll_peer_t peers[];
};

/* Gives a new object its handle. */
ccomm_status_t cc_coll_open(cc_coll_t *coll);

/* Whether the handle came through fork(). Closing it then succeeds and does nothing. */
bool cc_coll_is_inherited(const ccomm_coll_t *handle);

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

/* regions.c */

/* Closes a region's imports, if it has any, and empties it. */
void cc_coll_close_region(const cc_coll_t *coll, cc_coll_region_t *region);

/* Posts the requests that share `mine` with a peer, and import the region that it shares. */
ccomm_status_t cc_coll_post_share_and_import(ccomm_setup_t *setup, int peer, ccomm_memory_t *mine,
                                             ccomm_memory_t **theirs);

/* Records in a plan which registered region holds its output of `bytes`, if one does. */
void cc_coll_find_region(const cc_coll_t *coll, size_t bytes, ccomm_plan_t *plan);

/* plan.c */

/* Checks a call, and chooses its algorithm and grid. */
ccomm_status_t cc_coll_make_plan(const cc_coll_t *coll, const ccomm_coll_call_t *call,
                                 ccomm_plan_t *plan);

/* p2p.c */

/* ccomm_coll_skip() for calls that this library has just refused. It keeps the error message. */
void cc_coll_skip_refused(cc_coll_t *coll, size_t calls, const ccomm_coll_transfer_t *transfers,
                          size_t count, void *stream);

#endif
