if(NOT RDMAPROXY_WITH_IB)
  return()
endif()

# With this folder in LD_LIBRARY_PATH, a program finds the model under the names of three libraries.
set(model_folder ${CMAKE_CURRENT_BINARY_DIR})
file(GLOB model_sources CONFIGURE_DEPENDS model/*.c)
add_library(adapter_model SHARED ${model_sources})
set_target_properties(adapter_model PROPERTIES OUTPUT_NAME ibverbs SOVERSION 1)
target_include_directories(adapter_model SYSTEM PRIVATE ${RDMACORE_INCLUDE_DIRS})
target_link_libraries(adapter_model PRIVATE Threads::Threads)
target_link_options(adapter_model PRIVATE LINKER:-Bsymbolic)
foreach(name librdmacm.so.1 libmlx5.so.1)
  file(CREATE_LINK libibverbs.so.1 ${model_folder}/${name} SYMBOLIC)
endforeach()

add_executable(adapters main.c capabilities.c life_cycle.c)
set_target_properties(adapters PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
target_link_libraries(adapters PRIVATE test_support)
add_dependencies(adapters adapter_model rdmaproxyd)

# add_adapter_test(NAME DRIVERS DEVICE HOST PATTERN...)
function(add_adapter_test name drivers device host)
  add_test(NAME adapters-${name} COMMAND ${PROJECT_SOURCE_DIR}/tests/support/with-device ${device}
                                         $<TARGET_FILE:adapters> ${ARGN})
  set(environment RP_BUILD=${PROJECT_BINARY_DIR} LD_LIBRARY_PATH=${model_folder}
                  RP_MODEL_ADAPTERS=${drivers} RP_TEST_HOST=${host})
  set_tests_properties(adapters-${name} PROPERTIES TIMEOUT 300 LABELS adapters
                       ENVIRONMENT "${environment}")
endfunction()

foreach(device mlx5_0 irdma0 bnxt_re0 cxgb4_0 hfi1_0 erdma_0 mana_0 efa_0)
  string(REGEX REPLACE "_?0$" "" driver ${device})
  add_adapter_test(${driver} ${driver} ${device} 192.0.2.1 "capabilities.*" "life_cycle.*")
  add_adapter_test(proxy-${driver} ${driver} proxy:${device} 192.0.2.1 "capabilities.*"
                   "life_cycle.*")
endforeach()
add_adapter_test(several efa,mlx5,irdma mlx5_0 192.0.2.2 "several.*")
