# The flat functions: a library for CPU ranks, and for GPUs their PTX, bare and wrapped as LLVM IR.
add_library(ccomm_flat MODULE flat.c)
target_link_libraries(ccomm_flat PRIVATE ccomm)
set_target_properties(ccomm_flat PROPERTIES C_VISIBILITY_PRESET hidden INSTALL_RPATH $ORIGIN)
add_dependencies(python ccomm_flat)
if(CCOMM_WHEEL)
    install(TARGETS ccomm_flat DESTINATION lib)
endif()

if(NOT CCOMM_HAVE_CUDA)
    return()
endif()

# The compiler of each kernel assembles this PTX for its own GPU, which is sm_80 or later.
set(ptx ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/ccomm_flat.ptx)
set(ir ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/ccomm_flat.ll)
file(GLOB_RECURSE device_headers ${PROJECT_SOURCE_DIR}/include/ccomm/device/*.h)
if(CMAKE_CUDA_HOST_COMPILER)
    set(host_compiler -ccbin ${CMAKE_CUDA_HOST_COMPILER})
endif()
add_custom_command(OUTPUT ${ptx} ${ir}
                   COMMAND ${CMAKE_CUDA_COMPILER} ${host_compiler} -x cu -std=c++17 -ptx -rdc=true
                           -arch=compute_80 -I${PROJECT_SOURCE_DIR}/include
                           ${CMAKE_CURRENT_SOURCE_DIR}/flat.c -o flat.ptx
                   COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/wrap_ptx.py flat.ptx
                           ${ptx} ${ir}
                   DEPENDS flat.c wrap_ptx.py ${device_headers}
                           ${PROJECT_SOURCE_DIR}/include/ccomm/types.h VERBATIM)
add_custom_target(ccomm_flat_gpu DEPENDS ${ptx} ${ir})
add_dependencies(python ccomm_flat_gpu)
if(CCOMM_WHEEL)
    install(FILES ${ptx} ${ir} DESTINATION lib)
endif()
