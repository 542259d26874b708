ccomm_ranks_program(test_host_ops ends.c kernel.cu main.c test_endings.c test_refusals.c
                    test_transfers.c)
if(CCOMM_HAVE_CUDA)
    target_sources(test_host_ops PRIVATE test_streams.c)
endif()
ccomm_ranks_tests(host-ops test_host_ops DEVICES cpu gpu mixed)
ccomm_ranks_tests(host-ops-tcp test_host_ops DEVICES cpu gpu ARGS /port)
set_property(TEST host-ops-tcp-cpu-threads host-ops-tcp-cpu-procs host-ops-tcp-gpu-threads
                  host-ops-tcp-gpu-procs APPEND PROPERTY ENVIRONMENT CCOMM_RANKS_PER_NODE=1)

ccomm_test_program(test_host_ops_driver fake_driver_test.c)
target_compile_definitions(test_host_ops_driver PRIVATE HAVE_KERNELS=$<BOOL:${CCOMM_HAVE_CUDA}>)
target_link_libraries(test_host_ops_driver PRIVATE ccomm_static ${CMAKE_DL_LIBS})
target_link_options(test_host_ops_driver PRIVATE
                    LINKER:--wrap=cc_device_bind_thread,--wrap=cc_kernel_launch)
ccomm_fake_cuda_test(host-ops-fake-driver COMMAND test_host_ops_driver)
