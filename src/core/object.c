/* Creating, naming and destroying the objects of a device. Owns the device's lists of them and
 * their counts of users, under the device's mutex. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/api.h"
#include "core/device.h"
#include "core/event.h"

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
    [RP__KIND_MW] = {"MW", sizeof(rp_mw), offsetof(rp_mw, object)},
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
    return kind == RP__KIND_REQUEST ? RP_OK : rp__faults.screen_create(device, kind);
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

/* The objects that must outlive one, ending with null. */
struct dependencies {
    struct rp__object *at[5];
};

static struct dependencies dependencies_of(const struct rp__object *user)
{
    switch (user->kind) {
    case RP__KIND_MR:
        return (struct dependencies){{&RP__HANDLE(user, rp_mr)->pd->object}};
    case RP__KIND_MW:
        return (struct dependencies){{&RP__HANDLE(user, rp_mw)->pd->object}};
    case RP__KIND_SRQ:
        return (struct dependencies){{&RP__HANDLE(user, rp_srq)->pd->object}};
    case RP__KIND_AH:
        return (struct dependencies){{&RP__HANDLE(user, rp_ah)->pd->object}};
    case RP__KIND_QP: {
        const rp_qp *qp = RP__HANDLE(user, rp_qp);
        struct dependencies used = {{&qp->pd->object, &qp->attr.send_cq->object}};
        size_t count = 2;
        if (qp->attr.recv_cq != qp->attr.send_cq)
            used.at[count++] = &qp->attr.recv_cq->object;
        if (qp->attr.srq != NULL)
            used.at[count] = &qp->attr.srq->object;
        return used;
    }
    default:
        return (struct dependencies){{NULL}};
    }
}

static void count_as_user(const struct rp__object *user, int change)
{
    const struct dependencies used = dependencies_of(user);
    for (size_t i = 0; used.at[i] != NULL; i++)
        used.at[i]->users += (uint32_t)change;
}

struct rp__object *rp__object_new(const struct rp__object *model, rp_status *status)
{
    rp_device *device = model->device;
    const enum rp__kind kind = model->kind;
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
    memcpy(handle, (const uint8_t *)model - kinds[kind].header_offset, kinds[kind].size);
    struct rp__object *object = (struct rp__object *)(void *)(handle + kinds[kind].header_offset);
    object->id = next_id(device, kind);
    rp__list_init(&object->source.pending);
    if (kind == RP__KIND_CQ || kind == RP__KIND_QP || kind == RP__KIND_SRQ) {
        object->events = object->events != NULL ? object->events : device->events;
        rp__events_bind(object->events);
    }
    count_as_user(object, 1);
    device->object_count[kind]++;
    return object;
}

static void unlist(struct rp__object *object)
{
    struct rp__list **cursor = &object->device->core.snapshot_cursor;
    if (*cursor == &object->node)
        *cursor = object->node.next;
    rp__list_remove(&object->node);
}

void rp__object_free(struct rp__object *object)
{
    if (object->events != NULL)
        rp__events_unbind(object->events, &object->source);
    count_as_user(object, -1);
    unlist(object);
    object->device->object_count[object->kind]--;
    free((uint8_t *)object - kinds[object->kind].header_offset);
}

rp_status rp__object_create(const struct rp__object *model,
                            rp_status (*start)(struct rp__object *object), struct rp__object **made)
{
    RP__TRY(rp__events_check_queue(model->events));
    RP__TRY(rp__device_enter(model->device));
    rp_status status = RP_OK;
    *made = rp__object_new(model, &status);
    if (*made != NULL) {
        status = start(*made);
        if (status == RP_OK)
            rp__list_append(&model->device->objects[model->kind], &(*made)->node);
        else
            rp__object_free(*made);
    }
    return rp__device_leave(model->device, status);
}

static const struct rp__object *find_user(const struct rp__object *object)
{
    for (size_t kind = 0; kind < RP__KIND_COUNT; kind++) {
        RP__LIST_EACH (node, &object->device->objects[kind]) {
            const struct rp__object *user = RP__CONTAINER(node, struct rp__object, node);
            const struct dependencies used = dependencies_of(user);
            for (size_t i = 0; used.at[i] != NULL; i++) {
                if (used.at[i] == object)
                    return user;
            }
        }
    }
    return NULL;
}

static rp_status check_unused(const struct rp__object *object)
{
    if (object->users == 0)
        return RP_OK;
    const struct rp__object *user = find_user(object);
    if (user == NULL)
        return rp_fail(
            RP_ERR_BUSY,
            "cannot destroy %s: another thread is creating or destroying an object that uses it",
            rp__object_name(object).text);
    if (object->users == 1)
        return rp_fail(RP_ERR_BUSY, "cannot destroy %s: %s uses it; destroy that first",
                       rp__object_name(object).text, rp__object_name(user).text);
    return rp_fail(RP_ERR_BUSY, "cannot destroy %s: %s and %u more use it; destroy them first",
                   rp__object_name(object).text, rp__object_name(user).text, object->users - 1);
}

rp_status rp__object_destroy(struct rp__object *object,
                             rp_status (*destroy)(struct rp__object *object))
{
    rp_device *device = object->device;
    RP__TRY(rp__device_check_process(device));
    const bool has_events = object->events != NULL;
    if (has_events && !rp__events_hold(&object->source))
        return rp__fail_callback_stuck(rp__object_name(object).text);

    rp__mutex_lock(&device->mutex);
    rp_status status = check_unused(object);
    if (status == RP_OK) {
        unlist(object);
        status = destroy(object);
        if (status != RP_OK)
            rp__list_append(&device->objects[object->kind], &object->node);
    }
    if (status == RP_OK)
        rp__object_free(object);
    else if (has_events)
        rp__events_resume(&object->source);
    return rp__device_leave(device, status);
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
        if (!rp__list_empty(&device->objects[kind]))
            example = RP__CONTAINER(device->objects[kind].next, struct rp__object, node);
    }
    if (used == 0)
        return RP_OK;
    return rp_fail(RP_ERR_BUSY, "cannot close %s: it still has %s (such as %s); release them first",
                   device->info.name, left,
                   example != NULL ? rp__object_name(example).text
                                   : "one that another thread has in hand");
}
