#include <rdmaproxy/log.h>
#include <rdmaproxy/mr_cache.h>

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "core/api.h"
#include "core/lock.h"
#include "mem/defaults.h"
#include "mem/range_tree.h"

#define REGIONS_MAX (UINT32_C(1) << 24)
#define DEFAULT_REGIONS 4096
#define DEFAULT_BYTES (UINT64_C(1) << 30)
#define REMOTE_ACCESS (RP_ACCESS_REMOTE_READ | RP_ACCESS_REMOTE_WRITE | RP_ACCESS_REMOTE_ATOMIC)
#define HUGE_PAGE (UINT32_C(2) << 20)
#define HINT_PAGE 4096
#define HINT_WAYS 8
#define HINT_TAG_SHIFT 24

enum entry_state { ENTRY_FREE, ENTRY_CACHED, ENTRY_FORGOTTEN };

/* A hit reads only the first cache line. */
struct entry {
    _Alignas(RP__CACHE_LINE) rp_cached_mr region;
    uint32_t loans;
    uint8_t state;
    bool recent; /* spares it from one pass of the eviction hand */
    struct rp__range range;
    rp_mr *mr;
    struct entry *next_free;
};

/* Walking a large tree is a dozen cache misses, so a hash table remembers the entry that served a
 * page, or an address if many regions could share its page. A hint is 8 bits of tag and 24 of
 * index. It is always checked against its entry, and so never needs removing. */
struct hint_set {
    uint32_t ways[HINT_WAYS];
};

struct rp_mr_cache {
    struct rp__lock lock;
    struct entry *entries; /* `max_regions`, of which the first `touched` are initialised */
    struct hint_set *hints;
    uint32_t hint_mask;
    uint32_t touched;
    uint32_t next_way;
    uint32_t hand;
    struct entry *free;
    struct rp__range *root;
    rp_mr_cache_info info;
    rp_mr_cache_attr attr;
    rp_pd *pd;
};

RP__INLINE bool serves(const struct entry *entry, const struct rp__range *wanted)
{
    const struct rp__range *range = &entry->range;
    if (entry->state != ENTRY_CACHED || (wanted->access & ~range->access) != 0)
        return false;
    if ((wanted->access & REMOTE_ACCESS) == 0)
        return range->start <= wanted->start && range->end >= wanted->end;
    return range->start == wanted->start && range->end == wanted->end &&
           ((range->access ^ wanted->access) & REMOTE_ACCESS) == 0;
}

RP__INLINE struct hint_set *hints_for(const rp_mr_cache *cache, uintptr_t key, uint32_t *tag)
{
    uint64_t hash = key * UINT64_C(0x9e3779b97f4a7c15);
    hash = (hash ^ hash >> 32) * UINT64_C(0xd6e8feb86659fd93);
    *tag = (uint32_t)(hash >> 56) | 1;
    return &cache->hints[(hash >> 32) & cache->hint_mask];
}

RP__INLINE struct entry *follow_hint(const rp_mr_cache *cache, uintptr_t key,
                                     const struct rp__range *wanted)
{
    uint32_t tag = 0;
    const struct hint_set *set = hints_for(cache, key, &tag);
    for (uint32_t way = 0; way < HINT_WAYS; way++) {
        struct entry *entry = &cache->entries[set->ways[way] % REGIONS_MAX];
        if (set->ways[way] >> HINT_TAG_SHIFT == tag && serves(entry, wanted))
            return entry;
    }
    return NULL;
}

static void leave_hint(rp_mr_cache *cache, uintptr_t start, const struct entry *entry)
{
    const bool by_page = entry->range.end - entry->range.start >= HINT_PAGE / 4 &&
                         (entry->range.access & REMOTE_ACCESS) == 0;
    uint32_t tag = 0;
    struct hint_set *set = hints_for(cache, by_page ? start / HINT_PAGE : start, &tag);
    uint32_t way = 0;
    while (way < HINT_WAYS && set->ways[way] != 0)
        way++;
    if (way == HINT_WAYS)
        way = cache->next_way++ % HINT_WAYS;
    set->ways[way] = tag << HINT_TAG_SHIFT | (uint32_t)(entry - cache->entries);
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
    if (entry->state == ENTRY_CACHED)
        cache->root = rp__range_remove(cache->root, &entry->range);
    entry->state = ENTRY_FORGOTTEN;
}

/* After a failure the entry stays forgotten, and eviction tries again. */
static rp_status discard(rp_mr_cache *cache, struct entry *entry)
{
    forget(cache, entry);
    RP__TRY(rp_mr_destroy(entry->mr));
    cache->info.regions--;
    cache->info.bytes -= entry->range.end - entry->range.start;
    entry->state = ENTRY_FREE;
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
        cache->hand = (cache->hand + 1) % cache->touched;
        if (entry->state == ENTRY_FREE || entry->loans > 0)
            continue;
        if (entry->recent) {
            entry->recent = false;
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
    rp_mr *mr = NULL;
    cache->info.misses++;
    RP__TRY(make_room(cache, wanted->end - wanted->start));
    RP__TRY(register_evicting(cache, wanted, &mr));
    struct entry *entry = cache->free;
    if (entry != NULL)
        cache->free = entry->next_free;
    else
        entry = &cache->entries[cache->touched++];
    *entry = (struct entry){.region = {mr, rp_mr_lkey(mr), rp_mr_rkey(mr)},
                            .state = ENTRY_CACHED,
                            .range = *wanted,
                            .mr = mr};
    cache->root = rp__range_insert(cache->root, &entry->range);
    cache->info.regions++;
    cache->info.bytes += wanted->end - wanted->start;
    *added = entry;
    return RP_OK;
}

RP__INLINE rp_status find_or_add(rp_mr_cache *cache, const struct rp__range *wanted,
                                 struct entry **found)
{
    struct entry *entry = follow_hint(cache, wanted->start / HINT_PAGE, wanted);
    if (entry == NULL)
        entry = follow_hint(cache, wanted->start, wanted);
    const bool hinted = entry != NULL;
    if (RP__UNLIKELY(!hinted))
        entry = search(cache, *wanted);
    if (RP__LIKELY(entry != NULL)) {
        entry->recent = true;
        cache->info.hits++;
    } else {
        RP__TRY(add(cache, wanted, &entry));
    }
    if (RP__UNLIKELY(!hinted))
        leave_hint(cache, wanted->start, entry);
    *found = entry;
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
    struct entry *entry = NULL;
    rp__lock_hold hold = rp__lock(&cache->lock);
    const rp_status status = find_or_add(cache, &wanted, &entry);
    if (RP__LIKELY(status == RP_OK)) {
        cache->info.in_use += entry->loans++ == 0;
        *region = &entry->region;
    }
    rp__unlock(&cache->lock, hold);
    return status;
}

rp_status rp_mr_cache_release(rp_mr_cache *cache, const rp_cached_mr *region)
{
    RP__REQUIRE(cache);
    RP__REQUIRE(region);
    const uintptr_t index = ((uintptr_t)region - (uintptr_t)cache->entries) / sizeof(struct entry);
    rp__lock_hold hold = rp__lock(&cache->lock);
    struct entry *entry = index < cache->touched ? &cache->entries[index] : NULL;
    const bool on_loan = entry != NULL && &entry->region == region && entry->loans > 0;
    if (RP__LIKELY(on_loan) && --entry->loans == 0) {
        cache->info.in_use--;
        if (RP__UNLIKELY(entry->state == ENTRY_FORGOTTEN))
            discard(cache, entry);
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
        if (entry->loans == 0 && discard(cache, entry) != RP_OK)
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
    const size_t alignment = size >= HUGE_PAGE ? HUGE_PAGE : RP__CACHE_LINE;
    void *table = aligned_alloc(alignment, rp__align_up(size, alignment));
    if (table != NULL && alignment == HUGE_PAGE)
        madvise(table, size, MADV_HUGEPAGE);
    return table;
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

    const size_t sets = rp__next_power_of_two(settled.max_regions / (HINT_WAYS / 2));
    rp_mr_cache *created = calloc(1, sizeof(*created));
    struct entry *entries = allocate_table(settled.max_regions * sizeof(*entries));
    struct hint_set *hints = allocate_table(sets * sizeof(*hints));
    if (created == NULL || entries == NULL || hints == NULL) {
        free(created);
        free(entries);
        free(hints);
        return rp_fail(RP_ERR_NO_MEMORY, "cannot create a cache of %u regions: memory ran out",
                       settled.max_regions);
    }
    memset(hints, 0, sets * sizeof(*hints));
    *created = (rp_mr_cache){.entries = entries,
                             .hints = hints,
                             .hint_mask = (uint32_t)sets - 1,
                             .attr = settled,
                             .pd = pd};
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
        if (cache->entries[i].state != ENTRY_FREE)
            RP__TRY(discard(cache, &cache->entries[i]));
    }
    rp__lock_destroy(&cache->lock);
    free(cache->entries);
    free(cache->hints);
    free(cache);
    return RP_OK;
}
