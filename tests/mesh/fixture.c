#include "mesh/fixture.h"

size_t region_bytes(const rank_t *rank, int owner)
{
    return EXCHANGE_BYTES(rank->size, BLOCKS) + (size_t)owner * 1000;
}

ccomm_memory_t *new_region(const rank_t *rank)
{
    ccomm_memory_t *memory;
    check_ok(ccomm_memory_alloc(rank->context, region_bytes(rank, rank->index),
                                rank->mixed ? CCOMM_MEMORY_HOST : CCOMM_MEMORY_DEVICE, &memory));
    return memory;
}

ccomm_mesh_config_t usual_config(const rank_t *rank)
{
    ccomm_mesh_config_t config = CCOMM_MESH_CONFIG_INIT;
    config.kind = rank->kind;
    config.channels = BLOCKS;
    return config;
}

ccomm_mesh_t *new_mesh(const rank_t *rank, ccomm_memory_t *memory)
{
    ccomm_mesh_config_t config = usual_config(rank);
    ccomm_mesh_t *mesh;
    check_ok(ccomm_mesh_create(rank->comm, memory, &config, &mesh));
    return mesh;
}

ccomm_peers_t peers_of(ccomm_mesh_t *mesh)
{
    ccomm_peers_t peers;
    check_ok(ccomm_mesh_handle(mesh, &peers));
    return peers;
}

ccomm_peer_info_t peer_info(ccomm_mesh_t *mesh, int peer)
{
    ccomm_peer_info_t info = CCOMM_PEER_INFO_INIT;
    check_ok(ccomm_mesh_peer_info(mesh, peer, &info));
    return info;
}

void run_exchange(rank_t *rank, exchange_args_t args)
{
    shape_t shape = {.blocks = BLOCKS, .threads = {96}, .cpu_threads = rank->size > 4 ? 1 : 2};
    ranks_meet(rank);
    launch_finish(launch_start(rank, &exchange_kernel, shape, &args, sizeof args));
    check_ok(ccomm_comm_error(rank->comm, NULL));
    ranks_meet(rank);
}

void check_exchange(rank_t *rank, ccomm_mesh_t *mesh)
{
    run_exchange(rank, (exchange_args_t){peers_of(mesh), .rounds = 3});
}

void check_facts(const rank_t *rank, ccomm_mesh_t *mesh)
{
    facts_args_t args = {.peers = peers_of(mesh)};
    check_equal(args.peers.rank, rank->index);
    check_equal(args.peers.size, rank->size);
    for (int peer = 0; peer < rank->size; peer++) {
        ccomm_rank_info_t info = CCOMM_RANK_INFO_INIT;
        check_ok(ccomm_comm_rank_info(rank->comm, peer, &info));
        check_equal(args.peers.node_count, info.node_count);
        args.ranks[peer].node = (uint32_t)info.node;
        args.ranks[peer].local_rank = (uint32_t)info.local_rank;
        args.ranks[peer].local_size = (uint32_t)info.local_size;
        args.ranks[peer].kind = peer_info(mesh, peer).kind;
        args.ranks[peer].bytes = peer_info(mesh, peer).bytes;
    }
    check_equal(args.peers.node, args.ranks[rank->index].node);
    check_equal(args.peers.local_rank, args.ranks[rank->index].local_rank);
    launch_finish(launch_start(rank, &facts_kernel, (shape_t){0}, &args, sizeof args));
    check_ok(ccomm_comm_error(rank->comm, NULL));
}

void run_probe(const rank_t *rank, probe_args_t args)
{
    shape_t two_members = {.threads = {2}, .cpu_threads = 2};
    launch_finish(launch_start(rank, &probe_kernel, two_members, &args, sizeof args));
}
