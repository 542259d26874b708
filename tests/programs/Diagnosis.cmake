# The tests of ccomm-info, and of what ccomm-bench stores.

program_tests(info.sh ccomm-info cpu checks_its_own_ranks)
# The rest add no thread to those of that test and the trace's, and start many slow processes.
if(CCOMM_SANITIZE STREQUAL thread)
    return()
endif()

program_tests(results.sh ccomm-bench cpu finds_what_changed_beyond_noise
              learns_noise_from_repeated_runs compares_a_live_run refuses_what_is_no_result
              fails_when_rows_have_gone reads_results_that_windows_saved
              is_plotted writes_traces_that_join)

add_executable(faulty-info faulty_info.c)
target_link_libraries(faulty-info PRIVATE info_objects)
target_link_options(faulty-info PRIVATE
                    LINKER:--wrap=ccomm_host_put,--wrap=ccomm_host_get,--wrap=ccomm_host_signal)
program_tests(info.sh ccomm-info cpu checks_a_launchers_ranks
              checks_under_mpirun names_a_pair_with_no_link lists_every_setting warns_with_remedies
              names_each_mistake)
program_tests(info.sh faulty-info cpu names_the_pairs_with_wrong_data names_a_pair_that_is_stuck
              names_the_pairs_of_a_dead_rank)
if(CCOMM_HAVE_CUDA)
    program_tests(info.sh ccomm-info gpu checks_its_own_ranks checks_a_launchers_ranks
                  warns_of_a_shared_gpu)
    program_tests(info.sh faulty-info gpu names_the_pairs_with_wrong_data)
endif()

set(on_fakes shows_gpus_and_peer_access warns_of_a_shared_gpu)
if(CCOMM_HAVE_VERBS)
    list(APPEND on_fakes shows_nics_and_gpudirect)
endif()
program_tests(info.sh ccomm-info fake ${on_fakes})
foreach(test ${on_fakes})
    set_property(TEST ccomm-info.fake.${test} APPEND PROPERTY ENVIRONMENT_MODIFICATION
                 LD_LIBRARY_PATH=path_list_prepend:$<TARGET_FILE_DIR:fake_cuda>)
endforeach()
if(CCOMM_HAVE_VERBS)
    run_against(fake_verbs ccomm-info.fake.shows_nics_and_gpudirect)
endif()
