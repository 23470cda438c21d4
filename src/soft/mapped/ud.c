#include "soft/mapped/ud.h"

#include <stdlib.h>

#include "soft/datagram.h"
#include "soft/mapped/control.h"
#include "soft/mapped/doorbell.h"

/* In each direction. A poll looks at every inbound ring, and a send searches the outbound ones. */
#define RINGS_PER_QP 16U
/* One datagram in this many on the socket asks for a ring, so frequent destinations get them. The
 * number is prime, so that a program that sends to each of its peers in turn asks them all. */
#define DATAGRAMS_PER_REQUEST 37U

_Static_assert(MAPPED_UD_DATA_BYTES + SOFT_MTU <= MAPPED_BOUNCE_BYTES,
               "the last datagram of a lap runs past the end instead of wrapping");

/* A ring of ours, or the peer's that we send to. */
struct ud_ring {
    struct mapped_ud_end end; /* in its QP's list, or once withdrawn in its peer's */
    struct mapped_qp *qp;     /* null once it is withdrawn */
    struct mapped_peer *peer;
    struct rp__list peer_node;
    struct mapped_ring_message offer; /* `from_qp` sends the datagrams, and `to_qp` receives them */
    struct mapped_block block;        /* with no segment if the ring is the peer's */
    bool running;
    uint32_t position;
    uint32_t data_position;

    /* The sender's copies of the receiver's progress, and the `wake` that it last answered. */
    uint32_t consumed;
    uint32_t data_consumed;
    uint32_t rung;
};

static struct ud_ring *ring_at(const struct rp__list *node)
{
    return RP__CONTAINER(node, struct ud_ring, end.node);
}

static void tell(const struct ud_ring *ring, enum mapped_message_type type)
{
    rp__soft_peer_send(&ring->peer->soft, type, &ring->offer, sizeof ring->offer, -1);
}

/* The bytes of the bounce buffer that a datagram takes. */
static uint32_t footprint(uint32_t length)
{
    return length <= MAPPED_SLOT_BODY ? 0 : (uint32_t)rp__align_up(length, RP__CACHE_LINE);
}

static uint8_t *data_of(const struct ud_ring *ring, struct mapped_slot *slot, uint32_t length)
{
    return footprint(length) == 0 ? slot->first.body
                                  : (uint8_t *)ring->end.memory + MAPPED_BOUNCE_OFFSET +
                                        ring->data_position % MAPPED_UD_DATA_BYTES;
}

static void advance(struct ud_ring *ring, uint32_t length)
{
    ring->position = mapped_next_slot(ring->position);
    ring->data_position += footprint(length);
}

/* ---- Sending ---- */

static bool fits(const struct ud_ring *ring, uint32_t length)
{
    return ring->position - ring->consumed < MAPPED_RING_LENGTH &&
           ring->data_position - ring->data_consumed <= MAPPED_UD_DATA_BYTES - footprint(length);
}

static bool has_room(struct ud_ring *ring, uint32_t length)
{
    if (RP__LIKELY(fits(ring, length)))
        return true;
    ring->consumed = atomic_load(&ring->end.memory->consumed);
    ring->data_consumed = atomic_load(&ring->end.memory->data_consumed);
    return fits(ring, length);
}

static void put(struct ud_ring *ring, const rp_send_wr *wr, struct rp__iov *source)
{
    struct mapped_ring *memory = ring->end.memory;
    const uint32_t length = (uint32_t)source->length;
    const uint32_t position = ring->position;
    struct mapped_slot *slot = mapped_slot_at(memory->slots, position);
    const struct mapped_header header = {
        wr->imm, (uint16_t)length, (uint8_t)wr->opcode,
        (wr->flags & RP_SEND_SOLICITED) != 0 ? MAPPED_FORM_SOLICITED : 0};
    rp__prefetch_for_write(mapped_slot_at(memory->slots, position + MAPPED_PREFETCH_DISTANCE));
    rp__iov_gather(source, data_of(ring, slot, length), length);
    atomic_store_explicit(&slot->first.header, mapped_header_pack(header), memory_order_relaxed);
    atomic_store_explicit(&slot->ack, rp__datagram_qkey(&ring->qp->soft.base, wr),
                          memory_order_relaxed);
    atomic_store_explicit(&slot->marker, mapped_marker(position), memory_order_release);
    advance(ring, length);

    /* Nothing stays outstanding, so no timer would repair a lost wake-up. Hence it always fences.
     */
    mapped_full_fence();
    const uint32_t wake = atomic_load_explicit(&memory->wake, memory_order_acquire);
    if ((wake & MAPPED_WAKE_DOORBELL) == 0 || wake == ring->rung)
        return;
    ring->rung = wake;
    rp__mapped_ring(ring->peer, ring->offer.to_qp, memory);
}

static bool send_by_ring(struct soft_qp *soft, struct soft_peer *to, const rp_send_wr *wr,
                         struct rp__iov *source)
{
    struct mapped_datagrams *datagrams = &mapped_qp_of(soft)->datagrams;
    struct mapped_peer *peer = (struct mapped_peer *)to;
    RP__LIST_EACH (node, &datagrams->outbound) {
        struct ud_ring *ring = ring_at(node);
        if (ring->peer != peer || ring->offer.to_qp != wr->remote_qp)
            continue;
        if (ring->running && !has_room(ring, (uint32_t)source->length)) {
            ring->running = false;
            tell(ring, MAPPED_UD_FULL);
        }
        if (ring->running)
            put(ring, wr, source);
        return ring->running;
    }
    if (++datagrams->by_socket % DATAGRAMS_PER_REQUEST == 0 && peer->takes_ud_rings &&
        datagrams->outbound_count < RINGS_PER_QP) {
        const struct mapped_ring_message request = {.from_qp = soft->base.local.qp_num,
                                                    .to_qp = wr->remote_qp};
        rp__mapped_send_lossy(to, MAPPED_UD_REQUEST, &request, sizeof request);
    }
    return false;
}

rp_status rp__mapped_post_datagrams(rp_qp *base, const rp_send_wr *wrs, uint32_t count,
                                    uint32_t *posted)
{
    return rp__soft_post_datagrams(base, wrs, count, posted, send_by_ring);
}

/* ---- Receiving ---- */

static void drain(struct ud_ring *ring, uint32_t most)
{
    struct mapped_ring *memory = ring->end.memory;
    struct mapped_qp *qp = ring->qp;
    uint32_t taken = 0;
    for (; ring->running && taken < most; taken++) {
        struct mapped_slot *slot = mapped_slot_at(memory->slots, ring->position);
        if (!mapped_slot_is_ready(slot, ring->position))
            break;
        const struct mapped_header header =
            mapped_header_unpack(atomic_load_explicit(&slot->first.header, memory_order_relaxed));
        struct soft_datagram datagram; /* no initializer, which would clear all of `data` */
        datagram.from = ring->peer->soft.gid;
        datagram.to = qp->soft.device->gid;
        datagram.from_qp = ring->offer.from_qp;
        datagram.qkey = atomic_load_explicit(&slot->ack, memory_order_relaxed);
        datagram.imm = header.imm;
        datagram.length = header.body_length;
        datagram.opcode = header.opcode;
        datagram.solicited = (header.form & MAPPED_FORM_SOLICITED) != 0;
        /* A malformed datagram is dropped, as a corrupt packet would be. */
        if (datagram.length <= SOFT_MTU && datagram.opcode <= RP_OP_SEND_IMM)
            rp__soft_deliver_datagram(&qp->soft, &datagram, ring->peer->soft.lid,
                                      data_of(ring, slot, datagram.length));
        advance(ring, datagram.length);
    }
    if (taken == 0)
        return;
    qp->datagrams.received += taken;
    atomic_store_explicit(&memory->data_consumed, ring->data_position, memory_order_release);
    atomic_store_explicit(&memory->consumed, ring->position, memory_order_release);
}

void rp__mapped_receive_datagrams(struct mapped_qp *qp, uint32_t most)
{
    RP__LIST_EACH (node, &qp->datagrams.inbound)
        drain(ring_at(node), most);
}

/* ---- Making and ending rings ----
 *
 * The functions that take a QP, or a ring that has one, need that QP's group locked. */

static struct ud_ring *add_ring(struct mapped_qp *qp, struct mapped_peer *peer,
                                struct rp__list *list, uint32_t *count)
{
    struct ud_ring *ring = *count < RINGS_PER_QP ? calloc(1, sizeof *ring) : NULL;
    if (ring == NULL)
        return NULL;
    ring->qp = qp;
    ring->peer = peer;
    ring->position = ring->consumed = RP__FIRST_POSITION;
    rp__list_append(list, &ring->end.node);
    rp__list_append(&peer->ud_rings, &ring->peer_node);
    ++*count;
    return ring;
}

static void unlist(struct ud_ring *ring)
{
    rp__list_remove(&ring->end.node);
    rp__list_remove(&ring->peer_node);
    free(ring);
}

static void free_outbound(struct ud_ring *ring)
{
    mapped_mapping_find(ring->peer, ring->offer.segment)->users--;
    ring->qp->datagrams.outbound_count--;
    unlist(ring);
}

/* `released` says that the peer will not write to it again. */
static void free_inbound(struct ud_ring *ring, bool released)
{
    if (ring->qp != NULL) {
        drain(ring, MAPPED_RING_SLOTS);
        ring->qp->datagrams.inbound_count--;
    }
    (released ? rp__mapped_free : rp__mapped_abandon)(mapped_device_of(ring->peer->soft.device),
                                                      ring->block);
    unlist(ring);
}

static struct ud_ring *find(const struct rp__list *list, const struct mapped_peer *peer,
                            const struct mapped_ring_message *message)
{
    RP__LIST_EACH (node, list) {
        struct ud_ring *ring = ring_at(node);
        if (ring->peer == peer && ring->offer.from_qp == message->from_qp &&
            ring->offer.to_qp == message->to_qp &&
            (message->id == 0 || ring->offer.id == message->id))
            return ring;
    }
    return NULL;
}

/* A request that cannot be met gets no answer, and the datagrams stay on the socket. */
static void on_request(struct mapped_qp *qp, struct mapped_peer *peer,
                       const struct mapped_ring_message *request)
{
    struct mapped_device *device = mapped_device_of(qp->soft.device);
    struct ud_ring *ring = add_ring(qp, peer, &qp->datagrams.inbound, &qp->datagrams.inbound_count);
    if (ring == NULL)
        return;
    if (rp__mapped_alloc(device, MAPPED_RING_BYTES, &ring->block) != RP_OK ||
        rp__mapped_share(peer, ring->block.segment) != RP_OK) {
        free_inbound(ring, true);
        return;
    }
    ring->offer = (struct mapped_ring_message){.offset = ring->block.offset,
                                               .segment = ring->block.segment->id,
                                               .id = peer->ud_rings_offered++ << 1 | 1,
                                               .from_qp = request->from_qp,
                                               .to_qp = request->to_qp};
    ring->end.memory = (struct mapped_ring *)(void *)mapped_block_data(ring->block);
    ring->end.memory->consumed = RP__FIRST_POSITION;
    ring->end.memory->group = soft_group_of(&qp->soft.member)->index;
    tell(ring, MAPPED_UD_OFFER);
}

static void on_sender_news(struct mapped_qp *qp, struct mapped_peer *peer, uint32_t type,
                           const struct mapped_ring_message *message)
{
    struct ud_ring *ring = find(&qp->datagrams.inbound, peer, message);
    if (ring == NULL) {
        if (type == MAPPED_UD_REQUEST && peer->takes_ud_rings)
            on_request(qp, peer, message);
    } else if (type == MAPPED_UD_START) {
        ring->running = true;
        rp__soft_progress_qp(&qp->soft);
    } else if (type == MAPPED_UD_FULL) {
        drain(ring, MAPPED_RING_SLOTS);
        ring->running = false;
        tell(ring, MAPPED_UD_OFFER);
    } else if (type == MAPPED_UD_CLOSE) {
        free_inbound(ring, true);
    }
}

/* Null if the offer is of no use. */
static struct ud_ring *accept_offer(struct mapped_qp *qp, struct mapped_peer *peer,
                                    const struct mapped_ring_message *offer)
{
    struct mapped_mapping *mapping = mapped_mapping_find(peer, offer->segment);
    if (!peer->takes_ud_rings || mapping == NULL || offer->offset % MAPPED_RING_BYTES != 0 ||
        !rp__range_within(offer->offset, MAPPED_RING_BYTES, mapping->range.size))
        return NULL;
    struct ud_ring *ring =
        add_ring(qp, peer, &qp->datagrams.outbound, &qp->datagrams.outbound_count);
    if (ring == NULL)
        return NULL;
    mapping->users++;
    ring->offer = *offer;
    ring->end.memory = (struct mapped_ring *)(void *)(mapping->range.base + offer->offset);
    return ring;
}

/* False if this side does not, or no longer, use the ring. */
static bool on_receiver_news(struct mapped_qp *qp, struct mapped_peer *peer, uint32_t type,
                             const struct mapped_ring_message *message)
{
    struct ud_ring *ring = find(&qp->datagrams.outbound, peer, message);
    if (type == MAPPED_UD_WITHDRAW) {
        if (ring != NULL)
            free_outbound(ring);
        return false;
    }
    ring = ring != NULL ? ring : accept_offer(qp, peer, message);
    if (ring == NULL)
        return false;
    ring->running = true;
    tell(ring, MAPPED_UD_START);
    return true;
}

rp_status rp__mapped_on_ud_message(struct mapped_peer *peer,
                                   const struct rp__wire_message *wire_message)
{
    const uint32_t type = wire_message->type;
    struct mapped_ring_message message;
    if (!soft_decode(wire_message, &message, sizeof message))
        return rp__soft_malformed(wire_message);
    const bool from_receiver = type == MAPPED_UD_OFFER || type == MAPPED_UD_WITHDRAW;
    struct soft_qp *soft =
        soft_qp_find(peer->soft.device, from_receiver ? message.from_qp : message.to_qp);
    bool used = false;
    if (soft != NULL && soft->base.attr.type == RP_QP_UD) {
        const struct soft_hold held = soft_visit(soft->member.group);
        if (from_receiver)
            used = on_receiver_news(mapped_qp_of(soft), peer, type, &message);
        else
            on_sender_news(mapped_qp_of(soft), peer, type, &message);
        soft_unlock(held);
    }
    if (from_receiver && !used)
        rp__soft_peer_send(&peer->soft, MAPPED_UD_CLOSE, &message, sizeof message, -1);
    struct ud_ring *withdrawn =
        type == MAPPED_UD_CLOSE ? find(&peer->withdrawn_ud_rings, peer, &message) : NULL;
    if (withdrawn != NULL)
        free_inbound(withdrawn, true);
    return RP_OK;
}

void rp__mapped_ud_close(struct mapped_qp *qp)
{
    const struct soft_hold held = soft_visit(qp->soft.member.group);
    RP__LIST_EACH (node, &qp->datagrams.outbound) {
        tell(ring_at(node), MAPPED_UD_CLOSE);
        free_outbound(ring_at(node));
    }
    RP__LIST_EACH (node, &qp->datagrams.inbound) {
        struct ud_ring *ring = ring_at(node);
        tell(ring, MAPPED_UD_WITHDRAW);
        ring->qp = NULL;
        rp__list_remove(node);
        rp__list_append(&ring->peer->withdrawn_ud_rings, node);
    }
    qp->datagrams.inbound_count = 0;
    soft_unlock(held);
}

void rp__mapped_ud_lose_peer(struct mapped_peer *peer, bool hung_up)
{
    RP__LIST_EACH (node, &peer->withdrawn_ud_rings)
        free_inbound(ring_at(node), hung_up);
    RP__LIST_EACH (node, &peer->ud_rings) {
        struct ud_ring *ring = RP__CONTAINER(node, struct ud_ring, peer_node);
        const struct soft_hold held = soft_visit(ring->qp->soft.member.group);
        if (ring->block.segment != NULL)
            free_inbound(ring, hung_up);
        else
            free_outbound(ring);
        soft_unlock(held);
    }
}
