find_path(CMOCKA_INCLUDE_DIR cmocka.h)
find_library(CMOCKA_LIBRARY cmocka)
if(NOT CMOCKA_INCLUDE_DIR OR NOT CMOCKA_LIBRARY)
    message(FATAL_ERROR "The tests need CMocka: apt-get install libcmocka-dev")
endif()
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
find_program(CCOMM_TEST_CLANG NAMES clang-22 clang DOC "A clang, to test that it builds ccomm too")
set(CCOMM_TEST_OLDEST_CUDA "" CACHE PATH "A CUDA 12.4 toolkit, to test that it builds ccomm too")

# ccomm_test_program(NAME SOURCE...) builds a CMocka program that can include the library's
# internal headers. The caller links the library, or the layers under test.
function(ccomm_test_program name)
    add_executable(${name} ${ARGN})
    target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/include
                               ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
    target_include_directories(${name} SYSTEM PRIVATE ${CMOCKA_INCLUDE_DIR})
    target_link_libraries(${name} PRIVATE ${CMOCKA_LIBRARY} Threads::Threads)
endfunction()

# Only these tests get ThreadSanitizer's wide suppressions, which tsan_processes.supp explains. Add
# one only if all its ranks are separate processes, and another test does the same with threads.
set(ordered_through_other_processes
    "(channels|tcp-forced|tcp-nodes|host-ops-tcp)-[a-z]+-procs"
    "tcp-two-hosts-ipv[46]" "bootstrap[.]own_name" "nccl-api-[a-z]+-procs"
    "ccomm-bench[.][a-z]+[.]measures_as_processes")
list(JOIN ordered_through_other_processes "|" ordered_through_other_processes)

# These have the label `repeat`, which CI leaves out, in a build whose sanitizer has nothing to add.
set(repeats "")
if(CCOMM_SANITIZE)
    list(APPEND repeats
         # They run no code of the build, or only compare declarations.
         "peers[.].*" "hip-declarations" "ccomm-bench[.]cpu[.]is_plotted"
         # tcp-forced-cpu-threads and tcp-nodes-cpu-procs run the same tests on the same link.
         "tcp-forced-cpu-procs" "tcp-nodes-cpu-threads"
         # Other tests run each benchmark, and the code that prints a table or reports wrong bytes.
         "ccomm-bench[.]cpu[.]prints_a_table_by_default"
         "faulty-bench[.]cpu[.]notices_a_missing_byte")
endif()
if(CCOMM_SANITIZE STREQUAL thread)
    list(APPEND repeats
         # They have one thread.
         "gpu-copy-code" "collectives-floats" "device_fake_driver"
         # They start the same threads as tcp-link-cpu, since the fake driver has none.
         "tcp-link-(fake|late)-gpu"
         # It starts the same threads as other tests of ccomm-bench.
         "ccomm-bench[.]cpu[.]measures_as_processes")
endif()
list(JOIN repeats "|" repeats)

# CTest starts these first, so that none of them is left to run alone at the end.
set(longest "(collectives|channels|core|failure)-cpu-threads|.*chaos_notices_each_leak")

# ccomm_test(NAME [GPU] COMMAND ARG...) adds a test that stays on loopback, and off any real NIC.
# A program that cannot run here says why and exits with 77. `ctest -L gpu` runs those marked GPU.
# CI runs several tests at once, so none may use a fixed port or a shared path.
function(ccomm_test name)
    cmake_parse_arguments(PARSE_ARGV 1 test "GPU" "" "COMMAND")
    add_test(NAME ${name} COMMAND ${test_COMMAND})
    set_tests_properties(${name} PROPERTIES TIMEOUT 300 SKIP_RETURN_CODE 77
                         ENVIRONMENT "CCOMM_SOCKET_INTERFACE=lo;CCOMM_VERBS_DEVICE=none")
    # Nor may the machine's or the user's nccl.conf reach it.
    set_property(TEST ${name} APPEND PROPERTY ENVIRONMENT NCCL_CONF_FILE=/dev/null
                 CCOMM_NCCL_SYSTEM_CONF=/dev/null)
    if(CCOMM_SANITIZE STREQUAL thread)
        set(ranks threads)
        if(name MATCHES "^(${ordered_through_other_processes})$")
            set(ranks processes)
        endif()
        set(suppressions ${PROJECT_SOURCE_DIR}/tests/support/tsan_${ranks}.supp)
        # By default it sleeps for a second in every process that exits.
        set_property(TEST ${name} APPEND PROPERTY ENVIRONMENT
                     "TSAN_OPTIONS=atexit_sleep_ms=0 suppressions=${suppressions}")
    endif()
    if(test_GPU)
        set_tests_properties(${name} PROPERTIES LABELS gpu RESOURCE_LOCK gpu)
    elseif(repeats AND name MATCHES "^(${repeats})$")
        set_tests_properties(${name} PROPERTIES LABELS repeat)
    endif()
    if(name MATCHES "^(${longest})$")
        set_tests_properties(${name} PROPERTIES COST 100)
    endif()
    # Two that start together can fail to make Open MPI's folder in /tmp.
    if(name MATCHES mpirun)
        set_property(TEST ${name} APPEND PROPERTY RESOURCE_LOCK mpirun)
    endif()
endfunction()

# ccomm_tools_test(NAME COMMAND ARG...) is ccomm_test() for one that spends most of its time in a
# compiler. `ctest -L tools -j N` runs those side by side.
function(ccomm_tools_test name)
    ccomm_test(${name} ${ARGN})
    set_tests_properties(${name} PROPERTIES LABELS tools TIMEOUT 900)
endfunction()

add_subdirectory(support)
add_subdirectory(base)
add_subdirectory(docs)
add_subdirectory(device)
add_subdirectory(bootstrap)
add_subdirectory(core)
add_subdirectory(groups)
add_subdirectory(channels)
add_subdirectory(failure)
add_subdirectory(mesh)
add_subdirectory(primitives)
add_subdirectory(misuse)
add_subdirectory(tcp)
add_subdirectory(model)
add_subdirectory(pipe)
add_subdirectory(collectives)
add_subdirectory(moe)
add_subdirectory(nccl)
add_subdirectory(stalls)
add_subdirectory(verbs)
add_subdirectory(nccl_api)
add_subdirectory(host_ops)
add_subdirectory(requests)
add_subdirectory(trace)
add_subdirectory(hip)
if(CCOMM_BUILD_PROGRAMS)
    add_subdirectory(programs)
    add_subdirectory(examples)
endif()
# These compile their own programs, so another build's sanitizers would only repeat them. Python
# cannot load a library that has a sanitizer.
if(NOT CCOMM_SANITIZE)
    add_subdirectory(fuzz)
    add_subdirectory(guards)
    add_subdirectory(install)
    add_subdirectory(ptx)
    add_subdirectory(python)
    add_subdirectory(release)
    add_subdirectory(toolchains)
endif()
