/* What stands behind a ccomm_coll_t. Whoever uses one holds its lock, so calls take turns. */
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
    bool is_mapped; /* It has memory channels. */
    ccomm_pipe_set_t *pipe;
    ccomm_memory_t *scratch; /* Imported, if it is near. */
} cc_coll_peer_t;

typedef struct cc_coll_region {
    ccomm_memory_t *memory;
    uintptr_t address;
    size_t bytes;
    ccomm_memory_t **imports; /* By rank, or null if the ranks are not all near. */
    uint64_t serial;
} cc_coll_region_t;

/* Offsets and sizes that all ranks share. */
typedef struct cc_coll_layout {
    size_t slot_bytes[CCOLL_SCOPES];
    size_t scratch_areas[CCOLL_SCOPES]; /* In scratch. */
    size_t host_areas[CCOLL_SCOPES]; /* In each half of the far region: inboxes, then outboxes. */
    size_t host_half;
    size_t packet_words;
    size_t tiles;                         /* Of each lane's cells. */
    size_t cursors, table, table_entries; /* For sends and receives. See p2p_kernel.h. */
    size_t states, peer_slots, mailboxes, assignments, pipes, regions, put_bytes, outputs, packets,
        scratch_bytes;
    uint32_t positions;
} cc_coll_layout_t;

struct cc_coll {
    cc_coll_t *next;
    ccomm_coll_t *handle;
    unsigned users; /* These three are guarded by the list of objects. */
    pthread_mutex_t lock;

    ccomm_comm_t *comm;
    ccomm_context_t *context;
    ccomm_coll_config_t config;
    cc_coll_executor_t *executor;
    struct cc_coll_run *run; /* The creation or registration in progress, or null. */
    ccomm_setup_t *setup;    /* The batch that it waits for. */
    bool is_ready;
    struct cc_coll_failure_table *failure_table;
    atomic_bool saw_stale_replay;

    uint64_t id; /* The same on all ranks, and unlike that of the communicator's other objects. */
    int rank;
    int size;
    int node_count;
    int smallest_node;
    int largest_node;
    int gpu_ranks;
    uint32_t blocks;
    bool nodes_are_mapped; /* On every node, each rank maps every other's scratch. */

    cc_coll_layout_t layout;
    ccomm_mesh_t *channels;
    ccomm_mesh_t *host_mesh;
    ccomm_memory_t *scratch;
    ccomm_memory_t *host_region; /* Pinned, so that a proxy needs neither GPUDirect nor CUDA. */
    char *scratch_address;
    ccomm_plan_t plan_template;

    /*
     * It steers the choice of algorithm, so it is set only once all ranks have voted that a
     * registration succeeded, and it stays set, since each deregisters when it likes.
     */
    bool has_registered;
    cc_coll_region_t new_region; /* It enters `regions` when its registration succeeds. */
    int new_index;               /* Where, or -1 until the ranks have agreed on that. */
    uint64_t usable_regions;
    uint64_t registrations;
    cc_coll_region_t regions[CCOMM_COLL_MAX_REGIONS];

    cc_coll_peer_t peers[];
};

/* Lists a new object, and gives it its handle. */
void cc_coll_open(cc_coll_t *coll);

/* Whether the handle came through fork(). Closing it then succeeds and does nothing. */
bool cc_coll_is_inherited(const ccomm_coll_t *handle);

/* Locks the object behind a handle, or says why there is none. */
ccomm_status_t cc_coll_use(const ccomm_coll_t *handle, cc_coll_t **used);

/* The same, for an object that is set up. */
ccomm_status_t cc_coll_use_set_up(const ccomm_coll_t *handle, cc_coll_t **used);

/* The same, for one that has not failed either. */
ccomm_status_t cc_coll_use_ready(const ccomm_coll_t *handle, cc_coll_t **used);

/* Unlocks it, and passes `status` on. */
ccomm_status_t cc_coll_unuse(cc_coll_t *coll, ccomm_status_t status);

/* Closes the handle of an object in use, and returns once no other thread has it. */
void cc_coll_close(cc_coll_t *coll);

/* Passes a runner's status on. A CPU rank's failure has its text in the communicator. */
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

/* Where this rank's kernels reach a region, or null. Each plan asks, so it calls no driver. */
static inline char *cc_coll_address(ccomm_memory_t *memory)
{
    ccomm_memory_info_t info = CCOMM_MEMORY_INFO_INIT;
    return ccomm_memory_info(memory, &info) == CCOMM_OK ? info.address : NULL;
}

/* failure_table.c */

/* Gives the object its entry, and its blank plan the table. The first object makes the table. */
ccomm_status_t cc_coll_add_to_failure_table(cc_coll_t *coll);

/* Frees the entry, if it has one. A failure in it counts as seen from now on. */
void cc_coll_remove_from_failure_table(cc_coll_t *coll);

/* What ccomm_coll_error() gives. It also takes the ticket for a launch that follows. */
ccomm_status_t cc_coll_check(cc_coll_t *coll, uint64_t *generation);

/* layout.c */

/* These two need only the config and the peer's kind of channel. */
int cc_coll_pipe_streams(const cc_coll_t *coll);
size_t cc_coll_pipe_capacity(const cc_coll_t *coll, int peer);

/* Sets `layout`, once the ranks have agreed on the lanes and on who is near. */
ccomm_status_t cc_coll_lay_out(cc_coll_t *coll);

/* Writes the tables and the blank plan, once the regions are shared. */
ccomm_status_t cc_coll_write_tables(cc_coll_t *coll);

/* regions.c */

/* Closes a region's imports, if it has any, and empties it. */
void cc_coll_close_region(const cc_coll_t *coll, cc_coll_region_t *region);

/* Posts the requests that share `mine` with a peer, and import the region that it shares. */
ccomm_status_t cc_coll_post_share_and_import(ccomm_setup_t *setup, int peer, ccomm_memory_t *mine,
                                             ccomm_memory_t **theirs);

/* Tells a plan which region holds its output of `bytes`. */
void cc_coll_find_region(const cc_coll_t *coll, size_t bytes, ccomm_plan_t *plan);

/* plan.c */

/* Checks a call, and chooses its algorithm and grid from facts that all ranks share. */
ccomm_status_t cc_coll_make_plan(const cc_coll_t *coll, const ccomm_coll_call_t *call,
                                 ccomm_plan_t *plan);

/* p2p.c */

/* ccomm_coll_skip() for what this library has just refused. It keeps the refusal's text. */
void cc_coll_skip_refused(cc_coll_t *coll, size_t calls, const ccomm_coll_transfer_t *transfers,
                          size_t count, void *stream);

#endif
