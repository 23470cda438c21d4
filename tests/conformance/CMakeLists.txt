file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(conformance ${sources})
set_target_properties(conformance PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
target_link_libraries(conformance PRIVATE test_support)

foreach(device shm shm-nocopy scif tcp proxy:shm proxy-scif:shm)
  string(REPLACE ":" "-" name "conformance-${device}")
  add_test(NAME ${name} COMMAND ${PROJECT_SOURCE_DIR}/tests/support/with-device ${device}
                                $<TARGET_FILE:conformance>)
  set_tests_properties(${name} PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 77 LABELS conformance
                       ENVIRONMENT RP_BUILD=${PROJECT_BINARY_DIR})
endforeach()
