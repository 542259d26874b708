/* MoE dispatch and combine, against the reference of layer.c. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "collectives/reference.h"
#include "moe/layer.h"
#include "support/gpu.h"

static ccomm_moe_config_t shape(int experts, int top_k, int hidden, int max_tokens, bool fp8)
{
    return (ccomm_moe_config_t){
        sizeof(ccomm_moe_config_t), experts, top_k, hidden, max_tokens, CCOMM_BFLOAT16, .fp8 = fp8};
}

static ccomm_moe_config_t small(const rank_t *rank)
{
    ccomm_moe_config_t config = shape(4 * rank->size, 3, 256, 6, true);
    config.kind = rank->kind;
    return config;
}

static int below(uint64_t *state, int limit)
{
    *state = scramble(*state);
    return (int)(*state % (uint64_t)limit);
}

/* Results. */

/* With halves, the inputs are gone by the time of the receiving one, and the stream is another. */
static void run_in_halves(const layer_t *layer, const step_t *step, bool combines)
{
    ccomm_moe_dispatch_t dispatch = step_dispatch(layer, step);
    ccomm_moe_combine_t combine = step_combine(layer, step);
    ccomm_moe_dispatch_t tokens = {sizeof tokens,    CCOMM_MOE_SEND,
                                   dispatch.tokens,  dispatch.input,
                                   dispatch.indices, .index_type = dispatch.index_type};
    ccomm_moe_combine_t answers = {sizeof answers, CCOMM_MOE_SEND, .input = combine.input};
    dispatch.halves = combine.halves = CCOMM_MOE_RECEIVE;
    dispatch.input = dispatch.indices = combine.input = NULL;
    step_prepare(layer, step);
    check_ok(ccomm_moe_dispatch(layer->moe, &tokens, layer->streams[0]));
    check_ok(ccomm_moe_dispatch(layer->moe, &dispatch, layer->streams[1]));
    if (combines) {
        check_ok(ccomm_moe_combine(layer->moe, &answers, layer->streams[0]));
        check_ok(ccomm_moe_combine(layer->moe, &combine, layer->streams[1]));
    }
    check_ok(ccomm_moe_synchronize(layer->moe));
    check_dispatch(layer, step);
    if (combines)
        check_combine(layer, step);
}

static void random_steps(rank_t *rank)
{
    static const int widths[] = {128, 8, 384, 136, 3712, 1800};
    uint64_t state = rank->seed;
    for (int i = 0; i < 6; i++) {
        int experts = rank->size * (1 + below(&state, 9));
        int top_k = 1 + below(&state, 9);
        ccomm_moe_config_t config =
            shape(experts, top_k, widths[i], 1 + below(&state, i < 4 ? 40 : 4), i % 2 == 0);
        config.type = below(&state, 3) ? CCOMM_BFLOAT16 : CCOMM_FLOAT16;
        config.kind = rank->kind;
        config.max_blocks = below(&state, 3) ? 0 : 1;
        config.ports_on_device = i == 3;
        layer_t layer = layer_open(rank, config);
        for (unsigned turn = 0; turn < rank_rounds(rank, 5); turn++) {
            check_note("layer %d, step %u", i, turn);
            int options = below(&state, 32);
            step_t step = {state, .has_narrow_indices = options & 1,
                           .transposes_scales = options & 2, .has_no_origins = options & 4};
            /* So many ranks have more streams than a GPU has work queues, and a write could share
             * one with a kernel that waits for it. */
            step.meets = rank->on_gpu && rank->size > 4;
            if (options & 8)
                run_in_halves(&layer, &step, options & 16);
            else
                check_ok(step_run(&layer, &step));
        }
        layer_close(&layer);
    }
}

static void run_full_steps(rank_t *rank, ccomm_moe_config_t config, routing_t routing)
{
    layer_t layer = layer_open(rank, config);
    check_ok(step_run(&layer, &(step_t){rank->seed, routing, .is_full = true}));
    layer_close(&layer);
}

static void every_token_may_choose_the_same_experts(rank_t *rank)
{
    run_full_steps(rank, small(rank), ALL_ALIKE);
}

static void the_limits_are_reached(rank_t *rank)
{
    ccomm_moe_config_t most_experts =
        shape(CCOMM_MOE_MAX_EXPERTS, CCOMM_MOE_MAX_TOP_K, 8, 30, false);
    run_full_steps(rank, most_experts, SKEWED);
    run_full_steps(rank, shape(64, 32, 8, CCOMM_MOE_MAX_CHOICES / 32, false), ALL_ALIKE);
    run_full_steps(rank, shape(2, 2, CCOMM_MOE_MAX_HIDDEN, 1, true), ALL_ALIKE);
}

static void a_layer_of_a_real_size(rank_t *rank)
{
    ccomm_moe_config_t config = shape(64, 8, 7168, 128, true);
    config.kind = rank->kind;
    run_full_steps(rank, config, SKEWED);
}

static void count_requests(void *total, const ccomm_channel_info_t *info)
{
    *(uint64_t *)total += info->posted;
}

/* Otherwise a rank that exits after its call could take its peers' answers with it. */
static void check_all_completed(void *unused, const ccomm_channel_info_t *info)
{
    (void)unused;
    check_equal(info->completed, info->posted);
}

static void a_call_posts_three_requests_for_each_peer(rank_t *rank)
{
    ccomm_moe_config_t config = shape(8 * rank->size, 8, 128, 32, true);
    config.kind = CCOMM_CHANNEL_PORT;
    layer_t layer = layer_open(rank, config);
    check_ok(step_run(&layer, &(step_t){rank->seed, .is_full = true}));
    uint64_t requests = 0;
    check_ok(ccomm_comm_list_channels(rank->comm, count_requests, &requests));
    check(requests > 0);
    check_ok(ccomm_comm_list_channels(rank->comm, check_all_completed, NULL));
    check(requests <= (uint64_t)2 * 3 * (uint64_t)rank->size);
    ranks_meet(rank);
    layer_close(&layer);
}

static void call_half(const layer_t *layer, const step_t *step, int half)
{
    ccomm_moe_dispatch_t dispatch = step_dispatch(layer, step);
    ccomm_moe_combine_t combine = step_combine(layer, step);
    dispatch.halves = combine.halves = half % 2 == 0 ? CCOMM_MOE_SEND : CCOMM_MOE_RECEIVE;
    check_ok(half < 2 ? ccomm_moe_dispatch(layer->moe, &dispatch, layer->streams[0])
                      : ccomm_moe_combine(layer->moe, &combine, layer->streams[0]));
}

/* Rank 1 begins only after the others have finished their sending halves. */
static void a_sending_half_waits_for_no_peer(rank_t *rank)
{
    layer_t layer = layer_open(rank, small(rank));
    step_t step = {rank->seed, .is_full = true};
    step_prepare(&layer, &step);
    for (int half = 0; half < 4; half++) {
        bool sends = half % 2 == 0;
        if (sends && rank->index == 1)
            ranks_meet(rank);
        call_half(&layer, &step, half);
        check_ok(ccomm_moe_synchronize(layer.moe));
        if (sends && rank->index != 1)
            ranks_meet(rank);
    }
    check_dispatch(&layer, &step);
    check_combine(&layer, &step);
    layer_close(&layer);
}

/* Rank 1 reads one step's tokens only after rank 0 has sent those of the next. */
static void a_rank_may_be_a_dispatch_ahead(rank_t *rank)
{
    layer_t layer = layer_open(rank, small(rank));
    const step_t steps[] = {{rank->seed, .is_full = true}, {rank->seed + 1, .is_full = true}};
    for (int i = 0; i < 2; i++) {
        ccomm_moe_dispatch_t dispatch = step_dispatch(&layer, &steps[i]);
        step_prepare(&layer, &steps[i]);
        dispatch.halves = CCOMM_MOE_SEND;
        check_ok(ccomm_moe_dispatch(layer.moe, &dispatch, layer.streams[0]));
        check_ok(ccomm_moe_synchronize(layer.moe));
        if (i + rank->index == 1)
            ranks_meet(rank);
        dispatch.halves = CCOMM_MOE_RECEIVE;
        check_ok(ccomm_moe_dispatch(layer.moe, &dispatch, layer.streams[0]));
        check_ok(ccomm_moe_synchronize(layer.moe));
        check_dispatch(&layer, &steps[i]);
    }
    layer_close(&layer);
}

static void a_rank_may_leave_before_its_answers_are_read(rank_t *rank)
{
    layer_t layer = layer_open(rank, small(rank));
    step_t step = {rank->seed, .is_full = true};
    if (rank->index == 0) {
        check_ok(step_run(&layer, &step));
        check_ok(ccomm_moe_destroy(layer.moe));
        layer.moe = NULL;
        check_ok(ccomm_comm_destroy(rank->comm));
        rank->comm = NULL;
        ranks_meet(rank);
    } else {
        ccomm_moe_dispatch_t dispatch = step_dispatch(&layer, &step);
        ccomm_moe_combine_t combine = step_combine(&layer, &step);
        step_prepare(&layer, &step);
        combine.halves = CCOMM_MOE_SEND;
        check_ok(ccomm_moe_dispatch(layer.moe, &dispatch, layer.streams[0]));
        check_ok(ccomm_moe_combine(layer.moe, &combine, layer.streams[0]));
        ranks_meet(rank);
        check_fails(ccomm_comm_barrier(rank->comm), CCOMM_ERR_PEER_LOST, "rank 0");
        combine.halves = CCOMM_MOE_RECEIVE;
        check_ok(ccomm_moe_combine(layer.moe, &combine, layer.streams[0]));
        check_ok(ccomm_moe_synchronize(layer.moe));
        check_combine(&layer, &step);
    }
    layer_close(&layer);
}

static void graphs_follow_new_routings_and_exclusions(rank_t *rank)
{
#if TESTS_HAVE_CUDA
    layer_t layer = layer_open(rank, small(rank));
    step_t step = {rank->seed, .is_full = true};
    ccomm_moe_dispatch_t dispatch = step_dispatch(&layer, &step);
    ccomm_moe_combine_t combine = step_combine(&layer, &step);
    cudaGraph_t graph;
    cudaGraphExec_t instance;
    check_cuda(cudaStreamBeginCapture(layer.streams[1], cudaStreamCaptureModeThreadLocal));
    for (int i = 0; i < 3; i++) {
        check_ok(ccomm_moe_dispatch(layer.moe, &dispatch, layer.streams[1]));
        check_ok(ccomm_moe_combine(layer.moe, &combine, layer.streams[1]));
    }
    check_cuda(cudaStreamEndCapture(layer.streams[1], &graph));
    check_cuda(cudaGraphInstantiateWithFlags(&instance, graph, 0));
    check_cuda(cudaGraphUpload(instance, layer.streams[1]));
    check_cuda(cudaStreamSynchronize(layer.streams[1]));
    ranks_meet(rank);
    for (int turn = 0; turn < (rank->index == 2 ? 3 : 6); turn++) {
        if (turn == 3) {
            step.excluded = 1 << 2;
            check_ok(ccomm_moe_exclude(layer.moe, (const uint8_t[]){0, 0, 1}));
        }
        step.seed++;
        step_prepare(&layer, &step);
        check_cuda(cudaGraphLaunch(instance, layer.streams[1]));
        check_ok(ccomm_moe_synchronize(layer.moe));
        check_dispatch(&layer, &step);
        check_combine(&layer, &step);
        step.seed++;
        check_ok(step_run(&layer, &step));
    }
    ranks_meet(rank);
    check_cuda(cudaGraphExecDestroy(instance));
    check_cuda(cudaGraphDestroy(graph));
    layer_close(&layer);
#else
    rank_skip(rank, "the build has no CUDA");
#endif
}

/* Errors that kernels find. */

static void check_that_the_next_step_works(const layer_t *layer, step_t step)
{
    check_ok(ccomm_moe_clear_error(layer->moe));
    step.seed++;
    step.planted = NULL;
    check_ok(step_run(layer, &step));
}

static void a_bad_expert_spoils_only_its_token(rank_t *rank)
{
    static const struct {
        int64_t index;
        const char *mention;
    } cases[] = {
        {8, "choice 2 of token 1 is expert 8: give a number from 0 to 7"},
        {-2, "is expert -2:"},
        {(int64_t)1 << 32, "is expert 2147483647 or beyond"},
        {INT64_MIN, "is expert -2147483648 or beyond"},
        {0, "token 1 chooses expert 0 twice"},
    };
    layer_t layer = layer_open(rank, small(rank));
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        step_t step = {rank->seed + i, ALL_ALIKE, true, .planted = &cases[i].index};
        if (rank->index == 0)
            check_fails(step_run(&layer, &step), CCOMM_ERR_RANGE, cases[i].mention);
        else
            check_ok(step_run(&layer, &step));
        check_that_the_next_step_works(&layer, step);
    }
    layer_close(&layer);
}

/* Rank 0 has the expert, whose rows hold all of its own tokens and one of rank 1's. */
static void an_overflow_spoils_only_the_tokens_without_room(rank_t *rank)
{
    static const char *const mentions[] = {"18 tokens chose expert 0, which has 7 rows",
                                           "an expert on rank 0 had no room", "no room"};
    ccomm_moe_config_t config = small(rank);
    config.top_k = 1;
    config.capacity = config.max_tokens + 1;
    layer_t layer = layer_open(rank, config);
    step_t step = {rank->seed, ALL_ALIKE, .is_full = true, .transposes_scales = true};
    check_fails(step_run(&layer, &step), CCOMM_ERR_RANGE, mentions[rank->index]);
    check_ok(ccomm_moe_clear_error(layer.moe));
    check_ok(ccomm_moe_error(layer.moe));
    layer_close(&layer);
}

static void check_first_token_is_nan(const layer_t *layer)
{
    uint16_t element;
    layer_read(layer, COMBINED, &element, sizeof element);
    check(isnan(float_value(layer->config.type, element)));
}

/* Rank 0 forgets one half. From then on its calls would meet the peer's calls of other steps. */
static void a_forgotten_half_fails_every_rank(rank_t *rank)
{
    check_ok(ccomm_comm_set_timeout(rank->comm, CCOMM_NEVER));
    for (int forgotten = 0; forgotten < 4; forgotten++) {
        check_note("half %d", forgotten);
        layer_t layer = layer_open(rank, small(rank));
        step_t step = {rank->seed, .is_full = true};
        check_ok(step_run(&layer, &step));
        ranks_meet(rank);
        for (int half = 0; half < 8; half++)
            if (rank->index != 0 || half != forgotten)
                call_half(&layer, &step, half % 4);
        check(ccomm_moe_synchronize(layer.moe) != CCOMM_OK);
        check_ok(ccomm_moe_clear_error(layer.moe));
        step.failed = ~0u;
        if (rank->index == 0) {
            step.routing = ALL_ALIKE;
            check_fails(step_run(&layer, &step), CCOMM_ERR_INVALID,
                        "was due, so the object cannot");
        } else {
            check_fails(step_run(&layer, &step), CCOMM_ERR_MISMATCH, "rank 0 has called a half");
        }
        ranks_meet(rank);
        layer_close(&layer);
    }
}

static void ranks_at_different_layers_get_no_tokens(rank_t *rank)
{
    layer_t layer = layer_open(rank, small(rank));
    step_t step = {rank->seed, .is_full = true, .layer = rank->index == 2 ? 8 : 7, .failed = ~0u};
    check_fails(step_run(&layer, &step), CCOMM_ERR_MISMATCH,
                rank->index == 2 ? "dispatched layer 7" : "rank 2 dispatched layer 8");
    check_that_the_next_step_works(&layer, (step_t){rank->seed, .layer = 9});
    layer_close(&layer);
}

static void a_combine_with_another_count_gives_nan(rank_t *rank)
{
    layer_t layer = layer_open(rank, small(rank));
    step_t step = {rank->seed, .is_full = true};
    ccomm_moe_dispatch_t dispatch = step_dispatch(&layer, &step);
    ccomm_moe_combine_t combine = step_combine(&layer, &step);
    combine.tokens--;
    step_prepare(&layer, &step);
    check_ok(ccomm_moe_dispatch(layer.moe, &dispatch, layer.streams[0]));
    check_ok(ccomm_moe_combine(layer.moe, &combine, layer.streams[0]));
    check_fails(ccomm_moe_synchronize(layer.moe), CCOMM_ERR_INVALID, "6 tokens, and its combine 5");
    check_first_token_is_nan(&layer);
    check_that_the_next_step_works(&layer, step);
    layer_close(&layer);
}

/* Ranks that are missing. */

static void go_on_without_the_missing(const layer_t *layer, step_t step, uint32_t missing)
{
    uint8_t mask[MAX_TEST_RANKS];
    check_ok(ccomm_moe_missing(layer->moe, mask));
    for (int peer = 0; peer < layer->rank->size; peer++)
        check_equal(mask[peer], missing >> peer & 1);
    check_ok(ccomm_moe_exclude(layer->moe, mask));
    step.excluded = missing;
    step.failed = 0;
    /* A channel looks for the communicator's failures only once in many waits. */
    ccomm_moe_dispatch_t empty = step_dispatch(layer, &step);
    empty.tokens = 0;
    for (unsigned turn = 0; turn < rank_rounds(layer->rank, 1100); turn++)
        check_ok(ccomm_moe_dispatch(layer->moe, &empty, layer->streams[0]));
    check_ok(ccomm_moe_synchronize(layer->moe));
    for (int turn = 0; turn < 3; turn++) {
        step.seed++;
        check_ok(step_run(layer, &step));
    }
}

static void the_others_go_on_without_a_killed_rank(rank_t *rank)
{
    layer_t layer = layer_open(rank, small(rank));
    step_t step = {rank->seed, .is_full = true};
    check_ok(step_run(&layer, &step));
    check_ok(ccomm_comm_set_timeout(rank->comm, CCOMM_NEVER));
    ranks_meet(rank);
    if (rank->index == 1)
        rank_end(rank, RANK_IS_KILLED);
    step.failed = ~0u;
    for (int turn = 0; turn < 3; turn++) {
        check_ok(ccomm_moe_clear_error(layer.moe));
        check_fails(step_run(&layer, &step), CCOMM_ERR_PEER_LOST, "rank 1 is missing");
    }
    go_on_without_the_missing(&layer, step, 1 << 1);
    layer_close(&layer);
}

/*
 * Rank 1 stops between its halves, for so long that the others time out and run many more steps.
 * Its inbox must still hold the tokens that it was told of.
 */
static void a_late_rank_gets_no_wrong_tokens(rank_t *rank)
{
    layer_t layer = layer_open(rank, small(rank));
    step_t step = {rank->seed, .is_full = true};
    ccomm_moe_dispatch_t dispatch = step_dispatch(&layer, &step);
    step_prepare(&layer, &step);
    dispatch.halves = rank->index == 1 ? CCOMM_MOE_SEND : CCOMM_MOE_BOTH;
    check_ok(ccomm_moe_dispatch(layer.moe, &dispatch, layer.streams[0]));
    check_ok(ccomm_moe_synchronize(layer.moe));
    ranks_meet(rank);
    if (rank->index == 1) {
        ranks_meet(rank);
        dispatch.halves = CCOMM_MOE_RECEIVE;
        check_ok(ccomm_moe_dispatch(layer.moe, &dispatch, layer.streams[0]));
        check_ok(ccomm_moe_synchronize(layer.moe));
        check_dispatch(&layer, &step);
    } else {
        check_ok(ccomm_comm_set_timeout(rank->comm, 200000000));
        step.failed = ~0u;
        for (int turn = 0; turn < 3; turn++) {
            step.seed++;
            check_fails(step_run(&layer, &step), CCOMM_ERR_TIMEOUT, "rank 1 is missing");
            check_ok(ccomm_comm_set_timeout(rank->comm, CCOMM_NEVER));
        }
        go_on_without_the_missing(&layer, step, 1 << 1);
        ranks_meet(rank);
    }
    layer_close(&layer);
}

/* Rank 2 dies. Rank 0 has excluded it, but rank 1 has not, and so fails its dispatch. */
static void a_failed_dispatch_reaches_others_as_an_error(rank_t *rank)
{
    layer_t layer = layer_open(rank, small(rank));
    if (rank->index == 2)
        rank_end(rank, RANK_IS_KILLED);
    step_t step = {rank->seed, .is_full = true, .excluded = 1 << 2, .failed = 1 << 1};
    if (rank->index == 0) {
        check_ok(ccomm_moe_exclude(layer.moe, (const uint8_t[]){0, 0, 1}));
        check_fails(step_run(&layer, &step), CCOMM_ERR_PEER_LOST, "rank 1 could not answer");
    } else {
        step.excluded = 0;
        step.failed |= 1 << 2;
        check_fails(step_run(&layer, &step), CCOMM_ERR_PEER_LOST, "rank 2 is missing");
    }
    layer_close(&layer);
}

static void an_abort_ends_a_dispatch(rank_t *rank)
{
    layer_t layer = layer_open(rank, small(rank));
    step_t step = {rank->seed, .is_full = true, .failed = ~0u};
    check_ok(ccomm_comm_set_timeout(rank->comm, CCOMM_NEVER));
    if (rank->index == 1) {
        check_ok(ccomm_comm_abort(rank->comm));
    } else {
        check_fails(step_run(&layer, &step), CCOMM_ERR_PEER_LOST, "rank 1 is missing");
    }
    ranks_meet(rank);
    layer_close(&layer);
}

static void a_ranks_own_abort_is_named(rank_t *rank)
{
    layer_t layer = layer_open(rank, small(rank));
    step_t step = {rank->seed, .is_full = true, .failed = ~0u};
    if (rank->index == 0) {
        check_ok(ccomm_comm_abort(rank->comm));
        check_fails(step_run(&layer, &step), CCOMM_ERR_ABORTED, "aborted");
    }
    ranks_meet(rank);
    layer_close(&layer);
}

/* Refusals. */

#define REFUSES_CONFIG(field, value, status, mention)                           \
    do {                                                                        \
        ccomm_moe_config_t bad = small(rank);                                   \
        bad.field = (value);                                                    \
        check_fails(ccomm_moe_create(rank->comm, &bad, &moe), status, mention); \
    } while (0)

static void bad_configs_are_refused(rank_t *rank)
{
    ccomm_moe_t *moe = NULL;
    if (rank->index == 0) {
        check_fails(ccomm_moe_create(rank->comm, NULL, &moe), CCOMM_ERR_INVALID, "config is null");
        REFUSES_CONFIG(experts, 0, CCOMM_ERR_INVALID, "`experts` is 0: give a number from 2");
        REFUSES_CONFIG(experts, 7, CCOMM_ERR_INVALID, "cannot share 7 experts");
        REFUSES_CONFIG(experts, 4096, CCOMM_ERR_LIMIT, "to 2048");
        REFUSES_CONFIG(top_k, 33, CCOMM_ERR_LIMIT, "`top_k` is 33");
        REFUSES_CONFIG(hidden, 2880, CCOMM_ERR_INVALID, "with `fp8`, give a multiple of 128");
        REFUSES_CONFIG(max_tokens, 5462, CCOMM_ERR_LIMIT, "a `top_k` of 3 allows at most 5461");
        REFUSES_CONFIG(capacity, -1, CCOMM_ERR_INVALID, "`capacity` is -1");
        REFUSES_CONFIG(capacity, INT32_MAX, CCOMM_ERR_LIMIT, "`capacity`");
        REFUSES_CONFIG(type, CCOMM_FLOAT8_E4M3, CCOMM_ERR_INVALID, "set `fp8`");
        REFUSES_CONFIG(kind, (ccomm_channel_kind_t)3, CCOMM_ERR_INVALID, "`kind` is 3");
    }
    REFUSES_CONFIG(hidden, 128 << rank->index, CCOMM_ERR_MISMATCH,
                   "`hidden` is 128 on rank 0, and 256 on rank 1");
    REFUSES_CONFIG(fp8, rank->index, CCOMM_ERR_MISMATCH, "`fp8`");
    check(!moe);
    run_full_steps(rank, small(rank), SKEWED);
}

static void memory_channels_across_nodes_fail_on_all_ranks(rank_t *rank)
{
    ccomm_moe_t *moe;
    REFUSES_CONFIG(kind, CCOMM_CHANNEL_MEMORY, CCOMM_ERR_UNSUPPORTED, "leave `kind`");
    run_full_steps(rank, small(rank), SKEWED);
}

#define REFUSES_CALL(name, field, value, status, mention)                      \
    do {                                                                       \
        ccomm_moe_##name##_t bad = step_##name(&layer, &step);                 \
        bad.field = (value);                                                   \
        check_fails(ccomm_moe_##name(layer.moe, &bad, NULL), status, mention); \
    } while (0)

static void refused_calls_do_nothing(rank_t *rank)
{
    layer_t layer = layer_open(rank, small(rank));
    step_t step = {rank->seed, .is_full = true};
    if (rank->index == 0) {
        check_fails(ccomm_moe_dispatch(layer.moe, NULL, NULL), CCOMM_ERR_INVALID, "is null");
        REFUSES_CALL(dispatch, tokens, 7, CCOMM_ERR_LIMIT, "raise `max_tokens`");
        REFUSES_CALL(dispatch, tokens, -1, CCOMM_ERR_INVALID, "`tokens` is -1");
        REFUSES_CALL(dispatch, halves, (ccomm_moe_halves_t)3, CCOMM_ERR_INVALID, "`halves` is 3");
        REFUSES_CALL(dispatch, index_type, CCOMM_FLOAT32, CCOMM_ERR_INVALID, "give CCOMM_INT64");
        REFUSES_CALL(dispatch, input, layer.base + 8, CCOMM_ERR_INVALID, "a multiple of 16");
        REFUSES_CALL(dispatch, scales, NULL, CCOMM_ERR_INVALID, "MoE dispatch: `scales` is null");
        REFUSES_CALL(dispatch, counts, NULL, CCOMM_ERR_INVALID, "`counts` is null");
        REFUSES_CALL(combine, weights, NULL, CCOMM_ERR_INVALID, "MoE combine: `weights` is null");
        REFUSES_CALL(combine, struct_size, 0, CCOMM_ERR_INVALID, "ccomm_moe_combine_t");
        check_fails(ccomm_moe_exclude(layer.moe, NULL), CCOMM_ERR_INVALID, "mask is null");
        check_fails(ccomm_moe_exclude(layer.moe, (const uint8_t[]){1, 1}), CCOMM_ERR_INVALID,
                    "which is this one");
    }
    check_ok(step_run(&layer, &step));
    REFUSES_CALL(combine, input, step_dispatch(&layer, &step).output, CCOMM_ERR_INVALID,
                 "holds fp8");
    ranks_meet(rank);
    check_ok(ccomm_comm_destroy(rank->comm));
    rank->comm = NULL;
    REFUSES_CALL(dispatch, tokens, 1, CCOMM_ERR_INVALID, "communicator was destroyed");
    layer_close(&layer);
    REFUSES_CALL(dispatch, tokens, 1, CCOMM_ERR_INVALID, "null or was destroyed");
    check_fails(ccomm_moe_destroy(layer.moe), CCOMM_ERR_INVALID, "null or was destroyed");
}

#define TWO_TO_A_NODE "CCOMM_RANKS_PER_NODE=2"
#define ONE_TO_A_NODE "CCOMM_RANKS_PER_NODE=1"

static const rank_test_t tests[] = {
    {"random_steps_of_1_rank", random_steps, .ranks = 1},
    {"random_steps_of_2_ranks", random_steps, .ranks = 2},
    {"random_steps_of_4_ranks", random_steps, 4, .kinds = BOTH_KINDS},
    {"random_steps_across_nodes", random_steps, 5, .environment = TWO_TO_A_NODE},
    {RANK_TEST(every_token_may_choose_the_same_experts), 3, .kinds = BOTH_KINDS},
    {RANK_TEST(the_limits_are_reached)},
    {RANK_TEST(a_layer_of_a_real_size), 4, RANKS_ONLY_GPU, .kinds = BOTH_KINDS},
    {RANK_TEST(a_call_posts_three_requests_for_each_peer), 3, .environment = TWO_TO_A_NODE},
    {RANK_TEST(a_sending_half_waits_for_no_peer), 3, .environment = TWO_TO_A_NODE},
    {RANK_TEST(a_rank_may_be_a_dispatch_ahead), .kinds = BOTH_KINDS},
    {RANK_TEST(a_rank_may_leave_before_its_answers_are_read), .kinds = BOTH_KINDS},
    {"a_node_may_leave_before_its_answers_are_read", a_rank_may_leave_before_its_answers_are_read,
     .environment = ONE_TO_A_NODE},
    {RANK_TEST(graphs_follow_new_routings_and_exclusions), 3, RANKS_ONLY_GPU,
     .environment = TWO_TO_A_NODE},
    {RANK_TEST(a_bad_expert_spoils_only_its_token)},
    {RANK_TEST(an_overflow_spoils_only_the_tokens_without_room), 3, .environment = TWO_TO_A_NODE},
    {RANK_TEST(a_forgotten_half_fails_every_rank), .kinds = BOTH_KINDS},
    {RANK_TEST(ranks_at_different_layers_get_no_tokens), 3, .environment = TWO_TO_A_NODE},
    {RANK_TEST(a_combine_with_another_count_gives_nan)},
    {RANK_TEST(the_others_go_on_without_a_killed_rank), 4, RANKS_ONLY_PROCESSES,
     .environment = TWO_TO_A_NODE},
    {RANK_TEST(a_late_rank_gets_no_wrong_tokens), .kinds = BOTH_KINDS},
    {"a_killed_rank_reaches_others_as_an_error", a_failed_dispatch_reaches_others_as_an_error, 3,
     .flags = RANKS_ONLY_PROCESSES},
    {RANK_TEST(an_abort_ends_a_dispatch)},
    {RANK_TEST(a_ranks_own_abort_is_named)},
    {RANK_TEST(bad_configs_are_refused)},
    {RANK_TEST(memory_channels_across_nodes_fail_on_all_ranks), 3, .environment = TWO_TO_A_NODE},
    {RANK_TEST(refused_calls_do_nothing)},
    {0},
};

int main(int argc, char **argv)
{
    /* Ranks that are threads deadlock if their streams share a work queue. */
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
    return ranks_main(argc, argv, (const rank_test_t *[]){tests, NULL});
}
