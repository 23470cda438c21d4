/* Handles for things that the other side of the proxy names. A handle is an index and a generation,
 * so a stale or invented one finds nothing. It is never 0. A zeroed table is empty. */
#ifndef RP_BASE_HANDLES_H
#define RP_BASE_HANDLES_H

#include <rdmaproxy/status.h>

#include "base/util.h"

#define RP__HANDLE_GENERATION_BITS 12
#define RP__HANDLES_MAX (1U << (32 - RP__HANDLE_GENERATION_BITS))

struct rp__handle_slot {
    void *item;
    uint32_t handle;    /* the latest given out */
    uint32_t next_free; /* an index plus 1, or 0 */
};

struct rp__handles {
    struct rp__handle_slot *slots;
    uint32_t capacity;
    uint32_t used; /* slots from here on were never given out */
    uint32_t first_free;
};

RP__INLINE uint32_t rp__handle_index(uint32_t handle)
{
    return handle >> RP__HANDLE_GENERATION_BITS;
}

RP__INLINE void *rp__handles_find(const struct rp__handles *table, uint32_t handle)
{
    const uint32_t index = rp__handle_index(handle);
    if (RP__UNLIKELY(index >= table->used || table->slots[index].handle != handle))
        return NULL;
    return table->slots[index].item;
}

/* Indices stay below the most items that the table has held at once. */
rp_status rp__handles_add(struct rp__handles *table, void *item, uint32_t *handle);
/* For a table that mirrors the other side's: use either this or rp__handles_add(). */
rp_status rp__handles_mirror(struct rp__handles *table, void *item, uint32_t handle);
/* Harmless for a handle that finds nothing. */
void rp__handles_remove(struct rp__handles *table, uint32_t handle);
void rp__handles_destroy(struct rp__handles *table);

#endif
