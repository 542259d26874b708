ccomm_ranks_program(test_channels main.c model.c pair.c script_kernel.cu test_batches.c
                    test_copies.c test_departures.c test_memory.c test_ordering.c test_packets.c
                    test_refusals.c test_signals.c test_stalls.c test_wraps.c)
if(CCOMM_HAVE_CUDA)
    target_sources(test_channels PRIVATE test_cuda.c)
endif()
ccomm_ranks_tests(channels test_channels DEVICES cpu gpu mixed ARGS --patience 20)

ccomm_test_program(test_gpu_copy_code test_gpu_copy_code.c)
ccomm_test(gpu-copy-code COMMAND test_gpu_copy_code)

# Each header alone, and the kernel that calls the whole device API, as a strict user would build.
file(GLOB headers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/include/ccomm/*.h)
set(strictly -Wall -Wextra -Wpedantic -Wshadow -Werror -fsyntax-only
             -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/tests)
set(kernel ${CMAKE_CURRENT_SOURCE_DIR}/script_kernel.cu)
ccomm_test(headers-c11
           COMMAND ${CMAKE_C_COMPILER} -std=c11 ${strictly} -x c-header ${headers} -x c ${kernel})
find_program(CCOMM_TEST_CXX NAMES c++ g++ clang++)
if(CCOMM_TEST_CXX)
    ccomm_test(headers-c++17 COMMAND ${CCOMM_TEST_CXX} -std=c++17 ${strictly}
                                     -x c++-header ${headers} -x c++ ${kernel})
else()
    ccomm_test(headers-c++17 COMMAND sh -c "echo 'skipped, because there is no c++' && exit 77")
endif()
