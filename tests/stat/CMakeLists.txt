# `rdmaproxy stat --pid`, on a program that does as it is told.
find_package(Python3 COMPONENTS Interpreter)
if(NOT Python3_FOUND)
  message(WARNING "Without python3, the tests of rdmaproxy stat are left out")
  return()
endif()

add_executable(stat_subject subject.c)
set_target_properties(stat_subject PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
target_link_libraries(stat_subject PRIVATE rdmaproxy)

add_test(NAME stat WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
         COMMAND ${PROJECT_SOURCE_DIR}/tests/support/with-device shm
                 ${Python3_EXECUTABLE} -B -m unittest -v)
set_tests_properties(stat PROPERTIES TIMEOUT 300 ENVIRONMENT
  "RP_BUILD=${PROJECT_BINARY_DIR};RP_SANITIZE=${RDMAPROXY_SANITIZE};PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/programs")
