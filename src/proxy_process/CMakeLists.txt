# The program has its own copy of the two layers that it needs, so it depends on libc alone.
add_executable(ccomm-proxy main.c)
target_link_libraries(ccomm-proxy PRIVATE ccomm_base ccomm_device)
set_target_properties(ccomm-proxy PROPERTIES SKIP_BUILD_RPATH ON
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/libexec/ccomm)
if(NOT CCOMM_SANITIZE)
    target_link_options(ccomm-proxy PRIVATE LINKER:--strip-all)
endif()
if(CCOMM_INSTALL)
    install(TARGETS ccomm-proxy DESTINATION ${CMAKE_INSTALL_LIBEXECDIR}/ccomm)
endif()

# An object can depend only on a file whose path is the same in every configuration.
set(image ${CMAKE_CURRENT_BINARY_DIR}/ccomm-proxy.image)
add_custom_command(OUTPUT ${image} DEPENDS ccomm-proxy VERBATIM
                   COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:ccomm-proxy> ${image})
ccomm_layer(proxy_image image.c ${image})
target_compile_definitions(ccomm_proxy_image PRIVATE CC_PROXY_FILE="${image}")
set_source_files_properties(image.c PROPERTIES OBJECT_DEPENDS ${image})
