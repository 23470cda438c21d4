/* The data path's lock. A thread that keeps taking it earns a bias, and then enters and leaves with
 * plain stores. Any other thread first revokes the bias, paying for both with membarrier(2). Where
 * that call is missing, no bias is granted and this is an ordinary mutex. */
#ifndef RP_CORE_LOCK_H
#define RP_CORE_LOCK_H

#include <pthread.h>
#include <stdatomic.h>

#include "core/util.h"

#define RP__LOCK_SEATS 8

struct rp__lock {
    /* The favoured thread, with its seat in the low bits; 0 for none. */
    _Atomic uintptr_t bias;
    /* A seat is one thread's for good: a thread that lost the bias while preempted may still store
     * to its flag, and must not overwrite its successor's. */
    _Atomic uint8_t inside[RP__LOCK_SEATS];
    uintptr_t seat_owner[RP__LOCK_SEATS];
    uintptr_t last_thread;
    uint32_t streak;
    uint32_t streak_needed;
    pthread_mutex_t mutex;
};

/* What unlocking needs: the seat's flag, or null if the mutex is held. */
typedef _Atomic uint8_t *rp__lock_hold;

/* With `single_thread`, the caller is favoured at once rather than after a streak. */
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
    const uintptr_t bias = atomic_load_explicit(&lock->bias, memory_order_relaxed);
    const uintptr_t seat = bias ^ rp__thread_identity();
    if (RP__UNLIKELY(seat >= RP__LOCK_SEATS))
        return NULL;
    atomic_store_explicit(&lock->inside[seat], 1, memory_order_relaxed);
    atomic_signal_fence(memory_order_seq_cst);
    if (RP__LIKELY(atomic_load_explicit(&lock->bias, memory_order_acquire) == bias))
        return &lock->inside[seat];
    atomic_store_explicit(&lock->inside[seat], 0, memory_order_release);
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
    atomic_store_explicit(hold, 0, memory_order_release);
}

RP__INLINE void rp__unlock(struct rp__lock *lock, rp__lock_hold hold)
{
    if (RP__LIKELY(hold != NULL))
        rp__unlock_biased(hold);
    else
        pthread_mutex_unlock(&lock->mutex);
}

#endif
