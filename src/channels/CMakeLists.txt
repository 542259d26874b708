ccomm_layer(channels block_barrier.c counters.c cpu_wait.c handlers.c mesh.c port.c proxy.c
            set_lifecycle.c)
add_subdirectory(host)
