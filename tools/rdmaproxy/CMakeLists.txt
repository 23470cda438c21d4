file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(rdmaproxy_tool ${sources})
set_target_properties(rdmaproxy_tool PROPERTIES OUTPUT_NAME rdmaproxy)
target_link_libraries(rdmaproxy_tool PRIVATE rdmaproxy_tools_common m)
