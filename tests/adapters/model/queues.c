/* The model's CQs, SRQs and QPs: their lives, their states and their completions. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <infiniband/mlx5dv.h>

#include "model.h"

enum arming { UNARMED, ARMED_SOLICITED, ARMED };

struct model_channel {
    struct ibv_comp_channel verbs;
    struct mailbox events;
};

struct model_cq {
    struct ibv_cq verbs;
    struct request_list entries;
    int count;
    int users;
    bool overflowed;
    enum arming arming;
};

struct qp_list model_qps;

static struct mailbox *events_of(struct ibv_comp_channel *channel)
{
    return &((struct model_channel *)channel)->events;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    struct model_channel *channel = model_alloc(sizeof *channel);
    channel->verbs.context = context;
    channel->verbs.fd = mailbox_open(&channel->events);
    return &channel->verbs;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
    close(channel->fd);
    free(channel);
    return 0;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
                             struct ibv_comp_channel *channel, int comp_vector)
{
    if (cqe < 1 || cqe > profile_of(context)->device.max_cqe ||
        comp_vector >= context->num_comp_vectors)
        return null_with(EINVAL);
    struct model_cq *cq = model_alloc(sizeof *cq);
    cq->verbs.context = context;
    cq->verbs.channel = channel;
    cq->verbs.cq_context = cq_context;
    cq->verbs.cqe = cqe;
    TAILQ_INIT(&cq->entries);
    return &cq->verbs;
}

int ibv_resize_cq(struct ibv_cq *cq, int cqe)
{
    MODEL_LOCKED;
    const struct profile *profile = profile_of(cq->context);
    if (profile->cq_resize == RESIZE_CORRUPTS)
        model_abort("ibv_resize_cq has freed the CQ's ring, which is still in use");
    if (profile->cq_resize == RESIZE_MISSING)
        return EOPNOTSUPP;
    if (cqe < ((struct model_cq *)cq)->count || cqe > profile->device.max_cqe)
        return EINVAL;
    cq->cqe = cqe;
    return 0;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
    MODEL_LOCKED;
    if (((struct model_cq *)cq)->users != 0)
        return EBUSY;
    if (cq->channel != NULL)
        mailbox_forget(events_of(cq->channel), cq);
    async_forget(cq->context, cq);
    free(cq);
    return 0;
}

int cq_arm(struct ibv_cq *verbs, int solicited_only)
{
    MODEL_LOCKED;
    struct model_cq *cq = (struct model_cq *)verbs;
    if (solicited_only && profile_of(verbs->context)->no_solicited_arming)
        return EOPNOTSUPP;
    cq->arming = solicited_only && cq->arming != ARMED ? ARMED_SOLICITED : ARMED;
    return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context)
{
    MODEL_LOCKED;
    const struct notice *notice = mailbox_take(events_of(channel));
    if (notice == NULL)
        return -1;
    *cq = notice->subject;
    *cq_context = (*cq)->cq_context;
    return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned int nevents)
{
    MODEL_LOCKED;
    while (nevents-- > 0)
        notice_acknowledge(notice_delivered(cq, false));
}

static void request_free(struct request *request)
{
    free(request->inline_data);
    free(request);
}

static void cq_remove(struct model_cq *cq, struct request *entry)
{
    TAILQ_REMOVE(&cq->entries, entry, link);
    cq->count--;
    entry->queue->used -= entry->slots;
    entry->queue->unpolled_errors -= entry->wc.status != IBV_WC_SUCCESS;
    request_free(entry);
}

/* As in the mlx5 provider, the SGEs' addresses are taken for pointers and no key is looked at. */
static void scatter_from_cqe(const struct request *entry)
{
    const struct ibv_sge *sge = entry->sges;
    for (uint32_t done = 0, part; done < entry->cqe_data_length; done += part, sge++) {
        part = entry->cqe_data_length - done;
        part = part < sge->length ? part : sge->length;
        if (part != 0)
            memcpy((void *)(uintptr_t)sge->addr, entry->cqe_data + done, part);
    }
}

int cq_poll(struct ibv_cq *verbs, int max, struct ibv_wc *wcs)
{
    MODEL_LOCKED;
    struct model_cq *cq = (struct model_cq *)verbs;
    struct request *entry = TAILQ_FIRST(&cq->entries);
    int count = 0;
    for (struct request *next; entry != NULL && count < max; entry = next) {
        next = TAILQ_NEXT(entry, link);
        scatter_from_cqe(entry);
        if (entry->wc.status != IBV_WC_SUCCESS && profile_of(verbs->context)->poll_notices_failure)
            entry->qp->verbs.state = IBV_QPS_ERR;
        wcs[count++] = entry->wc;
        cq_remove(cq, entry);
    }
    return count;
}

static void cq_add(struct model_cq *cq, struct request *entry, bool solicited)
{
    if (cq->count == cq->verbs.cqe && !cq->overflowed) {
        cq->overflowed = true;
        async_raise(cq->verbs.context, IBV_EVENT_CQ_ERR, cq);
    }
    if (cq->overflowed) {
        request_free(entry);
        return;
    }
    TAILQ_INSERT_TAIL(&cq->entries, entry, link);
    cq->count++;
    entry->queue->unpolled_errors += entry->wc.status != IBV_WC_SUCCESS;
    if (cq->verbs.channel != NULL && cq->arming >= (solicited ? ARMED_SOLICITED : ARMED)) {
        cq->arming = UNARMED;
        mailbox_post(events_of(cq->verbs.channel), cq);
    }
}

void qp_complete(struct model_qp *qp, struct work_queue *queue, struct ibv_wc wc, bool solicited)
{
    struct request *request = TAILQ_FIRST(&queue->pending);
    const bool failed = wc.status != IBV_WC_SUCCESS;
    const bool is_send = queue == &qp->sends;
    TAILQ_REMOVE(&queue->pending, request, link);
    if (is_send && !failed && !qp->init.sq_sig_all &&
        (request->wr.send_flags & IBV_SEND_SIGNALED) == 0) {
        queue->unsignaled++;
        request_free(request);
        return;
    }
    /* The fields that are not valid after a failure hold rubbish. */
    request->wc = failed ? (struct ibv_wc){.status = wc.status, .opcode = IBV_WC_TM_ADD} : wc;
    request->wc.wr_id = request->wr.wr_id;
    request->wc.qp_num = qp->verbs.qp_num;
    request->qp = qp;
    request->queue = queue;
    request->slots = queue->unsignaled + 1;
    queue->unsignaled = 0;
    cq_add((struct model_cq *)(is_send ? qp->verbs.send_cq : qp->verbs.recv_cq), request,
           solicited || failed);
}

static void queue_init(struct work_queue *queue, uint32_t depth, uint32_t max_sge)
{
    *queue = (struct work_queue){.depth = depth, .max_sge = max_sge};
    TAILQ_INIT(&queue->pending);
}

static void queue_empty(struct work_queue *queue)
{
    for (struct request *r = TAILQ_FIRST(&queue->pending), *next; r != NULL; r = next) {
        next = TAILQ_NEXT(r, link);
        request_free(r);
    }
    queue_init(queue, queue->depth, queue->max_sge);
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *srq_init_attr)
{
    const struct ibv_device_attr *limits = &profile_of(pd->context)->device;
    const struct ibv_srq_attr *size = &srq_init_attr->attr;
    if (limits->max_srq_wr == 0)
        return null_with(EOPNOTSUPP);
    if (size->max_wr > (uint32_t)limits->max_srq_wr ||
        size->max_sge > (uint32_t)limits->max_srq_sge)
        return null_with(EINVAL);
    struct model_srq *srq = model_alloc(sizeof *srq);
    srq->verbs.context = pd->context;
    srq->verbs.srq_context = srq_init_attr->srq_context;
    srq->verbs.pd = pd;
    queue_init(&srq->receives, size->max_wr, size->max_sge);
    return &srq->verbs;
}

int ibv_modify_srq(struct ibv_srq *srq, struct ibv_srq_attr *srq_attr, int srq_attr_mask)
{
    MODEL_LOCKED;
    if (srq_attr_mask != IBV_SRQ_LIMIT)
        return EINVAL;
    ((struct model_srq *)srq)->limit = srq_attr->srq_limit;
    return 0;
}

int ibv_query_srq(struct ibv_srq *srq, struct ibv_srq_attr *srq_attr)
{
    MODEL_LOCKED;
    const struct model_srq *ours = (struct model_srq *)srq;
    if (profile_of(srq->context)->no_srq_query)
        return EOPNOTSUPP;
    *srq_attr = (struct ibv_srq_attr){ours->receives.depth, ours->receives.max_sge, ours->limit};
    return 0;
}

int ibv_destroy_srq(struct ibv_srq *srq)
{
    MODEL_LOCKED;
    for (const struct model_qp *qp = LIST_FIRST(&model_qps); qp != NULL; qp = LIST_NEXT(qp, link))
        if (qp->verbs.srq == srq)
            return EBUSY;
    async_forget(srq->context, srq);
    queue_empty(&((struct model_srq *)srq)->receives);
    free(srq);
    return 0;
}

static bool sizes_fit(const struct profile *profile, const struct ibv_qp_cap *cap)
{
    const uint32_t depth = (uint32_t)profile->device.max_qp_wr;
    const uint32_t sges = (uint32_t)profile->device.max_sge;
    if (profile->needs_both_queues && (cap->max_send_wr == 0 || cap->max_recv_wr == 0))
        return false;
    return cap->max_send_wr <= depth && cap->max_recv_wr <= depth && cap->max_send_sge <= sges &&
           cap->max_recv_sge <= sges &&
           (profile->max_inline == 0 || cap->max_inline_data <= profile->max_inline);
}

static bool scatter_is_enabled(void)
{
    const char *setting = getenv("MLX5_SCATTER_TO_CQE");
    return setting == NULL || strcmp(setting, "0") != 0;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
    static uint32_t last_number = 0x100;
    MODEL_LOCKED;
    const struct profile *profile = profile_of(pd->context);
    struct ibv_qp_cap *cap = &qp_init_attr->cap;
    const enum ibv_qp_type type = qp_init_attr->qp_type;
    if (type == IBV_QPT_RC ? profile->no_rc : type != IBV_QPT_UD || profile->no_ud)
        return null_with(EOPNOTSUPP);
    if (!sizes_fit(profile, cap))
        return profile->create_qp_leaves_errno ? NULL : null_with(EINVAL);
    if (profile->inline_data == INLINE_ALWAYS_MOST || profile->inline_data == INLINE_NONE)
        cap->max_inline_data = profile->max_inline;
    struct model_qp *qp = model_alloc(sizeof *qp);
    qp->verbs = (struct ibv_qp){.context = pd->context,
                                .qp_context = qp_init_attr->qp_context,
                                .pd = pd,
                                .send_cq = qp_init_attr->send_cq,
                                .recv_cq = qp_init_attr->recv_cq,
                                .srq = qp_init_attr->srq,
                                .qp_num = ++last_number,
                                .qp_type = type};
    qp->init = *qp_init_attr;
    qp->scatters = profile->scatters_to_cqe && type == IBV_QPT_RC && scatter_is_enabled();
    queue_init(&qp->sends, cap->max_send_wr, cap->max_send_sge);
    queue_init(&qp->receives, cap->max_recv_wr, cap->max_recv_sge);
    ((struct model_cq *)qp->verbs.send_cq)->users++;
    ((struct model_cq *)qp->verbs.recv_cq)->users++;
    LIST_INSERT_HEAD(&model_qps, qp, link);
    return &qp->verbs;
}

bool mlx5dv_is_supported(struct ibv_device *device)
{
    return ((const struct adapter *)device)->profile->scatters_to_cqe;
}

struct ibv_qp *mlx5dv_create_qp(struct ibv_context *context, struct ibv_qp_init_attr_ex *qp_attr,
                                struct mlx5dv_qp_init_attr *mlx5_qp_attr)
{
    if (!mlx5dv_is_supported(context->device))
        return null_with(EOPNOTSUPP);
    if (qp_attr->comp_mask != IBV_QP_INIT_ATTR_PD)
        return null_with(EINVAL);
    /* The extended attributes begin with the plain ones. */
    struct ibv_qp_init_attr plain;
    memcpy(&plain, qp_attr, sizeof plain);
    struct ibv_qp *qp = ibv_create_qp(qp_attr->pd, &plain);
    MODEL_LOCKED;
    if (qp != NULL && (mlx5_qp_attr->comp_mask & MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS) != 0 &&
        (mlx5_qp_attr->create_flags & MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE) != 0)
        ((struct model_qp *)qp)->scatters = false;
    return qp;
}

struct model_qp *qp_find(uint32_t number)
{
    struct model_qp *qp = LIST_FIRST(&model_qps);
    while (qp != NULL && qp->verbs.qp_num != number)
        qp = LIST_NEXT(qp, link);
    return qp;
}

/* Drops the QP's requests, and those of its completions that have not been polled. */
static void qp_empty(struct model_qp *qp)
{
    struct ibv_cq *const cqs[] = {qp->verbs.send_cq, qp->verbs.recv_cq};
    for (size_t i = 0; i < 2; i++) {
        struct model_cq *cq = (struct model_cq *)cqs[i];
        for (struct request *r = TAILQ_FIRST(&cq->entries), *next; r != NULL; r = next) {
            next = TAILQ_NEXT(r, link);
            if (r->qp == qp)
                cq_remove(cq, r);
        }
    }
    queue_empty(&qp->sends);
    queue_empty(&qp->receives);
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
    MODEL_LOCKED;
    struct model_qp *ours = (struct model_qp *)qp;
    if (ours->stream != NULL)
        stream_abort(ours->stream);
    LIST_REMOVE(ours, link);
    qp_empty(ours);
    async_forget(qp->context, qp);
    ((struct model_cq *)qp->send_cq)->users--;
    ((struct model_cq *)qp->recv_cq)->users--;
    free(ours);
    traffic_run();
    return 0;
}

void qp_flush(struct model_qp *qp, struct work_queue *queue)
{
    while (!TAILQ_EMPTY(&queue->pending))
        qp_complete(qp, queue, (struct ibv_wc){.status = IBV_WC_WR_FLUSH_ERR}, true);
}

static void enter_error_state(struct model_qp *qp, bool by_modify)
{
    const enum last_wqe_event last_wqe = profile_of(qp->verbs.context)->last_wqe;
    if (qp->attr.qp_state == IBV_QPS_ERR)
        return;
    qp->attr.qp_state = IBV_QPS_ERR;
    qp_flush(qp, &qp->sends);
    qp_flush(qp, &qp->receives);
    if (qp->verbs.srq != NULL &&
        (last_wqe == LAST_WQE_ALWAYS || (last_wqe == LAST_WQE_ON_MODIFY && by_modify)))
        async_raise(qp->verbs.context, IBV_EVENT_QP_LAST_WQE_REACHED, qp);
    if (qp->stream != NULL)
        stream_abort(qp->stream);
}

void qp_fail(struct model_qp *qp)
{
    enter_error_state(qp, false);
}

/* The attributes without which InfiniBand refuses a step forward. */
static int required_for(enum ibv_qp_type type, enum ibv_qp_state to)
{
    const bool rc = type == IBV_QPT_RC;
    if (to == IBV_QPS_INIT)
        return IBV_QP_PKEY_INDEX | IBV_QP_PORT | (rc ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY);
    if (to == IBV_QPS_RTR)
        return rc ? IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                        IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER
                  : 0;
    return IBV_QP_SQ_PSN |
           (rc ? IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC
               : 0);
}

static int check_infiniband_step(const struct model_qp *qp, const struct ibv_qp_attr *attr,
                                 int mask, enum ibv_qp_state to)
{
    const struct adapter *adapter = adapter_of(qp->verbs.context);
    const struct ibv_device_attr *limits = &adapter->profile->device;
    const enum ibv_qp_state from = qp->attr.qp_state;
    if (((mask & IBV_QP_AV) != 0 && !path_is_valid(adapter, &attr->ah_attr)) ||
        ((mask & IBV_QP_PKEY_INDEX) != 0 && attr->pkey_index != 0) ||
        ((mask & IBV_QP_MAX_QP_RD_ATOMIC) != 0 &&
         attr->max_rd_atomic > limits->max_qp_init_rd_atom) ||
        ((mask & IBV_QP_MAX_DEST_RD_ATOMIC) != 0 &&
         attr->max_dest_rd_atomic > limits->max_qp_rd_atom))
        return EINVAL;
    if (to == IBV_QPS_RESET || to == IBV_QPS_ERR)
        return to == IBV_QPS_ERR && from == IBV_QPS_RESET ? EINVAL : 0;
    if (to == from)
        return to == IBV_QPS_RTR ? EINVAL : 0;
    const int required = required_for(qp->verbs.qp_type, to);
    return to == from + 1 && to <= IBV_QPS_RTS && (mask & required) == required ? 0 : EINVAL;
}

/* Only the connection manager takes an iWARP QP to RTS. */
static int check_iwarp_step(const struct model_qp *qp, int mask, enum ibv_qp_state to)
{
    const enum ibv_qp_state from = qp->attr.qp_state;
    const bool idle = from <= IBV_QPS_INIT || qp->closed_as == IBV_QPS_INIT;
    if (profile_of(qp->verbs.context)->closes_to_idle) {
        if ((mask & IBV_QP_ACCESS_FLAGS) != 0 && !idle)
            return EIO;
        if (qp->closed_as == IBV_QPS_SQD || (from == IBV_QPS_RTS && to <= IBV_QPS_INIT))
            return EINVAL;
    }
    return to == IBV_QPS_RTS && idle ? EINVAL : 0;
}

static void take_attributes(struct ibv_qp_attr *held, const struct ibv_qp_attr *given, int mask)
{
#define FIELD(bit, name)                                            \
    {                                                               \
        bit, offsetof(struct ibv_qp_attr, name), sizeof given->name \
    }
    static const struct {
        int bit;
        size_t offset;
        size_t size;
    } fields[] = {
        FIELD(IBV_QP_ACCESS_FLAGS, qp_access_flags),
        FIELD(IBV_QP_PORT, port_num),
        FIELD(IBV_QP_QKEY, qkey),
        FIELD(IBV_QP_AV, ah_attr),
        FIELD(IBV_QP_PATH_MTU, path_mtu),
        FIELD(IBV_QP_DEST_QPN, dest_qp_num),
        FIELD(IBV_QP_RQ_PSN, rq_psn),
        FIELD(IBV_QP_SQ_PSN, sq_psn),
        FIELD(IBV_QP_TIMEOUT, timeout),
        FIELD(IBV_QP_RETRY_CNT, retry_cnt),
        FIELD(IBV_QP_RNR_RETRY, rnr_retry),
        FIELD(IBV_QP_MIN_RNR_TIMER, min_rnr_timer),
        FIELD(IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic),
        FIELD(IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic),
    };
    for (size_t i = 0; i < sizeof fields / sizeof fields[0]; i++)
        if ((mask & fields[i].bit) != 0)
            memcpy((char *)held + fields[i].offset, (const char *)given + fields[i].offset,
                   fields[i].size);
}

static void change_state(struct model_qp *qp, enum ibv_qp_state to)
{
    const enum qp_reset reset = profile_of(qp->verbs.context)->reset;
    const enum ibv_qp_state from = qp->attr.qp_state;
    if (to == IBV_QPS_ERR ||
        (to == IBV_QPS_RESET && from != IBV_QPS_RESET && reset == RESET_FAILS_QP)) {
        qp->closed_as = IBV_QPS_RESET;
        enter_error_state(qp, true);
    } else if (to == IBV_QPS_RESET && reset != RESET_IGNORED) {
        qp_empty(qp);
        qp->attr = (struct ibv_qp_attr){0};
        qp->closed_as = IBV_QPS_RESET;
    } else if (!is_iwarp(qp->verbs.context) || (from == IBV_QPS_RESET && to == IBV_QPS_INIT)) {
        qp->attr.qp_state = to;
    }
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
    MODEL_LOCKED;
    struct model_qp *ours = (struct model_qp *)qp;
    const bool moves = (attr_mask & IBV_QP_STATE) != 0;
    const enum ibv_qp_state to = moves ? attr->qp_state : ours->attr.qp_state;
    const int error = is_iwarp(qp->context) ? check_iwarp_step(ours, attr_mask, to)
                                            : check_infiniband_step(ours, attr, attr_mask, to);
    if (error != 0)
        return error;
    take_attributes(&ours->attr, attr, attr_mask);
    if (moves) {
        qp->state = to;
        change_state(ours, to);
        traffic_run();
    }
    return 0;
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask,
                 struct ibv_qp_init_attr *init_attr)
{
    MODEL_LOCKED;
    const struct model_qp *ours = (struct model_qp *)qp;
    const enum qp_query query = profile_of(qp->context)->query;
    if (query == QUERY_MISSING)
        return EOPNOTSUPP;
    *attr = query == QUERY_STATE_ONLY ? (struct ibv_qp_attr){0} : ours->attr;
    if (query == QUERY_NO_TIMERS)
        attr->timeout = attr->min_rnr_timer = 0;
    attr->qp_state = ours->closed_as != IBV_QPS_RESET ? ours->closed_as : ours->attr.qp_state;
    attr->cur_qp_state = attr->qp_state;
    attr->cap = ours->init.cap;
    *init_attr = ours->init;
    if ((attr_mask & IBV_QP_STATE) != 0)
        qp->state = attr->qp_state;
    return 0;
}
