/* Small helpers that every part of the library uses. */
#ifndef RP_BASE_UTIL_H
#define RP_BASE_UTIL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

#define RP__LIKELY(condition) __builtin_expect(!!(condition), 1)
#define RP__UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define RP__INLINE static inline __attribute__((always_inline))
#define RP__NOINLINE __attribute__((noinline))
#define RP__COLD __attribute__((cold, noinline))
#define RP__PRINTF(format_at, first_at) __attribute__((format(printf, format_at, first_at)))

#define RP__COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define RP__MIN(a, b) ((a) < (b) ? (a) : (b))
#define RP__MAX(a, b) ((a) > (b) ? (a) : (b))
#define RP__CONTAINER(pointer, type, member) \
    ((type *)(void *)((char *)(pointer)-offsetof(type, member)))

#define RP__CACHE_LINE 64
#define RP__NS_PER_US UINT64_C(1000)
#define RP__NS_PER_MS UINT64_C(1000000)
#define RP__NS_PER_S UINT64_C(1000000000)
#define RP__NEVER UINT64_MAX

static inline uint64_t rp__now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * RP__NS_PER_S + (uint64_t)now.tv_nsec;
}

/* Cheap enough for the data path, and a few milliseconds late at most. */
static inline uint64_t rp__coarse_now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return (uint64_t)now.tv_sec * RP__NS_PER_S + (uint64_t)now.tv_nsec;
}

static inline uint64_t rp__deadline(int timeout_ms)
{
    return timeout_ms < 0 ? RP__NEVER : rp__now_ns() + (uint64_t)timeout_ms * RP__NS_PER_MS;
}

static inline struct timespec rp__timespec(uint64_t ns)
{
    return (struct timespec){(time_t)(ns / RP__NS_PER_S), (long)(ns % RP__NS_PER_S)};
}

/* `alignment` is a power of two. */
static inline uint64_t rp__align_up(uint64_t value, uint64_t alignment)
{
    return (value + alignment - 1) & ~(alignment - 1);
}

static inline uint64_t rp__next_power_of_two(uint64_t value)
{
    return value <= 1 ? 1 : UINT64_C(1) << (64 - __builtin_clzll(value - 1));
}

RP__INLINE void rp__prefetch_for_write(const void *line)
{
#if defined(__x86_64__)
    __asm__ volatile("prefetchw %0" : : "m"(*(const char *)line));
#else
    __builtin_prefetch(line, 1);
#endif
}

/* In a stream of longer messages the CPU's own prefetcher keeps up, and more prefetches only wait
 * for it. */
#define RP__STREAM_PREFETCH_MAX 2048U

RP__INLINE void rp__prefetch_range_for_write(const uint8_t *start, size_t length)
{
    for (size_t at = 0; at < length; at += RP__CACHE_LINE)
        rp__prefetch_for_write(start + at);
}

/* Call it after a poll that found nothing. Otherwise the CPU runs a spinning caller's next polls
 * ahead, and they keep taking the cache line from the peer that is about to write it. */
RP__INLINE void rp__stop_speculating(void)
{
#if defined(__x86_64__)
    __builtin_ia32_lfence();
#endif
}

static inline void rp__cpu_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

#endif
