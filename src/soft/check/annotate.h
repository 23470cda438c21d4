/* Tells AddressSanitizer and valgrind's memcheck which bytes the program must not touch. Each call
 * does nothing unless the process runs under one of them. No state, and no lock. */
#ifndef RP_SOFT_CHECK_ANNOTATE_H
#define RP_SOFT_CHECK_ANNOTATE_H

#include "base/util.h"

#if __has_include(<valgrind/memcheck.h>)
#include <valgrind/memcheck.h>
#else
#define RUNNING_ON_VALGRIND 0
#define VALGRIND_DISABLE_ERROR_REPORTING ((void)0)
#define VALGRIND_ENABLE_ERROR_REPORTING ((void)0)
#define VALGRIND_MAKE_MEM_NOACCESS(data, length) ((void)(data), (length))
#define VALGRIND_MAKE_MEM_DEFINED(data, length) ((void)(data), (length))
#define VALGRIND_MAKE_MEM_DEFINED_IF_ADDRESSABLE(data, length) ((void)(data), (length))
#endif

/* Null unless the program was built with AddressSanitizer. The library need not be. */
void rp__asan_poison(const volatile void *data,
                     size_t length) __asm__("__asan_poison_memory_region")
    __attribute__((weak, visibility("default")));
void rp__asan_unpoison(const volatile void *data,
                       size_t length) __asm__("__asan_unpoison_memory_region")
    __attribute__((weak, visibility("default")));

static inline bool check_under_valgrind(void)
{
    return RUNNING_ON_VALGRIND != 0;
}

static inline void check_forbid(const void *data, size_t length)
{
    if (rp__asan_poison != NULL)
        rp__asan_poison(data, length);
    (void)VALGRIND_MAKE_MEM_NOACCESS(data, length);
}

static inline void check_permit(const void *data, size_t length)
{
    if (rp__asan_unpoison != NULL)
        rp__asan_unpoison(data, length);
    (void)VALGRIND_MAKE_MEM_DEFINED(data, length);
}

/* Memcheck stops reporting these bytes as uninitialised. */
static inline void check_define(const void *data, size_t length)
{
    (void)VALGRIND_MAKE_MEM_DEFINED_IF_ADDRESSABLE(data, length);
}

#endif
