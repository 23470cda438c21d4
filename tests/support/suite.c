#include "support/suite.h"

#include <fnmatch.h>
#include <getopt.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

#include "support/buffer.h"
#include "support/side.h"

#define CASES_MAX 2048
#define WATCHDOG_MS 60000

enum outcome { OUTCOME_FAIL, OUTCOME_PASS, OUTCOME_QUIRK, OUTCOME_SKIP, OUTCOME_COUNT };

struct record {
    char name[96];
    void (*run)(const void *argument);
    const void *argument;
    enum outcome outcome;
    int64_t elapsed_ms;
    char note[SUITE_TEXT_MAX];
};

struct suite_options suite_options = {.seed = 1};

static const struct suite *running_suite;
static struct record records[CASES_MAX];
static size_t record_count;
static char **patterns;
static struct record *current;
static char current_step[400];
static pid_t runner_pid;
static pthread_t runner_thread;

static bool is_selected(const char *name)
{
    for (char **pattern = patterns; *pattern != NULL; pattern++)
        if (strstr(name, *pattern) != NULL || fnmatch(*pattern, name, 0) == 0)
            return true;
    return patterns[0] == NULL;
}

void suite_add(const char *name, void (*run)(const void *argument), const void *argument)
{
    if (!is_selected(name))
        return;
    expect(record_count < CASES_MAX);
    struct record *record = &records[record_count++];
    snprintf(record->name, sizeof record->name, "%s", name);
    record->run = run;
    record->argument = argument;
}

uint32_t suite_rounds(uint32_t quick)
{
    return suite_options.rounds != 0 ? suite_options.rounds : quick;
}

static void wind_watchdog(void)
{
    alarm((unsigned)scaled_ms(WATCHDOG_MS) / 1000);
}

static void report_hang(int signal)
{
    (void)signal;
    const char *parts[] = {"\nfail: ", current != NULL ? current->name : "closing", ": hung ",
                           current_step, "\n"};
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        if (write(STDOUT_FILENO, parts[i], strlen(parts[i])) < 0)
            break;
    _exit(1);
}

void suite_step(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    vsnprintf(current_step, sizeof current_step, format, args);
    va_end(args);
    wind_watchdog();
}

/* CMocka can only unwind the thread that runs the case. */
static bool in_case(void)
{
    return getpid() == runner_pid && pthread_equal(pthread_self(), runner_thread) &&
           current != NULL;
}

void suite_fail(struct where where, const char *message)
{
    if (in_case()) {
        const char *slash = strrchr(where.file, '/');
        current->outcome = OUTCOME_FAIL;
        snprintf(current->note, sizeof current->note, "%s:%d: %s%s%.550s",
                 slash != NULL ? slash + 1 : where.file, where.line, current_step,
                 current_step[0] != '\0' ? ": " : "", message);
        _assert_true(0, current->note, where.file, where.line);
    }
    fprintf(stderr, "%s:%d: in process %d: %s\n", where.file, where.line, getpid(), message);
    _exit(1);
}

void suite_skip(const char *reason)
{
    if (in_case()) {
        current->outcome = OUTCOME_SKIP;
        snprintf(current->note, sizeof current->note, "%s", reason);
        skip();
    }
    suite_fail(HERE, reason);
}

static const char *quirk_reason(const char *result)
{
    if (!in_case() || running_suite->quirk_reason == NULL)
        return NULL;
    return running_suite->quirk_reason(current->name, result);
}

bool suite_would_accept(const char *result)
{
    return quirk_reason(result) != NULL;
}

bool suite_accepts(const char *result)
{
    const char *reason = quirk_reason(result);
    if (reason != NULL && strstr(current->note, result) == NULL) {
        const size_t used = strlen(current->note);
        snprintf(current->note + used, sizeof current->note - used, "%s%s (%s)",
                 used != 0 ? "; " : "", result, reason);
    }
    return reason != NULL;
}

static void run_case(void **state)
{
    current = *state;
    current->elapsed_ms = now_ms();
    current_step[0] = '\0';
    wind_watchdog();
    current->run(current->argument);
    suite_step("releasing its objects");
    sides_clear();
    current->outcome = current->note[0] != '\0' ? OUTCOME_QUIRK : OUTCOME_PASS;
}

static int end_case(void **state)
{
    struct record *record = *state;
    if (record->outcome == OUTCOME_SKIP)
        sides_clear();
    if (record->outcome == OUTCOME_FAIL)
        sides_abandon();
    record->elapsed_ms = now_ms() - record->elapsed_ms;
    current = NULL;
    return 0;
}

static void put_xml(FILE *file, const char *text)
{
    for (; *text != '\0'; text++) {
        if (strchr("<>&\"", *text) != NULL)
            fprintf(file, "&#%d;", *text);
        else
            fputc(*text >= ' ' && *text <= '~' ? *text : '?', file);
    }
}

static bool write_junit(const char *path, const char *device, const size_t totals[OUTCOME_COUNT])
{
    static const char *const around_note[OUTCOME_COUNT][2] = {
        [OUTCOME_FAIL] = {"<failure message=\"", "\"/>"},
        [OUTCOME_PASS] = {"", ""},
        [OUTCOME_QUIRK] = {"<system-out>quirk: ", "</system-out>"},
        [OUTCOME_SKIP] = {"<skipped message=\"", "\"/>"},
    };
    FILE *file = fopen(path, "we");
    if (file == NULL)
        return false;
    fprintf(file, "<?xml version=\"1.0\"?>\n<testsuites>\n<testsuite name=\"%s ",
            running_suite->name);
    put_xml(file, device);
    fprintf(file, "\" tests=\"%zu\" failures=\"%zu\" skipped=\"%zu\">\n", record_count,
            totals[OUTCOME_FAIL], totals[OUTCOME_SKIP]);
    for (const struct record *record = records; record < records + record_count; record++) {
        fprintf(file, "  <testcase classname=\"%s\" name=\"%s\" time=\"%.3f\">%s",
                running_suite->name, record->name, (double)record->elapsed_ms / 1000,
                around_note[record->outcome][0]);
        put_xml(file, record->note);
        fprintf(file, "%s</testcase>\n", around_note[record->outcome][1]);
    }
    fputs("</testsuite>\n</testsuites>\n", file);
    return fclose(file) == 0;
}

static bool report(const rp_device_info *device, const char *junit_path)
{
    static const char *const labels[OUTCOME_COUNT] = {
        [OUTCOME_FAIL] = "fail", [OUTCOME_QUIRK] = "quirk", [OUTCOME_SKIP] = "skip"};
    size_t totals[OUTCOME_COUNT] = {0};
    for (const struct record *record = records; record < records + record_count; record++) {
        totals[record->outcome]++;
        if (record->outcome != OUTCOME_PASS)
            printf("%s: %s: %s\n", labels[record->outcome], record->name,
                   record->note[0] != '\0' ? record->note : "it crashed");
    }
    printf("summary: device=%s firmware=\"%s\" cases=%zu passed=%zu quirks=%zu skipped=%zu "
           "failed=%zu\n",
           device->name, device->firmware[0] != '\0' ? device->firmware : "none", record_count,
           totals[OUTCOME_PASS], totals[OUTCOME_QUIRK], totals[OUTCOME_SKIP], totals[OUTCOME_FAIL]);
    if (junit_path != NULL && !write_junit(junit_path, device->name, totals)) {
        perror(junit_path);
        return false;
    }
    return totals[OUTCOME_FAIL] == 0;
}

static int run_cases(const char *junit_path)
{
    static struct CMUnitTest tests[CASES_MAX];
    for (size_t i = 0; i < record_count; i++)
        tests[i] = (struct CMUnitTest){.name = records[i].name,
                                       .test_func = run_case,
                                       .teardown_func = end_case,
                                       .initial_state = &records[i]};
    runner_pid = getpid();
    runner_thread = pthread_self();
    setvbuf(stdout, NULL, _IOLBF, 0);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = report_hang}, NULL);
    wind_watchdog();
    const rp_device_info device = side_here()->info;
    const int failures =
        _cmocka_run_group_tests(running_suite->name, tests, record_count, NULL, NULL);
    const bool passed = report(&device, junit_path);
    if (passed)
        sides_close();
    return passed && failures == 0 ? 0 : 1;
}

static int usage(FILE *stream, const char *program)
{
    fprintf(stream,
            "usage: %s [--list] [--junit FILE] [--seed N] [--rounds N] [PATTERN...]\n"
            "Runs, on $RDMAPROXY_DEVICE, the cases whose names hold a PATTERN or match it as a\n"
            "glob. --seed and --rounds steer the random cases.\n",
            program);
    return stream == stdout ? 0 : 2;
}

static bool parse_number(const char *text, uint64_t max, uint64_t *value)
{
    char *end;
    *value = strtoull(text, &end, 0);
    return end != text && *end == '\0' && *value <= max;
}

static int run_command(int argc, char **argv)
{
    static const struct option options[] = {
        {"help", no_argument, NULL, 'h'},         {"list", no_argument, NULL, 'l'},
        {"junit", required_argument, NULL, 'j'},  {"seed", required_argument, NULL, 's'},
        {"rounds", required_argument, NULL, 'r'}, {0}};
    const char *junit_path = NULL;
    bool list = false;
    uint64_t number;
    for (int option; (option = getopt_long(argc, argv, "h", options, NULL)) != -1;) {
        if (option == 'l')
            list = true;
        else if (option == 'j')
            junit_path = optarg;
        else if (option == 's' && parse_number(optarg, UINT64_MAX, &number))
            suite_options.seed = number;
        else if (option == 'r' && parse_number(optarg, UINT32_MAX, &number))
            suite_options.rounds = (uint32_t)number;
        else
            return usage(option == 'h' ? stdout : stderr, argv[0]);
    }
    patterns = argv + optind;
    running_suite->add_cases();
    if (record_count == 0) {
        fprintf(stderr, "%s: no case matches; --list shows their names\n", argv[0]);
        return 2;
    }
    if (!list)
        return run_cases(junit_path);
    for (size_t i = 0; i < record_count; i++)
        puts(records[i].name);
    return 0;
}

int suite_main(const struct suite *suite, int argc, char **argv)
{
    uint8_t stack[BUFFER_STACK_SIZE];
    buffer_lend_stack(stack);
    running_suite = suite;
    const int status = side_is_peer(argc, argv) ? side_serve() : run_command(argc, argv);
    buffer_lend_stack(NULL);
    return status;
}
