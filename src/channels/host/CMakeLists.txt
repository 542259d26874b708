ccomm_layer(host_ops engine.c launch.c operation.c transfer.c)
target_compile_definitions(ccomm_host_ops PRIVATE CC_HAVE_KERNELS=$<BOOL:${CCOMM_HAVE_CUDA}>)

# The kernels enter the library as an array of bytes, so that it links no part of a toolkit.
function(embed_kernels image name)
    set(embed ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake)
    add_custom_command(OUTPUT ${name}.c DEPENDS ${image} ${embed} VERBATIM
                       COMMAND ${CMAKE_COMMAND} -DINPUT=${image} -DNAME=${name} -DOUTPUT=${name}.c
                               -P ${embed})
    target_sources(ccomm_host_ops PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${name}.c)
endfunction()

if(CCOMM_HIP_ARCHITECTURES)
    find_program(CCOMM_HIPCC hipcc HINTS ENV ROCM_PATH PATHS /opt/rocm PATH_SUFFIXES bin REQUIRED)
    list(TRANSFORM CCOMM_HIP_ARCHITECTURES PREPEND --offload-arch= OUTPUT_VARIABLE flags)
    set(image ${CMAKE_CURRENT_BINARY_DIR}/kernels.hipfb)
    add_custom_command(OUTPUT ${image} DEPENDS kernels.cu DEPFILE ${image}.d VERBATIM
                       COMMAND ${CMAKE_COMMAND} -E env HIP_PLATFORM=amd ${CCOMM_HIPCC} ${flags}
                               -std=c++17 -I${PROJECT_SOURCE_DIR}/include
                               -I${PROJECT_SOURCE_DIR}/src --genco -MD -MF ${image}.d -o ${image}
                               ${CMAKE_CURRENT_SOURCE_DIR}/kernels.cu)
    embed_kernels(${image} cc_hip_kernel_image)
    target_compile_definitions(ccomm_host_ops PRIVATE CC_HAVE_HIP_KERNELS=1)
endif()

if(NOT CCOMM_HAVE_CUDA)
    return()
endif()

set(flags -std=c++17 -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src)
foreach(architecture ${CMAKE_CUDA_ARCHITECTURES})
    if(architecture MATCHES "^([0-9]+[a-z]?)(-real|-virtual)?$")
        set(number ${CMAKE_MATCH_1})
        list(APPEND flags -gencode=arch=compute_${number},code=sm_${number}
                          -gencode=arch=compute_${number},code=compute_${number})
    else()
        list(APPEND flags -arch=${architecture})
    endif()
endforeach()
if(CMAKE_CUDA_HOST_COMPILER)
    list(APPEND flags -ccbin=${CMAKE_CUDA_HOST_COMPILER})
endif()
if(CCOMM_WERROR)
    list(APPEND flags -Werror=all-warnings)
endif()

set(image ${CMAKE_CURRENT_BINARY_DIR}/kernels.fatbin)
add_custom_command(OUTPUT ${image} DEPENDS kernels.cu DEPFILE ${image}.d VERBATIM
                   COMMAND ${CMAKE_CUDA_COMPILER} ${flags} -fatbin -MD -MF ${image}.d -o ${image}
                           ${CMAKE_CURRENT_SOURCE_DIR}/kernels.cu)
embed_kernels(${image} cc_kernel_image)
