# The preloaded verbs layer and `rdmaproxy run`. The outside programs have a command of their own,
# tests/compat/run.
if(NOT TARGET rdmaproxy-verbs)
  return()
endif()
rp_add_test(compat_verbs test_verbs.c LIBRARIES rdmaproxy-verbs)
rp_add_test(compat_cm test_cm.c LIBRARIES rdmaproxy-verbs)

# Only for the compilation database: tests/compat/run builds this with the MPI that it tests.
pkg_check_modules(MPI QUIET IMPORTED_TARGET ompi-c)
if(MPI_FOUND)
  add_library(mpi_check OBJECT EXCLUDE_FROM_ALL mpi_check.c)
  target_link_libraries(mpi_check PRIVATE PkgConfig::MPI)
endif()

find_package(Python3 COMPONENTS Interpreter)
if(Python3_FOUND)
  add_test(NAME compat_run WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
           COMMAND ${Python3_EXECUTABLE} -B -m unittest -v test_run)
  set(environment RP_BUILD=${PROJECT_BINARY_DIR} PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/programs
                  RDMAPROXY_DEVICE=shm RP_SANITIZE=${RDMAPROXY_SANITIZE})
  set_tests_properties(compat_run PROPERTIES TIMEOUT 300 ENVIRONMENT "${environment}")
endif()
