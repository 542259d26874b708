ccomm_bench_program(faulty-bench OFF)
target_compile_options(faulty-bench PRIVATE
                       "SHELL:-include ${CMAKE_CURRENT_SOURCE_DIR}/faulty_transfers.h"
                       "SHELL:-include ${CMAKE_CURRENT_SOURCE_DIR}/faulty_lifetimes.h")

# program_tests(SCRIPT TARGET DEVICE TEST...) runs functions of a script on one program.
function(program_tests script target device)
    if(device STREQUAL gpu)
        set(mark GPU)
    endif()
    foreach(test ${ARGN})
        ccomm_test(${target}.${device}.${test} ${mark} COMMAND
                   bash ${CMAKE_CURRENT_SOURCE_DIR}/${script} ${test} $<TARGET_FILE:${target}>
                   ${device})
    endforeach()
endfunction()

set(on_each_device measures_odd_sizes_as_threads measures_as_processes takes_zero_bytes
                   pairs_any_number_of_ranks reports_costs reports_the_cost_of_a_mesh
                   measures_whole_vectors_through_pipes_and_bulk_copies measures_collectives)
program_tests(bench.sh ccomm-bench cpu ${on_each_device}
              lists_and_explains_itself names_each_mistake accepts_ordinary_spellings
              prints_a_table_by_default skips_memory_channels_between_nodes joins_mpirun
              joins_torchrun ends_when_a_launched_rank_dies ends_when_its_own_rank_dies)
program_tests(bench.sh faulty-bench cpu
              notices_a_missing_byte notices_a_byte_too_many notices_one_stale_round)
if(CCOMM_HAVE_CUDA)
    program_tests(bench.sh ccomm-bench gpu ${on_each_device})
endif()

program_tests(results.sh ccomm-bench cpu finds_what_changed_beyond_noise
              learns_noise_from_repeated_runs compares_a_live_run refuses_what_is_no_result
              is_plotted writes_traces_that_join)

add_executable(faulty-info faulty_info.c)
target_link_libraries(faulty-info PRIVATE info_objects)
target_link_options(faulty-info PRIVATE
                    LINKER:--wrap=ccomm_host_put,--wrap=ccomm_host_get,--wrap=ccomm_host_signal)
program_tests(info.sh ccomm-info cpu checks_its_own_ranks checks_a_launchers_ranks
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

program_tests(chaos.sh ccomm-bench cpu survives_chaos survives_chaos_over_tcp
              survives_chaos_across_nodes times_recovery refuses_bad_chaos
              sums_up_when_interrupted takes_its_ranks_with_it)
program_tests(chaos.sh faulty-bench cpu chaos_notices_wrong_data chaos_notices_each_leak
              chaos_notices_a_hang chaos_notices_a_crash_and_a_stray_error)
if(CCOMM_HAVE_CUDA)
    program_tests(chaos.sh ccomm-bench gpu survives_chaos times_recovery)
endif()
