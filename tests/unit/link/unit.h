/* CMocka, and what the tests of the links share. */
#ifndef TESTS_UNIT_LINK_UNIT_H
#define TESTS_UNIT_LINK_UNIT_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

#include <rdmaproxy/status.h>

#define TIMEOUT_MS 30000
#define NOBODY 65534
#define SKIPPED 77

#define assert_ok(call) assert_int_equal(call, RP_OK)
#define assert_mentions(words) assert_non_null(strstr(rp_last_error(), words))

/* For a forked child, where a failed assertion would go on to run the remaining tests. */
#define require(condition) require_at(condition, __LINE__, #condition)

static inline void require_at(bool holds, int line, const char *condition)
{
    if (holds)
        return;
    printf("line %d: not true: %s (last error: %s)\n", line, condition, rp_last_error());
    fflush(stdout);
    _exit(1);
}

/* A child that calls this skips its test. */
static inline void skip_in_child(const char *reason)
{
    printf("skipped: %s\n", reason);
    fflush(stdout);
    _exit(SKIPPED);
}

static inline pid_t start_child(void (*run)(void))
{
    fflush(stdout);
    const pid_t child = fork();
    if (child != 0)
        return child;
    alarm(2 * TIMEOUT_MS / 1000);
    run();
    _exit(0);
}

static inline int exit_status_of(pid_t child)
{
    int status = 0;
    return waitpid(child, &status, 0) == child && WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

/* For a test that changes its process for good. */
static inline void run_in_child(void (*run)(void))
{
    const int status = exit_status_of(start_child(run));
    if (status == SKIPPED)
        skip();
    assert_int_equal(status, 0);
}

static inline void run_child_test(void **state)
{
    run_in_child(*(void (**)(void))(*state));
}

#define CHILD_TEST(run)                                                               \
    {                                                                                 \
        .name = #run, .test_func = run_child_test, .initial_state = &(void (*)(void)) \
        {                                                                             \
            run                                                                       \
        }                                                                             \
    }

/* Root is exempt from several limits. */
static inline void give_up_root(void)
{
    require(geteuid() != 0 || (setgid(NOBODY) == 0 && setuid(NOBODY) == 0));
}

#endif
