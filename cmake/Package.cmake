# `cpack` packs what `cmake --install` copies, as a tarball and, where there is dpkg, as a .deb.

set(CPACK_GENERATOR TGZ)
find_program(CCOMM_DPKG dpkg)
mark_as_advanced(CCOMM_DPKG)
if(CCOMM_DPKG)
    list(APPEND CPACK_GENERATOR DEB)
endif()

set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Channels and collectives for GPU communication kernels")
set(CPACK_PACKAGE_DESCRIPTION "The libraries, their headers and manual, and the programs.")
set(CPACK_PACKAGE_CONTACT "The ccomm maintainers")
set(CPACK_PACKAGE_FILE_NAME ccomm-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_STRIP_FILES ON)
set(CPACK_SOURCE_GENERATOR TGZ)
set(CPACK_SOURCE_IGNORE_FILES "^${PROJECT_SOURCE_DIR}/(\\.git(/|$)|build(-[^/]*)?/)")
set(CPACK_VERBATIM_VARIABLES ON)

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION libdevel)
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "libibverbs1, ibverbs-providers")
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
# Also makes the package run ldconfig.
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)

include(CPack)
