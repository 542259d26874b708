add_library(bootstrap_ranks OBJECT machines.c ranks.c)
target_include_directories(bootstrap_ranks PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_include_directories(bootstrap_ranks SYSTEM PRIVATE ${CMOCKA_INCLUDE_DIR})
target_link_libraries(bootstrap_ranks PRIVATE ccomm_base)

foreach(topic access faults hosts launcher link_sockets messages peers processes protocol
        rendezvous scale token_file)
    ccomm_test_program(bootstrap_${topic}_test ${topic}_test.c)
    target_link_libraries(bootstrap_${topic}_test PRIVATE bootstrap_ranks ccomm_bootstrap
                          ccomm_base)
    ccomm_test(bootstrap.${topic} COMMAND bootstrap_${topic}_test)
endforeach()

target_link_options(bootstrap_hosts_test PRIVATE LINKER:--wrap=getaddrinfo)

foreach(call accept4 bind calloc connect eventfd getifaddrs getrandom listen malloc pthread_create
        realloc recv sendmsg socket socketpair)
    target_link_options(bootstrap_faults_test PRIVATE LINKER:--wrap=${call})
endforeach()

if(CCOMM_BUILD_PROGRAMS)
    ccomm_test(bootstrap.own_name COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/own_name.sh
               $<TARGET_FILE:ccomm-bench>)
endif()
