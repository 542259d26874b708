/*
 * Chooses a call's algorithm and grid.
 *
 * Every rank must choose the same staged algorithm, hops and blocks, so those may depend only on
 * what all ranks have in common. A rank's buffers decide only whether it offers them for zero-copy,
 * whether it takes the fast path of short calls, and how many threads its blocks have.
 *
 * The host's part of a new algorithm goes here, once config.c lists the collectives that it serves:
 * usable_algorithms() says which ranks can run it, built_in_choice() when it is chosen, and
 * choose_blocks() how its work is divided.
 */
#include "coll.h"

#include <ccomm/collectives/all_to_all_v.h>
#include <ccomm/collectives/dense_protocol.h>
#include <ccomm/collectives/offers.h>
#include <ccomm/collectives/short_call.h>

#include "config.h"

#define ONE(algorithm) (1u << CCOMM_ALGORITHM_##algorithm)

/* These thresholds are in bytes that one block sends. */
enum {
    /* A call gets a block for this many bytes, up to the object's limit. */
    PACKET_BLOCK_BYTES = 2 << 10,
    SLOT_BLOCK_BYTES = 8 << 10,
    /* Up to this, a short call leaves half of the rank's room on the GPU to the next. */
    MOST_IN_HALF_THE_ROOM = 16 << 10,
    MOST_IN_PACKETS = 32 << 10,
    MOST_IN_ONE_PACKET_HOP = 16 << 10,
    MOST_IN_ONE_DENSE_HOP = 48 << 10,
    /* For each rank. Up to this, a thread has one packet, as the fast path of short calls needs. */
    MOST_IN_A_SHORT_HOP = CC_COLL_PACKET_THREADS * CCOLL_WORD_BYTES,
    /* Among more than this, a block that polls so many packets delays those that it waits for. */
    RANKS_OF_A_FULL_SHORT_HOP = 4,
    MOST_IN_ONE_HOP = 128 << 10,
    MOST_IN_ONE_HOST_HOP = 4 << 10,
    MOST_STRIPE_BYTES = 32 << 10,
};

enum {
    /* Of the larger buffer. Below it, two barriers cost more than a pass through scratch. */
    LEAST_ZERO_COPY = 512 << 10,
    /* Of one block's output, if zero-copy saves only the second hop. */
    LEAST_FOR_TWO_PHASE_OUTPUTS = 256 << 10,
    LEAST_FOR_DENSE_OUTPUTS = 1 << 20,
    WARP = 32,
};

static uint64_t packet_room(const cc_coll_t *coll)
{
    return coll->layout.packet_words * CCOLL_WORD_BYTES;
}

static unsigned usable_algorithms(const cc_coll_t *coll, const ccomm_plan_t *plan)
{
    unsigned reach = ONE(DIRECT) | ONE(TWO_PHASE);
    /* With a root, packets have flow control for only one round. */
    bool fits_packets = !ccoll_is_rooted(plan) || plan->bytes <= packet_room(coll) * coll->blocks;
    reach |= coll->layout.packet_words != 0 && fits_packets ? ONE(PACKETS) : 0;
    reach |= cc_coll_all_share_scratch(coll) && coll->size <= CCOLL_MAX_ZERO_COPY_RANKS
                 ? ONE(ZERO_COPY)
                 : 0;
    reach |= cc_coll_all_share_scratch(coll) && coll->layout.tiles != 0 ? ONE(DENSE_PACKETS) : 0;
    reach |= cc_coll_has_two_levels(coll) ? ONE(HIERARCHICAL) : 0;
    return cc_coll_algorithms_for(plan->collective) & reach;
}

/* The bytes that the busiest rank sends or receives if the call takes one hop. */
static uint64_t traffic(const ccomm_plan_t *plan)
{
    return plan->bytes * (plan->peers.size > 1 ? plan->peers.size - 1 : 1);
}

static uint64_t traffic_in_hops(const ccomm_plan_t *plan, uint32_t hops)
{
    return hops == 2 ? 2 * traffic(plan) / plan->peers.size : traffic(plan);
}

static uint32_t usual_hops(const cc_coll_t *coll, const ccomm_plan_t *plan,
                           ccomm_algorithm_t algorithm)
{
    uint64_t each = plan->collective == CCOMM_ALL_REDUCE ? traffic(plan) / coll->blocks : 0;
    if (algorithm == CCOMM_ALGORITHM_PACKETS)
        return coll->size > 2 && each > MOST_IN_ONE_PACKET_HOP ? 2 : 1;
    return algorithm == CCOMM_ALGORITHM_DENSE_PACKETS && each > MOST_IN_ONE_DENSE_HOP ? 2 : 1;
}

/* Dense packets are slow if the parts are not aligned, or if the reduction has no fast path. */
static bool suits_dense_packets(const ccomm_plan_t *plan)
{
    return plan->peers.size > 1 &&
           (plan->collective == CCOMM_ALL_REDUCE || plan->bytes % sizeof(ccoll_vector_t) == 0) &&
           (!ccoll_reduces(plan) || ccoll_is_common_sum(plan));
}

static bool fits_short_hops(const cc_coll_t *coll, const ccomm_plan_t *plan)
{
    bool takes_two = usual_hops(coll, plan, CCOMM_ALGORITHM_PACKETS) == 2;
    uint64_t longest = MOST_IN_A_SHORT_HOP / (coll->size > RANKS_OF_A_FULL_SHORT_HOP ? 2 : 1);
    return plan->bytes <= longest * coll->blocks * (takes_two ? plan->peers.size : 1);
}

static ccomm_algorithm_t usual_algorithm(const cc_coll_t *coll, const ccomm_plan_t *plan,
                                         unsigned usable)
{
    uint32_t hops = usual_hops(coll, plan, CCOMM_ALGORITHM_PACKETS);
    bool is_brief = fits_short_hops(coll, plan);
    bool may_be_dense = usable & ONE(DENSE_PACKETS) && suits_dense_packets(plan);
    bool suits_packets = is_brief || (!may_be_dense && traffic_in_hops(plan, hops) / coll->blocks <=
                                                           MOST_IN_PACKETS);
    if (usable & ONE(PACKETS) && suits_packets)
        return CCOMM_ALGORITHM_PACKETS;
    if (may_be_dense && !is_brief)
        return CCOMM_ALGORITHM_DENSE_PACKETS;
    /*
     * A short call stays direct: the algorithms below take two hops, and cross between nodes twice.
     */
    uint64_t most = cc_coll_all_share_scratch(coll) ? MOST_IN_ONE_HOP : MOST_IN_ONE_HOST_HOP;
    if (usable & ONE(TWO_PHASE) && traffic(plan) / coll->blocks <= most)
        return CCOMM_ALGORITHM_DIRECT;
    if (usable & ONE(HIERARCHICAL) && coll->largest_node > 1)
        return CCOMM_ALGORITHM_HIERARCHICAL;
    bool two_hops_save = coll->size > (plan->collective == CCOMM_ALL_REDUCE ? 1 : 2);
    return usable & ONE(TWO_PHASE) && two_hops_save ? CCOMM_ALGORITHM_TWO_PHASE
                                                    : CCOMM_ALGORITHM_DIRECT;
}

static cc_coll_choice_t built_in_choice(const cc_coll_t *coll, const ccomm_plan_t *plan,
                                        unsigned usable)
{
    ccomm_algorithm_t staged = usual_algorithm(coll, plan, usable);
    uint64_t larger = cc_coll_buffer_bytes(plan, plan->send_pitch | plan->receive_pitch);
    bool is_long = larger >= LEAST_ZERO_COPY &&
                   !(staged == CCOMM_ALGORITHM_PACKETS && fits_short_hops(coll, plan));
    return (cc_coll_choice_t){staged, usual_hops(coll, plan, staged),
                              usable & ONE(ZERO_COPY) && is_long};
}

/* A rule was measured on other calls, or written by hand, so it may not suit this one. */
static bool can_follow(const ccomm_plan_t *plan, unsigned usable, const cc_coll_choice_t *tuned)
{
    if (!tuned || !(usable >> tuned->staged & 1))
        return false;
    if (tuned->hops == 2 && plan->collective != CCOMM_ALL_REDUCE)
        return false;
    if (tuned->staged == CCOMM_ALGORITHM_DENSE_PACKETS)
        return suits_dense_packets(plan);
    /* Between two ranks, a second hop of packets saves nothing. */
    return tuned->hops == 1 || plan->peers.size > 2;
}

cc_coll_choice_t cc_coll_automatic_choice(const cc_coll_t *coll, const ccomm_plan_t *plan)
{
    unsigned usable = usable_algorithms(coll, plan);
    const cc_coll_choice_t *tuned =
        cc_coll_find_choice(&coll->tuning, plan->collective, plan->bytes);
    if (!can_follow(plan, usable, tuned))
        return built_in_choice(coll, plan, usable);
    return (cc_coll_choice_t){tuned->staged, tuned->hops,
                              tuned->tries_zero_copy && usable & ONE(ZERO_COPY)};
}

/* `forced` is usable, or CCOMM_ALGORITHM_AUTO. */
static cc_coll_choice_t choose(const cc_coll_t *coll, const ccomm_plan_t *plan,
                               ccomm_algorithm_t forced)
{
    /* An empty call only compares signatures, and with this algorithm it waits for no peer. */
    if (plan->bytes == 0)
        return (cc_coll_choice_t){CCOMM_ALGORITHM_DIRECT, 1, false};
    if (forced != CCOMM_ALGORITHM_AUTO && forced != CCOMM_ALGORITHM_ZERO_COPY)
        return (cc_coll_choice_t){forced, usual_hops(coll, plan, forced), false};
    cc_coll_choice_t choice = cc_coll_automatic_choice(coll, plan);
    choice.tries_zero_copy |= forced == CCOMM_ALGORITHM_ZERO_COPY;
    return choice;
}

/* Whether it pays to offer an output alone, for the second hop of the staged algorithm. */
static bool gains_from_outputs(const cc_coll_t *coll, const ccomm_plan_t *plan,
                               cc_coll_choice_t choice, bool is_forced)
{
    uint64_t each = is_forced ? UINT64_MAX : plan->bytes / coll->blocks;
    if (choice.staged == CCOMM_ALGORITHM_DENSE_PACKETS)
        return choice.hops == 2 && each >= LEAST_FOR_DENSE_OUTPUTS;
    return choice.staged == CCOMM_ALGORITHM_TWO_PHASE && plan->collective != CCOMM_REDUCE &&
           each >= LEAST_FOR_TWO_PHASE_OUTPUTS;
}

/* The steps are about equally long, and each packet of a step gets its own thread. */
static void divide_into_dense_steps(const cc_coll_t *coll, ccomm_plan_t *plan)
{
    uint64_t shards = plan->packet_hops == 2 ? plan->peers.size : 1;
    uint64_t tiles = cc_parts_of(plan->block_bytes, shards * CCOLL_TILE_BYTES);
    uint64_t steps = cc_parts_of(tiles, coll->layout.tiles);
    plan->dense_chunk_bytes = (uint32_t)cc_parts_of(tiles, steps) * CCOLL_TILE_BYTES;
    plan->threads = (uint32_t)cc_at_most(
        cc_rounded_up(ccoll_dense_packets_for(plan->dense_chunk_bytes), WARP), CC_COLL_THREADS);
}

/* The words that a block has for each rank in a hop. */
static uint64_t words_in_a_hop(const ccomm_plan_t *plan, uint64_t block_bytes)
{
    uint64_t shards = plan->packet_hops == 2 ? plan->peers.size : 1;
    return cc_parts_of(cc_at_most(block_bytes, plan->bytes), shards * CCOLL_WORD_BYTES);
}

static uint64_t count_packet_blocks(const cc_coll_t *coll, const ccomm_plan_t *plan)
{
    uint64_t blocks = cc_at_most(cc_parts_of(traffic(plan), PACKET_BLOCK_BYTES), coll->blocks);
    uint64_t half = coll->room / 2;
    if (blocks > half && traffic_in_hops(plan, plan->packet_hops) <= half * MOST_IN_HALF_THE_ROOM &&
        words_in_a_hop(plan, cc_parts_of(plan->bytes, half)) <= CC_COLL_PACKET_THREADS)
        blocks = half;
    uint64_t room = packet_room(coll);
    uint64_t least = ccoll_is_rooted(plan) && room != 0 ? cc_parts_of(plan->bytes, room) : 0;
    return blocks > least ? blocks : least;
}

/* Whether the fast path can serve the call on this rank, given enough threads. */
static bool is_short(const cc_coll_t *coll, const ccomm_plan_t *plan, uint64_t words)
{
    uint64_t grain = (plan->packet_hops == 2 ? plan->peers.size : 1) * (uint64_t)CCOLL_WORD_BYTES;
    return plan->peers.size <= CCOLL_SHORT_RANKS && words <= coll->layout.packet_words &&
           words <= CC_COLL_PACKET_THREADS && plan->bytes % grain == 0 &&
           plan->block_bytes % grain == 0 &&
           ((uintptr_t)plan->send | (uintptr_t)plan->receive) % CCOLL_WORD_BYTES == 0 &&
           ccoll_is_common_round(plan, ccoll_reduces(plan)) && !ccoll_offers(plan);
}

static void prepare_packets(const cc_coll_t *coll, ccomm_plan_t *plan)
{
    uint32_t self = plan->peers.rank;
    uint32_t everyone = (1u << plan->peers.size) - 1;
    uint32_t root = 1u << plan->root;
    uint32_t receivers = ccoll_has_output(plan, CCOMM_NOWHERE) ? everyone : root;
    uint32_t senders = ccoll_has_input(plan, CCOMM_NOWHERE) ? everyone : root;
    plan->targets = ccoll_has_input(plan, self) ? receivers & ~(1u << self) : 0;
    plan->sources = ccoll_has_output(plan, self) ? senders : 0;

    uint64_t words = words_in_a_hop(plan, plan->block_bytes);
    if (is_short(coll, plan, words))
        plan->short_threads = (uint32_t)(words > plan->peers.size ? words : plan->peers.size);
    /*
     * An extra warp has no data, and compares the signatures while the others exchange packets. It
     * is left out if a second block would then no longer fit beside this one on a multiprocessor.
     */
    uint64_t most = words <= CC_COLL_THREADS ? CC_COLL_THREADS : CC_COLL_PACKET_THREADS;
    plan->threads = (uint32_t)cc_at_most(cc_rounded_up(words, WARP) + WARP, most);
}

/* Each block's share of a part. */
static uint64_t usual_block_bytes(const cc_coll_t *coll, const ccomm_plan_t *plan,
                                  ccomm_algorithm_t staged)
{
    uint64_t shards = plan->packet_hops == 2 ? plan->peers.size : 1;
    if (staged == CCOMM_ALGORITHM_DENSE_PACKETS)
        return cc_rounded_up(cc_parts_of(plan->bytes, coll->blocks), shards * CCOLL_TILE_BYTES);
    uint64_t blocks = cc_parts_of(traffic(plan), SLOT_BLOCK_BYTES);
    /* Each block sends a separate message to every rank behind a port, so fewer are used. */
    if (!cc_coll_all_share_scratch(coll))
        blocks = cc_parts_of(plan->bytes, (uint64_t)4 * SLOT_BLOCK_BYTES);
    if (staged == CCOMM_ALGORITHM_PACKETS)
        blocks = count_packet_blocks(coll, plan);
    uint64_t bytes = cc_rounded_up(cc_parts_of(plan->bytes, cc_at_most(blocks, coll->blocks)),
                                   shards * CCOLL_ALIGNMENT);
    if (plan->collective != CCOMM_ALL_TO_ALL_V)
        return bytes;
    return cc_at_most(cc_at_most(bytes, MOST_STRIPE_BYTES),
                      coll->layout.slot_bytes[CCOLL_ALL] - CCOLL_HEADER_BYTES);
}

/* Whether a block can keep its sums in shared memory, and normalise them between two barriers. */
static bool fits_the_stage(const ccomm_plan_t *plan, uint32_t row_bytes)
{
    uint64_t groups =
        cc_parts_of(plan->block_bytes, row_bytes) * cc_parts_of(row_bytes, CC_COLL_GROUP_BYTES);
    return plan->block_bytes <= CC_COLL_STAGE_BYTES &&
           groups * CC_COLL_GROUP_BYTES <= CCOMM_NORM_MAX_ROW_BYTES;
}

/*
 * Gives each block whole rows. If a short call has too few rows for its blocks, clusters share a
 * row each. Their blocks take at most half an SM, so that a GPU always has room for one more.
 */
static void divide_into_rows(const cc_coll_t *coll, ccomm_plan_t *plan, cc_coll_choice_t choice,
                             cc_coll_norm_t *norm)
{
    uint64_t rows = plan->bytes / norm->row_bytes;
    uint64_t wanted = cc_parts_of(plan->bytes, plan->block_bytes);
    uint64_t block_bytes = cc_parts_of(rows, wanted) * norm->row_bytes;
    bool may_share = coll->has_clusters && choice.staged == CCOMM_ALGORITHM_PACKETS;
    for (uint32_t cluster = 2;
         may_share && cluster <= CC_COLL_LARGEST_CLUSTER && rows * cluster <= coll->blocks &&
         norm->row_bytes % (cluster * CC_COLL_GROUP_BYTES) == 0;
         cluster *= 2) {
        plan->block_bytes = norm->row_bytes / cluster;
        uint64_t words = words_in_a_hop(plan, plan->block_bytes);
        bool is_wanted = rows * cluster <= wanted || (norm->cluster == 1 && rows < wanted);
        if (is_wanted && words <= CC_COLL_THREADS && is_short(coll, plan, words) &&
            fits_the_stage(plan, norm->row_bytes)) {
            norm->cluster = cluster;
            block_bytes = plan->block_bytes;
        }
    }
    plan->block_bytes = block_bytes;
}

/* A norm gets a thread for each vector, if the all-reduce has fewer. */
static void add_threads_for_norm(ccomm_plan_t *plan, const cc_coll_norm_t *norm)
{
    if (!fits_the_stage(plan, norm->row_bytes))
        plan->short_threads = 0;
    uint64_t wanted = cc_at_most(cc_rounded_up(plan->block_bytes / sizeof(ccoll_vector_t), WARP),
                                 plan->short_threads ? CC_COLL_PACKET_THREADS : CC_COLL_THREADS);
    plan->threads = plan->threads > wanted ? plan->threads : (uint32_t)wanted;
    if (norm->cluster > 1)
        plan->threads = (uint32_t)cc_at_most(plan->threads, CC_COLL_THREADS);
}

/* The part of the grid that all ranks agree on. */
static void choose_blocks(const cc_coll_t *coll, ccomm_plan_t *plan, cc_coll_choice_t choice,
                          cc_coll_norm_t *norm)
{
    plan->block_bytes = usual_block_bytes(coll, plan, choice.staged);
    if (norm->row_bytes != 0)
        divide_into_rows(coll, plan, choice, norm);
    plan->blocks = (uint32_t)cc_at_most(cc_parts_of(plan->bytes, plan->block_bytes), coll->blocks);
}

static void choose_threads(const cc_coll_t *coll, ccomm_plan_t *plan, cc_coll_choice_t choice,
                           const cc_coll_norm_t *norm)
{
    if (choice.staged == CCOMM_ALGORITHM_DENSE_PACKETS)
        divide_into_dense_steps(coll, plan);
    if (choice.staged == CCOMM_ALGORITHM_PACKETS)
        prepare_packets(coll, plan);
    if (ccoll_offers(plan))
        plan->threads = CC_COLL_THREADS;
    if (norm->row_bytes != 0)
        add_threads_for_norm(plan, norm);
}

ccomm_status_t cc_coll_choose(const cc_coll_t *coll, ccomm_algorithm_t asked, ccomm_plan_t *plan,
                              cc_coll_norm_t *norm)
{
    unsigned usable = usable_algorithms(coll, plan);
    ccomm_status_t status = cc_coll_check_algorithm(asked);
    if (status != CCOMM_OK)
        return status;
    if (asked != CCOMM_ALGORITHM_AUTO && !(usable >> asked & 1))
        return cc_coll_fail(CCOMM_ERR_UNSUPPORTED,
                            "the %s algorithm cannot serve it on these ranks: leave the choice to "
                            "CCOMM_ALGORITHM_AUTO",
                            ccomm_algorithm_name(asked));
    if (asked == CCOMM_ALGORITHM_AUTO && usable >> coll->config.algorithm & 1)
        asked = coll->config.algorithm;
    cc_coll_choice_t choice = choose(coll, plan, asked);
    plan->description |= (uint32_t)choice.staged << CCOMM_CALL_ALGORITHM_SHIFT;
    plan->algorithm = choice.staged;
    plan->packet_hops = choice.hops;
    plan->threads = CC_COLL_THREADS;
    plan->blocks = 1;
    norm->cluster = 1;
    if (plan->bytes == 0)
        return CCOMM_OK;
    choose_blocks(coll, plan, choice, norm);
    bool is_forced = asked == CCOMM_ALGORITHM_ZERO_COPY;
    /* The kernel of zero-copy has no clusters. */
    if (choice.tries_zero_copy && norm->cluster == 1)
        cc_coll_offer_buffers(coll, plan, gains_from_outputs(coll, plan, choice, is_forced));
    if (is_forced || ccoll_offers(plan))
        plan->algorithm = CCOMM_ALGORITHM_ZERO_COPY;
    choose_threads(coll, plan, choice, norm);
    return CCOMM_OK;
}
