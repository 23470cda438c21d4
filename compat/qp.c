#include "qp.h"

#include <stdlib.h>
#include <string.h>

#include "cq.h"
#include "query.h"

#define PSN_MASK 0xffffffU
#define RETRY_FOREVER 7
#define TIMER_CODE_MAX 31
#define SEND_OPS                                                                                   \
    (IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | IBV_QP_EX_WITH_SEND |        \
     IBV_QP_EX_WITH_SEND_WITH_IMM | IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | \
     IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD)
#define WINDOW_OPS \
    (IBV_QP_EX_WITH_LOCAL_INV | IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_SEND_WITH_INV)

struct group {
    struct rp__list node;
    union ibv_gid gid;
    uint16_t lid;
};

/* What a step between two states needs and allows, by the InfiniBand specification's table for
 * Modify QP. Alternate paths and the SQD state are left out, as on adapters that lack them. */
struct step {
    enum ibv_qp_type type;
    enum ibv_qp_state from;
    enum ibv_qp_state to;
    int required;
    int optional;
};

#define RC_INIT (IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)
#define UD_INIT (IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY)
#define PEER (IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN)
#define UC_RUNNING (IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_PATH_MIG_STATE)
#define RC_RUNNING (UC_RUNNING | IBV_QP_MIN_RNR_TIMER)
#define UD_RUNNING (IBV_QP_CUR_STATE | IBV_QP_QKEY)

static const struct step steps[] = {
    {IBV_QPT_RC, IBV_QPS_RESET, IBV_QPS_INIT, RC_INIT, 0},
    {IBV_QPT_RC, IBV_QPS_INIT, IBV_QPS_INIT, 0, RC_INIT},
    {IBV_QPT_RC, IBV_QPS_INIT, IBV_QPS_RTR, PEER | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
     IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX},
    {IBV_QPT_RC, IBV_QPS_RTR, IBV_QPS_RTS,
     IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
     RC_RUNNING},
    {IBV_QPT_RC, IBV_QPS_RTS, IBV_QPS_RTS, 0, RC_RUNNING},
    {IBV_QPT_UC, IBV_QPS_RESET, IBV_QPS_INIT, RC_INIT, 0},
    {IBV_QPT_UC, IBV_QPS_INIT, IBV_QPS_INIT, 0, RC_INIT},
    {IBV_QPT_UC, IBV_QPS_INIT, IBV_QPS_RTR, PEER, IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX},
    {IBV_QPT_UC, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QP_SQ_PSN, UC_RUNNING},
    {IBV_QPT_UC, IBV_QPS_RTS, IBV_QPS_RTS, 0, UC_RUNNING},
    {IBV_QPT_UC, IBV_QPS_SQE, IBV_QPS_RTS, 0, IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS},
    {IBV_QPT_UD, IBV_QPS_RESET, IBV_QPS_INIT, UD_INIT, 0},
    {IBV_QPT_UD, IBV_QPS_INIT, IBV_QPS_INIT, 0, UD_INIT},
    {IBV_QPT_UD, IBV_QPS_INIT, IBV_QPS_RTR, 0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY},
    {IBV_QPT_UD, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QP_SQ_PSN, UD_RUNNING},
    {IBV_QPT_UD, IBV_QPS_RTS, IBV_QPS_RTS, 0, UD_RUNNING},
    {IBV_QPT_UD, IBV_QPS_SQE, IBV_QPS_RTS, 0, UD_RUNNING},
};

#define FIELD(bit, name)                                                                    \
    {                                                                                       \
        bit, offsetof(struct ibv_qp_attr, name), sizeof(((struct ibv_qp_attr *)NULL)->name) \
    }

static const struct {
    int bit;
    size_t offset;
    size_t size;
} fields[] = {
    FIELD(IBV_QP_ACCESS_FLAGS, qp_access_flags),
    FIELD(IBV_QP_PKEY_INDEX, pkey_index),
    FIELD(IBV_QP_PORT, port_num),
    FIELD(IBV_QP_QKEY, qkey),
    FIELD(IBV_QP_AV, ah_attr),
    FIELD(IBV_QP_PATH_MTU, path_mtu),
    FIELD(IBV_QP_TIMEOUT, timeout),
    FIELD(IBV_QP_RETRY_CNT, retry_cnt),
    FIELD(IBV_QP_RNR_RETRY, rnr_retry),
    FIELD(IBV_QP_RQ_PSN, rq_psn),
    FIELD(IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic),
    FIELD(IBV_QP_MIN_RNR_TIMER, min_rnr_timer),
    FIELD(IBV_QP_SQ_PSN, sq_psn),
    FIELD(IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic),
    FIELD(IBV_QP_DEST_QPN, dest_qp_num),
};

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd_handle, struct ibv_srq_init_attr *attr)
{
    const struct layer_pd *pd = LAYER_FIND(layer_pd, attr != NULL ? pd_handle : NULL, LAYER_PD);
    if (pd != NULL && attr->attr.max_wr == 0)
        layer_refuse(EINVAL, "an SRQ needs room for at least one request");
    struct layer_srq *srq = pd != NULL && attr->attr.max_wr != 0 ? calloc(1, sizeof(*srq)) : NULL;
    if (srq == NULL)
        return NULL;
    struct layer_context *context = layer_context_of(pd_handle->context);
    const rp_srq_attr sizes = {.size = sizeof(sizes),
                               .depth = attr->attr.max_wr,
                               .max_sge = attr->attr.max_sge,
                               .context = &srq->target};
    srq->target = (struct layer_event_target){.object = &srq->object, .context = context};
    srq->verbs = (struct ibv_srq){
        .context = pd_handle->context, .srq_context = attr->srq_context, .pd = pd_handle};
    if (layer_result(rp_srq_create(pd->rp, &sizes, &srq->rp)) != 0 ||
        !layer_register(&srq->object, LAYER_SRQ, &srq->verbs, &context->children)) {
        rp_srq_destroy(srq->rp);
        free(srq);
        return NULL;
    }
    ibv_query_srq(&srq->verbs, &attr->attr);
    return &srq->verbs;
}

struct ibv_srq *layer_create_srq_ex(struct ibv_context *handle, struct ibv_srq_init_attr_ex *attr)
{
    const uint32_t mask = attr->comp_mask;
    (void)handle;
    if ((mask & ~(uint32_t)(IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD)) != 0 ||
        ((mask & IBV_SRQ_INIT_ATTR_TYPE) != 0 && attr->srq_type != IBV_SRQT_BASIC)) {
        layer_refuse(EOPNOTSUPP, "only basic SRQs are supported, and not XRC or tag matching");
        return NULL;
    }
    return ibv_create_srq((mask & IBV_SRQ_INIT_ATTR_PD) != 0 ? attr->pd : NULL,
                          (struct ibv_srq_init_attr *)attr);
}

int ibv_query_srq(struct ibv_srq *srq_handle, struct ibv_srq_attr *attr)
{
    const struct layer_srq *srq = LAYER_FIND(layer_srq, srq_handle, LAYER_SRQ);
    rp_srq_info info = {.size = sizeof(info)};
    if (srq == NULL || attr == NULL)
        return errno = EINVAL;
    const rp_status status = rp_srq_query(srq->rp, &info);
    *attr = (struct ibv_srq_attr){info.depth, info.max_sge, info.limit};
    return layer_result(status);
}

int ibv_modify_srq(struct ibv_srq *srq_handle, struct ibv_srq_attr *attr, int mask)
{
    const struct layer_srq *srq = LAYER_FIND(layer_srq, srq_handle, LAYER_SRQ);
    if (srq == NULL || attr == NULL || (mask & ~IBV_SRQ_LIMIT) != 0)
        return layer_refuse(EINVAL, "only a live SRQ's limit can be changed, and not its size");
    return mask != 0 ? layer_result(rp_srq_arm(srq->rp, attr->srq_limit)) : 0;
}

int ibv_destroy_srq(struct ibv_srq *srq_handle)
{
    struct layer_srq *srq = LAYER_FIND(layer_srq, srq_handle, LAYER_SRQ);
    const int error = srq != NULL ? layer_result(rp_srq_destroy(srq->rp)) : EINVAL;
    if (error == 0) {
        layer_forget_events(&srq->target, __func__);
        layer_retire(&srq->object);
    }
    return error;
}

/* Checks what the program asks for, and fills in the library's attributes. */
static int convert_init_attr(const struct layer_device *device,
                             const struct ibv_qp_init_attr_ex *from, rp_qp_attr *to)
{
    const uint64_t send_ops = SEND_OPS | (layer_has(device, RP_CAP_WINDOWS) ? WINDOW_OPS : 0);
    const uint32_t known =
        IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    if ((from->comp_mask & ~known) != 0 ||
        ((from->comp_mask & IBV_QP_INIT_ATTR_CREATE_FLAGS) != 0 && from->create_flags != 0) ||
        ((from->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) != 0 &&
         (from->send_ops_flags & ~send_ops) != 0))
        return layer_refuse(EOPNOTSUPP, "the QP asks for an extension that is not supported");
    if (from->qp_type != IBV_QPT_RC && from->qp_type != IBV_QPT_UC && from->qp_type != IBV_QPT_UD)
        return layer_refuse(EOPNOTSUPP, "QPs of type %d are not supported", from->qp_type);
    const struct layer_cq *send_cq = LAYER_FIND(layer_cq, from->send_cq, LAYER_CQ);
    const struct layer_cq *recv_cq = LAYER_FIND(layer_cq, from->recv_cq, LAYER_CQ);
    const struct layer_srq *srq = from->srq ? LAYER_FIND(layer_srq, from->srq, LAYER_SRQ) : NULL;
    if (send_cq == NULL || recv_cq == NULL || (from->srq != NULL && srq == NULL))
        return EINVAL;
    *to = (rp_qp_attr){
        .size = sizeof(*to),
        .flags = RP_QP_START_RESET | (from->sq_sig_all ? RP_QP_SIGNAL_ALL : 0) |
                 (layer_has(device, RP_CAP_EXACT) ? RP_QP_EXACT : 0),
        .send_cq = send_cq->rp,
        .recv_cq = recv_cq->rp,
        .srq = srq != NULL ? srq->rp : NULL,
        .type = from->qp_type == IBV_QPT_UD   ? RP_QP_UD
                : from->qp_type == IBV_QPT_UC ? RP_QP_UC
                                              : RP_QP_RC,
        .send_depth = RP__MAX(from->cap.max_send_wr, 1),
        .recv_depth = srq != NULL ? 0 : RP__MAX(from->cap.max_recv_wr, 1),
        .max_send_sge = from->cap.max_send_sge,
        .max_recv_sge = srq != NULL ? 0 : from->cap.max_recv_sge,
        .max_inline = from->cap.max_inline_data,
    };
    return 0;
}

/* The library takes the inline size as a hint, and verbs as a demand. */
static int take_grants(struct layer_qp *qp, struct ibv_qp_cap *cap)
{
    rp_qp_info info = {.size = sizeof(info)};
    const rp_status status = rp_qp_query(qp->rp, &info);
    if (status != RP_OK)
        return layer_failed(status);
    if (info.max_inline < cap->max_inline_data)
        return layer_refuse(EINVAL, "the QP asks for %u bytes of inline data, and the limit is %u",
                            cap->max_inline_data, info.max_inline);
    const bool shared = qp->verbs.srq != NULL;
    *cap = (struct ibv_qp_cap){info.send_depth, shared ? 0 : info.recv_depth, info.max_send_sge,
                               shared ? 0 : info.max_recv_sge, info.max_inline};
    qp->attr.cap = *cap;
    qp->verbs.qp_num = info.local.qp_num;
    return 0;
}

struct layer_qp *layer_qp_create(struct ibv_context *handle, struct ibv_qp_init_attr_ex *attr)
{
    struct layer_context *context = LAYER_FIND(layer_context, handle, LAYER_CONTEXT);
    rp_qp_attr converted;
    if (context == NULL || convert_init_attr(context->device, attr, &converted) != 0)
        return NULL;
    const struct layer_pd *pd =
        LAYER_FIND(layer_pd, (attr->comp_mask & IBV_QP_INIT_ATTR_PD) ? attr->pd : NULL, LAYER_PD);
    struct layer_qp *qp = pd != NULL ? calloc(1, sizeof(*qp)) : NULL;
    if (qp == NULL)
        return NULL;
    qp->target = (struct layer_event_target){.object = &qp->object, .context = context};
    qp->signals_all = attr->sq_sig_all != 0;
    rp__list_init(&qp->groups);
    qp->verbs = (struct ibv_qp){.context = handle,
                                .qp_context = attr->qp_context,
                                .pd = attr->pd,
                                .send_cq = attr->send_cq,
                                .recv_cq = attr->recv_cq,
                                .srq = attr->srq,
                                .state = IBV_QPS_RESET,
                                .qp_type = attr->qp_type,
                                .mutex = PTHREAD_MUTEX_INITIALIZER};
    converted.context = &qp->target;
    if (layer_result(rp_qp_create(pd->rp, &converted, &qp->rp)) == 0 &&
        take_grants(qp, &attr->cap) == 0 &&
        layer_register(&qp->object, LAYER_QP, &qp->verbs, &context->children))
        return qp;
    rp_qp_destroy(qp->rp);
    free(qp);
    return NULL;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
    struct ibv_qp_init_attr_ex extended = {.comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd};
    if (layer_find(attr != NULL ? pd : NULL, LAYER_PD) == NULL)
        return NULL;
    memcpy(&extended, attr, offsetof(struct ibv_qp_init_attr_ex, comp_mask));
    struct layer_qp *qp = layer_qp_create(pd->context, &extended);
    attr->cap = extended.cap;
    return qp != NULL ? &qp->verbs : NULL;
}

int ibv_destroy_qp(struct ibv_qp *qp_handle)
{
    struct layer_qp *qp = LAYER_FIND(layer_qp, qp_handle, LAYER_QP);
    const int error = qp != NULL ? layer_result(rp_qp_destroy(qp->rp)) : EINVAL;
    if (error != 0)
        return error;
    layer_lock();
    if (qp->target.on_connection != NULL)
        qp->target.on_connection(&qp->target, NULL, NULL);
    layer_unlock();
    layer_forget_events(&qp->target, __func__);
    free(qp->batch.wrs);
    layer_retire(&qp->object);
    return 0;
}

/* 4.096 µs times a power of two, where 0 means for ever. */
uint32_t layer_ack_timeout_us(uint8_t code)
{
    const uint64_t us = (UINT64_C(4096) << (code != 0 ? code : TIMER_CODE_MAX)) / 1000;
    return (uint32_t)RP__MIN(us, INT32_MAX);
}

int32_t layer_retries(uint8_t count)
{
    return count == 0 ? RP_RETRY_NONE : count;
}

int32_t layer_rnr_retries(const struct layer_device *device, uint8_t count)
{
    if (!layer_has(device, RP_CAP_RNR_RETRY))
        return RP_RETRY_NONE;
    return count == RETRY_FOREVER ? RP_RETRY_FOREVER : layer_retries(count);
}

/* Without responder resources an adapter refuses every read and atomic as an invalid request. */
uint32_t layer_denied_access(unsigned access_flags, bool answers_no_reads)
{
    const uint32_t possible = answers_no_reads ? RP_ACCESS_REMOTE_WRITE : LAYER_REMOTE_RIGHTS;
    const uint32_t denied = LAYER_REMOTE_RIGHTS & ~(access_flags & possible);
    return denied != 0 ? denied : RP_DENY_NOTHING;
}

/* The delays run 10, 20, 30, 40, 60, 80, 120, 160 µs and so on, and 0 stands after 31. */
static uint32_t rnr_delay_us(uint8_t code)
{
    const uint32_t step = code != 0 ? code : TIMER_CODE_MAX + 1;
    return step == 1 ? 10 : (step % 2 == 0 ? 20U : 30U) << (step / 2 - 1);
}

static int check_mask(const struct layer_qp *qp, enum ibv_qp_state from, enum ibv_qp_state to,
                      int mask)
{
    struct step step = {.from = IBV_QPS_UNKNOWN};
    if (to == IBV_QPS_RESET || to == IBV_QPS_ERR)
        step.from = from;
    for (size_t i = 0; i < RP__COUNT(steps); i++) {
        if (steps[i].type == qp->verbs.qp_type && steps[i].from == from && steps[i].to == to)
            step = steps[i];
    }
    if (step.from != from)
        return layer_refuse(to == IBV_QPS_SQD ? EOPNOTSUPP : EINVAL,
                            "QP %u cannot go from %s to %s", qp->verbs.qp_num,
                            rp_qp_state_name((rp_qp_state)from), rp_qp_state_name((rp_qp_state)to));
    const int missing = step.required & ~mask;
    const int extra = mask & ~(step.required | step.optional | IBV_QP_STATE);
    if (missing == 0 && extra == 0)
        return 0;
    return layer_refuse(
        EINVAL, "to take QP %u from %s to %s, add 0x%x to the attribute mask and remove 0x%x",
        qp->verbs.qp_num, rp_qp_state_name((rp_qp_state)from), rp_qp_state_name((rp_qp_state)to),
        (unsigned)missing, (unsigned)extra);
}

/* `attr` holds the QP's attributes as they would be after the change. */
static int check_values(const struct layer_device *device, const struct ibv_qp_attr *attr, int mask)
{
    const uint32_t reads = device->info.max_reads_in_flight;
    if (((mask & IBV_QP_PORT) != 0 && attr->port_num != LAYER_PORT))
        return layer_refuse(EINVAL, "the QP names port %u; the only port is 1", attr->port_num);
    if ((mask & IBV_QP_PATH_MTU) != 0 &&
        (attr->path_mtu < IBV_MTU_256 || attr->path_mtu > IBV_MTU_4096))
        return layer_refuse(EINVAL, "%d is not an ibv_mtu", attr->path_mtu);
    if (attr->timeout > TIMER_CODE_MAX || attr->min_rnr_timer > TIMER_CODE_MAX ||
        attr->retry_cnt > RETRY_FOREVER || attr->rnr_retry > RETRY_FOREVER)
        return layer_refuse(EINVAL, "a QP's timer codes go up to 31, and its retry counts to 7");
    if (attr->max_rd_atomic > reads || attr->max_dest_rd_atomic > reads)
        return layer_refuse(EINVAL, "a QP can have at most %u reads in flight", reads);
    return 0;
}

static int convert_change(const struct layer_device *device, const struct ibv_qp_attr *attr,
                          int mask, rp_qp_change *change, rp_endpoint *peer)
{
    rp_qp_tuning *tuning = &change->tuning;
    change->qkey = attr->qkey;
    if ((mask & IBV_QP_MAX_DEST_RD_ATOMIC) != 0 && layer_has(device, RP_CAP_EXACT))
        tuning->reads_in_flight = attr->max_dest_rd_atomic;
    if ((mask & IBV_QP_SQ_PSN) != 0 && layer_has(device, RP_CAP_EXACT)) {
        tuning->first_psn = RP_PSN(attr->sq_psn);
        tuning->reads_issued = attr->max_rd_atomic;
    }
    if ((mask & IBV_QP_PKEY_INDEX) != 0)
        tuning->pkey_index = (int16_t)(attr->pkey_index != 0 ? attr->pkey_index : RP_PATH_ZERO);
    if ((mask & IBV_QP_MIN_RNR_TIMER) != 0)
        tuning->rnr_delay_us = rnr_delay_us(attr->min_rnr_timer);
    if ((mask & IBV_QP_TIMEOUT) != 0) {
        tuning->ack_timeout_us = layer_ack_timeout_us(attr->timeout);
        tuning->retries = layer_retries(attr->retry_cnt);
        tuning->rnr_retries = layer_rnr_retries(device, attr->rnr_retry);
    }
    if ((mask & IBV_QP_AV) == 0)
        return 0;
    rp_ah_attr path;
    const int error = layer_ah_attr_to(device, &attr->ah_attr, &path);
    if (error != 0)
        return error;
    *peer = (rp_endpoint){.gid = path.gid,
                          .lid = path.lid,
                          .qp_num = attr->dest_qp_num,
                          .psn = attr->rq_psn & PSN_MASK};
    change->peer = peer;
    tuning->mtu = layer_mtu_bytes(attr->path_mtu);
    tuning->flow_label = (int32_t)path.flow_label;
    tuning->traffic_class = (int16_t)path.traffic_class;
    tuning->service_level = (int16_t)path.service_level;
    return 0;
}

/* The library sends from the one GID that its settings choose. A peer that was given another would
 * drop every packet, so the program is told now. */
static int check_source(const struct layer_device *device, const struct ibv_ah_attr *address,
                        const rp_gid *used)
{
    rp_gid named;
    rp_gid_type type;
    if (!address->is_global ||
        (rp_port_gid(device->rp, 0, address->grh.sgid_index, &named, &type) == RP_OK &&
         memcmp(&named, used, sizeof(named)) == 0))
        return 0;
    return layer_refuse(EINVAL,
                        "the address names source GID %u, which is not the one that %s sends from",
                        address->grh.sgid_index, device->info.name);
}

static int refresh_state(struct layer_qp *qp, rp_qp_info *info)
{
    *info = (rp_qp_info){.size = sizeof(*info)};
    const rp_status status = rp_qp_query(qp->rp, info);
    if (status == RP_OK)
        qp->verbs.state = (enum ibv_qp_state)info->state;
    return layer_result(status);
}

int ibv_modify_qp(struct ibv_qp *qp_handle, struct ibv_qp_attr *attr, int mask)
{
    struct layer_qp *qp = LAYER_FIND(layer_qp, qp_handle, LAYER_QP);
    rp_qp_info info;
    if (qp == NULL || attr == NULL)
        return errno = EINVAL;
    if (refresh_state(qp, &info) != 0)
        return errno;
    const struct layer_device *device = qp->target.context->device;
    const enum ibv_qp_state to = (mask & IBV_QP_STATE) != 0 ? attr->qp_state : qp_handle->state;
    struct ibv_qp_attr next =
        to == IBV_QPS_RESET ? (struct ibv_qp_attr){.cap = qp->attr.cap} : qp->attr;
    for (size_t i = 0; i < RP__COUNT(fields); i++) {
        if ((mask & fields[i].bit) != 0)
            memcpy((char *)&next + fields[i].offset, (const char *)attr + fields[i].offset,
                   fields[i].size);
    }
    rp_qp_change change = {.size = sizeof(change)};
    rp_endpoint peer;
    const bool answers_no_reads = (mask & IBV_QP_MAX_DEST_RD_ATOMIC) != 0
                                      ? next.max_dest_rd_atomic == 0
                                      : qp->answers_no_reads && to != IBV_QPS_RESET;
    if ((mask & (IBV_QP_ACCESS_FLAGS | IBV_QP_MAX_DEST_RD_ATOMIC)) != 0 &&
        layer_has(device, RP_CAP_DENY_ACCESS))
        change.tuning.deny_access = layer_denied_access(next.qp_access_flags, answers_no_reads);
    if (check_mask(qp, qp_handle->state, to, mask) != 0 || check_values(device, &next, mask) != 0 ||
        convert_change(device, &next, mask, &change, &peer) != 0 ||
        ((mask & IBV_QP_AV) != 0 && check_source(device, &next.ah_attr, &info.local.gid) != 0) ||
        layer_result(rp_qp_modify(qp->rp, (rp_qp_state)to, &change)) != 0)
        return errno;
    qp->attr = next;
    qp->answers_no_reads = answers_no_reads;
    qp_handle->state = to;
    return 0;
}

int ibv_query_qp(struct ibv_qp *qp_handle, struct ibv_qp_attr *attr, int mask,
                 struct ibv_qp_init_attr *init_attr)
{
    struct layer_qp *qp = LAYER_FIND(layer_qp, qp_handle, LAYER_QP);
    rp_qp_info info;
    (void)mask; /* only a hint of what is wanted */
    if (qp == NULL || attr == NULL || init_attr == NULL)
        return errno = EINVAL;
    if (refresh_state(qp, &info) != 0)
        return errno;
    *attr = qp->attr;
    attr->qp_state = attr->cur_qp_state = qp_handle->state;
    /* The connection manager, and not the program, has given this QP its peer. */
    if (attr->dest_qp_num == 0 && info.peer.qp_num != 0) {
        layer_ah_attr_from(&(rp_ah_attr){.gid = info.peer.gid, .lid = info.peer.lid},
                           &attr->ah_attr);
        attr->dest_qp_num = info.peer.qp_num;
        attr->rq_psn = info.peer.psn;
        attr->sq_psn = info.local.psn;
        attr->path_mtu = layer_mtu_code(info.tuning.mtu);
        attr->max_dest_rd_atomic = (uint8_t)info.tuning.reads_in_flight;
        attr->max_rd_atomic = info.tuning.reads_issued != 0 ? (uint8_t)info.tuning.reads_issued
                                                            : attr->max_dest_rd_atomic;
    }
    *init_attr = (struct ibv_qp_init_attr){
        qp_handle->qp_context, qp_handle->send_cq, qp_handle->recv_cq, qp_handle->srq, attr->cap,
        qp_handle->qp_type,    qp->signals_all};
    return 0;
}

/* Nothing promises that the bytes of one message land in order. */
int ibv_query_qp_data_in_order(struct ibv_qp *qp, enum ibv_wr_opcode opcode, uint32_t flags)
{
    (void)qp, (void)opcode, (void)flags;
    return 0;
}

static struct group *find_group(const struct layer_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
    RP__LIST_EACH (node, &qp->groups) {
        struct group *group = RP__CONTAINER(node, struct group, node);
        if (group->lid == lid && memcmp(group->gid.raw, gid->raw, sizeof(gid->raw)) == 0)
            return group;
    }
    return NULL;
}

int ibv_attach_mcast(struct ibv_qp *qp_handle, const union ibv_gid *gid, uint16_t lid)
{
    struct layer_qp *qp = LAYER_FIND(layer_qp, gid != NULL ? qp_handle : NULL, LAYER_QP);
    struct group *group = qp != NULL ? calloc(1, sizeof(*group)) : NULL;
    if (group == NULL)
        return errno;
    const int error = layer_result(rp_multicast_attach(qp->rp, (const rp_gid *)gid, lid));
    *group = (struct group){.gid = *gid, .lid = lid};
    layer_lock();
    if (error == 0 && find_group(qp, gid, lid) == NULL)
        rp__list_append(&qp->groups, &group->node);
    else
        free(group);
    layer_unlock();
    return error;
}

int ibv_detach_mcast(struct ibv_qp *qp_handle, const union ibv_gid *gid, uint16_t lid)
{
    struct layer_qp *qp = LAYER_FIND(layer_qp, gid != NULL ? qp_handle : NULL, LAYER_QP);
    if (qp == NULL)
        return EINVAL;
    const int error = layer_result(rp_multicast_detach(qp->rp, (const rp_gid *)gid, lid));
    layer_lock();
    struct group *group = find_group(qp, gid, lid);
    if (group != NULL)
        rp__list_remove(&group->node);
    layer_unlock();
    free(group);
    return error;
}

void layer_qp_leave_groups(struct layer_qp *qp)
{
    RP__LIST_EACH (node, &qp->groups) {
        const struct group group = *RP__CONTAINER(node, struct group, node);
        ibv_detach_mcast(&qp->verbs, &group.gid, group.lid);
    }
}
