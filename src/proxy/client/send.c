/* The send queue. A request on shared memory goes straight into the ring as one piece. Any other
 * waits in the backlog, and is issued in order as room allows: inline, staged whole, or in segments
 * where the peer cannot tell, which is for reads and for writes without an immediate. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/api.h"
#include "core/post.h"
#include "proxy/client/client.h"

enum piece_flag {
    PIECE_WANTED = 0x1, /* it ends a request whose success the caller is to hear of */
    PIECE_FETCH = 0x2,
    PIECE_STAGED = 0x4,
    PIECE_EAGER = 0x8,
    PIECE_TOO_LONG = 0x10,
};

struct request {
    rp_send_wr wr; /* `ah` may be gone, and `sges` points into this slot */
    uint32_t ah;
    uint32_t length;
    uint32_t done;
    rp_sge sges[]; /* or one entry, and the inline bytes after it */
};

rp_status rp__send_queue_init(struct proxy_qp *qp, uint32_t real_depth)
{
    struct send_queue *queue = &qp->sends;
    const rp_qp_attr *attr = &qp->base.attr;
    const size_t slots = rp__next_power_of_two(real_depth);
    queue->real_depth = real_depth;
    queue->mask = (uint32_t)slots - 1;
    queue->stride =
        rp__align_up(sizeof(struct request) + RP__MAX(attr->max_send_sge * sizeof(rp_sge),
                                                      sizeof(rp_sge) + attr->max_inline),
                     alignof(struct request));
    /* The numbers wrap early, so that every run passes that point. */
    queue->posted = queue->issued = queue->reported = queue->released = 0U - real_depth;
    queue->next_piece = queue->oldest_piece = 0U - real_depth;
    queue->pieces = malloc(slots * (sizeof(struct piece) + queue->stride));
    if (queue->pieces == NULL)
        return rp__fail_errno(ENOMEM, "cannot make a send queue of depth %u", attr->send_depth);
    queue->backlog = (uint8_t *)(queue->pieces + slots);
    return RP_OK;
}

static struct request *request_at(const struct send_queue *queue, uint32_t number)
{
    return (struct request *)(void *)(queue->backlog + (number & queue->mask) * queue->stride);
}

static struct buffer buffer_of(const struct proxy_qp *qp, const rp_send_wr *wr)
{
    return (struct buffer){qp->base.pd, wr->sges, wr->sge_count, rp__opcode_fetches(wr->opcode)};
}

RP__INLINE struct proxy_cq *send_cq(const struct proxy_qp *qp)
{
    return (struct proxy_cq *)qp->base.attr.send_cq;
}

RP__INLINE uint32_t pieces_free(const struct send_queue *queue)
{
    return queue->real_depth - (queue->next_piece - queue->oldest_piece);
}

RP__INLINE uint32_t wanted_flag(const struct proxy_qp *qp, const rp_send_wr *wr)
{
    const bool wanted =
        (wr->flags & RP_SEND_SIGNALED) != 0 || (qp->base.attr.flags & RP_QP_SIGNAL_ALL) != 0;
    return wanted ? PIECE_WANTED : 0;
}

/* A fenced request may send what an earlier read brought, which a copy made now would miss. */
RP__INLINE bool may_issue(const struct proxy_qp *qp, const rp_send_wr *wr)
{
    return pieces_free(&qp->sends) != 0 && !qp->condemned &&
           ((wr->flags & RP_SEND_FENCE) == 0 || qp->sends.fetches == 0);
}

RP__INLINE void encode_head(const struct proxy_qp *qp, const rp_send_wr *wr, uint32_t ah,
                            struct rp__proxy_post *post)
{
    post->queue = qp->handle;
    post->tag = make_tag(TAG_SEND, qp->sends.next_piece);
    post->opcode = (uint16_t)wr->opcode;
    post->flags = (uint16_t)(wr->flags & ~RP_SEND_SIGNALED);
    post->imm = wr->imm;
    if (RP__UNLIKELY(ah != 0)) {
        post->ah = ah;
        post->remote_qp = wr->remote_qp;
        post->qkey = wr->qkey;
    } else {
        post->remote_addr = wr->remote_addr;
        post->rkey = wr->rkey;
    }
}

/* Returns the entry's length. Its `count` entries are in place. */
RP__INLINE size_t encode_tail(const rp_send_wr *wr, uint32_t count, struct rp__proxy_post *post)
{
    if (RP__LIKELY(!rp__opcode_is_atomic(wr->opcode)))
        return RP__POST_HEAD + count * sizeof(rp_sge);
    post->atomic.operand = wr->operand;
    post->atomic.compare = wr->compare;
    return RP__POST_ATOMIC_SIZE;
}

/* The ring has room. Fetches are always signalled, so that a fence can tell when they are over. */
RP__INLINE struct piece *emit(struct proxy_qp *qp, const rp_send_wr *wr, union rp__entry *entry,
                              size_t length, uint32_t flags)
{
    struct send_queue *queue = &qp->sends;
    if (rp__opcode_fetches(wr->opcode)) {
        flags |= PIECE_FETCH;
        queue->fetches++;
    }
    if ((flags & PIECE_WANTED) != 0 || (flags & (PIECE_FETCH | PIECE_STAGED)) == PIECE_FETCH)
        entry->post.flags |= RP_SEND_SIGNALED;
    rp__ring_write(&device_of(&qp->base.object)->posts, RP__ENTRY_SEND, entry, length);
    struct piece *piece = &queue->pieces[queue->next_piece++ & queue->mask];
    piece->id = wr->id;
    piece->request = queue->issued;
    piece->flags = flags;
    queue->unreported += (flags & PIECE_EAGER) == 0;
    return piece;
}

RP__INLINE void gather_inline(const rp_send_wr *wr, uint8_t *bytes)
{
    for (uint32_t i = 0; i < wr->sge_count; i++) {
        if (wr->sges[i].length != 0)
            memcpy(bytes, (const void *)(uintptr_t)wr->sges[i].addr, wr->sges[i].length);
        bytes += wr->sges[i].length;
    }
}

enum outcome { ISSUED, NO_ROOM, NEEDS_STAGING };

RP__INLINE enum outcome issue_plain(struct proxy_device *device, struct proxy_qp *qp,
                                    const rp_send_wr *wr, uint32_t ah, uint32_t bytes)
{
    union rp__entry entry;
    size_t length = RP__POST_HEAD + bytes;
    if ((wr->flags & RP_SEND_INLINE) != 0) {
        gather_inline(wr, entry.post.bytes);
    } else {
        const int count = translate_sges(device, wr->sges, wr->sge_count, entry.post.sges);
        if (RP__UNLIKELY(count < 0))
            return NEEDS_STAGING;
        length = encode_tail(wr, (uint32_t)count, &entry.post);
    }
    if (!has_room_to_post(device, length))
        return NO_ROOM;
    encode_head(qp, wr, ah, &entry.post);
    emit(qp, wr, &entry, length, wanted_flag(qp, wr));
    qp->sends.issued++;
    return ISSUED;
}

/* Ends a request with a piece that the device will fail, or flush. */
static void issue_void(struct proxy_qp *qp, const struct request *request, uint32_t flags)
{
    union rp__entry entry;
    const rp_send_wr *wr = &request->wr;
    encode_head(qp, wr, request->ah, &entry.post);
    entry.post.sges[0] = void_sge(((struct proxy_pd *)qp->base.pd)->sends.home, request->length);
    emit(qp, wr, &entry, encode_tail(wr, 1, &entry.post), flags | wanted_flag(qp, wr));
    qp->sends.issued++;
}

/* An early completion also speaks for the requests before it, so they must be copies too. */
static uint32_t eager_flag(const struct proxy_qp *qp, const rp_send_wr *wr)
{
    const bool eager = device_of(&qp->base.object)->staging.eager_completion &&
                       !rp__opcode_fetches(wr->opcode) && qp->sends.unreported == 0 &&
                       qp->base.state == RP_QP_RTS;
    return eager ? PIECE_EAGER : 0;
}

static void report(struct proxy_qp *qp, const struct piece *piece, rp_wc *wc)
{
    wc->id = piece->id;
    qp->sends.reported = piece->request + 1;
    rp__proxy_cq_push(send_cq(qp), wc, qp, piece->request);
}

static void finish_copying(struct proxy_qp *qp, const rp_send_wr *wr, const struct piece *piece)
{
    qp->sends.issued++;
    if ((piece->flags & (PIECE_EAGER | PIECE_WANTED)) == (PIECE_EAGER | PIECE_WANTED))
        report(qp, piece,
               &(rp_wc){.opcode = wr->opcode >= RP_OP_WRITE ? RP_WC_WRITE : RP_WC_SEND,
                        .qp_num = qp->number});
}

static bool issue_gathered(struct proxy_device *device, struct proxy_qp *qp,
                           const struct request *request)
{
    const rp_send_wr *wr = &request->wr;
    const struct buffer buffer = buffer_of(qp, wr);
    const size_t length = RP__POST_HEAD + request->length;
    if (!has_room_to_post(device, length))
        return false;
    union rp__entry entry;
    encode_head(qp, wr, request->ah, &entry.post);
    entry.post.flags |= RP_SEND_INLINE;
    rp__buffer_gather(&buffer, entry.post.bytes);
    finish_copying(qp, wr, emit(qp, wr, &entry, length, wanted_flag(qp, wr) | eager_flag(qp, wr)));
    return true;
}

static bool is_divisible(rp_opcode opcode)
{
    return opcode == RP_OP_WRITE || opcode == RP_OP_READ;
}

static uint32_t next_length(const struct proxy_device *device, const struct request *request)
{
    const uint32_t left = request->length - request->done;
    return is_divisible(request->wr.opcode) ? RP__MIN(left, device->staging.segment_size) : left;
}

static bool take_stage(struct proxy_device *device, struct proxy_qp *qp,
                       const struct request *request, struct stage *stage)
{
    const struct rp__proxy_staging *staging = &device->staging;
    const uint64_t share = is_divisible(request->wr.opcode)
                               ? (uint64_t)staging->segment_size * staging->segments_in_flight
                               : staging->pool_size / 2;
    const uint32_t length = next_length(device, request);
    const uint64_t held = qp->sends.staged_bytes;
    return (held == 0 || held + length <= share) &&
           rp__stage_take(device, &((struct proxy_pd *)qp->base.pd)->sends, length, held == 0,
                          stage);
}

/* Only a completion frees room, so the segment before a stall must have one. */
static bool needs_signal(struct proxy_device *device, struct proxy_qp *qp,
                         const struct request *request)
{
    const uint32_t rate = request->wr.opcode == RP_OP_READ ? device->staging.read_signal_rate
                                                           : device->staging.write_signal_rate;
    struct stage next;
    if (request->done == request->length || ++qp->sends.unsignalled >= rate ||
        pieces_free(&qp->sends) < 2 ||
        !rp__ring_has_room(&device->posts, 1 + rp__entry_cells(RP__POST_ATOMIC_SIZE)) ||
        !take_stage(device, qp, request, &next))
        return true;
    rp__stage_give(&next);
    return false;
}

static void issue_staged(struct proxy_device *device, struct proxy_qp *qp, struct request *request,
                         struct stage stage)
{
    const rp_send_wr *wr = &request->wr;
    const struct buffer buffer = buffer_of(qp, wr);
    const uint32_t offset = request->done;
    const uint32_t length = next_length(device, request);
    if (!buffer.written && !rp__buffer_stage(&buffer, offset, length, &stage)) {
        rp__stage_give(&stage);
        issue_void(qp, request, 0);
        return;
    }
    request->done += length;
    qp->sends.staged_bytes += length;
    const bool last = request->done == request->length;
    union rp__entry entry;
    encode_head(qp, wr, request->ah, &entry.post);
    if (offset != 0)
        entry.post.remote_addr += offset;
    if (needs_signal(device, qp, request)) {
        entry.post.flags |= RP_SEND_SIGNALED;
        qp->sends.unsignalled = 0;
    }
    entry.post.sges[0] = rp__stage_sge(&stage, length);
    struct piece *piece =
        emit(qp, wr, &entry, encode_tail(wr, 1, &entry.post),
             PIECE_STAGED | eager_flag(qp, wr) | (last ? wanted_flag(qp, wr) : 0));
    piece->offset = offset;
    piece->length = length;
    piece->stage = stage;
    request->wr.flags &= ~RP_SEND_FENCE; /* the rest must not wait for this segment */
    if (last)
        finish_copying(qp, wr, piece);
    else
        wake_daemon(device);
}

static bool cannot_ever_fit(const struct proxy_device *device, const struct proxy_qp *qp,
                            const struct request *request)
{
    const struct pool *pool = &((const struct proxy_pd *)qp->base.pd)->sends;
    const uint32_t length = next_length(device, request);
    return length > device->staging.pool_size && pool->refused != 0 && length >= pool->refused &&
           rp__list_empty(&pool->extras);
}

/* Issues the oldest request's next piece, if it can. */
static bool issue_next(struct proxy_device *device, struct proxy_qp *qp)
{
    struct request *request = request_at(&qp->sends, qp->sends.issued);
    const rp_send_wr *wr = &request->wr;
    if (!may_issue(qp, wr))
        return false;
    const enum outcome outcome = request->done != 0
                                     ? NEEDS_STAGING
                                     : issue_plain(device, qp, wr, request->ah, request->length);
    if (outcome != NEEDS_STAGING)
        return outcome == ISSUED;
    if (!has_room_to_post(device, RP__POST_ATOMIC_SIZE))
        return false;
    const struct buffer buffer = buffer_of(qp, wr);
    struct stage stage;
    if (qp->base.state == RP_QP_ERROR || !rp__buffer_valid(&buffer))
        issue_void(qp, request, 0);
    else if (!buffer.written && request->length <= qp->sends.inline_limit)
        return issue_gathered(device, qp, request);
    else if (take_stage(device, qp, request, &stage))
        issue_staged(device, qp, request, stage);
    else if (cannot_ever_fit(device, qp, request))
        issue_void(qp, request, PIECE_TOO_LONG);
    else
        return false;
    return true;
}

void rp__send_queue_advance(struct proxy_qp *qp)
{
    struct proxy_device *device = device_of(&qp->base.object);
    struct send_queue *queue = &qp->sends;
    while (queue->issued != queue->posted && issue_next(device, qp))
        continue;
    if (queue->issued == queue->posted) {
        rp__list_remove(&queue->stalled);
    } else if (!rp__list_linked(&queue->stalled)) {
        rp__count(&qp->base.counters.stalls[RP__STALL_TRANSPORT], 1);
        rp__list_append(&device->stalled_sends, &queue->stalled);
    }
}

static void keep(struct send_queue *queue, const rp_send_wr *wr, uint32_t ah, uint32_t length)
{
    struct request *request = request_at(queue, queue->posted);
    request->wr = *wr;
    request->wr.sges = request->sges;
    request->ah = ah;
    request->length = length;
    request->done = 0;
    if ((wr->flags & RP_SEND_INLINE) != 0) {
        uint8_t *bytes = (uint8_t *)&request->sges[1];
        gather_inline(wr, bytes);
        request->sges[0] = (rp_sge){.addr = (uintptr_t)bytes, .length = length};
        request->wr.sge_count = 1;
    } else if (wr->sge_count != 0) {
        memcpy(request->sges, wr->sges, wr->sge_count * sizeof(rp_sge));
    }
}

RP__INLINE rp_status post_one(struct proxy_device *device, struct proxy_qp *qp,
                              const rp_send_wr *wr)
{
    rp_qp *base = &qp->base;
    struct send_queue *queue = &qp->sends;
    const bool datagram = base->attr.type == RP_QP_UD;
    uint32_t length = 0;
    if (RP__UNLIKELY(!rp__send_wr_valid(base, wr, &length) ||
                     (datagram && !rp__datagram_wr_valid(base, wr))))
        return rp__refuse_send(base, wr);
    if (RP__UNLIKELY(queue->posted - queue->released >= base->attr.send_depth))
        return rp__send_queue_full(base);
    const uint32_t ah = datagram ? ((const struct proxy_ah *)wr->ah)->handle : 0;
    if (RP__UNLIKELY(queue->issued != queue->posted || !may_issue(qp, wr) ||
                     issue_plain(device, qp, wr, ah, length) != ISSUED))
        keep(queue, wr, ah, length);
    queue->posted++;
    rp__count_traffic(&base->counters.posted[wr->opcode], length);
    return RP_OK;
}

rp_status rp__proxy_post_send(rp_qp *base, const rp_send_wr *wrs, uint32_t count, uint32_t *posted)
{
    struct proxy_qp *qp = (struct proxy_qp *)base;
    struct proxy_device *device = device_of(&base->object);
    rp__lock_hold hold = rp__lock(&device->lock);
    rp_status status = RP_OK;
    uint32_t taken = 0;
    while (taken < count && (status = post_one(device, qp, &wrs[taken])) == RP_OK)
        taken++;
    if (RP__UNLIKELY(qp->sends.issued != qp->sends.posted))
        rp__send_queue_advance(qp);
    wake_daemon(device);
    rp__unlock(&device->lock, hold);
    if (posted != NULL)
        *posted = taken;
    return status;
}

/* Frees a piece's room, copying out what it fetched if it `succeeded`. Returns how it ended. */
static rp_wc_status unstage(struct proxy_qp *qp, struct piece *piece, rp_wc_status status)
{
    if (status == RP_WC_SUCCESS && (piece->flags & PIECE_FETCH) != 0) {
        const struct buffer buffer = buffer_of(qp, &request_at(&qp->sends, piece->request)->wr);
        if (!rp__buffer_valid(&buffer) ||
            !rp__buffer_unstage(&buffer, piece->offset, piece->length, &piece->stage)) {
            status = RP_WC_LOC_PROT_ERR;
            rp__proxy_qp_condemn(qp);
        }
    }
    qp->sends.staged_bytes -= piece->length;
    rp__stage_give(&piece->stage);
    return status;
}

RP__INLINE struct piece *retire_oldest(struct proxy_qp *qp, rp_wc_status *status)
{
    struct send_queue *queue = &qp->sends;
    struct piece *piece = &queue->pieces[queue->oldest_piece++ & queue->mask];
    queue->fetches -= (piece->flags & PIECE_FETCH) != 0;
    queue->unreported -= (piece->flags & PIECE_EAGER) == 0;
    if ((piece->flags & PIECE_STAGED) != 0)
        *status = unstage(qp, piece, *status);
    return piece;
}

static bool is_reported(const struct send_queue *queue, uint32_t request)
{
    return (int32_t)(request - queue->reported) < 0;
}

/* A request fails once, with its first piece that does, and the rest of it is never issued. */
RP__COLD static void fail(struct proxy_qp *qp, const struct piece *piece, rp_wc_status status,
                          uint32_t vendor_error)
{
    struct send_queue *queue = &qp->sends;
    if (status == RP_WC_LOC_PROT_ERR && (piece->flags & PIECE_TOO_LONG) != 0)
        status = RP_WC_LOC_LEN_ERR;
    if (!is_reported(queue, piece->request)) {
        queue->issued += piece->request == queue->issued;
        rp__proxy_qp_note_failure(qp, status, true);
        report(qp, piece,
               &(rp_wc){.status = status, .vendor_error = vendor_error, .qp_num = qp->number});
    } else if (status != RP_WC_FLUSH_ERR) {
        /* It was completed eagerly, so an event is the only way left to tell. */
        rp__proxy_qp_note_failure(qp, status, true);
        rp__raise_object_event(&qp->base.object, RP_EVENT_QP_FATAL);
    }
}

void rp__send_queue_complete(struct proxy_qp *qp, uint32_t place, rp_wc *wc)
{
    struct send_queue *queue = &qp->sends;
    const uint32_t earlier = (place - queue->oldest_piece) & TAG_PLACE_MASK;
    if (RP__UNLIKELY(earlier >= queue->next_piece - queue->oldest_piece))
        return; /* from before a reset */
    /* Pieces before it had no completion of their own, and so succeeded. */
    for (uint32_t i = 0; i <= earlier; i++) {
        rp_wc_status status = i == earlier ? wc->status : RP_WC_SUCCESS;
        if (RP__UNLIKELY(qp->spoiled))
            status = RP_WC_FLUSH_ERR;
        const struct piece *piece = retire_oldest(qp, &status);
        if (RP__UNLIKELY(status != RP_WC_SUCCESS)) {
            fail(qp, piece, status, wc->vendor_error);
        } else if (i == earlier && (piece->flags & (PIECE_WANTED | PIECE_EAGER)) == PIECE_WANTED) {
            if ((piece->flags & PIECE_STAGED) != 0)
                wc->length = piece->offset + piece->length;
            report(qp, piece, wc);
        }
    }
}

void rp__send_queue_clear(struct proxy_qp *qp, bool flush)
{
    struct send_queue *queue = &qp->sends;
    while (queue->oldest_piece != queue->next_piece) {
        rp_wc_status status = RP_WC_FLUSH_ERR;
        const struct piece *piece = retire_oldest(qp, &status);
        if (flush)
            fail(qp, piece, status, 0);
    }
    while (flush && queue->issued != queue->posted) {
        const struct piece whole = {.id = request_at(queue, queue->issued)->wr.id,
                                    .request = queue->issued};
        fail(qp, &whole, RP_WC_FLUSH_ERR, 0);
    }
    rp__list_remove(&queue->stalled);
    if (flush)
        return;
    queue->issued = queue->reported = queue->released = queue->posted;
    rp__proxy_cq_disown(send_cq(qp), qp);
}
