#include "proxy/client/receive.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/api.h"
#include "base/sleep.h"
#include "proxy/client/memory.h"
#include "proxy/client/qp.h"
#include "proxy/client/rings.h"

#define SLOT_MASK (QUEUE_DEPTH_MAX - 1)
/* With this many receives posted, an RC peer does not miss one that is still in the ring. */
#define CUSHION 16
#define HANDOVER_SPINS 1000
#define SPINS_PER_YIELD 64
#define HANDOVER_SLEEP_NS (50 * RP__NS_PER_US)
#define HANDOVER_TIMEOUT_NS RP__NS_PER_S

struct receive {
    struct rp__list node;
    uint64_t id;
    uint32_t place;
    uint32_t staged_length;
    bool issued;
    struct bounce bounce;
    uint32_t sge_count;
    rp_sge sges[];
};

static bool retries_after_rnr(const struct proxy_device *device)
{
    return (device->base.info.caps & RP_CAP_RNR_RETRY) != 0;
}

rp_status rp__recv_queue_init(struct recv_queue *queue, rp_pd *pd, uint32_t depth, uint32_t max_sge)
{
    queue->pd = (struct proxy_pd *)pd;
    queue->precedes_sends |= !retries_after_rnr(device_of(&pd->object));
    queue->stride = sizeof(struct receive) + max_sge * sizeof(rp_sge);
    rp__list_init(&queue->free_slots);
    rp__list_init(&queue->issued_slots);
    queue->slots = malloc(depth * queue->stride + rp__rq_size(depth, max_sge));
    if (queue->slots == NULL)
        return rp__fail_errno(ENOMEM, "cannot make a receive queue of depth %u", depth);
    rp__rq_init(&queue->rq, pd, depth, max_sge, queue->slots + depth * queue->stride);
    return RP_OK;
}

static struct receive *slot_at(const struct recv_queue *queue, uint32_t slot)
{
    return (struct receive *)(void *)(queue->slots + slot * queue->stride);
}

/* The slot that was freed last, which is the likeliest to be in cache. */
static struct receive *next_slot(struct recv_queue *queue)
{
    if (rp__list_empty(&queue->free_slots)) {
        struct receive *receive = slot_at(queue, queue->fresh);
        *receive = (struct receive){.place = queue->fresh++};
        rp__list_append(&queue->free_slots, &receive->node);
    }
    return RP__CONTAINER(queue->free_slots.prev, struct receive, node);
}

/* An SRQ's ring counts only what has not been issued, so its depth shrinks by what has. */
static void set_issued(struct recv_queue *queue, struct receive *receive, bool issued)
{
    const uint32_t change = issued ? 1 : UINT32_MAX;
    receive->issued = issued;
    rp__list_remove(&receive->node);
    rp__list_append(issued ? &queue->issued_slots : &queue->free_slots, &receive->node);
    queue->issued += change;
    if (queue->qp == NULL)
        queue->rq.depth -= change;
}

static void release(struct recv_queue *queue, struct receive *receive)
{
    if (receive->bounce.chunk != NULL) {
        rp__bounce_give(&receive->bounce);
        queue->staged--;
    }
    receive->place = (receive->place + QUEUE_DEPTH_MAX) & TAG_PLACE_MASK;
    set_issued(queue, receive, false);
}

static bool check_buffers(const struct recv_queue *queue, const struct receive *receive,
                          struct rp__iov *iov)
{
    return rp__iov_check(iov, &device_of(&queue->pd->base.object)->regions, queue->rq.pd,
                         receive->sges, receive->sge_count, RP_ACCESS_LOCAL_WRITE);
}

/* Gives the SGE to post in place of the caller's. False if the receive must wait for room. */
static bool stage(struct proxy_device *device, struct recv_queue *queue, const struct rp__rqe *rqe,
                  struct receive *receive, rp_sge *sge)
{
    struct pool *pool = &queue->pd->receives;
    struct rp__iov iov;
    uint32_t length = (uint32_t)RP__MIN(rp__sge_bytes(rqe->sges, rqe->sge_count), INT32_MAX);
    if ((queue->qp != NULL && queue->qp->base.state == RP_QP_ERROR) ||
        !check_buffers(queue, receive, &iov)) {
        *sge = invalid_sge(queue->pd->sends.home, length);
        return true;
    }
    /* If the daemon has no room for so much, only a message that long needs to fail. */
    if (pool->refused != 0 && length >= pool->refused)
        length = (uint32_t)RP__MIN(length, device->staging.pool_size);
    if (!rp__bounce_take(device, pool, length, queue->staged == 0 || queue->precedes_sends,
                         &receive->bounce))
        return false;
    note_staged_targets(
        device, rqe->sges, rqe->sge_count,
        queue->qp != NULL ? ((struct proxy_cq *)queue->qp->base.attr.recv_cq)->handle : 0);
    queue->staged++;
    receive->staged_length = length;
    *sge = rp__bounce_sge(&receive->bounce, length);
    const struct proxy_mr *mr = rp__handles_find(&device->mrs, rqe->sges[0].lkey);
    if (receive->bounce.chunk == pool->home && mr != NULL && mr->base.pd == &queue->pd->base &&
        mr->memory == NULL && mr->handle != 0)
        sge->lkey = mr->real_lkey;
    return true;
}

/* Issues the oldest receive that waits, if it can. */
static bool issue_next(struct proxy_device *device, struct recv_queue *queue)
{
    const struct rp__rqe *rqe = rp__rq_entry(&queue->rq, queue->rq.head);
    if (RP__UNLIKELY(queue->qp != NULL && queue->qp->error_pending) ||
        !has_room_to_post(device, RP__POST_HEAD + RP__MAX(rqe->sge_count, 1) * sizeof(rp_sge)))
        return false;
    struct receive *receive = next_slot(queue);
    receive->sge_count = rqe->sge_count;
    for (uint32_t i = 0; i < rqe->sge_count; i++)
        receive->sges[i] = rqe->sges[i];
    union rp__entry entry;
    memset(&entry, 0, RP__POST_HEAD);
    int count = translate_sges(device, queue->rq.pd, rqe->sges, rqe->sge_count, entry.post.sges);
    if (count < 0) {
        if (!stage(device, queue, rqe, receive, entry.post.sges))
            return false;
        count = 1;
    }
    entry.post.queue = queue->handle;
    entry.post.tag = make_tag(queue->qp != NULL ? TAG_RECV : TAG_SRQ, receive->place);
    rp__ring_write(&device->posts, queue->qp != NULL ? RP__ENTRY_RECV : RP__ENTRY_SRQ_RECV, &entry,
                   RP__POST_HEAD + (size_t)count * sizeof(rp_sge));
    receive->id = rqe->id;
    set_issued(queue, receive, true);
    rp__rq_consume(&queue->rq, 1);
    return true;
}

void rp__recv_queue_advance(struct recv_queue *queue)
{
    struct proxy_device *device = device_of(&queue->pd->base.object);
    while (rp__rq_count(&queue->rq) != 0 && issue_next(device, queue))
        continue;
    if (rp__rq_count(&queue->rq) == 0) {
        rp__list_remove(&queue->stalled);
    } else if (!rp__list_linked(&queue->stalled)) {
        if (queue->qp != NULL)
            rp__count(&queue->qp->base.counters.stalls[RP__STALL_TRANSPORT], 1);
        rp__list_append(&device->stalled_receives, &queue->stalled);
    }
}

static bool handed_over(const struct proxy_device *device, uint32_t position)
{
    return (int32_t)(rp__ring_consumed(&device->shared->posts) - position) >= 0;
}

/* False if the daemon does not take the posts in time. It is then not waited for again until it
 * has taken some. */
static bool await_handover(struct proxy_device *device, uint32_t position)
{
    for (uint32_t round = 1; round < HANDOVER_SPINS; round++) {
        if (handed_over(device, position))
            return true;
        if (round % SPINS_PER_YIELD != 0 || !rp__proxy_yield_to_daemon(device))
            rp__cpu_relax();
    }
    const uint64_t deadline = rp__now_ns() + HANDOVER_TIMEOUT_NS;
    while (!handed_over(device, position) && !device->base.lost) {
        const uint32_t consumed = rp__ring_consumed(&device->shared->posts);
        if (consumed == device->stalled_at || rp__now_ns() >= deadline) {
            device->stalled_at = consumed;
            return false;
        }
        rp__pause(HANDOVER_SLEEP_NS);
    }
    return !device->base.lost;
}

/* Programs tell a peer that a receive is posted, by any means, as soon as the call returns. So if
 * the peer could miss it, which `urgent` says, this waits until the daemon has given it to the
 * device. It releases the lock. */
static void hand_over(struct proxy_device *device, struct recv_queue *queue, rp__lock_hold hold,
                      bool urgent)
{
    if (RP__UNLIKELY(queue->pd->receives.wanted != 0)) {
        rp__unlock(&device->lock, hold);
        rp__cancel_defer();
        rp__device_relock(&device->base);
        rp__pool_await_growth(&queue->pd->receives);
        rp__device_unlock(&device->base);
        rp__cancel_allow();
        hold = rp__lock(&device->lock);
    }
    for (;;) {
        const uint32_t position = device->posts.position;
        const bool ring_was_full = RP__UNLIKELY(device->needs_room) && queue->precedes_sends &&
                                   rp__rq_count(&queue->rq) != 0;
        rp__unlock(&device->lock, hold);
        if (!(urgent || ring_was_full) || !await_handover(device, position) || !ring_was_full)
            return;
        hold = rp__lock(&device->lock);
        rp__proxy_advance(device);
    }
}

static bool could_run_dry(const struct proxy_device *device, const struct recv_queue *queue)
{
    return rp__recv_queue_count(queue) < CUSHION || !retries_after_rnr(device);
}

rp_status rp__proxy_post_recv(rp_qp *base, const rp_recv_wr *wrs, uint32_t count, uint32_t *posted)
{
    struct recv_queue *queue = &((struct proxy_qp *)base)->receives;
    struct proxy_device *device = device_of(&base->object);
    rp__lock_hold hold = rp__lock(&device->lock);
    /* Before RTR no peer can send, and the call that changes that takes the ring's posts first. */
    const bool listening = base->state != RP_QP_INIT || ((struct proxy_qp *)base)->dialled;
    const bool urgent = listening && (could_run_dry(device, queue) || base->attr.type != RP_QP_RC);
    uint32_t taken = 0;
    const rp_status status = rp__rq_post(&queue->rq, base, wrs, count, &taken);
    rp__recv_queue_advance(queue);
    wake_daemon(device);
    if ((base->attr.flags & RP_QP_CREDITED_RECV) != 0)
        rp__unlock(&device->lock, hold);
    else
        hand_over(device, queue, hold, urgent && taken != 0);
    if (posted != NULL)
        *posted = taken;
    return status;
}

rp_status rp__proxy_post_srq_recv(rp_srq *base, const rp_recv_wr *wrs, uint32_t count,
                                  uint32_t *posted)
{
    struct recv_queue *queue = &((struct proxy_srq *)base)->receives;
    struct proxy_device *device = device_of(&base->object);
    rp__lock_hold hold = rp__lock(&device->lock);
    const bool urgent = could_run_dry(device, queue);
    const rp_status status = rp__rq_post_shared(&queue->rq, wrs, count, posted);
    rp__recv_queue_advance(queue);
    wake_daemon(device);
    hand_over(device, queue, hold, urgent && *posted != 0);
    return status;
}

static bool unstage(const struct recv_queue *queue, const struct receive *receive, const rp_wc *wc)
{
    if (receive->bounce.chunk == NULL || wc->opcode != RP_WC_RECV || wc->length == 0)
        return true;
    struct rp__iov iov;
    return check_buffers(queue, receive, &iov) &&
           rp__bounce_copy(&receive->bounce, OUT_OF_BOUNCE, &iov, 0,
                           RP__MIN(wc->length, receive->staged_length));
}

static RP__COLD void record_failure(const struct recv_queue *queue, const struct receive *receive,
                                    struct proxy_qp *qp, rp_wc_status status)
{
    struct rp__cause cause = rp__cause_of_status(&qp->base, status);
    if (status == RP_WC_LOC_LEN_ERR)
        cause = rp__cause("the message is longer than the %" PRIu64 " bytes that the receive holds",
                          receive->bounce.chunk != NULL
                              ? receive->staged_length
                              : rp__sge_bytes(receive->sges, receive->sge_count));
    else if (status == RP_WC_LOC_PROT_ERR)
        cause = rp__sges_explain(&device_of(&qp->base.object)->regions, queue->rq.pd, receive->sges,
                                 receive->sge_count, RP_ACCESS_LOCAL_WRITE);
    if (status == RP_WC_LOC_LEN_ERR && qp->base.attr.type == RP_QP_UD)
        rp__failure_record_datagram(&qp->base, receive->id, cause.text);
    else if (status != RP_WC_FLUSH_ERR)
        rp__failure_record(&qp->base, status, rp__subject_receive(receive->id).text, cause.text);
}

/* `qp` and `cq` are null if they have been destroyed since an SRQ's buffer was used. */
static void finish(struct recv_queue *queue, struct receive *receive, struct proxy_qp *qp,
                   struct proxy_cq *cq, rp_wc *wc)
{
    if (RP__UNLIKELY(qp != NULL && qp->failed_locally)) {
        wc->status = RP_WC_FLUSH_ERR;
    } else if (wc->status == RP_WC_SUCCESS && !unstage(queue, receive, wc)) {
        wc->status = RP_WC_LOC_PROT_ERR;
        if (qp != NULL)
            rp__proxy_qp_fail_locally(qp);
    }
    if (qp != NULL && RP__LIKELY(wc->status == RP_WC_SUCCESS)) {
        rp__count_traffic(&qp->base.counters.received, wc->length);
    } else if (qp != NULL) {
        record_failure(queue, receive, qp, wc->status);
        rp__proxy_qp_note_failure(qp, wc->status, false);
    }
    wc->id = receive->id;
    release(queue, receive);
    /* A QP's receives complete in order, so the first that is still issued follows this one. */
    uint32_t *released =
        queue->qp != NULL ? &queue->rq.released : &device_of(&queue->pd->base.object)->srq_released;
    if (cq != NULL)
        rp__swcq_push(&cq->queue, wc, wc->status != RP_WC_SUCCESS, released,
                      queue->rq.head - queue->issued);
}

void rp__recv_queue_complete(struct recv_queue *queue, uint32_t place, struct proxy_cq *cq,
                             rp_wc *wc)
{
    if (RP__UNLIKELY((place & SLOT_MASK) >= queue->fresh))
        return;
    struct receive *receive = slot_at(queue, place & SLOT_MASK);
    if (RP__UNLIKELY(!receive->issued || receive->place != place))
        return; /* from before a reset */
    struct proxy_qp *qp = queue->qp;
    if (qp == NULL)
        qp = rp__proxy_qp_by_number(device_of(&queue->pd->base.object), wc->qp_num);
    finish(queue, receive, qp, cq, wc);
}

void rp__recv_queue_clear(struct recv_queue *queue, bool flush)
{
    RP__LIST_EACH (node, &queue->issued_slots) {
        struct receive *receive = RP__CONTAINER(node, struct receive, node);
        if (flush)
            finish(queue, receive, queue->qp, (struct proxy_cq *)queue->qp->base.attr.recv_cq,
                   &(rp_wc){.status = RP_WC_FLUSH_ERR, .qp_num = queue->qp->number});
        else
            release(queue, receive);
    }
    if (flush)
        rp__rq_flush(&queue->rq, &queue->qp->base);
    else
        rp__rq_reset(&queue->rq);
    rp__list_remove(&queue->stalled);
}
