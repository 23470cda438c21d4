# Install rules. The CMake and pkg-config files use relative paths, so the tree can be moved.

include(CMakePackageConfigHelpers)
set(config_folder ${CMAKE_INSTALL_LIBDIR}/cmake/rdmaproxy)

install(TARGETS ${public_library} EXPORT rdmaproxy-targets)
install(DIRECTORY include/rdmaproxy TYPE INCLUDE)
install(EXPORT rdmaproxy-targets NAMESPACE rdmaproxy:: DESTINATION ${config_folder})
write_basic_package_version_file(rdmaproxy-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/rdmaproxy-config.cmake ${PROJECT_BINARY_DIR}/rdmaproxy-config-version.cmake
        DESTINATION ${config_folder})

file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
set(pc_libs "-pthread -l${CMAKE_DL_LIBS}")
if(RDMAPROXY_SHARED)
  set(pc_libs "-pthread")
endif()
configure_file(cmake/rdmaproxy.pc.in rdmaproxy.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/rdmaproxy.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

install(FILES LICENSE TYPE DOC)
install(FILES README.md CONTRIBUTING.md TYPE DOC OPTIONAL)
install(DIRECTORY docs TYPE DOC OPTIONAL)
install(DIRECTORY examples TYPE DOC OPTIONAL)
install(DIRECTORY ${PROJECT_BINARY_DIR}/reference/html/ DESTINATION ${CMAKE_INSTALL_DOCDIR}/reference
        OPTIONAL)

if(RDMAPROXY_BUILD_PROGRAMS)
  install(TARGETS rdmaproxy_tool rdmaproxyd)
  file(GLOB pages CONFIGURE_DEPENDS man/*.[1-8])
  foreach(page IN LISTS pages)
    string(REGEX MATCH ".$" section ${page})
    install(FILES ${page} DESTINATION ${CMAKE_INSTALL_MANDIR}/man${section})
  endforeach()
  install(FILES dist/rdmaproxyd.service DESTINATION lib/systemd/system)
  install(FILES dist/rdmaproxyd.sysusers DESTINATION lib/sysusers.d RENAME rdmaproxyd.conf)
  install(FILES dist/rdmaproxyd.conf DESTINATION ${CMAKE_INSTALL_DOCDIR}/examples)
endif()
