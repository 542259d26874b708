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

# ccomm_test(NAME [GPU] COMMAND ARG...) adds a test that stays on loopback, and off any real NIC.
# A program that cannot run here says why and exits with 77. `ctest -L gpu` runs those marked GPU.
function(ccomm_test name)
    cmake_parse_arguments(PARSE_ARGV 1 test "GPU" "" "COMMAND")
    add_test(NAME ${name} COMMAND ${test_COMMAND})
    set_tests_properties(${name} PROPERTIES TIMEOUT 300 SKIP_RETURN_CODE 77
                         ENVIRONMENT "CCOMM_SOCKET_INTERFACE=lo;CCOMM_VERBS_DEVICE=none")
    if(CCOMM_SANITIZE STREQUAL thread)
        set(ranks processes)
        if(name MATCHES "-threads$")
            set(ranks threads)
        endif()
        set(suppressions ${PROJECT_SOURCE_DIR}/tests/support/tsan_${ranks}.supp)
        # By default it sleeps for a second in every process that exits.
        set_property(TEST ${name} APPEND PROPERTY ENVIRONMENT
                     "TSAN_OPTIONS=atexit_sleep_ms=0 suppressions=${suppressions}")
    endif()
    if(test_GPU)
        set_tests_properties(${name} PROPERTIES LABELS gpu RESOURCE_LOCK gpu)
    endif()
endfunction()

# ccomm_tools_test(NAME COMMAND ARG...) is ccomm_test() for one that keeps a compiler busy and waits
# for no rank. `ctest -L tools -j N` runs those side by side.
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
add_subdirectory(tcp)
add_subdirectory(pipe)
add_subdirectory(collectives)
add_subdirectory(nccl)
add_subdirectory(verbs)
add_subdirectory(host_ops)
add_subdirectory(trace)
add_subdirectory(hip)
if(CCOMM_BUILD_PROGRAMS)
    add_subdirectory(programs)
    add_subdirectory(examples)
endif()
# These compile their own programs, so another build's sanitizers would only repeat them.
if(NOT CCOMM_SANITIZE)
    add_subdirectory(fuzz)
    add_subdirectory(guards)
    add_subdirectory(install)
    add_subdirectory(toolchains)
endif()
