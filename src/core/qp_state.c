/* The QP state machine. */
#include <string.h>

#include "base/api.h"
#include "core/device.h"
#include "core/qp.h"

#define BIT(n) (UINT32_C(1) << (n))

uint32_t rp__qp_supported_opcodes(const rp_qp *qp)
{
    const uint64_t caps = qp->object.device->info.caps;
    uint32_t opcodes = BIT(RP_OP_SEND) | BIT(RP_OP_WRITE) | BIT(RP_OP_READ);
    if ((caps & RP_CAP_IMMEDIATE) != 0)
        opcodes |= BIT(RP_OP_SEND_IMM) | BIT(RP_OP_WRITE_IMM);
    if ((caps & RP_CAP_ATOMIC) != 0)
        opcodes |= BIT(RP_OP_COMPARE_SWAP) | BIT(RP_OP_FETCH_ADD);
    return qp->attr.type == RP_QP_UD ? opcodes & (BIT(RP_OP_SEND) | BIT(RP_OP_SEND_IMM)) : opcodes;
}

void rp__qp_refuse_posts(rp_qp *qp)
{
    qp->send_opcodes = 0;
    qp->opcode_bound = 0;
    qp->takes_receives = false;
}

void rp__qp_set_state(rp_qp *qp, rp_qp_state state)
{
    /* The gates come first: whoever sees the new state finds that they match it. */
    qp->send_opcodes = state >= RP_QP_RTS ? rp__qp_supported_opcodes(qp) : 0;
    qp->opcode_bound = state >= RP_QP_RTS ? RP__OPCODE_COUNT : 0;
    qp->takes_receives = state != RP_QP_RESET && qp->attr.srq == NULL;
    qp->state = state;
    /* Read last, so that a loss at the same moment is not undone. */
    if (qp->object.device->lost)
        rp__qp_refuse_posts(qp);
}

rp_status rp__qp_check_pkey(const rp_qp *qp, int32_t index)
{
    rp_device *device = qp->object.device;
    rp_port_info port = {.size = sizeof(port)};
    if (index == 0)
        return RP_OK;
    RP__TRY(device->ops->port_query(device, qp->attr.port, &port));
    if ((uint32_t)index >= port.pkey_count)
        return rp_fail(RP_ERR_LIMIT, "tuning.pkey_index is %d, but port %u of %s has %u P_Key%s",
                       index, qp->attr.port, device->info.name, port.pkey_count,
                       port.pkey_count == 1 ? "" : "s");
    return RP_OK;
}

static struct rp__transition transition_to(const rp_qp *qp, rp_qp_state state)
{
    return (struct rp__transition){
        .from = qp->state,
        .to = state,
        .qkey = qp->attr.qkey,
        .tuning = qp->attr.tuning,
        .peer = state == RP_QP_RESET ? (rp_endpoint){.qp_num = 0} : qp->peer,
    };
}

/* Stores only what differs: the data path may be reading the rest. */
#define UPDATE(field, value) ((field) != (value) ? (void)((field) = (value)) : (void)0)

static rp_status apply(rp_qp *qp, struct rp__transition *transition)
{
    RP__TRY(qp->object.device->ops->qp_modify(qp, transition));
    rp_qp_tuning *tuning = &qp->attr.tuning;
    UPDATE(qp->attr.qkey, transition->qkey);
    UPDATE(tuning->ack_timeout_us, transition->tuning.ack_timeout_us);
    UPDATE(tuning->retries, transition->tuning.retries);
    UPDATE(tuning->rnr_delay_us, transition->tuning.rnr_delay_us);
    UPDATE(tuning->rnr_retries, transition->tuning.rnr_retries);
    UPDATE(tuning->reads_in_flight, transition->tuning.reads_in_flight);
    UPDATE(tuning->mtu, transition->tuning.mtu);
    UPDATE(tuning->deny_access, transition->tuning.deny_access);
    UPDATE(tuning->flow_label, transition->tuning.flow_label);
    UPDATE(tuning->traffic_class, transition->tuning.traffic_class);
    UPDATE(tuning->service_level, transition->tuning.service_level);
    UPDATE(tuning->pkey_index, transition->tuning.pkey_index);
    if (memcmp(&qp->peer, &transition->peer, sizeof(qp->peer)) != 0)
        qp->peer = transition->peer;
    if (transition->to == RP_QP_RESET)
        qp->conn = (rp_conn_info){.state = RP_CONN_IDLE};
    RP_LOG(RP_LOG_INFO, "QP %u on %s: %s to %s", qp->core.number, qp->object.device->info.name,
           rp_qp_state_name(transition->from), rp_qp_state_name(transition->to));
    return RP_OK;
}

rp_status rp__qp_step(rp_qp *qp, rp_qp_state state)
{
    struct rp__transition transition = transition_to(qp, state);
    return apply(qp, &transition);
}

void rp__qp_fail(rp_qp *qp)
{
    if (qp->state == RP_QP_ERROR)
        return;
    const struct rp__saved_error before = rp__save_error();
    if (rp__qp_step(qp, RP_QP_ERROR) == RP_OK)
        return;
    if (!qp->object.device->lost)
        RP_LOG(RP_LOG_ERROR, "cannot flush QP %u: %s", qp->core.number, rp_last_error());
    rp_fail(RP_OK, "%s", before.text);
}

/* The states from which `state` can be reached; 0 if nothing asks for it. */
static uint32_t ways_into(rp_qp_state state)
{
    switch (state) {
    case RP_QP_RESET:
    case RP_QP_ERROR:
        return UINT32_MAX;
    case RP_QP_INIT:
        return BIT(RP_QP_RESET) | BIT(RP_QP_INIT);
    case RP_QP_RTR:
        return BIT(RP_QP_INIT);
    case RP_QP_RTS:
        return BIT(RP_QP_RTR) | BIT(RP_QP_RTS) | BIT(RP_QP_SQE);
    default:
        return 0;
    }
}

static rp_status check_step(const rp_qp *qp, rp_qp_state from, rp_qp_state to)
{
    if (ways_into(to) == 0 && to != RP_QP_SQE)
        return rp_fail(RP_ERR_INVALID, "cannot modify QP %u: %d is not an rp_qp_state",
                       qp->core.number, to);
    if ((ways_into(to) & BIT(from)) == 0)
        return rp_fail(RP_ERR_STATE,
                       "cannot move QP %u from %s to %s; the order is RESET, INIT, RTR, RTS",
                       qp->core.number, rp_qp_state_name(from), rp_qp_state_name(to));
    if (qp->conn.state == RP_CONN_CONNECTING && ways_into(to) != UINT32_MAX)
        return rp_fail(RP_ERR_STATE,
                       "cannot modify QP %u: it is connecting; wait, or call rp_disconnect",
                       qp->core.number);
    if (to == RP_QP_RESET && from != RP_QP_RESET)
        return rp__device_check_cap(qp->object.device, RP_CAP_QP_RESET);
    if (to == RP_QP_RTR && qp->attr.type == RP_QP_RC)
        return rp__device_check_cap(qp->object.device, RP_CAP_CONNECT_ENDPOINT);
    return RP_OK;
}

/* The first field that an adapter would no longer let change, or null. */
static const char *frozen_field(const struct rp__transition *step, const rp_qp_tuning *now)
{
    const rp_qp_tuning *next = &step->tuning;
    if (step->to != RP_QP_RTS && step->to != RP_QP_ERROR)
        return NULL;
    if (next->mtu != now->mtu)
        return "mtu";
    if (next->reads_in_flight != now->reads_in_flight)
        return "reads_in_flight";
    if (next->flow_label != now->flow_label)
        return "flow_label";
    if (next->traffic_class != now->traffic_class)
        return "traffic_class";
    if (next->service_level != now->service_level)
        return "service_level";
    if (next->pkey_index != now->pkey_index)
        return "pkey_index";
    if (step->from == RP_QP_RTR)
        return NULL;
    if (next->ack_timeout_us != now->ack_timeout_us)
        return "ack_timeout_us";
    if (next->retries != now->retries)
        return "retries";
    return next->rnr_retries != now->rnr_retries ? "rnr_retries" : NULL;
}

static rp_status take_change(const rp_qp *qp, const rp_qp_change *change,
                             struct rp__transition *step)
{
    const bool needs_peer = qp->attr.type == RP_QP_RC && step->to == RP_QP_RTR;
    if (needs_peer != (change->peer != NULL))
        return rp_fail(RP_ERR_INVALID, "cannot move QP %u to %s: %s", qp->core.number,
                       rp_qp_state_name(step->to),
                       needs_peer ? "an RC QP needs `peer`, the other side's endpoint"
                                  : "`peer` goes only with an RC QP's step to RTR");
    if (change->peer != NULL) {
        RP__TRY(rp__endpoint_check(change->peer));
        step->peer = *change->peer;
    }
    if (change->qkey != 0)
        step->qkey = change->qkey;
    RP__TRY(rp__tuning_overlay(qp->object.device, &step->tuning, &change->tuning));
    const char *frozen = frozen_field(step, &qp->attr.tuning);
    if (frozen != NULL)
        return rp_fail(RP_ERR_STATE,
                       "cannot change tuning.%s of QP %u in %s; set it before the QP connects",
                       frozen, qp->core.number, rp_qp_state_name(step->from));
    return rp__qp_check_pkey(qp, RP__MAX(change->tuning.pkey_index, 0));
}

static rp_status change_state(rp_qp *qp, rp_qp_state state, const rp_qp_change *change)
{
    RP__TRY(qp->object.device->ops->qp_refresh(qp));
    struct rp__transition transition = transition_to(qp, state);
    RP__TRY(check_step(qp, transition.from, state));
    RP__TRY(take_change(qp, change, &transition));
    if (state == RP_QP_RESET || (state == RP_QP_ERROR && qp->conn.state == RP_CONN_CONNECTING)) {
        rp__conn_abandon(qp, state == RP_QP_RESET ? "the QP was reset" : "the QP was failed");
        transition.from = qp->state;
    }
    return apply(qp, &transition);
}

static rp_status modify_qp(rp_qp *qp, rp_qp_state state, const rp_qp_change *change)
{
    RP__REQUIRE(qp);
    rp_qp_change wanted;
    RP__TRY(RP__READ_ATTR(rp_qp_change, &wanted, change, RP__NO_FLAGS_FIELD));
    RP__TRY(rp__device_enter(qp->object.device));
    return rp__device_leave(qp->object.device, change_state(qp, state, &wanted));
}

rp_status rp_qp_modify(rp_qp *qp, rp_qp_state state, const rp_qp_change *change)
{
    return RP__TRACED(modify_qp(qp, state, change));
}

static rp_status step_to_peer(rp_qp *qp, const rp_endpoint *peer)
{
    RP__TRY(rp__conn_check_idle(qp));
    RP__TRY(change_state(qp, RP_QP_RTR, &(rp_qp_change){.peer = peer}));
    qp->conn = (rp_conn_info){.state = RP_CONN_IDLE};
    RP__TRY(rp__qp_step(qp, RP_QP_RTS));
    RP_LOG(RP_LOG_CM, "QP %u on %s: connected by endpoint to QP %u", qp->core.number,
           qp->object.device->info.name, peer->qp_num);
    return RP_OK;
}

static rp_status connect_endpoint(rp_qp *qp, const rp_endpoint *peer)
{
    RP__REQUIRE(qp);
    RP__REQUIRE(peer);
    RP__TRY(rp__device_enter(qp->object.device));
    return rp__device_leave(qp->object.device, step_to_peer(qp, peer));
}

rp_status rp_connect_endpoint(rp_qp *qp, const rp_endpoint *peer)
{
    return RP__TRACED(connect_endpoint(qp, peer));
}

static rp_status drain_qp(rp_qp *qp, int timeout_ms)
{
    RP__REQUIRE(qp);
    RP__TRY(rp__check_timeout(timeout_ms));
    const uint64_t deadline = rp__deadline(timeout_ms);
    rp_device *device = qp->object.device;
    RP__TRY(rp__device_enter_any(device));
    if (qp->conn.state == RP_CONN_CONNECTING)
        rp__conn_abandon(qp, "the QP was drained");
    const bool flushing = device->lost || qp->state == RP_QP_ERROR;
    RP__TRY(rp__device_leave(device, flushing ? RP_OK : rp__qp_step(qp, RP_QP_ERROR)));
    return device->ops->qp_drain(qp, deadline);
}

rp_status rp_qp_drain(rp_qp *qp, int timeout_ms)
{
    return RP__TRACED(drain_qp(qp, timeout_ms));
}
