# They are tests of tools, because they mostly compile, and because CI lets none of those skip.
function(release_test action)
    ccomm_tools_test(release.${action} COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/release.sh ${action}
                     ${ARGN})
    set_property(TEST release.${action} APPEND PROPERTY ENVIRONMENT CC=${CMAKE_C_COMPILER})
endfunction()

release_test(sources $<TARGET_FILE_DIR:ccomm>)
release_test(binaries $<TARGET_FILE_DIR:ccomm>)
if(CCOMM_BUILD_PROGRAMS)
    release_test(results $<TARGET_FILE:ccomm-bench>)
    release_test(notices $<TARGET_FILE_DIR:ccomm> $<TARGET_FILE:ccomm-bench>)
endif()
