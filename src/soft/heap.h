/* Memory that peers can map. Small blocks share arenas, so that 100,000 regions or 10,000 mailboxes
 * need few descriptors and mappings. Everything here needs the device's mutex. */
#ifndef RP_SOFT_HEAP_H
#define RP_SOFT_HEAP_H

#include "soft/device.h"

struct soft_segment {
    struct rp__segment memory;
    uint32_t id;
    bool imported; /* it has a descriptor and no mapping, which is all that the shm link shares */
    struct rp__list shares; /* the peers that have been given it */
    /* An arena's; `block_size` is 0 in a segment that is one block. */
    size_t block_size;
    struct soft_ids blocks;
    uint32_t abandoned;
    struct rp__list open_node;
};

struct soft_block {
    struct soft_segment *segment;
    size_t offset;
};

static inline uint8_t *soft_block_data(struct soft_block block)
{
    return block.segment->memory.base + block.offset;
}

rp_status rp__soft_heap_open(struct soft_device *device);
void rp__soft_heap_close(struct soft_device *device);

/* Zeroed and page-aligned. */
rp_status rp__soft_heap_alloc(struct soft_device *device, size_t size, struct soft_block *block);
/* Faults in the first page of the next block of this size, a power of two, if an arena has one. */
void rp__soft_heap_warm(struct soft_device *device, size_t block_size);
/* Makes a block of a file whose first `size` bytes peers may map. */
rp_status rp__soft_heap_import(struct soft_device *device, int fd, size_t size,
                               struct soft_block *block);
void rp__soft_heap_free(struct soft_device *device, struct soft_block block);

/* For a block that a former peer may still use: it is left as it is, and goes with its arena. */
void rp__soft_heap_abandon(struct soft_device *device, struct soft_block block);

struct soft_segment *rp__soft_segment_find(const struct soft_device *device, uint32_t id);

#endif
