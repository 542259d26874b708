#include "harness/trial.h"

#include "harness/data.h"
#include "harness/host.h"
#include "kernel/pattern.h"
#include "program/fail.h"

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

    /* The leader has the data from the start, so only a change of leader checks both ways. */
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

    if (candidate->kernel != fixture->spec->checker)
        bench_verify_data(rank, job, paired && !candidate->moves_no_data);
    bench_report_t report = {0};
    bench_must(ccomm_memory_read(fixture->report, 0, &report, sizeof report));
    rank->wrong += bench_tally(rank, report.wrong).sum;
    for (uint32_t i = 0; i < plan.samples; i++)
        round_ns[i] = (double)(report.stamps[i + 1] - report.stamps[i]) / plan.rounds;
}
