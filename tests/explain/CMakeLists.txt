# Explanations of failed requests, between two processes.
add_executable(explain explain.c)
set_target_properties(explain PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
target_link_libraries(explain PRIVATE test_support)

foreach(device shm scif tcp proxy:shm)
  string(REPLACE ":" "-" name "explain-${device}")
  add_test(NAME ${name} COMMAND ${PROJECT_SOURCE_DIR}/tests/support/with-device ${device}
                                $<TARGET_FILE:explain>)
  set_tests_properties(${name} PROPERTIES TIMEOUT 300 ENVIRONMENT RP_BUILD=${PROJECT_BINARY_DIR})
endforeach()
