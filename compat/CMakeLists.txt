# librdmaproxy-verbs.so, which `rdmaproxy run` preloads. It must not link to rdma-core: that would
# load the system's release ahead of the one that a program brings with it.
if(NOT RDMAPROXY_WITH_IB OR NOT CMAKE_SIZEOF_VOID_P EQUAL 8)
  return()
endif()
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(rdmaproxy-verbs SHARED ${sources})
set_target_properties(rdmaproxy-verbs PROPERTIES
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${CMAKE_INSTALL_LIBDIR}
                      LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_include_directories(rdmaproxy-verbs PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(rdmaproxy-verbs SYSTEM PUBLIC ${RDMACORE_INCLUDE_DIRS})
target_link_libraries(rdmaproxy-verbs PRIVATE rdmaproxy)
target_link_options(rdmaproxy-verbs PRIVATE LINKER:--exclude-libs,ALL LINKER:-Bsymbolic-functions
                    LINKER:-z,nodelete LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
# The hook on dlopen() must end in a tail call, which only an optimising build makes.
set_source_files_properties(interpose.c PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all")
if(RDMAPROXY_INSTALL)
  install(TARGETS rdmaproxy-verbs)
endif()
