#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <syslog.h>
#include <time.h>
#include <unistd.h>

#include "base/util.h"
#include "log/log.h"
#include "scratch.h"

#define WRITERS 4
#define LINES_EACH 200
#define PADDING 600

static struct {
    size_t count;
    rp_log_record record;
    char message[4096];
    char line[4096];
} seen;

static void remember(const rp_log_record *record, void *context)
{
    (void)context;
    seen.count++;
    seen.record = *record;
    snprintf(seen.message, sizeof(seen.message), "%s", record->message);
    snprintf(seen.line, sizeof(seen.line), "%s", record->line);
    errno = EIO;
    RP_LOG(RP_LOG_ERROR, "a callback's own line is dropped");
}

static void start_remembering(uint32_t mask)
{
    assert_int_equal(rp_log_set_mask(mask), RP_OK);
    rp_log_set_callback(remember, NULL);
    seen.count = 0;
}

/* Stands in for libc's, under both of its names, so that the test needs no syslog daemon. */
static int syslog_priority;
void __wrap_syslog(int priority, const char *format, const char *text);                 // NOLINT
void __wrap___syslog_chk(int priority, int flag, const char *format, const char *text); // NOLINT

void __wrap_syslog(int priority, const char *format, const char *text) // NOLINT
{
    syslog_priority = priority;
    snprintf(seen.line, sizeof(seen.line), "%s", strcmp(format, "%s") == 0 ? text : "bad format");
}

void __wrap___syslog_chk(int priority, int flag, const char *format, const char *text) // NOLINT
{
    (void)flag;
    __wrap_syslog(priority, format, text);
}

static void only_chosen_categories_and_errors_print(void **state)
{
    (void)state;
    for (uint32_t mask = 0; mask <= RP_LOG_EVENT; mask = mask == 0 ? 1 : mask << 1) {
        start_remembering(mask);
        assert_int_equal(rp_log_mask(), mask);
        int evaluated = 0;
        for (uint32_t category = 1; category <= RP_LOG_EVENT; category <<= 1) {
            RP_LOG((rp_log_category)category, "%d", ++evaluated);
            rp_log_write((rp_log_category)category, "direct", "x");
        }
        assert_int_equal(evaluated, mask != 0);
        assert_int_equal(seen.count, mask != 0 ? 2 : 0);
        RP_LOG(RP_LOG_ERROR, "always");
        assert_string_equal(seen.message, "always");
    }
    assert_int_equal(rp_log_set_mask(0x200), RP_ERR_INVALID);
    assert_string_equal(rp_log_category_name(RP_LOG_CM), "RP_LOG_CM");
    assert_string_equal(rp_log_category_name((rp_log_category)3), "unknown");
}

static void a_line_carries_time_ids_category_and_function(void **state)
{
    (void)state;
    start_remembering(RP_LOG_CM);
    const time_t before = time(NULL);
    RP_LOG(RP_LOG_CM, "hello %d\n", 7);
    const time_t when = (time_t)(seen.record.time_ns / RP__NS_PER_S);
    assert_in_range(when, before, time(NULL) + 1);
    char expected[256];
    struct tm utc;
    const size_t length = strftime(expected, sizeof(expected), "%FT%T", gmtime_r(&when, &utc));
    snprintf(expected + length, sizeof(expected) - length, ".%06dZ [%d:%d] cm %s: hello 7",
             (int)(seen.record.time_ns / 1000 % 1000000), getpid(), gettid(), __func__);
    assert_string_equal(seen.line, expected);
}

static void text_stays_text_and_errno_stays(void **state)
{
    (void)state;
    start_remembering(0);
    rp_fail(RP_ERR_BUSY, "earlier");
    errno = EDOM;
    RP_LOG(RP_LOG_ERROR, "%s", "a\nb\x1b[2J\xff \u00e9 %n");
    assert_int_equal(errno, EDOM);
    assert_string_equal(rp_last_error(), "earlier");
    assert_string_equal(seen.message, "a\\x0ab\\x1b[2J\\xff \u00e9 %n");
    RP_LOG(RP_LOG_ERROR, "%9000d", 1);
    assert_in_range(strlen(seen.message), 2000, 2047);
    assert_string_equal(seen.line + strlen(seen.line) - 4, " ...");
}

static void standard_streams_and_syslog(void **state)
{
    (void)state;
    capture_begin(STDERR_FILENO);
    RP_LOG(RP_LOG_ERROR, "to stderr");
    assert_contains(capture_end(), ": to stderr\n");

    assert_int_equal(rp_setting_set("log_file", "stdout"), RP_OK);
    capture_begin(STDOUT_FILENO);
    RP_LOG(RP_LOG_ERROR, "to stdout");
    assert_contains(capture_end(), ": to stdout\n");

    static const int priorities[][2] = {{RP_LOG_ERROR, LOG_ERR},
                                        {RP_LOG_WARN, LOG_WARNING},
                                        {RP_LOG_CM, LOG_INFO},
                                        {RP_LOG_DATA, LOG_DEBUG}};
    assert_int_equal(rp_setting_set("log_file", "syslog"), RP_OK);
    assert_int_equal(rp_setting_set("log", "warn,cm,data"), RP_OK);
    for (size_t i = 0; i < RP__COUNT(priorities); i++) {
        RP_LOG((rp_log_category)priorities[i][0], "to syslog");
        assert_int_equal(syslog_priority, priorities[i][1]);
        assert_contains(seen.line, "standard_streams_and_syslog: to syslog");
    }
}

static void a_file_is_appended_to_and_can_be_rotated(void **state)
{
    (void)state;
    write_file("log", "old\n");
    assert_int_equal(rp_setting_set("log_file", "log"), RP_OK);
    RP_LOG(RP_LOG_ERROR, "first");
    assert_int_equal(rename("log", "log.1"), 0);
    RP_LOG(RP_LOG_ERROR, "second");
    assert_int_equal(rp_log_reopen(), RP_OK);
    RP_LOG(RP_LOG_ERROR, "third");
    assert_int_equal(count_lines(read_file("log.1")), 3);
    assert_int_equal(count_lines(read_file("log")), 1);

    assert_int_equal(rp_setting_set("log_file", "missing/log"), RP_OK);
    RP_LOG(RP_LOG_ERROR, "fourth");
    RP_LOG(RP_LOG_ERROR, "fifth");
    assert_contains(read_file("log"), "cannot open the log file missing/log: No such file");
    assert_int_equal(count_lines(read_file("log")), 4);
    assert_true(rp_log_reopen() < 0);
    assert_contains(rp_last_error(), "missing/log");
}

static void *write_lines(void *letter)
{
    char padding[PADDING + 1] = "";
    memset(padding, *(const char *)letter, PADDING);
    for (int i = 0; i < LINES_EACH; i++)
        RP_LOG(RP_LOG_ERROR, "<%s>", padding);
    return NULL;
}

static void lines_of_threads_and_processes_never_interleave(void **state)
{
    (void)state;
    static char letters[] = "abcdz";
    assert_int_equal(rp_setting_set("log_file", "log"), RP_OK);
    assert_int_equal(rp_setting_set("log_rate_limit", "0"), RP_OK);
    const pid_t child = fork();
    if (child == 0)
        _exit(write_lines(&letters[WRITERS]) != NULL);
    pthread_t threads[WRITERS];
    for (int i = 0; i < WRITERS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, write_lines, &letters[i]), 0);
    for (int i = 0; i < WRITERS; i++)
        pthread_join(threads[i], NULL);
    assert_int_equal(waitpid(child, NULL, 0), child);

    const char *text = read_file("log");
    assert_int_equal(count_lines(text), (WRITERS + 1) * LINES_EACH);
    while ((text = strchr(text, '<')) != NULL) {
        const char letter[] = {*++text, '\0'};
        assert_int_equal(strspn(text, letter), PADDING);
        assert_memory_equal(text + PADDING, ">\n", 2);
    }
}

static void a_flood_is_cut_off_and_hides_nothing_else(void **state)
{
    (void)state;
    start_remembering(0);
    assert_int_equal(rp_setting_set("log_rate_limit", "5"), RP_OK);
    /* However slow the machine is, a thousand lines do not take a hundred seconds. */
    for (int i = 0; i < 1000; i++)
        rp_log_write(RP_LOG_ERROR, __func__, "flood");
    assert_in_range(seen.count, 6, 700);
    RP_LOG(RP_LOG_ERROR, "another");
    assert_string_equal(seen.message, "another");

    static const char site[] = "site";
    for (uint64_t i = 0; i < 9; i++) {
        const struct rp__log_verdict verdict = rp__log_admit(site, site, 3, RP__NS_PER_S + i);
        assert_int_equal(verdict.admitted, i < 3);
        assert_int_equal(verdict.first_refusal, i == 3);
        assert_int_equal(verdict.dropped, 0);
    }
    const struct rp__log_verdict later = rp__log_admit(site, site, 3, 2 * RP__NS_PER_S);
    assert_true(later.admitted);
    assert_int_equal(later.dropped, 6);
    assert_int_equal(rp__log_admit(site, site, 3, 9 * RP__NS_PER_S).dropped, 0);
}

static void a_closed_pipe_raises_no_signal(void **state)
{
    (void)state;
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    close(ends[0]);
    signal(SIGPIPE, SIG_DFL);
    capture_begin(STDERR_FILENO);
    dup2(ends[1], STDERR_FILENO);
    RP_LOG(RP_LOG_ERROR, "lost");
    capture_end();
    close(ends[1]);
    sigset_t signals;
    pthread_sigmask(SIG_BLOCK, NULL, &signals);
    assert_false(sigismember(&signals, SIGPIPE));
}

static sem_t entered;
static sem_t released;

static void block_in_sink(const rp_log_record *record, void *context)
{
    (void)record;
    (void)context;
    sem_post(&entered);
    sem_wait(&released);
}

static void *log_once(void *unused)
{
    RP_LOG(RP_LOG_ERROR, "held");
    return unused;
}

static void a_child_logs_although_a_thread_was_inside_the_sink(void **state)
{
    (void)state;
    pthread_t thread;
    sem_init(&entered, 0, 0);
    sem_init(&released, 0, 0);
    assert_int_equal(rp_setting_set("log_file", "log"), RP_OK);
    rp_log_set_callback(block_in_sink, NULL);
    assert_int_equal(pthread_create(&thread, NULL, log_once, NULL), 0);
    sem_wait(&entered);
    const pid_t child = fork();
    if (child == 0) {
        alarm(60);
        rp_log_set_callback(NULL, NULL);
        RP_LOG(RP_LOG_ERROR, "from the child");
        _exit(0);
    }
    int status = -1;
    waitpid(child, &status, 0);
    sem_post(&released);
    pthread_join(thread, NULL);
    assert_int_equal(status, 0);
    char ids[64];
    snprintf(ids, sizeof(ids), "[%d:%d] error", child, child);
    assert_contains(read_file("log"), ids);
}

static void trace_shows_entry_and_the_status_by_name(void **state)
{
    (void)state;
    rp_device *device = NULL;
    assert_int_equal(rp_setting_set("log_file", "log"), RP_OK);
    assert_int_equal(rp_log_set_mask(RP_LOG_TRACE), RP_OK);
    assert_int_equal(rp_device_open("no_such_device", NULL, &device), RP_ERR_NO_DEVICE);
    assert_contains(read_file("log"), "trace rp_device_open: enter");
    assert_contains(read_file("log"), "RP_ERR_NO_DEVICE");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(only_chosen_categories_and_errors_print),
        SCRATCH_TEST(a_line_carries_time_ids_category_and_function),
        SCRATCH_TEST(text_stays_text_and_errno_stays),
        SCRATCH_TEST(standard_streams_and_syslog),
        SCRATCH_TEST(a_file_is_appended_to_and_can_be_rotated),
        SCRATCH_TEST(lines_of_threads_and_processes_never_interleave),
        SCRATCH_TEST(a_flood_is_cut_off_and_hides_nothing_else),
        SCRATCH_TEST(a_closed_pipe_raises_no_signal),
        SCRATCH_TEST(a_child_logs_although_a_thread_was_inside_the_sink),
        SCRATCH_TEST(trace_shows_entry_and_the_status_by_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
