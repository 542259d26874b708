# No code of the build runs here, so a sanitizer has nothing to add.
if(CCOMM_SANITIZE)
    return()
endif()

find_program(CCOMM_TEST_PYTHON python3)
if(NOT CCOMM_TEST_PYTHON)
    ccomm_test(docs COMMAND sh -c "echo 'skipped: there is no python3' && exit 77")
    return()
endif()
ccomm_test(docs COMMAND ${PROJECT_SOURCE_DIR}/scripts/docs check)
ccomm_test(docs-checks COMMAND ${CCOMM_TEST_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/test_checks.py)
