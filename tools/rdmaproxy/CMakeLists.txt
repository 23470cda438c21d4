file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(rdmaproxy_tool ${sources})
set_target_properties(rdmaproxy_tool PROPERTIES OUTPUT_NAME rdmaproxy)
target_link_libraries(rdmaproxy_tool PRIVATE rdmaproxy_tools_common rdmaproxy_server m)

# `run` finds the preloaded library from its own place, so that an installed tree can be moved.
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_source_files_properties(run.c PROPERTIES COMPILE_DEFINITIONS RP_BIN_TO_LIB="${bin_to_lib}")
