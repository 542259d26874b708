ccomm_layer(channels block_barrier.c channel_set.c cpu_wait.c decode.c packet_buffer.c port.c
            pipe.c port_trace.c proxy.c set.c
            mesh.c mesh_request.c mesh_table.c)
add_subdirectory(host)
