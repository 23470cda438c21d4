/* Allocating, naming and freeing the objects of a device. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/api.h"
#include "core/device.h"
#include "core/event.h"
#include "soft/fault/fault.h"

static const struct {
    const char *name;
    size_t size;
    size_t header_offset;
} kinds[RP__KIND_COUNT] = {
    [RP__KIND_PD] = {"PD", sizeof(rp_pd), offsetof(rp_pd, object)},
    [RP__KIND_MR] = {"MR", sizeof(rp_mr), offsetof(rp_mr, object)},
    [RP__KIND_CQ] = {"CQ", sizeof(rp_cq), offsetof(rp_cq, object)},
    [RP__KIND_QP] = {"QP", sizeof(rp_qp), offsetof(rp_qp, object)},
    [RP__KIND_SRQ] = {"SRQ", sizeof(rp_srq), offsetof(rp_srq, object)},
    [RP__KIND_AH] = {"AH", sizeof(rp_ah), offsetof(rp_ah, object)},
    [RP__KIND_LISTENER] = {"listener", sizeof(rp_listener), offsetof(rp_listener, object)},
    [RP__KIND_REQUEST] = {"request", sizeof(rp_request), offsetof(rp_request, object)},
};

const char *rp__kind_name(enum rp__kind kind)
{
    return kinds[kind].name;
}

struct rp__object_name rp__object_name(const struct rp__object *object)
{
    struct rp__object_name name;
    const size_t size = sizeof(name.text);
    if (object->kind == RP__KIND_QP)
        snprintf(name.text, size, "QP %u", RP__HANDLE(object, rp_qp)->core.number);
    else if (object->kind == RP__KIND_MR)
        snprintf(name.text, size, "MR %u (%s)", object->id,
                 rp__size_text(RP__HANDLE(object, rp_mr)->length).text);
    else if (object->kind == RP__KIND_LISTENER)
        snprintf(name.text, size, "listener at %s", RP__HANDLE(object, rp_listener)->address);
    else if (object->kind == RP__KIND_REQUEST)
        snprintf(name.text, size, "request from %s",
                 RP__HANDLE(object, rp_request)->conn.peer_address);
    else
        snprintf(name.text, size, "%s %u", kinds[object->kind].name, object->id);
    return name;
}

static uint32_t count_limit(const rp_device_info *info, enum rp__kind kind)
{
    switch (kind) {
    case RP__KIND_PD:
        return info->max_pds;
    case RP__KIND_MR:
        return info->max_mrs;
    case RP__KIND_CQ:
        return info->max_cqs;
    case RP__KIND_QP:
        return info->max_qps;
    case RP__KIND_SRQ:
        return info->max_srqs;
    case RP__KIND_AH:
        return info->max_ahs;
    default:
        return UINT32_MAX;
    }
}

static rp_status admit(rp_device *device, enum rp__kind kind)
{
    const uint32_t limit = count_limit(&device->info, kind);
    if (device->object_count[kind] >= limit)
        return rp_fail(RP_ERR_LIMIT, "cannot create another %s: %s allows %u; destroy some first",
                       kinds[kind].name, device->info.name, limit);
    return kind == RP__KIND_REQUEST ? RP_OK : rp__fault_screen_create(device, kind);
}

static bool names_live_pd(const rp_device *device, uint32_t id)
{
    RP__LIST_EACH (node, &device->objects[RP__KIND_PD]) {
        if (RP__CONTAINER(node, struct rp__object, node)->id == id)
            return true;
    }
    return false;
}

/* Ids wrap after four billion objects. Access checks rest on those of PDs, which never collide. */
static uint32_t next_id(rp_device *device, enum rp__kind kind)
{
    for (;;) {
        const uint64_t serial = ++device->core.last_id;
        const uint32_t id = (uint32_t)serial;
        if (id != 0 && (serial == id || kind != RP__KIND_PD || !names_live_pd(device, id)))
            return id;
    }
}

struct rp__object *rp__object_new(rp_device *device, enum rp__kind kind, rp_status *status)
{
    *status = admit(device, kind);
    if (*status != RP_OK)
        return NULL;
    const size_t size =
        rp__align_up(RP__MAX(device->ops->object_size[kind], kinds[kind].size), RP__CACHE_LINE);
    uint8_t *handle = aligned_alloc(RP__CACHE_LINE, size);
    if (handle == NULL) {
        *status = rp__fail_errno(ENOMEM, "cannot allocate a new %s", kinds[kind].name);
        return NULL;
    }
    memset(handle, 0, size);
    struct rp__object *object = (struct rp__object *)(void *)(handle + kinds[kind].header_offset);
    object->device = device;
    object->kind = kind;
    object->id = next_id(device, kind);
    rp__list_init(&object->source.pending);
    rp__list_append(&device->objects[kind], &object->node);
    device->object_count[kind]++;
    return object;
}

void rp__object_set_events(struct rp__object *object, rp_event_queue *events, void *context)
{
    object->events = events != NULL ? events : object->device->events;
    object->context = context;
    rp__events_bind(object->events);
}

void rp__object_free(struct rp__object *object)
{
    if (object->events != NULL)
        rp__events_unbind(object->events, &object->source);
    rp__list_remove(&object->node);
    object->device->object_count[object->kind]--;
    free((uint8_t *)object - kinds[object->kind].header_offset);
}

rp_status rp__object_destroy(struct rp__object *object,
                             rp_status (*destroy)(struct rp__object *object))
{
    rp_device *device = object->device;
    RP__TRY(rp__device_check_process(device));
    const bool has_events = object->events != NULL;
    if (has_events && !rp__events_hold(&object->source))
        return rp__fail_callback_stuck(rp__object_name(object).text);

    pthread_mutex_lock(&device->mutex);
    rp_status status = rp__object_check_unused(object);
    if (status == RP_OK)
        status = destroy(object);
    if (status == RP_OK)
        rp__object_free(object);
    else if (has_events)
        rp__events_resume(&object->source);
    return rp__device_leave(device, status);
}

static bool uses(const struct rp__object *user, const struct rp__object *object)
{
    switch (user->kind) {
    case RP__KIND_MR:
        return &RP__HANDLE(user, rp_mr)->pd->object == object;
    case RP__KIND_SRQ:
        return &RP__HANDLE(user, rp_srq)->pd->object == object;
    case RP__KIND_AH:
        return &RP__HANDLE(user, rp_ah)->pd->object == object;
    case RP__KIND_QP: {
        const rp_qp *qp = RP__HANDLE(user, rp_qp);
        return &qp->pd->object == object || &qp->attr.send_cq->object == object ||
               &qp->attr.recv_cq->object == object ||
               (qp->attr.srq != NULL && &qp->attr.srq->object == object);
    }
    default:
        return false;
    }
}

static const struct rp__object *find_user(const struct rp__object *object)
{
    for (size_t kind = 0; kind < RP__KIND_COUNT; kind++) {
        RP__LIST_EACH (node, &object->device->objects[kind]) {
            const struct rp__object *user = RP__CONTAINER(node, struct rp__object, node);
            if (uses(user, object))
                return user;
        }
    }
    return NULL;
}

rp_status rp__object_check_unused(const struct rp__object *object)
{
    const struct rp__object *user = object->users != 0 ? find_user(object) : NULL;
    if (user == NULL)
        return RP_OK;
    if (object->users == 1)
        return rp_fail(RP_ERR_BUSY, "cannot destroy %s: %s uses it; destroy that first",
                       rp__object_name(object).text, rp__object_name(user).text);
    return rp_fail(RP_ERR_BUSY, "cannot destroy %s: %s and %u more use it; destroy them first",
                   rp__object_name(object).text, rp__object_name(user).text, object->users - 1);
}

rp_status rp__device_check_empty(const rp_device *device)
{
    char left[RP__KIND_COUNT * sizeof(", 4294967295 listeners")];
    size_t used = 0;
    const struct rp__object *example = NULL;
    for (enum rp__kind kind = 0; kind < RP__KIND_COUNT; kind++) {
        const uint32_t count = device->object_count[kind];
        if (count == 0)
            continue;
        used +=
            (size_t)snprintf(left + used, sizeof(left) - used, "%s%u %s%s", used == 0 ? "" : ", ",
                             count, kinds[kind].name, count == 1 ? "" : "s");
        example = RP__CONTAINER(device->objects[kind].next, struct rp__object, node);
    }
    if (example == NULL)
        return RP_OK;
    return rp_fail(RP_ERR_BUSY, "cannot close %s: it still has %s (such as %s); release them first",
                   device->info.name, left, rp__object_name(example).text);
}
