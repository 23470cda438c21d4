if(NOT RDMAPROXY_WITH_IB)
  return()
endif()

# One library has the calls of libibverbs, librdmacm and libmlx5. A program that links it gets it
# from dlopen() too: an RPATH, unlike a RUNPATH, still applies when a sanitizer makes that call.
add_library(fake_verbs SHARED fake_cm.c fake_device.c fake_faults.c fake_queues.c)
set_target_properties(fake_verbs PROPERTIES OUTPUT_NAME ibverbs SOVERSION 1)
file(CREATE_LINK libibverbs.so.1 ${CMAKE_CURRENT_BINARY_DIR}/libmlx5.so.1 SYMBOLIC)
target_include_directories(fake_verbs SYSTEM PUBLIC ${RDMACORE_INCLUDE_DIRS}
                           INTERFACE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(fake_verbs PRIVATE Threads::Threads)
target_link_options(fake_verbs INTERFACE LINKER:--disable-new-dtags)
foreach(call malloc calloc realloc aligned_alloc socket bind glob)
  target_link_options(fake_verbs INTERFACE LINKER:--wrap=${call})
endforeach()

# This librdmacm only depends on the fake. No test links it, so the library is the first to load it.
file(CONFIGURE OUTPUT rdmacm.c CONTENT "typedef int nothing;\n")
add_library(fake_rdmacm SHARED ${CMAKE_CURRENT_BINARY_DIR}/rdmacm.c)
set_target_properties(fake_rdmacm PROPERTIES OUTPUT_NAME rdmacm VERSION 1.0 SOVERSION 1)
target_link_libraries(fake_rdmacm PRIVATE fake_verbs)
target_link_options(fake_rdmacm PRIVATE LINKER:--no-as-needed)

add_library(ib_fixture OBJECT fixture.c)
target_link_libraries(ib_fixture PUBLIC fake_verbs test_support)
target_include_directories(ib_fixture PRIVATE ${PROJECT_SOURCE_DIR}/src)

foreach(topic cm data device drain events failures keys process qp)
  rp_add_test(ib_${topic} test_${topic}.c LIBRARIES ib_fixture fake_verbs)
  add_dependencies(ib_${topic} fake_rdmacm)
endforeach()

# It neither links the fake nor finds it, and wraps dlopen() to hide the real libraries.
rp_add_test(ib_loader test_loader.c LIBRARIES test_support)
target_link_options(ib_loader PRIVATE LINKER:--wrap=dlopen)

include(CheckIncludeFile)
check_include_file(valgrind/callgrind.h HAVE_CALLGRIND_H)
if(HAVE_CALLGRIND_H)
  add_executable(verbs_cost ${PROJECT_SOURCE_DIR}/bench/verbs/verbs_cost.c)
  add_dependencies(verbs_cost fake_rdmacm)
  target_link_libraries(verbs_cost PRIVATE fake_verbs rdmaproxy)
  set_target_properties(verbs_cost PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
endif()
