#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "nccl/member.h"

/* Queues an all-reduce, and gives how it ended: a CPU rank's call knows, and a GPU's state. */
static ncclResult_t outcome_of_a_call(const member_t *m)
{
    ncclResult_t result =
        ncclAllReduce(m->input, m->output, 1, ncclInt32, ncclSum, m->comm, m->stream);
    member_wait(m);
    return result == ncclSuccess ? state_of(m->comm) : result;
}

static void *abort_soon(void *comm)
{
    sleep_us(100000);
    check_nccl(ncclCommAbort(comm));
    return NULL;
}

static void an_abort_ends_another_threads_call(rank_t *rank)
{
    member_t m = member_join(rank);
    if (rank->index == 0) {
        pthread_t thread;
        check(pthread_create(&thread, NULL, abort_soon, m.comm) == 0);
        check(ncclAllReduce(m.input, m.output, 1, ncclInt32, ncclSum, m.comm, NULL) != ncclSuccess);
        check(strstr(ncclGetLastError(NULL), "aborted"));
        pthread_join(thread, NULL);
        check_result(ncclCommCount(m.comm, &(int){0}), ncclInvalidArgument, "aborted");
        m.comm = NULL;
    }
    ranks_meet(rank);
    if (rank->index == 1) {
        /* Rank 0 sent its part, so a call could succeed before the news of the abort arrives. */
        ncclResult_t result = outcome_of_a_call(&m);
        check_result(result == ncclSuccess ? outcome_of_a_call(&m) : result, ncclRemoteError,
                     "rank 0");
    }
    member_close(&m);
}

static void an_abort_or_a_destroy_ends_a_creation(rank_t *rank)
{
    ncclConfig_t config = config_with(0);
    for (int aborts = 0; aborts < 2; aborts++) {
        ncclComm_t comm;
        check_result(ncclCommInitRankConfig(&comm, 2, shared_id(rank), 0, &config), ncclInProgress,
                     "");
        sleep_us(10000);
        check_equal(state_of(comm), ncclInProgress);
        check_nccl(aborts ? ncclCommAbort(comm) : ncclCommDestroy(comm));
    }
}

static void an_abort_fails_the_group_that_is_open(rank_t *rank)
{
    member_t m = member_join(rank);
    check_nccl(ncclGroupStart());
    check_nccl(ncclAllReduce(m.input, m.output, 1, ncclInt32, ncclSum, m.comm, m.stream));
    check_nccl(ncclCommAbort(m.comm));
    check_result(ncclGroupEnd(), ncclInvalidArgument, "aborted");
    m.comm = NULL;
    member_close(&m);
}

static void a_deadline_applies_once_it_is_set(rank_t *rank)
{
    member_t m = member_join(rank);
    if (rank->index == 0) {
        check_result(outcome_of_a_call(&m), ncclRemoteError, "waited 50 ms");
        check_result(ncclCommFinalize(m.comm), ncclRemoteError, "waited 50 ms");
    }
    member_close(&m);
}

/* The context has read the short deadline, which stands in for ccomm's default of a minute. */
static void without_a_setting_there_is_no_deadline(rank_t *rank)
{
    void *keeps_the_context;
    check_nccl(ncclMemAlloc(&keeps_the_context, 1));
    unsetenv("CCOMM_TIMEOUT");
    unsetenv("CCOMM_SETUP_TIMEOUT");
    member_t m = member_open(rank);
    ncclUniqueId id = shared_id(rank);
    sleep_us(rank->index * 100000);
    check_nccl(ncclCommInitRank(&m.comm, 2, id, rank->index));
    ncclComm_t child;
    check_nccl(ncclCommSplit(m.comm, 0, 0, &child, NULL));
    sleep_us(rank->index * 100000);
    check_equal(member_sum(&m, child, 1), 2);
    check_nccl(ncclCommDestroy(child));
    member_close(&m);
    check_nccl(ncclMemFree(keeps_the_context));
}

static void *read_last_error(void *mention)
{
    check(strstr(ncclGetLastError(NULL), mention));
    return NULL;
}

static void survivors_learn_who_was_killed_and_shrink(rank_t *rank)
{
    member_t m = member_join(rank);
    if (rank->index == 0) {
        sleep_us(50000);
        rank_end(rank, RANK_IS_KILLED);
    }
    check_result(outcome_of_a_call(&m), ncclRemoteError, "rank 0");
    check_equal(state_of(m.comm), ncclRemoteError);
    pthread_t thread;
    check(pthread_create(&thread, NULL, read_last_error, "rank 0") == 0);
    pthread_join(thread, NULL);
    check_result(ncclGetVersion(NULL), ncclInvalidArgument, "null");
    check(strstr(ncclGetLastError(m.comm), "rank 0"));
    ranks_meet(rank);

    ncclComm_t child;
    check_nccl(ncclCommShrink(m.comm, (int[]){0}, 1, &child, NULL,
                              rank->index == 1 ? NCCL_SHRINK_ABORT : 0));
    check_equal(state_of(m.comm), ncclSuccess);
    check_nccl(ncclCommFinalize(m.comm));
    check_nccl(ncclCommDestroy(m.comm));
    m.comm = child;
    check_equal(member_sum(&m, child, rank->index), 3);
    member_close(&m);
}

/* Rank 0 aborts and exits, and rank 1 leaves by _exit(), as programs do that are done. */
static void a_rank_that_leaves_is_an_error_only_to_those_that_wait_for_it(rank_t *rank)
{
    member_t m = member_join(rank);
    int me = rank->index;
    check_equal(member_sum(&m, m.comm, 1), 4);
    *m.input = 9;
    if (me < 2)
        check_nccl(ncclSend(m.input, 1, ncclInt32, me + 2, m.comm, m.stream));
    member_wait(&m);
    if (me == 0)
        check_nccl(ncclCommAbort(m.comm));
    if (me < 2)
        rank_end(rank, me == 0 ? RANK_EXITS : RANK_EXITS_AT_ONCE);
    rank_await_end(0);
    rank_await_end(1);
    sleep_us(50000);
    check_nccl(ncclRecv(m.output, 1, ncclInt32, me - 2, m.comm, m.stream));
    member_wait(&m);
    check_equal(*m.output, 9);
    check_equal(state_of(m.comm), ncclSuccess);
    ranks_meet(rank);
    check_result(outcome_of_a_call(&m), ncclRemoteError, "rank");
    member_close(&m);
}

static ncclResult_t outcome_of_a_receive(const member_t *m, int peer)
{
    ncclResult_t result = ncclRecv(m->output, 1, ncclInt32, peer, m->comm, m->stream);
    member_wait(m);
    return result == ncclSuccess ? state_of(m->comm) : result;
}

/* A pipeline whose first stage leaves in an orderly way. No other rank aborts or closes. */
static void a_failure_reaches_ranks_that_wait_only_for_a_survivor(rank_t *rank)
{
    member_t m = member_join(rank);
    if (rank->index == 0) {
        check_nccl(ncclCommAbort(m.comm));
        m.comm = NULL;
    }
    ranks_meet(rank);
    if (rank->index == 1 || rank->index == 2)
        check_result(outcome_of_a_receive(&m, rank->index - 1), ncclRemoteError,
                     rank->index == 1 ? "rank 0" : "rank 1");
    if (rank->index == 3)
        check_nccl(state_of(m.comm));
    ranks_meet(rank);
    if (rank->index != 0) {
        ncclComm_t child;
        check_nccl(ncclCommShrink(m.comm, (int[]){0}, 1, &child, NULL, 0));
        check_equal(member_sum(&m, child, 1), 3);
        check_nccl(ncclCommDestroy(child));
    }
    member_close(&m);
}

/* Rank 0 fails for want of rank 1, and gives up. Ranks 2 and 3 need neither, and then disagree. */
static void ranks_that_need_no_failed_one_go_on(rank_t *rank)
{
    member_t m = member_join(rank);
    if (rank->index == 1)
        rank_end(rank, RANK_EXITS_AT_ONCE);
    if (rank->index == 0) {
        check_result(outcome_of_a_receive(&m, 1), ncclRemoteError, "rank 1");
        sleep_us(600000);
        check_nccl(ncclCommAbort(m.comm));
        m.comm = NULL;
        sleep_us(20000);
    }
    ranks_meet(rank);
    *m.input = 7;
    for (size_t count = 1; rank->index == 2 && count <= 2; count++)
        check_nccl(ncclSend(m.input, count, ncclInt32, 3, m.comm, m.stream));
    if (rank->index == 3) {
        check_nccl(outcome_of_a_receive(&m, 2));
        check_equal(*m.output, 7);
        check_result(outcome_of_a_receive(&m, 2), ncclInvalidUsage, "4 bytes, but rank 2 sent 8");
    }
    member_close(&m);
}

/* Rank 1 is waiting in the registration, which the failed rank 0 refuses. */
static void a_failed_rank_ends_its_peers_registration(rank_t *rank)
{
    member_t m = member_join(rank);
    ncclWindow_t window;
    if (rank->index == 1)
        check_nccl(ncclSend(m.input, 2, ncclInt32, 0, m.comm, m.stream));
    else
        check_result(outcome_of_a_receive(&m, 1), ncclInvalidUsage, "sent 8");
    check(ncclCommWindowRegister(m.comm, m.input, 4096, &window, 0) != ncclSuccess);
    member_close(&m);
}

/* Rank 0 polls the parent, as a watchdog does, for longer than it would wait to give up. */
static void a_failure_does_not_end_a_shrink_that_is_under_way(rank_t *rank)
{
    member_t m = member_open(rank);
    ncclComm_t child = NULL;
    check_result(ncclCommInitRank(&m.comm, 3, shared_id(rank), rank->index), ncclInProgress, "");
    check_equal(settled_state_of(m.comm), ncclSuccess);
    if (rank->index == 0)
        check_result(ncclCommShrink(m.comm, (int[]){2}, 1, &child, NULL, 0), ncclInProgress, "");
    ranks_meet(rank);
    if (rank->index == 2)
        check_result(ncclCommRevoke(m.comm, 0), ncclInProgress, "");
    if (rank->index == 1)
        await(state_of(m.comm) == ncclRemoteError);
    for (int i = 0; i < 14 && rank->index == 0; i++) {
        sleep_us(50000);
        check_equal(state_of(m.comm), ncclInProgress);
    }
    ranks_meet(rank);
    if (rank->index == 1)
        check_result(ncclCommShrink(m.comm, (int[]){2}, 1, &child, NULL, 0), ncclInProgress, "");
    check_equal(settled_state_of(m.comm), ncclSuccess);
    if (child)
        check_equal(member_sum(&m, child, 1), 2);
    check_nccl(ncclCommDestroy(child));
    member_close(&m);
}

/* One thread drives ranks 0 and 1. Rank 0 waits for rank 1, and that for the one that is killed. */
static void a_group_returns_when_one_of_its_ranks_gives_up(rank_t *rank)
{
    member_t m = member_open(rank);
    ncclUniqueId id = shared_id(rank);
    if (rank->index == 1) {
        check_nccl(ncclCommInitRank(&m.comm, 3, id, 2));
        ranks_meet(rank);
        sleep_us(50000);
        rank_end(rank, RANK_IS_KILLED);
    }
    ncclComm_t comms[2];
    check_nccl(ncclGroupStart());
    for (int i = 0; i < 2; i++)
        check_nccl(ncclCommInitRank(&comms[i], 3, id, i));
    check_nccl(ncclGroupEnd());
    check_nccl(ncclGroupStart());
    for (int i = 0; i < 2; i++)
        check_nccl(ncclRecv(m.output + i, 1, ncclInt32, i + 1, comms[i], NULL));
    ranks_meet(rank);
    check_result(ncclGroupEnd(), ncclRemoteError, "rank 2");
    for (int i = 0; i < 2; i++)
        check_nccl(ncclCommDestroy(comms[i]));
    member_close(&m);
}

#if !defined(__SANITIZE_THREAD__) && !defined(__SANITIZE_ADDRESS__)
/* Sanitizers take the threads and memory that such a child inherits for leaks. */
static void a_forked_child_exits_without_closing_anything(rank_t *rank)
{
    member_t m = member_join(rank);
    pid_t child = fork();
    if (child == 0)
        exit(0);
    int status = -1;
    check(waitpid(child, &status, 0) == child && status == 0);
    ranks_meet(rank);
    check_equal(member_sum(&m, m.comm, 1), 2);
    member_close(&m);
}
#endif

const rank_test_t failure_tests[] = {
    NCCL_TEST(an_abort_ends_another_threads_call, RANKS_ONLY_CPU),
    NCCL_TEST(an_abort_or_a_destroy_ends_a_creation, RANKS_FRESH, .ranks = 1),
    NCCL_TEST(an_abort_fails_the_group_that_is_open, 0),
    NCCL_TEST(a_deadline_applies_once_it_is_set, RANKS_FRESH, .environment = "CCOMM_TIMEOUT=50ms"),
    NCCL_TEST(without_a_setting_there_is_no_deadline,
              RANKS_FRESH | RANKS_ONLY_PROCESSES | RANKS_ONLY_CPU,
              .environment = "CCOMM_TIMEOUT=20ms CCOMM_SETUP_TIMEOUT=20ms"),
    NCCL_TEST(survivors_learn_who_was_killed_and_shrink, RANKS_ONLY_PROCESSES, .ranks = 3),
    NCCL_TEST(a_rank_that_leaves_is_an_error_only_to_those_that_wait_for_it, RANKS_ONLY_PROCESSES,
              .ranks = 4),
    NCCL_TEST(a_failure_reaches_ranks_that_wait_only_for_a_survivor, RANKS_ONLY_PROCESSES,
              .ranks = 4),
    NCCL_TEST(ranks_that_need_no_failed_one_go_on, RANKS_ONLY_PROCESSES, .ranks = 4),
    NCCL_TEST(a_failed_rank_ends_its_peers_registration, RANKS_ONLY_CPU),
    NCCL_TEST(a_failure_does_not_end_a_shrink_that_is_under_way, RANKS_ONLY_CPU, .ranks = 3,
              .environment = "NCCL_COMM_BLOCKING=0"),
    NCCL_TEST(a_group_returns_when_one_of_its_ranks_gives_up,
              RANKS_ONLY_PROCESSES | RANKS_ONLY_CPU),
#if !defined(__SANITIZE_THREAD__) && !defined(__SANITIZE_ADDRESS__)
    NCCL_TEST(a_forked_child_exits_without_closing_anything, RANKS_ONLY_PROCESSES | RANKS_ONLY_CPU),
#endif
    {0},
};
