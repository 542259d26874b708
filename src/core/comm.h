/*
 * A communicator. lifecycle.c creates and destroys it.
 *
 * Locks are taken in this order: the context's lock, `setup_lock`, a pause of the progress thread,
 * and `lock`. Nothing waits or calls the driver while it holds `lock`, so an abort, which needs no
 * other, never blocks.
 */
#ifndef CC_CORE_COMM_H
#define CC_CORE_COMM_H

#include <ccomm/device/impl/layout.h>

#include "base/clock.h"
#include "bootstrap/bootstrap.h"
#include "core/arena.h"
#include "links/model/network.h"

/* How long closing waits for port requests that were posted and never flushed. */
#define CC_CLOSE_GRACE (250 * CC_MILLISECOND)

/* What each rank tells all others at the rendezvous. */
typedef struct cc_peer_info {
    uint64_t process;
    ccomm_device_kind_t device_kind;
    ccomm_link_t forced_link;
    unsigned char device_uuid[16];
    uint64_t allows_peer_access; /* A whole word, so that no padding is sent. */
    cc_network_model_t network_model;
} cc_peer_info_t;

/* An object that a communicator owns, and closes when it is destroyed. */
typedef struct cc_resource {
    cc_list_t node;
    /*
     * When this is called, kernels may still be queued, but no other thread can reach the object.
     */
    void (*destroy)(struct cc_resource *resource);
    /* Optional. It runs with the set-up lock held. See cc_memory_subscribe_resources(). */
    void (*on_region_closed)(struct cc_resource *resource, const void *memory);
    /* Optional. It runs before any resource is destroyed, to end threads that may use the others.
     */
    void (*before_destroy)(struct cc_resource *resource);
} cc_resource_t;

/*
 * A notice tells a peer, unasked, that something was closed, or brings it an active message. This
 * is its first word. Its tag is the receiver's number for the channels, or the sender's key for the
 * region.
 */
typedef enum cc_notice {
    CC_NOTICE_SET_CLOSED,
    CC_NOTICE_SET_CLOSED_WITH_WRITES, /* Work that writes to the receiver may still be queued. */
    CC_NOTICE_REGION_CLOSED,
    CC_NOTICE_ACTIVE_MESSAGE,
} cc_notice_t;

/* The state of active_messages.c. No other lock is taken under this one. */
typedef struct cc_active {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    cc_list_t handlers;
    cc_list_t messages;
    const void *running; /* The handler that the thread is in, or null. */
    void *current;       /* The message that it is handling, or null. */
    bool is_stopped;
    bool has_thread;
    pthread_t thread;
} cc_active_t;

typedef struct cc_comm {
    cc_list_t node;
    void *handle;
    cc_context_t *context;
    cc_bootstrap_t *bootstrap;
    bool is_child; /* If so, `rank` and `size` are set under `lock` once it has formed. */
    int rank;
    int size;
    uint64_t setup_timeout;
    uint64_t created_at;
    cc_active_t active;

    pthread_mutex_t setup_lock; /* Guards the fields up to `lock`. */
    cc_arena_t arenas[2];       /* Indexed by ccomm_memory_kind_t. */
    /* The kernel that takes this word writes `fault_record`. */
    cc_arena_chunk_t fault_lock;
    cc_arena_chunk_t fault_record;
    cc_arena_chunk_t sink;              /* See cc_comm_open_sink(). */
    struct cc_connection **connections; /* Indexed by rank, or null before the first. */
    cc_list_t batches;
    cc_list_t resources;
    cc_list_t deferred_free; /* Resources closed here that a peer may still write to. */
    uint32_t next_channel;
    uint32_t mesh_channels_made; /* Gives each mesh's channels their number. */
    atomic_bool is_undrained;    /* At shutdown, the ports did not drain in time. */
    cc_failure_t dropped;        /* Describes any transfers that destruction has lost. */

    pthread_mutex_t lock; /* Guards the rest. */
    uint64_t timeout;
    bool stopped;
    bool peer_has_aborted;
    /* The program has read the error, or has aborted or destroyed the communicator. */
    bool is_acknowledged;
    cc_list_t channel_states;
    cc_list_t departures;            /* The peers that have left, and why. */
    cc_list_t borrowed_imports;      /* Imports of memory that a peer registered. */
    const ccomm_impl_fault_t *fault; /* The CPU's address of `fault_record`, or null. */
    const uint64_t *canary;          /* The words around the sink's middle, once there is one. */
    ccomm_error_t error;             /* The first error. `failure` holds its text. */
    cc_failure_t failure;
} cc_comm_t;

cc_peer_info_t cc_comm_peer_info(const cc_comm_t *comm, int rank);

ccomm_status_t cc_comm_check_rank(const cc_comm_t *comm, int rank);

/* Like cc_handle_use(), for calls that need the rendezvous to have finished. */
ccomm_status_t cc_comm_use_in(const char *function, const void *handle, cc_comm_t **used);
#define cc_comm_use(handle, comm) cc_comm_use_in(__func__, handle, comm)

#endif
