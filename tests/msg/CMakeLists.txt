add_executable(messaging main.c daemon.c party.c traffic.c channels.c fast_path.c failover.c flow.c
               isolation.c protocol.c reclaim.c servers.c streams.c threads.c timeouts.c)
target_include_directories(messaging PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(messaging PRIVATE test_support)
target_link_options(messaging PRIVATE LINKER:--wrap=rp__copy_create)
set_target_properties(messaging PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

foreach(device shm scif tcp proxy:shm)
  string(REPLACE ":" "-" name "messaging-${device}")
  add_test(NAME ${name} COMMAND ${PROJECT_SOURCE_DIR}/tests/support/with-device ${device}
                                $<TARGET_FILE:messaging>)
  set_tests_properties(${name} PROPERTIES TIMEOUT 600 ENVIRONMENT RP_BUILD=${PROJECT_BINARY_DIR})
endforeach()

# The two ends of tests/hw/scenarios/pair/two-rails.sh.
add_executable(two_rails two_rails.c party.c traffic.c)
target_include_directories(two_rails PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(two_rails PRIVATE test_support)
set_target_properties(two_rails PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

find_package(Python3 COMPONENTS Interpreter)
if(Python3_FOUND)
  add_test(NAME messaging-examples
           COMMAND ${PROJECT_SOURCE_DIR}/tests/support/with-device shm ${Python3_EXECUTABLE} -B
                   ${CMAKE_CURRENT_SOURCE_DIR}/test_examples.py -v)
  set_tests_properties(messaging-examples PROPERTIES TIMEOUT 300 ENVIRONMENT
                       "RP_BUILD=${PROJECT_BINARY_DIR};PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/programs")
endif()
