# Each NAME.c, and each folder NAME/ of sources, is one program that uses only the public API.
# An installed copy of this folder builds by itself, against the installed library.
cmake_minimum_required(VERSION 3.21)
if(NOT TARGET rdmaproxy::rdmaproxy)
  project(rdmaproxy_examples C)
  find_package(rdmaproxy REQUIRED)
  add_compile_definitions(_GNU_SOURCE)
endif()

file(GLOB sources CONFIGURE_DEPENDS *.c */*.c)
foreach(source IN LISTS sources)
  file(RELATIVE_PATH name ${CMAKE_CURRENT_SOURCE_DIR} ${source})
  string(REGEX REPLACE "[/.].*" "" name ${name})
  if(NOT TARGET ${name})
    add_executable(${name})
    target_link_libraries(${name} PRIVATE rdmaproxy::rdmaproxy)
  endif()
  target_sources(${name} PRIVATE ${source})
endforeach()
