# fake_driver(TARGET FILE SOURCE...) builds libFILE in a folder of its own, which nothing finds by
# accident.
function(fake_driver name file)
    add_library(${name} MODULE ${ARGN})
    target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src
                                               ${PROJECT_SOURCE_DIR}/tests)
    target_link_libraries(${name} PRIVATE Threads::Threads)
    set_target_properties(${name} PROPERTIES OUTPUT_NAME ${file} SUFFIX ""
                          LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/${name})
endfunction()

fake_driver(fake_cuda cuda.so.1 contexts.c kernels.c memory.c streams.c virtual_memory.c)
fake_driver(incomplete_cuda cuda.so.1 incomplete_driver.c)

# ccomm_fake_cuda_test(NAME [ENVIRONMENT VARIABLE=VALUE...] [DRIVER TARGET] COMMAND TARGET ARG...)
# is ccomm_test() against the fake driver. fake_cuda.h lists the variables.
function(ccomm_fake_cuda_test name)
    cmake_parse_arguments(PARSE_ARGV 1 test "" "DRIVER" "COMMAND;ENVIRONMENT")
    if(NOT test_DRIVER)
        set(test_DRIVER fake_cuda)
    endif()
    list(GET test_COMMAND 0 program)
    add_dependencies(${program} ${test_DRIVER})
    ccomm_test(${name} COMMAND ${test_COMMAND})
    set_property(TEST ${name} APPEND PROPERTY ENVIRONMENT ${test_ENVIRONMENT})
    set_property(TEST ${name} APPEND PROPERTY ENVIRONMENT_MODIFICATION
                 LD_LIBRARY_PATH=path_list_prepend:$<TARGET_FILE_DIR:${test_DRIVER}>)
endfunction()
