/*
 * Reaching the ranks of a mesh. Include <ccomm/device.h>.
 *
 * Any thread may look anything up. A rank, node, index or offset that does not exist is recorded as
 * the communicator's error, CCOMM_ERR_RANGE, and gives a result on which every later call fails.
 * Such a ref points into a sink, where loads and stores within CCOMM_SINK_BYTES harm nothing. A ref
 * to a region's very end points there too. Getting it is no error, and it is valid for empty
 * transfers, but a store through it is an error.
 */
#include <ccomm/device.h> /* Before the guard, so that this header also works on its own. */

#ifndef CCOMM_DEVICE_MESH_H
#define CCOMM_DEVICE_MESH_H

#include <ccomm/device/team.h>

/** What a look-up of a rank or a node gives when there is none. */
#define CCOMM_NOWHERE (~(uint32_t)0)

/** Channel `index` to a rank. Its other end is that rank's channel `index` to this one. */
CCOMM_INLINE ccomm_channel_t ccomm_peer_channel(ccomm_peers_t peers, uint32_t rank, uint32_t index);

/**
 * A rank's region, from `offset` on. This rank's own serves as a local ref too. The address is
 * never null if there is a region and the channels to that rank are memory channels.
 */
CCOMM_INLINE ccomm_ref_t ccomm_peer_ref(ccomm_peers_t peers, uint32_t rank, uint64_t offset);

/**
 * The ref in a rank's region at the offset that `own` has in this rank's, for regions that are laid
 * out alike. An `own` that lies outside this rank's region is an error.
 */
CCOMM_INLINE ccomm_ref_t ccomm_peer_mirror(ccomm_peers_t peers, uint32_t rank, const void *own);

/**
 * A pointer for loads and stores of `bytes` at `offset` in a rank's region, or null if that region
 * is not mapped. If they are not all in the region, that is an error, and the result is the sink,
 * or null if they would not fit there either.
 */
CCOMM_INLINE void *ccomm_peer_pointer(ccomm_peers_t peers, uint32_t rank, uint64_t offset,
                                      uint64_t bytes);

/** A ref to an address in this rank's region. Unlike ccomm_local(), it serves ports too. */
CCOMM_INLINE ccomm_ref_t ccomm_own_ref(ccomm_peers_t peers, const void *own);

/** The node that a rank is on, or CCOMM_NOWHERE if there is no such rank. */
CCOMM_INLINE uint32_t ccomm_peer_node(ccomm_peers_t peers, uint32_t rank);

/** A rank's number within its node, or CCOMM_NOWHERE if there is no such rank. */
CCOMM_INLINE uint32_t ccomm_peer_local_rank(ccomm_peers_t peers, uint32_t rank);

/** How many ranks a node has, or 0 if there is no such node. */
CCOMM_INLINE uint32_t ccomm_node_size(ccomm_peers_t peers, uint32_t node);

/** The rank that has this local rank on a node. A node's ranks need not be consecutive. */
CCOMM_INLINE uint32_t ccomm_node_peer(ccomm_peers_t peers, uint32_t node, uint32_t local_rank);

/**
 * This rank's node as a mesh of its own, whose ranks are the local ranks. It has the same regions
 * and channels, so any function written for a mesh can serve as a step within the node.
 */
CCOMM_INLINE ccomm_peers_t ccomm_peers_in_node(ccomm_peers_t peers);

/**
 * A barrier: ccomm_peers_signal() and then ccomm_peers_wait(). When it returns, every rank has
 * called it with this index, and the team sees all that each put on its channels of this index or
 * stored before then. Teams that use different indices run independent barriers.
 *
 * A port may still be reading this rank's sources: see ccomm_peers_flush().
 */
CCOMM_INLINE ccomm_status_t ccomm_peers_sync(ccomm_team_t team, ccomm_peers_t peers,
                                             uint32_t index);

/*
 * These do what ccomm_signal(), ccomm_wait() and ccomm_flush() do, on channel `index` to every
 * rank. The members divide the ranks among them. The signals count with the channels' other
 * signals. A failure with one rank does not stop the call from serving the others. Once a wait has
 * timed out, those for other ranks do so at once.
 */
CCOMM_INLINE ccomm_status_t ccomm_peers_signal(ccomm_team_t team, ccomm_peers_t peers,
                                               uint32_t index);
CCOMM_INLINE ccomm_status_t ccomm_peers_wait(ccomm_team_t team, ccomm_peers_t peers,
                                             uint32_t index);
CCOMM_INLINE ccomm_status_t ccomm_peers_flush(ccomm_team_t team, ccomm_peers_t peers,
                                              uint32_t index);

#endif
