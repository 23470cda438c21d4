# Tests of `rdmaproxy perf`, the examples, the demo and bench/run, as a user runs them.
find_package(Python3 COMPONENTS Interpreter)
if(NOT Python3_FOUND)
  message(WARNING "Without python3, the programs' tests are left out")
  return()
endif()

# rdmaproxy perf, with a fault between it and the library.
file(GLOB perf_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/tools/rdmaproxy/perf_*.c)
add_executable(faulty_perf faulty_perf.c ${perf_sources})
set_target_properties(faulty_perf PROPERTIES
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
target_link_libraries(faulty_perf PRIVATE rdmaproxy_tools_common)
target_link_options(faulty_perf PRIVATE LINKER:--wrap=rp_post_send,--wrap=rp_channel_send
                    LINKER:--wrap=rp_stream_write)

function(add_program_test name device)
  add_test(NAME ${name} WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
           COMMAND ${PROJECT_SOURCE_DIR}/tests/support/with-device ${device}
                   ${Python3_EXECUTABLE} -B -m unittest -v ${ARGN})
  set_tests_properties(${name} PROPERTIES TIMEOUT 300 ENVIRONMENT RP_BUILD=${PROJECT_BINARY_DIR})
endfunction()

add_program_test(perf shm test_perf)
add_program_test(examples shm test_examples)
add_program_test(bench shm test_bench)
foreach(device shm-nocopy scif proxy:shm)
  string(MAKE_C_IDENTIFIER perf_${device} name)
  add_program_test(${name} ${device} test_perf.Transfers)
endforeach()
