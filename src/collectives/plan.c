/* Turns a call into a plan: checks its arguments, and has choice.c choose how it runs. */
#include "coll.h"

#include <ccomm/collectives/chunks.h>
#include <string.h>

typedef struct traits {
    const char *name;
    bool has_root;
    bool sends_parts;
    bool receives_parts;
} traits_t;

static const traits_t traits[] = {
    [CCOMM_BARRIER] = {"barrier", false, false, false},
    [CCOMM_ALL_REDUCE] = {"all-reduce", false, false, false},
    [CCOMM_REDUCE_SCATTER] = {"reduce-scatter", false, true, false},
    [CCOMM_REDUCE] = {"reduce", true, false, false},
    [CCOMM_ALL_GATHER] = {"all-gather", false, false, true},
    [CCOMM_ALL_TO_ALL] = {"all-to-all", false, true, true},
    [CCOMM_BROADCAST] = {"broadcast", true, false, false},
    [CCOMM_GATHER] = {"gather", true, false, true},
    [CCOMM_SCATTER] = {"scatter", true, true, false},
    [CCOMM_ALL_TO_ALL_V] = {"all-to-all-v", false, true, true},
};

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

static bool overlaps_wrongly(const ccomm_plan_t *plan)
{
    uint32_t rank = plan->peers.rank;
    return cc_coll_overlap(plan->send, cc_coll_buffer_bytes(plan, plan->send_pitch), plan->receive,
                           cc_coll_buffer_bytes(plan, plan->receive_pitch)) &&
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
    /* A buffer that this rank lacks may be null or anything, and kernels compute with both. */
    plan->send = has_input ? call->send : call->receive;
    plan->receive = has_output ? call->receive : (void *)call->send;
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
        cc_coll_overlap(call->send_counts, counts_bytes, call->receive_counts, counts_bytes))
        return cc_coll_fail(CCOMM_ERR_INVALID, "give two separate arrays of counts");
    return CCOMM_OK;
}

/*
 * The part of a call's signature that names it, but for the algorithm. An all-to-all-v has no root,
 * so that field holds a hash of its row size. For an all-reduce it holds the vectors in a row of
 * its norm.
 */
static uint32_t describe(const ccomm_plan_t *plan, ccomm_type_t type, const cc_coll_norm_t *norm)
{
    const uint32_t largest_short_prime = 65521;
    uint32_t root = plan->collective == CCOMM_ALL_TO_ALL_V
                        ? (uint32_t)(plan->row_bytes % largest_short_prime)
                        : plan->root | norm->row_bytes / (uint32_t)sizeof(ccoll_vector_t);
    return root << CCOMM_CALL_ROOT_SHIFT |
           (uint32_t)plan->collective << CCOMM_CALL_COLLECTIVE_SHIFT |
           (uint32_t)type << CCOMM_CALL_TYPE_SHIFT | (uint32_t)plan->op << CCOMM_CALL_OP_SHIFT;
}

ccomm_status_t cc_coll_make_plan(const cc_coll_t *coll, const ccomm_coll_call_t *call,
                                 ccomm_plan_t *plan, cc_coll_norm_t *norm)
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
        status = cc_coll_choose(coll, call->algorithm, plan, norm);
    if (status != CCOMM_OK)
        return cc_coll_fail(status, "%s: %s", traits[call->collective].name, ccomm_last_error());
    plan->description |=
        describe(plan, call->collective == CCOMM_BARRIER ? CCOMM_UINT8 : call->type, norm);
    return CCOMM_OK;
}
