#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>

#include "peers/harness.h"

namespace
{

constexpr double TRIAL_US = 300;
constexpr double LONG_TRIAL_US = 5000;
constexpr double SLOW_ROUND_US = 10000;
constexpr uint32_t TUNING_PLACES = 6;
constexpr uint32_t CHECKED_ROUNDS = 8;
constexpr uint32_t CHECKER_THREADS = 256;

/* One candidate with one grid. */
struct entry_t {
    const peers_candidate_t *candidate;
    uint32_t blocks;
    uint32_t threads;
    uint32_t rounds;
};

struct case_t {
    const char *benchmark;
    std::string variant;
    bench_layout_t layout;
    const char *unit;
};

int rank;
uint32_t messages;
uint64_t trials;
cudaStream_t stream;
cudaEvent_t started;
cudaEvent_t ended;
peers_report_t *report;
uint32_t *finished_blocks;

[[noreturn]] void fail(const case_t &what, const std::string &why)
{
    peers_fail((std::string(what.benchmark) + " " + what.variant).c_str(), why.c_str());
}

__global__ void visit_kernel(peers_job_t job, uint64_t key, bool write)
{
    peers_visit(job, key, write);
}

void visit(const peers_job_t &job, uint64_t key, bool write)
{
    if (!job.data)
        return;
    visit_kernel<<<64, 1024, 0, stream>>>(job, key, write);
    peers_check(cudaGetLastError());
    peers_check(cudaStreamSynchronize(stream));
}

peers_job_t make_job(const case_t &what, const entry_t &entry, uint32_t place)
{
    peers_job_t job = {};
    job.offset = peers_place_offset(place);
    job.data = entry.candidate->data ? entry.candidate->data + job.offset : nullptr;
    job.layout = what.layout;
    job.key = bench_random(1, trials++);
    job.rank = rank;
    job.rounds = entry.rounds;
    job.before = messages;
    job.first_timed = job.before + 2 * (entry.rounds / 4);
    job.last = messages = job.first_timed + 2 * (entry.rounds + 1);
    job.finished_blocks = finished_blocks;
    job.report = report;
    return job;
}

/* Rank 0 starts with the data, and both must end with it. Gives rank 0's microseconds a round. */
double run_trial(const case_t &what, const entry_t &entry, uint32_t place, bool checked = false)
{
    const peers_candidate_t &candidate = *entry.candidate;
    const void *timed = entry.threads <= PEERS_NARROW_THREADS ? candidate.narrow : candidate.wide;
    const void *kernel = checked ? candidate.checked : timed;
    bool is_stream = !candidate.checked;
    bool listens = is_stream && rank == 1;
    peers_job_t job = make_job(what, entry, place);
    void *arguments[] = {const_cast<void *>(candidate.end(place)), &job};
    /* This also loads the kernel, which must not happen while the other rank's waits for it. */
    peers_check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                     (int)candidate.shared_bytes));
    visit(job, job.key + rank, true);

    peers_barrier();
    peers_check(cudaEventRecord(started, stream));
    peers_check(cudaLaunchKernel(kernel, listens ? 1 : entry.blocks, listens ? 1 : entry.threads,
                                 arguments, candidate.shared_bytes, stream));
    peers_check(cudaEventRecord(ended, stream));
    /* A thread that spins in the driver would slow a proxy's calls. */
    while (cudaEventQuery(ended) == cudaErrorNotReady)
        usleep(100);
    peers_check(cudaStreamSynchronize(stream));
    peers_barrier();

    if (!checked)
        visit(job, job.key, false);
    if (report->wrong)
        fail(what, "with " + candidate.setting + ", the data is wrong or a wait ended early");
    float milliseconds = 0;
    peers_check(cudaEventElapsedTime(&milliseconds, started, ended));
    double round_us =
        (is_stream ? milliseconds * 1e3 : (double)report->nanoseconds / 1e3) / entry.rounds;
    peers_broadcast(&round_us, sizeof round_us);
    return round_us;
}

void check_every_message(const case_t &what, entry_t entry)
{
    if (!entry.candidate->checked)
        return;
    entry.rounds = what.layout.bytes <= PEERS_MESSAGE_BYTES ? CHECKED_ROUNDS : 1;
    if (entry.candidate->one_thread_calls && what.layout.bytes != 0)
        entry.threads = CHECKER_THREADS;
    run_trial(what, entry, 0, true);
}

/* Fits the rounds to a trial's time, and gives a round's. The first trial runs cold. */
double calibrate(const case_t &what, entry_t &entry)
{
    double allowed_us = entry.candidate->places > 1 ? TRIAL_US : LONG_TRIAL_US;
    double round_us = 0;
    for (int i = 0; i < 2 && round_us < SLOW_ROUND_US; i++) {
        round_us = run_trial(what, entry, 0);
        entry.rounds = (uint32_t)std::clamp(allowed_us / round_us, 1.0, 4096.0);
    }
    return round_us;
}

/* The mean over places, of the median at each. */
double sample(const case_t &what, const entry_t &entry, uint32_t places, uint32_t repeats)
{
    double total = 0;
    for (uint32_t place = 0; place < places; place++) {
        std::vector<double> times(repeats);
        for (double &time : times)
            time = run_trial(what, entry, place);
        std::sort(times.begin(), times.end());
        total += times[repeats / 2];
    }
    return total / places;
}

double in_unit(const case_t &what, double round_us)
{
    if (strcmp(what.unit, "us") == 0)
        return round_us / 2;
    if (strcmp(what.unit, "GB/s") == 0)
        return (double)what.layout.bytes / round_us / 1e3;
    return what.layout.count / round_us;
}

/* The winner is timed again, so that having many entries brings no lucky figure. */
void measure(const case_t &what, std::vector<entry_t> entries)
{
    const entry_t *best = nullptr;
    double best_us = INFINITY;
    for (entry_t &entry : entries) {
        check_every_message(what, entry);
        double round_us = calibrate(what, entry);
        if (entries.size() > 1 && round_us < SLOW_ROUND_US)
            round_us = entry.candidate->places > 1 ? sample(what, entry, TUNING_PLACES, 1)
                                                   : sample(what, entry, 1, 3);
        if (round_us < best_us) {
            best = &entry;
            best_us = round_us;
        }
    }
    if (!best)
        fail(what, "no contender gave a time");
    uint32_t places = best->candidate->places;
    double round_us = sample(what, *best, places, places > 1 || best_us > SLOW_ROUND_US ? 3 : 7);
    if (rank != 0)
        return;
    printf("{\"benchmark\": \"%s\", \"variant\": \"%s\", \"bytes\": %lu, \"unit\": \"%s\", "
           "\"value\": %.5g, \"setting\": \"%s, %ux%u\"}\n",
           what.benchmark, what.variant.c_str(), what.layout.bytes, what.unit,
           in_unit(what, round_us), best->candidate->setting.c_str(), best->blocks, best->threads);
    fflush(stdout);
}

bench_layout_t adjacent(uint64_t bytes, uint32_t count)
{
    return {bytes, bytes, count, false};
}

std::vector<entry_t> with_grid(const peers_candidates_t &candidates, uint32_t blocks,
                               uint32_t threads)
{
    std::vector<entry_t> entries;
    for (const peers_candidate_t &candidate : candidates)
        entries.push_back({&candidate, blocks, threads, 1});
    return entries;
}

std::string name_grid(uint32_t blocks, uint32_t threads)
{
    return std::to_string(blocks) + "x" + std::to_string(threads);
}

} // namespace

int peers_start()
{
    rank = peers_fork(2);
    peers_check(cudaSetDevice(0));
    peers_check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    peers_check(cudaEventCreate(&started));
    peers_check(cudaEventCreate(&ended));
    peers_check(cudaMallocHost(&report, sizeof *report));
    *report = {};
    peers_check(cudaMalloc(&finished_blocks, sizeof *finished_blocks));
    peers_check(cudaMemset(finished_blocks, 0, sizeof *finished_blocks));
    peers_check(cudaDeviceSynchronize());
    return rank;
}

void peers_check(cudaError_t status)
{
    if (status != cudaSuccess)
        peers_fail("CUDA", cudaGetErrorString(status));
}

void peers_measure_signal(const char *benchmark, const std::string &variant,
                          const peers_candidates_t &candidates)
{
    measure({benchmark, variant, adjacent(0, 1), "us"}, with_grid(candidates, 1, 1));
}

void peers_measure_messages(const char *benchmark, const peers_candidates_t &candidates)
{
    for (uint64_t bytes = 1024; bytes <= PEERS_MESSAGE_BYTES; bytes *= 4) {
        std::vector<entry_t> entries;
        for (const peers_candidate_t &candidate : candidates)
            for (uint32_t threads : candidate.block_sizes)
                if (threads >= bytes / 1024 && threads <= bytes / 4)
                    entries.push_back({&candidate, 1, threads, 1});
        /* A candidate with one block size does not suit every message. */
        if (!entries.empty())
            measure({benchmark, "", adjacent(bytes, 1), "us"}, entries);
    }
}

void peers_measure_port_puts(const std::string &variant, const peers_candidates_t &candidates)
{
    for (uint64_t bytes : {1 << 10, 1 << 20, 16 << 20})
        measure({"port-put", variant, adjacent(bytes, 1), "us"}, with_grid(candidates, 1, 1));
}

void peers_measure_bandwidth(const peers_candidates_t &candidates)
{
    for (uint32_t threads : {256, 1024})
        for (uint32_t blocks : {1, 8, 32})
            measure({"put-bandwidth", name_grid(blocks, threads), adjacent(PEERS_DATA_BYTES, 1),
                     "GB/s"},
                    with_grid(candidates, blocks, threads));
}

void peers_measure_ring(const peers_candidate_t &candidate)
{
    for (auto [blocks, threads] : {std::pair(1u, 1u), {32, 1}, {128, 1}, {8, 32}})
        measure({"ring", "unbatched " + name_grid(blocks, threads),
                 adjacent(BENCH_WORD_BYTES, PEERS_RING_REQUESTS), "M/s"},
                {{&candidate, blocks, threads, 1}});
}

void peers_measure_batched_ring(const peers_candidate_t &candidate)
{
    measure({"ring", "batched 1x1", adjacent(BENCH_WORD_BYTES, PEERS_RING_REQUESTS), "M/s"},
            {{&candidate, 1, 1, 1}});
}

void peers_measure_port_rates(const char *link, const char *remark,
                              const peers_candidate_t &candidate)
{
    const uint64_t bytes = 1024;
    const std::pair<const char *, bench_layout_t> patterns[] = {
        {" scattered", {bytes, 2 * bytes + BENCH_SCATTER_BYTES, 512, true}},
        {" adjacent", adjacent(bytes, 1024)},
        {" strided", {bytes, 2 * bytes, 1024, false}},
    };
    for (const auto &[name, layout] : patterns)
        measure({"port-rate", std::string(link) + name + remark, layout, "M/s"},
                {{&candidate, 1, 1, 1}});
}
