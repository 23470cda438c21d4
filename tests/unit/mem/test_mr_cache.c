#include <stdlib.h>

#include "base/range_tree.h"
#include "cases.h"
#include "mem/hints.h"

#define WRITE RP_ACCESS_LOCAL_WRITE
#define MODEL_MAX 4096

static uint8_t memory[64 * KIB];

static rp_mr_cache *new_cache(uint32_t max_regions, uint64_t max_bytes)
{
    const rp_mr_cache_attr attr = {
        .size = sizeof attr, .max_regions = max_regions, .max_bytes = max_bytes};
    rp_mr_cache *cache = NULL;
    expect_ok(rp_mr_cache_create(new_pd(), &attr, &cache));
    return cache;
}

static rp_mr_cache_info info_of(rp_mr_cache *cache)
{
    rp_mr_cache_info info = {.size = sizeof info};
    expect_ok(rp_mr_cache_query(cache, &info));
    return info;
}

static const rp_cached_mr *acquire(rp_mr_cache *cache, size_t offset, size_t length,
                                   uint32_t access)
{
    const rp_cached_mr *region = NULL;
    expect_ok(rp_mr_cache_acquire(cache, memory + offset, length, access, &region));
    const uint8_t *start = rp_mr_data(region->mr);
    expect(start <= memory + offset &&
           start + rp_mr_length(region->mr) >= memory + offset + length);
    expect(region->lkey == rp_mr_lkey(region->mr) && region->rkey == rp_mr_rkey(region->mr));
    return region;
}

static bool hits(rp_mr_cache *cache, size_t offset, size_t length, uint32_t access)
{
    const uint64_t before = info_of(cache).hits;
    expect_ok(rp_mr_cache_release(cache, acquire(cache, offset, length, access)));
    return info_of(cache).hits > before;
}

static void reuses_what_covers(const void *unused)
{
    (void)unused;
    rp_mr_cache *cache = new_cache(0, 0);
    expect(!hits(cache, 100, 1000, 0));
    expect(hits(cache, 100, 1000, 0) && hits(cache, 1099, 1, 0));
    expect(!hits(cache, 99, 2, 0) && !hits(cache, 1099, 2, 0));
    expect(!hits(cache, 100, 500, WRITE));
    expect(hits(cache, 200, 10, WRITE));
    expect_ok(rp_mr_cache_destroy(cache));
}

/* Each is asked twice, since the second answer comes from a hint. */
static void knows_where_long_regions_end(const void *unused)
{
    (void)unused;
    static const size_t lengths[] = {16 * MIB - 1, 16 * MIB, 16 * MIB + 1};
    uint8_t *data = malloc(17 * MIB);
    expect(data != NULL);
    rp_mr_cache *cache = new_cache(0, 0);
    for (size_t i = 0; i < 2 * COUNT_OF(lengths); i++) {
        const rp_cached_mr *region = NULL;
        expect_ok(rp_mr_cache_acquire(cache, data, lengths[i / 2], WRITE, &region));
        expect_equal(rp_mr_length(region->mr), lengths[i / 2]);
        expect_equal(info_of(cache).misses, i / 2 + 1);
        expect_ok(rp_mr_cache_release(cache, region));
    }
    expect_ok(rp_mr_cache_destroy(cache));
    free(data);
}

static void never_widens_remote_access(const void *unused)
{
    (void)unused;
    need(RP_CAP_REMOTE_REGISTERED);
    const uint32_t both = WRITE | RP_ACCESS_REMOTE_READ | RP_ACCESS_REMOTE_WRITE;
    rp_mr_cache *cache = new_cache(0, 0);
    expect(!hits(cache, 0, 1000, both) && hits(cache, 0, 1000, both) && hits(cache, 5, 5, WRITE));
    expect(!hits(cache, 0, 999, both) && !hits(cache, 1, 999, both));
    expect(!hits(cache, 0, 1000, WRITE | RP_ACCESS_REMOTE_READ));
    expect(hits(cache, 0, 1000, RP_ACCESS_REMOTE_READ));
    const rp_cached_mr *region = NULL;
    expect_status(rp_mr_cache_acquire(cache, memory, 1000, RP_ACCESS_REMOTE_ATOMIC, &region),
                  RP_ERR_ACCESS);
    expect_ok(rp_mr_cache_destroy(cache));
}

static void stays_within_bounds(const void *unused)
{
    (void)unused;
    rp_mr_cache *cache = new_cache(3, 1000);
    const rp_cached_mr *held = acquire(cache, 0, 100, 0);
    const rp_cached_mr *refused = NULL;
    hits(cache, 100, 100, 0);
    for (size_t i = 2; i < 20; i++)
        expect(hits(cache, 100, 100, 0) && !hits(cache, 100 * i, 100, 0));
    expect(info_of(cache).regions == 3 && info_of(cache).evictions == 17);
    expect(!hits(cache, 5000, 900, 0));
    expect(info_of(cache).regions == 2 && info_of(cache).bytes == 1000);
    expect_status(rp_mr_cache_acquire(cache, memory + 9000, 1001, 0, &refused), RP_ERR_LIMIT);
    expect_equal(info_of(cache).regions, 2);
    expect_status(rp_mr_cache_acquire(cache, memory + 9000, 901, 0, &refused), RP_ERR_LIMIT);
    expect(hits(cache, 0, 100, 0));
    expect_status(rp_mr_cache_destroy(cache), RP_ERR_BUSY);
    expect_ok(rp_mr_cache_release(cache, held));
    expect_ok(rp_mr_cache_destroy(cache));
}

static void evicts_and_retries(const void *unused)
{
    (void)unused;
    need(RP_CAP_FAULTS);
    rp_mr_cache *cache = new_cache(0, 0);
    for (size_t i = 0; i < 5; i++)
        hits(cache, 100 * i, 100, 0);
    fail_registrations(2);
    const rp_cached_mr *held = acquire(cache, 1000, 100, 0);
    expect_equal(info_of(cache).evictions, 1 + 2);
    fail_registrations(100);
    const rp_cached_mr *refused = NULL;
    expect_status(rp_mr_cache_acquire(cache, memory + 2000, 1, 0, &refused), RP_ERR_NO_MEMORY);
    rp_fault_clear(NULL);
    expect_equal(info_of(cache).regions, 1);
    expect_ok(rp_mr_cache_release(cache, held));
    expect_ok(rp_mr_cache_destroy(cache));
}

static void invalidates_regions_in_use_later(const void *unused)
{
    (void)unused;
    rp_mr_cache *cache = new_cache(0, 0);
    const rp_cached_mr *held = acquire(cache, 100, 100, 0);
    expect(acquire(cache, 150, 1, 0) == held);
    expect_equal(rp_mr_cache_invalidate(cache, memory, 100), 0);
    expect_equal(rp_mr_cache_invalidate(cache, memory + 150, 0), 0);
    expect_equal(rp_mr_cache_invalidate(cache, memory + 199, SIZE_MAX), 1);
    expect(!hits(cache, 100, 100, 0));
    expect_ok(rp_mr_cache_release(cache, held));
    expect(info_of(cache).regions == 2 && rp_mr_data(held->mr) == memory + 100);
    expect_ok(rp_mr_cache_release(cache, held));
    expect(info_of(cache).regions == 1 && info_of(cache).in_use == 0);

    expect_status(rp_mr_cache_release(cache, held), RP_ERR_INVALID);
    expect_status(rp_mr_cache_release(cache, &(rp_cached_mr){0}), RP_ERR_INVALID);
    expect_status(rp_mr_cache_acquire(cache, memory, 0, 0, &held), RP_ERR_INVALID);
    expect_status(rp_mr_cache_acquire(cache, memory, SIZE_MAX, 0, &held), RP_ERR_INVALID);
    expect_ok(rp_mr_cache_destroy(cache));
    const rp_mr_cache_attr huge = {.size = sizeof huge, .max_regions = UINT32_MAX};
    expect_status(rp_mr_cache_create(new_pd(), &huge, &cache), RP_ERR_LIMIT);
}

/* A plain list of what was registered says whether each request must hit. */
static void agrees_with_a_model(const void *unused)
{
    (void)unused;
    static struct {
        uint32_t start, end, access;
    } model[MODEL_MAX];
    uint32_t count = 0;
    uint64_t dice = suite_options.seed;
    rp_mr_cache *cache = new_cache(MODEL_MAX, 0);
    for (uint32_t step = 0; step < suite_rounds(4000) && count < MODEL_MAX; step++) {
        const uint32_t start = 16 * random_below(&dice, 2000);
        const uint32_t end = start + 16 * (1 + random_below(&dice, 1U << random_below(&dice, 7)));
        const uint32_t access = random_below(&dice, 2) * WRITE;
        const bool invalidating = random_below(&dice, 10) == 0;
        bool covered = false;
        int overlapping = 0;
        for (uint32_t i = count; i-- > 0;) {
            covered |= model[i].start <= start && model[i].end >= end && model[i].access >= access;
            if (invalidating && model[i].start < end && model[i].end > start) {
                model[i] = model[--count];
                overlapping++;
            }
        }
        if (invalidating) {
            expect_equal(rp_mr_cache_invalidate(cache, memory + start, end - start), overlapping);
        } else {
            expect_equal(hits(cache, start, end - start, access), covered);
            model[count].start = start;
            model[count].end = end;
            model[count].access = access;
            count += !covered;
        }
        expect_equal(info_of(cache).regions, count);
    }
    expect_ok(rp_mr_cache_destroy(cache));
}

static int32_t depth_of(const struct rp__range *range)
{
    if (range == NULL)
        return 0;
    const int32_t left = depth_of(range->child[0]);
    const int32_t right = depth_of(range->child[1]);
    expect(abs(left - right) <= 1);
    return 1 + (left > right ? left : right);
}

static void tree_stays_balanced(const void *unused)
{
    (void)unused;
    static struct rp__range ranges[8191];
    struct rp__range *root = NULL;
    for (size_t i = 0; i < COUNT_OF(ranges); i++) {
        ranges[i] = (struct rp__range){.start = i + 1, .end = i + 2};
        root = rp__range_insert(root, &ranges[i]);
    }
    expect_equal(depth_of(root), 13);
    for (size_t i = 0; i < COUNT_OF(ranges); i++) {
        root = rp__range_remove(root, &ranges[i * 1000 % COUNT_OF(ranges)]);
        if (i % 100 == 0)
            depth_of(root);
    }
    expect(root == NULL);
}

static bool is_hinted(const struct rp__hints *hints, uintptr_t key, uint32_t index)
{
    uint8_t tag = 0;
    const struct rp__hint_set *set = rp__hint_set_of(hints, key, &tag);
    for (uint64_t ways = rp__hint_ways(set, tag); ways != 0; ways &= ways - 1) {
        if (rp__hint_index(set, rp__hint_first_way(ways)) == index)
            return true;
    }
    return false;
}

/* A lost hint costs only time, so no other case would notice. */
static void hints_keep_the_latest(const void *unused)
{
    (void)unused;
    struct rp__hint_set set = {0};
    struct rp__hints hints = {.sets = &set};
    for (uint32_t key = 1; key < 1000; key++) {
        rp__hint_leave(&hints, key, RP__HINT_INDEXES - 9973 * key);
        for (uint32_t age = 0; age < key && age <= RP__HINT_WAYS; age++)
            expect_equal(is_hinted(&hints, key - age, RP__HINT_INDEXES - 9973 * (key - age)),
                         age < RP__HINT_WAYS);
    }
}

void add_cache_cases(void)
{
    suite_add("cache.reuses_what_covers", reuses_what_covers, NULL);
    suite_add("cache.knows_where_long_regions_end", knows_where_long_regions_end, NULL);
    suite_add("cache.never_widens_remote_access", never_widens_remote_access, NULL);
    suite_add("cache.stays_within_bounds", stays_within_bounds, NULL);
    suite_add("cache.evicts_and_retries", evicts_and_retries, NULL);
    suite_add("cache.invalidates_regions_in_use_later", invalidates_regions_in_use_later, NULL);
    suite_add("cache.agrees_with_a_model", agrees_with_a_model, NULL);
    suite_add("cache.tree_stays_balanced", tree_stays_balanced, NULL);
    suite_add("cache.hints_keep_the_latest", hints_keep_the_latest, NULL);
}
