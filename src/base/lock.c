#include "base/lock.h"

#include <linux/membarrier.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A revocation costs about as much as this many uncontended mutex operations. */
#define STREAK_FOR_BIAS 256
#define STREAK_SINGLE_THREAD 16
#define STREAK_NEVER UINT32_MAX
#define SPINS_BEFORE_YIELD 200

/* Where a lock points until it grants a bias. No thread matches it, so it is never written. */
static struct rp__seat vacant;

static bool membarrier(int command)
{
    return syscall(SYS_membarrier, command, 0, 0) == 0;
}

void rp__lock_init(struct rp__lock *lock, bool single_thread)
{
    *lock = (struct rp__lock){
        .latest = &vacant,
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
    struct rp__seat *seat = atomic_load_explicit(&lock->latest, memory_order_relaxed);
    if (!atomic_load_explicit(&seat->favoured, memory_order_relaxed))
        return;
    atomic_store(&seat->favoured, false);
    lock->streak = 0;
    if (seat->thread == rp__thread_identity())
        return;
    if (!membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED)) {
        /* A seccomp filter arrived after registration. No store stays buffered this long. */
        const struct timespec drain = rp__timespec(10 * RP__NS_PER_MS);
        nanosleep(&drain, NULL);
        lock->streak_needed = STREAK_NEVER;
    }
    for (uint32_t spins = 0; atomic_load_explicit(&seat->inside, memory_order_acquire); spins++) {
        if (spins < SPINS_BEFORE_YIELD)
            rp__cpu_relax();
        else
            sched_yield();
    }
}

static void grant_bias(struct rp__lock *lock, uintptr_t thread)
{
    for (struct rp__seat *seat = lock->seats; seat != lock->seats + RP__LOCK_SEATS; seat++) {
        if (seat->thread == 0)
            seat->thread = thread;
        if (seat->thread == thread) {
            atomic_store_explicit(&seat->favoured, true, memory_order_relaxed);
            atomic_store_explicit(&lock->latest, seat, memory_order_release);
            return;
        }
    }
}

void rp__lock_visit(struct rp__lock *lock)
{
    pthread_mutex_lock(&lock->mutex);
    /* The favoured thread is here, so it is not inside: it can keep its bias. */
    const struct rp__seat *seat = atomic_load_explicit(&lock->latest, memory_order_relaxed);
    if (seat->thread != rp__thread_identity() ||
        !atomic_load_explicit(&seat->favoured, memory_order_relaxed)) {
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
