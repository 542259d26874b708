# Objects, so that the tests can link a faulty copy. It looks inside the static library.
add_library(info_objects OBJECT environment.c hardware.c main.c pairs.c print.c report.c)
# The collectives' reader of settings, without their kernels and the CUDA runtime.
target_sources(info_objects PRIVATE ${PROJECT_SOURCE_DIR}/src/collectives/config.c)
target_include_directories(info_objects PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(info_objects PUBLIC ccomm_static Threads::Threads)

add_executable(ccomm-info)
target_link_libraries(ccomm-info PRIVATE info_objects)
ccomm_install(ccomm-info)
