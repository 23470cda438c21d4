foreach(name IN ITEMS lock wire shm_link soft_binding soft_heap soft_peer soft_ring soft_short)
  rp_add_test(test_${name} test_${name}.c LABELS unit)
endforeach()
