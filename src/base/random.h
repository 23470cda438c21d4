/* Values that only have to differ between processes and calls. Not for secrets. */
#ifndef RP_BASE_RANDOM_H
#define RP_BASE_RANDOM_H

#include <sys/random.h>
#include <unistd.h>

#include "base/util.h"

static inline uint64_t rp__random(void)
{
    uint64_t value;
    if (getrandom(&value, sizeof value, GRND_NONBLOCK) == sizeof value)
        return value;
    return (rp__now_ns() ^ (uint64_t)getpid() << 40) * UINT64_C(0x9e3779b97f4a7c15);
}

#endif
