/*
 * The object behind a ccomm_memory_t: a region that the user has allocated, registered or imported.
 */
#ifndef CC_CORE_MEMORY_H
#define CC_CORE_MEMORY_H

#include "core/region.h"

/* One who must be told when a region of this context is closed. */
typedef struct cc_subscriber {
    const void *comm; /* A handle, since the communicator may be destroyed first. */
    int peer;         /* An importer, or -1 for the communicator's own resources. */
} cc_subscriber_t;

typedef struct cc_memory {
    /* An import belongs to its communicator, and any other region to its context. */
    cc_resource_t resource;
    void *handle;
    cc_context_t *context;
    cc_comm_t *comm; /* Null unless it is an import. */
    int peer;        /* The owner of an import, or -1. */
    cc_region_t region;
    _Atomic cc_usage_t usage; /* The work that host-issued operations have left pending. */
    /* The memory was registered, so its owner frees it, and an import does not keep it alive. */
    bool is_borrowed;
    cc_list_t borrowed_node;         /* For a borrowed import, under the communicator's lock. */
    pthread_mutex_t subscriber_lock; /* Several communicators can share a region at once. */
    cc_subscriber_t *subscribers;
    size_t subscriber_count;
} cc_memory_t;

/* Frees a region that no other thread can reach, and returns the usage that its memory has. */
cc_usage_t cc_memory_free(cc_memory_t *memory, cc_usage_t usage);

/*
 * Closes a region that the library allocated for a communicator which is being destroyed, so that
 * queued kernels may still use it. It ignores null, and a region that its context is about to free.
 */
void cc_memory_retire(const void *handle);

/* Checks that the communicator can offer the region to a peer, and gives its ref. */
ccomm_status_t cc_memory_check_shareable(const cc_comm_t *comm, const void *handle,
                                         ccomm_ref_t *ref);

/* Writes what the peer's cc_memory_import() needs. */
ccomm_status_t cc_memory_offer(const char *function, const void *handle,
                               cc_connection_t *connection, cc_writer_t *offer);

/*
 * The import is in no list of resources yet. If `*imported` is set, free it even after a failure.
 */
ccomm_status_t cc_memory_import(cc_connection_t *connection, cc_reader_t *offer, bool must_map,
                                cc_memory_t **imported);

/* Fails if the memory behind the region is known to be gone, or its owner may have reused it. */
ccomm_status_t cc_memory_check_alive(const cc_memory_t *memory);

/* Arranges that closing the region calls on_region_closed() of the communicator's resources. */
ccomm_status_t cc_memory_subscribe_resources(const void *handle, const cc_comm_t *comm);

/*
 * The control thread calls these, to revoke one or all of the imports of a peer's registered
 * memory.
 */
void cc_memory_note_closed(cc_comm_t *comm, int peer, uint32_t key);
void cc_memory_note_departure(cc_comm_t *comm, int peer);

ccomm_ref_t cc_memory_ref(const cc_memory_t *memory);

#endif
