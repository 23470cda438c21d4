#include "proxy/client/bounce.h"

#include <errno.h>
#include <stdlib.h>

#include "base/api.h"
#include "proxy/client/calls.h"
#include "proxy/client/rings.h"

#define BLOCK_SHIFT_MIN 6
#define TRIM_NS RP__NS_PER_S

void rp__proxy_memory_drop(struct proxy_device *device, struct proxy_memory *memory)
{
    if (--memory->users != 0)
        return;
    if (memory->mapping.base != NULL)
        device->link->unmap(&memory->mapping);
    if (memory->handle != 0)
        rp__proxy_destroy(device, RP__PROXY_MEMORY, memory->handle);
    free(memory);
}

rp_status rp__proxy_memory_create(struct proxy_device *device, uint64_t size, int fd,
                                  struct proxy_memory **created)
{
    struct proxy_memory *memory = calloc(1, sizeof(*memory));
    if (memory == NULL) {
        rp__fail_errno(ENOMEM, "cannot make a region");
        return RP_ERR_NO_MEMORY;
    }
    memory->users = 1;
    struct rp__proxy_call call;
    struct rp__proxy_reply reply;
    rp__proxy_prepare(&call, fd < 0 ? RP__PROXY_MEMORY_CREATE : RP__PROXY_MEMORY_ADOPT, 0)
        ->memory_size = size;
    rp_status status = rp__proxy_call_with(device, &call, fd, &reply);
    if (status == RP_OK) {
        memory->handle = reply.handle;
        if (fd < 0)
            status = rp__proxy_map(device, &reply, size, &memory->mapping);
    }
    if (status == RP_OK)
        *created = memory;
    else
        rp__proxy_memory_drop(device, memory);
    return status;
}

rp_status rp__proxy_bind(const struct proxy_pd *pd, const struct proxy_memory *memory,
                         uint64_t offset, const rp_mr *range, struct rp__proxy_reply *reply)
{
    struct rp__proxy_call call;
    rp__proxy_prepare(&call, RP__PROXY_MR_CREATE, pd->handle);
    call.mr.memory = memory->handle;
    call.mr.offset = offset;
    call.mr.length = range->length;
    call.mr.iova = range->addr;
    call.mr.access = range->access;
    if (device_of(&pd->base.object)->revision ==
        0) /* only a hint, which that daemon would refuse */
        call.mr.access &= ~(uint32_t)RP_ACCESS_RELAXED_ORDERING;
    return rp__proxy_call(device_of(&pd->base.object), &call, reply);
}

rp_status rp__proxy_bind_mapping(struct proxy_pd *pd, const struct proxy_memory *memory,
                                 uint32_t access, uint32_t *handle, uint32_t *lkey)
{
    const rp_mr whole = {
        .addr = (uintptr_t)memory->mapping.base, .length = memory->mapping.size, .access = access};
    struct rp__proxy_reply reply;
    RP__TRY(rp__proxy_bind(pd, memory, 0, &whole, &reply));
    *handle = reply.handle;
    *lkey = reply.mr.lkey;
    return RP_OK;
}

static void free_chunk(struct proxy_device *device, struct chunk *chunk)
{
    if (chunk->handle != 0)
        rp__proxy_destroy(device, RP__PROXY_MR, chunk->handle);
    if (chunk->memory != NULL)
        rp__proxy_memory_drop(device, chunk->memory);
    free(chunk);
}

static rp_status make_chunk(struct proxy_pd *pd, const struct pool *pool, uint64_t size,
                            struct chunk **made)
{
    struct proxy_device *device = device_of(&pd->base.object);
    struct chunk *chunk = calloc(1, sizeof(*chunk));
    if (chunk == NULL) {
        rp__fail_errno(ENOMEM, "cannot keep track of a pool");
        return RP_ERR_NO_MEMORY;
    }
    chunk->shift = BLOCK_SHIFT_MIN;
    while (size > (uint64_t)RP__BITMAP_BITS_MAX << chunk->shift)
        chunk->shift++;
    size = rp__align_up(size, UINT64_C(1) << chunk->shift);
    chunk->blocks.count = (uint32_t)(size >> chunk->shift);
    /* On iWARP, the response to a read is a remote write. */
    const bool remote = pool == &pd->sends && (device->base.info.caps & RP_CAP_READ_TO_LOCAL) == 0;
    const uint32_t access = RP_ACCESS_LOCAL_WRITE | (remote ? RP_ACCESS_REMOTE_WRITE : 0);
    rp_status status = rp__proxy_memory_create(device, size, -1, &chunk->memory);
    if (status == RP_OK)
        status = rp__proxy_bind_mapping(pd, chunk->memory, access, &chunk->handle, &chunk->lkey);
    if (status == RP_OK)
        *made = chunk;
    else
        free_chunk(device, chunk);
    return status;
}

rp_status rp__pool_open(struct proxy_pd *pd, struct pool *pool)
{
    struct proxy_device *device = device_of(&pd->base.object);
    struct chunk *home = NULL;
    if (pool->home != NULL)
        return RP_OK;
    RP__TRY(make_chunk(pd, pool, device->staging.pool_size, &home));
    rp__lock_visit(&device->lock);
    pool->home = home;
    rp__unlock(&device->lock, NULL);
    return RP_OK;
}

void rp__pool_close(struct proxy_pd *pd, struct pool *pool)
{
    RP__LIST_EACH (node, &pool->extras)
        free_chunk(device_of(&pd->base.object), RP__CONTAINER(node, struct chunk, node));
    if (pool->home != NULL)
        free_chunk(device_of(&pd->base.object), pool->home);
}

/* An idle chunk goes if it was idle the last time too, or at once if `all`. */
static void trim_pool(struct proxy_device *device, struct pool *pool, bool all)
{
    struct rp__list unused;
    rp__list_init(&unused);
    rp__lock_visit(&device->lock);
    // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it cannot tell that freed chunks were unlinked
    RP__LIST_EACH (node, &pool->extras) {
        struct chunk *chunk = RP__CONTAINER(node, struct chunk, node);
        if (chunk->blocks.taken == 0 && (chunk->idle || all)) {
            rp__list_remove(node);
            rp__list_append(&unused, node);
        }
        chunk->idle = chunk->blocks.taken == 0;
    }
    pool->refused = 0;
    rp__unlock(&device->lock, NULL);
    RP__LIST_EACH (node, &unused)
        free_chunk(device, RP__CONTAINER(node, struct chunk, node));
}

static void grow_pool(struct proxy_device *device, struct proxy_pd *pd, struct pool *pool)
{
    rp__lock_visit(&device->lock);
    const uint64_t wanted = pool->wanted;
    rp__unlock(&device->lock, NULL);
    if (wanted == 0)
        return;
    trim_pool(device, pool, true); /* they are too small, or it would not be wanted */
    struct chunk *chunk = NULL;
    const rp_status status =
        make_chunk(pd, pool, RP__MAX(wanted, device->staging.pool_size), &chunk);
    if (status != RP_OK && status != RP_ERR_DEVICE_LOST)
        RP_LOG(RP_LOG_WARN, "cannot stage %s on %s: %s", rp__size_text(wanted).text,
               device->base.info.name, rp_last_error());
    rp__lock_visit(&device->lock);
    pool->wanted = 0;
    if (status == RP_OK)
        rp__list_append(&pool->extras, &chunk->node);
    else
        pool->refused = wanted;
    rp__proxy_advance(device);
    rp__unlock(&device->lock, NULL);
}

void rp__pools_tend(struct proxy_device *device, bool trim)
{
    bool busy = false;
    rp__lock_visit(&device->lock);
    device->pools_want_room = false;
    rp__unlock(&device->lock, NULL);
    RP__LIST_EACH (node, &device->base.objects[RP__KIND_PD]) {
        struct proxy_pd *pd = RP__CONTAINER(node, struct proxy_pd, base.object.node);
        struct pool *pools[] = {&pd->sends, &pd->receives};
        for (size_t i = 0; i < RP__COUNT(pools); i++) {
            if (trim)
                trim_pool(device, pools[i], false);
            grow_pool(device, pd, pools[i]);
            busy |= pools[i]->refused != 0 || !rp__list_empty(&pools[i]->extras);
        }
    }
    if (trim) {
        /* Queues that were refused ask again. */
        rp__lock_visit(&device->lock);
        rp__proxy_advance(device);
        rp__unlock(&device->lock, NULL);
    }
    if (busy && !rp__timer_pending(&device->pool_timer))
        rp__timer_start(device->base.loop, &device->pool_timer, TRIM_NS);
}

bool rp__pool_in_use(const struct pool *pool)
{
    return pool->home != NULL && (pool->home->blocks.taken != 0 || !rp__list_empty(&pool->extras));
}

static bool take_from(struct chunk *chunk, uint32_t length, struct bounce *bounce)
{
    const uint64_t count = (length + (UINT64_C(1) << chunk->shift) - 1) >> chunk->shift;
    if (!rp__bitmap_take(&chunk->blocks, (uint32_t)count, &bounce->first))
        return false;
    bounce->chunk = chunk;
    bounce->count = (uint32_t)count;
    chunk->idle = false;
    return true;
}

bool rp__bounce_take(struct proxy_device *device, struct pool *pool, uint32_t length, bool may_grow,
                     struct bounce *bounce)
{
    if (take_from(pool->home, length, bounce))
        return true;
    if (!may_grow)
        return false;
    RP__LIST_EACH (node, &pool->extras) {
        if (take_from(RP__CONTAINER(node, struct chunk, node), length, bounce))
            return true;
    }
    if (length > pool->wanted && (pool->refused == 0 || length < pool->refused)) {
        pool->wanted = length;
        device->pools_want_room = true;
        rp__proxy_wake_service(device);
    }
    return false;
}

void rp__bounce_give(struct bounce *bounce)
{
    rp__bitmap_give(&bounce->chunk->blocks, bounce->first, bounce->count);
    bounce->chunk = NULL;
}

static size_t bounce_offset(const struct bounce *bounce)
{
    return (size_t)bounce->first << bounce->chunk->shift;
}

rp_sge rp__bounce_sge(const struct bounce *bounce, uint32_t length)
{
    const struct chunk *chunk = bounce->chunk;
    return (rp_sge){(uintptr_t)chunk->memory->mapping.base + bounce_offset(bounce), length,
                    chunk->lkey};
}

/* The link makes the copies, since across SCIF they are DMA. */
bool rp__bounce_copy(const struct bounce *bounce, enum bounce_direction direction,
                     struct rp__iov *iov, uint32_t offset, uint32_t length)
{
    const struct rp__link_mapping *mapping = &bounce->chunk->memory->mapping;
    const struct rp__link_memory *link = mapping->socket->link->memory;
    rp__iov_skip(iov, offset);
    for (size_t at = bounce_offset(bounce), end = at + length; at < end;) {
        const struct rp__iov_span span = rp__iov_take(iov, end - at);
        if ((direction == INTO_BOUNCE ? link->write(mapping, at, span.data, span.length)
                                      : link->read(mapping, at, span.data, span.length)) != RP_OK)
            return false;
        at += span.length;
    }
    return true;
}
