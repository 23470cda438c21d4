# The stand-in is found as the real library would be: by its soname, on LD_LIBRARY_PATH.
add_library(scif_stand_in SHARED stand_in_dma.c stand_in_endpoint.c stand_in_libc.c
            stand_in_window.c)
set_target_properties(scif_stand_in PROPERTIES OUTPUT_NAME scif SOVERSION 0
                      C_VISIBILITY_PRESET hidden)
target_include_directories(scif_stand_in PRIVATE ${PROJECT_SOURCE_DIR}/include
                           ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(scif_stand_in PRIVATE Threads::Threads)

# Linking with it also gives these the driver's poll, epoll and madvise.
foreach(part stand_in link nodes)
  rp_add_test(test_scif_${part} test_${part}.c pair.c LIBRARIES scif_stand_in)
endforeach()
rp_add_test(test_scif_missing test_missing.c)
