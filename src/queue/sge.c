#include "queue/sge.h"

#include "base/sparse.h"
#include "core/post.h"

#define REGION_TABLE_SIZE (RP__REGIONS_MAX * sizeof(struct rp__region))

rp_status rp__regions_init(struct rp__regions *regions)
{
    regions->entries = rp__sparse_alloc(REGION_TABLE_SIZE);
    return regions->entries != NULL ? RP_OK : RP_ERR_NO_MEMORY;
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
    atomic_store(&regions->entries[rp__key_index(key)].key, 0);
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
        return rp__iov_check(iov, regions, pd, wr->sges, wr->sge_count,
                             rp__opcode_fetches(wr->opcode) ? RP_ACCESS_LOCAL_WRITE : 0);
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
