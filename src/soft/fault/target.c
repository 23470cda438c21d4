#include "soft/fault/target.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/wait.h"
#include "core/failure.h"
#include "core/hotplug.h"
#include "core/qp.h"
#include "soft/fault/spec.h"

struct handle {
    struct rp__list node;
    rp_device *device;
};

/* What is done to each open handle, with its mutex held. */
struct action {
    const struct rp__impairment *impairment; /* null for no change */
    bool raises;
    rp_event_type event;
    uint32_t code;
    struct rp__fault_selector selector;
};

struct rp__fault_target *rp__fault_target_create(const char *name)
{
    struct rp__fault_target *target = calloc(1, sizeof(*target));
    if (target == NULL) {
        rp__fail_errno(ENOMEM, "cannot keep track of %s", name);
        return NULL;
    }
    snprintf(target->name, sizeof(target->name), "%s", name);
    rp__list_init(&target->handles);
    return target;
}

void rp__fault_target_destroy(struct rp__fault_target *target)
{
    RP__LIST_EACH (node, &target->handles)
        free(RP__CONTAINER(node, struct handle, node));
    rp__list_remove(&target->node);
    free(target);
}

static void raise_on_qp(rp_qp *qp, rp_event_type type)
{
    const bool running = atomic_load(&qp->state) != RP_QP_ERROR;
    /* A QP on an SRQ reaches its last request by failing, and the device then says so itself. */
    if (type == RP_EVENT_QP_LAST_WQE_REACHED && qp->attr.srq != NULL && running) {
        rp__qp_fail(qp);
        return;
    }
    const bool fails = running && (type == RP_EVENT_QP_FATAL || type == RP_EVENT_QP_REQ_ERR ||
                                   type == RP_EVENT_QP_ACCESS_ERR);
    if (fails)
        rp__failure_record(qp, RP_WC_FLUSH_ERR, NULL,
                           rp__cause("%s was injected", rp_event_type_name(type)).text);
    rp__raise_object_event(&qp->object, type);
    if (fails)
        rp__qp_fail(qp);
}

static void raise_on_object(struct rp__object *object, rp_event_type type)
{
    const struct rp__device_ops *ops = object->device->ops;
    if (object->kind == RP__KIND_QP) {
        raise_on_qp(RP__CONTAINER(object, rp_qp, object), type);
        return;
    }
    rp__raise_object_event(object, type);
    if (type == RP_EVENT_CQ_ERR)
        ops->cq_break(RP__CONTAINER(object, rp_cq, object));
    else if (type == RP_EVENT_SRQ_ERR)
        ops->srq_break(RP__CONTAINER(object, rp_srq, object));
    else
        ops->srq_arm(RP__CONTAINER(object, rp_srq, object), 0);
}

/* Returns how many devices or objects got the event. */
static uint32_t raise_event(rp_device *device, const struct action *action)
{
    const rp_event_type type = action->event;
    const enum rp__kind subject = rp__fault_event_subject(type);
    if (type == RP_EVENT_DEVICE_FATAL || type == RP_EVENT_DEVICE_REMOVED) {
        device->ops->unplug(device);
        rp__device_lose(device, type, "a fault was injected");
        return 1;
    }
    if (subject == RP__KIND_COUNT) {
        const bool of_port = type != RP_EVENT_WQ_FATAL && type != RP_EVENT_UNKNOWN;
        rp__raise_device_event(device, type, of_port ? device->info.default_port : 0, action->code);
        return 1;
    }
    uint32_t hits = 0;
    RP__LIST_EACH (node, &device->objects[subject]) {
        struct rp__object *object = RP__CONTAINER(node, struct rp__object, node);
        if (rp__fault_selects(action->selector, object)) {
            raise_on_object(object, type);
            hits++;
        }
    }
    return hits;
}

static uint32_t apply_to_device(rp_device *device, const struct action *action)
{
    uint32_t hits = 0;
    rp__mutex_lock(&device->mutex);
    if (!atomic_load(&device->lost)) {
        if (action->impairment != NULL)
            device->ops->impair(device, action->impairment);
        hits = action->raises ? raise_event(device, action) : 0;
    }
    rp__mutex_unlock(&device->mutex);
    return hits;
}

static uint32_t apply_to_all(struct rp__fault_target *target, struct action action)
{
    uint32_t hits = 0;
    RP__LIST_EACH (node, &target->handles)
        hits += apply_to_device(RP__CONTAINER(node, struct handle, node)->device, &action);
    return hits;
}

static bool impaired(const struct rp__impairment *impairment)
{
    return impairment->port_down || impairment->silent || impairment->screen_work ||
           impairment->completion_delay_ns != 0 || impairment->read_delay_ns != 0;
}

rp_status rp__fault_target_add(struct rp__fault_target *target, rp_device *device)
{
    struct handle *handle = malloc(sizeof(*handle));
    if (handle == NULL)
        return rp__fail_errno(ENOMEM, "cannot keep track of %s", target->name);
    handle->device = device;
    rp__list_append(&target->handles, &handle->node);
    if (impaired(&target->impairment))
        apply_to_device(device, &(struct action){.impairment = &target->impairment});
    return RP_OK;
}

void rp__fault_target_forget(struct rp__fault_target *target, const rp_device *device)
{
    RP__LIST_EACH (node, &target->handles) {
        struct handle *handle = RP__CONTAINER(node, struct handle, node);
        if (handle->device == device) {
            rp__list_remove(node);
            free(handle);
        }
    }
}

static void set_port(struct rp__fault_target *target, bool down, bool always_raise)
{
    const bool changes = target->impairment.port_down != down;
    target->impairment.port_down = down;
    target->due_ns[RP_FAULT_PORT_UP] = 0;
    if (changes || always_raise)
        apply_to_all(target,
                     (struct action){.impairment = &target->impairment,
                                     .raises = true,
                                     .event = down ? RP_EVENT_PORT_ERR : RP_EVENT_PORT_ACTIVE});
}

static void set_removed(struct rp__fault_target *target, bool removed)
{
    if (target->removed == removed)
        return;
    target->removed = removed;
    if (removed)
        apply_to_all(target, (struct action){.raises = true, .event = RP_EVENT_DEVICE_REMOVED});
    rp__raise_presence_event(removed ? RP_EVENT_DEVICE_REMOVED : RP_EVENT_DEVICE_ADDED,
                             target->name);
}

static void apply_event(struct rp__fault_target *target, const rp_fault *fault,
                        struct rp__fault_selector selector)
{
    const struct action action = {
        .raises = true, .event = fault->event, .code = fault->code, .selector = selector};
    if (fault->event == RP_EVENT_PORT_ERR || fault->event == RP_EVENT_PORT_ACTIVE)
        set_port(target, fault->event == RP_EVENT_PORT_ERR, true);
    else if (apply_to_all(target, action) == 0)
        RP_LOG(RP_LOG_WARN, "%s: nothing was there to get the injected %s", target->name,
               rp_event_type_name(fault->event));
}

void rp__fault_apply(struct rp__fault_target *target, const rp_fault *fault,
                     struct rp__fault_selector selector)
{
    const rp_fault_kind kind = fault->kind;
    const rp_fault_kind undoing = rp__fault_undoing(kind);
    RP_LOG(RP_LOG_WARN, "%s: injecting %s", target->name,
           kind == RP_FAULT_EVENT ? rp_event_type_name(fault->event) : rp_fault_kind_name(kind));
    if (kind == RP_FAULT_EVENT) {
        apply_event(target, fault, selector);
    } else if (kind == RP_FAULT_PORT_DOWN || kind == RP_FAULT_PORT_UP) {
        set_port(target, kind == RP_FAULT_PORT_DOWN, false);
    } else if (kind == RP_FAULT_REMOVE || kind == RP_FAULT_RESTORE) {
        set_removed(target, kind == RP_FAULT_REMOVE);
    } else {
        if (kind == RP_FAULT_DELAY_COMPLETIONS)
            target->impairment.completion_delay_ns = fault->delay_us * RP__NS_PER_US;
        else if (kind == RP_FAULT_DELAY_READS)
            target->impairment.read_delay_ns = fault->delay_us * RP__NS_PER_US;
        else
            target->impairment.silent = kind == RP_FAULT_SILENCE;
        apply_to_all(target, (struct action){.impairment = &target->impairment});
    }
    /* This fault replaces the duration of any earlier one that it repeats or undoes. */
    target->due_ns[undoing != 0 ? undoing : kind] =
        fault->duration_us != 0 ? rp__now_ns() + fault->duration_us * RP__NS_PER_US : 0;
}

uint64_t rp__fault_target_expire(struct rp__fault_target *target, uint64_t now_ns)
{
    uint64_t next = RP__NEVER;
    for (int kind = 0; kind < RP__FAULT_KIND_COUNT; kind++) {
        const uint64_t due = target->due_ns[kind];
        if (due > now_ns)
            next = RP__MIN(next, due);
        else if (due != 0)
            rp__fault_apply(target, &(rp_fault){.kind = (rp_fault_kind)kind},
                            (struct rp__fault_selector){0});
    }
    return next;
}

void rp__fault_target_heal(struct rp__fault_target *target)
{
    const bool was_impaired = impaired(&target->impairment);
    const bool was_down = target->impairment.port_down;
    target->impairment = (struct rp__impairment){0};
    for (int kind = 0; kind < RP__FAULT_KIND_COUNT; kind++)
        target->due_ns[kind] = 0;
    if (was_impaired)
        apply_to_all(target, (struct action){.impairment = &target->impairment,
                                             .raises = was_down,
                                             .event = RP_EVENT_PORT_ACTIVE});
    set_removed(target, false);
}

void rp__fault_target_screen_work(struct rp__fault_target *target, bool screen)
{
    if (target->impairment.screen_work == screen)
        return;
    target->impairment.screen_work = screen;
    apply_to_all(target, (struct action){.impairment = &target->impairment});
}

bool rp__fault_target_idle(const struct rp__fault_target *target)
{
    return rp__list_empty(&target->handles) && !impaired(&target->impairment) && !target->removed &&
           !target->has_setting;
}
