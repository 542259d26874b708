# The target `python` assembles the package in python/ccomm of the build folder, out of links, so
# that it can be used without being installed.
set(package ${CMAKE_CURRENT_BINARY_DIR}/ccomm)

file(GLOB modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/ccomm ccomm/*)
list(REMOVE_ITEM modules __pycache__)
file(MAKE_DIRECTORY ${package})
foreach(module ${modules})
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/ccomm/${module} ${package}/${module} SYMBOLIC)
endforeach()
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/include ${package}/include SYMBOLIC)
file(CREATE_LINK ${CMAKE_LIBRARY_OUTPUT_DIRECTORY} ${package}/lib SYMBOLIC)
file(CREATE_LINK ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} ${package}/bin SYMBOLIC)

file(GLOB headers ${PROJECT_SOURCE_DIR}/include/ccomm/*.h
                  ${PROJECT_SOURCE_DIR}/include/ccomm/collectives/*.h)
add_custom_command(OUTPUT ${package}/_bindings.py
                   COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/generate_bindings.py
                           ${CMAKE_C_COMPILER} ${PROJECT_SOURCE_DIR}/include ${package}/_bindings.py
                   DEPENDS generate_bindings.py ${headers} VERBATIM)
add_custom_target(python ALL DEPENDS ${package}/_bindings.py)
add_dependencies(python ccomm ccomm_collectives ccomm_as_nccl)
add_subdirectory(flat)

if(NOT CCOMM_WHEEL)
    return()
endif()

# pip hides the output of a build that succeeds, so a warning would not be seen.
if(CCOMM_CUDA AND NOT CCOMM_HAVE_CUDA)
    message(FATAL_ERROR "nvcc was not found, so the package would have no GPU kernels. Set "
                        "CUDA_HOME, or let pip install the build's requirements, which include "
                        "nvcc. For CPU ranks alone, give pip -Ccmake.define.CCOMM_CUDA=OFF")
endif()
if(CCOMM_VERBS AND NOT CCOMM_HAVE_VERBS)
    message(FATAL_ERROR "The headers of rdma-core were not found, so the package would have no "
                        "RDMA. Install libibverbs-dev or rdma-core-devel. To do without RDMA, give "
                        "pip -Ccmake.define.CCOMM_VERBS=OFF")
endif()

# The prefix is the package's folder, to which scikit-build-core adds the modules.
install(FILES ${package}/_bindings.py DESTINATION .)
