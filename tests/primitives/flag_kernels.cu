#include "primitives/kernels.h"

/* Flags rise from round to round, and each has a value of its own. Wide ones fill both halves. */
CCOMM_INLINE uint64_t flag_value(const flags_args_t *args, uint32_t round, uint32_t flag)
{
    return (uint64_t)(round + 1) << (args->word_bytes == 4 ? 8 : 40) | flag;
}

CCOMM_INLINE void send_rows(ccomm_team_t team, const flags_args_t *args, uint32_t round)
{
    ccomm_peers_t peers = args->common.peers;
    flags_region_t *region = (flags_region_t *)own_region(peers);
    for (uint32_t i = 0; i < FLAGS_PER_RANK; i++)
        fill_row(team, region->source[i], round, peers.rank, i);
    for (uint32_t i = 0; i < FLAGS_PER_RANK * peers.size; i++) {
        uint32_t to = i % peers.size;
        uint32_t flag = peers.rank * FLAGS_PER_RANK + i / peers.size;
        ccomm_channel_t channel = ccomm_peer_channel(peers, to, 0);
        ccomm_put(team, channel, ccomm_peer_mirror(peers, to, region->target[flag]),
                  ccomm_own_ref(peers, region->source[i / peers.size]), sizeof *region->source);
        ccomm_ref_t word = ccomm_peer_ref(peers, to, (uint64_t)flag * args->word_bytes);
        if (args->word_bytes == 4)
            ccomm_mem_put_value32(team, channel, word, (uint32_t)flag_value(args, round, flag));
        else
            ccomm_put_value(team, channel, word, flag_value(args, round, flag));
    }
}

CCOMM_INLINE ccomm_status_t wait_for_one(ccomm_team_t team, ccomm_channel_t channel,
                                         const void *word, uint32_t word_bytes,
                                         ccomm_compare_t compare, uint64_t value, uint64_t *seen)
{
    if (word_bytes != 4)
        return ccomm_wait_value(team, channel, (const uint64_t *)word, compare, value, seen);
    uint32_t narrow = (uint32_t)*seen;
    ccomm_status_t status = ccomm_wait_value32(team, channel, (const uint32_t *)word, compare,
                                               (uint32_t)value, &narrow);
    *seen = narrow;
    return status;
}

CCOMM_INLINE void receive_rows(kernel_self_t self, ccomm_team_t team, const flags_args_t *args,
                               uint32_t round)
{
    ccomm_peers_t peers = args->common.peers;
    flags_region_t *region = (flags_region_t *)own_region(peers);
    ccomm_flags_t flags = {region->flags,    region->served, FLAGS_PER_RANK * peers.size,
                           args->word_bytes, FLAGS_PER_RANK, 0};
    uint64_t least = flag_value(args, round, 0);
    ccomm_status_t status = CCOMM_OK;
    if (args->wait == WAIT_ALL)
        status = ccomm_wait_all(team, peers, flags, CCOMM_CMP_GE, least);
    for (uint32_t turn = 0; turn < flags.count; turn++) {
        uint32_t flag = turn;
        uint64_t seen = 0;
        if (args->wait == WAIT_ANY)
            status = ccomm_wait_any(team, peers, flags, CCOMM_CMP_GE, least, &flag, &seen);
        if (args->wait == WAIT_VALUE)
            status = wait_for_one(team, ccomm_peer_channel(peers, flag / FLAGS_PER_RANK, 0),
                                  (const char *)region->flags + (uint64_t)flag * args->word_bytes,
                                  args->word_bytes, CCOMM_CMP_GE, least, &seen);
        if (!KERNEL_CHECK(self, status, CCOMM_OK, round) ||
            !KERNEL_CHECK(self, flag < flags.count, true, flag))
            return;
        if (args->wait != WAIT_ALL)
            KERNEL_CHECK(self, seen, flag_value(args, round, flag), round);
        check_row(self, team, region->target[flag], round, flag / FLAGS_PER_RANK,
                  flag % FLAGS_PER_RANK);
        if (team.rank == 0)
            KERNEL_CHECK(self, region->served[flag]++, 0, flag);
        ccomm_team_sync(team);
    }
    for (uint32_t i = team.rank; i < flags.count; i += team.size)
        region->served[i] = 0;
}

CCOMM_INLINE void flags(kernel_self_t self, const flags_args_t *args)
{
    ccomm_peers_t peers = args->common.peers;
    grid_team_t mine = join_team(self, args->common.teams);
    if (mine.index != mine.count - 1)
        return;
    for (uint32_t round = 0; round < args->common.rounds; round++) {
        if (round % peers.size == peers.rank)
            kernel_delay(20000);
        send_rows(mine.team, args, round);
        receive_rows(self, mine.team, args, round);
        KERNEL_CHECK(self, ccomm_peers_flush(mine.team, peers, 0), CCOMM_OK, round);
        KERNEL_CHECK(self, ccomm_peers_sync(mine.team, peers, 0), CCOMM_OK, round);
    }
}
DEFINE_KERNEL(flags_kernel, flags, flags_args_t);

CCOMM_INLINE void flag_probe(kernel_self_t self, const flag_probe_args_t *args)
{
    const uint32_t unwritten = 77;
    ccomm_peers_t peers = args->peers;
    uint32_t index = unwritten;
    uint64_t seen = unwritten;
    ccomm_status_t status =
        args->wait == WAIT_ALL
            ? ccomm_wait_all(self.block, peers, args->flags, args->compare, args->value)
        : args->wait == WAIT_ANY
            ? ccomm_wait_any(self.block, peers, args->flags, args->compare, args->value, &index,
                             &seen)
            : wait_for_one(self.block, ccomm_peer_channel(peers, args->index, 0), args->flags.words,
                           args->flags.word_bytes, args->compare, args->value, &seen);
    KERNEL_CHECK(self, status, args->status, args->wait);
    if (args->wait == WAIT_ANY)
        KERNEL_CHECK(self, index, status == CCOMM_OK ? args->index : unwritten, 0);
    if (args->wait != WAIT_ALL)
        KERNEL_CHECK(self, seen, status == CCOMM_OK ? args->seen : unwritten, 0);
}
DEFINE_KERNEL(flag_probe_kernel, flag_probe, flag_probe_args_t);
