set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

add_executable(hw_peer peer.c)
target_link_libraries(hw_peer PRIVATE rdmaproxy)

add_executable(guest_events guest_events.c)
target_link_libraries(guest_events PRIVATE test_support)

add_test(NAME hw COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run --build ${PROJECT_BINARY_DIR} --as-is)
set_tests_properties(hw PROPERTIES LABELS hw SKIP_RETURN_CODE 77 TIMEOUT 3600 RUN_SERIAL ON)

add_test(NAME hw-report COMMAND python3 -B ${CMAKE_CURRENT_SOURCE_DIR}/test_report.py)
set_tests_properties(hw-report PROPERTIES TIMEOUT 120)
