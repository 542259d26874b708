/*
 * MoE dispatch and combine in the shape of DeepSeek-V3, with fp8 tokens and a uniform routing. The
 * floor is a local copy of as many bytes, with no protocol. A size is that of one rank's tokens.
 *
 * The numbers are chosen so that fp8, the experts and the sums are all exact.
 */
#include <ccomm/collectives/moe.h>

#include "harness/floats.h"
#include "harness/replay.h"

enum {
    HIDDEN = 7168,
    TOP_K = 8,
    GROUP = CCOMM_MOE_SCALE_CHANNELS,
    GROUPS = HIDDEN / GROUP,
    ROW_BYTES = HIDDEN * sizeof(uint16_t),
    MESSAGE_BYTES = HIDDEN + GROUPS * sizeof(float),
    LARGEST_DIGIT = 7, /* The largest code of e4m3 is 64 times this. */
    CHECK_THREADS = 256,
    COPY_THREADS = 1024,
    COPY_DEPTH = 7, /* A warp then copies a token in whole turns. */
};

typedef struct moe_job {
    uint64_t seed;
    uint32_t rank;
    uint32_t experts;
    uint32_t local_experts;
    uint32_t tokens;
    uint32_t capacity;
    uint32_t copied_bytes; /* Of each of the floor's rows. */
    uint16_t *input;
    uint16_t *output;
    uint16_t *answers;
    uint8_t *packed;
    float *scales;
    int32_t *indices;
    float *weights;
    int32_t *counts;
    uint64_t *wrong;
} moe_job_t;

/* Each group starts with its largest digit, so its scale is a power of two. */
CCOMM_INLINE float token_element(const moe_job_t *job, uint64_t at)
{
    uint64_t key = job->seed + ((uint64_t)job->rank << 40);
    uint64_t digit = LARGEST_DIGIT - (at % GROUP == 0 ? 0 : bench_random(key, at) % LARGEST_DIGIT);
    return (float)(digit << bench_random(~key, at / GROUP) % 4);
}

CCOMM_INLINE float gain_of(uint32_t expert)
{
    return (float)(expert % 5 + 1);
}

CCOMM_INLINE void route_token(const moe_job_t *job, uint64_t token)
{
    int32_t *indices = job->indices + token * TOP_K;
    uint64_t key = bench_random(job->seed + job->rank, token);
    BENCH_NO_UNROLL
    for (uint32_t chosen = 0, draw = 0; chosen < TOP_K; draw++) {
        indices[chosen] = (int32_t)(bench_random(key, draw) % job->experts);
        job->weights[token * TOP_K + chosen] = (float)(chosen + 1) / 32;
        uint32_t same = 0;
        while (indices[same] != indices[chosen])
            same++;
        chosen += same == chosen;
    }
}

CCOMM_INLINE void fill_tokens(const moe_job_t *job, bench_grid_t grid)
{
    BENCH_NO_UNROLL
    for (uint64_t i = bench_first_index(grid); i < (uint64_t)job->tokens * HIDDEN;
         i += bench_stride(grid)) {
        job->input[i] = (uint16_t)bench_to_bf16(token_element(job, i));
        job->output[i] = 0;
        if (i < job->tokens)
            route_token(job, i);
    }
}

CCOMM_INLINE void apply_experts(const moe_job_t *job, bench_grid_t grid)
{
    BENCH_NO_UNROLL
    for (uint32_t expert = 0; expert < job->local_experts; expert++) {
        uint64_t first = (uint64_t)expert * job->capacity * HIDDEN;
        float gain = gain_of(job->rank * job->local_experts + expert);
        BENCH_NO_UNROLL
        for (uint64_t i = first + bench_first_index(grid);
             i < first + (uint64_t)job->counts[expert] * HIDDEN; i += bench_stride(grid))
            job->answers[i] = (uint16_t)bench_to_bf16(bench_from_e4m3(job->packed[i]) *
                                                      job->scales[i / GROUP] * gain);
    }
}

CCOMM_INLINE void check_outputs(const moe_job_t *job, bench_grid_t grid)
{
    uint64_t wrong = 0;
    BENCH_NO_UNROLL
    for (uint64_t i = bench_first_index(grid); i < (uint64_t)job->tokens * HIDDEN;
         i += bench_stride(grid)) {
        float gain = 0;
        for (uint64_t choice = i / HIDDEN * TOP_K; choice < (i / HIDDEN + 1) * TOP_K; choice++)
            gain += job->weights[choice] * gain_of((uint32_t)job->indices[choice]);
        wrong += job->output[i] != bench_to_bf16(gain * token_element(job, i));
    }
    if (wrong != 0)
        bench_add(job->wrong, wrong * sizeof(uint16_t));
}

/* A warp copies a row for each choice, from the experts' answers to a place behind those. */
CCOMM_INLINE void copy_rows(const moe_job_t *job, bench_grid_t grid)
{
    const uint32_t lanes = BENCH_ON_CPU ? 1 : 32;
    const uint64_t rows = (uint64_t)job->tokens * TOP_K;
    char *from = (char *)job->answers;
    char *to = from + (uint64_t)job->local_experts * job->capacity * ROW_BYTES;
    BENCH_NO_UNROLL
    for (uint64_t row = bench_thread() / lanes * grid.blocks + grid.block; row < rows;
         row += bench_stride(grid) / lanes)
        bench_copy(bench_thread() % lanes, lanes, to + row * ROW_BYTES, from + row * ROW_BYTES,
                   job->copied_bytes, COPY_DEPTH);
}

BENCH_QUEUED_KERNEL(moe_fill, moe_job_t, CHECK_THREADS, fill_tokens(job, grid))
BENCH_QUEUED_KERNEL(moe_experts, moe_job_t, CHECK_THREADS, apply_experts(job, grid))
BENCH_QUEUED_KERNEL(moe_check, moe_job_t, CHECK_THREADS, check_outputs(job, grid))
BENCH_QUEUED_KERNEL(moe_copy, moe_job_t, COPY_THREADS, copy_rows(job, grid))

#ifndef __CUDACC__
enum {
    EXPERTS = 256,
    MOST_GPU_BLOCKS = 32,
    STEPS = 4, /* In one graph. */
};

typedef struct moe_layer {
    bench_rank_t *rank;
    moe_job_t job;
    ccomm_memory_t *memory;
    uint32_t blocks;
    ccomm_moe_t *moe;
    bool combines; /* What the next run times: a dispatch alone, or with its combine. */
} moe_layer_t;

static void allocate_buffers(moe_layer_t *layer)
{
    moe_job_t *job = &layer->job;
    uint64_t rows = (uint64_t)job->local_experts * job->capacity;
    uint64_t choices = (uint64_t)job->tokens * TOP_K;
    const uint64_t bytes[] = {sizeof *job->wrong,
                              (uint64_t)job->tokens * ROW_BYTES,
                              (uint64_t)job->tokens * ROW_BYTES,
                              (rows + choices) * ROW_BYTES,
                              rows * HIDDEN,
                              rows * GROUPS * sizeof *job->scales,
                              choices * sizeof *job->indices,
                              choices * sizeof *job->weights,
                              job->local_experts * sizeof *job->counts};
    uint64_t offsets[sizeof bytes / sizeof *bytes + 1] = {0};
    size_t count = sizeof bytes / sizeof *bytes;
    for (size_t i = 0; i < count; i++)
        offsets[i + 1] = offsets[i] + bench_round_up(bytes[i], 256);
    ccomm_ref_t ref = {0};
    bench_must(ccomm_memory_alloc(layer->rank->context, offsets[count], CCOMM_MEMORY_DEVICE,
                                  &layer->memory));
    bench_must(ccomm_memory_ref(layer->memory, &ref));
    char *base = ref.address;
    job->wrong = ref.address;
    job->input = (void *)(base + offsets[1]);
    job->output = (void *)(base + offsets[2]);
    job->answers = (void *)(base + offsets[3]);
    job->packed = (void *)(base + offsets[4]);
    job->scales = (void *)(base + offsets[5]);
    job->indices = (void *)(base + offsets[6]);
    job->weights = (void *)(base + offsets[7]);
    job->counts = (void *)(base + offsets[8]);
}

static void call_library(const void *data, void *stream)
{
    const moe_layer_t *layer = data;
    const moe_job_t *job = &layer->job;
    const ccomm_moe_dispatch_t dispatch = {sizeof dispatch,           .tokens = (int)job->tokens,
                                           .input = job->input,       .indices = job->indices,
                                           .index_type = CCOMM_INT32, .output = job->packed,
                                           .scales = job->scales,     .counts = job->counts};
    const ccomm_moe_combine_t combine = {sizeof combine, .tokens = (int)job->tokens,
                                         .input = job->answers, .weights = job->weights,
                                         .output = job->output};
    for (int step = 0; step < STEPS; step++) {
        bench_must(ccomm_moe_dispatch(layer->moe, &dispatch, stream));
        if (layer->combines)
            bench_must(ccomm_moe_combine(layer->moe, &combine, stream));
    }
}

static void call_floor(const void *data, void *stream)
{
    const moe_layer_t *layer = data;
    moe_job_t job = layer->job;
    bench_launch_t launch = {&moe_copy, layer->blocks, COPY_THREADS, false};
    for (int step = 0; step < STEPS; step++)
        for (int answers = 0; answers <= layer->combines; answers++) {
            job.copied_bytes = answers ? ROW_BYTES : MESSAGE_BYTES;
            bench_enqueue(layer->rank, launch, &job, stream);
        }
}

static bench_row_t time_steps(moe_layer_t *layer, bool combines)
{
    bench_row_t row = bench_row(NULL);
    layer->combines = combines;
    row.median_us = bench_replay(layer->rank, call_library, layer).run_us / STEPS;
    bench_must(ccomm_moe_error(layer->moe));
    row.floor_us = bench_replay(layer->rank, call_floor, layer).run_us / STEPS;
    row.floor_kernel = "a plain copy";
    row.bytes = (uint64_t)layer->job.tokens * ROW_BYTES;
    row.unit = "tokens";
    row.value = layer->job.tokens;
    row.blocks = layer->blocks;
    row.threads = layer->rank->on_gpu ? COPY_THREADS : 1;
    row.samples = BENCH_REPLAY_SAMPLES;
    return row;
}

static uint64_t count_wrong(const moe_layer_t *layer)
{
    uint64_t wrong = 0;
    bench_run_alone(layer->rank, &moe_check, &layer->job, (uint64_t)layer->job.tokens * HIDDEN);
    bench_must(ccomm_memory_read(layer->memory, 0, &wrong, sizeof wrong));
    bench_must(ccomm_memory_write(layer->memory, 0, &(uint64_t){0}, sizeof wrong));
    wrong = bench_tally(layer->rank, wrong).sum;
    layer->rank->wrong += wrong;
    return wrong;
}

/* A combine cannot run without its dispatch, so its time is what it adds to one. */
static void measure(moe_layer_t *layer, ccomm_channel_kind_t kind)
{
    static const char *const names[] = {"dispatch", "combine", "both"};
    bench_rank_t *rank = layer->rank;
    moe_job_t *job = &layer->job;
    const ccomm_moe_config_t config = {
        sizeof config, (int)job->experts, TOP_K,
        HIDDEN,        (int)job->tokens,  CCOMM_BFLOAT16,
        .fp8 = 1,      .kind = kind,      .max_blocks = (int)layer->blocks};
    bench_must(ccomm_moe_create(rank->comm, &config, &layer->moe));
    job->seed = bench_random(rank->seed, rank->launches++);
    bench_run_alone(rank, &moe_fill, job, (uint64_t)job->tokens * HIDDEN);
    bench_row_t rows[3];
    rows[0] = time_steps(layer, false);
    bench_run_alone(rank, &moe_experts, job, (uint64_t)job->tokens * HIDDEN);
    rows[1] = rows[2] = time_steps(layer, true);
    rows[1].median_us -= rows[0].median_us;
    rows[1].floor_us -= rows[0].floor_us;
    uint64_t wrong = count_wrong(layer);
    for (int i = 0; i < 3; i++) {
        bench_cell_t variant =
            bench_cell("%s%s", names[i], kind == CCOMM_CHANNEL_PORT ? ", ports" : "");
        rows[i].variant = variant.text;
        rows[i].wrong = wrong;
        /* Noise can make a short difference negative. */
        if (rows[i].median_us > 0 && rows[i].floor_us > 0)
            bench_print_row(rank, &rows[i]);
        else
            bench_print_skip(rank, "the combine's time is lost in the noise of the dispatch's");
    }
    bench_must(ccomm_moe_destroy(layer->moe));
}

BENCH_DEFINE(bench_moe)
{
    uint32_t ranks = (uint32_t)rank->start->size;
    uint64_t tokens = bytes / ROW_BYTES;
    if (tokens == 0 || bytes % ROW_BYTES != 0 || tokens > CCOMM_MOE_MAX_CHOICES / TOP_K) {
        bench_print_skip(rank, "a size must be 1 to 2048 whole tokens, so a multiple of 14K");
        return;
    }
    uint32_t experts = (uint32_t)bench_round_up(EXPERTS, ranks);
    /* The floor gets the library's grid, which a GPU that many ranks share would cut short. */
    uint32_t share = 4 * MOST_GPU_BLOCKS / (uint32_t)(rank->ranks_on_device);
    moe_layer_t layer = {rank,
                         {.rank = (uint32_t)rank->number,
                          .experts = experts,
                          .local_experts = experts / ranks,
                          .tokens = (uint32_t)tokens,
                          .capacity = ranks * (uint32_t)tokens},
                         .blocks = !rank->on_gpu             ? 1
                                   : share < MOST_GPU_BLOCKS ? share
                                                             : MOST_GPU_BLOCKS};
    allocate_buffers(&layer);
    measure(&layer, CCOMM_CHANNEL_AUTO);
    measure(&layer, CCOMM_CHANNEL_PORT);
    bench_must(ccomm_memory_close(layer.memory));
    bench_must(ccomm_context_trim(rank->context));
}
#endif
