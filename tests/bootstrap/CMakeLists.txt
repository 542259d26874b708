add_library(bootstrap_ranks OBJECT ranks.c)
target_include_directories(bootstrap_ranks PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_include_directories(bootstrap_ranks SYSTEM PRIVATE ${CMOCKA_INCLUDE_DIR})
target_link_libraries(bootstrap_ranks PRIVATE ccomm_base)

foreach(topic faults launcher meeting messages processes protocol scale)
    ccomm_test_program(bootstrap_${topic}_test ${topic}_test.c)
    target_link_libraries(bootstrap_${topic}_test PRIVATE bootstrap_ranks ccomm_bootstrap ccomm_base)
    ccomm_test(bootstrap.${topic} COMMAND bootstrap_${topic}_test)
endforeach()

foreach(call accept4 bind calloc connect eventfd getifaddrs getrandom listen malloc pthread_create
        realloc recv sendmsg socket socketpair)
    target_link_options(bootstrap_faults_test PRIVATE LINKER:--wrap=${call})
endforeach()
