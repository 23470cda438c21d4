foreach(name IN ITEMS wire shm_link shm_ports shm_host)
  rp_add_test(test_${name} test_${name}.c)
endforeach()
