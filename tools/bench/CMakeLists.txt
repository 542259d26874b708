# ccomm_bench_program(TARGET WITH_CUDA) builds the program. The tests build a faulty copy with it.
function(ccomm_bench_program target with_cuda)
    set(root ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
    file(GLOB with_kernels CONFIGURE_DEPENDS ${root}/benchmarks/*.c)
    list(APPEND with_kernels ${root}/chaos/traffic.c ${root}/harness/data.c
                             ${root}/harness/floor.c ${root}/harness/workload.c)
    set(host_only main.c options.c rank.c results.c harness/device_cpu.c harness/fixture.c
                  harness/gauges.c harness/host.c harness/measure.c harness/replay.c chaos/chaos.c
                  chaos/recovery.c chaos/supervisor.c chaos/worker.c tune/file.c tune/tune.c)
    list(TRANSFORM host_only PREPEND ${root}/)

    add_executable(${target} ${with_kernels} ${host_only})
    target_compile_definitions(${target} PRIVATE BENCH_HAS_CUDA=$<BOOL:${with_cuda}>)
    # Static, so that the flags can use the parser of the library's settings.
    target_include_directories(${target} PRIVATE ${root} ${PROJECT_SOURCE_DIR}/src)
    target_link_libraries(${target} PRIVATE ccomm_collectives_static Threads::Threads m)
    if(NOT with_cuda)
        return()
    endif()

    foreach(source ${with_kernels})
        cmake_path(GET source STEM name)
        # Relative, so that a compiler cache serves a build of the same sources in another folder.
        cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${root})
        file(CONFIGURE OUTPUT ${name}.cu
             CONTENT "#include \"${source}\" // NOLINT(bugprone-suspicious-include)\n")
        target_sources(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${name}.cu)
    endforeach()
    target_sources(${target} PRIVATE ${root}/harness/device_cuda.c)
    target_link_libraries(${target} PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
endfunction()

ccomm_bench_program(ccomm-bench ${CCOMM_HAVE_CUDA})
ccomm_install(ccomm-bench)

if(CCOMM_HAVE_CUDA)
    add_subdirectory(peers EXCLUDE_FROM_ALL)
endif()
