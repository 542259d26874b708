/*
 * What carries a port's transfers. A link belongs to a context, an endpoint to a connection with
 * one peer, and a queue to one port channel.
 *
 * No two calls into one context's links overlap: each is made by the progress thread, or while it
 * is paused. The device is current in all of them. None may wait for a peer. The one exception is
 * register_mr() of a link that registers memory, which any thread may call for a region that is
 * new.
 */
#ifndef CC_LINKS_LINK_H
#define CC_LINKS_LINK_H

#include <ccomm/comm.h>

#include "base/settings.h"
#include "base/wire.h"
#include "device/usage.h"

enum {
    CC_LINK_COUNT = CCOMM_LINK_VERBS + 1,
    CC_MAX_POSTED = 1024, /* Transfers in one call of post(). */
};

/* Memory that transfers can name: the context's own, or a peer's. */
typedef struct cc_region {
    cc_buffer_t *buffer; /* Holds the region, perhaps among others. Null if it is not mapped. */
    char *address;       /* For the device, or null. */
    char *host;          /* For the CPU, or null. */
    uint64_t bytes;
    uint32_t key;        /* In this context. */
    uint32_t remote_key; /* In its owner's context. */
    uint32_t owner;
    bool imported;
    bool on_gpu;
    bool holds_signals;
    bool is_user_region;  /* Any port may name it as the local end, without its being shared. */
    bool unmappable;      /* During export_mr(): that peer is sure to be unable to map it. */
    uint8_t misalignment; /* Of its start from a 64-bit word, at its owner. */
    uint8_t carried_by;   /* A bit for each ccomm_link_t. */
    uint8_t refused_by;   /* An own region is in neither mask until a link is asked to admit it. */
    /*
     * A status, once the owner of this import may have freed its memory. The control thread sets
     * it without a pause, so access it atomically.
     */
    uint8_t revoked;
    char *why_unregistered; /* Or null. Kept for the transfer that first finds it refused. */
    void *link_data[CC_LINK_COUNT];
} cc_region_t;

typedef enum cc_operation {
    CC_PUT,
    CC_GET,
    CC_PACKETS, /* A put in which each aligned 64-bit word lands whole. */
    CC_VALUE,   /* One aligned word, after all that precedes it in the queue has finished. */
} cc_operation_t;

/* Its ranges have been checked, and it is not empty. */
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

/* Each of these three is the first member of a link's own struct. */
typedef struct cc_link {
    const cc_link_ops_t *ops;
    int wake_fd; /* Readable when progress() has work that it did not start itself, or -1. */
} cc_link_t;

typedef struct cc_endpoint {
    cc_link_t *link;
} cc_endpoint_t;

/* The counts start at 0 and rise in order, in units of the link's choice. */
typedef struct cc_link_queue {
    cc_endpoint_t *endpoint;
    uint64_t posted;
    uint64_t completed; /* Landed where they were going, so that both ranks could now exit. */
    uint64_t wanted;    /* Set by the caller. Past this, `completed` may lag for ever. */
} cc_link_queue_t;

/* All that these point to outlives the link. */
typedef struct cc_link_params {
    cc_device_t *device;
    const cc_settings_t *settings;
    const cc_logger_t *logger;
    void *regions;
    cc_region_t *(*find_region)(void *regions, uint32_t key); /* Null for a stale key. */
} cc_link_params_t;

typedef struct cc_endpoint_params {
    int rank;
    int peer;
    bool same_node; /* If so, offers can hold descriptors. */
    bool standby;   /* It serves only what another link cannot, so it is usually silent. */
    struct cc_bootstrap *bootstrap; /* The communicator's. It outlives the endpoint. */
} cc_endpoint_params_t;

typedef struct cc_link_queue_params {
    bool own_queue;
    uint64_t *marker;        /* A zeroed word of pinned memory, for the link's use. */
    uint64_t *device_marker; /* The same word, as the device reaches it. */
    cc_link_queue_t
        *first_of_set; /* Null for that queue itself. A set's queues all close in one pause. */
} cc_link_queue_params_t;

/*
 * Endpoints and queues open in two steps: each end writes an offer, and then reads the other's. A
 * link leaves out the optional functions that it does not need.
 */
struct cc_link_ops {
    ccomm_link_t id;
    unsigned capabilities; /* Bits of cc_link_capability_t. */

    /* Optional. Refuses settings that name what this machine lacks. It is called before open(). */
    ccomm_status_t (*check_settings)(const cc_settings_t *settings, const cc_logger_t *logger);

    /* Optional. Whether this machine has hardware for the link that the settings allow. */
    bool (*has_hardware)(const cc_settings_t *settings);

    /* CCOMM_ERR_UNSUPPORTED says why this machine lacks the link. */
    ccomm_status_t (*open)(const cc_link_params_t *params, cc_link_t **link);
    void (*close)(cc_link_t *link);

    /* Optional. Lets go of buffers that it keeps for later endpoints. */
    void (*trim)(cc_link_t *link);

    /* Optional. Serves peers, and tells whether there was work. `about_to_sleep` precedes a sleep.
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
    /* Optional, as is the next, which returns CCOMM_PENDING until the peer has been reached. */
    ccomm_status_t (*endpoint_connect)(cc_endpoint_t *endpoint, cc_reader_t *offer);
    ccomm_status_t (*endpoint_test)(cc_endpoint_t *endpoint);
    void (*endpoint_close)(cc_endpoint_t *endpoint);

    /* Optional. Lets the peer name an admitted region, and writes what import_mr() needs. */
    ccomm_status_t (*export_mr)(cc_endpoint_t *endpoint, cc_region_t *region, cc_writer_t *writer);
    /* Prepares a peer's region, or says why this link cannot reach it. */
    ccomm_status_t (*import_mr)(cc_endpoint_t *endpoint, cc_region_t *region, cc_reader_t *reader);

    ccomm_status_t (*queue_open)(cc_endpoint_t *endpoint, const cc_link_queue_params_t *params,
                                 cc_writer_t *offer, cc_link_queue_t **queue);
    /* Optional. */
    ccomm_status_t (*queue_connect)(cc_link_queue_t *queue, cc_reader_t *offer);
    /* Abandons what is unfinished, and returns the usage of the memory that it named. */
    cc_usage_t (*queue_close)(cc_link_queue_t *queue);

    /*
     * Starts as much as there is room for, from the front. `accepted` starts as zeros, and part of
     * a transfer is a multiple of 8 bytes. After a failure here or in poll(), the queue is only
     * closed. CCOMM_ERR_PEER_LOST means that the peer's end is gone.
     */
    ccomm_status_t (*post)(cc_link_queue_t *queue, const cc_transfer_t *transfers, size_t count,
                           cc_accepted_t *accepted);

    /* Called again and again while `completed` is behind `posted`. */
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

/* Asks the link once, and remembers. Only the first refusal, or one with `explain`, says why. */
ccomm_status_t cc_link_register_mr(cc_link_t *link, cc_region_t *region, bool explain);

/* Copies whole, aligned words, as a reader that polls them needs. */
void cc_copy_words(void *to, const void *from, size_t bytes);

#endif
