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
    foreach(device ${ranks_DEVICES})
        set(label GPU)
        set(threads "")
        set(processes --procs)
        if(device STREQUAL "cpu")
            set(label "")
            shorten_cpu_runs(${name})
        endif()
        set(command ${program} --device ${device} ${ranks_ARGS})
        ccomm_test(${name}-${device}-threads ${label} COMMAND ${command} ${threads})
        ccomm_test(${name}-${device}-procs ${label} COMMAND ${command} ${processes})
        # Their ranks keep two cores busy, where most other tests wait or have one thread.
        set_tests_properties(${name}-${device}-threads ${name}-${device}-procs
                             PROPERTIES PROCESSORS 2)
    endforeach()
endfunction()

# Adds to `threads` and `processes` the options that keep a suite's runs from repeating each other.
macro(shorten_cpu_runs suite)
    # Many rounds give a rare interleaving its chance, which threads in the plain build do at the
    # least cost. Processes run the same loops, and a sanitizer needs only to see each path.
    if(NOT CCOMM_SANITIZE)
        list(APPEND processes --scale 25)
    else()
        list(APPEND processes --scale 10)
        # Each round of these two is another random call, in which UBSan may find something new.
        if(CCOMM_SANITIZE STREQUAL thread OR NOT "${suite}" MATCHES "^(collectives|nccl)$")
            list(APPEND threads --scale 20)
        endif()
        # These layers run the same code whether a peer is a thread or a process. The layers that
        # can tell the difference have suites of their own, which run whole in both ways. The NCCL
        # layer has state for each process, on which more threads meet when ranks are threads.
        if("${suite}" MATCHES "^(collectives|pipe|pipe-tcp|host-ops|host-ops-tcp|primitives)$" OR
           (CCOMM_SANITIZE STREQUAL thread AND "${suite}" STREQUAL nccl))
            list(APPEND processes --only-procs)
        endif()
    endif()
endmacro()
