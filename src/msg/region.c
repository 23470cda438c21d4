#include "msg/region.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/range_tree.h"

#define LENDABLE (RP_ACCESS_LOCAL_WRITE | RP_ACCESS_REMOTE_READ)

enum registration_state { REGISTERING, HELD, RELEASING };

/* A memory region that is made and destroyed by a job. It is a user of its context. */
struct rp__registration {
    struct rp__job job;
    struct rp__hub_context *context;
    struct rp__pin *pin; /* to tell; null if nobody waits */
    enum registration_state state;
    bool running;
    bool for_helper; /* the job waits for rp__pin_help(), and is in no queue */
    void *start;
    size_t length;
    uint32_t access;
    rp_mr *mr; /* null if registering failed */
};

struct rp__region {
    struct rp__range range;
    struct rp__list node;
    uint32_t transfers;
    bool changing; /* a call is registering or freeing it, with the lock released */
    /* What rp_hub_alloc() made. It owns the memory, so it outlives its context's retirement. */
    struct rp__registration *home;
    struct rp__registration *others[RP_HUB_DEVICES_MAX]; /* made when first needed */
};

static void registration_free(struct rp__registration *registration)
{
    rp__context_put(registration->context);
    free(registration);
}

/* A rendezvous tells the peer the region's address. A peer on TCP is not trusted with this
 * process's layout, so there every region starts in page 1; the proxy reserves the address 0. */
static rp_status register_memory(const struct rp__hub_context *context, void *start, size_t length,
                                 uint32_t access, rp_mr **mr)
{
    if (!context->is_tcp)
        return rp_mr_register(context->pd, start, length, access, mr);
    const uintptr_t page = (uintptr_t)getpagesize();
    return rp_mr_register_iova(context->pd, start, length, page + (uintptr_t)start % page, access,
                               mr);
}

static void run_registration(struct rp__job *job)
{
    struct rp__registration *registration = RP__CONTAINER(job, struct rp__registration, job);
    struct rp__hub_context *context = registration->context;
    registration->running = true;
    registration->for_helper = false;
    if (registration->state == REGISTERING) {
        rp__hub_release(context->hub);
        if (register_memory(context, registration->start, registration->length,
                            registration->access, &registration->mr) != RP_OK)
            RP_LOG(RP_LOG_MEM, "a segment goes in frames instead: %s", rp_last_error());
        rp__hub_acquire(context->hub);
    }
    rp_status status = RP_OK;
    if (registration->state == RELEASING) {
        rp__hub_release(context->hub);
        status = rp_mr_destroy(registration->mr);
        rp__hub_acquire(context->hub);
    }
    registration->running = false;
    struct rp__pin *pin = registration->pin;
    if (registration->state == REGISTERING) {
        registration->state = HELD;
    } else {
        if (pin != NULL)
            pin->registration = NULL;
        registration->pin = NULL;
        /* After a failure the keys are void already, and only the freeing has to wait. */
        if (status == RP_OK) {
            registration_free(registration);
        } else {
            rp__list_append(&context->owner->parked, &job->node);
            rp__context_tidy(context);
        }
    }
    if (pin != NULL)
        pin->changed(pin->channel);
}

static struct rp__registration *registration_create(struct rp__hub_context *context,
                                                    const void *start, size_t length,
                                                    uint32_t access)
{
    struct rp__registration *registration = malloc(sizeof(*registration));
    if (registration == NULL)
        return NULL;
    *registration = (struct rp__registration){.job.run = run_registration,
                                              .context = context,
                                              .start = (void *)start,
                                              .length = length,
                                              .access = access};
    context->users++;
    return registration;
}

static void submit(struct rp__registration *registration)
{
    const struct rp__hub_context *context = registration->context;
    if (registration->running)
        return;
    rp__list_remove(&registration->job.node);
    registration->for_helper =
        registration->pin != NULL && registration->pin->has_helper && !context->is_proxied;
    if (!registration->for_helper)
        rp__worker_submit_urgent(&context->owner->worker, &registration->job);
}

static void release(struct rp__registration *registration)
{
    registration->state = RELEASING;
    submit(registration);
}

bool rp__pin_help(struct rp__pin *pin, struct rp__call *call)
{
    if (pin->registration == NULL || !pin->registration->for_helper)
        return false;
    struct rp__registration *registration = pin->registration;
    registration->running = true;
    registration->for_helper = false;
    rp__call_drop_bias(call);
    run_registration(&registration->job);
    return true;
}

void rp__unpin(struct rp__pin *pin)
{
    if (pin->registration != NULL && pin->registration->state != RELEASING)
        release(pin->registration);
}

void rp__pin_abandon(struct rp__pin *pin, struct rp__list *later)
{
    struct rp__registration *registration = pin->registration;
    if (registration == NULL)
        return;
    pin->registration = NULL;
    registration->pin = NULL;
    if (later != NULL && registration->state == HELD) {
        registration->state = RELEASING;
        rp__list_append(later, &registration->job.node);
    } else {
        release(registration);
    }
}

static bool in_hub_memory(struct rp__bytes bytes)
{
    return bytes.region != NULL && (uintptr_t)bytes.data + bytes.length <= bytes.region->range.end;
}

static bool is_home(const struct rp__region *region, const struct rp__hub_context *context)
{
    return region->home != NULL && region->home->context == context;
}

bool rp__bytes_are_large(const rp_hub *hub, struct rp__bytes bytes)
{
    return bytes.length >= hub->memory.other_threshold ||
           (bytes.length >= hub->memory.threshold && in_hub_memory(bytes));
}

bool rp__bytes_suit_rdma(const struct rp__hub_context *context, struct rp__bytes bytes)
{
    return rp__bytes_are_large(context->hub, bytes) &&
           ((context->caps & RP_CAP_REMOTE_REGISTERED) != 0 ||
            (in_hub_memory(bytes) && is_home(bytes.region, context)));
}

bool rp__bytes_suit_landing(const struct rp__hub_context *context, struct rp__bytes bytes)
{
    return !context->is_proxied || (in_hub_memory(bytes) && is_home(bytes.region, context));
}

static uint32_t region_access(const struct rp__hub_context *context)
{
    return (context->caps & RP_CAP_REMOTE_REGISTERED) != 0 ? LENDABLE : RP_ACCESS_LOCAL_WRITE;
}

static rp_status address(struct rp__pin *pin, const struct rp__registration *registration,
                         struct rp__bytes bytes)
{
    const size_t offset = (size_t)(bytes.data - (const uint8_t *)registration->start);
    pin->sge = rp_mr_sge(registration->mr, offset, bytes.length);
    pin->rkey = rp_mr_rkey(registration->mr);
    return RP_OK;
}

rp_status rp__pin(struct rp__pin *pin, struct rp__hub_context *context, struct rp__bytes bytes,
                  bool lend)
{
    /* Where a read's target needs remote write, only the segment itself is opened to that. */
    const bool needs_remote_write = !lend && (context->caps & RP_CAP_READ_TO_LOCAL) == 0;
    struct rp__region *region = in_hub_memory(bytes) && !needs_remote_write ? bytes.region : NULL;
    struct rp__registration *registration = pin->registration;
    if (registration != NULL) {
        if (registration->state != HELD)
            return RP_ERR_AGAIN;
        if (registration->mr == NULL)
            return RP_ERR_BAD_MEMORY;
        if (region != NULL && region->others[context->index] == NULL) {
            region->others[context->index] = registration;
            registration->pin = NULL;
            pin->registration = NULL;
        }
        return address(pin, registration, bytes);
    }
    if (region != NULL) {
        /* An allocated region goes by its virtual address, so on TCP it is registered again to
         * lend. */
        const bool at_home = is_home(region, context);
        registration =
            at_home && !(lend && context->is_tcp) ? region->home : region->others[context->index];
        if (registration != NULL)
            return address(pin, registration, bytes);
        registration = registration_create(context, (void *)region->range.start,
                                           region->range.end - region->range.start,
                                           at_home ? LENDABLE : region_access(context));
    } else {
        const uint32_t landing =
            RP_ACCESS_LOCAL_WRITE | (needs_remote_write ? RP_ACCESS_REMOTE_WRITE : 0);
        registration = registration_create(context, bytes.data, bytes.length,
                                           lend ? RP_ACCESS_REMOTE_READ : landing);
    }
    if (registration == NULL)
        return RP_ERR_NO_MEMORY;
    registration->pin = pin;
    pin->registration = registration;
    submit(registration);
    return RP_ERR_AGAIN;
}

static struct rp__region *overlapping(const rp_hub *hub, uintptr_t start, size_t length)
{
    struct rp__range *range =
        rp__range_find_spanning(hub->memory.tree, start + length - 1, start + 1, false);
    return range != NULL ? RP__CONTAINER(range, struct rp__region, range) : NULL;
}

struct rp__region *rp__region_find(const rp_hub *hub, const void *data)
{
    struct rp__region *region = overlapping(hub, (uintptr_t)data, 1);
    if (region == NULL || region->changing)
        return NULL;
    region->transfers++;
    return region;
}

void rp__region_release(struct rp__region *region)
{
    region->transfers--;
}

static void leave_retired_contexts(struct rp__region *region)
{
    for (uint32_t i = 0; i < RP_HUB_DEVICES_MAX && !region->changing; i++) {
        if (region->others[i] != NULL && region->others[i]->context->retired) {
            release(region->others[i]);
            region->others[i] = NULL;
        }
    }
}

void rp__regions_leave(const struct rp__hub_context *context)
{
    RP__LIST_EACH (node, &context->hub->memory.regions)
        leave_retired_contexts(RP__CONTAINER(node, struct rp__region, node));
}

static void insert(rp_hub *hub, struct rp__region *region, const void *memory, size_t length)
{
    region->range = (struct rp__range){.start = (uintptr_t)memory};
    region->range.end = region->range.start + length;
    hub->memory.tree = rp__range_insert(hub->memory.tree, &region->range);
    rp__list_append(&hub->memory.regions, &region->node);
    hub->memory.count++;
}

static void discard(rp_hub *hub, struct rp__region *region)
{
    if (rp__list_linked(&region->node)) {
        hub->memory.tree = rp__range_remove(hub->memory.tree, &region->range);
        rp__list_remove(&region->node);
        hub->memory.count--;
    }
    free(region);
}

/* Releases the lock. It allocates if `*memory` is null. */
static rp_status add_region(struct rp__hub_context *context, void **memory, size_t length)
{
    rp_hub *hub = context->hub;
    const bool allocates = *memory == NULL;
    if (!allocates && overlapping(hub, (uintptr_t)*memory, length) != NULL)
        return rp_fail(RP_ERR_BUSY, "cannot register %zu bytes at %p: some are hub memory already",
                       length, *memory);
    struct rp__region *region = calloc(1, sizeof(*region));
    struct rp__registration *first =
        region != NULL ? registration_create(context, NULL, length, 0) : NULL;
    if (first == NULL) {
        free(region);
        return rp_fail(RP_ERR_NO_MEMORY, "no memory to describe hub memory");
    }
    region->changing = true;
    if (!allocates)
        insert(hub, region, *memory, length);
    rp__hub_release(hub);
    const rp_status status =
        allocates ? rp_mr_alloc(context->pd, length, LENDABLE, &first->mr)
                  : register_memory(context, *memory, length, region_access(context), &first->mr);
    rp__hub_acquire(hub);
    if (status != RP_OK) {
        registration_free(first);
        discard(hub, region);
        return status;
    }
    first->state = HELD;
    *memory = first->start = rp_mr_data(first->mr);
    *(allocates ? &region->home : &region->others[context->index]) = first;
    if (allocates)
        insert(hub, region, *memory, length);
    region->changing = false;
    leave_retired_contexts(region);
    return RP_OK;
}

static rp_status add_hub_memory(rp_hub *hub, void **memory, size_t length)
{
    struct rp__call call;
    RP__TRY(rp__call_begin(&call, hub, 0));
    struct rp__hub_context *context = rp__context_get_any(hub);
    const rp_status status =
        context != NULL ? add_region(context, memory, length) : RP_ERR_DEVICE_LOST;
    if (context != NULL)
        rp__context_put(context);
    rp__call_end(&call);
    return status;
}

rp_status rp_hub_alloc(rp_hub *hub, size_t length, void **memory)
{
    RP__REQUIRE(memory);
    void *allocated = NULL;
    RP__TRY(RP__TRACED(add_hub_memory(hub, &allocated, length)));
    *memory = allocated;
    return RP_OK;
}

rp_status rp_hub_register(rp_hub *hub, void *memory, size_t length)
{
    RP__REQUIRE(memory);
    if ((uintptr_t)memory + length <= (uintptr_t)memory)
        return rp_fail(RP_ERR_INVALID,
                       "cannot register %zu bytes at %p: the range is empty or wraps", length,
                       memory);
    return RP__TRACED(add_hub_memory(hub, &memory, length));
}

/* Releases the lock. */
static rp_status deregister_now(rp_hub *hub, struct rp__registration **registration)
{
    if (*registration == NULL)
        return RP_OK;
    rp__hub_release(hub);
    const rp_status status = rp_mr_destroy((*registration)->mr);
    rp__hub_acquire(hub);
    if (status == RP_OK) {
        registration_free(*registration);
        *registration = NULL;
    }
    return status;
}

static rp_status remove_region(rp_hub *hub, void *memory)
{
    struct rp__region *region = overlapping(hub, (uintptr_t)memory, 1);
    if (region == NULL || region->changing || region->range.start != (uintptr_t)memory)
        return rp_fail(RP_ERR_NOT_FOUND, "cannot free %p: no hub memory starts there", memory);
    if (region->transfers > 0)
        return rp_fail(RP_ERR_BUSY, "cannot free %p: transfers (%u) use it", memory,
                       region->transfers);
    rp_status status = RP_OK;
    region->changing = true;
    for (uint32_t i = 0; i < RP_HUB_DEVICES_MAX && status == RP_OK; i++)
        status = deregister_now(hub, &region->others[i]);
    /* Out of the tree first, since another thread may be given the same addresses at once. */
    hub->memory.tree = rp__range_remove(hub->memory.tree, &region->range);
    if (status == RP_OK)
        status = deregister_now(hub, &region->home);
    if (status != RP_OK) {
        hub->memory.tree = rp__range_insert(hub->memory.tree, &region->range);
        region->changing = false;
        leave_retired_contexts(region);
        return status;
    }
    rp__list_remove(&region->node);
    hub->memory.count--;
    free(region);
    return RP_OK;
}

rp_status rp_hub_free(rp_hub *hub, void *memory)
{
    RP__REQUIRE(hub);
    if (memory == NULL)
        return RP_OK;
    struct rp__call call;
    RP__TRY(rp__call_begin(&call, hub, 0));
    const rp_status status = RP__TRACED(remove_region(hub, memory));
    rp__call_end(&call);
    return status;
}
