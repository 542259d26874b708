#include "pipe/ends.h"

#include <string.h>

enum {
    ROUNDS_OFFSET = MAX_STREAMS * 2 * BUFFER_BYTES
};

const crew_t whole_block = {"a block", TEAM_BLOCK, 256, 2};

static void open_pipes(ends_t *ends, size_t capacity, size_t inward_capacity, int streams)
{
    rank_t *rank = ends->rank;
    ccomm_channel_config_t config = CCOMM_CHANNEL_CONFIG_INIT;
    config.kind = rank->kind;
    config.count = streams;
    config.ring_depth = 4;

    ccomm_setup_t *setup;
    ccomm_pipe_set_t *inward = NULL;
    check_ok(ccomm_setup_begin(rank->comm, 0, &setup));
    ccomm_setup_pipe(setup, rank->peer, capacity, &config, &ends->set);
    if (rank->size > 2)
        ccomm_setup_pipe(setup, (rank->index + rank->size - 1) % rank->size, inward_capacity,
                         &config, &inward);
    check_ok(ccomm_setup_finish(setup));
    check_ok(ccomm_pipe_set_handle(ends->set, &ends->traffic.to));
    check_ok(ccomm_pipe_set_handle(inward ? inward : ends->set, &ends->traffic.from));
    check_equal(ends->traffic.to.channel.kind, rank->kind);
    check_equal(ends->traffic.to.channel.count, streams);
}

ends_t ends_open_ring(rank_t *rank, size_t capacity, size_t inward_capacity, int streams)
{
    ccomm_rank_info_t place = CCOMM_RANK_INFO_INIT;
    check_ok(ccomm_comm_rank_info(rank->comm, rank->index, &place));
    if (rank->kind == CCOMM_CHANNEL_MEMORY && place.node_count > 1)
        rank_skip(rank, "a pipe on mapped memory cannot reach another node");

    ends_t ends = {rank, .traffic = {.seed = rank->seed, .rounds = 1}, .blocks = (uint32_t)streams};
    open_pipes(&ends, capacity, inward_capacity, streams);
    ccomm_ref_t ref;
    check_ok(ccomm_memory_alloc(rank->context, ROUNDS_OFFSET + MAX_STREAMS * sizeof(uint64_t),
                                CCOMM_MEMORY_DEVICE, &ends.memory));
    check_ok(ccomm_memory_ref(ends.memory, &ref));
    ends.traffic.buffers = ref.address;
    ends.traffic.next_round = ccomm_ref_at(ref, ROUNDS_OFFSET).address;
    ranks_meet(rank);
    return ends;
}

ends_t ends_open(rank_t *rank, size_t capacity, int streams)
{
    return ends_open_ring(rank, capacity, capacity, streams);
}

launch_t *ends_start(const ends_t *ends, const crew_t *crew)
{
    traffic_t traffic = ends->traffic;
    traffic.team = crew->team;
    shape_t shape = {ends->blocks, {crew->threads}, crew->cpu_threads};
    return launch_start(ends->rank, &traffic_kernel, shape, &traffic, sizeof traffic);
}

void ends_run(const ends_t *ends, const crew_t *crew)
{
    launch_finish(ends_start(ends, crew));
}

void ends_set_calls(ends_t *ends, const call_t *calls)
{
    memcpy(ends->traffic.calls, calls, sizeof ends->traffic.calls);
}

uint64_t ends_rounds_done(const ends_t *ends)
{
    uint64_t rounds;
    check_ok(ccomm_memory_read(ends->memory, ROUNDS_OFFSET, &rounds, sizeof rounds));
    return rounds;
}
