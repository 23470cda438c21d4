#include "proxy/client/memory.h"

#include <errno.h>
#include <search.h>

#include "base/api.h"
#include "config/settings.h"
#include "proxy/client/calls.h"
#include "proxy/client/rings.h"

#define REMOTE_ACCESS (RP_ACCESS_REMOTE_WRITE | RP_ACCESS_REMOTE_READ | RP_ACCESS_REMOTE_ATOMIC)
/* Each key takes a descriptor in the daemon, and an adapter pins the pool again for it. */
#define RECEIVE_KEYS_MAX 32

rp_status rp__proxy_pd_create(rp_pd *base)
{
    struct proxy_pd *pd = (struct proxy_pd *)base;
    struct rp__proxy_call call;
    struct rp__proxy_reply reply;
    RP__TRY(rp__proxy_call(device_of(&base->object),
                           rp__proxy_prepare(&call, RP__PROXY_PD_CREATE, 0), &reply));
    pd->handle = reply.handle;
    rp__pool_init(&pd->sends, pd);
    rp__pool_init(&pd->receives, pd);
    return RP_OK;
}

void rp__proxy_pd_destroy(rp_pd *base)
{
    struct proxy_pd *pd = (struct proxy_pd *)base;
    rp__pool_close(&pd->sends);
    rp__pool_close(&pd->receives);
    rp__proxy_destroy(device_of(&base->object), RP__PROXY_PD, pd->handle);
}

static rp_status share(struct proxy_mr *mr, struct proxy_memory *memory, uint64_t offset)
{
    struct rp__proxy_reply reply;
    const struct rp__proxy_call call =
        rp__proxy_bind_call((struct proxy_pd *)mr->base.pd, memory, offset, &mr->base);
    RP__TRY(rp__proxy_call(memory->device, &call, &reply));
    memory->users++;
    mr->memory = memory;
    mr->offset = offset;
    mr->handle = reply.handle;
    mr->real_lkey = reply.mr.lkey;
    mr->base.rkey = reply.mr.rkey;
    if (reply.mr.remote_addr != 0)
        mr->base.addr = reply.mr.remote_addr;
    return RP_OK;
}

/* Ranges that overlap are equal. Those in the tree are separate mappings, so they never do. */
static int compare_ranges(const void *left, const void *right)
{
    const rp_mr *a = left;
    const rp_mr *b = right;
    if ((uintptr_t)a->data + a->length <= (uintptr_t)b->data)
        return -1;
    return (uintptr_t)b->data + b->length <= (uintptr_t)a->data;
}

static bool owns_mapping(const rp_mr *mr)
{
    return mr->origin != RP__MR_REGISTERED && !mr->in_place;
}

/* Gives the region its lkey, or destroys it. */
static rp_status publish(struct proxy_mr *mr)
{
    struct proxy_device *device = device_of(&mr->base.object);
    rp__lock_visit(&device->lock);
    rp_status status = rp__handles_add(&device->mrs, mr, &mr->base.lkey);
    if (status == RP_OK)
        rp__regions_add(&device->regions, &mr->base, mr->memory != NULL ? mr->real_lkey : 0);
    rp__unlock(&device->lock, NULL);
    if (status == RP_OK && owns_mapping(&mr->base) &&
        tsearch(&mr->base, &device->shared_regions, compare_ranges) == NULL)
        status = rp__fail_errno(ENOMEM, "cannot make a region");
    if (status != RP_OK)
        rp__proxy_mr_destroy(&mr->base);
    return status;
}

static rp_status share_own(struct proxy_mr *mr, struct proxy_memory *memory, uint64_t offset)
{
    const rp_status status = share(mr, memory, offset);
    rp__proxy_memory_drop(memory);
    return status == RP_OK ? publish(mr) : status;
}

rp_status rp__proxy_mr_alloc(rp_mr *base)
{
    struct proxy_memory *memory = NULL;
    RP__TRY(rp__proxy_memory_create(device_of(&base->object), base->length, -1, 0, &memory));
    const struct rp__link_mapping *mapping = &memory->mapping;
    rp_status status = RP_OK;
    if (memory->device->link->coherent) {
        rp__device_unlock(base->object.device); /* each of these may touch every page */
        status = rp__segment_mark_used(mapping->base, mapping->size);
        if (status == RP_OK && rp__setting(RP__SETTING_SHM_HUGE_PAGES) != 0)
            rp__segment_make_huge(mapping->base, mapping->size);
        rp__device_relock(base->object.device);
    }
    if (status != RP_OK) {
        rp__proxy_memory_drop(memory);
        return status;
    }
    base->data = memory->mapping.base;
    base->addr = (uintptr_t)base->data;
    return share_own((struct proxy_mr *)base, memory, 0);
}

rp_status rp__proxy_mr_import(rp_mr *base, int fd)
{
    struct proxy_device *device = device_of(&base->object);
    /* A daemon of revision 0 counts everything before the region against the quota, and moved pages
     * lie terabytes into their file. */
    const uint64_t lead =
        device->revision == 0 ? base->file_offset : base->file_offset % (uint64_t)getpagesize();
    struct proxy_memory *memory = NULL;
    const rp_status status =
        rp__proxy_memory_create(device, lead + base->length, fd, base->file_offset - lead, &memory);
    if (status != RP_OK && base->in_place && device->revision == 0)
        return rp_fail(RP_ERR_UNSUPPORTED,
                       "cannot register moved pages on %s: the daemon is too old for them; upgrade "
                       "it, or get the memory from rp_mr_alloc",
                       device->base.info.name);
    return status == RP_OK ? share_own((struct proxy_mr *)base, memory, lead) : status;
}

/* The allocated or imported region that a range lies wholly inside, or null. */
static const struct proxy_mr *find_host(struct proxy_device *device, const rp_mr *range)
{
    const rp_mr *const *found = tfind(range, &device->shared_regions, compare_ranges);
    if (found == NULL || range->data < (*found)->data ||
        range->data + range->length > (*found)->data + (*found)->length)
        return NULL;
    return (const struct proxy_mr *)*found;
}

/* Gives a staged region a key of its own to the receive pool. Destroying the region revokes that
 * key, so a receive still posted fails on the device, and its sender hears of it. */
static void take_receive_key(struct proxy_mr *mr, struct proxy_pd *pd)
{
    const struct rp__proxy_call call = rp__pool_bind_call(&pd->receives, pd->receives.home);
    struct rp__proxy_reply reply;
    if (pd->receive_keys >= RECEIVE_KEYS_MAX ||
        rp__proxy_call(device_of(&mr->base.object), &call, &reply) != RP_OK)
        return;
    mr->handle = reply.handle;
    mr->real_lkey = reply.mr.lkey;
    pd->receive_keys++;
}

static rp_status stage(struct proxy_mr *mr)
{
    struct proxy_pd *pd = (struct proxy_pd *)mr->base.pd;
    RP__TRY(rp__pool_open(&pd->sends));
    if ((mr->base.access & RP_ACCESS_LOCAL_WRITE) != 0) {
        RP__TRY(rp__pool_open(&pd->receives));
        take_receive_key(mr, pd);
    }
    RP__TRY(publish(mr));
    mr->base.rkey = ~mr->base.lkey; /* any will do: no peer can reach these addresses */
    return RP_OK;
}

rp_status rp__proxy_mr_register(rp_mr *base)
{
    struct proxy_device *device = device_of(&base->object);
    struct proxy_mr *mr = (struct proxy_mr *)base;
    const bool remote = (base->access & REMOTE_ACCESS) != 0;
    const struct proxy_mr *host = find_host(device, base);
    if (host != NULL) {
        const rp_status status =
            share(mr, host->memory, host->offset + (uint64_t)(base->data - host->base.data));
        if (status == RP_OK || remote)
            return status == RP_OK ? publish(mr) : status;
    }
    if (remote)
        return rp_fail(
            RP_ERR_UNSUPPORTED,
            "cannot register memory with remote rights on %s: the daemon cannot reach this "
            "process's private pages or unsealed files; get the memory from rp_mr_alloc%s",
            device->base.info.name,
            device->link->coherent ? ", or move private pages with RP_ACCESS_MOVE_PAGES" : "");
    return stage(mr);
}

rp_status rp__proxy_mr_destroy(rp_mr *base)
{
    struct proxy_device *device = device_of(&base->object);
    struct proxy_mr *mr = (struct proxy_mr *)base;
    struct proxy_pd *pd = (struct proxy_pd *)base->pd;
    struct rp__proxy_call call;
    rp__proxy_prepare(&call, RP__PROXY_DESTROY, mr->handle)->number = RP__PROXY_MR;
    const rp_status status = mr->handle != 0 ? rp__proxy_call(device, &call, NULL) : RP_OK;
    if (status != RP_OK && device->control.ending.status == RP_OK)
        return status;
    if (mr->memory == NULL) {
        pd->receive_keys -= mr->handle != 0;
        rp__lock_visit(&device->lock);
        const bool staging = mr->was_staged_target &&
                             (rp__pool_in_use(&pd->sends) || rp__pool_in_use(&pd->receives));
        const uint32_t cq = mr->target_cq;
        rp__unlock(&device->lock, NULL);
        /* What has arrived by now still reaches the caller's buffer. */
        if (staging && device->control.ending.status == RP_OK)
            rp__proxy_collect(device, cq);
    }
    rp__lock_visit(&device->lock);
    rp__handles_remove(&device->mrs, base->lkey);
    if (base->lkey != 0)
        rp__regions_remove(&device->regions, base->lkey);
    rp__unlock(&device->lock, NULL);
    if (owns_mapping(base))
        tdelete(base, &device->shared_regions, compare_ranges);
    if (mr->memory == NULL)
        return RP_OK;
    if (mr->memory->users == 1 && mr->memory->mapping.base != NULL) {
        rp__device_unlock(&device->base); /* unmapping takes time in proportion to the size */
        device->link->unmap(&mr->memory->mapping);
        rp__device_relock(&device->base);
        mr->memory->mapping.base = NULL;
    }
    rp__proxy_memory_drop(mr->memory);
    return RP_OK;
}
