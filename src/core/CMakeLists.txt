add_subdirectory(trace)
ccomm_layer(core arena.c children.c comm.c connection.c context.c errors.c handle.c inspect.c keys.c memory.c
            probe.c progress.c ranks.c region.c revocation.c setup.c sharing.c watch.c)
