/* Creating, sharing and closing meshes. */
#include <sched.h>

#include "bootstrap/bootstrap.h"
#include "device/failing_malloc.h"
#include "mesh/fixture.h"

/* What this thread has sent each rank in batches. */
static _Thread_local int batch_messages[MAX_TEST_RANKS];

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names. */
__typeof__(cc_bootstrap_post) __real_cc_bootstrap_post, __wrap_cc_bootstrap_post;

ccomm_status_t __wrap_cc_bootstrap_post(cc_bootstrap_t *bootstrap, int peer, cc_space_t space,
                                        uint32_t tag, cc_writer_t *message)
{
    batch_messages[peer] += space != CC_SPACE_CONNECTION && space != CC_SPACE_NOTICE;
    return __real_cc_bootstrap_post(bootstrap, peer, space, tag, message);
}
/* NOLINTEND(bugprone-reserved-identifier) */

static void forget_messages(void)
{
    for (int peer = 0; peer < MAX_TEST_RANKS; peer++)
        batch_messages[peer] = 0;
}

/* An exchange is an offer and a reply each way. */
static void check_one_exchange_each(const rank_t *rank)
{
    for (int peer = 0; peer < rank->size; peer++)
        check_equal(batch_messages[peer], 2);
    forget_messages();
}

static void takes_one_exchange_per_peer(rank_t *rank)
{
    ccomm_mesh_config_t config = usual_config(rank);
    config.channels = 32;
    ccomm_mesh_t *mesh;
    ccomm_mesh_t *shared;
    forget_messages();
    check_ok(ccomm_mesh_create(rank->comm, new_region(rank), &config, &mesh));
    check_one_exchange_each(rank);
    check_ok(ccomm_mesh_share(mesh, new_region(rank), &shared));
    check_one_exchange_each(rank);
    check_equal(peers_of(shared).channels, 32);
    check_exchange(rank, shared);
}

static void shared_region_keeps_the_channels_open(rank_t *rank)
{
    ccomm_mesh_t *mesh = new_mesh(rank, NULL);
    ccomm_mesh_t *shared[2];
    ccomm_memory_t *memory = new_region(rank);
    check_ok(ccomm_mesh_share(mesh, memory, &shared[0]));
    check_ok(ccomm_mesh_share(shared[0], new_region(rank), &shared[1]));
    ccomm_peer_info_t peer = peer_info(shared[1], rank->peer);
    check(peer.channels == peer_info(mesh, rank->peer).channels);
    check(peer_info(shared[0], rank->index).memory == memory);

    check_exchange(rank, shared[0]);
    check_ok(ccomm_mesh_close(mesh));
    check_ok(ccomm_mesh_close(shared[0]));
    check_facts(rank, shared[1]);
    check_exchange(rank, shared[1]);
    check_ok(ccomm_mesh_close(shared[1]));

    ccomm_channel_t channel;
    ccomm_ref_t ref;
    check_fails(ccomm_channel_set_handle(peer.channels, 0, &channel), CCOMM_ERR_INVALID, "closed");
    check_fails(ccomm_memory_ref(peer.memory, &ref), CCOMM_ERR_INVALID, "closed");
    check_ok(ccomm_memory_ref(memory, &ref));
}

static void only_some_ranks_give_a_region(rank_t *rank)
{
    ccomm_mesh_t *mesh = new_mesh(rank, rank->index == 0 ? new_region(rank) : NULL);
    check_equal(peer_info(mesh, 0).bytes, region_bytes(rank, 0));
    check_equal(peer_info(mesh, 1).bytes, 0);
    check(peer_info(mesh, 1).memory == NULL);
    check_facts(rank, mesh);
    ccomm_peers_t peers = peers_of(mesh);
    run_probe(rank, (probe_args_t){peers, PROBE_REF, 0, 0, CCOMM_OK});
    run_probe(rank, (probe_args_t){peers, PROBE_FLUSH, 0, 0, CCOMM_OK});
    ccomm_status_t refusal = rank->kind == CCOMM_CHANNEL_PORT ? CCOMM_ERR_RANGE : CCOMM_ERR_INVALID;
    run_probe(rank, (probe_args_t){peers, PROBE_REF, 1, 1, refusal});
}

static void leaves_the_user_s_tags_alone(rank_t *rank)
{
    ccomm_setup_t *setup;
    ccomm_channel_set_t *set;
    check_ok(ccomm_setup_begin(rank->comm, 0, &setup));
    check_ok(ccomm_setup_channels(setup, rank->peer, NULL, &set));
    if (rank->index == 0)
        check_ok(ccomm_setup_start(setup));
    ccomm_mesh_t *mesh = new_mesh(rank, new_region(rank));
    check_ok(ccomm_setup_finish(setup));
    check_exchange(rank, mesh);
}

static void finish_all(ccomm_setup_t **setups, int count)
{
    for (int left = count, i = 0; left > 0; i = (i + 1) % count, sched_yield()) {
        ccomm_status_t status = setups[i] ? ccomm_setup_test(setups[i]) : CCOMM_PENDING;
        if (status == CCOMM_PENDING)
            continue;
        check_ok(status);
        setups[i] = NULL;
        left--;
    }
}

static void one_thread_drives_several_ranks(rank_t *rank)
{
    enum {
        RANKS = 3
    };
    ccomm_id_t id;
    ccomm_comm_t *comms[RANKS];
    ccomm_setup_t *setups[RANKS];
    ccomm_mesh_t *meshes[RANKS][3];
    check_ok(ccomm_id_create(&id));
    for (int i = 0; i < RANKS; i++) {
        ccomm_comm_config_t config = {sizeof config, .rank = i, .size = RANKS, .id = &id};
        check_ok(ccomm_comm_start(rank->context, &config, &comms[i]));
    }
    for (int i = 0; i < RANKS; i++) {
        await(ccomm_comm_test(comms[i]) != CCOMM_PENDING);
        ccomm_mesh_config_t ports = {sizeof ports, CCOMM_CHANNEL_PORT, .channels = 5};
        check_ok(ccomm_setup_begin(comms[i], 7, &setups[i]));
        check_ok(ccomm_setup_mesh(setups[i], NULL, NULL, &meshes[i][0]));
        check_ok(ccomm_setup_mesh(setups[i], new_region(rank), &ports, &meshes[i][1]));
    }
    finish_all(setups, RANKS);
    for (int i = 0; i < RANKS; i++) {
        check_ok(ccomm_setup_begin(comms[i], 7, &setups[i]));
        check_ok(ccomm_setup_mesh_share(setups[i], meshes[i][0], new_region(rank), &meshes[i][2]));
    }
    finish_all(setups, RANKS);
    for (int i = 0; i < RANKS; i++) {
        check_equal(peers_of(meshes[i][1]).channels, 5);
        check_equal(peer_info(meshes[i][2], 0).bytes, region_bytes(rank, 0));
        run_probe(rank, (probe_args_t){peers_of(meshes[i][0]), PROBE_SIGNAL, 0, 0, CCOMM_OK});
    }
    for (int i = 0; i < RANKS; i++)
        run_probe(rank, (probe_args_t){peers_of(meshes[i][2]), PROBE_WAIT, 0, 0, CCOMM_OK});

    check_ok(ccomm_setup_begin(comms[0], 7, &setups[0]));
    check_fails(ccomm_setup_mesh_share(setups[0], meshes[1][0], NULL, &meshes[0][0]),
                CCOMM_ERR_INVALID, "another communicator");
}

static void disagreements_are_reported_and_can_be_corrected(rank_t *rank)
{
    bool first = rank->index == 0;
    ccomm_mesh_t *meshes[] = {new_mesh(rank, NULL), new_mesh(rank, NULL)};
    ccomm_mesh_t *mesh = NULL;
    ccomm_mesh_config_t config = {sizeof config, .channels = first ? 2 : 3};
    check_fails(ccomm_mesh_create(rank->comm, NULL, &config, &mesh), CCOMM_ERR_MISMATCH,
                "same kind and count");
    config = (ccomm_mesh_config_t){sizeof config, .kind = first ? CCOMM_CHANNEL_MEMORY : 0};
    check_fails(ccomm_mesh_create(rank->comm, NULL, &config, &mesh), CCOMM_ERR_MISMATCH,
                "same `kind`");
    check_fails(first ? ccomm_mesh_create(rank->comm, NULL, NULL, &mesh)
                      : ccomm_mesh_share(meshes[0], NULL, &mesh),
                CCOMM_ERR_MISMATCH, "rank 0 creates a mesh, and rank 1 shares");
    check_fails(ccomm_mesh_share(meshes[rank->index], NULL, &mesh), CCOMM_ERR_MISMATCH,
                "different meshes");
    check(mesh == NULL);
    check_ok(ccomm_mesh_share(meshes[1], new_region(rank), &mesh));
    check_exchange(rank, mesh);
}

static void bad_arguments_are_refused(rank_t *rank)
{
    static const struct {
        ccomm_mesh_config_t config;
        ccomm_status_t status;
        const char *mention;
    } cases[] = {
        {{.channels = -1}, CCOMM_ERR_INVALID, "channels is -1"},
        {{.channels = CCOMM_MAX_SET_CHANNELS + 1}, CCOMM_ERR_LIMIT, "give 1 to 4096"},
        {{.kind = 3}, CCOMM_ERR_INVALID, "kind 3"},
        {{.ring_depth = 3}, CCOMM_ERR_INVALID, "power of two"},
        {{.ring_depth = 2 * CCOMM_MAX_RING_DEPTH}, CCOMM_ERR_LIMIT, "to 65536"},
        {{.mem_signal_memory = 2}, CCOMM_ERR_INVALID, "mem_signal_memory"},
        {{.port_signal_memory = 2}, CCOMM_ERR_INVALID, "port_signal_memory"},
    };
    ccomm_mesh_t *mesh;
    /* On one rank alone, to show that no peer hears of them. */
    for (size_t i = 0; rank->index == 0 && i < sizeof cases / sizeof *cases; i++) {
        ccomm_mesh_config_t config = cases[i].config;
        config.struct_size = sizeof config;
        check_fails(ccomm_mesh_create(rank->comm, NULL, &config, &mesh), cases[i].status,
                    cases[i].mention);
    }
    check_fails(ccomm_mesh_create(NULL, NULL, NULL, &mesh), CCOMM_ERR_INVALID, "is null");
    check_fails(ccomm_mesh_create(rank->comm, NULL, NULL, NULL), CCOMM_ERR_INVALID, "is null");

    mesh = new_mesh(rank, new_region(rank));
    ccomm_mesh_t *other;
    ccomm_peers_t peers;
    ccomm_peer_info_t info = CCOMM_PEER_INFO_INIT;
    check_fails(ccomm_mesh_share(mesh, peer_info(mesh, rank->peer).memory, &other),
                CCOMM_ERR_INVALID, "is an import");
    check_fails(ccomm_mesh_peer_info(mesh, 2, &info), CCOMM_ERR_RANGE, "no rank 2");
    check_fails(ccomm_mesh_handle(mesh, NULL), CCOMM_ERR_INVALID, "is null");
    check_fails(ccomm_mesh_handle_versioned(mesh, 0, &peers), CCOMM_ERR_MISMATCH, "");
    check_ok(ccomm_mesh_close(mesh));
    check_ok(ccomm_mesh_close(NULL));
    check_fails(ccomm_mesh_close(mesh), CCOMM_ERR_INVALID, "the mesh is closed");
    check_fails(ccomm_mesh_share(mesh, NULL, &other), CCOMM_ERR_INVALID, "the mesh is closed");
}

static void creation_names_a_missing_rank(rank_t *rank)
{
    ccomm_comm_config_t config = ranks_comm_config(rank);
    config.setup_timeout_ns = rank->index == 0 ? 1000000000 : 0;
    ranks_meet(rank);
    check_ok(ccomm_comm_create(rank->context, &config, &rank->comm));
    ccomm_mesh_t *mesh;
    if (rank->index == 0)
        check_fails(ccomm_mesh_create(rank->comm, new_region(rank), NULL, &mesh), CCOMM_ERR_TIMEOUT,
                    "for rank 1 in ccomm_mesh_create()");
}

static uint32_t ring_depth_of(const rank_t *rank, int channels, int asked)
{
    ccomm_mesh_config_t config = {sizeof config, CCOMM_CHANNEL_PORT, channels, .ring_depth = asked};
    ccomm_mesh_t *mesh;
    ccomm_channel_t channel;
    check_ok(ccomm_mesh_create(rank->comm, NULL, &config, &mesh));
    check_ok(ccomm_channel_set_handle(peer_info(mesh, rank->peer).channels, 0, &channel));
    check_ok(ccomm_mesh_close(mesh));
    return channel.ring_depth;
}

static void rings_shrink_with_many_channels_unless_asked(rank_t *rank)
{
    check_equal(ring_depth_of(rank, 8, 0), 512);
    check_equal(ring_depth_of(rank, 9, 0), 256);
    check_equal(ring_depth_of(rank, 200, 0), 64);
    check_equal(ring_depth_of(rank, 32, 1024), 1024);
}

static void share_outlasts_a_mesh_closed_under_it(rank_t *rank)
{
    ccomm_mesh_t *mesh = new_mesh(rank, NULL);
    ccomm_mesh_t *shared;
    ccomm_setup_t *kept;
    ccomm_setup_t *cancelled;
    check_ok(ccomm_setup_begin(rank->comm, 0, &kept));
    check_ok(ccomm_setup_begin(rank->comm, 1, &cancelled));
    check_ok(ccomm_setup_mesh_share(kept, mesh, new_region(rank), &shared));
    check_ok(ccomm_setup_mesh_share(cancelled, mesh, NULL, &shared));
    check_ok(ccomm_setup_mesh(cancelled, NULL, NULL, &shared));
    check_ok(ccomm_mesh_close(mesh));
    check_ok(ccomm_setup_cancel(cancelled));
    check_ok(ccomm_setup_finish(kept));
    check_exchange(rank, shared);
    check_ok(ccomm_mesh_close(shared));
}

/* The address sanitizer finds the leaks. */
static void any_allocation_may_fail(rank_t *rank)
{
    ccomm_memory_t *memory = new_region(rank);
    ccomm_mesh_config_t config = usual_config(rank);
    int failures = 0;
    for (int nth = 1, unspent = 0; unspent == 0; nth++) {
        check_note("allocation %d", nth);
        ranks_connect(rank);
        check_ok(ccomm_mesh_close(new_mesh(rank, NULL)));
        ranks_meet(rank);
        if (rank->index == 0)
            allocation_fails_after = nth;
        ccomm_mesh_t *mesh = NULL;
        ccomm_mesh_t *shared = NULL;
        ccomm_status_t status = ccomm_mesh_create(rank->comm, memory, &config, &mesh);
        if (status == CCOMM_OK)
            status = ccomm_mesh_share(mesh, memory, &shared);
        check_equal(shared != NULL, status == CCOMM_OK);
        check(status != CCOMM_ERR_TIMEOUT);
        if (status != CCOMM_OK)
            check_ok(ccomm_comm_abort(rank->comm));
        failures += status != CCOMM_OK;
        ranks_meet(rank);
        if (rank->index == 0)
            unspent = atomic_exchange(&allocation_fails_after, 0);
        ranks_broadcast(rank, 0, &unspent, sizeof unspent);
        check(unspent == 0 || status == CCOMM_OK);
        check_ok(ccomm_mesh_close(mesh));
    }
    check(failures > 10);
}

const rank_test_t setup_tests[] = {
    {RANK_TEST(takes_one_exchange_per_peer), .ranks = 8, .kinds = BOTH_KINDS},
    {RANK_TEST(shared_region_keeps_the_channels_open), .ranks = 3, .kinds = BOTH_KINDS},
    {RANK_TEST(only_some_ranks_give_a_region), .kinds = BOTH_KINDS},
    {RANK_TEST(leaves_the_user_s_tags_alone)},
    {RANK_TEST(one_thread_drives_several_ranks), .ranks = 1, .flags = RANKS_NO_COMM},
    {RANK_TEST(disagreements_are_reported_and_can_be_corrected)},
    {RANK_TEST(bad_arguments_are_refused)},
    {RANK_TEST(creation_names_a_missing_rank), .flags = RANKS_NO_COMM},
    {RANK_TEST(rings_shrink_with_many_channels_unless_asked),
     .environment = "CCOMM_RING_DEPTH=512"},
    {RANK_TEST(share_outlasts_a_mesh_closed_under_it)},
    {RANK_TEST(any_allocation_may_fail),
     .flags = RANKS_NO_COMM | RANKS_ONLY_CPU | RANKS_ONLY_THREADS},
    {0},
};
