/* Checking SGEs against a table of regions, and walking the buffers that pass.
 *
 * Nothing in src/queue takes a lock. A region table may be read under any of its owner's data-path
 * locks while one thread at a time adds and removes regions. After removing one, the owner passes
 * through those locks before the entry or the memory is used again. */
#ifndef RP_QUEUE_SGE_H
#define RP_QUEUE_SGE_H

#include <string.h>

#include "core/failure.h"

/* A key is a table index above a generation, so a key that is off by one is never another's. */
#define RP__KEY_GENERATION_BITS 14
#define RP__REGIONS_MAX (1U << (32 - RP__KEY_GENERATION_BITS))

struct rp__region {
    _Atomic uint32_t key; /* 0 while the entry is invalid */
    uint32_t pd;          /* the PD's object id */
    uint32_t access;
    uint32_t shared_as; /* the backend's name for memory that its peer or daemon maps; else 0 */
    uint64_t addr;
    uint64_t length;
    uint8_t *data;
};

/* The first and the latest key that an index has lost, which tell a stale key from a wrong one. */
struct rp__retired_keys {
    _Atomic uint32_t first;
    _Atomic uint32_t last;
};

/* Has an entry for every index, so that no lookup needs a bounds check. */
struct rp__regions {
    struct rp__region *entries;
    struct rp__retired_keys *retired;
};

rp_status rp__regions_init(struct rp__regions *regions);
/* Harmless on a zeroed table. */
void rp__regions_destroy(struct rp__regions *regions);
/* Makes `mr->lkey` valid. The backend has chosen that key, with an index that is not in use. */
void rp__regions_add(struct rp__regions *regions, const rp_mr *mr, uint32_t shared_as);
void rp__regions_remove(struct rp__regions *regions, uint32_t key);

RP__INLINE uint32_t rp__key_index(uint32_t key)
{
    return key >> RP__KEY_GENERATION_BITS;
}

RP__INLINE bool rp__range_within(uint64_t offset, uint64_t length, uint64_t size)
{
    return length <= size && offset <= size - length;
}

/* Null unless the key is valid in that PD and grants all of `access`. */
RP__INLINE const struct rp__region *rp__region_find(const struct rp__regions *regions, uint32_t pd,
                                                    uint32_t key, uint32_t access)
{
    const struct rp__region *region = &regions->entries[rp__key_index(key)];
    if (RP__UNLIKELY(key == 0 || atomic_load_explicit(&region->key, memory_order_acquire) != key ||
                     region->pd != pd || (region->access & access) != access))
        return NULL;
    return region;
}

RP__INLINE bool rp__region_covers(const struct rp__region *region, const rp_sge *sge)
{
    return rp__range_within(sge->addr - region->addr, sge->length, region->length);
}

RP__INLINE uint8_t *rp__region_data(const struct rp__region *region, uint64_t addr)
{
    return region->data + (addr - region->addr);
}

/* The SGE's region, or null if its key, PD, rights or range are wrong. */
RP__INLINE const struct rp__region *rp__sge_check(const struct rp__regions *regions, uint32_t pd,
                                                  const rp_sge *sge, uint32_t access)
{
    const struct rp__region *region = rp__region_find(regions, pd, sge->lkey, access);
    return RP__LIKELY(region != NULL && rp__region_covers(region, sge)) ? region : NULL;
}

struct rp__iov_span {
    uint8_t *data;
    uint32_t length;
};

/* A checked list of local buffers, none of them empty, and a position in it. */
struct rp__iov {
    uint32_t next;
    uint32_t count;
    uint64_t length;       /* of the whole list */
    bool shared;           /* every region in it has a `shared_as` */
    uint32_t screened_key; /* 0, or the key of its one region if only the kernel may touch that */
    struct rp__iov_span spans[RP_MAX_SGE];
};

/* False if an SGE fails its check. As on an adapter, empty SGEs are not checked. */
bool rp__iov_check(struct rp__iov *iov, const struct rp__regions *regions, uint32_t pd,
                   const rp_sge *sges, uint32_t count, uint32_t access);
/* The same for a request's buffers, with the rights that its opcode needs. Inline data has no key,
 * and is taken as it is. */
bool rp__iov_of_send(struct rp__iov *iov, const struct rp__regions *regions, uint32_t pd,
                     const rp_send_wr *wr);

/* Why `length` bytes at `addr` fail the checks of rp__sge_check(): the first rule that they break.
 */
struct rp__cause rp__region_explain(const struct rp__regions *regions, uint32_t pd, uint32_t key,
                                    uint64_t addr, uint64_t length, uint32_t access) RP__COLD;
/* Why rp__iov_check() or rp__iov_of_send() has failed. */
struct rp__cause rp__sges_explain(const struct rp__regions *regions, uint32_t pd,
                                  const rp_sge *sges, uint32_t count, uint32_t access) RP__COLD;
struct rp__cause rp__send_explain(const struct rp__regions *regions, uint32_t pd,
                                  const rp_send_wr *wr) RP__COLD;
/* How a range leaves the `size` bytes at `start` that a key grants. */
struct rp__cause rp__range_explain(uint32_t key, uint64_t addr, uint64_t length, uint64_t start,
                                   uint64_t size) RP__COLD;

/* These four move the position on. The caller knows that the list is long enough. Scattering stores
 * the last word last. */
void rp__iov_skip(struct rp__iov *iov, size_t length);
void rp__iov_gather(struct rp__iov *iov, uint8_t *destination, size_t length);
void rp__iov_scatter(struct rp__iov *iov, const uint8_t *source, size_t length);

/* The next contiguous run of at most `most` bytes. */
RP__INLINE struct rp__iov_span rp__iov_take(struct rp__iov *iov, size_t most)
{
    struct rp__iov_span *span = &iov->spans[iov->next];
    const struct rp__iov_span taken = {span->data, (uint32_t)RP__MIN(span->length, most)};
    span->data += taken.length;
    span->length -= taken.length;
    iov->next += span->length == 0;
    return taken;
}

/* Copies the last 8 bytes of a write after every earlier store, since programs watch them to learn
 * that the rest has arrived. */
RP__INLINE void rp__copy_last_word(uint8_t *to, const uint8_t *from)
{
#if defined(__x86_64__)
    atomic_signal_fence(memory_order_release); /* x86 keeps stores in order by itself */
#else
    atomic_thread_fence(memory_order_release);
#endif
    memcpy(to, from, sizeof(uint64_t));
}

/* Hide the accesses between them from ThreadSanitizer, as an adapter's DMA is hidden. What orders
 * such a copy with the program's own accesses often passes through another process. */
void rp__dma_begin(void);
void rp__dma_end(void);

#endif
