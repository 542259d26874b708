/* Measuring: one trial, and a whole case. */
#include <stdio.h>
#include <stdlib.h>

#include "harness/harness.h"

/* The library's default CCOMM_PROXY_SPIN, and a little more. */
#define PROXY_FALLS_ASLEEP (12 * BENCH_MILLISECOND)

static bench_job_t make_job(bench_fixture_t *fixture, bench_plan_t plan, uint32_t turn)
{
    bench_rank_t *rank = fixture->rank;
    bench_job_t job = bench_fixture_job(fixture, turn % fixture->placements);
    job.key = bench_random(rank->seed + (uint64_t)(rank->number / 2), rank->launches++);
    job.blocks = plan.candidate->blocks;
    job.rounds = plan.rounds;
    job.leads = rank->number % 2 == 0;
    if (fixture->spec->traffic != BENCH_LATENCY)
        return job;

    /*
     * The leader has the data from the start, so both directions are checked only if the leader
     * alternates.
     */
    job.leads ^= turn % 2;
    job.before = fixture->messages;
    fixture->messages += 2 * (BENCH_WARM_UP_ROUNDS + plan.samples * plan.rounds);
    job.last = fixture->messages;
    return job;
}

static void launch(const bench_fixture_t *fixture, const bench_candidate_t *candidate,
                   uint32_t turn, const bench_job_t *job)
{
    bench_device_t *device = fixture->rank->device;
    bench_service_t service = bench_fixture_service(fixture, turn % fixture->placements, job);
    service.pinned->asked[0] = 0;
    service.pinned->done[0] = 0;
    device->ops->launch(device, candidate->kernel, job, candidate->threads);
    if (candidate->serve)
        candidate->serve[fixture->link](&service);
    device->ops->join(device);
    bench_must(ccomm_comm_error(fixture->rank->comm, NULL));
}

static void receive(const bench_fixture_t *fixture, const bench_candidate_t *candidate,
                    uint32_t turn, const bench_job_t *job)
{
    bench_service_t service = bench_fixture_service(fixture, turn % fixture->placements, job);
    candidate->receive[fixture->link](&service);
}

/* A ping-pong ends with a put, and the next trial may refill its source only after a flush. */
static void flush_port(const bench_fixture_t *fixture)
{
    ccomm_ticket_t ticket = {0};
    bench_must(ccomm_host_flush(fixture->channels, 0, &ticket));
    bench_must(ccomm_ticket_wait(ticket));
}

void bench_run_trial(bench_fixture_t *fixture, bench_plan_t plan, uint32_t turn, double *round_ns)
{
    bench_rank_t *rank = fixture->rank;
    const bench_candidate_t *candidate = plan.candidate;
    bench_job_t job = make_job(fixture, plan, turn);
    bool paired = rank->peer != rank->number;
    bool launches = paired && (job.leads || fixture->spec->traffic == BENCH_LATENCY);

    bench_fill_data(rank, job);
    rank->device->ops->load(candidate->kernel);
    bench_expect_threads((rank->on_gpu ? 0 : job.blocks) + (candidate->serve != NULL));
    /* A proxy that still spins would take the core that the floor needs. */
    if (candidate->serve && bench_cores_are_scarce())
        bench_sleep(PROXY_FALLS_ASLEEP);

    /* Between these barriers no rank makes a call that could wait for another's kernel. */
    bench_must(ccomm_comm_barrier(rank->comm));
    if (launches)
        launch(fixture, candidate, turn, &job);
    else if (paired && candidate->receive && candidate->receive[fixture->link])
        receive(fixture, candidate, turn, &job);
    bench_must(ccomm_comm_barrier(rank->comm));
    if (launches && !candidate->serve && fixture->spec->channel_kind == CCOMM_CHANNEL_PORT)
        flush_port(fixture);

    if (candidate->kernel != fixture->spec->checker)
        bench_verify_data(rank, job, paired && !candidate->moves_no_data);
    bench_report_t report = {0};
    bench_must(ccomm_memory_read(fixture->report, 0, &report, sizeof report));
    rank->wrong += bench_tally(rank, report.wrong).sum;
    for (uint32_t i = 0; i < plan.samples; i++)
        round_ns[i] = (double)(report.stamps[i + 1] - report.stamps[i]) / plan.rounds;
}

/*
 * From a case to its row: check, choose the best candidates, then time the library and the floor in
 * turn. Every count follows from times that the ranks agree on, since a round trip takes under a
 * microsecond between threads but milliseconds between processes that take turns on a GPU.
 */

#define LATENCY_SAMPLE (50 * BENCH_MICROSECOND)
#define STREAM_SAMPLE (2 * BENCH_MILLISECOND)
#define TRIAL_TIME (500 * BENCH_MICROSECOND)
#define CHECKING_TIME (5 * BENCH_MILLISECOND)
#define TUNING_TIME (60 * BENCH_MILLISECOND)
#define MEASURING_TIME (150 * BENCH_MILLISECOND)

enum {
    WARP_THREADS = 32,
    MAX_THREADS = 1024,
    MAX_BLOCKS = 32,
    CHECKER_THREADS = 256,
    MAX_ROUNDS = 4096,
    MIN_TRIALS = 3,
    MAX_TRIALS = 2 * BENCH_MAX_PLACEMENTS,
    MAX_TUNING_TRIALS = 8,
};

typedef struct timing {
    bench_plan_t plan;
    double round_ns[MAX_TRIALS * BENCH_MAX_SAMPLES];
    uint32_t count;
} timing_t;

void bench_add_block_sizes(const bench_rank_t *rank, bench_candidates_t *candidates,
                           const bench_kernel_t *kernel, uint64_t bytes, uint32_t thread_bytes,
                           int count)
{
    uint32_t threads = rank->on_gpu ? WARP_THREADS : 1;
    while (rank->on_gpu && threads < MAX_THREADS && (uint64_t)threads * thread_bytes < bytes)
        threads *= 2;
    do {
        if (candidates->count == BENCH_MAX_CANDIDATES)
            bench_fail("%s has too many candidates; raise BENCH_MAX_CANDIDATES", kernel->name);
        candidates->each[candidates->count++] =
            (bench_candidate_t){.kernel = kernel, .blocks = 1, .threads = threads};
        threads /= 2;
    } while (--count > 0 && threads >= WARP_THREADS);
}

/* Sorts the times, and gives a percentile by the nearest-rank method. */
static double percentile(double *times, uint32_t count, uint32_t percent)
{
    bench_sort(times, count);
    return times[(count * percent + 99) / 100 - 1];
}

static uint32_t how_many_fit(uint64_t whole, uint64_t part, uint32_t most)
{
    uint64_t count = whole / (part + 1);
    return count < 1 ? 1 : count > most ? most : (uint32_t)count;
}

static bool has_time(const bench_rank_t *rank, uint64_t since, uint64_t allowed)
{
    return bench_tally(rank, bench_now() - since).most < allowed;
}

/* Runs a trial, fits the plan to it, and returns the slowest rank's time for a round. */
static uint64_t calibrate(bench_fixture_t *fixture, bench_plan_t *plan, uint32_t turn)
{
    double times[BENCH_MAX_SAMPLES];
    bench_run_trial(fixture, *plan, turn, times);
    uint64_t round_ns =
        bench_tally(fixture->rank, (uint64_t)percentile(times, plan->samples, 50)).most;
    if (fixture->spec->traffic == BENCH_LATENCY) {
        plan->rounds = how_many_fit(LATENCY_SAMPLE, round_ns, MAX_ROUNDS);
        plan->samples = how_many_fit(TRIAL_TIME, round_ns * plan->rounds, BENCH_MAX_SAMPLES);
    } else {
        plan->rounds = how_many_fit(STREAM_SAMPLE, round_ns, MAX_ROUNDS);
    }
    return round_ns;
}

static void check_every_round(bench_fixture_t *fixture)
{
    const bench_case_t *spec = fixture->spec;
    bench_candidate_t checker = {.kernel = spec->checker,
                                 .blocks = 1,
                                 .threads =
                                     spec->slices ? spec->slices * WARP_THREADS : CHECKER_THREADS};
    bench_plan_t plan = {&checker, 1, 1};
    uint64_t since = bench_now();
    uint32_t turn = 0;
    do
        calibrate(fixture, &plan, turn++);
    while (has_time(fixture->rank, since, CHECKING_TIME));
}

static bench_plan_t choose_fastest(bench_fixture_t *fixture, const bench_candidates_t *candidates)
{
    bench_plan_t plans[BENCH_MAX_CANDIDATES];
    uint64_t totals[BENCH_MAX_CANDIDATES] = {0};
    for (int i = 0; i < BENCH_MAX_CANDIDATES; i++)
        plans[i] = (bench_plan_t){&candidates->each[i], 1, 1};

    uint64_t since = bench_now();
    uint32_t turns = candidates->count > 1 ? MAX_TUNING_TRIALS : 2;
    uint32_t turn = 0;
    do {
        /* The first turn is one cold round, so it counts only if there is no time for more. */
        for (int i = 0; i < candidates->count; i++)
            totals[i] = (turn > 1 ? totals[i] : 0) + calibrate(fixture, &plans[i], turn);
    } while (++turn < turns && has_time(fixture->rank, since, TUNING_TIME));

    int best = 0;
    for (int i = 1; i < candidates->count; i++)
        if (totals[i] < totals[best])
            best = i;
    return plans[best];
}

static void time_in_turn(bench_fixture_t *fixture, timing_t *timings, int count)
{
    uint64_t since = bench_now();
    for (uint32_t turn = 0; turn < MAX_TRIALS; turn++) {
        if (turn >= MIN_TRIALS && !has_time(fixture->rank, since, MEASURING_TIME))
            return;
        for (timing_t *timing = timings; timing < timings + count; timing++) {
            bench_run_trial(fixture, timing->plan, turn, timing->round_ns + timing->count);
            timing->count += timing->plan.samples;
        }
    }
}

/* Gives a percentile of the time of one message, or of one piece. */
static double microseconds(const bench_case_t *spec, timing_t *timing, uint32_t percent)
{
    double per_round = spec->traffic == BENCH_LATENCY ? 2 : spec->layout.count;
    return percentile(timing->round_ns, timing->count, percent) / per_round / BENCH_MICROSECOND;
}

static void add_rates(const bench_case_t *spec, bench_row_t *row)
{
    if (spec->traffic == BENCH_LATENCY)
        return;
    bool in_bytes = spec->traffic == BENCH_BANDWIDTH;
    double per_microsecond = in_bytes ? (double)spec->layout.bytes / 1e3 : 1;
    row->unit = in_bytes ? "GB/s" : "M requests/s";
    row->value = per_microsecond / row->median_us;
    row->floor_value = per_microsecond / row->floor_us;
}

static bench_row_t summarise(const bench_fixture_t *fixture, timing_t *library, timing_t *floor)
{
    const bench_case_t *spec = fixture->spec;
    const bench_candidate_t *chosen = library->plan.candidate;
    bool on_gpu = fixture->rank->on_gpu;
    bench_row_t row = bench_row(spec->variant);
    row.link = fixture->link == CCOMM_LINK_AUTO ? "memory" : cc_link_names[fixture->link];
    row.bytes = chosen->moves_no_data ? 0 : spec->layout.bytes;
    row.median_us = microseconds(spec, library, 50);
    row.p25_us = microseconds(spec, library, 25);
    row.p75_us = microseconds(spec, library, 75);
    row.p99_us = microseconds(spec, library, 99);
    row.blocks = chosen->blocks;
    row.threads = on_gpu ? chosen->threads : 1;
    row.samples = library->count;
    if (floor) {
        row.floor_us = microseconds(spec, floor, 50);
        row.floor_kernel = floor->plan.candidate->kernel->name;
        row.floor_threads = on_gpu ? floor->plan.candidate->threads : 1;
    }
    add_rates(spec, &row);
    return row;
}

static bool has_floor(const bench_fixture_t *fixture)
{
    const bench_candidates_t *floor = &fixture->spec->floor;
    bench_serve_fn *const *serve = floor->each[0].serve;
    bool can_serve =
        serve && serve[fixture->link] && (fixture->link != CCOMM_LINK_TCP || fixture->on_host);
    /* Pairs can have different links, and there is a floor only if all of them have one. */
    return bench_tally(fixture->rank, floor->count != 0 && (!serve || can_serve)).least;
}

static void measure(bench_fixture_t *fixture)
{
    bench_rank_t *rank = fixture->rank;
    const bench_case_t *spec = fixture->spec;
    uint64_t wrong_before = rank->wrong;
    if (spec->checker)
        check_every_round(fixture);

    timing_t *timings = bench_allocate(2, sizeof *timings);
    timing_t *floor = has_floor(fixture) ? &timings[1] : NULL;
    timings[0].plan = choose_fastest(fixture, &spec->library);
    if (floor)
        floor->plan = choose_fastest(fixture, &spec->floor);
    time_in_turn(fixture, timings, floor ? 2 : 1);

    bench_row_t row = summarise(fixture, &timings[0], floor);
    row.wrong = rank->wrong - wrong_before;
    bench_print_row(rank, &row);
    free(timings);
}

void bench_measure(bench_rank_t *rank, const bench_case_t *spec)
{
    if (rank->number == 0)
        bench_progress_show(rank->benchmark->name, spec->variant);
    bench_fixture_t fixture;
    if (!bench_fixture_open(rank, spec, &fixture)) {
        bench_print_skip(rank, BENCH_NEEDS_MAPPING);
        return;
    }
    measure(&fixture);
    bench_fixture_close(&fixture);
}

void bench_measure_by_blocks(bench_rank_t *rank, bench_case_t spec)
{
    char variant[32];
    const char *form = spec.variant;
    spec.variant = variant;
    for (uint32_t blocks = 1; blocks <= MAX_BLOCKS; blocks *= 2) {
        if (!rank->on_gpu && blocks > (uint32_t)rank->cores)
            return;
        snprintf(variant, sizeof variant, "%u block%s%s%s", blocks, blocks == 1 ? "" : "s",
                 form ? ", " : "", form ? form : "");
        for (int i = 0; i < BENCH_MAX_CANDIDATES; i++)
            spec.library.each[i].blocks = spec.floor.each[i].blocks = blocks;
        bench_measure(rank, &spec);
    }
}

void bench_measure_host_buffers(bench_rank_t *rank, bench_case_t spec, const char *variant)
{
    if (!rank->on_gpu || rank->start->options->link != CCOMM_LINK_TCP)
        return;
    spec.variant = variant;
    spec.data_memory = spec.signal_memory = CCOMM_MEMORY_HOST;
    bench_measure(rank, &spec);
}

void bench_measure_by_warps(bench_rank_t *rank, bench_case_t spec, const bench_kernel_t *kernel,
                            const bench_kernel_t *checker)
{
    uint64_t bytes = spec.layout.bytes;
    if (!rank->on_gpu || bytes == 0 || bytes % (BENCH_SLICED_WARPS << 10) != 0)
        return;
    spec.variant = "a slice a warp";
    spec.slices = BENCH_SLICED_WARPS;
    /* Room for four messages in each stream. */
    spec.pipe_capacity /= BENCH_SLICED_WARPS / 4;
    spec.checker = checker;
    spec.library = bench_only(
        (bench_candidate_t){.kernel = kernel, .blocks = 1, .threads = spec.slices * WARP_THREADS});
    bench_measure(rank, &spec);
}
