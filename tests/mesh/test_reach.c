/* Which kind of channel each pair of ranks gets. */
#include <stdlib.h>

#include "mesh/fixture.h"

static void ports_join_uneven_nodes(rank_t *rank)
{
    ccomm_mesh_t *mesh = new_mesh(rank, new_region(rank));
    for (int peer = 0; peer < rank->size; peer++)
        check_equal(peer_info(mesh, peer).kind,
                    peer / 3 == rank->index / 3 ? CCOMM_CHANNEL_MEMORY : CCOMM_CHANNEL_PORT);
    check_facts(rank, mesh);
    run_exchange(rank, (exchange_args_t){peers_of(mesh), .rounds = rank_rounds(rank, 10)});

    ccomm_mesh_t *shared;
    check_ok(ccomm_mesh_share(mesh, new_region(rank), &shared));
    check_facts(rank, shared);
    check_exchange(rank, shared);
    /* Nodes that run different numbers of barriers show that none waits for another. */
    ccomm_peers_t peers = peers_of(shared);
    run_exchange(rank, (exchange_args_t){peers, .rounds = 2 + peers.node, .in_node = true});

    ccomm_mesh_config_t config = {sizeof config, .kind = CCOMM_CHANNEL_MEMORY};
    check_fails(ccomm_mesh_create(rank->comm, NULL, &config, &mesh), CCOMM_ERR_UNSUPPORTED,
                "different nodes");
}

/* Another process cannot map plain host memory. */
static ccomm_memory_t *region_hidden_by_rank_0(const rank_t *rank, void **plain)
{
    *plain = NULL;
    if (rank->index != 0)
        return new_region(rank);
    ccomm_memory_t *memory;
    *plain = calloc(1, region_bytes(rank, 0));
    check_ok(ccomm_memory_register(rank->context, *plain, region_bytes(rank, 0), &memory));
    return memory;
}

static void unmappable_region_gets_ports_at_both_ends(rank_t *rank)
{
    void *plain;
    ccomm_memory_t *memory = region_hidden_by_rank_0(rank, &plain);
    ccomm_mesh_config_t config = usual_config(rank);
    ccomm_mesh_t *meshes[3];
    ccomm_setup_t *setup;
    /* Only the middle one needs a retry. */
    check_ok(ccomm_setup_begin(rank->comm, 0, &setup));
    for (int i = 0; i < 3; i++)
        check_ok(ccomm_setup_mesh(setup, i == 1 ? memory : new_region(rank), &config, &meshes[i]));
    check_ok(ccomm_setup_finish(setup));

    for (int i = 0; i < 3; i++) {
        for (int peer = 0; peer < rank->size; peer++) {
            bool hidden = i == 1 && (peer == 0) != (rank->index == 0);
            check_equal(peer_info(meshes[i], peer).kind,
                        hidden ? CCOMM_CHANNEL_PORT : CCOMM_CHANNEL_MEMORY);
        }
        check_facts(rank, meshes[i]);
        check_exchange(rank, meshes[i]);
    }
    check_ok(ccomm_memory_close(memory));
    free(plain);
}

static void memory_channels_refuse_an_unmappable_region(rank_t *rank)
{
    void *plain;
    ccomm_memory_t *memory = region_hidden_by_rank_0(rank, &plain);
    ccomm_mesh_config_t config = {sizeof config, .kind = CCOMM_CHANNEL_MEMORY};
    ccomm_mesh_t *mesh = new_mesh(rank, new_region(rank));
    ccomm_mesh_t *other;
    const char *mention = "rank 1 has memory channels to rank 0, but cannot map its region";
    check_fails(ccomm_mesh_create(rank->comm, memory, &config, &other), CCOMM_ERR_UNSUPPORTED,
                mention);
    check_fails(ccomm_mesh_share(mesh, memory, &other), CCOMM_ERR_UNSUPPORTED, mention);
    check_exchange(rank, mesh);
    check_ok(ccomm_memory_close(memory));
    free(plain);
}

static void forced_link_leaves_a_rank_s_own_channels_in_memory(rank_t *rank)
{
    ccomm_mesh_t *mesh = new_mesh(rank, new_region(rank));
    ccomm_channel_info_t info = CCOMM_CHANNEL_INFO_INIT;
    check_ok(ccomm_channel_set_info(peer_info(mesh, rank->peer).channels, 0, &info));
    check_equal(info.link, CCOMM_LINK_TCP);
    check_equal(peer_info(mesh, rank->index).kind, CCOMM_CHANNEL_MEMORY);
    check_exchange(rank, mesh);
}

const rank_test_t reach_tests[] = {
    {RANK_TEST(ports_join_uneven_nodes), .ranks = 5, .environment = "CCOMM_RANKS_PER_NODE=3"},
    {RANK_TEST(unmappable_region_gets_ports_at_both_ends), .ranks = 3,
     .flags = RANKS_ONLY_PROCESSES},
    {RANK_TEST(memory_channels_refuse_an_unmappable_region), .flags = RANKS_ONLY_PROCESSES},
    {RANK_TEST(forced_link_leaves_a_rank_s_own_channels_in_memory), .kinds = CCOMM_CHANNEL_PORT,
     .environment = "CCOMM_LINK=tcp"},
    {0},
};
