/* A pool of registered buffers. `lock` guards the lists and is never held across a device call;
 * `resizing` lets one thread at a time register or release chunks. */
#include "mem/pool.h"

#include <stdlib.h>

#include "base/api.h"
#include "base/list.h"
#include "base/lock.h"
#include "base/mutex.h"
#include "base/sleep.h"
#include "mem/defaults.h"

#define BUFFER_SIZE_MAX (UINT32_C(1) << 30)
#define DEFAULT_BUFFER_SIZE 4096
#define DEFAULT_CHUNK_BYTES (UINT32_C(1) << 20)
#define DEFAULT_CHUNKS 64
#define DEFAULT_IDLE_MS 1000
#define DEFAULT_BACKOFF_MS 10
#define BACKOFF_DOUBLINGS 6
#define PUTS_BETWEEN_TRIMS 4096

struct slot {
    rp_buffer buffer;
    struct chunk *chunk;
    struct slot *next_free;
    bool out;
};

struct chunk {
    struct rp__list node; /* in `partial` or `unused`; in neither while all its buffers are out */
    rp_pool *pool;
    rp_mr *mr;
    struct slot *free;
    uint64_t unused_since_ns;
    uint32_t count;
    uint32_t in_use;
    struct slot slots[];
};

struct rp_pool {
    struct rp__lock lock;
    /* Buffers come from partly used chunks, then from the one used last, so the rest go idle. */
    struct rp__list partial;
    struct rp__list unused; /* the longest unused first */
    rp_pool_info info;
    uint32_t puts;
    rp_pd *pd;
    rp_pool_attr attr;

    /* Held while the pool changes size, without `lock`; it guards the fields below. */
    pthread_mutex_t resizing;
    struct rp__list retired; /* chunks to release, which a stopped peer can delay */
    uint32_t failures_in_a_row;
    uint64_t retry_at_ns;
    rp_status failure;
    struct rp__saved_error failure_text;
};

static rp_status chunk_create(rp_pool *pool, uint32_t count, struct chunk **created)
{
    const size_t stride = rp__align_up(pool->attr.buffer_size, RP__CACHE_LINE);
    rp_mr *mr = NULL;
    RP__TRY(rp_mr_alloc(pool->pd, stride * count, pool->attr.access, &mr));
    struct chunk *chunk = malloc(sizeof(*chunk) + count * sizeof(struct slot));
    if (chunk == NULL) {
        rp_mr_destroy(mr);
        rp_fail(RP_ERR_NO_MEMORY, "no memory to describe %u buffers", count);
        return RP_ERR_NO_MEMORY;
    }
    *chunk = (struct chunk){
        .pool = pool, .mr = mr, .count = count, .unused_since_ns = rp__coarse_now_ns()};
    for (uint32_t i = count; i-- > 0;) {
        const rp_buffer buffer = {.data = (uint8_t *)rp_mr_data(mr) + i * stride,
                                  .sge = rp_mr_sge(mr, i * stride, pool->attr.buffer_size),
                                  .rkey = rp_mr_rkey(mr)};
        chunk->slots[i] = (struct slot){buffer, chunk, chunk->free, false};
        chunk->free = &chunk->slots[i];
    }
    *created = chunk;
    return RP_OK;
}

static void chunk_adopt(rp_pool *pool, struct chunk *chunk)
{
    rp__list_append(&pool->unused, &chunk->node);
    pool->info.chunks++;
    pool->info.buffers += chunk->count;
}

static void chunk_retire(rp_pool *pool, struct chunk *chunk)
{
    rp__list_remove(&chunk->node);
    rp__list_append(&pool->retired, &chunk->node);
    pool->info.chunks--;
    pool->info.buffers -= chunk->count;
}

static int release_retired(rp_pool *pool)
{
    int released = 0;
    RP__LIST_EACH (node, &pool->retired) {
        struct chunk *chunk = RP__CONTAINER(node, struct chunk, node);
        if (rp_mr_destroy(chunk->mr) != RP_OK)
            continue;
        rp__list_remove(node);
        free(chunk);
        released++;
    }
    return released;
}

RP__INLINE const rp_buffer *take(rp_pool *pool)
{
    if (rp__list_empty(&pool->partial)) {
        if (rp__list_empty(&pool->unused))
            return NULL;
        struct rp__list *latest = pool->unused.prev;
        rp__list_remove(latest);
        rp__list_append(&pool->partial, latest);
    }
    struct chunk *chunk = RP__CONTAINER(pool->partial.next, struct chunk, node);
    struct slot *slot = chunk->free;
    chunk->free = slot->next_free;
    slot->out = true;
    chunk->in_use++;
    pool->info.in_use++;
    if (chunk->free == NULL)
        rp__list_remove(&chunk->node);
    return &slot->buffer;
}

/* Adds a chunk and takes a buffer from it in one step, so that the grower is never left empty. */
static rp_status grow(rp_pool *pool, uint32_t count, const rp_buffer **buffer)
{
    struct chunk *chunk = NULL;
    const rp_status status = chunk_create(pool, count, &chunk);
    rp__lock_hold hold = rp__lock(&pool->lock);
    if (status == RP_OK) {
        chunk_adopt(pool, chunk);
        pool->info.growths++;
        if (buffer != NULL)
            *buffer = take(pool);
    } else {
        pool->info.failed_growths++;
    }
    rp__unlock(&pool->lock, hold);
    if (status == RP_OK) {
        RP_LOG(RP_LOG_MEM, "a pool grew by %u buffers of %u bytes", count, pool->attr.buffer_size);
        pool->failures_in_a_row = 0;
        return RP_OK;
    }
    const uint32_t doublings = RP__MIN(pool->failures_in_a_row, BACKOFF_DOUBLINGS);
    pool->failures_in_a_row = doublings + 1;
    pool->retry_at_ns = rp__now_ns() + (pool->attr.backoff_ms * RP__NS_PER_MS << doublings);
    pool->failure = rp_fail(status, "cannot grow the pool: %s", rp_last_error());
    pool->failure_text = rp__save_error();
    return status;
}

static rp_pool_info figures(rp_pool *pool)
{
    rp__lock_visit(&pool->lock);
    const rp_pool_info info = pool->info;
    rp__unlock(&pool->lock, NULL);
    return info;
}

static uint32_t count_free(rp_pool *pool)
{
    const rp_pool_info info = figures(pool);
    return info.buffers - info.in_use;
}

/* Needs `resizing`. */
static rp_status grow_if_allowed(rp_pool *pool, const rp_buffer **buffer)
{
    const uint32_t room = pool->attr.max_buffers - figures(pool).buffers;
    if (room == 0)
        return rp__fail_static(RP_ERR_AGAIN, "every buffer is out and the pool is at its cap; "
                                             "return one, or raise max_buffers");
    if (pool->failures_in_a_row > 0 && rp__now_ns() < pool->retry_at_ns)
        return rp_fail(pool->failure, "%s (backing off)", pool->failure_text.text);
    return grow(pool, RP__MIN(room, pool->attr.chunk_buffers), buffer);
}

const rp_buffer *rp__pool_take(rp_pool *pool)
{
    rp__lock_hold hold = rp__lock(&pool->lock);
    const rp_buffer *taken = take(pool);
    rp__unlock(&pool->lock, hold);
    return taken;
}

rp_status rp_pool_get(rp_pool *pool, const rp_buffer **buffer)
{
    RP__REQUIRE(pool);
    RP__REQUIRE(buffer);
    const rp_buffer *taken = rp__pool_take(pool);
    rp_status status = RP_OK;
    if (RP__UNLIKELY(taken == NULL)) {
        rp__lock_uncancellable(&pool->resizing);
        taken = rp__pool_take(pool);
        if (taken == NULL)
            status = grow_if_allowed(pool, &taken);
        rp__unlock_uncancellable(&pool->resizing);
    }
    if (RP__LIKELY(status == RP_OK))
        *buffer = taken;
    return status;
}

rp_status rp__pool_reserve(rp_pool *pool, uint32_t count)
{
    rp_status status = RP_OK;
    rp__lock_uncancellable(&pool->resizing);
    while (status == RP_OK && count_free(pool) < count)
        status = grow_if_allowed(pool, NULL);
    rp__unlock_uncancellable(&pool->resizing);
    return status == RP_OK || count_free(pool) > 0 ? RP_OK : status;
}

/* Needs `resizing`. */
static int trim(rp_pool *pool, uint32_t spare)
{
    rp__lock_visit(&pool->lock);
    const uint64_t now = rp__coarse_now_ns();
    RP__LIST_EACH (node, &pool->unused) {
        struct chunk *chunk = RP__CONTAINER(node, struct chunk, node);
        if (now - chunk->unused_since_ns < pool->attr.idle_ms * RP__NS_PER_MS)
            break;
        const uint32_t left = pool->info.buffers - chunk->count;
        if (left >= pool->attr.min_buffers && left - pool->info.in_use >= spare)
            chunk_retire(pool, chunk);
    }
    rp__unlock(&pool->lock, NULL);
    return release_retired(pool);
}

RP__INLINE void give_back(rp_pool *pool, struct slot *slot)
{
    struct chunk *chunk = slot->chunk;
    if (chunk->free == NULL)
        rp__list_append(&pool->partial, &chunk->node);
    slot->out = false;
    slot->next_free = chunk->free;
    chunk->free = slot;
    pool->info.in_use--;
    if (--chunk->in_use == 0) {
        rp__list_remove(&chunk->node);
        rp__list_append(&pool->unused, &chunk->node);
        chunk->unused_since_ns = rp__coarse_now_ns();
    }
}

void rp__pool_prefetch_next(rp_pool *pool, uint32_t length)
{
    rp__lock_hold hold = rp__lock(&pool->lock);
    if (!rp__list_empty(&pool->partial))
        rp__prefetch_range_for_write(
            RP__CONTAINER(pool->partial.next, struct chunk, node)->free->buffer.data, length);
    rp__unlock(&pool->lock, hold);
}

void rp__pool_return(rp_pool *pool, const rp_buffer *buffer)
{
    rp__lock_hold hold = rp__lock(&pool->lock);
    give_back(pool, RP__CONTAINER(buffer, struct slot, buffer));
    rp__unlock(&pool->lock, hold);
}

rp_status rp_pool_put(rp_pool *pool, const rp_buffer *buffer)
{
    RP__REQUIRE(pool);
    RP__REQUIRE(buffer);
    struct slot *slot = RP__CONTAINER(buffer, struct slot, buffer);
    if (RP__UNLIKELY(slot->chunk->pool != pool))
        return rp_fail(RP_ERR_INVALID, "cannot return a buffer: it belongs to another pool");
    rp__lock_hold hold = rp__lock(&pool->lock);
    if (RP__UNLIKELY(!slot->out)) {
        rp__unlock(&pool->lock, hold);
        return rp_fail(RP_ERR_INVALID, "cannot return a buffer: it has been returned already");
    }
    give_back(pool, slot);
    const bool trim_due = ++pool->puts % PUTS_BETWEEN_TRIMS == 0 && !rp__list_empty(&pool->unused);
    rp__unlock(&pool->lock, hold);
    if (RP__UNLIKELY(trim_due) && pthread_mutex_trylock(&pool->resizing) == 0) {
        rp__cancel_defer();
        trim(pool, 0);
        rp__unlock_uncancellable(&pool->resizing);
    }
    return RP_OK;
}

int rp__pool_trim_to(rp_pool *pool, uint32_t spare)
{
    rp__lock_uncancellable(&pool->resizing);
    const int released = trim(pool, spare);
    rp__unlock_uncancellable(&pool->resizing);
    return released;
}

int rp_pool_trim(rp_pool *pool)
{
    RP__REQUIRE(pool);
    return rp__pool_trim_to(pool, 0);
}

rp_status rp_pool_query(rp_pool *pool, rp_pool_info *info)
{
    RP__REQUIRE(pool);
    RP__REQUIRE(info);
    const rp_pool_info now = figures(pool);
    return RP__WRITE_INFO(rp_pool_info, info, &now);
}

static rp_status complete_attr(rp_pool_attr *attr)
{
    if (attr->reserved != 0)
        return rp_fail(RP_ERR_INVALID, "rp_pool_attr.reserved must be zero");
    if (attr->buffer_size > BUFFER_SIZE_MAX)
        return rp_fail(RP_ERR_LIMIT, "cannot pool buffers of %u bytes: the limit is 1 GiB",
                       attr->buffer_size);
    attr->buffer_size = RP__OR_DEFAULT(attr->buffer_size, DEFAULT_BUFFER_SIZE);
    attr->access = RP__OR_DEFAULT(attr->access, RP_ACCESS_LOCAL_WRITE);
    attr->idle_ms = RP__OR_DEFAULT(attr->idle_ms, DEFAULT_IDLE_MS);
    attr->backoff_ms = RP__OR_DEFAULT(attr->backoff_ms, DEFAULT_BACKOFF_MS);
    if (attr->chunk_buffers == 0)
        attr->chunk_buffers =
            RP__MAX(1, DEFAULT_CHUNK_BYTES / RP__MAX(attr->buffer_size, RP__CACHE_LINE));
    if (attr->max_buffers == 0) {
        const uint64_t cap = RP__MIN((uint64_t)attr->chunk_buffers * DEFAULT_CHUNKS, UINT32_MAX);
        attr->max_buffers = RP__MAX((uint32_t)cap, attr->min_buffers);
    }
    if (attr->min_buffers > attr->max_buffers)
        return rp_fail(RP_ERR_INVALID,
                       "cannot create a pool: min_buffers is %u, above its cap of %u",
                       attr->min_buffers, attr->max_buffers);
    return RP_OK;
}

rp_status rp_pool_create(rp_pd *pd, const rp_pool_attr *attr, rp_pool **pool)
{
    RP__REQUIRE(pd);
    RP__REQUIRE(pool);
    rp_pool_attr settled;
    RP__TRY(RP__READ_ATTR(rp_pool_attr, &settled, attr, 0));
    RP__TRY(complete_attr(&settled));
    rp_pool *created = calloc(1, sizeof(*created));
    if (created == NULL)
        return rp_fail(RP_ERR_NO_MEMORY, "cannot create a pool: memory ran out");
    created->pd = pd;
    created->attr = settled;
    rp__lock_init(&created->lock, false);
    rp__mutex_init(&created->resizing);
    rp__list_init(&created->partial);
    rp__list_init(&created->unused);
    rp__list_init(&created->retired);
    while (created->info.buffers < settled.min_buffers) {
        const uint32_t room = settled.max_buffers - created->info.buffers;
        const rp_status status = grow(created, RP__MIN(room, settled.chunk_buffers), NULL);
        if (status != RP_OK) {
            rp_pool_destroy(created);
            return status;
        }
    }
    *pool = created;
    return RP_OK;
}

rp_status rp_pool_destroy(rp_pool *pool)
{
    if (pool == NULL)
        return RP_OK;
    if (pool->info.in_use > 0)
        return rp_fail(RP_ERR_BUSY, "cannot destroy the pool: %u of its buffers are still out",
                       pool->info.in_use);
    RP__LIST_EACH (node, &pool->unused)
        chunk_retire(pool, RP__CONTAINER(node, struct chunk, node));
    release_retired(pool);
    if (!rp__list_empty(&pool->retired))
        return rp_fail(RP_ERR_BUSY, "cannot destroy the pool: %s", rp_last_error());
    pthread_mutex_destroy(&pool->resizing);
    rp__lock_destroy(&pool->lock);
    free(pool);
    return RP_OK;
}
