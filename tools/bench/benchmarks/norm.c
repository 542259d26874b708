/*
 * The all-reduce that is fused with a residual add and RMSNorm, on bf16. Its floor is the library's
 * all-reduce alone, in the same buffers. A size is that of all tokens together.
 */
#include <math.h>

#include "harness/workload.h"

#define EPSILON 1e-6F
#define FP8_SCALE 0.375F
/* What sums and roots in fp32 may add to the one rounding of a result, relative to it. */
#define SLACK 1e-5

enum {
    NORM_THREADS = 128,
    BF16_FRACTION_BITS = 7,
    E4M3_FRACTION_BITS = 3,
    E4M3_LEAST_EXPONENT = -6,
};

/* All but `weight` and `scale` have the pitch and the pairs of the workload. */
typedef struct norm_job {
    bench_buffers_t buffers;
    uint32_t hidden;
    uint32_t has_fp8;
    uint16_t *residual;
    uint16_t *residual_out;
    uint8_t *fp8;
    uint16_t *weight;
    float *scale;
} norm_job_t;

/* Its size varies by token and along each token, so a norm of the wrong elements shows. */
CCOMM_INLINE uint32_t residual_at(const norm_job_t *job, uint64_t at)
{
    uint32_t place = (uint32_t)(at % job->buffers.pitch);
    uint32_t size = (1 + place / job->hidden % 5) * (1 + place % job->hidden / 1024);
    int32_t noise = (int32_t)(bench_random(job->buffers.seed, at) % 512) - 384;
    return bench_to_bf16((float)noise * (float)size);
}

CCOMM_INLINE void fill(const norm_job_t *job, bench_grid_t grid)
{
    BENCH_NO_UNROLL
    for (uint64_t i = bench_first_index(grid); i < job->buffers.pairs * job->buffers.pitch;
         i += bench_stride(grid)) {
        job->residual[i] = (uint16_t)residual_at(job, i);
        job->residual_out[i] = 0;
        job->fp8[i] = 0;
        if (i < job->hidden)
            job->weight[i] = (uint16_t)bench_to_bf16((float)(i % 61 + 16) / 32);
        if (i == 0)
            *job->scale = FP8_SCALE;
    }
}

/* Checks the sums exactly, and that nothing was written where no result is due. */
CCOMM_INLINE void check_sums(const norm_job_t *job, bench_grid_t grid)
{
    const bench_buffers_t *buffers = &job->buffers;
    uint64_t wrong = 0;
    BENCH_NO_UNROLL
    for (uint64_t i = bench_first_index(grid); i < buffers->pairs * buffers->pitch;
         i += bench_stride(grid)) {
        bool is_gap = i % buffers->pitch >= buffers->elements;
        float sum = bench_from_bf16(bench_to_bf16(bench_sum_of_inputs(buffers, i)));
        uint32_t wanted = is_gap ? 0 : bench_to_bf16(sum + bench_from_bf16(residual_at(job, i)));
        wrong += job->residual_out[i] != wanted ? sizeof(uint16_t) : 0;
        wrong += is_gap && bench_load_element(CCOMM_BFLOAT16, buffers->receive, i) != 0;
        wrong += (is_gap || !job->has_fp8) && job->fp8[i] != 0;
    }
    if (wrong != 0)
        bench_add(buffers->wrong, wrong);
}

/* Whether a result is within half a unit in its last place, and the slack, of the exact one. */
CCOMM_INLINE bool is_close(const norm_job_t *job, uint64_t at, double exact)
{
    int exponent = (int)(bench_bits_of((float)exact) >> 23 & 0xff) - 127;
    int least = job->has_fp8 ? E4M3_LEAST_EXPONENT : -100;
    int fraction_bits = job->has_fp8 ? E4M3_FRACTION_BITS : BF16_FRACTION_BITS;
    float result =
        job->has_fp8
            ? bench_from_e4m3(job->fp8[at])
            : bench_from_bf16(bench_load_element(CCOMM_BFLOAT16, job->buffers.receive, at));
    float half_unit = bench_power_of_two((exponent > least ? exponent : least) - fraction_bits - 1);
    return fabs(result - exact) <= half_unit + SLACK * fabs(exact);
}

/* Each thread checks whole tokens, from the sums that check_sums() vouches for. */
CCOMM_INLINE void check_norms(const norm_job_t *job, bench_grid_t grid)
{
    uint64_t tokens = job->buffers.elements / job->hidden;
    uint64_t wrong = 0;
    BENCH_NO_UNROLL
    for (uint64_t token = bench_first_index(grid); token < job->buffers.pairs * tokens;
         token += bench_stride(grid)) {
        uint64_t first = token / tokens * job->buffers.pitch + token % tokens * job->hidden;
        double squares = 0;
        for (uint32_t i = 0; i < job->hidden; i++) {
            double x = bench_from_bf16(job->residual_out[first + i]);
            squares += x * x;
        }
        double factor = 1 / sqrt(squares / job->hidden + EPSILON) / (job->has_fp8 ? FP8_SCALE : 1);
        BENCH_NO_UNROLL
        for (uint32_t i = 0; i < job->hidden; i++)
            wrong += !is_close(job, first + i,
                               factor * bench_from_bf16(job->residual_out[first + i]) *
                                   bench_from_bf16(job->weight[i]));
    }
    if (wrong != 0)
        bench_add(job->buffers.wrong, wrong * (job->has_fp8 ? 1 : sizeof(uint16_t)));
}

BENCH_QUEUED_KERNEL(norm_fill, norm_job_t, NORM_THREADS, fill(job, grid))
BENCH_QUEUED_KERNEL(norm_check_sums, norm_job_t, NORM_THREADS, check_sums(job, grid))
BENCH_QUEUED_KERNEL(norm_check_norms, norm_job_t, NORM_THREADS, check_norms(job, grid))

#ifndef __CUDACC__
enum {
    MOST_USUAL_TOKENS = 128
};

static const uint32_t hidden_sizes[] = {4096, 8192};

typedef struct layer {
    bench_workload_t work;
    norm_job_t job;
    ccomm_coll_t *coll;
} layer_t;

static void call_fused(const void *data, const ccomm_coll_call_t *call, void *stream)
{
    const layer_t *layer = data;
    const norm_job_t *job = &layer->job;
    size_t at = (size_t)((const char *)call->send - job->buffers.send) / sizeof(uint16_t);
    ccomm_rms_norm_t norm = CCOMM_RMS_NORM_INIT;
    norm.send = call->send;
    norm.receive = call->receive;
    norm.residual = job->residual + at;
    norm.residual_out = job->residual_out + at;
    norm.weight = job->weight;
    norm.tokens = call->count / job->hidden;
    norm.hidden = job->hidden;
    norm.epsilon = EPSILON;
    norm.fp8_output = job->has_fp8 ? job->fp8 + at : NULL;
    norm.fp8_scale = job->has_fp8 ? job->scale : NULL;
    bench_must(ccomm_all_reduce_rms_norm(layer->coll, &norm, stream));
}

static bench_timing_t time_fused(layer_t *layer)
{
    bench_workload_t *work = &layer->work;
    norm_job_t *job = &layer->job;
    uint64_t elements = work->buffers.pairs * work->buffers.pitch;
    bench_workload_fill(work);
    job->buffers = work->buffers;
    bench_run_alone(work->rank, &norm_fill, job, elements);
    double call_us = bench_replay_calls(work, (bench_caller_t){call_fused, layer});
    bench_run_alone(work->rank, &norm_check_sums, job, elements);
    bench_run_alone(work->rank, &norm_check_norms, job, elements / job->hidden);
    return (bench_timing_t){.call_us = call_us, .wrong = bench_workload_tally(work)};
}

static void measure(layer_t *layer, ccomm_graph_mixing_t mixing, bool is_registered)
{
    bench_workload_t *work = &layer->work;
    bench_timing_t alone = bench_time_calls(work, bench_library_caller(layer->coll));
    for (layer->job.has_fp8 = 0; layer->job.has_fp8 < 2; layer->job.has_fp8++) {
        bench_cell_t name =
            bench_cell("hidden %u%s%s", layer->job.hidden, layer->job.has_fp8 ? ", fp8" : "",
                       is_registered ? ", registered" : "");
        bench_cell_t variant = bench_variant_in(name.text, (bench_conditions_t){.mixing = mixing});
        bench_timing_t fused = time_fused(layer);
        uint64_t tokens = work->buffers.elements / layer->job.hidden;
        bench_row_t row = bench_row(variant.text);
        row.bytes = bench_part_bytes(work);
        row.median_us = fused.call_us;
        row.floor_us = alone.call_us;
        row.floor_kernel = "the all-reduce alone";
        row.unit = "tokens";
        row.value = (double)tokens;
        row.samples = BENCH_REPLAY_SAMPLES;
        row.wrong = fused.wrong + alone.wrong;
        bench_print_row(work->rank, &row);
    }
}

static ccomm_memory_t *allocate_operands(const bench_workload_t *work, norm_job_t *job)
{
    uint64_t elements = work->buffers.pairs * work->buffers.pitch;
    uint64_t bytes = (2 * elements + job->hidden) * sizeof(uint16_t) + elements + sizeof(float);
    ccomm_memory_t *memory = NULL;
    ccomm_ref_t ref = {0};
    bench_must(ccomm_memory_alloc(work->rank->context, bytes, CCOMM_MEMORY_DEVICE, &memory));
    bench_must(ccomm_memory_ref(memory, &ref));
    job->residual = ref.address;
    job->residual_out = job->residual + elements;
    job->weight = job->residual_out + elements;
    job->fp8 = (uint8_t *)(job->weight + job->hidden);
    job->scale = (float *)(void *)(job->fp8 + elements);
    return memory;
}

static void run(bench_rank_t *rank, uint32_t hidden, uint64_t bytes)
{
    layer_t layer = {
        .work = bench_workload_open(rank, CCOMM_ALL_REDUCE, CCOMM_BFLOAT16, bytes, BENCH_CALLS),
        .job.hidden = hidden};
    ccomm_memory_t *operands = allocate_operands(&layer.work, &layer.job);
    ccomm_graph_mixing_t mixings[BENCH_REPLAY_ORDERS];
    for (int i = 0, count = bench_list_mixings(rank, mixings); i < count; i++) {
        ccomm_coll_config_t config = CCOMM_COLL_CONFIG_INIT;
        config.graph_mixing = mixings[i];
        bench_must(ccomm_coll_create(rank->comm, &config, &layer.coll));
        measure(&layer, mixings[i], false);
        bench_must(ccomm_coll_register(layer.coll, layer.work.region));
        if (bench_workload_plan(&layer.work, layer.coll).algorithm == CCOMM_ALGORITHM_ZERO_COPY)
            measure(&layer, mixings[i], true);
        bench_must(ccomm_coll_destroy(layer.coll));
    }
    bench_must(ccomm_memory_close(operands));
    bench_workload_close(&layer.work);
    bench_must(ccomm_context_trim(rank->context));
}

BENCH_DEFINE(bench_all_reduce_norm)
{
    bool was_asked = rank->start->options->sizes.count > 0;
    if (bytes == 0 || bytes % (hidden_sizes[0] * sizeof(uint16_t)) != 0) {
        bench_print_skip(rank, "a size must be whole tokens, so a positive multiple of 8K");
        return;
    }
    for (size_t i = 0; i < sizeof hidden_sizes / sizeof *hidden_sizes; i++) {
        uint64_t token_bytes = hidden_sizes[i] * sizeof(uint16_t);
        if (bytes % token_bytes == 0 && (was_asked || bytes / token_bytes <= MOST_USUAL_TOKENS))
            run(rank, hidden_sizes[i], bytes);
    }
}
#endif
