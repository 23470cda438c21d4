add_custom_target(unit_tests)

# rp_add_test(NAME SOURCES... [LIBRARIES ...] [LABELS ...]): a CMocka program run by ctest.
# A test under tests/unit/ also gets the label `unit`. Exit status 77 means skipped.
function(rp_add_test name)
  cmake_parse_arguments(arg "" "" "LIBRARIES;LABELS" ${ARGN})
  add_executable(${name} ${arg_UNPARSED_ARGUMENTS})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} rdmaproxy PkgConfig::CMOCKA)
  if(CMAKE_CURRENT_SOURCE_DIR MATCHES "/tests/unit/[^/]+$")
    list(APPEND arg_LABELS unit)
    add_dependencies(unit_tests ${name})
  endif()
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 120 SKIP_RETURN_CODE 77 LABELS "${arg_LABELS}")
endfunction()
