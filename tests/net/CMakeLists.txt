# The cases that tests/net/run plays between two hosts. They are no part of ctest.
add_executable(network network.c ../msg/party.c ../msg/traffic.c)
target_include_directories(network PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(network PRIVATE test_support)
set_target_properties(network PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
