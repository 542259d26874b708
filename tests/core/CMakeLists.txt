ccomm_ranks_program(test_core main.c footprint.c wire.c wire_kernel.cu test_arguments.c test_fake_driver.c
                    test_handles.c test_lifetime.c test_rendezvous.c test_memory.c test_settings.c
                    test_setup.c test_active_messages.c ../device/failing_malloc.c)
target_link_libraries(test_core PRIVATE ${CMAKE_DL_LIBS})
target_link_options(test_core PRIVATE LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc)
# The hang bound follows the patience, and must allow for 1000 rounds under a sanitizer.
set(arguments --patience 60)
if(CCOMM_SANITIZE STREQUAL thread)
    # Starting a thread is slow there, and the other builds look for leaks.
    list(APPEND arguments --scale 20)
endif()
ccomm_ranks_tests(core test_core DEVICES cpu gpu ARGS ${arguments})
ccomm_fake_cuda_test(core-fake-threads COMMAND test_core --fake-driver)
ccomm_fake_cuda_test(core-fake-procs COMMAND test_core --fake-driver --procs)

ccomm_ranks_program(test_leaving leaving.c test_exit.c test_fork.c test_unreceived.c)
target_link_libraries(test_leaving PRIVATE ccomm_collectives_static ccomm_nccl)
ccomm_test(leaving-cpu-procs COMMAND test_leaving --device cpu --procs)
# The NCCL layer takes a GPU wherever it sees one.
set_property(TEST leaving-cpu-procs APPEND PROPERTY ENVIRONMENT CUDA_VISIBLE_DEVICES=)

ccomm_test_program(test_core_properties test_properties.c)
target_link_libraries(test_core_properties PRIVATE ccomm_static)
ccomm_test(core-properties COMMAND test_core_properties)

foreach(library ccomm ccomm_static)
    add_executable(linked_with_${library} linked_program.c)
    target_link_libraries(linked_with_${library} PRIVATE ${library})
    ccomm_test(linked-with-${library} COMMAND linked_with_${library})
endforeach()

ccomm_test(shared-library COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/shared_library.sh
           $<TARGET_FILE:ccomm> ${PROJECT_SOURCE_DIR}/include/ccomm "${CCOMM_SANITIZE}")
