#include "soft/mapped/receive.h"

#include "soft/mapped/doorbell.h"
#include "soft/mapped/remote.h"
#include "soft/mapped/send.h"
#include "soft/mapped/ud.h"

/* Completions that are ready do not wait behind more copying than this. */
#define BATCH_BYTES (64U << 10)
#define BATCH_TO_CQ 16U
#define WRITES_PER_ACK 32U
/* A CQ that is never short of completions still does its group's work once in this many polls. */
#define POLLS_PER_PROGRESS 16U

RP__INLINE void copy_body(const struct mapped_slot *slots, uint32_t position, uint8_t *body,
                          uint32_t length)
{
    const uint32_t first_body = mapped_first_body(position);
    mapped_copy_small(body, mapped_slot_at(slots, position)->first.body,
                      RP__MIN(length, first_body));
    for (uint32_t at = first_body; at < length; at += MAPPED_SLOT_OVERFLOW) {
        position = mapped_next_slot(position);
        const uint8_t *overflow = mapped_slot_at(slots, position)->overflow;
        if (length - at >= MAPPED_SLOT_OVERFLOW)
            memcpy(body + at, overflow, MAPPED_SLOT_OVERFLOW);
        else
            mapped_copy_small(body + at, overflow, length - at);
    }
    /* The peer can still write the slots, so the compiler must not read them again. */
    atomic_signal_fence(memory_order_seq_cst);
}

/* Acknowledges the messages before `position`. The caller then notifies the peer. */
RP__INLINE void consume(struct mapped_qp *qp, uint32_t position)
{
    qp->in.position = position;
    atomic_store_explicit(&qp->ring->consumed, position, memory_order_release);
    qp->out.expects_reply = true;
}

/* ---- Relays ----
 *
 * This process can lose the right to read its peer while a rendezvous is in the ring: it may drop
 * privileges, say, or install a seccomp filter. The sender's service thread then copies each SGE to
 * shared memory, a piece at a time, and sends later messages through the bounce buffer. */

/* An empty SGE only frees the last piece. */
static void ask_for_relay(struct mapped_qp *qp, rp_sge piece)
{
    const struct mapped_relay_message message = {.sge = piece, .to_qp = qp->soft.peer.qp_num};
    qp->in.relay_state = piece.length != 0 ? MAPPED_RELAY_ASKED : MAPPED_RELAY_IDLE;
    rp__soft_peer_send(&qp->peer->soft, MAPPED_RELAY_REQUEST, &message, sizeof message, -1);
}

/* A peer that rewrites a waiting message must not move us past the end of its SGE. */
static rp_sge next_piece(struct mapped_receiver *in, const rp_sge *sge, uint32_t most)
{
    in->bytes_fetched = RP__MIN(in->bytes_fetched, sge->length);
    return (rp_sge){sge->addr + in->bytes_fetched, RP__MIN(sge->length - in->bytes_fetched, most),
                    sge->lkey};
}

static enum mapped_lookup fetch_relayed(struct mapped_qp *qp, const rp_sge *sge,
                                        struct rp__iov *target)
{
    struct mapped_receiver *in = &qp->in;
    const rp_sge piece = next_piece(in, sge, MAPPED_RELAY_MAX);
    if (in->relay_state == MAPPED_RELAY_IDLE)
        ask_for_relay(qp, piece);
    if (in->relay_state == MAPPED_RELAY_ASKED)
        return MAPPED_PENDING;
    const struct mapped_mapping *mapping = mapped_mapping_find(qp->peer, in->relay_segment);
    const bool copied =
        mapping != NULL && mapped_mapping_holds(mapping, in->relay_offset, piece.length) &&
        rp__mapped_copy(qp, (struct mapped_place){&mapping->range, in->relay_offset, mapping->id},
                        target, piece.length, MAPPED_FROM_PEER) == RP_OK;
    in->bytes_fetched += piece.length;
    ask_for_relay(qp, copied ? next_piece(in, sge, MAPPED_RELAY_MAX) : (rp_sge){0});
    if (in->relay_state == MAPPED_RELAY_ASKED)
        return MAPPED_PENDING;
    return copied ? MAPPED_FOUND : MAPPED_UNREACHABLE;
}

static void relay(struct mapped_qp *qp, struct mapped_peer *peer, const rp_sge *sge)
{
    struct mapped_device *device = mapped_device_of(qp->soft.device);
    qp->peer->reaches_our_process = false;
    rp__mapped_free(device, qp->relayed);
    qp->relayed.segment = NULL;
    if (sge->length == 0)
        return;
    struct mapped_relay_message answer = {.to_qp = qp->soft.peer.qp_num};
    struct rp__iov source;
    if (sge->length <= MAPPED_RELAY_MAX &&
        rp__iov_check(&source, &device->soft.regions, qp->soft.pd, sge, 1, 0) &&
        rp__mapped_alloc(device, sge->length, &qp->relayed) == RP_OK &&
        rp__mapped_share(peer, qp->relayed.segment) == RP_OK) {
        rp__iov_gather(&source, mapped_block_data(qp->relayed), sge->length);
        answer.segment = qp->relayed.segment->id;
        answer.offset = qp->relayed.offset;
    }
    rp__soft_peer_send(&peer->soft, MAPPED_RELAY, &answer, sizeof answer, -1);
}

rp_status rp__mapped_on_relay_message(struct mapped_peer *peer,
                                      const struct rp__wire_message *wire_message)
{
    struct mapped_relay_message message;
    if (!soft_decode(wire_message, &message, sizeof message))
        return rp__soft_malformed(wire_message);
    struct mapped_qp *qp = mapped_qp_of(soft_qp_find(peer->soft.device, message.to_qp));
    if (qp == NULL || qp->peer == NULL || !soft_gid_equal(&peer->soft.gid, &qp->soft.peer.gid))
        return RP_OK;
    const struct soft_hold held = soft_visit(qp->soft.member.group);
    if (wire_message->type == MAPPED_RELAY_REQUEST) {
        relay(qp, peer, &message.sge);
    } else if (qp->in.relay_state == MAPPED_RELAY_ASKED) {
        qp->in.relay_state = MAPPED_RELAY_ANSWERED;
        qp->in.relay_segment = message.segment;
        qp->in.relay_offset = message.offset;
        rp__soft_progress_qp(&qp->soft);
    }
    soft_unlock(held);
    return RP_OK;
}

/* ---- The general path ---- */

/* A private copy of one message. */
struct message {
    struct mapped_header header;
    enum mapped_protocol protocol;
    struct mapped_body body;
};

/* False if it is malformed. */
static bool read_message(const struct mapped_qp *qp, struct mapped_header header,
                         struct message *message)
{
    struct mapped_body *body = &message->body;
    message->header = header;
    message->protocol = (enum mapped_protocol)(header.form & MAPPED_FORM_PROTOCOL);
    if (header.opcode <= RP_OP_SEND_IMM && message->protocol == MAPPED_INLINE) {
        body->remote_addr = 0;
        body->rkey = 0;
        body->length = header.body_length;
        if (body->length <= sizeof body->data)
            copy_body(qp->slots, qp->in.position, body->data, body->length);
        return body->length <= sizeof body->data;
    }
    if (header.opcode >= RP__OPCODE_COUNT || header.body_length < MAPPED_BODY_PREFIX ||
        header.body_length > sizeof *body)
        return false;
    copy_body(qp->slots, qp->in.position, (uint8_t *)body, header.body_length);
    const uint32_t rest = header.body_length - (uint32_t)MAPPED_BODY_PREFIX;
    const struct mapped_fragment *fragment = &body->fragment;
    if (message->protocol == MAPPED_BOUNCE)
        return rest == sizeof *fragment &&
               rp__range_within(fragment->offset, fragment->length, body->length) &&
               rp__range_within(fragment->bounce_at, fragment->length, MAPPED_BOUNCE_BYTES) &&
               (!rp__opcode_is_atomic(header.opcode) ||
                (fragment->length == sizeof(uint64_t) && body->length == sizeof(uint64_t)));
    if (rp__opcode_fetches(header.opcode))
        return false;
    if (message->protocol == MAPPED_INLINE)
        return rest == body->length;
    return message->protocol == MAPPED_RENDEZVOUS && rest % sizeof(rp_sge) == 0 &&
           rest <= sizeof body->sges &&
           rp__sge_bytes(body->sges, rest / sizeof(rp_sge)) == body->length;
}

/* After a copy from the peer's process has met an unmapped page, tells whose page it was. */
static bool source_is_readable(struct mapped_qp *qp, uint64_t address, uint32_t length)
{
    const struct rp__link_process *process = mapped_device_of(qp->soft.device)->process;
    const uint64_t page = (uint64_t)getpagesize();
    uint8_t byte;
    for (uint64_t at = address; at - address < length; at = (at | (page - 1)) + 1)
        if (process->read(qp->peer->soft.socket, at, &byte, 1) != RP_OK)
            return false;
    return true;
}

static enum mapped_lookup continue_later(struct mapped_qp *qp)
{
    rp__soft_continue_later(&qp->soft);
    return MAPPED_PENDING;
}

/* Does the next step of an SGE. `target` is where the SGE begins. */
static enum mapped_lookup fetch_sge(struct mapped_qp *qp, const rp_sge *sge, struct rp__iov *target)
{
    struct mapped_receiver *in = &qp->in;
    if (in->copied >= MAPPED_STEP_BYTES)
        return continue_later(qp);
    const rp_sge piece = next_piece(in, sge, MAPPED_STEP_BYTES);
    struct mapped_place place;
    enum mapped_lookup result = rp__mapped_enter(qp, piece, 0, &place);
    rp__iov_skip(target, in->bytes_fetched);
    const struct rp__iov start = *target;
    /* The sender would share the copying, through the bounce buffer, if it knew that this side
     * polls. An idle scan tells it so. */
    struct soft_group *group = soft_group_of(&qp->soft.member);
    if (result == MAPPED_FOUND && place.range == NULL)
        group->next_idle_scan = soft_poll_count(group) + 1;
    const rp_status status =
        result == MAPPED_FOUND ? rp__mapped_copy(qp, place, target, piece.length, MAPPED_FROM_PEER)
                               : RP_OK;
    if (status != RP_OK) {
        const bool freed = status == RP_ERR_BAD_MEMORY && place.range == NULL &&
                           !source_is_readable(qp, place.offset, piece.length);
        result = freed ? MAPPED_DENIED : MAPPED_UNREACHABLE;
    }
    if (result == MAPPED_FOUND) {
        in->bytes_fetched += piece.length;
        in->copied += piece.length;
    } else if (result == MAPPED_UNREACHABLE && !qp->peer->we_reach_process) {
        *target = start;
        result = fetch_relayed(qp, sge, target);
    }
    if (result != MAPPED_FOUND)
        return result;
    if (!mapped_still_valid(qp, sge->lkey))
        return MAPPED_DENIED;
    return in->bytes_fetched == sge->length ? MAPPED_FOUND : continue_later(qp);
}

/* False if the message has to wait, or can never be had. */
static bool fetch_rendezvous(struct mapped_qp *qp, const struct message *message,
                             struct rp__iov *target)
{
    const uint32_t count =
        (uint32_t)((message->header.body_length - MAPPED_BODY_PREFIX) / sizeof(rp_sge));
    /* A peer that rewrites a waiting message must not move us past the end of its SGEs. */
    uint32_t *fetched = &qp->in.sges_fetched;
    *fetched = RP__MIN(*fetched, count);
    const struct rp__iov_span screened =
        target->screened_key != 0 ? target->spans[0] : (struct rp__iov_span){0};
    rp__iov_skip(target, rp__sge_bytes(message->body.sges, *fetched));
    for (; *fetched < count; ++*fetched, qp->in.bytes_fetched = 0) {
        const rp_sge *sge = &message->body.sges[*fetched];
        const enum mapped_lookup result =
            sge->length == 0 ? MAPPED_FOUND : fetch_sge(qp, sge, target);
        if (result == MAPPED_FOUND)
            continue;
        if (result == MAPPED_UNREACHABLE &&
            rp__soft_is_gone(&qp->soft, target->screened_key, screened))
            return rp__soft_refuse_gone(&qp->soft, message->header.opcode);
        if (result != MAPPED_PENDING) {
            /* The sender took its buffer back, or died. That fails its request and not this QP,
             * which on an adapter would simply hear no more. */
            qp->soft.rx.nak = result == MAPPED_DENIED ? RP_WC_LOC_PROT_ERR : RP_WC_REM_OP_ERR;
            qp->in.disabled = true;
            qp->soft.device->transport->publish(&qp->soft);
        }
        return false;
    }
    *fetched = 0;
    return true;
}

static bool ends_request(const struct message *message)
{
    const struct mapped_fragment *fragment = &message->body.fragment;
    return message->protocol != MAPPED_BOUNCE ||
           fragment->offset + fragment->length == message->body.length;
}

/* Moves one fragment of a request or of its response. False if the request has been refused. */
static bool move_fragment(struct mapped_qp *qp, const struct message *message,
                          struct rp__iov *target)
{
    const struct mapped_fragment *fragment = &message->body.fragment;
    const rp_opcode opcode = message->header.opcode;
    uint8_t *bounce = (uint8_t *)qp->ring + MAPPED_BOUNCE_OFFSET + fragment->bounce_at;
    rp__iov_skip(target, fragment->offset);
    if (rp__opcode_is_atomic(opcode)) {
        rp__dma_begin();
        const uint64_t old =
            soft_apply_atomic(target->spans[0].data, opcode, fragment->operand, fragment->compare);
        rp__dma_end();
        memcpy(bounce, &old, sizeof old);
        return true;
    }
    if (opcode == RP_OP_READ)
        return soft_load(&qp->soft, target, bounce, fragment->length);
    qp->in.mid_message = !ends_request(message);
    return soft_store(&qp->soft, target, bounce, fragment->length);
}

/* Whether a message that was not carried out may leave the ring, because a UC QP drops it. Some
 * steps of a rendezvous may be done, and the next message must not resume from there, or be given
 * the answer to this one's relay. */
static bool drops_message(struct mapped_qp *qp)
{
    struct mapped_receiver *in = &qp->in;
    if (!qp->soft.rx.dropping || in->relay_state == MAPPED_RELAY_ASKED)
        return false;
    if (in->relay_state == MAPPED_RELAY_ANSWERED)
        ask_for_relay(qp, (rp_sge){0});
    in->sges_fetched = 0;
    in->bytes_fetched = 0;
    return true;
}

/* False if the message stays in the ring, because it has to wait or has been refused. */
static bool execute(struct mapped_qp *qp, struct mapped_header header)
{
    struct soft_qp *soft = &qp->soft;
    struct message message;
    if (!read_message(qp, header, &message)) {
        RP_LOG(RP_LOG_WARN, "QP %#x: the peer's ring holds a malformed message",
               soft->base.local.qp_num);
        rp__soft_refuse_invalid(soft);
        return false;
    }
    /* An adapter keeps no message that it could not take, so one whose sender has given up on it
     * meanwhile must not be delivered. */
    if (qp->in.was_stalled && atomic_load(&qp->remote->state) == MAPPED_CLOSED)
        return false;
    const struct soft_request request = {
        .opcode = header.opcode,
        .length = message.body.length,
        .imm = header.imm,
        .solicited = (header.form & MAPPED_FORM_SOLICITED) != 0,
        .continues = message.protocol == MAPPED_BOUNCE && message.body.fragment.offset != 0,
        .rkey = message.body.rkey,
        .remote_addr = message.body.remote_addr,
    };
    struct rp__iov target;
    const bool was_rnr = soft->rx.rnr;
    const bool establishes = !soft->rx.established && soft_qp_state(soft) == RP_QP_RTR;
    const bool admitted = rp__soft_admit(soft, &request, &target);
    /* A QP that is only a target may stay in RTR for good, so its peer gets direct access now. */
    if (establishes)
        soft->device->transport->publish(soft);
    qp->in.was_stalled = soft->rx.rnr;
    if (soft->rx.rnr != was_rnr)
        atomic_store_explicit(&qp->ring->rnr, soft->rx.rnr, memory_order_release);
    if (!admitted)
        return drops_message(qp);

    const bool moved = message.protocol == MAPPED_INLINE
                           ? soft_store(soft, &target, message.body.data, request.length)
                       : message.protocol == MAPPED_BOUNCE
                           ? move_fragment(qp, &message, &target)
                           : fetch_rendezvous(qp, &message, &target);
    if (!moved)
        return drops_message(qp);
    const bool whole = ends_request(&message);
    if (whole && request.opcode >= RP_OP_WRITE && request.opcode <= RP_OP_FETCH_ADD)
        soft_count_served(soft, request.opcode, request.length);
    if (whole && soft_needs_receive(request.opcode))
        rp__soft_complete_request(soft, &request);
    return true;
}

static bool take_one(struct mapped_qp *qp)
{
    const struct mapped_slot *slot = mapped_slot_at(qp->slots, qp->in.position);
    const struct mapped_header header =
        mapped_header_unpack(atomic_load_explicit(&slot->first.header, memory_order_relaxed));
    /* Take the acknowledgement first. The message may fail this QP, and requests that the peer has
     * already carried out must not be flushed. */
    mapped_take_ack(qp, atomic_load_explicit(&slot->ack, memory_order_relaxed));
    if (soft_qp_state(&qp->soft) == RP_QP_ERROR)
        return false;
    const bool taken = execute(qp, header);
    qp->fast_receive = taken && !qp->soft.rx.has_claim;
    if (!taken)
        return false;
    consume(qp, mapped_message_end(qp->in.position, header));
    mapped_notify(qp, MAPPED_NEWS_ACK);
    return true;
}

/* ---- The fast path ----
 *
 * It takes sends with one buffer on each side, and writes their completions straight to an array.
 * It only ever succeeds, and leaves any other message in the ring. The QP has `fast_receive`. */

/* What a run of messages came to. */
struct batch {
    uint32_t count;
    uint32_t position; /* after the last */
    uint32_t ack;      /* that rode on the last */
    uint64_t bytes;
};

RP__INLINE bool is_send_in_slot(uint64_t word, uint32_t position)
{
    const uint64_t free_bits = mapped_header_pack(
        (struct mapped_header){.imm = UINT32_MAX,
                               .opcode = RP_OP_SEND_IMM,
                               .form = MAPPED_FORM_SOLICITED | MAPPED_FORM_HALF});
    const uint64_t length = (word & ~free_bits) >> 32;
    return RP__LIKELY(length <= MAPPED_HALF_SLOT_BODY) || length <= mapped_first_body(position);
}

/* A send in fragments is left to the general path, unless the first is all of it. */
static uint32_t copy_only_fragment(const struct mapped_qp *qp, uint32_t position, uint8_t *buffer,
                                   uint32_t room)
{
    struct mapped_body body;
    copy_body(qp->slots, position, (uint8_t *)&body, MAPPED_BODY_PREFIX + sizeof body.fragment);
    if (body.fragment.offset != 0 || body.fragment.length != body.length || body.length > room ||
        !rp__range_within(body.fragment.bounce_at, body.length, MAPPED_BOUNCE_BYTES))
        return 0;
    memcpy(buffer, (uint8_t *)qp->ring + MAPPED_BOUNCE_OFFSET + body.fragment.bounce_at,
           body.length);
    return body.length;
}

/* Copies a send that is inline, one fragment or one mapped SGE. Returns its length, or 0 to leave
 * it. */
static RP__NOINLINE uint32_t copy_long_send(struct mapped_qp *qp, uint32_t position, uint64_t word,
                                            uint8_t *buffer, uint32_t room)
{
    const struct mapped_header header = mapped_header_unpack(word);
    const uint32_t protocol = header.form & MAPPED_FORM_PROTOCOL;
    if (header.opcode > RP_OP_SEND_IMM)
        return 0;
    if (protocol == MAPPED_INLINE && header.body_length <= RP__MIN(room, MAPPED_MAX_INLINE)) {
        copy_body(qp->slots, position, buffer, header.body_length);
        return header.body_length;
    }
    if (protocol == MAPPED_BOUNCE &&
        header.body_length == MAPPED_BODY_PREFIX + sizeof(struct mapped_fragment))
        return copy_only_fragment(qp, position, buffer, room);
    if (protocol != MAPPED_RENDEZVOUS ||
        header.body_length != MAPPED_BODY_PREFIX + sizeof(rp_sge) || position % 2 != 0 ||
        !mapped_memory_of(qp)->coherent)
        return 0;
    rp_sge source;
    memcpy(&source, mapped_slot_at(qp->slots, position)->first.body + MAPPED_BODY_PREFIX,
           sizeof source);
    atomic_signal_fence(memory_order_seq_cst);
    struct mapped_place place;
    if (source.length > RP__MIN(room, MAPPED_STEP_BYTES) ||
        mapped_look_up(qp, source, 0, &place) != MAPPED_FOUND || place.range == NULL)
        return 0;
    qp->in.copied += source.length;
    memcpy(buffer, place.range->base + place.offset, source.length);
    return mapped_still_valid(qp, source.lkey) ? source.length : 0;
}

/* `in_slot_only` is a constant; with it, this calls nothing. The receive that would raise an SRQ's
 * limit event is left to the general path. */
RP__INLINE struct batch take_sends(struct mapped_qp *qp, rp_wc *restrict wcs, uint32_t max,
                                   bool in_slot_only)
{
    const struct rp__rq *queue = qp->soft.rx.queue;
    struct batch batch = {.position = qp->in.position};
    const struct rp__rqe *rqe = rp__rq_entry(queue, queue->head);
    if (RP__UNLIKELY(rp__rq_count(queue) <= queue->limit) || RP__UNLIKELY(rqe->sge_count != 1))
        return batch;
    /* A region cannot go while the group's lock is held, so one lookup serves the whole run. */
    const uint32_t lkey = rqe->sges[0].lkey;
    const struct rp__region *region =
        rp__region_find(&qp->soft.device->regions, queue->pd, lkey, RP_ACCESS_LOCAL_WRITE);
    if (RP__UNLIKELY(region == NULL))
        return batch;
    const uint32_t before_wrap = queue->mask + 1 - (queue->head & queue->mask);
    const uint32_t usable = RP__MIN(rp__rq_count(queue) - queue->limit, before_wrap);
    const rp_wc *const end = wcs + (max == 1 ? 1 : RP__MIN(max, usable));
    const struct mapped_slot *slot = mapped_slot_at(qp->slots, batch.position);
    for (rp_wc *wc = wcs;;) {
        const uint64_t word = atomic_load_explicit(&slot->first.header, memory_order_relaxed);
        const struct mapped_header header = mapped_header_unpack(word);
        const rp_sge *sge = &rqe->sges[0];
        if (RP__UNLIKELY(!rp__region_covers(region, sge)))
            break;
        uint8_t *buffer = rp__region_data(region, sge->addr);
        uint32_t length = header.body_length;
        bool enough = false;
        if (RP__LIKELY(is_send_in_slot(word, batch.position) && length <= sge->length)) {
            mapped_copy_small(buffer, slot->first.body, length);
            if (batch.position++ % 2 == 0 && (header.form & MAPPED_FORM_HALF) == 0) {
                batch.position++;
                /* Keeps this a branch, so that the next slot's load need not wait for this one's.
                 */
                atomic_signal_fence(memory_order_seq_cst);
            }
        } else {
            length =
                in_slot_only ? 0 : copy_long_send(qp, batch.position, word, buffer, sge->length);
            if (length == 0)
                break;
            batch.position = mapped_message_end(batch.position, header);
            enough = batch.bytes + length >= BATCH_BYTES;
        }
        soft_write_receive_wc(wc, &qp->soft, rqe->id, header.opcode & RP_OP_SEND_IMM, length,
                              header.imm);
        batch.ack = atomic_load_explicit(&slot->ack, memory_order_relaxed);
        batch.bytes += length;
        batch.count++;
        rqe = (const struct rp__rqe *)((uintptr_t)rqe + queue->stride);
        slot = mapped_slot_at(qp->slots, batch.position);
        if (++wc == end || enough || !mapped_slot_is_ready(slot, batch.position) ||
            RP__UNLIKELY(rqe->sge_count != 1) || RP__UNLIKELY(rqe->sges[0].lkey != lkey))
            break;
    }
    return batch;
}

RP__INLINE void commit(struct mapped_qp *qp, struct batch batch)
{
    rp__count(&qp->soft.base.counters.received.requests, batch.count);
    rp__count(&qp->soft.base.counters.received.bytes, batch.bytes);
    qp->soft.rx.queue->head += batch.count;
    consume(qp, batch.position);
}

/* A message has arrived, and `max` is not 0. Returns how many completions it wrote. */
static RP__NOINLINE uint32_t deliver(struct mapped_qp *qp, rp_wc *restrict wcs, uint32_t max)
{
    const struct batch batch = take_sends(qp, wcs, max, false);
    if (batch.count == 0)
        return 0;
    qp->in.more_slots = batch.count == 1 && !qp->in.one_way
                            ? (uint8_t)((batch.position - qp->in.position - 1) / 2)
                            : 0;
    commit(qp, batch);
    mapped_notify(qp, MAPPED_NEWS_ACK);
    mapped_take_ack(qp, batch.ack);
    return batch.count;
}

/* For a CQ that nobody is polling at this moment. */
static bool deliver_to_cq(struct mapped_qp *qp)
{
    struct rp__swcq *cq = (struct rp__swcq *)qp->soft.base.attr.recv_cq;
    struct rp__rq *queue = qp->soft.rx.queue;
    if (!qp->fast_receive || cq->flags != 0 || qp->in.copied >= MAPPED_STEP_BYTES)
        return false;
    rp_wc wcs[BATCH_TO_CQ];
    uint32_t head = queue->head;
    rp__dma_begin();
    const uint32_t count = deliver(qp, wcs, BATCH_TO_CQ);
    rp__dma_end();
    for (uint32_t i = 0; i < count; i++)
        rp__swcq_push(cq, &wcs[i], false, &queue->released, ++head);
    return count != 0;
}

/* Chooses between the two fast paths for a message that has arrived. Each checks it again. */
RP__INLINE bool next_is_write(const struct mapped_qp *qp)
{
    const struct mapped_slot *slot = mapped_slot_at(qp->slots, qp->in.position);
    const uint64_t word = atomic_load_explicit(&slot->first.header, memory_order_relaxed);
    return mapped_header_unpack(word).opcode == RP_OP_WRITE;
}

/* The fast path for writes that fit one slot. A message has arrived. False if it is no such write.
 */
static bool take_writes(struct mapped_qp *qp)
{
    struct soft_qp *soft = &qp->soft;
    if (!qp->fast_receive || (soft->tuning.deny_access & RP_ACCESS_REMOTE_WRITE) != 0 ||
        soft->device->base.ops->screen_access != NULL)
        return false;
    uint32_t position = qp->in.position;
    uint32_t ack = 0;
    const struct mapped_slot *slot = mapped_slot_at(qp->slots, position);
    do {
        const struct mapped_header header =
            mapped_header_unpack(atomic_load_explicit(&slot->first.header, memory_order_relaxed));
        if (header.opcode != RP_OP_WRITE || header.form != MAPPED_INLINE ||
            header.body_length <= MAPPED_BODY_PREFIX ||
            header.body_length > mapped_first_body(position))
            break;
        struct mapped_body body;
        memcpy(&body, slot->first.body, MAPPED_BODY_PREFIX);
        atomic_signal_fence(memory_order_seq_cst);
        const rp_sge range = {body.remote_addr, body.length, body.rkey};
        const struct rp__region *region =
            rp__sge_check(&soft->device->regions, soft->pd, &range, RP_ACCESS_REMOTE_WRITE);
        if (region == NULL || body.length != header.body_length - MAPPED_BODY_PREFIX)
            break;
        rp__dma_begin();
        mapped_write_small(rp__region_data(region, range.addr),
                           slot->first.body + MAPPED_BODY_PREFIX, range.length);
        rp__dma_end();
        soft_count_served(soft, RP_OP_WRITE, range.length);
        ack = atomic_load_explicit(&slot->ack, memory_order_relaxed);
        position = mapped_next_slot(position);
        slot = mapped_slot_at(qp->slots, position);
    } while (position - qp->in.position < WRITES_PER_ACK * 2 &&
             mapped_slot_is_ready(slot, position));
    if (position == qp->in.position)
        return false;
    consume(qp, position);
    mapped_notify(qp, MAPPED_NEWS_ACK);
    mapped_take_ack(qp, ack);
    return true;
}

/* Takes at most one ring's worth, and one step of copying, so that no sender keeps this thread for
 * long. A poll also stops at the first completions. If it ran ahead of the application, the data
 * would leave the cache before it is read, and every later message would find no receive and take
 * the slow path. */
static void take_messages(struct mapped_qp *qp, bool polling)
{
    const struct rp__swcq *cq = (const struct rp__swcq *)qp->soft.base.attr.recv_cq;
    const uint32_t start = qp->in.position;
    const uint32_t tail = cq->tail;
    qp->in.copied = 0;
    while (qp->in.position - start < MAPPED_RING_LENGTH && mapped_has_message(qp) &&
           !(polling && cq->tail != tail))
        if (!(next_is_write(qp) ? take_writes(qp) : deliver_to_cq(qp)) && !take_one(qp))
            return;
}

void rp__mapped_receive(struct soft_qp *soft)
{
    take_messages(mapped_qp_of(soft), false);
    rp__mapped_receive_datagrams(mapped_qp_of(soft), MAPPED_RING_SLOTS);
}

/* ---- Polling ---- */

/* Whether the QP's completions may go straight to the array of this CQ's poller. */
RP__INLINE bool can_bypass_cq(const struct mapped_qp *qp, const struct rp__swcq *cq)
{
    return qp->fast_receive && qp->soft.base.attr.recv_cq == &cq->base && cq->head == cq->tail &&
           cq->flags == 0;
}

/* A completion that bypasses the CQ has been polled, so its receive's slot is free. */
RP__INLINE void release_bypassed(struct mapped_qp *qp)
{
    qp->soft.rx.queue->released = qp->soft.rx.queue->head;
}

/* If the QP has sent since its last message arrived, it will probably answer this one too. Taking
 * the reply's cache lines from the peer now overlaps with the work until then. */
RP__INLINE void prefetch_reply(struct mapped_qp *qp)
{
    const uint32_t position = qp->soft.tx.position;
    qp->in.one_way = position == qp->in.sent_at_receive;
    if (qp->in.one_way)
        return;
    rp__prefetch_for_write(mapped_remote_slot(qp, position));
    qp->in.sent_at_receive = position;
    for (uint32_t i = 1; RP__UNLIKELY(i <= qp->in.more_slots); i++)
        rp__prefetch_for_write(mapped_remote_slot(qp, position + 2 * i));
}

/* Does the work of each active QP. While `wcs` has room, `cq`'s receives go straight there. */
RP__INLINE uint32_t walk_active(struct soft_group *group, struct rp__swcq *cq, rp_wc *wcs,
                                uint32_t max)
{
    uint32_t count = 0;
    for (struct rp__list *node = group->active.next; node != &group->active; node = node->next) {
        struct mapped_qp *qp = mapped_active_qp(node);
        if (mapped_has_message(qp)) {
            prefetch_reply(qp);
            const uint32_t delivered =
                max != 0 && can_bypass_cq(qp, cq) ? deliver(qp, wcs + count, max - count) : 0;
            if (delivered != 0)
                release_bypassed(qp);
            else
                take_messages(qp, true);
            count += delivered;
        } else if (RP__UNLIKELY(qp->datagrams.inbound_count != 0)) {
            rp__mapped_receive_datagrams(qp, BATCH_TO_CQ);
        }
        if (mapped_sender_is_due(qp))
            rp__mapped_advance(qp);
        if (count == max && max != 0) {
            /* The next poll starts with the next QP, so that none is starved. */
            if (node->next != &group->active)
                rp__list_rotate_past(&group->active, node);
            break;
        }
    }
    return count;
}

static RP__NOINLINE void poll_thoroughly(struct soft_group *group)
{
    if (!rp__soft_begin_poll(group))
        return;
    rp__mapped_answer_doorbells(group);
    walk_active(group, NULL, NULL, 0);
    rp__mapped_review_active(group);
}

/* The general path of a poll. It and the functions below release the lock. */
static RP__NOINLINE int poll_locked(struct soft_cq *cq, rp_wc *wcs, uint32_t max,
                                    rp__lock_hold hold)
{
    struct soft_group *group = soft_group_of(&cq->member);
    struct rp__swcq *queue = &cq->queue;
    uint32_t count = rp__swcq_has_completions(queue) ? rp__swcq_take(queue, wcs, max) : 0;
    if (count < max || ++cq->polls_without_progress % POLLS_PER_PROGRESS == 0) {
        const bool routine = mapped_poll_is_routine(group);
        soft_count_poll(group);
        if (RP__LIKELY(routine))
            count += walk_active(group, queue, wcs + count, max - count);
        else
            poll_thoroughly(group);
        if (count < max && rp__swcq_has_completions(queue))
            count += rp__swcq_take(queue, wcs + count, max - count);
    }
    const bool broken = rp__swcq_is_broken(queue) && count == 0;
    rp__unlock(&group->lock, hold);
    return RP__UNLIKELY(broken) ? rp__swcq_refuse_poll(queue) : (int)count;
}

static RP__NOINLINE int poll_contended(struct soft_cq *cq, rp_wc *wcs, uint32_t max)
{
    return poll_locked(cq, wcs, max, rp__soft_lock_contended(&cq->member).hold);
}

/* Returns the `count` completions already copied even if the CQ has overrun meanwhile. It stays
 * broken, so the next poll reports the error. */
RP__INLINE int poll_for_more(struct soft_cq *cq, rp_wc *wcs, uint32_t max, rp__lock_hold hold,
                             uint32_t count)
{
    const int more = poll_locked(cq, wcs + count, max - count, hold);
    return (int)count + RP__MAX(more, 0);
}

RP__INLINE int end_poll(struct soft_cq *cq, rp__lock_hold hold, uint32_t count)
{
    soft_count_poll(soft_group_of(&cq->member));
    rp__unlock_biased(hold);
    return (int)count;
}

/* The next three are for an empty CQ whose group has one active QP, with a message. Most of the
 * time from a message to its answer passes here, so the commonest case calls nothing, and only
 * jumps to the other two. */

static RP__NOINLINE int poll_after_one(struct soft_cq *cq, rp_wc *wcs, uint32_t max,
                                       rp__lock_hold hold, struct mapped_qp *qp, uint32_t ack)
{
    mapped_notify(qp, MAPPED_NEWS_ACK);
    mapped_take_ack(qp, ack);
    return poll_for_more(cq, wcs, max, hold, 1);
}

static RP__NOINLINE int poll_long_message(struct soft_cq *cq, rp_wc *wcs, uint32_t max,
                                          rp__lock_hold hold, struct mapped_qp *qp)
{
    if (next_is_write(qp))
        return take_writes(qp) && !soft_has_outstanding(&qp->soft) &&
                       !rp__swcq_has_completions(&cq->queue)
                   ? end_poll(cq, hold, 0)
                   : poll_locked(cq, wcs, max, hold);
    const uint32_t count = deliver(qp, wcs, max);
    if (RP__UNLIKELY(count == 0))
        return poll_locked(cq, wcs, max, hold);
    release_bypassed(qp);
    if (count < max && (rp__swcq_has_completions(&cq->queue) || soft_has_outstanding(&qp->soft)))
        return poll_for_more(cq, wcs, max, hold, count);
    return end_poll(cq, hold, count);
}

static RP__NOINLINE int poll_message(struct soft_cq *cq, rp_wc *wcs, uint32_t max,
                                     rp__lock_hold hold, struct mapped_qp *qp)
{
    if (RP__UNLIKELY(qp->in.more_slots != 0))
        return poll_long_message(cq, wcs, max, hold, qp);
    const struct batch batch = take_sends(qp, wcs, 1, true);
    if (RP__UNLIKELY(batch.count == 0))
        return poll_long_message(cq, wcs, max, hold, qp);
    commit(qp, batch);
    release_bypassed(qp);
    if (RP__UNLIKELY(mapped_peer_may_sleep(qp)) ||
        RP__UNLIKELY(!mapped_take_silent_ack(qp, batch.ack)) || (max > 1 && mapped_has_message(qp)))
        return poll_after_one(cq, wcs, max, hold, qp, batch.ack);
    return end_poll(cq, hold, 1);
}

/* For a CQ with nothing in it. It calls nothing, and only jumps if it finds something. */
static RP__NOINLINE int poll_empty(struct soft_cq *cq, rp_wc *wcs, uint32_t max, rp__lock_hold hold)
{
    struct soft_group *group = soft_group_of(&cq->member);
    if (RP__UNLIKELY(rp__swcq_is_broken(&cq->queue)) ||
        RP__UNLIKELY(!mapped_poll_is_routine(group)))
        return poll_locked(cq, wcs, max, hold);
    for (struct rp__list *node = group->active.next; node != &group->active; node = node->next) {
        struct mapped_qp *qp = mapped_active_qp(node);
        if (mapped_has_message(qp)) {
            prefetch_reply(qp);
            return RP__LIKELY(node->next == node->prev && can_bypass_cq(qp, &cq->queue))
                       ? poll_message(cq, wcs, max, hold, qp)
                       : poll_locked(cq, wcs, max, hold);
        }
        if (mapped_sender_is_due(qp) || RP__UNLIKELY(qp->datagrams.inbound_count != 0))
            return poll_locked(cq, wcs, max, hold);
        /* So that all the cache lines of the next message arrive together. */
        for (uint32_t i = 1; RP__UNLIKELY(i <= qp->in.more_slots); i++)
            __builtin_prefetch(mapped_slot_at(qp->slots, qp->in.position + 2 * i));
    }
    soft_count_poll(group);
    rp__unlock_biased(hold);
    rp__stop_speculating();
    return 0;
}

int rp__mapped_poll(rp_cq *base, rp_wc *wcs, int max)
{
    struct soft_cq *cq = (struct soft_cq *)base;
    rp__lock_hold hold = soft_try_biased(&cq->member);
    if (RP__UNLIKELY(hold == NULL))
        return poll_contended(cq, wcs, (uint32_t)max);
    if (!rp__swcq_has_completions(&cq->queue))
        return poll_empty(cq, wcs, (uint32_t)max, hold);
    if (max != 1 || (cq->polls_without_progress + 1) % POLLS_PER_PROGRESS == 0)
        return poll_locked(cq, wcs, (uint32_t)max, hold);
    cq->polls_without_progress++;
    rp__swcq_take(&cq->queue, wcs, 1);
    rp__unlock_biased(hold);
    return 1;
}
