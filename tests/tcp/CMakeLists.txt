file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(tcp_guards ${sources})
set_target_properties(tcp_guards PROPERTIES
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
target_include_directories(tcp_guards PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(tcp_guards PRIVATE test_support)

set(with_device ${PROJECT_SOURCE_DIR}/tests/support/with-device)
add_test(NAME tcp-guards COMMAND ${with_device} tcp $<TARGET_FILE:tcp_guards>)
add_test(NAME tcp-guards-proxy
         COMMAND ${with_device} proxy:tcp $<TARGET_FILE:tcp_guards> "disclosure.*")
set_tests_properties(tcp-guards tcp-guards-proxy PROPERTIES TIMEOUT 300 ENVIRONMENT
                     "RP_BUILD=${PROJECT_BINARY_DIR};RDMAPROXY_TCP_INTERFACE=lo")
