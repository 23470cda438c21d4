/* How long to leave a CQ alone after a request. On a software device a poll that comes too early
 * takes the cache line that the peer is about to write, and so delays the answer. */
#ifndef RP_MSG_LULL_H
#define RP_MSG_LULL_H

#include "base/util.h"

/* In steps of a multiplication, which is about a nanosecond. */
#define RP__LULL_MAX 300U
/* Each end's lull is part of the other's wait, so they would creep up together unless a lull shrank
 * faster than it grew. */
#define RP__LULL_GROWTH 3U
#define RP__LULL_SHRINKAGE 4U

struct rp__lull {
    uint32_t steps;
};

/* `pause` is too coarse for this, and a clock too slow. Other CPUs have not been measured. */
RP__INLINE void rp__lull_pass(struct rp__lull lull)
{
#if defined(__x86_64__)
    uint64_t value = 1;
    for (uint32_t step = 0; step < lull.steps; step++)
        __asm__ volatile("imul %0, %0" : "+r"(value));
    rp__stop_speculating();
#else
    (void)lull;
#endif
}

RP__INLINE struct rp__lull rp__lull_adapt(struct rp__lull lull, bool answered)
{
    if (answered)
        return (struct rp__lull){lull.steps - RP__MIN(lull.steps, RP__LULL_SHRINKAGE)};
    return (struct rp__lull){RP__MIN(lull.steps + RP__LULL_GROWTH, RP__LULL_MAX)};
}

#endif
