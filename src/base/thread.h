/* Starting the library's threads, and keeping process-wide state usable across fork(). */
#ifndef RP_BASE_THREAD_H
#define RP_BASE_THREAD_H

#include <pthread.h>
#include <stdatomic.h>

#include <rdmaproxy/status.h>

/* Starts a joinable thread with every signal blocked. */
rp_status rp__thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                           void *argument);
/* The kernel's id of the calling thread. */
int32_t rp__thread_id(void);

/* What a module needs from fork(). Make it static, and set any of the first five fields. */
struct rp__fork_hook {
    /* Runs once, as part of the registration. It may not register a hook. */
    void (*set_up)(void);
    /* Initialised by the registration, and held across the fork, so that the child finds it
     * unlocked and its data whole. Hooks are locked newest first, so its holder may take only the
     * mutexes of hooks registered earlier. */
    pthread_mutex_t *mutex;
    /* These run in the forking thread with `mutex` held. `in_parent` also follows a failed fork. */
    void (*before)(void);
    void (*in_parent)(void);
    /* Runs in the child, which has one thread, once every hook's mutex is unlocked. */
    void (*in_child)(void);
    struct rp__fork_hook *next;
    _Atomic bool registered;
};

/* Registers the hook for the life of the process. A repeated call costs one load. */
void rp__on_fork(struct rp__fork_hook *hook);

#endif
