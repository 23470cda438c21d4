# The helper programs of bench/run: each NAME.c becomes bench/NAME in the build folder.
add_library(bench_support STATIC support/support.c)
target_link_libraries(bench_support PUBLIC rdmaproxy_tools_common)

# Everything that bench/run starts.
add_custom_target(benchmarks)
add_dependencies(benchmarks rdmaproxy_tool)
function(add_optional_benchmarks)
  foreach(target rdmaproxyd verbs_cost)
    if(TARGET ${target})
      add_dependencies(benchmarks ${target})
    endif()
  endforeach()
endfunction()
cmake_language(DEFER DIRECTORY ${PROJECT_SOURCE_DIR} CALL add_optional_benchmarks)

file(GLOB sources CONFIGURE_DEPENDS *.c)
foreach(source IN LISTS sources)
  get_filename_component(name ${source} NAME_WE)
  add_executable(bench_${name} ${source})
  set_target_properties(bench_${name} PROPERTIES OUTPUT_NAME ${name}
                        RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)
  target_link_libraries(bench_${name} PRIVATE bench_support)
  add_dependencies(benchmarks bench_${name})
endforeach()

# Any UCX's headers will do: bench/run chooses the library when it runs the program.
if(PkgConfig_FOUND)
  pkg_check_modules(UCX QUIET IMPORTED_TARGET ucx)
endif()
if(UCX_FOUND AND NOT CMAKE_CROSSCOMPILING)
  add_executable(bench_ucx ucx/application.c)
  set_target_properties(bench_ucx PROPERTIES OUTPUT_NAME ucx
                        RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)
  target_link_libraries(bench_ucx PRIVATE bench_support PkgConfig::UCX)
  add_dependencies(benchmarks bench_ucx)
endif()
