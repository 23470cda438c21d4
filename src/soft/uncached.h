/* Copying past the cache. Lines that a distant core has read cost twice as much to take back as to
 * write to memory, and data that outgrows the staging area gains little from a near core's cache.
 */
#ifndef RP_SOFT_UNCACHED_H
#define RP_SOFT_UNCACHED_H

#include <string.h>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

#include "base/util.h"

/* `to` is the start of a cache line. The stores are ordered before any that follow. */
static inline void soft_copy_uncached(uint8_t *to, const uint8_t *from, size_t length)
{
    size_t done = 0;
#if defined(__x86_64__)
    for (; done + RP__CACHE_LINE <= length; done += RP__CACHE_LINE)
        for (size_t at = done; at < done + RP__CACHE_LINE; at += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(void *)(to + at),
                             _mm_loadu_si128((const __m128i *)(const void *)(from + at)));
    _mm_sfence();
#endif
    memcpy(to + done, from + done, length - done);
}

#endif
