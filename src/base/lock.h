/* The data path's lock. A thread that keeps taking it earns a bias, and then enters and leaves with
 * plain stores. Any other thread first revokes the bias, paying for both with membarrier(2). Where
 * that call is missing, no bias is granted and this is an ordinary mutex. */
#ifndef RP_BASE_LOCK_H
#define RP_BASE_LOCK_H

#include <pthread.h>
#include <stdatomic.h>

#include "base/util.h"

#define RP__LOCK_SEATS 8

/* A seat is one thread's for good: a thread that lost the bias while preempted may still store to
 * its flag, and must not overwrite its successor's. */
struct rp__seat {
    uintptr_t thread; /* set before the lock first points here */
    _Atomic bool favoured;
    _Atomic bool inside;
};

struct rp__lock {
    /* The only seat that can be favoured. It changes only while nobody is inside. */
    struct rp__seat *_Atomic latest;
    struct rp__seat seats[RP__LOCK_SEATS];
    uintptr_t last_thread;
    uint32_t streak;
    uint32_t streak_needed;
    pthread_mutex_t mutex;
};

/* What unlocking needs: the seat, or null if the mutex is held. */
typedef struct rp__seat *rp__lock_hold;

/* With `single_thread`, a much shorter streak earns the bias. */
void rp__lock_init(struct rp__lock *lock, bool single_thread);
void rp__lock_destroy(struct rp__lock *lock);
void rp__lock_contended(struct rp__lock *lock);
/* For service threads and control calls: never earns the bias. Unlock with a null hold. */
void rp__lock_visit(struct rp__lock *lock);

RP__INLINE uintptr_t rp__thread_identity(void)
{
    return (uintptr_t)__builtin_thread_pointer();
}

/* Takes the lock if this thread has the bias; null otherwise. */
RP__INLINE rp__lock_hold rp__lock_try_biased(struct rp__lock *lock)
{
    struct rp__seat *seat = atomic_load_explicit(&lock->latest, memory_order_acquire);
    if (seat == NULL)
        __builtin_unreachable(); /* spares callers a second test of the result */
    if (RP__UNLIKELY(seat->thread != rp__thread_identity()))
        return NULL;
    atomic_store_explicit(&seat->inside, true, memory_order_relaxed);
    atomic_signal_fence(memory_order_seq_cst);
    if (RP__LIKELY(atomic_load_explicit(&seat->favoured, memory_order_acquire)))
        return seat;
    atomic_store_explicit(&seat->inside, false, memory_order_release);
    return NULL;
}

RP__INLINE rp__lock_hold rp__lock(struct rp__lock *lock)
{
    rp__lock_hold hold = rp__lock_try_biased(lock);
    if (RP__UNLIKELY(hold == NULL))
        rp__lock_contended(lock);
    return hold;
}

RP__INLINE void rp__unlock_biased(rp__lock_hold hold)
{
    atomic_store_explicit(&hold->inside, false, memory_order_release);
}

/* The hold of a thread that is inside by its bias, which is cheaper to load again than to keep
 * across a call. */
RP__INLINE rp__lock_hold rp__lock_biased_hold(struct rp__lock *lock)
{
    return atomic_load_explicit(&lock->latest, memory_order_relaxed);
}

RP__INLINE void rp__unlock(struct rp__lock *lock, rp__lock_hold hold)
{
    if (RP__LIKELY(hold != NULL))
        rp__unlock_biased(hold);
    else
        pthread_mutex_unlock(&lock->mutex);
}

#endif
