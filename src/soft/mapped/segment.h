/* Memory that peers can map, and the peers' memory that is mapped here. Small blocks share arenas,
 * so that 100,000 regions or 10,000 rings need few descriptors and mappings. A segment is sent to a
 * peer when that peer first needs it.
 *
 * The device's mutex guards all of it. The data path reads a peer's mappings under a group's lock,
 * so a mapping is removed only after rp__soft_quiesce(). */
#ifndef RP_SOFT_MAPPED_SEGMENT_H
#define RP_SOFT_MAPPED_SEGMENT_H

#include "soft/mapped/layout.h"
#include "soft/peer.h"

#define MAPPED_SIZE_CLASSES 25

struct mapped_device {
    struct soft_device soft;

    /* Fixed while it is open. */
    struct mapped_control *control;
    const struct rp__link_memory *memory;
    const struct rp__link_process *process; /* null unless cross-process copies are allowed */
    struct mapped_segment *control_segment;

    struct rp__handles segments;
    struct rp__list all_segments;
    struct rp__list open_arenas[MAPPED_SIZE_CLASSES]; /* those with a free block */

    /* backend.c */
    struct rp__list held_regions;
    struct rp__timer release_timer;

    /* attach.c */
    struct rp__handles rings;

    /* doorbell.c, under `wake_mutex` */
    struct mapped_qp **qps; /* by index */
    uint32_t doorbell_rows;
};

struct mapped_segment {
    struct rp__segment memory;
    uint32_t id;
    bool imported; /* it has a descriptor and no mapping, which is all that the shm link shares */
    struct rp__list node;
    struct rp__list shares;

    /* An arena's. `block_size` is 0 in a segment that is one block. */
    size_t block_size;
    struct rp__list open_node;
    uint32_t abandoned;
    uint32_t free_count;
    uint16_t free_blocks[]; /* a stack of indices */
};

struct mapped_block {
    struct mapped_segment *segment;
    size_t offset;
};

/* A peer's segment. */
struct mapped_mapping {
    uint32_t id;
    uint32_t users; /* attached QPs; the peer may not take it away under them */
    bool retrying;  /* it is empty because of a shortage, and will be asked for again */
    struct rp__link_mapping range; /* of size 0 if the segment cannot be had */
};

struct mapped_peer {
    struct soft_peer soft;
    struct mapped_control *control;
    _Atomic(struct mapped_mapping *) *mappings; /* by segment index */
    uint32_t mapping_count;                     /* past the highest index ever used */
    uint32_t key_mask;
    _Atomic bool we_reach_process;
    _Atomic bool reaches_our_process;
    _Atomic bool segment_wanted; /* set after a QP's `wanted_segment`, and cleared before it */
    struct rp__list shares;
    struct rp__timer retry_timer;
    uint64_t retry_ns;

    /* attach.c */
    struct rp__list own_rings; /* those that it has been, or will be, offered */
    struct rp__list offers;

    /* ud.c */
    _Atomic bool takes_ud_rings; /* it is ready, and the link is coherent */
    uint32_t ud_rings_offered;
    struct rp__list ud_rings; /* in both directions */
    struct rp__list withdrawn_ud_rings;
};

RP__INLINE struct mapped_device *mapped_device_of(const struct soft_device *device)
{
    return (struct mapped_device *)device;
}

/* A link that is not coherent pins the whole control block, so there it has fewer keys. */
static inline uint32_t mapped_key_capacity(const struct rp__link_memory *memory)
{
    return memory->coherent ? RP__REGIONS_MAX : RP__REGIONS_MAX / 16;
}

static inline size_t mapped_control_size(const struct rp__link_memory *memory)
{
    return sizeof(struct mapped_control) + mapped_key_capacity(memory) * sizeof(struct mapped_key);
}

static inline uint8_t *mapped_block_data(struct mapped_block block)
{
    return block.segment->memory.base + block.offset;
}

static inline size_t mapped_block_size(struct mapped_block block)
{
    return block.segment->block_size != 0 ? block.segment->block_size : block.segment->memory.size;
}

/* Null until the peer, which is ready, has sent that segment. */
RP__INLINE struct mapped_mapping *mapped_mapping_find(const struct mapped_peer *peer, uint32_t id)
{
    struct mapped_mapping *mapping =
        atomic_load_explicit(&peer->mappings[MAPPED_SEGMENT_INDEX(id)], memory_order_acquire);
    return mapping != NULL && mapping->id == id ? mapping : NULL;
}

/* A segment that cannot be had has no base address, so it does not hold even an empty range. */
RP__INLINE bool mapped_mapping_holds(const struct mapped_mapping *mapping, uint64_t offset,
                                     uint64_t length)
{
    return mapping->range.size != 0 && rp__range_within(offset, length, mapping->range.size);
}

/* Makes the control block. Closing is needed after a failure too. */
rp_status rp__mapped_segments_open(struct mapped_device *device);
void rp__mapped_segments_close(struct mapped_device *device);

/* Zeroed and page-aligned. */
rp_status rp__mapped_alloc(struct mapped_device *device, size_t size, struct mapped_block *block);
/* Makes a block of a range of a file, which peers may map. */
rp_status rp__mapped_import(struct mapped_device *device, int fd, uint64_t offset, size_t length,
                            struct mapped_block *block);
/* Harmless on a zeroed block. */
void rp__mapped_free(struct mapped_device *device, struct mapped_block block);
/* The same, but a ring that has used only its first page keeps that. */
void rp__mapped_free_ring(struct mapped_device *device, struct mapped_block block);
/* The two halves of that. The first takes time in proportion to the block, and needs no lock. */
void rp__mapped_clear(const struct mapped_device *device, struct mapped_block block);
void rp__mapped_free_cleared(struct mapped_device *device, struct mapped_block block);
/* For a block that a former peer may still use: it is left as it is, and goes with its arena. */
void rp__mapped_abandon(struct mapped_device *device, struct mapped_block block);
/* Faults in the first page of the next block of this size, a power of two, if an arena has one. */
void rp__mapped_prefault(struct mapped_device *device, size_t block_size);

/* Sharing twice is the same as once. */
rp_status rp__mapped_share(struct mapped_peer *peer, struct mapped_segment *segment);
/* Takes the peer's first message. */
rp_status rp__mapped_on_control_block(struct mapped_peer *peer,
                                      const struct rp__wire_message *message);
rp_status rp__mapped_on_segment_message(struct mapped_peer *peer,
                                        const struct rp__wire_message *message);
/* Forgets what was shared with a peer that nothing uses any more, and unmaps its segments. */
void rp__mapped_segments_lose_peer(struct mapped_peer *peer);

#endif
