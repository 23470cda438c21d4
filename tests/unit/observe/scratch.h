/* A private folder, clean settings and captured output for each test. */
#ifndef RP_TESTS_SCRATCH_H
#define RP_TESTS_SCRATCH_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include <rdmaproxy/rdmaproxy.h>

#define SCRATCH_TEST(test) cmocka_unit_test_setup_teardown(test, scratch_enter, scratch_leave)

#define assert_contains(text, part)                              \
    do {                                                         \
        const char *whole = (text);                              \
        if (strstr(whole, part) == NULL)                         \
            fail_msg("\"%s\" is missing from: %s", part, whole); \
    } while (0)

/* The test runs in a new, empty current folder, with every setting at its default. */
int scratch_enter(void **state);
int scratch_leave(void **state);

void write_file(const char *path, const char *text);
/* Valid until the next call of this or of capture_end(). */
const char *read_file(const char *path);
size_t count_lines(const char *text);

/* Diverts a descriptor to a file, and back. */
void capture_begin(int fd);
const char *capture_end(void);

#endif
