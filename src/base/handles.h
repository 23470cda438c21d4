/* Handles for objects that another process names. A handle is an index above a generation, so a
 * stale or invented one finds nothing. The generation's bits are never all 0 or all 1. The table's
 * owner serialises its use, look-ups included. */
#ifndef RP_BASE_HANDLES_H
#define RP_BASE_HANDLES_H

#include <rdmaproxy/status.h>

#include "base/util.h"

/* The shape of a zeroed table, which is empty. */
#define RP__HANDLE_GENERATION_BITS 12
#define RP__HANDLES_MAX (1U << (32 - RP__HANDLE_GENERATION_BITS))

struct rp__handle_slot {
    void *item;
    uint32_t handle;    /* the latest given out */
    uint32_t next_free; /* an index plus 1, or 0 */
};

struct rp__handles {
    struct rp__handle_slot *slots;
    uint32_t generation_bits;
    uint32_t limit;
    uint32_t first_generation;
    uint32_t capacity;
    uint32_t used;  /* slots from here on were never given out */
    uint32_t count; /* of items */
    uint32_t first_free;
};

/* For a table of another shape: at most `limit` items, and at least 2 bits of generation. Its
 * generations start at random, so that a handle meant for another table is unlikely to work. */
void rp__handles_init(struct rp__handles *table, uint32_t limit, uint32_t generation_bits);

/* For a table of the default shape. */
RP__INLINE uint32_t rp__handle_index(uint32_t handle)
{
    return handle >> RP__HANDLE_GENERATION_BITS;
}

RP__INLINE void *rp__handles_find(const struct rp__handles *table, uint32_t handle)
{
    const uint32_t index = handle >> table->generation_bits;
    if (RP__UNLIKELY(index >= table->used || table->slots[index].handle != handle))
        return NULL;
    return table->slots[index].item;
}

/* The item at an index below `used`, or null. */
RP__INLINE void *rp__handles_at(const struct rp__handles *table, uint32_t index)
{
    return table->slots[index].item;
}

/* The index that the next item will get. Indices stay below the most items held at once. */
static inline uint32_t rp__handles_next_index(const struct rp__handles *table)
{
    return table->first_free != 0 ? table->first_free - 1 : table->used;
}

/* `item` is not null. Fails with RP_ERR_LIMIT or RP_ERR_NO_MEMORY. */
rp_status rp__handles_add(struct rp__handles *table, void *item, uint32_t *handle);
/* For a table that mirrors another process's: use either this or rp__handles_add(). */
rp_status rp__handles_mirror(struct rp__handles *table, void *item, uint32_t handle);
/* Harmless for a handle that finds nothing. */
void rp__handles_remove(struct rp__handles *table, uint32_t handle);
void rp__handles_destroy(struct rp__handles *table);

#endif
