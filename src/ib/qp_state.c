/* QP state changes: those asked for, under the device's mutex, and those that the adapter makes by
 * itself, which any thread may find out. */
#include <errno.h>
#include <string.h>

#include "base/random.h"
#include "base/sleep.h"
#include "ib/ib.h"

#define FINITE_RETRIES_MAX 6

#define SAME_STATE(ours, theirs) ((int)RP_QP_##ours == IBV_QPS_##theirs)
_Static_assert(SAME_STATE(RESET, RESET) && SAME_STATE(INIT, INIT) && SAME_STATE(RTR, RTR) &&
                   SAME_STATE(RTS, RTS) && SAME_STATE(SQE, SQE) && SAME_STATE(ERROR, ERR),
               "states are numbered as in verbs");

rp_status rp__ib_qp_locate(struct ib_qp *qp)
{
    const struct ib_device *device = ib_device_of(&qp->handle.object);
    const rp_qp_attr *attr = &qp->handle.attr;
    struct ibv_port_attr port;
    RP__TRY(rp__ib_port_attr(device, attr->port, &port));
    /* A port may have no GID yet. That matters, and is reported, only when the QP connects. */
    struct ibv_gid_entry entry = {0};
    const rp_status status = rp__ib_choose_gid(device, attr->port, NULL, NULL, &entry);
    if (status != RP_OK && status != RP_ERR_NOT_FOUND)
        return status;
    rp_endpoint *local = &qp->handle.local;
    memcpy(local->gid.bytes, entry.gid.raw, sizeof local->gid.bytes);
    local->lid = port.lid;
    local->mtu = rp__ib_mtu_within(rp__ib_mtu_bytes(port.active_mtu), attr->tuning.mtu);
    return RP_OK;
}

void rp__ib_qp_renumber(struct ib_qp *qp)
{
    qp->handle.local.psn = (uint32_t)rp__random() & RP__PSN_MASK;
}

void rp__ib_qp_left_srq(struct ib_qp *qp)
{
    atomic_store(&qp->left_srq, true);
    rp__qp_raise_once(&qp->handle, RP_EVENT_QP_LAST_WQE_REACHED);
}

void rp__ib_qp_failed(struct ib_qp *qp)
{
    if (atomic_load(&qp->handle.state) != RP_QP_ERROR)
        rp__qp_set_state(&qp->handle, RP_QP_ERROR);
    if (qp->handle.attr.srq != NULL && ib_has_quirk(&qp->handle.object, IB_NO_LAST_WQE_EVENT))
        rp__ib_qp_left_srq(qp);
}

void rp__ib_qp_flush(struct ib_qp *qp)
{
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_ERR};
    rp__cancel_defer();
    rp__rdma.ibv_modify_qp(qp->verbs, &attr, IBV_QP_STATE);
    rp__cancel_allow();
    atomic_store(&qp->flushed, true);
}

rp_status rp__ib_qp_refresh(rp_qp *handle)
{
    struct ib_qp *qp = ib_qp(handle);
    const rp_qp_state known = atomic_load(&handle->state);
    if (known == RP_QP_ERROR)
        return RP_OK;
    if (known <= RP_QP_INIT)
        return rp__ib_qp_locate(qp);
    return rp__ib_qp_read_state(qp);
}

rp_status rp__ib_qp_read_state(struct ib_qp *qp)
{
    struct ibv_qp_attr attr = {0};
    struct ibv_qp_init_attr init;
    if (ib_has_quirk(&qp->handle.object, IB_NO_QP_QUERY))
        return RP_OK;
    rp__cancel_defer();
    const int error = rp__ib_errno(rp__rdma.ibv_query_qp(qp->verbs, &attr, IBV_QP_STATE, &init));
    rp__cancel_allow();
    if (error != 0)
        return rp__fail_errno(error, "cannot query QP %u", qp->verbs->qp_num);
    /* An iWARP QP whose connection ends goes through SQD or SQE to INIT. RESET means only that the
     * driver does not report the state. */
    const bool ended = ib_device_of(&qp->handle.object)->iwarp && qp->handle.state == RP_QP_RTS &&
                       attr.qp_state != IBV_QPS_RTS && attr.qp_state != IBV_QPS_RESET;
    if (attr.qp_state == IBV_QPS_ERR || ended)
        rp__ib_qp_failed(qp);
    else if (attr.qp_state == IBV_QPS_SQE)
        rp__qp_set_state(&qp->handle, RP_QP_SQE);
    return RP_OK;
}

static unsigned int remote_rights(const struct ib_qp *qp, const rp_qp_tuning *tuning)
{
    unsigned int rights = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
    if ((qp->handle.object.device->info.caps & RP_CAP_ATOMIC) != 0)
        rights |= IBV_ACCESS_REMOTE_ATOMIC;
    return rights & ~tuning->deny_access;
}

/* Returns the attributes that it adds. */
static int apply_tuning(const struct ib_qp *qp, const rp_qp_tuning *tuning, int mask,
                        struct ibv_qp_attr *attr)
{
    attr->qp_access_flags = remote_rights(qp, tuning);
    attr->min_rnr_timer = rp__ib_rnr_delay_code(tuning->rnr_delay_us);
    attr->timeout = rp__ib_ack_timeout_code(tuning->ack_timeout_us);
    attr->retry_cnt = rp__ib_retry_code(tuning->retries);
    attr->rnr_retry = rp__ib_retry_code(tuning->rnr_retries);
    if (qp->handle.attr.type == RP_QP_UD || attr->qp_state == IBV_QPS_RESET ||
        attr->qp_state == IBV_QPS_ERR)
        return 0;
    int added = IBV_QP_ACCESS_FLAGS;
    if (qp->handle.attr.type == RP_QP_UC) {
        attr->qp_access_flags &= IBV_ACCESS_REMOTE_WRITE;
        return added;
    }
    if (attr->qp_state != IBV_QPS_INIT)
        added |= IBV_QP_MIN_RNR_TIMER;
    if ((mask & IBV_QP_SQ_PSN) != 0)
        added |= IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    return added;
}

static rp_status fail_step(const struct ib_qp *qp, const struct ibv_qp_attr *attr, int error)
{
    const rp_device *device = qp->handle.object.device;
    if (attr->qp_state == IBV_QPS_RTR && rp__ib_means_no_route(error))
        return rp__ib_fail_no_route(device, "cannot move the QP to RTR");
    return rp__fail_errno(error, "cannot move QP %u to %s on %s", qp->verbs->qp_num,
                          rp_qp_state_name((rp_qp_state)attr->qp_state), device->info.name);
}

/* What the tuning leaves at 0 stays as the route has it. */
static void apply_path(const rp_qp_tuning *tuning, struct ibv_ah_attr *path)
{
    if (tuning->traffic_class != 0)
        path->grh.traffic_class = (uint8_t)tuning->traffic_class;
    if (tuning->flow_label != 0)
        path->grh.flow_label = (uint32_t)tuning->flow_label;
    if (tuning->service_level != 0)
        path->sl = (uint8_t)tuning->service_level;
}

/* Returns 0 or an errno. */
static int modify(struct ib_qp *qp, struct ibv_qp_attr *attr, int mask)
{
    struct ib_device *device = ib_device_of(&qp->handle.object);
    /* An iWARP QP has nothing to change once it is connected, and drivers refuse the attempt. */
    if (device->iwarp && attr->qp_state == IBV_QPS_RTS)
        return 0;
    /* On RoCE the kernel waits for the peer's Ethernet address, unless its connection manager has
     * found that already. */
    const bool may_sleep = (mask & IBV_QP_AV) != 0 && qp->conn == NULL;
    if (may_sleep)
        rp__device_unlock(&device->handle);
    const int error = rp__ib_errno(rp__rdma.ibv_modify_qp(qp->verbs, attr, mask));
    if (may_sleep)
        rp__device_relock(&device->handle);
    if (may_sleep && error == 0 && atomic_load(&qp->handle.state) == RP_QP_ERROR)
        return ECANCELED;
    /* An iWARP driver refuses this step while it is closing the connection itself. */
    return device->iwarp && attr->qp_state == IBV_QPS_ERR && error == EINVAL ? 0 : error;
}

rp_status rp__ib_qp_step(struct ib_qp *qp, struct ibv_qp_attr *attr, int mask, rp_qp_tuning *tuning)
{
    if (ib_has_quirk(&qp->handle.object, IB_RETRIES_FOREVER))
        tuning->retries = RP__MIN(tuning->retries, FINITE_RETRIES_MAX);
    mask |= IBV_QP_STATE | apply_tuning(qp, tuning, mask, attr);
    apply_path(tuning, &attr->ah_attr);
    const int error = modify(qp, attr, mask);
    if (error != 0)
        return fail_step(qp, attr, error);
    tuning->rnr_delay_us = rp__ib_rnr_delay_us(attr->min_rnr_timer);
    tuning->ack_timeout_us = rp__ib_ack_timeout_us(attr->timeout);
    if ((mask & IBV_QP_PATH_MTU) != 0) {
        qp->own_mtu = tuning->mtu;
        qp->own_reads_in_flight = tuning->reads_in_flight;
        tuning->mtu = qp->handle.local.mtu = rp__ib_mtu_bytes(attr->path_mtu);
    }
    return RP_OK;
}

/* The step to RTR may bring another P_Key index than the QP got in INIT. */
static int pkey_change(const struct ib_qp *qp, const struct rp__transition *transition)
{
    return transition->tuning.pkey_index != qp->handle.attr.tuning.pkey_index ? IBV_QP_PKEY_INDEX
                                                                              : 0;
}

/* Takes a step that needs no peer. */
static rp_status step_alone(struct ib_qp *qp, struct rp__transition *transition, rp_qp_state to)
{
    struct ibv_qp_attr attr = {
        .qp_state = (enum ibv_qp_state)to,
        .port_num = (uint8_t)qp->handle.attr.port,
        .pkey_index = (uint16_t)transition->tuning.pkey_index,
        .qkey = transition->qkey,
        .sq_psn = rp__first_psn(&transition->tuning, qp->handle.local.psn),
        .max_rd_atomic = (uint8_t)rp__reads_issued(&transition->tuning),
    };
    int mask = 0;
    if (to == RP_QP_INIT)
        mask |= IBV_QP_PKEY_INDEX | IBV_QP_PORT;
    if (to == RP_QP_RTR)
        mask |= pkey_change(qp, transition);
    if (to == RP_QP_RTS && transition->from == RP_QP_RTR)
        mask |= IBV_QP_SQ_PSN;
    if (qp->handle.attr.type == RP_QP_UD && to != RP_QP_RESET && to != RP_QP_ERROR)
        mask |= IBV_QP_QKEY;
    return rp__ib_qp_step(qp, &attr, mask, &transition->tuning);
}

static rp_status step_towards_peer(struct ib_qp *qp, struct rp__transition *transition)
{
    const struct ib_device *device = ib_device_of(&qp->handle.object);
    const rp_endpoint *peer = &transition->peer;
    rp_endpoint *local = &qp->handle.local;
    const rp_ah_attr to = {.gid = peer->gid, .lid = peer->lid, .port = qp->handle.attr.port};
    const uint32_t mtu =
        rp__ib_mtu_within(rp__ib_mtu_within(local->mtu, peer->mtu), transition->tuning.mtu);
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_RTR,
        .path_mtu = rp__ib_mtu_code(mtu),
        .dest_qp_num = peer->qp_num,
        .rq_psn = peer->psn,
        .pkey_index = (uint16_t)transition->tuning.pkey_index,
        .max_dest_rd_atomic = (uint8_t)transition->tuning.reads_in_flight,
    };
    const int mask = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                     (qp->handle.attr.type == RP_QP_RC ? IBV_QP_MAX_DEST_RD_ATOMIC : 0) |
                     pkey_change(qp, transition);
    rp_gid source;
    RP__TRY(rp__ib_find_path(device, &to, &local->gid, &attr.ah_attr, &source));
    RP__TRY(rp__ib_qp_step(qp, &attr, mask, &transition->tuning));
    local->gid = source;
    return RP_OK;
}

/* The kernel has no step from RESET straight to the error state. */
static rp_status fail_from_reset(struct ib_qp *qp, struct rp__transition *transition)
{
    RP__TRY(step_alone(qp, transition, RP_QP_INIT));
    const rp_status status = step_alone(qp, transition, RP_QP_ERROR);
    if (status != RP_OK)
        step_alone(qp, transition, RP_QP_RESET);
    return status;
}

/* What the last peer lowered goes back up, unless the reset itself brings another value. */
static void restore_bounds(struct ib_qp *qp, rp_qp_tuning *next)
{
    const rp_qp_tuning *granted = &qp->handle.attr.tuning;
    if (qp->own_mtu == 0)
        return;
    if (next->mtu == granted->mtu)
        next->mtu = qp->own_mtu;
    if (next->reads_in_flight == granted->reads_in_flight)
        next->reads_in_flight = qp->own_reads_in_flight;
    qp->own_mtu = 0;
}

static void forget_connection(struct ib_qp *qp, rp_qp_tuning *tuning)
{
    restore_bounds(qp, tuning);
    rp__ib_forget_drain(qp);
    rp__ib_qp_renumber(qp);
    atomic_store(&qp->left_srq, false);
    atomic_store(&qp->flushed, false);
}

rp_status rp__ib_qp_modify(rp_qp *handle, struct rp__transition *transition)
{
    struct ib_qp *qp = ib_qp(handle);
    const rp_qp_state to = transition->to;
    rp_status status;
    if (to == RP_QP_RTR && handle->attr.type != RP_QP_UD)
        status = step_towards_peer(qp, transition);
    else if (to == RP_QP_ERROR && transition->from == RP_QP_RESET)
        status = fail_from_reset(qp, transition);
    else
        status = step_alone(qp, transition, to);
    if (status != RP_OK && !(to == RP_QP_ERROR && atomic_load(&handle->object.device->lost)))
        return status;
    handle->local.qkey = transition->qkey;
    if (to == RP_QP_RESET && transition->from != RP_QP_RESET)
        forget_connection(qp, &transition->tuning);
    if (to != RP_QP_ERROR) {
        rp__qp_set_state(handle, to);
        return RP_OK;
    }
    atomic_store(&qp->flushed, true);
    rp__ib_qp_failed(qp);
    rp__ib_qp_flush_pending(qp); /* what this fails to complete is left for a drain */
    return RP_OK;
}
