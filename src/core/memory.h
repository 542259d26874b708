#ifndef CC_CORE_MEMORY_H
#define CC_CORE_MEMORY_H

#include "core/region.h"

/* Who must hear when one of the context's regions is closed. */
typedef struct cc_subscriber {
    const void *comm; /* A handle, since the communicator may be destroyed first. */
    int peer;         /* An importer, or -1 for the communicator's own members. */
} cc_subscriber_t;

typedef struct cc_memory {
    cc_resource_t resource; /* Of the communicator for an import, and otherwise of the context. */
    void *handle;
    cc_context_t *context;
    cc_comm_t *comm; /* Null unless it is an import. */
    int peer;
    cc_region_t region;
    _Atomic cc_usage_t usage; /* What host-issued operations have left on it. */
    bool is_borrowed; /* Its owner registered it, and so frees it. Imports do not keep it alive. */
    cc_list_t borrowed_node;         /* Of such an import, under the communicator's lock. */
    pthread_mutex_t subscriber_lock; /* Several communicators can share an own region at once. */
    cc_subscriber_t *subscribers;
    size_t subscriber_count;
} cc_memory_t;

/* Frees a region that no other thread can reach, and returns the usage that its memory has. */
cc_usage_t cc_memory_free(cc_memory_t *memory, cc_usage_t usage);

/* Whether the handle names a region that the communicator can offer. If so, gives its ref. */
ccomm_status_t cc_memory_check_shareable(const cc_comm_t *comm, const void *handle,
                                         ccomm_ref_t *ref);

ccomm_status_t cc_memory_offer(const char *function, const void *handle,
                               cc_connection_t *connection, cc_writer_t *offer);

/* The import is in no list yet. Free `*imported`, if it is set, even if this fails. */
ccomm_status_t cc_memory_import(cc_connection_t *connection, cc_reader_t *offer,
                                cc_memory_t **imported);

/* Fails if the memory behind the region is known to be gone, or to be its owner's to reuse. */
ccomm_status_t cc_memory_check_alive(const cc_memory_t *memory);

/* Has the region's close call on_region_closed() of the communicator's members. */
ccomm_status_t cc_memory_subscribe_resources(const void *handle, const cc_comm_t *comm);

/* For the control thread. These revoke one, or all, of the imports of a peer's registered memory.
 */
void cc_memory_note_closed(cc_comm_t *comm, int peer, uint32_t key);
void cc_memory_note_departure(cc_comm_t *comm, int peer);

ccomm_ref_t cc_memory_ref(const cc_memory_t *memory);

#endif
