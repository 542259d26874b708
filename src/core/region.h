/* Giving memory a key, and passing it to a peer. A region starts zeroed, and must not move. */
#ifndef CC_CORE_REGION_H
#define CC_CORE_REGION_H

#include "core/connection.h"

/* Names `bytes` at `address` within one of the context's buffers, which stays the caller's. */
ccomm_status_t cc_region_open(cc_context_t *context, cc_buffer_t *buffer, char *address,
                              size_t bytes, cc_region_t *region);

/* Describes a region to the peer, for mapping and for each link. It fails if none of them works. */
ccomm_status_t cc_region_export(cc_connection_t *connection, cc_region_t *region,
                                cc_writer_t *writer);

/* Opens what the peer exported. Unless `must_map` is set, a region that cannot be is no error. */
ccomm_status_t cc_region_import(cc_connection_t *connection, cc_reader_t *reader, bool must_map,
                                cc_region_t *region);

/* The first half of cc_region_close(). Returns false if a transfer outlasts the deadline. */
bool cc_region_revoke(cc_context_t *context, cc_region_t *region, uint64_t deadline);

/*
 * Revokes the key, gives transfers until the deadline to finish, and unmaps an import. `in_use`
 * says that kernels may still be queued on it. Returns true if anything may still touch the memory.
 * Ignores a region that was never opened.
 */
bool cc_region_close(cc_context_t *context, cc_region_t *region, uint64_t deadline, bool in_use);

#endif
