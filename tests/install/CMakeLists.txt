if(CCOMM_HAVE_CUDA)
    set(nvcc ${CMAKE_CUDA_COMPILER})
endif()

# route_test(ROUTE C_COMPILER NVCC ARCHITECTURE)
function(route_test route compiler nvcc architecture)
    ccomm_tools_test(install.${route} COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/routes.sh ${route}
                     ${PROJECT_BINARY_DIR} ${PROJECT_VERSION})
    set_property(TEST install.${route} APPEND PROPERTY ENVIRONMENT
                 CC=${compiler} CUDACXX=${nvcc} CUDAARCHS=${architecture})
endfunction()

if(CCOMM_INSTALL AND CCOMM_BUILD_PROGRAMS)
    route_test(find_package ${CMAKE_C_COMPILER} "${nvcc}" 90)
    route_test(pkg_config ${CMAKE_C_COMPILER} "${nvcc}" 90)
    # The packages hold the files that those two install, and the CUDA program needs no others.
    route_test(tarball ${CMAKE_C_COMPILER} "" "")
    route_test(deb ${CMAKE_C_COMPILER} "" "")
    # Each writes the build's list of installed files.
    set_property(TEST install.find_package install.pkg_config install.tarball install.deb
                 PROPERTY RESOURCE_LOCK install_manifest)
endif()

# This one compiles the libraries anew, so it does that with the compilers that CI's build does not.
set(compiler ${CMAKE_C_COMPILER})
if(CCOMM_TEST_CLANG)
    set(compiler ${CCOMM_TEST_CLANG})
endif()
if(CCOMM_TEST_OLDEST_CUDA)
    route_test(fetch_content ${compiler} ${CCOMM_TEST_OLDEST_CUDA}/bin/nvcc 70)
else()
    route_test(fetch_content ${compiler} "${nvcc}" 90)
endif()
# The longest, and CTest starts with the costliest.
set_property(TEST install.fetch_content PROPERTY COST 1000)

# With the options of this build, the wheel has the same objects.
set(options "")
foreach(name CMAKE_C_COMPILER CMAKE_C_COMPILER_LAUNCHER CMAKE_C_FLAGS CMAKE_CUDA_COMPILER
             CMAKE_CUDA_COMPILER_LAUNCHER CMAKE_CUDA_FLAGS CCOMM_QUICK_BUILD CCOMM_WERROR)
    if(${name})
        string(APPEND options " '-D${name}=${${name}}'")
    endif()
endforeach()
string(APPEND options " -DCCOMM_CUDA=${CCOMM_HAVE_CUDA} -DCCOMM_VERBS=${CCOMM_HAVE_VERBS}")
set(python false)
if(CCOMM_PYTHON)
    set(python ${Python_EXECUTABLE})
endif()
foreach(test works_outside_the_checkout takes_nvcc_from_pip_and_lacks_nothing_silently)
    ccomm_tools_test(wheel.${test} COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/wheel.sh ${test}
                     ${python} ${PROJECT_VERSION})
    set_property(TEST wheel.${test} APPEND PROPERTY ENVIRONMENT "CMAKE_ARGS=${options}"
                 CC=${CMAKE_C_COMPILER} CUDACXX=${nvcc} CUDAARCHS=90)
endforeach()
