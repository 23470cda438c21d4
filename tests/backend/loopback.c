/* A small backend, and the example of docs/writing-a-backend.md. Its one device, "loop", connects
 * RC QPs of the same open device by endpoint, and carries out each send, write and read while it is
 * being posted. It owns the tables of keys and QP numbers; `lock` guards those and every queue. */
#include "loopback.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/mman.h>

#include "base/api.h"
#include "base/handles.h"
#include "queue/rq.h"
#include "queue/sq.h"

#define OBJECTS_MAX 1024U
#define QPN_GENERATION_BITS 12

struct loop_device {
    rp_device base;
    pthread_mutex_t lock;
    struct rp__handles keys;
    struct rp__regions regions;
    struct rp__handles qps;
    struct rp__flag overran; /* has the service thread fail the QPs of a CQ that overflowed */
    struct rp__watch watch;
};

struct loop_qp {
    rp_qp base;
    struct rp__sq sq;
    struct rp__rq rq;
    uint32_t peer_qpn;
    uint8_t *memory;
};

static struct loop_device *lock(const struct rp__object *object)
{
    struct loop_device *device = (struct loop_device *)object->device;
    pthread_mutex_lock(&device->lock);
    return device;
}

static int unlock(struct loop_device *device, int result)
{
    pthread_mutex_unlock(&device->lock);
    return result;
}

/* The data path. */

static void fail_qp(struct loop_qp *qp)
{
    rp__qp_set_state(&qp->base, RP_QP_ERROR);
    rp__rq_flush(&qp->rq, &qp->base);
}

static void copy(struct rp__iov *to, struct rp__iov *from, uint32_t length)
{
    while (length != 0) {
        const struct rp__iov_span piece = rp__iov_take(from, length);
        rp__iov_scatter(to, piece.data, piece.length);
        length -= piece.length;
    }
}

static rp_wc_status receive(struct loop_device *device, struct loop_qp *qp, struct rp__iov *from,
                            uint32_t length, bool solicited)
{
    if (rp__rq_count(&qp->rq) == 0)
        return RP_WC_RNR_RETRY_EXC_ERR;
    const struct rp__rqe *rqe = rp__rq_entry(&qp->rq, qp->rq.head);
    struct rp__iov to;
    const rp_wc wc = {.id = rqe->id,
                      .status = rp__rqe_check(rqe, &device->regions, qp->rq.pd, length, &to),
                      .opcode = RP_WC_RECV,
                      .length = length,
                      .qp_num = qp->base.local.qp_num};
    if (wc.status == RP_WC_SUCCESS)
        copy(&to, from, length);
    rp__rq_consume(&qp->rq, 1);
    rp__rq_complete(&qp->rq, &qp->base, &wc, solicited);
    if (wc.status == RP_WC_SUCCESS)
        return RP_WC_SUCCESS;
    fail_qp(qp);
    return wc.status == RP_WC_LOC_LEN_ERR ? RP_WC_REM_INV_REQ_ERR : RP_WC_REM_OP_ERR;
}

static rp_wc_status execute(struct loop_device *device, const struct loop_qp *qp,
                            const rp_send_wr *wr, uint32_t length)
{
    struct rp__iov local;
    if (qp->base.state == RP_QP_ERROR)
        return RP_WC_FLUSH_ERR;
    if (!rp__iov_of_send(&local, &device->regions, qp->rq.pd, wr))
        return RP_WC_LOC_PROT_ERR;
    struct loop_qp *peer = rp__handles_find(&device->qps, qp->peer_qpn);
    if (peer == NULL || peer->peer_qpn != qp->base.local.qp_num || peer->base.state == RP_QP_ERROR)
        return RP_WC_RETRY_EXC_ERR;
    if (wr->opcode == RP_OP_SEND)
        return receive(device, peer, &local, length, (wr->flags & RP_SEND_SOLICITED) != 0);

    const bool reads = wr->opcode == RP_OP_READ;
    const rp_sge target = {wr->remote_addr, length, wr->rkey};
    struct rp__iov remote;
    if (!rp__iov_check(&remote, &device->regions, peer->rq.pd, &target, 1,
                       reads ? RP_ACCESS_REMOTE_READ : RP_ACCESS_REMOTE_WRITE)) {
        fail_qp(peer);
        rp__raise_object_event(&peer->base.object, RP_EVENT_QP_ACCESS_ERR);
        return RP_WC_REM_ACCESS_ERR;
    }
    copy(reads ? &local : &remote, reads ? &remote : &local, length);
    return RP_WC_SUCCESS;
}

static rp_status post_send(rp_qp *base, const rp_send_wr *wrs, uint32_t count, uint32_t *posted)
{
    struct loop_qp *qp = (struct loop_qp *)base;
    struct loop_device *device = lock(&base->object);
    rp_status status = RP_OK;
    uint32_t taken = 0;
    for (; taken < count; taken++) {
        const rp_send_wr *wr = &wrs[taken];
        uint32_t length = 0;
        status = rp__sq_admit(&qp->sq, base, wr, &length);
        if (status != RP_OK)
            break;
        const rp_wc_status outcome = execute(device, qp, wr, length);
        rp__sq_append_finished(&qp->sq, base, wr, wr->opcode, length, outcome);
        if (outcome != RP_WC_SUCCESS)
            fail_qp(qp);
    }
    if (posted != NULL)
        *posted = taken;
    return unlock(device, status);
}

static rp_status post_recv(rp_qp *base, const rp_recv_wr *wrs, uint32_t count, uint32_t *posted)
{
    struct loop_qp *qp = (struct loop_qp *)base;
    struct loop_device *device = lock(&base->object);
    uint32_t taken = 0;
    const rp_status status =
        rp__rq_post(&qp->rq, base, wrs, count, posted != NULL ? posted : &taken);
    if (base->state == RP_QP_ERROR)
        rp__rq_flush(&qp->rq, base);
    return unlock(device, status);
}

static int poll_cq(rp_cq *base, rp_wc *wcs, int max)
{
    struct rp__swcq *cq = (struct rp__swcq *)base;
    struct loop_device *device = lock(&base->object);
    return unlock(device, rp__swcq_is_broken(cq) ? rp__swcq_refuse_poll(cq)
                                                 : (int)rp__swcq_take(cq, wcs, (uint32_t)max));
}

/* CQs. */

/* An overrun is found under `lock`, but failing the QPs needs the device's mutex, which is taken
 * first. So it is left to the service thread. */
static void cq_changed(struct rp__swcq *cq, uint32_t old_flags)
{
    if ((cq->flags & ~old_flags & RP__SWCQ_BROKEN) != 0)
        rp__flag_set(&((struct loop_device *)cq->base.object.device)->overran, true);
}

static void fail_overrun_cqs(struct rp__watch *watch, uint32_t epoll_events)
{
    (void)epoll_events;
    struct loop_device *device = RP__CONTAINER(watch, struct loop_device, watch);
    pthread_mutex_lock(&device->lock);
    rp__flag_set(&device->overran, false);
    unlock(device, RP_OK);
    RP__LIST_EACH (node, &device->base.objects[RP__KIND_CQ]) {
        struct rp__swcq *cq = RP__CONTAINER(node, struct rp__swcq, base.object.node);
        lock(&cq->base.object);
        if (unlock(device, rp__swcq_is_broken(cq)))
            rp__cq_fail_qps(&cq->base);
    }
}

static rp_status cq_create(rp_cq *cq)
{
    cq->poll = poll_cq;
    return rp__swcq_init((struct rp__swcq *)cq, cq_changed);
}

static void cq_destroy(rp_cq *cq)
{
    rp__swcq_destroy((struct rp__swcq *)cq);
}

static rp_status cq_arm(rp_cq *cq, rp_arm arm)
{
    struct loop_device *device = lock(&cq->object);
    rp__swcq_arm((struct rp__swcq *)cq, arm);
    return unlock(device, RP_OK);
}

/* QPs. */

static rp_status qp_create(rp_qp *base)
{
    struct loop_qp *qp = (struct loop_qp *)base;
    rp_qp_attr *attr = &base->attr;
    attr->max_inline = RP__MIN(attr->max_inline, 256);
    const size_t sq_size = rp__sq_size(attr);
    qp->memory = malloc(sq_size + rp__rq_size(attr->recv_depth, attr->max_recv_sge));
    if (qp->memory == NULL)
        return rp__fail_errno(ENOMEM, "cannot allocate a QP's queues");
    rp__sq_init(&qp->sq, attr, qp->memory);
    rp__rq_init(&qp->rq, base->pd, attr->recv_depth, attr->max_recv_sge, qp->memory + sq_size);
    base->post_send = post_send;
    base->post_recv = post_recv;
    struct loop_device *device = lock(&base->object);
    const rp_status status = rp__handles_add(&device->qps, qp, &base->local.qp_num);
    if (status != RP_OK)
        free(qp->memory);
    return unlock(device, status);
}

/* A completion points into its queue, to free the slot, so it must not outlive the queue. */
static void drop_work(struct loop_qp *qp)
{
    rp__swcq_purge((struct rp__swcq *)qp->base.attr.send_cq, qp->base.local.qp_num);
    rp__swcq_purge((struct rp__swcq *)qp->base.attr.recv_cq, qp->base.local.qp_num);
    rp__sq_reset(&qp->sq);
    rp__rq_reset(&qp->rq);
}

static void qp_destroy(rp_qp *base)
{
    struct loop_qp *qp = (struct loop_qp *)base;
    struct loop_device *device = lock(&base->object);
    drop_work(qp);
    rp__handles_remove(&device->qps, base->local.qp_num);
    unlock(device, RP_OK);
    free(qp->memory);
}

static rp_status qp_modify(rp_qp *base, struct rp__transition *transition)
{
    struct loop_qp *qp = (struct loop_qp *)base;
    struct loop_device *device = lock(&base->object);
    qp->peer_qpn = transition->peer.qp_num;
    if (transition->to == RP_QP_RESET)
        drop_work(qp);
    /* A peer's request may have failed the QP since core looked at its state. */
    if (transition->to == RP_QP_ERROR ||
        (base->state == RP_QP_ERROR && transition->to != RP_QP_RESET))
        fail_qp(qp);
    else
        rp__qp_set_state(base, transition->to);
    return unlock(device, RP_OK);
}

/* Regions. */

static rp_status mr_register(rp_mr *mr)
{
    struct loop_device *device = lock(&mr->object);
    const rp_status status = rp__handles_add(&device->keys, mr, &mr->lkey);
    mr->rkey = mr->lkey;
    if (status == RP_OK)
        rp__regions_add(&device->regions, mr, 0);
    return unlock(device, status);
}

static rp_status mr_alloc(rp_mr *mr)
{
    void *data = mmap(NULL, mr->length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED)
        return rp__fail_errno(errno, "cannot allocate %s", rp__size_text(mr->length).text);
    mr->data = data;
    mr->addr = (uintptr_t)data;
    const rp_status status = mr_register(mr);
    if (status != RP_OK)
        munmap(data, mr->length);
    return status;
}

static rp_status mr_destroy(rp_mr *mr)
{
    struct loop_device *device = lock(&mr->object);
    rp__regions_remove(&device->regions, mr->lkey);
    rp__handles_remove(&device->keys, mr->lkey);
    unlock(device, RP_OK);
    if (mr->origin == RP__MR_ALLOCATED) {
        /* Freeing pages takes time in proportion to their number. */
        rp__device_unlock(&device->base);
        munmap(mr->data, mr->length);
        rp__device_relock(&device->base);
    }
    return RP_OK;
}

/* The device. */

static void free_tables(struct loop_device *device)
{
    rp__flag_close(&device->overran);
    rp__regions_destroy(&device->regions);
    rp__handles_destroy(&device->keys);
    rp__handles_destroy(&device->qps);
    pthread_mutex_destroy(&device->lock);
}

static rp_status open_device(rp_device *base)
{
    struct loop_device *device = (struct loop_device *)base;
    rp_device_info *info = &base->info;
    info->port_count = info->default_port = 1;
    info->caps = RP_CAP_RC | RP_CAP_CONNECT_ENDPOINT | RP_CAP_QP_RESET | RP_CAP_ARM_SOLICITED |
                 RP_CAP_READ_TO_LOCAL | RP_CAP_REMOTE_REGISTERED;
    info->max_mr_size = info->max_message_size = 1U << 30;
    info->max_pds = info->max_mrs = info->max_cqs = info->max_qps = OBJECTS_MAX;
    info->max_cq_depth = info->max_qp_depth = 4096;
    info->max_sge = info->max_read_sge = RP_MAX_SGE;
    info->max_reads_in_flight = 1;

    pthread_mutex_init(&device->lock, NULL);
    rp__handles_init(&device->keys, OBJECTS_MAX, RP__KEY_GENERATION_BITS);
    rp__handles_init(&device->qps, OBJECTS_MAX, QPN_GENERATION_BITS);
    rp_status status = rp__flag_open(&device->overran);
    if (status == RP_OK)
        status = rp__regions_init(&device->regions);
    device->watch = (struct rp__watch){.fd = device->overran.fd, .ready = fail_overrun_cqs};
    if (status == RP_OK)
        status = rp__loop_watch(base->loop, &device->watch, EPOLLIN);
    if (status != RP_OK)
        free_tables(device);
    return status;
}

static void close_device(rp_device *base)
{
    struct loop_device *device = (struct loop_device *)base;
    rp__loop_unwatch(base->loop, &device->watch);
    free_tables(device);
}

static rp_status port_query(rp_device *device, uint32_t port, rp_port_info *info)
{
    (void)device, (void)port;
    info->state = RP_PORT_ACTIVE;
    info->link_layer = RP_LINK_SHM;
    info->mtu = 4096;
    return RP_OK;
}

static const struct rp__device_ops ops = {
    .device_size = sizeof(struct loop_device),
    .object_size =
        {[RP__KIND_CQ] = sizeof(struct rp__swcq), [RP__KIND_QP] = sizeof(struct loop_qp)},
    .open = open_device,
    .close = close_device,
    .port_query = port_query,
    .mr_alloc = mr_alloc,
    .mr_register = mr_register,
    .mr_destroy = mr_destroy,
    .cq_create = cq_create,
    .cq_destroy = cq_destroy,
    .cq_open_fd = rp__swcq_open_fd,
    .cq_arm = cq_arm,
    .qp_create = qp_create,
    .qp_destroy = qp_destroy,
    .qp_modify = qp_modify,
};

static int list(rp_device_entry *entries, int max)
{
    if (max > 0)
        entries[0] = (rp_device_entry){.name = "loop", .active_ports = 1};
    return 1;
}

static bool claims(const char *name)
{
    return strcmp(name, "loop") == 0;
}

const struct rp__backend loopback_backend = {
    .name = "loop", .ops = &ops, .list = list, .claims = claims};
