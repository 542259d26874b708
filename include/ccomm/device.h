/*
 * The device API: one source for CUDA and HIP kernels and for CPU ranks in C11 or C++.
 *
 * Conventions of every function that takes a team:
 * - All members call it, with the same arguments, and all get the same status.
 * - No wait outlasts the communicator's timeout, its abort, or the loss of the peer.
 * - A failure poisons the channel: it signals no more, and its later waits fail too. The kernel
 *   should return. The host reads the cause from ccomm_comm_error().
 *
 * Names that start with ccomm_impl_ or CCOMM_IMPL_ are not part of the API.
 */
#ifndef CCOMM_DEVICE_H
#define CCOMM_DEVICE_H

#include <ccomm/device/atomic.h>
#include <ccomm/device/batch.h>
#include <ccomm/device/blocks.h>
#include <ccomm/device/bulk.h>
#include <ccomm/device/channel.h>
#include <ccomm/device/counter.h>
#include <ccomm/device/cursor.h>
#include <ccomm/device/flags.h>
#include <ccomm/device/kinds.h>
#include <ccomm/device/mesh.h>
#include <ccomm/device/packets.h>
#include <ccomm/device/pipe.h>
#include <ccomm/device/raw.h>
#include <ccomm/device/reduce.h>
#include <ccomm/device/ref.h>
#include <ccomm/device/requests.h>
#include <ccomm/device/team.h>
#include <ccomm/device/trace.h>

#include <ccomm/device/impl/atomic.h>
#include <ccomm/device/impl/batch.h>
#include <ccomm/device/impl/bulk.h>
#include <ccomm/device/impl/channel.h>
#include <ccomm/device/impl/counter.h>
#include <ccomm/device/impl/cursor.h>
#include <ccomm/device/impl/flags.h>
#include <ccomm/device/impl/mesh.h>
#include <ccomm/device/impl/packets.h>
#include <ccomm/device/impl/pipe.h>
#include <ccomm/device/impl/raw.h>
#include <ccomm/device/impl/reduce.h>
#include <ccomm/device/impl/requests.h>
#include <ccomm/device/impl/trace.h>
#include <ccomm/device/impl/wait.h>

#endif
