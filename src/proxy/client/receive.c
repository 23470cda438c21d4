/* Receive queues, a QP's own and shared ones. A buffer in registered memory is staged at its full
 * length, since nobody knows what will arrive, and is copied out when it completes. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/api.h"
#include "core/post.h"
#include "proxy/client/client.h"

#define SLOT_MASK (QUEUE_DEPTH_MAX - 1)
/* With this many receives posted, an RC peer does not miss one that is still in the ring. */
#define CUSHION 16
#define HANDOVER_SPINS 1000
#define SPINS_PER_YIELD 64
#define HANDOVER_NAP_NS (50 * RP__NS_PER_US)
#define HANDOVER_PATIENCE_NS RP__NS_PER_S

struct receive {
    struct rp__list node; /* in one of its queue's three lists */
    uint64_t id;
    uint32_t place;
    uint32_t sge_count;
    uint32_t staged_length;
    bool issued;
    struct stage stage;
    rp_sge sges[];
};

rp_status rp__recv_queue_init(struct recv_queue *queue, rp_pd *pd, uint32_t depth, uint32_t max_sge)
{
    queue->pd = (struct proxy_pd *)pd;
    queue->depth = depth;
    queue->stride = sizeof(struct receive) + max_sge * sizeof(rp_sge);
    rp__list_init(&queue->free);
    rp__list_init(&queue->issued);
    rp__list_init(&queue->backlog);
    queue->slots = depth != 0 ? malloc(depth * queue->stride) : NULL;
    if (depth != 0 && queue->slots == NULL)
        return rp__fail_errno(ENOMEM, "cannot make a receive queue of depth %u", depth);
    return RP_OK;
}

static struct receive *slot_at(const struct recv_queue *queue, uint32_t index)
{
    return (struct receive *)(void *)(queue->slots + index * queue->stride);
}

static void move(struct receive *receive, struct rp__list *list)
{
    rp__list_remove(&receive->node);
    rp__list_append(list, &receive->node);
}

static void keep(struct recv_queue *queue, const rp_recv_wr *wr)
{
    struct receive *receive;
    if (rp__list_empty(&queue->free)) {
        receive = slot_at(queue, queue->fresh);
        *receive = (struct receive){.place = queue->fresh++};
    } else {
        receive = RP__CONTAINER(queue->free.prev, struct receive, node);
    }
    receive->id = wr->id;
    receive->sge_count = wr->sge_count;
    for (uint32_t i = 0; i < wr->sge_count; i++)
        receive->sges[i] = wr->sges[i];
    move(receive, &queue->backlog);
    queue->count++;
}

static void release(struct recv_queue *queue, struct receive *receive)
{
    if (receive->stage.chunk != NULL) {
        rp__stage_give(&receive->stage);
        queue->staged--;
    }
    receive->issued = false;
    receive->place = (receive->place + QUEUE_DEPTH_MAX) & TAG_PLACE_MASK;
    move(receive, &queue->free);
    queue->count--;
}

static struct buffer buffer_of(const struct recv_queue *queue, const struct receive *receive)
{
    return (struct buffer){&queue->pd->base, receive->sges, receive->sge_count, true};
}

static bool is_flushing(const struct recv_queue *queue)
{
    return queue->qp != NULL && queue->qp->base.state == RP_QP_ERROR;
}

static bool stage(struct proxy_device *device, struct recv_queue *queue, struct receive *receive,
                  rp_sge *sge)
{
    const struct buffer buffer = buffer_of(queue, receive);
    struct pool *pool = &queue->pd->receives;
    uint32_t length =
        (uint32_t)RP__MIN(rp__sge_bytes(receive->sges, receive->sge_count), INT32_MAX);
    if (is_flushing(queue) || !rp__buffer_valid(&buffer)) {
        *sge = void_sge(queue->pd->sends.home, length);
        return true;
    }
    /* If the daemon has no room for so much, only a message that long needs to fail. */
    if (pool->refused != 0 && length >= pool->refused)
        length = (uint32_t)RP__MIN(length, device->staging.pool_size);
    if (!rp__stage_take(device, pool, length, queue->staged == 0, &receive->stage))
        return false;
    queue->staged++;
    receive->staged_length = length;
    *sge = rp__stage_sge(&receive->stage, length);
    const struct proxy_mr *mr = rp__handles_find(&device->regions, receive->sges[0].lkey);
    if (receive->stage.chunk == pool->home && mr != NULL && mr->base.pd == buffer.pd &&
        mr->memory == NULL && mr->handle != 0)
        sge->lkey = mr->real_lkey;
    return true;
}

static bool issue(struct proxy_device *device, struct recv_queue *queue, struct receive *receive)
{
    if (RP__UNLIKELY(queue->qp != NULL && queue->qp->condemned) ||
        !has_room_to_post(device, RP__POST_HEAD + RP__MAX(receive->sge_count, 1) * sizeof(rp_sge)))
        return false;
    union rp__entry entry;
    memset(&entry, 0, RP__POST_HEAD);
    int count = translate_sges(device, receive->sges, receive->sge_count, entry.post.sges);
    if (count < 0) {
        if (!stage(device, queue, receive, entry.post.sges))
            return false;
        count = 1;
    }
    entry.post.queue = queue->handle;
    entry.post.tag = make_tag(queue->qp != NULL ? TAG_RECV : TAG_SRQ, receive->place);
    rp__ring_write(&device->posts, queue->qp != NULL ? RP__ENTRY_RECV : RP__ENTRY_SRQ_RECV, &entry,
                   RP__POST_HEAD + (size_t)count * sizeof(rp_sge));
    receive->issued = true;
    move(receive, &queue->issued);
    return true;
}

void rp__recv_queue_advance(struct recv_queue *queue)
{
    struct proxy_device *device = device_of(&queue->pd->base.object);
    while (!rp__list_empty(&queue->backlog) &&
           issue(device, queue, RP__CONTAINER(queue->backlog.next, struct receive, node)))
        continue;
    if (rp__list_empty(&queue->backlog)) {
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

/* A daemon that let one wait run out is not waited for again until it moves. */
static void await_handover(struct proxy_device *device, uint32_t position)
{
    for (uint32_t round = 1; round < HANDOVER_SPINS; round++) {
        if (handed_over(device, position))
            return;
        if (round % SPINS_PER_YIELD != 0 || !rp__proxy_give_way(device))
            rp__cpu_relax();
    }
    const uint64_t deadline = rp__now_ns() + HANDOVER_PATIENCE_NS;
    while (!handed_over(device, position) && !device->base.lost) {
        const uint32_t consumed = rp__ring_consumed(&device->shared->posts);
        if (consumed == device->stalled_at || rp__now_ns() >= deadline) {
            device->stalled_at = consumed;
            return;
        }
        const struct timespec nap = rp__timespec(HANDOVER_NAP_NS);
        nanosleep(&nap, NULL);
    }
}

/* Programs tell a peer that a receive is posted, by any means, as soon as the call returns. So if
 * the peer could find the real queue empty, the call waits until the daemon has filled it. */
static void hand_over(struct proxy_device *device, struct recv_queue *queue, rp__lock_hold hold,
                      bool urgent)
{
    rp__recv_queue_advance(queue);
    wake_daemon(device);
    if (RP__UNLIKELY(device->pools_want_room)) {
        rp__unlock(&device->lock, hold);
        pthread_mutex_lock(&device->base.mutex);
        rp__proxy_do_chores(device);
        pthread_mutex_unlock(&device->base.mutex);
        hold = rp__lock(&device->lock);
    }
    const uint32_t position = device->posts.position;
    rp__unlock(&device->lock, hold);
    if (urgent)
        await_handover(device, position);
}

rp_status rp__proxy_post_recv(rp_qp *base, const rp_recv_wr *wrs, uint32_t count, uint32_t *posted)
{
    struct recv_queue *queue = &((struct proxy_qp *)base)->receives;
    struct proxy_device *device = device_of(&base->object);
    rp__lock_hold hold = rp__lock(&device->lock);
    /* Before RTR no peer can send, and the call that changes that takes the ring's posts first. */
    const bool listening = base->state != RP_QP_INIT || ((struct proxy_qp *)base)->dialled;
    const bool urgent = listening && (queue->count < CUSHION || base->attr.type == RP_QP_UD);
    rp_status status = RP_OK;
    uint32_t taken = 0;
    for (; taken < count; taken++) {
        if (RP__UNLIKELY(!rp__recv_wr_valid(base, &wrs[taken])))
            status = rp__refuse_recv(base, &wrs[taken]);
        else if (RP__UNLIKELY(queue->count == queue->depth))
            status = rp__recv_queue_full(base);
        if (status != RP_OK)
            break;
        keep(queue, &wrs[taken]);
    }
    rp__count(&base->counters.receives_posted, taken);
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
    const bool urgent = queue->count < CUSHION;
    rp_status status = RP_OK;
    for (*posted = 0; *posted < count; ++*posted) {
        if (RP__UNLIKELY(!rp__recv_shape_valid(&wrs[*posted], base->max_sge)))
            status = rp__refuse_srq_recv(base, &wrs[*posted]);
        else if (RP__UNLIKELY(queue->count == queue->depth))
            status = rp__fail_static(RP_ERR_QUEUE_FULL, "the SRQ is full; raise its depth");
        if (status != RP_OK)
            break;
        keep(queue, &wrs[*posted]);
    }
    hand_over(device, queue, hold, urgent && *posted != 0);
    return status;
}

static bool unstage(const struct recv_queue *queue, const struct receive *receive, const rp_wc *wc)
{
    if (receive->stage.chunk == NULL || wc->opcode != RP_WC_RECV || wc->length == 0)
        return true;
    const struct buffer buffer = buffer_of(queue, receive);
    return rp__buffer_valid(&buffer) &&
           rp__buffer_unstage(&buffer, 0, RP__MIN(wc->length, receive->staged_length),
                              &receive->stage);
}

/* `qp` and `cq` are null if they have been destroyed since an SRQ's buffer was used. */
static void finish(struct recv_queue *queue, struct receive *receive, struct proxy_qp *qp,
                   struct proxy_cq *cq, rp_wc *wc)
{
    if (RP__UNLIKELY(qp != NULL && qp->spoiled)) {
        wc->status = RP_WC_FLUSH_ERR;
    } else if (wc->status == RP_WC_SUCCESS && !unstage(queue, receive, wc)) {
        wc->status = RP_WC_LOC_PROT_ERR;
        if (qp != NULL)
            rp__proxy_qp_condemn(qp);
    }
    if (qp != NULL && RP__LIKELY(wc->status == RP_WC_SUCCESS))
        rp__count_traffic(&qp->base.counters.received, wc->length);
    else if (qp != NULL)
        rp__proxy_qp_note_failure(qp, wc->status, false);
    wc->id = receive->id;
    release(queue, receive);
    if (cq != NULL)
        rp__proxy_cq_push(cq, wc, NULL, 0);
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
    struct rp__list *lists[] = {&queue->issued, &queue->backlog};
    for (size_t i = 0; i < RP__COUNT(lists); i++) {
        RP__LIST_EACH (node, lists[i]) {
            struct receive *receive = RP__CONTAINER(node, struct receive, node);
            if (flush)
                finish(queue, receive, queue->qp, (struct proxy_cq *)queue->qp->base.attr.recv_cq,
                       &(rp_wc){.status = RP_WC_FLUSH_ERR, .qp_num = queue->qp->number});
            else
                release(queue, receive);
        }
    }
    rp__list_remove(&queue->stalled);
}
