#include "base/handles.h"

#include <stdlib.h>
#include <string.h>

#define GENERATIONS ((1U << RP__HANDLE_GENERATION_BITS) - 1)

static rp_status reach(struct rp__handles *table, uint32_t index)
{
    if (index >= RP__HANDLES_MAX)
        return rp_fail(RP_ERR_LIMIT, "the proxy holds at most %u objects of a kind",
                       RP__HANDLES_MAX);
    if (index >= table->capacity) {
        const uint32_t capacity = (uint32_t)rp__next_power_of_two(RP__MAX(index + 1, 8));
        struct rp__handle_slot *slots = realloc(table->slots, capacity * sizeof(*slots));
        if (slots == NULL)
            return rp_fail(RP_ERR_NO_MEMORY, "no memory for a table of %u handles", capacity);
        memset(slots + table->capacity, 0, (capacity - table->capacity) * sizeof(*slots));
        table->slots = slots;
        table->capacity = capacity;
    }
    table->used = RP__MAX(table->used, index + 1);
    return RP_OK;
}

rp_status rp__handles_add(struct rp__handles *table, void *item, uint32_t *handle)
{
    const uint32_t index = table->first_free != 0 ? table->first_free - 1 : table->used;
    const rp_status status = reach(table, index);
    if (status != RP_OK)
        return status;
    struct rp__handle_slot *slot = &table->slots[index];
    const uint32_t generation = (slot->handle & GENERATIONS) % GENERATIONS + 1;
    table->first_free = slot->next_free;
    *handle = index << RP__HANDLE_GENERATION_BITS | generation;
    *slot = (struct rp__handle_slot){.item = item, .handle = *handle};
    return RP_OK;
}

rp_status rp__handles_mirror(struct rp__handles *table, void *item, uint32_t handle)
{
    const rp_status status = reach(table, rp__handle_index(handle));
    if (status == RP_OK)
        table->slots[rp__handle_index(handle)] =
            (struct rp__handle_slot){.item = item, .handle = handle};
    return status;
}

void rp__handles_remove(struct rp__handles *table, uint32_t handle)
{
    if (rp__handles_find(table, handle) == NULL)
        return;
    struct rp__handle_slot *slot = &table->slots[rp__handle_index(handle)];
    slot->item = NULL;
    slot->next_free = table->first_free;
    table->first_free = rp__handle_index(handle) + 1;
}

void rp__handles_destroy(struct rp__handles *table)
{
    free(table->slots);
    *table = (struct rp__handles){0};
}
