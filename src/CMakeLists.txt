# ccomm_layer(NAME SOURCE...) declares one folder's objects as the target ccomm_NAME.
function(ccomm_layer name)
    add_library(ccomm_${name} OBJECT ${ARGN})
    target_include_directories(ccomm_${name} PUBLIC ${PROJECT_SOURCE_DIR}/include
                                                    ${PROJECT_SOURCE_DIR}/src)
    target_link_libraries(ccomm_${name} PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
    set_target_properties(ccomm_${name} PROPERTIES POSITION_INDEPENDENT_CODE ON
                                                   C_VISIBILITY_PRESET hidden)
    set_property(GLOBAL APPEND PROPERTY ccomm_objects $<TARGET_OBJECTS:ccomm_${name}>)
endfunction()

# Each uses only those before it.
add_subdirectory(base)
add_subdirectory(bootstrap)
add_subdirectory(device)
add_subdirectory(proxy_process)
add_subdirectory(links)
add_subdirectory(core)
add_subdirectory(channels)

get_property(objects GLOBAL PROPERTY ccomm_objects)
add_library(ccomm SHARED ${objects})
add_library(ccomm_static STATIC ${objects})
foreach(library ccomm ccomm_static)
    target_include_directories(${library} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
    target_link_libraries(${library} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
    set_target_properties(${library} PROPERTIES OUTPUT_NAME ccomm LINKER_LANGUAGE C)
endforeach()
set_target_properties(ccomm PROPERTIES VERSION ${PROJECT_VERSION}
                                       SOVERSION ${PROJECT_VERSION_MAJOR})
# Its threads may outlive a dlclose().
target_link_options(ccomm PRIVATE LINKER:-z,nodelete)
ccomm_install(ccomm ccomm_static DESCRIPTION "Channels for GPU communication kernels")

add_subdirectory(collectives)
ccomm_install(ccomm_collectives ccomm_collectives_static DESCRIPTION "Collectives over ccomm")
add_subdirectory(nccl)

foreach(library ccomm ccomm_collectives)
    set(versions ${PROJECT_SOURCE_DIR}/abi/${library}.map)
    target_link_options(${library} PRIVATE LINKER:--version-script=${versions})
    set_property(TARGET ${library} APPEND PROPERTY LINK_DEPENDS ${versions})
endforeach()
