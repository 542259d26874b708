# Like the collectives, it sees the public headers, and the few others that scripts/check-layers
# lists.
add_library(ccomm_nccl_objects OBJECT
            buffers.c comm.c create.c destroy.c device.c errors.c group.c one_sided.c operations.c
            queries.c settings.c suspend.c unsupported.c)
target_include_directories(ccomm_nccl_objects PRIVATE ${PROJECT_SOURCE_DIR}/include)
set_target_properties(ccomm_nccl_objects PROPERTIES POSITION_INDEPENDENT_CODE ON
                                                    C_VISIBILITY_PRESET hidden)

# The two libraries differ only in their sonames. Each holds its own copy of ccomm and exports none
# of it, so that it can be preloaded, or copied over a libnccl.so.2.
foreach(library ccomm_nccl ccomm_as_nccl)
    add_library(${library} SHARED $<TARGET_OBJECTS:ccomm_nccl_objects>)
    target_link_libraries(${library} PRIVATE ccomm_collectives_static Threads::Threads
                                             ${CMAKE_DL_LIBS})
    target_link_options(${library} PRIVATE LINKER:--exclude-libs,ALL LINKER:-z,nodelete
                                           LINKER:-Bsymbolic-functions)
    set_target_properties(${library} PROPERTIES LINKER_LANGUAGE C)
endforeach()

set_target_properties(ccomm_nccl PROPERTIES VERSION ${PROJECT_VERSION}
                                            SOVERSION ${PROJECT_VERSION_MAJOR})
ccomm_install(ccomm_nccl DESCRIPTION "NCCL's host API over ccomm")

# Once a file with NCCL's soname is loaded, the loader gives it to all who ask for that name. It
# lies in a folder of its own, because ldconfig would otherwise make it the whole system's NCCL.
set_target_properties(ccomm_as_nccl PROPERTIES OUTPUT_NAME nccl SUFFIX .so.2 SKIP_BUILD_RPATH ON
                      LIBRARY_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/ccomm-nccl)
add_dependencies(ccomm_nccl ccomm_as_nccl)
if(CCOMM_INSTALL)
    install(TARGETS ccomm_as_nccl DESTINATION ${CMAKE_INSTALL_LIBDIR}/ccomm-nccl)
endif()
