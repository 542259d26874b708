#include "primitives/fixture.h"

fixture_t open_mesh(const rank_t *rank, size_t bytes)
{
    ccomm_mesh_config_t config = CCOMM_MESH_CONFIG_INIT;
    config.kind = rank->kind;
    config.channels = BLOCKS;
    fixture_t fixture;
    check_ok(ccomm_memory_alloc(rank->context, bytes,
                                rank->mixed ? CCOMM_MEMORY_HOST : CCOMM_MEMORY_DEVICE,
                                &fixture.memory));
    check_ok(ccomm_mesh_create(rank->comm, fixture.memory, &config, &fixture.mesh));
    check_ok(ccomm_mesh_handle(fixture.mesh, &fixture.peers));
    return fixture;
}

char *region_address(const fixture_t *fixture)
{
    ccomm_memory_info_t info = CCOMM_MEMORY_INFO_INIT;
    check_ok(ccomm_memory_info(fixture->memory, &info));
    return info.address;
}

uint64_t read_word(const fixture_t *fixture, size_t offset)
{
    uint64_t word;
    check_ok(ccomm_memory_read(fixture->memory, offset, &word, sizeof word));
    return word;
}

void write_word(const fixture_t *fixture, size_t offset, uint64_t word)
{
    check_ok(ccomm_memory_write(fixture->memory, offset, &word, sizeof word));
}

void shorten_timeout(const rank_t *rank)
{
    check_ok(ccomm_comm_set_timeout(rank->comm, 20000000));
}

void run_blocks(const rank_t *rank, const kernel_t *kernel, uint32_t blocks, const void *args,
                size_t bytes)
{
    shape_t shape = {.blocks = blocks, .threads = {BLOCK_THREADS}, .cpu_threads = CPU_THREADS};
    launch_finish(launch_start(rank, kernel, shape, args, bytes));
}
