#include "requests/kernel.h"

CCOMM_INLINE ccomm_status_t take_step(kernel_self_t self, const script_t *script, action_t action,
                                      uint32_t number)
{
    ccomm_team_t block = self.block;
    ccomm_channel_t port = script->port;
    region_t *region = (region_t *)script->mine.address;
    switch (action) {
    case FILL:
        for (uint32_t i = block.rank; i < WORDS; i += block.size)
            region->source[i] = pattern(number, i);
        return CCOMM_OK;
    case PUT:
        return ccomm_port_put(block, port, ccomm_ref_at(script->theirs, offsetof(region_t, target)),
                              script->mine, sizeof region->source);
    case GET:
        return ccomm_port_get(block, port, ccomm_ref_at(script->mine, offsetof(region_t, fetched)),
                              script->theirs, sizeof region->source);
    case REQUEST:
        return ccomm_port_request(block, port, number, value_of(number, self.block_index, 0),
                                  value_of(number, self.block_index, 1),
                                  value_of(number, self.block_index, 2));
    case SIGNAL:
        return ccomm_port_signal(block, port);
    case WAIT:
        return ccomm_wait(block, port);
    case FLUSH:
        return ccomm_port_flush(block, port);
    case CHECK_TARGET:
        for (uint32_t i = block.rank; i < WORDS; i += block.size)
            KERNEL_CHECK(self, region->target[i], pattern(number, i), i);
        return CCOMM_OK;
    default:
        KERNEL_CHECK(self, action == CHECK_WORD ? region->word : region->reply, number, action);
        return CCOMM_OK;
    }
}

CCOMM_INLINE void play(kernel_self_t self, const script_t *script)
{
    for (uint32_t round = 0; round < script->rounds; round++)
        for (const step_t *step = script->steps; step->action != END; step++)
            if (!KERNEL_CHECK(self, take_step(self, script, step->action, round + step->number),
                              step->status, step - script->steps))
                return;
}
DEFINE_KERNEL(script_kernel, play, script_t);
