# The target `peers` builds ccomm's drivers, and those of each peer that CMAKE_PREFIX_PATH leads to.
add_library(peers-ranks STATIC ranks.c)
target_include_directories(peers-ranks PUBLIC .. ${PROJECT_SOURCE_DIR}/include)
# A peer is measured as it ships, without its assertions.
target_compile_definitions(peers-ranks PUBLIC NDEBUG)

add_library(peers-harness STATIC harness.cu)
target_link_libraries(peers-harness PUBLIC peers-ranks)
add_library(peers-collectives STATIC collectives/device_cuda.cu collectives/main.c
                                     collectives/measure.c)
target_link_libraries(peers-collectives PUBLIC peers-ranks)
add_custom_target(peers DEPENDS ccomm-bench ccomm_nccl)

# add_driver(NAME SOURCE LIBRARY...)
function(add_driver name source)
    add_executable(peer-${name} ${source})
    target_link_libraries(peer-${name} PRIVATE ${ARGN})
    add_dependencies(peers peer-${name})
endfunction()

# add_peer(NAME SOURCE HARNESS HEADER LIBRARY_NAME) adds a driver if the header and the library are
# installed.
function(add_peer name source harness header library)
    find_path(CCOMM_PEER_${name}_INCLUDE ${header})
    find_library(CCOMM_PEER_${name}_LIBRARY ${library})
    if(NOT CCOMM_PEER_${name}_INCLUDE OR NOT CCOMM_PEER_${name}_LIBRARY)
        return()
    endif()
    message(STATUS "The target peers will measure ${CCOMM_PEER_${name}_LIBRARY}")
    add_driver(${name} ${source} ${harness} ${CCOMM_PEER_${name}_LIBRARY})
    # System headers would come after the toolkit's, which may hold an older copy.
    target_include_directories(peer-${name} PRIVATE ${CCOMM_PEER_${name}_INCLUDE})
    target_compile_options(peer-${name} PRIVATE -w --extended-lambda --expt-relaxed-constexpr)
    # A peer's library may need the GPU's driver, which the building machine may lack.
    target_link_options(peer-${name} PRIVATE LINKER:--allow-shlib-undefined)
    set_target_properties(peer-${name} PROPERTIES CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Shared)
endfunction()

add_driver(ccomm ccomm.cu peers-harness ccomm)
add_driver(collectives collectives/nccl_api.c peers-collectives ${CMAKE_DL_LIBS})
target_include_directories(peer-collectives PRIVATE ${PROJECT_SOURCE_DIR}/src)

add_peer(mscclpp mscclpp.cu peers-harness mscclpp/port_channel.hpp mscclpp)
add_peer(mscclpp-collectives collectives/mscclpp.cu peers-collectives
         mscclpp/ext/collectives/algorithm_collection_builder.hpp mscclpp_collectives)
if(TARGET peer-mscclpp-collectives)
    target_link_libraries(peer-mscclpp-collectives PRIVATE ${CCOMM_PEER_mscclpp_LIBRARY})
endif()

add_peer(nccl nccl.cu peers-harness nccl_device/flow.h libnccl.so.2)

add_peer(nvshmem nvshmem.cu peers-harness c_api/nvshmemx_api.h libnvshmem_host.so.3)
if(TARGET peer-nvshmem)
    cmake_path(REPLACE_FILENAME CCOMM_PEER_nvshmem_LIBRARY libnvshmem_device.a
               OUTPUT_VARIABLE nvshmem_device)
    target_link_libraries(peer-nvshmem PRIVATE ${nvshmem_device})
    set_target_properties(peer-nvshmem PROPERTIES CUDA_SEPARABLE_COMPILATION ON)
endif()
