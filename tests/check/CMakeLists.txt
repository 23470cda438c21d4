# The checking mode: wrong programs and their corrected twins.
find_package(Python3 COMPONENTS Interpreter)
if(NOT Python3_FOUND OR CMAKE_CROSSCOMPILING)
  return()
endif()

function(add_check_program name source)
  add_executable(${name} ${source})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  target_compile_options(${name} PRIVATE -g)
  target_link_libraries(${name} PRIVATE ${ARGN})
endfunction()

add_check_program(check_native native.c rdmaproxy)
add_check_program(check_gone gone.c rdmaproxy)
if(TARGET rdmaproxy-verbs AND RDMAPROXY_SANITIZE)
  # A sanitized layer cannot be preloaded.
  add_check_program(check_verbs verbs.c rdmaproxy-verbs)
elseif(TARGET rdmaproxy-verbs)
  add_check_program(check_verbs verbs.c ibverbs)
  target_include_directories(check_verbs SYSTEM PRIVATE ${RDMACORE_INCLUDE_DIRS})
  target_link_directories(check_verbs PRIVATE ${RDMACORE_LIBRARY_DIRS})
endif()

# A user's program may have AddressSanitizer while the library does not.
include(CheckLinkerFlag)
check_linker_flag(C -fsanitize=address RP_LINKS_WITH_ASAN)
if(RP_LINKS_WITH_ASAN AND NOT RDMAPROXY_SANITIZE AND NOT RDMAPROXY_FUZZ)
  add_check_program(check_native_asan native.c rdmaproxy)
  target_compile_options(check_native_asan PRIVATE -fsanitize=address)
  target_link_options(check_native_asan PRIVATE -fsanitize=address)
endif()

add_test(NAME checking WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
         COMMAND ${Python3_EXECUTABLE} -B -m unittest -v test_check)
set(environment RP_BUILD=${PROJECT_BINARY_DIR} PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/programs
                RP_SANITIZE=${RDMAPROXY_SANITIZE})
set_tests_properties(checking PROPERTIES TIMEOUT 900 ENVIRONMENT "${environment}")

# The parts of the conformance suite that most exercise how completions are matched with requests.
add_test(NAME checking-conformance COMMAND ${PROJECT_SOURCE_DIR}/tests/support/with-device shm
                                           $<TARGET_FILE:conformance> "model.*" "srq.*" "window.*")
set_tests_properties(checking-conformance PROPERTIES TIMEOUT 300 ENVIRONMENT
                     "RP_BUILD=${PROJECT_BINARY_DIR};RDMAPROXY_CHECK=1")
