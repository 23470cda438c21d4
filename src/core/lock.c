#include "core/lock.h"

#include <linux/membarrier.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A revocation costs about as much as this many uncontended mutex operations. */
#define STREAK_FOR_BIAS 256
#define STREAK_SINGLE_THREAD 16
#define STREAK_NEVER UINT32_MAX
#define SPINS_BEFORE_YIELD 200

static bool membarrier(int command)
{
    return syscall(SYS_membarrier, command, 0, 0) == 0;
}

void rp__lock_init(struct rp__lock *lock, bool single_thread)
{
    *lock = (struct rp__lock){
        .streak_needed = single_thread ? STREAK_SINGLE_THREAD : STREAK_FOR_BIAS,
    };
    if (!membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED))
        lock->streak_needed = STREAK_NEVER;
    pthread_mutex_init(&lock->mutex, NULL);
}

void rp__lock_destroy(struct rp__lock *lock)
{
    pthread_mutex_destroy(&lock->mutex);
}

static void revoke_bias(struct rp__lock *lock)
{
    const uintptr_t bias = atomic_load_explicit(&lock->bias, memory_order_relaxed);
    if (bias == 0)
        return;
    atomic_store(&lock->bias, 0);
    lock->streak = 0;
    if ((bias ^ rp__thread_identity()) < RP__LOCK_SEATS)
        return;
    if (!membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED)) {
        /* A seccomp filter arrived after registration. No store stays buffered this long. */
        const struct timespec drain = rp__timespec(10 * RP__NS_PER_MS);
        nanosleep(&drain, NULL);
        lock->streak_needed = STREAK_NEVER;
    }
    const _Atomic uint8_t *inside = &lock->inside[bias % RP__LOCK_SEATS];
    for (uint32_t spins = 0; atomic_load_explicit(inside, memory_order_acquire) != 0; spins++) {
        if (spins < SPINS_BEFORE_YIELD)
            rp__cpu_relax();
        else
            sched_yield();
    }
}

static void grant_bias(struct rp__lock *lock, uintptr_t thread)
{
    for (uintptr_t seat = 0; seat < RP__LOCK_SEATS; seat++) {
        if (lock->seat_owner[seat] == 0 || lock->seat_owner[seat] == thread) {
            lock->seat_owner[seat] = thread;
            atomic_store_explicit(&lock->bias, thread | seat, memory_order_relaxed);
            return;
        }
    }
}

void rp__lock_visit(struct rp__lock *lock)
{
    pthread_mutex_lock(&lock->mutex);
    /* The favoured thread is here, so it is not inside: it can keep its bias. */
    const uintptr_t bias = atomic_load_explicit(&lock->bias, memory_order_relaxed);
    if ((bias ^ rp__thread_identity()) >= RP__LOCK_SEATS) {
        revoke_bias(lock);
        lock->streak = 0;
    }
}

void rp__lock_contended(struct rp__lock *lock)
{
    const uintptr_t thread = rp__thread_identity();
    pthread_mutex_lock(&lock->mutex);
    revoke_bias(lock);
    if (lock->last_thread != thread) {
        lock->last_thread = thread;
        lock->streak = 0;
    }
    if (lock->streak_needed != STREAK_NEVER && ++lock->streak >= lock->streak_needed)
        grant_bias(lock, thread);
}
