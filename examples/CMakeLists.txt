function(ccomm_example target source)
    add_executable(${target} ${source})
    target_link_libraries(${target} PRIVATE ccomm Threads::Threads m)
endfunction()

# Each of these is one source. The C compiler builds it for CPU ranks, and nvcc, as NAME-gpu, for a
# GPU if the machine has one.
foreach(name memory_ping_pong port_stream sparse_rows count_rows all_reduce all_reduce_norm moe
             elastic)
    set(source ${CMAKE_CURRENT_SOURCE_DIR}/${name}.c)
    string(REPLACE _ - target ${name})
    ccomm_example(${target} ${source})
    if(CCOMM_HAVE_CUDA)
        file(CONFIGURE OUTPUT ${name}.cu
             CONTENT "#include \"${source}\" // NOLINT(bugprone-suspicious-include)\n")
        ccomm_example(${target}-gpu ${CMAKE_CURRENT_BINARY_DIR}/${name}.cu)
    endif()
endforeach()

foreach(target moe moe-gpu)
    if(TARGET ${target})
        target_link_libraries(${target} PRIVATE ccomm_collectives)
    endif()
endforeach()

# These have no kernel, so one build serves both.
ccomm_example(connect connect.c)
ccomm_example(kv-cache kv_cache.c)
