/** @file
 * A cache of registrations, for programs that use the same memory again and again.
 *
 * The cache cannot see memory being freed. Call rp_mr_cache_invalidate() before `free` or `munmap`,
 * or a later buffer at the same address may be given the old pages.
 */
#ifndef RDMAPROXY_MR_CACHE_H
#define RDMAPROXY_MR_CACHE_H

#include <rdmaproxy/memory.h>

RP_BEGIN_DECLS

typedef struct rp_mr_cache rp_mr_cache; /**< A registration cache. */

/** A region on loan from a cache, which owns this description and the region. */
typedef struct rp_cached_mr {
    const rp_mr *mr;
    uint32_t lkey;
    uint32_t rkey;
} rp_cached_mr;

/** How to create a cache. The bounds count regions in use too. */
typedef struct rp_mr_cache_attr {
    uint32_t size;
    uint32_t flags;       /**< None yet. */
    uint64_t max_bytes;   /**< Default 1 GiB. */
    uint32_t max_regions; /**< Up to 16,777,216. Default 4096. */
    uint32_t reserved;
} rp_mr_cache_attr;

/** What a cache holds, and has done. */
typedef struct rp_mr_cache_info {
    uint32_t size;
    uint32_t regions;
    uint32_t in_use;
    uint32_t reserved;
    uint64_t bytes;
    uint64_t hits;
    uint64_t misses;
    uint64_t evictions;
} rp_mr_cache_info;

/** Creates a cache, which the caller destroys before `pd`. Control call. Errors: RP_ERR_LIMIT. */
RP_API rp_status rp_mr_cache_create(rp_pd *pd, const rp_mr_cache_attr *attr, rp_mr_cache **cache);

/** Frees a cache and its regions. Control call. Errors: RP_ERR_BUSY while a region is in use. */
RP_API rp_status rp_mr_cache_destroy(rp_mr_cache *cache);

/**
 * Lends a region that covers the range with the rights in `access`, until rp_mr_cache_release().
 *
 * Any covering region serves for local rights. For remote rights the range and the remote bits must
 * match exactly, so that a key never opens more than was asked. That key stays valid while the
 * region is cached. A miss evicts idle regions to stay within bounds, and more of them if the
 * device is out of room.
 *
 * Thread-safe; a miss is a control call, and other threads wait for it.
 * Errors: RP_ERR_UNSUPPORTED for RP_ACCESS_ON_DEMAND and RP_ACCESS_RELAXED_ORDERING; those of
 * rp_mr_register(); RP_ERR_LIMIT if the regions in use leave no room.
 */
RP_API rp_status rp_mr_cache_acquire(rp_mr_cache *cache, void *addr, size_t length, uint32_t access,
                                     const rp_cached_mr **region);

/**
 * Ends one loan. Thread-safe; a control call if the region was invalidated.
 * Errors: RP_ERR_INVALID for a region that is not on loan from this cache.
 */
RP_API rp_status rp_mr_cache_release(rp_mr_cache *cache, const rp_cached_mr *region);

/**
 * Forgets every region that overlaps the range, and returns how many. Idle ones are deregistered
 * now, the others at their last release. Control call.
 * Errors: RP_ERR_BUSY as for rp_mr_destroy(); the regions are forgotten all the same.
 */
RP_API int rp_mr_cache_invalidate(rp_mr_cache *cache, const void *addr, size_t length);

/** Copies out the cache's figures. Thread-safe. Errors: the common ones. */
RP_API rp_status rp_mr_cache_query(rp_mr_cache *cache, rp_mr_cache_info *info);

RP_END_DECLS

#endif
