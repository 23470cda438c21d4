/* The data path's biased lock. A thread that keeps taking it earns the bias, and then enters and
 * leaves with plain stores. Any other thread takes the mutex and revokes the bias, with a
 * membarrier(2) that stands for the fences of both. Where that call is missing, no bias is granted
 * and this is an ordinary mutex.
 *
 * Nothing can lend its priority to a thread that is inside by its bias. So once a real-time thread
 * has taken a lock, no thread of lower priority earns the bias. */
#ifndef RP_BASE_LOCK_H
#define RP_BASE_LOCK_H

#include <pthread.h>
#include <stdatomic.h>

#include "base/util.h"

#define RP__LOCK_SLOTS 8

/* A thread's flags in one lock. A slot never passes to another thread, because one that lost the
 * bias while it was preempted may still store to `inside`. */
struct rp__lock_slot {
    uintptr_t thread; /* set before the lock first points here */
    _Atomic bool biased;
    _Atomic bool inside;
};

/* A lock that more threads have been biased to allocates further blocks. A new thread usually has
 * the identity of one that has ended, and so takes over its slot. */
struct rp__lock_block {
    struct rp__lock_slot slots[RP__LOCK_SLOTS];
    struct rp__lock_block *next;
};

struct rp__lock {
    /* The only slot that can be biased. It changes only while nobody is inside. */
    struct rp__lock_slot *_Atomic latest;
    struct rp__lock_block block;
    uintptr_t last_thread;
    uint32_t streak;
    uint32_t streak_needed;
    int32_t ceiling; /* the highest real-time priority that has taken the lock, or 0 */
    pthread_mutex_t mutex;
};

/* What unlocking needs: the slot, or null if the mutex is held. */
typedef struct rp__lock_slot *rp__lock_hold;

/* With `single_thread`, a much shorter streak earns the bias. */
void rp__lock_init(struct rp__lock *lock, bool single_thread);
void rp__lock_destroy(struct rp__lock *lock);
void rp__lock_contended(struct rp__lock *lock);
/* For service threads and control calls: never earns the bias. Unlock with a null hold. */
void rp__lock_visit(struct rp__lock *lock);
/* The same, but the caller loses its own bias too, so that the next taker needs the mutex. */
void rp__lock_revoke(struct rp__lock *lock);
/* For a lock that is put to a new use. The caller does not hold it. */
void rp__lock_set_single_thread(struct rp__lock *lock, bool single_thread);

RP__INLINE uintptr_t rp__thread_identity(void)
{
    uintptr_t thread;
#if defined(__x86_64__)
    __asm__("mov %%fs:0, %0" : "=r"(thread));
#elif defined(__aarch64__)
    __asm__("mrs %0, tpidr_el0" : "=r"(thread));
#else
    thread = (uintptr_t)pthread_self();
#endif
    return thread;
}

/* Takes the lock if this thread has the bias; null otherwise. */
RP__INLINE rp__lock_hold rp__lock_try_biased(struct rp__lock *lock)
{
    struct rp__lock_slot *slot = atomic_load_explicit(&lock->latest, memory_order_acquire);
    if (slot == NULL)
        __builtin_unreachable(); /* spares callers a second test of the result */
    if (RP__UNLIKELY(slot->thread != rp__thread_identity()))
        return NULL;
    atomic_store_explicit(&slot->inside, true, memory_order_relaxed);
    atomic_signal_fence(memory_order_seq_cst);
    if (RP__LIKELY(atomic_load_explicit(&slot->biased, memory_order_acquire)))
        return slot;
    atomic_store_explicit(&slot->inside, false, memory_order_release);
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
