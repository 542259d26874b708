ccomm_ranks_program(test_collectives main.c fused_kernel.cu player.c reference.c test_calls.c
                    test_averages.c test_disagreements.c test_spreading.c
                    test_failures.c test_graphs.c test_results.c test_retries.c test_transfers.c
                    test_norm.c test_zero_copy.c trial.c)
if(CCOMM_HAVE_CUDA)
    target_sources(test_collectives PRIVATE persistent_kernel.cu)
endif()
foreach(call memory_alloc memory_write setup_import setup_mesh setup_share)
    target_link_options(test_collectives PRIVATE LINKER:--wrap=ccomm_${call})
endforeach()
target_link_libraries(test_collectives PRIVATE ccomm_collectives_static m)
ccomm_ranks_tests(collectives test_collectives DEVICES cpu ARGS --patience 60)
ccomm_test(collectives-gpu-threads GPU COMMAND test_collectives --device gpu --scale 50)
# Processes take turns on one GPU, which makes every round cost milliseconds.
ccomm_test(collectives-gpu-procs GPU COMMAND test_collectives --device gpu --procs of_2_ranks killed)
ccomm_test(collectives-mixed GPU COMMAND test_collectives --device mixed --scale 50 random_calls
           on_one_sm)

ccomm_test_program(test_collectives_floats test_floats.c reference.c)
target_link_libraries(test_collectives_floats PRIVATE ccomm_collectives m)
ccomm_test(collectives-floats COMMAND test_collectives_floats)
