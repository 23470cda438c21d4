cmake_minimum_required(VERSION 3.21)
project(rdmaproxy VERSION 0.1.0 LANGUAGES C
        DESCRIPTION "One RDMA API for adapters, shared memory, SCIF and a proxy daemon")

find_package(PkgConfig)
if(PkgConfig_FOUND)
  pkg_check_modules(RDMACORE QUIET IMPORTED_TARGET libibverbs librdmacm)
  pkg_check_modules(CMOCKA QUIET IMPORTED_TARGET cmocka)
endif()

option(RDMAPROXY_WITH_IB "Build the verbs backend" ${RDMACORE_FOUND})
option(RDMAPROXY_WERROR "Treat warnings as errors" OFF)
set(RDMAPROXY_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined or thread")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wstrict-prototypes
                    -Wmissing-prototypes -Wformat=2 -Wundef -Wvla -Wwrite-strings
                    $<$<BOOL:${RDMAPROXY_WERROR}>:-Werror>)
if(RDMAPROXY_SANITIZE)
  add_compile_options(-fsanitize=${RDMAPROXY_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${RDMAPROXY_SANITIZE})
endif()

find_package(Threads REQUIRED)
add_library(rdmaproxy STATIC)
add_library(rdmaproxy::rdmaproxy ALIAS rdmaproxy)
set_target_properties(rdmaproxy PROPERTIES POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET hidden)
target_include_directories(rdmaproxy PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                           PRIVATE src)
target_link_libraries(rdmaproxy PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

# Every folder of src/ is part of the library.
file(GLOB sources CONFIGURE_DEPENDS src/*/*.c)
if(RDMAPROXY_WITH_IB)
  target_compile_definitions(rdmaproxy PRIVATE RP_WITH_IB)
  target_link_libraries(rdmaproxy PRIVATE PkgConfig::RDMACORE)
else()
  list(FILTER sources EXCLUDE REGEX "/src/ib/[^/]*$")
endif()
target_sources(rdmaproxy PRIVATE ${sources})

enable_testing()

# rp_add_test(NAME SOURCES... [LIBRARIES ...] [LABELS ...]): a CMocka program run by ctest.
function(rp_add_test name)
  cmake_parse_arguments(arg "" "" "LIBRARIES;LABELS" ${ARGN})
  add_executable(${name} ${arg_UNPARSED_ARGUMENTS})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} rdmaproxy PkgConfig::CMOCKA)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 120 SKIP_RETURN_CODE 77 LABELS "${arg_LABELS}")
endfunction()

file(GLOB parts CONFIGURE_DEPENDS tools/*/CMakeLists.txt examples/CMakeLists.txt
     bench/CMakeLists.txt tests/*/CMakeLists.txt tests/unit/*/CMakeLists.txt)
foreach(part IN LISTS parts)
  get_filename_component(folder ${part} DIRECTORY)
  add_subdirectory(${folder})
endforeach()
