#include "proxy/client/send.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/api.h"
#include "proxy/client/memory.h"
#include "proxy/client/qp.h"
#include "proxy/client/rings.h"

/* An SQE's `end`. No handle has this value. */
#define NEVER_DEFERRED UINT32_MAX

enum fragment_flag {
    FRAGMENT_WANTED = 0x1, /* it ends a request whose success the caller is to hear of */
    FRAGMENT_FETCH = 0x2,
    FRAGMENT_STAGED = 0x4,
    FRAGMENT_EAGER = 0x8,
    FRAGMENT_TOO_LONG = 0x10,
    FRAGMENT_SPARE_CQE = 0x20, /* it is signalled, and takes no room in the caller's CQ */
};

rp_status rp__send_queue_init(struct proxy_qp *qp, uint32_t real_depth)
{
    struct send_queue *queue = &qp->sends;
    const rp_qp_attr *attr = &qp->base.attr;
    const size_t slots = rp__next_power_of_two(real_depth);
    queue->pd = qp->base.pd->object.id;
    queue->real_depth = real_depth;
    queue->mask = (uint32_t)slots - 1;
    queue->next_fragment = queue->oldest_fragment = 0U - real_depth; /* so every run wraps */
    queue->fragments = malloc(slots * sizeof(struct fragment) + rp__sq_size(attr));
    if (queue->fragments == NULL)
        return rp__fail_errno(ENOMEM, "cannot make a send queue of depth %u", attr->send_depth);
    rp__sq_init(&queue->sq, attr, (uint8_t *)(queue->fragments + slots));
    return RP_OK;
}

static bool check_buffers(const struct proxy_qp *qp, const rp_send_wr *wr, struct rp__iov *iov)
{
    return rp__iov_of_send(iov, &device_of(&qp->base.object)->regions, qp->sends.pd, wr);
}

static uint32_t deferred_ah(const struct send_queue *queue)
{
    return rp__sq_entry(&queue->sq, queue->sq.started)->end;
}

static void finish_issuing(struct send_queue *queue)
{
    queue->sq.started++;
    queue->issued_bytes = 0;
}

RP__INLINE struct proxy_cq *send_cq(const struct proxy_qp *qp)
{
    return (struct proxy_cq *)qp->base.attr.send_cq;
}

RP__INLINE uint32_t fragments_free(const struct send_queue *queue)
{
    return queue->real_depth - (queue->next_fragment - queue->oldest_fragment);
}

RP__INLINE uint32_t wanted_flag(const struct proxy_qp *qp, const rp_send_wr *wr)
{
    return rp__sq_signals(&qp->sends.sq, wr) ? FRAGMENT_WANTED : 0;
}

/* A fenced request may send what an earlier read brought, which a copy made now would miss. */
RP__INLINE bool may_issue(const struct proxy_qp *qp, const rp_send_wr *wr)
{
    return fragments_free(&qp->sends) != 0 && !qp->error_pending && send_cq(qp)->spare_cqes != 0 &&
           (rp__rq_count(&qp->receives.rq) == 0 || !qp->receives.precedes_sends) &&
           ((wr->flags & RP_SEND_FENCE) == 0 || qp->sends.fetches == 0);
}

RP__INLINE void encode_head(const struct proxy_qp *qp, const rp_send_wr *wr, uint32_t ah,
                            struct rp__proxy_post *post)
{
    post->queue = qp->handle;
    post->tag = make_tag(TAG_SEND, qp->sends.next_fragment);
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

/* Returns the entry's length. Its `count` SGEs are in place. */
RP__INLINE size_t encode_tail(const rp_send_wr *wr, uint32_t count, struct rp__proxy_post *post)
{
    if (RP__LIKELY(!rp__opcode_is_atomic(wr->opcode)))
        return RP__POST_HEAD + count * sizeof(rp_sge);
    post->atomic.operand = wr->operand;
    post->atomic.compare = wr->compare;
    return RP__POST_ATOMIC_SIZE;
}

/* The ring has room. Fetches are always signalled, so that a fence can tell when they are over. */
RP__INLINE struct fragment *emit(struct proxy_qp *qp, const rp_send_wr *wr, union rp__entry *entry,
                                 size_t length, uint32_t flags)
{
    struct send_queue *queue = &qp->sends;
    if (rp__opcode_fetches(wr->opcode)) {
        flags |= FRAGMENT_FETCH;
        queue->fetches++;
    }
    if ((flags & FRAGMENT_WANTED) != 0 ||
        (flags & (FRAGMENT_FETCH | FRAGMENT_STAGED)) == FRAGMENT_FETCH)
        entry->post.flags |= RP_SEND_SIGNALED;
    if ((flags & (FRAGMENT_WANTED | FRAGMENT_EAGER)) != FRAGMENT_WANTED &&
        RP__UNLIKELY((entry->post.flags & RP_SEND_SIGNALED) != 0)) {
        flags |= FRAGMENT_SPARE_CQE;
        send_cq(qp)->spare_cqes--;
    }
    rp__ring_write(&device_of(&qp->base.object)->posts, RP__ENTRY_SEND, entry, length);
    struct fragment *fragment = &queue->fragments[queue->next_fragment++ & queue->mask];
    fragment->request = queue->sq.started;
    fragment->flags = flags;
    queue->unreported += (flags & FRAGMENT_EAGER) == 0;
    return fragment;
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
        const int count =
            translate_sges(device, qp->sends.pd, wr->sges, wr->sge_count, entry.post.sges);
        if (RP__UNLIKELY(count < 0))
            return NEEDS_STAGING;
        length = encode_tail(wr, (uint32_t)count, &entry.post);
    }
    if (!has_room_to_post(device, length))
        return NO_ROOM;
    encode_head(qp, wr, ah, &entry.post);
    emit(qp, wr, &entry, length, wanted_flag(qp, wr));
    qp->sends.sq.started++;
    return ISSUED;
}

/* Ends a request with a fragment that the device will fail, or flush. */
static void issue_invalid(struct proxy_qp *qp, const struct rp__deferred *request, uint32_t flags)
{
    union rp__entry entry;
    const rp_send_wr *wr = &request->wr;
    encode_head(qp, wr, deferred_ah(&qp->sends), &entry.post);
    entry.post.sges[0] = invalid_sge(((struct proxy_pd *)qp->base.pd)->sends.home, request->length);
    emit(qp, wr, &entry, encode_tail(wr, 1, &entry.post), flags | wanted_flag(qp, wr));
    finish_issuing(&qp->sends);
}

/* A completion implies that all earlier requests are done with their buffers. So a request may
 * complete as soon as it is copied only if those before it were copied too. */
static uint32_t eager_flag(const struct proxy_qp *qp, const rp_send_wr *wr)
{
    const bool eager = device_of(&qp->base.object)->staging.eager_completion &&
                       !rp__opcode_fetches(wr->opcode) && qp->sends.unreported == 0 &&
                       qp->base.state == RP_QP_RTS;
    return eager ? FRAGMENT_EAGER : 0;
}

static void report(struct proxy_qp *qp, const struct fragment *fragment, rp_wc *wc)
{
    struct rp__sq *sq = &qp->sends.sq;
    wc->id = rp__sq_entry(sq, fragment->request)->id;
    sq->completed = fragment->request + 1;
    rp__swcq_push(&send_cq(qp)->queue, wc, wc->status != RP_WC_SUCCESS, &sq->released,
                  sq->completed);
}

static void finish_copying(struct proxy_qp *qp, const rp_send_wr *wr,
                           const struct fragment *fragment)
{
    finish_issuing(&qp->sends);
    if ((fragment->flags & (FRAGMENT_EAGER | FRAGMENT_WANTED)) ==
        (FRAGMENT_EAGER | FRAGMENT_WANTED))
        report(qp, fragment,
               &(rp_wc){.opcode = wr->opcode >= RP_OP_WRITE ? RP_WC_WRITE : RP_WC_SEND,
                        .qp_num = qp->number});
}

static bool issue_gathered(struct proxy_device *device, struct proxy_qp *qp,
                           const struct rp__deferred *request, struct rp__iov *iov)
{
    const rp_send_wr *wr = &request->wr;
    const size_t length = RP__POST_HEAD + request->length;
    if (!has_room_to_post(device, length))
        return false;
    union rp__entry entry;
    encode_head(qp, wr, deferred_ah(&qp->sends), &entry.post);
    entry.post.flags |= RP_SEND_INLINE;
    rp__iov_gather(iov, entry.post.bytes, request->length);
    finish_copying(qp, wr, emit(qp, wr, &entry, length, wanted_flag(qp, wr) | eager_flag(qp, wr)));
    return true;
}

static bool is_divisible(rp_opcode opcode)
{
    return opcode == RP_OP_WRITE || opcode == RP_OP_READ;
}

static uint32_t next_length(const struct proxy_qp *qp, const struct rp__deferred *request)
{
    const uint32_t left = request->length - qp->sends.issued_bytes;
    return is_divisible(request->wr.opcode)
               ? RP__MIN(left, device_of(&qp->base.object)->staging.segment_size)
               : left;
}

static bool take_bounce(struct proxy_device *device, struct proxy_qp *qp,
                        const struct rp__deferred *request, struct bounce *bounce)
{
    const struct rp__proxy_staging *staging = &device->staging;
    const uint64_t share = is_divisible(request->wr.opcode)
                               ? (uint64_t)staging->segment_size * staging->segments_in_flight
                               : staging->pool_size / 2;
    const uint32_t length = next_length(qp, request);
    const uint64_t held = qp->sends.staged_bytes;
    return (held == 0 || held + length <= share) &&
           rp__bounce_take(device, &((struct proxy_pd *)qp->base.pd)->sends, length, held == 0,
                           bounce);
}

/* Only a completion frees bounce buffers, so signal a segment if the next might have to wait. */
static bool needs_signal(struct proxy_device *device, struct proxy_qp *qp,
                         const struct rp__deferred *request)
{
    const uint32_t rate = request->wr.opcode == RP_OP_READ ? device->staging.read_signal_rate
                                                           : device->staging.write_signal_rate;
    struct bounce next;
    if (qp->sends.issued_bytes == request->length || ++qp->sends.unsignalled >= rate ||
        fragments_free(&qp->sends) < 2 ||
        !rp__ring_has_room(&device->posts, 1 + rp__entry_cells(RP__POST_ATOMIC_SIZE)) ||
        !take_bounce(device, qp, request, &next))
        return true;
    rp__bounce_give(&next);
    return false;
}

static void issue_staged(struct proxy_device *device, struct proxy_qp *qp,
                         struct rp__deferred *request, struct rp__iov *iov, struct bounce bounce)
{
    const rp_send_wr *wr = &request->wr;
    const uint32_t offset = qp->sends.issued_bytes;
    const uint32_t length = next_length(qp, request);
    if (!rp__opcode_fetches(wr->opcode) &&
        !rp__bounce_copy(&bounce, INTO_BOUNCE, iov, offset, length)) {
        rp__bounce_give(&bounce);
        issue_invalid(qp, request, 0);
        return;
    }
    if (rp__opcode_fetches(wr->opcode))
        note_staged_targets(device, wr->sges, wr->sge_count, send_cq(qp)->handle);
    qp->sends.issued_bytes += length;
    qp->sends.staged_bytes += length;
    const bool last = qp->sends.issued_bytes == request->length;
    union rp__entry entry;
    encode_head(qp, wr, deferred_ah(&qp->sends), &entry.post);
    if (offset != 0)
        entry.post.remote_addr += offset;
    if (needs_signal(device, qp, request)) {
        entry.post.flags |= RP_SEND_SIGNALED;
        qp->sends.unsignalled = 0;
    }
    entry.post.sges[0] = rp__bounce_sge(&bounce, length);
    struct fragment *fragment =
        emit(qp, wr, &entry, encode_tail(wr, 1, &entry.post),
             FRAGMENT_STAGED | eager_flag(qp, wr) | (last ? wanted_flag(qp, wr) : 0));
    fragment->offset = offset;
    fragment->length = length;
    fragment->bounce = bounce;
    request->wr.flags &= ~RP_SEND_FENCE; /* the rest must not wait for this segment */
    if (last)
        finish_copying(qp, wr, fragment);
    else
        wake_daemon(device);
}

static bool cannot_ever_fit(const struct proxy_device *device, const struct proxy_qp *qp,
                            const struct rp__deferred *request)
{
    const struct pool *pool = &((const struct proxy_pd *)qp->base.pd)->sends;
    const uint32_t length = next_length(qp, request);
    return length > device->staging.pool_size && pool->refused != 0 && length >= pool->refused &&
           rp__list_empty(&pool->extras);
}

/* Issues the oldest request's next fragment, if it can. */
static bool issue_next(struct proxy_device *device, struct proxy_qp *qp)
{
    struct rp__deferred *request = rp__sq_deferred(&qp->sends.sq, qp->sends.sq.started);
    const rp_send_wr *wr = &request->wr;
    if (!may_issue(qp, wr))
        return false;
    const enum outcome outcome =
        qp->sends.issued_bytes != 0
            ? NEEDS_STAGING
            : issue_plain(device, qp, wr, deferred_ah(&qp->sends), request->length);
    if (outcome != NEEDS_STAGING)
        return outcome == ISSUED;
    if (!has_room_to_post(device, RP__POST_ATOMIC_SIZE))
        return false;
    struct rp__iov iov;
    struct bounce bounce;
    if (qp->base.state == RP_QP_ERROR || !check_buffers(qp, wr, &iov))
        issue_invalid(qp, request, 0);
    else if (!rp__opcode_fetches(wr->opcode) && request->length <= qp->sends.inline_limit)
        return issue_gathered(device, qp, request, &iov);
    else if (take_bounce(device, qp, request, &bounce))
        issue_staged(device, qp, request, &iov, bounce);
    else if (cannot_ever_fit(device, qp, request))
        issue_invalid(qp, request, FRAGMENT_TOO_LONG);
    else
        return false;
    return true;
}

void rp__send_queue_advance(struct proxy_qp *qp)
{
    struct proxy_device *device = device_of(&qp->base.object);
    struct send_queue *queue = &qp->sends;
    while (queue->sq.started != queue->sq.tail && issue_next(device, qp))
        continue;
    if (queue->sq.started == queue->sq.tail) {
        rp__list_remove(&queue->stalled);
    } else if (!rp__list_linked(&queue->stalled)) {
        rp__count(&qp->base.counters.stalls[RP__STALL_TRANSPORT], 1);
        rp__list_append(&device->stalled_sends, &queue->stalled);
    }
}

/* A request that the device will refuse is deferred, so that its SGEs can explain the failure. */
RP__INLINE bool has_valid_sges(const struct proxy_device *device, const struct proxy_qp *qp,
                               const rp_send_wr *wr)
{
    const uint32_t access = rp__opcode_fetches(wr->opcode) ? RP_ACCESS_LOCAL_WRITE : 0;
    for (uint32_t i = 0; i < wr->sge_count && (wr->flags & RP_SEND_INLINE) == 0; i++)
        if (rp__sge_check(&device->regions, qp->sends.pd, &wr->sges[i], access) == NULL)
            return false;
    return true;
}

RP__INLINE rp_status post_one(struct proxy_device *device, struct proxy_qp *qp,
                              const rp_send_wr *wr)
{
    struct rp__sq *sq = &qp->sends.sq;
    uint32_t length = 0;
    RP__TRY(rp__sq_admit(sq, &qp->base, wr, &length));
    const uint32_t ah =
        qp->base.attr.type == RP_QP_UD ? ((const struct proxy_ah *)wr->ah)->handle : 0;
    if (RP__LIKELY(sq->started == sq->tail && may_issue(qp, wr) && has_valid_sges(device, qp, wr) &&
                   issue_plain(device, qp, wr, ah, length) == ISSUED)) {
        rp__sq_append(sq, wr, NEVER_DEFERRED);
    } else {
        rp__sq_defer(sq, wr, length);
        rp__sq_entry(sq, sq->tail - 1)->end = ah;
    }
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
    if (RP__UNLIKELY(qp->sends.sq.started != qp->sends.sq.tail))
        rp__send_queue_advance(qp);
    wake_daemon(device);
    rp__unlock(&device->lock, hold);
    if (posted != NULL)
        *posted = taken;
    return status;
}

uint32_t rp__proxy_sends_held(rp_qp *base)
{
    struct proxy_device *device = device_of(&base->object);
    const struct rp__sq *sq = &((struct proxy_qp *)base)->sends.sq;
    rp__lock_hold hold = rp__lock(&device->lock);
    const uint32_t held = sq->tail - sq->released;
    rp__unlock(&device->lock, hold);
    return held;
}

/* Frees a fragment's room, copying out what it fetched if it succeeded. Returns how it ended. */
static rp_wc_status unstage(struct proxy_qp *qp, struct fragment *fragment, rp_wc_status status)
{
    if (status == RP_WC_SUCCESS && (fragment->flags & FRAGMENT_FETCH) != 0) {
        struct rp__iov iov;
        if (!check_buffers(qp, &rp__sq_deferred(&qp->sends.sq, fragment->request)->wr, &iov) ||
            !rp__bounce_copy(&fragment->bounce, OUT_OF_BOUNCE, &iov, fragment->offset,
                             fragment->length)) {
            status = RP_WC_LOC_PROT_ERR;
            rp__proxy_qp_fail_locally(qp);
        }
    }
    qp->sends.staged_bytes -= fragment->length;
    rp__bounce_give(&fragment->bounce);
    return status;
}

RP__INLINE struct fragment *retire_oldest(struct proxy_qp *qp, rp_wc_status *status)
{
    struct send_queue *queue = &qp->sends;
    struct fragment *fragment = &queue->fragments[queue->oldest_fragment++ & queue->mask];
    queue->fetches -= (fragment->flags & FRAGMENT_FETCH) != 0;
    queue->unreported -= (fragment->flags & FRAGMENT_EAGER) == 0;
    if (RP__UNLIKELY((fragment->flags & FRAGMENT_SPARE_CQE) != 0))
        send_cq(qp)->spare_cqes++;
    if ((fragment->flags & FRAGMENT_STAGED) != 0)
        *status = unstage(qp, fragment, *status);
    return fragment;
}

static bool is_reported(const struct send_queue *queue, uint32_t request)
{
    return (int32_t)(request - queue->sq.completed) < 0;
}

/* The daemon passes on only the status: what its device says may concern another client. */
static struct rp__cause explain(const struct proxy_qp *qp, const struct fragment *fragment,
                                rp_wc_status status)
{
    const struct rp__sq *sq = &qp->sends.sq;
    const struct rp__deferred *request = rp__sq_deferred(sq, fragment->request);
    if (status == RP_WC_LOC_LEN_ERR && (fragment->flags & FRAGMENT_TOO_LONG) != 0)
        return rp__cause("the daemon has no room to stage its %u bytes; use rp_mr_alloc() memory",
                         request->length);
    if (status == RP_WC_LOC_PROT_ERR && rp__sq_entry(sq, fragment->request)->end != NEVER_DEFERRED)
        return rp__send_explain(&device_of(&qp->base.object)->regions, qp->sends.pd, &request->wr);
    return rp__cause_of_status(&qp->base, status);
}

static void record_failure(struct proxy_qp *qp, const struct fragment *fragment,
                           rp_wc_status status)
{
    const struct rp__sqe *sqe = rp__sq_entry(&qp->sends.sq, fragment->request);
    if (is_reported(&qp->sends, fragment->request))
        rp__failure_record(&qp->base, RP_WC_FLUSH_ERR, "a request that had completed early",
                           rp__cause_of_status(&qp->base, status).text);
    else
        rp__failure_record(&qp->base, status, rp__subject_request(sqe->id, sqe->opcode).text,
                           explain(qp, fragment, status).text);
}

/* A request fails once, with its first fragment that does, and the rest of it is never issued. */
RP__COLD static void fail(struct proxy_qp *qp, const struct fragment *fragment, rp_wc_status status,
                          uint32_t vendor_error)
{
    struct send_queue *queue = &qp->sends;
    if (status == RP_WC_LOC_PROT_ERR && (fragment->flags & FRAGMENT_TOO_LONG) != 0)
        status = RP_WC_LOC_LEN_ERR;
    if (status != RP_WC_FLUSH_ERR)
        record_failure(qp, fragment, status);
    if (!is_reported(queue, fragment->request)) {
        if (fragment->request == queue->sq.started)
            finish_issuing(queue);
        rp__proxy_qp_note_failure(qp, status, true);
        report(qp, fragment,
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
    const uint32_t earlier = (place - queue->oldest_fragment) & TAG_PLACE_MASK;
    if (RP__UNLIKELY(earlier >= queue->next_fragment - queue->oldest_fragment))
        return; /* from before a reset */
    /* Pieces before it had no completion of their own, and so succeeded. */
    for (uint32_t i = 0; i <= earlier; i++) {
        rp_wc_status status = i == earlier ? wc->status : RP_WC_SUCCESS;
        if (RP__UNLIKELY(qp->failed_locally))
            status = RP_WC_FLUSH_ERR;
        const struct fragment *fragment = retire_oldest(qp, &status);
        if (RP__UNLIKELY(status != RP_WC_SUCCESS)) {
            fail(qp, fragment, status, wc->vendor_error);
        } else if (i == earlier &&
                   (fragment->flags & (FRAGMENT_WANTED | FRAGMENT_EAGER)) == FRAGMENT_WANTED) {
            if ((fragment->flags & FRAGMENT_STAGED) != 0)
                wc->length = fragment->offset + fragment->length;
            report(qp, fragment, wc);
        }
    }
}

void rp__send_queue_clear(struct proxy_qp *qp, bool flush)
{
    struct send_queue *queue = &qp->sends;
    while (queue->oldest_fragment != queue->next_fragment) {
        rp_wc_status status = RP_WC_FLUSH_ERR;
        const struct fragment *fragment = retire_oldest(qp, &status);
        if (flush)
            fail(qp, fragment, status, 0);
    }
    while (flush && queue->sq.started != queue->sq.tail)
        fail(qp, &(struct fragment){.request = queue->sq.started}, RP_WC_FLUSH_ERR, 0);
    rp__list_remove(&queue->stalled);
    queue->issued_bytes = 0;
    if (!flush)
        rp__sq_reset(&queue->sq);
}
