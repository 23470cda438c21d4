#include "proxy/client/bounce.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/api.h"
#include "proxy/client/calls.h"
#include "proxy/client/rings.h"

#define BLOCK_SHIFT_MIN 6
#define TRIM_NS RP__NS_PER_S

static struct proxy_memory *new_memory(struct proxy_device *device, uint64_t size)
{
    struct proxy_memory *memory = malloc(sizeof(*memory));
    if (memory != NULL)
        *memory = (struct proxy_memory){.users = 1, .size = size, .device = device};
    return memory;
}

void rp__proxy_memory_drop(struct proxy_memory *memory)
{
    if (--memory->users != 0)
        return;
    if (memory->mapping.base != NULL)
        memory->device->link->unmap(&memory->mapping);
    if (memory->handle != 0)
        rp__proxy_destroy(memory->device, RP__PROXY_MEMORY, memory->handle);
    free(memory);
}

static rp_status on_file_adopted(void *subject, rp_status status,
                                 const struct rp__proxy_reply *reply)
{
    ((struct proxy_memory *)subject)->handle = reply->handle;
    return status;
}

static rp_status on_memory_made(void *subject, rp_status status,
                                const struct rp__proxy_reply *reply)
{
    struct proxy_memory *memory = subject;
    RP__TRY(on_file_adopted(memory, status, reply));
    return rp__proxy_map(memory->device, reply, memory->size, &memory->mapping);
}

rp_status rp__proxy_memory_create(struct proxy_device *device, uint64_t size, int fd,
                                  uint64_t start, struct proxy_memory **created)
{
    struct proxy_memory *memory = new_memory(device, size);
    if (memory == NULL) {
        rp__fail_errno(ENOMEM, "cannot make a region");
        return RP_ERR_NO_MEMORY;
    }
    struct rp__proxy_call call;
    rp__proxy_prepare(&call, fd < 0 ? RP__PROXY_MEMORY_CREATE : RP__PROXY_MEMORY_ADOPT, 0)
        ->memory_size = size;
    call.memory_start = start;
    const rp_status status =
        rp__proxy_call_with(device, &call, fd, fd < 0 ? on_memory_made : on_file_adopted, memory);
    if (status == RP_OK)
        *created = memory;
    else
        rp__proxy_memory_drop(memory);
    return status;
}

struct rp__proxy_call rp__proxy_bind_call(const struct proxy_pd *pd,
                                          const struct proxy_memory *memory, uint64_t offset,
                                          const rp_mr *range)
{
    struct rp__proxy_call call;
    rp__proxy_prepare(&call, RP__PROXY_MR_CREATE, pd->handle);
    call.mr.memory = memory->handle;
    call.mr.offset = offset;
    call.mr.length = range->length;
    call.mr.iova = range->addr;
    call.mr.access = range->access;
    /* A daemon of revision 0 would refuse this bit, which is only a hint. */
    if (memory->device->revision == 0)
        call.mr.access &= ~(uint32_t)RP_ACCESS_RELAXED_ORDERING;
    return call;
}

static struct proxy_device *pool_device(const struct pool *pool)
{
    return device_of(&pool->pd->base.object);
}

struct rp__proxy_call rp__pool_bind_call(const struct pool *pool, const struct chunk *chunk)
{
    /* On iWARP, the response to a read is a remote write. */
    const bool remote =
        pool == &pool->pd->sends && (pool_device(pool)->base.info.caps & RP_CAP_READ_TO_LOCAL) == 0;
    const rp_mr whole = {.addr = (uintptr_t)chunk->memory->mapping.base,
                         .length = chunk->memory->mapping.size,
                         .access = RP_ACCESS_LOCAL_WRITE | (remote ? RP_ACCESS_REMOTE_WRITE : 0)};
    return rp__proxy_bind_call(pool->pd, chunk->memory, 0, &whole);
}

static void free_chunk(struct chunk *chunk)
{
    if (chunk == NULL)
        return;
    if (chunk->handle != 0)
        rp__proxy_destroy(chunk->memory->device, RP__PROXY_MR, chunk->handle);
    if (chunk->memory != NULL)
        rp__proxy_memory_drop(chunk->memory);
    free(chunk);
}

/* Making a chunk takes two calls. The device's thread may not wait, so each answer starts the next
 * step, and this is the last. */
static rp_status end_growth(struct pool *pool, rp_status status)
{
    struct proxy_device *device = pool_device(pool);
    struct chunk *chunk = pool->growing;
    pool->growing = NULL;
    pool->failure.status = status;
    if (status != RP_OK) {
        snprintf(pool->failure.text, sizeof(pool->failure.text), "%s", rp_last_error());
        free_chunk(chunk);
    }
    if (pool->home != NULL && !rp__timer_pending(&pool->trim_timer))
        rp__timer_start(device->base.loop, &pool->trim_timer, TRIM_NS);
    if (pool->home != NULL && status != RP_OK && status != RP_ERR_DEVICE_LOST)
        RP_LOG(RP_LOG_WARN, "cannot grow a staging pool on %s: %s", device->base.info.name,
               pool->failure.text);
    rp__lock_visit(&device->lock);
    if (status != RP_OK)
        pool->refused = pool->wanted;
    else if (pool->home == NULL)
        pool->home = chunk;
    else
        rp__list_append(&pool->extras, &chunk->node);
    pool->wanted = 0;
    rp__proxy_advance(device);
    rp__unlock(&device->lock, NULL);
    return status;
}

static rp_status on_chunk_bound(void *subject, rp_status status,
                                const struct rp__proxy_reply *reply)
{
    struct pool *pool = subject;
    pool->growing->handle = reply->handle;
    pool->growing->lkey = reply->mr.lkey;
    return end_growth(pool, status);
}

static rp_status on_chunk_memory(void *subject, rp_status status,
                                 const struct rp__proxy_reply *reply)
{
    struct pool *pool = subject;
    status = on_memory_made(pool->growing->memory, status, reply);
    if (status == RP_OK) {
        const struct rp__proxy_call call = rp__pool_bind_call(pool, pool->growing);
        status = rp__proxy_send(pool_device(pool), &call, &pool->call, on_chunk_bound, pool);
    }
    return status == RP_OK ? RP_OK : end_growth(pool, status);
}

static rp_status ask_for_chunk(struct pool *pool, uint64_t size)
{
    uint32_t shift = BLOCK_SHIFT_MIN;
    while (size > (uint64_t)RP__BITMAP_BITS_MAX << shift)
        shift++;
    size = rp__align_up(size, UINT64_C(1) << shift);
    struct chunk *chunk = pool->growing = calloc(1, sizeof(*chunk));
    if (chunk == NULL || (chunk->memory = new_memory(pool_device(pool), size)) == NULL)
        return rp__fail_errno(ENOMEM, "cannot keep track of a pool");
    chunk->shift = shift;
    chunk->blocks.count = (uint32_t)(size >> shift);
    struct rp__proxy_call call;
    rp__proxy_prepare(&call, RP__PROXY_MEMORY_CREATE, 0)->memory_size = size;
    return rp__proxy_send(pool_device(pool), &call, &pool->call, on_chunk_memory, pool);
}

static void start_growth(struct pool *pool, uint64_t least)
{
    const rp_status status =
        ask_for_chunk(pool, RP__MAX(least, pool_device(pool)->staging.pool_size));
    if (status != RP_OK)
        end_growth(pool, status);
}

/* Frees the extra chunks that are unused, if they were the last time too or if `at_once`. */
static void trim(struct pool *pool, bool at_once)
{
    struct proxy_device *device = pool_device(pool);
    struct rp__list unused;
    rp__list_init(&unused);
    rp__lock_visit(&device->lock);
    // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it cannot tell that freed chunks were unlinked
    RP__LIST_EACH (node, &pool->extras) {
        struct chunk *chunk = RP__CONTAINER(node, struct chunk, node);
        if (chunk->blocks.taken == 0 && (chunk->idle || at_once)) {
            rp__list_remove(node);
            rp__list_append(&unused, node);
        }
        chunk->idle = chunk->blocks.taken == 0;
    }
    pool->refused = 0;
    rp__unlock(&device->lock, NULL);
    RP__LIST_EACH (node, &unused)
        free_chunk(RP__CONTAINER(node, struct chunk, node));
}

static void on_trim_timer(struct rp__timer *timer)
{
    struct pool *pool = RP__CONTAINER(timer, struct pool, trim_timer);
    struct proxy_device *device = pool_device(pool);
    trim(pool, false);
    rp__lock_visit(&device->lock);
    rp__proxy_advance(device); /* so that queues which were refused ask again */
    rp__unlock(&device->lock, NULL);
    if (!rp__list_empty(&pool->extras))
        rp__timer_start(device->base.loop, timer, TRIM_NS);
}

void rp__pools_grow(struct proxy_device *device)
{
    rp__lock_visit(&device->lock);
    while (!rp__list_empty(&device->pools_wanting_room)) {
        struct pool *pool =
            RP__CONTAINER(device->pools_wanting_room.next, struct pool, wanting_node);
        const uint64_t wanted = pool->wanted;
        rp__list_remove(&pool->wanting_node);
        if (wanted == 0 || pool->growing != NULL)
            continue;
        rp__unlock(&device->lock, NULL);
        trim(pool, true); /* the unused chunks are too small, or no other would be wanted */
        start_growth(pool, wanted);
        rp__lock_visit(&device->lock);
    }
    rp__unlock(&device->lock, NULL);
}

void rp__pool_await_growth(struct pool *pool)
{
    struct proxy_device *device = pool_device(pool);
    for (rp__pools_grow(device); pool->growing != NULL; rp__pools_grow(device))
        rp__proxy_await(device);
}

void rp__pool_init(struct pool *pool, struct proxy_pd *pd)
{
    pool->pd = pd;
    pool->trim_timer.fire = on_trim_timer;
    rp__list_init(&pool->extras);
}

rp_status rp__pool_open(struct pool *pool)
{
    if (pool->home == NULL && pool->growing == NULL)
        start_growth(pool, 0);
    while (pool->home == NULL && pool->growing != NULL)
        rp__proxy_await(pool_device(pool));
    if (pool->home != NULL)
        return RP_OK;
    return rp_fail((rp_status)pool->failure.status,
                   "cannot make the pool that stages registered memory: %s", pool->failure.text);
}

void rp__pool_close(struct pool *pool)
{
    rp__pool_await_growth(pool);
    rp__timer_stop(&pool->trim_timer);
    RP__LIST_EACH (node, &pool->extras)
        free_chunk(RP__CONTAINER(node, struct chunk, node));
    free_chunk(pool->home);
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
        if (!rp__list_linked(&pool->wanting_node))
            rp__list_append(&device->pools_wanting_room, &pool->wanting_node);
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
