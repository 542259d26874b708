#include "harness/workload.h"

enum {
    DATA_THREADS = 256,
};

/* Gives the rows that one rank sends another: from half of the capacity to all of it. */
CCOMM_INLINE uint32_t rows(const bench_buffers_t *job, uint32_t from, uint32_t to)
{
    return (uint32_t)(job->elements - job->elements * ((from + 2 * to) % 5) / 8);
}

/* What lands in an element of a part, in the pair of buffers at `base`; 0 for nothing. */
CCOMM_INLINE float expected(const bench_buffers_t *job, uint64_t base, uint32_t part,
                            uint64_t index)
{
    uint64_t at = base + (job->send_parts > 1 ? job->rank * job->elements : 0) + index;
    if (bench_ends_at_root(job->collective) && job->rank != BENCH_ROOT)
        return 0;
    if (job->collective == CCOMM_ALL_TO_ALL_V && index >= rows(job, part, job->rank))
        return 0;
    return bench_sums(job->collective) ? bench_sum_of_inputs(job, at) : bench_input(job, part, at);
}

CCOMM_INLINE void fill(const bench_buffers_t *job, bench_grid_t grid)
{
    BENCH_NO_UNROLL
    for (uint64_t i = bench_first_index(grid); i < job->pairs * job->pitch;
         i += bench_stride(grid)) {
        bench_store_element(job->type, job->send, i,
                            bench_encode(job->type, bench_input(job, job->rank, i)));
        bench_store_element(job->type, job->receive, i, 0);
    }
    BENCH_NO_UNROLL
    for (uint32_t peer = bench_first_index(grid); peer < job->ranks; peer += bench_stride(grid)) {
        job->counts[peer] = rows(job, job->rank, peer);
        job->counts[job->ranks + peer] = UINT32_MAX;
    }
}

/* The gap up to the next pair must stay as it was. */
CCOMM_INLINE uint64_t count_wrong_in_pair(const bench_buffers_t *job, bench_grid_t grid,
                                          uint64_t base)
{
    uint64_t wrong = 0;
    uint64_t start = base;
    BENCH_NO_UNROLL
    for (uint32_t part = 0; part < job->receive_parts; part++, start += job->elements) {
        BENCH_NO_UNROLL
        for (uint64_t i = bench_first_index(grid); i < job->elements; i += bench_stride(grid))
            wrong += bench_load_element(job->type, job->receive, start + i) !=
                     bench_encode(job->type, expected(job, base, part, i));
    }
    BENCH_NO_UNROLL
    for (uint64_t i = start + bench_first_index(grid); i < base + job->pitch;
         i += bench_stride(grid))
        wrong += bench_load_element(job->type, job->receive, i) != 0;
    return wrong;
}

CCOMM_INLINE void check(const bench_buffers_t *job, bench_grid_t grid)
{
    uint64_t wrong = 0;
    BENCH_NO_UNROLL
    for (uint64_t pair = 0; pair < job->pairs; pair++)
        wrong += count_wrong_in_pair(job, grid, pair * job->pitch);
    uint32_t counted = job->collective == CCOMM_ALL_TO_ALL_V ? job->ranks : 0;
    BENCH_NO_UNROLL
    for (uint32_t peer = bench_first_index(grid); peer < counted; peer += bench_stride(grid))
        wrong += job->counts[job->ranks + peer] != rows(job, peer, job->rank);
    if (wrong != 0)
        bench_add(job->wrong, wrong * bench_element_bytes(job->type));
}

BENCH_QUEUED_KERNEL(workload_fill, bench_buffers_t, DATA_THREADS, fill(job, grid))
BENCH_QUEUED_KERNEL(workload_check, bench_buffers_t, DATA_THREADS, check(job, grid))

#ifndef __CUDACC__
#include "collectives/coll.h"
#include "harness/harness.h"

enum {
    UNTIMED_CALLS = 3,
    ROTATION_BYTES = 64 << 20,
    PITCH_GRAIN = 256,
};

static uint32_t most_parts(const bench_buffers_t *buffers)
{
    return buffers->send_parts > buffers->receive_parts ? buffers->send_parts
                                                        : buffers->receive_parts;
}

static ccomm_type_t type_for(ccomm_type_t wanted, uint64_t bytes)
{
    return bytes % bench_element_bytes(wanted) == 0 ? wanted : CCOMM_UINT8;
}

bench_workload_t bench_workload_open(bench_rank_t *rank, ccomm_collective_t collective,
                                     ccomm_type_t type, uint64_t bytes, uint32_t calls)
{
    uint32_t ranks = (uint32_t)rank->start->size;
    bench_buffers_t buffers = {.collective = collective,
                               .type = type_for(type, bytes),
                               .rank = (uint32_t)rank->number,
                               .ranks = ranks,
                               .send_parts = bench_sends_parts(collective) ? ranks : 1,
                               .receive_parts = bench_receives_parts(collective) ? ranks : 1};
    uint64_t element_bytes = bench_element_bytes(buffers.type);
    buffers.elements = bytes / element_bytes;
    buffers.pitch = (buffers.elements * most_parts(&buffers) / PITCH_GRAIN + 1) * PITCH_GRAIN;
    buffers.pairs = ROTATION_BYTES / (buffers.pitch * element_bytes) + 1;
    buffers.pairs = buffers.pairs < calls ? buffers.pairs : calls;

    bench_workload_t work = {.rank = rank, .calls = rank->on_gpu ? calls : (uint32_t)buffers.pairs};
    uint64_t buffer_bytes = buffers.pairs * buffers.pitch * element_bytes;
    uint64_t region_bytes = 2 * buffer_bytes + sizeof(uint64_t) + 2 * sizeof(uint32_t) * ranks;
    bench_must(ccomm_memory_alloc(rank->context, region_bytes, CCOMM_MEMORY_DEVICE, &work.region));
    work.base = cc_coll_address(work.region);
    buffers.send = work.base;
    buffers.receive = work.base + buffer_bytes;
    buffers.wrong = (uint64_t *)(void *)(buffers.receive + buffer_bytes);
    buffers.counts = (uint32_t *)(buffers.wrong + 1);
    work.buffers = buffers;
    return work;
}

void bench_workload_close(const bench_workload_t *work)
{
    bench_must(ccomm_memory_close(work->region));
    bench_must(ccomm_comm_barrier(work->rank->comm));
}

ccomm_coll_call_t bench_workload_call(const bench_workload_t *work, uint32_t index)
{
    const bench_buffers_t *buffers = &work->buffers;
    uint64_t offset = index % buffers->pairs * buffers->pitch * bench_element_bytes(buffers->type);
    return (ccomm_coll_call_t){
        sizeof(ccomm_coll_call_t),
        buffers->collective,
        .send = buffers->send + offset,
        .receive = buffers->receive + offset,
        .count = buffers->collective == CCOMM_ALL_TO_ALL_V ? 1 : buffers->elements,
        .type = buffers->type,
        .send_counts = buffers->counts,
        .receive_counts = buffers->counts + buffers->ranks,
        .capacity = buffers->elements};
}

void bench_workload_fill(bench_workload_t *work)
{
    bench_buffers_t *buffers = &work->buffers;
    buffers->seed = (work->rank->seed + work->rank->launches++) % BENCH_PERIOD;
    bench_run_alone(work->rank, &workload_fill, buffers, buffers->pairs * buffers->pitch);
}

uint64_t bench_workload_tally(const bench_workload_t *work)
{
    size_t offset = (size_t)((char *)work->buffers.wrong - work->base);
    uint64_t wrong = 0;
    bench_must(ccomm_memory_read(work->region, offset, &wrong, sizeof wrong));
    if (wrong != 0)
        bench_must(ccomm_memory_write(work->region, offset, &(uint64_t){0}, sizeof wrong));
    wrong = bench_tally(work->rank, wrong).sum;
    work->rank->wrong += wrong;
    return wrong;
}

uint64_t bench_workload_check(const bench_workload_t *work)
{
    bench_run_alone(work->rank, &workload_check, &work->buffers, work->buffers.pitch);
    return bench_workload_tally(work);
}

static void call_library(const void *coll, const ccomm_coll_call_t *call, void *stream)
{
    bench_must(ccomm_coll_run((ccomm_coll_t *)coll, call, stream));
}

bench_caller_t bench_library_caller(ccomm_coll_t *coll)
{
    return (bench_caller_t){call_library, coll};
}

typedef struct run {
    const bench_workload_t *work;
    bench_caller_t caller;
} run_t;

static void make_calls(const void *data, void *stream)
{
    const run_t *run = data;
    for (uint32_t i = 0; i < run->work->calls; i++) {
        ccomm_coll_call_t call = bench_workload_call(run->work, i);
        run->caller.call(run->caller.data, &call, stream);
    }
}

double bench_replay_calls(const bench_workload_t *work, bench_caller_t caller)
{
    return bench_replay(work->rank, make_calls, &(run_t){work, caller}).run_us / work->calls;
}

bench_timing_t bench_time_calls(bench_workload_t *work, bench_caller_t caller)
{
    bench_workload_fill(work);
    cc_model_nic_t before = bench_read_link(work->rank);
    bench_replayed_t replayed = bench_replay(work->rank, make_calls, &(run_t){work, caller});
    bench_link_load_t load =
        bench_busiest_link(work->rank, before, (uint64_t)replayed.runs * work->calls);
    return (bench_timing_t){replayed.run_us / work->calls, bench_workload_check(work), load};
}

void bench_check_collective(bench_rank_t *rank, ccomm_coll_t *coll, ccomm_collective_t collective,
                            uint64_t bytes)
{
    /* Most random sizes would otherwise test only sums of bytes. */
    bytes = bench_round_up(bytes, sizeof(float));
    bench_workload_t work =
        bench_workload_open(rank, collective, CCOMM_FLOAT32, bytes, UNTIMED_CALLS);
    ccomm_coll_t *own = NULL;
    if (!coll) {
        bench_must(ccomm_coll_create(rank->comm, NULL, &own));
        bench_must(ccomm_coll_register(own, work.region));
    }
    bench_workload_fill(&work);
    /* Between these barriers no rank makes a call that could wait for another's kernel. */
    bench_must(ccomm_comm_barrier(rank->comm));
    make_calls(&(run_t){&work, bench_library_caller(coll ? coll : own)}, rank->device->copy_stream);
    rank->device->ops->drain(rank->device);
    bench_must(ccomm_comm_error(rank->comm, NULL));
    bench_must(ccomm_comm_barrier(rank->comm));
    bench_workload_check(&work);
    bench_must(ccomm_coll_destroy(own));
    bench_workload_close(&work);
}

ccomm_plan_t bench_workload_plan(const bench_workload_t *work, ccomm_coll_t *coll)
{
    ccomm_coll_call_t call = bench_workload_call(work, 0);
    ccomm_plan_t plan = {0};
    bench_must(ccomm_coll_plan(coll, &call, &plan));
    if (bench_tally(work->rank, plan.algorithm == CCOMM_ALGORITHM_ZERO_COPY).most)
        plan.algorithm = CCOMM_ALGORITHM_ZERO_COPY;
    return plan;
}

bench_row_t bench_workload_row(const bench_workload_t *work, const char *variant,
                               const ccomm_plan_t *plan, bench_timing_t timing)
{
    bench_row_t row = bench_row(variant);
    row.bytes = bench_part_bytes(work);
    row.median_us = timing.call_us;
    row.unit = BENCH_COLLECTIVE_UNIT;
    row.value =
        row.bytes ? (double)(row.bytes * most_parts(&work->buffers)) / row.median_us / 1e3 : 0;
    row.blocks = plan->blocks;
    row.threads = work->rank->on_gpu ? plan->threads : 1;
    row.samples = BENCH_REPLAY_SAMPLES;
    row.wrong = timing.wrong;
    row.busiest_link = timing.busiest_link;
    return row;
}

uint32_t bench_most_blocks(ccomm_coll_t *coll)
{
    cc_coll_t *object;
    bench_must(cc_coll_use(coll, &object));
    uint32_t blocks = object->blocks;
    cc_coll_unuse(object, CCOMM_OK);
    return blocks;
}

bench_cell_t bench_variant_in(const char *variant, bench_conditions_t conditions)
{
    return bench_cell("%s%s%s", variant, conditions.type == CCOMM_BFLOAT16 ? ", bf16" : "",
                      conditions.mixing == CCOMM_GRAPH_MIXING_OFF ? ", unordered" : "");
}

int bench_list_types(const bench_rank_t *rank, uint64_t bytes, ccomm_type_t *types)
{
    unsigned asked = rank->start->options->types;
    int count = 0;
    if (asked == 0 || asked & 1u << BENCH_FP32)
        types[count++] = type_for(CCOMM_FLOAT32, bytes);
    ccomm_type_t narrow = type_for(CCOMM_BFLOAT16, bytes);
    if (asked & 1u << BENCH_BF16 && (count == 0 || types[0] != narrow))
        types[count++] = narrow;
    return count;
}

int bench_list_mixings(const bench_rank_t *rank, ccomm_graph_mixing_t *mixings)
{
    unsigned asked = rank->start->options->replay_orders;
    int count = 0;
    if (asked == 0)
        mixings[count++] = CCOMM_GRAPH_MIXING_AUTO;
    if (asked & 1u << BENCH_ORDERED)
        mixings[count++] = CCOMM_GRAPH_MIXING_ON;
    if (asked & 1u << BENCH_UNORDERED)
        mixings[count++] = CCOMM_GRAPH_MIXING_OFF;
    return count;
}
#endif
