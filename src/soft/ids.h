/* Hands out table indices, each with a generation that differs from its last few thousand. */
#ifndef RP_SOFT_IDS_H
#define RP_SOFT_IDS_H

#include <rdmaproxy/status.h>

struct soft_id_entry {
    uint32_t next_free;
    uint32_t generation;
};

struct soft_ids {
    struct soft_id_entry *entries;
    uint32_t capacity;
    uint32_t generations; /* they run from 1 to this */
    uint32_t first_generation;
    uint32_t high_water;
    uint32_t first_free;
    uint32_t in_use;
};

/* Zeroed memory that costs nothing until it is touched. Null, with the sentence set, on failure. */
void *rp__soft_table_new(size_t size);
/* The same from the heap, for pointers, which leak checkers must be able to find. Use free(). */
void *rp__soft_pointer_table_new(size_t count);
void rp__soft_table_free(void *table, size_t size);

rp_status rp__soft_ids_init(struct soft_ids *ids, uint32_t capacity, uint32_t generations);
void rp__soft_ids_destroy(struct soft_ids *ids);
/* What the next take would give; the capacity when all are taken. */
uint32_t rp__soft_ids_next(const struct soft_ids *ids);
/* False when all are taken. */
bool rp__soft_ids_take(struct soft_ids *ids, uint32_t *index);
void rp__soft_ids_give(struct soft_ids *ids, uint32_t index);

#endif
