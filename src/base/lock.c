#include "base/lock.h"

#include <linux/membarrier.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/mutex.h"

/* A revocation costs about as much as this many uncontended mutex operations. */
#define STREAK_FOR_BIAS 256
#define STREAK_SINGLE_THREAD 16
#define STREAK_NEVER UINT32_MAX
#define SPINS_BEFORE_SLEEP 200
#define TAKES_PER_PRIORITY_READ 1024
#define SLEEP_MIN_NS (10 * RP__NS_PER_US)
#define SLEEP_MAX_NS RP__NS_PER_MS

/* Where a lock points until it grants a bias. No thread matches it, so it is never written. */
static struct rp__lock_slot vacant;

static _Thread_local struct {
    int32_t priority; /* when it was last read; 0 unless the thread is a real-time one */
    uint32_t takes;
} self;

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
    rp__mutex_init(&lock->mutex);
}

void rp__lock_destroy(struct rp__lock *lock)
{
    for (struct rp__lock_block *block = lock->block.next, *next; block != NULL; block = next) {
        next = block->next;
        free(block);
    }
    pthread_mutex_destroy(&lock->mutex);
}

/* With the mutex. */
RP__COLD static void read_priority(struct rp__lock *lock)
{
    self.priority = rp__own_priority();
    lock->ceiling = RP__MAX(lock->ceiling, self.priority);
}

RP__INLINE void take_mutex(struct rp__lock *lock)
{
    rp__mutex_take(&lock->mutex);
    if (RP__UNLIKELY(self.takes++ % TAKES_PER_PRIORITY_READ == 0 || self.priority > lock->ceiling))
        read_priority(lock);
}

void rp__lock_set_single_thread(struct rp__lock *lock, bool single_thread)
{
    take_mutex(lock);
    if (lock->streak_needed != STREAK_NEVER)
        lock->streak_needed = single_thread ? STREAK_SINGLE_THREAD : STREAK_FOR_BIAS;
    rp__unlock(lock, NULL);
}

/* The biased thread leaves with a plain store and wakes nobody, so this polls. It sleeps between
 * polls because sched_yield() would never let a holder of lower priority run. */
static void wait_until_outside(const struct rp__lock_slot *slot)
{
    uint64_t sleep_ns = SLEEP_MIN_NS;
    for (uint32_t spins = 0; atomic_load_explicit(&slot->inside, memory_order_acquire); spins++) {
        if (spins < SPINS_BEFORE_SLEEP) {
            rp__cpu_relax();
        } else {
            rp__back_off(sleep_ns);
            sleep_ns = RP__MIN(2 * sleep_ns, SLEEP_MAX_NS);
        }
    }
}

static void revoke_bias(struct rp__lock *lock)
{
    struct rp__lock_slot *slot = atomic_load_explicit(&lock->latest, memory_order_relaxed);
    if (!atomic_load_explicit(&slot->biased, memory_order_relaxed))
        return;
    atomic_store(&slot->biased, false);
    lock->streak = 0;
    if (slot->thread == rp__thread_identity())
        return;
    if (!membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED)) {
        /* A seccomp filter arrived after registration. No store stays buffered this long. */
        rp__back_off(10 * RP__NS_PER_MS);
        lock->streak_needed = STREAK_NEVER;
    }
    read_priority(lock);
    wait_until_outside(slot);
}

/* Null if there is no memory for another block. */
static struct rp__lock_slot *slot_of(struct rp__lock *lock, uintptr_t thread)
{
    for (struct rp__lock_block *block = &lock->block; block != NULL; block = block->next) {
        for (struct rp__lock_slot *slot = block->slots; slot != block->slots + RP__LOCK_SLOTS;
             slot++) {
            if (slot->thread == 0)
                slot->thread = thread;
            if (slot->thread == thread)
                return slot;
        }
        if (block->next == NULL)
            block->next = calloc(1, sizeof(*block));
    }
    return NULL;
}

static void grant_bias(struct rp__lock *lock, uintptr_t thread)
{
    lock->streak = 0;
    read_priority(lock);
    struct rp__lock_slot *slot = self.priority >= lock->ceiling ? slot_of(lock, thread) : NULL;
    if (slot == NULL)
        return;
    atomic_store_explicit(&slot->biased, true, memory_order_relaxed);
    atomic_store_explicit(&lock->latest, slot, memory_order_release);
}

void rp__lock_revoke(struct rp__lock *lock)
{
    take_mutex(lock);
    revoke_bias(lock);
    lock->streak = 0;
}

void rp__lock_visit(struct rp__lock *lock)
{
    take_mutex(lock);
    /* The biased thread is here, so it is not inside: it can keep its bias. */
    const struct rp__lock_slot *slot = atomic_load_explicit(&lock->latest, memory_order_relaxed);
    if (slot->thread != rp__thread_identity() ||
        !atomic_load_explicit(&slot->biased, memory_order_relaxed)) {
        revoke_bias(lock);
        lock->streak = 0;
    }
}

void rp__lock_contended(struct rp__lock *lock)
{
    const uintptr_t thread = rp__thread_identity();
    take_mutex(lock);
    revoke_bias(lock);
    if (lock->last_thread != thread) {
        lock->last_thread = thread;
        lock->streak = 0;
    }
    if (lock->streak_needed != STREAK_NEVER && ++lock->streak >= lock->streak_needed)
        grant_bias(lock, thread);
}
