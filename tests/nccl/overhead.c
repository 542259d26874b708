/* Times one all-reduce through NCCL's API and through the collectives', in turns. */
#include <ccomm/collectives.h>
#include <stdio.h>
#include <stdlib.h>

#include "nccl/member.h"

enum {
    SAMPLES = 41,
    CALLS = 20,
    REPLAYS = 10,
    MOST_BYTES = 16 << 20,
};

typedef struct contest {
    member_t member;
    ccomm_coll_t *coll;
    float *input;
    float *output;
    size_t count;
} contest_t;

static void queue_calls(const contest_t *contest, bool is_native)
{
    const member_t *m = &contest->member;
    for (int i = 0; i < CALLS; i++)
        if (is_native)
            check_ok(ccomm_all_reduce(contest->coll, contest->input, contest->output,
                                      contest->count, CCOMM_FLOAT32, CCOMM_OP_SUM, m->stream));
        else if (ncclAllReduce(contest->input, contest->output, contest->count, ncclFloat32,
                               ncclSum, m->comm, m->stream) != ncclSuccess)
            check_failed(__FILE__, __LINE__, "%s", ncclGetLastError(m->comm));
}

static cudaGraphExec_t capture(const contest_t *contest, bool is_native)
{
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    check_cuda(cudaStreamBeginCapture(contest->member.stream, cudaStreamCaptureModeThreadLocal));
    queue_calls(contest, is_native);
    check_cuda(cudaStreamEndCapture(contest->member.stream, &graph));
    check_cuda(cudaGraphInstantiate(&replay, graph, 0));
    check_cuda(cudaGraphDestroy(graph));
    return replay;
}

static double time_host(const contest_t *contest, bool is_native)
{
    ranks_meet(contest->member.rank);
    double start = seconds_now();
    queue_calls(contest, is_native);
    double seconds = seconds_now() - start;
    member_wait(&contest->member);
    return seconds / CALLS;
}

/* A first replay brings the ranks into step. */
static double time_graph(const member_t *m, cudaGraphExec_t replay)
{
    check_cuda(cudaGraphLaunch(replay, m->stream));
    check_cuda(cudaStreamSynchronize(m->stream));
    double start = seconds_now();
    for (int i = 0; i < REPLAYS; i++)
        check_cuda(cudaGraphLaunch(replay, m->stream));
    check_cuda(cudaStreamSynchronize(m->stream));
    return (seconds_now() - start) / (CALLS * REPLAYS);
}

static int compare(const void *left, const void *right)
{
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

static double median_us(double *seconds)
{
    qsort(seconds, SAMPLES, sizeof *seconds, compare);
    return seconds[SAMPLES / 2] * 1e6;
}

static void measure(const contest_t *contest)
{
    const member_t *m = &contest->member;
    cudaGraphExec_t replays[2] = {capture(contest, false), capture(contest, true)};
    double host[2][SAMPLES];
    double graph[2][SAMPLES];
    for (int i = 0; i < 2 * SAMPLES; i++) {
        host[i % 2][i / 2] = time_host(contest, i % 2);
        graph[i % 2][i / 2] = time_graph(m, replays[i % 2]);
    }
    ranks_meet(m->rank);
    check_cuda(cudaGraphExecDestroy(replays[0]));
    check_cuda(cudaGraphExecDestroy(replays[1]));
    if (m->rank->index == 0)
        printf(
            "%9zu bytes: in a graph %7.2f us, native %7.2f; on the host %5.2f us, native %5.2f\n",
            contest->count * sizeof(float), median_us(graph[0]), median_us(graph[1]),
            median_us(host[0]), median_us(host[1]));
    fflush(stdout);
}

static void all_reduce_overhead(rank_t *rank)
{
    contest_t contest = {.member = member_join(rank)};
    check_ok(ccomm_coll_create(rank->comm, NULL, &contest.coll));
    check_nccl(ncclMemAlloc((void **)&contest.input, MOST_BYTES));
    check_nccl(ncclMemAlloc((void **)&contest.output, MOST_BYTES));
    for (size_t bytes = 1024; bytes <= MOST_BYTES; bytes *= bytes < (1 << 20) ? 32 : 16) {
        contest.count = bytes / sizeof(float);
        measure(&contest);
    }
    check_ok(ccomm_comm_error(rank->comm, NULL));
    check_nccl(state_of(contest.member.comm));
    check_ok(ccomm_coll_destroy(contest.coll));
    member_close(&contest.member);
    check_nccl(ncclMemFree(contest.input));
    check_nccl(ncclMemFree(contest.output));
}

int main(int argc, char **argv)
{
    static const rank_test_t tests[] = {{RANK_TEST(all_reduce_overhead), .flags = RANKS_ONLY_GPU},
                                        {0}};
    return ranks_main(argc, argv, (const rank_test_t *[]){tests, NULL});
}
