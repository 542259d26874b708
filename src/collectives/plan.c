/*
 * Turns a call into a plan: checks its arguments, and chooses its algorithm and grid. Every rank
 * must make the same choice, so that may depend only on what all ranks have in common.
 *
 * The host's part of a new algorithm goes here: `traits` lists the collectives that it serves,
 * usable_algorithms() says which ranks can run it, best_algorithm() when it is chosen, and
 * choose_grid() how its work is divided.
 */
#include "coll.h"

#include <ccomm/collectives/all_to_all_v.h>
#include <ccomm/collectives/dense_protocol.h>
#include <string.h>

#include "config.h"

#define ONE(algorithm) (1u << CCOMM_ALGORITHM_##algorithm)
#define EITHER_PACKETS (ONE(PACKETS) | ONE(DENSE_PACKETS))

/* These thresholds are in bytes that one block sends, or for zero-copy, that it receives. */
enum {
    /* A call gets a block for this many bytes, up to the object's limit. */
    PACKET_BLOCK_BYTES = 2 << 10,
    SLOT_BLOCK_BYTES = 8 << 10,
    MOST_IN_PACKETS = 32 << 10,
    MOST_IN_ONE_PACKET_HOP = 16 << 10,
    MOST_IN_ONE_DENSE_HOP = 48 << 10,
    /* For each rank. A thread takes a whole packet, so less would leave most threads idle. */
    LEAST_DENSE_CHUNK = 6 << 10,
    MOST_IN_ONE_HOP = 128 << 10,
    MOST_IN_ONE_HOST_HOP = 4 << 10,
    LEAST_ZERO_COPY = 256 << 10,
    /* It is higher because, compared with dense packets, zero-copy saves only the second hop. */
    LEAST_ZERO_COPY_REDUCTION = 1 << 20,
    MOST_STRIPE_BYTES = 32 << 10,
};

typedef struct traits {
    const char *name;
    unsigned algorithms; /* A mask of those that can serve it, besides direct. */
    bool has_root;
    bool sends_parts;
    bool receives_parts;
} traits_t;

static const traits_t traits[] = {
    [CCOMM_BARRIER] = {"barrier", 0, false, false, false},
    [CCOMM_ALL_REDUCE] = {"all-reduce",
                          EITHER_PACKETS | ONE(TWO_PHASE) | ONE(ZERO_COPY) | ONE(HIERARCHICAL),
                          false, false, false},
    [CCOMM_REDUCE_SCATTER] = {"reduce-scatter", EITHER_PACKETS | ONE(HIERARCHICAL), false, true,
                              false},
    [CCOMM_REDUCE] = {"reduce", ONE(TWO_PHASE), true, false, false},
    [CCOMM_ALL_GATHER] = {"all-gather", EITHER_PACKETS | ONE(ZERO_COPY) | ONE(HIERARCHICAL), false,
                          false, true},
    [CCOMM_ALL_TO_ALL] = {"all-to-all", EITHER_PACKETS | ONE(ZERO_COPY), false, true, true},
    [CCOMM_BROADCAST] = {"broadcast", ONE(TWO_PHASE) | ONE(ZERO_COPY), true, false, false},
    [CCOMM_GATHER] = {"gather", 0, true, false, true},
    [CCOMM_SCATTER] = {"scatter", 0, true, true, false},
    [CCOMM_ALL_TO_ALL_V] = {"all-to-all-v", 0, false, true, true},
};

static uint64_t parts_of(uint64_t bytes, uint64_t part)
{
    return (bytes + part - 1) / part;
}

static uint64_t at_most(uint64_t value, uint64_t most)
{
    return value < most ? value : most;
}

static uint64_t buffer_bytes(const ccomm_plan_t *plan, uint64_t pitch)
{
    return plan->bytes + pitch * (plan->peers.size - 1);
}

static ccomm_status_t take_size(const ccomm_coll_call_t *call, ccomm_plan_t *plan)
{
    if ((unsigned)call->type > CCOMM_FLOAT64)
        return cc_coll_fail(CCOMM_ERR_INVALID, "%d is not a ccomm_type_t", (int)call->type);
    bool has_rows = call->collective == CCOMM_ALL_TO_ALL_V;
    size_t total;
    if (__builtin_mul_overflow(call->count, ccoll_type_bytes(call->type), &plan->row_bytes) ||
        __builtin_mul_overflow(plan->row_bytes, has_rows ? call->capacity : 1, &plan->bytes) ||
        __builtin_mul_overflow(plan->bytes, plan->peers.size, &total) || total > CC_COLL_MAX_BYTES)
        return cc_coll_fail(CCOMM_ERR_INVALID,
                            "a count of %zu makes the buffers larger than any memory", call->count);
    if (has_rows && (plan->row_bytes == 0 || plan->row_bytes > UINT32_MAX))
        return cc_coll_fail(plan->row_bytes == 0 ? CCOMM_ERR_INVALID : CCOMM_ERR_LIMIT,
                            "a row has %zu bytes: give from 1 to under 4 GiB",
                            (size_t)plan->row_bytes);
    plan->send_pitch = traits[call->collective].sends_parts ? plan->bytes : 0;
    plan->receive_pitch = traits[call->collective].receives_parts ? plan->bytes : 0;
    return CCOMM_OK;
}

static ccomm_status_t take_operator(const ccomm_coll_call_t *call, ccomm_plan_t *plan)
{
    /*
     * The two-phase broadcast is a reduction with one source, and with this type that changes no
     * bits.
     */
    plan->type = CCOMM_UINT32;
    if (!ccoll_reduces(plan))
        return CCOMM_OK;
    if ((unsigned)call->op > CCOMM_OP_PREMULTIPLIED_SUM)
        return cc_coll_fail(CCOMM_ERR_INVALID, "%d is not a ccomm_op_t", (int)call->op);
    plan->type = call->type;
    plan->op = call->op;
    if (!ccoll_scales(plan))
        return CCOMM_OK;
    if (!call->scalar)
        return cc_coll_fail(CCOMM_ERR_INVALID, "a pre-multiplied sum needs its scalar: give it to "
                                               "ccomm_coll_run()");
    if (call->scalar_on_device)
        plan->scalar_address = call->scalar;
    else
        memcpy(&plan->scalar, call->scalar, ccoll_type_bytes(call->type));
    return CCOMM_OK;
}

static bool overlap(const void *one, size_t one_bytes, const void *other, size_t other_bytes)
{
    return (uintptr_t)one < (uintptr_t)other + other_bytes &&
           (uintptr_t)other < (uintptr_t)one + one_bytes;
}

static bool overlaps_wrongly(const ccomm_plan_t *plan)
{
    uint32_t rank = plan->peers.rank;
    return overlap(plan->send, buffer_bytes(plan, plan->send_pitch), plan->receive,
                   buffer_bytes(plan, plan->receive_pitch)) &&
           plan->send + rank * plan->send_pitch != plan->receive + rank * plan->receive_pitch;
}

static ccomm_status_t take_buffers(const ccomm_coll_call_t *call, ccomm_plan_t *plan)
{
    if (traits[call->collective].has_root) {
        plan->root = (uint32_t)call->root;
        if (plan->root >= plan->peers.size)
            return cc_coll_fail(CCOMM_ERR_RANGE, "the root is %d, but the ranks are 0 to %u",
                                call->root, plan->peers.size - 1);
    }
    bool has_input = plan->bytes != 0 && ccoll_has_input(plan, plan->peers.rank);
    bool has_output = plan->bytes != 0 && ccoll_has_output(plan, plan->peers.rank);
    plan->send = call->send;
    plan->receive = call->receive;
    if ((has_input && !call->send) || (has_output && !call->receive))
        return cc_coll_fail(CCOMM_ERR_INVALID, "`%s` is null",
                            has_input && !call->send ? "send" : "receive");
    if (has_input && has_output && overlaps_wrongly(plan))
        return cc_coll_fail(CCOMM_ERR_INVALID,
                            "the buffers overlap: keep them apart, or for a call in place, give "
                            "this rank's part the same address in both");
    if (call->collective != CCOMM_ALL_TO_ALL_V)
        return CCOMM_OK;
    plan->send_counts = call->send_counts;
    plan->receive_counts = call->receive_counts;
    size_t counts_bytes = plan->peers.size * sizeof(uint32_t);
    if (!call->send_counts || !call->receive_counts ||
        overlap(call->send_counts, counts_bytes, call->receive_counts, counts_bytes))
        return cc_coll_fail(CCOMM_ERR_INVALID, "give two separate arrays of counts");
    return CCOMM_OK;
}

static unsigned usable_algorithms(const cc_coll_t *coll, ccomm_collective_t collective)
{
    unsigned reach = ONE(TWO_PHASE);
    reach |= coll->layout.packet_words != 0 ? ONE(PACKETS) : 0;
    reach |= cc_coll_all_share_scratch(coll) ? ONE(ZERO_COPY) : 0;
    reach |= cc_coll_all_share_scratch(coll) && coll->layout.tiles != 0 ? ONE(DENSE_PACKETS) : 0;
    reach |= cc_coll_has_two_levels(coll) ? ONE(HIERARCHICAL) : 0;
    return (traits[collective].algorithms & reach) | ONE(DIRECT);
}

/* The bytes that a rank sends if the call takes one hop. */
static uint64_t traffic(const ccomm_plan_t *plan)
{
    return plan->bytes * (plan->peers.size > 1 ? plan->peers.size - 1 : 1);
}

static uint32_t packet_hops(const cc_coll_t *coll, const ccomm_plan_t *plan)
{
    bool two_save = plan->collective == CCOMM_ALL_REDUCE && coll->size > 2;
    return two_save && traffic(plan) / coll->blocks > MOST_IN_ONE_PACKET_HOP ? 2 : 1;
}

static uint32_t dense_hops(const cc_coll_t *coll, const ccomm_plan_t *plan)
{
    bool takes_two = traffic(plan) / coll->blocks > MOST_IN_ONE_DENSE_HOP ||
                     plan->algorithm == CCOMM_ALGORITHM_ZERO_COPY;
    return plan->collective == CCOMM_ALL_REDUCE && takes_two ? 2 : 1;
}

/* Dense packets are slow if the parts are not aligned, or if the reduction has no fast path. */
static bool suits_dense_packets(const ccomm_plan_t *plan)
{
    return plan->peers.size > 1 &&
           (plan->collective == CCOMM_ALL_REDUCE || plan->bytes % sizeof(ccoll_vector_t) == 0) &&
           (!ccoll_reduces(plan) || ccoll_has_fast_dense_sum(plan));
}

static bool fills_dense_packets(const cc_coll_t *coll, const ccomm_plan_t *plan)
{
    uint64_t shards = dense_hops(coll, plan) == 2 ? plan->peers.size : 1;
    return plan->bytes / coll->blocks / shards >= LEAST_DENSE_CHUNK;
}

static ccomm_algorithm_t best_algorithm(const cc_coll_t *coll, const ccomm_plan_t *plan,
                                        unsigned usable)
{
    uint64_t each = traffic(plan) / coll->blocks;
    uint64_t in_packets = packet_hops(coll, plan) == 2 ? 2 * each / plan->peers.size : each;
    bool may_be_dense = usable & ONE(DENSE_PACKETS) && suits_dense_packets(plan);
    bool is_dense = may_be_dense && fills_dense_packets(coll, plan);
    if (usable & ONE(PACKETS) && (may_be_dense ? !is_dense : in_packets <= MOST_IN_PACKETS))
        return CCOMM_ALGORITHM_PACKETS;
    uint64_t output = buffer_bytes(plan, plan->receive_pitch) / coll->blocks;
    uint64_t least = is_dense && ccoll_reduces(plan) ? LEAST_ZERO_COPY_REDUCTION : LEAST_ZERO_COPY;
    if (usable & ONE(ZERO_COPY) && coll->has_registered && output >= least)
        return CCOMM_ALGORITHM_ZERO_COPY;
    if (is_dense)
        return CCOMM_ALGORITHM_DENSE_PACKETS;
    /*
     * A short call stays direct: the algorithms below take two hops, and cross between nodes twice.
     */
    if (usable & ONE(TWO_PHASE) &&
        each <= (cc_coll_all_share_scratch(coll) ? MOST_IN_ONE_HOP : MOST_IN_ONE_HOST_HOP))
        return CCOMM_ALGORITHM_DIRECT;
    if (usable & ONE(HIERARCHICAL) && coll->largest_node > 1)
        return CCOMM_ALGORITHM_HIERARCHICAL;
    bool two_hops_save = coll->size > (plan->collective == CCOMM_ALL_REDUCE ? 1 : 2);
    return usable & ONE(TWO_PHASE) && two_hops_save ? CCOMM_ALGORITHM_TWO_PHASE
                                                    : CCOMM_ALGORITHM_DIRECT;
}

static ccomm_status_t choose_algorithm(const cc_coll_t *coll, ccomm_algorithm_t asked,
                                       ccomm_plan_t *plan)
{
    unsigned usable = usable_algorithms(coll, plan->collective);
    ccomm_status_t status = cc_coll_check_algorithm(asked);
    if (status != CCOMM_OK)
        return status;
    if (asked != CCOMM_ALGORITHM_AUTO && !(usable >> asked & 1))
        return cc_coll_fail(CCOMM_ERR_UNSUPPORTED,
                            "the %s algorithm cannot serve it on these ranks: leave the choice to "
                            "CCOMM_ALGORITHM_AUTO",
                            ccomm_algorithm_name(asked));
    if (asked == CCOMM_ALGORITHM_AUTO)
        asked = coll->config.algorithm;
    plan->algorithm = usable >> asked & 1 ? asked : best_algorithm(coll, plan, usable);
    /* An empty call only compares signatures, and with this algorithm it waits for no peer. */
    if (plan->bytes == 0)
        plan->algorithm = CCOMM_ALGORITHM_DIRECT;
    if (plan->algorithm == CCOMM_ALGORITHM_ZERO_COPY)
        cc_coll_find_region(coll, buffer_bytes(plan, plan->receive_pitch), plan);
    return CCOMM_OK;
}

/* Gives each packet of a step its own thread, and makes the steps about equally long. */
static void choose_dense_grid(const cc_coll_t *coll, ccomm_plan_t *plan)
{
    const uint32_t warp = 32;
    plan->packet_hops = dense_hops(coll, plan);
    uint64_t shards = plan->packet_hops == 2 ? plan->peers.size : 1;
    uint64_t tiles = parts_of(plan->bytes, shards * CCOLL_TILE_BYTES * coll->blocks);
    uint64_t steps = parts_of(tiles, coll->layout.tiles);
    plan->block_bytes = tiles * shards * CCOLL_TILE_BYTES;
    plan->blocks = (uint32_t)parts_of(plan->bytes, plan->block_bytes);
    plan->dense_chunk_bytes = (uint32_t)parts_of(tiles, steps) * CCOLL_TILE_BYTES;
    plan->threads = (uint32_t)at_most(
        parts_of(ccoll_dense_packets_for(plan->dense_chunk_bytes), warp) * warp, CC_COLL_THREADS);
}

static void choose_grid(const cc_coll_t *coll, ccomm_plan_t *plan)
{
    const uint32_t warp = 32;
    bool in_packets = plan->algorithm == CCOMM_ALGORITHM_PACKETS;
    plan->threads = CC_COLL_THREADS;
    plan->blocks = 1;
    if (plan->bytes == 0)
        return;
    bool has_dense_packets = usable_algorithms(coll, plan->collective) & ONE(DENSE_PACKETS);
    if (plan->algorithm == CCOMM_ALGORITHM_DENSE_PACKETS ||
        (plan->algorithm == CCOMM_ALGORITHM_ZERO_COPY && has_dense_packets &&
         suits_dense_packets(plan))) {
        choose_dense_grid(coll, plan);
        return;
    }
    uint64_t wanted = parts_of(traffic(plan), in_packets ? PACKET_BLOCK_BYTES : SLOT_BLOCK_BYTES);
    /* Each block sends a separate message to every rank behind a port, so fewer are used. */
    if (!cc_coll_all_share_scratch(coll))
        wanted = parts_of(plan->bytes, 4 * SLOT_BLOCK_BYTES);
    uint64_t block_bytes = parts_of(plan->bytes, at_most(wanted, coll->blocks));
    plan->block_bytes = parts_of(block_bytes, CCOLL_ALIGNMENT) * CCOLL_ALIGNMENT;
    if (plan->collective == CCOMM_ALL_TO_ALL_V)
        plan->block_bytes = at_most(at_most(plan->block_bytes, MOST_STRIPE_BYTES),
                                    coll->layout.slot_bytes[CCOLL_ALL] - CCOLL_HEADER_BYTES);
    plan->blocks = (uint32_t)at_most(parts_of(plan->bytes, plan->block_bytes), coll->blocks);
    if (!in_packets)
        return;
    plan->packet_hops = packet_hops(coll, plan);
    uint64_t chunk =
        plan->packet_hops == 2 ? plan->block_bytes / plan->peers.size : plan->block_bytes;
    /* An extra warp has no data, and compares the signatures while the others exchange packets. */
    plan->threads = (uint32_t)at_most(
        (parts_of(chunk, (uint64_t)warp * CCOLL_WORD_BYTES) + 1) * warp, CC_COLL_PACKET_THREADS);
}

/*
 * The part of a call's signature that names it. An all-to-all-v has no root, so that field holds a
 * hash of its row size.
 */
static uint32_t describe(const ccomm_plan_t *plan, ccomm_type_t type)
{
    const uint32_t largest_short_prime = 65521;
    uint32_t root = plan->collective == CCOMM_ALL_TO_ALL_V
                        ? (uint32_t)(plan->row_bytes % largest_short_prime)
                        : plan->root;
    return root << CCOMM_CALL_ROOT_SHIFT |
           (uint32_t)plan->collective << CCOMM_CALL_COLLECTIVE_SHIFT |
           (uint32_t)type << CCOMM_CALL_TYPE_SHIFT | (uint32_t)plan->op << CCOMM_CALL_OP_SHIFT |
           (uint32_t)plan->algorithm << CCOMM_CALL_ALGORITHM_SHIFT;
}

ccomm_status_t cc_coll_make_plan(const cc_coll_t *coll, const ccomm_coll_call_t *call,
                                 ccomm_plan_t *plan)
{
    if ((unsigned)call->collective > CCOMM_ALL_TO_ALL_V)
        return cc_coll_fail(CCOMM_ERR_INVALID, "%d is not a ccomm_collective_t",
                            (int)call->collective);
    *plan = coll->plan_template;
    plan->collective = call->collective;
    ccomm_status_t status = call->collective == CCOMM_BARRIER ? CCOMM_OK : take_size(call, plan);
    if (status == CCOMM_OK)
        status = take_operator(call, plan);
    if (status == CCOMM_OK)
        status = take_buffers(call, plan);
    if (status == CCOMM_OK)
        status = choose_algorithm(coll, call->algorithm, plan);
    if (status != CCOMM_OK)
        return cc_coll_fail(status, "%s: %s", traits[call->collective].name, ccomm_last_error());
    choose_grid(coll, plan);
    plan->description =
        describe(plan, call->collective == CCOMM_BARRIER ? CCOMM_UINT8 : call->type);
    return CCOMM_OK;
}
