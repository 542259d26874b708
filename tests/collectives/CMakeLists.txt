ccomm_ranks_program(test_collectives main.c fused_kernel.cu player.c reference.c test_calls.c
                    test_averages.c test_disagreements.c test_spreading.c
                    test_failures.c test_graphs.c test_results.c test_retries.c test_transfers.c
                    test_norm.c test_short_calls.c test_zero_copy.c
                    test_local_regions.c test_tuning.c trial.c)
target_compile_definitions(test_collectives PRIVATE
                           TUNING_SAMPLE="${CMAKE_CURRENT_SOURCE_DIR}/tuning-format-1.txt")
if(CCOMM_HAVE_CUDA)
    target_sources(test_collectives PRIVATE dependent_kernel.cu persistent_kernel.cu)
endif()
foreach(call memory_alloc memory_write setup_import setup_mesh setup_share)
    target_link_options(test_collectives PRIVATE LINKER:--wrap=ccomm_${call})
endforeach()
target_link_libraries(test_collectives PRIVATE ccomm_collectives_static m)
ccomm_ranks_tests(collectives test_collectives DEVICES cpu ARGS --patience 60)
ccomm_test(collectives-gpu-threads GPU COMMAND test_collectives --device gpu --scale 50)
# Processes take turns on one GPU, which makes every round cost milliseconds.
ccomm_test(collectives-gpu-procs GPU COMMAND test_collectives --device gpu --procs of_2_ranks killed
           cuda_free)
ccomm_test(collectives-mixed GPU COMMAND test_collectives --device mixed --scale 50 random_calls
           on_one_sm random_norms)

ccomm_test_program(test_collectives_floats test_floats.c reference.c)
target_link_libraries(test_collectives_floats PRIVATE ccomm_collectives m)
ccomm_test(collectives-floats COMMAND test_collectives_floats)

# Its own copy of the CPU executor takes the place of the library's. With these options GCC calls a
# function before each access, and links no runtime.
ccomm_ranks_program(test_collectives_traffic test_traffic.c player.c)
target_link_libraries(test_collectives_traffic PRIVATE ccomm_collectives_static)
target_link_options(test_collectives_traffic PRIVATE LINKER:--wrap=memcpy)
set(counts_accesses 0)
if(CMAKE_C_COMPILER_ID STREQUAL "GNU" AND NOT CCOMM_SANITIZE)
    set(counts_accesses 1)
    add_library(counted_executor OBJECT ${PROJECT_SOURCE_DIR}/src/collectives/cpu.c)
    target_include_directories(counted_executor PRIVATE ${PROJECT_SOURCE_DIR}/include)
    target_compile_options(counted_executor PRIVATE -O1 -fno-math-errno -fsanitize=kernel-address
                           --param=asan-instrumentation-with-call-threshold=0)
    target_link_libraries(test_collectives_traffic PRIVATE counted_executor)
endif()
target_compile_definitions(test_collectives_traffic PRIVATE COUNTS_ACCESSES=${counts_accesses})
ccomm_test(collectives-traffic COMMAND test_collectives_traffic --patience 60)
