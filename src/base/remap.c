/* Owns the helper process, of which there is at most one: the caller serialises jobs.
 *
 * The helper borrows the thread-local data of the thread that started it, stopped threads may hold
 * any lock, and any page may be absent for a moment, even one with libc's data. So the helper calls
 * nothing in libc or in a sanitizer, and makes its system calls directly. */
#include "base/remap.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/error.h"
#include "base/thread.h"

#if __has_attribute(disable_sanitizer_instrumentation)
#define IN_HELPER __attribute__((disable_sanitizer_instrumentation, no_sanitize("address")))
#else
#define IN_HELPER __attribute__((no_sanitize("address", "thread")))
#endif

/* ThreadSanitizer takes every clone() for a fork, but does not watch glibc's other name for it. */
#ifdef __GLIBC__
int start_process(int (*run)(void *), void *stack, int flags, void *argument,
                  ...) __asm__("__clone");
#else
#define start_process clone
#endif

#define STACK_SIZE ((size_t)64 << 10)
/* Pages exist twice while they are copied, so long ranges go in pieces. */
#define PIECE_SIZE ((uintptr_t)64 << 20)
#define STOP_TIMEOUT_S 10
/* From the kernel's headers, which an older system lacks. */
#define GET_SYSCALL_INFO 0x420e
#define SYSCALL_ENTRY 1
#define RESTART_NO_INTR 513
#define FUTEX_WAIT_OP 0
#define FUTEX_WAKE_OP 1

struct syscall_info {
    uint8_t op;
    uint64_t pointers[2];
    int64_t value; /* the call's number at its entry, and its result at its exit */
    uint64_t first_argument;
};

enum task { TO_FILE, TO_PRIVATE, TO_COPY, ACROSS_FORK };
enum stage { STARTING, STOPPING, COPYING };

static struct {
    struct rp__remap_job job;
    enum task task;
    pid_t process;
    pid_t caller;
    pid_t pid; /* 0 if there is no helper */
    void *stack;
    sigset_t callers_signals;
    bool declared;        /* to Yama, as a process that may trace this one */
    volatile int awaited; /* a futex, cleared once the caller may go on */
    volatile enum stage stage;
    volatile long result; /* 0 or a negative errno */
} helper;

/* ---- In the helper. Results are negative errno values on failure. ---- */

IN_HELPER static long call6(long number, long a, long b, long c, long d, long e, long f)
{
#if defined(__x86_64__)
    register long r10 __asm__("r10") = d;
    register long r8 __asm__("r8") = e;
    register long r9 __asm__("r9") = f;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
#elif defined(__aarch64__)
    register long x8 __asm__("x8") = number;
    register long x0 __asm__("x0") = a;
    register long x1 __asm__("x1") = b;
    register long x2 __asm__("x2") = c;
    register long x3 __asm__("x3") = d;
    register long x4 __asm__("x4") = e;
    register long x5 __asm__("x5") = f;
    __asm__ volatile("svc 0"
                     : "+r"(x0)
                     : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5)
                     : "memory");
    return x0;
#else
    (void)number, (void)a, (void)b, (void)c, (void)d, (void)e, (void)f;
    return -ENOSYS;
#endif
}
#define CALL(name, a, b, c, d) call6(SYS_##name, (long)(a), (long)(b), (long)(c), (long)(d), 0, 0)

/* `fd` is -1 for anonymous pages. */
IN_HELPER static long map_over(long start, long length, int protection, int fd)
{
    const long flags =
        MAP_FIXED | (fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED | MAP_POPULATE);
    const long result = call6(SYS_mmap, start, length, protection, flags, fd, fd < 0 ? 0 : start);
    return result == start ? 0 : result;
}

IN_HELPER static long piece_to_file(int fd, long start, long length, int protection)
{
    const long written = CALL(pwrite64, fd, start, length, start);
    if (written != length)
        return written < 0 ? written : -ENOMEM;
    return map_over(start, length, protection, fd);
}

/* Mapping in place lets the kernel merge the pages with their neighbours again, which moving a
 * finished copy here with mremap(2) would not. */
IN_HELPER static long piece_to_private(int fd, long start, long length, int protection)
{
    long result = map_over(start, length, PROT_READ | PROT_WRITE, -1);
    if (result == 0)
        result = CALL(pread64, fd, start, length, start) == length
                     ? CALL(mprotect, start, length, protection, 0)
                     : -ENOMEM;
    if (result != 0)
        map_over(start, length, protection, fd);
    return result;
}

IN_HELPER static long move_ranges(const struct rp__remap_job *job, enum task task)
{
    for (size_t i = 0; i < job->count; i++) {
        const int protection = job->ranges[i].protection;
        for (uintptr_t at = job->ranges[i].start; at < job->ranges[i].end; at += PIECE_SIZE) {
            const long length = (long)RP__MIN(job->ranges[i].end - at, PIECE_SIZE);
            const long result = task == TO_FILE
                                    ? piece_to_file(job->fd, (long)at, length, protection)
                                    : piece_to_private(job->fd, (long)at, length, protection);
            if (result != 0)
                return result;
            if (task == TO_PRIVATE)
                CALL(fallocate, job->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, at, length);
        }
    }
    return 0;
}

/* SIGALRM ends the helper, and the kernel then lets the stopped threads go. 0 cancels it. */
IN_HELPER static void end_after(long seconds)
{
    static const long default_action[4];
    const uint64_t alarm = UINT64_C(1) << (SIGALRM - 1);
    const struct itimerval timer = {{0, 0}, {seconds, 0}};
    CALL(rt_sigaction, SIGALRM, default_action, 0, sizeof alarm);
    CALL(rt_sigprocmask, seconds != 0 ? SIG_UNBLOCK : SIG_BLOCK, &alarm, 0, sizeof alarm);
    CALL(setitimer, ITIMER_REAL, &timer, 0, 0);
}

IN_HELPER static long seize(pid_t thread)
{
    const long result = CALL(ptrace, PTRACE_SEIZE, thread, 0, PTRACE_O_TRACESYSGOOD);
    return result != 0 ? result : CALL(ptrace, PTRACE_INTERRUPT, thread, 0, 0);
}

/* 0 if the thread was already the helper's and has now stopped, and 1 if it is new or has left. */
IN_HELPER static long stop_thread(long tasks, const char *name)
{
    pid_t thread = 0;
    // NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): a raw syscall wrote `name`
    for (const char *digit = name; *digit >= '0'; digit++)
        thread = thread * 10 + (*digit - '0');
    if (thread == 0 || thread == helper.caller)
        return 0;
    siginfo_t info;
    /* With WNOWAIT, a signal that the thread was about to take is still delivered afterwards. */
    if (CALL(ptrace, PTRACE_INTERRUPT, thread, 0, 0) == 0)
        return CALL(waitid, P_PID, thread, &info, WSTOPPED | WEXITED | WNOWAIT | __WALL) != 0;
    const long result = seize(thread);
    if (result == 0)
        return 1;
    /* A thread that has exited cannot be traced, and has no executable. The main one stays listed.
     */
    char byte;
    const long folder = CALL(openat, tasks, name, O_PATH, 0);
    const long link = folder < 0 ? folder : CALL(readlinkat, folder, "exe", &byte, 1);
    CALL(close, folder, 0, 0, 0);
    return link == -ENOENT || link == -ESRCH ? thread != helper.process : result;
}

/* Threads start others until they stop, so the list is read until it has twice shown nothing new.
 */
IN_HELPER static long stop_threads(const char *path)
{
    const long tasks = CALL(openat, AT_FDCWD, path, O_RDONLY | O_DIRECTORY, 0);
    if (tasks < 0)
        return tasks;
    end_after(STOP_TIMEOUT_S);
    for (int quiet_passes = 0; quiet_passes < 2; quiet_passes++) {
        struct dirent entries[16];
        long size;
        CALL(lseek, tasks, 0, SEEK_SET, 0);
        while ((size = CALL(getdents64, tasks, entries, sizeof entries, 0)) > 0) {
            for (long at = 0; at < size;) {
                const struct dirent *entry = (const void *)((const char *)entries + at);
                const long result = stop_thread(tasks, entry->d_name);
                if (result < 0)
                    return result;
                quiet_passes = result != 0 ? -1 : quiet_passes;
                at += entry->d_reclen;
            }
        }
        if (size < 0)
            return size;
    }
    end_after(0);
    return 0;
}

/* Waits until the caller is at the entry or exit of a system call. False if it has gone. */
IN_HELPER static bool await_syscall(struct syscall_info *info)
{
    int status = 0;
    while (CALL(wait4, helper.caller, &status, __WALL, 0) > 0 && WIFSTOPPED(status)) {
        if (WSTOPSIG(status) == (SIGTRAP | 0x80))
            return CALL(ptrace, GET_SYSCALL_INFO, helper.caller, sizeof *info, info) > 0;
        const bool is_signal = status >> 16 == 0;
        CALL(ptrace, PTRACE_SYSCALL, helper.caller, 0, is_signal ? WSTOPSIG(status) : 0);
    }
    return false;
}

IN_HELPER static bool step_caller(struct syscall_info *info)
{
    return CALL(ptrace, PTRACE_SYSCALL, helper.caller, 0, 0) == 0 && await_syscall(info);
}

IN_HELPER static bool enters_fork(const struct syscall_info *info)
{
#ifdef SYS_fork
    if (info->op == SYSCALL_ENTRY && info->value == SYS_fork)
        return true;
#endif
    return info->op == SYSCALL_ENTRY && info->value == SYS_clone &&
           (info->first_argument & CLONE_VM) == 0;
}

/* The other threads run until the system call itself, since fork() first takes locks of theirs. */
IN_HELPER static void follow_fork(const char *tasks)
{
    helper.result = seize(helper.caller);
    if (helper.result != 0)
        return;
    helper.awaited = 0;
    CALL(futex, &helper.awaited, FUTEX_WAKE_OP, 1, 0);
    struct syscall_info info;
    info.op = 0;
    bool alive = await_syscall(&info);
    while (alive && !enters_fork(&info))
        alive = step_caller(&info);
    if (!alive || stop_threads(tasks) != 0)
        return;
    move_ranges(&helper.job, TO_COPY);
    do
        alive = step_caller(&info);
    while (alive && (info.op == SYSCALL_ENTRY || info.value == -RESTART_NO_INTR));
    /* No thread has run, so the private pages hold nothing that the file lacks. */
    for (size_t i = 0; i < helper.job.count; i++) {
        const struct rp__remap_range *range = &helper.job.ranges[i];
        map_over((long)range->start, (long)(range->end - range->start), range->protection,
                 helper.job.fd);
    }
}

IN_HELPER static int run_helper(void *tasks)
{
    /* After unshare(CLONE_NEWPID), the threads' ids would mean nothing here. */
    if (CALL(getppid, 0, 0, 0, 0) != helper.process)
        return 0;
    helper.stage = STOPPING;
    if (helper.task == ACROSS_FORK) {
        follow_fork(tasks);
        return 0;
    }
    helper.result = -ETIMEDOUT;
    helper.result = stop_threads(tasks);
    if (helper.result == 0) {
        helper.stage = COPYING;
        helper.result = -ECANCELED;
        helper.result = move_ranges(&helper.job, helper.task);
    }
    return 0;
}

/* ---- In the caller ---- */

static void reap_helper(void)
{
    if (helper.pid > 0)
        syscall(SYS_wait4, helper.pid, NULL, __WALL, NULL);
    helper.pid = 0;
}

/* Returns once the helper has ended, or is following the caller to its fork. */
static void start_helper(void)
{
    static char tasks[32];
    snprintf(tasks, sizeof tasks, "/proc/%d/task", helper.process);
    helper.stage = STARTING;
    helper.result = -ENOSYS;
    helper.awaited = 1;
    /* With no exit signal, the program's wait() and SIGCHLD never see the helper. */
    const int flags = CLONE_VM | (helper.task == ACROSS_FORK ? CLONE_CHILD_CLEARTID : CLONE_VFORK);
    helper.pid = start_process(run_helper, (char *)helper.stack + STACK_SIZE, flags, tasks, NULL,
                               NULL, &helper.awaited);
    if (helper.pid < 0)
        helper.result = -errno;
    while (helper.pid > 0 && helper.task == ACROSS_FORK && helper.awaited != 0)
        syscall(SYS_futex, &helper.awaited, FUTEX_WAIT_OP, 1, NULL, NULL, 0);
    if (helper.task != ACROSS_FORK || helper.result != 0)
        reap_helper();
}

/* Whether /proc numbers threads as this process does. */
static bool proc_is_ours(void)
{
    char text[16] = {0};
    return readlink("/proc/self", text, sizeof text - 1) > 0 && strtol(text, NULL, 10) == getpid();
}

static void begin(const struct rp__remap_job *job, enum task task)
{
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &helper.callers_signals);
    helper.job = *job;
    helper.task = task;
    helper.process = getpid();
    helper.caller = rp__thread_id();
    helper.stage = STARTING;
    helper.stack =
        mmap(NULL, STACK_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    helper.result = helper.stack == MAP_FAILED ? -ENOMEM : proc_is_ours() ? 0 : -ENOENT;
    if (helper.result != 0)
        return;
    start_helper();
    /* Yama wants a declaration first. It replaces any of the program's, so it is a last resort. */
    helper.declared = helper.stage == STOPPING && helper.result == -EPERM &&
                      prctl(PR_SET_PTRACER, (unsigned long)helper.process, 0UL, 0UL, 0UL) == 0;
    if (helper.declared)
        start_helper();
}

static void end(void)
{
    if (helper.declared)
        prctl(PR_SET_PTRACER, 0UL, 0UL, 0UL, 0UL);
    helper.declared = false;
    if (helper.stack != MAP_FAILED)
        munmap(helper.stack, STACK_SIZE);
    pthread_sigmask(SIG_SETMASK, &helper.callers_signals, NULL);
}

static rp_status run_job(const struct rp__remap_job *job, enum task task)
{
    if (job->count == 0)
        return RP_OK;
    begin(job, task);
    end();
    const int error = (int)-helper.result;
    if (error == 0)
        return RP_OK;
    if (helper.stage == COPYING || error == ENOMEM || error == EAGAIN || error == EMFILE)
        return rp__fail_errno(error, "cannot move pages");
    if (error == ETIMEDOUT)
        return rp_fail(RP_ERR_TIMEOUT,
                       "cannot move pages: a thread did not stop within %d s; try again once it "
                       "has left the kernel",
                       STOP_TIMEOUT_S);
    return rp_fail(
        RP_ERR_UNSUPPORTED,
        "cannot move pages: threads cannot be stopped (%s); that needs ptrace, a dumpable process, "
        "its own /proc, and no debugger or emulator; or use rp_mr_alloc",
        rp__errno_text(error).text);
}

rp_status rp__remap_to_file(const struct rp__remap_job *job)
{
    return run_job(job, TO_FILE);
}

rp_status rp__remap_to_private(const struct rp__remap_job *job)
{
    return run_job(job, TO_PRIVATE);
}

void rp__remap_before_fork(const struct rp__remap_job *job)
{
    begin(job, ACROSS_FORK);
}

void rp__remap_after_fork(bool is_parent)
{
    /* The helper has ended, unless it never saw the system call. */
    if (is_parent && helper.pid > 0) {
        kill(helper.pid, SIGKILL);
        reap_helper();
    }
    helper.pid = 0;
    end();
}

rp_status rp__remap_to_copy(const struct rp__remap_job *job)
{
    return run_job(job, TO_COPY);
}
