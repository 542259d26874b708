/*
 * The host API. Kernels, and the code of CPU ranks, include <ccomm/device.h>.
 *
 * Conventions of every function:
 * - It may be called from any thread, and leaves that thread's current GPU alone.
 * - On failure it returns a status, and ccomm_last_error() gives the cause and the remedy.
 * - A rank or an index that names nothing, even a negative one, gives CCOMM_ERR_RANGE, as do bytes
 *   past the end of a region. A size or a count above its documented maximum gives CCOMM_ERR_LIMIT.
 *   Any other bad argument, and any bad environment variable, gives CCOMM_ERR_INVALID.
 * - Outputs come last, and are written only on success.
 * - Objects are opaque. Using one after it was closed is an error that is reported, not a crash.
 *   Closing a null pointer does nothing.
 * - Objects belong to the process that created them. In a forked child, closing one does nothing,
 *   and any other use gives CCOMM_ERR_INVALID.
 * - A config starts with its size, so initialise it with its macro. Zero in any other field, or a
 *   null config, asks for the default, which a CCOMM_ environment variable may set. A nonzero
 *   field that this library does not know, `reserved` included, gives CCOMM_ERR_MISMATCH.
 * - Do not call a function whose name ends in _versioned. Call the inline function without that
 *   suffix, which passes the version of these headers.
 */
#ifndef CCOMM_CCOMM_H
#define CCOMM_CCOMM_H

#include <ccomm/active_messages.h>
#include <ccomm/channel.h>
#include <ccomm/comm.h>
#include <ccomm/context.h>
#include <ccomm/counters.h>
#include <ccomm/group.h>
#include <ccomm/memory.h>
#include <ccomm/mesh.h>
#include <ccomm/requests.h>
#include <ccomm/setup.h>
#include <ccomm/status.h>
#include <ccomm/trace.h>
#include <ccomm/transfer.h>

#endif
