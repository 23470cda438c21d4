/* Completion queues: their life, their notifications and which QPs complete to them. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>

#include "ib/ib.h"

/* One more than asked for, so that a drain's marker cannot overflow a CQ that is sized exactly. */
static int entries_for(const rp_device *device, uint32_t depth)
{
    return (int)RP__MIN(depth + 1, device->info.max_cq_depth);
}

static rp_status create_verbs_cq(struct ib_cq *cq)
{
    const rp_device *device = cq->handle.object.device;
    struct ibv_context *context = ib_device(device)->verbs;
    const uint32_t depth = cq->handle.depth;
    cq->channel = rp__rdma.ibv_create_comp_channel(context);
    if (cq->channel == NULL)
        return rp__fail_errno(rp__ib_errno(-1), "cannot create a CQ's descriptor on %s",
                              device->info.name);
    fcntl(cq->channel->fd, F_SETFL, O_NONBLOCK);
    const uint32_t vector = cq->handle.vector % (uint32_t)RP__MAX(context->num_comp_vectors, 1);
    cq->verbs =
        rp__rdma.ibv_create_cq(context, entries_for(device, depth), cq, cq->channel, (int)vector);
    if (cq->verbs != NULL)
        return RP_OK;
    const rp_status status =
        rp__ib_fail_locking((uint64_t)depth * sizeof(rp_wc), "cannot create a CQ of depth %u on %s",
                            depth, device->info.name);
    rp__rdma.ibv_destroy_comp_channel(cq->channel);
    return status;
}

static void destroy_members(struct ib_cq *cq)
{
    rp__ib_members_destroy(&cq->members[IB_SEND]);
    rp__ib_members_destroy(&cq->members[IB_RECV]);
}

rp_status rp__ib_cq_create(rp_cq *handle)
{
    struct ib_cq *cq = ib_cq(handle);
    const bool has_tables =
        rp__ib_members_init(&cq->members[IB_SEND]) && rp__ib_members_init(&cq->members[IB_RECV]);
    const rp_status status =
        has_tables ? create_verbs_cq(cq) : rp__fail_errno(ENOMEM, "cannot create a CQ");
    if (status != RP_OK) {
        destroy_members(cq);
        return status;
    }
    handle->depth = (uint32_t)cq->verbs->cqe;
    rp__lock_init(&cq->lock, (handle->flags & RP_CQ_SINGLE_THREAD) != 0);
    handle->poll = rp__ib_poll;
    return RP_OK;
}

void rp__ib_cq_destroy(rp_cq *handle)
{
    struct ib_cq *cq = ib_cq(handle);
    rp__ib_released(handle->object.device, rp__rdma.ibv_destroy_cq(cq->verbs), "a CQ");
    rp__ib_released(handle->object.device, rp__rdma.ibv_destroy_comp_channel(cq->channel),
                    "a CQ's descriptor");
    rp__lock_destroy(&cq->lock);
    free(cq->held.wcs);
    destroy_members(cq);
}

/* Emptying the CQ first gives an exact count, whatever the provider does with a full one. */
static rp_status resize_locked(struct ib_cq *cq, uint32_t depth)
{
    const rp_device *device = cq->handle.object.device;
    const rp_status status = rp__ib_cq_collect(cq);
    if (status != RP_OK)
        return status;
    if (cq->held.count > depth)
        return rp_fail(RP_ERR_BUSY, "cannot resize a CQ to %u: it holds %u completions; poll first",
                       depth, cq->held.count);
    const int result = rp__rdma.ibv_resize_cq(cq->verbs, entries_for(device, depth));
    if (result != 0) {
        errno = rp__ib_errno(result);
        return rp__ib_fail_locking((uint64_t)depth * sizeof(rp_wc),
                                   "cannot resize a CQ to %u on %s", depth, device->info.name);
    }
    cq->handle.depth = (uint32_t)cq->verbs->cqe;
    return RP_OK;
}

rp_status rp__ib_cq_resize(rp_cq *handle, uint32_t depth)
{
    struct ib_cq *cq = ib_cq(handle);
    rp__lock_visit(&cq->lock);
    const rp_status status = resize_locked(cq, depth);
    rp__unlock(&cq->lock, NULL);
    return status;
}

int rp__ib_cq_open_fd(rp_cq *handle)
{
    return ib_cq(handle)->channel->fd;
}

rp_status rp__ib_cq_arm(rp_cq *handle, rp_arm arm)
{
    struct ib_cq *cq = ib_cq(handle);
    struct ibv_cq *fired = NULL;
    void *context = NULL;
    while (rp__rdma.ibv_get_cq_event(cq->channel, &fired, &context) == 0)
        rp__rdma.ibv_ack_cq_events(fired, 1);
    const int result = ibv_req_notify_cq(cq->verbs, arm == RP_ARM_SOLICITED);
    if (result != 0)
        return rp__fail_errno(rp__ib_errno(result), "cannot arm a CQ on %s",
                              handle->object.device->info.name);
    return RP_OK;
}

void rp__ib_cq_join(struct ib_qp *qp, enum ib_side side)
{
    struct ib_cq *cq = ib_cq_of(qp, side);
    qp->members[side] = (struct ib_member){.qp_num = qp->verbs->qp_num};
    rp__lock_visit(&cq->lock);
    rp__ib_members_add(&cq->members[side], &qp->members[side]);
    rp__unlock(&cq->lock, NULL);
}

void rp__ib_cq_leave(struct ib_qp *qp, enum ib_side side)
{
    struct ib_cq *cq = ib_cq_of(qp, side);
    rp__lock_visit(&cq->lock);
    rp__ib_members_remove(&cq->members[side], &qp->members[side]);
    rp__unlock(&cq->lock, NULL);
}
