/* A hash table of guesses, from a key to 24-bit indexes. A full set overwrites its ways in turn.
 * The user checks each guess, so none ever needs removing. */
#ifndef RP_MEM_HINTS_H
#define RP_MEM_HINTS_H

#include <limits.h>

#include "base/util.h"

#define RP__HINT_WAYS 8
#define RP__HINT_INDEXES (UINT32_C(1) << 24)
#define RP__EACH_WAY UINT64_C(0x0101010101010101)

struct rp__hint_set {
    uint64_t tags; /* a byte for each way; 0 while it is empty */
    uint16_t index_low[RP__HINT_WAYS];
    uint8_t index_high[RP__HINT_WAYS];
};

struct rp__hints {
    struct rp__hint_set *sets; /* zeroed at first */
    uint32_t mask;
    uint32_t next_victim;
};

/* At most half full, so that few sets overflow. */
static inline size_t rp__hint_sets_for(uint32_t keys)
{
    return rp__next_power_of_two(keys / (RP__HINT_WAYS / 2));
}

RP__INLINE struct rp__hint_set *rp__hint_set_of(const struct rp__hints *hints, uintptr_t key,
                                                uint8_t *tag)
{
    uint64_t hash = key * UINT64_C(0x9e3779b97f4a7c15);
    hash = (hash ^ hash >> 32) * UINT64_C(0xd6e8feb86659fd93);
    *tag = (uint8_t)(hash >> 56) | 1;
    return &hints->sets[(hash >> 32) & hints->mask];
}

/* A bit for each way with this tag, and rarely for a later way too. All are compared at once: a
 * branch on which one matches would be mispredicted, and only after the cache miss. */
RP__INLINE uint64_t rp__hint_ways(const struct rp__hint_set *set, uint8_t tag)
{
    const uint64_t differences = set->tags ^ tag * RP__EACH_WAY;
    return (differences - RP__EACH_WAY) & ~differences & RP__EACH_WAY << (CHAR_BIT - 1);
}

RP__INLINE uint32_t rp__hint_first_way(uint64_t ways)
{
    return (uint32_t)__builtin_ctzll(ways) / CHAR_BIT;
}

RP__INLINE uint32_t rp__hint_index(const struct rp__hint_set *set, uint32_t way)
{
    return (uint32_t)set->index_high[way] << 16 | set->index_low[way];
}

static inline void rp__hint_leave(struct rp__hints *hints, uintptr_t key, uint32_t index)
{
    uint8_t tag = 0;
    struct rp__hint_set *set = rp__hint_set_of(hints, key, &tag);
    const uint64_t empty = rp__hint_ways(set, 0);
    const uint32_t way =
        empty != 0 ? rp__hint_first_way(empty) : hints->next_victim++ % RP__HINT_WAYS;
    set->tags &= ~((uint64_t)UINT8_MAX << way * CHAR_BIT);
    set->tags |= (uint64_t)tag << way * CHAR_BIT;
    set->index_low[way] = (uint16_t)index;
    set->index_high[way] = (uint8_t)(index >> 16);
}

#endif
