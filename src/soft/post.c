/* Posting to an RC QP. The commonest requests are done from the caller's array; any other is copied
 * into the send queue, and requester.c starts it from there. */
#include "core/post.h"
#include "soft/progress.h"
#include "soft/ring.h"

#define QUICK_COPY_MAX 64U
/* With this much in flight the QP is streaming, and cache lines moved are what limits it. */
#define STREAMING_LENGTH 32U
/* In half slots. Between cores that share no cache, twice this gives half the message rate. */
#define PREFETCH_DISTANCE 8U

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

RP__INLINE bool is_signaled(const struct soft_qp *qp, const rp_send_wr *wr)
{
    return ((wr->flags | qp->signal_all) & RP_SEND_SIGNALED) != 0;
}

RP__INLINE bool send_queue_is_full(const struct soft_qp *qp)
{
    return qp->sq.tail - qp->sq.released >= qp->base.attr.send_depth;
}

/* Returns the new tail. */
RP__INLINE uint32_t add_record(struct soft_qp *qp, const rp_send_wr *wr, uint32_t ring_end)
{
    struct soft_send_queue *sq = &qp->sq;
    const bool signaled = is_signaled(qp, wr);
    const uint32_t tail = sq->tail + 1;
    sq->records[sq->tail & sq->mask] =
        (struct soft_record){wr->id, ring_end, (uint16_t)wr->opcode, signaled};
    sq->tail = tail;
    if (signaled)
        sq->signaled_tail = tail;
    return tail;
}

/* Whether a request can start at once, with nothing in front of it. */
RP__INLINE bool is_unhindered(const struct soft_qp *qp)
{
    return RP__LIKELY(qp->quick) && RP__LIKELY(qp->sq.sent == qp->sq.tail);
}

/* The one buffer of a send that is valid and has no fence; else null. */
RP__INLINE const rp_sge *plain_send_buffer(const struct soft_qp *qp, const rp_send_wr *wr)
{
    static const rp_sge nothing;
    if (RP__UNLIKELY((uint32_t)wr->opcode > RP_OP_SEND_IMM) ||
        RP__UNLIKELY(!rp__takes_opcode(&qp->base, wr->opcode)) ||
        RP__UNLIKELY((wr->flags & ~(RP__SEND_FLAGS & ~RP_SEND_FENCE)) != 0))
        return NULL;
    return RP__LIKELY(wr->sge_count == 1) ? wr->sges : wr->sge_count == 0 ? &nothing : NULL;
}

/* Does all that a send within one slot needs, its checks included. False, with nothing done, for
 * any other request. */
RP__INLINE bool send_short(struct soft_qp *qp, const rp_send_wr *wr)
{
    const rp_sge *sge = plain_send_buffer(qp, wr);
    if (RP__UNLIKELY(sge == NULL) || RP__UNLIKELY(send_queue_is_full(qp)))
        return false;
    const uint32_t length = sge->length;
    if ((wr->flags & RP_SEND_INLINE) != 0 && RP__UNLIKELY(length > qp->base.attr.max_inline))
        return false;
    const uint8_t *data = RP__LIKELY(length != 0) ? local_buffer(qp, wr, length, 0) : NULL;
    if (RP__UNLIKELY(data == NULL) && length != 0)
        return false;
    const uint32_t position = qp->tx.position;
    if ((RP__UNLIKELY(length > SOFT_HALF_SLOT_BODY) && length > soft_first_body(position)) ||
        RP__UNLIKELY(position == SOFT_FIRST_POSITION) ||
        RP__UNLIKELY(!soft_ring_has_room(qp, soft_next_slot(position))))
        return false;

    struct soft_slot *slot = soft_ring_slot(qp, position);
    soft_copy_small(slot->first.body, data, length);
    uint64_t header = soft_header_pack(soft_header_of(wr, SOFT_INLINE, length));
    uint32_t end = position + 1;
    if (position % 2 == 0) {
        if (position - qp->tx.acked >= STREAMING_LENGTH && length <= SOFT_HALF_SLOT_BODY) {
            rp__prefetch_for_write(soft_ring_slot(qp, position + PREFETCH_DISTANCE));
            header |= soft_header_pack((struct soft_header){.form = SOFT_FORM_HALF});
            atomic_store_explicit(&soft_second_half(slot)->marker, 0, memory_order_relaxed);
        } else {
            end++;
        }
    }
    soft_slot_label(qp, slot, header);
    soft_slot_publish(qp, slot, position, end);
    rp__count_traffic(&qp->base.counters.posted[wr->opcode], length);
    qp->sq.sent = add_record(qp, wr, end);
    return true;
}

RP__INLINE bool is_shareable(const struct soft_qp *qp, const rp_sge *sge)
{
    const struct soft_key *key = soft_key_find(qp->device, qp->pd, sge->lkey, 0);
    return key != NULL && key->segment != SOFT_NO_SEGMENT;
}

static RP__NOINLINE bool send_long(struct soft_qp *qp, const rp_send_wr *wr, uint32_t length)
{
    const bool plain =
        wr->opcode <= RP_OP_SEND_IMM && wr->sge_count == 1 &&
        (length <= SOFT_MAX_INLINE || soft_is_carried(length, is_shareable(qp, wr->sges)));
    const uint8_t *data = plain ? local_buffer(qp, wr, length, 0) : NULL;
    if (data != NULL ? !rp__soft_put(qp, soft_header_of(wr, SOFT_INLINE, length), data)
                     : !rp__soft_transmit_whole(qp, wr, length))
        return false;
    qp->sq.sent = add_record(qp, wr, qp->tx.position);
    return true;
}

RP__INLINE bool operate_mapped(struct soft_qp *qp, const rp_send_wr *wr, rp_opcode opcode,
                               uint32_t length, uint8_t *local)
{
    struct soft_remote remote;
    if (RP__UNLIKELY(soft_reach(qp, wr->rkey, wr->remote_addr, length, soft_right_needed(opcode),
                                &remote) != SOFT_REACHED ||
                     remote.window == NULL))
        return false;
    uint8_t *target = remote.window->base + remote.offset;
    if (opcode == RP_OP_WRITE) {
        soft_copy_small(target, local, length);
        qp->write_bias = (uintptr_t)target - wr->remote_addr;
        return true;
    }
    if (opcode == RP_OP_READ) {
        soft_copy_small(local, target, length);
        return soft_still_lent(qp, wr->rkey);
    }
    if (remote.offset % sizeof(uint64_t) != 0)
        return false;
    const uint64_t old = soft_apply_atomic(target, opcode, wr->operand, wr->compare);
    memcpy(local, &old, sizeof old);
    return true;
}

/* Leaves the completion to its caller. */
RP__INLINE bool operate_short(struct soft_qp *qp, const rp_send_wr *wr, rp_opcode opcode,
                              uint32_t length)
{
    if (RP__UNLIKELY(length - 1 >= QUICK_COPY_MAX || soft_has_outstanding(qp)))
        return false;
    uint8_t *local =
        local_buffer(qp, wr, length, rp__opcode_fetches(opcode) ? RP_ACCESS_LOCAL_WRITE : 0);
    if (RP__UNLIKELY(local == NULL))
        return false;
    const bool done = operate_mapped(qp, wr, opcode, length, local);
    soft_leave(qp);
    if (RP__LIKELY(done))
        qp->sq.completed = qp->sq.sent = ++qp->sq.tail;
    return done;
}

RP__INLINE bool may_be_quick(const struct soft_qp *qp, const rp_send_wr *wr)
{
    return is_unhindered(qp) && (wr->flags & RP_SEND_FENCE) == 0;
}

RP__INLINE bool post_quickly(struct soft_qp *qp, const rp_send_wr *wr, uint32_t length)
{
    if (!may_be_quick(qp, wr))
        return false;
    if (soft_needs_receive(wr->opcode))
        return send_long(qp, wr, length);
    if (wr->sge_count != 1 || !operate_short(qp, wr, wr->opcode, length))
        return false;
    if (is_signaled(qp, wr))
        soft_complete_send(qp, wr->id, wr->opcode, length, RP_WC_SUCCESS);
    return true;
}

static RP__NOINLINE void defer(struct soft_qp *qp, const rp_send_wr *wr, uint32_t length)
{
    struct soft_deferred *deferred = soft_deferred_at(&qp->sq, qp->sq.tail);
    deferred->wr = *wr;
    deferred->length = length;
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
    add_record(qp, wr, 0);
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

RP__INLINE bool is_being_polled(const struct soft_qp *qp, const struct soft_domain *domain)
{
    return rp__list_linked(&qp->active_node) && domain->ticking &&
           domain->attention == SOFT_POLLING;
}

/* Sees that somebody will finish what was posted, and unlocks. */
static RP__NOINLINE rp_status finish(struct soft_qp *qp, rp__lock_hold hold, bool published)
{
    struct soft_domain *domain = soft_domain_of(&qp->member);
    if (published)
        soft_notify(qp, SOFT_NEWS_MESSAGE);
    if (qp->sq.sent != qp->sq.tail)
        start_deferred(qp);
    if (soft_has_outstanding(qp) && !is_being_polled(qp, domain))
        rp__soft_follow_up(qp);
    rp__unlock(&domain->lock, hold);
    return RP_OK;
}

static RP__NOINLINE rp_status post_batch(rp_qp *base, const rp_send_wr *wrs, uint32_t count,
                                         uint32_t *posted)
{
    struct soft_qp *qp = (struct soft_qp *)base;
    const struct soft_hold held = soft_lock(&qp->member);
    const uint32_t position = qp->tx.position;
    rp_status status = RP_OK;
    uint32_t taken = 0;
    for (const rp_send_wr *wr = wrs; taken < count; taken++, wr++) {
        if (wr->opcode <= RP_OP_SEND_IMM && is_unhindered(qp) && send_short(qp, wr))
            continue;
        uint32_t length;
        if (RP__UNLIKELY(!rp__send_wr_valid(base, wr, &length))) {
            status = rp__refuse_send(base, wr);
            break;
        }
        if (RP__UNLIKELY(send_queue_is_full(qp))) {
            status = rp__send_queue_full(base);
            break;
        }
        if (!post_quickly(qp, wr, length))
            defer(qp, wr, length);
        rp__count_traffic(&base->counters.posted[wr->opcode], length);
    }
    finish(qp, held.hold, qp->tx.position != position);
    if (posted != NULL)
        *posted = taken;
    return status;
}

/* One short request is most of all posting. Each kind has a function that rarely calls another,
 * so it saves few registers: stores to the stack would queue up behind the one to the peer. */

RP__INLINE bool admit_one(struct soft_qp *qp, const rp_send_wr *wr, uint32_t *length)
{
    return RP__LIKELY(may_be_quick(qp, wr) && wr->sge_count == 1 &&
                      rp__send_wr_valid(&qp->base, wr, length) && !send_queue_is_full(qp));
}

RP__INLINE rp_status retry_as_batch(struct soft_qp *qp, const rp_send_wr *wr, uint32_t *posted,
                                    rp__lock_hold hold)
{
    if (hold != NULL)
        rp__unlock_biased(hold);
    return post_batch(&qp->base, wr, 1, posted);
}

RP__INLINE void count_one(struct soft_qp *qp, rp_opcode opcode, uint32_t length, uint32_t *posted)
{
    rp__count_traffic(&qp->base.counters.posted[opcode], length);
    if (posted != NULL)
        *posted = 1;
}

static RP__NOINLINE rp_status post_one_long(struct soft_qp *qp, const rp_send_wr *wr,
                                            uint32_t *posted, rp__lock_hold hold)
{
    uint32_t length;
    if (!admit_one(qp, wr, &length) || !send_long(qp, wr, length))
        return retry_as_batch(qp, wr, posted, hold);
    count_one(qp, wr->opcode, length, posted);
    return finish(qp, hold, true);
}

RP__INLINE rp_status post_one_send(struct soft_qp *qp, const rp_send_wr *wr, uint32_t *posted)
{
    rp__lock_hold hold = soft_try_biased(&qp->member);
    if (RP__UNLIKELY(hold == NULL) || !is_unhindered(qp))
        return retry_as_batch(qp, wr, posted, hold);
    if (RP__UNLIKELY(!send_short(qp, wr)))
        return post_one_long(qp, wr, posted, hold);
    if (posted != NULL)
        *posted = 1;
    if (RP__UNLIKELY(soft_peer_may_sleep(qp) || !is_being_polled(qp, soft_domain_of(&qp->member))))
        return finish(qp, hold, true);
    rp__unlock_biased(hold);
    return RP_OK;
}

RP__INLINE rp_status post_one_operation(struct soft_qp *qp, const rp_send_wr *wr, uint32_t *posted,
                                        rp_opcode opcode)
{
    rp__lock_hold hold = soft_try_biased(&qp->member);
    uint32_t length;
    if (RP__UNLIKELY(hold == NULL))
        return retry_as_batch(qp, wr, posted, hold);
    /* Most likely the same region as last time. A wrong guess costs nothing. */
    if (opcode == RP_OP_WRITE)
        rp__prefetch_for_write((const void *)(qp->write_bias + wr->remote_addr));
    if (wr->opcode != opcode ||
        RP__UNLIKELY(!admit_one(qp, wr, &length) || !operate_short(qp, wr, opcode, length)))
        return retry_as_batch(qp, wr, posted, hold);
    count_one(qp, opcode, length, posted);
    if (is_signaled(qp, wr))
        soft_complete_send(qp, wr->id, opcode, length, RP_WC_SUCCESS);
    rp__unlock_biased(hold);
    return RP_OK;
}

static RP__NOINLINE rp_status post_one_write(struct soft_qp *qp, const rp_send_wr *wr,
                                             uint32_t *posted)
{
    return post_one_operation(qp, wr, posted, RP_OP_WRITE);
}

static RP__NOINLINE rp_status post_one_fetch(struct soft_qp *qp, const rp_send_wr *wr,
                                             uint32_t *posted)
{
    if (wr->opcode == RP_OP_FETCH_ADD)
        return post_one_operation(qp, wr, posted, RP_OP_FETCH_ADD);
    if (wr->opcode == RP_OP_READ)
        return post_one_operation(qp, wr, posted, RP_OP_READ);
    return post_one_operation(qp, wr, posted, RP_OP_COMPARE_SWAP);
}

rp_status rp__soft_post_send(rp_qp *base, const rp_send_wr *wrs, uint32_t count, uint32_t *posted)
{
    struct soft_qp *qp = (struct soft_qp *)base;
    if (RP__UNLIKELY(count != 1))
        return post_batch(base, wrs, count, posted);
    if (RP__LIKELY(wrs->opcode <= RP_OP_SEND_IMM))
        return post_one_send(qp, wrs, posted);
    if (wrs->opcode == RP_OP_WRITE)
        return post_one_write(qp, wrs, posted);
    return wrs->opcode == RP_OP_WRITE_IMM ? post_batch(base, wrs, 1, posted)
                                          : post_one_fetch(qp, wrs, posted);
}
