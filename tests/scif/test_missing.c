/* Runs without the stand-in on its path. */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "scif/pair.h"

#define SKIPPED 77

static void a_missing_library_is_named(void **state)
{
    (void)state;
    uint32_t node = 0;
    struct rp__link_address address = {.port = 2000};
    struct rp__link_socket *socket = NULL;
    assert_int_equal(rp__scif_link.probe(&node), RP_ERR_NO_DEVICE);
    assert_non_null(strstr(rp_last_error(), "library is missing (libscif.so.0"));
    assert_int_equal(rp__scif_link.listen(&address, &socket), RP_ERR_NO_DEVICE);
    assert_int_equal(rp__scif_link.dial(&address, &socket), RP_ERR_NO_DEVICE);
}

int main(void)
{
    if (dlopen("libscif.so.0", RTLD_LAZY) != NULL) {
        puts("skipped: this machine has a libscif.so.0");
        return SKIPPED;
    }
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_missing_library_is_named)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
