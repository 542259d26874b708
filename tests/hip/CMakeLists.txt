# What needs hipcc is in scripts/check-hip.
set(gpus ../device/fake_cuda)
fake_driver(fake_hip amdhip64.so.7 fake_hip.c ${gpus}/contexts.c ${gpus}/memory.c ${gpus}/streams.c)
fake_driver(incomplete_hip amdhip64.so.7 ${gpus}/incomplete_driver.c)

foreach(version 5 7)
    ccomm_fake_cuda_test(hip${version}-buffers DRIVER fake_hip
                         ENVIRONMENT FAKE_HIP_VERSION=${version} COMMAND device_buffer_test hip)
endforeach()

device_test_program(test_hip_backend backend_test.c ../device/failing_malloc.c)
target_link_options(test_hip_backend PRIVATE LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc)
foreach(version 5 7)
    ccomm_fake_cuda_test(hip${version}-backend DRIVER fake_hip
                         ENVIRONMENT FAKE_HIP_VERSION=${version} COMMAND test_hip_backend)
endforeach()
ccomm_fake_cuda_test(hip-incomplete DRIVER incomplete_hip COMMAND test_hip_backend incomplete)

# Its kernels run on CPU threads, so they build as C.
set_source_files_properties(../core/wire_kernel.cu PROPERTIES LANGUAGE C)
ccomm_ranks_program(test_hip_ranks ranks_test.c lockstep.c ../core/wire.c ../core/wire_kernel.cu)
target_compile_definitions(test_hip_ranks PRIVATE HAVE_KERNELS=$<BOOL:${CCOMM_HIP_ARCHITECTURES}>)
target_link_libraries(test_hip_ranks PRIVATE ccomm_collectives_static ${CMAKE_DL_LIBS})
ccomm_fake_cuda_test(hip-ranks-threads DRIVER fake_hip COMMAND test_hip_ranks)
ccomm_fake_cuda_test(hip-ranks-procs DRIVER fake_hip COMMAND test_hip_ranks --procs)

ccomm_test_program(test_hip_barrier barrier_test.c)
ccomm_test(hip-barrier COMMAND test_hip_barrier)

ccomm_test_program(test_hip_declarations declarations_test.c)
target_include_directories(test_hip_declarations SYSTEM PRIVATE /opt/rocm/include)
ccomm_test(hip-declarations COMMAND test_hip_declarations)
