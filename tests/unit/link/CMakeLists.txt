foreach(name IN ITEMS wire shm_link shm_ports shm_host shm_device)
  rp_add_test(test_${name} test_${name}.c)
endforeach()
set_tests_properties(test_shm_device PROPERTIES RUN_SERIAL ON)
