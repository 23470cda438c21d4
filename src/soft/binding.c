#include "soft/binding.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "soft/progress.h"

/* Offers that a QP keeps from QPs that it does not name, in case it names one later. */
#define OFFERS_MAX 8

struct offer {
    struct rp__list node;
    struct soft_peer *peer;
    struct soft_mailbox_note note;
};

struct retired_mailbox {
    struct rp__list node;
    struct soft_block block;
    uint32_t serial;
};

static struct rp__list *all_qps(const struct soft_peer *peer)
{
    return &peer->device->base.objects[RP__KIND_QP];
}

static void offer_free(struct offer *offer)
{
    rp__list_remove(&offer->node);
    free(offer);
}

void rp__soft_drop_offers(struct soft_qp *qp)
{
    RP__LIST_EACH (node, &qp->binding.offers)
        offer_free(RP__CONTAINER(node, struct offer, node));
}

static void keep_offer(struct soft_qp *qp, struct soft_peer *peer,
                       const struct soft_mailbox_note *note)
{
    size_t count = 0;
    RP__LIST_EACH (node, &qp->binding.offers)
        count++;
    if (count == OFFERS_MAX)
        offer_free(RP__CONTAINER(qp->binding.offers.next, struct offer, node));
    struct offer *offer = malloc(sizeof *offer);
    if (offer == NULL) {
        peer->broken = true;
        return;
    }
    *offer = (struct offer){.peer = peer, .note = *note};
    rp__list_append(&qp->binding.offers, &offer->node);
}

static bool has_carried_messages(const struct soft_qp *qp)
{
    return qp->tx.position != SOFT_FIRST_POSITION || qp->rx.position != SOFT_FIRST_POSITION ||
           soft_slot_is_ready(soft_slot_at(qp->mailbox->ring, SOFT_FIRST_POSITION),
                              SOFT_FIRST_POSITION);
}

static void unbind(struct soft_qp *qp)
{
    qp->binding.spent |= has_carried_messages(qp);
    atomic_store(&qp->mailbox->bound_to, 0);
    qp->binding.peer = NULL;
    qp->binding.window = NULL;
    qp->tx.mailbox = NULL;
    qp->wanted_segment = SOFT_NO_SEGMENT;
    rp__soft_qp_publish(qp);
}

static void bind_to(struct soft_qp *qp, const struct offer *offer)
{
    const struct soft_window *window = soft_window_find(offer->peer, offer->note.segment);
    if (window == NULL || offer->note.offset % SOFT_MAILBOX_SIZE != 0 ||
        !soft_range_within(offer->note.offset, SOFT_MAILBOX_SIZE, window->mapping.size)) {
        /* The offer will not come again, so waiting for it would only delay the failure. */
        qp->tx.gone = true;
        return;
    }
    struct soft_mailbox *mailbox = (void *)(window->mapping.base + offer->note.offset);
    qp->binding.offer_seen = true;
    /* Stored first, so that a peer that is reset just now sees this or is seen to have closed. */
    atomic_store(&qp->mailbox->bound_to, offer->note.serial);
    /* A mailbox never reopens. Its withdrawal may be on its way, and a new offer after that. */
    if (atomic_load(&mailbox->condition) == SOFT_CLOSED) {
        atomic_store(&qp->mailbox->bound_to, 0);
        return;
    }
    qp->binding.peer = offer->peer;
    qp->binding.window = window;
    qp->binding.offer = offer->note;
    qp->tx.mailbox = mailbox;
    qp->tx.rung = 0;
    qp->announced = SOFT_WAKE_FENCE;
    rp__soft_qp_publish(qp);
    rp__soft_serve_qp(qp);
}

/* Not before our own offer is out: the peer must hold our board before we touch its memory. */
static void try_to_bind(struct soft_qp *qp)
{
    // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it cannot tell that freed offers were unlinked
    RP__LIST_EACH (node, &qp->binding.offers) {
        if (!qp->binding.offer_sent || qp->binding.peer != NULL || qp->binding.spent)
            return;
        struct offer *offer = RP__CONTAINER(node, struct offer, node);
        if (offer->note.from_qp == qp->peer.qp_num &&
            soft_gid_equal(&offer->peer->gid, &qp->peer.gid)) {
            bind_to(qp, offer);
            offer_free(offer);
        }
    }
}

struct soft_mailbox_note rp__soft_describe_mailbox(const struct soft_qp *qp)
{
    return (struct soft_mailbox_note){
        .offset = qp->binding.block.offset,
        .segment = qp->binding.block.segment->id,
        .serial = qp->binding.offer_serial,
        .from_qp = qp->base.local.qp_num,
        .to_qp = qp->peer.qp_num,
    };
}

static void send_offer(struct soft_qp *qp)
{
    struct soft_peer *peer = qp->binding.offered_to;
    const rp_status status = rp__soft_share_segment(peer, qp->binding.block.segment);
    if (status != RP_OK) {
        if (status != RP_ERR_DISCONNECTED)
            RP_LOG(RP_LOG_ERROR, "%s", rp_last_error());
        qp->tx.gone = true;
        return;
    }
    const struct soft_mailbox_note note = rp__soft_describe_mailbox(qp);
    if (qp->cm.state == SOFT_CM_IDLE)
        rp__soft_peer_send(peer, SOFT_OFFER, &note, sizeof note, -1);
    qp->binding.offer_sent = true;
    try_to_bind(qp);
}

rp_status rp__soft_prepare_offer(struct soft_qp *qp, const rp_endpoint *endpoint)
{
    struct soft_peer *peer = qp->cm.peer;
    rp_status status =
        peer != NULL ? RP_OK : rp__soft_peer_by_gid(qp->device, &endpoint->gid, &peer);
    if (status == RP_OK)
        status = rp__soft_heap_alloc(qp->device, SOFT_MAILBOX_SIZE, &qp->binding.block);
    if (status != RP_OK)
        return status;
    const struct soft_hold held = soft_visit(qp->member.domain);
    qp->binding.offered_to = peer;
    qp->peer = *endpoint;
    soft_unlock(held);
    return RP_OK;
}

void rp__soft_offer(struct soft_qp *qp)
{
    qp->mailbox = (struct soft_mailbox *)(void *)soft_block_data(qp->binding.block);
    qp->mailbox->consumed = SOFT_FIRST_POSITION;
    qp->mailbox->pd = qp->pd;
    qp->mailbox->domain = soft_domain_of(&qp->member)->index;
    qp->mailbox->wake = SOFT_WAKE_FENCE;
    qp->binding.offer_serial = ++qp->device->next_serial;
    qp->tx.gone = qp->binding.offered_to == NULL;
    rp__soft_qp_publish(qp);
    if (!qp->tx.gone && qp->binding.offered_to->state == SOFT_PEER_READY)
        send_offer(qp);
}

static void retire_mailbox(struct soft_qp *qp)
{
    struct soft_peer *peer = qp->binding.offered_to;
    if (!qp->binding.offer_sent)
        rp__soft_heap_free(qp->device, qp->binding.block);
    else if (peer == NULL)
        rp__soft_heap_abandon(qp->device, qp->binding.block);
    if (!qp->binding.offer_sent || peer == NULL)
        return;
    const struct soft_mailbox_note note = rp__soft_describe_mailbox(qp);
    rp__soft_peer_send(peer, SOFT_WITHDRAW, &note, sizeof note, -1);
    /* With no memory for this, the block stays taken until the device closes. */
    struct retired_mailbox *retired = malloc(sizeof *retired);
    if (retired == NULL)
        return;
    *retired = (struct retired_mailbox){.block = qp->binding.block, .serial = note.serial};
    rp__list_append(&peer->retired_mailboxes, &retired->node);
}

void rp__soft_withdraw(struct soft_qp *qp)
{
    if (qp->mailbox == NULL)
        return;
    /* The peer may have been reset first, and made this offer for what the QP becomes next. */
    if (qp->binding.peer != NULL && !has_carried_messages(qp))
        keep_offer(qp, qp->binding.peer, &qp->binding.offer);
    unbind(qp);
    retire_mailbox(qp);
    qp->mailbox = NULL;
    qp->binding.offered_to = NULL;
    qp->binding.offer_sent = false;
    qp->binding.offer_seen = false;
    qp->binding.spent = false;
}

static void forget_mailbox(struct soft_peer *peer, struct retired_mailbox *retired, bool released)
{
    if (released)
        rp__soft_heap_free(peer->device, retired->block);
    else
        rp__soft_heap_abandon(peer->device, retired->block);
    rp__list_remove(&retired->node);
    free(retired);
}

static void on_released(struct soft_peer *peer, uint32_t serial)
{
    RP__LIST_EACH (node, &peer->retired_mailboxes) {
        struct retired_mailbox *retired = RP__CONTAINER(node, struct retired_mailbox, node);
        if (retired->serial == serial) {
            forget_mailbox(peer, retired, true);
            return;
        }
    }
}

/* With `all`, whatever their serial. */
static void forget_offers(struct soft_qp *qp, const struct soft_peer *peer, uint32_t serial,
                          bool all)
{
    RP__LIST_EACH (node, &qp->binding.offers) {
        struct offer *offer = RP__CONTAINER(node, struct offer, node);
        if (offer->peer == peer && (all || offer->note.serial == serial))
            offer_free(offer);
    }
    if (qp->binding.peer == peer && (all || qp->binding.offer.serial == serial)) {
        rp__soft_catch_up(qp);
        unbind(qp);
    }
}

void rp__soft_apply_mailbox_note(struct soft_peer *peer, uint32_t type,
                                 const struct soft_mailbox_note *note)
{
    struct soft_qp *qp =
        soft_qp_find(peer->device, type == SOFT_OFFER_SEEN ? note->from_qp : note->to_qp);
    if (qp == NULL || qp->base.attr.type != RP_QP_RC)
        return;
    const struct soft_hold held = soft_visit(qp->member.domain);
    if (type == SOFT_OFFER) {
        keep_offer(qp, peer, note);
        try_to_bind(qp);
    } else if (type == SOFT_OFFER_SEEN) {
        qp->binding.offer_seen |=
            qp->binding.offered_to == peer && qp->binding.offer_serial == note->serial;
    } else if (type == SOFT_WITHDRAW) {
        forget_offers(qp, peer, note->serial, false);
        try_to_bind(qp);
    } else {
        rp__soft_activate(qp);
        rp__soft_serve(held.domain);
    }
    soft_unlock(held);
}

bool rp__soft_on_mailbox_note(struct soft_peer *peer, const struct rp__wire_message *message)
{
    struct soft_mailbox_note note;
    if (!soft_decode(message, &note, sizeof note))
        return false;
    if (message->type == SOFT_RELEASED) {
        on_released(peer, note.serial);
        return true;
    }
    rp__soft_apply_mailbox_note(peer, message->type, &note);
    if (message->type == SOFT_WITHDRAW)
        rp__soft_peer_send(peer, SOFT_RELEASED, &note, sizeof note, -1);
    else if (message->type == SOFT_OFFER)
        rp__soft_peer_send(peer, SOFT_OFFER_SEEN, &note, sizeof note, -1);
    return true;
}

void rp__soft_binding_meet_peer(struct soft_peer *peer)
{
    RP__LIST_EACH (node, all_qps(peer)) {
        struct soft_qp *qp = soft_qp_of_object(node);
        /* A QP that waits on a second connection to the same device can use this one. */
        if (qp->binding.offered_to == NULL || qp->binding.offer_sent ||
            !soft_gid_equal(&qp->peer.gid, &peer->gid))
            continue;
        const struct soft_hold held = soft_visit(qp->member.domain);
        qp->binding.offered_to = peer;
        send_offer(qp);
        soft_unlock(held);
    }
}

void rp__soft_binding_lose_peer(struct soft_peer *peer, bool let_go)
{
    RP__LIST_EACH (node, all_qps(peer)) {
        struct soft_qp *qp = soft_qp_of_object(node);
        const bool involved = qp->binding.peer == peer || qp->binding.offered_to == peer;
        if (!involved && rp__list_empty(&qp->binding.offers))
            continue;
        const struct soft_hold held = soft_visit(qp->member.domain);
        forget_offers(qp, peer, 0, true);
        if (qp->binding.offered_to == peer) {
            qp->binding.offered_to = NULL;
            qp->binding.offer_sent &= !let_go;
        }
        if (involved) {
            qp->tx.gone = true;
            rp__soft_serve_qp(qp);
        }
        soft_unlock(held);
    }
    RP__LIST_EACH (node, &peer->retired_mailboxes)
        forget_mailbox(peer, RP__CONTAINER(node, struct retired_mailbox, node), let_go);
}

void rp__soft_binding_resume_waiters(struct soft_peer *peer)
{
    if (!atomic_exchange(&peer->segment_wanted, false))
        return;
    RP__LIST_EACH (node, all_qps(peer)) {
        struct soft_qp *qp = soft_qp_of_object(node);
        if (qp->binding.peer != peer || atomic_load(&qp->wanted_segment) == SOFT_NO_SEGMENT)
            continue;
        const struct soft_hold held = soft_visit(qp->member.domain);
        qp->wanted_segment = SOFT_NO_SEGMENT;
        rp__soft_serve_qp(qp);
        soft_unlock(held);
    }
}

bool rp__soft_binding_uses_window(const struct soft_peer *peer, const struct soft_window *window)
{
    RP__LIST_EACH (node, all_qps(peer))
        if (soft_qp_of_object(node)->binding.window == window)
            return true;
    return false;
}
