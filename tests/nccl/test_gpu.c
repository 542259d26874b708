/* What only streams, graphs and stuck kernels show. */
#include "nccl/member.h"

static ncclComm_t copy_of(const member_t *m)
{
    ncclComm_t copy;
    check_nccl(ncclCommSplit(m->comm, 0, 0, &copy, NULL));
    ranks_meet(m->rank);
    return copy;
}

static void queue_sum(const member_t *m, ncclComm_t comm, cudaStream_t stream)
{
    check_nccl(ncclAllReduce(m->input, m->output, 1, ncclInt32, ncclSum, comm, stream));
}

static void abort_promptly(ncclComm_t comm)
{
    double start = seconds_now();
    check_nccl(ncclCommAbort(comm));
    check(seconds_now() - start < 2);
}

/* The second communicator's kernel is stuck beside the first one's, and then behind it. */
static void an_abort_is_prompt_while_another_kernel_is_stuck(rank_t *rank)
{
    member_t m = member_join(rank);
    for (int stream = 1; stream >= 0; stream--) {
        ncclComm_t first = copy_of(&m);
        ncclComm_t second = copy_of(&m);
        if (rank->index == 0) {
            queue_sum(&m, first, m.streams[0]);
            queue_sum(&m, second, m.streams[stream]);
            sleep_us(50000);
            abort_promptly(second);
            if (stream == 1)
                check_cuda(cudaStreamSynchronize(m.streams[1]));
            check_equal(cudaStreamQuery(m.streams[0]), cudaErrorNotReady);
            abort_promptly(first);
            member_wait(&m);
        }
        ranks_meet(rank);
        if (rank->index == 1) {
            check_nccl(ncclCommDestroy(first));
            check_nccl(ncclCommDestroy(second));
        }
    }
    check_equal(member_sum(&m, m.comm, 1), 2);
    member_close(&m);
}

static void a_window_is_deregistered_while_a_kernel_is_stuck(rank_t *rank)
{
    member_t m = member_join(rank);
    void *buffer;
    ncclWindow_t window;
    check_nccl(ncclMemAlloc(&buffer, 4096));
    check_nccl(ncclCommWindowRegister(m.comm, buffer, 4096, &window, 0));
    ranks_meet(rank);
    if (rank->index == 0) {
        queue_sum(&m, m.comm, m.stream);
        check_nccl(ncclCommWindowDeregister(m.comm, window));
        abort_promptly(m.comm);
        m.comm = NULL;
    }
    member_close(&m);
    check_nccl(ncclMemFree(buffer));
}

static cudaGraphExec_t capture_sum(const member_t *m, ncclComm_t comm)
{
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    check_cuda(cudaStreamBeginCapture(m->stream, cudaStreamCaptureModeThreadLocal));
    queue_sum(m, comm, m->stream);
    check_cuda(cudaStreamEndCapture(m->stream, &graph));
    check_cuda(cudaGraphInstantiate(&replay, graph, 0));
    check_cuda(cudaGraphDestroy(graph));
    ranks_meet(m->rank);
    return replay;
}

/* The replay waits behind another communicator's kernel until long after its own is aborted. */
static void a_queued_replay_outlives_an_abort(rank_t *rank)
{
    member_t m = member_join(rank);
    ncclComm_t copy = copy_of(&m);
    cudaGraphExec_t replay = capture_sum(&m, copy);
    *m.input = 4;
    check_cuda(cudaGraphLaunch(replay, m.stream));
    member_wait(&m);
    check_equal(*m.output, 8);
    ranks_meet(rank);
    if (rank->index == 0) {
        queue_sum(&m, m.comm, m.stream);
        check_cuda(cudaGraphLaunch(replay, m.stream));
        abort_promptly(copy);
        sleep_us(100000);
    }
    ranks_meet(rank);
    if (rank->index == 1)
        queue_sum(&m, m.comm, m.stream);
    member_wait(&m);
    ranks_meet(rank);
    if (rank->index == 1)
        check_nccl(ncclCommDestroy(copy));
    check_cuda(cudaGraphExecDestroy(replay));
    ranks_meet(rank);
    check_equal(member_sum(&m, m.comm, 1), 2);
    member_close(&m);
}

static size_t free_bytes(void)
{
    size_t available, total;
    check_cuda(cudaMemGetInfo(&available, &total));
    return available;
}

/* Each has 64 MiB of scratch on each rank. */
static void aborted_communicators_with_graphs_do_not_pile_up(rank_t *rank)
{
    member_t m = member_join(rank);
    size_t before = free_bytes();
    for (int round = 0; round < 17; round++) {
        ncclComm_t copy = copy_of(&m);
        check_cuda(cudaGraphExecDestroy(capture_sum(&m, copy)));
        check_nccl(ncclCommAbort(copy));
        ranks_meet(rank);
    }
    check(free_bytes() + ((size_t)1 << 30) > before);
    member_close(&m);
}

static void sleep_on_stream(void *word)
{
    sleep_us(50000);
    *(int32_t *)word = 77;
}

/* The send's data comes late on one stream, and the result is read from the other. */
static void a_groups_streams_wait_for_each_other(rank_t *rank)
{
    member_t m = member_join(rank);
    check_cuda(cudaLaunchHostFunc(m.streams[1], sleep_on_stream, m.input));
    check_nccl(ncclGroupStart());
    check_nccl(ncclSend(m.input + 1, 1, ncclInt32, rank->peer, m.comm, m.streams[0]));
    check_nccl(ncclSend(m.input, 1, ncclInt32, rank->peer, m.comm, m.streams[1]));
    check_nccl(ncclRecv(m.output + 1, 1, ncclInt32, rank->peer, m.comm, m.streams[0]));
    check_nccl(ncclRecv(m.output, 1, ncclInt32, rank->peer, m.comm, m.streams[2]));
    check_nccl(ncclGroupEnd());
    check_cuda(cudaStreamSynchronize(m.streams[2]));
    check_equal(*m.output, 77);
    member_close(&m);
}

static void a_revoke_ends_a_stuck_kernel(rank_t *rank)
{
    member_t m = member_join(rank);
    if (rank->index == 0) {
        queue_sum(&m, m.comm, m.stream);
        check_nccl(ncclCommRevoke(m.comm, 0));
        check_cuda(cudaStreamQuery(m.stream));
    }
    member_close(&m);
}

/* Rank 0 queues everything before rank 1 starts, so its first launch is still waiting. */
static void replays_and_eager_calls_run_in_the_order_of_their_launches(rank_t *rank)
{
    member_t m = member_join(rank);
    cudaGraphExec_t instance = capture_sum(&m, m.comm);
    check_cuda(cudaGraphLaunch(instance, m.stream));
    member_wait(&m);
    *m.output = 1;
    ranks_meet(rank);
    if (rank->index == 1)
        ranks_meet(rank);
    for (int i = 0; i < 3; i++) {
        check_nccl(ncclAllReduce(m.output, m.input, 1, ncclInt32, ncclProd, m.comm, m.streams[1]));
        if (i < 2)
            check_cuda(cudaGraphLaunch(instance, m.streams[2 * i]));
    }
    if (rank->index == 0)
        ranks_meet(rank);
    member_wait(&m);
    check_equal(state_of(m.comm), ncclSuccess);
    check_equal(*m.input, 64);
    check_cuda(cudaGraphExecDestroy(instance));
    member_close(&m);
}

static void a_replay_after_destroy_is_an_error_and_no_crash(rank_t *rank)
{
    member_t m = member_join(rank);
    ncclComm_t copy = copy_of(&m);
    cudaGraphExec_t instance = capture_sum(&m, copy);
    check_nccl(ncclCommDestroy(copy));
    ranks_meet(rank);
    *m.output = 1;
    check_cuda(cudaGraphLaunch(instance, m.stream));
    member_wait(&m);
    check_equal(*m.output, 1);
    check_result(state_of(m.comm), ncclInvalidArgument, "capture it again");
    check_cuda(cudaGraphExecDestroy(instance));
    member_close(&m);
}

/* Rank 1 has a receive from rank 0 queued, and then a send of its result on another communicator.
 */
static void a_send_behind_a_failed_receive_fails_its_receiver(rank_t *rank)
{
    member_t m = member_join(rank);
    ncclComm_t copy = copy_of(&m);
    if (rank->index == 1) {
        check_nccl(ncclRecv(m.output, 1, ncclInt32, 0, m.comm, m.stream));
        check_nccl(ncclSend(m.output, 1, ncclInt32, 2, copy, m.stream));
    }
    if (rank->index == 2)
        check_nccl(ncclRecv(m.output, 1, ncclInt32, 1, copy, m.stream));
    ranks_meet(rank);
    if (rank->index == 0)
        rank_end(rank, RANK_IS_KILLED);
    member_wait(&m);
    check_equal(state_of(copy), ncclRemoteError);
    check_nccl(ncclCommDestroy(copy));
    member_close(&m);
}

static cudaGraphExec_t end_capture(cudaStream_t stream)
{
    cudaGraph_t graph;
    cudaGraphExec_t instance;
    check_cuda(cudaStreamEndCapture(stream, &graph));
    check_cuda(cudaGraphInstantiate(&instance, graph, 0));
    check_cuda(cudaGraphDestroy(graph));
    check_cuda(cudaGraphUpload(instance, stream));
    return instance;
}

static void order_streams(cudaStream_t earlier, cudaStream_t later)
{
    cudaEvent_t event;
    check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    check_cuda(cudaEventRecord(event, earlier));
    check_cuda(cudaStreamWaitEvent(later, event, 0));
    check_cuda(cudaEventDestroy(event));
}

/* Doubles a word of the input, in a group whose transfers therefore run beside it. */
static void queue_doubling(const member_t *m, int word, cudaStream_t stream)
{
    check_nccl(ncclGroupStart());
    check_nccl(ncclSend(m->input + 2, 1, ncclInt32, m->rank->peer, m->comm, stream));
    check_nccl(ncclRecv(m->output, 1, ncclInt32, m->rank->peer, m->comm, stream));
    check_nccl(
        ncclAllReduce(m->input + word, m->input + word, 1, ncclInt32, ncclSum, m->comm, stream));
    check_nccl(ncclGroupEnd());
}

/* The first graph's calls lie on two branches, which only the communicator orders. */
static void captures_may_take_turns_with_each_other_and_with_eager_calls(rank_t *rank)
{
    member_t m = member_join(rank);
    m.input[0] = m.input[1] = m.input[3] = 1;
    for (int i = 0; i < 2; i++)
        check_cuda(cudaStreamBeginCapture(m.streams[i], cudaStreamCaptureModeRelaxed));
    queue_doubling(&m, 1, m.streams[1]);
    queue_doubling(&m, 3, m.streams[2]);
    check_cuda(cudaStreamSynchronize(m.streams[2]));
    order_streams(m.streams[0], m.streams[2]);
    for (int i = 0; i < 4; i++) {
        queue_doubling(&m, 0, m.streams[i % 2 * 2]);
        queue_doubling(&m, 1, m.streams[1]);
    }
    order_streams(m.streams[2], m.streams[0]);
    ranks_meet(rank);
    cudaGraphExec_t instances[] = {end_capture(m.streams[0]), end_capture(m.streams[1])};
    member_wait(&m);
    ranks_meet(rank);
    for (int i = 0; i < 2; i++)
        check_cuda(cudaGraphLaunch(instances[i], m.streams[i]));
    member_wait(&m);
    check_nccl(state_of(m.comm));
    check(m.input[0] == 16 && m.input[1] == 32 && m.input[3] == 2);
    ranks_meet(rank);
    for (int i = 0; i < 2; i++)
        check_cuda(cudaGraphExecDestroy(instances[i]));
    member_close(&m);
}

static void hold_stream(void *is_free)
{
    while (!__atomic_load_n((int *)is_free, __ATOMIC_ACQUIRE))
        sleep_us(1000);
}

/* Rank 0 sees its receive fail while a replay is still queued behind it, as a watchdog would. */
static void only_a_replay_that_was_launched_after_the_sight_of_an_error_runs(rank_t *rank)
{
    member_t m = member_join(rank);
    ncclComm_t queued = copy_of(&m);
    ncclComm_t later = copy_of(&m);
    cudaGraphExec_t instances[] = {capture_sum(&m, queued), capture_sum(&m, later)};
    int is_free = 0;
    if (rank->index == 0) {
        check_nccl(ncclRecv(m.input, 1, ncclInt32, 1, m.comm, m.stream));
        check_cuda(cudaLaunchHostFunc(m.stream, hold_stream, &is_free));
        check_cuda(cudaGraphLaunch(instances[0], m.stream));
    }
    ranks_meet(rank);
    if (rank->index == 0) {
        await(state_of(m.comm) != ncclSuccess);
        __atomic_store_n(&is_free, 1, __ATOMIC_RELEASE);
    } else {
        check_nccl(ncclSend(m.input, 2, ncclInt32, 0, m.comm, m.stream));
        check_cuda(cudaGraphLaunch(instances[0], m.stream));
    }
    member_wait(&m);
    check(state_of(queued) != ncclSuccess);
    *m.input = 4;
    check_cuda(cudaGraphLaunch(instances[1], m.stream));
    member_wait(&m);
    check_nccl(state_of(later));
    check_equal(*m.output, 8);
    ranks_meet(rank);
    for (int i = 0; i < 2; i++) {
        check_cuda(cudaGraphExecDestroy(instances[i]));
        check_nccl(ncclCommDestroy(i == 0 ? queued : later));
    }
    member_close(&m);
}

static void a_call_on_a_stream_that_cuda_refuses_fails_its_peers(rank_t *rank)
{
    member_t m = member_join(rank);
    if (rank->index == 0) {
        /* While a blocking stream captures, CUDA refuses all work on the legacy stream. */
        cudaStream_t blocking;
        cudaGraph_t graph;
        check_cuda(cudaStreamCreate(&blocking));
        check_cuda(cudaStreamBeginCapture(blocking, cudaStreamCaptureModeThreadLocal));
        check(ncclAllReduce(m.input, m.output, 1, ncclInt32, ncclSum, m.comm, cudaStreamLegacy) !=
              ncclSuccess);
        if (cudaStreamEndCapture(blocking, &graph) == cudaSuccess)
            check_cuda(cudaGraphDestroy(graph));
        check_cuda(cudaStreamDestroy(blocking));
    }
    ranks_meet(rank);
    if (rank->index == 1) {
        queue_sum(&m, m.comm, m.stream);
        member_wait(&m);
        check_result(state_of(m.comm), ncclInvalidUsage, "refused");
    }
    member_close(&m);
}

const rank_test_t gpu_tests[] = {
    NCCL_TEST(replays_and_eager_calls_run_in_the_order_of_their_launches, RANKS_ONLY_GPU),
    NCCL_TEST(captures_may_take_turns_with_each_other_and_with_eager_calls, RANKS_ONLY_GPU),
    NCCL_TEST(only_a_replay_that_was_launched_after_the_sight_of_an_error_runs,
              RANKS_ONLY_GPU | RANKS_ONLY_PROCESSES),
    NCCL_TEST(a_call_on_a_stream_that_cuda_refuses_fails_its_peers,
              RANKS_ONLY_GPU | RANKS_ONLY_PROCESSES),
    NCCL_TEST(a_replay_after_destroy_is_an_error_and_no_crash, RANKS_ONLY_GPU | RANKS_FRESH),
    NCCL_TEST(a_send_behind_a_failed_receive_fails_its_receiver,
              RANKS_ONLY_GPU | RANKS_ONLY_PROCESSES, .ranks = 3),
    NCCL_TEST(an_abort_is_prompt_while_another_kernel_is_stuck, RANKS_ONLY_GPU),
    NCCL_TEST(a_window_is_deregistered_while_a_kernel_is_stuck, RANKS_ONLY_GPU),
    NCCL_TEST(a_queued_replay_outlives_an_abort, RANKS_ONLY_GPU),
    NCCL_TEST(aborted_communicators_with_graphs_do_not_pile_up, RANKS_ONLY_GPU),
    NCCL_TEST(a_groups_streams_wait_for_each_other, RANKS_ONLY_GPU),
    NCCL_TEST(a_revoke_ends_a_stuck_kernel, RANKS_ONLY_GPU),
    {0},
};
