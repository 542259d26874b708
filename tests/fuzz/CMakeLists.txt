# The script builds them, since libFuzzer needs clang whatever compiles the rest.
foreach(target bootstrap tcp)
    ccomm_tools_test(fuzz-${target} COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/fuzz.sh ${target}
                     ${CMAKE_CURRENT_BINARY_DIR}/${target} -seed=1 -runs=10000)
endforeach()
