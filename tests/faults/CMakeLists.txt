# Injected faults, counters and dumps, between two processes on the software device.
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(faults ${sources})
set_target_properties(faults PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
target_link_libraries(faults PRIVATE test_support)

foreach(device shm scif)
  add_test(NAME faults-${device} COMMAND ${PROJECT_SOURCE_DIR}/tests/support/with-device ${device}
                                         $<TARGET_FILE:faults>)
  set_tests_properties(faults-${device} PROPERTIES TIMEOUT 300
                       ENVIRONMENT RP_BUILD=${PROJECT_BINARY_DIR})
endforeach()
