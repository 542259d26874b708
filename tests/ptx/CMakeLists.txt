find_program(CCOMM_PYTHON python3)
if(CCOMM_HAVE_CUDA AND CCOMM_PYTHON)
    ccomm_tools_test(ptx-ordering COMMAND ${CCOMM_PYTHON} -B
                     ${CMAKE_CURRENT_SOURCE_DIR}/test_ordering.py ${CMAKE_CUDA_COMPILER})
else()
    ccomm_tools_test(ptx-ordering COMMAND
                     sh -c "echo 'skipped: it needs nvcc and python3' && exit 77")
endif()
