add_library(test_ranks STATIC check.c cpu_runner.c crew.c launch.c ranks.c suite.c)
target_include_directories(test_ranks PUBLIC ${PROJECT_SOURCE_DIR}/include
                                             ${PROJECT_SOURCE_DIR}/tests)
target_include_directories(test_ranks SYSTEM PRIVATE ${CMOCKA_INCLUDE_DIR})
target_compile_definitions(test_ranks PUBLIC TESTS_HAVE_CUDA=$<BOOL:${CCOMM_HAVE_CUDA}>)
target_link_libraries(test_ranks PUBLIC ccomm_static ${CMOCKA_LIBRARY} Threads::Threads)
if(CCOMM_HAVE_CUDA)
    target_sources(test_ranks PRIVATE gpu_runner.c)
    target_link_libraries(test_ranks PUBLIC CUDA::cudart_static)
endif()

# ccomm_ranks_program(NAME SOURCE...) builds a program on ranks.h, linked with the static library.
# Without nvcc, its .cu files build as C.
function(ccomm_ranks_program name)
    if(NOT CCOMM_HAVE_CUDA)
        set(kernels ${ARGN})
        list(FILTER kernels INCLUDE REGEX "\\.cu$")
        set_source_files_properties(${kernels} PROPERTIES LANGUAGE C)
    endif()
    ccomm_test_program(${name} ${ARGN})
    target_link_libraries(${name} PRIVATE test_ranks)
endfunction()

# ccomm_ranks_tests(NAME PROGRAM DEVICES cpu|gpu|mixed... [ARGS ARG...]) adds the tests
# NAME-DEVICE-threads and NAME-DEVICE-procs.
function(ccomm_ranks_tests name program)
    cmake_parse_arguments(PARSE_ARGV 2 ranks "" "" "DEVICES;ARGS")
    # Many rounds give a rare interleaving its chance, which the plain build does at less cost. A
    # sanitizer needs only to see each path, and processes repeat the threads' rounds and seeds.
    if(CCOMM_SANITIZE)
        set(process_scale --scale 10)
    endif()
    if(CCOMM_SANITIZE STREQUAL thread)
        set(thread_scale --scale 20)
    endif()
    foreach(device ${ranks_DEVICES})
        set(label GPU)
        if(device STREQUAL "cpu")
            set(label "")
        endif()
        set(command ${program} --device ${device} ${ranks_ARGS})
        ccomm_test(${name}-${device}-threads ${label} COMMAND ${command} ${thread_scale})
        ccomm_test(${name}-${device}-procs ${label} COMMAND ${command} --procs ${process_scale})
        # Their ranks keep two cores busy, where most other tests wait or have one thread.
        set_tests_properties(${name}-${device}-threads ${name}-${device}-procs
                             PROPERTIES PROCESSORS 2)
    endforeach()
endfunction()
