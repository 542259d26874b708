/*
 * A counter's add and wait, against an atomic add and a polling load. Every warp of the grid adds 1
 * for each message, and the peer answers once it has them all.
 */
#include "harness/ping_pong.h"

/* What a kernel looks up once. The floor uses the job's wire in place of the counter. */
typedef struct adder {
    ccomm_counter_t counter;
    ccomm_team_t team;
    ccomm_team_t waiters;
    uint32_t adders;
    bool is_floor;
} adder_t;

CCOMM_INLINE ccomm_counter_t peers_counter(const bench_job_t *job)
{
    return ccomm_peer_counter(job->counters, (uint32_t)job->channel.peer, job->counter);
}

/*
 * A counter keeps its value from earlier launches, so each rank's first message of a launch sets
 * it. That falls in the rounds which are not timed.
 */
CCOMM_INLINE bool set_count(const bench_job_t *job, const adder_t *adder, uint32_t message)
{
    uint64_t count = (uint64_t)message * adder->adders;
    if (bench_grid_thread(job) != 0)
        return true;
    if (!adder->is_floor)
        return ccomm_counter_set(ccomm_team_thread(), adder->counter, count) == CCOMM_OK;
    bench_store_release(job->wire_out, count);
    return true;
}

/* A rank sends every other message, so each of its adds is 2. */
CCOMM_INLINE bool add_count(const bench_job_t *job, const adder_t *adder)
{
    if (!adder->is_floor)
        return ccomm_counter_add(adder->team, adder->counter, 2) == CCOMM_OK;
    ccomm_team_sync(adder->team);
    if (adder->team.rank == 0)
        bench_add_release(job->wire_out, 2);
    return true;
}

CCOMM_INLINE bool await_count(const bench_job_t *job, const adder_t *adder, uint32_t message)
{
    uint64_t count = (uint64_t)message * adder->adders;
    if (!adder->is_floor)
        return ccomm_counter_wait(adder->waiters, job->counters, job->counter,
                                  (uint32_t)job->channel.peer, count, 0) == CCOMM_OK;
    if (adder->waiters.rank == 0)
        bench_await(job->wire_in, count);
    ccomm_team_sync(adder->waiters);
    return true;
}

CCOMM_INLINE void bounce(const bench_job_t *job, bool by_warps, bool is_floor)
{
    adder_t adder = {peers_counter(job), by_warps ? ccomm_team_warp() : ccomm_team_thread(),
                     by_warps ? ccomm_team_block() : ccomm_team_thread(),
                     job->blocks * ((bench_threads() + 31) / 32), is_floor};
    bench_stopwatch_t watch = {BENCH_WARM_UP_ROUNDS, 0};
    BENCH_NO_UNROLL
    for (uint32_t message = job->before + !job->leads;; message += 2) {
        if (message != job->before && !await_count(job, &adder, message))
            return;
        if (message == job->last)
            return;
        bool is_first = message - job->before < 2;
        if (!(is_first ? set_count(job, &adder, message + 1) : add_count(job, &adder)))
            return;
        if (bench_block(job) == 0)
            bench_count_round(job, &watch);
        if (message + 1 == job->last)
            return;
    }
}

#define BOUNCE(name, by_warps, is_floor)                  \
    CCOMM_INLINE void name##_body(const bench_job_t *job) \
    {                                                     \
        bounce(job, by_warps, is_floor);                  \
    }                                                     \
    BENCH_KERNEL(name, name##_body, BENCH_UP_TO(1024))

BOUNCE(counter_library, false, false)
BOUNCE(counter_floor, false, true)
BOUNCE(counter_warps_library, true, false)
BOUNCE(counter_warps_floor, true, true)

/*
 * The checker runs first, so no counter is ahead of its messages. It flushes because the harness
 * does not know the counter's channel, and will refill the source.
 */
CCOMM_INLINE bool send_counted_word(const bench_job_t *job, uint32_t message)
{
    ccomm_team_t block = ccomm_team_block();
    ccomm_counter_t counter = peers_counter(job);
    uint64_t bytes = job->layout.bytes;
    ccomm_status_t status =
        message - job->before <= 2
            ? ccomm_put_set(block, counter, job->remote, job->local, bytes, message)
            : ccomm_put_add(block, counter, job->remote, job->local, bytes, 2);
    return status == CCOMM_OK && ccomm_flush(block, counter.channel) == CCOMM_OK;
}

CCOMM_INLINE bool await_counted_word(const bench_job_t *job, uint32_t message)
{
    uint64_t seen = 0;
    if (ccomm_counter_wait(ccomm_team_block(), job->counters, job->counter,
                           (uint32_t)job->channel.peer, message, &seen) != CCOMM_OK)
        return false;
    if (bench_thread() == 0)
        bench_count_wrong(job, seen ^ message);
    return true;
}

BENCH_CHECKED_PING_PONG(counter_checker, send_counted_word, await_counted_word)

#ifndef __CUDACC__
#include "harness/harness.h"

enum {
    /* 1024 warps. On a CPU, each block is one thread. */
    GPU_BLOCKS = 32,
    BLOCK_THREADS = 1024,
    CPU_BLOCKS = 2,
    /* More ranks than this could fill a GPU with blocks that wait for others. */
    MOST_RANKS_ON_A_GPU = 2,
};

static void measure(bench_rank_t *rank, ccomm_mesh_t *mesh, ccomm_channel_kind_t kind,
                    bool by_warps, bool use_slots, bool has_atomics)
{
    ccomm_counter_config_t config = {sizeof config, BENCH_COUNTERS, .use_slots = use_slots};
    ccomm_counter_array_t *array = NULL;
    bench_must(ccomm_counter_array_create(mesh, &config, &array));

    char variant[32];
    const char *adders = !by_warps ? "one way" : rank->on_gpu ? "1024 warps" : "2 threads";
    snprintf(variant, sizeof variant, "%s%s", adders,
             kind == CCOMM_CHANNEL_PORT ? ", port"
             : use_slots                ? ", slots"
                                        : "");
    bench_case_t spec = {.variant = variant,
                         .layout = bench_adjacent(BENCH_WORD_BYTES, 1),
                         .channel_kind = kind,
                         .checker = &counter_checker};
    bench_must(ccomm_counter_array_handle(array, &spec.counters));
    bench_candidate_t grid = {.kernel = by_warps ? &counter_warps_library : &counter_library,
                              .blocks = !by_warps      ? 1
                                        : rank->on_gpu ? GPU_BLOCKS
                                                       : CPU_BLOCKS,
                              .threads = by_warps ? BLOCK_THREADS : 1,
                              .moves_no_data = true};
    spec.library = bench_only(grid);
    grid.kernel = by_warps ? &counter_warps_floor : &counter_floor;
    /* The floor's atomics on the peer's memory work only where the library would use them too. */
    if (has_atomics)
        spec.floor = bench_only(grid);
    bench_measure(rank, &spec);
    bench_must(ccomm_counter_array_close(array));
}

static bool all_have_atomics(const bench_rank_t *rank, ccomm_mesh_t *mesh)
{
    ccomm_counter_array_t *array = NULL;
    ccomm_counters_t counters = {0};
    bench_must(ccomm_counter_array_create(mesh, NULL, &array));
    bench_must(ccomm_counter_array_handle(array, &counters));
    bench_must(ccomm_counter_array_close(array));
    return bench_tally(rank, counters.totals == NULL).least;
}

static void measure_memory_channels(bench_rank_t *rank, ccomm_mesh_t *mesh)
{
    bool has_atomics = all_have_atomics(rank, mesh);
    bool is_crowded =
        bench_tally(rank, rank->on_gpu && rank->ranks_on_device > MOST_RANKS_ON_A_GPU).most;
    for (int use_slots = 0; use_slots < 2; use_slots++) {
        measure(rank, mesh, CCOMM_CHANNEL_MEMORY, false, use_slots, has_atomics);
        if (!is_crowded)
            measure(rank, mesh, CCOMM_CHANNEL_MEMORY, true, use_slots, has_atomics);
    }
    if (is_crowded)
        bench_print_skip(rank, "1024 warps a rank fit a GPU only with --ranks 2");
}

BENCH_DEFINE(bench_counter)
{
    (void)bytes;
    ccomm_mesh_t *mesh = NULL;
    bench_must(ccomm_mesh_create(rank->comm, NULL, NULL, &mesh));
    ccomm_peer_info_t peer = CCOMM_PEER_INFO_INIT;
    bench_must(ccomm_mesh_peer_info(mesh, rank->peer, &peer));
    bool has_ports = bench_tally(rank, peer.kind == CCOMM_CHANNEL_PORT).most;
    /* The row is that of ranks 0 and 1, so their kind of channel names it. */
    bool times_port = bench_tally(rank, rank->number == 0 && peer.kind == CCOMM_CHANNEL_PORT).most;
    if (times_port)
        measure(rank, mesh, CCOMM_CHANNEL_PORT, false, true, false);
    else if (has_ports)
        bench_print_skip(
            rank, "ranks 0 and 1 map each other's memory, but another pair cannot: try --ranks 2");
    else
        measure_memory_channels(rank, mesh);
    bench_must(ccomm_mesh_close(mesh));
}
#endif
