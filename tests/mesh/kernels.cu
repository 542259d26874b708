#include "mesh/kernels.h"

CCOMM_INLINE uint64_t word_for(uint32_t from, uint32_t to, uint32_t block, uint32_t round,
                               uint32_t i)
{
    return (uint64_t)(round + 1) << 32 | from << 24 | to << 16 | block << 8 | i;
}

CCOMM_INLINE uint64_t slot_offset(ccomm_peers_t peers, uint32_t block, uint32_t round,
                                  bool outgoing, uint32_t rank)
{
    return sizeof(uint64_t) * SLOT_WORDS *
           ((block * 4 + round % 2 * 2 + outgoing) * peers.size + rank);
}

CCOMM_INLINE void send_round(kernel_self_t self, ccomm_peers_t peers, uint32_t round)
{
    uint32_t block = self.block_index;
    for (uint32_t to = 0; to < peers.size; to++) {
        ccomm_ref_t source =
            ccomm_peer_ref(peers, peers.rank, slot_offset(peers, block, round, true, to));
        ccomm_ref_t target =
            ccomm_peer_ref(peers, to, slot_offset(peers, block, round, false, peers.rank));
        for (uint32_t i = self.block.rank; i < SLOT_WORDS; i += self.block.size)
            ((uint64_t *)source.address)[i] = word_for(peers.rank, to, block, round, i);
        ccomm_team_sync(self.block);
        KERNEL_CHECK(self,
                     ccomm_put(self.block, ccomm_peer_channel(peers, to, block), target, source,
                               SLOT_WORDS * sizeof(uint64_t)),
                     CCOMM_OK, to);
    }
}

CCOMM_INLINE void check_round(kernel_self_t self, ccomm_peers_t peers, uint32_t round)
{
    uint32_t block = self.block_index;
    for (uint32_t from = 0; from < peers.size; from++) {
        ccomm_ref_t slot =
            ccomm_peer_ref(peers, peers.rank, slot_offset(peers, block, round, false, from));
        /* From the far end, so that a word is read by another member than the one who waited. */
        for (uint32_t i = self.block.size - 1 - self.block.rank; i < SLOT_WORDS;
             i += self.block.size)
            KERNEL_CHECK(self, ((const uint64_t *)slot.address)[i],
                         word_for(from, peers.rank, block, round, i), round);
    }
}

CCOMM_INLINE void exchange(kernel_self_t self, const exchange_args_t *args)
{
    ccomm_peers_t peers = args->in_node ? ccomm_peers_in_node(args->peers) : args->peers;
    uint32_t index = self.block_index;
    for (uint32_t round = 0; round < args->rounds; round++) {
        if (round % peers.size == peers.rank && self.block.rank == self.block.size - 1)
            kernel_delay(20000);
        send_round(self, peers, round);
        ccomm_status_t status = args->in_halves ? ccomm_peers_signal(self.block, peers, index)
                                                : ccomm_peers_sync(self.block, peers, index);
        if (status == CCOMM_OK && args->in_halves)
            status = ccomm_peers_wait(self.block, peers, index);
        if (!KERNEL_CHECK(self, status, CCOMM_OK, round))
            return;
        check_round(self, peers, round);
        /* The next barrier frees the sources too, but ThreadSanitizer sees one process alone. */
        KERNEL_CHECK(self, ccomm_peers_flush(self.block, peers, index), CCOMM_OK, round);
    }
}
DEFINE_KERNEL(exchange_kernel, exchange, exchange_args_t);

CCOMM_INLINE void facts(kernel_self_t self, const facts_args_t *args)
{
    ccomm_peers_t peers = args->peers;
    ccomm_ref_t own = ccomm_peer_ref(peers, peers.rank, 0);
    uintptr_t start = (uintptr_t)own.address;
    ccomm_peers_t near = ccomm_peers_in_node(ccomm_peers_in_node(peers));
    for (uint32_t rank = 0; rank < peers.size; rank++) {
        uint32_t node = args->ranks[rank].node;
        uint32_t local = args->ranks[rank].local_rank;
        ccomm_channel_t last = ccomm_peer_channel(peers, rank, peers.channels - 1);
        KERNEL_CHECK(self, ccomm_peer_node(peers, rank), node, rank);
        KERNEL_CHECK(self, ccomm_peer_local_rank(peers, rank), local, rank);
        KERNEL_CHECK(self, ccomm_node_size(peers, node), args->ranks[rank].local_size, rank);
        KERNEL_CHECK(self, ccomm_node_peer(peers, node, local), rank, rank);
        KERNEL_CHECK(self, ccomm_peer_ref(peers, rank, 0).bytes, args->ranks[rank].bytes, rank);
        KERNEL_CHECK(self, last.peer, rank, rank);
        KERNEL_CHECK(self, last.kind, args->ranks[rank].kind, rank);
        KERNEL_CHECK(self, last.count, 1, rank);
        KERNEL_CHECK(self, ccomm_peer_mirror(peers, rank, (const void *)(start + own.bytes)).bytes,
                     0, rank);
        if (own.bytes != 0 && args->ranks[rank].bytes != 0)
            KERNEL_CHECK(self, ccomm_peer_mirror(peers, rank, (const void *)(start + 5)).offset, 5,
                         rank);
        if (node != peers.node)
            continue;
        KERNEL_CHECK(self, ccomm_peer_channel(near, local, 0).peer, rank, rank);
        KERNEL_CHECK(self, ccomm_peer_ref(near, local, 0).bytes, args->ranks[rank].bytes, rank);
        KERNEL_CHECK(self, ccomm_peer_node(near, local), 0, rank);
        KERNEL_CHECK(self, ccomm_node_peer(near, 0, local), local, rank);
    }
    KERNEL_CHECK(self, ccomm_node_size(near, 0), peers.local_size, 0);
    KERNEL_CHECK(self, near.rank, peers.local_rank, 0);
}
DEFINE_KERNEL(facts_kernel, facts, facts_args_t);

CCOMM_INLINE ccomm_status_t found(uint32_t result)
{
    return result == CCOMM_NOWHERE ? CCOMM_ERR_RANGE : CCOMM_OK;
}

CCOMM_INLINE ccomm_status_t call(ccomm_team_t team, const probe_args_t *args)
{
    ccomm_peers_t peers = args->peers;
    switch (args->probe) {
    case PROBE_CHANNEL:
        return ccomm_signal(team, ccomm_peer_channel(peers, args->rank, args->index));
    case PROBE_REF:
        return ccomm_put_value(team, ccomm_peer_channel(peers, args->index, 0),
                               ccomm_peer_ref(peers, args->rank, 0), 1);
    case PROBE_PLACE:
        return found(ccomm_peer_node(peers, args->rank) & ccomm_peer_local_rank(peers, args->rank));
    case PROBE_NODE:
        return found(ccomm_node_peer(peers, args->rank, args->index));
    case PROBE_SYNC:
        return ccomm_peers_sync(team, peers, args->index);
    case PROBE_SIGNAL:
        return ccomm_peers_signal(team, peers, args->index);
    case PROBE_WAIT:
        return ccomm_peers_wait(team, peers, args->index);
    case PROBE_FLUSH:
        return ccomm_peers_flush(team, peers, args->index);
    case PROBE_WAIT_FOR_ONE:
        break;
    }
    return ccomm_wait(team, ccomm_peer_channel(peers, args->rank, args->index));
}

CCOMM_INLINE void probe(kernel_self_t self, const probe_args_t *args)
{
    KERNEL_CHECK(self, call(self.block, args), args->status, args->probe);
}
DEFINE_KERNEL(probe_kernel, probe, probe_args_t);
