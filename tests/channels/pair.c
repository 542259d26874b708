#include "channels/pair.h"

#include <stdlib.h>

const layout_t one_thread = {"one thread", TEAM_THREAD, {0}};
const layout_t one_block = {"one block", TEAM_BLOCK, {1, {256}, 2}};
const layout_t three_blocks = {"three blocks", TEAM_BLOCK, {3, {128}, 1}};

const layout_t *const every_layout[] = {
    &one_thread,
    &one_block,
    &three_blocks,
    &(const layout_t){"lanes of one warp", TEAM_THREAD, {1, {3}, 1}},
    &(const layout_t){"warps, the last short", TEAM_WARP, {1, {70}, 1}},
    &(const layout_t){"warps of a 3D block", TEAM_WARP, {1, {5, 3, 3}, 1}},
    &(const layout_t){"pairs of warps", TEAM_WARP_PAIR, {2, {128}, 1}},
    &(const layout_t){"2D blocks", TEAM_BLOCK, {2, {9, 11}, 2}},
    &(const layout_t){"a 3D block", TEAM_BLOCK, {1, {8, 8, 8}, 3}},
    NULL,
};

uint32_t layout_teams(const layout_t *layout)
{
    uint32_t threads = 1;
    for (int i = 0; i < 3; i++)
        threads *= layout->shape.threads[i] ? layout->shape.threads[i] : 1;
    uint32_t blocks = layout->shape.blocks ? layout->shape.blocks : 1;
    return blocks * teams_per_block(layout->team, threads);
}

ccomm_memory_t *region_alloc(rank_t *rank, size_t bytes, ccomm_memory_kind_t kind)
{
    ccomm_memory_t *region;
    check_ok(
        ccomm_memory_alloc(rank->context, bytes, rank->mixed ? CCOMM_MEMORY_HOST : kind, &region));
    return region;
}

ccomm_channel_info_t pair_info(const pair_t *pair, int channel)
{
    ccomm_channel_info_t info = CCOMM_CHANNEL_INFO_INIT;
    check_ok(ccomm_channel_set_info(pair->set, channel, &info));
    return info;
}

static void set_up(pair_t *pair, pair_options_t options)
{
    ccomm_channel_config_t config = CCOMM_CHANNEL_CONFIG_INIT;
    config.kind = pair->rank->kind;
    config.count = options.count;
    config.ring_depth = options.ring_depth;
    config.signal_memory = options.signal_memory;
    config.buffer_memory = options.buffer_memory;
    config.own_queue = options.own_queue;

    ccomm_setup_t *setup;
    check_ok(ccomm_setup_begin(pair->rank->comm, 0, &setup));
    ccomm_setup_share(setup, pair->peer, pair->mine);
    ccomm_setup_import(setup, pair->peer, &pair->theirs);
    ccomm_setup_channels(setup, pair->peer, &config, &pair->set);
    if (options.packet_bytes)
        ccomm_setup_packet_buffer(setup, pair->peer, options.packet_bytes, &config, &pair->buffer);
    check_ok(ccomm_setup_finish(setup));
}

pair_t pair_open(rank_t *rank, pair_options_t options)
{
    ccomm_rank_info_t place = CCOMM_RANK_INFO_INIT;
    check_ok(ccomm_comm_rank_info(rank->comm, rank->index, &place));
    if (rank->kind == CCOMM_CHANNEL_MEMORY && place.node_count > 1 && !options.with_self)
        rank_skip(rank, "a memory channel cannot reach another node");

    pair_t pair = {.rank = rank, .peer = options.with_self ? rank->index : rank->peer};
    pair.mine =
        options.region ? options.region : region_alloc(rank, REGION_BYTES, options.region_kind);
    set_up(&pair, options);
    check_ok(ccomm_memory_ref(pair.mine, &pair.local));
    check_ok(ccomm_memory_ref(pair.theirs, &pair.remote));
    check_ok(ccomm_channel_set_handle(pair.set, 0, &pair.channel));
    check_equal(pair.channel.kind, rank->kind);
    check_equal(pair.channel.peer, pair.peer);
    if (pair.buffer)
        check_ok(ccomm_packet_buffer_handle(pair.buffer, &pair.packets));
    if (!options.hurried)
        ranks_meet(rank);
    return pair;
}

pair_t pair_open_registered(rank_t *rank, void *address, size_t bytes)
{
    ccomm_memory_t *region;
    check_ok(ccomm_memory_register(rank->context, address, bytes, &region));
    pair_t pair = pair_open(rank, (pair_options_t){.region = region});
    ccomm_link_t link = pair_info(&pair, 0).link;
    bool needs_mapping = link == CCOMM_LINK_AUTO;
    ccomm_memory_info_t info = CCOMM_MEMORY_INFO_INIT;
    check_ok(ccomm_memory_info(region, &info));
    if (needs_mapping && rank->own_process && info.kind == CCOMM_MEMORY_HOST) {
        check(!pair.remote.address);
        rank_skip(rank, "another process cannot map registered host memory");
    }
    return pair;
}

void pair_close(const pair_t *pair)
{
    ranks_meet(pair->rank);
    check_ok(ccomm_channel_set_close(pair->set));
    check_ok(ccomm_memory_close(pair->theirs));
    ranks_meet(pair->rank);
    check_ok(ccomm_memory_close(pair->mine));
    ranks_meet(pair->rank);
}

script_t *script_new(const pair_t *pair)
{
    script_t *script = calloc(1, sizeof *script);
    check(script);
    script->channel = pair->channel;
    script->packets = pair->packets;
    script->rounds = 1;
    return script;
}

step_t *script_add(script_t *script, step_t step)
{
    check(script->count < SCRIPT_MAX_STEPS);
    script->steps[script->count] = step;
    return &script->steps[script->count++];
}

void script_give_barrier(script_t *script, rank_t *rank, int teams)
{
    ccomm_block_barrier_t *barrier;
    check_ok(ccomm_block_barrier_create(rank->comm, teams, &barrier));
    check_ok(ccomm_block_barrier_handle(barrier, &script->blocks));
}

launch_t *script_start(const pair_t *pair, const layout_t *layout, script_t *script)
{
    shape_t shape = layout->shape;
    if (!pair->rank->on_gpu)
        shape.blocks = layout_teams(layout);
    script->team = layout->team;
    size_t bytes = offsetof(script_t, steps) + script->count * sizeof(step_t);
    launch_t *launch = launch_start(pair->rank, &script_kernel, shape, script, bytes);
    free(script);
    return launch;
}

void script_run(const pair_t *pair, const layout_t *layout, script_t *script)
{
    launch_finish(script_start(pair, layout, script));
}

void step_run(const pair_t *pair, const layout_t *layout, step_t step)
{
    script_t *script = script_new(pair);
    script_add(script, step);
    script_run(pair, layout, script);
}

step_t *add_local(script_t *script, const pair_t *pair, op_t op, uint64_t local, uint64_t bytes)
{
    return ADD(script, op, .local = ccomm_ref_at(pair->local, local), .bytes = bytes);
}

step_t *add_copy(script_t *script, const pair_t *pair, op_t op, uint64_t remote, uint64_t local,
                 uint64_t bytes)
{
    step_t *step = add_local(script, pair, op, local, bytes);
    step->remote = ccomm_ref_at(pair->remote, remote);
    return step;
}

step_t *add_fill(script_t *script, const pair_t *pair, uint64_t local, uint64_t bytes)
{
    step_t *step = add_local(script, pair, OP_FILL, local, bytes);
    step->value = pattern_of(pair->rank->index);
    ADD(script, OP_TEAM_SYNC);
    return step;
}

step_t *add_verify(script_t *script, const pair_t *pair, uint64_t local, uint64_t bytes)
{
    step_t *step = add_local(script, pair, OP_VERIFY, local, bytes);
    step->value = pattern_of(pair->peer);
    return step;
}

void add_handshake(script_t *script)
{
    ADD(script, OP_FLUSH);
    ADD(script, OP_SIGNAL);
    ADD(script, OP_WAIT);
}

void add_exchange(script_t *script, const pair_t *pair, uint64_t bytes)
{
    add_fill(script, pair, SOURCE, bytes);
    add_copy(script, pair, OP_PUT_SIGNAL, INBOX, SOURCE, bytes);
    ADD(script, OP_WAIT);
    add_verify(script, pair, INBOX, bytes);
    add_handshake(script);
}

void add_packet_exchange(script_t *script, const pair_t *pair, uint64_t bytes)
{
    add_fill(script, pair, SOURCE, bytes);
    add_local(script, pair, OP_SEND, SOURCE, bytes);
    add_local(script, pair, OP_RECEIVE, FETCHED, bytes);
    add_verify(script, pair, FETCHED, bytes);
}

void pair_exchange(const pair_t *pair, const layout_t *layout, unsigned rounds)
{
    script_t *script = script_new(pair);
    script->rounds = rounds;
    add_exchange(script, pair, 4099);
    script_run(pair, layout, script);
}

void check_channel_poisoned(const pair_t *pair, ccomm_status_t status)
{
    script_t *script = script_new(pair);
    for (op_t op = OP_PUT_VALUE; op <= OP_POLL; op++)
        add_copy(script, pair, op, INBOX, INBOX, 0)->expect = status;
    script_run(pair, &one_block, script);
    check_equal(pair_info(pair, 0).status, status);
}
