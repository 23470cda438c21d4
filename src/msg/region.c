#include "msg/region.h"

#include <stdlib.h>

#include "mem/range_tree.h"
#include "msg/channel.h"

#define LENDABLE (RP_ACCESS_LOCAL_WRITE | RP_ACCESS_REMOTE_READ)

struct region {
    struct rp__range range;
    struct rp__list node;
    /* What rp_hub_alloc() made. It owns the memory, so it outlives its context's retirement. */
    rp_mr *home;
    struct rp__hub_context *home_context;
    rp_mr *registrations[RP_HUB_DEVICES_MAX]; /* on the other contexts, made when first needed */
};

struct stuck_pin {
    struct rp__list node;
    rp_mr *mr;
    struct rp__hub_context *context;
};

static struct region *find_region(const rp_hub *hub, const void *data, size_t length)
{
    struct rp__range *range =
        rp__range_find_spanning(hub->region_tree, (uintptr_t)data, (uintptr_t)data + length, false);
    return range != NULL ? RP__CONTAINER(range, struct region, range) : NULL;
}

bool rp__memory_is_large(const rp_hub *hub, const uint8_t *data, uint32_t length)
{
    return length >= hub->other_memory_threshold ||
           (length >= hub->hub_memory_threshold && find_region(hub, data, length) != NULL);
}

bool rp__memory_suits_rdma(const struct rp__hub_context *context, const uint8_t *data,
                           uint32_t length)
{
    if (!rp__memory_is_large(context->hub, data, length))
        return false;
    if (context->lends_registered)
        return true;
    const struct region *region = find_region(context->hub, data, length);
    return region != NULL && region->home_context == context;
}

static rp_status region_on_context(struct region *region, struct rp__hub_context *context,
                                   rp_mr **mr)
{
    rp_mr **kept =
        region->home_context == context ? &region->home : &region->registrations[context->index];
    if (*kept == NULL)
        RP__TRY(rp_mr_register(context->pd, (void *)region->range.start,
                               region->range.end - region->range.start,
                               context->lends_registered ? LENDABLE : RP_ACCESS_LOCAL_WRITE, kept));
    *mr = *kept;
    return RP_OK;
}

rp_status rp__pin(struct rp__hub_context *context, const uint8_t *data, uint32_t length, bool lend,
                  struct rp__pin *pin)
{
    struct region *region = find_region(context->hub, data, length);
    rp_mr *mr = NULL;
    if (region != NULL)
        RP__TRY(region_on_context(region, context, &mr));
    else
        RP__TRY(rp_mr_register(context->pd, (void *)data, length,
                               lend ? RP_ACCESS_REMOTE_READ : RP_ACCESS_LOCAL_WRITE, &mr));
    *pin =
        (struct rp__pin){.sge = rp_mr_sge(mr, (size_t)(data - (uint8_t *)rp_mr_data(mr)), length),
                         .rkey = rp_mr_rkey(mr),
                         .temporary = region == NULL ? mr : NULL,
                         .context = context};
    return RP_OK;
}

/* The keys are void even if a stopped peer delays the rest. */
static void deregister(struct rp__hub_context *context, rp_mr *mr)
{
    if (rp_mr_destroy(mr) == RP_OK)
        return;
    struct stuck_pin *stuck = malloc(sizeof(*stuck));
    if (stuck == NULL) {
        RP_LOG(RP_LOG_WARN, "a region is left behind: %s", rp_last_error());
        return;
    }
    *stuck = (struct stuck_pin){.mr = mr, .context = context};
    context->users++;
    rp__list_append(&context->hub->stuck_pins, &stuck->node);
}

void rp__unpin(struct rp__pin *pin)
{
    if (pin->temporary != NULL)
        deregister(pin->context, pin->temporary);
    *pin = (struct rp__pin){.temporary = NULL};
}

bool rp__release_stuck_pins(rp_hub *hub)
{
    RP__LIST_EACH (node, &hub->stuck_pins) {
        struct stuck_pin *stuck = RP__CONTAINER(node, struct stuck_pin, node);
        if (rp_mr_destroy(stuck->mr) != RP_OK)
            continue;
        stuck->context->users--;
        rp__list_remove(node);
        free(stuck);
    }
    return rp__list_empty(&hub->stuck_pins);
}

void rp__regions_leave_context(struct rp__hub_context *context)
{
    RP__LIST_EACH (node, &context->hub->regions) {
        struct region *region = RP__CONTAINER(node, struct region, node);
        deregister(context, region->registrations[context->index]);
        region->registrations[context->index] = NULL;
    }
}

static void adopt(rp_hub *hub, struct region *region, void *memory, size_t length)
{
    region->range.start = (uintptr_t)memory;
    region->range.end = (uintptr_t)memory + length;
    hub->region_tree = rp__range_insert(hub->region_tree, &region->range);
    rp__list_append(&hub->regions, &region->node);
}

static rp_status allocate(struct rp__call *call, struct region *region, size_t length)
{
    struct rp__hub_context *context = rp__hub_any_context(call->hub);
    if (context == NULL)
        return RP_ERR_DEVICE_LOST;
    /* Zeroing and pinning a lot of memory must not hold up the channels. */
    context->users++;
    rp__call_leave(call);
    const rp_status status = rp_mr_alloc(context->pd, length, LENDABLE, &region->home);
    rp__call_relock(call);
    if (status != RP_OK) {
        context->users--;
        return status;
    }
    region->home_context = context;
    adopt(call->hub, region, rp_mr_data(region->home), length);
    return RP_OK;
}

static rp_status enlist(rp_hub *hub, struct region *region, void *memory, size_t length)
{
    const uintptr_t start = (uintptr_t)memory;
    if (start + length <= start)
        return rp_fail(RP_ERR_INVALID,
                       "cannot register %zu bytes at %p: the range is empty or wraps", length,
                       memory);
    if (rp__range_find_spanning(hub->region_tree, start + length - 1, start + 1, false) != NULL)
        return rp_fail(RP_ERR_BUSY, "cannot register %zu bytes at %p: some are hub memory already",
                       length, memory);
    struct rp__hub_context *context = rp__hub_any_context(hub);
    if (context == NULL)
        return RP_ERR_DEVICE_LOST;
    rp_mr *mr = NULL;
    region->range = (struct rp__range){.start = start, .end = start + length};
    RP__TRY(region_on_context(region, context, &mr));
    adopt(hub, region, memory, length);
    return RP_OK;
}

/* Allocates if `*memory` is null. */
static rp_status add_region(rp_hub *hub, void **memory, size_t length)
{
    RP__TRY(rp__hub_check_process(hub));
    struct region *region = calloc(1, sizeof(*region));
    if (region == NULL)
        return rp_fail(RP_ERR_NO_MEMORY, "no memory to describe hub memory");
    struct rp__call call = rp__call_enter(hub, 0);
    const rp_status status =
        *memory == NULL ? allocate(&call, region, length) : enlist(hub, region, *memory, length);
    if (rp__list_linked(&region->node))
        *memory = (void *)region->range.start;
    else
        free(region);
    rp__call_leave(&call);
    return status;
}

rp_status rp_hub_alloc(rp_hub *hub, size_t length, void **memory)
{
    RP__REQUIRE(hub);
    RP__REQUIRE(memory);
    void *allocated = NULL;
    RP__TRY(RP__TRACED(add_region(hub, &allocated, length)));
    *memory = allocated;
    return RP_OK;
}

rp_status rp_hub_register(rp_hub *hub, void *memory, size_t length)
{
    RP__REQUIRE(hub);
    RP__REQUIRE(memory);
    return RP__TRACED(add_region(hub, &memory, length));
}

static bool holds(const struct region *region, const uint8_t *data)
{
    return (uintptr_t)data >= region->range.start && (uintptr_t)data < region->range.end;
}

static rp_status remove_region(rp_hub *hub, void *memory)
{
    struct region *region = find_region(hub, memory, 1);
    if (region == NULL || region->range.start != (uintptr_t)memory)
        return rp_fail(RP_ERR_NOT_FOUND, "cannot free %p: no hub memory starts there", memory);
    RP__LIST_EACH (node, &hub->channels) {
        const rp_channel *channel = RP__CONTAINER(node, rp_channel, hub_node);
        if (holds(region, channel->out.data) || holds(region, channel->request.buffer))
            return rp_fail(RP_ERR_BUSY, "cannot free %p: a transfer with %s uses it", memory,
                           channel->peer_address);
    }
    for (uint32_t i = 0; i < RP_HUB_DEVICES_MAX; i++) {
        RP__TRY(rp_mr_destroy(region->registrations[i]));
        region->registrations[i] = NULL;
    }
    RP__TRY(rp_mr_destroy(region->home));
    if (region->home_context != NULL)
        region->home_context->users--;
    hub->region_tree = rp__range_remove(hub->region_tree, &region->range);
    rp__list_remove(&region->node);
    free(region);
    return RP_OK;
}

rp_status rp_hub_free(rp_hub *hub, void *memory)
{
    RP__REQUIRE(hub);
    if (memory == NULL)
        return RP_OK;
    RP__TRY(rp__hub_check_process(hub));
    struct rp__call call = rp__call_enter(hub, 0);
    const rp_status status = RP__TRACED(remove_region(hub, memory));
    rp__call_leave(&call);
    return status;
}
