#include "soft/mr.h"

#include "base/error.h"
#include "config/settings.h"
#include "soft/reach.h"

#define KEY_TABLE_SIZE (SOFT_MAX_MRS * sizeof(struct soft_key))

rp_status rp__soft_keys_open(struct soft_device *device)
{
    device->keys = rp__soft_table_new(KEY_TABLE_SIZE);
    return device->keys == NULL
               ? RP_ERR_NO_MEMORY
               : rp__soft_ids_init(&device->key_ids, soft_key_capacity(device->link),
                                   (1U << SOFT_KEY_GENERATION_BITS) - 1);
}

void rp__soft_keys_close(struct soft_device *device)
{
    rp__soft_ids_destroy(&device->key_ids);
    rp__soft_table_free(device->keys, KEY_TABLE_SIZE);
}

static void publish(struct soft_device *device, const struct soft_mr *mr)
{
    const rp_mr *base = &mr->base;
    struct soft_key *own = &device->keys[soft_key_index(base->lkey)];
    own->pd = base->pd->object.id;
    own->access = base->access;
    own->segment = mr->block.segment != NULL ? mr->block.segment->id : SOFT_NO_SEGMENT;
    own->addr = base->addr;
    own->length = base->length;
    own->data = base->data;
    atomic_store_explicit(&own->key, base->lkey, memory_order_release);

    struct soft_key_entry *shared = &device->board->keys[soft_key_index(base->lkey)];
    atomic_store_explicit(&shared->pd, own->pd, memory_order_relaxed);
    atomic_store_explicit(&shared->access, own->access, memory_order_relaxed);
    atomic_store_explicit(&shared->segment, own->segment, memory_order_relaxed);
    atomic_store_explicit(&shared->addr, own->addr, memory_order_relaxed);
    atomic_store_explicit(&shared->length, own->length, memory_order_relaxed);
    atomic_store_explicit(&shared->offset,
                          mr->block.segment != NULL ? mr->block.offset : (uintptr_t)base->data,
                          memory_order_relaxed);
    atomic_store_explicit(&shared->key, base->lkey, memory_order_release);
}

/* Frees the region's block if it fails. */
static rp_status assign_key(struct soft_mr *mr)
{
    struct soft_device *device = soft_device_of(&mr->base.object);
    uint32_t index;
    if (!rp__soft_ids_take(&device->key_ids, &index)) {
        if (mr->block.segment != NULL)
            rp__soft_heap_free(device, mr->block);
        return rp_fail(RP_ERR_LIMIT, "cannot register memory: the device has %u regions, the limit",
                       device->key_ids.capacity);
    }
    mr->base.lkey = index << SOFT_KEY_GENERATION_BITS | device->key_ids.entries[index].generation;
    mr->base.rkey = mr->base.lkey;
    publish(device, mr);
    return RP_OK;
}

rp_status rp__soft_mr_alloc(rp_mr *base)
{
    struct soft_mr *mr = (struct soft_mr *)base;
    const rp_status status =
        rp__soft_heap_alloc(soft_device_of(&base->object), base->length, &mr->block);
    if (status != RP_OK)
        return status;
    base->data = soft_block_data(mr->block);
    base->addr = (uintptr_t)base->data;
    if (base->length >= RP__HUGE_PAGE && rp__setting(RP__SETTING_SHM_HUGE_PAGES) != 0)
        rp__segment_make_huge(base->data, base->length);
    return assign_key(mr);
}

rp_status rp__soft_mr_register(rp_mr *base)
{
    return assign_key((struct soft_mr *)base);
}

rp_status rp__soft_mr_import(rp_mr *base, int fd)
{
    struct soft_mr *mr = (struct soft_mr *)base;
    /* Without descriptor passing, peers reach it as they do registered memory. */
    if (!soft_device_of(&base->object)->link->coherent)
        return assign_key(mr);
    const rp_status status = rp__soft_heap_import(soft_device_of(&base->object), fd,
                                                  base->file_offset + base->length, &mr->block);
    if (status != RP_OK)
        return status;
    mr->block.offset = base->file_offset;
    return assign_key(mr);
}

rp_status rp__soft_mr_destroy(rp_mr *base)
{
    struct soft_mr *mr = (struct soft_mr *)base;
    struct soft_device *device = soft_device_of(&base->object);
    const uint32_t index = soft_key_index(base->lkey);
    atomic_store(&device->keys[index].key, 0);
    atomic_store(&device->board->keys[index].key, 0);
    rp__soft_quiesce(device);
    if (!rp__soft_await_lanes(device, soft_lane_of_key(device, base->lkey))) {
        /* Memory of our own can simply be left to the straggler, until the device closes. */
        if (base->origin == RP__MR_ALLOCATED)
            return RP_OK;
        return rp_fail(RP_ERR_BUSY,
                       "cannot deregister %s at %p: a peer is stopped in the middle of a copy; "
                       "keep the memory, and try again once that process has resumed or ended",
                       rp__size_text(base->length).text, (void *)base->data);
    }
    if (mr->block.segment != NULL)
        rp__soft_heap_free(device, mr->block);
    rp__soft_ids_give(&device->key_ids, index);
    return RP_OK;
}
