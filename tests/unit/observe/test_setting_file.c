/* The settings file's format. Files that these tests accept must load in every later release. */
#include <stdio.h>
#include <unistd.h>

#include "base/text.h"
#include "scratch.h"

static char warnings[16384];
static struct rp__writer warning_writer;

static void note_warning(const char *text, void *context)
{
    rp__write(context, "%s\n", text);
}

static rp_status load(const char *text)
{
    write_file("a.conf", text);
    warning_writer = rp__writer_on(warnings, sizeof(warnings));
    return rp_settings_load("a.conf", note_warning, &warning_writer);
}

static void expect_setting(const char *name, const char *value)
{
    rp_setting_info info = {.size = sizeof(info)};
    assert_int_equal(rp_setting_query(name, &info), RP_OK);
    assert_string_equal(info.value, value);
}

static void untidy_files_read_like_a_clean_one(void **state)
{
    (void)state;
    static const char *const files[] = {
        "shm_dir /run/my app\nwait_spin 5us\n",
        "shm_dir=/run/my app\nwait_spin = 5 us",
        "\ufeffshm_dir /run/my app\r\n\r\nwait_spin 5us\r\n",
        "shm_dir /run/my app\rwait_spin 5us\r",
        "\t SHM_DIR\t\t/run/my app \t\n  Wait-Spin\t=\t5US\n",
        "# it's a \"comment\nshm_dir \"/run/my app\" # why\n #\nwait_spin '5us'#why\n",
        "shm_dir /run/my app # why\nwait_spin 5us\t# why = \"so\"\n",
        "shm_dir\u00a0\u201c/run/my app\u201d\nwait_spin\u00a0=\u00a05\u00a0us\u00a0\n",
        "shm_dir /run/my app\u00a0# why\nwait_spin 5us\n",
        "RDMAPROXY_SHM_DIR=/run/my app\nRDMAPROXY_WAIT_SPIN=5us\nwait_spin 5000ns\n",
        "# caf\xe9\nshm_dir /run/my app\nwait_spin 5us\n",
    };
    for (size_t i = 0; i < RP__COUNT(files); i++) {
        if (load(files[i]) != RP_OK)
            fail_msg("file %zu: %s", i, rp_last_error());
        expect_setting("shm_dir", "/run/my app");
        expect_setting("wait_spin", "5us");
        assert_string_equal(warnings, "");
    }
}

static void values_keep_what_is_theirs(void **state)
{
    (void)state;
    assert_int_equal(load("shm_dir /a#b=c\\n\nproxy \" it's # here \"\ndevice =\n"
                          "faults = port_down,after=1s; remove,after=2s\n"),
                     RP_OK);
    expect_setting("shm_dir", "/a#b=c\\n");
    expect_setting("proxy", " it's # here ");
    expect_setting("device", "");
    expect_setting("faults", "port_down,after=1s; remove,after=2s");
    assert_int_equal(load(""), RP_OK);
    expect_setting("faults", "");
}

static void errors_name_the_line_and_the_cause(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"\r\n\r\nrnr_delay 1s\r\n",
         "a.conf:3: rnr_delay cannot be \"1s\": it takes 1us to 655360us"},
        {"\n\rshm_any_user\n", "a.conf:3: shm_any_user cannot be \"\": it takes on or off"},
        {"log cm,dat", "a.conf:1: log cannot be \"cm,dat\": it takes 0 to 0x1ff, all, or names"},
        {"device \"shm\n", "a.conf:1: device: the closing quote is missing"},
        {"device 'shm' 1\n", "a.conf:1: device: only a comment may follow"},
        {"[shm]\n", "a.conf:1: expected \"name value\" or \"name = value\", not \"[shm]\""},
        {"log: cm\n", "a.conf:1: expected \"name value\""},
        {"device \x1b[2J\n", "device cannot be \"\\x1b[2J\""},
        {"buffer_pool_mb 0\n", "a.conf:1: buffer_pool_mb: staging_pool cannot be \"0MiB\""},
    };
    for (size_t i = 0; i < RP__COUNT(cases); i++) {
        assert_int_equal(load(cases[i][0]), RP_ERR_CONFIG);
        assert_contains(rp_last_error(), cases[i][1]);
    }
}

static void files_that_are_not_settings(void **state)
{
    (void)state;
    assert_int_equal(rp_settings_load("missing", NULL, NULL), RP_ERR_CONFIG);
    assert_contains(rp_last_error(), "cannot read the settings file missing: No such file");
    assert_int_equal(rp_settings_load(".", NULL, NULL), RP_ERR_CONFIG);
    assert_contains(rp_last_error(), "Is a directory");
    assert_int_equal(rp_settings_load("/dev/zero", NULL, NULL), RP_ERR_CONFIG);
    assert_contains(rp_last_error(), "1 MiB");
    write_file("wide.conf", "\xff\xfel");
    assert_int_equal(truncate("wide.conf", 4), 0);
    assert_int_equal(rp_settings_load("wide.conf", NULL, NULL), RP_ERR_CONFIG);
    assert_contains(rp_last_error(), "wide.conf:1: this is not plain text; save the file as UTF-8");
}

static void unknown_and_repeated_names_draw_warnings(void **state)
{
    (void)state;
    assert_int_equal(load("wait_spin 1us\nwiat_spin 9us\nwait_spin 2us\n"), RP_OK);
    expect_setting("wait_spin", "2us");
    assert_string_equal(warnings,
                        "a.conf:2: ignored the unknown setting \"wiat_spin\"; the nearest "
                        "is wait_spin\na.conf:3: wait_spin overrides its value on line 1\n");
    char many[256];
    struct rp__writer writer = rp__writer_on(many, sizeof(many));
    for (int i = 0; i < 40; i++)
        rp__write(&writer, "x 1\n");
    assert_int_equal(load(many), RP_OK);
    assert_int_equal(count_lines(warnings), 16);
    assert_contains(warnings, "\nand 25 more warnings\n");
}

static void an_mpxyd_file_loads_with_one_notice(void **state)
{
    (void)state;
    assert_int_equal(
        load("log_file /var/log/mpxyd.log\nlog_level 0\nlock_file /var/run/mpxyd.pid\n"
             "scif_port_id 68\nscif_listen_qlen 240\nmcm_affinity 1\nmcm_affinity_base_mic 0\n"
             "mcm_affinity_base_hca 0\nmcm_op_poll 1\nmcm_depth 500\nmcm_rw_signal_rate 1\n"
             "mcm_rr_signal_rate 1\nmcm_rr_max_pending 40\nmcm_wr_max 10\nmcm_wc_max 10\n"
             "max_message_mb 16\nBUFFER_POOL_MB 32 per client\nbuffer_pool_shared 1\n"
             "buffer_alignment 64\nbuffer_segment_size 131072\nbuffer_inline_threshold 256\n"
             "mcm_ib_inline 256\nproxy_tx_depth 512\nproxy_rx_depth 512\nmcm_req_timeout_ms 4000\n"
             "mcm_rep_timeout_ms 2000\nmcm_retry_count 10\nmcm_eager_completion 1\nmcm_proxy_in 1\n"
             "mcm_mic0_mss 1\nmcm_mic1_mss 0\nmcm_counters 0\nMCM_PERF_PROFILE 0\n"),
        RP_OK);
    expect_setting("log_file", "/var/log/mpxyd.log");
    expect_setting("staging_pool", "32MiB");
    expect_setting("staging_segment", "128KiB");
    expect_setting("scif_port", "68");
    assert_int_equal(count_lines(warnings), 1);
    assert_contains(warnings, "mpxyd options with no meaning here: scif_listen_qlen");
    assert_int_equal(load("log_level 012 octal\n"), RP_OK);
    expect_setting("log", "cm,info");
    assert_int_equal(load("log_level 0x1002\n"), RP_OK);
    expect_setting("log", "cm");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(untidy_files_read_like_a_clean_one),
        SCRATCH_TEST(values_keep_what_is_theirs),
        SCRATCH_TEST(errors_name_the_line_and_the_cause),
        SCRATCH_TEST(files_that_are_not_settings),
        SCRATCH_TEST(unknown_and_repeated_names_draw_warnings),
        SCRATCH_TEST(an_mpxyd_file_loads_with_one_notice),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
