/* Giving memory a key, and passing it to a peer. A region starts zeroed, and must not move. */
#ifndef CC_CORE_REGION_H
#define CC_CORE_REGION_H

#include "core/connection.h"

/*
 * Names `bytes` at `address` within one of the context's buffers, which stays the caller's. Any
 * port may name the region as its local end, so it is registered with the NIC: now, or by the
 * set-up that first reaches a peer by RDMA.
 */
ccomm_status_t cc_region_open(cc_context_t *context, cc_buffer_t *buffer, char *address,
                              size_t bytes, cc_region_t *region);

/* The same for memory that serves one connection. Only the next two functions register it. */
ccomm_status_t cc_region_open_private(cc_context_t *context, cc_buffer_t *buffer, char *address,
                                      size_t bytes, cc_region_t *region);

/* Makes a private region, which no kernel knows yet, ready to be the local end of transfers. */
void cc_region_register(cc_connection_t *connection, cc_region_t *region);

/* Describes a region to the peer, for mapping and for each link. It fails if none of them works. */
ccomm_status_t cc_region_export(cc_connection_t *connection, cc_region_t *region,
                                cc_writer_t *writer);

/* Opens what the peer exported. Unless `must_map` is set, a region that cannot be is no error. */
ccomm_status_t cc_region_import(cc_connection_t *connection, cc_reader_t *reader, bool must_map,
                                cc_region_t *region);

/* Warns that one of the context's regions takes the connection's second route. */
void cc_region_warn_unregistered(const cc_connection_t *connection, const cc_region_t *region,
                                 const char *reason);

/* Says why an import whose `revoked` is set can no longer be the end of a transfer. */
ccomm_status_t cc_region_fail_revoked(const cc_region_t *region, int peer);

static inline ccomm_status_t cc_region_check_revoked(const cc_region_t *region, int peer)
{
    return __atomic_load_n(&region->revoked, __ATOMIC_RELAXED) == CCOMM_OK
               ? CCOMM_OK
               : cc_region_fail_revoked(region, peer);
}

/*
 * Revokes the key, gives transfers until the deadline to finish, and unmaps an import. Returns
 * `usage` together with that of any transfer which is late. Ignores a region that was never opened.
 */
cc_usage_t cc_region_close(cc_context_t *context, cc_region_t *region, uint64_t deadline,
                           cc_usage_t usage);

#endif
