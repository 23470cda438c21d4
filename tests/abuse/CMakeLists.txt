file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(abuse ${sources})
set_target_properties(abuse PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
target_link_libraries(abuse PRIVATE test_support)

# Each of these has a stand-in in saboteur.c.
foreach(function malloc calloc realloc aligned_alloc free mmap memfd_create ftruncate fallocate
                 fcntl fstat madvise socket bind listen accept4 connect getsockopt setsockopt
                 sendmsg recvmsg epoll_create1 epoll_ctl eventfd open fopen opendir getrandom
                 pthread_create process_vm_readv process_vm_writev)
  target_link_options(abuse PRIVATE LINKER:--wrap=${function})
endforeach()

foreach(area failure death confinement limit host thread soak)
  add_test(NAME abuse-${area} COMMAND abuse "${area}.*")
  set_tests_properties(abuse-${area} PROPERTIES TIMEOUT 300 LABELS abuse)
endforeach()
