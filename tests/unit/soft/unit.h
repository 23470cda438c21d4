/* CMocka, with the headers that it needs before it. */
#ifndef RP_TESTS_SOFT_UNIT_H
#define RP_TESTS_SOFT_UNIT_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#define assert_ok(call) assert_int_equal(call, RP_OK)
#define assert_mentions(words) assert_non_null(strstr(rp_last_error(), words))

#endif
