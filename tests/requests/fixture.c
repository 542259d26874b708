#include "requests/fixture.h"

#include <stdlib.h>
#include <string.h>

end_t *end_open(rank_t *rank, int ring_depth)
{
    static end_t ends[MAX_TEST_RANKS];
    end_t *end = &ends[rank->index];
    *end = (end_t){.rank = rank};
    check_ok(ccomm_memory_alloc(rank->context, sizeof(region_t), CCOMM_MEMORY_HOST, &end->memory));
    ccomm_memory_info_t info = CCOMM_MEMORY_INFO_INIT;
    check_ok(ccomm_memory_info(end->memory, &info));
    end->region = info.host_address;

    ccomm_channel_config_t config = CCOMM_CHANNEL_CONFIG_INIT;
    config.kind = rank->kind == CCOMM_CHANNEL_MEMORY ? CCOMM_CHANNEL_MEMORY : CCOMM_CHANNEL_PORT;
    config.count = PORTS;
    config.ring_depth = ring_depth;
    ccomm_setup_t *setup;
    check_ok(ccomm_setup_begin(rank->comm, 0, &setup));
    ccomm_setup_share(setup, rank->peer, end->memory);
    ccomm_setup_import(setup, rank->peer, &end->import);
    ccomm_setup_channels(setup, rank->peer, &config, &end->set);
    ccomm_status_t status = ccomm_setup_finish(setup);
    if (status == CCOMM_ERR_UNSUPPORTED && rank->kind == CCOMM_CHANNEL_MEMORY)
        rank_skip(rank, "memory channels cannot reach the peer");
    check_ok(status);
    check_ok(ccomm_memory_ref(end->memory, &end->mine));
    check_ok(ccomm_memory_ref(end->import, &end->theirs));
    ranks_meet(rank);
    return end;
}

launch_t *end_start(const end_t *end, int index, uint32_t blocks, uint32_t rounds,
                    const step_t *steps)
{
    script_t script = {.mine = end->mine, .theirs = end->theirs, .rounds = rounds};
    check_ok(ccomm_channel_set_handle(end->set, index, &script.port));
    for (int i = 0; steps[i].action != END; i++) {
        check(i < MAX_STEPS);
        script.steps[i] = steps[i];
    }
    shape_t shape = {.blocks = blocks, .threads = {96}, .cpu_threads = blocks == 1 ? 2 : 1};
    return launch_start(end->rank, &script_kernel, shape, &script, sizeof script);
}

void end_run(const end_t *end, int index, const step_t *steps)
{
    launch_finish(end_start(end, index, 1, 1, steps));
}

ccomm_channel_info_t end_info(const end_t *end, int index)
{
    ccomm_channel_info_t info = CCOMM_CHANNEL_INFO_INIT;
    check_ok(ccomm_channel_set_info(end->set, index, &info));
    return info;
}

ccomm_status_t hold(void *argument, const ccomm_request_t *request)
{
    (void)request;
    end_t *end = argument;
    end->entered++;
    await(end->is_released);
    end->left++;
    return CCOMM_OK;
}

void end_enter(end_t *end, int index, ccomm_request_fn handler)
{
    unsigned before = end->entered;
    check_ok(ccomm_port_set_handler(end->set, index, handler, end));
    end_run(end, index, STEPS(DO(REQUEST)));
    await(end->entered > before);
}

void end_release(end_t *end)
{
    end->is_released = true;
    await(end->left == end->entered);
}
