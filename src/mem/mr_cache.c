/* A cache of registrations: a tree of ranges, with a table of hints in front. Its lock guards all
 * of it, and is held while a miss registers. */
#include <rdmaproxy/log.h>
#include <rdmaproxy/mr_cache.h>

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/api.h"
#include "base/lock.h"
#include "base/range_tree.h"
#include "mem/defaults.h"
#include "mem/hints.h"

#define REGIONS_MAX RP__HINT_INDEXES
#define DEFAULT_REGIONS 4096
#define DEFAULT_BYTES (UINT64_C(1) << 30)
#define REMOTE_ACCESS (RP_ACCESS_REMOTE_READ | RP_ACCESS_REMOTE_WRITE | RP_ACCESS_REMOTE_ATOMIC)
#define HUGE_PAGE (UINT32_C(2) << 20)
#define HINT_PAGE 4096
#define SHORT_LENGTH_MAX 0xffffffU
#define ACCESS_BITS 0x1fU

enum entry_state { ENTRY_FREE, ENTRY_CACHED, ENTRY_FORGOTTEN };

/* All that a hit touches. These have an array of their own, so that a large cache's stay within
 * reach of the CPU's caches and TLB. */
struct summary {
    rp_cached_mr region;
    uintptr_t start;
    uint32_t loans;
    unsigned length : 24; /* 0 if it does not fit */
    unsigned access : 5;
    unsigned state : 2;
    unsigned recent : 1; /* spares it from one pass of the eviction hand */
};

#define ACCESS_BIT(name, value, text) | (value)
_Static_assert((0 RP_ACCESS_LIST(ACCESS_BIT)) <= ACCESS_BITS, "a summary holds every right");

struct entry {
    struct rp__range range;
    rp_mr *mr;
    struct entry *next_free;
};

struct rp_mr_cache {
    struct rp__lock lock;
    /* `max_regions` of each, of which the first `touched` are initialised. */
    struct summary *summaries;
    struct entry *entries;
    /* Walking a large tree is a dozen cache misses, so these remember the entry that served a page,
     * or an address if many regions could share its page. */
    struct rp__hints hints;
    uint32_t touched;
    uint32_t hand;
    struct entry *free;
    struct rp__range *root;
    rp_mr_cache_info info;
    rp_mr_cache_attr attr;
    rp_pd *pd;
};

RP__INLINE struct summary *summary_of(const rp_mr_cache *cache, const struct entry *entry)
{
    return &cache->summaries[entry - cache->entries];
}

RP__INLINE bool serves(const rp_mr_cache *cache, uint32_t index, const struct rp__range *wanted)
{
    const struct summary *summary = &cache->summaries[index];
    if (summary->state != ENTRY_CACHED || (wanted->access & ~(uint32_t)summary->access) != 0)
        return false;
    const uintptr_t end = RP__LIKELY(summary->length != 0) ? summary->start + summary->length
                                                           : cache->entries[index].range.end;
    if ((wanted->access & REMOTE_ACCESS) == 0)
        return summary->start <= wanted->start && end >= wanted->end;
    return summary->start == wanted->start && end == wanted->end &&
           ((summary->access ^ wanted->access) & REMOTE_ACCESS) == 0;
}

RP__INLINE struct summary *follow_hints(const rp_mr_cache *cache, uintptr_t key,
                                        const struct rp__range *wanted)
{
    uint8_t tag = 0;
    const struct rp__hint_set *set = rp__hint_set_of(&cache->hints, key, &tag);
    for (uint64_t ways = rp__hint_ways(set, tag); ways != 0; ways &= ways - 1) {
        const uint32_t index = rp__hint_index(set, rp__hint_first_way(ways));
        if (RP__LIKELY(serves(cache, index, wanted)))
            return &cache->summaries[index];
    }
    return NULL;
}

static void leave_hint(rp_mr_cache *cache, uintptr_t start, const struct entry *entry)
{
    const bool by_page = entry->range.end - entry->range.start >= HINT_PAGE / 4 &&
                         (entry->range.access & REMOTE_ACCESS) == 0;
    rp__hint_leave(&cache->hints, by_page ? start / HINT_PAGE : start,
                   (uint32_t)(entry - cache->entries));
}

static struct entry *search(const rp_mr_cache *cache, struct rp__range wanted)
{
    struct rp__range *found = NULL;
    if ((wanted.access & ~(uint32_t)RP_ACCESS_LOCAL_WRITE) == 0) {
        found = rp__range_find_spanning(cache->root, wanted.start, wanted.end, wanted.access != 0);
    } else {
        found = rp__range_find_equal(cache->root, &wanted);
        if (found == NULL && wanted.access == RP_ACCESS_REMOTE_READ) {
            wanted.access |= RP_ACCESS_LOCAL_WRITE;
            found = rp__range_find_equal(cache->root, &wanted);
        }
    }
    return found != NULL ? RP__CONTAINER(found, struct entry, range) : NULL;
}

static void forget(rp_mr_cache *cache, struct entry *entry)
{
    struct summary *summary = summary_of(cache, entry);
    if (summary->state == ENTRY_CACHED)
        cache->root = rp__range_remove(cache->root, &entry->range);
    summary->state = ENTRY_FORGOTTEN;
}

/* After a failure the entry stays forgotten, and eviction tries again. */
static rp_status discard(rp_mr_cache *cache, struct entry *entry)
{
    forget(cache, entry);
    RP__TRY(rp_mr_destroy(entry->mr));
    cache->info.regions--;
    cache->info.bytes -= entry->range.end - entry->range.start;
    summary_of(cache, entry)->state = ENTRY_FREE;
    entry->next_free = cache->free;
    cache->free = entry;
    return RP_OK;
}

static bool evict_one(rp_mr_cache *cache)
{
    if (cache->info.regions == cache->info.in_use)
        return false;
    for (uint32_t steps = 0; steps < 2 * cache->touched; steps++) {
        struct entry *entry = &cache->entries[cache->hand];
        struct summary *summary = summary_of(cache, entry);
        cache->hand = (cache->hand + 1) % cache->touched;
        if (summary->state == ENTRY_FREE || summary->loans > 0)
            continue;
        if (summary->recent) {
            summary->recent = false;
        } else if (discard(cache, entry) == RP_OK) {
            cache->info.evictions++;
            return true;
        }
    }
    return false;
}

static rp_status make_room(rp_mr_cache *cache, size_t length)
{
    if (length > cache->attr.max_bytes)
        return rp_fail(RP_ERR_LIMIT, "cannot cache a region of %s: max_bytes is %s",
                       rp__size_text(length).text, rp__size_text(cache->attr.max_bytes).text);
    while (cache->info.regions == cache->attr.max_regions ||
           length > cache->attr.max_bytes - cache->info.bytes) {
        if (!evict_one(cache))
            return rp_fail(RP_ERR_LIMIT,
                           "cannot cache a region of %s: %u regions of %s are in use; release "
                           "some, or raise max_regions (%u) or max_bytes (%s)",
                           rp__size_text(length).text, cache->info.in_use,
                           rp__size_text(cache->info.bytes).text, cache->attr.max_regions,
                           rp__size_text(cache->attr.max_bytes).text);
    }
    return RP_OK;
}

/* Each retry evicts twice as many, so a full device costs few attempts. */
static rp_status register_evicting(rp_mr_cache *cache, const struct rp__range *range, rp_mr **mr)
{
    for (uint32_t batch = 1;; batch *= 2) {
        const rp_status status = rp_mr_register(cache->pd, (void *)range->start,
                                                range->end - range->start, range->access, mr);
        if (status != RP_ERR_NO_MEMORY && status != RP_ERR_NO_RESOURCES && status != RP_ERR_LIMIT)
            return status;
        uint32_t evicted = 0;
        while (evicted < batch && evict_one(cache))
            evicted++;
        if (evicted == 0)
            return status;
        RP_LOG(RP_LOG_MEM, "evicted %u cached regions after a failed registration", evicted);
    }
}

static rp_status add(rp_mr_cache *cache, const struct rp__range *wanted, struct entry **added)
{
    const size_t length = wanted->end - wanted->start;
    rp_mr *mr = NULL;
    cache->info.misses++;
    RP__TRY(make_room(cache, length));
    RP__TRY(register_evicting(cache, wanted, &mr));
    struct entry *entry = cache->free;
    if (entry != NULL)
        cache->free = entry->next_free;
    else
        entry = &cache->entries[cache->touched++];
    *entry = (struct entry){.range = *wanted, .mr = mr};
    *summary_of(cache, entry) =
        (struct summary){.region = {mr, rp_mr_lkey(mr), rp_mr_rkey(mr)},
                         .start = wanted->start,
                         .length = (length <= SHORT_LENGTH_MAX ? length : 0) & SHORT_LENGTH_MAX,
                         .access = wanted->access & ACCESS_BITS,
                         .state = ENTRY_CACHED};
    cache->root = rp__range_insert(cache->root, &entry->range);
    cache->info.regions++;
    cache->info.bytes += length;
    *added = entry;
    return RP_OK;
}

RP__INLINE const rp_cached_mr *lend(rp_mr_cache *cache, struct summary *summary)
{
    cache->info.in_use += summary->loans++ == 0;
    return &summary->region;
}

RP__INLINE const rp_cached_mr *lend_again(rp_mr_cache *cache, struct summary *summary)
{
    summary->recent = true;
    cache->info.hits++;
    return lend(cache, summary);
}

RP__NOINLINE static rp_status lend_without_hint(rp_mr_cache *cache, uintptr_t start, uintptr_t end,
                                                uint32_t access, const rp_cached_mr **region)
{
    const struct rp__range wanted = {.start = start, .end = end, .access = access};
    /* A region made with these would go on to serve callers that did not ask for them. */
    if ((access & (RP_ACCESS_ON_DEMAND | RP_ACCESS_RELAXED_ORDERING)) != 0)
        return rp_fail(RP_ERR_UNSUPPORTED, "cannot cache a region with on-demand paging or relaxed "
                                           "ordering; register it with rp_mr_register");
    struct entry *entry = search(cache, wanted);
    if (entry != NULL) {
        *region = lend_again(cache, summary_of(cache, entry));
    } else {
        RP__TRY(add(cache, &wanted, &entry));
        *region = lend(cache, summary_of(cache, entry));
    }
    leave_hint(cache, start, entry);
    return RP_OK;
}

rp_status rp_mr_cache_acquire(rp_mr_cache *cache, void *addr, size_t length, uint32_t access,
                              const rp_cached_mr **region)
{
    RP__REQUIRE(cache);
    RP__REQUIRE(addr);
    RP__REQUIRE(region);
    const struct rp__range wanted = {
        .start = (uintptr_t)addr, .end = (uintptr_t)addr + length, .access = access};
    if (RP__UNLIKELY(wanted.end <= wanted.start))
        return rp_fail(RP_ERR_INVALID, "cannot cache %zu bytes at %p: the range is empty or wraps",
                       length, addr);
    rp_status status = RP_OK;
    rp__lock_hold hold = rp__lock(&cache->lock);
    struct summary *summary = follow_hints(cache, wanted.start / HINT_PAGE, &wanted);
    if (summary == NULL)
        summary = follow_hints(cache, wanted.start, &wanted);
    if (RP__LIKELY(summary != NULL))
        *region = lend_again(cache, summary);
    else
        status = lend_without_hint(cache, wanted.start, wanted.end, access, region);
    rp__unlock(&cache->lock, hold);
    return status;
}

rp_status rp_mr_cache_release(rp_mr_cache *cache, const rp_cached_mr *region)
{
    RP__REQUIRE(cache);
    RP__REQUIRE(region);
    const uintptr_t index =
        ((uintptr_t)region - (uintptr_t)cache->summaries) / sizeof(struct summary);
    rp__lock_hold hold = rp__lock(&cache->lock);
    struct summary *summary = index < cache->touched ? &cache->summaries[index] : NULL;
    const bool on_loan = summary != NULL && &summary->region == region && summary->loans > 0;
    if (RP__LIKELY(on_loan) && --summary->loans == 0) {
        cache->info.in_use--;
        if (RP__UNLIKELY(summary->state == ENTRY_FORGOTTEN))
            discard(cache, &cache->entries[index]);
    }
    rp__unlock(&cache->lock, hold);
    if (RP__UNLIKELY(!on_loan))
        return rp_fail(RP_ERR_INVALID,
                       "cannot release a region: it is not on loan from this cache");
    return RP_OK;
}

int rp_mr_cache_invalidate(rp_mr_cache *cache, const void *addr, size_t length)
{
    RP__REQUIRE(cache);
    const uintptr_t start = (uintptr_t)addr;
    if (length == 0 || start == UINTPTR_MAX)
        return 0;
    const uintptr_t last = start + RP__MIN(length - 1, UINTPTR_MAX - start);
    int forgotten = 0;
    rp_status status = RP_OK;
    rp__lock_hold hold = rp__lock(&cache->lock);
    struct rp__range *range = NULL;
    while ((range = rp__range_find_spanning(cache->root, last, start + 1, false)) != NULL) {
        struct entry *entry = RP__CONTAINER(range, struct entry, range);
        forget(cache, entry);
        forgotten++;
        if (summary_of(cache, entry)->loans == 0 && discard(cache, entry) != RP_OK)
            status = RP_ERR_BUSY;
    }
    rp__unlock(&cache->lock, hold);
    return status == RP_OK ? forgotten : status;
}

rp_status rp_mr_cache_query(rp_mr_cache *cache, rp_mr_cache_info *info)
{
    RP__REQUIRE(cache);
    RP__REQUIRE(info);
    rp__lock_visit(&cache->lock);
    const rp_mr_cache_info now = cache->info;
    rp__unlock(&cache->lock, NULL);
    return RP__WRITE_INFO(rp_mr_cache_info, info, &now);
}

/* In a large cache, a hit would otherwise spend most of its time on TLB misses. */
static void *allocate_table(size_t size)
{
    const size_t alignment = size >= HUGE_PAGE / 2 ? HUGE_PAGE : RP__CACHE_LINE;
    const size_t whole = rp__align_up(size, alignment);
    void *table = aligned_alloc(alignment, whole);
    if (table != NULL && alignment == HUGE_PAGE)
        madvise(table, whole, MADV_HUGEPAGE);
    return table;
}

static void free_tables(const rp_mr_cache *cache)
{
    free(cache->summaries);
    free(cache->entries);
    free(cache->hints.sets);
}

rp_status rp_mr_cache_create(rp_pd *pd, const rp_mr_cache_attr *attr, rp_mr_cache **cache)
{
    RP__REQUIRE(pd);
    RP__REQUIRE(cache);
    rp_mr_cache_attr settled;
    RP__TRY(RP__READ_ATTR(rp_mr_cache_attr, &settled, attr, 0));
    if (settled.reserved != 0)
        return rp_fail(RP_ERR_INVALID, "rp_mr_cache_attr.reserved must be zero");
    if (settled.max_regions > REGIONS_MAX)
        return rp_fail(RP_ERR_LIMIT, "cannot cache %u regions: the limit is %u",
                       settled.max_regions, REGIONS_MAX);
    settled.max_regions = RP__OR_DEFAULT(settled.max_regions, DEFAULT_REGIONS);
    settled.max_bytes = RP__OR_DEFAULT(settled.max_bytes, DEFAULT_BYTES);

    const size_t sets = rp__hint_sets_for(settled.max_regions);
    const rp_mr_cache empty = {
        .summaries = allocate_table(settled.max_regions * sizeof(struct summary)),
        .entries = allocate_table(settled.max_regions * sizeof(struct entry)),
        .hints = {.sets = allocate_table(sets * sizeof(struct rp__hint_set)),
                  .mask = (uint32_t)sets - 1},
        .attr = settled,
        .pd = pd};
    rp_mr_cache *created = malloc(sizeof(*created));
    if (created == NULL || empty.summaries == NULL || empty.entries == NULL ||
        empty.hints.sets == NULL) {
        free(created);
        free_tables(&empty);
        return rp_fail(RP_ERR_NO_MEMORY, "cannot create a cache of %u regions: memory ran out",
                       settled.max_regions);
    }
    memset(empty.hints.sets, 0, sets * sizeof(struct rp__hint_set));
    *created = empty;
    rp__lock_init(&created->lock, false);
    *cache = created;
    return RP_OK;
}

rp_status rp_mr_cache_destroy(rp_mr_cache *cache)
{
    if (cache == NULL)
        return RP_OK;
    if (cache->info.in_use > 0)
        return rp_fail(RP_ERR_BUSY, "cannot destroy the cache: %u of its regions are still in use",
                       cache->info.in_use);
    for (uint32_t i = 0; i < cache->touched; i++) {
        if (cache->summaries[i].state != ENTRY_FREE)
            RP__TRY(discard(cache, &cache->entries[i]));
    }
    rp__lock_destroy(&cache->lock);
    free_tables(cache);
    free(cache);
    return RP_OK;
}
