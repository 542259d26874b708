/* A rank's forked child neither hides the rank's death nor disturbs its work. */
#include <ccomm/collectives.h>

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/leaving.h"
#include "nccl/types.h"

#include "nccl/functions.h"

enum {
    /* Ends a child that hangs, or whose test has failed. It is far above the ranks' patience. */
    CHILD_LIFETIME_S = 120,
    HIGHEST_DESCRIPTOR = 256,
};

#define check_inherited(call) check_fails(call, CCOMM_ERR_INVALID, "process that forked")

static pid_t fork_child(void)
{
    pid_t child = fork();
    check(child >= 0);
    if (child == 0)
        alarm(CHILD_LIFETIME_S);
    return child;
}

static void await_success(pid_t child)
{
    int status = -1;
    check_equal(waitpid(child, &status, 0), child);
    check_equal(status, 0);
}

static void skip_under_sanitizers(rank_t *rank)
{
    (void)rank;
#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
    rank_skip(rank, "sanitizers do not support new threads in the child of a threaded process");
#endif
}

/* Rank 1 dies and leaves a child, which lives until rank 0 has heard of the death. */
static void die_leaving_a_child(rank_t *rank)
{
    pid_t child = rank->index == 1 ? fork_child() : -1;
    while (child == 0)
        pause();
    ranks_broadcast(rank, 1, &child, sizeof child);
    if (rank->index == 1)
        rank_end(rank, RANK_IS_KILLED);
    char byte;
    ccomm_status_t status = ccomm_comm_receive(rank->comm, 1, 0, &byte, 1);
    check_equal(kill(child, SIGKILL), 0);
    check_fails(status, CCOMM_ERR_PEER_LOST, "rank 1");
}

static void a_child_does_not_hide_a_death_from_a_connected_peer(rank_t *rank)
{
    connect_to(rank->comm, rank->peer, CCOMM_CHANNEL_PORT);
    die_leaving_a_child(rank);
}

static void a_child_does_not_keep_a_dead_ranks_listeners(rank_t *rank)
{
    die_leaving_a_child(rank);
}

static int count_stream_sockets(void)
{
    int count = 0;
    for (int fd = 0; fd <= HIGHEST_DESCRIPTOR; fd++) {
        int type = 0;
        getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){sizeof type});
        count += type == SOCK_STREAM;
    }
    return count;
}

typedef struct churn {
    rank_t *rank;
    atomic_bool has_ended;
} churn_t;

/* Opens and closes every kind of socket, and takes the library's global locks. */
static void *rebuild_connections(void *argument)
{
    churn_t *churn = argument;
    rank_t *rank = churn->rank;
    for (int round = 0; round < 20; round++) {
        ranks_connect(rank);
        check_ok(ccomm_memory_close(connect_to(rank->comm, rank->peer, CCOMM_CHANNEL_PORT).mine));
    }
    atomic_store(&churn->has_ended, true);
    return NULL;
}

static void fork_during_churn(rank_t *rank, void (*in_child)(void))
{
    pthread_t thread;
    churn_t churn = {.rank = rank};
    check_equal(pthread_create(&thread, NULL, rebuild_connections, &churn), 0);
    while (rank->index == 0 && !atomic_load(&churn.has_ended)) {
        pid_t child = fork_child();
        if (child == 0) {
            in_child();
            _exit(0);
        }
        await_success(child);
    }
    pthread_join(thread, NULL);
}

static int sockets_at_start; /* Those that this program was given, such as its output. */

__attribute__((constructor)) static void count_sockets_at_start(void)
{
    sockets_at_start = count_stream_sockets();
}

static void check_no_socket_was_inherited(void)
{
    check_equal(count_stream_sockets(), sockets_at_start);
}

static void a_child_gets_no_socket_that_another_thread_is_opening(rank_t *rank)
{
    fork_during_churn(rank, check_no_socket_was_inherited);
}

static void a_child_keeps_the_applications_sockets_at_reused_numbers(rank_t *rank)
{
    check_ok(ccomm_comm_barrier(rank->comm));
    check_ok(ccomm_comm_destroy(rank->comm));
    rank->comm = NULL;
    int sockets[16];
    for (int i = 0; i < 16; i += 2)
        check_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, &sockets[i]), 0);
    pid_t child = fork_child();
    for (int i = 0; i < 16; i++)
        check_equal(close(sockets[i]), 0);
    if (child == 0)
        _exit(0);
    await_success(child);
}

static void check_sum(ccomm_coll_t *coll, int wanted)
{
    int32_t word = 1;
    check_ok(ccomm_all_reduce(coll, &word, &word, 1, CCOMM_INT32, CCOMM_OP_SUM, NULL));
    check_equal(word, wanted);
}

static ccomm_comm_t *join_by_id(const ccomm_id_t *id, int index, int size)
{
    ccomm_context_t *context;
    ccomm_context_config_t on_cpu = CCOMM_CONTEXT_CONFIG_INIT;
    on_cpu.device_kind = CCOMM_DEVICE_CPU;
    check_ok(ccomm_context_create(&on_cpu, &context));
    ccomm_comm_t *comm;
    ccomm_comm_config_t config = CCOMM_COMM_CONFIG_INIT;
    config.rank = index;
    config.size = size;
    config.id = id;
    check_ok(ccomm_comm_create(context, &config, &comm));
    return comm;
}

static void destroy_with_context(ccomm_comm_t *comm)
{
    ccomm_context_t *context;
    check_ok(ccomm_comm_context(comm, &context));
    check_ok(ccomm_context_destroy(context));
}

static void work_alone(void)
{
    ccomm_id_t id;
    check_ok(ccomm_id_create(&id));
    ccomm_comm_t *comm = join_by_id(&id, 0, 1);
    connect_to(comm, 0, CCOMM_CHANNEL_MEMORY);
    destroy_with_context(comm);
}

static void a_child_works_whatever_locks_other_threads_held(rank_t *rank)
{
    skip_under_sanitizers(rank);
    fork_during_churn(rank, work_alone);
}

static void a_child_joins_its_parent_and_shares_memory_with_it(rank_t *rank)
{
    skip_under_sanitizers(rank);
    ccomm_id_t id;
    ccomm_memory_t *memory;
    ccomm_setup_t *setup;
    int word = 0;
    check_ok(ccomm_id_create(&id));
    check_ok(ccomm_memory_alloc(rank->context, sizeof word, CCOMM_MEMORY_DEVICE, &memory));
    pid_t child = fork_child();
    if (child == 0) {
        ccomm_ref_t ref;
        check_ok(ccomm_setup_begin(join_by_id(&id, 1, 2), 0, &setup));
        check_ok(ccomm_setup_import(setup, 0, &memory));
        check_ok(ccomm_setup_finish(setup));
        check_ok(ccomm_memory_ref(memory, &ref));
        check_inherited(ccomm_comm_barrier(rank->comm));
        *(int *)ref.address = 42;
        _exit(0);
    }
    ccomm_comm_t *comm;
    ccomm_comm_config_t config = CCOMM_COMM_CONFIG_INIT;
    config.size = 2;
    config.id = &id;
    check_ok(ccomm_comm_create(rank->context, &config, &comm));
    check_ok(ccomm_setup_begin(comm, 0, &setup));
    check_ok(ccomm_setup_share(setup, 1, memory));
    check_ok(ccomm_setup_finish(setup));
    await_success(child);
    check_ok(ccomm_memory_read(memory, 0, &word, sizeof word));
    check_equal(word, 42);
}

/* Under a sanitizer, exit() would report all that the child has inherited as leaks. */
__attribute__((noreturn)) static void exit_child(void)
{
#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
    _exit(0);
#else
    exit(0);
#endif
}

static void a_child_can_close_inherited_handles_but_not_use_them(rank_t *rank)
{
    ccomm_id_t id;
    ccomm_coll_t *coll;
    ccomm_setup_t *setup;
    ccomm_ticket_t ticket;
    ccomm_block_barrier_t *barrier;
    ccomm_mesh_t *mesh;
    connection_t to = connect_to(rank->comm, rank->peer, CCOMM_CHANNEL_PORT);
    check_ok(ccomm_mesh_create(rank->comm, to.mine, NULL, &mesh));
    check_ok(ccomm_block_barrier_create(rank->comm, 1, &barrier));
    check_ok(ccomm_coll_create(rank->comm, NULL, &coll));
    check_ok(ccomm_host_flush(to.set, 0, &ticket));
    check_ok(ccomm_setup_begin(rank->comm, 1, &setup));
    check_ok(ccomm_id_create(&id));

    pid_t child = fork_child();
    if (child == 0) {
        int32_t word = 0;
        check_inherited(ccomm_comm_send(rank->comm, rank->peer, 0, &word, sizeof word));
        check_inherited(ccomm_comm_abort(rank->comm));
        check_inherited(ccomm_ticket_wait(ticket));
        check_inherited(ccomm_setup_finish(setup));
        check_inherited(ccomm_memory_write(to.mine, 0, &word, sizeof word));
        check_inherited(ccomm_all_reduce(coll, &word, &word, 1, CCOMM_INT32, CCOMM_OP_SUM, NULL));
        check_ok(ccomm_id_discard(&id));
        check_ok(ccomm_setup_cancel(setup));
        check_ok(ccomm_coll_deregister(coll, to.mine));
        check_ok(ccomm_coll_destroy(coll));
        check_ok(ccomm_block_barrier_close(barrier));
        check_ok(ccomm_mesh_close(mesh));
        check_ok(ccomm_channel_set_close(to.set));
        check_ok(ccomm_memory_close(to.mine));
        check_ok(ccomm_comm_destroy(rank->comm));
        check_ok(ccomm_context_destroy(rank->context));
        exit_child();
    }
    await_success(child);
    ranks_meet(rank);
    check_sum(coll, rank->size);
    check_ok(ccomm_ticket_wait(ticket));
    destroy_with_context(join_by_id(&id, 0, 1));
    check_ok(ccomm_comm_barrier(rank->comm));
    check_ok(ccomm_comm_error(rank->comm, NULL));
    check_ok(ccomm_coll_destroy(coll));
}

static void a_child_reads_regions_but_its_writes_and_signals_reach_nobody(rank_t *rank)
{
    ccomm_team_t me = ccomm_team_thread();
    connection_t to = connect_to(rank->comm, rank->peer, rank->kind);
    int *mine = to.local.address;
    int *theirs = to.remote.address;
    *mine = 10 + rank->index;
    ranks_meet(rank);
    pid_t child = fork_child();
    if (child == 0) {
        check_equal(*mine, 10 + rank->index);
        check_equal(*theirs, 10 + rank->peer);
        *mine = *theirs = -1;
        check_equal(ccomm_put_signal(me, to.channel, to.remote, to.local, 4), CCOMM_ERR_INVALID);
        check_equal(ccomm_signal(me, to.channel), CCOMM_ERR_INVALID);
        check_equal(ccomm_flush(me, to.channel), CCOMM_ERR_INVALID);
        check_equal(ccomm_wait(me, to.channel), CCOMM_ERR_INVALID);
        _exit(0);
    }
    await_success(child);
    check_ok(ccomm_flush(me, to.channel));
    ranks_meet(rank);
    check_equal(*mine, 10 + rank->index);
    check_equal(ccomm_try_wait(me, to.channel, 0), CCOMM_PENDING);
    ranks_meet(rank);
    check_ok(ccomm_signal(me, to.channel));
    check_ok(ccomm_wait(me, to.channel));
    check_ok(ccomm_comm_error(rank->comm, NULL));
}

static void check_nccl_sum(ncclComm_t comm, int wanted)
{
    int32_t word = 1;
    check_equal(ncclAllReduce(&word, &word, 1, ncclInt32, ncclSum, comm, NULL), ncclSuccess);
    check_equal(word, wanted);
}

static void a_child_leaves_nccl_communicators_alone_and_makes_its_own(rank_t *rank)
{
    skip_under_sanitizers(rank);
    ncclUniqueId id;
    ncclComm_t comm;
    void *buffer;
    int32_t word = 1;
    if (rank->index == 0)
        check_equal(ncclGetUniqueId(&id), ncclSuccess);
    ranks_broadcast(rank, 0, &id, sizeof id);
    check_equal(ncclCommInitRank(&comm, rank->size, id, rank->index), ncclSuccess);
    check_equal(ncclMemAlloc(&buffer, 64), ncclSuccess);
    check_equal(ncclGroupStart(), ncclSuccess);
    check_equal(ncclAllReduce(&word, &word, 1, ncclInt32, ncclSum, comm, NULL), ncclSuccess);

    pid_t child = fork_child();
    if (child == 0) {
        check_equal(ncclGroupEnd(), ncclInvalidUsage);
        check_equal(ncclAllReduce(&word, &word, 1, ncclInt32, ncclSum, comm, NULL),
                    ncclInvalidArgument);
        check_equal(ncclMemFree(buffer), ncclSuccess);
        check_equal(ncclCommFinalize(comm), ncclSuccess);
        check_equal(rank->index == 0 ? ncclCommAbort(comm) : ncclCommDestroy(comm), ncclSuccess);
        check_equal(ncclGetUniqueId(&id), ncclSuccess);
        check_equal(ncclCommInitRank(&comm, 1, id, 0), ncclSuccess);
        check_nccl_sum(comm, 1);
        exit_child();
    }
    await_success(child);
    check_equal(ncclGroupEnd(), ncclSuccess);
    check_equal(word, rank->size);
    check_nccl_sum(comm, rank->size);
    check_equal(ncclMemFree(buffer), ncclSuccess);
    check_equal(ncclCommDestroy(comm), ncclSuccess);
}

const rank_test_t fork_tests[] = {
    ON_BOTH_SOCKETS(a_child_does_not_hide_a_death_from_a_connected_peer, 2),
    ON_BOTH_SOCKETS(a_child_does_not_keep_a_dead_ranks_listeners, 2),
    ON_BOTH_SOCKETS(a_child_gets_no_socket_that_another_thread_is_opening, 2),
    LEAVING_TEST(a_child_keeps_the_applications_sockets_at_reused_numbers, "", NULL, 2),
    LEAVING_TEST(a_child_works_whatever_locks_other_threads_held, "", NULL, 2),
    LEAVING_TEST(a_child_joins_its_parent_and_shares_memory_with_it, "", NULL, 1),
    ON_BOTH_SOCKETS(a_child_can_close_inherited_handles_but_not_use_them, 2),
    {RANK_TEST(a_child_reads_regions_but_its_writes_and_signals_reach_nobody),
     .flags = RANKS_ONLY_PROCESSES | RANKS_ONLY_CPU, .kinds = BOTH_KINDS},
    ON_BOTH_SOCKETS(a_child_leaves_nccl_communicators_alone_and_makes_its_own, 2),
    {0},
};
