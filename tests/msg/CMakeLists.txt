add_executable(messaging main.c party.c traffic.c channels.c failover.c flow.c protocol.c reclaim.c
               streams.c)
target_include_directories(messaging PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(messaging PRIVATE test_support)
set_target_properties(messaging PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

foreach(device shm scif proxy:shm)
  string(REPLACE ":" "-" name "messaging-${device}")
  add_test(NAME ${name} COMMAND ${PROJECT_SOURCE_DIR}/tests/support/with-device ${device}
                                $<TARGET_FILE:messaging>)
  set_tests_properties(${name} PROPERTIES TIMEOUT 600 ENVIRONMENT RP_BUILD=${PROJECT_BINARY_DIR})
endforeach()
