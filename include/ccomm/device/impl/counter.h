/*
 * Counters. Each has a slot for every source rank, and its value is their sum. If the atomics of
 * all ranks work on each other's memory, they all use the first slot, and a wait reads only that.
 *
 * An add reaches its slot in one of three ways:
 *
 *   - on a memory channel with native atomics, as an atomic add;
 *   - on any other memory channel, as a store of this rank's total, which its teams keep in its own
 *     memory, and which only one of them stores at a time;
 *   - on a port, as a store of the total that the proxy keeps. The proxy sums in the FIFO's order,
 *     so a total never goes back, and follows the puts of every add that it includes.
 */
#ifndef CCOMM_DEVICE_IMPL_COUNTER_H
#define CCOMM_DEVICE_IMPL_COUNTER_H

#include <ccomm/device/counter.h>
#include <ccomm/device/impl/atomic.h>
#include <ccomm/device/impl/mesh.h>

/* Gives the region of a rank's counters, which is empty if it has no counter `index`. */
CCOMM_INLINE ccomm_ref_t ccomm_impl_counter_region(ccomm_counters_t counters, uint32_t rank,
                                                   uint32_t index)
{
    ccomm_ref_t none = {0, 0, 0, 0, 0};
    if (!ccomm_impl_mesh_has_rank(counters.peers, rank))
        return none;
    ccomm_ref_t region = counters.peers.refs[rank];
    /* Closing the array empties its regions. */
    uint32_t count = region.bytes != 0 ? counters.count : 0;
    return ccomm_impl_mesh_has(counters.peers, CCOMM_IMPL_COUNTER_INDEX, index, count) ? region
                                                                                       : none;
}

CCOMM_INLINE ccomm_counter_t ccomm_peer_counter(ccomm_counters_t counters, uint32_t rank,
                                                uint32_t index)
{
    ccomm_peers_t peers = counters.peers;
    ccomm_counter_t counter = {ccomm_impl_no_channel(peers), 0, 0, 0, 0, 0, 0};
    ccomm_ref_t region = ccomm_impl_counter_region(counters, rank, index);
    if (CCOMM_IMPL_UNLIKELY(region.bytes == 0))
        return counter;
    uint64_t slot = (uint64_t)index * CCOMM_IMPL_COUNTER_WORDS(peers.size) +
                    (counters.slots == 1 ? 0 : peers.rank);
    counter.channel = ccomm_impl_peer_channel(peers, rank, index % peers.channels);
    counter.offset = slot * sizeof(uint64_t);
    counter.keys = region.key | (uint64_t)counters.proxy_totals_key << 32;
    counter.total_index = rank * counters.count + index;
    if (counter.channel.kind != CCOMM_CHANNEL_MEMORY)
        return counter;
    counter.word = (uint64_t *)region.address + slot;
    counter.is_native = !counters.totals;
    if (counters.totals)
        counter.total =
            counters.totals + ((uint64_t)peers.rows[rank].local_rank * counters.count + index) *
                                  CCOMM_IMPL_TOTAL_WORDS;
    return counter;
}

/* As in a signal, the load of the poison overlaps the fence, and no branch precedes the add. */
CCOMM_INLINE ccomm_status_t ccomm_impl_add_natively(ccomm_counter_t counter, uint64_t amount)
{
    /*
     * A memory channel's `ring_depth` is 0. If the compiler knew that a warp's threads had one
     * address, it would put a vote to merge their adds after the fence, where each instruction
     * delays the peer.
     */
    uint64_t *word = counter.word + (ccomm_impl_thread_index() & counter.channel.ring_depth);
    CCOMM_IMPL_KEEP_POINTER(word);
    uint64_t loaded = ccomm_impl_load_cta(&counter.channel.state->poison);
    ccomm_impl_fence();
    uint32_t zero = ccomm_impl_zero_after_fence(counter.channel.ring_depth);
    ccomm_status_t poison = (ccomm_status_t)((uint32_t)loaded | zero);
    ccomm_impl_publish_add_if(poison == CCOMM_OK, word, amount);
    return ccomm_impl_record_if_closed(counter.channel.state, poison);
}

/*
 * Two teams that each stored their own total could overtake each other, and the slot would go back.
 * So a second word counts the changes that have not been stored. The team that raises it from 0
 * stores the total until none is left, and the others leave theirs to it, without waiting. Every
 * change releases, so a total that has been acquired covers the data of all that it includes.
 */
CCOMM_INLINE void ccomm_impl_store_total(ccomm_counter_t counter, uint64_t amount, bool sets)
{
    uint64_t *unstored = counter.total + 1;
    if (sets)
        ccomm_impl_store_release(counter.total, amount);
    else
        ccomm_impl_fetch_add_acq_rel(counter.total, amount);
    uint64_t changes = ccomm_impl_fetch_add_acq_rel(unstored, 1) == 0;
    CCOMM_IMPL_NO_UNROLL
    while (changes != 0) {
        ccomm_impl_store_release(counter.word, ccomm_impl_load_acquire(counter.total));
        changes = ccomm_impl_fetch_add_acq_rel(unstored, 0 - changes) - changes;
    }
}

CCOMM_INLINE ccomm_status_t ccomm_impl_count_by_store(ccomm_counter_t counter, uint64_t amount,
                                                      bool sets)
{
    ccomm_status_t poison = ccomm_impl_load_poison(counter.channel.state);
    if (CCOMM_IMPL_UNLIKELY(poison != CCOMM_OK))
        return ccomm_impl_record_if_closed(counter.channel.state, poison);
    if (counter.total)
        ccomm_impl_store_total(counter, amount, sets);
    else
        ccomm_impl_store_release(counter.word, amount);
    return CCOMM_OK;
}

CCOMM_INLINE ccomm_status_t ccomm_impl_port_count(ccomm_counter_t counter, uint64_t amount,
                                                  bool sets, bool release)
{
    uint64_t command = (sets ? CCOMM_IMPL_COUNTER_SET : CCOMM_IMPL_COUNTER_ADD) |
                       (amount & CCOMM_IMPL_LAP_BIT ? CCOMM_IMPL_VALUE_TOP_BIT : 0) |
                       (uint64_t)counter.total_index << CCOMM_IMPL_BYTES_SHIFT;
    ccomm_impl_request_t request = {command, counter.offset, amount, counter.keys};
    uint64_t position;
    return ccomm_impl_fifo_push(counter.channel, request, release, &position);
}

CCOMM_INLINE ccomm_status_t ccomm_impl_count_alone(ccomm_counter_t counter, uint64_t amount,
                                                   bool sets)
{
    /* The look-up has checked a native counter's channel, which leaves its add one branch. */
    if (CCOMM_IMPL_LIKELY(counter.is_native) && !sets)
        return ccomm_impl_add_natively(counter, amount);
    if (ccomm_impl_has_kind(counter.channel, CCOMM_CHANNEL_MEMORY))
        return ccomm_impl_count_by_store(counter, amount, sets);
    if (ccomm_impl_has_kind(counter.channel, CCOMM_CHANNEL_PORT))
        return ccomm_impl_port_count(counter, amount, sets, true);
    return ccomm_impl_refuse_kind(counter.channel);
}

/* The team must have synchronised. */
CCOMM_INLINE ccomm_status_t ccomm_impl_count(ccomm_team_t team, ccomm_counter_t counter,
                                             uint64_t amount, bool sets)
{
    ccomm_status_t status = CCOMM_OK;
    if (team.rank == 0)
        status = ccomm_impl_count_alone(counter, amount, sets);
    return ccomm_team_agree(team, status);
}

CCOMM_INLINE ccomm_status_t ccomm_counter_add(ccomm_team_t team, ccomm_counter_t counter,
                                              uint64_t amount)
{
    ccomm_team_sync(team);
    return ccomm_impl_count(team, counter, amount, false);
}

CCOMM_INLINE ccomm_status_t ccomm_counter_set(ccomm_team_t team, ccomm_counter_t counter,
                                              uint64_t value)
{
    ccomm_team_sync(team);
    return ccomm_impl_count(team, counter, value, true);
}

/* The fence of the put's request serves the counter's too. */
CCOMM_INLINE ccomm_status_t ccomm_impl_port_put_count(ccomm_team_t team, ccomm_counter_t counter,
                                                      ccomm_ref_t remote, ccomm_ref_t local,
                                                      uint64_t bytes, uint64_t amount, bool sets)
{
    ccomm_status_t status =
        ccomm_impl_check_copy(team, counter.channel, CCOMM_CHANNEL_PORT, remote, local, bytes);
    if (status != CCOMM_OK)
        return status;
    ccomm_range_t range = ccomm_slice_range(team, bytes);
    remote.offset += range.offset;
    local.offset += range.offset;
    ccomm_impl_request_t put = ccomm_impl_copy_request(CCOMM_IMPL_PUT, remote, local, range.bytes);
    ccomm_team_sync(team);
    if (team.rank == 0) {
        uint64_t position;
        status = ccomm_impl_fifo_push(counter.channel, put, true, &position);
        if (status == CCOMM_OK)
            status = ccomm_impl_port_count(counter, amount, sets, false);
    }
    return ccomm_team_agree(team, status);
}

CCOMM_INLINE ccomm_status_t ccomm_impl_put_count(ccomm_team_t team, ccomm_counter_t counter,
                                                 ccomm_ref_t remote, ccomm_ref_t local,
                                                 uint64_t bytes, uint64_t amount, bool sets)
{
    if (counter.channel.kind == CCOMM_CHANNEL_PORT)
        return ccomm_impl_port_put_count(team, counter, remote, local, bytes, amount, sets);
    ccomm_status_t status = ccomm_impl_mem_put(team, counter.channel, remote, local, bytes, false);
    ccomm_team_sync(team);
    if (status == CCOMM_OK && team.rank == 0)
        status = counter.is_native && !sets ? ccomm_impl_add_natively(counter, amount)
                                            : ccomm_impl_count_by_store(counter, amount, sets);
    return ccomm_team_agree(team, status);
}

CCOMM_INLINE ccomm_status_t ccomm_put_add(ccomm_team_t team, ccomm_counter_t counter,
                                          ccomm_ref_t remote, ccomm_ref_t local, uint64_t bytes,
                                          uint64_t amount)
{
    return ccomm_impl_put_count(team, counter, remote, local, bytes, amount, false);
}

CCOMM_INLINE ccomm_status_t ccomm_put_set(ccomm_team_t team, ccomm_counter_t counter,
                                          ccomm_ref_t remote, ccomm_ref_t local, uint64_t bytes,
                                          uint64_t value)
{
    return ccomm_impl_put_count(team, counter, remote, local, bytes, value, true);
}

CCOMM_INLINE ccomm_status_t ccomm_counter_arrive(ccomm_team_t team, ccomm_counter_t counter,
                                                 uint64_t *word, uint32_t teams, uint64_t amount)
{
    uint64_t earlier = 0;
    bool is_excess = false;
    bool is_last = false;
    if (CCOMM_IMPL_UNLIKELY(!word || (uintptr_t)word % sizeof *word != 0))
        return ccomm_impl_refuse(counter.channel,
                                 word ? CCOMM_IMPL_MISALIGNED : CCOMM_IMPL_NULL_POINTER, 0, 0);
    ccomm_team_sync(team);
    if (team.rank == 0) {
        earlier = ccomm_impl_count_arrival(word, teams);
        is_excess = earlier >= teams;
        is_last = earlier + 1 == teams;
    }
    /* One vote serves both cases, so that the check adds no barrier. */
    if (!ccomm_impl_team_any(team, is_last | is_excess))
        return CCOMM_OK;
    ccomm_status_t status = CCOMM_OK;
    if (CCOMM_IMPL_UNLIKELY(is_excess))
        status = ccomm_impl_refuse(counter.channel, CCOMM_IMPL_EXCESS_ARRIVAL, teams, earlier);
    else if (is_last)
        status = ccomm_impl_count_alone(counter, amount, false);
    return ccomm_team_agree(team, status);
}

/*
 * Reads the slots without acquiring, since acquiring loads would go one after another. The slots
 * are padded with zeros to a whole number of steps.
 */
CCOMM_INLINE uint64_t ccomm_impl_sum_slots(const uint64_t *slots, uint32_t count)
{
    const uint32_t step = 8;
    uint64_t sum = 0;
    CCOMM_IMPL_NO_UNROLL
    for (uint32_t first = 0; first < count; first += step) {
        CCOMM_IMPL_UNROLL
        for (uint32_t i = 0; i < step; i++)
            sum += ccomm_impl_load_before_fence(slots + first + i);
    }
    return sum;
}

/* Polls for a while, and acquires the value if that has reached the target. */
CCOMM_INLINE uint64_t ccomm_impl_poll_counter(const uint64_t *slots, uint32_t count,
                                              uint64_t target)
{
    uint64_t value;
    uint32_t polls = CCOMM_IMPL_POLLS_PER_CHECK;
    if (CCOMM_IMPL_LIKELY(count == 1)) {
        CCOMM_IMPL_NO_UNROLL
        do {
            value = ccomm_impl_load_acquire(slots);
        } while ((value < target) & (--polls != 0));
        return value;
    }
    CCOMM_IMPL_NO_UNROLL
    do {
        value = ccomm_impl_sum_slots(slots, count);
    } while ((value < target) & (--polls != 0));
    ccomm_impl_acquire_fence();
    return value;
}

/* Only a rank's death or abort, or a failed transfer to it, stops its port. Its close does not. */
CCOMM_INLINE bool ccomm_impl_peer_is_lost(const ccomm_impl_state_t *state)
{
    return state->host_state &&
           ccomm_impl_load_acquire(&state->host_state->port_stop) == CCOMM_ERR_PEER_LOST;
}

/*
 * Gives the first of the peers whose slots hold least, and the fault's detail, which has the
 * others. There must be a peer.
 */
CCOMM_INLINE uint32_t ccomm_impl_least_slot(ccomm_peers_t peers, const uint64_t *slots,
                                            uint32_t *detail)
{
    uint32_t first = peers.rank == 0;
    uint64_t least = ccomm_impl_load_acquire(slots + first);
    uint32_t ties = 0;
    CCOMM_IMPL_NO_UNROLL
    for (uint32_t rank = first + 1; rank < peers.size; rank++) {
        uint64_t added = ccomm_impl_load_acquire(slots + rank);
        if (rank == peers.rank || added > least)
            continue;
        if (added < least) {
            first = rank;
            least = added;
            ties = 0;
        } else {
            ties |= rank - first <= CCOMM_IMPL_TIED_RANKS ? 1u << (rank - first)
                                                          : (uint32_t)CCOMM_IMPL_MORE_ARE_TIED;
        }
    }
    *detail = ties | (least == 0 ? (uint32_t)CCOMM_IMPL_ADDED_NOTHING : 0);
    return first;
}

/*
 * The slow path of a wait, whose deadline comes from `state`. A wait for all ranks looks at one
 * peer in each check, because every look crosses PCIe.
 */
CCOMM_INLINE ccomm_status_t ccomm_impl_await_counter_slowly(ccomm_counters_t counters,
                                                            uint32_t channel, const uint64_t *slots,
                                                            ccomm_impl_state_t *state,
                                                            bool from_all, uint64_t target,
                                                            uint64_t *seen)
{
    ccomm_peers_t peers = counters.peers;
    uint32_t cause = from_all ? CCOMM_IMPL_AWAIT_ALL_ADDERS : CCOMM_IMPL_AWAIT_COUNTER;
    ccomm_status_t stop = CCOMM_OK;
    uint64_t since = ccomm_impl_clock();
    CCOMM_IMPL_NO_UNROLL
    for (uint32_t checks = 0; stop == CCOMM_OK; checks++) {
        stop = ccomm_impl_check_stall(state, cause, ccomm_impl_clock() - since, target, *seen);
        ccomm_impl_state_t *other = ccomm_impl_peer_state(peers, checks % peers.size, channel);
        if (from_all && stop == CCOMM_OK && ccomm_impl_peer_is_lost(other)) {
            stop = CCOMM_ERR_PEER_LOST;
            state = other;
            cause = CCOMM_IMPL_AWAIT_COUNTER;
        }
        *seen = ccomm_impl_poll_counter(slots, counters.slots, target);
        if (*seen >= target)
            return CCOMM_OK;
    }
    if (from_all && stop == CCOMM_ERR_TIMEOUT && counters.slots > 1) {
        uint32_t detail;
        uint32_t least = ccomm_impl_least_slot(peers, slots, &detail);
        ccomm_impl_record_fault(ccomm_impl_peer_state(peers, least, channel), stop,
                                CCOMM_IMPL_AWAIT_LEAST_ADDER | detail << CCOMM_IMPL_DETAIL_SHIFT,
                                target, *seen);
    }
    return ccomm_impl_fail(state, stop, cause, target, *seen);
}

/* A wait for all ranks takes its deadline from the channel to this rank itself. */
CCOMM_INLINE ccomm_status_t ccomm_impl_await_counter(ccomm_counters_t counters, uint32_t channel,
                                                     const uint64_t *slots, uint32_t from,
                                                     uint64_t target, uint64_t *seen)
{
    ccomm_peers_t peers = counters.peers;
    bool from_all = from == CCOMM_ALL_RANKS;
    uint32_t cause = from_all ? CCOMM_IMPL_AWAIT_ALL_ADDERS : CCOMM_IMPL_AWAIT_COUNTER;
    ccomm_impl_state_t *state = ccomm_impl_peer_state(peers, from_all ? peers.rank : from, channel);
    ccomm_status_t stop = ccomm_impl_begin_value_wait(state, cause);
    if (CCOMM_IMPL_UNLIKELY(stop != CCOMM_OK))
        return stop;
    *seen = ccomm_impl_poll_counter(slots, counters.slots, target);
    if (CCOMM_IMPL_LIKELY(*seen >= target))
        return CCOMM_OK;
    return ccomm_impl_await_counter_slowly(counters, channel, slots, state, from_all, target, seen);
}

CCOMM_INLINE ccomm_status_t ccomm_counter_wait(ccomm_team_t team, ccomm_counters_t counters,
                                               uint32_t index, uint32_t from, uint64_t target,
                                               uint64_t *seen)
{
    ccomm_peers_t peers = counters.peers;
    ccomm_ref_t region = ccomm_impl_counter_region(counters, peers.rank, index);
    if (CCOMM_IMPL_UNLIKELY(region.bytes == 0) ||
        (from != CCOMM_ALL_RANKS && !ccomm_impl_mesh_has_rank(peers, from)))
        return ccomm_impl_mesh_refusal(peers);

    const uint64_t *slots =
        (const uint64_t *)region.address + (uint64_t)index * CCOMM_IMPL_COUNTER_WORDS(peers.size);
    ccomm_status_t status = CCOMM_OK;
    uint64_t value = 0;
    if (team.rank == 0)
        status =
            ccomm_impl_await_counter(counters, index % peers.channels, slots, from, target, &value);
    status = ccomm_team_agree(team, status);
    if (status == CCOMM_OK && seen)
        *seen = ccomm_team_broadcast(team, value);
    return status;
}

#endif
