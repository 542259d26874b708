find_program(CCOMM_TEST_PYTHON python3)
if(CCOMM_HAVE_CUDA AND CCOMM_TEST_PYTHON)
    ccomm_tools_test(ptx-ordering COMMAND ${CCOMM_TEST_PYTHON} -B
                     ${CMAKE_CURRENT_SOURCE_DIR}/test_ordering.py ${CMAKE_CUDA_COMPILER})
    # With ccache as the launcher, this compiles nothing while the device API stays the same.
    ccomm_tools_test(ptx-registers COMMAND ${CCOMM_TEST_PYTHON} -B
                     ${CMAKE_CURRENT_SOURCE_DIR}/registers.py
                     ${CMAKE_CUDA_COMPILER_LAUNCHER} ${CMAKE_CUDA_COMPILER})
    set_tests_properties(ptx-registers PROPERTIES COST 100)
else()
    foreach(name ptx-ordering ptx-registers)
        ccomm_tools_test(${name} COMMAND sh -c "echo 'skipped: it needs nvcc and python3' && exit 77")
    endforeach()
endif()
