rp_add_test(test_memory_layer main.c test_mr_cache.c test_pool.c LIBRARIES test_support)
