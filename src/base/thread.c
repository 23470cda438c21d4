/* Owns the list of fork hooks. It only grows, at its head, so fork() reads it without a lock. */
#include "base/thread.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/error.h"
#include "base/mutex.h"

#define THREAD_NAME_MAX 16
#define SMALL_STACK ((size_t)512 << 10)

static pthread_mutex_t registration = PTHREAD_MUTEX_INITIALIZER;
static struct rp__fork_hook *_Atomic hooks;
static _Thread_local struct rp__fork_hook *locked_hooks;

/* Under mlockall() a whole stack counts against RLIMIT_MEMLOCK, and glibc's default is 8 MiB.
 * musl's default is too small for the application's callbacks. */
static void choose_stack(pthread_attr_t *attr)
{
    size_t size = 0;
    pthread_attr_getstacksize(attr, &size);
    if (size < SMALL_STACK || rp__locks_all_memory())
        pthread_attr_setstacksize(attr, SMALL_STACK);
}

rp_status rp__thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                           void *argument)
{
    pthread_attr_t attr;
    sigset_t all;
    sigset_t previous;
    pthread_attr_init(&attr);
    choose_stack(&attr);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    const int error = pthread_create(thread, &attr, run, argument);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pthread_attr_destroy(&attr);
    if (error == EAGAIN)
        return rp_fail(RP_ERR_NO_RESOURCES,
                       "cannot start thread %s: threads or address space ran out; raise %s"
                       "`ulimit -u`, `ulimit -v` or the cgroup's pids.max",
                       name, rp__locks_all_memory() ? "`ulimit -l` (mlockall is on), " : "");
    if (error != 0)
        return rp__fail_errno(error, "cannot start thread %s", name);
    char short_name[THREAD_NAME_MAX];
    snprintf(short_name, sizeof(short_name), "%s", name);
    pthread_setname_np(*thread, short_name);
    return RP_OK;
}

int32_t rp__thread_id(void)
{
    return (int32_t)syscall(SYS_gettid);
}

static void before_fork(void)
{
    locked_hooks = hooks;
    for (const struct rp__fork_hook *hook = locked_hooks; hook != NULL; hook = hook->next) {
        if (hook->mutex != NULL)
            rp__mutex_take(hook->mutex);
        if (hook->before != NULL)
            hook->before();
    }
}

static void unlock_hooks(bool is_parent)
{
    for (const struct rp__fork_hook *hook = locked_hooks; hook != NULL; hook = hook->next) {
        if (is_parent && hook->in_parent != NULL)
            hook->in_parent();
        if (hook->mutex != NULL && is_parent)
            pthread_mutex_unlock(hook->mutex);
        else if (hook->mutex != NULL)
            rp__mutex_unlock_in_child(hook->mutex);
    }
}

static void in_parent(void)
{
    unlock_hooks(true);
}

static void in_child(void)
{
    rp__mutex_init(&registration);
    /* A hook registered during the fork was not locked, and another thread may hold its mutex. */
    for (struct rp__fork_hook *hook = hooks; hook != locked_hooks; hook = hook->next) {
        hook->registered = true;
        if (hook->mutex != NULL)
            rp__mutex_init_forkable(hook->mutex);
    }
    unlock_hooks(false);
    for (const struct rp__fork_hook *hook = hooks; hook != NULL; hook = hook->next) {
        if (hook->in_child != NULL)
            hook->in_child();
    }
}

static void install_handlers(void)
{
    rp__mutex_init(&registration);
    pthread_atfork(before_fork, in_parent, in_child);
}

void rp__on_fork(struct rp__fork_hook *hook)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (hook->registered)
        return;
    pthread_once(&once, install_handlers);
    rp__mutex_take(&registration);
    if (!hook->registered) {
        if (hook->mutex != NULL)
            rp__mutex_init_forkable(hook->mutex);
        if (hook->set_up != NULL)
            hook->set_up();
        hook->next = hooks;
        hooks = hook;
        hook->registered = true;
    }
    pthread_mutex_unlock(&registration);
}
