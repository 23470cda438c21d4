/* The stand-in's CQs, QPs and SRQs. Work stays queued until its QP fails, and then flushes. */
#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "fake_internal.h"

#define SEND_ENTRIES_MAX 2048

struct fake_channel {
    struct ibv_comp_channel verbs;
    struct fake_cq *cq;
};

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    FAKE_CALL(NULL);
    struct fake_channel *channel = fake_new(sizeof *channel);
    channel->verbs = (struct ibv_comp_channel){.context = context, .fd = fake_semaphore()};
    return &channel->verbs;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
    FAKE_LOCKED;
    if (channel->refcnt != 0)
        fake_complain("a channel was destroyed before its CQ");
    close(channel->fd);
    return fake_delete(channel);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
                             struct ibv_comp_channel *channel, int comp_vector)
{
    FAKE_CALL(NULL);
    if (cqe > fake.device.max_cqe || comp_vector >= context->num_comp_vectors)
        fake_complain("a CQ is beyond the adapter's limits");
    struct fake_cq *cq = fake.cq = fake_new(sizeof *cq);
    cq->verbs = (struct ibv_cq){
        .context = context, .channel = channel, .cq_context = cq_context, .cqe = cqe};
    cq->vector = comp_vector;
    if (channel != NULL) {
        channel->refcnt++;
        ((struct fake_channel *)channel)->cq = cq;
    }
    return &cq->verbs;
}

int ibv_resize_cq(struct ibv_cq *cq, int cqe)
{
    FAKE_CALL(fake_result(errno));
    fake.resizes++;
    if (!fake.can_resize)
        return fake_result(EOPNOTSUPP);
    cq->cqe = cqe;
    return 0;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
    FAKE_LOCKED;
    if (((struct fake_cq *)cq)->unacknowledged != 0)
        fake_complain("a destroy would hang: a CQ event is unacknowledged");
    if (cq->channel != NULL) {
        cq->channel->refcnt--;
        fake_forget_events(cq);
    }
    return fake_delete(cq);
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context)
{
    if (!fake_take(channel->fd))
        return -1;
    FAKE_LOCKED;
    struct fake_cq *fired = ((struct fake_channel *)channel)->cq;
    fired->unacknowledged++;
    *cq = &fired->verbs;
    *cq_context = fired->verbs.cq_context;
    return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned int nevents)
{
    FAKE_LOCKED;
    ((struct fake_cq *)cq)->unacknowledged -= (int)nevents;
}

void fake_complete(struct fake_cq *cq, struct ibv_wc wc)
{
    FAKE_LOCKED;
    if (cq->count == cq->verbs.cqe || cq->count == FAKE_QUEUE_MAX) {
        fake_complain("a CQ overflowed");
        return;
    }
    cq->entries[cq->count++] = wc;
    if (cq->armed)
        fake_post(cq->verbs.channel->fd);
    cq->armed = false;
}

static int poll_cq(struct ibv_cq *verbs, int max, struct ibv_wc *wcs)
{
    FAKE_CALL_AS("ibv_poll_cq", -2);
    struct fake_cq *cq = (struct fake_cq *)verbs;
    const int count = cq->count < max ? cq->count : max;
    cq->count -= count;
    memcpy(wcs, cq->entries, (size_t)count * sizeof *wcs);
    memmove(cq->entries, &cq->entries[count], (size_t)cq->count * sizeof *wcs);
    return count;
}

static int req_notify_cq(struct ibv_cq *verbs, int solicited_only)
{
    FAKE_CALL_AS("ibv_req_notify_cq", fake_result(errno));
    ((struct fake_cq *)verbs)->armed = true;
    ((struct fake_cq *)verbs)->solicited_only = solicited_only;
    return 0;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
    static uint32_t next_number = 0x100;
    FAKE_CALL(NULL);
    const struct ibv_qp_cap *cap = &qp_init_attr->cap;
    if (cap->max_inline_data > fake.max_inline ||
        cap->max_send_wr * cap->max_send_sge > SEND_ENTRIES_MAX) {
        errno = fake.keeps_errno ? errno : EINVAL;
        return NULL;
    }
    qp_init_attr->cap.max_send_sge += 1; /* adapters round up */
    struct fake_qp *qp = fake.qp = fake_new(sizeof *qp);
    qp->init = *qp_init_attr;
    qp->scatters_to_cqe = fake.is_mlx5;
    qp->sends.capacity = qp_init_attr->cap.max_send_wr;
    qp->receives.capacity = qp_init_attr->cap.max_recv_wr;
    qp->verbs = (struct ibv_qp){.context = pd->context,
                                .qp_context = qp_init_attr->qp_context,
                                .qp_num = next_number++,
                                .qp_type = qp_init_attr->qp_type};
    return &qp->verbs;
}

struct ibv_qp *mlx5dv_create_qp(struct ibv_context *context, struct ibv_qp_init_attr_ex *qp_attr,
                                struct mlx5dv_qp_init_attr *mlx5_qp_attr)
{
    (void)context;
    struct ibv_qp *qp = ibv_create_qp(qp_attr->pd, (struct ibv_qp_init_attr *)qp_attr);
    if (qp != NULL && (mlx5_qp_attr->comp_mask & MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS) != 0 &&
        (mlx5_qp_attr->create_flags & MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE) != 0)
        ((struct fake_qp *)qp)->scatters_to_cqe = false;
    return qp;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
    FAKE_LOCKED;
    fake_wait(__func__);
    if (((struct fake_qp *)qp)->groups != 0)
        fake_complain("a QP was destroyed while in a multicast group");
    if (fake.device.vendor_id == FAKE_SIW)
        fake_flush((struct fake_qp *)qp);
    fake_forget_events(qp);
    return fake_delete(qp);
}

static void flush_queue(const struct fake_qp *qp, struct fake_queue *queue, struct ibv_cq *cq)
{
    /* Fields that are not valid after a failure hold rubbish. */
    struct ibv_wc wc = {
        .status = IBV_WC_WR_FLUSH_ERR, .opcode = IBV_WC_TM_ADD, .qp_num = qp->verbs.qp_num};
    for (uint32_t i = 0; i < queue->count; i++) {
        wc.wr_id = queue->ids[i];
        fake_complete((struct fake_cq *)cq, wc);
    }
    queue->count = 0;
}

void fake_flush(struct fake_qp *qp)
{
    FAKE_LOCKED;
    flush_queue(qp, &qp->sends, qp->init.send_cq);
    flush_queue(qp, &qp->receives, qp->init.recv_cq);
}

static void flush_if_failed(struct fake_qp *qp)
{
    if (qp->attr.qp_state == IBV_QPS_ERR && !fake.holds_work)
        fake_flush(qp);
}

enum {
    AT_INIT = IBV_QP_PKEY_INDEX | IBV_QP_PORT,
    RIGHTS = IBV_QP_ACCESS_FLAGS,
    RC_TO_RTR = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
    RC_TO_RTS = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                IBV_QP_MAX_QP_RD_ATOMIC,
};

/* The attributes that InfiniBand requires and allows at each step. */
static const struct {
    enum ibv_qp_type type;
    enum ibv_qp_state from;
    enum ibv_qp_state to;
    int required;
    int optional;
} steps[] = {
    {IBV_QPT_RC, IBV_QPS_RESET, IBV_QPS_INIT, AT_INIT | RIGHTS, 0},
    {IBV_QPT_RC, IBV_QPS_INIT, IBV_QPS_INIT, 0, AT_INIT | RIGHTS},
    {IBV_QPT_RC, IBV_QPS_INIT, IBV_QPS_RTR, RC_TO_RTR, RIGHTS | IBV_QP_PKEY_INDEX},
    {IBV_QPT_RC, IBV_QPS_RTR, IBV_QPS_RTS, RC_TO_RTS, RIGHTS | IBV_QP_MIN_RNR_TIMER},
    {IBV_QPT_RC, IBV_QPS_RTS, IBV_QPS_RTS, 0, RIGHTS | IBV_QP_MIN_RNR_TIMER},
    {IBV_QPT_UD, IBV_QPS_RESET, IBV_QPS_INIT, AT_INIT | IBV_QP_QKEY, 0},
    {IBV_QPT_UD, IBV_QPS_INIT, IBV_QPS_INIT, 0, AT_INIT | IBV_QP_QKEY},
    {IBV_QPT_UD, IBV_QPS_INIT, IBV_QPS_RTR, 0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY},
    {IBV_QPT_UD, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QP_SQ_PSN, IBV_QP_QKEY},
    {IBV_QPT_UD, IBV_QPS_RTS, IBV_QPS_RTS, 0, IBV_QP_QKEY},
    {IBV_QPT_UD, IBV_QPS_SQE, IBV_QPS_RTS, 0, IBV_QP_QKEY},
};

static bool step_is_legal(const struct fake_qp *qp, enum ibv_qp_state to, int mask)
{
    const enum ibv_qp_state from = qp->attr.qp_state;
    if (to == IBV_QPS_RESET || to == IBV_QPS_ERR)
        return mask == 0 && (to == IBV_QPS_RESET || from != IBV_QPS_RESET);
    for (size_t i = 0; i < sizeof steps / sizeof steps[0]; i++)
        if (steps[i].type == qp->verbs.qp_type && steps[i].from == from && steps[i].to == to)
            return (mask & ~steps[i].optional) == steps[i].required;
    return false;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
    FAKE_CALL(fake_result(errno));
    struct fake_qp *ours = (struct fake_qp *)qp;
    if (fake.gone)
        return fake_result(EIO);
    if (!step_is_legal(ours, attr->qp_state, attr_mask ^ IBV_QP_STATE))
        return fake_result(EINVAL);
#define TAKE(bit, field) \
    ours->attr.field = (attr_mask & (bit)) != 0 ? attr->field : ours->attr.field
    TAKE(IBV_QP_STATE, qp_state);
    TAKE(IBV_QP_ACCESS_FLAGS, qp_access_flags);
    TAKE(IBV_QP_PKEY_INDEX, pkey_index);
    TAKE(IBV_QP_PORT, port_num);
    TAKE(IBV_QP_QKEY, qkey);
    TAKE(IBV_QP_AV, ah_attr);
    TAKE(IBV_QP_PATH_MTU, path_mtu);
    TAKE(IBV_QP_TIMEOUT, timeout);
    TAKE(IBV_QP_RETRY_CNT, retry_cnt);
    TAKE(IBV_QP_RNR_RETRY, rnr_retry);
    TAKE(IBV_QP_RQ_PSN, rq_psn);
    TAKE(IBV_QP_SQ_PSN, sq_psn);
    TAKE(IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic);
    TAKE(IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic);
    TAKE(IBV_QP_MIN_RNR_TIMER, min_rnr_timer);
    TAKE(IBV_QP_DEST_QPN, dest_qp_num);
    if (attr->qp_state == IBV_QPS_RESET)
        ours->sends.count = ours->receives.count = 0;
    flush_if_failed(ours);
    return 0;
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask,
                 struct ibv_qp_init_attr *init_attr)
{
    (void)attr_mask;
    FAKE_CALL(fake_result(errno));
    *attr = ((struct fake_qp *)qp)->attr;
    *init_attr = ((struct fake_qp *)qp)->init;
    return 0;
}

static bool enqueue(struct fake_queue *queue, uint64_t id)
{
    if (fake.discards_work)
        return true;
    if (queue->count == queue->capacity)
        return false;
    queue->ids[queue->count++] = id;
    return true;
}

static int post_send(struct ibv_qp *verbs, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
    *bad = wr;
    FAKE_CALL_AS("ibv_post_send", fake_result(errno));
    struct fake_qp *qp = (struct fake_qp *)verbs;
    if (qp->attr.qp_state == IBV_QPS_ERR && fake.late_post_error != 0)
        return fake_result(fake.late_post_error);
    fake.post_calls++;
    for (int i = 0; *bad != NULL && enqueue(&qp->sends, (*bad)->wr_id); *bad = (*bad)->next) {
        if (verbs->qp_type == IBV_QPT_UD && (*bad)->wr.ud.ah == NULL)
            fake_complain("a provider would crash: a datagram has no address handle");
        fake.sends[i++] = **bad;
    }
    flush_if_failed(qp);
    return *bad == NULL ? 0 : fake_result(ENOMEM);
}

static int post_receives(struct fake_queue *queue, struct ibv_recv_wr **bad)
{
    fake.post_calls++;
    for (int i = 0; *bad != NULL && enqueue(queue, (*bad)->wr_id); *bad = (*bad)->next)
        fake.receives[i++] = **bad;
    return *bad == NULL ? 0 : fake_result(ENOMEM);
}

/* Like Soft-RoCE, the stand-in for it does not look at a receive until something else happens. */
static int post_recv(struct ibv_qp *verbs, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
    *bad = wr;
    FAKE_CALL_AS("ibv_post_recv", fake_result(errno));
    struct fake_qp *qp = (struct fake_qp *)verbs;
    if (qp->attr.qp_state == IBV_QPS_ERR && fake.late_post_error != 0)
        return fake_result(fake.late_post_error);
    const int result = post_receives(&qp->receives, bad);
    if (result == 0 && fake.device.vendor_id != FAKE_SOFT_ROCE)
        flush_if_failed(qp);
    return result;
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
    *bad = wr;
    FAKE_CALL_AS("ibv_post_srq_recv", fake_result(errno));
    return post_receives(&((struct fake_srq *)srq)->receives, bad);
}

const struct ibv_context_ops fake_ops = {.poll_cq = poll_cq,
                                         .req_notify_cq = req_notify_cq,
                                         .post_send = post_send,
                                         .post_recv = post_recv,
                                         .post_srq_recv = post_srq_recv};

int ibv_attach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
    FAKE_CALL(fake_result(errno));
    fake.ah = (struct ibv_ah_attr){.grh.dgid = *gid, .dlid = lid};
    ((struct fake_qp *)qp)->groups++;
    return 0;
}

int ibv_detach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
    (void)gid;
    (void)lid;
    FAKE_LOCKED;
    ((struct fake_qp *)qp)->groups--;
    return 0;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *srq_init_attr)
{
    FAKE_CALL(NULL);
    struct fake_srq *srq = fake.srq = fake_new(sizeof *srq);
    srq->verbs =
        (struct ibv_srq){.context = pd->context, .srq_context = srq_init_attr->srq_context};
    srq->receives.capacity = srq_init_attr->attr.max_wr;
    return &srq->verbs;
}

int ibv_modify_srq(struct ibv_srq *srq, struct ibv_srq_attr *srq_attr, int srq_attr_mask)
{
    FAKE_CALL(fake_result(errno));
    if (srq_attr_mask != IBV_SRQ_LIMIT)
        return fake_result(EINVAL);
    ((struct fake_srq *)srq)->limit = srq_attr->srq_limit;
    return 0;
}

int ibv_query_srq(struct ibv_srq *srq, struct ibv_srq_attr *srq_attr)
{
    FAKE_CALL(fake_result(errno));
    srq_attr->srq_limit = ((struct fake_srq *)srq)->limit;
    return 0;
}

int ibv_destroy_srq(struct ibv_srq *srq)
{
    FAKE_LOCKED;
    fake_forget_events(srq);
    return fake_delete(srq);
}
