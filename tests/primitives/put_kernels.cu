#include "primitives/kernels.h"

CCOMM_INLINE void strided(kernel_self_t self, const strided_args_t *args)
{
    ccomm_peers_t peers = args->common.peers;
    grid_team_t mine = join_team(self, args->common.teams);
    uint32_t peer = 1 - peers.rank;
    ccomm_channel_t channel = ccomm_peer_channel(peers, peer, 0);
    ccomm_status_t status = ccomm_put_strided(
        ccomm_team_slice(mine.team, mine.index, mine.count), channel,
        ccomm_peer_ref(peers, peer, args->to), args->to_pitch,
        ccomm_peer_ref(peers, peers.rank, args->from), args->from_pitch, args->bytes, args->count);
    KERNEL_CHECK(self, status, args->status, 0);
    KERNEL_CHECK(self, ccomm_flush(mine.team, channel), args->status, 0);
}
DEFINE_KERNEL(strided_kernel, strided, strided_args_t);

CCOMM_INLINE void reduce(kernel_self_t self, const reduce_args_t *args)
{
    ccomm_peers_t peers = args->common.peers;
    grid_team_t mine = join_team(self, args->common.teams);
    ccomm_channel_t channel = ccomm_peer_channel(peers, 0, 0);
    ccomm_ref_t source = ccomm_peer_ref(peers, peers.rank, args->from);
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
    __shared__ ccomm_vector_t tile[REDUCE_BYTES / sizeof(ccomm_vector_t)];
    if (args->from_shared) {
        ccomm_copy(self.block, tile, source.address, args->bytes);
        ccomm_team_sync(self.block);
        source = ccomm_local(tile);
    }
#endif
    /* A round is one sum of the source, which the teams share. */
    for (uint32_t round = 0; round < args->common.rounds; round++) {
        ccomm_team_t team =
            ccomm_team_slice(mine.team, (mine.index + round) % mine.count, mine.count);
        KERNEL_CHECK(self,
                     ccomm_mem_put_reduce(team, channel, ccomm_peer_ref(peers, 0, args->to), source,
                                          args->bytes, args->reduction),
                     args->status, round);
    }
}
DEFINE_KERNEL(reduce_kernel, reduce, reduce_args_t);

CCOMM_INLINE void pointer(kernel_self_t self, const pointer_args_t *args)
{
    char *bytes = (char *)ccomm_peer_pointer(args->peers, args->rank, args->offset, args->bytes);
    if (!KERNEL_CHECK(self, bytes == 0, args->is_null, 0) || !bytes)
        return;
    for (uint64_t i = self.block.rank; i < args->bytes; i += self.block.size)
        bytes[i] = -1;
}
DEFINE_KERNEL(pointer_kernel, pointer, pointer_args_t);
