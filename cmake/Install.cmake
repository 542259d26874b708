# What `cmake --install` copies, and the files by which CMake and pkg-config find it.

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(ccomm_cmake_folder ${CMAKE_INSTALL_LIBDIR}/cmake/ccomm)

# Paths among installed files are relative, so that the tree can be moved.
function(ccomm_write_pkg_config library description)
    set(folder ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig)
    file(RELATIVE_PATH to_includes ${folder} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
    set(requires "ccomm = ${PROJECT_VERSION}")
    set(private_libraries "-lpthread -ldl")
    if(library MATCHES "^(ccomm|ccomm_nccl)$")
        set(requires "")
    elseif(CCOMM_HAVE_CUDA AND NOT CCOMM_WHEEL)
        get_target_property(runtime CUDA::cudart_static IMPORTED_LOCATION)
        cmake_path(GET runtime PARENT_PATH toolkit)
        set(private_libraries "-L${toolkit} -lcudart_static -lrt ${private_libraries}")
    endif()
    set(file ${PROJECT_BINARY_DIR}/${library}.pc)
    configure_file(${PROJECT_SOURCE_DIR}/cmake/library.pc.in ${file} @ONLY)
    install(FILES ${file} DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endfunction()

# A wheel cannot hold links. So a library's one file is named by its soname, and the linker finds
# that through a script.
function(ccomm_install_without_links library)
    set_property(TARGET ${library} PROPERTY VERSION)
    install(TARGETS ${library} EXPORT ccomm LIBRARY NAMELINK_SKIP
            INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
    set(script ${PROJECT_BINARY_DIR}/linker-scripts/lib${library}.so)
    file(GENERATE OUTPUT ${script} CONTENT "INPUT($<TARGET_SONAME_FILE_NAME:${library}>)\n")
    install(FILES ${script} DESTINATION ${CMAKE_INSTALL_LIBDIR})
endfunction()

# ccomm_install(TARGET... [DESCRIPTION TEXT]) installs programs and libraries. A library becomes
# ccomm::TARGET, here and for find_package(), and a shared one gets TARGET.pc with the description.
function(ccomm_install)
    cmake_parse_arguments(PARSE_ARGV 0 given "" "DESCRIPTION" "")
    foreach(target ${given_UNPARSED_ARGUMENTS})
        get_target_property(type ${target} TYPE)
        if(NOT type STREQUAL EXECUTABLE AND NOT TARGET ccomm::${target})
            add_library(ccomm::${target} ALIAS ${target})
        endif()
        # A wheel has each library once: shared, and the NCCL layer under NCCL's name.
        if(NOT CCOMM_INSTALL OR (CCOMM_WHEEL AND target MATCHES "_static$|^ccomm_nccl$"))
            continue()
        endif()

        # Otherwise CMake pads the search path with empty entries, which mean the current folder.
        set_property(TARGET ${target} PROPERTY BUILD_WITH_INSTALL_RPATH ON)
        if(type STREQUAL EXECUTABLE)
            file(RELATIVE_PATH installed ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
            set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH $ORIGIN/${installed}
                                                                        $ORIGIN/../lib)
            install(TARGETS ${target})
            continue()
        endif()
        if(CCOMM_WHEEL)
            ccomm_install_without_links(${target})
        else()
            install(TARGETS ${target} EXPORT ccomm INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
        endif()
        if(type STREQUAL SHARED_LIBRARY)
            set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH $ORIGIN)
            ccomm_write_pkg_config(${target} "${given_DESCRIPTION}")
        endif()
    endforeach()
endfunction()

if(NOT CCOMM_INSTALL)
    return()
endif()

install(DIRECTORY include/ DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES LICENSE README.md DESTINATION ${CMAKE_INSTALL_DOCDIR})
install(DIRECTORY docs DESTINATION ${CMAKE_INSTALL_DOCDIR})

install(EXPORT ccomm NAMESPACE ccomm:: FILE ccomm-targets.cmake DESTINATION ${ccomm_cmake_folder})
configure_file(cmake/ccomm-config.cmake.in package/ccomm-config.cmake @ONLY)
write_basic_package_version_file(package/ccomm-config-version.cmake COMPATIBILITY SameMajorVersion)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${ccomm_cmake_folder})

if(PROJECT_IS_TOP_LEVEL)
    include(${CMAKE_CURRENT_LIST_DIR}/Package.cmake)
endif()
