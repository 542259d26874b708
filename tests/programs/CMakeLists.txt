# It starts the same threads as ccomm-bench, so ThreadSanitizer has nothing to add.
if(NOT CCOMM_SANITIZE STREQUAL thread)
    ccomm_bench_program(faulty-bench OFF)
    target_compile_options(faulty-bench PRIVATE
                           "SHELL:-include ${CMAKE_CURRENT_SOURCE_DIR}/faulty_transfers.h"
                           "SHELL:-include ${CMAKE_CURRENT_SOURCE_DIR}/faulty_lifetimes.h")
    target_sources(faulty-bench PRIVATE faulty_collectives.c)
    target_link_options(faulty-bench PRIVATE
                        LINKER:--wrap=ccomm_coll_run,--wrap=ccomm_all_reduce_rms_norm
                        LINKER:--wrap=ccomm_moe_dispatch,--wrap=bench_enqueue
                        LINKER:--wrap=bench_time_calls)
endif()

# program_tests(SCRIPT TARGET DEVICE TEST...) runs functions of a script on one program.
function(program_tests script target device)
    if(target STREQUAL faulty-bench AND CCOMM_SANITIZE STREQUAL thread)
        return()
    endif()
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
                   measures_any_size_through_pipes_and_bulk_copies measures_collectives
                   gives_each_collective_a_floor measures_in_each_condition measures_the_fused_norm
                   measures_moe)
program_tests(bench.sh ccomm-bench cpu ${on_each_device}
              lists_and_explains_itself names_each_mistake accepts_ordinary_spellings
              prints_a_table_by_default skips_memory_channels_between_nodes joins_mpirun
              joins_torchrun ends_when_a_launched_rank_dies ends_when_its_own_rank_dies)
program_tests(bench.sh faulty-bench cpu
              notices_a_missing_byte notices_a_byte_too_many notices_one_stale_round
              notices_a_wrong_collective notices_a_wrong_floor notices_a_wrong_norm
              notices_a_wrong_dispatch)
if(CCOMM_HAVE_CUDA)
    # Sizes this large take a CPU too long.
    program_tests(bench.sh ccomm-bench gpu ${on_each_device}
                  measures_more_than_a_packet_buffer_holds)
endif()

program_tests(chaos.sh ccomm-bench cpu survives_chaos survives_chaos_over_tcp
              survives_chaos_across_nodes times_recovery refuses_bad_chaos
              sums_up_when_interrupted takes_its_ranks_with_it)
program_tests(chaos.sh faulty-bench cpu chaos_notices_wrong_data chaos_notices_each_leak
              chaos_notices_a_hang chaos_notices_a_crash_and_a_stray_error)
if(CCOMM_HAVE_CUDA)
    program_tests(chaos.sh ccomm-bench gpu survives_chaos times_recovery)
endif()

program_tests(soak.sh ccomm-bench cpu soak_repeats_a_seed refuses_a_bad_soak)
program_tests(soak.sh faulty-bench cpu soak_notices_wrong_data soak_notices_leaks)
if(CCOMM_HAVE_CUDA)
    program_tests(soak.sh ccomm-bench gpu soaks_for_three_seconds soaks_as_processes)
endif()

program_tests(tune.sh ccomm-bench cpu tunes_and_is_followed keeps_what_it_did_not_measure
              refuses_to_tune_in_vain)
program_tests(tune.sh faulty-bench cpu writes_nothing_after_wrong_results
              picks_the_fastest_despite_noise)
if(CCOMM_HAVE_CUDA)
    program_tests(tune.sh ccomm-bench gpu tunes_and_is_followed)
endif()

include(Diagnosis.cmake)

foreach(test gives_each_peer_its_best compares_ports_like_with_like compares_collectives_alike
             sums_up_each_group shares_processes_and_reuses_logs warns_of_doubtful_logs
             goes_on_after_a_peer_hangs)
    ccomm_test(peers.${test} COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/peers.sh ${test}
               ${PROJECT_SOURCE_DIR}/tools/bench/peers/compare)
endforeach()

# The comparison's driver for collectives, on CPU ranks. Other tests give a sanitizer the same calls.
if(NOT CCOMM_SANITIZE)
    set(sources ranks.c collectives/device_cpu.c collectives/main.c collectives/measure.c
                collectives/nccl_api.c)
    list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/tools/bench/peers/)
    add_executable(cpu-collectives ${sources})
    target_link_libraries(cpu-collectives PRIVATE ${CMAKE_DL_LIBS})
    add_library(faulty_nccl MODULE faulty_nccl.c)
    target_link_libraries(faulty_nccl PRIVATE ccomm_nccl)
    add_dependencies(cpu-collectives faulty_nccl)
    foreach(target cpu-collectives faulty_nccl)
        target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include
                                   ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tools/bench)
    endforeach()
    foreach(test measures_every_collective checks_eight_ranks tries_each_setting
                 notices_each_fault serves_compare refuses_bad_options)
        ccomm_test(cpu-collectives.${test} COMMAND
                   bash ${CMAKE_CURRENT_SOURCE_DIR}/peer_collectives.sh ${test}
                   $<TARGET_FILE:cpu-collectives> cpu $<TARGET_FILE:faulty_nccl>)
    endforeach()
endif()
