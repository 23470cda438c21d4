/* Posting to an RC QP. The commonest requests are done from the caller's array; any other is copied
 * into the send queue and started from there, in order. */
#include "core/post.h"
#include "soft/progress.h"
#include "soft/ring.h"

#define QUICK_COPY_MAX 64U
/* With this much in flight the QP is streaming, and it pays to fetch slots for writing early. In a
 * ping-pong that would take from the peer the line that it is about to poll. */
#define STREAMING_SLOTS 16U
#define PREFETCH_SLOTS 8U

/* The one buffer of a request; null if its key does not allow this. */
RP__INLINE uint8_t *local_buffer(const struct soft_qp *qp, const rp_send_wr *wr, uint32_t length,
                                 uint32_t access)
{
    const rp_sge *sge = wr->sges;
    if ((wr->flags & RP_SEND_INLINE) != 0)
        return (uint8_t *)(uintptr_t)sge->addr;
    const struct soft_key *key =
        soft_key_check(qp->device, qp->pd, sge->lkey, sge->addr, length, access);
    return key != NULL ? soft_key_data(key, sge->addr) : NULL;
}

RP__INLINE struct soft_record *add_record(struct soft_qp *qp, const rp_send_wr *wr, uint32_t length)
{
    struct soft_send_queue *sq = &qp->sq;
    struct soft_record *record = &sq->records[sq->tail++ & sq->mask];
    record->id = wr->id;
    record->length = length;
    record->opcode = (uint8_t)wr->opcode;
    record->signaled = ((wr->flags | qp->signal_all) & RP_SEND_SIGNALED) != 0;
    if (record->signaled)
        sq->signaled_tail = sq->tail;
    return record;
}

RP__INLINE bool send_quickly(struct soft_qp *qp, const rp_send_wr *wr, uint32_t length)
{
    const uint32_t room = soft_ring_room(qp);
    if (length > SOFT_SLOT_BODY || room == 0)
        return false;
    struct soft_slot *slot = soft_ring_slot(qp, 0);
    if (length != 0) {
        const uint8_t *data = local_buffer(qp, wr, length, 0);
        if (RP__UNLIKELY(data == NULL))
            return false;
        soft_copy_small(slot->first.body, data, length);
    }
    soft_slot_label(qp, slot, soft_header_of(wr, SOFT_INLINE, length));
    soft_slot_publish(qp, slot, 1);
    if (room > PREFETCH_SLOTS && room < SOFT_RING_SLOTS - STREAMING_SLOTS)
        soft_prefetch_for_write(soft_ring_slot(qp, PREFETCH_SLOTS - 1));
    add_record(qp, wr, length)->ring_end = qp->tx.position;
    qp->sq.sent = qp->sq.tail;
    return true;
}

RP__INLINE bool operate_mapped(struct soft_qp *qp, const rp_send_wr *wr, uint32_t length,
                               uint8_t *local)
{
    struct soft_remote remote;
    if (soft_reach(qp, wr->rkey, wr->remote_addr, length, soft_right_needed(wr->opcode), &remote) !=
            SOFT_REACHED ||
        remote.window == NULL)
        return false;
    uint8_t *target = remote.window->base + remote.offset;
    if (wr->opcode == RP_OP_WRITE) {
        soft_copy_small(target, local, length);
        return true;
    }
    if (wr->opcode == RP_OP_READ) {
        soft_copy_small(local, target, length);
        return soft_still_lent(qp, wr->rkey);
    }
    if (remote.offset % sizeof(uint64_t) != 0)
        return false;
    const uint64_t old = soft_apply_atomic(target, wr->opcode, wr->operand, wr->compare);
    memcpy(local, &old, sizeof old);
    return true;
}

RP__INLINE bool operate_quickly(struct soft_qp *qp, const rp_send_wr *wr, uint32_t length)
{
    if (length - 1 >= QUICK_COPY_MAX || wr->opcode == RP_OP_WRITE_IMM || soft_has_outstanding(qp))
        return false;
    uint8_t *local =
        local_buffer(qp, wr, length, rp__opcode_fetches(wr->opcode) ? RP_ACCESS_LOCAL_WRITE : 0);
    if (RP__UNLIKELY(local == NULL))
        return false;
    const bool done = operate_mapped(qp, wr, length, local);
    soft_leave(qp);
    if (RP__UNLIKELY(!done))
        return false;
    qp->sq.completed = qp->sq.sent = ++qp->sq.tail;
    if (((wr->flags | qp->signal_all) & RP_SEND_SIGNALED) != 0)
        soft_complete_send(qp, wr->id, wr->opcode, length, RP_WC_SUCCESS);
    return true;
}

RP__INLINE bool post_quickly(struct soft_qp *qp, const rp_send_wr *wr, uint32_t length)
{
    if (!qp->quick || qp->sq.sent != qp->sq.tail || wr->sge_count > 1 ||
        (wr->flags & RP_SEND_FENCE) != 0)
        return false;
    return wr->opcode <= RP_OP_SEND_IMM ? send_quickly(qp, wr, length)
                                        : operate_quickly(qp, wr, length);
}

static RP__NOINLINE void defer(struct soft_qp *qp, const rp_send_wr *wr, uint32_t length)
{
    struct soft_deferred *deferred = soft_deferred_at(&qp->sq, qp->sq.tail);
    deferred->wr = *wr;
    deferred->wr.sges = deferred->sges;
    if ((wr->flags & RP_SEND_INLINE) != 0) {
        struct soft_spans source;
        uint8_t *copy = (uint8_t *)&deferred->sges[1];
        rp__soft_spans_of_source(qp->device, qp->pd, wr, &source);
        rp__soft_spans_gather(&source, copy, length);
        deferred->sges[0] = (rp_sge){.addr = (uintptr_t)copy, .length = length};
        deferred->wr.sge_count = 1;
    } else {
        for (uint32_t i = 0; i < wr->sge_count; i++)
            deferred->sges[i] = wr->sges[i];
    }
    add_record(qp, wr, length);
}

static void begin(struct soft_qp *qp, const rp_send_wr *wr)
{
    struct soft_send_queue *sq = &qp->sq;
    sq->begun = true;
    sq->offset = 0;
    sq->counted_stall = false;
    /* A write with an immediate needs the peer anyway, and so need not wait for earlier sends. */
    sq->by_ring = wr->opcode <= RP_OP_SEND_IMM || wr->opcode == RP_OP_WRITE_IMM;
    sq->doom = qp->screened ? rp__fault_screen_work(&qp->base, wr->opcode) : RP_WC_SUCCESS;
    sq->not_before_ns =
        wr->opcode == RP_OP_READ && qp->read_delay_ns != 0 ? rp__now_ns() + qp->read_delay_ns : 0;
}

static enum soft_step step(struct soft_qp *qp, const rp_send_wr *wr, uint32_t length)
{
    struct soft_send_queue *sq = &qp->sq;
    if (!sq->begun)
        begin(qp, wr);
    if (sq->doom != RP_WC_SUCCESS)
        return SOFT_STEP_FAILED;
    if (qp->tx.mailbox == NULL || qp->paused) {
        struct soft_spans source;
        const bool valid = rp__opcode_fetches(wr->opcode) ||
                           rp__soft_spans_of_source(qp->device, qp->pd, wr, &source);
        return valid ? SOFT_STEP_BLOCKED : soft_step_fail(qp, RP_WC_LOC_PROT_ERR);
    }
    if ((sq->not_before_ns != 0 && rp__now_ns() < sq->not_before_ns) ||
        ((wr->flags & RP_SEND_FENCE) != 0 && qp->tx.fetches != 0 && sq->offset == 0))
        return SOFT_STEP_BLOCKED;
    if (!sq->by_ring) {
        /* It must not land before an earlier message, which may yet fail. Behind fetches that the
         * peer is answering, though, this one will most likely need the peer too. */
        if (sq->completed != sq->sent && !(qp->tx.fetches != 0 && rp__opcode_fetches(wr->opcode)))
            return SOFT_STEP_BLOCKED;
        const enum soft_step direct =
            sq->completed == sq->sent ? rp__soft_do_directly(qp, wr, length) : SOFT_STEP_BY_RING;
        if (direct != SOFT_STEP_BY_RING)
            return direct;
        sq->by_ring = true;
    }
    return rp__soft_transmit(qp, wr, length);
}

void rp__soft_start_requests(struct soft_qp *qp)
{
    struct soft_send_queue *sq = &qp->sq;
    const uint32_t position = qp->tx.position;
    while (sq->sent != sq->tail) {
        struct soft_record *record = &sq->records[sq->sent & sq->mask];
        const enum soft_step result = step(qp, &soft_deferred_at(sq, sq->sent)->wr, record->length);
        if (result == SOFT_STEP_FAILED && sq->completed == sq->sent)
            rp__soft_qp_fail(qp, sq->doom, RP_WC_SUCCESS);
        if (result == SOFT_STEP_FAILED || result == SOFT_STEP_BLOCKED)
            break;
        record->ring_end = qp->tx.position;
        sq->begun = false;
        sq->sent++;
        if (result == SOFT_STEP_DONE)
            rp__soft_retire(qp);
    }
    if (qp->tx.position != position)
        soft_notify(qp, SOFT_NEWS_MESSAGE);
}

static RP__NOINLINE void start_deferred(struct soft_qp *qp)
{
    if (soft_qp_state(qp) == RP_QP_ERROR) {
        rp__soft_flush_sends(qp, RP_WC_FLUSH_ERR);
        return;
    }
    rp__soft_start_requests(qp);
    if (qp->sq.sent != qp->sq.tail) {
        rp__soft_fetch_acks(qp);
        rp__soft_start_requests(qp);
    }
}

rp_status rp__soft_post_send(rp_qp *base, const rp_send_wr *wrs, uint32_t count, uint32_t *posted)
{
    struct soft_qp *qp = (struct soft_qp *)base;
    const struct soft_hold held = soft_lock(&qp->member);
    const uint32_t position = qp->tx.position;
    rp_status status = RP_OK;
    uint32_t taken = 0;
    for (const rp_send_wr *wr = wrs; taken < count; taken++, wr++) {
        uint32_t length;
        if (RP__UNLIKELY(!rp__send_wr_valid(base, wr, &length))) {
            status = rp__refuse_send(base, wr);
            break;
        }
        if (RP__UNLIKELY(qp->sq.tail - qp->sq.released >= base->attr.send_depth)) {
            status = rp__send_queue_full(base);
            break;
        }
        if (!post_quickly(qp, wr, length))
            defer(qp, wr, length);
        rp__count_traffic(&base->counters.posted[wr->opcode], length);
    }
    if (qp->tx.position != position)
        soft_notify(qp, SOFT_NEWS_MESSAGE);
    if (qp->sq.sent != qp->sq.tail)
        start_deferred(qp);
    if (soft_has_outstanding(qp) &&
        RP__UNLIKELY(!rp__list_linked(&qp->active_node) || !held.domain->ticking ||
                     held.domain->attention != SOFT_POLLING))
        rp__soft_follow_up(qp);
    soft_unlock(held);
    if (posted != NULL)
        *posted = taken;
    return status;
}
