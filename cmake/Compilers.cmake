# Languages, warnings and sanitizers for every target of the project. Sets CCOMM_HAVE_CUDA.

if(PROJECT_IS_TOP_LEVEL)
    if(NOT CMAKE_BUILD_TYPE)
        set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "The kind of build" FORCE)
    endif()
    set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
endif()
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CUDA_STANDARD 17)
find_package(Threads REQUIRED)

function(ccomm_default_architectures result)
    if(CCOMM_WHEEL)
        # Later GPUs compile the PTX of the last. Toolkits before 12.8 have no sm_100.
        execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
        set(architectures 80-real 90)
        if(known MATCHES sm_100)
            set(architectures 80-real 90-real 100)
        endif()
    else()
        # This machine's GPUs, or Hopper where there is none to ask.
        execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                        OUTPUT_VARIABLE capabilities RESULT_VARIABLE failed ERROR_QUIET)
        string(REPLACE "." "" capabilities "${capabilities}")
        string(REGEX MATCHALL "[0-9]+" architectures "${capabilities}")
        if(failed OR NOT architectures)
            set(architectures 90)
        endif()
        list(REMOVE_DUPLICATES architectures)
    endif()
    set(${result} ${architectures} PARENT_SCOPE)
endfunction()

set(CCOMM_HAVE_CUDA OFF)
if(CCOMM_CUDA)
    find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
                 PATH_SUFFIXES bin)
    # pip installs a toolkit among the build's packages, whose folder ends CMAKE_PREFIX_PATH. The
    # machine's own comes first, because it is more likely to suit the driver.
    if(CCOMM_WHEEL AND NOT CMAKE_CUDA_COMPILER AND CMAKE_PREFIX_PATH)
        list(GET CMAKE_PREFIX_PATH -1 packages)
        if(EXISTS ${packages}/nvidia/cu13/bin/nvcc)
            set(CMAKE_CUDA_COMPILER ${packages}/nvidia/cu13/bin/nvcc)
        endif()
    endif()
    # PyPI's nvcc looks for libraries in lib64, and CMake for a libcudart.so. Its toolkit has neither.
    if(CMAKE_CUDA_COMPILER MATCHES "^(.*/nvidia/cu13)/bin/nvcc$")
        string(APPEND CMAKE_CUDA_FLAGS_INIT " -L${CMAKE_MATCH_1}/lib")
        set(CUDA_CUDART ${CMAKE_MATCH_1}/lib/libcudart.so.13)
    endif()
    if(CMAKE_CUDA_COMPILER)
        if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
            ccomm_default_architectures(architectures)
            set(CMAKE_CUDA_ARCHITECTURES ${architectures} CACHE STRING "GPUs to build for")
        endif()
        enable_language(CUDA)
        find_package(CUDAToolkit REQUIRED)
        set(CCOMM_HAVE_CUDA ON)
    else()
        message(STATUS "nvcc was not found, so tests, programs and host-issued operations will "
                       "run on CPU ranks alone")
    endif()
endif()

add_compile_definitions($<$<COMPILE_LANGUAGE:C>:_GNU_SOURCE>)
add_compile_options(
    "$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Wpedantic;-Wshadow;-Wvla>"
    "$<$<COMPILE_LANGUAGE:C>:-Wstrict-prototypes;-Wmissing-prototypes>"
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra>")
if(CCOMM_WERROR)
    add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Werror>"
                        "$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings;-Xcompiler=-Werror>")
endif()
if(CCOMM_SANITIZE)
    set(sanitize -fsanitize=${CCOMM_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
    # The device API forces its calls inline, and a kernel then takes ten times as long to
    # instrument. A sanitizer checks the same accesses whether or not they are inlined.
    list(APPEND sanitize -Dalways_inline=unused)
    add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${sanitize}>")
    add_link_options(-fsanitize=${CCOMM_SANITIZE})
endif()

# For the folders that are added after it, on a machine that has no GPU to run their kernels.
macro(ccomm_build_quickly)
    foreach(flags CMAKE_C_FLAGS_RELWITHDEBINFO CMAKE_CUDA_FLAGS_RELWITHDEBINFO)
        string(REPLACE " -g " " " ${flags} "${${flags}}")
    endforeach()
    # Without optimisation, nvcc compiles the GPU's code in a sixth of the time.
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
        add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:--Ofast-compile=max>)
    endif()
endmacro()
