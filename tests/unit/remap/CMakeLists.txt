rp_add_test(test_remap test_remap.c LIBRARIES test_support)
