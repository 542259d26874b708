ccomm_ranks_program(test_channels main.c model.c pair.c script_kernel.cu test_batches.c
                    test_copies.c test_cursors.c test_departures.c test_memory.c test_ordering.c
                    test_packets.c test_refusals.c test_signals.c test_stalls.c test_wraps.c)
if(CCOMM_HAVE_CUDA)
    target_sources(test_channels PRIVATE test_cuda.c)
endif()
ccomm_ranks_tests(channels test_channels DEVICES cpu gpu mixed ARGS --patience 20)

ccomm_test_program(test_gpu_copy_code test_gpu_copy_code.c)
ccomm_test(gpu-copy-code COMMAND test_gpu_copy_code)
