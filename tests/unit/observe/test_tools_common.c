/* The programs' JSON writer and option values. */
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/cli.h"
#include "common/json.h"
#include "scratch.h"

static void json_nests_and_separates(void **state)
{
    (void)state;
    capture_begin(STDOUT_FILENO);
    struct json json = json_begin(stdout);
    json_array(&json, "a");
    json_object(&json, NULL);
    json_close(&json);
    json_uint(&json, NULL, UINT64_MAX);
    json_int(&json, NULL, -1);
    json_close(&json);
    json_double(&json, "b", 0.25);
    json_double(&json, "c", INFINITY);
    json_bool(&json, "d", true);
    json_string(&json, "e", NULL);
    json_end(&json);
    assert_string_equal(capture_end(), "{\"a\":[{},18446744073709551615,-1],\"b\":0.25,\"c\":null,"
                                       "\"d\":true,\"e\":null}\n");
}

static void json_escapes_what_is_not_plain_text(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"\"\\", "\\\"\\\\"},
        {"\n\x1b\x7f\xc2\x9b\u2028", "\\u000a\\u001b\\u007f\\u009b\\u2028"},
        {"\u00e9\u20ac\U0001f600", "\u00e9\u20ac\U0001f600"},
        {"\xff\xc3", "\\ufffd\\ufffd"},
        {"\xe2\x82x", "\\ufffd\\ufffdx"},
        {"\xc0\xaf", "\\ufffd\\ufffd"},
        {"\xed\xa0\x80", "\\ufffd\\ufffd\\ufffd"},
        {"\xf4\x90\x80\x80", "\\ufffd\\ufffd\\ufffd\\ufffd"},
    };
    for (size_t i = 0; i < sizeof(cases) / sizeof(cases[0]); i++) {
        char expected[128];
        snprintf(expected, sizeof(expected), "{\"k\":\"%s\"}\n", cases[i][1]);
        capture_begin(STDOUT_FILENO);
        struct json json = json_begin(stdout);
        json_string(&json, "k", cases[i][0]);
        json_end(&json);
        assert_string_equal(capture_end(), expected);
    }
}

static void sizes_and_numbers(void **state)
{
    (void)state;
    static const char *const bad[] = {"",     "-1", " 1", "1x",        "1Kx",
                                      "1.1K", "0",  "5G", "16777216T", "18446744073709551616"};
    uint64_t value = 0;
    assert_true(cli_size("-s", "64k", 1, UINT32_MAX, &value) && value == 65536);
    assert_true(cli_size("-s", "3MiB", 1, UINT32_MAX, &value) && value == 3 << 20);
    assert_true(cli_size("-s", "1.5K", 1, UINT32_MAX, &value) && value == 1536);
    assert_true(cli_size("-s", "7B", 7, 7, &value) && value == 7);
    assert_true(cli_number("-n", "010", 1, 10, &value) && value == 10);
    size_t taken = 0;
    capture_begin(STDERR_FILENO);
    for (size_t i = 0; i < sizeof(bad) / sizeof(bad[0]); i++) {
        taken += cli_size("-s", bad[i], 1, UINT32_MAX, &value);
        taken += cli_number("-n", bad[i], 1, UINT32_MAX, &value);
    }
    assert_contains(capture_end(), "-n takes a whole number from 1 to 4294967295, not \"5G\"");
    assert_int_equal(taken, 0);
    assert_int_equal(value, 10);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(json_nests_and_separates),
        SCRATCH_TEST(json_escapes_what_is_not_plain_text),
        SCRATCH_TEST(sizes_and_numbers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
