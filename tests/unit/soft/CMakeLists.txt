foreach(name IN ITEMS lock soft_binding soft_heap soft_peer soft_ring soft_short)
  rp_add_test(test_${name} test_${name}.c LABELS unit)
endforeach()
