/* A first-fit allocator of runs in a fixed row of granules. It hands out the lowest that fit, which
 * are the likeliest to be in cache. A zeroed one with `count` set is empty. */
#ifndef RP_PROXY_CLIENT_GRANULES_H
#define RP_PROXY_CLIENT_GRANULES_H

#include <stdbool.h>
#include <stdint.h>

#define RP__GRANULES_MAX 32768U

struct rp__granules {
    uint32_t count;
    uint32_t taken;
    uint32_t first_free; /* none below this is free */
    uint64_t bits[RP__GRANULES_MAX / 64];
};

/* `count` is not 0. */
bool rp__granules_take(struct rp__granules *row, uint32_t count, uint32_t *first);
void rp__granules_give(struct rp__granules *row, uint32_t first, uint32_t count);

#endif
