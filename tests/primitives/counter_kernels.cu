#include "primitives/kernels.h"

CCOMM_INLINE void add_rows(kernel_self_t self, const counter_args_t *args)
{
    ccomm_peers_t peers = args->common.peers;
    adders_region_t *region = (adders_region_t *)own_region(peers);
    grid_team_t mine = join_team(self, args->common.teams);
    uint32_t spacing = mine.count < ADDERS_PER_RANK ? 1 : mine.count / ADDERS_PER_RANK;
    if (mine.index % spacing != 0)
        return;
    uint32_t adder = (peers.rank - 1) * ADDERS_PER_RANK + mine.index / spacing;
    ccomm_counter_t counter = ccomm_peer_counter(args->counters, 0, args->index);
    uint64_t amount = (uint64_t)1 << 8 * adder;
    for (uint32_t round = 0; round < args->common.rounds; round++) {
        uint64_t *row = region->rows[adder][round];
        ccomm_ref_t remote = ccomm_peer_mirror(peers, 0, row);
        ccomm_ref_t local = ccomm_own_ref(peers, row);
        fill_row(mine.team, row, round, args->index, adder);
        if (round % 2)
            ccomm_put(mine.team, counter.channel, remote, local, sizeof **region->rows);
        KERNEL_CHECK(self,
                     round % 2 ? ccomm_counter_add(mine.team, counter, amount)
                               : ccomm_put_add(mine.team, counter, remote, local,
                                               sizeof **region->rows, amount),
                     CCOMM_OK, round);
    }
    KERNEL_CHECK(self, ccomm_flush(mine.team, counter.channel), CCOMM_OK, 0);
}

CCOMM_INLINE void watch_rows(kernel_self_t self, const counter_args_t *args)
{
    adders_region_t *region = (adders_region_t *)own_region(args->common.peers);
    uint64_t before = 0;
    /* Every other wait ends at once, so that it would see a value that has gone back. */
    for (uint32_t turn = 0; before != args->total; turn++) {
        uint64_t seen = 0;
        ccomm_status_t status =
            ccomm_counter_wait(self.block, args->counters, args->index, CCOMM_ALL_RANKS,
                               turn % 2 ? 0 : before + 1, &seen);
        if (!KERNEL_CHECK(self, status, CCOMM_OK, before))
            return;
        for (uint32_t adder = 0; adder < ADDERS; adder++) {
            uint32_t round = (uint8_t)(before >> 8 * adder);
            uint32_t end = (uint8_t)(seen >> 8 * adder);
            if (!KERNEL_CHECK(self, round <= end && end <= args->common.rounds, true, seen))
                return;
            for (; round < end; round++)
                check_row(self, self.block, region->rows[adder][round], round, args->index, adder);
        }
        before = seen;
    }
}

CCOMM_INLINE void adders(kernel_self_t self, const counter_args_t *args)
{
    if (args->common.peers.rank == 0)
        watch_rows(self, args);
    else
        add_rows(self, args);
}
DEFINE_KERNEL(adders_kernel, adders, counter_args_t);

CCOMM_INLINE void contention(kernel_self_t self, const counter_args_t *args)
{
    grid_team_t mine = join_team(self, args->common.teams);
    ccomm_counter_t counter = ccomm_peer_counter(args->counters, 0, args->index);
    uint64_t total = (uint64_t)args->common.rounds * mine.count;
    uint64_t seen = 0;
    for (uint32_t round = 0; round < args->common.rounds; round++) {
        uint64_t before = seen;
        ccomm_counter_add(mine.team, counter, 1);
        ccomm_counter_wait(mine.team, args->counters, args->index, 0, 0, &seen);
        KERNEL_CHECK(self, seen >= before, true, before);
    }
    KERNEL_CHECK(self, ccomm_counter_wait(mine.team, args->counters, args->index, 0, total, &seen),
                 CCOMM_OK, 0);
    KERNEL_CHECK(self, seen, total, 0);
}
DEFINE_KERNEL(contention_kernel, contention, counter_args_t);

/* Answers rise, and have the top bit, which a port's request carries apart from the others. */
CCOMM_INLINE uint64_t answer_to(uint32_t round)
{
    return (uint64_t)1 << 63 | (uint64_t)(round + 1) * 1000;
}

CCOMM_INLINE void ask(kernel_self_t self, const counter_args_t *args)
{
    ccomm_peers_t peers = args->common.peers;
    arrival_region_t *region = (arrival_region_t *)own_region(peers);
    grid_team_t mine = join_team(self, args->common.teams);
    ccomm_counter_t counter = ccomm_peer_counter(args->counters, 1, args->index);
    uint64_t *row = region->source[mine.index];
    for (uint32_t round = 0; round < args->common.rounds; round++) {
        if (mine.index == round % mine.count)
            kernel_delay(20000);
        fill_row(mine.team, row, round, 0, mine.index);
        ccomm_put(mine.team, counter.channel,
                  ccomm_peer_mirror(peers, 1, region->target[mine.index]),
                  ccomm_own_ref(peers, row), sizeof *region->source);
        uint64_t seen = 0;
        ccomm_status_t status =
            ccomm_counter_arrive(mine.team, counter, &region->arrivals, mine.count, mine.count);
        if (status == CCOMM_OK)
            status = ccomm_counter_wait(mine.team, args->counters, args->index, 1, answer_to(round),
                                        &seen);
        if (!KERNEL_CHECK(self, status, CCOMM_OK, round))
            return;
        KERNEL_CHECK(self, seen, answer_to(round), round);
        if (round % 2)
            check_row(self, mine.team, region->target[0], round, 1, 0);
        KERNEL_CHECK(self, ccomm_flush(mine.team, counter.channel), CCOMM_OK, round);
    }
}

CCOMM_INLINE void answer(kernel_self_t self, const counter_args_t *args)
{
    ccomm_peers_t peers = args->common.peers;
    arrival_region_t *region = (arrival_region_t *)own_region(peers);
    uint32_t askers = join_team(self, args->common.teams).count;
    ccomm_counter_t counter = ccomm_peer_counter(args->counters, 0, args->index);
    for (uint32_t round = 0; self.block_index == 0 && round < args->common.rounds; round++) {
        uint64_t seen = 0;
        ccomm_status_t status = ccomm_counter_wait(self.block, args->counters, args->index, 0,
                                                   (uint64_t)round * askers + 1, &seen);
        if (!KERNEL_CHECK(self, status, CCOMM_OK, round))
            return;
        KERNEL_CHECK(self, seen, (uint64_t)(round + 1) * askers, round);
        for (uint32_t row = 0; row < askers; row++)
            check_row(self, self.block, region->target[row], round, 0, row);
        fill_row(self.block, region->source[0], round, 1, 0);
        status = round % 2 == 0 ? ccomm_counter_set(self.block, counter, answer_to(round))
                                : ccomm_put_set(self.block, counter,
                                                ccomm_peer_mirror(peers, 0, region->target[0]),
                                                ccomm_own_ref(peers, region->source[0]),
                                                sizeof *region->source, answer_to(round));
        KERNEL_CHECK(self, status, CCOMM_OK, round);
        KERNEL_CHECK(self, ccomm_flush(self.block, counter.channel), CCOMM_OK, round);
    }
}

CCOMM_INLINE void dialogue(kernel_self_t self, const counter_args_t *args)
{
    if (args->common.peers.rank == 0)
        ask(self, args);
    else
        answer(self, args);
}
DEFINE_KERNEL(dialogue_kernel, dialogue, counter_args_t);

CCOMM_INLINE void counter_probe(kernel_self_t self, const counter_probe_args_t *args)
{
    ccomm_status_t status;
    if (args->call == COUNTER_WAIT) {
        uint64_t seen = args->number;
        status = ccomm_counter_wait(self.block, args->counters, args->index, args->rank,
                                    args->number, &seen);
        KERNEL_CHECK(self, seen, args->number, 0);
    } else {
        ccomm_counter_t counter = ccomm_peer_counter(args->counters, args->rank, args->index);
        ccomm_ref_t local = ccomm_local(args);
        status = args->call == COUNTER_ADD
                     ? ccomm_counter_add(self.block, counter, args->number)
                     : ccomm_put_add(self.block, counter, local, local, 1, args->number);
        if (status == CCOMM_OK)
            status = ccomm_flush(self.block, counter.channel);
    }
    KERNEL_CHECK(self, status, args->status, args->call);
}
DEFINE_KERNEL(counter_probe_kernel, counter_probe, counter_probe_args_t);

CCOMM_INLINE void bad_arrival(kernel_self_t self, const bad_arrival_args_t *args)
{
    ccomm_counter_t counter = ccomm_peer_counter(args->counters, args->counters.peers.rank, 0);
    ccomm_status_t status = ccomm_counter_arrive(self.block, counter, args->word, args->teams, 1);
    KERNEL_CHECK(self, status, CCOMM_ERR_INVALID, args->teams);
}
DEFINE_KERNEL(bad_arrival_kernel, bad_arrival, bad_arrival_args_t);
