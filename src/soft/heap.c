#include "soft/heap.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "soft/window.h"

#define SEGMENT_GENERATIONS (UINT32_MAX / SOFT_MAX_SEGMENTS)
#define ARENA_BLOCKS_MAX 4096U
#define ARENA_BLOCKS_MIN 4U

static rp_status segment_new(struct soft_device *device, struct soft_segment **created)
{
    uint32_t index;
    if (!rp__soft_ids_take(&device->segment_ids, &index))
        return rp_fail(RP_ERR_LIMIT,
                       "cannot add shared memory: the device has %u large or imported regions, the "
                       "limit; use fewer, larger ones",
                       SOFT_MAX_SEGMENTS);
    struct soft_segment *segment = calloc(1, sizeof *segment);
    if (segment == NULL) {
        rp__soft_ids_give(&device->segment_ids, index);
        return rp__fail_errno(ENOMEM, "cannot add shared memory");
    }
    segment->id = device->segment_ids.entries[index].generation * SOFT_MAX_SEGMENTS + index;
    rp__list_init(&segment->shares);
    device->segments[index] = segment;
    *created = segment;
    return RP_OK;
}

static void segment_free(struct soft_device *device, struct soft_segment *segment)
{
    rp__soft_unshare_segment(segment);
    rp__list_remove(&segment->open_node);
    rp__soft_ids_destroy(&segment->blocks);
    if (segment->imported)
        close(segment->memory.fd);
    else
        rp__segment_destroy(&segment->memory);
    device->segments[SOFT_SEGMENT_INDEX(segment->id)] = NULL;
    rp__soft_ids_give(&device->segment_ids, SOFT_SEGMENT_INDEX(segment->id));
    free(segment);
}

/* With a `block_size`, it is an arena. */
static rp_status segment_create(struct soft_device *device, size_t size, size_t block_size,
                                struct soft_segment **created)
{
    struct soft_segment *segment = NULL;
    rp_status status = segment_new(device, &segment);
    if (segment == NULL)
        return status;
    segment->block_size = block_size;
    status = rp__segment_create("rdmaproxy", size, &segment->memory);
    if (status == RP_OK && block_size != 0)
        status = rp__soft_ids_init(&segment->blocks, (uint32_t)(size / block_size), 1);
    if (status == RP_OK)
        *created = segment;
    else
        segment_free(device, segment);
    return status;
}

static struct rp__list *open_arenas(struct soft_device *device, size_t block_size)
{
    return &device->open_arenas[__builtin_ctzll(block_size)];
}

static rp_status alloc_in_arena(struct soft_device *device, size_t block_size,
                                struct soft_block *block)
{
    struct rp__list *open = open_arenas(device, block_size);
    struct soft_segment *arena = NULL;
    if (rp__list_empty(open)) {
        const size_t size = RP__MIN(device->link->arena_size, block_size * ARENA_BLOCKS_MAX);
        const rp_status status = segment_create(device, size, block_size, &arena);
        if (arena == NULL)
            return status;
        rp__list_append(open, &arena->open_node);
    }
    arena = RP__CONTAINER(open->next, struct soft_segment, open_node);
    uint32_t index = 0;
    rp__soft_ids_take(&arena->blocks, &index);
    if (arena->blocks.in_use == arena->blocks.capacity)
        rp__list_remove(&arena->open_node);
    *block = (struct soft_block){arena, index * block_size};
    return RP_OK;
}

rp_status rp__soft_heap_alloc(struct soft_device *device, size_t size, struct soft_block *block)
{
    const size_t largest =
        RP__MIN(device->link->arena_size / ARENA_BLOCKS_MIN, (size_t)1 << (SOFT_SIZE_CLASSES - 1));
    /* Rounding up wastes address space only: untouched pages are not there. */
    const size_t block_size = rp__next_power_of_two(RP__MAX(size, (size_t)getpagesize()));
    if (block_size <= largest)
        return alloc_in_arena(device, block_size, block);
    *block = (struct soft_block){NULL, 0};
    return segment_create(device, size, 0, &block->segment);
}

void rp__soft_heap_warm(struct soft_device *device, size_t block_size)
{
    const struct rp__list *open = open_arenas(device, block_size);
    if (rp__list_empty(open))
        return;
    struct soft_segment *arena = RP__CONTAINER(open->next, struct soft_segment, open_node);
    const struct soft_block next = {arena, rp__soft_ids_next(&arena->blocks) * block_size};
    *soft_block_data(next) = 0;
}

rp_status rp__soft_heap_import(struct soft_device *device, int fd, size_t size,
                               struct soft_block *block)
{
    const int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    if (copy < 0)
        return rp__fail_errno(errno, "cannot keep the descriptor of an imported region");
    struct soft_segment *segment = NULL;
    const rp_status status = segment_new(device, &segment);
    if (segment == NULL) {
        close(copy);
        return status;
    }
    segment->imported = true;
    segment->memory = (struct rp__segment){.size = size, .fd = copy};
    *block = (struct soft_block){segment, 0};
    return RP_OK;
}

void rp__soft_heap_free(struct soft_device *device, struct soft_block block)
{
    struct soft_segment *segment = block.segment;
    /* Peers may keep their mappings a while longer, but not the pages. A link that pins them would
     * go on using the old ones, though. */
    if (!device->link->coherent)
        memset(soft_block_data(block), 0, segment->block_size);
    else if (!segment->imported)
        rp__segment_discard(&segment->memory, block.offset,
                            segment->block_size != 0 ? segment->block_size : segment->memory.size);
    if (segment->block_size == 0) {
        segment_free(device, segment);
        return;
    }
    struct rp__list *open = open_arenas(device, segment->block_size);
    rp__soft_ids_give(&segment->blocks, (uint32_t)(block.offset / segment->block_size));
    if (!rp__list_linked(&segment->open_node))
        rp__list_append(open, &segment->open_node);
    const bool has_sibling = open->next != open->prev;
    if (segment->blocks.in_use == segment->abandoned && (has_sibling || segment->abandoned != 0))
        segment_free(device, segment);
}

void rp__soft_heap_abandon(struct soft_device *device, struct soft_block block)
{
    if (++block.segment->abandoned >= block.segment->blocks.in_use)
        segment_free(device, block.segment);
}

struct soft_segment *rp__soft_segment_find(const struct soft_device *device, uint32_t id)
{
    struct soft_segment *segment = device->segments[SOFT_SEGMENT_INDEX(id)];
    return segment != NULL && segment->id == id ? segment : NULL;
}

rp_status rp__soft_heap_open(struct soft_device *device)
{
    for (size_t i = 0; i < SOFT_SIZE_CLASSES; i++)
        rp__list_init(&device->open_arenas[i]);
    device->segments = rp__soft_pointer_table_new(SOFT_MAX_SEGMENTS);
    if (device->segments == NULL)
        return RP_ERR_NO_MEMORY;
    rp_status status =
        rp__soft_ids_init(&device->segment_ids, SOFT_MAX_SEGMENTS, SEGMENT_GENERATIONS);
    if (status == RP_OK)
        status = segment_create(device, soft_board_size(device->link), 0, &device->board_segment);
    if (device->board_segment != NULL)
        device->board = (struct soft_board *)(void *)device->board_segment->memory.base;
    return status;
}

void rp__soft_heap_close(struct soft_device *device)
{
    for (uint32_t i = 0; i < device->segment_ids.high_water; i++)
        if (device->segments[i] != NULL)
            segment_free(device, device->segments[i]);
    rp__soft_ids_destroy(&device->segment_ids);
    free(device->segments);
}
