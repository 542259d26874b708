ccomm_ranks_program(test_nccl main.c member.c test_creation.c test_failures.c test_groups.c
                    test_memory.c test_operations.c test_programs.c)
target_link_libraries(test_nccl PRIVATE ccomm_nccl)
ccomm_ranks_tests(nccl test_nccl DEVICES cpu gpu)
# The library takes a GPU wherever it sees one.
set_property(TEST nccl-cpu-threads nccl-cpu-procs APPEND PROPERTY ENVIRONMENT CUDA_VISIBLE_DEVICES=)

if(CCOMM_HAVE_CUDA)
    target_sources(test_nccl PRIVATE test_gpu.c)
    ccomm_ranks_program(nccl_overhead overhead.c member.c)
    target_link_libraries(nccl_overhead PRIVATE ccomm_nccl ccomm_collectives_static)

    set(hints ENV NCCL_HOME ${CUDAToolkit_LIBRARY_ROOT} ${CUDAToolkit_BIN_DIR}/..)
    find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${hints} PATH_SUFFIXES include)
    find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 HINTS ${hints} PATH_SUFFIXES lib lib64)
    if(NCCL_INCLUDE_DIR AND NCCL_LIBRARY)
        file(STRINGS ${NCCL_INCLUDE_DIR}/nccl.h same_level REGEX "NCCL_VERSION_CODE 22809$")
    endif()
endif()

if(same_level AND NOT CCOMM_SANITIZE)
    ccomm_test_program(test_nccl_header test_header.c installed_facts.c)
    target_link_libraries(test_nccl_header PRIVATE ccomm_nccl ccomm)
    add_executable(nccl_caller caller.c)
    target_link_libraries(nccl_caller PRIVATE ${NCCL_LIBRARY})
    # An RPATH, unlike a RUNPATH, would come before LD_LIBRARY_PATH.
    target_link_options(nccl_caller PRIVATE LINKER:--enable-new-dtags)
    foreach(program test_nccl_header nccl_caller)
        target_include_directories(${program} SYSTEM PRIVATE ${NCCL_INCLUDE_DIR}
                                   ${CUDAToolkit_INCLUDE_DIRS})
    endforeach()
    ccomm_test(nccl-header COMMAND test_nccl_header)
    ccomm_test(nccl-substitution COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/substitution.sh
               $<TARGET_FILE:ccomm_nccl> ${NCCL_LIBRARY} $<TARGET_FILE:nccl_caller>)
else()
    foreach(name nccl-header nccl-substitution)
        ccomm_test(${name} COMMAND sh -c "echo \"$0\"; exit 77" "skipped: it needs a build with \
CUDA and without sanitizers, and NCCL 2.28.9, which NCCL_HOME can name")
    endforeach()
endif()

foreach(program training communication recovery)
    ccomm_test(nccl-pytorch-${program} GPU COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/pytorch/run.sh
               $<TARGET_FILE:ccomm_nccl> ${program})
endforeach()
