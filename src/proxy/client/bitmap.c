#include "proxy/client/bitmap.h"

#include "base/util.h"

/* The first block in [from, end) that is taken or free as asked, else `end`. */
static uint32_t find(const struct rp__bitmap *bitmap, uint32_t from, uint32_t end, bool taken)
{
    while (from < end) {
        const uint64_t word = bitmap->bits[from / 64];
        const uint64_t matches = (taken ? word : ~word) >> from % 64;
        if (matches != 0)
            return RP__MIN(from + (uint32_t)__builtin_ctzll(matches), end);
        from += 64 - from % 64;
    }
    return end;
}

static void flip(struct rp__bitmap *bitmap, uint32_t first, uint32_t count)
{
    while (count != 0) {
        const uint32_t here = RP__MIN(count, 64 - first % 64);
        bitmap->bits[first / 64] ^= UINT64_MAX >> (64 - here) << first % 64;
        first += here;
        count -= here;
    }
}

bool rp__bitmap_take(struct rp__bitmap *bitmap, uint32_t count, uint32_t *first)
{
    if (count > bitmap->count - bitmap->taken)
        return false;
    bitmap->first_free = find(bitmap, bitmap->first_free, bitmap->count, false);
    for (uint32_t start = bitmap->first_free; count <= bitmap->count - start;) {
        const uint32_t first_taken = find(bitmap, start, start + count, true);
        if (first_taken == start + count) {
            flip(bitmap, start, count);
            bitmap->taken += count;
            *first = start;
            return true;
        }
        start = find(bitmap, first_taken, bitmap->count, false);
    }
    return false;
}

void rp__bitmap_give(struct rp__bitmap *bitmap, uint32_t first, uint32_t count)
{
    flip(bitmap, first, count);
    bitmap->taken -= count;
    bitmap->first_free = RP__MIN(bitmap->first_free, first);
}
