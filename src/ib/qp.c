/* Creating and destroying queue pairs. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "ib/ib.h"

static struct ibv_qp_init_attr init_attr_for(struct ib_qp *qp)
{
    const rp_qp_attr *attr = &qp->handle.attr;
    return (struct ibv_qp_init_attr){
        .qp_context = qp,
        .send_cq = ib_cq_of(qp, IB_SEND)->verbs,
        .recv_cq = ib_cq_of(qp, IB_RECV)->verbs,
        .srq = attr->srq != NULL ? ib_srq(attr->srq)->verbs : NULL,
        .cap = {.max_send_wr = attr->send_depth,
                .max_recv_wr = attr->srq != NULL ? 0 : attr->recv_depth,
                .max_send_sge = attr->max_send_sge,
                .max_recv_sge = attr->srq != NULL ? 0 : attr->max_recv_sge},
        .qp_type = attr->type == RP_QP_UD   ? IBV_QPT_UD
                   : attr->type == RP_QP_UC ? IBV_QPT_UC
                                            : IBV_QPT_RC,
        .sq_sig_all = (attr->flags & RP_QP_SIGNAL_ALL) != 0,
    };
}

static void record_grants(rp_qp *qp, const struct ibv_qp_cap *cap)
{
    const rp_device_info *limits = &qp->object.device->info;
    qp->attr.send_depth = cap->max_send_wr;
    qp->attr.max_send_sge = RP__MIN(cap->max_send_sge, limits->max_sge);
    qp->attr.max_inline = ib_has_quirk(&qp->object, IB_IGNORES_INLINE) ? 0 : cap->max_inline_data;
    if (qp->attr.srq == NULL) {
        qp->attr.recv_depth = cap->max_recv_wr;
        qp->attr.max_recv_sge = RP__MIN(cap->max_recv_sge, limits->max_sge);
    }
}

/* mlx5 is told not to scatter short messages to the CQE. Its provider would copy them out with the
 * CPU, even into a region that has been destroyed and unmapped since the request was posted. */
static struct ibv_qp *create_with_provider(const struct ib_qp *qp, struct ibv_qp_init_attr *init)
{
    const struct ib_device *device = ib_device_of(&qp->handle.object);
    struct ibv_pd *pd = ib_pd(qp->handle.pd)->verbs;
    errno = EINVAL; /* bnxt_re refuses a size without setting it */
    if (device->mlx5_create_qp == NULL)
        return rp__rdma.ibv_create_qp(pd, init);
    struct mlx5dv_qp_init_attr mlx5 = {.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS,
                                       .create_flags = MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE};
    struct ibv_qp_init_attr_ex extended = {.comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd};
    memcpy(&extended, init, offsetof(struct ibv_qp_init_attr_ex, comp_mask));
    struct ibv_qp *verbs = device->mlx5_create_qp(device->verbs, &extended, &mlx5);
    init->cap = extended.cap;
    return verbs;
}

/* No device tells its largest inline size, so the hint is halved until one is taken. */
static rp_status create_verbs_qp(struct ib_qp *qp)
{
    const rp_qp_attr *attr = &qp->handle.attr;
    for (uint32_t inline_size = attr->max_inline;; inline_size /= 2) {
        struct ibv_qp_init_attr init = init_attr_for(qp);
        init.cap.max_inline_data = inline_size;
        qp->verbs = create_with_provider(qp, &init);
        if (qp->verbs != NULL) {
            record_grants(&qp->handle, &init.cap);
            return RP_OK;
        }
        const int error = rp__ib_errno(-1);
        if (inline_size == 0 || (error != EINVAL && error != ENOMEM))
            break;
    }
    /* Each size is within its own limit, so it is their product that the adapter refuses. */
    if (rp__ib_errno(-1) == EINVAL)
        return rp_fail(RP_ERR_LIMIT,
                       "cannot create a QP for %u sends of %u entries and %u receives of %u: that "
                       "is too large for %s; lower the depths or the entries",
                       attr->send_depth, attr->max_send_sge, attr->recv_depth, attr->max_recv_sge,
                       qp->handle.object.device->info.name);
    return rp__ib_fail_locking((uint64_t)attr->send_depth * sizeof(struct ibv_send_wr),
                               "cannot create a QP for %u sends and %u receives on %s",
                               attr->send_depth, attr->recv_depth,
                               qp->handle.object.device->info.name);
}

/* False if memory ran out. The queue must be freed either way. */
static bool make_queue(struct ib_qp *qp, enum ib_side side)
{
    const rp_qp_attr *attr = &qp->handle.attr;
    const uint32_t depth = side == IB_SEND ? attr->send_depth : attr->recv_depth;
    const uint32_t max_sge = side == IB_SEND ? attr->max_send_sge : attr->max_recv_sge;
    if (!rp__ib_queue_init(&qp->queues[side], side, qp->handle.pd, depth, max_sge))
        return false;
    if (!ib_has_quirk(&qp->handle.object,
                      side == IB_SEND ? IB_LOSES_LATE_SENDS : IB_LOSES_LATE_RECEIVES) ||
        (side == IB_RECV && attr->srq != NULL))
        return true;
    struct ib_pending *pending = &qp->members[side].pending;
    while (pending->mask < depth - 1)
        pending->mask = pending->mask * 2 + 1;
    pending->wrs = malloc(((size_t)pending->mask + 1) * sizeof *pending->wrs);
    return pending->wrs != NULL;
}

static void free_queues(struct ib_qp *qp)
{
    for (enum ib_side side = IB_SEND; side < IB_SIDES; side++) {
        rp__ib_queue_destroy(&qp->queues[side]);
        free(qp->members[side].pending.wrs);
    }
}

/* Drivers may sleep here for long, so the device's mutex is released. The null context makes events
 * that arrive meanwhile be ignored. */
static void destroy_verbs_qp(struct ib_qp *qp)
{
    rp_device *device = qp->handle.object.device;
    qp->verbs->qp_context = NULL;
    if (rp__ib_cm_takes_qp(qp))
        return;
    rp__device_unlock(device);
    rp__ib_released(device, rp__rdma.ibv_destroy_qp(qp->verbs), "a QP");
    rp__device_relock(device);
}

rp_status rp__ib_qp_create(rp_qp *handle)
{
    struct ib_qp *qp = ib_qp(handle);
    RP__TRY(rp__ib_qp_locate(qp));
    RP__TRY(create_verbs_qp(qp));
    const bool has_sends = make_queue(qp, IB_SEND);
    if (!make_queue(qp, IB_RECV) || !has_sends) {
        destroy_verbs_qp(qp);
        free_queues(qp);
        return rp__fail_errno(ENOMEM, "cannot create a QP");
    }
    handle->local.qp_num = qp->verbs->qp_num;
    handle->local.qkey = handle->attr.qkey;
    rp__ib_qp_renumber(qp);
    rp__ib_post_install(qp);
    rp__ib_cq_join(qp, IB_SEND);
    rp__ib_cq_join(qp, IB_RECV);
    return RP_OK;
}

void rp__ib_qp_destroy(rp_qp *handle)
{
    struct ib_qp *qp = ib_qp(handle);
    /* siw would flush as it destroys the QP, after rp__ib_cq_leave() has taken the QP's CQEs. */
    if (ib_has_quirk(&handle->object, IB_LOSES_LATE_SENDS | IB_LOSES_LATE_RECEIVES)) {
        if (!atomic_load(&qp->flushed))
            rp__ib_qp_flush(qp);
        rp__ib_cq_drop_pending(qp, IB_SEND);
        rp__ib_cq_drop_pending(qp, IB_RECV);
    }
    rp__ib_cq_leave(qp, IB_SEND);
    rp__ib_cq_leave(qp, IB_RECV);
    destroy_verbs_qp(qp);
    free_queues(qp);
}
