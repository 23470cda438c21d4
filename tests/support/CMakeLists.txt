# Helpers for tests that need two processes. Link with rp_add_test(... LIBRARIES test_support).
add_library(test_support STATIC EXCLUDE_FROM_ALL buffer.c check.c end.c pair.c side.c suite.c)
target_include_directories(test_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(test_support PUBLIC rdmaproxy PkgConfig::CMOCKA)
