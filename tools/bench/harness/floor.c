/* Says what each of the kernels in floor_kernels.h must move for a collective, and tries them. */
#include "harness/floor_kernels.h"

#define EACH_COLLECTIVE(X, width, threads) \
    X(ALL_REDUCE, width, threads)          \
    X(REDUCE_SCATTER, width, threads)      \
    X(REDUCE, width, threads)              \
    X(ALL_GATHER, width, threads)          \
    X(ALL_TO_ALL, width, threads)          \
    X(ALL_TO_ALL_V, width, threads)        \
    X(BROADCAST, width, threads)           \
    X(GATHER, width, threads)              \
    X(SCATTER, width, threads)

#define PACKET_KERNEL(collective, width, threads)                                    \
    BENCH_QUEUED_KERNEL(floor_packets_##collective##_##width, packet_job_t, threads, \
                        exchange_packets(job, grid, CCOMM_##collective, width))

#define KERNELS(width, threads)                                           \
    EACH_COLLECTIVE(PACKET_KERNEL, width, threads)                        \
    BENCH_QUEUED_KERNEL(floor_direct_sum_##width, direct_job_t, threads,  \
                        move_directly(job, grid, width, SUM_SOURCES))     \
    BENCH_QUEUED_KERNEL(floor_direct_copy_##width, direct_job_t, threads, \
                        move_directly(job, grid, width, COPY_SOURCES))

KERNELS(2, 1024)
KERNELS(4, 1024)
KERNELS(8, 1024)
/* With 16 sources, a thread needs more than the 64 registers that it gets in a block of 1024. */
KERNELS(16, 512)
BENCH_QUEUED_KERNEL(floor_direct_spread, direct_job_t, 1024,
                    move_directly(job, grid, 1, SPREAD_SOURCE))

#ifndef __CUDACC__
#include <math.h>

#include "harness/floor.h"

enum {
    SETUP_TAG = 2,
    LEAST_PACKET_THREADS = 128,
    LEAST_DIRECT_THREADS = 256,
    LINE_VECTORS = 8,
};

typedef struct kernels {
    uint32_t width;
    const bench_queued_kernel_t *direct_sum;
    const bench_queued_kernel_t *direct_copy;
    const bench_queued_kernel_t *packets[CCOMM_ALL_TO_ALL_V + 1];
} kernels_t;

#define NAME(collective, width, threads) \
    [CCOMM_##collective] = &floor_packets_##collective##_##width,
#define LIST(width)                                                   \
    {                                                                 \
        width, &floor_direct_sum_##width, &floor_direct_copy_##width, \
        {                                                             \
            EACH_COLLECTIVE(NAME, width, 0)                           \
        }                                                             \
    }

static const kernels_t kernels_by_width[] = {LIST(2), LIST(4), LIST(8), LIST(16)};

static const kernels_t *kernels_for(uint32_t ranks, bool must_be_exact)
{
    const kernels_t *kernels = kernels_by_width;
    while (kernels->width < FLOOR_MAX_RANKS &&
           (must_be_exact ? kernels->width != ranks : kernels->width < ranks))
        kernels++;
    return kernels;
}

typedef enum method {
    PACKETS,
    SHARDS, /* Each rank loads a shard of the inputs, and stores its result wherever it is due. */
    PULL,   /* Each rank loads what it needs, and stores only to its own output. */
    PUSH,   /* Each rank loads only its own input. */
    METHODS,
} method_t;

static const char *const method_names[METHODS] = {"packets", "pull and push", "pull", "push"};

/* The methods besides packets, which serve all collectives. */
static const unsigned direct_methods[] = {
    [CCOMM_ALL_REDUCE] = 1 << SHARDS,
    [CCOMM_REDUCE_SCATTER] = 1 << PULL,
    [CCOMM_REDUCE] = 1 << SHARDS | 1 << PULL,
    [CCOMM_ALL_GATHER] = 1 << PULL | 1 << PUSH,
    [CCOMM_ALL_TO_ALL] = 1 << PULL | 1 << PUSH,
    [CCOMM_BROADCAST] = 1 << SHARDS | 1 << PULL,
    [CCOMM_GATHER] = 1 << PUSH,
    [CCOMM_SCATTER] = 1 << PULL,
    [CCOMM_ALL_TO_ALL_V] = 1 << PUSH,
};

/* One kind of memory on every rank, as this rank has mapped it. */
typedef struct mapped {
    ccomm_memory_t *imports[FLOOR_MAX_RANKS];
    char *addresses[FLOOR_MAX_RANKS];
} mapped_t;

typedef struct candidate {
    bench_workload_t *work;
    mapped_t regions;
    mapped_t wires;
    method_t method;
    bench_launch_t launch;
} candidate_t;

static uint64_t *wire_of(const candidate_t *candidate, uint32_t rank)
{
    return (uint64_t *)(void *)candidate->wires.addresses[rank];
}

static void call_in_packets(const void *data, const ccomm_coll_call_t *call, void *stream)
{
    const candidate_t *candidate = data;
    const bench_buffers_t *buffers = &candidate->work->buffers;
    packet_job_t job = {.is_dependent = candidate->launch.is_dependent,
                        .packets =
                            (uint32_t)(bench_part_bytes(candidate->work) / sizeof(payload_t)),
                        .rank = buffers->rank,
                        .ranks = buffers->ranks,
                        .in_bf16 = buffers->type == CCOMM_BFLOAT16,
                        .send = call->send,
                        .receive = call->receive,
                        .send_counts = call->send_counts,
                        .receive_counts = call->receive_counts,
                        .own_wire = wire_of(candidate, buffers->rank)};
    for (uint32_t rank = 0; rank < buffers->ranks; rank++)
        job.wires[rank] = wire_of(candidate, rank);
    bench_enqueue(candidate->work->rank, candidate->launch, &job, stream);
}

/* The most vectors that any rank moves from each of its sources. */
static uint64_t most_vectors(const candidate_t *candidate)
{
    uint64_t vectors = bench_part_bytes(candidate->work) / sizeof(vector_t);
    uint32_t ranks = candidate->work->buffers.ranks;
    return candidate->method == SHARDS ? bench_round_up((vectors + ranks - 1) / ranks, LINE_VECTORS)
                                       : vectors;
}

/* Finds a rank's counterpart of one of this rank's buffers, and in that a part, if it has parts. */
static vector_t *locate(const candidate_t *candidate, uint32_t rank, const void *own,
                        uint32_t parts, uint32_t part)
{
    const bench_workload_t *work = candidate->work;
    char *buffer = candidate->regions.addresses[rank] + ((const char *)own - work->base);
    return (vector_t *)(void *)(buffer + (parts > 1 ? part * bench_part_bytes(work) : 0));
}

/* Sets a source and a target, for the data that `sender` has for `receiver`. */
static void add_route(const candidate_t *candidate, const ccomm_coll_call_t *call, uint32_t sender,
                      uint32_t receiver, uint64_t first, uint32_t index, direct_job_t *job)
{
    const bench_buffers_t *buffers = &candidate->work->buffers;
    job->from[index] = locate(candidate, sender, call->send, buffers->send_parts, receiver) + first;
    job->to[index] =
        locate(candidate, receiver, call->receive, buffers->receive_parts, sender) + first;
}

static void call_directly(const void *data, const ccomm_coll_call_t *call, void *stream)
{
    const candidate_t *candidate = data;
    const bench_buffers_t *buffers = &candidate->work->buffers;
    method_t method = candidate->method;
    uint32_t self = buffers->rank;
    uint64_t whole = bench_part_bytes(candidate->work) / sizeof(vector_t);
    uint64_t share = most_vectors(candidate);
    uint64_t first = method == SHARDS ? self * share : 0;
    first = first < whole ? first : whole;
    bool ends_at_root = bench_ends_at_root(buffers->collective);
    /* Otherwise the ranks start with different peers, to spread their load. */
    bool goes_in_rank_order =
        bench_sums(buffers->collective) || buffers->collective == CCOMM_ALL_TO_ALL_V;
    direct_job_t job = {.is_dependent = candidate->launch.is_dependent,
                        .vectors = (uint32_t)(share < whole - first ? share : whole - first),
                        .rank = self,
                        .ranks = buffers->ranks,
                        .targets = method == PULL || ends_at_root ? 1 : buffers->ranks,
                        .stores_to_peers = method != PULL,
                        .in_bf16 = buffers->type == CCOMM_BFLOAT16,
                        .own_wire = wire_of(candidate, self)};
    for (uint32_t rank = 0; rank < buffers->ranks; rank++) {
        uint32_t peer = goes_in_rank_order ? rank : (self + rank) % buffers->ranks;
        uint32_t sender = method == PUSH ? self : peer;
        uint32_t receiver = method == PULL ? self : peer;
        add_route(candidate, call, bench_starts_at_root(buffers->collective) ? BENCH_ROOT : sender,
                  ends_at_root ? BENCH_ROOT : receiver, first, rank, &job);
        job.wires[rank] = wire_of(candidate, rank);
    }
    if (ends_at_root && method == PULL && self != BENCH_ROOT)
        job.vectors = 0;
    if (buffers->collective == CCOMM_ALL_TO_ALL_V) {
        job.counts = call->send_counts;
        job.count_distance = (char *)&call->receive_counts[self] - (char *)job.to[self];
    }
    bench_enqueue(candidate->work->rank, candidate->launch, &job, stream);
}

static const bench_queued_kernel_t *kernel_for(const bench_buffers_t *buffers, method_t method)
{
    const kernels_t *kernels = kernels_for(buffers->ranks, method == PACKETS);
    if (method == PACKETS)
        return kernels->packets[buffers->collective];
    if (bench_sums(buffers->collective))
        return kernels->direct_sum;
    bool has_one_source = bench_starts_at_root(buffers->collective) ||
                          (!bench_sends_parts(buffers->collective) && method == PUSH);
    return has_one_source ? &floor_direct_spread : kernels->direct_copy;
}

typedef struct search {
    candidate_t candidate;
    bench_time_fn *time;
    uint32_t most_blocks;
    bool has_dependent_launch;
    bool shares_gpu;
    bench_floor_t best;
} search_t;

static void try_candidate(search_t *search)
{
    const candidate_t *candidate = &search->candidate;
    const bench_rank_t *rank = candidate->work->rank;
    bench_caller_t caller = {candidate->method == PACKETS ? call_in_packets : call_directly,
                             candidate};
    bench_timing_t timing = search->time(candidate->work, caller);
    bench_cell_t method = bench_cell("%s%s", method_names[candidate->method],
                                     candidate->launch.is_dependent ? ", dependent launch" : "");
    if (timing.wrong != 0 && rank->number == 0)
        bench_note("the floor of %s gave wrong results with %s", rank->benchmark->name,
                   method.text);
    bench_floor_t *best = &search->best;
    timing.wrong += best->timing.wrong;
    best->timing.wrong = timing.wrong;
    if (isnan(best->timing.call_us) || timing.call_us < best->timing.call_us)
        *best = (bench_floor_t){timing, method, rank->on_gpu ? candidate->launch.threads : 1};
}

static void try_block_size(search_t *search, uint64_t items, uint32_t threads)
{
    bench_launch_t *launch = &search->candidate.launch;
    uint64_t blocks = (items + threads - 1) / threads;
    launch->blocks = blocks < search->most_blocks ? (uint32_t)blocks : search->most_blocks;
    launch->threads = threads;
    launch->is_dependent = false;
    try_candidate(search);
    /*
     * A rank's next kernel waits on the GPU beside its running one. Unless two blocks fit a
     * multiprocessor, it could keep out the blocks of a rank that the running one waits for.
     */
    launch->is_dependent = true;
    if (search->has_dependent_launch &&
        (!search->shares_gpu || 2 * threads <= launch->kernel->most_threads))
        try_candidate(search);
}

/* Tries the block size that gives each thread one item, and its neighbours. */
static void try_method(search_t *search, method_t method)
{
    candidate_t *candidate = &search->candidate;
    const bench_queued_kernel_t *kernel = kernel_for(&candidate->work->buffers, method);
    candidate->method = method;
    candidate->launch.kernel = kernel;
    uint64_t items = most_vectors(candidate) * (method == PACKETS ? 2 : 1);
    uint32_t least = method == PACKETS ? LEAST_PACKET_THREADS : LEAST_DIRECT_THREADS;
    uint32_t fitting = least;
    while (fitting < kernel->most_threads && (uint64_t)fitting * search->most_blocks < items)
        fitting *= 2;
    try_block_size(search, items, fitting);
    if (!candidate->work->rank->on_gpu)
        return;
    if (method == PACKETS && fitting < kernel->most_threads && fitting < items)
        try_block_size(search, items, 2 * fitting);
    if (method == PACKETS)
        return;
    /* Small blocks cannot keep up with a call that fills the widest ones many times. */
    bool is_long = items > (uint64_t)LOADS_IN_FLIGHT * fitting * search->most_blocks;
    for (uint32_t threads = fitting / 2; threads >= least && !is_long; threads /= 2)
        try_block_size(search, items, threads);
}

/* Returns whether all ranks have mapped the memory of all. */
static bool map_all(const bench_rank_t *rank, ccomm_memory_t *own, mapped_t *mapped)
{
    ccomm_setup_t *setup = NULL;
    bench_must(ccomm_setup_begin(rank->comm, SETUP_TAG, &setup));
    for (int peer = 0; peer < rank->start->size; peer++) {
        if (peer == rank->number)
            continue;
        bench_must(ccomm_setup_share(setup, peer, own));
        bench_must(ccomm_setup_import(setup, peer, &mapped->imports[peer]));
    }
    bench_must(ccomm_setup_finish(setup));
    bool has_all = true;
    for (int peer = 0; peer < rank->start->size; peer++) {
        ccomm_memory_info_t info = CCOMM_MEMORY_INFO_INIT;
        bench_must(ccomm_memory_info(peer == rank->number ? own : mapped->imports[peer], &info));
        mapped->addresses[peer] = info.address;
        has_all &= info.address != NULL;
    }
    return bench_tally(rank, has_all).least;
}

static void unmap_all(const mapped_t *mapped)
{
    for (uint32_t peer = 0; peer < FLOOR_MAX_RANKS; peer++)
        bench_must(ccomm_memory_close(mapped->imports[peer]));
}

static bool may_have_floor(const bench_workload_t *work)
{
    ccomm_rank_info_t info = CCOMM_RANK_INFO_INIT;
    bench_must(ccomm_comm_rank_info(work->rank->comm, work->rank->number, &info));
    uint64_t bytes = bench_part_bytes(work);
    return info.node_count == 1 && work->buffers.ranks <= FLOOR_MAX_RANKS && bytes != 0 &&
           bytes % sizeof(vector_t) == 0;
}

/* Gives the size of the slots, or 0 if the grid has fewer threads than a part has packets. */
static uint64_t count_packet_words(const bench_workload_t *work, uint32_t most_blocks)
{
    shape_t shape = {work->buffers.collective, kernels_for(work->buffers.ranks, true)->width};
    uint64_t packets = bench_part_bytes(work) / sizeof(payload_t);
    uint64_t threads = (uint64_t)most_blocks * kernel_for(&work->buffers, PACKETS)->most_threads;
    if (packets > FLOOR_MAX_PACKETS || packets > threads)
        return 0;
    return 2 * bench_round_up(packets, WARP_PACKETS) * count_slots(shape) * shape.width;
}

bench_floor_t bench_measure_floor(bench_workload_t *work, uint32_t most_blocks, bench_time_fn *time)
{
    const bench_rank_t *rank = work->rank;
    search_t search = {.candidate.work = work,
                       .time = time,
                       .most_blocks = most_blocks,
                       .best.timing.call_us = NAN};
    if (!may_have_floor(work))
        return search.best;
    search.has_dependent_launch = bench_has_dependent_launch(rank, &floor_direct_spread);
    search.shares_gpu = bench_tally(rank, (uint64_t)rank->ranks_on_device).most > 1;

    uint64_t packet_words = count_packet_words(work, most_blocks);
    unsigned methods = direct_methods[work->buffers.collective] | (packet_words ? 1 << PACKETS : 0);
    uint64_t wire_bytes = (WIRE_PACKETS + packet_words) * sizeof(uint64_t);
    ccomm_memory_t *wire = NULL;
    bench_must(ccomm_memory_alloc(rank->context, wire_bytes, CCOMM_MEMORY_DEVICE, &wire));
    if (map_all(rank, wire, &search.candidate.wires) &&
        map_all(rank, work->region, &search.candidate.regions))
        for (method_t method = PACKETS; method < METHODS; method++)
            if (methods >> method & 1)
                try_method(&search, method);
    unmap_all(&search.candidate.regions);
    unmap_all(&search.candidate.wires);
    bench_must(ccomm_comm_barrier(rank->comm));
    bench_must(ccomm_memory_close(wire));
    return search.best;
}

void bench_add_floor(bench_row_t *row, const bench_floor_t *floor)
{
    if (isnan(floor->timing.call_us))
        return;
    row->floor_us = floor->timing.call_us;
    row->floor_value = row->value * row->median_us / row->floor_us;
    row->floor_kernel = floor->method.text;
    row->floor_threads = floor->threads;
    row->wrong += floor->timing.wrong;
}
#endif
