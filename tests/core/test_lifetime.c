/* What is left after destroying, destroying under blocked threads, and exit. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/footprint.h"
#include "core/suites.h"
#include "core/wire.h"
#include "device/failing_malloc.h"
#include "support/gpu.h"

static void create_context(rank_t *rank)
{
    ccomm_context_config_t config = {sizeof config, .device_kind = rank->device_kind};
    check_ok(ccomm_context_create(&config, &rank->context));
}

static void destroy_context(rank_t *rank)
{
    check_ok(ccomm_context_destroy(rank->context));
    rank->context = NULL;
    rank->comm = NULL;
}

/* Each round takes the next kind of channel and way of ending. */
static void live_once(rank_t *rank, unsigned round)
{
    rank->kind = round % 2 ? CCOMM_CHANNEL_PORT : CCOMM_CHANNEL_MEMORY;
    create_context(rank);
    ranks_connect(rank);
    wire_t wire = wire_open(rank, rank->peer);
    wires_check(rank, &wire, 1);
    if (round % 3 == 0)
        wire_close(&wire);
    if (round % 3 == 1)
        check_ok(ccomm_comm_destroy(rank->comm));
    destroy_context(rank);
}

static void reopen_wire(rank_t *rank, unsigned round)
{
    (void)round;
    wire_t wire = wire_open(rank, rank->peer);
    wire_close(&wire);
    /* So that the peer's notice of its close has come before the next round. */
    check_ok(ccomm_comm_barrier(rank->comm));
    check_ok(ccomm_context_trim(rank->context));
}

static void check_rounds_leave_nothing(rank_t *rank, void (*run)(rank_t *, unsigned),
                                       unsigned rounds)
{
    enum {
        WARM_UP_ROUNDS = 6
    };
    for (unsigned round = 0; round < WARM_UP_ROUNDS; round++)
        run(rank, round);
    ranks_meet(rank);
    footprint_t before = footprint(rank);
    ranks_meet(rank);
    for (unsigned round = 0; round < rounds; round++)
        run(rank, round);
    ranks_meet(rank);
    if (rank->own_process || rank->index == 0)
        check_returns_to(rank, &before);
}

static void rounds_of_create_connect_use_destroy_leave_nothing(rank_t *rank)
{
    check_rounds_leave_nothing(rank, live_once, rank->on_gpu ? 18 : rank_rounds(rank, 1000));
}

static void rounds_of_open_and_close_in_one_communicator_leave_nothing(rank_t *rank)
{
    check_rounds_leave_nothing(rank, reopen_wire, rank->on_gpu ? 18 : rank_rounds(rank, 200));
}

static void each_host_allocation_can_fail_and_leave_nothing(rank_t *rank)
{
    footprint_t before = footprint(rank);
    check(live_through_each_failure(CCOMM_DEVICE_CPU, &allocation_fails_after) > 20);
    check_returns_to(rank, &before);
}

/* A thread that comes after the destruction has begun finds the handle closed. */
static void check_interrupted(ccomm_status_t status)
{
    check_fails(status, status == CCOMM_ERR_INVALID ? CCOMM_ERR_INVALID : CCOMM_ERR_ABORTED,
                "destroyed");
}

static void *block_in_receive(void *comm)
{
    check_interrupted(ccomm_comm_receive(comm, 1, 0, NULL, 0));
    return NULL;
}

static void *block_in_barrier(void *comm)
{
    check_interrupted(ccomm_comm_barrier(comm));
    return NULL;
}

static void *block_in_finish(void *setup)
{
    check_interrupted(ccomm_setup_finish(setup));
    return NULL;
}

static void *block_in_create(void *context)
{
    ccomm_id_t id;
    ccomm_comm_t *comm;
    check_ok(ccomm_id_create(&id));
    ccomm_comm_config_t config = {sizeof config, .size = 2, .id = &id};
    check_interrupted(ccomm_comm_create(context, &config, &comm));
    ccomm_id_discard(&id);
    return NULL;
}

static void destroy_under_blocked_threads(rank_t *rank, bool context_too)
{
    wire_t wire = wire_open(rank, rank->peer);
    if (rank->index != 0)
        return;
    ccomm_setup_t *setup = begin_batch(rank, 0);
    wire_post(rank, setup, 1, &wire);
    pthread_t threads[4] = {thread_start(block_in_receive, rank->comm),
                            thread_start(block_in_barrier, rank->comm),
                            thread_start(block_in_finish, setup)};
    if (context_too)
        threads[3] = thread_start(block_in_create, rank->context);
    sleep_us(50000);
    if (context_too)
        destroy_context(rank);
    else
        check_ok(ccomm_comm_destroy(rank->comm));
    rank->comm = NULL;
    for (int i = 0; i < 3 + context_too; i++)
        pthread_join(threads[i], NULL);
}

static void destroying_a_communicator_frees_the_threads_blocked_in_it(rank_t *rank)
{
    destroy_under_blocked_threads(rank, false);
}

static void destroying_a_context_frees_the_threads_blocked_in_it(rank_t *rank)
{
    destroy_under_blocked_threads(rank, true);
}

static void *destroy_unless_closed(void *comm)
{
    ccomm_status_t status = ccomm_comm_destroy(comm);
    check(status == CCOMM_OK || status == CCOMM_ERR_INVALID);
    return NULL;
}

static void *close_unless_closed(void *argument)
{
    const wire_t *wire = argument;
    ccomm_status_t statuses[] = {ccomm_channel_set_close(wire->set),
                                 ccomm_memory_close(wire->theirs), ccomm_memory_close(wire->mine)};
    for (size_t i = 0; i < COUNT_OF(statuses); i++)
        check(statuses[i] == CCOMM_OK || statuses[i] == CCOMM_ERR_INVALID);
    return NULL;
}

static void owners_and_their_members_can_be_closed_at_once(rank_t *rank)
{
    for (unsigned round = 0; round < 40; round++) {
        create_context(rank);
        ranks_connect(rank);
        wire_t wire = wire_open(rank, 0);
        pthread_t closer = thread_start(close_unless_closed, &wire);
        pthread_t destroyer = thread_start(destroy_unless_closed, rank->comm);
        sleep_us(round * 10);
        destroy_context(rank);
        pthread_join(closer, NULL);
        pthread_join(destroyer, NULL);
    }
}

static void process_can_exit_without_destroying(rank_t *rank)
{
    wire_t wire = wire_open(rank, rank->peer);
    wires_check(rank, &wire, 1);
    if (rank->own_process)
        rank_end(rank, RANK_EXITS);
    rank->context = NULL;
    rank->comm = NULL;
}

static _Atomic(ccomm_context_t *) left_for_exit[2];

static void destroy_at_exit(void)
{
    for (size_t i = 0; i < COUNT_OF(left_for_exit); i++)
        check_ok(ccomm_context_destroy(atomic_exchange(&left_for_exit[i], NULL)));
}

static void exit_handler_can_destroy(rank_t *rank)
{
    /* Handlers run in reverse, so this one follows any that the driver adds. */
    check_equal(atexit(destroy_at_exit), 0);
    ranks_meet(rank);
    create_context(rank);
    left_for_exit[rank->index] = rank->context;
    ranks_connect(rank);
    process_can_exit_without_destroying(rank);
}

const rank_test_t lifetime_tests[] = {
    {RANK_TEST(rounds_of_create_connect_use_destroy_leave_nothing), .flags = RANKS_NO_CONTEXT},
    {RANK_TEST(rounds_of_open_and_close_in_one_communicator_leave_nothing), .kinds = BOTH_KINDS},
    {RANK_TEST(each_host_allocation_can_fail_and_leave_nothing), .ranks = 1,
     .flags = RANKS_NO_CONTEXT | RANKS_ONLY_CPU | RANKS_ONLY_THREADS},
    {RANK_TEST(destroying_a_communicator_frees_the_threads_blocked_in_it), .kinds = BOTH_KINDS},
    {RANK_TEST(destroying_a_context_frees_the_threads_blocked_in_it), .kinds = BOTH_KINDS},
    {RANK_TEST(owners_and_their_members_can_be_closed_at_once), .ranks = 1, .kinds = BOTH_KINDS,
     .flags = RANKS_NO_CONTEXT | RANKS_ONLY_CPU},
    {RANK_TEST(process_can_exit_without_destroying), .kinds = CCOMM_CHANNEL_PORT,
     .flags = RANKS_FRESH},
    {RANK_TEST(exit_handler_can_destroy), .kinds = CCOMM_CHANNEL_PORT,
     .flags = RANKS_FRESH | RANKS_NO_CONTEXT},
    {0},
};
