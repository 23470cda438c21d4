/* Random values. Nothing here has state. */
#ifndef RP_BASE_RANDOM_H
#define RP_BASE_RANDOM_H

#include <errno.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/error.h"

/* Fills at most 256 bytes with values that nobody can guess. */
static inline rp_status rp__random_secret(void *bytes, size_t length)
{
    return getentropy(bytes, length) == 0 ? RP_OK
                                          : rp__fail_errno(errno, "cannot get random bytes");
}

/* For values that only have to differ between processes and calls. */
static inline uint64_t rp__random(void)
{
    uint64_t value;
    if (getrandom(&value, sizeof value, GRND_NONBLOCK) == sizeof value)
        return value;
    return (rp__now_ns() ^ (uint64_t)getpid() << 40) * UINT64_C(0x9e3779b97f4a7c15);
}

#endif
