#include <ccomm/device.h>

/* Each region is `bytes` to send, and then as many to receive. */
extern "C" __global__ void exchange(ccomm_channel_t channel, ccomm_ref_t theirs, ccomm_ref_t mine,
                                    size_t bytes)
{
    ccomm_team_t block = ccomm_team_block();
    ccomm_put_signal(block, channel, ccomm_ref_at(theirs, bytes), mine, bytes);
    ccomm_flush(block, channel);
    ccomm_wait(block, channel);
}
