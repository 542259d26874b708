/*
 * Operations that the host issues on channel `index` of a set, with no kernel of the user's. They
 * mean what their namesakes in <ccomm/device/channel.h> do, and share the channel's counters with
 * kernels, so a host's signal can meet a kernel's wait and the reverse.
 *
 * - `remote` is a region imported from the channel's peer, and `local` one of the context's own.
 * - A call checks every page first. If it refuses one, nothing is issued and the channel stays
 *   usable. The list of pages may be reused once the call returns.
 * - No operation outlasts the communicator's timeout, its abort, or the loss of the peer. One that
 *   fails poisons the channel, so that none after it runs.
 * - A channel has one waiter at a time, and a memory channel one signaller, be that a kernel, a
 *   stream or the ccomm_host_ calls.
 *
 * On an NVIDIA GPU they need a library that was built with nvcc, and on an AMD GPU one that was
 * built with that GPU in CCOMM_HIP_ARCHITECTURES. Otherwise those that need a kernel fail with
 * CCOMM_ERR_UNSUPPORTED.
 */
#ifndef CCOMM_TRANSFER_H
#define CCOMM_TRANSFER_H

#include <ccomm/channel.h>

CCOMM_BEGIN_DECLS

/** One piece of a transfer, of any size and alignment. A list's pages land in no set order. */
typedef struct ccomm_page {
    uint64_t remote_offset;
    uint64_t local_offset;
    uint64_t bytes;
} ccomm_page_t;

/** Names an immediate operation until its set is closed. It can be copied, and is never freed. */
typedef struct ccomm_ticket {
    ccomm_channel_set_t *set;
    uint64_t number;
    int index;
    int reserved;
} ccomm_ticket_t;

CCOMM_STATIC_ASSERT(sizeof(ccomm_page_t) == 24);
CCOMM_STATIC_ASSERT(sizeof(ccomm_ticket_t) == 24);

/*
 * Immediate forms. They do not wait for the operation, and are ordered with no stream, so a source
 * must be ready by then. A channel's operations run in the order of the calls, and a wait holds
 * back only those behind it on the same channel. `ticket` may be null.
 */

/** Copies `count` pages to the peer. The sources are reusable once the ticket has finished. */
CCOMM_API ccomm_status_t ccomm_host_put(ccomm_channel_set_t *set, int index, ccomm_memory_t *remote,
                                        ccomm_memory_t *local, const ccomm_page_t *pages,
                                        size_t count, ccomm_ticket_t *ticket);

/** Copies `count` pages from the peer. They have landed once the ticket has finished. */
CCOMM_API ccomm_status_t ccomm_host_get(ccomm_channel_set_t *set, int index, ccomm_memory_t *local,
                                        ccomm_memory_t *remote, const ccomm_page_t *pages,
                                        size_t count, ccomm_ticket_t *ticket);

/** Stores an aligned word at the peer, after all earlier puts. */
CCOMM_API ccomm_status_t ccomm_host_put_value(ccomm_channel_set_t *set, int index,
                                              ccomm_memory_t *remote, uint64_t offset,
                                              uint64_t value, ccomm_ticket_t *ticket);

/** Signals the peer, after all earlier puts and gets. */
CCOMM_API ccomm_status_t ccomm_host_signal(ccomm_channel_set_t *set, int index,
                                           ccomm_ticket_t *ticket);

/** Takes the peer's next signal. The call itself does not block: the ticket tells when it came. */
CCOMM_API ccomm_status_t ccomm_host_wait(ccomm_channel_set_t *set, int index,
                                         ccomm_ticket_t *ticket);

/** Flushes the channel. It also covers what kernels and streams have posted there. */
CCOMM_API ccomm_status_t ccomm_host_flush(ccomm_channel_set_t *set, int index,
                                          ccomm_ticket_t *ticket);

/**
 * Returns CCOMM_OK once the operation and the channel's earlier immediate ones have finished, as if
 * flushed: sources can be reused, gets have landed, and the rest arrives even if this rank exits.
 * Until then it returns CCOMM_PENDING. The result can be read any number of times.
 */
CCOMM_API ccomm_status_t ccomm_ticket_test(ccomm_ticket_t ticket);

/** Blocks until ccomm_ticket_test() would no longer return CCOMM_PENDING. */
CCOMM_API ccomm_status_t ccomm_ticket_wait(ccomm_ticket_t ticket);

/*
 * Stream forms. They queue kernels on `stream`, a cudaStream_t of the context's GPU, and can be
 * captured in a graph. As in a kernel, sources are reusable and gets have landed only after a
 * flush. Read a failure from ccomm_comm_error(): the stream itself goes on.
 *
 * A CPU context has no streams. Pass null, and the call returns when the operation has finished.
 */

/** Copies `count` pages to the peer, after the stream's earlier work. */
CCOMM_API ccomm_status_t ccomm_stream_put(ccomm_channel_set_t *set, int index,
                                          ccomm_memory_t *remote, ccomm_memory_t *local,
                                          const ccomm_page_t *pages, size_t count, void *stream);

/** Copies `count` pages from the peer, after the stream's earlier work. */
CCOMM_API ccomm_status_t ccomm_stream_get(ccomm_channel_set_t *set, int index,
                                          ccomm_memory_t *local, ccomm_memory_t *remote,
                                          const ccomm_page_t *pages, size_t count, void *stream);

/** Stores an aligned word at the peer, after all earlier puts. */
CCOMM_API ccomm_status_t ccomm_stream_put_value(ccomm_channel_set_t *set, int index,
                                                ccomm_memory_t *remote, uint64_t offset,
                                                uint64_t value, void *stream);

/** Signals the peer, after all earlier puts and gets. */
CCOMM_API ccomm_status_t ccomm_stream_signal(ccomm_channel_set_t *set, int index, void *stream);

/** Holds the stream until the peer's next signal, with a kernel of one thread that spins. */
CCOMM_API ccomm_status_t ccomm_stream_wait(ccomm_channel_set_t *set, int index, void *stream);

/** Holds the stream until the channel's earlier operations have finished. */
CCOMM_API ccomm_status_t ccomm_stream_flush(ccomm_channel_set_t *set, int index, void *stream);

CCOMM_END_DECLS

#endif
