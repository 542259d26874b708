set(python none)
if(CCOMM_PYTHON)
    set(python ${Python_EXECUTABLE})
endif()
set(run bash ${CMAKE_CURRENT_SOURCE_DIR}/run.sh ${python} ${PROJECT_BINARY_DIR})

ccomm_test(python-cpu COMMAND ${run} cpu)
# One of its tests starts mpirun.
set_tests_properties(python-cpu PROPERTIES COST 1000 PROCESSORS 2 TIMEOUT 1200 RESOURCE_LOCK mpirun)
if(CCOMM_HAVE_CUDA)
    ccomm_test(python-gpu GPU COMMAND ${run} cuda)
    set_tests_properties(python-gpu PROPERTIES TIMEOUT 1200)
endif()
