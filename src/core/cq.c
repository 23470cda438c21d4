/* Creating and destroying CQs. */
#include "core/cq.h"

#include "base/api.h"
#include "config/settings.h"
#include "core/device.h"
#include "core/event.h"

#define DEFAULT_DEPTH 4096

static rp_status create_cq(rp_device *device, const rp_cq_attr *attr, rp_cq **cq)
{
    RP__REQUIRE(device);
    RP__REQUIRE(cq);
    rp_cq_attr wanted;
    RP__TRY(RP__READ_ATTR(rp_cq_attr, &wanted, attr, RP_CQ_SINGLE_THREAD));
    RP__TRY(rp__events_check_queue(wanted.events));
    RP__TRY(rp__device_check_limit(device, "CQ depth", wanted.depth, device->info.max_cq_depth));
    const uint64_t spin_ns = rp__setting(RP__SETTING_WAIT_SPIN);

    RP__TRY(rp__device_enter(device));
    rp_status status = RP_OK;
    struct rp__object *object = rp__object_new(device, RP__KIND_CQ, &status);
    if (object == NULL)
        return rp__device_leave(device, status);
    rp__object_set_events(object, wanted.events, wanted.context);
    rp_cq *made = RP__HANDLE(object, rp_cq);
    made->flags = wanted.flags;
    made->vector = wanted.vector;
    made->depth =
        wanted.depth != 0 ? wanted.depth : RP__MIN(DEFAULT_DEPTH, device->info.max_cq_depth);
    made->core.spin_ns = spin_ns;
    made->core.fd = -1;

    status = device->ops->cq_create(made);
    if (status != RP_OK) {
        rp__object_free(object);
        return rp__device_leave(device, status);
    }
    pthread_mutex_init(&made->core.turn_mutex, NULL);
    rp__cond_init(&made->core.turn_free);
    *cq = made;
    return rp__device_leave(device, RP_OK);
}

rp_status rp_cq_create(rp_device *device, const rp_cq_attr *attr, rp_cq **cq)
{
    return RP__TRACED(create_cq(device, attr, cq));
}

static rp_status destroy_cq(struct rp__object *object)
{
    rp_cq *cq = RP__HANDLE(object, rp_cq);
    rp__cq_leave_group(cq);
    object->device->ops->cq_destroy(cq);
    pthread_cond_destroy(&cq->core.turn_free);
    pthread_mutex_destroy(&cq->core.turn_mutex);
    return RP_OK;
}

rp_status rp_cq_destroy(rp_cq *cq)
{
    return RP__TRACED(cq == NULL ? RP_OK : rp__object_destroy(&cq->object, destroy_cq));
}

static rp_status resize_cq(rp_cq *cq, uint32_t depth)
{
    RP__REQUIRE(cq);
    rp_device *device = cq->object.device;
    RP__TRY(rp__device_check_cap(device, RP_CAP_CQ_RESIZE));
    if (depth == 0)
        return rp_fail(RP_ERR_INVALID, "cannot resize CQ %u to depth 0", cq->object.id);
    RP__TRY(rp__device_check_limit(device, "CQ depth", depth, device->info.max_cq_depth));
    RP__TRY(rp__device_enter(device));
    const rp_status status = device->ops->cq_resize(cq, depth);
    if (status == RP_OK && cq->depth < depth)
        cq->depth = depth;
    return rp__device_leave(device, status);
}

rp_status rp_cq_resize(rp_cq *cq, uint32_t depth)
{
    return RP__TRACED(resize_cq(cq, depth));
}

uint32_t rp_cq_depth(const rp_cq *cq)
{
    return cq != NULL ? cq->depth : 0;
}

void *rp_cq_context(const rp_cq *cq)
{
    return cq != NULL ? cq->object.context : NULL;
}

int rp__cq_open_fd(rp_cq *cq)
{
    if (cq->core.fd >= 0)
        return cq->core.fd;
    RP__TRY(rp__device_check_alive(cq->object.device));
    const int fd = cq->object.device->ops->cq_open_fd(cq);
    if (fd >= 0)
        cq->core.fd = fd;
    return fd;
}
