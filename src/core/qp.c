/* Queue pairs and their state machine. Owns a QP's attributes and peer, under the device's mutex,
 * and the atomic copies of its state that the data path tests. */
#include "core/qp.h"

#include <string.h>

#include "base/api.h"
#include "core/device.h"
#include "core/failure.h"

#define QP_FLAGS \
    (RP_QP_SINGLE_THREAD | RP_QP_SIGNAL_ALL | RP_QP_START_RESET | RP_QP_CREDITED_RECV | RP_QP_EXACT)
#define DEFAULT_DEPTH 128
#define DEFAULT_INLINE 64
#define DRAIN_SLICE_NS (100 * RP__NS_PER_MS)
#define BIT(n) (UINT32_C(1) << (n))

/* One control call at a time. */

static bool claim_by(rp_qp *qp, uint64_t deadline_ns)
{
    rp_device *device = qp->object.device;
    for (bool in_time = true; qp->core.busy && in_time;)
        in_time = rp__cond_wait(&device->core.qp_idle, &device->mutex, deadline_ns);
    const bool claimed = !qp->core.busy;
    qp->core.busy = true;
    return claimed;
}

void rp__qp_claim(rp_qp *qp)
{
    claim_by(qp, RP__NEVER);
}

void rp__qp_unclaim(rp_qp *qp)
{
    qp->core.busy = false;
    pthread_cond_broadcast(&qp->object.device->core.qp_idle);
}

int rp__qp_leave(rp_qp *qp, int result)
{
    rp__qp_unclaim(qp);
    return rp__device_leave(qp->object.device, result);
}

rp_status rp__qp_enter_any(rp_qp *qp)
{
    RP__TRY(rp__device_enter_any(qp->object.device));
    rp__qp_claim(qp);
    return RP_OK;
}

rp_status rp__qp_enter(rp_qp *qp)
{
    RP__TRY(rp__qp_enter_any(qp));
    const rp_status status = rp__device_check_alive(qp->object.device);
    return status == RP_OK ? RP_OK : rp__qp_leave(qp, status);
}

/* States. */

uint32_t rp__qp_supported_opcodes(const rp_qp *qp)
{
    const uint64_t caps = qp->object.device->info.caps;
    uint32_t opcodes = BIT(RP_OP_SEND) | BIT(RP_OP_WRITE) | BIT(RP_OP_READ);
    if ((caps & RP_CAP_IMMEDIATE) != 0)
        opcodes |= BIT(RP_OP_SEND_IMM) | BIT(RP_OP_WRITE_IMM);
    if ((caps & RP_CAP_ATOMIC) != 0)
        opcodes |= BIT(RP_OP_COMPARE_SWAP) | BIT(RP_OP_FETCH_ADD);
    if ((caps & RP_CAP_WINDOWS) != 0)
        opcodes |= BIT(RP_OP_SEND_INVALIDATE) | BIT(RP_OP_INVALIDATE);
    if (qp->attr.type == RP_QP_UC)
        return opcodes & ((BIT(RP_OP_READ) - 1) | BIT(RP_OP_INVALIDATE));
    return qp->attr.type == RP_QP_UD ? opcodes & (BIT(RP_OP_SEND) | BIT(RP_OP_SEND_IMM)) : opcodes;
}

static void refuse_posts(rp_qp *qp)
{
    qp->send_opcodes = 0;
    qp->takes_receives = false;
}

void rp__qp_set_state(rp_qp *qp, rp_qp_state state)
{
    /* Store `state` last, so that a thread that sees RTS also finds posting allowed. */
    qp->send_opcodes = state >= RP_QP_RTS ? rp__qp_supported_opcodes(qp) : 0;
    qp->takes_receives = state != RP_QP_RESET && qp->attr.srq == NULL;
    if (state == RP_QP_RESET)
        qp->core.raised_once = 0;
    if (state == RP_QP_RESET || (state == RP_QP_RTS && qp->state == RP_QP_SQE))
        rp__failure_forget(qp);
    qp->state = state;
    /* Test `lost` last, or the stores above could undo a concurrent refuse_posts(). */
    if (qp->object.device->lost)
        refuse_posts(qp);
}

void rp__qp_raise_once(rp_qp *qp, rp_event_type type)
{
    if ((atomic_fetch_or(&qp->core.raised_once, BIT(type)) & BIT(type)) == 0)
        rp__raise_object_event(&qp->object, type);
}

static rp_status check_pkey(const rp_qp *qp, int32_t index)
{
    rp_device *device = qp->object.device;
    rp_port_info port = {.size = sizeof(port)};
    if (index == 0)
        return RP_OK;
    RP__TRY(RP__OP(device, port_query, device, qp->attr.port, &port));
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
    RP__TRY(RP__OP(qp->object.device, qp_modify, qp, transition));
    rp_qp_tuning *tuning = &qp->attr.tuning;
    UPDATE(qp->attr.qkey, transition->qkey);
    UPDATE(tuning->ack_timeout_us, transition->tuning.ack_timeout_us);
    UPDATE(tuning->retries, transition->tuning.retries);
    UPDATE(tuning->rnr_delay_us, transition->tuning.rnr_delay_us);
    UPDATE(tuning->rnr_retries, transition->tuning.rnr_retries);
    UPDATE(tuning->reads_in_flight, transition->tuning.reads_in_flight);
    UPDATE(tuning->reads_issued, transition->tuning.reads_issued);
    UPDATE(tuning->first_psn, transition->tuning.first_psn);
    UPDATE(qp->local.psn, rp__first_psn(tuning, qp->local.psn));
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

/* One legal step with no change of attributes. */
static rp_status step_to(rp_qp *qp, rp_qp_state state)
{
    struct rp__transition transition = transition_to(qp, state);
    return apply(qp, &transition);
}

void rp__qp_fail(rp_qp *qp)
{
    if (qp->state == RP_QP_ERROR)
        return;
    const struct rp__saved_error before = rp__save_error();
    if (step_to(qp, RP_QP_ERROR) == RP_OK)
        return;
    if (!qp->object.device->lost)
        RP_LOG(RP_LOG_ERROR, "cannot flush QP %u: %s", qp->core.number, rp_last_error());
    rp_fail(RP_OK, "%s", before.text);
}

void rp__qp_device_lost(rp_qp *qp)
{
    refuse_posts(qp);
    rp__conn_device_lost(qp);
    rp__qp_fail(qp);
}

void rp__cq_fail_qps(rp_cq *cq)
{
    RP__LIST_EACH (node, &cq->object.device->objects[RP__KIND_QP]) {
        rp_qp *qp = RP__OBJECT_AT(node, rp_qp);
        if ((qp->attr.send_cq == cq || qp->attr.recv_cq == cq) && qp->state != RP_QP_RESET) {
            rp__failure_record(qp, RP_WC_FLUSH_ERR, NULL, rp__cause_of_overrun(cq).text);
            rp__qp_fail(qp);
            rp__qp_raise_once(qp, RP_EVENT_QP_FATAL);
        }
    }
    rp__cq_failed(cq);
}

/* One bit for each state from which a caller may move to `state`. */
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
    if (qp->conn.state == RP_CONN_CONNECTED && qp->for_qp != 0 && to != RP_QP_RESET)
        return rp_fail(RP_ERR_STATE,
                       "cannot modify QP %u: it stands in for QP %u; call rp_disconnect first",
                       qp->core.number, qp->for_qp);
    if (to == RP_QP_RESET && from != RP_QP_RESET)
        return rp__device_check_cap(qp->object.device, RP_CAP_QP_RESET);
    if (to == RP_QP_RTR && qp->attr.type != RP_QP_UD)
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
    if (next->reads_issued != now->reads_issued)
        return "reads_issued";
    if (next->first_psn != now->first_psn)
        return "first_psn";
    if (next->ack_timeout_us != now->ack_timeout_us)
        return "ack_timeout_us";
    if (next->retries != now->retries)
        return "retries";
    return next->rnr_retries != now->rnr_retries ? "rnr_retries" : NULL;
}

static rp_status take_change(const rp_qp *qp, const rp_qp_change *change,
                             struct rp__transition *step)
{
    const bool needs_peer = qp->attr.type != RP_QP_UD && step->to == RP_QP_RTR;
    if (needs_peer != (change->peer != NULL))
        return rp_fail(RP_ERR_INVALID, "cannot move QP %u to %s: %s", qp->core.number,
                       rp_qp_state_name(step->to),
                       needs_peer ? "an RC or UC QP needs `peer`, the other side's endpoint"
                                  : "`peer` goes only with an RC or UC QP's step to RTR");
    if (change->peer != NULL) {
        RP__TRY(rp__endpoint_check(change->peer));
        step->peer = *change->peer;
    }
    if (change->qkey != 0 || (qp->attr.flags & RP_QP_EXACT) != 0)
        step->qkey = change->qkey;
    RP__TRY(rp__tuning_overlay(qp->object.device, &step->tuning, &change->tuning));
    const char *frozen = frozen_field(step, &qp->attr.tuning);
    if (frozen != NULL)
        return rp_fail(RP_ERR_STATE,
                       "cannot change tuning.%s of QP %u in %s; set it before the QP connects",
                       frozen, qp->core.number, rp_qp_state_name(step->from));
    return check_pkey(qp, RP__MAX(change->tuning.pkey_index, 0));
}

static rp_status change_state(rp_qp *qp, rp_qp_state state, const rp_qp_change *change)
{
    RP__TRY(RP__OP_IF_ANY(qp->object.device, qp_refresh, qp));
    struct rp__transition transition = transition_to(qp, state);
    RP__TRY(check_step(qp, transition.from, state));
    RP__TRY(take_change(qp, change, &transition));
    if (state == RP_QP_RESET || (state == RP_QP_ERROR && qp->conn.state == RP_CONN_CONNECTING)) {
        rp__conn_abandon(qp, state == RP_QP_RESET ? "the QP was reset" : "the QP was failed");
        transition.from = qp->state;
    }
    if (state != transition.from)
        qp->core.failed_by_caller = state == RP_QP_ERROR;
    return apply(qp, &transition);
}

static rp_status modify_qp(rp_qp *qp, rp_qp_state state, const rp_qp_change *change)
{
    RP__REQUIRE(qp);
    rp_qp_change wanted;
    RP__TRY(RP__READ_ATTR(rp_qp_change, &wanted, change, RP__NO_FLAGS_FIELD));
    RP__TRY(rp__qp_enter(qp));
    if (change == NULL)
        wanted.qkey = qp->attr.qkey;
    return rp__device_sync(qp->object.device, rp__qp_leave(qp, change_state(qp, state, &wanted)));
}

rp_status rp_qp_modify(rp_qp *qp, rp_qp_state state, const rp_qp_change *change)
{
    return RP__CONTROL(modify_qp(qp, state, change));
}

static rp_status connect_to_peer(rp_qp *qp, const rp_endpoint *peer)
{
    RP__TRY(rp__conn_check_idle(qp));
    RP__TRY(change_state(qp, RP_QP_RTR, &(rp_qp_change){.qkey = qp->attr.qkey, .peer = peer}));
    qp->conn = (rp_conn_info){.state = RP_CONN_IDLE};
    RP__TRY(step_to(qp, RP_QP_RTS));
    RP_LOG(RP_LOG_CM, "QP %u on %s: connected by endpoint to QP %u", qp->core.number,
           qp->object.device->info.name, peer->qp_num);
    return RP_OK;
}

static rp_status connect_endpoint(rp_qp *qp, const rp_endpoint *peer)
{
    RP__REQUIRE(qp);
    RP__REQUIRE(peer);
    RP__TRY(rp__qp_enter(qp));
    return rp__qp_leave(qp, connect_to_peer(qp, peer));
}

rp_status rp_connect_endpoint(rp_qp *qp, const rp_endpoint *peer)
{
    return RP__CONTROL(connect_endpoint(qp, peer));
}

static rp_status drain_qp(rp_qp *qp, int timeout_ms)
{
    RP__REQUIRE(qp);
    RP__TRY(rp__check_timeout(timeout_ms));
    const uint64_t deadline = rp__deadline(timeout_ms);
    rp_device *device = qp->object.device;
    RP__TRY(rp__device_enter_any(device));
    if (!claim_by(qp, deadline))
        return rp__device_leave(
            device, rp__fail_waiting(timeout_ms, "another thread's call still has the QP"));
    if (qp->conn.state == RP_CONN_CONNECTING)
        rp__conn_abandon(qp, "the QP was drained");
    const bool flushing = device->lost || qp->state == RP_QP_ERROR;
    qp->core.failed_by_caller |= !flushing;
    RP__TRY(rp__qp_leave(qp, flushing ? RP_OK : step_to(qp, RP_QP_ERROR)));
    for (;;) {
        const uint64_t until = RP__MIN(deadline, rp__now_ns() + DRAIN_SLICE_NS);
        rp_status status = RP__OP_IF_ANY(device, qp_drain, qp, until);
        if (status != RP_ERR_TIMEOUT || until == deadline)
            return status;
        /* Sleeps for no time, so that the thread can be cancelled or interrupted here. */
        status = rp__sleep_on_fds(NULL, 0, 0, NULL, NULL);
        if (status != RP_OK && status != RP_ERR_TIMEOUT)
            return status;
    }
}

rp_status rp_qp_drain(rp_qp *qp, int timeout_ms)
{
    return RP__CONTROL(drain_qp(qp, timeout_ms));
}

/* Creating, querying and destroying. */

static rp_status check_same_device(const rp_device *device, const struct rp__object *object,
                                   const char *field)
{
    if (object->device != device)
        return rp_fail(RP_ERR_INVALID,
                       "cannot create a QP on %s: its %s belongs to another open device (%s)",
                       device->info.name, field, object->device->info.name);
    return RP_OK;
}

static rp_status resolve_queues(const rp_device *device, rp_qp_attr *attr)
{
    RP__REQUIRE(attr->send_cq);
    if (attr->recv_cq == NULL)
        attr->recv_cq = attr->send_cq;
    RP__TRY(check_same_device(device, &attr->send_cq->object, "send_cq"));
    RP__TRY(check_same_device(device, &attr->recv_cq->object, "recv_cq"));
    if (attr->srq != NULL)
        RP__TRY(check_same_device(device, &attr->srq->object, "srq"));
    return RP_OK;
}

static rp_status resolve_size(const rp_device *device, const char *field, uint32_t *size,
                              uint32_t fallback, uint32_t limit)
{
    if (*size == 0)
        *size = RP__MIN(fallback, limit);
    return rp__device_check_limit(device, field, *size, limit);
}

static rp_status resolve_attr(const rp_device *device, rp_qp_attr *attr)
{
    const rp_device_info *info = &device->info;
    static const rp_cap caps[] = {
        [RP_QP_RC] = RP_CAP_RC, [RP_QP_UD] = RP_CAP_UD, [RP_QP_UC] = RP_CAP_UC};
    const bool exact = (attr->flags & RP_QP_EXACT) != 0;
    if ((uint32_t)attr->type >= RP__COUNT(caps))
        return rp_fail(RP_ERR_INVALID, "cannot create a QP: %d is not an rp_qp_type", attr->type);
    RP__TRY(rp__device_check_cap(device, caps[attr->type]));
    if (exact)
        RP__TRY(rp__device_check_cap(device, RP_CAP_EXACT));
    RP__TRY(resolve_queues(device, attr));
    RP__TRY(
        resolve_size(device, "send_depth", &attr->send_depth, DEFAULT_DEPTH, info->max_qp_depth));
    RP__TRY(
        resolve_size(device, "recv_depth", &attr->recv_depth, DEFAULT_DEPTH, info->max_qp_depth));
    RP__TRY(resolve_size(device, "max_send_sge", &attr->max_send_sge, 1, info->max_sge));
    RP__TRY(resolve_size(device, "max_recv_sge", &attr->max_recv_sge, 1, info->max_sge));
    if (rp__device_pick_port(device, &attr->port) != RP_OK)
        return rp_fail(RP_ERR_INVALID, "cannot create a QP: %s", rp_last_error());
    if (attr->max_inline == 0)
        attr->max_inline = DEFAULT_INLINE;
    if (attr->qkey == 0 && attr->type == RP_QP_UD && !exact)
        attr->qkey = RP_DEFAULT_QKEY;
    const rp_qp_tuning asked = attr->tuning;
    attr->tuning = rp__tuning_defaults(device);
    return rp__tuning_overlay(device, &attr->tuning, &asked);
}

static rp_status reach_first_state(rp_qp *qp)
{
    if ((qp->attr.flags & RP_QP_START_RESET) != 0)
        return RP_OK;
    RP__TRY(step_to(qp, RP_QP_INIT));
    if (qp->attr.type != RP_QP_UD)
        return RP_OK;
    RP__TRY(step_to(qp, RP_QP_RTR));
    return step_to(qp, RP_QP_RTS);
}

static rp_status start_qp(struct rp__object *object)
{
    rp_qp *qp = RP__HANDLE(object, rp_qp);
    rp__list_init(&qp->core.groups);
    RP__TRY(check_pkey(qp, qp->attr.tuning.pkey_index));
    RP__TRY(RP__OP(object->device, qp_create, qp));
    qp->core.number = qp->local.qp_num;
    qp->local.psn = rp__first_psn(&qp->attr.tuning, qp->local.psn);
    const rp_status status = reach_first_state(qp);
    if (status != RP_OK) {
        const struct rp__saved_error why = rp__save_error();
        RP__VOID_OP_IF_ANY(object->device, qp_destroy, qp);
        return rp_fail(status, "%s", why.text);
    }
    /* rp__device_lose() missed this QP if it ran while the backend had released the mutex. */
    if (object->device->lost)
        rp__qp_device_lost(qp);
    RP_LOG(RP_LOG_INFO, "created %s QP %u on %s: depths %u and %u, %u bytes inline",
           rp_qp_type_name(qp->attr.type) + strlen("RP_QP_"), qp->local.qp_num,
           qp->object.device->info.name, qp->attr.send_depth, qp->attr.recv_depth,
           qp->attr.max_inline);
    return RP_OK;
}

static rp_status create_qp(rp_pd *pd, const rp_qp_attr *attr, rp_qp **qp)
{
    RP__REQUIRE(pd);
    RP__REQUIRE(attr);
    RP__REQUIRE(qp);
    rp_device *device = pd->object.device;
    rp_qp_attr wanted;
    RP__TRY(RP__READ_ATTR(rp_qp_attr, &wanted, attr, QP_FLAGS));
    RP__TRY(resolve_attr(device, &wanted));
    const rp_qp model = {
        .object = {.device = device,
                   .kind = RP__KIND_QP,
                   .events = wanted.events,
                   .context = wanted.context},
        .pd = pd,
        .attr = wanted,
        .max_message_size = device->info.max_message_size,
        .max_read_sge = device->info.max_read_sge,
    };
    struct rp__object *made = NULL;
    RP__TRY(rp__object_create(&model.object, start_qp, &made));
    *qp = RP__HANDLE(made, rp_qp);
    return RP_OK;
}

rp_status rp_qp_create(rp_pd *pd, const rp_qp_attr *attr, rp_qp **qp)
{
    return RP__CONTROL(create_qp(pd, attr, qp));
}

static rp_status destroy_qp(struct rp__object *object)
{
    rp_qp *qp = RP__HANDLE(object, rp_qp);
    if (!rp__list_empty(&qp->core.groups))
        return rp_fail(RP_ERR_BUSY,
                       "cannot destroy QP %u: it is in a multicast group; call "
                       "rp_multicast_detach first",
                       qp->local.qp_num);
    /* The QP has left the device's list, and the mutex may be released below. Count it as retired
     * meanwhile, or the device's totals would be seen to fall. */
    struct rp__qp_counters *retired = &object->device->counters.retired;
    struct rp__qp_counters so_far = {0};
    rp__counters_add(&so_far, &qp->counters, 1);
    rp__counters_add(retired, &so_far, 1);
    rp__qp_claim(qp);
    rp__conn_abandon(qp, "the QP was destroyed");
    RP__VOID_OP_IF_ANY(object->device, qp_destroy, qp);
    rp__counters_add(retired, &so_far, -1);
    rp__counters_add(retired, &qp->counters, 1);
    rp__failure_forget(qp);
    return RP_OK;
}

rp_status rp_qp_destroy(rp_qp *qp)
{
    return RP__CONTROL(qp == NULL ? RP_OK : rp__object_destroy(&qp->object, destroy_qp));
}

static rp_status query_qp(rp_qp *qp, rp_qp_info *info)
{
    RP__REQUIRE(qp);
    RP__REQUIRE(info);
    rp_device *device = qp->object.device;
    RP__TRY(rp__qp_enter_any(qp));
    rp_status status = device->lost ? RP_OK : RP__OP_IF_ANY(device, qp_refresh, qp);
    if (status == RP_OK && !device->lost && qp->conn.state == RP_CONN_IDLE)
        status = RP__OP_IF_ANY(device, qp_open_endpoint, qp);
    const bool has_receives = qp->attr.srq == NULL;
    rp_qp_info found = {
        .flags = qp->attr.flags,
        .type = qp->attr.type,
        .state = device->lost ? RP_QP_ERROR : qp->state,
        .send_depth = qp->attr.send_depth,
        .recv_depth = has_receives ? qp->attr.recv_depth : 0,
        .max_send_sge = qp->attr.max_send_sge,
        .max_recv_sge = has_receives ? qp->attr.max_recv_sge : 0,
        .max_inline = qp->attr.max_inline,
        .port = qp->attr.port,
        .tuning = qp->attr.tuning,
        .local = qp->local,
        .peer = qp->peer,
    };
    found.local.qkey = qp->attr.qkey;
    RP__TRY(rp__qp_leave(qp, status));
    return RP__WRITE_INFO(rp_qp_info, info, &found);
}

rp_status rp_qp_query(rp_qp *qp, rp_qp_info *info)
{
    return RP__CONTROL(query_qp(qp, info));
}

uint32_t rp_qp_num(const rp_qp *qp)
{
    return qp != NULL ? qp->core.number : 0;
}

void *rp_qp_context(const rp_qp *qp)
{
    return qp != NULL ? qp->object.context : NULL;
}
