/* A first-fit allocator of runs of equal blocks. It hands out the lowest run that fits, which is
 * the likeliest to be in cache. A zeroed one with `count` set is empty. Its user locks it. */
#ifndef RP_PROXY_CLIENT_BITMAP_H
#define RP_PROXY_CLIENT_BITMAP_H

#include <stdbool.h>
#include <stdint.h>

#define RP__BITMAP_BITS_MAX 32768U

struct rp__bitmap {
    uint32_t count;
    uint32_t taken;
    uint32_t first_free; /* none below this is free */
    uint64_t bits[RP__BITMAP_BITS_MAX / 64];
};

/* `count` is not 0. */
bool rp__bitmap_take(struct rp__bitmap *bitmap, uint32_t count, uint32_t *first);
void rp__bitmap_give(struct rp__bitmap *bitmap, uint32_t first, uint32_t count);

#endif
