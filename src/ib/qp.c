/* Creating and destroying queue pairs. */
#include <errno.h>
#include <stdlib.h>

#include "base/random.h"
#include "ib/ib.h"

#define PSN_MASK 0xffffffU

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
        .qp_type = attr->type == RP_QP_UD ? IBV_QPT_UD : IBV_QPT_RC,
        .sq_sig_all = (attr->flags & RP_QP_SIGNAL_ALL) != 0,
    };
}

static void record_grants(rp_qp *qp, const struct ibv_qp_cap *cap)
{
    const rp_device_info *limits = &qp->object.device->info;
    qp->attr.send_depth = cap->max_send_wr;
    qp->attr.max_send_sge = RP__MIN(cap->max_send_sge, limits->max_sge);
    qp->attr.max_inline = cap->max_inline_data;
    if (qp->attr.srq == NULL) {
        qp->attr.recv_depth = cap->max_recv_wr;
        qp->attr.max_recv_sge = RP__MIN(cap->max_recv_sge, limits->max_sge);
    }
}

/* No device tells its largest inline size, so the hint is halved until one is taken. */
static rp_status create_verbs_qp(struct ib_qp *qp)
{
    const rp_qp_attr *attr = &qp->handle.attr;
    for (uint32_t inline_size = attr->max_inline;; inline_size /= 2) {
        struct ibv_qp_init_attr init = init_attr_for(qp);
        init.cap.max_inline_data = inline_size;
        qp->verbs = rp__rdma.ibv_create_qp(ib_pd(qp->handle.pd)->verbs, &init);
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

static void free_queues(struct ib_qp *qp)
{
    rp__ib_released(qp->handle.object.device, rp__rdma.ibv_destroy_qp(qp->verbs), "a QP");
    rp__ib_queue_destroy(&qp->queues[IB_SEND]);
    rp__ib_queue_destroy(&qp->queues[IB_RECV]);
}

void rp__ib_qp_renumber(struct ib_qp *qp)
{
    qp->handle.local.psn = (uint32_t)rp__random() & PSN_MASK;
}

rp_status rp__ib_qp_create(rp_qp *handle)
{
    struct ib_qp *qp = ib_qp(handle);
    RP__TRY(rp__ib_qp_locate(qp));
    RP__TRY(create_verbs_qp(qp));
    const bool sends = rp__ib_queue_init(&qp->queues[IB_SEND], IB_SEND, handle->attr.send_depth);
    if (!rp__ib_queue_init(&qp->queues[IB_RECV], IB_RECV, handle->attr.recv_depth) || !sends) {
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
    rp__ib_cq_leave(qp, IB_SEND);
    rp__ib_cq_leave(qp, IB_RECV);
    free_queues(qp);
}
