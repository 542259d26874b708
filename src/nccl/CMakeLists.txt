# Like the collectives, it sees the public headers alone. It holds its own copy of ccomm and exports
# none of it, so that the one file can be preloaded, or copied over a libnccl.so.2.
add_library(ccomm_nccl SHARED buffers.c close.c comm.c create.c device.c device_api.c errors.c
                              estimate.c gpu.c group.c job.c launch.c memory.c operations.c
                              operators.c options.c queries.c)
target_link_libraries(ccomm_nccl PRIVATE ccomm_collectives_static Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(ccomm_nccl PRIVATE LINKER:--exclude-libs,ALL LINKER:-z,nodelete)
set_target_properties(ccomm_nccl PROPERTIES C_VISIBILITY_PRESET hidden LINKER_LANGUAGE C
                      VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
ccomm_install(ccomm_nccl DESCRIPTION "NCCL's host API over ccomm")

# NCCL's names lie in a folder of their own, where only those who ask for them find them.
set(folder ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/ccomm-nccl)
file(MAKE_DIRECTORY ${folder})
file(CREATE_LINK ../libccomm_nccl.so.${PROJECT_VERSION_MAJOR} ${folder}/libnccl.so.2 SYMBOLIC)
if(CCOMM_INSTALL)
    install(DIRECTORY ${folder} DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
