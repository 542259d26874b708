ccomm_layer(core active_messages.c arena.c channel_states.c comm.c connection.c context.c errors.c
            host_messages.c keys.c lifecycle.c memory.c progress.c region.c setup.c trace.c)
