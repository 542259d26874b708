#ifndef CC_CORE_COMM_H
#define CC_CORE_COMM_H

#include <ccomm/device/impl/layout.h>

#include "base/clock.h"
#include "bootstrap/bootstrap.h"
#include "core/arena.h"

/* How long closing waits for port requests that were posted and never flushed. */
#define CC_CLOSE_GRACE (250 * CC_MILLISECOND)

/* What every rank knows of every other. */
typedef struct cc_peer_info {
    uint64_t process;
    ccomm_device_kind_t device_kind;
    ccomm_link_t forced_link;
    unsigned char device_uuid[16];
    uint64_t allows_peer_access; /* A whole word, so that no padding is sent. */
} cc_peer_info_t;

/* Something that a communicator closes when it is destroyed. */
typedef struct cc_resource {
    cc_list_t node;
    /* Kernels may still be queued, and no other thread can reach the communicator. */
    void (*destroy)(struct cc_resource *resource);
    /* Optional. Called with the set-up lock: see cc_memory_subscribe_resources(). */
    void (*on_region_closed)(struct cc_resource *resource, const void *memory);
} cc_resource_t;

/* The first word of a notice. Its tag is the number of the receiver's channels, or a region's key.
 */
typedef enum cc_notice {
    CC_NOTICE_SET_CLOSED,
    CC_NOTICE_SET_CLOSED_WITH_WRITES, /* Copies or kernels that write to the receiver may be queued.
                                       */
    CC_NOTICE_REGION_CLOSED,
} cc_notice_t;

typedef struct cc_comm {
    cc_list_t node;
    void *handle;
    cc_context_t *context;
    cc_bootstrap_t *bootstrap;
    bool is_child; /* If so, rank and size are set under `lock` as it forms. */
    int rank;
    int size;
    uint64_t setup_timeout;
    uint64_t created_at;

    pthread_mutex_t setup_lock;
    cc_arena_t arenas[2]; /* By ccomm_memory_kind_t. */
    cc_arena_chunk_t fault_lock;
    cc_arena_chunk_t fault_record;
    cc_arena_chunk_t sink;
    struct cc_connection **connections; /* By rank, once there is one. */
    cc_list_t batches;
    cc_list_t resources;
    cc_list_t deferred_free; /* Members that are closed here, but that a peer may still write to. */
    uint32_t next_channel;
    uint32_t mesh_channels_made; /* How many sets of channels meshes have numbered. */
    atomic_bool is_undrained;    /* When it was shut, its ports did not drain in time. */
    cc_failure_t dropped;        /* Says what destroying its members has left undelivered. */

    pthread_mutex_t lock;
    uint64_t timeout;
    bool stopped;
    bool peer_has_aborted;
    bool is_acknowledged; /* The program has read its error, or has aborted or destroyed it. */
    cc_list_t channel_states;
    cc_list_t departures;
    cc_list_t borrowed_imports; /* Those of memory that a peer registered. */
    const ccomm_impl_fault_t *fault;
    const uint64_t *canary; /* The words around the sink's middle, once there is one. */
    ccomm_error_t error;
    cc_failure_t failure;
} cc_comm_t;

cc_peer_info_t cc_comm_peer_info(const cc_comm_t *comm, int rank);

ccomm_status_t cc_comm_check_rank(const cc_comm_t *comm, int rank);

ccomm_status_t cc_comm_use_in(const char *function, const void *handle, cc_comm_t **used);
#define cc_comm_use(handle, comm) cc_comm_use_in(__func__, handle, comm)

#endif
