#include "queue/purges.h"

#include <stdlib.h>

#define CAPACITY_MIN 8U

struct rp__purge {
    bool used;
    uint32_t qp_num;
    uint32_t tail;
};

/* The QP's slot, or the free one that it would get. The table is at most half full. */
static struct rp__purge *slot_of(const struct rp__purges *purges, uint32_t qp_num)
{
    const uint32_t hash = qp_num * 2654435761U;
    uint32_t index = (uint32_t)((uint64_t)hash * purges->capacity >> 32);
    while (purges->slots[index].used && purges->slots[index].qp_num != qp_num)
        index = (index + 1) & (purges->capacity - 1);
    return &purges->slots[index];
}

static bool grow(struct rp__purges *purges)
{
    struct rp__purges grown = *purges;
    grown.capacity = RP__MAX(2 * purges->capacity, CAPACITY_MIN);
    grown.slots = calloc(grown.capacity, sizeof *grown.slots);
    if (grown.slots == NULL)
        return false;
    for (uint32_t i = 0; i < purges->capacity; i++) {
        if (purges->slots[i].used)
            *slot_of(&grown, purges->slots[i].qp_num) = purges->slots[i];
    }
    free(purges->slots);
    *purges = grown;
    return true;
}

bool rp__purges_add(struct rp__purges *purges, uint32_t qp_num, uint32_t tail)
{
    if (purges->count == 0) {
        rp__purges_destroy(purges);
        purges->first_tail = tail;
    }
    if (purges->count >= purges->capacity / 2 && !grow(purges))
        return false;
    *slot_of(purges, qp_num) = (struct rp__purge){true, qp_num, tail};
    purges->latest_tail = tail;
    purges->count++;
    return true;
}

bool rp__purges_cover(const struct rp__purges *purges, uint32_t qp_num, uint32_t position)
{
    if (purges->count == 0)
        return false;
    const struct rp__purge *slot = slot_of(purges, qp_num);
    return slot->used && (int32_t)(slot->tail - position) > 0;
}

void rp__purges_destroy(struct rp__purges *purges)
{
    free(purges->slots);
    purges->slots = NULL;
    purges->capacity = 0;
    purges->count = 0;
}
