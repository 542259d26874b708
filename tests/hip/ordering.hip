/*
 * One kernel for each ordering that the device API promises. They never run: scripts/check-hip
 * looks in their machine code for what ordering.txt lists.
 */
#include <ccomm/device.h>

#define KERNEL(name)                                                                          \
    extern "C" __attribute__((global)) void name(ccomm_channel_t channel, ccomm_ref_t remote, \
                                                 ccomm_ref_t local, ccomm_blocks_t blocks,    \
                                                 uint64_t *words)

KERNEL(signal)
{
    ccomm_mem_signal(ccomm_team_thread(), channel);
}

KERNEL(signal_relaxed)
{
    ccomm_mem_signal_relaxed(ccomm_team_thread(), channel);
}

KERNEL(put_value)
{
    ccomm_mem_put_value(ccomm_team_thread(), channel, remote, 1);
}

KERNEL(value32)
{
    ccomm_mem_put_value32(ccomm_team_thread(), channel, remote, 1);
    ccomm_wait_value32(ccomm_team_thread(), channel, (uint32_t *)words, CCOMM_CMP_GE, 1, 0);
}

KERNEL(put_signal)
{
    ccomm_mem_put_signal(ccomm_team_block(), channel, remote, local, 16);
}

KERNEL(wait)
{
    ccomm_wait(ccomm_team_thread(), channel);
}

KERNEL(wait_relaxed)
{
    ccomm_wait_relaxed(ccomm_team_thread(), channel);
}

KERNEL(port_signal)
{
    ccomm_port_signal(ccomm_team_thread(), channel);
}

KERNEL(port_batch)
{
    ccomm_port_batch_t batch = ccomm_port_batch_begin(channel, 1);
    ccomm_port_batch_signal(&batch);
    ccomm_port_batch_end(&batch);
}

KERNEL(flagged_words)
{
    ccomm_words_t loaded = ccomm_load_words(words);
    ccomm_store_words(words + 2, loaded.first, loaded.second);
}

KERNEL(block_sync)
{
    words[ccomm_team_block().rank] = 1;
    ccomm_team_sync(ccomm_team_block());
}

KERNEL(warps_sync)
{
    words[ccomm_team_block().rank] = 1;
    ccomm_team_sync(ccomm_team_warps(0, 2, 1));
}

KERNEL(arrive)
{
    words[1] = 1;
    if (ccomm_arrive(ccomm_team_thread(), words, blocks.count))
        ccomm_mem_signal(ccomm_team_thread(), channel);
}

extern "C" __attribute__((global)) void counter_add(ccomm_counter_t counter)
{
    counter.is_native = 1;
    ccomm_counter_add(ccomm_team_thread(), counter, 1);
}

extern "C" __attribute__((global)) void counter_slots(ccomm_counters_t counters)
{
    counters.slots = 8;
    ccomm_counter_wait(ccomm_team_thread(), counters, 0, 0, 1, 0);
}

KERNEL(blocks_sync)
{
    words[0] = 1;
    ccomm_blocks_sync(ccomm_team_thread(), blocks);
}
