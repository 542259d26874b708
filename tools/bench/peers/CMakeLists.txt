# The target `peers` builds ccomm's driver, and one for each peer that CMAKE_PREFIX_PATH leads to.
add_library(peers-harness STATIC harness.cu)
target_include_directories(peers-harness PUBLIC .. ${PROJECT_SOURCE_DIR}/include)
# A peer is measured as it ships, without its assertions.
target_compile_definitions(peers-harness PUBLIC NDEBUG)
add_custom_target(peers DEPENDS ccomm-bench)

function(add_driver name)
    add_executable(peer-${name} ${name}.cu)
    target_link_libraries(peer-${name} PRIVATE peers-harness ${ARGN})
    add_dependencies(peers peer-${name})
endfunction()

# add_peer(NAME HEADER LIBRARY_NAME...) adds a driver if the header and the library are installed.
function(add_peer name header)
    find_path(CCOMM_PEER_${name}_INCLUDE ${header})
    find_library(CCOMM_PEER_${name}_LIBRARY NAMES ${ARGN})
    if(NOT CCOMM_PEER_${name}_INCLUDE OR NOT CCOMM_PEER_${name}_LIBRARY)
        return()
    endif()
    message(STATUS "The target peers will measure ${CCOMM_PEER_${name}_LIBRARY}")
    add_driver(${name} ${CCOMM_PEER_${name}_LIBRARY})
    # System headers would come after the toolkit's, which may hold an older copy.
    target_include_directories(peer-${name} PRIVATE ${CCOMM_PEER_${name}_INCLUDE})
    target_compile_options(peer-${name} PRIVATE -w --extended-lambda --expt-relaxed-constexpr)
    # A peer's library may need the GPU's driver, which the building machine may lack.
    target_link_options(peer-${name} PRIVATE LINKER:--allow-shlib-undefined)
    set_target_properties(peer-${name} PROPERTIES CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Shared)
endfunction()

add_driver(ccomm ccomm)
add_peer(mscclpp mscclpp/port_channel.hpp mscclpp)
add_peer(nccl nccl_device/flow.h libnccl.so.2)
add_peer(nvshmem c_api/nvshmemx_api.h libnvshmem_host.so.3)
if(TARGET peer-nvshmem)
    cmake_path(REPLACE_FILENAME CCOMM_PEER_nvshmem_LIBRARY libnvshmem_device.a
               OUTPUT_VARIABLE nvshmem_device)
    target_link_libraries(peer-nvshmem PRIVATE ${nvshmem_device})
    set_target_properties(peer-nvshmem PROPERTIES CUDA_SEPARABLE_COMPILATION ON)
endif()
