# The checks of the tree must fail when they should, and only then.
foreach(check abi layers)
    ccomm_tools_test(guards.${check} COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/${check}.sh)
endforeach()
