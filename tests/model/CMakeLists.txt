ccomm_test_program(test_model_network test_network.c)
target_link_libraries(test_model_network PRIVATE ccomm_static)
ccomm_test(model-network COMMAND test_model_network)

ccomm_test_program(test_model_queue test_queue.c)
target_link_libraries(test_model_queue PRIVATE ccomm_static)
target_link_options(test_model_queue PRIVATE LINKER:--wrap=cc_now)
ccomm_test(model-queue COMMAND test_model_queue)
ccomm_fake_cuda_test(model-queue-fake-gpu COMMAND test_model_queue fake)

ccomm_ranks_program(test_model_link test_link.c)
ccomm_ranks_tests(model-link test_model_link DEVICES cpu gpu)

# The channel suite's port tests. Processes add only the passing of descriptors, which
# model-link-cpu-procs covers.
ccomm_test(model-channels-cpu-threads COMMAND test_channels --device cpu --scale 10 /port)
ccomm_test(model-channels-gpu-threads GPU COMMAND test_channels --device gpu --scale 25 /port)
set_property(TEST model-channels-cpu-threads model-channels-gpu-threads APPEND PROPERTY ENVIRONMENT
             CCOMM_RANKS_PER_NODE=1 CCOMM_NETWORK_MODEL=10us,12.5GB/s)

if(CCOMM_BUILD_PROGRAMS)
    ccomm_test(model-programs COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/programs.sh
               $<TARGET_FILE:ccomm-bench> $<TARGET_FILE:ccomm-info>)
    ccomm_test(model-two-hosts COMMAND bash ${PROJECT_SOURCE_DIR}/tests/tcp/two_hosts.sh
               $<TARGET_FILE:ccomm-bench> 4)
    set_property(TEST model-two-hosts APPEND PROPERTY ENVIRONMENT CCOMM_NETWORK_MODEL=10us,1GB/s)
    set_tests_properties(model-two-hosts PROPERTIES PASS_REGULAR_EXPRESSION
                         "is on another host, and CCOMM_NETWORK_MODEL")
endif()
