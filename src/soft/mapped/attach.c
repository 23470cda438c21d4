#include "soft/mapped/attach.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "soft/mapped/doorbell.h"
#include "soft/mapped/marks.h"

/* How many offers a QP keeps from QPs that it does not name, in case it names one later. */
#define OFFERS_MAX 8
#define REMOTE_RIGHTS (RP_ACCESS_REMOTE_WRITE | RP_ACCESS_REMOTE_READ | RP_ACCESS_REMOTE_ATOMIC)

/* One of our rings. It outlives its QP's connection until the peer has released it. */
struct mapped_own_ring {
    struct mapped_block block;
    uint32_t id;
    bool offered;
    struct mapped_qp *qp;     /* null once it is withdrawn */
    struct mapped_peer *peer; /* null if that is lost, or never existed */
    struct rp__list peer_node;
};

/* A peer's ring. It is in its QP's list of offers, unless the QP has accepted it. */
struct mapped_offer {
    struct mapped_qp *qp;
    struct mapped_peer *peer;
    struct rp__list qp_node;
    struct rp__list peer_node;
    struct mapped_ring_message message;
};

/* What a QP that must not receive looks at, so that polling needs no test of its state. */
static const struct mapped_slot no_slots[MAPPED_RING_SLOTS];

static RP__COLD void write_nak_cause(const struct mapped_qp *qp)
{
    const bool trusted = qp->peer != NULL && rp__link_same_user(qp->peer->soft.socket);
    const struct rp__cause cause = trusted ? rp__soft_nak_cause(&qp->soft) : (struct rp__cause){""};
    memcpy((uint8_t *)qp->ring + MAPPED_NAK_CAUSE_OFFSET, cause.text, strlen(cause.text) + 1);
}

/* The ring's counts only grow, so the difference since the last call is what is new. The device's
 * mutex alone guards `in.served`, so this does not disturb a thread that is polling. */
void rp__mapped_count_served(rp_qp *base)
{
    struct mapped_qp *qp = (struct mapped_qp *)base;
    for (int kind = 0; qp->ring != NULL && kind < RP__SERVED_COUNT; kind++) {
        const struct rp__traffic *shared = &qp->ring->served[kind];
        struct rp__traffic *seen = &qp->in.served[kind];
        struct rp__traffic *total = &base->counters.served_directly[kind];
        const uint64_t requests = shared->requests;
        const uint64_t bytes = shared->bytes;
        rp__count(&total->requests, requests - atomic_exchange(&seen->requests, requests));
        rp__count(&total->bytes, bytes - atomic_exchange(&seen->bytes, bytes));
    }
}

void rp__mapped_publish(struct soft_qp *soft)
{
    struct mapped_qp *qp = mapped_qp_of(soft);
    struct mapped_ring *ring = qp->ring;
    const rp_qp_state state = soft_qp_state(soft);
    const bool running = state == RP_QP_RTR || state == RP_QP_RTS || state == RP_QP_SQE;
    /* In RTR the first arrival takes the general path, so that it raises its event. */
    const bool unhindered =
        running && (state != RP_QP_RTR || soft->rx.established) && !soft->paused;
    soft->tx.attached = qp->remote != NULL;
    soft->tx.mismatched =
        soft->tx.attached && !soft_meets_expectation(soft, atomic_load(&qp->remote->expectation));
    qp->in.was_stalled |= soft->paused;
    qp->fast_send = unhindered && state == RP_QP_RTS && soft->tx.attached && !soft->tx.mismatched &&
                    !soft->screened && soft->read_delay_ns == 0 && mapped_memory_of(qp)->coherent;
    qp->fast_receive = unhindered && !qp->in.was_stalled && !soft->rx.has_claim;
    qp->slots =
        running && !soft->paused && soft->tx.attached && !qp->in.disabled ? ring->slots : no_slots;
    if (!running)
        qp->out.fragment_head = qp->out.fragment_tail;
    RP__LIST_EACH (node, &qp->datagrams.inbound)
        atomic_store(&mapped_ud_memory(node)->group, soft_group_of(&soft->member)->index);
    if (ring == NULL)
        return;
    if (soft->rx.nak != RP_WC_SUCCESS) {
        if (atomic_load(&ring->nak) == RP_WC_SUCCESS)
            write_nak_cause(qp);
        atomic_store(&ring->consumed, qp->in.position);
        atomic_store(&ring->nak, soft->rx.nak);
    }
    atomic_store(&ring->group, soft_group_of(&soft->member)->index);
    atomic_store(&ring->direct_access, unhindered ? REMOTE_RIGHTS & ~soft->tuning.deny_access : 0);
    atomic_store(&ring->rnr_delay_us, soft->tuning.rnr_delay_us);
    atomic_store(&ring->state, !running       ? MAPPED_CLOSED
                               : soft->paused ? MAPPED_PAUSED
                                              : MAPPED_READY);
    if (soft->rx.nak != RP_WC_SUCCESS && soft->tx.attached)
        rp__mapped_notify(qp, MAPPED_NEWS_MESSAGE);
}

/* ---- The peer's rings ---- */

static void offer_free(struct mapped_offer *offer)
{
    rp__list_remove(&offer->qp_node);
    rp__list_remove(&offer->peer_node);
    free(offer);
}

void rp__mapped_drop_offers(struct mapped_qp *qp)
{
    RP__LIST_EACH (node, &qp->offers)
        offer_free(RP__CONTAINER(node, struct mapped_offer, qp_node));
}

static void keep_offer(struct mapped_qp *qp, struct mapped_peer *peer,
                       const struct mapped_ring_message *message)
{
    size_t count = 0;
    RP__LIST_EACH (node, &qp->offers)
        count++;
    if (count >= OFFERS_MAX)
        offer_free(RP__CONTAINER(qp->offers.next, struct mapped_offer, qp_node));
    struct mapped_offer *offer = malloc(sizeof *offer);
    if (offer == NULL) {
        peer->soft.broken = true;
        return;
    }
    *offer = (struct mapped_offer){.qp = qp, .peer = peer, .message = *message};
    rp__list_append(&qp->offers, &offer->qp_node);
    rp__list_append(&peer->offers, &offer->peer_node);
}

static bool has_carried_messages(const struct mapped_qp *qp)
{
    return qp->soft.tx.position != RP__FIRST_POSITION || qp->in.position != RP__FIRST_POSITION ||
           mapped_slot_is_ready(qp->ring->slots, RP__FIRST_POSITION);
}

/* Stops sending to the accepted offer, which the caller then frees or keeps. */
static void leave_remote(struct mapped_qp *qp)
{
    mapped_mapping_find(qp->peer, qp->accepted->message.segment)->users--;
    qp->spent |= has_carried_messages(qp);
    atomic_store(&qp->ring->attached_to, 0);
    qp->remote = NULL;
    qp->peer = NULL;
    qp->accepted = NULL;
    qp->delegation = (struct mapped_delegation){0};
    qp->queried = false;
    qp->peer_absent = false;
    qp->wanted_segment = MAPPED_NO_SEGMENT;
    rp__mapped_publish(&qp->soft);
}

/* False if the offer is of no use, now or later. */
static bool accept_offer(struct mapped_qp *qp, struct mapped_offer *offer)
{
    const struct mapped_ring_message *message = &offer->message;
    struct mapped_mapping *mapping = mapped_mapping_find(offer->peer, message->segment);
    if (mapping != NULL && mapping->retrying) {
        offer->peer->segment_wanted = true;
        return true;
    }
    if (mapping == NULL || message->offset % MAPPED_RING_BYTES != 0 ||
        !rp__range_within(message->offset, MAPPED_RING_BYTES, mapping->range.size)) {
        /* The offer will not come again, so waiting for it would only delay the failure. */
        qp->soft.tx.peer_gone = true;
        return false;
    }
    struct mapped_ring *remote = (void *)(mapping->range.base + message->offset);
    /* Store `attached_to` before loading the peer's state. A peer that is being reset just now then
     * either sees that we use its old ring, or is seen to have closed it. */
    atomic_store(&qp->ring->attached_to, message->id);
    if (atomic_load(&remote->state) == MAPPED_CLOSED) {
        atomic_store(&qp->ring->attached_to, 0);
        return false;
    }
    rp__list_remove(&offer->qp_node);
    mapping->users++;
    qp->remote = remote;
    qp->remote_id = message->id;
    qp->peer = offer->peer;
    qp->accepted = offer;
    qp->bounce_range = &mapping->range;
    qp->bounce_offset = message->offset + MAPPED_BOUNCE_OFFSET;
    qp->waking.rung = 0;
    qp->waking.asked = MAPPED_WAKE_FENCE;
    rp__mapped_publish(&qp->soft);
    rp__soft_progress_qp(&qp->soft);
    return true;
}

/* Whether a ring message comes from the QP that this one is connected to. */
static bool is_from_partner(const struct mapped_qp *qp, const struct mapped_peer *peer,
                            const struct mapped_ring_message *message)
{
    return message->from_qp == qp->soft.peer.qp_num &&
           soft_gid_equal(&peer->soft.gid, &qp->soft.peer.gid);
}

/* Waits until our own offer is out, so that the peer can see our hazards before we make a copy. */
static void try_offers(struct mapped_qp *qp)
{
    // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it cannot tell that freed offers were unlinked
    RP__LIST_EACH (node, &qp->offers) {
        if (qp->offered_to == NULL || qp->accepted != NULL || qp->spent)
            return;
        struct mapped_offer *offer = RP__CONTAINER(node, struct mapped_offer, qp_node);
        if (is_from_partner(qp, offer->peer, &offer->message) && !accept_offer(qp, offer))
            offer_free(offer);
    }
}

/* With the QP's group locked. */
static void forget_offer(struct mapped_offer *offer)
{
    if (offer->qp->accepted == offer) {
        rp__soft_qp_catch_up(&offer->qp->soft);
        leave_remote(offer->qp);
    }
    offer_free(offer);
}

static void on_withdrawal(struct mapped_qp *qp, const struct mapped_peer *peer, uint32_t id)
{
    if (qp->peer == peer && qp->accepted->message.id == id)
        forget_offer(qp->accepted);
    RP__LIST_EACH (node, &qp->offers) {
        struct mapped_offer *offer = RP__CONTAINER(node, struct mapped_offer, qp_node);
        if (offer->peer == peer && offer->message.id == id)
            offer_free(offer);
    }
}

void rp__mapped_resume_waiters(struct mapped_peer *peer)
{
    if (!atomic_exchange(&peer->segment_wanted, false))
        return;
    /* Trying a QP's offers may free any of them, so they go back to the peer's list one by one. */
    struct rp__list offers;
    rp__list_init(&offers);
    rp__list_move_all(&peer->offers, &offers);
    while (!rp__list_empty(&offers)) {
        struct mapped_offer *offer = RP__CONTAINER(offers.next, struct mapped_offer, peer_node);
        struct mapped_qp *qp = offer->qp;
        rp__list_remove(&offer->peer_node);
        rp__list_append(&peer->offers, &offer->peer_node);
        if (qp->accepted != NULL && atomic_load(&qp->wanted_segment) == MAPPED_NO_SEGMENT)
            continue;
        const struct soft_hold held = soft_visit(qp->soft.member.group);
        if (qp->accepted == NULL) {
            try_offers(qp);
        } else {
            qp->wanted_segment = MAPPED_NO_SEGMENT;
            rp__soft_progress_qp(&qp->soft);
        }
        soft_unlock(held);
    }
}

/* ---- Our rings ---- */

static void set_peer(struct mapped_own_ring *own, struct mapped_peer *peer)
{
    own->peer = peer;
    rp__list_remove(&own->peer_node);
    if (peer != NULL)
        rp__list_append(&peer->own_rings, &own->peer_node);
}

static void own_ring_free(struct mapped_device *device, struct mapped_own_ring *own)
{
    if (own->offered)
        rp__mapped_abandon(device, own->block);
    else
        rp__mapped_free_ring(device, own->block);
    rp__handles_remove(&device->rings, own->id);
    rp__list_remove(&own->peer_node);
    free(own);
}

rp_status rp__mapped_prepare(struct soft_qp *soft, struct soft_peer *peer)
{
    struct mapped_device *device = mapped_device_of(soft->device);
    struct mapped_own_ring *own = calloc(1, sizeof *own);
    if (own == NULL)
        return rp__fail_errno(ENOMEM, "cannot connect QP %#x", soft->base.local.qp_num);
    rp_status status = rp__handles_add(&device->rings, own, &own->id);
    if (status == RP_OK)
        status = rp__mapped_alloc(device, MAPPED_RING_BYTES, &own->block);
    if (status != RP_OK) {
        own_ring_free(device, own);
        return status;
    }
    own->qp = mapped_qp_of(soft);
    own->qp->own = own;
    set_peer(own, (struct mapped_peer *)peer);
    return RP_OK;
}

static struct mapped_ring_message describe(const struct mapped_qp *qp)
{
    return (struct mapped_ring_message){
        .offset = qp->own->block.offset,
        .segment = qp->own->block.segment->id,
        .id = qp->own->id,
        .from_qp = qp->soft.base.local.qp_num,
        .to_qp = qp->soft.peer.qp_num,
    };
}

bool rp__mapped_describe(const struct soft_qp *soft, struct soft_qp_description *description)
{
    const struct mapped_qp *qp = mapped_qp_of(soft);
    const struct mapped_ring_message message = describe(qp);
    memcpy(description, &message, sizeof message);
    return qp->own->offered;
}

static void offer_ring(struct mapped_qp *qp)
{
    struct mapped_peer *peer = qp->own->peer;
    const rp_status status = rp__mapped_share(peer, qp->own->block.segment);
    if (status != RP_OK) {
        if (status != RP_ERR_DISCONNECTED)
            RP_LOG(RP_LOG_ERROR, "%s", rp_last_error());
        qp->soft.tx.peer_gone = true;
        return;
    }
    /* On a managed connection the offer rides on the next CM message. */
    const struct mapped_ring_message message = describe(qp);
    if (qp->soft.cm.state == SOFT_CM_IDLE)
        rp__soft_peer_send(&peer->soft, MAPPED_RING_OFFER, &message, sizeof message, -1);
    qp->own->offered = true;
    qp->offered_to = peer;
    try_offers(qp);
}

void rp__mapped_attach(struct soft_qp *soft)
{
    struct mapped_qp *qp = mapped_qp_of(soft);
    qp->ring_id = qp->own->id;
    qp->in.position = qp->in.sent_at_receive = qp->out.trimmed_at = RP__FIRST_POSITION;
    qp->ring = (struct mapped_ring *)(void *)mapped_block_data(qp->own->block);
    qp->ring->consumed = RP__FIRST_POSITION;
    qp->ring->pd = soft->pd;
    qp->ring->expectation = soft_expectation(soft);
    qp->ring->wake = MAPPED_WAKE_FENCE;
    rp__mapped_publish(soft);
    if (qp->own->peer != NULL && qp->own->peer->soft.state == SOFT_PEER_READY)
        offer_ring(qp);
}

static void withdraw_ring(struct mapped_qp *qp)
{
    struct mapped_own_ring *own = qp->own;
    const struct mapped_ring_message message = describe(qp);
    own->qp = NULL;
    if (own->offered && own->peer != NULL)
        rp__soft_peer_send(&own->peer->soft, MAPPED_RING_WITHDRAW, &message, sizeof message, -1);
    else
        own_ring_free(mapped_device_of(qp->soft.device), own);
    qp->own = NULL;
    qp->ring = NULL;
}

void rp__mapped_detach(struct soft_qp *soft)
{
    struct mapped_qp *qp = mapped_qp_of(soft);
    struct mapped_offer *accepted = qp->accepted;
    rp__mapped_publish(soft);
    rp__mapped_count_served(&soft->base);
    if (accepted != NULL) {
        leave_remote(qp);
        /* An unused offer is kept: the peer may have been reset first, and have made it for what
         * this QP becomes next. */
        if (qp->spent)
            offer_free(accepted);
        else
            rp__list_append(&qp->offers, &accepted->qp_node);
    }
    if (qp->own != NULL)
        withdraw_ring(qp);
    rp__mapped_free(mapped_device_of(soft->device), qp->relayed);
    qp->relayed.segment = NULL;
    qp->offered_to = NULL;
    qp->queried = false;
    qp->peer_absent = false;
    qp->spent = false;
    qp->out = (struct mapped_sender){0};
    qp->in = (struct mapped_receiver){0};
}

void rp__mapped_meet_peer(struct mapped_peer *peer)
{
    /* A QP that waits on a second connection to the same device can use this one. */
    struct rp__list waiting;
    rp__list_init(&waiting);
    RP__LIST_EACH (node, soft_peer_bucket(peer->soft.device, &peer->soft.gid)) {
        struct mapped_peer *other = RP__CONTAINER(node, struct mapped_peer, soft.gid_node);
        if ((other == peer || other->soft.state != SOFT_PEER_READY) &&
            soft_gid_equal(&other->soft.gid, &peer->soft.gid))
            rp__list_move_all(&other->own_rings, &waiting);
    }
    RP__LIST_EACH (node, &waiting) {
        struct mapped_own_ring *own = RP__CONTAINER(node, struct mapped_own_ring, peer_node);
        set_peer(own, peer);
        const struct soft_hold held = soft_visit(own->qp->soft.member.group);
        offer_ring(own->qp);
        soft_unlock(held);
    }
}

/* ---- A ring that has not been offered ---- */

enum soft_stall rp__mapped_stall_reason(struct soft_qp *soft, uint32_t *rnr_delay_us)
{
    struct mapped_qp *qp = mapped_qp_of(soft);
    if (qp->remote == NULL) {
        /* The peer's QP may be as ready as ours, with its offer held up on the way. So the short
         * timeout applies only once its service thread has said otherwise. */
        if (!qp->queried && qp->offered_to != NULL) {
            const struct mapped_ring_message query = describe(qp);
            rp__soft_peer_send(&qp->offered_to->soft, MAPPED_RING_QUERY, &query, sizeof query, -1);
            qp->queried = true;
        }
        return qp->peer_absent || qp->spent ? SOFT_STALL_NO_ANSWER : SOFT_STALL_SLOW;
    }
    if (atomic_load(&qp->remote->state) != MAPPED_READY)
        return SOFT_STALL_NO_ANSWER;
    *rnr_delay_us = atomic_load(&qp->remote->rnr_delay_us);
    return soft->tx.position != soft->tx.acked && atomic_load(&qp->remote->rnr) != 0
               ? SOFT_STALL_RNR
               : SOFT_STALL_SLOW;
}

/* Stays silent if our offer is yet to go, or went by another connection and so may arrive later. */
static void on_query(struct mapped_peer *peer, const struct mapped_ring_message *query)
{
    const struct mapped_qp *qp = mapped_qp_of(soft_qp_find(peer->soft.device, query->to_qp));
    const bool offer_due = qp != NULL && qp->own != NULL && is_from_partner(qp, peer, query) &&
                           soft_qp_state(&qp->soft) != RP_QP_ERROR && !qp->spent &&
                           qp->own->peer != NULL && qp->offered_to != peer;
    if (!offer_due)
        rp__soft_peer_send(&peer->soft, MAPPED_RING_ABSENT, query, sizeof *query, -1);
}

static void on_absent(struct mapped_qp *qp)
{
    /* An offer from the partner that is still in the list waits for its segment to be mapped. */
    RP__LIST_EACH (node, &qp->offers) {
        const struct mapped_offer *offer = RP__CONTAINER(node, struct mapped_offer, qp_node);
        if (is_from_partner(qp, offer->peer, &offer->message))
            return;
    }
    const struct soft_hold held = soft_visit(qp->soft.member.group);
    qp->peer_absent = qp->queried;
    rp__soft_progress_qp(&qp->soft);
    soft_unlock(held);
}

/* ---- Messages and losses ---- */

static void on_ring_news(struct mapped_peer *peer, uint32_t type,
                         const struct mapped_ring_message *message)
{
    struct soft_qp *soft = soft_qp_find(peer->soft.device, message->to_qp);
    if (soft == NULL || soft->base.attr.type == RP_QP_UD)
        return;
    const struct soft_hold held = soft_visit(soft->member.group);
    if (type == MAPPED_RING_OFFER)
        keep_offer(mapped_qp_of(soft), peer, message);
    else
        on_withdrawal(mapped_qp_of(soft), peer, message->id);
    try_offers(mapped_qp_of(soft));
    soft_unlock(held);
}

void rp__mapped_on_description(struct soft_peer *peer,
                               const struct soft_qp_description *description)
{
    struct mapped_ring_message message;
    memcpy(&message, description, sizeof message);
    on_ring_news((struct mapped_peer *)peer, MAPPED_RING_OFFER, &message);
}

rp_status rp__mapped_on_ring_message(struct mapped_peer *peer,
                                     const struct rp__wire_message *wire_message)
{
    struct mapped_device *device = mapped_device_of(peer->soft.device);
    const uint32_t type = wire_message->type;
    struct mapped_ring_message message;
    if (!soft_decode(wire_message, &message, sizeof message))
        return rp__soft_malformed(wire_message);
    if (type == MAPPED_RING_OFFER || type == MAPPED_RING_WITHDRAW)
        on_ring_news(peer, type, &message);
    if (type == MAPPED_RING_WITHDRAW)
        rp__soft_peer_send(&peer->soft, MAPPED_RING_RELEASED, &message, sizeof message, -1);
    if (type == MAPPED_RING_QUERY)
        on_query(peer, &message);
    /* The other two are answers, which name a ring of ours. */
    struct mapped_own_ring *own = rp__handles_find(&device->rings, message.id);
    if (own == NULL || own->peer != peer)
        return RP_OK;
    if (type == MAPPED_RING_ABSENT && own->qp != NULL) {
        on_absent(own->qp);
    } else if (type == MAPPED_RING_RELEASED && own->qp == NULL) {
        own->offered = false;
        own_ring_free(device, own);
    }
    return RP_OK;
}

/* Fails the work of a QP that depended on a lost peer, with its group locked. */
static void orphan(struct mapped_qp *qp)
{
    qp->soft.tx.peer_gone = true;
    rp__soft_progress_qp(&qp->soft);
}

void rp__mapped_rings_lose_peer(struct mapped_peer *peer, bool hung_up)
{
    RP__LIST_EACH (node, &peer->offers) {
        struct mapped_offer *offer = RP__CONTAINER(node, struct mapped_offer, peer_node);
        struct mapped_qp *qp = offer->qp;
        const bool accepted = qp->accepted == offer;
        const struct soft_hold held = soft_visit(qp->soft.member.group);
        forget_offer(offer);
        if (accepted)
            orphan(qp);
        soft_unlock(held);
    }
    RP__LIST_EACH (node, &peer->own_rings) {
        struct mapped_own_ring *own = RP__CONTAINER(node, struct mapped_own_ring, peer_node);
        own->offered &= !hung_up;
        set_peer(own, NULL);
        if (own->qp == NULL) {
            own_ring_free(mapped_device_of(peer->soft.device), own);
            continue;
        }
        const struct soft_hold held = soft_visit(own->qp->soft.member.group);
        own->qp->offered_to = NULL;
        orphan(own->qp);
        soft_unlock(held);
    }
}

/* ---- Hazards ---- */

/* `key` is 0 for any. A peer that has died leaves its last hazard behind, which does not count. */
static const struct soft_peer *writer_through(const struct mapped_own_ring *own, uint32_t key)
{
    if (own == NULL || own->peer == NULL || !own->offered)
        return NULL;
    const struct mapped_ring *ring = (const void *)mapped_block_data(own->block);
    const uint32_t hazard = atomic_load(&ring->hazard);
    const bool matches = hazard != 0 && (key == 0 || hazard == key);
    return matches && !rp__soft_peer_has_hung_up(&own->peer->soft) ? &own->peer->soft : NULL;
}

const struct soft_peer *rp__mapped_ring_writer(const struct mapped_device *device, uint32_t ring_id)
{
    return writer_through(rp__handles_find(&device->rings, ring_id), 0);
}

struct writer_search {
    const struct rp__handles *rings;
    uint32_t key;
    const struct soft_peer *found;
};

/* Clears `marked` before it loads the hazard. So a write that is not seen here marks anew. */
static bool is_writing(uint32_t mark, void *argument)
{
    struct writer_search *search = argument;
    bool writing = false;
    for (uint32_t i = mark; i < search->rings->used; i += MAPPED_MARKS) {
        const struct mapped_own_ring *own = rp__handles_at(search->rings, i);
        if (own == NULL || !own->offered)
            continue;
        struct mapped_ring *ring = (void *)mapped_block_data(own->block);
        atomic_store(&ring->marked, 0);
        writing |= atomic_load(&ring->hazard) != 0;
        if (search->found == NULL)
            search->found = writer_through(own, search->key);
    }
    return writing;
}

const struct soft_peer *rp__mapped_key_writer(const struct mapped_device *device, uint32_t key)
{
    const struct mapped_key *entry = &device->control->keys[rp__key_index(key)];
    struct writer_search search = {.rings = &device->rings, .key = key};
    for (size_t i = 0; i < MAPPED_KEY_WRITERS && search.found == NULL; i++) {
        const uint32_t id = atomic_load(&entry->writers[i]);
        if (id != 0)
            search.found = writer_through(rp__handles_find(&device->rings, id), key);
    }
    if (search.found == NULL && atomic_load(&entry->has_more_writers) != 0)
        rp__mapped_review_marks(&device->control->marks, is_writing, &search);
    return search.found;
}
