/* Base in an unusual host process. Each case changes the process, so it runs in a child. */
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

#include "base/error.h"
#include "base/fd.h"
#include "base/handles.h"
#include "base/lock.h"
#include "base/loop.h"
#include "base/mutex.h"
#include "base/sparse.h"
#include "core/object.h"
#include "support/check.h"

#define SKIPPED 77
/* CMocka's assertions would carry on with the remaining cases in the child. */
#define REQUIRE(condition) ((condition) ? (void)0 : fail_in_child(__LINE__, #condition))

static _Noreturn void fail_in_child(int line, const char *condition)
{
    print_error("line %d: not true: %s (%s)\n", line, condition, rp_last_error());
    _exit(1);
}

static int status_of(void (*body)(void))
{
    const pid_t pid = fork();
    if (pid == 0) {
        alarm((unsigned)PATIENCE_MS / 1000);
        body();
        _exit(0);
    }
    int status = -1;
    waitpid(pid, &status, 0);
    return status;
}

static void run_in_child(void (*body)(void), const char *skip_reason)
{
    const int status = status_of(body);
    if (WIFEXITED(status) && WEXITSTATUS(status) == SKIPPED) {
        print_message("skipped: %s\n", skip_reason);
        skip();
    }
    assert_int_equal(status, 0);
}

static void open_with_closed_streams(void)
{
    struct rp__loop *loop = NULL;
    close(STDIN_FILENO);
    close(STDOUT_FILENO);
    REQUIRE(rp__loop_open(&loop) == RP_OK);
    const int fd = rp__fd_adopt(open("/dev/null", O_RDONLY | O_CLOEXEC));
    REQUIRE(fd > STDERR_FILENO && fcntl(fd, F_GETFD) == FD_CLOEXEC);
    REQUIRE(fcntl(STDIN_FILENO, F_GETFD) < 0 && fcntl(STDOUT_FILENO, F_GETFD) < 0);
}

static void descriptors_avoid_closed_standard_streams(void **state)
{
    (void)state;
    run_in_child(open_with_closed_streams, "");
}

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static unsigned hook_calls;
static int marked_fd, marked_number, unmarked_fd;

static void count_hook(void)
{
    hook_calls++;
}

static void look_after_fork(void)
{
    REQUIRE(hook_calls == 1 && pthread_mutex_trylock(&mutex) == 0);
    REQUIRE(marked_fd == -1 && fcntl(marked_number, F_GETFD) < 0);
    REQUIRE(fcntl(unmarked_fd, F_GETFD) >= 0);
}

static void a_child_runs_each_hook_once_and_loses_marked_descriptors(void **state)
{
    (void)state;
    static struct rp__fork_hook hook = {.mutex = &mutex, .in_child = count_hook};
    struct rp__parent_only marks[2] = {0};
    rp__on_fork(&hook);
    rp__on_fork(&hook);
    marked_number = marked_fd = rp__fd_dup(STDERR_FILENO);
    unmarked_fd = rp__fd_dup(STDERR_FILENO);
    rp__parent_only_add(&marks[0], &marked_fd);
    rp__parent_only_add(&marks[1], &unmarked_fd);
    rp__parent_only_remove(&marks[1]);
    run_in_child(look_after_fork, "");
    rp__parent_only_remove(&marks[0]);
    assert_true(hook_calls == 0 && fcntl(marked_fd, F_GETFD) >= 0);
}

static void *do_nothing(void *unused)
{
    return unused;
}

static void work_under_mlockall(void)
{
    const size_t size = 64 * (size_t)MIB;
    const rlim_t limit = 4 * (rlim_t)MIB;
    REQUIRE(!rp__locks_all_memory());
    /* Sanitizers make mlockall() do nothing. */
    if (setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){limit, limit}) != 0 ||
        mlockall(MCL_FUTURE) != 0 || !rp__locks_all_memory())
        _exit(SKIPPED);
    uint8_t *table = rp__sparse_alloc(size);
    unsigned char resident = 1;
    REQUIRE(table != NULL && mincore(table + size / 2, 1, &resident) == 0 && resident == 0);
    REQUIRE(table[size - 1] == 0);
    pthread_t thread;
    REQUIRE(rp__thread_start(&thread, "small", do_nothing, NULL) == RP_OK);
    pthread_join(thread, NULL);
    rp__fail_errno(ENOMEM, "cannot allocate");
    REQUIRE(strstr(rp_last_error(), "RLIMIT_MEMLOCK is 4 MiB") != NULL);
}

static void mlockall_locks_little_and_errors_name_its_limit(void **state)
{
    (void)state;
    run_in_child(work_under_mlockall, "mlockall is not allowed, or has no effect");
}

static void wait_on_own_mutex(void)
{
    pthread_cond_t cond;
    rp__cond_init(&cond);
    rp__mutex_lock(&mutex);
    rp__cond_wait(&cond, &mutex, rp__deadline(1));
    rp__poll(NULL, 0, 0);
    rp__mutex_unlock(&mutex);
    rp__pause(1);
}

static void pause_under_mutex(void)
{
    signal(SIGABRT, SIG_DFL);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    close(STDERR_FILENO);
    rp__mutex_lock(&mutex);
    rp__pause(1);
}

static void only_a_debug_build_aborts_a_sleep_under_a_lock(void **state)
{
    (void)state;
    run_in_child(wait_on_own_mutex, "");
    const int status = status_of(pause_under_mutex);
#ifdef NDEBUG
    assert_int_equal(status, 0);
#else
    assert_true(WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT);
#endif
}

static struct rp__lock lock;
static _Atomic uint32_t holder_is_inside;
static _Atomic bool holder_may_leave;

static void *hold_by_bias(void *unused)
{
    rp__lock_hold hold = NULL;
    for (int i = 0; i < 1000 && (hold = rp__lock(&lock)) == NULL; i++)
        rp__unlock(&lock, NULL);
    if (hold == NULL)
        _exit(SKIPPED);
    holder_is_inside = 1;
    rp__futex_wake(&holder_is_inside);
    while (!holder_may_leave)
        rp__cpu_relax();
    rp__unlock(&lock, hold);
    return unused;
}

static void keep_to_one_cpu(void)
{
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET((size_t)sched_getcpu(), &one);
    REQUIRE(sched_setaffinity(0, sizeof(one), &one) == 0);
}

static void set_priority(int priority)
{
    if (pthread_setschedparam(pthread_self(), SCHED_FIFO, &(struct sched_param){priority}) != 0)
        _exit(SKIPPED);
}

/* A thread that spun would never sleep, and the kernel ends it at RLIMIT_RTTIME. */
static void revoke_at_real_time_priority(void)
{
    pthread_t holder;
    rp__lock_init(&lock, true);
    keep_to_one_cpu();
    REQUIRE(pthread_create(&holder, NULL, hold_by_bias, NULL) == 0);
    while (!holder_is_inside)
        rp__futex_wait(&holder_is_inside, 0, RP__NEVER);
    REQUIRE(setrlimit(RLIMIT_RTTIME, &(struct rlimit){200000, 200000}) == 0);
    set_priority(1);
    holder_may_leave = true;
    rp__unlock(&lock, rp__lock(&lock));
    pthread_join(holder, NULL);
}

static void a_real_time_thread_lets_the_biased_holder_run(void **state)
{
    (void)state;
    run_in_child(revoke_at_real_time_priority, "SCHED_FIFO or membarrier is not allowed");
}

static _Atomic uint32_t spinner_runs;
static _Atomic bool lock_was_taken;

static pthread_mutex_t *subject; /* null for `lock` */
static int streak;               /* how often each thread takes it beforehand */

static rp__lock_hold enter(void)
{
    if (subject == NULL)
        return rp__lock(&lock);
    rp__mutex_take(subject);
    return NULL;
}

static void leave(rp__lock_hold hold)
{
    if (subject == NULL)
        rp__unlock(&lock, hold);
    else
        REQUIRE(pthread_mutex_unlock(subject) == 0);
}

/* It is inside when the spinner takes the CPU. */
static void *hold_at_low_priority(void *unused)
{
    set_priority(1);
    for (int i = 0; i < streak; i++)
        leave(enter());
    rp__lock_hold hold = enter();
    holder_is_inside = 1;
    rp__futex_wake(&holder_is_inside);
    while (!spinner_runs)
        rp__futex_wait(&spinner_runs, 0, RP__NEVER);
    leave(hold);
    return unused;
}

static void *spin_at_middle_priority(void *unused)
{
    const uint64_t deadline_ns = rp__deadline(PATIENCE_MS / 4);
    set_priority(2);
    spinner_runs = 1;
    rp__futex_wake(&spinner_runs);
    while (!lock_was_taken)
        REQUIRE(rp__now_ns() < deadline_ns);
    return unused;
}

static void take_at_high_priority(void)
{
    pthread_t holder;
    pthread_t spinner;
    pthread_mutexattr_t attr;
    pthread_mutex_t probe;
    pthread_mutexattr_init(&attr);
    if (pthread_mutexattr_setprotocol(&attr, PTHREAD_PRIO_INHERIT) != 0 ||
        pthread_mutex_init(&probe, &attr) != 0)
        _exit(SKIPPED);
    rp__lock_init(&lock, true);
    keep_to_one_cpu();
    set_priority(3);
    for (int i = 0; i < streak; i++)
        leave(enter());
    REQUIRE(pthread_create(&holder, NULL, hold_at_low_priority, NULL) == 0);
    while (!holder_is_inside)
        rp__futex_wait(&holder_is_inside, 0, RP__NEVER);
    REQUIRE(pthread_create(&spinner, NULL, spin_at_middle_priority, NULL) == 0);
    while (!spinner_runs)
        rp__futex_wait(&spinner_runs, 0, RP__NEVER);
    leave(enter());
    lock_was_taken = true;
    pthread_join(spinner, NULL);
    pthread_join(holder, NULL);
    rp__lock_destroy(&lock);
}

static void expect_inheritance(void (*body)(void), pthread_mutex_t *tested, int takes_before)
{
    subject = tested;
    streak = takes_before;
    run_in_child(body, "SCHED_FIFO or priority inheritance is not allowed");
}

/* The long streak would earn the holder the bias. */
static void a_third_thread_cannot_starve_the_holder(void **state)
{
    (void)state;
    expect_inheritance(take_at_high_priority, NULL, 0);
    expect_inheritance(take_at_high_priority, NULL, 1000);
}

static void take_a_device_at_high_priority(void)
{
    rp_device *device = NULL;
    REQUIRE(rp_device_open("shm", NULL, &device) == RP_OK);
    subject = &device->mutex;
    take_at_high_priority();
    REQUIRE(rp_device_close(device) == RP_OK);
}

static void nor_the_holder_of_a_device(void **state)
{
    (void)state;
    expect_inheritance(take_a_device_at_high_priority, NULL, 0);
}

static void nor_the_holder_of_a_mutex_that_was_held_across_fork(void **state)
{
    (void)state;
#ifndef __GLIBC__
    print_message("skipped: only with glibc does such a mutex have priority inheritance\n");
    skip();
#endif
    static pthread_mutex_t held;
    static struct rp__fork_hook hook = {.mutex = &held};
    rp__on_fork(&hook);
    expect_inheritance(take_at_high_priority, &held, 0);
}

static void handles_keep_the_shape_that_is_asked_for(void **state)
{
    (void)state;
    struct rp__handles table;
    uint32_t handle = 0;
    uint32_t other = 0;
    rp__handles_init(&table, 2, 3);
    expect_ok(rp__handles_add(&table, &other, &other));
    for (uint32_t round = 0, stale = 0; round < 20; round++, stale = handle) {
        rp__handles_remove(&table, stale);
        expect_ok(rp__handles_add(&table, &handle, &handle));
        assert_in_range(handle, 8 + 1, 8 + 6);
        assert_null(rp__handles_find(&table, stale));
        assert_ptr_equal(rp__handles_find(&table, handle), &handle);
    }
    expect_status(rp__handles_add(&table, &other, &other), RP_ERR_LIMIT);
    assert_int_equal(table.count, 2);
    rp__handles_destroy(&table);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(descriptors_avoid_closed_standard_streams),
        cmocka_unit_test(a_child_runs_each_hook_once_and_loses_marked_descriptors),
        cmocka_unit_test(mlockall_locks_little_and_errors_name_its_limit),
        cmocka_unit_test(only_a_debug_build_aborts_a_sleep_under_a_lock),
        cmocka_unit_test(a_real_time_thread_lets_the_biased_holder_run),
        cmocka_unit_test(a_third_thread_cannot_starve_the_holder),
        cmocka_unit_test(nor_the_holder_of_a_device),
        cmocka_unit_test(nor_the_holder_of_a_mutex_that_was_held_across_fork),
        cmocka_unit_test(handles_keep_the_shape_that_is_asked_for),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
