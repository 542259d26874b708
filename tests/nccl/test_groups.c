#include "nccl/member.h"

static void only_the_outermost_end_launches(rank_t *rank)
{
    member_t m = member_join(rank);
    check_nccl(ncclGroupStart());
    check_nccl(ncclGroupStart());
    check_nccl(ncclAllReduce(m.input, m.output, 1, ncclInt32, ncclSum, m.comm, m.stream));
    check_nccl(ncclGroupEnd());
    member_wait(&m);
    *m.input = 21;
    check_nccl(ncclGroupEnd());
    member_wait(&m);
    check_equal(*m.output, 42);
    check_result(ncclGroupEnd(), ncclInvalidUsage, "in no group");
    check_equal(member_sum(&m, m.comm, 1), 2);
    member_close(&m);
}

/* Every rank sends first, more than any buffer holds, and in more pieces than one launch takes. */
static void sends_and_receives_progress_together(rank_t *rank)
{
    const int pieces = 128;
    const int words = MEMBER_WORDS / pieces;
    member_t m = member_join(rank);
    int previous = (rank->index + rank->size - 1) % rank->size;
    for (int i = 0; i < MEMBER_WORDS; i++)
        m.input[i] = i * 4 + rank->index;
    check_nccl(ncclGroupStart());
    check_nccl(ncclSend(NULL, 0, ncclInt32, rank->peer, m.comm, m.stream));
    for (int i = 0; i < pieces; i++)
        check_nccl(ncclSend(m.input + i * words, words, ncclInt32, rank->peer, m.comm,
                            m.streams[i % MEMBER_STREAMS]));
    check_nccl(ncclRecv(NULL, 0, ncclInt32, previous, m.comm, m.stream));
    for (int i = 0; i < pieces; i++)
        check_nccl(ncclRecv(m.output + i * words, words, ncclInt32, previous, m.comm, m.stream));
    check_nccl(ncclGroupEnd());
    member_wait(&m);
    for (int i = 0; i < MEMBER_WORDS; i++)
        check_equal(m.output[i], i * 4 + previous);
    member_close(&m);
}

static void an_error_drops_the_whole_group(rank_t *rank)
{
    member_t m = member_join(rank);
    *m.input = 7;
    ncclComm_t child;
    check_nccl(ncclGroupStart());
    check_nccl(ncclAllReduce(m.input, m.output, 1, ncclInt32, ncclSum, m.comm, m.stream));
    check_nccl(ncclCommSplit(m.comm, 0, 0, &child, NULL));
    check_result(ncclBcast(m.input, 1, ncclInt32, 9, m.comm, m.stream), ncclInvalidArgument,
                 "ncclBcast: broadcast: the root is 9");
    check_nccl(ncclSend(m.input, 1, ncclInt32, rank->peer, m.comm, m.stream));
    check_result(ncclGroupEnd(), ncclInvalidArgument, "ncclGroupEnd: broadcast: the root is 9");
    member_wait(&m);
    check_equal(*m.output, 0);
    check(!child);
    check_equal(member_sum(&m, m.comm, 1), 2);
    member_close(&m);
}

/* Only the whole group shows these mistakes. The dropped all-reduces leave no result. */
static void an_unmatched_send_to_oneself_drops_the_whole_group(rank_t *rank)
{
    member_t m = member_join(rank);
    *m.input = 1;
    for (size_t received = 0; received < 2; received++) {
        check_nccl(ncclGroupStart());
        check_nccl(ncclAllReduce(m.input, m.output, 1, ncclInt32, ncclSum, m.comm, m.stream));
        check_nccl(ncclSend(m.input, 2, ncclInt32, rank->index, m.comm, m.stream));
        if (received != 0)
            check_nccl(ncclRecv(m.output, received, ncclInt32, rank->index, m.comm, m.stream));
        check_result(ncclGroupEnd(), ncclInvalidUsage, "to itself");
    }
    member_wait(&m);
    check_equal(*m.output, 0);
    m.input[1] = 8;
    check_nccl(ncclGroupStart());
    check_nccl(ncclRecv(m.output + 1, 1, ncclInt32, rank->index, m.comm, m.stream));
    check_nccl(ncclSend(m.input + 1, 4, ncclInt8, rank->index, m.comm, m.stream));
    check_nccl(ncclGroupEnd());
    check_equal(member_sum(&m, m.comm, 1), 2);
    check_equal(m.output[1], 8);
    member_close(&m);
}

/* The first communicator is healthy, and its peer calls nothing, so a launch would hang. */
static void a_failed_communicator_drops_the_whole_group(rank_t *rank)
{
    member_t m = member_join(rank);
    ncclComm_t copy;
    check_nccl(ncclCommSplit(m.comm, 0, 0, &copy, NULL));
    ranks_meet(rank);
    if (rank->index == 0) {
        check_nccl(ncclGroupStart());
        check_nccl(ncclRecv(m.output, 1, ncclInt32, 1, m.comm, m.stream));
        check_nccl(ncclRecv(m.output, 1, ncclInt32, 1, copy, m.stream));
    }
    ranks_meet(rank);
    if (rank->index == 1)
        check_nccl(ncclCommRevoke(copy, 0));
    ranks_meet(rank);
    if (rank->index == 0) {
        sleep_us(200000); /* To poll for the notice would be to tell the library. */
        check_result(ncclGroupEnd(), ncclRemoteError, "rank 1");
    }
    check_equal(member_sum(&m, m.comm, 1), 2);
    check_nccl(ncclCommDestroy(copy));
    member_close(&m);
}

static void one_thread_drives_several_ranks(rank_t *rank)
{
    /* On a GPU, more than a stream holds. */
    const int calls = rank->on_gpu ? 3000 : 100;
    member_t m = member_open(rank);
    ncclUniqueId id = shared_id(rank);
    ncclComm_t comms[MEMBER_STREAMS], children[MEMBER_STREAMS];
    check_nccl(ncclGroupStart());
    for (int i = 0; i < MEMBER_STREAMS; i++)
        check_nccl(ncclCommInitRank(&comms[i], MEMBER_STREAMS, id, i));
    check_equal(state_of(comms[0]), ncclInProgress);
    check_nccl(ncclGroupEnd());

    check_nccl(ncclGroupStart());
    for (int i = 0; i < MEMBER_STREAMS; i++)
        check_nccl(ncclCommSplit(comms[i], 0, -i, &children[i], NULL));
    check_nccl(ncclGroupEnd());
    check_place(children[0], MEMBER_STREAMS - 1, MEMBER_STREAMS);

    for (int i = 0; i < MEMBER_STREAMS * calls; i++)
        m.input[i] = i;
    check_nccl(ncclGroupStart());
    for (int i = 0; i < MEMBER_STREAMS * calls; i++)
        check_nccl(ncclAllReduce(m.input + i, m.output + i, 1, ncclInt32, ncclSum,
                                 children[i / calls], m.streams[i / calls]));
    for (int i = 0; i < MEMBER_STREAMS; i++) {
        check_nccl(ncclCommDestroy(children[i]));
        check_nccl(ncclCommFinalize(comms[i]));
    }
    check_nccl(ncclGroupEnd());
    for (int i = 0; i < MEMBER_STREAMS * calls; i++)
        check_equal(m.output[i], 3 * (i % calls + calls));
    for (int i = 0; i < MEMBER_STREAMS; i++)
        check_nccl(ncclCommDestroy(comms[i]));
    member_close(&m);
}

static float simulate(const member_t *m, size_t count)
{
    ncclSimInfo_t info = {sizeof info, 0x74685283, NCCL_VERSION_CODE, -1};
    check_nccl(ncclGroupStart());
    check_nccl(ncclAllReduce(m->input, m->output, count, ncclInt32, ncclSum, m->comm, m->stream));
    check_nccl(ncclGroupSimulateEnd(&info));
    return info.estimatedTime;
}

/* Only one rank simulates, so a launch would hang. */
static void a_simulation_estimates_and_launches_nothing(rank_t *rank)
{
    member_t m = member_join(rank);
    if (rank->index == 0) {
        check(simulate(&m, 1) > 0);
        check(simulate(&m, MEMBER_WORDS) > 2 * simulate(&m, 1));
        check_nccl(ncclGroupStart());
        check_nccl(ncclBcast(m.input, 1, ncclInt32, 0, m.comm, m.stream));
        check_result(ncclGroupSimulateEnd(&(ncclSimInfo_t){0}), ncclInvalidArgument, "INITIALIZER");
    }
    check_equal(member_sum(&m, m.comm, 1), 2);
    member_close(&m);
}

/* Rank 1 makes separate calls, in both orders. The message is more than a pipe holds. */
static void a_groups_send_and_collective_progress_independently(rank_t *rank)
{
    member_t m = member_join(rank);
    for (int turn = 0; turn < 2; turn++) {
        m.input[0] = m.input[MEMBER_WORDS - 1] = turn + 1;
        if (rank->index == 0) {
            check_nccl(ncclGroupStart());
            check_nccl(ncclSend(m.input + 1, MEMBER_WORDS - 1, ncclInt32, 1, m.comm, m.stream));
        }
        for (int step = 0; step < 2; step++)
            if (step == turn)
                check_nccl(
                    ncclAllReduce(m.input, m.output, 1, ncclInt32, ncclSum, m.comm, m.stream));
            else if (rank->index == 1)
                check_nccl(
                    ncclRecv(m.output + 1, MEMBER_WORDS - 1, ncclInt32, 0, m.comm, m.stream));
        if (rank->index == 0)
            check_nccl(ncclGroupEnd());
        member_wait(&m);
        check_equal(m.output[0], 2 * (turn + 1));
        check_equal(m.output[MEMBER_WORDS - 1], rank->index * (turn + 1));
    }
    member_close(&m);
}

/* nccl-tests does this, and does not check the result. */
static void an_exchange_in_place_runs(rank_t *rank)
{
    member_t m = member_join(rank);
    check_nccl(ncclGroupStart());
    check_nccl(ncclSend(m.input, 1000, ncclInt32, rank->peer, m.comm, m.stream));
    check_nccl(ncclRecv(m.input, 1000, ncclInt32, rank->peer, m.comm, m.stream));
    check_nccl(ncclGroupEnd());
    check_equal(member_sum(&m, m.comm, 1), 2);
    member_close(&m);
}

/* Rank 0 is refused: for an argument that only the layer reads, and then with its whole group. */
static void the_peer_of_a_refused_call_or_group_fails(rank_t *rank)
{
    for (int is_grouped = 0; is_grouped < 2; is_grouped++) {
        member_t m = member_join(rank);
        if (rank->index == 0) {
            check_nccl(ncclGroupStart());
            if (is_grouped)
                check_nccl(ncclSend(m.input, 1, ncclInt32, 1, m.comm, m.stream));
            check_result(
                ncclAllReduce(m.input, m.output, 1, ncclNumTypes, ncclSum, m.comm, m.stream),
                ncclInvalidArgument, "ncclDataType_t");
            check_result(ncclGroupEnd(), ncclInvalidArgument, "ncclDataType_t");
        } else {
            ncclResult_t result = is_grouped ? ncclRecv(m.output, 1, ncclInt32, 0, m.comm, m.stream)
                                             : ncclAllReduce(m.input, m.output, 1, ncclInt32,
                                                             ncclSum, m.comm, m.stream);
            member_wait(&m);
            check_result(result == ncclSuccess ? state_of(m.comm) : result, ncclInvalidUsage,
                         "refused");
        }
        member_close(&m);
    }
}

static ncclResult_t pass_along(const member_t *m, int next)
{
    int previous = (m->rank->index + m->rank->size - 1) % m->rank->size;
    check_nccl(ncclGroupStart());
    ncclSend(m->input, 1, ncclInt32, next, m->comm,
             m->stream); /* The group's end repeats an error. */
    ncclRecv(m->output, 1, ncclInt32, previous, m->comm, m->stream);
    ncclResult_t result = ncclGroupEnd();
    member_wait(m);
    return result == ncclSuccess ? state_of(m->comm) : result;
}

/* First every rank names a wrong peer, which does no harm, and then only the last one does. */
static void a_wrong_peer_fails_others_only_if_they_named_a_right_one(rank_t *rank)
{
    member_t m = member_join(rank);
    *m.input = 5;
    check_result(pass_along(&m, rank->size), ncclInvalidArgument, "the peer is");
    check_nccl(pass_along(&m, (rank->index + 1) % rank->size));
    check_equal(*m.output, 5);
    ranks_meet(rank);
    ncclResult_t result = pass_along(&m, rank->index + 1);
    if (rank->index == 0)
        check_result(result, ncclInvalidUsage, "refused");
    member_close(&m);
}

static void a_gather_of_unlike_types_fails(rank_t *rank)
{
    member_t m = member_join(rank);
    ncclResult_t result = ncclAllGather(m.input, m.output, 1, rank->index ? ncclFloat32 : ncclInt32,
                                        m.comm, m.stream);
    member_wait(&m);
    check_result(result == ncclSuccess ? state_of(m.comm) : result, ncclInvalidUsage,
                 "an all-gather of 4 bytes (fp32)");
    member_close(&m);
}

const rank_test_t group_tests[] = {
    NCCL_TEST(a_groups_send_and_collective_progress_independently, 0,
              .environment = "CCOMM_COLL_SCRATCH=8M"),
    NCCL_TEST(an_exchange_in_place_runs, 0),
    NCCL_TEST(the_peer_of_a_refused_call_or_group_fails, 0),
    NCCL_TEST(a_wrong_peer_fails_others_only_if_they_named_a_right_one, 0, .ranks = 3),
    NCCL_TEST(a_gather_of_unlike_types_fails, 0),
    NCCL_TEST(only_the_outermost_end_launches, 0),
    NCCL_TEST(sends_and_receives_progress_together, 0, .ranks = 3,
              .environment = "CCOMM_COLL_SCRATCH=8M"),
    NCCL_TEST(an_error_drops_the_whole_group, 0),
    NCCL_TEST(an_unmatched_send_to_oneself_drops_the_whole_group, 0),
    NCCL_TEST(a_failed_communicator_drops_the_whole_group, RANKS_ONLY_CPU),
    NCCL_TEST(one_thread_drives_several_ranks, 0, .ranks = 1),
    NCCL_TEST(a_simulation_estimates_and_launches_nothing, 0),
    {0},
};
