cmake_minimum_required(VERSION 3.22)

file(STRINGS include/ccomm/status.h version_lines REGEX "^#define CCOMM_VERSION_")
string(REGEX MATCHALL "[0-9]+" version_parts "${version_lines}")
list(JOIN version_parts "." version)
project(ccomm VERSION ${version} LANGUAGES C)

option(CCOMM_BUILD_TESTS "Build the tests, which need CMocka" OFF)
option(CCOMM_BUILD_PROGRAMS "Build ccomm-bench and the examples" ${PROJECT_IS_TOP_LEVEL})
option(CCOMM_CUDA "Build the kernels of tests and programs, if nvcc is found" ON)
option(CCOMM_WERROR "Treat compiler warnings as errors" OFF)
set(CCOMM_SANITIZE "" CACHE STRING "Sanitizers to build with: address,undefined or thread")

include(cmake/Compilers.cmake)

add_subdirectory(src)
if(CCOMM_BUILD_PROGRAMS)
    add_subdirectory(bench)
    add_subdirectory(examples)
endif()
if(CCOMM_BUILD_TESTS)
    enable_testing()
    add_subdirectory(tests)
endif()
