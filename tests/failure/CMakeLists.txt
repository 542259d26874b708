ccomm_ranks_program(test_failure main.c failing_calls.c loop_kernel.cu test_diagnosis.c
                    test_injection.c ../core/footprint.c ../core/wire.c ../core/wire_kernel.cu)
if(NOT CCOMM_HAVE_CUDA)
    set_source_files_properties(../core/wire_kernel.cu PROPERTIES LANGUAGE C)
else()
    target_sources(test_failure PRIVATE test_hazards.c cold_kernel.cu)
    ccomm_test(hazards-gpu GPU COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/hazards.sh
               $<TARGET_FILE:test_failure>)
endif()
target_link_libraries(test_failure PRIVATE ${CMAKE_DL_LIBS})
file(STRINGS failing_calls.c wrapped REGEX "^FAILS")
list(TRANSFORM wrapped REPLACE "^FAILS\\([^,]*, ([a-z0-9_]*),.*" "LINKER:--wrap=\\1")
target_link_options(test_failure PRIVATE ${wrapped})

ccomm_ranks_tests(failure test_failure DEVICES cpu ARGS --patience 60)
ccomm_test(failure-gpu GPU COMMAND test_failure --device gpu)
ccomm_fake_cuda_test(failure-fake COMMAND test_failure --fake-driver)
