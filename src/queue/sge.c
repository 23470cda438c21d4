#include "queue/sge.h"

#include <inttypes.h>

#include "base/sparse.h"
#include "core/post.h"

#define REGION_TABLE_SIZE \
    (RP__REGIONS_MAX * (sizeof(struct rp__region) + sizeof(struct rp__retired_keys)))

rp_status rp__regions_init(struct rp__regions *regions)
{
    regions->entries = rp__sparse_alloc(REGION_TABLE_SIZE);
    if (regions->entries == NULL)
        return RP_ERR_NO_MEMORY;
    regions->retired = (struct rp__retired_keys *)(void *)(regions->entries + RP__REGIONS_MAX);
    return RP_OK;
}

void rp__regions_destroy(struct rp__regions *regions)
{
    rp__sparse_free(regions->entries, REGION_TABLE_SIZE);
}

void rp__regions_add(struct rp__regions *regions, const rp_mr *mr, uint32_t shared_as)
{
    struct rp__region *region = &regions->entries[rp__key_index(mr->lkey)];
    region->pd = mr->pd->object.id;
    region->access = mr->access;
    region->shared_as = shared_as;
    region->addr = mr->addr;
    region->length = mr->length;
    region->data = mr->data;
    atomic_store_explicit(&region->key, mr->lkey, memory_order_release);
}

void rp__regions_remove(struct rp__regions *regions, uint32_t key)
{
    struct rp__retired_keys *retired = &regions->retired[rp__key_index(key)];
    if (atomic_load_explicit(&retired->first, memory_order_relaxed) == 0)
        atomic_store_explicit(&retired->first, key, memory_order_relaxed);
    atomic_store_explicit(&retired->last, key, memory_order_relaxed);
    atomic_store(&regions->entries[rp__key_index(key)].key, 0);
}

/* An index gives out its generations in order, and wraps. */
static bool is_stale(const struct rp__regions *regions, uint32_t key)
{
    const uint32_t generations = 1U << RP__KEY_GENERATION_BITS;
    const struct rp__retired_keys *retired = &regions->retired[rp__key_index(key)];
    const uint32_t first = atomic_load(&retired->first);
    return key != 0 && first != 0 &&
           (key - first) % generations <= (atomic_load(&retired->last) - first) % generations;
}

struct rp__cause rp__range_explain(uint32_t key, uint64_t addr, uint64_t length, uint64_t start,
                                   uint64_t size)
{
    const bool before = addr < start;
    const bool beyond = !before && addr - start >= size;
    const uint64_t distance = before   ? start - addr
                              : beyond ? addr - start - size
                                       : length - (size - (addr - start));
    return rp__cause("the range of length %" PRIu64 " at %#" PRIx64 " %s %" PRIu64
                     " byte%s %s the %" PRIu64 " bytes at %#" PRIx64 " that key %#x covers",
                     length, addr, before || beyond ? "starts" : "ends", distance,
                     distance == 1 ? "" : "s", before ? "before" : "past", size, start, key);
}

struct rp__cause rp__region_explain(const struct rp__regions *regions, uint32_t pd, uint32_t key,
                                    uint64_t addr, uint64_t length, uint32_t access)
{
    const struct rp__region *region = &regions->entries[rp__key_index(key)];
    if (key == 0 || atomic_load(&region->key) != key)
        return is_stale(regions, key)
                   ? rp__cause("key %#x is stale: its region has been destroyed", key)
                   : rp__cause("key %#x names no region of the device", key);
    if (region->pd != pd)
        return rp__cause("key %#x belongs to PD %u, but the queue is in PD %u", key, region->pd,
                         pd);
    const uint32_t missing = access & ~region->access;
    const uint32_t lowest = missing & -missing;
    if (missing != 0)
        return rp__cause("the region of key %#x lacks %s; its rights are %#x", key,
                         lowest == RP_ACCESS_BIND ? "RP_ACCESS_BIND"
                                                  : rp_access_name((rp_access)lowest),
                         region->access);
    if (!rp__range_within(addr - region->addr, length, region->length))
        return rp__range_explain(key, addr, length, region->addr, region->length);
    return rp__cause("key %#x is valid now, so it was used too early or its memory is unmapped",
                     key);
}

struct rp__cause rp__sges_explain(const struct rp__regions *regions, uint32_t pd,
                                  const rp_sge *sges, uint32_t count, uint32_t access)
{
    for (uint32_t i = 0; i < count; i++) {
        const rp_sge *sge = &sges[i];
        if (sge->length != 0 && rp__sge_check(regions, pd, sge, access) == NULL)
            return rp__cause(
                "SGE %u: %s", i,
                rp__region_explain(regions, pd, sge->lkey, sge->addr, sge->length, access).text);
    }
    return rp__cause("its keys are valid, so its memory was unmapped or protected while in use");
}

static uint32_t local_rights(rp_opcode opcode)
{
    return rp__opcode_fetches(opcode) ? RP_ACCESS_LOCAL_WRITE : 0;
}

struct rp__cause rp__send_explain(const struct rp__regions *regions, uint32_t pd,
                                  const rp_send_wr *wr)
{
    return rp__sges_explain(regions, pd, wr->sges, wr->sge_count, local_rights(wr->opcode));
}

/* Null unless the program runs under ThreadSanitizer, where they cover writes too. */
void AnnotateIgnoreReadsBegin(const char *file, int line)
    __attribute__((weak, visibility("default")));
void AnnotateIgnoreReadsEnd(const char *file, int line)
    __attribute__((weak, visibility("default")));

void rp__dma_begin(void)
{
    if (AnnotateIgnoreReadsBegin != NULL)
        AnnotateIgnoreReadsBegin(__FILE__, __LINE__);
}

void rp__dma_end(void)
{
    if (AnnotateIgnoreReadsEnd != NULL)
        AnnotateIgnoreReadsEnd(__FILE__, __LINE__);
}

static void clear(struct rp__iov *iov, bool shared)
{
    iov->next = 0;
    iov->count = 0;
    iov->length = 0;
    iov->shared = shared;
    iov->screened_key = 0;
}

static void add(struct rp__iov *iov, uint8_t *data, uint32_t length)
{
    iov->spans[iov->count++] = (struct rp__iov_span){data, length};
    iov->length += length;
}

bool rp__iov_check(struct rp__iov *iov, const struct rp__regions *regions, uint32_t pd,
                   const rp_sge *sges, uint32_t count, uint32_t access)
{
    clear(iov, true);
    for (const rp_sge *sge = sges; count-- > 0; sge++) {
        if (sge->length == 0)
            continue;
        const struct rp__region *region = rp__sge_check(regions, pd, sge, access);
        if (region == NULL)
            return false;
        iov->shared &= region->shared_as != 0;
        add(iov, rp__region_data(region, sge->addr), sge->length);
    }
    return true;
}

bool rp__iov_of_send(struct rp__iov *iov, const struct rp__regions *regions, uint32_t pd,
                     const rp_send_wr *wr)
{
    if ((wr->flags & RP_SEND_INLINE) == 0)
        return rp__iov_check(iov, regions, pd, wr->sges, wr->sge_count, local_rights(wr->opcode));
    clear(iov, false);
    for (uint32_t i = 0; i < wr->sge_count; i++)
        if (wr->sges[i].length != 0)
            add(iov, (uint8_t *)(uintptr_t)wr->sges[i].addr, wr->sges[i].length);
    return true;
}

void rp__iov_skip(struct rp__iov *iov, size_t length)
{
    while (length != 0)
        length -= rp__iov_take(iov, length).length;
}

void rp__iov_gather(struct rp__iov *iov, uint8_t *destination, size_t length)
{
    rp__dma_begin();
    for (size_t done = 0; done < length;) {
        const struct rp__iov_span span = rp__iov_take(iov, length - done);
        memcpy(destination + done, span.data, span.length);
        done += span.length;
    }
    rp__dma_end();
}

void rp__iov_scatter(struct rp__iov *iov, const uint8_t *source, size_t length)
{
    rp__dma_begin();
    for (size_t done = 0; done < length;) {
        const struct rp__iov_span span = rp__iov_take(iov, length - done);
        const size_t body = span.length - (span.length > sizeof(uint64_t) ? sizeof(uint64_t) : 0);
        memcpy(span.data, source + done, body);
        if (body != span.length)
            rp__copy_last_word(span.data + body, source + done + body);
        done += span.length;
    }
    rp__dma_end();
}
