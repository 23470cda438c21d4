/* Pools of shared memory that stand in for registered memory, and the copies to and from them. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/api.h"
#include "proxy/client/client.h"

#define GRANULE_SHIFT_MIN 6
#define TRIM_NS RP__NS_PER_S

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
    chunk->shift = GRANULE_SHIFT_MIN;
    while (size > (uint64_t)RP__GRANULES_MAX << chunk->shift)
        chunk->shift++;
    size = rp__align_up(size, UINT64_C(1) << chunk->shift);
    chunk->granules.count = (uint32_t)(size >> chunk->shift);
    /* On iWARP, the response to a read is a remote write. */
    const bool remote = pool == &pd->sends && (device->base.info.caps & RP_CAP_READ_TO_LOCAL) == 0;
    const uint32_t access = RP_ACCESS_LOCAL_WRITE | (remote ? RP_ACCESS_REMOTE_WRITE : 0);
    rp_status status = rp__proxy_memory_create(device, size, &chunk->memory);
    if (status == RP_OK)
        status = rp__proxy_bind_window(pd, chunk->memory, access, &chunk->handle, &chunk->lkey);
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
    struct rp__list doomed;
    rp__list_init(&doomed);
    rp__lock_visit(&device->lock);
    // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it cannot tell that freed chunks were unlinked
    RP__LIST_EACH (node, &pool->extras) {
        struct chunk *chunk = RP__CONTAINER(node, struct chunk, node);
        if (chunk->granules.taken == 0 && (chunk->idle || all)) {
            rp__list_remove(node);
            rp__list_append(&doomed, node);
        }
        chunk->idle = chunk->granules.taken == 0;
    }
    pool->refused = 0;
    rp__unlock(&device->lock, NULL);
    RP__LIST_EACH (node, &doomed)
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
    if (busy && !rp__list_linked(&device->pool_timer.node))
        rp__timer_start(device->base.loop, &device->pool_timer, TRIM_NS);
}

bool rp__pool_in_use(const struct pool *pool)
{
    return pool->home != NULL &&
           (pool->home->granules.taken != 0 || !rp__list_empty(&pool->extras));
}

static bool take_from(struct chunk *chunk, uint32_t length, struct stage *stage)
{
    const uint64_t count = (length + (UINT64_C(1) << chunk->shift) - 1) >> chunk->shift;
    if (!rp__granules_take(&chunk->granules, (uint32_t)count, &stage->first))
        return false;
    stage->chunk = chunk;
    stage->count = (uint32_t)count;
    chunk->idle = false;
    return true;
}

bool rp__stage_take(struct proxy_device *device, struct pool *pool, uint32_t length, bool starving,
                    struct stage *stage)
{
    if (take_from(pool->home, length, stage))
        return true;
    if (!starving)
        return false;
    RP__LIST_EACH (node, &pool->extras) {
        if (take_from(RP__CONTAINER(node, struct chunk, node), length, stage))
            return true;
    }
    if (length > pool->wanted && (pool->refused == 0 || length < pool->refused)) {
        pool->wanted = length;
        device->pools_want_room = true;
        rp__proxy_summon(device);
    }
    return false;
}

void rp__stage_give(struct stage *stage)
{
    rp__granules_give(&stage->chunk->granules, stage->first, stage->count);
    stage->chunk = NULL;
}

static size_t stage_offset(const struct stage *stage)
{
    return (size_t)stage->first << stage->chunk->shift;
}

rp_sge rp__stage_sge(const struct stage *stage, uint32_t length)
{
    const struct chunk *chunk = stage->chunk;
    return (rp_sge){(uintptr_t)chunk->memory->window.base + stage_offset(stage), length,
                    chunk->lkey};
}

static const rp_mr *region_of(const struct buffer *buffer, const rp_sge *sge)
{
    return rp__handles_find(&device_of(&buffer->pd->object)->regions, sge->lkey);
}

bool rp__buffer_valid(const struct buffer *buffer)
{
    for (const rp_sge *sge = buffer->sges; sge < buffer->sges + buffer->sge_count; sge++) {
        const rp_mr *mr = region_of(buffer, sge);
        if (sge->length != 0 &&
            (mr == NULL || mr->pd != buffer->pd || sge->addr - mr->addr > mr->length ||
             sge->length > mr->length - (sge->addr - mr->addr) ||
             (buffer->written && (mr->access & RP_ACCESS_LOCAL_WRITE) == 0)))
            return false;
    }
    return true;
}

static uint8_t *data_of(const struct buffer *buffer, const rp_sge *sge)
{
    const rp_mr *mr = region_of(buffer, sge);
    return mr->data + (sge->addr - mr->addr);
}

/* The link makes the copies, since across SCIF they are DMA. */
static bool copy(const struct buffer *buffer, uint32_t offset, uint32_t length,
                 const struct stage *stage, bool inward)
{
    const struct rp__link_window *window = &stage->chunk->memory->window;
    const struct rp__link *link = window->socket->link;
    size_t at = stage_offset(stage);
    for (const rp_sge *sge = buffer->sges; length != 0; sge++) {
        if (offset >= sge->length) {
            offset -= sge->length;
            continue;
        }
        const uint32_t here = RP__MIN(length, sge->length - offset);
        uint8_t *data = data_of(buffer, sge) + offset;
        if ((inward ? link->read(window, at, data, here) : link->write(window, at, data, here)) !=
            RP_OK)
            return false;
        at += here;
        length -= here;
        offset = 0;
    }
    return true;
}

bool rp__buffer_stage(const struct buffer *buffer, uint32_t offset, uint32_t length,
                      const struct stage *stage)
{
    return copy(buffer, offset, length, stage, false);
}

bool rp__buffer_unstage(const struct buffer *buffer, uint32_t offset, uint32_t length,
                        const struct stage *stage)
{
    return copy(buffer, offset, length, stage, true);
}

void rp__buffer_gather(const struct buffer *buffer, uint8_t *bytes)
{
    for (const rp_sge *sge = buffer->sges; sge < buffer->sges + buffer->sge_count; sge++) {
        if (sge->length != 0)
            memcpy(bytes, data_of(buffer, sge), sge->length);
        bytes += sge->length;
    }
}
