/* The device `tcp`: the verbs model on the stream transport. This file has the tables that join the
 * two, and ties QPs to connections. */
#include "soft/backend.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/api.h"
#include "base/sparse.h"
#include "soft/ops.h"
#include "soft/stream/endpoint.h"
#include "soft/stream/handshake.h"
#include "soft/stream/progress.h"
#include "soft/stream/requester.h"
#include "soft/stream/responder.h"

#define QP_TABLE_SIZE (SOFT_MAX_QPS * sizeof(struct stream_qp *))
/* With this many requests in flight a QP is streaming, and gains from sharing system calls. */
#define STREAMING_REQUESTS 8U
/* Datagrams are dropped while this much waits for their connection. */
#define DATAGRAM_BACKLOG_MAX (1U << 20)

static struct stream_device *device_of(const struct rp__object *object)
{
    return (struct stream_device *)object->device;
}

/* ---- The port that endpoints name ---- */

static rp_status open_address(struct soft_device *soft)
{
    struct rp__link_address address;
    RP__TRY(soft->link->network->reserve(&address, &stream_device_of(soft)->reserved));
    rp__stream_name_device(soft, &address);
    rp__soft_acceptor_init(soft, &soft->acceptor);
    return RP_OK;
}

static rp_status open_port(struct stream_device *device)
{
    struct soft_device *soft = &device->soft;
    if (device->reserved == NULL)
        return RP_OK;
    RP__TRY(soft->link->network->start_listening(device->reserved));
    RP__TRY(rp__link_listener_adopt(&soft->acceptor.listener, soft->base.loop, device->reserved));
    device->reserved = NULL;
    return RP_OK;
}

static rp_status qp_open_endpoint(rp_qp *base)
{
    return open_port(device_of(&base->object));
}

/* ---- Connections ---- */

static void add_peer(struct soft_peer *soft)
{
    struct stream_peer *peer = (struct stream_peer *)soft;
    rp__list_init(&peer->qps);
    rp__list_init(&peer->ready);
}

/* Keep-alive probes stop while data is unacknowledged, and no QP is waiting for an answer to a
 * control message. Without this, later connections would try a dead one for many minutes. */
static void check_cut_off(struct rp__timer *timer)
{
    struct stream_peer *peer = RP__CONTAINER(timer, struct stream_peer, soft.retry);
    if (!stream_network(peer)->is_cut_off(peer->soft.socket,
                                          peer->soft.device->stall_timeout_ns / 2))
        return;
    const struct soft_hold held = stream_visit(stream_device_of(peer->soft.device));
    rp__stream_fail(peer, rp_fail(RP_ERR_TIMEOUT,
                                  "the host at %s does not answer; it is down, or the network is "
                                  "partitioned",
                                  rp__stream_address(peer).text));
    rp__stream_flush(stream_device_of(peer->soft.device));
    soft_unlock(held);
}

static void send_control(struct soft_peer *soft, uint32_t type, const void *body, size_t length,
                         int fd)
{
    (void)length;
    (void)fd;
    struct stream_peer *peer = (struct stream_peer *)soft;
    const struct soft_cm_message *message = body;
    uint8_t payload[STREAM_CM_MAX];
    const struct stream_frame frame = {.type = STREAM_CONTROL,
                                       .code = (uint8_t)type,
                                       .length = rp__stream_cm_encode(message, payload),
                                       .to_qp = message->to_qp,
                                       .from_qp = message->from_qp};
    const struct soft_hold held = stream_visit(stream_device_of(soft->device));
    rp__stream_queue(peer, &frame, payload);
    /* The caller will wait for the answer without polling. */
    rp__stream_arm(held.group);
    soft_unlock(held);
    soft->retry.fire = check_cut_off;
    if (!rp__timer_pending(&soft->retry))
        rp__timer_start(soft->device->base.loop, &soft->retry, soft->device->stall_timeout_ns);
}

static void leave_connection(struct stream_qp *qp)
{
    if (qp->peer != NULL && qp->peer->payload_qp == qp)
        rp__stream_release_payload(qp->peer);
    rp__list_remove(&qp->peer_node);
    rp__list_remove(&qp->ready_node);
    rp__list_remove(&qp->in.ack_node);
    qp->peer = NULL;
    qp->soft.tx.attached = false;
}

/* A peer that was connected by endpoint sends over a connection of its own. While other QPs keep
 * that one busy, no time limit would tell it that the answers to its requests were lost. */
static void report_loss(const struct stream_peer *lost)
{
    if (!lost->identity.by_endpoint || rp__list_empty(&lost->qps))
        return;
    RP__LIST_EACH (each, &lost->soft.device->peers) {
        struct stream_peer *route = RP__CONTAINER(each, struct stream_peer, soft.node);
        if (!rp__stream_is_same_device(lost, route))
            continue;
        RP__LIST_EACH (node, &lost->qps)
            rp__stream_report_lost_answers(RP__CONTAINER(node, struct stream_qp, peer_node), route);
    }
}

static void lose_peer(struct soft_peer *soft, bool hung_up)
{
    (void)hung_up;
    struct stream_peer *peer = (struct stream_peer *)soft;
    const struct soft_hold held = stream_visit(stream_device_of(soft->device));
    report_loss(peer);
    RP__LIST_EACH (node, &peer->qps) {
        struct stream_qp *qp = RP__CONTAINER(node, struct stream_qp, peer_node);
        leave_connection(qp);
        qp->soft.tx.peer_gone = true;
        qp->soft.tx.loss = strdup(soft->loss);
        if (soft_has_outstanding(&qp->soft))
            rp__soft_check_timeout(&qp->soft);
    }
    soft_unlock(held);
}

static void hang_up(struct soft_peer *soft, bool hung_up)
{
    (void)hung_up;
    struct stream_peer *peer = (struct stream_peer *)soft;
    rp__stream_end_handshake(peer);
    const struct soft_hold held = stream_visit(stream_device_of(soft->device));
    rp__stream_remove_connection(peer);
    rp__stream_flush(stream_device_of(soft->device)); /* what report_loss() has queued */
    soft_unlock(held);
}

/* ---- Connected QPs ---- */

static rp_status prepare(struct soft_qp *soft, struct soft_peer *peer)
{
    ((struct stream_qp *)soft)->prepared = (struct stream_peer *)peer;
    /* A peer that was dialled by its endpoint sends over a connection of its own. */
    return peer != NULL && peer->socket->dialled && !peer->dialled_by_address
               ? open_port(stream_device_of(soft->device))
               : RP_OK;
}

static void attach(struct soft_qp *soft)
{
    struct stream_qp *qp = (struct stream_qp *)soft;
    qp->peer = qp->prepared;
    if (qp->peer != NULL) {
        if (stream_is_stranger(qp->peer))
            stream_network(qp->peer)->widen(qp->peer->soft.socket);
        rp__list_append(&qp->peer->qps, &qp->peer_node);
    }
    rp__stream_requester_start(qp);
}

static void publish(struct soft_qp *soft)
{
    struct stream_qp *qp = (struct stream_qp *)soft;
    const rp_qp_state state = soft_qp_state(soft);
    soft->tx.attached = qp->peer != NULL && qp->peer->open;
    if (!soft->tx.attached)
        return;
    /* The QP's requests may be about to complete, after which their buffers are the caller's. */
    if (qp->peer->payload_qp == qp && (state != RP_QP_RTS || soft->paused))
        rp__stream_release_payload(qp->peer);
    if (state == RP_QP_ERROR || state == RP_QP_RESET)
        rp__stream_responder_stop(qp);
    stream_mark_ready(qp);
    rp__stream_flush(stream_device_of(soft->device));
}

static void detach(struct soft_qp *soft)
{
    struct stream_qp *qp = (struct stream_qp *)soft;
    publish(soft);
    leave_connection(qp);
    free(soft->tx.loss);
    free(qp->in.wrong_keys);
    qp->in = (struct stream_responder){0};
}

static void doorbell(struct soft_qp *soft)
{
    struct stream_qp *qp = (struct stream_qp *)soft;
    stream_mark_ready(qp);
    if (qp->peer != NULL)
        rp__stream_flush_posted(qp->peer,
                                soft->sq.started - soft->sq.completed > STREAMING_REQUESTS);
}

static void receive(struct soft_qp *soft)
{
    struct stream_device *device = stream_device_of(soft->device);
    if (soft->rx.rnr) {
        rp__stream_resume((struct stream_qp *)soft);
        rp__stream_flush(device);
    } else {
        rp__stream_work(device);
    }
}

static enum soft_stall stall_reason(struct soft_qp *soft, uint32_t *rnr_delay_us)
{
    const enum soft_stall stall = rp__stream_stall_reason(soft, rnr_delay_us);
    rp__stream_flush(stream_device_of(soft->device));
    return stall;
}

static rp_status post_send(rp_qp *base, const rp_send_wr *wrs, uint32_t count, uint32_t *posted)
{
    struct soft_qp *qp = (struct soft_qp *)base;
    const struct soft_hold held = soft_lock(&qp->member);
    rp_status status = RP_OK;
    uint32_t taken = 0;
    for (uint32_t length = 0; taken < count; taken++) {
        status = rp__sq_admit(&qp->sq, base, &wrs[taken], &length);
        if (status != RP_OK)
            break;
        rp__sq_defer(&qp->sq, &wrs[taken], length);
    }
    rp__soft_finish_post(qp);
    soft_unlock(held);
    if (posted != NULL)
        *posted = taken;
    return status;
}

/* ---- Datagrams ---- */

static bool carry_datagram(struct soft_qp *qp, struct soft_peer *to, const rp_send_wr *wr,
                           struct rp__iov *source)
{
    struct stream_peer *peer = (struct stream_peer *)to;
    if (stream_output_size(&peer->output) >= DATAGRAM_BACKLOG_MAX ||
        wr->remote_qp > RP_MULTICAST_QP)
        return true;
    const struct stream_frame frame = {
        .type = STREAM_DATAGRAM,
        .code = (uint8_t)wr->opcode,
        .flags = (wr->flags & RP_SEND_SOLICITED) != 0 ? STREAM_SOLICITED : 0,
        .length = (uint32_t)source->length,
        .to_qp = wr->remote_qp,
        .from_qp = qp->base.local.qp_num,
        .imm = wr->opcode == RP_OP_SEND_IMM ? wr->imm : 0,
        .key = rp__datagram_qkey(&qp->base, wr),
    };
    if (rp__stream_output_add(&peer->output, &frame, source) == RP_OK) {
        stream_mark_busy(peer);
        rp__stream_flush_posted(peer, false);
    }
    return true;
}

static rp_status post_datagrams(rp_qp *base, const rp_send_wr *wrs, uint32_t count,
                                uint32_t *posted)
{
    return rp__soft_post_datagrams(base, wrs, count, posted, carry_datagram);
}

/* Acknowledgements arrive by themselves, and the device is armed as a whole. */
static void do_nothing(struct soft_qp *qp)
{
    (void)qp;
}

static bool trim_nothing(struct soft_qp *qp)
{
    (void)qp;
    return false;
}

static const struct soft_transport transport = {
    .peer_size = sizeof(struct stream_peer),
    .open_address = open_address,
    .locate = rp__stream_locate,
    .add_peer = add_peer,
    .greet = rp__stream_greet,
    .send = send_control,
    .lose_peer = lose_peer,
    .hang_up = hang_up,
    .prepare = prepare,
    .attach = attach,
    .detach = detach,
    .publish = publish,
    .transmit = rp__stream_transmit,
    .doorbell = doorbell,
    .receive = receive,
    .stall_reason = stall_reason,
    .arm_group = rp__stream_arm,
    .arm_qp = do_nothing,
    .fetch_acks = do_nothing,
    .wake_peer = do_nothing,
    .trim = trim_nothing,
};

/* ---- Regions ---- */

static rp_status mr_register(rp_mr *mr)
{
    return rp__soft_key_add(mr, 0);
}

static rp_status mr_import(rp_mr *mr, int fd)
{
    (void)fd;
    return mr_register(mr);
}

static rp_status mr_alloc(rp_mr *mr)
{
    rp__device_unlock(mr->object.device);
    uint8_t *data =
        mmap(NULL, mr->length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    const int error = errno;
    rp__device_relock(mr->object.device);
    if (data == MAP_FAILED)
        return rp__fail_errno(error, "cannot allocate a region of %s",
                              rp__size_text(mr->length).text);
    mr->data = data;
    mr->addr = (uintptr_t)data;
    const rp_status status = mr_register(mr);
    if (status != RP_OK)
        munmap(data, mr->length);
    return status;
}

static rp_status mr_destroy(rp_mr *mr)
{
    struct stream_device *device = device_of(&mr->object);
    rp__regions_remove(&device->soft.regions, mr->lkey);
    /* Taking the device's one lock also waits for any thread that is using the key. */
    const struct soft_hold held = stream_visit(device);
    RP__LIST_EACH (node, &device->sending) {
        struct stream_peer *peer = RP__CONTAINER(node, struct stream_peer, sending_node);
        if (peer->output.payload_left == 0 ||
            rp__stream_output_uses(&peer->output, mr->data, mr->length))
            rp__stream_release_payload(peer);
    }
    rp__stream_flush(device);
    soft_unlock(held);
    rp__soft_key_free(&device->soft, mr->lkey);
    if (mr->origin == RP__MR_ALLOCATED) {
        rp__device_unlock(mr->object.device);
        munmap(mr->data, mr->length);
        rp__device_relock(mr->object.device);
    }
    return RP_OK;
}

/* ---- Queues ---- */

static rp_status cq_create(rp_cq *base)
{
    base->poll = rp__stream_poll;
    return rp__soft_cq_create(base);
}

static void list_qp(rp_qp *base, struct stream_qp *entry)
{
    struct stream_device *device = device_of(&base->object);
    const struct soft_hold held = stream_visit(device);
    device->qps[SOFT_QP_INDEX(base->local.qp_num)] = entry;
    soft_unlock(held);
}

static rp_status qp_create(rp_qp *base)
{
    base->post_send = base->attr.type == RP_QP_UD ? post_datagrams : post_send;
    if (base->attr.type == RP_QP_UD)
        RP__TRY(qp_open_endpoint(base));
    RP__TRY(rp__soft_qp_create(base));
    list_qp(base, (struct stream_qp *)base);
    return RP_OK;
}

/* A QP that has refused a request goes on answering the reads before it, until it is drained. */
static rp_status qp_drain(rp_qp *base, uint64_t deadline_ns)
{
    (void)deadline_ns;
    struct stream_qp *qp = (struct stream_qp *)base;
    const struct soft_hold held = soft_lock(&qp->soft.member);
    if (qp->soft.tx.attached && soft_qp_state(&qp->soft) == RP_QP_ERROR) {
        rp__stream_abandon_answers(qp);
        publish(&qp->soft);
    }
    soft_unlock(held);
    return RP_OK;
}

static void qp_destroy(rp_qp *base)
{
    list_qp(base, NULL);
    rp__soft_qp_reset((struct soft_qp *)base);
    rp__soft_qp_destroy((struct soft_qp *)base);
}

/* ---- The device ---- */

static void close_device(rp_device *base)
{
    struct stream_device *device = (struct stream_device *)base;
    if (device->soft.transport != NULL) {
        rp__soft_peers_close(&device->soft, "the device was closed");
        if (device->member.group != NULL)
            rp__soft_group_leave(&device->member);
        rp__soft_close(&device->soft);
    }
    if (device->reserved != NULL)
        device->soft.link->close(device->reserved);
    rp__stream_progress_close(device);
    rp__sparse_free(device->qps, QP_TABLE_SIZE);
    explicit_bzero(&device->admission.key, sizeof device->admission.key);
}

static rp_status start_device(struct stream_device *device)
{
    rp__list_init(&device->busy);
    rp__list_init(&device->parked);
    rp__list_init(&device->sending);
    rp__list_init(&device->acks_due);
    rp__list_init(&device->backlog.connections);
    RP__TRY(rp__stream_progress_open(device));
    RP__TRY(rp__stream_admission_open(&device->admission));
    device->qps = rp__sparse_alloc(QP_TABLE_SIZE);
    if (device->qps == NULL)
        return RP_ERR_NO_MEMORY;
    device->soft.transport = &transport;
    device->soft.link = &rp__tcp_link;
    device->soft.signals = &device->signal;
    RP__TRY(rp__soft_open(&device->soft, SOFT_MAX_RANDOM_KEYS));
    device->soft.base.info.caps |= RP_CAP_EXACT | RP_CAP_UC;
    RP__TRY(rp__soft_group_create(&device->soft, &device->member, SOFT_MEMBER_TRANSPORT, false));
    device->soft.sole_group = device->member.group;
    return RP_OK;
}

static rp_status open_device(rp_device *base)
{
    const rp_status status = start_device((struct stream_device *)base);
    if (status != RP_OK)
        close_device(base);
    return status;
}

static const struct rp__device_ops ops = {
    SOFT_DEVICE_OPS,
    .device_size = sizeof(struct stream_device),
    .object_size[RP__KIND_QP] = sizeof(struct stream_qp),
    .open = open_device,
    .close = close_device,
    .mr_alloc = mr_alloc,
    .mr_register = mr_register,
    .mr_import = mr_import,
    .mr_destroy = mr_destroy,
    .cq_create = cq_create,
    .qp_create = qp_create,
    .qp_destroy = qp_destroy,
    .qp_modify = rp__soft_qp_modify,
    .qp_drain = qp_drain,
    .qp_open_endpoint = qp_open_endpoint,
};

static int list(rp_device_entry *entries, int max)
{
    if (max > 0)
        entries[0] = (rp_device_entry){.name = "tcp", .backend = "tcp", .active_ports = 1};
    return 1;
}

static bool claims(const char *name)
{
    return strcmp(name, "tcp") == 0;
}

const struct rp__backend rp__tcp_backend = {
    .name = "tcp", .ops = &ops, .list = list, .claims = claims};
