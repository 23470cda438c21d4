/** @file
 * Pools of equal, registered buffers that grow on demand and shrink when idle.
 */
#ifndef RDMAPROXY_POOL_H
#define RDMAPROXY_POOL_H

#include <rdmaproxy/memory.h>

RP_BEGIN_DECLS

typedef struct rp_pool rp_pool; /**< A pool of registered buffers. */

/** One buffer, aligned to 64 bytes. The pool owns this description. */
typedef struct rp_buffer {
    void *data;
    rp_sge sge;    /**< The whole buffer, for work requests. */
    uint32_t rkey; /**< Opens the buffer's whole chunk, if the pool has remote rights. */
    uint32_t reserved;
} rp_buffer;

/** How to create a pool. A chunk is one region from rp_mr_alloc(). */
typedef struct rp_pool_attr {
    uint32_t size;
    uint32_t flags;         /**< None yet. */
    uint32_t buffer_size;   /**< Up to 1 GiB. Default 4096. */
    uint32_t access;        /**< rp_access bits. Default RP_ACCESS_LOCAL_WRITE. */
    uint32_t chunk_buffers; /**< Buffers added at a time. Default: about 1 MiB of them. */
    uint32_t min_buffers;   /**< Made at creation, and never released. */
    uint32_t max_buffers;   /**< The cap. Default: 64 chunks, or `min_buffers` if that is more. */
    uint32_t idle_ms;       /**< A chunk that is unused for this long is released. Default 1000. */
    uint32_t backoff_ms;    /**< The pause after a failed growth. It doubles with each further
                                 failure, up to 64 times this. Default 10. */
    uint32_t reserved;
} rp_pool_attr;

/** What a pool holds, and has done. */
typedef struct rp_pool_info {
    uint32_t size;
    uint32_t chunks;
    uint32_t buffers;
    uint32_t in_use;
    uint64_t growths;
    uint64_t failed_growths;
} rp_pool_info;

/**
 * Creates a pool, which the caller destroys before `pd`. Control call.
 * Errors: RP_ERR_LIMIT, and those of rp_mr_alloc() if there are `min_buffers`.
 */
RP_API rp_status rp_pool_create(rp_pd *pd, const rp_pool_attr *attr, rp_pool **pool);

/** Frees a pool and its memory. Control call. Errors: RP_ERR_BUSY while a buffer is out. */
RP_API rp_status rp_pool_destroy(rp_pool *pool);

/**
 * Lends a buffer until rp_pool_put(). It holds whatever its last user left.
 *
 * Thread-safe. With no buffer free it is a control call: one thread grows the pool, and others that
 * need a buffer wait for it. Errors: RP_ERR_AGAIN at the cap; those of rp_mr_alloc(), which are
 * repeated without a new attempt until the back-off has passed.
 */
RP_API rp_status rp_pool_get(rp_pool *pool, const rp_buffer **buffer);

/**
 * Returns a buffer. Thread-safe; now and then it does the work of rp_pool_trim().
 * Errors: RP_ERR_INVALID for a buffer of another pool, or one that is not out.
 */
RP_API rp_status rp_pool_put(rp_pool *pool, const rp_buffer *buffer);

/**
 * Releases the chunks that have been idle for `idle_ms` and returns how many. A pool has no thread,
 * so call this from a timer if the pool may fall silent. Control call. Errors: the common ones.
 */
RP_API int rp_pool_trim(rp_pool *pool);

/** Copies out the pool's figures. Thread-safe, never blocks. Errors: the common ones. */
RP_API rp_status rp_pool_query(rp_pool *pool, rp_pool_info *info);

RP_END_DECLS

#endif
