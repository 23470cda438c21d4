rp_add_test(test_loopback test_loopback.c loopback.c LIBRARIES test_support)
