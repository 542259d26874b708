#include "primitives/kernels.h"

/* This has bits in both halves of a word. */
#define WIDE UINT64_C(0x100000001)

CCOMM_INLINE void change_words(atomics_region_t *region)
{
    uint64_t ticket = ccomm_atomic_add(&region->sum, WIDE) + WIDE;
    uint32_t ticket32 = ccomm_atomic_add32(&region->sum32, 1) + 1;
    ccomm_atomic_add(&region->tokens_taken, ccomm_atomic_swap(&region->token, ticket));
    ccomm_atomic_add32(&region->tokens_taken32, ccomm_atomic_swap32(&region->token32, ticket32));
    for (uint64_t seen = ccomm_atomic_load(&region->cas_sum), tried = ~seen; seen != tried;) {
        tried = seen;
        seen = ccomm_atomic_cas(&region->cas_sum, tried, tried + WIDE);
    }
    for (uint32_t seen = ccomm_atomic_load32(&region->cas_sum32), tried = ~seen; seen != tried;) {
        tried = seen;
        seen = ccomm_atomic_cas32(&region->cas_sum32, tried, tried + 1);
    }
}

CCOMM_INLINE void atomics(kernel_self_t self, const team_args_t *args)
{
    atomics_region_t *region = (atomics_region_t *)own_region(args->peers);
    grid_team_t mine = join_team(self, args->teams);
    for (uint32_t round = 0; round < args->rounds; round++) {
        uint64_t value = WIDE * (round + 1) + mine.index;
        KERNEL_CHECK(self, ccomm_team_broadcast(mine.team, value + mine.team.rank), value, round);
        change_words(region);
    }
    if (!ccomm_arrive(mine.team, &region->arrivals, mine.count))
        return;
    /* Earlier launches had the other kinds of team, and one last team each. */
    uint64_t changes = (uint64_t)(args->teams + 1) * args->rounds * mine.count * mine.team.size;
    uint64_t tickets = changes * (changes + 1) / 2;
    KERNEL_CHECK(self, region->arrivals, 0, 0);
    KERNEL_CHECK(self, region->sum, changes * WIDE, 0);
    KERNEL_CHECK(self, region->cas_sum, changes * WIDE, 0);
    KERNEL_CHECK(self, region->token + region->tokens_taken, tickets * WIDE, 0);
    KERNEL_CHECK(self, region->sum32, changes, 0);
    KERNEL_CHECK(self, region->cas_sum32, changes, 0);
    KERNEL_CHECK(self, (uint32_t)(region->token32 + region->tokens_taken32), (uint32_t)tickets, 0);
    if (mine.team.rank == mine.team.size - 1)
        KERNEL_CHECK(self, region->finishers++, args->teams, 0);
}
DEFINE_KERNEL(atomics_kernel, atomics, team_args_t);

/* Two ranks take turns, so that the answer to one round frees the word for the next. */
CCOMM_INLINE void arrival(kernel_self_t self, const team_args_t *args)
{
    ccomm_peers_t peers = args->peers;
    arrival_region_t *region = (arrival_region_t *)own_region(peers);
    grid_team_t mine = join_team(self, args->teams);
    ccomm_team_t team = mine.team;
    uint32_t peer = 1 - peers.rank;
    ccomm_channel_t channel = ccomm_peer_channel(peers, peer, 0);
    for (uint32_t round = 0; round < args->rounds; round++) {
        uint32_t turn = 2 * round + peers.rank;
        if (!KERNEL_CHECK(self, ccomm_wait_until(team, channel, &region->sent, CCOMM_CMP_GE, turn),
                          CCOMM_OK, round))
            return;
        if (turn != 0)
            check_row(self, team, region->target[mine.index], turn - 1, peer, mine.index);

        uint64_t claim = team.rank == 0 ? ccomm_atomic_add(&region->rows_claimed, 1) : 0;
        uint32_t row = (uint32_t)(ccomm_team_broadcast(team, claim) % mine.count);
        if (mine.index == round % mine.count)
            kernel_delay(20000);
        fill_row(team, region->source[row], turn, peers.rank, row);
        ccomm_put(team, channel, ccomm_peer_mirror(peers, peer, region->target[row]),
                  ccomm_own_ref(peers, region->source[row]), sizeof region->source[row]);
        if (ccomm_arrive(team, &region->arrivals, mine.count))
            ccomm_put_value(team, channel, ccomm_peer_mirror(peers, peer, &region->sent), turn + 1);
    }
    KERNEL_CHECK(self, ccomm_flush(team, channel), CCOMM_OK, 0);
}
DEFINE_KERNEL(arrival_kernel, arrival, team_args_t);

CCOMM_INLINE void leaving(kernel_self_t self, const leaving_args_t *args)
{
    ccomm_peers_t peers = args->common.peers;
    uint64_t *words = (uint64_t *)own_region(peers);
    grid_team_t mine = join_team(self, args->common.teams);
    ccomm_status_t status = CCOMM_OK;
    if (mine.index == mine.count - 1) {
        kernel_delay(100000);
        status = args->brought;
        if (status == CCOMM_OK)
            status = ccomm_wait_until(mine.team, ccomm_peer_channel(peers, 1, 0), words,
                                      CCOMM_CMP_NE, 0);
        if (mine.team.rank == mine.team.size - 1)
            words[1] = args->common.teams + 1;
    }
    status = ccomm_blocks_agree(self.block, args->blocks, status);
    KERNEL_CHECK(self, status, args->status, mine.index);
    if (status == CCOMM_OK)
        KERNEL_CHECK(self, words[1], args->common.teams + 1, mine.index);
}
DEFINE_KERNEL(leaving_kernel, leaving, leaving_args_t);
