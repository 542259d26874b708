/* The host's side of a zero-copy call: which buffers this rank offers, and what its share is. */
#include "coll.h"

#include <ccomm/collectives/zero_copy.h>

/* Between two ranks a root does all the work, and among more it leaves that to the others. */
static bool root_works(const ccomm_plan_t *plan)
{
    return ccoll_is_rooted(plan) && plan->peers.size == 2;
}

static bool is_root(const ccomm_plan_t *plan)
{
    return ccoll_is_rooted(plan) && plan->peers.rank == plan->root;
}

static bool peers_read_input(const ccomm_plan_t *plan)
{
    return is_root(plan) ? !root_works(plan) : ccoll_reduces(plan);
}

static bool peers_write_output(const ccomm_plan_t *plan)
{
    if (plan->collective == CCOMM_REDUCE)
        return is_root(plan) && !root_works(plan);
    return plan->collective != CCOMM_REDUCE_SCATTER && !is_root(plan);
}

static bool is_aligned(const ccomm_plan_t *plan)
{
    uint64_t bits =
        (uintptr_t)plan->send | (uintptr_t)plan->receive | plan->send_pitch | plan->receive_pitch;
    return bits % sizeof(ccoll_vector_t) == 0;
}

static uint32_t route_kind(const ccomm_plan_t *plan, uint64_t shard_bytes)
{
    bool broadcasts = plan->collective == CCOMM_BROADCAST;
    if (broadcasts && is_root(plan))
        return root_works(plan) ? CCOLL_ROUTE_COPY_PARTS : CCOLL_ROUTE_COPY_OWN;
    if (plan->collective == CCOMM_ALL_TO_ALL ||
        (plan->collective == CCOMM_ALL_GATHER && !is_aligned(plan)))
        return CCOLL_ROUTE_COPY_PARTS;
    if (shard_bytes > CCOLL_PULL_STEP_BYTES || (ccoll_reduces(plan) && !ccoll_is_common_sum(plan)))
        return CCOLL_ROUTE_REDUCE;
    return ccoll_reduces(plan) ? CCOLL_ROUTE_SUM : CCOLL_ROUTE_COPY;
}

/* A root gets no shard, for the reason that ccoll_sharding() gives. */
static ccoll_route_t route_of(const ccomm_plan_t *plan)
{
    uint32_t self = plan->peers.rank;
    uint32_t size = plan->peers.size;
    bool is_rooted = ccoll_is_rooted(plan);
    ccoll_route_t route = {.shard_bytes = plan->block_bytes,
                           .input_offset = self * plan->send_pitch,
                           .output_offset = self * plan->receive_pitch,
                           .end_source = size,
                           .end_target = size,
                           .skipped_target = CCOMM_NOWHERE};
    if ((plan->send_pitch | plan->receive_pitch) == 0 && !root_works(plan)) {
        route.shard_bytes =
            cc_rounded_up(cc_parts_of(cc_at_most(plan->block_bytes, plan->bytes), size - is_rooted),
                          CCOLL_ALIGNMENT);
        route.shard_offset = (self - (is_rooted && self > plan->root)) * route.shard_bytes;
    }
    if (is_rooted && is_root(plan) != root_works(plan))
        route.shard_bytes = 0;
    if (!ccoll_reduces(plan)) {
        route.first_source = is_rooted ? plan->root : self;
        route.end_source = route.first_source + 1;
    }
    if (plan->collective == CCOMM_BROADCAST) {
        route.skipped_target = plan->root;
    } else if (is_rooted || plan->collective == CCOMM_REDUCE_SCATTER) {
        route.first_target = is_rooted ? plan->root : self;
        route.end_target = route.first_target + 1;
    }
    route.kind = route_kind(plan, route.shard_bytes);
    return route;
}

void cc_coll_offer_buffers(const cc_coll_t *coll, ccomm_plan_t *plan, bool output_suffices)
{
    const ccoll_place_t unused = {CCOLL_PLACE_UNUSED, 0};
    /* In place, an all-to-all's output is still its input when the first peer would write. */
    if (coll->size == 1 || (plan->collective == CCOMM_ALL_TO_ALL && plan->send == plan->receive))
        return;
    ccoll_place_t input =
        cc_coll_find_place(coll, plan->send, cc_coll_buffer_bytes(plan, plan->send_pitch));
    ccoll_place_t output =
        cc_coll_find_place(coll, plan->receive, cc_coll_buffer_bytes(plan, plan->receive_pitch));
    if (!input.word && !output.word)
        return;
    input = peers_read_input(plan) ? input : unused;
    output = peers_write_output(plan) ? output : unused;
    /* A peer would need this rank's scalar to read a pre-multiplied sum's input. */
    if (ccoll_reduces(plan) && (!is_aligned(plan) || ccoll_scales(plan)))
        input = (ccoll_place_t){0};
    if (!output.word || !(input.word || output_suffices))
        return;
    plan->input_place = input;
    plan->output_place = output;
    plan->route = route_of(plan);
}
