# Not a layer of the core: it sees the public headers alone, and has hidden copies of a few files.
# In a static link, the linker takes each of those from one archive only, since they are identical.
add_library(ccomm_collectives_objects OBJECT
            calls.c choice.c config.c cpu.c failure_table.c layout.c lifecycle.c local_regions.c
            moe_calls.c moe_lifecycle.c norm.c object.c p2p.c plan.c region_table.c regions.c
            staged_setup.c tuning.c zero_copy.c)
target_sources(ccomm_collectives_objects PRIVATE ../base/handle.c ../base/parse.c ../base/sized.c)
# A square root is then one instruction, and needs no libm.
set_source_files_properties(cpu.c PROPERTIES COMPILE_OPTIONS -fno-math-errno)
target_include_directories(ccomm_collectives_objects PRIVATE ${PROJECT_SOURCE_DIR}/include)
set_target_properties(ccomm_collectives_objects PROPERTIES
                      POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET hidden
                      CUDA_VISIBILITY_PRESET hidden)
if(CCOMM_HAVE_CUDA)
    target_sources(ccomm_collectives_objects PRIVATE
                   dense_kernels.cu gpu.cu gpu_launch.cu kernels.cu moe_kernels.cu
                   packet_kernels.cu zero_copy_kernels.cu ../device/cuda/loader.c)
else()
    target_sources(ccomm_collectives_objects PRIVATE no_gpu.c)
endif()

add_library(ccomm_collectives SHARED $<TARGET_OBJECTS:ccomm_collectives_objects>)
add_library(ccomm_collectives_static STATIC $<TARGET_OBJECTS:ccomm_collectives_objects>)
target_link_libraries(ccomm_collectives PUBLIC ccomm)
target_link_libraries(ccomm_collectives_static PUBLIC ccomm_static)
foreach(library ccomm_collectives ccomm_collectives_static)
    target_link_libraries(${library} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
    if(CCOMM_HAVE_CUDA)
        target_link_libraries(${library} PRIVATE CUDA::cudart_static)
    endif()
    set_target_properties(${library} PROPERTIES OUTPUT_NAME ccomm_collectives LINKER_LANGUAGE C)
    add_library(ccomm::${library} ALIAS ${library})
endforeach()
set_target_properties(ccomm_collectives PROPERTIES VERSION ${PROJECT_VERSION}
                                                   SOVERSION ${PROJECT_VERSION_MAJOR})
target_link_options(ccomm_collectives PRIVATE LINKER:--exclude-libs,ALL)
if(CCOMM_HAVE_CUDA)
    # With these, nvcc's host code needs no C++ library.
    target_compile_options(ccomm_collectives_objects PRIVATE
        "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-fno-exceptions,-fno-threadsafe-statics>")
endif()
