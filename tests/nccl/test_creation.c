#include "nccl/member.h"
#include "support/holdings.h"

static void init_all_makes_every_rank(rank_t *rank)
{
    member_t m = member_open(rank);
    ncclComm_t comms[2];
    check_result(ncclCommInitAll(comms, 2, (int[]){0, -1}), ncclInvalidArgument, "index -1");
    check(!comms[0] && !comms[1]);
    check_nccl(ncclCommInitAll(comms, 2, rank->on_gpu ? (int[]){0, 0} : NULL));
    *m.input = 5;
    check_nccl(ncclGroupStart());
    check_nccl(ncclRecv(m.output, 1, ncclInt32, 1, comms[0], m.streams[0]));
    check_nccl(ncclSend(m.input, 1, ncclInt32, 0, comms[1], m.streams[1]));
    check_nccl(ncclGroupEnd());
    member_wait(&m);
    check_equal(*m.output, 5);
    for (int i = 0; i < 2; i++) {
        int device = -1;
        check_nccl(ncclCommCuDevice(comms[i], &device));
        check_equal(device, rank->on_gpu ? 0 : i);
        check_place(comms[i], i, 2);
        check_nccl(ncclCommDestroy(comms[i]));
        check_result(ncclCommDestroy(comms[i]), ncclInvalidArgument, "was destroyed");
    }
    member_close(&m);
}

static void a_non_blocking_rank_forms_without_being_polled(rank_t *rank)
{
    member_t m = member_open(rank);
    ncclUniqueId id = shared_id(rank);
    ncclConfig_t config = config_with(0);
    if (rank->index == 0) {
        check_result(ncclCommInitRankConfig(&m.comm, 2, id, 0, &config), ncclInProgress, "");
        check_equal(state_of(m.comm), ncclInProgress);
        check_result(ncclBcast(m.input, 1, ncclInt8, 0, m.comm, m.stream), ncclInvalidArgument,
                     "in progress");
    }
    ranks_meet(rank);
    if (rank->index == 1)
        check_nccl(ncclCommInitRank(&m.comm, 2, id, 1));
    ranks_meet(rank);
    check_equal(settled_state_of(m.comm), ncclSuccess);
    check_equal(member_sum(&m, m.comm, 2), 4);

    check_result(ncclCommFinalize(m.comm), rank->index == 0 ? ncclInProgress : ncclSuccess, "");
    check_equal(settled_state_of(m.comm), ncclSuccess);
    check_result(ncclCommFinalize(m.comm), ncclInvalidArgument, "finalized");
    check_result(ncclBcast(m.input, 1, ncclInt8, 0, m.comm, m.stream), ncclInvalidArgument,
                 "finalized");
    member_close(&m);
}

static void join_scalably(member_t *m)
{
    rank_t *rank = m->rank;
    ncclUniqueId ids[2] = {{{0}}};
    check_nccl(ncclGetUniqueId(&ids[rank->index]));
    for (int i = 0; i < 2; i++)
        ranks_broadcast(rank, i, &ids[i], sizeof *ids);
    ncclConfig_t config = config_with(1);
    config.maxCTAs = 1000;
    check_nccl(ncclCommInitRankScalable(&m->comm, 2, rank->index, 2, ids, &config));
    check_equal(member_sum(m, m->comm, 3), 6);
    ranks_meet(rank);
}

static void scalable_creation_and_every_end_leave_nothing_open(rank_t *rank)
{
    member_t m = member_open(rank);
    join_scalably(&m);
    check_nccl(ncclCommDestroy(m.comm));
    ranks_meet(rank);
    int descriptors = count_descriptors();
    int threads = count_threads();
    for (int round = 0; round < 6; round++) {
        ranks_meet(rank);
        join_scalably(&m);
        check_nccl(round % 2 ? ncclCommDestroy(m.comm) : ncclCommAbort(m.comm));
    }
    m.comm = NULL;
    await(count_descriptors() <= descriptors && count_threads() <= threads);
    member_close(&m);
}

static void a_bad_creation_is_named_and_gives_no_handle(rank_t *rank)
{
    const ncclResult_t bad = ncclInvalidArgument;
    ncclUniqueId id = shared_id(rank);
    ncclComm_t comm = (ncclComm_t)&id;
    check_result(ncclCommInitRank(&comm, 1, id, 1), bad, "rank 1 of 1");
    check(!comm);
    check_result(ncclCommInitRank(NULL, 1, id, 0), bad, "null");
    check_result(ncclCommInitRank(&comm, 1, (ncclUniqueId){{0}}, 0), bad, "id");
    check(!comm);
    check_result(ncclCommInitRankConfig(&comm, 1, id, 0, &(ncclConfig_t){0}), bad, "INITIALIZER");
    ncclConfig_t config = config_with(2);
    check_result(ncclCommInitRankConfig(&comm, 1, id, 0, &config), bad, "`blocking` is 2");
    config = config_with(1);
    config.maxCTAs = 0;
    check_result(ncclCommInitRankConfig(&comm, 1, id, 0, &config), bad, "`maxCTAs` is 0");
    check_result(ncclCommInitRankScalable(&comm, 1, 0, 0, &id, NULL), bad, "0 ids");

    /* NCCL 2.14's config ends before that field. */
    config.size = 24;
    check_nccl(ncclCommInitRankConfig(&comm, 1, id, 0, &config));
    ncclComm_t child;
    check_result(ncclCommSplit(comm, -2, 0, &child, NULL), bad, "the color is -2");
    check_result(ncclCommShrink(comm, (int[]){0}, 1, &child, NULL, NCCL_SHRINK_ABORT), bad,
                 "excludes rank 0");
    check_result(ncclCommShrink(comm, NULL, 1, &child, NULL, 0), bad, "give a list");
    check_result(ncclCommShrink(comm, NULL, 0, &child, NULL, 2), bad, "flags");
    check_result(ncclCommRevoke(comm, 1), bad, "flags");
    check_nccl(ncclCommFinalize(comm));
    check_nccl(ncclCommDestroy(comm));
    check_nccl(ncclCommDestroy(NULL));
    check_nccl(ncclCommAbort(NULL));
}

static void ranks_that_disagree_all_get_an_error(rank_t *rank)
{
    ncclUniqueId id = shared_id(rank);
    ncclConfig_t config = config_with(0);
    ncclComm_t comm;
    if (rank->index == 0) {
        check_result(ncclCommInitRank(&comm, 2, id, 0), ncclInvalidUsage, "rank");
        check(!comm);
        return;
    }
    check_result(ncclCommInitRankConfig(&comm, 3, id, 1, &config), ncclInProgress, "");
    check_result(settled_state_of(comm), ncclInvalidUsage, "rank");
    check_result(ncclCommCount(comm, &(int){0}), ncclInvalidUsage, "rank");
    check_nccl(ncclCommDestroy(comm));
}

/* Ranks 0 and 2 swap places, 1 is alone, and 3 joins nothing. */
static void check_split(member_t *m, ncclResult_t at_first)
{
    int me = m->rank->index;
    ncclComm_t child = m->comm;
    check_result(ncclCommSplit(m->comm, me == 3 ? NCCL_SPLIT_NOCOLOR : me % 2, -me, &child, NULL),
                 at_first, "");
    check_equal(settled_state_of(m->comm), ncclSuccess);
    check_equal(child == NULL, me == 3);
    ranks_meet(m->rank);
    if (child) {
        check_place(child, me == 0, me == 1 ? 1 : 2);
        check_equal(member_sum(m, child, 1 << me), me == 1 ? 2 : 5);
        check_result(ncclCommFinalize(child), at_first, "");
    }
    check_nccl(ncclCommDestroy(child));
}

static void a_split_follows_colors_and_keys(rank_t *rank)
{
    member_t m = member_join(rank);
    check_split(&m, ncclSuccess);
    check_equal(member_sum(&m, m.comm, 1), 4);
    member_close(&m);
}

static void a_non_blocking_parent_is_in_progress_until_its_child_has_formed(rank_t *rank)
{
    member_t m = member_open(rank);
    check_result(ncclCommInitRank(&m.comm, 4, shared_id(rank), rank->index), ncclInProgress, "");
    check_equal(settled_state_of(m.comm), ncclSuccess);
    check_split(&m, ncclInProgress);
    member_close(&m);
}

static void a_revoked_communicator_can_still_be_split(rank_t *rank)
{
    member_t m = member_join(rank);
    check_nccl(ncclCommRevoke(m.comm, 0));
    check_equal(state_of(m.comm), ncclSuccess);
    check_result(ncclBcast(m.input, 1, ncclInt8, 0, m.comm, m.stream), ncclInvalidUsage, "revoked");
    check_result(ncclCommFinalize(m.comm), ncclInvalidUsage, "revoked");
    check_split(&m, ncclSuccess);
    check_split(&m, ncclSuccess);
    member_close(&m);
}

static void a_plain_shrink_leaves_the_parent_working(rank_t *rank)
{
    member_t m = member_join(rank);
    ncclComm_t child = NULL;
    if (rank->index != 0) {
        check_nccl(ncclCommShrink(m.comm, (int[]){0}, 1, &child, NULL, 0));
        check_place(child, rank->index - 1, 2);
        check_equal(member_sum(&m, child, rank->index), 3);
    }
    ranks_meet(rank);
    check_equal(member_sum(&m, m.comm, 1), 3);
    check_nccl(ncclCommDestroy(child));
    member_close(&m);
}

const rank_test_t creation_tests[] = {
    NCCL_TEST(init_all_makes_every_rank, 0, .ranks = 1),
    NCCL_TEST(a_non_blocking_rank_forms_without_being_polled, 0),
    NCCL_TEST(scalable_creation_and_every_end_leave_nothing_open, RANKS_ONLY_PROCESSES),
    NCCL_TEST(a_bad_creation_is_named_and_gives_no_handle, 0, .ranks = 1),
    NCCL_TEST(ranks_that_disagree_all_get_an_error, 0),
    NCCL_TEST(a_split_follows_colors_and_keys, 0, .ranks = 4),
    NCCL_TEST(a_non_blocking_parent_is_in_progress_until_its_child_has_formed, 0, .ranks = 4,
              .environment = "NCCL_COMM_BLOCKING=0"),
    NCCL_TEST(a_revoked_communicator_can_still_be_split, 0, .ranks = 4),
    NCCL_TEST(a_plain_shrink_leaves_the_parent_working, 0, .ranks = 3),
    {0},
};
