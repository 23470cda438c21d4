/* Values, their precedence and the environment. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/quantity.h"
#include "config/setting_value.h"
#include "core/settings.h"
#include "scratch.h"

static rp_setting_info query(const char *name)
{
    rp_setting_info info = {.size = sizeof(info)};
    assert_int_equal(rp_setting_query(name, &info), RP_OK);
    return info;
}

static void expect_spin(uint64_t ns, rp_origin origin, const char *source)
{
    const rp_setting_info info = query("wait_spin");
    assert_int_equal(info.number, ns);
    assert_int_equal(rp__setting(RP__SETTING_WAIT_SPIN), ns);
    assert_int_equal(info.origin, origin);
    assert_string_equal(info.source, source);
}

static void api_beats_environment_beats_file_beats_default(void **state)
{
    (void)state;
    expect_spin(50000, RP_ORIGIN_DEFAULT, "");
    write_file("a.conf", "\nwait_spin 1us\n");
    setenv("RDMAPROXY_CONFIG", "a.conf", 1);
    assert_int_equal(rp__settings_load(), RP_OK);
    expect_spin(1000, RP_ORIGIN_FILE, "a.conf:2");
    setenv("RDMAPROXY_WAIT_SPIN", "2us", 1);
    assert_int_equal(rp__settings_load(), RP_OK);
    expect_spin(2000, RP_ORIGIN_ENVIRONMENT, "RDMAPROXY_WAIT_SPIN");
    assert_int_equal(rp_setting_set("wait_spin", "3us"), RP_OK);
    assert_int_equal(rp_settings_load(NULL, NULL, NULL), RP_OK);
    expect_spin(3000, RP_ORIGIN_API, "");

    assert_int_equal(rp_setting_set("wait_spin", NULL), RP_OK);
    expect_spin(2000, RP_ORIGIN_ENVIRONMENT, "RDMAPROXY_WAIT_SPIN");
    setenv("RDMAPROXY_WAIT_SPIN", "", 1);
    assert_int_equal(rp__settings_load(), RP_OK);
    expect_spin(1000, RP_ORIGIN_FILE, "a.conf:2");
    unsetenv("RDMAPROXY_CONFIG");
    assert_int_equal(rp__settings_load(), RP_OK);
    expect_spin(50000, RP_ORIGIN_DEFAULT, "");
}

static void a_named_file_stays_and_is_read_again_only_on_request(void **state)
{
    (void)state;
    write_file("a.conf", "wait_spin 1us\n");
    setenv("RDMAPROXY_CONFIG", "missing.conf", 1);
    assert_int_equal(rp_settings_load("a.conf", NULL, NULL), RP_OK);
    write_file("a.conf", "wait_spin 2us\n");
    assert_int_equal(rp__settings_load(), RP_OK);
    expect_spin(1000, RP_ORIGIN_FILE, "a.conf:1");
    assert_int_equal(rp_settings_load("a.conf", NULL, NULL), RP_OK);
    expect_spin(2000, RP_ORIGIN_FILE, "a.conf:1");
}

static void a_failed_load_changes_nothing(void **state)
{
    (void)state;
    write_file("good.conf", "wait_spin 1us\n");
    write_file("bad.conf", "wait_spin 2us\ngid_index 256\n");
    assert_int_equal(rp_settings_load("good.conf", NULL, NULL), RP_OK);
    setenv("RDMAPROXY_DEVICE", "shm3", 1);
    assert_int_equal(rp_settings_load("bad.conf", NULL, NULL), RP_ERR_CONFIG);
    assert_string_equal(rp_last_error(),
                        "bad.conf:2: gid_index cannot be \"256\": it takes 0 to 255, or auto");
    expect_spin(1000, RP_ORIGIN_FILE, "good.conf:1");
    assert_int_equal(query("device").origin, RP_ORIGIN_DEFAULT);
}

static void a_bad_variable_stops_a_device_from_opening(void **state)
{
    (void)state;
    rp_device *device = NULL;
    setenv("RDMAPROXY_CONNECT_TIMEOUT", "5", 1);
    assert_int_equal(rp_device_open("shm", NULL, &device), RP_ERR_CONFIG);
    assert_contains(rp_last_error(), "RDMAPROXY_CONNECT_TIMEOUT: connect_timeout cannot be \"5\": "
                                     "it takes 1ms to 24h, with a unit");
}

static void a_misspelt_variable_draws_a_warning_unless_the_mask_is_zero(void **state)
{
    (void)state;
    setenv("RDMAPROXY_DEVCE", "shm", 1);
    setenv("RDMAPROXY_SOMETHING_ELSE", "1", 1);
    capture_begin(STDERR_FILENO);
    rp_settings_load(NULL, NULL, NULL);
    rp__settings_load();
    setenv("RDMAPROXY_LOG", "0", 1);
    rp_settings_load(NULL, NULL, NULL);
    const char *printed = capture_end();
    assert_contains(printed, "RDMAPROXY_DEVCE; the nearest is RDMAPROXY_DEVICE");
    assert_int_equal(count_lines(printed), 1);
}

static void spellings_of_values(void **state)
{
    (void)state;
    static const struct {
        const char *name, *text, *plain;
        uint64_t number;
    } cases[] = {
        {"wait_spin", "0", "0", 0},
        {"WAIT-SPIN", " 1.5 MS ", "1500us", 1500000},
        {"wait_spin", "7\u00b5s", "7us", 7000},
        {"connect_timeout", "120s", "2min", 120000000000},
        {"connect_timeout", "24h", "24h", 86400000000000},
        {"gid_index", "AUTO", "auto", RP_SETTING_AUTO},
        {"gid_index", "0xFf", "255", 255},
        {"gid_index", "010", "10", 10},
        {"shm_any_user", "Yes", "on", 1},
        {"shm_huge_pages", "FALSE", "off", 0},
        {"staging_pool", "1.5 GiB", "1536MiB", 1610612736},
        {"staging_pool", "64k", "64KiB", 65536},
        {"staging_pool", "65537", "65537", 65537},
        {"log", "CM, data", "cm,data", 6},
        {"log", "6", "cm,data", 6},
        {"log", "0x100|warn", "warn,event", 0x101},
        {"log", "none", "0", 0},
        {"log", "all", "warn,cm,data,info,perf,thread,trace,mem,event", 0x1ff},
        {"log", "0xffff", "warn,cm,data,info,perf,thread,trace,mem,event", 0x1ff},
        {"rdmaproxy_device", "mlx5_0", "mlx5_0", 0},
    };
    assert_int_equal(rp_setting_set("log_file", "/dev/null"), RP_OK);
    for (size_t i = 0; i < RP__COUNT(cases); i++) {
        assert_int_equal(rp_setting_set(cases[i].name, cases[i].text), RP_OK);
        const rp_setting_info info = query(cases[i].name);
        assert_string_equal(info.value, cases[i].plain);
        assert_int_equal(info.number, cases[i].number);
    }
}

static void bad_values_are_refused_and_leave_the_old_one(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"wait_spin", "50"},
        {"wait_spin", "-1us"},
        {"wait_spin", "0.5ns"},
        {"wait_spin", "1.0001us"},
        {"wait_spin", "1,5ms"},
        {"wait_spin", "1.ms"},
        {"wait_spin", "11s"},
        {"wait_spin", "auto"},
        {"wait_spin", ""},
        {"wait_spin", "18446744073709551617ns"},
        {"wait_spin", "18446744074s"},
        {"connect_timeout", "0"},
        {"connect_timeout", "5m"},
        {"log_rate_limit", "1.000"},
        {"log_rate_limit", "1,000"},
        {"log_rate_limit", "1e3"},
        {"log_rate_limit", "0x"},
        {"staging_pool", "1 potato"},
        {"shm_any_user", "2"},
        {"log", "cm,dta"},
        {"log", "0x200"},
        {"log_file", ""},
        {"device", "a\nb"},
        {"device", "0123456789012345678901234567890123456789012345678901234567890123"},
        {"faults", "port_dwn"},
    };
    for (size_t i = 0; i < RP__COUNT(cases); i++) {
        if (rp_setting_set(cases[i][0], cases[i][1]) != RP_ERR_CONFIG)
            fail_msg("%s took \"%s\"", cases[i][0], cases[i][1]);
        assert_contains(rp_last_error(), cases[i][0]);
        assert_int_equal(query(cases[i][0]).origin, RP_ORIGIN_DEFAULT);
    }
}

static void unknown_names_and_null_arguments(void **state)
{
    (void)state;
    rp_setting_info info = {.size = sizeof(info)};
    assert_int_equal(rp_setting_set("conect_timeot", "1s"), RP_ERR_NOT_FOUND);
    assert_contains(rp_last_error(), "the nearest is connect_timeout");
    assert_int_equal(rp_setting_query("", &info), RP_ERR_NOT_FOUND);
    assert_int_equal(rp_setting_query(NULL, &info), RP_ERR_INVALID);
    assert_int_equal(rp_setting_query("log", NULL), RP_ERR_INVALID);
    assert_int_equal(rp_setting_set(NULL, "1"), RP_ERR_INVALID);
    assert_null(rp_setting_name(UINT32_MAX));
    assert_string_equal(rp_origin_name(RP_ORIGIN_FILE), "RP_ORIGIN_FILE");
    assert_string_equal(rp_origin_name((rp_origin)-1), "unknown");
}

static void every_declaration_is_sound(void **state)
{
    (void)state;
    for (enum rp__setting setting = 0; setting < RP__SETTING_COUNT; setting++) {
        const rp_setting_info info = query(rp_setting_name(setting));
        struct rp__setting_value value;
        assert_int_equal(rp__setting_find(rp__span_of(info.name)), setting);
        assert_int_equal(rp__setting_parse(setting, rp__span_of(info.default_value), &value),
                         RP_OK);
        assert_string_equal(info.value, info.default_value);
        assert_in_range(strlen(info.allowed), 1, sizeof(info.allowed) - 2);
        assert_true(strlen(info.help) > 10);
    }
}

static void quantities_read_back_as_written(void **state)
{
    (void)state;
    static const uint64_t factors[] = {1, 1000, 1024, 1000000, 1 << 20, 60000000000};
    uint64_t random = 1;
    for (int round = 0; round < 20000; round++) {
        random = random * 6364136223846793005U + 1442695040888963407U;
        const uint64_t value = (random >> (random >> 58)) * factors[round % 6];
        const enum rp__measure measure = (enum rp__measure)(round / 6 % 3);
        char text[64];
        struct rp__writer writer = rp__writer_on(text, sizeof(text));
        uint64_t parsed = 1;
        rp__quantity_write(&writer, measure, value);
        assert_true(rp__quantity_parse(measure, rp__span_of(text), &parsed));
        assert_int_equal(parsed, value);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(api_beats_environment_beats_file_beats_default),
        SCRATCH_TEST(a_named_file_stays_and_is_read_again_only_on_request),
        SCRATCH_TEST(a_failed_load_changes_nothing),
        SCRATCH_TEST(a_bad_variable_stops_a_device_from_opening),
        SCRATCH_TEST(a_misspelt_variable_draws_a_warning_unless_the_mask_is_zero),
        SCRATCH_TEST(spellings_of_values),
        SCRATCH_TEST(bad_values_are_refused_and_leave_the_old_one),
        SCRATCH_TEST(unknown_names_and_null_arguments),
        SCRATCH_TEST(every_declaration_is_sound),
        SCRATCH_TEST(quantities_read_back_as_written),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
