# Each fuzz_NAME.c is a libFuzzer target, with its seeds in corpus/NAME/. In an ordinary build it is
# linked with replay.c instead, and ctest runs it over the seeds.

add_custom_target(fuzzers)
file(GLOB fuzzers CONFIGURE_DEPENDS fuzz_*.c)
foreach(source IN LISTS fuzzers)
  cmake_path(GET source STEM target)
  string(REGEX REPLACE "^fuzz_" "" name ${target})
  add_executable(${target} ${source})
  add_dependencies(fuzzers ${target})
  set_target_properties(${target} PROPERTIES
                        RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests
                             ${PROJECT_SOURCE_DIR}/tools)
  if(name MATCHES "^proxy_")
    target_link_libraries(${target} PRIVATE rdmaproxy_server)
  endif()
  target_link_libraries(${target} PRIVATE rdmaproxy_tools_common rdmaproxy)

  if(RDMAPROXY_FUZZ)
    target_link_options(${target} PRIVATE -fsanitize=fuzzer)
  else()
    target_link_libraries(${target} PRIVATE replay_main)
    file(GLOB seeds CONFIGURE_DEPENDS corpus/${name}/*)
    add_test(NAME ${target} COMMAND ${target} ${seeds})
    set_tests_properties(${target} PROPERTIES TIMEOUT 120 LABELS fuzz)
  endif()
endforeach()

add_library(replay_main OBJECT replay.c)
