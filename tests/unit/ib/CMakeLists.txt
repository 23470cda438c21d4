if(NOT RDMAPROXY_WITH_IB)
  return()
endif()

# A program's own definitions of the ibv_ and rdma_ calls take the place of the libraries'.
add_library(fake_verbs OBJECT fake_cm.c fake_device.c fake_faults.c fake_queues.c)
target_link_libraries(fake_verbs PUBLIC PkgConfig::RDMACORE rdmaproxy)
target_include_directories(fake_verbs INTERFACE ${PROJECT_SOURCE_DIR}/tests)
foreach(call malloc calloc realloc aligned_alloc socket bind glob)
  target_link_options(fake_verbs INTERFACE LINKER:--wrap=${call})
endforeach()

add_library(ib_fixture OBJECT fixture.c)
target_link_libraries(ib_fixture PUBLIC fake_verbs test_support)
target_include_directories(ib_fixture PRIVATE ${PROJECT_SOURCE_DIR}/src)

foreach(topic cm data device drain events failures qp)
  rp_add_test(ib_${topic} test_${topic}.c LIBRARIES ib_fixture fake_verbs)
endforeach()

include(CheckIncludeFile)
check_include_file(valgrind/callgrind.h HAVE_CALLGRIND_H)
if(HAVE_CALLGRIND_H)
  add_executable(verbs_cost ${PROJECT_SOURCE_DIR}/bench/verbs/verbs_cost.c)
  target_link_libraries(verbs_cost PRIVATE fake_verbs)
  set_target_properties(verbs_cost PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
endif()
