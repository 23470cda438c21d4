/* A short range is faulted in with madvise(2), which is one cheap call and what an adapter's driver
 * does. A long one is looked up in /proc instead, so that it stays out of memory. */
#include "core/mapping.h"

#include <errno.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/util.h"
#include "core/maps.h"

#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#define MADV_POPULATE_WRITE 23
#endif

#define POPULATE_MAX (UINT64_C(2) << 20)
/* Faulting in this much, even if it is resident, takes as long as a search of the mappings. */
#define SEARCH_LEAST (UINT64_C(128) << 10)

struct range {
    uintptr_t start; /* both on page boundaries */
    uintptr_t end;
    bool writable;
};

/* Kernels before 5.14 refuse the advice, and some emulators accept anything. */
static bool populate_works(void)
{
    static _Atomic int known; /* 0 until probed, then 1 or -1 */
    if (atomic_load_explicit(&known, memory_order_relaxed) == 0) {
        const bool works = madvise(NULL, 1, MADV_POPULATE_READ) != 0 && errno == ENOMEM;
        atomic_store_explicit(&known, works ? 1 : -1, memory_order_relaxed);
    }
    return atomic_load_explicit(&known, memory_order_relaxed) > 0;
}

/* Returns an errno value, or 0. */
static int populate(uintptr_t start, uintptr_t end, bool writable)
{
    if (!populate_works())
        return ENOSYS;
    const int advice = writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
    return madvise((void *)start, end - start, advice) == 0 ? 0 : errno;
}

static struct rp__mapping_flaw scan_maps(FILE *maps, const struct range *range)
{
    struct rp__map mapping;
    for (uintptr_t at = range->start; at < range->end; at = mapping.end) {
        if (!rp__maps_next(maps, at, &mapping) || mapping.start > at)
            return (struct rp__mapping_flaw){"is not mapped", at, false};
        if ((mapping.protection & PROT_READ) == 0)
            return (struct rp__mapping_flaw){"is not readable", at, true};
        if (range->writable && (mapping.protection & PROT_WRITE) == 0)
            return (struct rp__mapping_flaw){"is read-only; leave out RP_ACCESS_LOCAL_WRITE", at,
                                             false};
    }
    return (struct rp__mapping_flaw){0};
}

/* Without /proc, holes still show, and rights as far as madvise(2) has told. */
static struct rp__mapping_flaw probe_blind(const struct range *range, int populate_error)
{
    if (msync((void *)range->start, range->end - range->start, MS_ASYNC) != 0 && errno == ENOMEM)
        return (struct rp__mapping_flaw){"starts a range that is not all mapped", range->start,
                                         false};
    if (populate_error == EINVAL)
        return (struct rp__mapping_flaw){"starts a range without the rights needed", range->start,
                                         true};
    return (struct rp__mapping_flaw){0};
}

/* Anonymous memory with the right protection needs no faulting in. A file mapping does, because
 * nothing else tells whether the file is long enough. */
static bool is_sound_anonymous_memory(const struct range *range)
{
    FILE *maps = rp__maps_are_searchable() ? rp__maps_open() : NULL;
    if (maps == NULL)
        return false;
    const int needed = range->writable ? PROT_READ | PROT_WRITE : PROT_READ;
    struct rp__map mapping;
    uintptr_t at = range->start;
    while (at < range->end && rp__maps_next(maps, at, &mapping) && mapping.start <= at &&
           mapping.inode == 0 && (mapping.protection & needed) == needed)
        at = mapping.end;
    fclose(maps);
    return at >= range->end;
}

static struct rp__mapping_flaw find_flaw(const struct range *range, size_t page)
{
    const uintptr_t length = range->end - range->start;
    const bool is_short = length <= POPULATE_MAX;
    if (is_short && length >= SEARCH_LEAST && is_sound_anonymous_memory(range))
        return (struct rp__mapping_flaw){0};
    const int error =
        populate(is_short ? range->start : range->end - page, range->end, range->writable);
    if (is_short && error == 0)
        return (struct rp__mapping_flaw){0};

    FILE *maps = rp__maps_open();
    struct rp__mapping_flaw flaw =
        maps != NULL ? scan_maps(maps, range) : probe_blind(range, error);
    if (maps != NULL)
        fclose(maps);
    if (flaw.what == NULL && error == EFAULT)
        flaw = (struct rp__mapping_flaw){
            "has nothing behind it: the mapped file is too short or its disk full",
            range->end - page, false};
    return flaw;
}

struct rp__mapping_flaw rp__mapping_check(const void *addr, size_t length, uint32_t access)
{
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    const uintptr_t first = (uintptr_t)addr;
    if (first > UINTPTR_MAX - page || length > UINTPTR_MAX - page - first)
        return (struct rp__mapping_flaw){"starts a range that leaves the address space", first,
                                         false};
    if ((access & RP_ACCESS_ON_DEMAND) != 0)
        return (struct rp__mapping_flaw){0};
    const struct range range = {first & ~(page - 1), rp__align_up(first + length, page),
                                (access & RP_ACCESS_LOCAL_WRITE) != 0};
    return find_flaw(&range, page);
}
