/* A host without rdma-core. */
#include <dlfcn.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>
#include <rdmaproxy/rdmaproxy.h>

void *real_dlopen(const char *file, int flags) __asm__("__real_dlopen");
void *wrap_dlopen(const char *file, int flags) __asm__("__wrap_dlopen");

void *wrap_dlopen(const char *file, int flags)
{
    (void)file;
    return real_dlopen("/nonexistent/library.so", flags);
}

static void says_that_libibverbs_is_missing_and_goes_on_without_it(void **state)
{
    (void)state;
    rp_backend_entry first;
    rp_device *device = NULL;
    unsetenv("RDMAPROXY_DEVICE");
    assert_true(rp_backend_list(&first, 1) > 1);
    assert_string_equal(first.name, "ib");
    assert_int_equal(first.device_count, 0);
    assert_non_null(strstr(first.problem, "libibverbs.so.1 cannot be loaded; install rdma-core"));
    assert_int_equal(rp_device_open("mlx5_0", NULL, &device), RP_ERR_NO_DEVICE);
    assert_int_equal(rp_device_open(NULL, NULL, &device), RP_OK);
    assert_string_equal(rp_device_name(device), "shm");
    assert_int_equal(rp_device_close(device), RP_OK);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(says_that_libibverbs_is_missing_and_goes_on_without_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
