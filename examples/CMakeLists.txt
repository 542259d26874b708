# Each example is one source. The C compiler builds it for CPU ranks, and nvcc, as NAME-gpu, for a
# GPU if the machine has one.
function(ccomm_example target source)
    add_executable(${target} ${source})
    target_link_libraries(${target} PRIVATE ccomm Threads::Threads)
endfunction()

foreach(kind memory port)
    set(source ${CMAKE_CURRENT_SOURCE_DIR}/${kind}_ping_pong.c)
    ccomm_example(${kind}-ping-pong ${source})
    if(CCOMM_HAVE_CUDA)
        file(CONFIGURE OUTPUT ${kind}_ping_pong.cu
             CONTENT "#include \"${source}\" // NOLINT(bugprone-suspicious-include)\n")
        ccomm_example(${kind}-ping-pong-gpu ${CMAKE_CURRENT_BINARY_DIR}/${kind}_ping_pong.cu)
    endif()
endforeach()
