/* The calls on a ccomm_moe_t: checking and queueing them, and explaining what their kernels found.
 */
#include "../base/handle.h"
#include "config.h"
#include "moe.h"

static ccomm_status_t unuse(const cc_moe_t *moe, ccomm_status_t status)
{
    cc_handle_unuse(moe->handle);
    return status;
}

/* Destroying the communicator unmaps the peers' inboxes, so no kernel may follow that. */
static ccomm_status_t use(const ccomm_moe_t *handle, cc_moe_t **moe)
{
    *moe = cc_handle_try_use(handle, CC_KIND_MOE);
    if (!*moe) {
        cc_moe_fail_unknown(handle);
        return CCOMM_ERR_INVALID;
    }
    int size;
    if (ccomm_comm_size((*moe)->comm, &size) == CCOMM_OK)
        return CCOMM_OK;
    return unuse(*moe, cc_coll_fail(CCOMM_ERR_INVALID, "the ccomm_moe_t's communicator was "
                                                       "destroyed: destroy the object too"));
}

/* Dispatch and combine. */

typedef struct buffer {
    const char *name;
    const void *address;
    size_t alignment;
    bool is_needed;
} buffer_t;

static ccomm_status_t check_buffers(const buffer_t *buffers, size_t count)
{
    for (const buffer_t *buffer = buffers; buffer < buffers + count; buffer++) {
        if (buffer->is_needed && !buffer->address)
            return cc_coll_fail(CCOMM_ERR_INVALID, "`%s` is null", buffer->name);
        if ((uintptr_t)buffer->address % buffer->alignment != 0)
            return cc_coll_fail(CCOMM_ERR_INVALID, "`%s` is at %p: give a multiple of %zu",
                                buffer->name, buffer->address, buffer->alignment);
    }
    return CCOMM_OK;
}

static ccomm_status_t choose_halves(cc_moe_launch_t *launch, cc_moe_half_t sending,
                                    ccomm_moe_halves_t halves, int tokens)
{
    if ((unsigned)halves > CCOMM_MOE_RECEIVE)
        return cc_coll_fail(CCOMM_ERR_INVALID,
                            "`halves` is %d: give CCOMM_MOE_BOTH, CCOMM_MOE_SEND or "
                            "CCOMM_MOE_RECEIVE",
                            (int)halves);
    if ((uint32_t)tokens > launch->max_tokens)
        return cc_coll_fail(tokens < 0 ? CCOMM_ERR_INVALID : CCOMM_ERR_LIMIT,
                            "`tokens` is %d: give a number from 0 to %u, or raise `max_tokens`",
                            tokens, launch->max_tokens);
    launch->tokens = (uint32_t)tokens;
    launch->first_half = sending + (halves == CCOMM_MOE_RECEIVE);
    launch->last_half = sending + (halves != CCOMM_MOE_SEND);
    return CCOMM_OK;
}

static ccomm_status_t read_dispatch(const void *given, cc_moe_launch_t *launch)
{
    ccomm_moe_dispatch_t call;
    ccomm_status_t status = cc_coll_read_sized("ccomm_moe_dispatch_t", given, &call, sizeof call);
    if (status == CCOMM_OK)
        status = choose_halves(launch, CC_MOE_SEND_TOKENS, call.halves, call.tokens);
    if (status != CCOMM_OK)
        return status;
    bool reads = call.halves != CCOMM_MOE_RECEIVE && call.tokens != 0;
    bool writes = call.halves != CCOMM_MOE_SEND;
    if (reads && call.index_type != CCOMM_INT64 && call.index_type != CCOMM_INT32)
        return cc_coll_fail(CCOMM_ERR_INVALID,
                            "`index_type` is %d: give CCOMM_INT64 or CCOMM_INT32",
                            (int)call.index_type);
    if (call.scales && launch->scale_count == 0)
        return cc_coll_fail(
            CCOMM_ERR_INVALID,
            "there are `scales`, but the object sends no fp8: create it with `fp8`");
    if (call.reserved != 0)
        return cc_coll_fail(CCOMM_ERR_INVALID,
                            "`reserved` is not 0: start from CCOMM_MOE_DISPATCH_INIT");
    launch->layer = (uint32_t)call.layer;
    launch->has_wide_indices = call.index_type == CCOMM_INT64;
    launch->transposes_scales = call.transposes_scales != 0;
    launch->input = call.input;
    launch->indices = call.indices;
    launch->output = call.output;
    launch->scales = call.scales;
    launch->counts = call.counts;
    launch->origins = call.origins;
    const buffer_t buffers[] = {
        {"input", call.input, 16, reads},
        {"indices", call.indices, launch->has_wide_indices ? 8 : 4, reads},
        {"output", call.output, 16, writes},
        {"scales", call.scales, sizeof(float), writes && launch->scale_count != 0},
        {"counts", call.counts, sizeof(int32_t), writes},
        {"origins", call.origins, sizeof(int32_t), false},
    };
    return check_buffers(buffers, sizeof buffers / sizeof *buffers);
}

static ccomm_status_t read_combine(const void *given, cc_moe_launch_t *launch)
{
    ccomm_moe_combine_t call;
    ccomm_status_t status = cc_coll_read_sized("ccomm_moe_combine_t", given, &call, sizeof call);
    if (status == CCOMM_OK)
        status = choose_halves(launch, CC_MOE_SEND_ANSWERS, call.halves, call.tokens);
    if (status != CCOMM_OK)
        return status;
    launch->input = call.input;
    launch->weights = call.weights;
    launch->output = call.output;
    bool writes = call.halves != CCOMM_MOE_SEND && call.tokens != 0;
    const buffer_t buffers[] = {
        {"input", call.input, 16, call.halves != CCOMM_MOE_RECEIVE},
        {"weights", call.weights, sizeof(float), writes},
        {"output", call.output, 16, writes},
    };
    return check_buffers(buffers, sizeof buffers / sizeof *buffers);
}

/* Codes that were taken for answers would give every rank wrong tokens. */
static ccomm_status_t track_codes(cc_moe_t *moe, const cc_moe_launch_t *launch)
{
    if (launch->scale_count != 0 && launch->last_half == CC_MOE_RECEIVE_TOKENS)
        moe->codes = launch->output;
    if (launch->first_half != CC_MOE_SEND_ANSWERS || launch->input != moe->codes)
        return CCOMM_OK;
    return cc_coll_fail(CCOMM_ERR_INVALID,
                        "MoE combine: `input` is the dispatch's `output`, which holds fp8: give "
                        "the answers a 16-bit buffer of their own");
}

static ccomm_status_t queue(ccomm_moe_t *handle, const char *name, const void *call,
                            ccomm_status_t (*read)(const void *, cc_moe_launch_t *), void *stream)
{
    cc_moe_t *moe;
    ccomm_status_t status = use(handle, &moe);
    if (status != CCOMM_OK)
        return status;
    cc_moe_launch_t launch = moe->launch;
    status = call ? read(call, &launch) : cc_coll_fail(CCOMM_ERR_INVALID, "its struct is null");
    if (status != CCOMM_OK)
        return unuse(moe, cc_coll_fail(status, "MoE %s: %s", name, ccomm_last_error()));
    pthread_mutex_lock(&moe->lock);
    status = track_codes(moe, &launch);
    if (status == CCOMM_OK)
        status = moe->executor->run_moe(moe->executor, &launch, stream);
    pthread_mutex_unlock(&moe->lock);
    return unuse(moe, status);
}

ccomm_status_t ccomm_moe_dispatch(ccomm_moe_t *moe, const ccomm_moe_dispatch_t *dispatch,
                                  void *stream)
{
    return queue(moe, "dispatch", dispatch, read_dispatch, stream);
}

ccomm_status_t ccomm_moe_combine(ccomm_moe_t *moe, const ccomm_moe_combine_t *combine, void *stream)
{
    return queue(moe, "combine", combine, read_combine, stream);
}

/* Errors, and the ranks that are missing. */

static uint64_t error_word(const cc_moe_t *moe, int index)
{
    return __atomic_load_n(&moe->errors[index], __ATOMIC_RELAXED);
}

static void clear_word(cc_moe_t *moe, int index)
{
    __atomic_store_n(&moe->errors[index], 0, __ATOMIC_RELAXED);
}

static ccomm_status_t explain_missing(int rank, ccomm_status_t status)
{
    if (status == CCOMM_ERR_ABORTED)
        return cc_coll_fail(status, "MoE: the communicator was aborted: create a new one");
    if (status == CCOMM_ERR_MISMATCH)
        return cc_coll_fail(status,
                            "MoE: rank %d has called a half out of turn, and is now missing: see "
                            "its error",
                            rank);
    return cc_coll_fail(status,
                        "MoE: rank %d is missing (%s)%s. To go on without it, call "
                        "ccomm_moe_exclude()",
                        rank, ccomm_status_name(status),
                        status == CCOMM_ERR_TIMEOUT
                            ? ": check that it makes the same calls, or raise CCOMM_TIMEOUT"
                            : "");
}

static ccomm_status_t explain(const cc_moe_t *moe, cc_moe_cause_t cause, uint64_t word)
{
    static const char *const halves[CC_MOE_HALVES] = {
        "sending half of a dispatch", "receiving half of a dispatch", "sending half of a combine",
        "receiving half of a combine"};
    const ccomm_moe_config_t *config = &moe->config;
    int first = (int)((word & ~CC_MOE_IS_ERROR) >> 32);
    int second = (int)(uint32_t)word;
    switch (cause) {
    case CC_MOE_OUT_OF_ORDER:
        return cc_coll_fail(CCOMM_ERR_INVALID,
                            "MoE: the %s was called when the %s was due, so the object cannot go "
                            "on: finish each call before the next, or use an object for each batch "
                            "in flight",
                            halves[second], halves[first]);
    case CC_MOE_OTHER_LAYER:
        return cc_coll_fail(CCOMM_ERR_MISMATCH,
                            "MoE: rank %d dispatched layer %d, and this rank another: make every "
                            "layer's calls on all ranks, even without tokens or after an error",
                            first, second);
    case CC_MOE_OTHER_COUNT:
        return cc_coll_fail(CCOMM_ERR_INVALID,
                            "MoE: a dispatch had %d tokens, and its combine %d: give both the same",
                            first, second);
    case CC_MOE_UNKNOWN_EXPERT:
        return cc_coll_fail(CCOMM_ERR_RANGE,
                            "MoE: choice %d of token %d is expert %d%s: give a number from 0 to "
                            "%d, or -1, and check `index_type`",
                            first % config->top_k, first / config->top_k, second,
                            second == INT32_MAX || second == INT32_MIN ? " or beyond" : "",
                            config->experts - 1);
    case CC_MOE_REPEATED_EXPERT:
        return cc_coll_fail(CCOMM_ERR_RANGE,
                            "MoE: token %d chooses expert %d twice: give -1 for a choice that is "
                            "not used, and check `index_type`",
                            first / config->top_k, second);
    case CC_MOE_OVERFLOW:
        return cc_coll_fail(
            CCOMM_ERR_RANGE, "MoE: %d tokens chose expert %d, which has %d rows: raise `capacity`",
            second, moe->rank * (config->experts / moe->size) + first, config->capacity);
    case CC_MOE_PEER_OVERFLOWED:
        return cc_coll_fail(CCOMM_ERR_RANGE,
                            "MoE: an expert on rank %d had no room for a token of this rank: raise "
                            "`capacity` there",
                            first);
    default:
        return cc_coll_fail(CCOMM_ERR_PEER_LOST,
                            "MoE: rank %d could not answer, because its dispatch failed: see its "
                            "error, which may be that it has yet to exclude a missing rank",
                            first);
    }
}

/* The errors that last come first, since they may be the cause of the rest. */
static ccomm_status_t first_error(const cc_moe_t *moe)
{
    if (error_word(moe, CC_MOE_OUT_OF_ORDER) != 0)
        return explain(moe, CC_MOE_OUT_OF_ORDER, error_word(moe, CC_MOE_OUT_OF_ORDER));
    for (int rank = 0; rank < moe->size; rank++) {
        uint64_t status = error_word(moe, CC_MOE_CAUSES + rank);
        if (status != CCOMM_OK)
            return explain_missing(rank, (ccomm_status_t)status);
    }
    for (cc_moe_cause_t cause = 0; cause < CC_MOE_CAUSES; cause++) {
        uint64_t word = error_word(moe, (int)cause);
        if (word != 0)
            return explain(moe, cause, word);
    }
    return CCOMM_OK;
}

ccomm_status_t ccomm_moe_error(ccomm_moe_t *handle)
{
    cc_moe_t *moe;
    ccomm_status_t status = use(handle, &moe);
    return status == CCOMM_OK ? unuse(moe, first_error(moe)) : status;
}

ccomm_status_t ccomm_moe_synchronize(ccomm_moe_t *handle)
{
    cc_moe_t *moe;
    ccomm_status_t status = use(handle, &moe);
    if (status != CCOMM_OK)
        return status;
    pthread_mutex_lock(&moe->lock);
    status = moe->executor->drain(moe->executor);
    pthread_mutex_unlock(&moe->lock);
    return unuse(moe, status == CCOMM_OK ? first_error(moe) : status);
}

ccomm_status_t ccomm_moe_clear_error(ccomm_moe_t *handle)
{
    cc_moe_t *moe;
    ccomm_status_t status = use(handle, &moe);
    if (status != CCOMM_OK)
        return status;
    for (int cause = CC_MOE_OUT_OF_ORDER + 1; cause < CC_MOE_CAUSES; cause++)
        clear_word(moe, cause);
    return unuse(moe, CCOMM_OK);
}

static ccomm_status_t use_with_mask(const ccomm_moe_t *handle, const uint8_t *mask, cc_moe_t **moe)
{
    if (!mask)
        return cc_coll_fail(CCOMM_ERR_INVALID, "the mask is null: give a byte for each rank");
    return use(handle, moe);
}

ccomm_status_t ccomm_moe_missing(ccomm_moe_t *handle, uint8_t *mask)
{
    cc_moe_t *moe;
    ccomm_status_t status = use_with_mask(handle, mask, &moe);
    if (status != CCOMM_OK)
        return status;
    for (int rank = 0; rank < moe->size; rank++)
        mask[rank] = error_word(moe, CC_MOE_CAUSES + rank) != CCOMM_OK;
    return unuse(moe, CCOMM_OK);
}

static ccomm_status_t exclude(cc_moe_t *moe, int rank)
{
    const uint64_t standing = CC_MOE_EXCLUDED;
    size_t offset = (size_t)rank * sizeof(cc_moe_peer_t) + offsetof(cc_moe_peer_t, standing);
    ccomm_status_t status = ccomm_memory_write(moe->tables, offset, &standing, sizeof standing);
    if (status == CCOMM_OK)
        clear_word(moe, CC_MOE_CAUSES + rank);
    return status;
}

ccomm_status_t ccomm_moe_exclude(ccomm_moe_t *handle, const uint8_t *mask)
{
    cc_moe_t *moe;
    ccomm_status_t status = use_with_mask(handle, mask, &moe);
    if (status != CCOMM_OK)
        return status;
    if (mask[moe->rank])
        return unuse(moe, cc_coll_fail(CCOMM_ERR_INVALID,
                                       "the mask excludes rank %d, which is this one: destroy the "
                                       "ccomm_moe_t instead",
                                       moe->rank));
    pthread_mutex_lock(&moe->lock);
    status = moe->executor->drain(moe->executor);
    for (int rank = 0; rank < moe->size && status == CCOMM_OK; rank++)
        status = mask[rank] ? exclude(moe, rank) : CCOMM_OK;
    /* What the peers have reported of the missing ranks is settled too. */
    clear_word(moe, CC_MOE_PEER_FAILED);
    pthread_mutex_unlock(&moe->lock);
    return unuse(moe, status);
}
