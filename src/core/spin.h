/* Whether spinning before a sleep has been paying. It is a hint, so threads may overwrite each
 * other's history. */
#ifndef RP_CORE_SPIN_H
#define RP_CORE_SPIN_H

#include <stdatomic.h>

#include "core/util.h"

/* After this many spins in a row have found nothing, each further miss doubles the number of waits
 * that sleep at once. At the cap, probing costs under 1% of the spin time for each wait. */
#define RP__SPIN_MISSES_FORGIVEN 2
#define RP__SPIN_REST_DOUBLINGS_MAX 8

struct rp__spin_history {
    _Atomic uint32_t misses; /* spins in a row that found nothing */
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

static inline void rp__spin_record(struct rp__spin_history *history, bool paid)
{
    const uint32_t misses = atomic_load_explicit(&history->misses, memory_order_relaxed);
    if (paid) {
        if (misses != 0)
            atomic_store_explicit(&history->misses, 0, memory_order_relaxed);
        return;
    }
    if (misses < RP__SPIN_MISSES_FORGIVEN + RP__SPIN_REST_DOUBLINGS_MAX)
        atomic_store_explicit(&history->misses, misses + 1, memory_order_relaxed);
    if (misses >= RP__SPIN_MISSES_FORGIVEN)
        atomic_store_explicit(&history->rest, 1U << (misses - RP__SPIN_MISSES_FORGIVEN),
                              memory_order_relaxed);
}

#endif
