add_library(core_fake OBJECT fake.c)
target_include_directories(core_fake PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(core_fake PUBLIC test_support)

add_custom_target(core_tests)
foreach(part text loop device memory cq qp connection event features threads)
  rp_add_test(test_core_${part} test_${part}.c LIBRARIES core_fake)
  add_dependencies(core_tests test_core_${part})
endforeach()
target_link_options(test_core_device PRIVATE LINKER:--wrap=getifaddrs,--wrap=freeifaddrs)
target_link_options(test_core_memory PRIVATE LINKER:--wrap=fopen)

find_package(Python3 COMPONENTS Interpreter)
if(Python3_FOUND)
  add_test(NAME test_core_troubleshooting
           COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/test_troubleshooting.py)
endif()
