# `rdmaproxy info`, `watch` and `config`, and the environment variables, as a user meets them.
find_package(Python3 COMPONENTS Interpreter)
if(NOT Python3_FOUND)
  message(WARNING "Without python3, the tests of the rdmaproxy program are left out")
  return()
endif()

add_test(NAME tool WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
         COMMAND ${PROJECT_SOURCE_DIR}/tests/support/with-device shm
                 ${Python3_EXECUTABLE} -B -m unittest -v)
set_tests_properties(tool PROPERTIES TIMEOUT 300 ENVIRONMENT
                     "RP_BUILD=${PROJECT_BINARY_DIR};PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/programs")
