/*
 * The interface to links, which carry the transfers of ports. A link belongs to a context, an
 * endpoint to a connection with one peer, and a queue to one port. registry.h says how to add a
 * link.
 *
 * No two calls into one context's links overlap: each is made by the progress thread, or while that
 * thread is paused. The device is current in all of them unless it has a proxy process, and none
 * may wait for a peer. The one exception is register_mr() of a link with CC_LINK_PINS_MEMORY, which
 * any thread may call for a region that is new.
 */
#ifndef CC_LINKS_LINK_H
#define CC_LINKS_LINK_H

#include <ccomm/comm.h>

#include "base/settings.h"
#include "base/wire.h"
#include "device/usage.h"

enum {
    CC_LINK_COUNT = CCOMM_LINK_MODELLED + 1,
    CC_MAX_POSTED = 1024, /* The most transfers in one call of post(). */
};

/* A memory region (mr) that transfers can name: either the context's own, or a peer's. */
typedef struct cc_region {
    cc_buffer_t *buffer; /* Holds the region, perhaps among others. Null if it is not mapped. */
    char *address;       /* The address that the device uses, or null. */
    char *host;          /* The address that the CPU uses, or null. */
    uint64_t bytes;
    uint32_t key;        /* Its key in this context. */
    uint32_t remote_key; /* Its key in its owner's context. */
    uint32_t owner;      /* The number that refs to it carry. */
    bool imported;
    bool on_gpu;
    bool holds_signals;   /* It holds inboxes, or other words of the library's own. */
    bool is_user_region;  /* Any port may name it as the local end, even if it is not shared. */
    bool unmappable;      /* Valid during export_mr(): that peer is sure to be unable to map it. */
    uint8_t misalignment; /* Its address at its owner, modulo 8. */
    uint8_t carried_by;   /* The cc_link_bit() of each link that can carry it. */
    /*
     * The same for links that have refused it. The context's own region is in neither mask until
     * the link is asked to register it.
     */
    uint8_t refused_by;
    /*
     * This becomes an error status once the owner of this import may have freed its memory. The
     * control thread sets it without a pause, so access it atomically.
     */
    uint8_t revoked;
    /* Why the NIC refused it, for the first transfer that needs it, or null. */
    char *why_unregistered;
    void *link_data[CC_LINK_COUNT];
} cc_region_t;

typedef enum cc_operation {
    CC_PUT,
    CC_GET,
    CC_PACKETS, /* A put in which each aligned 64-bit word lands whole. */
    CC_VALUE,   /* One aligned word, which lands after all that precedes it in the queue. */
} cc_operation_t;

/* One transfer for a link to carry out. Its ranges have been checked, and it is not empty. */
typedef struct cc_transfer {
    cc_region_t *remote;
    cc_region_t *local; /* Null for a value. */
    uint64_t remote_offset;
    union {
        uint64_t local_offset;
        uint64_t value;
    };
    uint64_t bytes;
    cc_operation_t operation;
} cc_transfer_t;

/* How much post() has taken: some whole transfers, and perhaps the start of the next. */
typedef struct cc_accepted {
    size_t transfers;
    uint64_t bytes_of_next;
} cc_accepted_t;

/* The ways in which links differ that the layers above have to know of. */
typedef enum cc_link_capability {
    /*
     * It copies through this process's mapping of the peer's memory. So it needs a pair that can
     * map, it reaches the context's own regions without an import, and a kernel's own loads and
     * stores can stand in for it.
     */
    CC_LINK_USES_MAPPINGS = 1 << 0,

    /* What it has accepted completes without the peer's help, even after the queue is closed. */
    CC_LINK_COMPLETES_ALONE = 1 << 1,

    /* Its register_mr() pins memory. That is slow, so the progress thread never calls it. */
    CC_LINK_PINS_MEMORY = 1 << 2,

    /* It calls the GPU's driver to move GPU memory, so it stalls whenever the driver does. */
    CC_LINK_CALLS_DRIVER = 1 << 3,
} cc_link_capability_t;

typedef struct cc_link_ops cc_link_ops_t;

/* This struct and the next two are each the first member of a link's own struct. */
typedef struct cc_link {
    const cc_link_ops_t *ops;
    int wake_fd; /* Readable when progress() has work that it did not start itself, or -1. */
} cc_link_t;

typedef struct cc_endpoint {
    cc_link_t *link;
} cc_endpoint_t;

/*
 * A queue carries one port's transfers, in order. Its counts start at 0 and rise, in units that the
 * link chooses.
 */
typedef struct cc_link_queue {
    cc_endpoint_t *endpoint;
    uint64_t posted;
    uint64_t completed; /* These have reached their target, so that both ranks could now exit. */
    uint64_t wanted;    /* The caller sets this. The link need not report completion beyond it. */
} cc_link_queue_t;

/* Everything that these point to outlives the link. */
typedef struct cc_link_params {
    cc_device_t *device;
    const cc_settings_t *settings;
    const cc_logger_t *logger;
    void *regions;
    cc_region_t *(*find_region)(void *regions, uint32_t key); /* Gives null for a stale key. */
} cc_link_params_t;

typedef struct cc_endpoint_params {
    int rank;
    int peer;
    bool same_node; /* If so, offers can hold descriptors. */
    /* The endpoint serves only what another link cannot, so it is usually silent. */
    bool standby;
    struct cc_bootstrap *bootstrap; /* The communicator's. It outlives the endpoint. */
} cc_endpoint_params_t;

typedef struct cc_link_queue_params {
    bool own_queue;
    uint64_t *marker;        /* A zeroed word of pinned memory, for the link's own use. */
    uint64_t *device_marker; /* The same word, as the device reaches it. */
    /*
     * The queue of the set's first port, or null for that one itself. All queues of a set close in
     * one pause.
     */
    cc_link_queue_t *first_of_set;
} cc_link_queue_params_t;

/*
 * Endpoints and queues open in two steps: each end writes an offer, and then reads the other's. A
 * link leaves null the optional functions that it does not need.
 */
struct cc_link_ops {
    ccomm_link_t id;
    unsigned capabilities; /* Bits of cc_link_capability_t. */

    /* Optional. Refuses settings that name what this machine lacks. It is called before open(). */
    ccomm_status_t (*check_settings)(const cc_settings_t *settings, const cc_logger_t *logger);

    /* Optional. Whether this machine has an RDMA NIC for the link that the settings allow. */
    bool (*has_hardware)(const cc_settings_t *settings);

    /* If this machine lacks the link, it returns CCOMM_ERR_UNSUPPORTED with the reason. */
    ccomm_status_t (*open)(const cc_link_params_t *params, cc_link_t **link);
    void (*close)(cc_link_t *link);

    /* Optional. Frees the buffers that it keeps for later endpoints. */
    void (*trim)(cc_link_t *link);

    /*
     * Optional. Serves peers, and returns whether there was work. `about_to_sleep` is set if the
     * thread will otherwise sleep.
     */
    bool (*progress)(cc_link_t *link, bool about_to_sleep);

    /* Prepares one of the context's own regions for transfers, or says why it cannot. */
    ccomm_status_t (*register_mr)(cc_link_t *link, cc_region_t *region);

    /*
     * Optional. Called once the region's key is revoked, and again until it returns CC_IDLE, which
     * means that the link has let go of the region. With `force` the link must let go now, even if
     * it has to report that a transfer is still pending.
     */
    cc_usage_t (*deregister_mr)(cc_link_t *link, cc_region_t *region, bool force);

    ccomm_status_t (*endpoint_open)(cc_link_t *link, const cc_endpoint_params_t *params,
                                    cc_writer_t *offer, cc_endpoint_t **endpoint);
    /* Optional. Reads the offer that the peer's endpoint_open() wrote. */
    ccomm_status_t (*endpoint_connect)(cc_endpoint_t *endpoint, cc_reader_t *offer);
    /* Optional. Returns CCOMM_PENDING until the peer has been reached. */
    ccomm_status_t (*endpoint_test)(cc_endpoint_t *endpoint);
    void (*endpoint_close)(cc_endpoint_t *endpoint);

    /* Optional. Lets the peer name a registered region, and writes what import_mr() needs. */
    ccomm_status_t (*export_mr)(cc_endpoint_t *endpoint, cc_region_t *region, cc_writer_t *writer);
    /* Prepares a peer's region, or says why this link cannot reach it. */
    ccomm_status_t (*import_mr)(cc_endpoint_t *endpoint, cc_region_t *region, cc_reader_t *reader);

    ccomm_status_t (*queue_open)(cc_endpoint_t *endpoint, const cc_link_queue_params_t *params,
                                 cc_writer_t *offer, cc_link_queue_t **queue);
    /* Optional. Reads the offer that the peer's queue_open() wrote. */
    ccomm_status_t (*queue_connect)(cc_link_queue_t *queue, cc_reader_t *offer);
    /* Abandons what is unfinished, and returns the usage of the memory that it named. */
    cc_usage_t (*queue_close)(cc_link_queue_t *queue);

    /*
     * Starts as many transfers as there is room for, in order. `accepted` starts as zeros, and a
     * part of a transfer must be a multiple of 8 bytes. After a failure here or in poll(), the
     * caller only closes the queue. CCOMM_ERR_PEER_LOST means that the peer's end is gone.
     */
    ccomm_status_t (*post)(cc_link_queue_t *queue, const cc_transfer_t *transfers, size_t count,
                           cc_accepted_t *accepted);

    /* Updates `completed`. It is called again and again while that is behind `posted`. */
    ccomm_status_t (*poll)(cc_link_queue_t *queue);
};

static inline uint8_t cc_link_bit(ccomm_link_t id)
{
    return (uint8_t)(1u << id);
}

static inline bool cc_endpoint_has(const cc_endpoint_t *endpoint, cc_link_capability_t capability)
{
    return endpoint->link->ops->capabilities & capability;
}

static inline ccomm_link_t cc_endpoint_link(const cc_endpoint_t *endpoint)
{
    return endpoint->link->ops->id;
}

/*
 * Calls register_mr() once for each region, and remembers the answer. A refusal sets the error text
 * only the first time, or with `explain`, which asks the link again.
 */
ccomm_status_t cc_link_register_mr(cc_link_t *link, cc_region_t *region, bool explain);

/* Copies aligned 64-bit words, each in one piece, as a reader that polls them needs. */
void cc_copy_words(void *to, const void *from, size_t bytes);

#endif
