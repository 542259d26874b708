/* Creating a communicator, and its host messages. The bootstrap's own tests go deeper. */
#include <signal.h>
#include <stdatomic.h>

#include "core/suites.h"
#include "core/wire.h"

static void check_context_still_connects(rank_t *rank)
{
    check(!rank->comm);
    ranks_connect(rank);
    wire_t wire = wire_open(rank, rank->peer);
    wires_check(rank, &wire, 1);
}

static void missing_rank_is_named(rank_t *rank)
{
    ccomm_comm_config_t config = ranks_comm_config(rank);
    config.setup_timeout_ns = 500 * MILLISECOND;
    if (rank->index == 0)
        check_fails(ccomm_comm_create(rank->context, &config, &rank->comm), CCOMM_ERR_TIMEOUT,
                    "rank 1");
    check_context_still_connects(rank);
}

static void duplicated_rank_is_named(rank_t *rank)
{
    ccomm_comm_config_t config = ranks_comm_config(rank);
    config.rank = 1;
    check_fails(ccomm_comm_create(rank->context, &config, &rank->comm), CCOMM_ERR_MISMATCH,
                "rank 1");
    check_context_still_connects(rank);
}

static void disagreement_on_the_size_is_named(rank_t *rank)
{
    ccomm_comm_config_t config = ranks_comm_config(rank);
    config.size += rank->index;
    check_fails(ccomm_comm_create(rank->context, &config, &rank->comm), CCOMM_ERR_MISMATCH, "size");
    check_context_still_connects(rank);
}

static void abort_ends_a_creation(rank_t *rank)
{
    ccomm_comm_config_t config = ranks_comm_config(rank);
    config.size = 2;
    check_ok(ccomm_comm_start(rank->context, &config, &rank->comm));
    check_ok(ccomm_comm_abort(rank->comm));
    check_fails(ccomm_comm_test(rank->comm), CCOMM_ERR_ABORTED, "aborted");
    ccomm_id_discard(config.id);
}

static void host_messages_reach_their_ranks(rank_t *rank)
{
    int all[MAX_TEST_RANKS];
    check_ok(ccomm_comm_all_gather(rank->comm, &rank->peer, all, sizeof(int)));
    for (int i = 0; i < rank->size; i++)
        check_equal(all[i], (i + 1) % rank->size);
    int previous = (rank->index + rank->size - 1) % rank->size;
    check_ok(ccomm_comm_send(rank->comm, rank->peer, 5, &rank->index, sizeof(int)));
    check_ok(ccomm_comm_receive(rank->comm, previous, 5, all, sizeof(int)));
    check_equal(all[0], previous);
    check_ok(ccomm_comm_barrier(rank->comm));
}

typedef struct pest {
    pthread_t victim;
    atomic_bool stop;
} pest_t;

static void do_nothing(int number)
{
    (void)number;
}

static void *pester(void *argument)
{
    pest_t *pest = argument;
    for (; !pest->stop; sleep_us(100))
        pthread_kill(pest->victim, SIGUSR1);
    return NULL;
}

static void signals_interrupt_no_call(rank_t *rank)
{
    check_equal(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = do_nothing}, NULL), 0);
    pest_t pest = {.victim = pthread_self()};
    pthread_t thread = thread_start(pester, &pest);
    for (int round = 0; round < 10; round++) {
        ranks_connect(rank);
        wire_t wire = wire_open(rank, rank->peer);
        wires_check(rank, &wire, 1);
        host_messages_reach_their_ranks(rank);
        wire_close(&wire);
    }
    pest.stop = true;
    pthread_join(thread, NULL);
}

static void peer_that_dies_during_a_batch_is_named(rank_t *rank)
{
    wire_t wire;
    ccomm_setup_t *setup = begin_batch(rank, 0);
    wire_post(rank, setup, rank->peer, &wire);
    if (rank->index == 1)
        check_ok(ccomm_setup_start(setup));
    ranks_meet(rank);
    if (rank->index == 1)
        rank_end(rank, RANK_IS_KILLED);
    check_fails(ccomm_setup_finish(setup), CCOMM_ERR_PEER_LOST, "rank 1");
}

const rank_test_t rendezvous_tests[] = {
    {RANK_TEST(missing_rank_is_named), .flags = RANKS_NO_COMM},
    {RANK_TEST(duplicated_rank_is_named), .flags = RANKS_NO_COMM},
    {RANK_TEST(disagreement_on_the_size_is_named), .flags = RANKS_NO_COMM},
    {RANK_TEST(abort_ends_a_creation), .ranks = 1, .flags = RANKS_NO_COMM},
    {RANK_TEST(host_messages_reach_their_ranks), .ranks = 3},
    {RANK_TEST(signals_interrupt_no_call), .kinds = BOTH_KINDS,
     .flags = RANKS_NO_COMM | RANKS_FRESH | RANKS_ONLY_CPU},
    {RANK_TEST(peer_that_dies_during_a_batch_is_named), .kinds = BOTH_KINDS,
     .flags = RANKS_ONLY_PROCESSES},
    {0},
};
