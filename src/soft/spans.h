/* Checking local buffers against their keys, and walking them. Needs a domain's lock, which is what
 * deregistration waits for. */
#ifndef RP_SOFT_SPANS_H
#define RP_SOFT_SPANS_H

#include <string.h>

#include "soft/window.h"

RP__INLINE uint32_t soft_key_index(uint32_t key)
{
    return key >> SOFT_KEY_GENERATION_BITS;
}

/* Null unless the key is good in that PD, with those rights. */
RP__INLINE const struct soft_key *soft_key_find(const struct soft_device *device, uint32_t pd,
                                                uint32_t key, uint32_t access)
{
    const struct soft_key *entry = &device->keys[soft_key_index(key)];
    if (RP__UNLIKELY(key == 0 || atomic_load_explicit(&entry->key, memory_order_acquire) != key ||
                     entry->pd != pd || (entry->access & access) != access))
        return NULL;
    return entry;
}

RP__INLINE bool soft_key_covers(const struct soft_key *entry, uint64_t addr, uint64_t length)
{
    return soft_range_within(addr - entry->addr, length, entry->length);
}

/* The two together. */
RP__INLINE const struct soft_key *soft_key_check(const struct soft_device *device, uint32_t pd,
                                                 uint32_t key, uint64_t addr, uint64_t length,
                                                 uint32_t access)
{
    const struct soft_key *entry = soft_key_find(device, pd, key, access);
    return RP__LIKELY(entry != NULL && soft_key_covers(entry, addr, length)) ? entry : NULL;
}

RP__INLINE uint8_t *soft_key_data(const struct soft_key *entry, uint64_t addr)
{
    return entry->data + (addr - entry->addr);
}

struct soft_span {
    uint8_t *data;
    uint32_t length;
};

/* A checked list of local buffers, and a place in it. */
struct soft_spans {
    uint32_t next;
    uint32_t count;
    uint64_t length;
    bool shareable; /* a peer can map all of it */
    struct soft_span spans[RP_MAX_SGE];
};

/* False if an entry fails its check. Empty entries are not checked. */
bool rp__soft_spans_check(const struct soft_device *device, uint32_t pd, const rp_sge *sges,
                          uint32_t count, uint32_t access, struct soft_spans *spans);
/* The source of a request: inline data is taken as it is. */
bool rp__soft_spans_of_source(const struct soft_device *device, uint32_t pd, const rp_send_wr *wr,
                              struct soft_spans *spans);
/* These move on through the list, which the caller knows to be long enough. */
void rp__soft_spans_skip(struct soft_spans *spans, size_t length);
void rp__soft_spans_gather(struct soft_spans *spans, uint8_t *destination, size_t length);
void rp__soft_spans_scatter(struct soft_spans *spans, const uint8_t *source, size_t length);

/* An adapter's DMA is invisible to ThreadSanitizer, and so should ours be: what orders it with the
 * program's own accesses often passes through another process. */
void rp__soft_dma_begin(void);
void rp__soft_dma_end(void);

/* The next run of at most `most` bytes. */
RP__INLINE struct soft_span soft_spans_take(struct soft_spans *spans, size_t most)
{
    struct soft_span *span = &spans->spans[spans->next];
    const struct soft_span taken = {span->data, (uint32_t)RP__MIN(span->length, most)};
    span->data += taken.length;
    span->length -= taken.length;
    spans->next += span->length == 0;
    return taken;
}

/* For up to 64 bytes, without a call. An 8-byte value is stored once, so a poller sees it whole. */
RP__INLINE void soft_copy_small(uint8_t *to, const uint8_t *from, uint32_t length)
{
    if (RP__LIKELY(length == 8)) {
        memcpy(to, from, 8);
    } else if (length > 32) {
        memcpy(to, from, 32);
        memcpy(to + length - 32, from + length - 32, 32);
    } else if (length >= 16) {
        memcpy(to, from, 16);
        memcpy(to + length - 16, from + length - 16, 16);
    } else if (length > 8) {
        memcpy(to, from, 8);
        memcpy(to + length - 8, from + length - 8, 8);
    } else if (length == 4) {
        memcpy(to, from, 4);
    } else if (length > 4) {
        memcpy(to, from, 4);
        memcpy(to + length - 4, from + length - 4, 4);
    } else {
        if (length >= 2)
            memcpy(to, from, 2);
        if (length % 2 != 0)
            to[length - 1] = from[length - 1];
    }
}

#endif
