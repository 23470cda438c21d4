/* Creating, querying and destroying QPs. */
#include "core/qp.h"

#include "base/api.h"
#include "core/device.h"
#include "core/event.h"

#define QP_FLAGS (RP_QP_SINGLE_THREAD | RP_QP_SIGNAL_ALL | RP_QP_START_RESET)
#define DEFAULT_DEPTH 128
#define DEFAULT_INLINE 64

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
    return rp__events_check_queue(attr->events);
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
    if (attr->type != RP_QP_RC && attr->type != RP_QP_UD)
        return rp_fail(RP_ERR_INVALID, "cannot create a QP: %d is not an rp_qp_type", attr->type);
    RP__TRY(rp__device_check_cap(device, attr->type == RP_QP_UD ? RP_CAP_UD : RP_CAP_RC));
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
    if (attr->qkey == 0 && attr->type == RP_QP_UD)
        attr->qkey = RP_DEFAULT_QKEY;
    const rp_qp_tuning asked = attr->tuning;
    attr->tuning = rp__tuning_defaults(device);
    return rp__tuning_overlay(device, &attr->tuning, &asked);
}

/* `delta` is 1, or -1 as an unsigned number. */
static void count_as_user(rp_qp *qp, uint32_t delta)
{
    qp->pd->object.users += delta;
    qp->attr.send_cq->object.users += delta;
    if (qp->attr.recv_cq != qp->attr.send_cq)
        qp->attr.recv_cq->object.users += delta;
    if (qp->attr.srq != NULL)
        qp->attr.srq->object.users += delta;
}

static rp_status reach_first_state(rp_qp *qp)
{
    if ((qp->attr.flags & RP_QP_START_RESET) != 0)
        return RP_OK;
    RP__TRY(rp__qp_step(qp, RP_QP_INIT));
    if (qp->attr.type == RP_QP_RC)
        return RP_OK;
    RP__TRY(rp__qp_step(qp, RP_QP_RTR));
    return rp__qp_step(qp, RP_QP_RTS);
}

static rp_status start_qp(rp_qp *qp)
{
    const struct rp__device_ops *ops = qp->object.device->ops;
    RP__TRY(rp__qp_check_pkey(qp, qp->attr.tuning.pkey_index));
    RP__TRY(ops->qp_create(qp));
    qp->core.number = qp->local.qp_num;
    const rp_status status = reach_first_state(qp);
    if (status != RP_OK) {
        const struct rp__saved_error why = rp__save_error();
        ops->qp_destroy(qp);
        return rp_fail(status, "%s", why.text);
    }
    count_as_user(qp, 1);
    RP_LOG(RP_LOG_INFO, "created %s QP %u on %s: depths %u and %u, %u bytes inline",
           qp->attr.type == RP_QP_RC ? "RC" : "UD", qp->local.qp_num, qp->object.device->info.name,
           qp->attr.send_depth, qp->attr.recv_depth, qp->attr.max_inline);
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

    RP__TRY(rp__device_enter(device));
    rp_status status = RP_OK;
    struct rp__object *object = rp__object_new(device, RP__KIND_QP, &status);
    if (object == NULL)
        return rp__device_leave(device, status);
    rp__object_set_events(object, wanted.events, wanted.context);
    rp_qp *made = RP__HANDLE(object, rp_qp);
    made->pd = pd;
    made->attr = wanted;
    made->max_message_size = device->info.max_message_size;
    made->max_read_sge = device->info.max_read_sge;
    rp__list_init(&made->core.groups);

    status = start_qp(made);
    if (status == RP_OK)
        *qp = made;
    else
        rp__object_free(object);
    return rp__device_leave(device, status);
}

rp_status rp_qp_create(rp_pd *pd, const rp_qp_attr *attr, rp_qp **qp)
{
    return RP__TRACED(create_qp(pd, attr, qp));
}

static void retire_counters(const rp_qp *qp)
{
    const _Atomic uint64_t *from = (const _Atomic uint64_t *)&qp->counters;
    _Atomic uint64_t *to = (_Atomic uint64_t *)&qp->object.device->counters.retired;
    for (size_t i = 0; i < sizeof(qp->counters) / sizeof(*from); i++)
        rp__count(&to[i], atomic_load_explicit(&from[i], memory_order_relaxed));
}

static rp_status destroy_qp(struct rp__object *object)
{
    rp_qp *qp = RP__HANDLE(object, rp_qp);
    if (!rp__list_empty(&qp->core.groups))
        return rp_fail(RP_ERR_BUSY,
                       "cannot destroy QP %u: it is in a multicast group; call "
                       "rp_multicast_detach first",
                       qp->local.qp_num);
    rp__conn_abandon(qp, "the QP was destroyed");
    object->device->ops->qp_destroy(qp);
    retire_counters(qp);
    count_as_user(qp, UINT32_MAX);
    return RP_OK;
}

rp_status rp_qp_destroy(rp_qp *qp)
{
    return RP__TRACED(qp == NULL ? RP_OK : rp__object_destroy(&qp->object, destroy_qp));
}

static rp_status query_qp(rp_qp *qp, rp_qp_info *info)
{
    RP__REQUIRE(qp);
    RP__REQUIRE(info);
    rp_device *device = qp->object.device;
    RP__TRY(rp__device_enter_any(device));
    const rp_status status = device->lost ? RP_OK : device->ops->qp_refresh(qp);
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
    RP__TRY(rp__device_leave(device, status));
    return RP__WRITE_INFO(rp_qp_info, info, &found);
}

rp_status rp_qp_query(rp_qp *qp, rp_qp_info *info)
{
    return RP__TRACED(query_qp(qp, info));
}

uint32_t rp_qp_num(const rp_qp *qp)
{
    return qp != NULL ? qp->core.number : 0;
}

void *rp_qp_context(const rp_qp *qp)
{
    return qp != NULL ? qp->object.context : NULL;
}
