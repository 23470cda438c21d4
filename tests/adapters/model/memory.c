/* The model's protection domains and regions, and the checks on keys. */
#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "model.h"

#undef ibv_reg_mr

struct region {
    struct ibv_mr verbs;
    LIST_ENTRY(region) link;
    uint64_t iova;
    unsigned int access;
    bool owns_mapping;
};

static LIST_HEAD(, region) regions;

static size_t page_offset(uint64_t address)
{
    return address % (size_t)sysconf(_SC_PAGESIZE);
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    struct ibv_pd *pd = model_alloc(sizeof *pd);
    pd->context = context;
    return pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
    MODEL_LOCKED;
    for (const struct region *r = LIST_FIRST(&regions); r != NULL; r = LIST_NEXT(r, link))
        if (r->verbs.pd == pd)
            return EBUSY;
    free(pd);
    return 0;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
                                unsigned int access)
{
    static uint32_t last_key;
    MODEL_LOCKED;
    const struct profile *profile = profile_of(pd->context);
    const size_t offset = page_offset((uintptr_t)addr);
    const bool on_demand = (access & IBV_ACCESS_ON_DEMAND) != 0;
    const bool peer_writes = (access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) != 0;
    if (offset != page_offset(iova) || (peer_writes && (access & IBV_ACCESS_LOCAL_WRITE) == 0) ||
        (on_demand && !profile->has_on_demand_paging))
        return null_with(EINVAL);
    if ((access & profile->refused_access) != 0)
        return null_with(profile->refused_access_error);
    if (!on_demand && msync((char *)addr - offset, length + offset, MS_ASYNC) != 0)
        return null_with(EFAULT);
    struct region *region = model_alloc(sizeof *region);
    last_key += 0x100;
    region->verbs = (struct ibv_mr){pd->context, pd, addr, length, 0, last_key, last_key};
    region->iova = iova;
    region->access = access;
    LIST_INSERT_HEAD(&regions, region, link);
    return &region->verbs;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access)
{
    return ibv_reg_mr_iova2(pd, addr, length, (uintptr_t)addr, (unsigned int)access);
}

/* Any file that can be mapped stands in for a dma-buf. */
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova,
                                 int fd, int access)
{
    const size_t lead = page_offset(offset);
    if (!profile_of(pd->context)->has_dma_buf)
        return null_with(EOPNOTSUPP);
    char *pages =
        mmap(NULL, lead + length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, (off_t)(offset - lead));
    if (pages == MAP_FAILED)
        return NULL;
    struct ibv_mr *mr = ibv_reg_mr_iova2(pd, pages + lead, length, iova, (unsigned int)access);
    if (mr != NULL)
        ((struct region *)mr)->owns_mapping = true;
    else
        munmap(pages, lead + length);
    return mr;
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
    MODEL_LOCKED;
    struct region *region = (struct region *)mr;
    const size_t lead = page_offset((uintptr_t)mr->addr);
    if (region->owns_mapping)
        munmap((char *)mr->addr - lead, lead + mr->length);
    LIST_REMOVE(region, link);
    free(region);
    return 0;
}

static uint8_t *locate(const struct ibv_pd *pd, const struct ibv_sge *sge, unsigned int rights,
                       bool by_iova)
{
    const struct region *region = LIST_FIRST(&regions);
    while (region != NULL && region->verbs.lkey != sge->lkey)
        region = LIST_NEXT(region, link);
    if (region == NULL || region->verbs.pd != pd || (region->access & rights) != rights)
        return NULL;
    const uint64_t offset = sge->addr - (by_iova ? region->iova : (uintptr_t)region->verbs.addr);
    if (offset > region->verbs.length || sge->length > region->verbs.length - offset)
        return NULL;
    return (uint8_t *)region->verbs.addr + offset;
}

uint8_t *memory_local(const struct ibv_pd *pd, const struct ibv_sge *sge, unsigned int rights)
{
    return locate(pd, sge, rights, !profile_of(pd->context)->local_keys_ignore_iova);
}

uint8_t *memory_remote(const struct ibv_pd *pd, const struct ibv_sge *sge, unsigned int rights)
{
    return locate(pd, sge, rights, true);
}
