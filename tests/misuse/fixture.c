#include "misuse/fixture.h"

#include <stdlib.h>

ccomm_memory_t *region_alloc(const rank_t *rank, size_t bytes, ccomm_memory_kind_t kind)
{
    ccomm_memory_t *memory;
    check_ok(ccomm_memory_alloc(rank->context, bytes, kind, &memory));
    return memory;
}

objects_t objects_open(rank_t *rank, ccomm_memory_t *mine)
{
    objects_t made = {.mine = mine};
    ccomm_channel_config_t config = {sizeof config, rank->kind, .count = 2};
    ccomm_mesh_config_t mesh_config = {sizeof mesh_config, .kind = rank->kind};
    ccomm_setup_t *setup;
    check_ok(ccomm_setup_begin(rank->comm, 0, &setup));
    ccomm_setup_share(setup, rank->peer, mine);
    ccomm_setup_import(setup, rank->peer, &made.theirs);
    ccomm_setup_channels(setup, rank->peer, &config, &made.set);
    ccomm_setup_packet_buffer(setup, rank->peer, 512, &config, &made.buffer);
    ccomm_setup_pipe(setup, rank->peer, 512, &config, &made.pipe);
    ccomm_setup_mesh(setup, mine, &mesh_config, &made.mesh);
    check_ok(ccomm_setup_finish(setup));
    check_ok(ccomm_block_barrier_create(rank->comm, 1, &made.barrier));

    handles_t *handles = &made.handles;
    check_ok(ccomm_channel_set_handle(made.set, 0, &handles->channel));
    check_ok(ccomm_packet_buffer_handle(made.buffer, &handles->packets));
    check_ok(ccomm_pipe_set_handle(made.pipe, &handles->pipe));
    check_ok(ccomm_block_barrier_handle(made.barrier, &handles->blocks));
    check_ok(ccomm_mesh_handle(made.mesh, &handles->peers));
    check_ok(ccomm_memory_ref(made.mine, &handles->mine));
    check_ok(ccomm_memory_ref(made.theirs, &handles->theirs));
    ranks_meet(rank);
    return made;
}

objects_t open_on_new_region(rank_t *rank)
{
    return objects_open(rank, region_alloc(rank, REGION_BYTES, CCOMM_MEMORY_DEVICE));
}

void objects_close(rank_t *rank, const objects_t *objects)
{
    ranks_meet(rank);
    check_ok(ccomm_channel_set_close(objects->set));
    check_ok(ccomm_packet_buffer_close(objects->buffer));
    check_ok(ccomm_pipe_set_close(objects->pipe));
    check_ok(ccomm_block_barrier_close(objects->barrier));
    check_ok(ccomm_mesh_close(objects->mesh));
    /* This follows the peer's notices that it has closed, so the next set-up can reuse the memory.
     */
    check_ok(ccomm_comm_barrier(rank->comm));
}

void run_call(const rank_t *rank, const kernel_t *kernel, call_args_t args)
{
    launch_finish(launch_start(rank, kernel, (shape_t){0}, &args, sizeof args));
}

void check_zeros(ccomm_memory_t *memory, size_t offset, size_t bytes)
{
    unsigned char *got = malloc(bytes);
    check(got);
    check_ok(ccomm_memory_read(memory, offset, got, bytes));
    for (size_t i = 0; i < bytes; i++)
        check_equal(got[i], 0);
    free(got);
}
