/* The object behind a ccomm_memory_t. */
#ifndef CC_CORE_MEMORY_H
#define CC_CORE_MEMORY_H

#include "core/region.h"

typedef struct cc_memory {
    cc_member_t member; /* Of the communicator for an import, and otherwise of the context. */
    void *handle;
    cc_context_t *context;
    cc_comm_t *comm; /* Null unless it is an import. */
    int peer;
    cc_region_t region;
    atomic_bool has_stray_kernels;  /* The library's own may be queued on it, or be replayed. */
    atomic_bool has_abandoned_work; /* An immediate operation gave up, and may still run. */
} cc_memory_t;

/*
 * It must be in no list that another thread can reach. `in_use` is as for cc_region_close().
 * Returns true if a transfer that no stream of the user's orders may still touch the memory.
 */
bool cc_memory_free(cc_memory_t *memory, bool in_use);

/* Whether the handle names a region that the communicator can offer. If so, gives its ref. */
ccomm_status_t cc_memory_check_shareable(const cc_comm_t *comm, const void *handle,
                                         ccomm_ref_t *ref);

ccomm_status_t cc_memory_offer(const char *function, const void *handle,
                               cc_connection_t *connection, cc_writer_t *offer);

/* The import is in no list yet. Free `*imported`, if it is set, even if this fails. */
ccomm_status_t cc_memory_import(cc_connection_t *connection, cc_reader_t *offer,
                                cc_memory_t **imported);

ccomm_ref_t cc_memory_ref(const cc_memory_t *memory);

#endif
