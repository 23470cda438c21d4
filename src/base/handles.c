#include "base/handles.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/random.h"

void rp__handles_init(struct rp__handles *table, uint32_t limit, uint32_t generation_bits)
{
    *table = (struct rp__handles){.generation_bits = generation_bits,
                                  .limit = limit,
                                  .first_generation = (uint32_t)rp__random()};
}

static void default_shape(struct rp__handles *table)
{
    if (table->generation_bits == 0)
        *table = (struct rp__handles){.generation_bits = RP__HANDLE_GENERATION_BITS,
                                      .limit = RP__HANDLES_MAX};
}

static rp_status grow_to(struct rp__handles *table, uint32_t index)
{
    if (index >= table->limit)
        return rp_fail(RP_ERR_LIMIT, "at most %u objects of this kind can exist at once",
                       table->limit);
    if (index >= table->capacity) {
        const uint32_t capacity = (uint32_t)rp__next_power_of_two(RP__MAX(index + 1, 8));
        struct rp__handle_slot *slots = realloc(table->slots, capacity * sizeof(*slots));
        if (slots == NULL)
            return rp__fail_errno(ENOMEM, "cannot allocate a table of %u handles", capacity);
        memset(slots + table->capacity, 0, (capacity - table->capacity) * sizeof(*slots));
        table->slots = slots;
        table->capacity = capacity;
    }
    table->used = RP__MAX(table->used, index + 1);
    return RP_OK;
}

rp_status rp__handles_add(struct rp__handles *table, void *item, uint32_t *handle)
{
    default_shape(table);
    const uint32_t index = rp__handles_next_index(table);
    const rp_status status = grow_to(table, index);
    if (status != RP_OK)
        return status;
    struct rp__handle_slot *slot = &table->slots[index];
    const uint32_t mask = (1U << table->generation_bits) - 1;
    const uint32_t previous = slot->handle != 0 ? slot->handle & mask : table->first_generation;
    table->first_free = slot->next_free;
    table->count++;
    *handle = index << table->generation_bits | (previous % (mask - 1) + 1);
    *slot = (struct rp__handle_slot){.item = item, .handle = *handle};
    return RP_OK;
}

rp_status rp__handles_mirror(struct rp__handles *table, void *item, uint32_t handle)
{
    default_shape(table);
    const uint32_t index = handle >> table->generation_bits;
    const rp_status status = grow_to(table, index);
    if (status != RP_OK)
        return status;
    table->count += table->slots[index].item == NULL;
    table->slots[index] = (struct rp__handle_slot){.item = item, .handle = handle};
    return RP_OK;
}

void rp__handles_remove(struct rp__handles *table, uint32_t handle)
{
    if (rp__handles_find(table, handle) == NULL)
        return;
    const uint32_t index = handle >> table->generation_bits;
    table->slots[index].item = NULL;
    table->slots[index].next_free = table->first_free;
    table->first_free = index + 1;
    table->count--;
}

void rp__handles_destroy(struct rp__handles *table)
{
    free(table->slots);
    *table = (struct rp__handles){0};
}
