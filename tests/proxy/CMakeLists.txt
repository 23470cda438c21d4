file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(proxy_tests ${sources})
set_target_properties(proxy_tests PROPERTIES
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
target_include_directories(proxy_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(proxy_tests PRIVATE DAEMON_PROGRAM="$<TARGET_FILE:rdmaproxyd>")
target_link_libraries(proxy_tests PRIVATE test_support)
add_dependencies(proxy_tests rdmaproxyd)

set(with_device ${PROJECT_SOURCE_DIR}/tests/support/with-device)
foreach(area parts staging life trust isolation limits)
  add_test(NAME proxy-${area} COMMAND proxy_tests "${area}.*")
  list(APPEND tests proxy-${area})
endforeach()
# `with-device scif` only puts the stand-in library in reach.
add_test(NAME proxy-over-scif COMMAND ${with_device} scif env RP_TEST_PROXY_LINK=scif
                                      $<TARGET_FILE:proxy_tests> "staging.*" "life.*" "trust.*"
                                      "isolation.*" "limits.*")
list(APPEND tests proxy-over-scif)

find_package(Python3 COMPONENTS Interpreter)
if(Python3_FOUND)
  add_test(NAME proxy-daemon WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
           COMMAND ${CMAKE_COMMAND} -E env PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/programs
                   ${Python3_EXECUTABLE} -B -m unittest -v test_daemon)
  list(APPEND tests proxy-daemon)
endif()
set_tests_properties(${tests} PROPERTIES TIMEOUT 600 LABELS proxy
                     ENVIRONMENT RP_BUILD=${PROJECT_BINARY_DIR})
