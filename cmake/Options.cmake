# The build's options, and the libraries that they depend on. docs/install.md lists them.

find_package(PkgConfig QUIET)
if(PkgConfig_FOUND)
  pkg_check_modules(RDMACORE QUIET libibverbs librdmacm)
  # The third number of libibverbs's version is the release of rdma-core.
  if(RDMACORE_libibverbs_VERSION MATCHES "^1\\.[0-9]+\\.([0-9]+)" AND CMAKE_MATCH_1 LESS 35)
    set(RDMACORE_FOUND FALSE)
  endif()
  if(PROJECT_IS_TOP_LEVEL)
    pkg_check_modules(CMOCKA QUIET IMPORTED_TARGET cmocka)
  endif()
endif()

# A switch that may also be AUTO. AUTO is decided anew at each configuration, so a library that is
# installed later is picked up.
function(rp_auto_option name help possible needs)
  set(${name} AUTO CACHE STRING "${help}: ON, OFF or AUTO")
  set_property(CACHE ${name} PROPERTY STRINGS AUTO ON OFF)
  if(${name} STREQUAL "AUTO")
    set(${name} "${possible}" PARENT_SCOPE)
    if(NOT possible)
      message(STATUS "rdmaproxy: ${name} is off, because it needs ${needs}")
    endif()
  elseif(${name} AND NOT possible)
    message(FATAL_ERROR "${name} needs ${needs}")
  endif()
endfunction()

option(RDMAPROXY_SHARED "Make rdmaproxy::rdmaproxy a shared library" ${BUILD_SHARED_LIBS})
option(RDMAPROXY_BUILD_PROGRAMS "Build the tools, examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(RDMAPROXY_INSTALL "Generate install rules" ${PROJECT_IS_TOP_LEVEL})
option(RDMAPROXY_WERROR "Treat warnings as errors" OFF)
option(RDMAPROXY_COVERAGE "Instrument for gcov" OFF)
option(RDMAPROXY_FUZZ "Link the targets of tests/fuzz with libFuzzer (needs clang)" OFF)
set(RDMAPROXY_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined or thread")

rp_auto_option(RDMAPROXY_WITH_IB "Build the verbs backend" "${RDMACORE_FOUND}"
               "pkg-config and rdma-core 35 or later (pkgconf, libibverbs-dev, librdmacm-dev)")
if(PROJECT_IS_TOP_LEVEL AND RDMAPROXY_BUILD_PROGRAMS)
  rp_auto_option(RDMAPROXY_BUILD_TESTS "Build the tests" "${CMOCKA_FOUND}"
                 "pkg-config and CMocka (pkgconf, libcmocka-dev)")
else()
  set(RDMAPROXY_BUILD_TESTS OFF)
endif()
