/* What kernels can do with a mesh. */
#include "mesh/fixture.h"

static void barrier_covers_every_rank_s_puts(rank_t *rank)
{
    ccomm_mesh_t *mesh = new_mesh(rank, new_region(rank));
    for (int peer = 0; peer < rank->size; peer++) {
        check_equal(peer_info(mesh, peer).kind, rank->kind);
        check_equal(peer_info(mesh, peer).bytes, region_bytes(rank, peer));
    }
    check_facts(rank, mesh);
    run_exchange(rank, (exchange_args_t){peers_of(mesh), .rounds = rank_rounds(rank, 40)});
    run_exchange(rank, (exchange_args_t){peers_of(mesh), rank_rounds(rank, 10), .in_halves = true});
    check_ok(ccomm_mesh_close(mesh));
}

static void one_rank_is_a_mesh(rank_t *rank)
{
    ccomm_mesh_t *mesh = new_mesh(rank, new_region(rank));
    check_facts(rank, mesh);
    check_exchange(rank, mesh);
}

static void bad_indices_are_reported(rank_t *rank)
{
    static const struct {
        probe_args_t args;
        const char *mention;
    } cases[] = {
        {{.probe = PROBE_CHANNEL, 2, 0, CCOMM_ERR_INVALID}, "no rank 2: the mesh has 2"},
        {{.probe = PROBE_CHANNEL, ~0U, 0, CCOMM_ERR_INVALID}, "no rank 4294967295"},
        {{.probe = PROBE_CHANNEL, 1, BLOCKS, CCOMM_ERR_INVALID}, "index 2 is out of range"},
        {{.probe = PROBE_REF, 2, 0, CCOMM_ERR_INVALID}, "no rank 2"},
        {{.probe = PROBE_PLACE, 1U << 30, 0, CCOMM_ERR_RANGE}, "no rank 1073741824"},
        {{.probe = PROBE_NODE, 1, 0, CCOMM_ERR_RANGE}, "no node 1: the mesh has 1"},
        {{.probe = PROBE_NODE, 0, 2, CCOMM_ERR_RANGE}, "no local rank 2"},
        {{.probe = PROBE_SYNC, 0, BLOCKS, CCOMM_ERR_RANGE}, "index 2 is out of range"},
        {{.probe = PROBE_SIGNAL, 0, 3, CCOMM_ERR_RANGE}, "index 3 is out of range"},
        {{.probe = PROBE_WAIT, 0, 4, CCOMM_ERR_RANGE}, "index 4 is out of range"},
        {{.probe = PROBE_FLUSH, 0, ~0U, CCOMM_ERR_RANGE}, "index 4294967295 is out of range"},
    };
    ccomm_memory_t *memory = new_region(rank);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        check_note("case %zu", i);
        ranks_connect(rank);
        probe_args_t args = cases[i].args;
        run_probe(rank, args); /* A zeroed handle fails alike. */
        args.peers = peers_of(new_mesh(rank, memory));
        run_probe(rank, args);
        check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_RANGE, cases[i].mention);
    }
}

static void barrier_names_an_absent_rank_and_stays_failed(rank_t *rank)
{
    ccomm_peers_t peers = peers_of(new_mesh(rank, NULL));
    run_probe(rank, (probe_args_t){peers, PROBE_SYNC, 0, 1, CCOMM_OK});
    ranks_meet(rank);
    if (rank->index == 0) {
        check_ok(ccomm_comm_set_timeout(rank->comm, 100000000));
        run_probe(rank, (probe_args_t){peers, PROBE_SYNC, 0, 0, CCOMM_ERR_TIMEOUT});
        check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_TIMEOUT, "signal 1 from rank");
        check_ok(ccomm_comm_set_timeout(rank->comm, CCOMM_NEVER));
    }
    ranks_meet(rank);
    if (rank->index != 0)
        run_probe(rank, (probe_args_t){peers, PROBE_SYNC, 0, 0, CCOMM_OK});
    ranks_meet(rank);
    /* Their late signals must not pass for later ones, whichever wait it was that timed out. */
    for (uint32_t peer = 1; rank->index == 0 && peer < peers.size; peer++)
        run_probe(rank, (probe_args_t){peers, PROBE_WAIT_FOR_ONE, peer, 0, CCOMM_ERR_TIMEOUT});
    run_probe(rank, (probe_args_t){peers, PROBE_SYNC, 0, 1, CCOMM_OK});
    run_probe(rank, (probe_args_t){peers, PROBE_FLUSH, 0, 1, CCOMM_OK});
}

static void barrier_ends_when_a_rank_closes(rank_t *rank)
{
    ccomm_mesh_t *mesh = new_mesh(rank, NULL);
    ranks_meet(rank);
    if (rank->index == 1) {
        check_ok(ccomm_mesh_close(mesh));
        return;
    }
    ccomm_peers_t peers = peers_of(mesh);
    run_probe(rank, (probe_args_t){peers, PROBE_SYNC, 0, 0, CCOMM_ERR_PEER_LOST});
    check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_PEER_LOST, "rank 1 closed");
    /* The two that remain are still in step. */
    uint32_t other = 2 - peers.rank;
    run_probe(rank, (probe_args_t){peers, PROBE_CHANNEL, other, 0, CCOMM_OK});
    run_probe(rank, (probe_args_t){peers, PROBE_WAIT_FOR_ONE, other, 0, CCOMM_OK});
}

static void abort_ends_a_barrier(rank_t *rank)
{
    probe_args_t args = {peers_of(new_mesh(rank, NULL)), PROBE_SYNC, 0, 0, CCOMM_ERR_ABORTED};
    ranks_meet(rank);
    if (rank->index != 0)
        return;
    check_ok(ccomm_comm_set_timeout(rank->comm, CCOMM_NEVER));
    launch_t *launch = launch_start(rank, &probe_kernel, (shape_t){0}, &args, sizeof args);
    sleep_us(2000);
    check(launch_is_running(launch));
    check_ok(ccomm_comm_abort(rank->comm));
    launch_finish(launch);
}

const rank_test_t kernel_tests[] = {
    {RANK_TEST(barrier_covers_every_rank_s_puts), .ranks = 3, .kinds = BOTH_KINDS},
    {RANK_TEST(one_rank_is_a_mesh), .ranks = 1, .kinds = BOTH_KINDS},
    {RANK_TEST(bad_indices_are_reported), .flags = RANKS_NO_COMM},
    {RANK_TEST(barrier_names_an_absent_rank_and_stays_failed), .ranks = 4, .kinds = BOTH_KINDS},
    {RANK_TEST(barrier_ends_when_a_rank_closes), .ranks = 3},
    {RANK_TEST(abort_ends_a_barrier), .ranks = 3},
    {0},
};
