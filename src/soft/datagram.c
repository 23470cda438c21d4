#include "soft/datagram.h"

#include "core/post.h"
#include "soft/progress.h"
#include "soft/responder.h"

#define DATAGRAM_PREFIX offsetof(struct soft_datagram, data)
#define MULTICAST_PREFIX 0xff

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

rp_status rp__soft_ah_create(rp_ah *base)
{
    struct soft_peer *peer = NULL;
    const rp_status status =
        base->attr.gid.bytes[0] == MULTICAST_PREFIX
            ? RP_OK
            : rp__soft_peer_by_gid(soft_device_of(&base->object), &base->attr.gid, &peer);
    ((struct soft_ah *)base)->peer = peer;
    return status;
}

rp_status rp__soft_ah_reply_attr(rp_device *device, const rp_wc *wc, const uint8_t *grh,
                                 rp_ah_attr *attr)
{
    (void)device;
    (void)wc;
    memcpy(&attr->gid, grh + offsetof(struct routing_header, source), sizeof attr->gid);
    return RP_OK;
}

void rp__soft_datagram_lose_peer(struct soft_peer *peer)
{
    bool in_use = false;
    RP__LIST_EACH (node, &peer->device->base.objects[RP__KIND_AH]) {
        struct soft_ah *ah = RP__CONTAINER(node, struct soft_ah, base.object.node);
        if (ah->peer == peer) {
            ah->peer = NULL;
            in_use = true;
        }
    }
    if (in_use)
        rp__soft_quiesce(peer->device);
}

static rp_wc_status send_datagram(struct soft_qp *qp, const rp_send_wr *wr, uint32_t length)
{
    struct soft_spans source;
    if (length > SOFT_MTU)
        return RP_WC_LOC_LEN_ERR;
    if (!rp__soft_spans_of_source(qp->device, qp->pd, wr, &source))
        return RP_WC_LOC_PROT_ERR;
    if (qp->paused)
        return RP_WC_SUCCESS;
    struct soft_datagram datagram;
    datagram.from = qp->device->gid;
    datagram.to = wr->ah->attr.gid;
    datagram.from_qp = qp->base.local.qp_num;
    datagram.to_qp = wr->remote_qp;
    datagram.qkey = rp__datagram_qkey(&qp->base, wr);
    datagram.header = soft_header_of(wr, SOFT_INLINE, length);
    rp__soft_spans_gather(&source, datagram.data, length);

    struct soft_peer *peer = ((const struct soft_ah *)wr->ah)->peer;
    const struct rp__link_groups *groups = qp->device->link->groups;
    if (peer != NULL)
        rp__soft_peer_send_lossy(peer, SOFT_DATAGRAM, &datagram, DATAGRAM_PREFIX + length);
    else if (datagram.to.bytes[0] == MULTICAST_PREFIX && groups != NULL)
        groups->send(qp->device->base.info.name, &datagram.to, (const uint8_t *)&datagram,
                     DATAGRAM_PREFIX + length);
    return RP_WC_SUCCESS;
}

static void post_datagram(struct soft_qp *qp, const rp_send_wr *wr, uint32_t length)
{
    const bool running = soft_qp_state(qp) == RP_QP_RTS;
    rp_wc_status status = running ? RP_WC_SUCCESS : RP_WC_FLUSH_ERR;
    if (running && qp->screened)
        status = rp__fault_screen_work(&qp->base, wr->opcode);
    if (status == RP_WC_SUCCESS)
        status = send_datagram(qp, wr, length);
    if (running && status != RP_WC_SUCCESS)
        rp__qp_set_state(&qp->base, RP_QP_SQE);
    qp->sq.completed = qp->sq.sent = ++qp->sq.tail;
    rp__count_traffic(&qp->base.counters.posted[wr->opcode], length);
    if (status != RP_WC_SUCCESS || ((wr->flags | qp->signal_all) & RP_SEND_SIGNALED) != 0)
        soft_complete_send(qp, wr->id, wr->opcode, length, status);
}

rp_status rp__soft_post_datagrams(rp_qp *base, const rp_send_wr *wrs, uint32_t count,
                                  uint32_t *posted)
{
    struct soft_qp *qp = (struct soft_qp *)base;
    const struct soft_hold held = soft_lock(&qp->member);
    rp_status status = RP_OK;
    uint32_t taken = 0;
    while (taken < count && status == RP_OK) {
        uint32_t length = 0;
        if (!rp__send_wr_valid(base, &wrs[taken], &length) ||
            !rp__datagram_wr_valid(base, &wrs[taken]))
            status = rp__refuse_send(base, &wrs[taken]);
        else if (qp->sq.tail - qp->sq.released >= base->attr.send_depth)
            status = rp__send_queue_full(base);
        else
            post_datagram(qp, &wrs[taken++], length);
    }
    soft_unlock(held);
    if (posted != NULL)
        *posted = taken;
    return status;
}

static void fill_receive(struct soft_qp *qp, const struct soft_datagram *datagram)
{
    const uint32_t length = datagram->header.body_length;
    struct soft_spans local;
    const rp_wc_status status = rp__soft_check_claimed(qp, RP_GRH_SIZE + length, &local);
    if (status != RP_WC_SUCCESS) {
        rp__soft_fail_claimed(qp, status);
        /* A long datagram is anybody's doing, and must not take the QP down. */
        if (status != RP_WC_LOC_LEN_ERR)
            rp__soft_qp_fail(qp, RP_WC_FLUSH_ERR, RP_WC_SUCCESS);
        return;
    }
    const struct routing_header route = {
        .version_class_flow = {0x60},
        .payload_length = {(uint8_t)(length >> 8), (uint8_t)length},
        .next_header = 0x1b,
        .hop_limit = 1,
        .source = datagram->from,
        .destination = datagram->to,
    };
    rp__soft_spans_scatter(&local, (const uint8_t *)&route, sizeof route);
    rp__soft_spans_scatter(&local, datagram->data, length);
    rp_wc wc =
        soft_receive_completion(qp, qp->rx.claimed->id, datagram->header, RP_GRH_SIZE + length);
    wc.source_qp = datagram->from_qp;
    wc.flags |= RP_WC_HAS_GRH;
    rp__soft_finish_claimed(qp, &wc, (datagram->header.form & SOFT_FORM_SOLICITED) != 0);
}

void rp__soft_deliver_datagram(struct soft_qp *qp, const struct soft_datagram *datagram)
{
    const struct soft_hold held = soft_visit(qp->member.domain);
    const rp_qp_state state = soft_qp_state(qp);
    if (state >= RP_QP_RTR && state != RP_QP_ERROR && !qp->paused && datagram->qkey == qp->qkey) {
        if (rp__soft_claim_receive(qp))
            fill_receive(qp, datagram);
        else
            rp__count(&qp->base.counters.stalls[RP__STALL_NO_RECEIVE], 1);
    }
    soft_unlock(held);
}

bool rp__soft_on_datagram(struct soft_device *device, const uint8_t *bytes, size_t length)
{
    struct soft_datagram datagram;
    if (length < DATAGRAM_PREFIX || length > sizeof datagram)
        return false;
    memcpy(&datagram, bytes, length);
    if (datagram.header.body_length != length - DATAGRAM_PREFIX ||
        datagram.header.opcode > RP_OP_SEND_IMM)
        return false;
    struct soft_qp *qp = soft_qp_find(device, datagram.to_qp);
    if (datagram.to.bytes[0] == MULTICAST_PREFIX)
        rp__soft_multicast_deliver(device, &datagram);
    else if (qp != NULL && qp->base.attr.type == RP_QP_UD)
        rp__soft_deliver_datagram(qp, &datagram);
    return true;
}
