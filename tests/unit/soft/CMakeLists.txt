foreach(name IN ITEMS lock soft_attach soft_cq soft_delegate soft_fast_path soft_group soft_hazard soft_peer soft_ring soft_segment soft_steps soft_ud)
  rp_add_test(test_${name} test_${name}.c LABELS unit)
endforeach()
