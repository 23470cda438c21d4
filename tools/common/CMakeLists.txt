# What the programs share. Link it, then include "common/json.h" or "common/cli.h".
add_library(rdmaproxy_tools_common STATIC cli.c json.c touch.c)
target_include_directories(rdmaproxy_tools_common PUBLIC .. PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(rdmaproxy_tools_common PUBLIC rdmaproxy)
