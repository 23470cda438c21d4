#include "proxy/client/granules.h"

#include "base/util.h"

/* The first granule in [from, end) that is taken or free as asked, else `end`. */
static uint32_t find(const struct rp__granules *row, uint32_t from, uint32_t end, bool taken)
{
    while (from < end) {
        const uint64_t word = row->bits[from / 64];
        const uint64_t matches = (taken ? word : ~word) >> from % 64;
        if (matches != 0)
            return RP__MIN(from + (uint32_t)__builtin_ctzll(matches), end);
        from += 64 - from % 64;
    }
    return end;
}

static void flip(struct rp__granules *row, uint32_t first, uint32_t count)
{
    while (count != 0) {
        const uint32_t here = RP__MIN(count, 64 - first % 64);
        row->bits[first / 64] ^= UINT64_MAX >> (64 - here) << first % 64;
        first += here;
        count -= here;
    }
}

bool rp__granules_take(struct rp__granules *row, uint32_t count, uint32_t *first)
{
    if (count > row->count - row->taken)
        return false;
    row->first_free = find(row, row->first_free, row->count, false);
    for (uint32_t start = row->first_free; count <= row->count - start;) {
        const uint32_t obstacle = find(row, start, start + count, true);
        if (obstacle == start + count) {
            flip(row, start, count);
            row->taken += count;
            *first = start;
            return true;
        }
        start = find(row, obstacle, row->count, false);
    }
    return false;
}

void rp__granules_give(struct rp__granules *row, uint32_t first, uint32_t count)
{
    flip(row, first, count);
    row->taken -= count;
    row->first_free = RP__MIN(row->first_free, first);
}
