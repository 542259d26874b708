/* Meshes: looking up a rank's channels, region and node, and calls on the channels to all ranks. */
#ifndef CCOMM_DEVICE_IMPL_MESH_H
#define CCOMM_DEVICE_IMPL_MESH_H

#include <ccomm/device/impl/channel.h>
#include <ccomm/device/mesh.h>

CCOMM_INLINE bool ccomm_impl_mesh_is_compatible(ccomm_peers_t peers)
{
    return peers.layout_version >= CCOMM_LAYOUT_VERSION;
}

/*
 * Records on the channel to `rank` why a look-up found nothing, unless `cause` is 0, and gives the
 * sink. With an incompatible library it uses only the first row, which lies at the same place in
 * every version. A zeroed handle has no rows.
 */
CCOMM_IMPL_COLD void *ccomm_impl_mesh_lookup_failed(const ccomm_impl_peer_row_t *rows,
                                                    uint32_t version, uint32_t rank, uint32_t cause,
                                                    uint64_t wanted, uint64_t available)
{
    if (!rows)
        return ccomm_impl_module_sink();
    if (version < CCOMM_LAYOUT_VERSION) {
        ccomm_impl_refuse_version(rows->channel.state, CCOMM_IMPL_NEWER_HEADERS,
                                  CCOMM_LAYOUT_VERSION);
        return ccomm_impl_module_sink();
    }
    ccomm_impl_state_t *state = rows[rank].channel.state;
    if (cause)
        ccomm_impl_record_fault(state, CCOMM_ERR_RANGE, cause, wanted, available);
    return state && state->fault ? state->fault->sink : ccomm_impl_module_sink();
}

CCOMM_INLINE bool ccomm_impl_mesh_has(ccomm_peers_t peers, uint32_t cause, uint32_t index,
                                      uint32_t count)
{
    if (CCOMM_IMPL_LIKELY((index < count) & ccomm_impl_mesh_is_compatible(peers)))
        return true;
    ccomm_impl_mesh_lookup_failed(peers.rows, peers.layout_version, peers.rank, cause, index,
                                  count);
    return false;
}

/* Gives the status of a call that names a channel which the mesh does not have. */
CCOMM_INLINE ccomm_status_t ccomm_impl_mesh_refusal(ccomm_peers_t peers)
{
    return peers.rows && !ccomm_impl_mesh_is_compatible(peers) ? CCOMM_ERR_MISMATCH
                                                               : CCOMM_ERR_RANGE;
}

CCOMM_INLINE bool ccomm_impl_mesh_has_rank(ccomm_peers_t peers, uint32_t rank)
{
    return ccomm_impl_mesh_has(peers, CCOMM_IMPL_RANK_INDEX, rank, peers.size);
}

CCOMM_INLINE bool ccomm_impl_mesh_has_channel(ccomm_peers_t peers, uint32_t index)
{
    return ccomm_impl_mesh_has(peers, CCOMM_IMPL_MESH_CHANNEL_INDEX, index, peers.channels);
}

CCOMM_INLINE ccomm_channel_t ccomm_impl_peer_channel(ccomm_peers_t peers, uint32_t rank,
                                                     uint32_t index)
{
    return ccomm_impl_channel_at(peers.rows[rank].channel, index);
}

CCOMM_INLINE ccomm_impl_state_t *ccomm_impl_peer_state(ccomm_peers_t peers, uint32_t rank,
                                                       uint32_t index)
{
    return peers.rows[rank].channel.state + index;
}

/* Gives the result of a failed look-up. */
CCOMM_INLINE ccomm_channel_t ccomm_impl_no_channel(ccomm_peers_t peers)
{
    ccomm_channel_t none = {0, 0, 0, 0, 0, -1, 0, CCOMM_CHANNEL_AUTO, 0};
    /* With a state and no version, every call on it gives CCOMM_ERR_MISMATCH. */
    if (peers.rows && !ccomm_impl_mesh_is_compatible(peers))
        none.state = peers.rows->channel.state;
    return none;
}

CCOMM_INLINE ccomm_channel_t ccomm_peer_channel(ccomm_peers_t peers, uint32_t rank, uint32_t index)
{
    if (ccomm_impl_mesh_has_rank(peers, rank) && ccomm_impl_mesh_has_channel(peers, index))
        return ccomm_impl_peer_channel(peers, rank, index);
    return ccomm_impl_no_channel(peers);
}

#ifdef __clang_analyzer__
/*
 * The analyser gives up on the checks that refuse a null address, and then reports a null pointer
 * in the copy. This hides the address from it.
 */
CCOMM_IMPL_TARGETS void *ccomm_impl_unanalysed(void *address);
#else
#define ccomm_impl_unanalysed(address) (address)
#endif

#define CCOMM_IMPL_NO_LIMIT (~(uint64_t)0)

/*
 * Gives the ref at `offset` in a rank's region, if that is also below `limit`. Another allocation
 * may start where a region ends, so a ref to the very end points into the sink, although it is no
 * error.
 */
CCOMM_INLINE ccomm_ref_t ccomm_impl_peer_ref(ccomm_peers_t peers, uint32_t rank, uint64_t offset,
                                             uint64_t limit)
{
    bool has_rank = (rank < peers.size) & ccomm_impl_mesh_is_compatible(peers);
    ccomm_ref_t ref = {0, 0, 0, 0, 0};
    if (has_rank)
        ref = peers.refs[rank];
    if (CCOMM_IMPL_LIKELY((offset < ref.bytes) & (offset < limit))) {
        ref = ccomm_ref_at(ref, offset);
    } else {
        /*
         * The end of this rank's region mirrors to the end of the peer's, even if that is shorter.
         */
        bool is_end = offset == ref.bytes || (offset == limit && limit != CCOMM_IMPL_NO_LIMIT);
        uint32_t cause = !has_rank        ? (uint32_t)CCOMM_IMPL_RANK_INDEX
                         : offset > limit ? (uint32_t)CCOMM_IMPL_OUTSIDE_REGION
                         : !is_end        ? (uint32_t)CCOMM_IMPL_REGION_OFFSET
                                          : 0;
        uint64_t available = !has_rank ? peers.size : offset > limit ? limit : ref.bytes;
        void *sink = ccomm_impl_mesh_lookup_failed(peers.rows, peers.layout_version,
                                                   has_rank ? rank : peers.rank, cause,
                                                   has_rank ? offset : rank, available);
        /* Null says that an open region cannot be mapped, or that the rank gave none. */
        ref.address = cause || ref.address || !ref.owner ? sink : 0;
        ref.offset += ref.bytes;
        ref.bytes = 0;
    }
    ref.address = ccomm_impl_unanalysed(ref.address);
    return ref;
}

CCOMM_INLINE ccomm_ref_t ccomm_peer_ref(ccomm_peers_t peers, uint32_t rank, uint64_t offset)
{
    return ccomm_impl_peer_ref(peers, rank, offset, CCOMM_IMPL_NO_LIMIT);
}

CCOMM_INLINE ccomm_ref_t ccomm_peer_mirror(ccomm_peers_t peers, uint32_t rank, const void *own)
{
    ccomm_ref_t region = {0, 0, 0, 0, 0};
    if (ccomm_impl_mesh_is_compatible(peers))
        region = peers.refs[peers.rank];
    return ccomm_impl_peer_ref(peers, rank, (uintptr_t)own - (uintptr_t)region.address,
                               region.bytes);
}

/* A bad rank or offset has been recorded by the look-up, and only the first error is kept. */
CCOMM_INLINE void *ccomm_peer_pointer(ccomm_peers_t peers, uint32_t rank, uint64_t offset,
                                      uint64_t bytes)
{
    ccomm_ref_t ref = ccomm_peer_ref(peers, rank, offset);
    if (CCOMM_IMPL_LIKELY(bytes <= ref.bytes))
        return ref.address;
    void *sink = ccomm_impl_mesh_lookup_failed(peers.rows, peers.layout_version,
                                               rank < peers.size ? rank : peers.rank,
                                               CCOMM_IMPL_POINTER_BYTES, bytes, ref.bytes);
    return bytes <= CCOMM_SINK_BYTES ? sink : 0;
}

CCOMM_INLINE ccomm_ref_t ccomm_own_ref(ccomm_peers_t peers, const void *own)
{
    return ccomm_peer_mirror(peers, peers.rank, own);
}

CCOMM_INLINE uint32_t ccomm_peer_node(ccomm_peers_t peers, uint32_t rank)
{
    return ccomm_impl_mesh_has_rank(peers, rank) ? peers.rows[rank].node : CCOMM_NOWHERE;
}

CCOMM_INLINE uint32_t ccomm_peer_local_rank(ccomm_peers_t peers, uint32_t rank)
{
    return ccomm_impl_mesh_has_rank(peers, rank) ? peers.rows[rank].local_rank : CCOMM_NOWHERE;
}

CCOMM_INLINE uint32_t ccomm_node_size(ccomm_peers_t peers, uint32_t node)
{
    if (!ccomm_impl_mesh_has(peers, CCOMM_IMPL_NODE_INDEX, node, peers.node_count))
        return 0;
    uint32_t end = node + 1 < peers.node_count ? peers.rows[node + 1].node_start : peers.size;
    return end - peers.rows[node].node_start;
}

CCOMM_INLINE uint32_t ccomm_node_peer(ccomm_peers_t peers, uint32_t node, uint32_t local_rank)
{
    if (!ccomm_impl_mesh_has(peers, CCOMM_IMPL_LOCAL_RANK_INDEX, local_rank,
                             ccomm_node_size(peers, node)))
        return CCOMM_NOWHERE;
    return peers.rows[peers.rows[node].node_start + local_rank].by_node;
}

CCOMM_INLINE ccomm_peers_t ccomm_peers_in_node(ccomm_peers_t peers)
{
    if (peers.node_count > 1) {
        peers.rows += peers.size;
        peers.refs += peers.size;
        peers.rank = peers.local_rank;
        peers.size = peers.local_size;
        peers.node = 0;
        peers.node_count = 1;
    }
    return peers;
}

CCOMM_INLINE ccomm_status_t ccomm_impl_max_status(ccomm_status_t one, ccomm_status_t other)
{
    return one > other ? one : other;
}

/*
 * Signals the ranks that fall to this member. Each rank starts with the one after itself, so that
 * they do not all signal rank 0 first.
 */
CCOMM_INLINE ccomm_status_t ccomm_impl_signal_assigned_ranks(ccomm_team_t team, ccomm_peers_t peers,
                                                             uint32_t index)
{
    ccomm_status_t status = CCOMM_OK;
    CCOMM_IMPL_NO_UNROLL
    for (uint32_t turn = team.rank; turn < peers.size; turn += team.size) {
        uint32_t rank = peers.rank + 1 + turn;
        ccomm_channel_t channel =
            ccomm_impl_peer_channel(peers, rank < peers.size ? rank : rank - peers.size, index);
        status = ccomm_impl_max_status(status, ccomm_signal(ccomm_team_thread(), channel));
    }
    return status;
}

/*
 * Once one wait has timed out, the other ranks have had just as long. So a signal that has not
 * arrived by now is a timeout too.
 */
CCOMM_INLINE ccomm_status_t ccomm_impl_wait_overdue(ccomm_channel_t channel)
{
    ccomm_status_t status = ccomm_poll(ccomm_team_thread(), channel);
    if (status != CCOMM_PENDING)
        return status;
    return ccomm_impl_fail(channel.state, CCOMM_ERR_TIMEOUT, CCOMM_IMPL_AWAIT_SIGNAL, 0, 0);
}

CCOMM_INLINE ccomm_status_t ccomm_impl_wait_assigned_ranks(ccomm_team_t team, ccomm_peers_t peers,
                                                           uint32_t index)
{
    ccomm_status_t status = CCOMM_OK;
    bool overdue = false;
    CCOMM_IMPL_NO_UNROLL
    for (uint32_t rank = team.rank; rank < peers.size; rank += team.size) {
        ccomm_channel_t channel = ccomm_impl_peer_channel(peers, rank, index);
        ccomm_status_t result = CCOMM_IMPL_UNLIKELY(overdue)
                                    ? ccomm_impl_wait_overdue(channel)
                                    : ccomm_wait(ccomm_team_thread(), channel);
        overdue |= result == CCOMM_ERR_TIMEOUT;
        status = ccomm_impl_max_status(status, result);
    }
    return status;
}

CCOMM_INLINE ccomm_status_t ccomm_peers_signal(ccomm_team_t team, ccomm_peers_t peers,
                                               uint32_t index)
{
    if (!ccomm_impl_mesh_has_channel(peers, index))
        return ccomm_impl_mesh_refusal(peers);
    ccomm_team_sync(team);
    return ccomm_team_agree(team, ccomm_impl_signal_assigned_ranks(team, peers, index));
}

CCOMM_INLINE ccomm_status_t ccomm_peers_wait(ccomm_team_t team, ccomm_peers_t peers, uint32_t index)
{
    if (!ccomm_impl_mesh_has_channel(peers, index))
        return ccomm_impl_mesh_refusal(peers);
    return ccomm_team_agree(team, ccomm_impl_wait_assigned_ranks(team, peers, index));
}

CCOMM_INLINE ccomm_status_t ccomm_peers_sync(ccomm_team_t team, ccomm_peers_t peers, uint32_t index)
{
    if (!ccomm_impl_mesh_has_channel(peers, index))
        return ccomm_impl_mesh_refusal(peers);
    ccomm_team_sync(team);
    ccomm_status_t status = ccomm_impl_signal_assigned_ranks(team, peers, index);
    status = ccomm_impl_max_status(status, ccomm_impl_wait_assigned_ranks(team, peers, index));
    return ccomm_team_agree(team, status);
}

CCOMM_INLINE ccomm_status_t ccomm_peers_flush(ccomm_team_t team, ccomm_peers_t peers,
                                              uint32_t index)
{
    if (!ccomm_impl_mesh_has_channel(peers, index))
        return ccomm_impl_mesh_refusal(peers);
    ccomm_status_t status = CCOMM_OK;
    ccomm_team_sync(team);
    CCOMM_IMPL_NO_UNROLL
    for (uint32_t rank = team.rank; rank < peers.size; rank += team.size)
        status = ccomm_impl_max_status(
            status, ccomm_flush(ccomm_team_thread(), ccomm_impl_peer_channel(peers, rank, index)));
    return ccomm_team_agree(team, status);
}

#endif
