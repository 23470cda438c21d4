foreach(part network process sha256 timers)
  rp_add_test(test_base_${part} test_${part}.c LIBRARIES test_support)
endforeach()
