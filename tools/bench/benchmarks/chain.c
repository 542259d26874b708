/*
 * Short all-reduces between small compute kernels, as in a model's layers. A step is one of each.
 * The compute kernel makes the next input from the last sum, so that every step advances a counter
 * in each element. A kernel that reads before its predecessor has written leaves that count behind.
 */
#include "harness/workload.h"

enum {
    COMPUTE_THREADS = 256,
    THREAD_ELEMENTS = 8,
    COUNTER_PERIOD = 127,
};

typedef struct chain_job {
    bench_buffers_t buffers;
    uint32_t is_dependent;
    uint32_t steps; /* That have been made. */
} chain_job_t;

CCOMM_INLINE uint32_t counter(const chain_job_t *job, uint64_t at)
{
    const bench_buffers_t *buffers = &job->buffers;
    uint32_t value = (uint32_t)((at + buffers->seed + job->steps) % COUNTER_PERIOD) + 1;
    return at < buffers->elements ? bench_encode(buffers->type, (float)value) : 0;
}

CCOMM_INLINE void start(const chain_job_t *job, bench_grid_t grid)
{
    const bench_buffers_t *buffers = &job->buffers;
    BENCH_NO_UNROLL
    for (uint64_t i = bench_first_index(grid); i < buffers->pitch; i += bench_stride(grid))
        bench_store_element(buffers->type, buffers->receive, i, counter(job, i));
}

CCOMM_INLINE void check(const chain_job_t *job, bench_grid_t grid)
{
    const bench_buffers_t *buffers = &job->buffers;
    BENCH_NO_UNROLL
    for (uint64_t i = bench_first_index(grid); i < buffers->pitch; i += bench_stride(grid))
        if (bench_load_element(buffers->type, buffers->receive, i) != counter(job, i))
            bench_add(buffers->wrong, bench_element_bytes(buffers->type));
}

/* For each element one rank gives the counter, the next gives 1, and the others give 0. */
CCOMM_INLINE float next_input(const bench_buffers_t *buffers, uint64_t at, float sum)
{
    uint32_t turn = ((uint32_t)at + buffers->rank) % buffers->ranks;
    return turn == 0 ? (sum == (float)COUNTER_PERIOD ? 0 : sum) : (float)(turn == 1);
}

CCOMM_INLINE void compute_in(const bench_buffers_t *buffers, bench_grid_t grid, ccomm_type_t type)
{
    uint64_t stride = bench_stride(grid);
    BENCH_NO_UNROLL
    for (uint64_t at = bench_first_index(grid); at < buffers->elements;
         at += THREAD_ELEMENTS * stride) {
        uint32_t sums[THREAD_ELEMENTS];
        BENCH_UNROLL
        for (uint32_t i = 0; i < THREAD_ELEMENTS; i++)
            sums[i] = at + i * stride < buffers->elements
                          ? bench_load_element(type, buffers->receive, at + i * stride)
                          : 0;
        BENCH_UNROLL
        for (uint32_t i = 0; i < THREAD_ELEMENTS; i++) {
            uint64_t index = at + i * stride;
            if (index >= buffers->elements)
                break;
            float input = next_input(buffers, index, bench_decode(type, sums[i]));
            bench_store_element(type, buffers->send, index, bench_encode(type, input));
        }
    }
}

CCOMM_INLINE void compute(const chain_job_t *job, bench_grid_t grid)
{
    bench_await_previous_kernel(job->is_dependent);
    if (job->buffers.type == CCOMM_FLOAT32)
        compute_in(&job->buffers, grid, CCOMM_FLOAT32);
    else if (job->buffers.type == CCOMM_BFLOAT16)
        compute_in(&job->buffers, grid, CCOMM_BFLOAT16);
    else
        compute_in(&job->buffers, grid, CCOMM_UINT8);
}

BENCH_QUEUED_KERNEL(chain_start, chain_job_t, COMPUTE_THREADS, start(job, grid))
BENCH_QUEUED_KERNEL(chain_check, chain_job_t, COMPUTE_THREADS, check(job, grid))
BENCH_QUEUED_KERNEL(chain_compute, chain_job_t, COMPUTE_THREADS, compute(job, grid))

#ifndef __CUDACC__
#include <math.h>

#include "harness/floor.h"

typedef struct chain {
    bench_workload_t work; /* It comes first, so that time_steps() finds the chain. */
    bench_launch_t compute;
    bench_caller_t caller;
} chain_t;

static void make_steps(const void *data, void *stream)
{
    const chain_t *chain = data;
    chain_job_t job = {chain->work.buffers, chain->compute.is_dependent, 0};
    ccomm_coll_call_t call = bench_workload_call(&chain->work, 0);
    for (int i = 0; i < BENCH_CALLS; i++) {
        bench_enqueue(chain->work.rank, chain->compute, &job, stream);
        chain->caller.call(chain->caller.data, &call, stream);
    }
}

static bench_timing_t time_steps(bench_workload_t *work, bench_caller_t caller)
{
    chain_t *chain = (chain_t *)work;
    chain->caller = caller;
    bench_workload_fill(work);
    chain_job_t job = {work->buffers, false, 0};
    bench_run_alone(work->rank, &chain_start, &job, work->buffers.pitch);
    bench_replayed_t replayed = bench_replay(work->rank, make_steps, chain);
    job.steps = replayed.runs * BENCH_CALLS;
    bench_run_alone(work->rank, &chain_check, &job, work->buffers.pitch);
    return (bench_timing_t){.call_us = replayed.run_us / BENCH_CALLS,
                            .wrong = bench_workload_tally(work)};
}

/* Measures the library with its dependent launch off, and then on. */
static void measure(chain_t *chain, ccomm_coll_t *const colls[2], bench_conditions_t conditions,
                    const bench_floor_t *floor)
{
    bench_workload_t *work = &chain->work;
    double off_us = 0;
    for (int is_on = 0; is_on < 2; is_on++) {
        bench_cell_t name =
            bench_cell("%s compute, %s call", chain->compute.is_dependent ? "dependent" : "plain",
                       is_on ? "dependent" : "plain");
        bench_cell_t variant = bench_variant_in(name.text, conditions);
        ccomm_plan_t plan = bench_workload_plan(work, colls[is_on]);
        bench_timing_t timing = time_steps(work, bench_library_caller(colls[is_on]));
        bench_row_t row = bench_workload_row(work, variant.text, &plan, timing);
        bench_add_floor(&row, floor);
        off_us = is_on ? off_us : timing.call_us;
        row.unit = is_on ? "of the time with a plain call" : NULL;
        row.value = is_on ? timing.call_us / off_us : NAN;
        row.floor_value = NAN;
        bench_print_row(work->rank, &row);
    }
}

static void run(bench_rank_t *rank, bench_conditions_t conditions, uint64_t bytes)
{
    chain_t chain = {.work =
                         bench_workload_open(rank, CCOMM_ALL_REDUCE, conditions.type, bytes, 1)};
    ccomm_coll_t *colls[2];
    for (int is_on = 0; is_on < 2; is_on++) {
        ccomm_coll_config_t config = CCOMM_COLL_CONFIG_INIT;
        config.graph_mixing = conditions.mixing;
        config.dependent_launch = is_on ? CCOMM_DEPENDENT_LAUNCH_ON : CCOMM_DEPENDENT_LAUNCH_OFF;
        bench_must(ccomm_coll_create(rank->comm, &config, &colls[is_on]));
    }

    uint32_t most_blocks = bench_most_blocks(colls[0]);
    uint64_t blocks = chain.work.buffers.elements / COMPUTE_THREADS;
    blocks = blocks == 0 ? 1 : blocks < most_blocks ? blocks : most_blocks;
    bool may_depend = !rank->on_gpu || bench_has_dependent_launch(rank, &chain_compute);
    if (!may_depend)
        bench_print_skip(rank, "dependent launch needs a GPU and a build for sm_90 or later");
    for (int is_dependent = 0; is_dependent <= may_depend; is_dependent++) {
        chain.compute =
            (bench_launch_t){&chain_compute, (uint32_t)blocks, COMPUTE_THREADS, is_dependent};
        bench_floor_t floor = bench_measure_floor(&chain.work, most_blocks, time_steps);
        measure(&chain, colls, conditions, &floor);
    }
    bench_must(ccomm_coll_destroy(colls[1]));
    bench_must(ccomm_coll_destroy(colls[0]));
    bench_workload_close(&chain.work);
    bench_must(ccomm_context_trim(rank->context));
}

BENCH_DEFINE(bench_all_reduce_chain)
{
    ccomm_type_t types[BENCH_TYPES];
    ccomm_graph_mixing_t mixings[BENCH_REPLAY_ORDERS];
    int type_count = bench_list_types(rank, bytes, types);
    int mixing_count = bench_list_mixings(rank, mixings);
    for (int type = 0; type < type_count; type++)
        for (int mixing = 0; mixing < mixing_count; mixing++)
            run(rank, (bench_conditions_t){types[type], mixings[mixing]}, bytes);
}
#endif
