/* Decides whether to spin before sleeping, from how often recent spins found something. The history
 * is a hint, so it has no lock and threads may overwrite each other's updates. */
#ifndef RP_BASE_SPIN_H
#define RP_BASE_SPIN_H

#include <stdatomic.h>

#include "base/util.h"

/* After this many spins have found nothing, each further miss doubles the number of waits
 * that sleep at once. At the cap, probing costs under 1% of the spin time for each wait. */
#define RP__SPIN_MISSES_TOLERATED 2
#define RP__SPIN_REST_DOUBLINGS_MAX 8

struct rp__spin_history {
    _Atomic uint32_t misses; /* spins that found nothing, less those forgiven */
    _Atomic uint32_t rest;   /* waits that go straight to sleep before the next spin */
};

/* Ask once for each wait. */
static inline bool rp__spin_is_due(struct rp__spin_history *history)
{
    const uint32_t rest = atomic_load_explicit(&history->rest, memory_order_relaxed);
    if (rest != 0)
        atomic_store_explicit(&history->rest, rest - 1, memory_order_relaxed);
    return rest == 0;
}

/* Call it after a spin that found something. It cancels up to `most` earlier misses. */
static inline void rp__spin_forgive(struct rp__spin_history *history, uint32_t most)
{
    const uint32_t misses = atomic_load_explicit(&history->misses, memory_order_relaxed);
    if (misses != 0)
        atomic_store_explicit(&history->misses, misses - RP__MIN(misses, most),
                              memory_order_relaxed);
}

static inline void rp__spin_missed(struct rp__spin_history *history)
{
    const uint32_t misses = atomic_load_explicit(&history->misses, memory_order_relaxed);
    if (misses < RP__SPIN_MISSES_TOLERATED + RP__SPIN_REST_DOUBLINGS_MAX)
        atomic_store_explicit(&history->misses, misses + 1, memory_order_relaxed);
    if (misses >= RP__SPIN_MISSES_TOLERATED)
        atomic_store_explicit(&history->rest, 1U << (misses - RP__SPIN_MISSES_TOLERATED),
                              memory_order_relaxed);
}

#endif
