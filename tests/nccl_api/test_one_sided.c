/* Puts, signals and waits, and the pointers into windows. */
#include <stdlib.h>
#include <string.h>

#include "nccl_api/suites.h"

enum {
    WORDS = 4096,
    BYTES = WORDS * sizeof(int32_t),
};

/* Between a window and the host, in either direction. */
static void copy(const member_t *m, void *to, const void *from, size_t bytes)
{
#if TESTS_HAVE_CUDA
    if (m->rank->on_gpu)
        check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, m->stream));
#endif
    if (!m->rank->on_gpu)
        memcpy(to, from, bytes);
    member_wait(m);
}

static int32_t *new_window(const member_t *m, ncclWindow_t *window)
{
    void *buffer;
    check_nccl(ncclMemAlloc(&buffer, BYTES));
    check_nccl(ncclCommWindowRegister(m->comm, buffer, BYTES, window,
                                      NCCL_WIN_COLL_SYMMETRIC | NCCL_WIN_STRICT_ORDERING));
    return buffer;
}

static void wait_for(const member_t *m, int peer, int count, int signal, int context)
{
    ncclWaitSignalDesc_t wanted = {count, peer, signal, context};
    check_nccl(ncclWaitSignal(1, &wanted, m->comm, m->stream));
    member_wait(m);
}

static int previous_of(const rank_t *rank)
{
    return (rank->index + rank->size - 1) % rank->size;
}

static void signals_need_no_window_and_are_counted_for_each_index(rank_t *rank)
{
    member_t m = member_open(rank);
    cc_nccl_whole_config_t config = {config_with(1), .numRmaCtx = 2, .numRmaSig = 2};
    config.head.size = sizeof config;
    check_nccl(
        ncclCommInitRankConfig(&m.comm, rank->size, shared_id(rank), rank->index, &config.head));
    for (int i = 0; i < 3; i++)
        check_nccl(ncclSignal(rank->peer, 1, 0, 0, m.comm, m.stream));
    check_result(ncclSignal(rank->peer, 2, 0, 0, m.comm, m.stream), ncclInvalidArgument,
                 "numRmaSig");
    ncclWaitSignalDesc_t mistaken[] = {{3, previous_of(rank), 1, 0}, {1, rank->size, 0, 0}};
    check_result(ncclWaitSignal(2, mistaken, m.comm, m.stream), ncclInvalidArgument, "the peer is");
    wait_for(&m, previous_of(rank), 3, 1, 0);

    /* Signals on other indices must not end this wait, which would then come too early. */
    check_nccl(ncclSignal(rank->peer, 1, 0, 0, m.comm, m.stream));
    check_nccl(ncclSignal(rank->peer, 0, 0, 0, m.comm, m.stream));
    member_wait(&m);
    ranks_meet(rank);
    double sent_at = 0;
    if (rank->index == 0) {
        sleep_us(20000);
        sent_at = seconds_now();
        check_nccl(ncclSignal(1, 0, 1, 0, m.comm, m.stream));
    } else if (rank->index == 1) {
        wait_for(&m, 0, 1, 0, 1);
    }
    double finished_at = seconds_now();
    ranks_broadcast(rank, 0, &sent_at, sizeof sent_at);
    check(rank->index != 1 || finished_at >= sent_at);
    member_close(&m);
}

static void a_put_has_landed_when_its_signal_is_taken(rank_t *rank)
{
    member_t m = member_join(rank);
    ncclWindow_t windows[2];
    int32_t *source = new_window(&m, &windows[0]);
    int32_t *target = new_window(&m, &windows[1]);
    int previous = previous_of(rank);
    for (int round = 1; round <= 4; round++) {
        for (int i = 0; i < WORDS; i++)
            m.input[i] = round * 100000 + rank->index * WORDS + i;
        copy(&m, source, m.input, BYTES);
        ranks_meet(rank);
        bool is_grouped = round % 2 == 0;
        ncclWaitSignalDesc_t wait = {1, previous, 0, 0};
        if (is_grouped) {
            check_nccl(ncclGroupStart());
            check_nccl(ncclWaitSignal(1, &wait, m.comm, m.stream));
        }
        check_nccl(ncclPutSignal(source + 1, WORDS - 3, ncclInt32, rank->peer, windows[1],
                                 2 * sizeof *target, 0, 0, 0, m.comm, m.stream));
        check_nccl(is_grouped ? ncclGroupEnd() : ncclWaitSignal(1, &wait, m.comm, m.stream));
        copy(&m, m.output, target, BYTES);
        check(m.output[1] == 0 && m.output[WORDS - 1] == 0);
        for (int i = 2; i < WORDS - 1; i++)
            check_equal(m.output[i], round * 100000 + previous * WORDS + i - 1);
    }
    check_nccl(ncclCommWindowDeregister(m.comm, windows[0]));
    member_close(&m);
    check_nccl(ncclMemFree(source));
    check_nccl(ncclMemFree(target));
}

static void a_put_lands_on_another_node(rank_t *rank)
{
    a_put_has_landed_when_its_signal_is_taken(rank);
}

static void a_put_in_gpu_memory_lands_over_tcp_with_a_proxy_process(rank_t *rank)
{
    a_put_has_landed_when_its_signal_is_taken(rank);
}

static void a_put_in_gpu_memory_is_refused_over_tcp(rank_t *rank)
{
    member_t m = member_join(rank);
    ncclWindow_t window;
    int32_t *buffer = new_window(&m, &window);
    check_result(
        ncclPutSignal(buffer, 1, ncclInt32, rank->peer, window, 4, 0, 0, 0, m.comm, m.stream),
        ncclInvalidUsage, "RDMA*CCOMM_PROXY=process");
    check_nccl(ncclSignal(rank->peer, 0, 0, 0, m.comm, m.stream));
    wait_for(&m, rank->peer, 1, 0, 0);
    member_close(&m);
    check_nccl(ncclMemFree(buffer));
}

static void a_put_in_gpu_memory_is_refused_if_the_peer_has_no_proxy_process(rank_t *rank)
{
    setenv("CCOMM_PROXY", rank->index == 0 ? "process" : "thread", 1);
    a_put_in_gpu_memory_is_refused_over_tcp(rank);
}

static void a_put_outside_a_window_is_refused(rank_t *rank)
{
    member_t m = member_join(rank);
    ncclWindow_t window;
    int32_t *buffer = new_window(&m, &window);
#define PUT(source, count, offset) \
    ncclPutSignal(source, count, ncclInt32, rank->peer, window, offset, 0, 0, 0, m.comm, m.stream)
    check_result(PUT(buffer, WORDS, 1), ncclInvalidArgument, "pass the end");
    check_result(PUT(buffer, 1, SIZE_MAX), ncclInvalidArgument, "pass the end");
    check_result(PUT(buffer + 1, WORDS, 0), ncclInvalidArgument, "one window");
    check_result(PUT(buffer, SIZE_MAX / 4 + 2, 0), ncclInvalidArgument, "one window");
    check_result(PUT(m.input, 1, 0), ncclInvalidArgument, "one window");
    check_nccl(PUT(buffer, 0, BYTES));
    wait_for(&m, previous_of(rank), 1, 0, 0);
    ranks_meet(rank);
    check_nccl(ncclCommWindowDeregister(m.comm, window));
    check_equal(member_sum(&m, m.comm, 1), 2);
    check_result(PUT(buffer, 0, 0), ncclInvalidArgument, "not registered");
    member_close(&m);
    check_nccl(ncclMemFree(buffer));
}

static void pointers_reach_the_windows_of_this_node_alone(rank_t *rank)
{
    member_t m = member_join(rank);
    ncclWindow_t window;
    int32_t *buffer = new_window(&m, &window);
    void *address;
    void *same;
    check_nccl(ncclWinGetUserPtr(m.comm, window, &address));
    check(address == buffer);
    check_nccl(ncclGetPeerDevicePointer(window, 4, rank->index, &address));
    check(address == buffer + 1);
    check_nccl(ncclGetPeerDevicePointer(window, 0, rank->index ^ 2, &address));
    check(!address);
    check_nccl(ncclGetLsaMultimemDevicePointer(window, 0, &address));
    check(!address);
    check_result(ncclGetPeerDevicePointer(window, BYTES, 0, &address), ncclInvalidArgument, "end");
    check_result(ncclGetLsaDevicePointer(window, 0, 2, &address), ncclInvalidArgument, "0 to 1");

    int neighbour = rank->index ^ 1;
    check_nccl(ncclGetPeerDevicePointer(window, 8, neighbour, &address));
    check_nccl(ncclGetLsaDevicePointer(window, 8, neighbour % 2, &same));
    check(address && address == same);
    *m.input = 100 + rank->index;
    copy(&m, address, m.input, sizeof *buffer);
    ranks_meet(rank);
    copy(&m, m.output, buffer + 2, sizeof *buffer);
    check_equal(*m.output, 100 + neighbour);
    member_close(&m);
    check_result(ncclGetPeerDevicePointer(window, 0, 0, &address), ncclInvalidArgument,
                 "not registered");
    check_nccl(ncclMemFree(buffer));
}

static void a_window_that_peers_cannot_map_refuses_only_puts(rank_t *rank)
{
    member_t m = member_join(rank);
    ncclWindow_t window;
    check_nccl(ncclCommWindowRegister(m.comm, m.output, BYTES, &window, 0));
    check_result(
        ncclPutSignal(m.output, 1, ncclInt32, rank->peer, window, 0, 0, 0, 0, m.comm, NULL),
        ncclInvalidUsage, "ncclMemAlloc");
    check_equal(member_sum(&m, m.comm, 1), 2);
    member_close(&m);
}

static void one_group_drives_the_first_calls_of_several_ranks(rank_t *rank)
{
    (void)rank;
    ncclComm_t comms[2];
    check_nccl(ncclCommInitAll(comms, 2, (int[]){0, 0}));
    check_nccl(ncclGroupStart());
    check_nccl(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){1, 1, 0, 0}, comms[0], NULL));
    check_nccl(ncclSignal(0, 0, 0, 0, comms[1], NULL));
    check_nccl(ncclGroupEnd());
    for (int i = 0; i < 2; i++)
        check_nccl(ncclCommDestroy(comms[i]));
}

static void a_wait_for_a_dead_rank_fails(rank_t *rank)
{
    member_t m = member_join(rank);
    check_nccl(ncclSignal(rank->peer, 0, 0, 0, m.comm, m.stream));
    wait_for(&m, rank->peer, 1, 0, 0);
    ranks_meet(rank);
    if (rank->index == 1)
        rank_end(rank, RANK_IS_KILLED);
    check_result(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){1, 1, 0, 0}, m.comm, NULL),
                 ncclRemoteError, "rank 1");
    member_close(&m);
}

const rank_test_t one_sided_tests[] = {
    NCCL_TEST(signals_need_no_window_and_are_counted_for_each_index, 0, .ranks = 3),
    NCCL_TEST(one_group_drives_the_first_calls_of_several_ranks, RANKS_ONLY_CPU, .ranks = 1),
    NCCL_TEST(a_wait_for_a_dead_rank_fails, RANKS_ONLY_CPU | RANKS_ONLY_PROCESSES),
    {0},
};

const rank_test_t window_tests[] = {
    NCCL_TEST(a_put_has_landed_when_its_signal_is_taken, 0, .ranks = 3),
    NCCL_TEST(a_put_lands_on_another_node, RANKS_FRESH | RANKS_ONLY_CPU,
              .environment = "CCOMM_RANKS_PER_NODE=1"),
    NCCL_TEST(a_put_in_gpu_memory_is_refused_over_tcp, RANKS_FRESH | RANKS_ONLY_GPU,
              .environment = "CCOMM_RANKS_PER_NODE=1"),
    NCCL_TEST(a_put_in_gpu_memory_lands_over_tcp_with_a_proxy_process, RANKS_FRESH | RANKS_ONLY_GPU,
              .environment = "CCOMM_RANKS_PER_NODE=1 CCOMM_PROXY=process"),
    NCCL_TEST(a_put_in_gpu_memory_is_refused_if_the_peer_has_no_proxy_process,
              RANKS_FRESH | RANKS_ONLY_GPU | RANKS_ONLY_PROCESSES,
              .environment = "CCOMM_RANKS_PER_NODE=1"),
    NCCL_TEST(a_put_outside_a_window_is_refused, 0),
    NCCL_TEST(pointers_reach_the_windows_of_this_node_alone, RANKS_FRESH, .ranks = 4,
              .environment = "CCOMM_RANKS_PER_NODE=2"),
    NCCL_TEST(a_window_that_peers_cannot_map_refuses_only_puts,
              RANKS_ONLY_CPU | RANKS_ONLY_PROCESSES),
    {0},
};
