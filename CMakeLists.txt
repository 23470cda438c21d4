cmake_minimum_required(VERSION 3.21)

file(STRINGS include/rdmaproxy/base.h version REGEX "^#define RP_VERSION_(MAJOR|MINOR|PATCH) ")
list(TRANSFORM version REPLACE "^.* " "")
list(JOIN version "." version)
project(rdmaproxy VERSION ${version} LANGUAGES C
        DESCRIPTION "One RDMA API for adapters, shared memory, SCIF and a proxy daemon")

include(cmake/Options.cmake)
include(cmake/Compiler.cmake)
include(GNUInstallDirs)
find_package(Threads REQUIRED)

# All of src/ but the proxy server is part of the library.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.c)
list(FILTER sources EXCLUDE REGEX "/src/proxy/server/")
if(NOT RDMAPROXY_WITH_IB)
  list(FILTER sources EXCLUDE REGEX "/src/ib/[^/]*$")
endif()

# The tools and tests always link this archive, because some of them use its internal symbols.
add_library(rdmaproxy STATIC ${sources})
set_target_properties(rdmaproxy PROPERTIES POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET hidden)
target_include_directories(rdmaproxy PRIVATE src)
target_include_directories(rdmaproxy SYSTEM PRIVATE ${RDMACORE_INCLUDE_DIRS})
target_compile_definitions(rdmaproxy PRIVATE $<$<BOOL:${RDMAPROXY_WITH_IB}>:RP_WITH_IB>)
# Nothing replaces the library's own functions, so calls between them can be direct or inlined.
target_compile_options(rdmaproxy PRIVATE -fno-semantic-interposition)
set(libraries rdmaproxy)

if(RDMAPROXY_SHARED)
  add_library(rdmaproxy_shared SHARED $<TARGET_OBJECTS:rdmaproxy>)
  set_target_properties(rdmaproxy_shared PROPERTIES OUTPUT_NAME rdmaproxy EXPORT_NAME rdmaproxy
                        VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
  target_link_options(rdmaproxy_shared PRIVATE LINKER:-Bsymbolic-functions)
  list(APPEND libraries rdmaproxy_shared)
endif()

foreach(library IN LISTS libraries)
  target_include_directories(${library} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                             $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  target_link_libraries(${library} PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
endforeach()

list(GET libraries -1 public_library)
add_library(rdmaproxy::rdmaproxy ALIAS ${public_library})

# Adds each folder that matches one of the patterns and has a CMakeLists.txt.
function(rp_add_folders)
  foreach(pattern IN LISTS ARGN)
    file(GLOB lists CONFIGURE_DEPENDS ${pattern}/CMakeLists.txt)
    foreach(list IN LISTS lists)
      cmake_path(GET list PARENT_PATH folder)
      add_subdirectory(${folder})
    endforeach()
  endforeach()
endfunction()

if(RDMAPROXY_BUILD_TESTS)
  enable_testing()
  include(cmake/Testing.cmake)
endif()
if(RDMAPROXY_BUILD_PROGRAMS)
  rp_add_folders(compat tools/* examples bench)
endif()
if(RDMAPROXY_BUILD_TESTS)
  rp_add_folders(tests/* tests/unit/*)
endif()
if(RDMAPROXY_INSTALL)
  include(cmake/Install.cmake)
endif()
if(PROJECT_IS_TOP_LEVEL)
  include(cmake/Reference.cmake)
  include(cmake/Package.cmake)
endif()
