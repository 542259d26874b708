/*
 * Set-up: sharing memory, opening channels and passing bytes, pairwise and in batches.
 *
 * A request only adds to its batch, and does not block. Each is matched with one in the peer's
 * batch of the same tag: the n-th import with the n-th share, the n-th channel set with the n-th
 * channel set, and other kinds likewise. The order among peers never matters, ranks that a batch
 * does not name take no part, and a rank may name itself. Outputs are written when the batch
 * succeeds, so they must last until then.
 */
#ifndef CCOMM_SETUP_H
#define CCOMM_SETUP_H

#include <ccomm/channel.h>

CCOMM_BEGIN_DECLS

typedef struct ccomm_setup ccomm_setup_t;

/** The most that one batch's payloads may carry to one peer, and the most from it. */
#define CCOMM_MAX_SETUP_BYTES ((size_t)1 << 20)

/** ccomm_coll_create() and ccomm_coll_register() use this tag for their batches. */
#define CCOMM_COLL_TAG 0xcc011ec7u

/**
 * Begins an empty batch. Batches that run at the same time with the same peer need different tags,
 * which are apart from those of ccomm_comm_send().
 *
 * If a request fails, so does the batch, with the same error. Checking ccomm_setup_finish() is
 * therefore enough.
 */
CCOMM_API ccomm_status_t ccomm_setup_begin(ccomm_comm_t *comm, uint32_t tag, ccomm_setup_t **setup);

/** Offers one of the context's own regions to the peer. */
CCOMM_API ccomm_status_t ccomm_setup_share(ccomm_setup_t *setup, int peer, ccomm_memory_t *memory);

/** Takes a region that the peer shares. ccomm_memory_info() tells whether it could be mapped. */
CCOMM_API ccomm_status_t ccomm_setup_import(ccomm_setup_t *setup, int peer,
                                            ccomm_memory_t **memory);

/**
 * Sends a payload of host bytes, which the call copies. Unlike ccomm_comm_send(), it leaves nothing
 * queued if the batch fails, so use it for whatever describes the batch's regions and channels.
 */
CCOMM_API ccomm_status_t ccomm_setup_send(ccomm_setup_t *setup, int peer, const void *data,
                                          size_t bytes);

/**
 * Takes the peer's next payload. `data` is written only if the batch succeeds. Another length than
 * `bytes` fails the batch at both ends, with CCOMM_ERR_MISMATCH.
 */
CCOMM_API ccomm_status_t ccomm_setup_receive(ccomm_setup_t *setup, int peer, void *data,
                                             size_t bytes);

/** Opens channels. Memory channels fail with CCOMM_ERR_UNSUPPORTED if the peer cannot be mapped. */
CCOMM_API ccomm_status_t ccomm_setup_channels(ccomm_setup_t *setup, int peer,
                                              const ccomm_channel_config_t *config,
                                              ccomm_channel_set_t **set);

/** ccomm_setup_channels() for `count` memory channels with default options. */
CCOMM_API ccomm_status_t ccomm_setup_memory_channels(ccomm_setup_t *setup, int peer, int count,
                                                     ccomm_channel_set_t **set);

/** ccomm_setup_channels() for `count` port channels with default options. */
CCOMM_API ccomm_status_t ccomm_setup_port_channels(ccomm_setup_t *setup, int peer, int count,
                                                   ccomm_channel_set_t **set);

/**
 * Opens a packet buffer that carries `bytes` of payload a round in each direction, divided evenly
 * among `config->count` slices. It takes four times that in memory, and eight times over a port.
 */
CCOMM_API ccomm_status_t ccomm_setup_packet_buffer(ccomm_setup_t *setup, int peer, size_t bytes,
                                                   const ccomm_channel_config_t *config,
                                                   ccomm_packet_buffer_t **buffer);

/**
 * Opens a pipe of `config->count` streams. Each takes `capacity` bytes in each direction without
 * waiting for its receiver, rounded up to a power of two from 512. Messages may be longer. A stream
 * needs a little over twice its capacity in memory, and twice that over a port.
 */
CCOMM_API ccomm_status_t ccomm_setup_pipe(ccomm_setup_t *setup, int peer, size_t capacity,
                                          const ccomm_channel_config_t *config,
                                          ccomm_pipe_set_t **set);

/**
 * Runs the batch, blocks until it ends, and closes it whatever the result. Meanwhile it advances
 * the communicator's other started batches. Success means that the peers' ends are ready too.
 *
 * A failed batch opens nothing. After a disagreement, which both ends report, a corrected batch can
 * follow, and any third rank that the batch names may have succeeded. A batch with a request that
 * was refused tells its peers nothing, so they wait for the corrected one. A peer that misses the
 * deadline is failed for good, because a retry could match its abandoned offer.
 */
CCOMM_API ccomm_status_t ccomm_setup_finish(ccomm_setup_t *setup);

/** Starts the batch without waiting for peers. Follow it with test, finish or cancel. */
CCOMM_API ccomm_status_t ccomm_setup_start(ccomm_setup_t *setup);

/**
 * Starts the batch if need be, and advances every started one. CCOMM_PENDING means call again; any
 * other result is that of ccomm_setup_finish(), and the batch is closed.
 */
CCOMM_API ccomm_status_t ccomm_setup_test(ccomm_setup_t *setup);

/**
 * Closes an unfinished batch. If it had started, the peers that it was still waiting for count as
 * failed from then on.
 */
CCOMM_API ccomm_status_t ccomm_setup_cancel(ccomm_setup_t *setup);

CCOMM_END_DECLS

#endif
