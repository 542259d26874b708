#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "groups/family.h"

#define BIT(rank) (1U << (rank))

/* The loop that docs/groups.md recommends. */
static ccomm_comm_t *shrink_to_survivors(ccomm_comm_t *parent, uint64_t deadline)
{
    ccomm_child_config_t config = with_deadline(deadline);
    for (int attempt = 0; attempt < 20; attempt++) {
        int gone[MAX_TEST_RANKS];
        int count;
        ccomm_comm_t *child;
        check_ok(ccomm_comm_lost_ranks(parent, CCOMM_LOST_GONE, gone, MAX_TEST_RANKS, &count));
        if (ccomm_comm_shrink(parent, gone, count, &config, &child) == CCOMM_OK)
            return child;
    }
    check_failed(__FILE__, __LINE__, "the shrinks never agreed: %s", ccomm_last_error());
}

static void die_if(rank_t *rank, int victim)
{
    ranks_meet(rank);
    if (rank->index == victim)
        rank_end(rank, RANK_IS_KILLED);
}

/* Each rank sends its buffer around the ring, and reads the next one's number from it. */
static void check_buffer_travels(ccomm_comm_t *comm, ccomm_memory_t *buffer, int next_member)
{
    int self;
    int size;
    ccomm_setup_t *setup;
    ccomm_memory_t *theirs;
    check_ok(ccomm_comm_rank(comm, &self));
    check_ok(ccomm_comm_size(comm, &size));
    check_ok(ccomm_setup_begin(comm, 0, &setup));
    ccomm_setup_share(setup, (self + size - 1) % size, buffer);
    ccomm_setup_import(setup, (self + 1) % size, &theirs);
    check_ok(ccomm_setup_finish(setup));
    int number;
    check_ok(ccomm_memory_read(theirs, 0, &number, sizeof number));
    check_equal(number, next_member);
}

static void an_aborted_parent_shrinks_and_buffers_stay(rank_t *rank)
{
    ccomm_memory_t *buffer;
    check_ok(ccomm_memory_alloc(rank->context, 64, CCOMM_MEMORY_DEVICE, &buffer));
    check_ok(ccomm_memory_write(buffer, 0, &rank->index, sizeof rank->index));
    check_buffer_travels(rank->comm, buffer, rank->peer);
    ranks_meet(rank);
    check_ok(ccomm_comm_abort(rank->comm));
    if (rank->index % 2 == 0)
        return;

    ccomm_comm_t *child;
    check_ok(ccomm_comm_shrink(rank->comm, LIST(2, 0, 2), NULL, &child));
    check_equal(lost_ranks(rank->comm, CCOMM_LOST_EXCLUDED), BIT(0) | BIT(2));
    check_ok(ccomm_comm_destroy(rank->comm));
    rank->comm = NULL;
    check_members(rank, child, LIST(1, 3));
    check_buffer_travels(child, buffer, 4 - rank->index);
    check_ok(ccomm_comm_error(child, NULL));
}

static void shrinks_of_one_parent_follow_each_other(rank_t *rank)
{
    static const int excluded[] = {0, 4, 2};
    for (int count = 0; count <= 3 && (count == 0 || excluded[count - 1] != rank->index); count++) {
        ccomm_comm_t *child;
        int size;
        check_ok(ccomm_comm_shrink(rank->comm, excluded, count, NULL, &child));
        check_ok(ccomm_comm_size(child, &size));
        check_equal(size, rank->size - count);
    }
}

static void different_lists_fail_at_once_and_can_be_corrected(rank_t *rank)
{
    static const int first_lists[] = {3, 0, 3};
    ccomm_child_config_t config = with_deadline(CCOMM_NEVER);
    ccomm_comm_t *child;
    if (rank->index == 1 || rank->index == 2)
        check_fails(ccomm_comm_shrink(rank->comm, &first_lists[rank->index], 1, &config, &child),
                    CCOMM_ERR_MISMATCH, "excludes rank 3");
    ranks_meet(rank);
    if (rank->index == 3)
        return;
    check_ok(ccomm_comm_shrink(rank->comm, LIST(3), &config, &child));
    check_members(rank, child, LIST(0, 1, 2));
}

static void ranks_need_not_have_tried_equally_often(rank_t *rank)
{
    ccomm_child_config_t config = with_deadline(MILLISECONDS(20));
    ccomm_comm_t *child;
    for (int turn = 0; turn < 2; turn++) {
        for (int i = 0; rank->index == turn && i <= turn; i++)
            check_fails(ccomm_comm_shrink(rank->comm, NULL, 0, &config, &child), CCOMM_ERR_TIMEOUT,
                        turn ? "for rank 0" : "for ranks 1, 2");
        ranks_meet(rank);
    }
    check_ok(ccomm_comm_shrink(rank->comm, NULL, 0, NULL, &child));
    check_members(rank, child, LIST(0, 1, 2));
    check_equal(lost_ranks(rank->comm, CCOMM_LOST_ANY), 0);
}

static void a_straggler_is_refused_and_disturbs_nobody(rank_t *rank)
{
    ccomm_child_config_t config = with_deadline(CCOMM_NEVER);
    ccomm_comm_t *child = NULL;
    if (rank->index == 1)
        check_ok(ccomm_comm_shrink_start(rank->comm, NULL, 0, &config, &child));
    ranks_meet(rank);
    if (rank->index == 1) {
        check_fails(finish(child), CCOMM_ERR_PEER_LOST, "rank 1, which was excluded");
        check_equal(lost_ranks(rank->comm, CCOMM_LOST_EXCLUDED), BIT(1));
        return;
    }
    check_ok(ccomm_comm_shrink(rank->comm, LIST(1), &config, &child));
    check_members(rank, child, LIST(0, 2));
}

static void an_abort_ends_a_shrink_but_not_the_next(rank_t *rank)
{
    ccomm_comm_t *child;
    check_ok(ccomm_comm_abort(rank->comm));
    if (rank->index == 0) {
        check_ok(ccomm_comm_shrink_start(rank->comm, NULL, 0, NULL, &child));
        check_ok(ccomm_comm_abort(rank->comm));
        check_fails(finish(child), CCOMM_ERR_ABORTED, "during the shrink");
    }
    ranks_meet(rank);
    check_ok(ccomm_comm_shrink(rank->comm, NULL, 0, NULL, &child));
    check_members(rank, child, LIST(0, 1));
}

static void survivors_and_a_joiner_build_a_larger_group(rank_t *rank)
{
    ccomm_comm_t *old;
    check_ok(ccomm_comm_split(rank->comm, rank->index < 2 ? 0 : CCOMM_NO_COLOR, 0, NULL, &old));
    if (old)
        check_ok(ccomm_comm_abort(old));
    ranks_connect(rank);
    check_ok(ccomm_comm_destroy(old));
    check_members(rank, rank->comm, LIST(0, 1, 2));
}

static void bad_arguments_are_refused(rank_t *rank)
{
    ccomm_comm_t *comm = rank->comm;
    ccomm_comm_t *child;
    int count;
    check_fails(ccomm_comm_shrink(comm, LIST(2), NULL, &child), CCOMM_ERR_RANGE, "no rank 2");
    check_fails(ccomm_comm_shrink(comm, &rank->index, 1, NULL, &child), CCOMM_ERR_INVALID,
                "itself");
    check_fails(ccomm_comm_shrink(comm, NULL, 1, NULL, &child), CCOMM_ERR_INVALID, "null");
    check_fails(ccomm_comm_shrink(comm, &rank->peer, -1, NULL, &child), CCOMM_ERR_INVALID, "-1");
    ccomm_child_config_t newer = {sizeof newer, .reserved = 1};
    const char *unknown = "ccomm_child_config_t*does not know";
    check_fails(ccomm_comm_shrink(comm, NULL, 0, &newer, &child), CCOMM_ERR_MISMATCH, unknown);
    check_fails(ccomm_comm_split(comm, 0, 0, &newer, &child), CCOMM_ERR_MISMATCH, unknown);
    check_fails(ccomm_comm_lost_ranks(comm, 0, NULL, 0, &count), CCOMM_ERR_INVALID, "losses");
    check_fails(ccomm_comm_lost_ranks(comm, CCOMM_LOST_ANY, NULL, 1, &count), CCOMM_ERR_INVALID,
                "null");
}

static void losses_tell_death_from_abort_and_destroy(rank_t *rank)
{
    for (int peer = 1; peer < rank->size && rank->index == 0; peer++)
        check_ok(ccomm_comm_receive(rank->comm, peer, 0, NULL, 0));
    if (rank->index != 0)
        check_ok(ccomm_comm_send(rank->comm, 0, 0, NULL, 0));
    die_if(rank, 1);
    if (rank->index == 2)
        check_ok(ccomm_comm_abort(rank->comm));
    if (rank->index == 3) {
        check_ok(ccomm_comm_destroy(rank->comm));
        rank->comm = NULL;
    }
    if (rank->index != 0)
        return;
    await(lost_ranks(rank->comm, CCOMM_LOST_ANY) == (BIT(1) | BIT(2) | BIT(3)));
    check_equal(lost_ranks(rank->comm, CCOMM_LOST_DIED), BIT(1));
    check_equal(lost_ranks(rank->comm, CCOMM_LOST_ABORTED), BIT(2));
    check_equal(lost_ranks(rank->comm, CCOMM_LOST_CLOSED), BIT(3));

    const unsigned unknown = 1U << 30;
    check_equal(CCOMM_LOST_ANY & CCOMM_LOST_GONE & unknown, unknown);
    check_equal(lost_ranks(rank->comm, unknown), 0);
    check_equal(lost_ranks(rank->comm, unknown | CCOMM_LOST_DIED), BIT(1));

    int first[2] = {-1, -1};
    int count;
    check_ok(ccomm_comm_lost_ranks(rank->comm, CCOMM_LOST_GONE, first, 1, &count));
    check(count == 2 && first[0] == 1 && first[1] == -1);
}

static void survivors_find_out_that_rank_0_and_another_are_dead(rank_t *rank)
{
    connect_in_nodes(rank, 2);
    check_ok(ccomm_comm_abort(rank->comm));
    die_if(rank, 0);
    die_if(rank, 3);
    check_members(rank, shrink_to_survivors(rank->comm, CCOMM_NEVER), LIST(1, 2, 4));
    check_equal(lost_ranks(rank->comm, CCOMM_LOST_DIED), BIT(0) | BIT(3));
}

/* The last rank comes late, so that the death falls within the others' shrink. */
static void die_during_a_shrink(rank_t *rank, int victim)
{
    ccomm_child_config_t config = with_deadline(CCOMM_NEVER);
    ccomm_comm_t *child = NULL;
    if (rank->index != 3)
        check_ok(ccomm_comm_shrink_start(rank->comm, NULL, 0, &config, &child));
    sleep_us(20000);
    die_if(rank, victim);
    if (rank->index != 3) {
        check_fails(finish(child), CCOMM_ERR_PEER_LOST, "has died");
        check_equal(lost_ranks(rank->comm, CCOMM_LOST_DIED), BIT(victim));
    }
    ranks_meet(rank);
    check_members(rank, shrink_to_survivors(rank->comm, CCOMM_NEVER), LIST(1 - victim, 2, 3));
}

static void the_leaders_death_fails_a_shrink_at_once(rank_t *rank)
{
    die_during_a_shrink(rank, 0);
}

static void a_followers_death_fails_a_shrink_at_once(rank_t *rank)
{
    die_during_a_shrink(rank, 1);
}

static bool is_frozen(pid_t process)
{
    char text[64];
    snprintf(text, sizeof text, "/proc/%d/stat", (int)process);
    FILE *file = fopen(text, "r");
    check(file && fscanf(file, "%*s %*s %1s", text) == 1);
    fclose(file);
    return text[0] == 'T';
}

static void freeze_and_thaw(rank_t *rank, int victim)
{
    pid_t process = getpid();
    ranks_broadcast(rank, victim, &process, sizeof process);
    check_ok(ccomm_comm_abort(rank->comm));
    ccomm_comm_t *child;
    if (rank->index == victim) {
        raise(SIGSTOP);
        check_fails(ccomm_comm_shrink(rank->comm, NULL, 0, NULL, &child), CCOMM_ERR_PEER_LOST,
                    "was excluded");
        return;
    }
    await(is_frozen(process));
    child = shrink_to_survivors(rank->comm, MILLISECONDS(700));
    check_members(rank, child, LIST(1 - victim, 2, 3));
    if (rank->index == 2)
        kill(process, SIGCONT);
}

static void a_frozen_leader_is_left_out_and_refused_when_it_thaws(rank_t *rank)
{
    freeze_and_thaw(rank, 0);
}

static void a_frozen_follower_is_left_out_and_refused_when_it_thaws(rank_t *rank)
{
    freeze_and_thaw(rank, 1);
}

/* No GPU takes part in these, and each new process would cost it a second. */
#define CPU_PROCESSES (RANKS_ONLY_PROCESSES | RANKS_ONLY_CPU)

const rank_test_t shrink_tests[] = {
    {RANK_TEST(an_aborted_parent_shrinks_and_buffers_stay), .ranks = 4},
    {RANK_TEST(shrinks_of_one_parent_follow_each_other), .ranks = 5},
    {RANK_TEST(different_lists_fail_at_once_and_can_be_corrected), .ranks = 4},
    {RANK_TEST(ranks_need_not_have_tried_equally_often), .ranks = 3},
    {RANK_TEST(a_straggler_is_refused_and_disturbs_nobody), .ranks = 3},
    {RANK_TEST(an_abort_ends_a_shrink_but_not_the_next)},
    {RANK_TEST(survivors_and_a_joiner_build_a_larger_group), .ranks = 3},
    {RANK_TEST(bad_arguments_are_refused)},
    {RANK_TEST(losses_tell_death_from_abort_and_destroy), .ranks = 4, .flags = CPU_PROCESSES},
    {RANK_TEST(survivors_find_out_that_rank_0_and_another_are_dead), .ranks = 5,
     .flags = CPU_PROCESSES | RANKS_NO_COMM},
    {RANK_TEST(the_leaders_death_fails_a_shrink_at_once), .ranks = 4, .flags = CPU_PROCESSES},
    {RANK_TEST(a_followers_death_fails_a_shrink_at_once), .ranks = 4, .flags = CPU_PROCESSES},
    {RANK_TEST(a_frozen_leader_is_left_out_and_refused_when_it_thaws), .ranks = 4,
     .flags = CPU_PROCESSES},
    {RANK_TEST(a_frozen_follower_is_left_out_and_refused_when_it_thaws), .ranks = 4,
     .flags = CPU_PROCESSES},
    {0},
};
