rp_add_test(test_remap test_remap.c LIBRARIES test_support)
target_link_options(test_remap PRIVATE LINKER:--wrap=fopen,--wrap=fileno,--wrap=fclose)
