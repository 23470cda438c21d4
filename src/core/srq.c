/* Shared receive queues. Their state is the backend's. */
#include "base/api.h"
#include "core/device.h"

#define DEFAULT_DEPTH 1024

static rp_status start_srq(struct rp__object *object)
{
    return object->device->ops->srq_create(RP__HANDLE(object, rp_srq));
}

static rp_status create_srq(rp_pd *pd, const rp_srq_attr *attr, rp_srq **srq)
{
    RP__REQUIRE(pd);
    RP__REQUIRE(srq);
    rp_device *device = pd->object.device;
    const rp_device_info *info = &device->info;
    rp_srq_attr wanted;
    RP__TRY(RP__READ_ATTR(rp_srq_attr, &wanted, attr, 0));
    RP__TRY(rp__device_check_cap(device, RP_CAP_SRQ));
    RP__TRY(rp__device_check_limit(device, "SRQ depth", wanted.depth, info->max_srq_depth));
    RP__TRY(rp__device_check_limit(device, "max_sge", wanted.max_sge, info->max_sge));
    const rp_srq model = {
        .object = {.device = device,
                   .kind = RP__KIND_SRQ,
                   .events = wanted.events,
                   .context = wanted.context},
        .pd = pd,
        .depth = wanted.depth != 0 ? wanted.depth : RP__MIN(DEFAULT_DEPTH, info->max_srq_depth),
        .max_sge = RP__MAX(wanted.max_sge, 1),
    };
    struct rp__object *made = NULL;
    RP__TRY(rp__object_create(&model.object, start_srq, &made));
    *srq = RP__HANDLE(made, rp_srq);
    return RP_OK;
}

rp_status rp_srq_create(rp_pd *pd, const rp_srq_attr *attr, rp_srq **srq)
{
    return RP__CONTROL(create_srq(pd, attr, srq));
}

static rp_status destroy_srq(struct rp__object *object)
{
    RP__VOID_OP_IF_ANY(object->device, srq_destroy, RP__HANDLE(object, rp_srq));
    return RP_OK;
}

rp_status rp_srq_destroy(rp_srq *srq)
{
    return RP__CONTROL(srq == NULL ? RP_OK : rp__object_destroy(&srq->object, destroy_srq));
}

static rp_status query_srq(rp_srq *srq, rp_srq_info *info)
{
    RP__REQUIRE(srq);
    RP__REQUIRE(info);
    rp_device *device = srq->object.device;
    rp_srq_info found = {.depth = srq->depth, .max_sge = srq->max_sge};
    RP__TRY(rp__device_enter(device));
    RP__TRY(rp__device_leave(device, device->ops->srq_limit(srq, &found.limit)));
    return RP__WRITE_INFO(rp_srq_info, info, &found);
}

rp_status rp_srq_query(rp_srq *srq, rp_srq_info *info)
{
    return RP__CONTROL(query_srq(srq, info));
}

static rp_status arm_srq(rp_srq *srq, uint32_t limit)
{
    RP__REQUIRE(srq);
    if (limit > srq->depth)
        return rp_fail(RP_ERR_LIMIT, "cannot arm SRQ %u with limit %u: its depth is %u",
                       srq->object.id, limit, srq->depth);
    rp_device *device = srq->object.device;
    RP__TRY(rp__device_enter(device));
    return rp__device_leave(device, device->ops->srq_arm(srq, limit));
}

rp_status rp_srq_arm(rp_srq *srq, uint32_t limit)
{
    return RP__CONTROL(arm_srq(srq, limit));
}
