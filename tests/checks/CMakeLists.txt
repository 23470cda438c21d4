# The checks themselves are stages of .ci/run.
add_test(NAME checks-refuse COMMAND python3 -B ${CMAKE_CURRENT_SOURCE_DIR}/test_checks.py)
set_tests_properties(checks-refuse PROPERTIES TIMEOUT 120)
