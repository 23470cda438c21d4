/* How long to leave a CQ alone after a request. On a software device a poll that comes too early
 * takes the cache line that the peer is about to write, and so delays the answer. */
#ifndef RP_MSG_BACKOFF_H
#define RP_MSG_BACKOFF_H

#include "base/util.h"

/* In steps of a multiplication, which is about a nanosecond. */
#define RP__BACKOFF_MAX 300U
/* Each end's backoff is part of the other's wait, so they would creep up together unless a backoff
 * shrank faster than it grew. */
#define RP__BACKOFF_GROWTH 3U
#define RP__BACKOFF_SHRINKAGE 4U

struct rp__poll_backoff {
    uint32_t steps;
};

/* `pause` is too coarse for this, and a clock too slow. Other CPUs have not been measured. */
RP__INLINE void rp__poll_backoff_pass(struct rp__poll_backoff backoff)
{
#if defined(__x86_64__)
    uint64_t value = 1;
    for (uint32_t step = 0; step < backoff.steps; step++)
        __asm__ volatile("imul %0, %0" : "+r"(value));
    rp__stop_speculating();
#else
    (void)backoff;
#endif
}

RP__INLINE struct rp__poll_backoff rp__poll_backoff_adapt(struct rp__poll_backoff backoff,
                                                          bool answered)
{
    if (answered)
        return (struct rp__poll_backoff){backoff.steps -
                                         RP__MIN(backoff.steps, RP__BACKOFF_SHRINKAGE)};
    return (struct rp__poll_backoff){RP__MIN(backoff.steps + RP__BACKOFF_GROWTH, RP__BACKOFF_MAX)};
}

#endif
