/* Refs name the data of each transfer. Include <ccomm/device.h>. */
#include <ccomm/device.h> /* Before the guard, so that this header also works on its own. */

#ifndef CCOMM_DEVICE_REF_H
#define CCOMM_DEVICE_REF_H

#include <ccomm/device/impl/arch.h>

/**
 * A ref to any memory of this rank, shared memory too. It has no bound, and only memory channels
 * take it: a port needs a registered region's ref.
 */
CCOMM_INLINE ccomm_ref_t ccomm_local(const void *address);

/**
 * Moves a ref forward. At or past the region's end, any transfer of a byte or more is refused. Past
 * the end, the address points into a sink, where stray accesses harm nothing. Unlike
 * ccomm_peer_ref(), this has no communicator, and so records no error.
 */
CCOMM_INLINE ccomm_ref_t ccomm_ref_at(ccomm_ref_t ref, uint64_t offset);

#endif
