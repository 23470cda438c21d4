# The server is a library of its own, so that no application links it.
file(GLOB server_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/proxy/server/*.c)
add_library(rdmaproxy_server STATIC ${server_sources})
target_include_directories(rdmaproxy_server PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(rdmaproxy_server PUBLIC rdmaproxy)

add_executable(rdmaproxyd main.c)
target_link_libraries(rdmaproxyd PRIVATE rdmaproxy_server rdmaproxy_tools_common)
