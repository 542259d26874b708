/*
 * Regions: memory with a key, which a port's requests can name, and which can be exported to a
 * peer. An export carries a way to map the memory, and what each of the connection's links needs to
 * reach it. A region starts zeroed, and must not move.
 */
#ifndef CC_CORE_REGION_H
#define CC_CORE_REGION_H

#include "core/connection.h"

/*
 * Gives a key to `bytes` at `address`, within a buffer that stays the caller's. Any port may name
 * the region as its local end, so it is registered with the NIC: either now, or by the first set-up
 * that reaches a peer by RDMA.
 */
ccomm_status_t cc_region_open(cc_context_t *context, cc_buffer_t *buffer, char *address,
                              size_t bytes, cc_region_t *region);

/*
 * Like cc_region_open(), for memory that serves one connection. It is registered with the NIC only
 * by cc_region_register() or cc_region_export().
 */
ccomm_status_t cc_region_open_private(cc_context_t *context, cc_buffer_t *buffer, char *address,
                                      size_t bytes, cc_region_t *region);

/* Makes a private region, which no kernel knows yet, ready to be the local end of transfers. */
void cc_region_register(cc_connection_t *connection, cc_region_t *region);

/*
 * Writes what the peer needs to map the region, and to reach it by each link. It fails if none of
 * those ways works.
 */
ccomm_status_t cc_region_export(cc_connection_t *connection, cc_region_t *region,
                                cc_writer_t *writer);

/* Opens what the peer exported. A region that cannot be mapped is an error only with `must_map`. */
ccomm_status_t cc_region_import(cc_connection_t *connection, cc_reader_t *reader, bool must_map,
                                cc_region_t *region);

/* Warns that the NIC has refused one of the context's regions, which takes the second route. */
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
