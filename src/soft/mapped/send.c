#include "soft/mapped/send.h"

#include <sys/mman.h>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

#include "soft/mapped/delegate.h"
#include "soft/mapped/doorbell.h"

/* Small enough that both sides copy at once, large enough that the ring traffic is negligible. */
#define FRAGMENT_BYTES (16U << 10)
/* A CPU that reads a fragment prefetches past its end, and would take the lines of the next one
 * from the sender that is about to fill them. A sender that bypasses the cache needs no gap. */
#define FRAGMENT_GAP (2U << 10)
/* An empty bounce buffer starts again from its beginning once it is this far in. */
#define BOUNCE_WARM_BYTES (2 * FRAGMENT_BYTES)
/* Up to this, two copies in user space beat one system call. */
#define TWO_COPIES_MAX (16U << 10)
#define SHORT_COPY_MAX 64U
/* With this many requests in flight a QP is streaming, and limited by the cache lines moved. */
#define STREAMING_REQUESTS 16U
/* A page of the ring. */
#define TRIM_LENGTH_LEAST 128U

/* Bits of `tx.phase`. */
enum phase { PHASE_BY_RING = 0x1, PHASE_STALL_COUNTED = 0x2 };

/* ---- Writing to the ring ---- */

RP__INLINE struct mapped_header header_of(const rp_send_wr *wr, enum mapped_protocol protocol,
                                          size_t body_length)
{
    const uint32_t solicited = (wr->flags & RP_SEND_SOLICITED) != 0 ? MAPPED_FORM_SOLICITED : 0;
    return (struct mapped_header){wr->imm, (uint16_t)body_length, (uint8_t)wr->opcode,
                                  (uint8_t)(protocol | solicited)};
}

/* A first message ties both QPs to their rings for good. So it waits while news of a reset is on
 * its way: if the peer's ring is closed, or the peer still sends to our previous one. */
RP__INLINE bool ring_is_open(const struct mapped_qp *qp)
{
    if (RP__LIKELY(qp->soft.tx.position != RP__FIRST_POSITION))
        return true;
    const uint32_t attached_to = atomic_load(&qp->remote->attached_to);
    return (attached_to == 0 || attached_to == qp->ring_id) &&
           atomic_load(&qp->remote->state) != MAPPED_CLOSED;
}

/* It counts whole slots, since a message in a first half clears the second half's marker. */
RP__INLINE bool ring_has_room(const struct mapped_qp *qp, uint32_t end)
{
    return end - (qp->soft.tx.acked & ~1U) <= MAPPED_RING_LENGTH && ring_is_open(qp);
}

RP__INLINE bool is_streaming(const struct mapped_qp *qp)
{
    return qp->soft.sq.started - qp->soft.sq.completed >= STREAMING_REQUESTS;
}

RP__INLINE void label_slot(const struct mapped_qp *qp, struct mapped_slot *slot, uint64_t header)
{
    atomic_store_explicit(&slot->first.header, header, memory_order_relaxed);
    atomic_store_explicit(&slot->ack, qp->in.position, memory_order_relaxed);
}

RP__INLINE void publish_slot(struct mapped_qp *qp, struct mapped_slot *slot, uint32_t position,
                             uint32_t end)
{
    atomic_store_explicit(&slot->marker, mapped_marker(position), memory_order_release);
    qp->soft.tx.position = end;
}

/* False, with nothing written, if there is no room. */
RP__INLINE bool write_slots(struct mapped_qp *qp, struct mapped_header header, const uint8_t *body,
                            bool coherent)
{
    const uint32_t position = qp->soft.tx.position;
    if (!ring_has_room(qp, mapped_message_end(position, header)))
        return false;
    const uint32_t first_body = mapped_first_body(position);
    uint32_t end = mapped_next_slot(position);
    const bool streaming = is_streaming(qp);
    const uint32_t ahead =
        RP__MAX(mapped_message_end(position, header) - position, MAPPED_PREFETCH_DISTANCE);
    struct mapped_slot *slots = qp->remote->slots;
    if (streaming)
        rp__prefetch_for_write(mapped_slot_at(slots, position + ahead));
    for (uint32_t at = first_body; at < header.body_length; at += MAPPED_SLOT_OVERFLOW, end += 2) {
        struct mapped_slot *slot = mapped_slot_at(slots, end);
        if (streaming)
            rp__prefetch_for_write(mapped_slot_at(slots, end + ahead));
        if (header.body_length - at >= MAPPED_SLOT_OVERFLOW)
            memcpy(slot->overflow, body + at, MAPPED_SLOT_OVERFLOW);
        else
            mapped_copy_small(slot->overflow, body + at, header.body_length - at);
        atomic_store_explicit(&slot->marker, mapped_marker(end), memory_order_relaxed);
    }
    struct mapped_slot *first = mapped_remote_slot(qp, position);
    mapped_copy_small(first->first.body, body, RP__MIN(first_body, header.body_length));
    label_slot(qp, first, mapped_header_pack(header));
    if (!coherent)
        mapped_memory_of(qp)->flush();
    publish_slot(qp, first, position, end);
    if (!coherent)
        mapped_memory_of(qp)->flush();
    return true;
}

static bool put(struct mapped_qp *qp, struct mapped_header header, const uint8_t *body)
{
    return write_slots(qp, header, body, mapped_memory_of(qp)->coherent);
}

static enum soft_step blocked(struct mapped_qp *qp)
{
    if ((qp->soft.tx.phase & PHASE_STALL_COUNTED) == 0)
        rp__count(&qp->soft.base.counters.stalls[RP__STALL_TRANSPORT], 1);
    qp->soft.tx.phase |= PHASE_STALL_COUNTED;
    return SOFT_STEP_BLOCKED;
}

/* ---- One message: inline or rendezvous ---- */

RP__INLINE bool goes_inline(uint64_t length)
{
    return length <= MAPPED_MAX_INLINE;
}

/* For memory that the peer cannot map, two cores that copy at once through the bounce buffer beat
 * one system call, but only while both are polling. */
static bool goes_whole(const struct mapped_qp *qp, const struct rp__iov *source)
{
    return goes_inline(source->length) || source->shared ||
           (source->length > (uint64_t)TWO_COPIES_MAX * source->count &&
            qp->peer->reaches_our_process &&
            (soft_group_of(&qp->soft.member)->poll_state != SOFT_POLLING ||
             mapped_peer_may_sleep(qp)));
}

static void describe_target(struct mapped_body *body, const rp_send_wr *wr, uint32_t length)
{
    body->remote_addr = wr->remote_addr;
    body->rkey = wr->rkey;
    body->length = length;
}

/* False if there is no room. */
static bool send_whole(struct mapped_qp *qp, const rp_send_wr *wr, struct rp__iov *source)
{
    const uint32_t length = (uint32_t)source->length;
    struct mapped_body body;
    describe_target(&body, wr, length);
    if (!goes_inline(length)) {
        for (uint32_t i = 0; i < wr->sge_count; i++)
            body.sges[i] = wr->sges[i];
        qp->soft.tx.peer_work_ns = length; /* it copies at least a byte in a nanosecond */
        const size_t body_length = MAPPED_BODY_PREFIX + wr->sge_count * sizeof(rp_sge);
        return put(qp, header_of(wr, MAPPED_RENDEZVOUS, body_length), (const uint8_t *)&body);
    }
    rp__iov_gather(source, body.data, length);
    return wr->opcode <= RP_OP_SEND_IMM
               ? put(qp, header_of(wr, MAPPED_INLINE, length), body.data)
               : put(qp, header_of(wr, MAPPED_INLINE, MAPPED_BODY_PREFIX + length),
                     (const uint8_t *)&body);
}

/* ---- Fragments through the bounce buffer ---- */

static struct mapped_place bounce_place(const struct mapped_qp *qp, uint32_t at)
{
    return (struct mapped_place){.range = qp->bounce_range, .offset = qp->bounce_offset + at};
}

/* Null if there is no room. A fragment never wraps; the gap that it skips counts as its own. */
static struct mapped_sent_fragment *claim_bounce(struct mapped_qp *qp, uint32_t bytes, uint32_t end)
{
    struct mapped_sender *out = &qp->out;
    if (out->fragment_head == out->fragment_tail && out->bounce_next >= BOUNCE_WARM_BYTES)
        out->bounce_next = 0;
    const uint32_t needed = (uint32_t)rp__align_up(bytes, RP__CACHE_LINE);
    const bool wraps = out->bounce_next + needed > MAPPED_BOUNCE_BYTES;
    const uint32_t footprint = needed + (wraps ? MAPPED_BOUNCE_BYTES - out->bounce_next : 0);
    if (out->fragment_tail - out->fragment_head == MAPPED_FRAGMENTS_MAX ||
        out->bounce_used + footprint > MAPPED_BOUNCE_BYTES || !ring_has_room(qp, end))
        return NULL;
    struct mapped_sent_fragment *sent = &qp->fragments[out->fragment_tail++ % MAPPED_FRAGMENTS_MAX];
    *sent = (struct mapped_sent_fragment){
        .end = end,
        .footprint = footprint,
        .request = qp->soft.sq.started,
        .offset = qp->soft.tx.offset,
        .bounce_at = wraps ? 0 : out->bounce_next,
    };
    out->bounce_next = sent->bounce_at + needed;
    out->bounce_used += footprint;
    out->bounce_dirty = true;
    return sent;
}

/* `to` is the start of a cache line. The stores are ordered before any that follow. */
static void copy_uncached(uint8_t *to, const uint8_t *from, size_t length)
{
    size_t done = 0;
#if defined(__x86_64__)
    for (; done + RP__CACHE_LINE <= length; done += RP__CACHE_LINE)
        for (size_t at = done; at < done + RP__CACHE_LINE; at += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(void *)(to + at),
                             _mm_loadu_si128((const __m128i *)(const void *)(from + at)));
    _mm_sfence();
#endif
    memcpy(to + done, from + done, length - done);
}

/* A message that outgrows the bounce buffer bypasses the cache. It would reuse lines that the peer
 * has read, and taking those back from a distant core costs twice as much as writing to memory. */
static bool bypasses_cache(const struct mapped_qp *qp, const struct rp__iov *source)
{
    return source->length > MAPPED_BOUNCE_BYTES && mapped_memory_of(qp)->coherent;
}

static bool fill_bounce(struct mapped_qp *qp, uint32_t at, struct rp__iov *source, uint32_t length)
{
    const struct mapped_place place = bounce_place(qp, at);
    if (!bypasses_cache(qp, source) || source->spans[source->next].length < length)
        return rp__mapped_copy(qp, place, source, length, MAPPED_TO_PEER) == RP_OK;
    rp__dma_begin();
    copy_uncached(place.range->base + place.offset, rp__iov_take(source, length).data, length);
    rp__dma_end();
    return true;
}

/* With no source, it asks for the fragments of a response instead. */
static enum soft_step send_fragments(struct mapped_qp *qp, const rp_send_wr *wr, uint32_t total,
                                     struct rp__iov *source)
{
    struct soft_requester *tx = &qp->soft.tx;
    struct mapped_body body;
    const struct mapped_header header =
        header_of(wr, MAPPED_BOUNCE, MAPPED_BODY_PREFIX + sizeof body.fragment);
    describe_target(&body, wr, total);
    if (source != NULL)
        rp__iov_skip(source, tx->offset);
    const uint32_t gap = source != NULL && bypasses_cache(qp, source) ? 0 : FRAGMENT_GAP;
    do {
        const uint32_t length = RP__MIN(total - tx->offset, FRAGMENT_BYTES);
        struct mapped_sent_fragment *sent =
            claim_bounce(qp, length + gap, mapped_message_end(tx->position, header));
        if (sent == NULL)
            return blocked(qp);
        if (source != NULL && !fill_bounce(qp, sent->bounce_at, source, length))
            return soft_step_fail(&qp->soft, RP_WC_RETRY_EXC_ERR);
        body.fragment = (struct mapped_fragment){
            .offset = tx->offset,
            .length = length,
            .bounce_at = sent->bounce_at,
            .operand = wr->operand,
            .compare = wr->compare,
        };
        /* Only a first message can be refused now, if the peer has just closed its ring. */
        if (!put(qp, header, (const uint8_t *)&body)) {
            qp->out.fragment_tail--;
            qp->out.bounce_used -= sent->footprint;
            return blocked(qp);
        }
        sent->response_length = source == NULL ? length : 0;
        tx->fetches += sent->response_length != 0;
        tx->offset += length;
    } while (tx->offset < total);
    return SOFT_STEP_SENT;
}

/* ---- Direct access ----
 *
 * The requester does a write, a read or an atomic itself if it can. A request that the peer would
 * refuse goes through the ring instead, so that the peer fails as an adapter would. These functions
 * return SOFT_STEP_SENT to ask for that. */

/* The peer does not see a direct access, so this side counts it in the peer's ring. */
RP__INLINE void count_for_peer(struct mapped_qp *qp, rp_opcode opcode, uint32_t length)
{
    rp__count_traffic(&qp->remote->served[rp__served_as(opcode)], length);
}

static enum soft_step continue_later(struct mapped_qp *qp)
{
    rp__soft_continue_later(&qp->soft);
    return SOFT_STEP_BLOCKED;
}

/* Does the next step of a request of `total` bytes, which begins at `place`. */
static enum soft_step access_found(struct mapped_qp *qp, const rp_send_wr *wr, uint32_t total,
                                   struct mapped_place place)
{
    struct soft_requester *tx = &qp->soft.tx;
    struct rp__iov local;
    if (!soft_check_buffers(&qp->soft, wr, &local))
        return soft_step_fail(&qp->soft, RP_WC_LOC_PROT_ERR);
    const uint32_t length = RP__MIN(total - tx->offset, MAPPED_STEP_BYTES);
    rp__iov_skip(&local, tx->offset);
    place.offset += tx->offset;
    bool done;
    if (place.range == NULL)
        rp__mapped_before_process_copy(qp, wr->opcode, length);
    if (wr->opcode == RP_OP_WRITE) {
        done = rp__mapped_copy(qp, place, &local, length, MAPPED_TO_PEER) == RP_OK;
    } else if (wr->opcode == RP_OP_READ) {
        done = rp__mapped_copy(qp, place, &local, length, MAPPED_FROM_PEER) == RP_OK &&
               mapped_still_valid(qp, wr->rkey);
    } else {
        done = place.range != NULL && mapped_memory_of(qp)->coherent &&
               place.offset % sizeof(uint64_t) == 0;
        if (done) {
            const uint64_t old = soft_apply_atomic(place.range->base + place.offset, wr->opcode,
                                                   wr->operand, wr->compare);
            rp__iov_scatter(&local, (const uint8_t *)&old, sizeof old);
        }
    }
    if (place.range == NULL)
        rp__mapped_after_process_copy(qp);
    if (!done)
        return SOFT_STEP_SENT;
    tx->offset += length;
    tx->copied += length;
    return tx->offset == total ? SOFT_STEP_DONE : continue_later(qp);
}

static enum soft_step access_directly(struct mapped_qp *qp, const rp_send_wr *wr, uint32_t length)
{
    const uint32_t right = soft_right_needed(wr->opcode);
    if (length == 0)
        return (atomic_load(&qp->remote->direct_access) & right) != 0 ? SOFT_STEP_DONE
                                                                      : SOFT_STEP_SENT;
    if (qp->soft.tx.copied >= MAPPED_STEP_BYTES)
        return continue_later(qp);
    struct mapped_place place;
    const enum mapped_lookup result =
        rp__mapped_enter(qp, (rp_sge){wr->remote_addr, length, wr->rkey}, right, &place);
    const enum soft_step step = result == MAPPED_FOUND     ? access_found(qp, wr, length, place)
                                : result == MAPPED_PENDING ? SOFT_STEP_BLOCKED
                                                           : SOFT_STEP_SENT;
    mapped_clear_hazard(qp);
    return step;
}

/* Whether direct access is so unlikely that a request should not wait for its turn to try it.
 * Behind reads that the peer is answering, another read most likely needs the peer too. */
static bool will_need_peer(const struct mapped_qp *qp, const rp_send_wr *wr)
{
    return (rp__opcode_fetches(wr->opcode) && qp->soft.tx.fetches != 0) ||
           (!qp->peer->we_reach_process && mapped_cannot_map(qp, wr->rkey));
}

/* ---- The general path ---- */

enum soft_step rp__mapped_transmit(struct soft_qp *soft, const rp_send_wr *wr, uint32_t length)
{
    struct mapped_qp *qp = mapped_qp_of(soft);
    const bool fetches = rp__opcode_fetches(wr->opcode);
    if ((soft->tx.phase & PHASE_BY_RING) == 0 && soft->tx.offset == 0 &&
        rp__mapped_delegates(qp, wr, length))
        soft->tx.phase |= PHASE_BY_RING;
    if (!soft_needs_receive(wr->opcode) && (soft->tx.phase & PHASE_BY_RING) == 0) {
        /* Direct access must wait for earlier messages, which may yet fail. */
        const bool alone = soft->sq.completed == soft->sq.started;
        if (!alone && !will_need_peer(qp, wr))
            return SOFT_STEP_BLOCKED;
        const enum soft_step step = alone ? access_directly(qp, wr, length) : SOFT_STEP_SENT;
        if (step == SOFT_STEP_DONE)
            count_for_peer(qp, wr->opcode, length);
        if (step != SOFT_STEP_SENT)
            return step;
        soft->tx.phase |= PHASE_BY_RING;
        soft->tx.offset = 0; /* the peer must see the whole request, even if some steps are done */
    }
    /* The buffers of a read are checked when the response arrives, as on an adapter. */
    if (fetches)
        return send_fragments(qp, wr, length, NULL);
    struct rp__iov source;
    if (!soft_check_buffers(soft, wr, &source))
        return soft_step_fail(soft, RP_WC_LOC_PROT_ERR);
    if (soft->tx.offset != 0 || !goes_whole(qp, &source))
        return send_fragments(qp, wr, length, &source);
    return send_whole(qp, wr, &source) ? SOFT_STEP_SENT : blocked(qp);
}

/* ---- Acknowledgements ---- */

static rp_wc_status copy_response(struct mapped_qp *qp, const struct mapped_sent_fragment *sent)
{
    struct rp__iov local;
    if (!soft_check_buffers(&qp->soft, &rp__sq_deferred(&qp->soft.sq, sent->request)->wr, &local))
        return RP_WC_LOC_PROT_ERR;
    rp__iov_skip(&local, sent->offset);
    return rp__mapped_copy(qp, bounce_place(qp, sent->bounce_at), &local, sent->response_length,
                           MAPPED_FROM_PEER) == RP_OK
               ? RP_WC_SUCCESS
               : RP_WC_RETRY_EXC_ERR;
}

static RP__NOINLINE void retire_fragments(struct mapped_qp *qp)
{
    struct mapped_sender *out = &qp->out;
    while (out->fragment_head != out->fragment_tail) {
        const struct mapped_sent_fragment *sent =
            &qp->fragments[out->fragment_head % MAPPED_FRAGMENTS_MAX];
        if (!soft_position_reached(qp->soft.tx.acked, sent->end))
            return;
        out->fragment_head++;
        out->bounce_used -= sent->footprint;
        if (sent->response_length == 0)
            continue;
        qp->soft.tx.fetches--;
        const rp_wc_status status = copy_response(qp, sent);
        if (status != RP_WC_SUCCESS) {
            rp__soft_complete_acked(&qp->soft, sent->request);
            rp__soft_qp_fail(&qp->soft, status);
        }
    }
}

void rp__mapped_retire(struct mapped_qp *qp, uint32_t acked)
{
    qp->soft.tx.acked = acked;
    qp->out.polls_without_ack = 0;
    if (RP__UNLIKELY(qp->out.fragment_head != qp->out.fragment_tail))
        retire_fragments(qp);
    rp__soft_complete_acked(&qp->soft, qp->soft.sq.started);
}

static RP__COLD void take_nak(struct mapped_qp *qp, uint32_t nak)
{
    struct rp__cause cause;
    memcpy(&cause, (const uint8_t *)qp->remote + MAPPED_NAK_CAUSE_OFFSET, sizeof cause);
    cause.text[sizeof cause.text - 1] = '\0';
    rp__soft_take_nak(&qp->soft, nak, cause.text);
}

void rp__mapped_fetch_acks(struct soft_qp *soft)
{
    struct mapped_qp *qp = mapped_qp_of(soft);
    if (qp->remote == NULL || soft->paused || soft->tx.position == soft->tx.acked)
        return;
    /* Load `nak` first: once the peer has refused a message, its `consumed` is final. */
    const uint32_t nak = atomic_load(&qp->remote->nak);
    mapped_take_ack(qp, atomic_load_explicit(&qp->remote->consumed, memory_order_acquire));
    if (RP__LIKELY(nak == RP_WC_SUCCESS) || soft->tx.position == soft->tx.acked)
        return;
    take_nak(qp, nak);
}

void rp__mapped_advance(struct mapped_qp *qp)
{
    qp->out.expects_reply = false;
    if (++qp->out.polls_without_ack >= MAPPED_POLLS_PER_ACK_FETCH) {
        qp->out.polls_without_ack = 0;
        rp__soft_check_timeout(&qp->soft);
        return;
    }
    rp__mapped_fetch_acks(&qp->soft);
    if (qp->soft.sq.started != qp->soft.sq.tail)
        rp__soft_start_requests(&qp->soft);
}

/* Gives back the pages of the peer's ring and bounce buffer, unless the link has pinned them. */
bool rp__mapped_trim(struct soft_qp *soft)
{
    struct mapped_qp *qp = mapped_qp_of(soft);
    const uint32_t position = soft->tx.position;
    if (qp->remote == NULL || !mapped_memory_of(qp)->coherent ||
        (!qp->out.bounce_dirty && position - qp->out.trimmed_at < TRIM_LENGTH_LEAST))
        return false;
    if (position != qp->out.position_at_trim || position != soft->tx.acked) {
        qp->out.position_at_trim = position;
        return true;
    }
    const size_t page = (size_t)getpagesize();
    madvise((uint8_t *)qp->remote + page, MAPPED_RING_BYTES - page, MADV_REMOVE);
    qp->out.trimmed_at = position;
    qp->out.bounce_dirty = false;
    return false;
}

/* ---- Fast paths ----
 *
 * There is one for sends and one for short one-sided operations. Each works from the caller's
 * request without deferring it, and either succeeds or changes nothing. */

RP__INLINE bool can_start_at_once(const struct mapped_qp *qp)
{
    return RP__LIKELY(qp->fast_send) && RP__LIKELY(qp->soft.sq.started == qp->soft.sq.tail);
}

/* Checks a request as rp__sq_admit() would, but neither counts nor refuses it. */
RP__INLINE bool is_fast_candidate(const struct mapped_qp *qp, const rp_send_wr *wr,
                                  uint32_t *length)
{
    return RP__LIKELY(can_start_at_once(qp) && (wr->flags & RP_SEND_FENCE) == 0 &&
                      rp__send_wr_valid(&qp->soft.base, wr, length) &&
                      !rp__sq_is_full(&qp->soft.sq, &qp->soft.base));
}

/* The only buffer of a request; null if its key does not allow this use. */
RP__INLINE uint8_t *local_buffer(const struct soft_qp *soft, const rp_send_wr *wr, uint32_t access)
{
    const rp_sge *sge = wr->sges;
    if ((wr->flags & RP_SEND_INLINE) != 0)
        return (uint8_t *)(uintptr_t)sge->addr;
    const struct rp__region *region = rp__sge_check(&soft->device->regions, soft->pd, sge, access);
    return region != NULL ? rp__region_data(region, sge->addr) : NULL;
}

/* The only buffer of a send whose opcode and flags are valid, and that has no fence; else null. */
RP__INLINE const rp_sge *plain_send_buffer(const struct soft_qp *soft, const rp_send_wr *wr)
{
    static const rp_sge nothing;
    if (RP__UNLIKELY((uint32_t)wr->opcode > RP_OP_SEND_IMM) ||
        RP__UNLIKELY(!rp__takes_opcode(&soft->base, wr->opcode)) ||
        RP__UNLIKELY((wr->flags & ~(RP__SEND_FLAGS & ~RP_SEND_FENCE)) != 0))
        return NULL;
    return RP__LIKELY(wr->sge_count == 1) ? wr->sges : wr->sge_count == 0 ? &nothing : NULL;
}

/* A send with one buffer, whose data goes in the ring. */
struct inline_send {
    const uint8_t *data;
    uint32_t length;
};

RP__INLINE bool check_inline_send(const struct mapped_qp *qp, const rp_send_wr *wr,
                                  struct inline_send *send)
{
    const struct soft_qp *soft = &qp->soft;
    const rp_sge *sge = can_start_at_once(qp) ? plain_send_buffer(soft, wr) : NULL;
    if (RP__UNLIKELY(sge == NULL) || RP__UNLIKELY(rp__sq_is_full(&soft->sq, &soft->base)))
        return false;
    const uint32_t length = sge->length;
    if (RP__UNLIKELY(!goes_inline(length)) ||
        ((wr->flags & RP_SEND_INLINE) != 0 && RP__UNLIKELY(length > soft->base.attr.max_inline)))
        return false;
    *send =
        (struct inline_send){RP__LIKELY(length != 0) ? local_buffer(soft, wr, 0) : NULL, length};
    return RP__LIKELY(send->data != NULL) || length == 0;
}

RP__INLINE bool fits_slot(const struct mapped_qp *qp, uint32_t length)
{
    return RP__LIKELY(length <= MAPPED_HALF_SLOT_BODY) ||
           length <= mapped_first_body(qp->soft.tx.position);
}

/* Books a request whose one message ends at `end`. */
RP__INLINE void note_sent(struct soft_qp *soft, const rp_send_wr *wr, uint32_t length, uint32_t end)
{
    rp__count_traffic(&soft->base.counters.posted[wr->opcode], length);
    soft->sq.started = rp__sq_append(&soft->sq, wr, end);
}

/* The part of the fast path for a send that fits one slot, which calls nothing. */
RP__INLINE bool send_in_slot(struct mapped_qp *qp, const rp_send_wr *wr, struct inline_send send)
{
    const uint32_t length = send.length;
    const uint32_t position = qp->soft.tx.position;
    if (RP__UNLIKELY(position == RP__FIRST_POSITION) ||
        RP__UNLIKELY(!ring_has_room(qp, mapped_next_slot(position))))
        return false;

    struct mapped_slot *slot = mapped_remote_slot(qp, position);
    mapped_copy_small(slot->first.body, send.data, length);
    uint64_t header = mapped_header_pack(header_of(wr, MAPPED_INLINE, length));
    uint32_t end = mapped_next_slot(position);
    if (position % 2 == 0 && is_streaming(qp)) {
        rp__prefetch_for_write(mapped_remote_slot(qp, position + MAPPED_PREFETCH_DISTANCE));
        if (length <= MAPPED_HALF_SLOT_BODY) {
            header |= mapped_header_pack((struct mapped_header){.form = MAPPED_FORM_HALF});
            atomic_store_explicit(&mapped_slot_at(slot, 1)->marker, 0, memory_order_relaxed);
            end--;
        }
    }
    label_slot(qp, slot, header);
    publish_slot(qp, slot, position, end);
    note_sent(&qp->soft, wr, length, end);
    return true;
}

RP__INLINE bool send_in_slots(struct mapped_qp *qp, const rp_send_wr *wr, struct inline_send send)
{
    if (!write_slots(qp, header_of(wr, MAPPED_INLINE, send.length), send.data, true))
        return false;
    note_sent(&qp->soft, wr, send.length, qp->soft.tx.position);
    return true;
}

RP__INLINE void describe_target_in_slot(struct mapped_slot *slot, const rp_send_wr *wr,
                                        uint32_t length)
{
    memcpy(slot->first.body + offsetof(struct mapped_body, remote_addr), &wr->remote_addr,
           sizeof wr->remote_addr);
    memcpy(slot->first.body + offsetof(struct mapped_body, rkey), &wr->rkey, sizeof wr->rkey);
    memcpy(slot->first.body + offsetof(struct mapped_body, length), &length, sizeof length);
}

/* For a delegated write that fits one slot. */
RP__INLINE bool write_in_slot(struct mapped_qp *qp, const rp_send_wr *wr)
{
    struct soft_qp *soft = &qp->soft;
    const uint32_t position = soft->tx.position;
    const uint32_t end = mapped_next_slot(position);
    uint32_t length;
    if (RP__UNLIKELY(wr->sge_count != 1 || !is_fast_candidate(qp, wr, &length) || length == 0 ||
                     length > mapped_first_body(position) - MAPPED_BODY_PREFIX ||
                     !ring_has_room(qp, end)))
        return false;
    const uint8_t *data = local_buffer(soft, wr, 0);
    if (RP__UNLIKELY(data == NULL) ||
        (RP__UNLIKELY(mapped_peer_may_sleep(qp)) && !rp__mapped_delegates(qp, wr, length)))
        return false;

    struct mapped_slot *slot = mapped_remote_slot(qp, position);
    describe_target_in_slot(slot, wr, length);
    mapped_copy_small(slot->first.body + MAPPED_BODY_PREFIX, data, length);
    if (is_streaming(qp))
        rp__prefetch_for_write(mapped_remote_slot(qp, position + MAPPED_PREFETCH_DISTANCE));
    label_slot(qp, slot,
               mapped_header_pack(header_of(wr, MAPPED_INLINE, MAPPED_BODY_PREFIX + length)));
    publish_slot(qp, slot, position, end);
    note_sent(soft, wr, length, end);
    return true;
}

/* The next message is probably as long. Taking its part of the bounce buffer from the peer's cache
 * now overlaps with whatever the application does until then. */
RP__INLINE void prefetch_bounce(const struct mapped_qp *qp, uint32_t length)
{
    const struct mapped_sender *out = &qp->out;
    const bool alone = out->fragment_tail - out->fragment_head == 1;
    const uint32_t next = alone && out->bounce_next >= BOUNCE_WARM_BYTES ? 0 : out->bounce_next;
    if ((alone || length <= RP__STREAM_PREFETCH_MAX) &&
        RP__MAX(next, out->bounce_used) + length <= MAPPED_BOUNCE_BYTES)
        rp__prefetch_range_for_write(qp->bounce_range->base + qp->bounce_offset + next, length);
}

/* For a request of one fragment, whose message is the next whole slot. */
RP__INLINE bool send_one_fragment(struct mapped_qp *qp, const rp_send_wr *wr, const uint8_t *data,
                                  uint32_t length)
{
    const uint32_t position = qp->soft.tx.position;
    const uint32_t end = mapped_next_slot(position);
    const struct mapped_sent_fragment *sent = claim_bounce(qp, length + FRAGMENT_GAP, end);
    if (RP__UNLIKELY(sent == NULL))
        return false;
    rp__dma_begin();
    memcpy(qp->bounce_range->base + qp->bounce_offset + sent->bounce_at, data, length);
    rp__dma_end();

    struct mapped_slot *slot = mapped_remote_slot(qp, position);
    const struct mapped_fragment fragment = {.length = length, .bounce_at = sent->bounce_at};
    describe_target_in_slot(slot, wr, length);
    memcpy(slot->first.body + MAPPED_BODY_PREFIX, &fragment, sizeof fragment);
    if (is_streaming(qp))
        rp__prefetch_for_write(mapped_remote_slot(qp, position + MAPPED_PREFETCH_DISTANCE));
    label_slot(
        qp, slot,
        mapped_header_pack(header_of(wr, MAPPED_BOUNCE, MAPPED_BODY_PREFIX + sizeof fragment)));
    publish_slot(qp, slot, position, end);
    prefetch_bounce(qp, length);
    return true;
}

/* The data of a request that suits send_one_fragment(), or null. */
RP__INLINE const uint8_t *only_fragment(const struct mapped_qp *qp, const rp_send_wr *wr,
                                        uint32_t length)
{
    const struct soft_qp *soft = &qp->soft;
    if (goes_inline(length) || length > FRAGMENT_BYTES || wr->sge_count != 1 ||
        (wr->flags & RP_SEND_INLINE) != 0 || soft->tx.position % 2 != 0)
        return NULL;
    const struct rp__region *region = rp__sge_check(&soft->device->regions, soft->pd, wr->sges, 0);
    return region != NULL && region->shared_as == 0 ? rp__region_data(region, wr->sges->addr)
                                                    : NULL;
}

/* The rest of that fast path: any send or write that is one message, and goes through the ring. */
static RP__NOINLINE bool send_message(struct mapped_qp *qp, const rp_send_wr *wr)
{
    struct soft_qp *soft = &qp->soft;
    uint32_t length;
    if (!is_fast_candidate(qp, wr, &length) ||
        (wr->opcode == RP_OP_WRITE && !rp__mapped_delegates(qp, wr, length)))
        return false;
    /* Taking the slot's cache line from the peer overlaps with the checks. */
    rp__prefetch_for_write(mapped_remote_slot(qp, soft->tx.position));
    const uint8_t *fragment = only_fragment(qp, wr, length);
    struct rp__iov source;
    const bool sent = fragment != NULL ? send_one_fragment(qp, wr, fragment, length)
                                       : soft_check_buffers(soft, wr, &source) &&
                                             goes_whole(qp, &source) && send_whole(qp, wr, &source);
    if (sent)
        note_sent(soft, wr, length, soft->tx.position);
    return sent;
}

RP__INLINE bool send_at_once(struct mapped_qp *qp, const rp_send_wr *wr)
{
    struct inline_send send;
    if (!check_inline_send(qp, wr, &send))
        return send_message(qp, wr);
    return fits_slot(qp, send.length) ? send_in_slot(qp, wr, send) || send_message(qp, wr)
                                      : send_in_slots(qp, wr, send);
}

RP__INLINE bool access_mapped(struct mapped_qp *qp, const rp_send_wr *wr, rp_opcode opcode,
                              uint32_t length, uint8_t *local)
{
    struct mapped_place place;
    if (RP__UNLIKELY(mapped_look_up(qp, (rp_sge){wr->remote_addr, length, wr->rkey},
                                    soft_right_needed(opcode), &place) != MAPPED_FOUND ||
                     place.range == NULL))
        return false;
    uint8_t *target = place.range->base + place.offset;
    if (opcode == RP_OP_WRITE) {
        mapped_write_small(target, local, length);
        qp->out.write_bias = (uintptr_t)target - wr->remote_addr;
        return true;
    }
    if (opcode == RP_OP_READ) {
        mapped_copy_small(local, target, length);
        return mapped_still_valid(qp, wr->rkey);
    }
    if (place.offset % sizeof(uint64_t) != 0)
        return false;
    const uint64_t old = soft_apply_atomic(target, opcode, wr->operand, wr->compare);
    memcpy(local, &old, sizeof old);
    return true;
}

/* The fast path for a short write, read or atomic on mapped memory. `opcode` is the request's, and
 * a constant wherever the caller can make it one. */
RP__INLINE bool access_short(struct mapped_qp *qp, const rp_send_wr *wr, rp_opcode opcode)
{
    struct soft_qp *soft = &qp->soft;
    uint32_t length;
    if (RP__UNLIKELY(wr->sge_count != 1 || wr->sges == NULL ||
                     wr->sges->length - 1 >= SHORT_COPY_MAX ||
                     !is_fast_candidate(qp, wr, &length) || soft_has_outstanding(soft)))
        return false;
    uint8_t *local = local_buffer(soft, wr, rp__opcode_fetches(opcode) ? RP_ACCESS_LOCAL_WRITE : 0);
    if (RP__UNLIKELY(local == NULL))
        return false;
    if (opcode != RP_OP_READ)
        mapped_set_hazard(qp, wr->rkey);
    const bool done = access_mapped(qp, wr, opcode, length, local);
    if (opcode != RP_OP_READ)
        mapped_clear_hazard(qp);
    if (RP__UNLIKELY(!done))
        return false;
    count_for_peer(qp, opcode, length);
    rp__count_traffic(&soft->base.counters.posted[opcode], length);
    rp__sq_append_finished(&soft->sq, &soft->base, wr, opcode, length, RP_WC_SUCCESS);
    return true;
}

/* ---- Posting ---- */

RP__INLINE bool is_delegated_write(const struct mapped_qp *qp, const rp_send_wr *wr)
{
    return wr->opcode == RP_OP_WRITE && mapped_may_delegate(qp, wr->rkey);
}

/* Sees that somebody will finish what was posted, and unlocks. */
static RP__NOINLINE rp_status finish_post(struct mapped_qp *qp, rp__lock_hold hold, bool published)
{
    struct soft_qp *soft = &qp->soft;
    struct soft_group *group = soft_group_of(&soft->member);
    if (published)
        mapped_notify(qp, MAPPED_NEWS_MESSAGE);
    if (soft->sq.started != soft->sq.tail ||
        (soft_has_outstanding(soft) && !soft_is_being_polled(soft))) {
        const bool was_idle = !rp__list_linked(&soft->active_node);
        rp__soft_finish_post(soft);
        if (was_idle && rp__list_linked(&soft->active_node) && group->poll_state == SOFT_POLLING)
            rp__mapped_cancel_doorbell(qp);
    }
    rp__unlock(&group->lock, hold);
    return RP_OK;
}

static RP__NOINLINE rp_status post_batch(struct mapped_qp *qp, const rp_send_wr *wrs,
                                         uint32_t count, uint32_t *posted)
{
    struct soft_qp *soft = &qp->soft;
    const struct soft_hold held = soft_lock(&soft->member);
    const uint32_t position = soft->tx.position;
    rp_status status = RP_OK;
    uint32_t taken = 0;
    for (const rp_send_wr *wr = wrs; taken < count; taken++, wr++) {
        if (soft_needs_receive(wr->opcode) || is_delegated_write(qp, wr)
                ? send_at_once(qp, wr)
                : access_short(qp, wr, wr->opcode))
            continue;
        uint32_t length = 0;
        status = rp__sq_admit(&soft->sq, &soft->base, wr, &length);
        if (RP__UNLIKELY(status != RP_OK))
            break;
        rp__sq_defer(&soft->sq, wr, length);
    }
    finish_post(qp, held.hold, soft->tx.position != position);
    if (posted != NULL)
        *posted = taken;
    return status;
}

/* Most posts are one short request. Each kind has a function that rarely calls another, and so
 * saves few registers: stores to the stack would queue up behind the store to the peer. */

RP__INLINE rp_status retry_as_batch(struct mapped_qp *qp, const rp_send_wr *wr, uint32_t *posted,
                                    rp__lock_hold hold)
{
    if (hold != NULL)
        rp__unlock_biased(hold);
    return post_batch(qp, wr, 1, posted);
}

RP__INLINE rp_status end_fast_post(struct mapped_qp *qp, uint32_t *posted, rp__lock_hold hold)
{
    if (posted != NULL)
        *posted = 1;
    if (RP__UNLIKELY(mapped_peer_may_sleep(qp) || !soft_is_being_polled(&qp->soft)))
        return finish_post(qp, hold, true);
    rp__unlock_biased(hold);
    return RP_OK;
}

static RP__NOINLINE rp_status post_long_send(struct mapped_qp *qp, const rp_send_wr *wr,
                                             uint32_t *posted, rp__lock_hold hold)
{
    return send_message(qp, wr) ? end_fast_post(qp, posted, hold)
                                : retry_as_batch(qp, wr, posted, hold);
}

static RP__NOINLINE rp_status post_in_slots(struct mapped_qp *qp, const rp_send_wr *wr,
                                            uint32_t *posted, rp__lock_hold hold,
                                            struct inline_send send)
{
    return send_in_slots(qp, wr, send) ? end_fast_post(qp, posted, hold)
                                       : retry_as_batch(qp, wr, posted, hold);
}

RP__INLINE rp_status post_one_send(struct mapped_qp *qp, const rp_send_wr *wr, uint32_t *posted)
{
    rp__lock_hold hold = soft_try_biased(&qp->soft.member);
    if (RP__UNLIKELY(hold == NULL))
        return post_batch(qp, wr, 1, posted);
    struct inline_send send;
    if (RP__UNLIKELY(!check_inline_send(qp, wr, &send)))
        return post_long_send(qp, wr, posted, hold);
    if (RP__UNLIKELY(!fits_slot(qp, send.length)))
        return post_in_slots(qp, wr, posted, hold, send);
    return RP__LIKELY(send_in_slot(qp, wr, send)) ? end_fast_post(qp, posted, hold)
                                                  : post_long_send(qp, wr, posted, hold);
}

static RP__NOINLINE rp_status post_delegated_write(struct mapped_qp *qp, const rp_send_wr *wr,
                                                   uint32_t *posted, rp__lock_hold hold)
{
    return RP__LIKELY(write_in_slot(qp, wr)) ? end_fast_post(qp, posted, hold)
                                             : post_long_send(qp, wr, posted, hold);
}

RP__INLINE rp_status post_one_access(struct mapped_qp *qp, const rp_send_wr *wr, uint32_t *posted,
                                     rp_opcode opcode)
{
    rp__lock_hold hold = soft_try_biased(&qp->soft.member);
    if (opcode == RP_OP_WRITE && RP__LIKELY(hold != NULL) && mapped_may_delegate(qp, wr->rkey))
        return post_delegated_write(qp, wr, posted, hold);
    /* A write most likely goes to the same region as the last one. A wrong guess costs nothing. */
    if (opcode == RP_OP_WRITE && RP__LIKELY(hold != NULL))
        rp__prefetch_for_write((const void *)(qp->out.write_bias + wr->remote_addr));
    if (RP__UNLIKELY(hold == NULL) || wr->opcode != opcode ||
        RP__UNLIKELY(!access_short(qp, wr, opcode)))
        return retry_as_batch(qp, wr, posted, hold);
    if (posted != NULL)
        *posted = 1;
    rp__unlock_biased(hold);
    return RP_OK;
}

static RP__NOINLINE rp_status post_one_write(struct mapped_qp *qp, const rp_send_wr *wr,
                                             uint32_t *posted)
{
    return post_one_access(qp, wr, posted, RP_OP_WRITE);
}

static RP__NOINLINE rp_status post_one_fetch(struct mapped_qp *qp, const rp_send_wr *wr,
                                             uint32_t *posted)
{
    if (wr->opcode == RP_OP_FETCH_ADD)
        return post_one_access(qp, wr, posted, RP_OP_FETCH_ADD);
    if (wr->opcode == RP_OP_READ)
        return post_one_access(qp, wr, posted, RP_OP_READ);
    return post_one_access(qp, wr, posted, RP_OP_COMPARE_SWAP);
}

rp_status rp__mapped_post_send(rp_qp *base, const rp_send_wr *wrs, uint32_t count, uint32_t *posted)
{
    struct mapped_qp *qp = (struct mapped_qp *)base;
    if (RP__UNLIKELY(count != 1))
        return post_batch(qp, wrs, count, posted);
    if (RP__LIKELY(wrs->opcode <= RP_OP_SEND_IMM))
        return post_one_send(qp, wrs, posted);
    if (wrs->opcode == RP_OP_WRITE)
        return post_one_write(qp, wrs, posted);
    return wrs->opcode == RP_OP_WRITE_IMM ? post_batch(qp, wrs, 1, posted)
                                          : post_one_fetch(qp, wrs, posted);
}
