add_subdirectory(fake_cuda)

add_library(device_test_support OBJECT application.c fixture.c peer.c)
target_include_directories(device_test_support PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_include_directories(device_test_support SYSTEM PRIVATE ${CMOCKA_INCLUDE_DIR})
target_link_libraries(device_test_support PRIVATE ccomm_device)

function(device_test_program name)
    ccomm_test_program(${name} ${ARGN})
    target_link_libraries(${name} PRIVATE device_test_support ccomm_base ccomm_device)
endfunction()

device_test_program(device_buffer_test buffer_test.c)
ccomm_test(device_buffer_cpu COMMAND device_buffer_test cpu)
ccomm_fake_cuda_test(device_buffer_fake COMMAND device_buffer_test cuda)
ccomm_test(device_buffer_gpu GPU COMMAND device_buffer_test cuda)

device_test_program(device_cuda_memory_test cuda_memory_test.c)
ccomm_fake_cuda_test(device_cuda_memory_fake COMMAND device_cuda_memory_test)
ccomm_test(device_cuda_memory_gpu GPU COMMAND device_cuda_memory_test)

device_test_program(device_lifetime_test lifetime_test.c)
ccomm_fake_cuda_test(device_lifetime_fake COMMAND device_lifetime_test fake)
ccomm_test(device_lifetime_gpu GPU COMMAND device_lifetime_test)

device_test_program(device_fake_driver_test fake_driver_test.c failing_malloc.c)
target_link_options(device_fake_driver_test PRIVATE
                    LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc)
ccomm_fake_cuda_test(device_fake_driver COMMAND device_fake_driver_test)

device_test_program(device_incomplete_driver_test incomplete_driver_test.c)
ccomm_fake_cuda_test(device_incomplete_driver DRIVER incomplete_cuda
                     COMMAND device_incomplete_driver_test)

ccomm_ranks_program(device_numa_test numa_test.c ../verbs/fixture.c)
target_link_options(device_numa_test PRIVATE LINKER:--wrap=fallocate)
ccomm_fake_cuda_test(device_numa COMMAND device_numa_test)

if(CCOMM_HAVE_CUDA)
    ccomm_test_program(device_driver_declarations_test driver_declarations_test.c driver_layouts.c)
    target_include_directories(device_driver_declarations_test SYSTEM
                               PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
    ccomm_test(device_driver_declarations COMMAND device_driver_declarations_test)

    device_test_program(device_beside_kernels_test beside_kernels_test.c kernels.cu)
    ccomm_test(device_beside_kernels_gpu GPU COMMAND device_beside_kernels_test)
endif()
