/* The sleeps of public waits. They are the library's only cancellation points, and they end when
 * the thread's rp_interrupt_on() descriptor is readable. All state here is the calling thread's.
 *
 * Each sleep returns RP_OK if the caller should look again, RP_ERR_TIMEOUT (with no message) once
 * the deadline has passed, or another failure, such as RP_ERR_CANCELED, with its message. If the
 * thread is cancelled, `undo(argument)` runs, unless it is null, and the sleep does not return. */
#ifndef RP_BASE_SLEEP_H
#define RP_BASE_SLEEP_H

#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>

#include <rdmaproxy/status.h>

#include "base/list.h"

#define RP__SLEEP_FDS_MAX 3

/* Holds off pthread_cancel() until the matching call, so that close(2) or send(2) cannot end the
 * thread with a lock held. Pairs nest. A sleep can be cancelled inside the outermost pair only,
 * since the code around an inner pair has registered nothing to undo. */
void rp__cancel_defer(void);
void rp__cancel_allow(void);
/* Hold a mutex with cancellation deferred. */
void rp__lock_uncancellable(pthread_mutex_t *mutex);
void rp__unlock_uncancellable(pthread_mutex_t *mutex);

/* Runs `run(argument)`, and `undo(argument)` if the thread is cancelled in it. */
int rp__with_undo(int (*run)(void *), void (*undo)(void *), void *argument);

/* A condition variable whose waiters can be interrupted. Its user's mutex guards it. */
struct rp__cond {
    pthread_cond_t plain;
    struct rp__list pollers; /* waiters that also watch an interrupt descriptor */
};

void rp__cond_open(struct rp__cond *cond);
void rp__cond_close(struct rp__cond *cond);
void rp__cond_signal(struct rp__cond *cond);
void rp__cond_broadcast(struct rp__cond *cond);

/* On cancellation `undo` runs with the mutex held, which is then unlocked. */
rp_status rp__sleep_on_cond(struct rp__cond *cond, pthread_mutex_t *mutex, uint64_t deadline_ns,
                            void (*undo)(void *), void *argument);
/* Sets `revents`. It polls once even if the deadline has passed. */
rp_status rp__sleep_on_fds(struct pollfd *fds, size_t count, uint64_t deadline_ns,
                           void (*undo)(void *), void *argument);
/* Sleeps while `*word`, which may be in shared memory, equals `seen`. A futex cannot be watched
 * beside a descriptor, so this can be cancelled but not interrupted: see rp__interruptible(). */
void rp__sleep_on_futex(_Atomic uint32_t *word, uint32_t seen, uint64_t deadline_ns,
                        void (*undo)(void *), void *argument);

/* Whether this thread has an interrupt descriptor. */
bool rp__interruptible(void);

#endif
