# Someone else's project. packaging.sh copies it out of the checkout and builds it in each WAY.
cmake_minimum_required(VERSION 3.21)
project(consumer LANGUAGES C CXX)

if(WAY STREQUAL "find_package")
  find_package(rdmaproxy 0.1 REQUIRED)
elseif(WAY STREQUAL "add_subdirectory")
  add_subdirectory(${SOURCE} rdmaproxy)
else()
  include(FetchContent)
  FetchContent_Declare(rdmaproxy GIT_REPOSITORY file://${SOURCE} GIT_TAG main)
  FetchContent_MakeAvailable(rdmaproxy)
endif()

if(CMAKE_BUILD_TYPE OR TARGET rdmaproxy_tool)
  message(FATAL_ERROR "rdmaproxy must leave the build type alone and add only its library")
endif()

configure_file(main.c main.cpp COPYONLY)
add_executable(in_c main.c)
add_executable(in_cxx ${PROJECT_BINARY_DIR}/main.cpp)
target_link_libraries(in_c PRIVATE rdmaproxy::rdmaproxy)
target_link_libraries(in_cxx PRIVATE rdmaproxy::rdmaproxy)

# A plugin can hold the archive only if that is position-independent.
add_library(plugin MODULE main.c)
target_link_libraries(plugin PRIVATE rdmaproxy::rdmaproxy)
