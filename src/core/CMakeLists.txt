ccomm_layer(core arena.c channel_states.c connection.c context.c errors.c handle.c keys.c
            lifecycle.c memory.c progress.c ranks.c region.c setup.c trace.c)
