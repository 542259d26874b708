# The target `python` assembles the package in python/ccomm of the build folder, out of links, so
# that it can be used without being installed.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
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
add_dependencies(python ccomm ccomm_collectives)
add_subdirectory(flat)
