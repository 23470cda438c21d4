#include "soft/check/region.h"

#include <errno.h>
#include <stdlib.h>

#include "base/api.h"
#include "base/fd.h"
#include "base/sparse.h"
#include "core/mapping.h"
#include "core/qp.h"
#include "soft/check/annotate.h"
#include "soft/check/site.h"
#include "soft/device.h"

#define SPARE_STAGING_MAX ((size_t)16 << 20)

static struct check_region *region_of(const rp_mr *mr)
{
    return CHECK_STATE(struct check_region, mr);
}

static void free_staging(rp_mr *staging)
{
    if (staging != NULL)
        rp__sparse_free(staging->data, staging->length);
    free(staging);
}

/* A spare one that is long enough, or a new one. Null sets the error message. */
static rp_mr *take_staging(struct check_device *device, size_t length)
{
    for (size_t i = 0; i < CHECK_SPARE_STAGINGS; i++) {
        rp_mr *spare = device->spare_stagings[i];
        if (spare != NULL && spare->length >= length && spare->length / 2 < length) {
            device->spare_stagings[i] = NULL;
            return spare;
        }
    }
    rp_mr *staging = aligned_alloc(RP__CACHE_LINE, check_state_offset(device, RP__KIND_MR));
    if (staging == NULL) {
        rp__fail_errno(ENOMEM, "cannot allocate a region's staging area");
        return NULL;
    }
    *staging = (rp_mr){.data = rp__sparse_alloc(length), .length = length};
    if (staging->data != NULL)
        return staging;
    free(staging);
    return NULL;
}

/* Core never sees this region, so it is in no list and no count. */
static rp_status add_staging(struct check_device *device, const rp_mr *mr)
{
    rp_mr *staging = take_staging(device, 2 * mr->length);
    if (staging == NULL)
        return RP_ERR_NO_MEMORY;
    const rp_mr model = {
        .object = {.device = device->device, .kind = RP__KIND_MR, .id = mr->object.id},
        .pd = mr->pd,
        .origin = RP__MR_REGISTERED,
        .access = RP_ACCESS_LOCAL_WRITE,
        .data = staging->data,
        .addr = (uintptr_t)staging->data,
        .length = staging->length};
    memset(staging, 0, check_state_offset(device, RP__KIND_MR));
    *staging = model;
    const rp_status status = device->inner->mr_register(staging);
    if (status == RP_OK)
        region_of(mr)->staging = staging;
    else
        free_staging(staging);
    return status;
}

/* A program that registers memory for each message would otherwise fault in new pages each time.
 * Returns what is left to free, or null. */
static rp_mr *remove_staging(struct check_device *device, rp_mr *staging)
{
    /* No peer has a right to it, so this cannot be busy. */
    device->inner->mr_destroy(staging);
    if (staging->length > SPARE_STAGING_MAX)
        return staging;
    rp_mr **slot = &device->spare_stagings[device->stagings_removed++ % CHECK_SPARE_STAGINGS];
    rp_mr *oldest = *slot;
    *slot = staging;
    return oldest;
}

void rp__check_regions_close(struct check_device *device)
{
    for (size_t i = 0; i < CHECK_SPARE_STAGINGS; i++)
        free_staging(device->spare_stagings[i]);
}

static rp_status begin(rp_mr *mr, const void *caller)
{
    struct check_region *region = region_of(mr);
    rp__lock_hold hold = rp__lock(&rp__check_lock);
    region->site = rp__site_here(caller);
    rp__unlock(&rp__check_lock, hold);
    region->mr = mr;
    region->access = mr->access;
    region->foreign = mr->origin == RP__MR_REGISTERED || mr->in_place;
    while ((mr->length - 1) >> region->stripe_shift >= CHECK_STRIPES)
        region->stripe_shift++;
    rp__list_init(&region->spans);
    return add_staging(check_device_of(&mr->object), mr);
}

/* `status` is what the transport said of the region itself. */
static rp_status finish(const rp_mr *mr, rp_status status)
{
    struct check_device *device = check_device_of(&mr->object);
    struct check_region *region = region_of(mr);
    if (status != RP_OK) {
        free_staging(remove_staging(device, region->staging));
        return status;
    }
    /* Valgrind cannot see a peer's writes. */
    if ((mr->access & (RP_ACCESS_REMOTE_WRITE | RP_ACCESS_REMOTE_ATOMIC)) != 0)
        check_define(mr->data, mr->length);
    device->regions[rp__key_index(mr->lkey)] = region;
    return RP_OK;
}

/* The transport is shown no remote rights, so peers cannot reach the memory behind this process's
 * back. It passes their requests to the responder, whose table has the real rights. */
rp_status rp__check_mr_register(rp_mr *mr)
{
    struct check_region *region = region_of(mr);
    RP__TRY(begin(mr, __builtin_return_address(0)));
    mr->access &= ~RP__REMOTE_ACCESS;
    const rp_status status = check_device_of(&mr->object)->inner->mr_register(mr);
    mr->access = region->access;
    if (status == RP_OK) {
        soft_device_of(&mr->object)->regions.entries[rp__key_index(mr->lkey)].access = mr->access;
        rp__page_watch_start(&region->watch, mr->data, mr->length);
    }
    return finish(mr, status);
}

rp_status rp__check_mr_import(rp_mr *mr, int fd)
{
    if (mr->in_place)
        rp__page_watches_suspend();
    RP__TRY(begin(mr, __builtin_return_address(0)));
    return finish(mr, check_device_of(&mr->object)->inner->mr_import(mr, fd));
}

/* To the transport, guarded memory is an imported file. */
rp_status rp__check_mr_alloc(rp_mr *mr)
{
    const struct rp__device_ops *inner = check_device_of(&mr->object)->inner;
    struct check_region *region = region_of(mr);
    RP__TRY(begin(mr, __builtin_return_address(0)));
    region->guarded =
        (struct rp__guarded){.length = mr->length, .id = mr->object.id, .site = region->site};
    int fd = rp__guarded_create(&region->guarded);
    if (fd < 0)
        return finish(mr, inner->mr_alloc(mr));
    mr->data = region->guarded.data;
    mr->addr = (uintptr_t)mr->data;
    mr->origin = RP__MR_IMPORTED;
    const rp_status status = inner->mr_import(mr, fd);
    mr->origin = RP__MR_ALLOCATED;
    rp__fd_close(&fd);
    if (status != RP_OK)
        rp__guarded_destroy(&region->guarded);
    return finish(mr, status);
}

static void withdraw(const struct check_device *device, struct check_region *region)
{
    struct check_region *_Atomic *entry = &device->regions[rp__key_index(region->mr->lkey)];
    rp__lock_hold hold = rp__lock(&rp__check_lock);
    *entry = NULL;
    RP__LIST_EACH (node, &region->spans) {
        struct check_span *span = RP__CONTAINER(node, struct check_span, node);
        span->deregistered = true;
        check_span_release(span);
    }
    rp__unlock(&rp__check_lock, hold);
}

rp_status rp__check_mr_destroy(rp_mr *mr)
{
    struct check_device *device = check_device_of(&mr->object);
    struct check_region *region = region_of(mr);
    const enum rp__mr_origin origin = mr->origin;
    withdraw(device, region);
    if (region->guarded.data != NULL)
        mr->origin = RP__MR_IMPORTED;
    const rp_status status = device->inner->mr_destroy(mr);
    mr->origin = origin;
    if (status != RP_OK)
        return status;
    rp__page_watch_stop(&region->watch);
    rp_mr *unwanted = remove_staging(device, region->staging);
    rp__device_unlock(device->device);
    free_staging(unwanted);
    if (region->guarded.data != NULL)
        rp__guarded_destroy(&region->guarded);
    rp__device_relock(device->device);
    return RP_OK;
}

struct check_region *rp__check_region(const struct check_device *device, uint32_t key)
{
    struct check_region *region = device->regions[rp__key_index(key)];
    return region != NULL && region->mr->lkey == key ? region : NULL;
}

bool rp__check_is_lost(const struct check_region *region, const uint8_t *data, uint32_t length)
{
    return region->foreign && rp__page_watch_lost(&region->watch, data, length);
}

bool rp__check_is_writable(const struct check_region *region, const uint8_t *data, uint32_t length)
{
    if (!region->foreign)
        return true;
    const int saved_errno = errno;
    rp__cancel_defer();
    const bool writable = rp__mapping_check(data, length, RP_ACCESS_LOCAL_WRITE).what == NULL;
    rp__cancel_allow();
    errno = saved_errno;
    return writable;
}

static size_t stripe_of(const struct check_region *region, const uint8_t *byte)
{
    return (size_t)(byte - region->mr->data) >> region->stripe_shift;
}

void rp__check_count_peer_write(struct check_region *region, const uint8_t *data, uint32_t length)
{
    if (!region->peer_wrote)
        region->peer_wrote = true;
    for (size_t i = stripe_of(region, data); i <= stripe_of(region, data + length - 1); i++)
        region->peer_writes[i]++;
}

uint32_t rp__check_peer_writes(const struct check_region *region, const uint8_t *data,
                               uint32_t length)
{
    uint32_t sum = 0;
    if (!region->peer_wrote)
        return 0;
    for (size_t i = stripe_of(region, data); i <= stripe_of(region, data + length - 1); i++)
        sum += region->peer_writes[i];
    return sum;
}
