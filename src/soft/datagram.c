#include "soft/datagram.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>

#include "base/error.h"
#include "soft/requester.h"
#include "soft/responder.h"

#define DATAGRAM_PREFIX offsetof(struct soft_datagram, data)
#define PACKET_OVERHEAD 24U
#define MULTICAST_QPS_MAX 64U
#define REDIAL_NS (20 * RP__NS_PER_MS)

/* InfiniBand's global routing header. */
struct routing_header {
    uint8_t version_class_flow[4];
    uint8_t payload_length[2];
    uint8_t next_header;
    uint8_t hop_limit;
    rp_gid source;
    rp_gid destination;
};

_Static_assert(sizeof(struct routing_header) == RP_GRH_SIZE, "it fills the gap before the payload");

/* A device joins each group once, and hands its datagrams to the QPs attached. */
struct multicast_group {
    struct rp__list node;
    struct soft_device *device;
    rp_gid gid;
    struct rp__link_socket *socket;
    struct rp__watch watch;
    uint32_t qp_count;
    struct soft_qp *qps[MULTICAST_QPS_MAX];
};

static bool is_multicast(const rp_gid *gid)
{
    return gid->bytes[0] == 0xff;
}

/* ---- Address handles ---- */

rp_status rp__soft_ah_create(rp_ah *base)
{
    struct soft_ah *ah = (struct soft_ah *)base;
    struct soft_peer *peer = NULL;
    const rp_status status = is_multicast(&base->attr.gid)
                                 ? RP_OK
                                 : rp__soft_peer_by_gid(soft_device_of(&base->object),
                                                        base->attr.gid, base->attr.lid, &peer);
    ah->peer = peer;
    if (peer != NULL)
        rp__list_append(&peer->ahs, &ah->peer_node);
    return status;
}

void rp__soft_ah_destroy(rp_ah *base)
{
    rp__list_remove(&((struct soft_ah *)base)->peer_node);
}

rp_status rp__soft_ah_reply_attr(rp_device *device, const rp_wc *wc, const uint8_t *grh,
                                 rp_ah_attr *attr)
{
    (void)device;
    attr->lid = wc->source_lid;
    memcpy(&attr->gid, grh + offsetof(struct routing_header, source), sizeof attr->gid);
    return RP_OK;
}

static void redial(struct rp__timer *timer)
{
    struct soft_device *device = RP__CONTAINER(timer, struct soft_device, redial_timer);
    while (!rp__list_empty(&device->ahs_to_redial) && !device->base.lost) {
        struct soft_ah *ah = RP__CONTAINER(device->ahs_to_redial.next, struct soft_ah, peer_node);
        rp__list_remove(&ah->peer_node);
        const rp_status status = rp__soft_ah_create(&ah->base);
        if (status == RP_ERR_NO_MEMORY || status == RP_ERR_NO_RESOURCES) {
            rp__list_append(&device->ahs_to_redial, &ah->peer_node);
            rp__timer_start(device->base.loop, timer, REDIAL_NS);
            return;
        }
    }
}

void rp__soft_datagram_lose_peer(struct soft_peer *peer, rp_status status)
{
    struct soft_device *device = peer->device;
    /* The device may outlive a connection that worked, or that a shortage or a partition kept
     * from working. */
    const bool dial_again = peer->state == SOFT_PEER_READY || status == RP_ERR_NO_MEMORY ||
                            status == RP_ERR_NO_RESOURCES || status == RP_ERR_TIMEOUT;
    if (rp__list_empty(&peer->ahs))
        return;
    RP__LIST_EACH (node, &peer->ahs) {
        RP__CONTAINER(node, struct soft_ah, peer_node)->peer = NULL;
        rp__list_remove(node);
        if (dial_again)
            rp__list_append(&device->ahs_to_redial, node);
    }
    device->redial_timer.fire = redial;
    rp__timer_start(device->base.loop, &device->redial_timer, REDIAL_NS);
    rp__soft_quiesce(device);
}

/* ---- Sending ---- */

static RP__COLD rp_wc_status fail_datagram(struct soft_qp *qp, const rp_send_wr *wr,
                                           rp_wc_status status, const char *cause)
{
    rp__failure_record(&qp->base, status, rp__subject_request(wr->id, wr->opcode).text, cause);
    return status;
}

static rp_wc_status send_datagram(struct soft_qp *qp, const rp_send_wr *wr, uint32_t length,
                                  soft_datagram_carrier *carrier)
{
    const struct soft_device *device = qp->device;
    const rp_wc_status injected =
        qp->screened ? rp__fault_screen_work(&qp->base, wr->opcode) : RP_WC_SUCCESS;
    struct rp__iov source;
    if (injected != RP_WC_SUCCESS)
        return fail_datagram(qp, wr, injected, "a fault was injected");
    if (length > SOFT_MTU)
        return fail_datagram(
            qp, wr, RP_WC_LOC_LEN_ERR,
            rp__cause("it has %u bytes, but the MTU is %u", length, SOFT_MTU).text);
    if (!soft_check_buffers(qp, wr, &source))
        return fail_datagram(qp, wr, RP_WC_LOC_PROT_ERR,
                             rp__send_explain(&device->regions, qp->pd, wr).text);
    struct soft_ah *ah = (struct soft_ah *)wr->ah;
    struct soft_peer *peer = ah->peer;
    if (qp->paused || (peer != NULL && carrier != NULL && carrier(qp, peer, wr, &source)))
        return RP_WC_SUCCESS;
    struct soft_datagram datagram; /* no initializer, which would clear all of `data` */
    datagram.from = device->gid;
    datagram.to = wr->ah->attr.gid;
    datagram.from_qp = qp->base.local.qp_num;
    datagram.to_qp = wr->remote_qp;
    datagram.qkey = rp__datagram_qkey(&qp->base, wr);
    datagram.imm = wr->imm;
    datagram.length = (uint16_t)length;
    datagram.opcode = (uint8_t)wr->opcode;
    datagram.solicited = (wr->flags & RP_SEND_SOLICITED) != 0;
    rp__iov_gather(&source, datagram.data, length);

    if (peer != NULL)
        rp__soft_peer_send(peer, SOFT_DATAGRAM, &datagram, DATAGRAM_PREFIX + length, -1);
    else if (is_multicast(&datagram.to) && device->link->groups != NULL)
        device->link->groups->send(device->base.info.name, &datagram.to, &ah->members,
                                   (const uint8_t *)&datagram, DATAGRAM_PREFIX + length);
    return RP_WC_SUCCESS;
}

rp_status rp__soft_post_datagrams(rp_qp *base, const rp_send_wr *wrs, uint32_t count,
                                  uint32_t *posted, soft_datagram_carrier *carrier)
{
    struct soft_qp *qp = (struct soft_qp *)base;
    const struct soft_hold held = soft_lock(&qp->member);
    rp_status status = RP_OK;
    uint32_t taken = 0;
    for (const rp_send_wr *wr = wrs; taken < count; taken++, wr++) {
        uint32_t length = 0;
        status = rp__sq_admit(&qp->sq, base, wr, &length);
        if (status != RP_OK)
            break;
        const bool running = soft_qp_state(qp) == RP_QP_RTS;
        const rp_wc_status result =
            running ? send_datagram(qp, wr, length, carrier) : RP_WC_FLUSH_ERR;
        /* A failed datagram stops only the send queue. */
        if (running && result != RP_WC_SUCCESS)
            rp__qp_set_state(base, RP_QP_SQE);
        rp__sq_append_finished(&qp->sq, base, wr, wr->opcode, length, result);
    }
    soft_unlock(held);
    if (posted != NULL)
        *posted = taken;
    return status;
}

/* ---- Receiving ---- */

static void fill_receive(struct soft_qp *qp, const struct soft_datagram *datagram,
                         uint16_t from_lid, const uint8_t *data)
{
    const uint32_t length = datagram->length;
    struct rp__iov target;
    const rp_wc_status status = rp__soft_check_claimed(qp, RP_GRH_SIZE + length, &target);
    /* Anybody can send a datagram that is too long, so that must not take the QP down. */
    if (status != RP_WC_SUCCESS && status != RP_WC_LOC_LEN_ERR)
        rp__soft_qp_fail(qp, RP_WC_FLUSH_ERR);
    if (status != RP_WC_SUCCESS)
        return;
    /* The header's length also counts the transport headers, the padding and the CRC. */
    const size_t packet = PACKET_OVERHEAD + rp__align_up(length, 4) +
                          (datagram->opcode == RP_OP_SEND_IMM ? sizeof datagram->imm : 0);
    const struct routing_header route = {
        .version_class_flow = {0x60},
        .payload_length = {(uint8_t)(packet >> 8), (uint8_t)packet},
        .next_header = 0x1b,
        .hop_limit = 1,
        .source = datagram->from,
        .destination = is_multicast(&datagram->to) ? datagram->to : qp->device->gid,
    };
    rp__iov_scatter(&target, (const uint8_t *)&route, sizeof route);
    rp__iov_scatter(&target, data, length);
    rp_wc wc;
    soft_write_receive_wc(&wc, qp, qp->rx.claimed->id, datagram->opcode, RP_GRH_SIZE + length,
                          datagram->imm);
    wc.source_qp = datagram->from_qp;
    wc.source_lid = from_lid;
    wc.flags |= RP_WC_HAS_GRH;
    rp__soft_complete_claimed(qp, &wc, datagram->solicited != 0);
}

void rp__soft_deliver_datagram(struct soft_qp *qp, const struct soft_datagram *datagram,
                               uint16_t from_lid, const uint8_t *data)
{
    const rp_qp_state state = soft_qp_state(qp);
    if (state < RP_QP_RTR || state == RP_QP_ERROR || qp->paused || datagram->qkey != qp->qkey)
        return;
    if (rp__soft_claim_receive(qp))
        fill_receive(qp, datagram, from_lid, data);
    else
        rp__count(&qp->base.counters.stalls[RP__STALL_NO_RECEIVE], 1);
}

static void deliver(struct soft_qp *qp, const struct soft_datagram *datagram)
{
    const struct soft_hold held = soft_visit(qp->member.group);
    rp__soft_deliver_datagram(qp, datagram, soft_gid_lid(qp->device, &datagram->from),
                              datagram->data);
    soft_unlock(held);
}

static struct multicast_group *find_group(struct soft_device *device, const rp_gid *gid)
{
    RP__LIST_EACH (node, &device->multicast_groups) {
        struct multicast_group *group = RP__CONTAINER(node, struct multicast_group, node);
        if (soft_gid_equal(&group->gid, gid))
            return group;
    }
    return NULL;
}

bool rp__soft_on_datagram(struct soft_device *device, const uint8_t *bytes, size_t length)
{
    struct soft_datagram datagram;
    if (length < DATAGRAM_PREFIX || length > sizeof datagram)
        return false;
    memcpy(&datagram, bytes, length);
    if (datagram.length != length - DATAGRAM_PREFIX || datagram.opcode > RP_OP_SEND_IMM)
        return false;
    if (is_multicast(&datagram.to)) {
        const struct multicast_group *group =
            datagram.to_qp == RP_MULTICAST_QP ? find_group(device, &datagram.to) : NULL;
        for (uint32_t i = 0; group != NULL && i < group->qp_count; i++)
            deliver(group->qps[i], &datagram);
        return true;
    }
    struct soft_qp *qp = soft_qp_find(device, datagram.to_qp);
    if (qp != NULL && qp->base.attr.type == RP_QP_UD && soft_gid_equal(&datagram.to, &device->gid))
        deliver(qp, &datagram);
    return true;
}

/* ---- Multicast membership ---- */

static void on_group_datagram(struct rp__watch *watch, uint32_t events)
{
    (void)events;
    struct multicast_group *group = RP__CONTAINER(watch, struct multicast_group, watch);
    struct soft_device *device = group->device;
    uint8_t bytes[sizeof(struct soft_datagram)];
    int fd = -1;
    group->socket->has_credentials = false;
    const int length = device->link->recv(group->socket, bytes, sizeof bytes, &fd);
    if (fd >= 0)
        close(fd);
    if (length > 0 && group->socket->has_credentials &&
        (device->any_user || rp__link_same_user(group->socket)))
        rp__soft_on_datagram(device, bytes, (size_t)length);
}

static rp_status join(struct soft_device *device, const rp_gid *gid,
                      struct multicast_group **joined)
{
    struct multicast_group *group = calloc(1, sizeof *group);
    if (group == NULL)
        return rp__fail_errno(ENOMEM, "cannot join a multicast group");
    rp_status status = device->link->groups->join(device->base.info.name, gid, &group->socket);
    if (status == RP_OK) {
        group->watch = (struct rp__watch){.fd = group->socket->fd, .ready = on_group_datagram};
        status = rp__loop_watch(device->base.loop, &group->watch, EPOLLIN);
        if (status != RP_OK)
            device->link->close(group->socket);
    }
    if (status != RP_OK) {
        free(group);
        return status;
    }
    group->device = device;
    group->gid = *gid;
    rp__list_append(&device->multicast_groups, &group->node);
    *joined = group;
    return RP_OK;
}

rp_status rp__soft_multicast_attach(rp_qp *base, const rp_gid *gid, uint16_t lid)
{
    (void)lid;
    struct soft_qp *qp = (struct soft_qp *)base;
    struct multicast_group *group = find_group(qp->device, gid);
    const rp_status status = group == NULL ? join(qp->device, gid, &group) : RP_OK;
    if (group == NULL)
        return status;
    if (group->qp_count == MULTICAST_QPS_MAX)
        return rp_fail(RP_ERR_LIMIT,
                       "cannot attach QP %#x: the group has %u QPs of this device, the limit",
                       base->local.qp_num, MULTICAST_QPS_MAX);
    group->qps[group->qp_count++] = qp;
    return RP_OK;
}

void rp__soft_multicast_detach(rp_qp *base, const rp_gid *gid, uint16_t lid)
{
    (void)lid;
    struct soft_qp *qp = (struct soft_qp *)base;
    struct multicast_group *group = find_group(qp->device, gid);
    uint32_t at = 0;
    while (group->qps[at] != qp)
        at++;
    group->qps[at] = group->qps[--group->qp_count];
    if (group->qp_count != 0)
        return;
    rp__loop_unwatch(qp->device->base.loop, &group->watch);
    qp->device->link->close(group->socket);
    rp__list_remove(&group->node);
    free(group);
}
