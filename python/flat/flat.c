/*
 * The device API as functions of 64-bit integers, for kernel languages that cannot pass a struct.
 * nvcc compiles this file for GPUs, and the C compiler for Triton's interpreter. docs/triton.md
 * describes each function.
 *
 * All threads of a block make each call, with the same arguments, and get the same result. Nothing
 * here may use shared memory, because Triton relies on its own starting at offset 0.
 */
#define ccomm_impl_cpu_idle ccomm_flat_idle
#include <ccomm/device/impl/arch.h>

#ifdef __CUDACC__
/* Each body becomes one piece of inline assembly, so it may call nothing. */
#undef CCOMM_IMPL_COLD
#define CCOMM_IMPL_COLD CCOMM_INLINE
#define FLAT extern "C" __device__
#else
#define FLAT CCOMM_API

#include <stdatomic.h>
#include <time.h>

/*
 * This takes the place of the library's pause between polls. Each waiting program is a thread, and
 * there can be hundreds. So the more of them sleep, the longer each does.
 */
void ccomm_flat_idle(uint64_t waited_ns)
{
    static atomic_uint sleepers;
    const uint64_t share_ns = 250000;
    uint64_t own_ns = waited_ns / 8 < share_ns ? waited_ns / 8 : share_ns;
    uint64_t sleep_ns = own_ns + share_ns * sleepers++;
    nanosleep(&(struct timespec){(time_t)(sleep_ns / 1000000000), (long)(sleep_ns % 1000000000)},
              NULL);
    sleepers--;
}
#endif

#include <ccomm/device.h>

/* The addresses of one of this rank's tensors, or the numbers that stand for an array's counters.
 */
typedef struct span {
    uint64_t start;
    uint64_t length;
} span_t;

/*
 * A mesh's table, which _mesh.py fills in once. The spans of the tensors follow it, then those of
 * the arrays of counters, and then a ccomm_counters_t for each span. A tensor uses only `peers`.
 */
typedef struct table {
    ccomm_peers_t peers;
    uint64_t tensors;
    uint64_t spans;
} table_t;

CCOMM_STATIC_ASSERT(sizeof(table_t) == 64);

#define NOT_FOUND (~(uint64_t)0)
#define FAILED_COUNT (~(uint64_t)0 >> 1)
#define VECTOR_BYTES 16u

/* Knowing the address space saves the GPU a test in each access. */
CCOMM_INLINE void *as_global(uint64_t address)
{
#ifdef __CUDA_ARCH__
    return __cvta_global_to_generic(address);
#else
    return (void *)address;
#endif
}

CCOMM_INLINE const table_t *table_of(uint64_t mesh)
{
    return (const table_t *)as_global(mesh);
}

CCOMM_INLINE const span_t *spans_of(uint64_t mesh)
{
    return (const span_t *)(table_of(mesh) + 1);
}

CCOMM_INLINE const ccomm_counters_t *handles_of(uint64_t mesh)
{
    return (const ccomm_counters_t *)(spans_of(mesh) + table_of(mesh)->spans);
}

/* An index that is too large, or negative, must not wrap around to a valid one. */
CCOMM_INLINE uint32_t narrow(uint64_t index)
{
    return index < CCOMM_NOWHERE ? (uint32_t)index : CCOMM_NOWHERE;
}

CCOMM_INLINE ccomm_channel_t channel_to(uint64_t mesh, uint64_t peer, uint64_t channel)
{
    return ccomm_peer_channel(table_of(mesh)->peers, narrow(peer), narrow(channel));
}

/* Records a failure that concerns no peer, and gives its status. */
CCOMM_INLINE ccomm_status_t refuse(uint64_t mesh, uint32_t cause, uint64_t wanted,
                                   uint64_t available)
{
    ccomm_peers_t peers = table_of(mesh)->peers;
    ccomm_impl_record_fault(ccomm_impl_peer_state(peers, peers.rank, 0), CCOMM_ERR_RANGE, cause,
                            wanted, available);
    return CCOMM_ERR_RANGE;
}

/*
 * Finds the tensor that holds `bytes` at `own`. If none does, it finds the one that starts nearest
 * below, since that is the one which an error should describe.
 */
CCOMM_INLINE uint64_t find_tensor(uint64_t mesh, uint64_t own, uint64_t bytes)
{
    uint64_t found = NOT_FOUND;
    uint64_t least = NOT_FOUND;
    CCOMM_IMPL_NO_UNROLL
    for (uint64_t i = 0; i < table_of(mesh)->tensors; i++) {
        span_t span = spans_of(mesh)[i];
        uint64_t offset = own - span.start;
        if ((offset < span.length) & (bytes <= span.length - offset))
            return i;
        if (offset <= least) {
            least = offset;
            found = i;
        }
    }
    return found;
}

/* Gives the ref in a rank's copy of a tensor, at the place that `own` has in this rank's. */
CCOMM_INLINE ccomm_ref_t ref_in(uint64_t mesh, uint64_t tensor, uint32_t rank, uint64_t own)
{
    ccomm_ref_t ref = handles_of(mesh)[tensor].peers.refs[rank];
    uint64_t offset = own - spans_of(mesh)[tensor].start;
    ref.address = ref.address ? (char *)ref.address + offset : 0;
    ref.bytes = offset < ref.bytes ? ref.bytes - offset : 0;
    ref.offset += offset;
    return ref;
}

/*
 * Gives the peer's ref for `bytes` at this rank's address `own`. If there is none, it gives one
 * that no channel takes, so the transfer fails and poisons its channel. The caller's look-up of the
 * channel has recorded a rank that does not exist.
 */
CCOMM_INLINE ccomm_ref_t remote_ref(uint64_t mesh, uint64_t peer, uint64_t own, uint64_t bytes)
{
    ccomm_ref_t none = {0, 0, 0, 0, 0};
    uint64_t tensor = find_tensor(mesh, own, bytes);
    span_t span = {0, 0};
    if (tensor != NOT_FOUND)
        span = spans_of(mesh)[tensor];
    if (CCOMM_IMPL_UNLIKELY((tensor == NOT_FOUND) | (own - span.start > span.length))) {
        refuse(mesh, CCOMM_IMPL_OUTSIDE_REGION, own - span.start, span.length);
        return none;
    }
    return peer < table_of(mesh)->peers.size ? ref_in(mesh, tensor, (uint32_t)peer, own) : none;
}

/* Memory outside the mesh serves memory channels only, as ccomm_local() does. */
CCOMM_INLINE ccomm_ref_t local_ref(uint64_t mesh, uint64_t own, uint64_t bytes)
{
    ccomm_ref_t ref = ccomm_local(0);
    uint64_t tensor = find_tensor(mesh, own, bytes);
    if (tensor != NOT_FOUND) {
        span_t span = spans_of(mesh)[tensor];
        if (own - span.start < span.length + (bytes == 0))
            ref = ref_in(mesh, tensor, table_of(mesh)->peers.rank, own);
    }
    ref.address = as_global(own);
    return ref;
}

/*
 * Finds a counter's array and its index there. The arrays of a process start at different multiples
 * of 2^32, so even an index that is out of range names its array. Gives null if the mesh has none.
 */
CCOMM_INLINE const ccomm_counters_t *find_counter(uint64_t mesh, uint64_t counter, uint32_t *index)
{
    const uint64_t start = (counter + (1u << 31)) >> 32 << 32;
    *index = (uint32_t)counter;
    CCOMM_IMPL_NO_UNROLL
    for (uint64_t i = table_of(mesh)->tensors; i < table_of(mesh)->spans; i++)
        if (spans_of(mesh)[i].start == start)
            return handles_of(mesh) + i;
    refuse(mesh, CCOMM_IMPL_COUNTER_INDEX, *index, 0);
    return 0;
}

/*
 * Gives a place for `bytes` that no look-up found, aligned as `own` is. Only this rank's tensors
 * can be longer than the sink. A negative length holds nothing.
 */
CCOMM_INLINE uint64_t spare_address(uint64_t mesh, uint64_t own, uint64_t bytes)
{
    ccomm_peers_t peers = table_of(mesh)->peers;
    const ccomm_impl_fault_t *fault = ccomm_impl_peer_state(peers, peers.rank, 0)->fault;
    /* The state of a destroyed communicator reads as zeros. */
    if (!fault)
        return own;
    span_t longest = {(uintptr_t)fault->sink + own % VECTOR_BYTES, CCOMM_SINK_BYTES - VECTOR_BYTES};
    if ((int64_t)bytes <= (int64_t)longest.length)
        return longest.start;
    CCOMM_IMPL_NO_UNROLL
    for (uint64_t i = 0; i < table_of(mesh)->tensors; i++) {
        span_t span = spans_of(mesh)[i];
        uint64_t offset = own - span.start;
        if (offset < span.length && bytes <= span.length - offset)
            return own;
        uint64_t skew = offset % VECTOR_BYTES;
        if (span.length > longest.length + skew) {
            longest.start = span.start + skew;
            longest.length = span.length - skew;
        }
    }
    return longest.start;
}

/*
 * Whether a loop that reads a counter should give up. No channel tells, since any rank may add. As
 * in a wait for all ranks, it looks at one peer in each check, because every look crosses PCIe.
 */
CCOMM_INLINE bool should_stop_reading(ccomm_peers_t peers, uint32_t channel, uint64_t seen)
{
    ccomm_impl_state_t *state = ccomm_impl_peer_state(peers, peers.rank, channel);
    if (!state->fault_lock || ccomm_impl_load_gpu(state->fault_lock) != 0)
        return true;
    /* Blocks may overwrite each other's counts here, which only delays the check. */
    uint64_t reads = ccomm_impl_load_cta(&state->polls) + 1;
    ccomm_impl_store_cta(&state->polls, reads);
    if (CCOMM_IMPL_LIKELY(reads % CCOMM_IMPL_POLLS_PER_CHECK != 0))
        return false;
    ccomm_status_t stop = ccomm_impl_check_stall(state, CCOMM_IMPL_AWAIT_POLLED, 0, seen + 1, seen);
    uint32_t cause = CCOMM_IMPL_AWAIT_ALL_ADDERS;
    uint32_t peer = (uint32_t)(reads / CCOMM_IMPL_POLLS_PER_CHECK) % peers.size;
    ccomm_impl_state_t *other = ccomm_impl_peer_state(peers, peer, channel);
    if (stop == CCOMM_OK && ccomm_impl_peer_is_lost(other)) {
        stop = CCOMM_ERR_PEER_LOST;
        state = other;
        cause = CCOMM_IMPL_AWAIT_COUNTER;
    }
    return stop != CCOMM_OK && ccomm_impl_fail(state, stop, cause, seen + 1, seen) != CCOMM_OK;
}

#ifndef __CUDACC__
/* Python is the only caller, so no header declares these. */
#pragma GCC diagnostic ignored "-Wmissing-prototypes"
#endif

FLAT uint64_t ccomm_flat_rank(uint64_t mesh)
{
    return table_of(mesh)->peers.rank;
}

FLAT uint64_t ccomm_flat_size(uint64_t mesh)
{
    return table_of(mesh)->peers.size;
}

FLAT uint64_t ccomm_flat_is_mapped(uint64_t mesh, uint64_t peer)
{
    return channel_to(mesh, peer, 0).kind == CCOMM_CHANNEL_MEMORY;
}

/*
 * A compiler takes the result to be aligned as `own` is, up to a vector, and so it always is.
 *
 * Nothing tells the caller's loads and stores of a failure. They go elsewhere, so whatever the rank
 * then holds or computes may be wrong, and no channel to any rank announces it.
 */
FLAT uint64_t ccomm_flat_pointer(uint64_t mesh, uint64_t peer, uint64_t own, uint64_t bytes)
{
    ccomm_peers_t peers = table_of(mesh)->peers;
    bool has_rank = ccomm_impl_mesh_has_rank(peers, narrow(peer));
    ccomm_ref_t ref = remote_ref(mesh, peer, own, bytes);
    uint64_t address = (uintptr_t)ref.address;
    uint32_t cause = bytes > ref.bytes                     ? CCOMM_IMPL_POINTER_BYTES
                     : address == 0                        ? CCOMM_IMPL_UNMAPPED
                     : (address - own) % VECTOR_BYTES != 0 ? CCOMM_IMPL_PARTIAL_ELEMENT
                                                           : 0;
    if (CCOMM_IMPL_LIKELY(cause == 0))
        return address;

    ccomm_status_t status = cause == CCOMM_IMPL_POINTER_BYTES ? CCOMM_ERR_RANGE : CCOMM_ERR_INVALID;
    /* The peer comes first, so that the error names it. */
    uint32_t rank = has_rank ? (uint32_t)peer : 0;
    CCOMM_IMPL_NO_UNROLL
    for (uint32_t left = peers.size; left != 0; left--) {
        CCOMM_IMPL_NO_UNROLL
        for (uint32_t i = 0; i < peers.channels; i++)
            ccomm_impl_fail(ccomm_impl_peer_state(peers, rank, i), status, cause,
                            cause == CCOMM_IMPL_PARTIAL_ELEMENT ? VECTOR_BYTES : bytes, ref.bytes);
        rank = rank + 1 < peers.size ? rank + 1 : 0;
    }
    /* The poison must be visible before the caller's stores are. */
    ccomm_impl_fence();
    return spare_address(mesh, own, bytes);
}

/* A copy starts with a barrier, because any thread may have written its source or read its target.
 */

FLAT uint64_t ccomm_flat_put(uint64_t mesh, uint64_t peer, uint64_t channel, uint64_t target,
                             uint64_t source, uint64_t bytes)
{
    ccomm_channel_t handle = channel_to(mesh, peer, channel);
    ccomm_ref_t remote = remote_ref(mesh, peer, target, bytes);
    ccomm_ref_t local = local_ref(mesh, source, bytes);
    ccomm_team_sync(ccomm_team_block());
    return ccomm_put(ccomm_team_block(), handle, remote, local, bytes);
}

FLAT uint64_t ccomm_flat_get(uint64_t mesh, uint64_t peer, uint64_t channel, uint64_t target,
                             uint64_t source, uint64_t bytes)
{
    ccomm_channel_t handle = channel_to(mesh, peer, channel);
    ccomm_ref_t remote = remote_ref(mesh, peer, source, bytes);
    ccomm_ref_t local = local_ref(mesh, target, bytes);
    ccomm_team_sync(ccomm_team_block());
    return ccomm_get(ccomm_team_block(), handle, local, remote, bytes);
}

FLAT uint64_t ccomm_flat_put_signal(uint64_t mesh, uint64_t peer, uint64_t channel, uint64_t target,
                                    uint64_t source, uint64_t bytes)
{
    ccomm_channel_t handle = channel_to(mesh, peer, channel);
    ccomm_ref_t remote = remote_ref(mesh, peer, target, bytes);
    ccomm_ref_t local = local_ref(mesh, source, bytes);
    ccomm_team_sync(ccomm_team_block());
    return ccomm_put_signal(ccomm_team_block(), handle, remote, local, bytes);
}

FLAT uint64_t ccomm_flat_put_add(uint64_t mesh, uint64_t peer, uint64_t counter, uint64_t amount,
                                 uint64_t target, uint64_t source, uint64_t bytes)
{
    uint32_t index;
    const ccomm_counters_t *counters = find_counter(mesh, counter, &index);
    if (!counters)
        return CCOMM_ERR_RANGE;
    ccomm_counter_t handle = ccomm_peer_counter(*counters, narrow(peer), index);
    ccomm_ref_t remote = remote_ref(mesh, peer, target, bytes);
    ccomm_ref_t local = local_ref(mesh, source, bytes);
    ccomm_team_sync(ccomm_team_block());
    return ccomm_put_add(ccomm_team_block(), handle, remote, local, bytes, amount);
}

FLAT uint64_t ccomm_flat_put_value(uint64_t mesh, uint64_t peer, uint64_t channel, uint64_t target,
                                   uint64_t value)
{
    ccomm_channel_t handle = channel_to(mesh, peer, channel);
    return ccomm_put_value(ccomm_team_block(), handle, remote_ref(mesh, peer, target, sizeof value),
                           value);
}

FLAT uint64_t ccomm_flat_signal(uint64_t mesh, uint64_t peer, uint64_t channel)
{
    return ccomm_signal(ccomm_team_block(), channel_to(mesh, peer, channel));
}

/*
 * A wait empties the L1 cache, so a signal that follows one would make two trips to L2 for its
 * look-up. These two have no effects and never fail, so a compiler can move them out of a loop.
 * They give 0 unless there is such a memory channel.
 */

CCOMM_INLINE ccomm_channel_t memory_channel_to(uint64_t mesh, uint64_t peer, uint64_t channel)
{
    ccomm_peers_t peers = table_of(mesh)->peers;
    ccomm_channel_t none = {0, 0, 0, 0, 0, -1, 0, CCOMM_CHANNEL_AUTO, 0};
    if (peer >= peers.size || channel >= peers.channels)
        return none;
    ccomm_channel_t handle = ccomm_impl_peer_channel(peers, (uint32_t)peer, (uint32_t)channel);
    return handle.kind == CCOMM_CHANNEL_MEMORY ? handle : none;
}

FLAT uint64_t ccomm_flat_state(uint64_t mesh, uint64_t peer, uint64_t channel)
{
    return (uintptr_t)memory_channel_to(mesh, peer, channel).state;
}

FLAT uint64_t ccomm_flat_outbox(uint64_t mesh, uint64_t peer, uint64_t channel)
{
    return (uintptr_t)memory_channel_to(mesh, peer, channel).outbox;
}

/* ccomm_flat_signal(), given the results of those two. */
FLAT uint64_t ccomm_flat_signal_at(uint64_t mesh, uint64_t peer, uint64_t channel, uint64_t state,
                                   uint64_t outbox)
{
    if (CCOMM_IMPL_UNLIKELY(state == 0))
        return ccomm_port_signal(ccomm_team_block(), channel_to(mesh, peer, channel));
    const uint32_t owner = (uint32_t)CCOMM_LAYOUT_VERSION << CCOMM_IMPL_VERSION_SHIFT;
    /* A signal needs the ring's depth to be a 0 that the compiler does not know. */
    ccomm_channel_t handle = {
        (ccomm_impl_state_t *)state, 0, (uint64_t *)outbox, owner, 0, -1, 1, CCOMM_CHANNEL_MEMORY,
        (uint32_t)state & 1};
    return ccomm_mem_signal(ccomm_team_block(), handle);
}

FLAT uint64_t ccomm_flat_wait(uint64_t mesh, uint64_t peer, uint64_t channel)
{
    return ccomm_wait(ccomm_team_block(), channel_to(mesh, peer, channel));
}

FLAT uint64_t ccomm_flat_try_wait(uint64_t mesh, uint64_t peer, uint64_t channel,
                                  uint64_t timeout_ns)
{
    return ccomm_try_wait(ccomm_team_block(), channel_to(mesh, peer, channel), timeout_ns);
}

FLAT uint64_t ccomm_flat_wait_until(uint64_t mesh, uint64_t peer, uint64_t channel, uint64_t word,
                                    uint64_t compare, uint64_t value)
{
    return ccomm_wait_until(ccomm_team_block(), channel_to(mesh, peer, channel),
                            (const uint64_t *)word, (ccomm_compare_t)narrow(compare), value);
}

FLAT uint64_t ccomm_flat_flush(uint64_t mesh, uint64_t peer, uint64_t channel)
{
    return ccomm_flush(ccomm_team_block(), channel_to(mesh, peer, channel));
}

/* The threads divide the peer's channels among them. */
FLAT uint64_t ccomm_flat_flush_all(uint64_t mesh, uint64_t peer)
{
    ccomm_team_t block = ccomm_team_block();
    ccomm_status_t status = CCOMM_OK;
    ccomm_team_sync(block);
    CCOMM_IMPL_NO_UNROLL
    for (uint32_t i = block.rank; i < table_of(mesh)->peers.channels; i += block.size)
        status = ccomm_impl_max_status(status,
                                       ccomm_flush(ccomm_team_thread(), channel_to(mesh, peer, i)));
    return ccomm_team_agree(block, status);
}

FLAT uint64_t ccomm_flat_barrier(uint64_t mesh, uint64_t channel)
{
    return ccomm_peers_sync(ccomm_team_block(), table_of(mesh)->peers, narrow(channel));
}

FLAT uint64_t ccomm_flat_arrive(uint64_t word, uint64_t blocks)
{
    return ccomm_arrive(ccomm_team_block(), (uint64_t *)word, narrow(blocks));
}

FLAT uint64_t ccomm_flat_add(uint64_t mesh, uint64_t peer, uint64_t counter, uint64_t amount)
{
    uint32_t index;
    const ccomm_counters_t *counters = find_counter(mesh, counter, &index);
    if (!counters)
        return CCOMM_ERR_RANGE;
    return ccomm_counter_add(ccomm_team_block(), ccomm_peer_counter(*counters, narrow(peer), index),
                             amount);
}

FLAT uint64_t ccomm_flat_wait_counter(uint64_t mesh, uint64_t from, uint64_t counter,
                                      uint64_t target)
{
    uint32_t index;
    const ccomm_counters_t *counters = find_counter(mesh, counter, &index);
    if (!counters)
        return CCOMM_ERR_RANGE;
    return ccomm_counter_wait(ccomm_team_block(), *counters, index, narrow(from), target, 0);
}

/*
 * Gives a counter's value. After a failure it gives one that has reached every target, signed or
 * not, so that loops end. Votes pass it on, bit by bit.
 */
FLAT uint64_t ccomm_flat_read_counter(uint64_t mesh, uint64_t counter)
{
    ccomm_team_t block = ccomm_team_block();
    uint32_t index;
    const ccomm_counters_t *counters = find_counter(mesh, counter, &index);
    uint64_t seen = 0;
    if (block.rank == 0 &&
        (!counters ||
         ccomm_counter_wait(ccomm_team_thread(), *counters, index, CCOMM_ALL_RANKS, 0, &seen) !=
             CCOMM_OK ||
         should_stop_reading(counters->peers, index % counters->peers.channels, seen)))
        seen = FAILED_COUNT;
    uint64_t value = 0;
    CCOMM_IMPL_NO_UNROLL
    for (uint64_t bit = 1; ccomm_impl_team_any(block, seen != 0); bit <<= 1, seen >>= 1)
        value |= ccomm_impl_team_any(block, seen & 1) ? bit : 0;
    return value;
}
