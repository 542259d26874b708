/*
 * The collectives, in plain buffers and, where that changes the algorithm, in registered ones. A
 * size is one rank's part.
 */
#ifndef __CUDACC__
#include "harness/floor.h"

static void measure(bench_workload_t *work, ccomm_coll_t *coll, bench_conditions_t conditions,
                    const bench_floor_t *floor, bool is_registered)
{
    ccomm_plan_t plan = bench_workload_plan(work, coll);
    if ((plan.algorithm == CCOMM_ALGORITHM_ZERO_COPY) != is_registered)
        return;
    bench_cell_t variant = bench_variant_in(ccomm_algorithm_name(plan.algorithm), conditions);
    bench_timing_t timing = bench_time_calls(work, bench_library_caller(coll));
    bench_row_t row = bench_workload_row(work, variant.text, &plan, timing);
    bench_add_floor(&row, floor);
    bench_print_row(work->rank, &row);
}

static void run_type(bench_rank_t *rank, ccomm_collective_t collective, ccomm_type_t type,
                     uint64_t bytes)
{
    bench_workload_t work = bench_workload_open(rank, collective, type, bytes, BENCH_CALLS);
    bench_floor_t floor;
    ccomm_graph_mixing_t mixings[BENCH_REPLAY_ORDERS];
    for (int i = 0, count = bench_list_mixings(rank, mixings); i < count; i++) {
        bench_conditions_t conditions = {type, mixings[i]};
        ccomm_coll_config_t config = CCOMM_COLL_CONFIG_INIT;
        config.graph_mixing = mixings[i];
        ccomm_coll_t *coll = NULL;
        bench_must(ccomm_coll_create(rank->comm, &config, &coll));
        if (i == 0)
            floor = bench_measure_floor(&work, bench_most_blocks(coll), bench_time_calls);
        measure(&work, coll, conditions, &floor, false);
        bench_must(ccomm_coll_register(coll, work.region));
        measure(&work, coll, conditions, &floor, true);
        bench_must(ccomm_coll_destroy(coll));
    }
    bench_workload_close(&work);
    bench_must(ccomm_context_trim(rank->context));
}

#define DEFINE_REDUCTION(function, collective)                                        \
    BENCH_DEFINE(function)                                                            \
    {                                                                                 \
        ccomm_type_t types[BENCH_TYPES];                                              \
        for (int i = 0, count = bench_list_types(rank, bytes, types); i < count; i++) \
            run_type(rank, collective, types[i], bytes);                              \
    }

#define DEFINE_COPY(function, collective)                 \
    BENCH_DEFINE(function)                                \
    {                                                     \
        run_type(rank, collective, CCOMM_FLOAT32, bytes); \
    }

DEFINE_REDUCTION(bench_all_reduce, CCOMM_ALL_REDUCE)
DEFINE_REDUCTION(bench_reduce_scatter, CCOMM_REDUCE_SCATTER)
DEFINE_REDUCTION(bench_reduce, CCOMM_REDUCE)
DEFINE_COPY(bench_all_gather, CCOMM_ALL_GATHER)
DEFINE_COPY(bench_broadcast, CCOMM_BROADCAST)
DEFINE_COPY(bench_gather, CCOMM_GATHER)
DEFINE_COPY(bench_scatter, CCOMM_SCATTER)
DEFINE_COPY(bench_all_to_all, CCOMM_ALL_TO_ALL)
DEFINE_COPY(bench_all_to_all_v, CCOMM_ALL_TO_ALL_V)
#endif
