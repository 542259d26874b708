/*
 * Active messages: one rank has a handler run at another, which makes no call for it. A message can
 * bring a region along, so a rank can share memory with peers that take no part in a batch.
 *
 * A communicator runs its handlers one at a time, on a thread that it starts with the first
 * message. A handler may call ccomm, but must not destroy the communicator or its context, and
 * holds up all later messages while it waits.
 */
#ifndef CCOMM_ACTIVE_MESSAGES_H
#define CCOMM_ACTIVE_MESSAGES_H

#include <ccomm/comm.h>
#include <ccomm/memory.h>

CCOMM_BEGIN_DECLS

/** The most bytes that an active message carries. */
#define CCOMM_MAX_ACTIVE_BYTES 1024

/** What a handler gets. It is valid until the handler returns. */
typedef struct ccomm_active_message {
    int peer; /**< The sender. */
    /** Why a region that was sent is not in `memory`. ccomm_last_error() then describes that. */
    ccomm_status_t status;
    const void *data; /**< It is aligned for any type. */
    size_t bytes;
    ccomm_memory_t *memory; /**< A mapped import, which the handler now owns; or null. */
} ccomm_active_message_t;

/** A handler. `argument` is what ccomm_comm_set_handler() was given. */
typedef void (*ccomm_handler_fn)(void *argument, const ccomm_active_message_t *message);

/**
 * Sets the handler of the active messages with this tag, or with a null `handler` removes it.
 * Messages whose tag has no handler are dropped. It waits if the tag's earlier handler is running
 * on another thread.
 */
CCOMM_API ccomm_status_t ccomm_comm_set_handler(ccomm_comm_t *comm, uint64_t tag,
                                                ccomm_handler_fn handler, void *argument);

/**
 * Queues an active message to a rank, itself included, and waits for no peer. Messages to one peer
 * are handled in order. Nothing limits how many are queued, so let the peer answer before you send
 * it many more.
 *
 * `memory` is null, or one of the context's own regions. It needs an earlier batch with that peer.
 * If the region is closed before the peer has mapped it, the message may arrive without it.
 */
CCOMM_API ccomm_status_t ccomm_comm_send_active(ccomm_comm_t *comm, int peer, uint64_t tag,
                                                const void *data, size_t bytes,
                                                ccomm_memory_t *memory);

CCOMM_END_DECLS

#endif
