#include "soft/ids.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/error.h"
#include "base/random.h"

#define NONE UINT32_MAX

void *rp__soft_table_new(size_t size)
{
    void *table = mmap(NULL, size, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (table == MAP_FAILED) {
        rp__fail_errno(errno, "cannot reserve %s for a table", rp__size_text(size).text);
        return NULL;
    }
    madvise(table, size, MADV_NOHUGEPAGE);
    return table;
}

void *rp__soft_pointer_table_new(size_t count)
{
    void *table = calloc(count, sizeof(void *));
    if (table == NULL)
        rp__fail_errno(ENOMEM, "cannot allocate a table of %zu entries", count);
    return table;
}

void rp__soft_table_free(void *table, size_t size)
{
    if (table != NULL)
        munmap(table, size);
}

rp_status rp__soft_ids_init(struct soft_ids *ids, uint32_t capacity, uint32_t generations)
{
    *ids = (struct soft_ids){
        .entries = rp__soft_table_new(capacity * sizeof(struct soft_id_entry)),
        .capacity = capacity,
        .generations = generations,
        /* So that a number meant for another device is unlikely to work on this one. */
        .first_generation = (uint32_t)(rp__random() % generations),
        .first_free = NONE,
    };
    return ids->entries == NULL ? RP_ERR_NO_MEMORY : RP_OK;
}

void rp__soft_ids_destroy(struct soft_ids *ids)
{
    rp__soft_table_free(ids->entries, ids->capacity * sizeof(struct soft_id_entry));
    ids->entries = NULL;
}

uint32_t rp__soft_ids_next(const struct soft_ids *ids)
{
    return ids->first_free != NONE ? ids->first_free : ids->high_water;
}

bool rp__soft_ids_take(struct soft_ids *ids, uint32_t *index)
{
    if (ids->first_free != NONE) {
        *index = ids->first_free;
        ids->first_free = ids->entries[*index].next_free;
    } else if (ids->high_water < ids->capacity) {
        *index = ids->high_water++;
        ids->entries[*index].generation = ids->first_generation;
    } else {
        return false;
    }
    ids->entries[*index].generation = ids->entries[*index].generation % ids->generations + 1;
    ids->in_use++;
    return true;
}

void rp__soft_ids_give(struct soft_ids *ids, uint32_t index)
{
    ids->entries[index].next_free = ids->first_free;
    ids->first_free = index;
    ids->in_use--;
}
