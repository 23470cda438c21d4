#include "soft/check/queue.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>

#include "base/fd.h"
#include "base/sparse.h"
#include "core/device.h"
#include "core/qp.h"
#include "soft/check/report.h"
#include "soft/check/request.h"
#include "soft/check/site.h"
#include "soft/responder.h"

/* A request is held until one of the next few polls, or for one or two ticks if none comes. */
#define HOLD_POLLS 3U
#define TICK_NS RP__NS_PER_MS
#define UNHELD_POSTS_MAX (1U << 16)
#define START_BATCH 16U
#define QP_TABLE_SIZE (SOFT_MAX_QPS * sizeof(struct check_qp *))
/* An SRQ's receives complete in no set order, so the transport knows each by this and a handle. */
#define SRQ_TAG UINT64_C(0xc4ec5190)
#define SRQ_GENERATION_BITS 8

/* The requests of one queue, oldest first. */
struct check_ring {
    struct rp__list posted;
    struct rp__list spare;
    uint32_t tail;
};

struct check_cq {
    struct rp__site *site;
    int (*poll)(rp_cq *cq, rp_wc *wcs, int max);
    /* Held from the transport's poll until its completions have been matched, to keep their order.
     * It also guards the `released` of the queues that complete here, and `excused`. */
    struct rp__lock lock;
    bool excused;    /* it was broken on purpose */
    uint64_t demand; /* the depths of its QPs' own queues; under the device's mutex */
};

struct check_srq {
    struct rp__site *site;
    rp_status (*post_recv)(rp_srq *srq, const rp_recv_wr *wrs, uint32_t count, uint32_t *posted);
    struct check_ring receives;
    struct rp__list disclaimed; /* consumed, but their completions may have gone with a QP */
};

struct check_qp {
    struct rp__site *site;
    rp_status (*post_send)(rp_qp *qp, const rp_send_wr *wrs, uint32_t count, uint32_t *posted);
    rp_status (*post_recv)(rp_qp *qp, const rp_recv_wr *wrs, uint32_t count, uint32_t *posted);
    struct soft_qp *soft;
    struct check_device *device;
    struct check_ring receives;

    /* A send-queue request passes from `held` to `sends.posted`, and from there to `answered` if
     * the peer sends something before the request's completion is polled. */
    struct rp__list held;
    struct check_ring sends;
    struct rp__list answered;
    uint32_t released;      /* slots before this are free */
    uint32_t signaled_tail; /* just past the last signalled request */
    uint32_t last_fence;
    _Atomic uint32_t peer_writes;
    _Atomic bool failed; /* a completion has been turned into a failure */
    bool resetting;      /* the transport's positions are not to be read */

    struct rp__list held_node; /* in `holders` while `held` has requests */
    uint64_t random;
    uint32_t polls_left;
    /* A program that does not poll after posting would lose a tick each time. So each tick that it
     * loses lets four times as many of its next posts start at once. */
    uint32_t unheld_posts;
    uint32_t next_unheld_posts;
};

static struct rp__list holders;
static _Atomic bool holding;
static _Atomic uint32_t polls; /* those that found a request held */

static struct check_qp *qp_of(const rp_qp *qp)
{
    return CHECK_STATE(struct check_qp, qp);
}

static struct check_cq *cq_of(const rp_cq *cq)
{
    return CHECK_STATE(struct check_cq, cq);
}

static struct check_srq *srq_of(const rp_srq *srq)
{
    return CHECK_STATE(struct check_srq, srq);
}

static struct check_request *request_at(struct rp__list *node)
{
    return RP__CONTAINER(node, struct check_request, node);
}

static bool is_before(uint32_t position, uint32_t limit)
{
    return (int32_t)(position - limit) < 0;
}

static void move_to(struct rp__list *list, struct check_request *request)
{
    rp__list_remove(&request->node);
    rp__list_append(list, &request->node);
}

/* The request stays among the spare ones until it is moved. Null sets the error message. */
static struct check_request *prepare(struct check_ring *ring, const struct rp__object *queue,
                                     uint32_t max_sge, uint32_t max_inline)
{
    if (rp__list_empty(&ring->spare)) {
        struct check_request *fresh = rp__request_alloc(max_sge, max_inline);
        if (fresh == NULL) {
            rp__fail_errno(ENOMEM, "cannot keep track of another request");
            return NULL;
        }
        fresh->queue = queue;
        rp__list_append(&ring->spare, &fresh->node);
    }
    struct check_request *request = request_at(ring->spare.prev);
    request->position = ring->tail;
    return request;
}

static void retire(struct check_ring *ring, struct check_request *request)
{
    rp__request_release(request);
    move_to(&ring->spare, request);
}

static void ring_init(struct check_ring *ring)
{
    rp__list_init(&ring->posted);
    rp__list_init(&ring->spare);
    ring->tail = RP__FIRST_POSITION;
}

static void ring_clear(struct check_ring *ring)
{
    RP__LIST_EACH (node, &ring->posted)
        retire(ring, request_at(node));
    RP__LIST_EACH (node, &ring->spare)
        free(request_at(node));
    ring_init(ring);
}

/* ---- Holding and starting ---- */

static void set_timer(struct check_device *device)
{
    device->polls_at_tick = polls;
    timerfd_settime(device->timer.fd, 0, &(struct itimerspec){.it_value = rp__timespec(TICK_NS)},
                    NULL);
}

static void stop_holding(struct check_qp *qp)
{
    rp__list_remove(&qp->held_node);
    atomic_store_explicit(&holding, !rp__list_empty(&holders), memory_order_relaxed);
}

static void start_bind(struct check_qp *qp, struct check_request *request)
{
    rp_mr mr = {.lkey = request->bind.lkey};
    rp_bind_wr wr = request->bind.wr;
    wr.mr = &mr;
    qp->device->inner->post_bind(&qp->soft->base, &wr, &request->bind.key);
}

/* Hands held requests to the transport, up to one that waits for a read. The transport has slots
 * for them, and refuses none unless the device is lost. */
static void start(struct check_qp *qp, bool unprompted)
{
    rp_send_wr batch[START_BATCH];
    uint32_t count = 0;
    RP__LIST_EACH (node, &qp->held) {
        struct check_request *request = request_at(node);
        if (request->awaits_fetches) {
            qp->device->fence_waits = true;
            break;
        }
        if (count == START_BATCH || (count != 0 && request->opcode == RP_OP_BIND)) {
            qp->post_send(&qp->soft->base, batch, count, NULL);
            count = 0;
        }
        request->peer_writes = atomic_load_explicit(&qp->peer_writes, memory_order_relaxed);
        rp__request_start(request, unprompted);
        move_to(&qp->sends.posted, request);
        if (request->opcode == RP_OP_BIND)
            start_bind(qp, request);
        else
            batch[count++] = request->wr;
    }
    if (count != 0)
        qp->post_send(&qp->soft->base, batch, count, NULL);
    if (rp__list_empty(&qp->held))
        stop_holding(qp);
}

static struct check_qp *holder_at(struct rp__list *node)
{
    return RP__CONTAINER(node, struct check_qp, held_node);
}

/* SplitMix64. */
static uint64_t draw(struct check_qp *qp)
{
    uint64_t value = qp->random += UINT64_C(0x9e3779b97f4a7c15);
    value = (value ^ value >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    value = (value ^ value >> 27) * UINT64_C(0x94d049bb133111eb);
    return value ^ value >> 31;
}

/* Ends a post that has added to `held`. */
static void hold_back(struct check_qp *qp)
{
    const uint32_t delay = (uint32_t)(draw(qp) % HOLD_POLLS);
    if (rp__list_linked(&qp->held_node))
        return;
    if (qp->unheld_posts != 0) {
        qp->unheld_posts--;
        start(qp, false);
    }
    if (rp__list_empty(&qp->held))
        return;
    qp->polls_left = delay;
    rp__list_append(&holders, &qp->held_node);
    atomic_store_explicit(&holding, true, memory_order_relaxed);
    if (!qp->device->timer_runs)
        set_timer(qp->device);
    qp->device->timer_runs = true;
}

static void count_poll(void)
{
    rp__lock_hold hold = rp__lock(&rp__check_lock);
    atomic_store_explicit(&polls, polls + 1, memory_order_relaxed);
    RP__LIST_EACH (node, &holders) {
        struct check_qp *qp = holder_at(node);
        if (qp->polls_left != 0) {
            qp->polls_left--;
            continue;
        }
        qp->next_unheld_posts = 0;
        start(qp, false);
    }
    rp__unlock(&rp__check_lock, hold);
}

void rp__check_start_held(void)
{
    if (!rp__check_holds_requests())
        return;
    rp__lock_hold hold = rp__lock(&rp__check_lock);
    RP__LIST_EACH (node, &holders)
        start(holder_at(node), false);
    rp__unlock(&rp__check_lock, hold);
}

bool rp__check_holds_requests(void)
{
    return atomic_load_explicit(&holding, memory_order_relaxed);
}

/* False if the memory of one is gone. */
static bool deliver_fetches(struct rp__list *requests)
{
    bool intact = true;
    RP__LIST_EACH (node, requests)
        if (request_at(node)->has_targets)
            intact &=
                rp__request_finish(request_at(node), UINT32_MAX, CHECK_VERIFY | CHECK_UNPROMPTED);
    return intact;
}

/* With the device's mutex. Once the transport has finished all that comes before a fenced request,
 * the data that it sends can be put in place. */
static void pass_fence(struct check_qp *qp)
{
    struct rp__qp_backlog backlog;
    struct check_request *request = request_at(qp->held.next);
    qp->device->inner->qp_backlog(&qp->soft->base, &backlog);
    if (backlog.sends != 0)
        return;
    request->awaits_fetches = false;
    if (soft_qp_state(qp->soft) != RP_QP_ERROR &&
        !(deliver_fetches(&qp->answered) && deliver_fetches(&qp->sends.posted)))
        request->sges[0].lkey = 0;
}

/* With the device's mutex. */
static void start_unprompted(struct check_qp *qp)
{
    for (start(qp, true); !rp__list_empty(&qp->held); start(qp, true)) {
        pass_fence(qp);
        if (request_at(qp->held.next)->awaits_fetches)
            return;
    }
}

static void on_tick(struct rp__watch *watch, uint32_t events)
{
    (void)events;
    struct check_device *device = RP__CONTAINER(watch, struct check_device, timer);
    /* While polls start the requests, the program's thread keeps its bias on the lock. */
    if (polls != device->polls_at_tick && !device->fence_waits) {
        set_timer(device);
        return;
    }
    rp__lock_visit(&rp__check_lock);
    device->fence_waits = false;
    RP__LIST_EACH (node, &holders) {
        struct check_qp *qp = holder_at(node);
        if (qp->device != device)
            continue;
        qp->unheld_posts = qp->next_unheld_posts;
        qp->next_unheld_posts = RP__MIN(4 * qp->next_unheld_posts + 1, UNHELD_POSTS_MAX);
        start_unprompted(qp);
    }
    device->timer_runs = device->fence_waits;
    if (device->timer_runs)
        set_timer(device);
    else
        timerfd_settime(watch->fd, 0, &(struct itimerspec){0}, NULL);
    rp__unlock(&rp__check_lock, NULL);
}

/* ---- Posting ---- */

static rp_status refuse_when_full(struct check_qp *qp, struct rp__site *site, uint64_t id)
{
    rp_qp *base = &qp->soft->base;
    if (qp->sends.tail - qp->signaled_tail >= base->attr.send_depth && base->state == RP_QP_RTS)
        rp__report(RP__MISTAKE_NO_SIGNAL, "Posted", site,
                   "QP %u, request %" PRIu64 ": all %u slots of the send queue hold requests that "
                   "are not signalled, so it can never drain",
                   base->core.number, id, base->attr.send_depth);
    return rp__send_queue_full(base);
}

/* Takes a slot in the send queue, and appends a request with no buffers to `held`. */
static rp_status add_send(struct check_qp *qp, struct rp__site *site, const rp_send_wr *wr)
{
    const rp_qp *base = &qp->soft->base;
    if (qp->sends.tail - qp->released >= base->attr.send_depth)
        return refuse_when_full(qp, site, wr->id);
    struct check_request *request =
        prepare(&qp->sends, &base->object, base->attr.max_send_sge, base->attr.max_inline);
    if (request == NULL)
        return RP_ERR_NO_MEMORY;
    if ((wr->flags & RP_SEND_FENCE) != 0 || is_before(qp->last_fence, qp->released))
        qp->last_fence = (wr->flags & RP_SEND_FENCE) != 0 ? qp->sends.tail : qp->released;
    request->site = site;
    request->id = wr->id;
    request->opcode = wr->opcode;
    request->has_targets = rp__opcode_fetches(wr->opcode);
    request->signaled = rp__sq_signals(&qp->soft->sq, wr);
    request->awaits_fetches = false;
    request->last_fence = qp->last_fence;
    request->wr = *wr;
    request->wr.sges = request->sges;
    move_to(&qp->held, request);
    qp->sends.tail++;
    if (request->signaled)
        qp->signaled_tail = qp->sends.tail;
    return RP_OK;
}

static rp_status post_one_send(struct check_qp *qp, struct rp__site *site, const rp_send_wr *wr)
{
    const rp_qp *base = &qp->soft->base;
    uint32_t length = 0;
    if (!rp__send_wr_valid(base, wr, &length) ||
        (base->attr.type == RP_QP_UD && !rp__datagram_wr_valid(base, wr)))
        return rp__refuse_send(base, wr);
    RP__TRY(add_send(qp, site, wr));
    struct check_request *request = request_at(qp->held.prev);
    if ((wr->flags & RP_SEND_INLINE) != 0) {
        rp__request_copy_inline(request, wr->sges, wr->sge_count, length);
    } else {
        rp__request_locate(request, base->pd, wr->sges, wr->sge_count);
        rp__request_claim(request);
    }
    return RP_OK;
}

static rp_status post_send(rp_qp *base, const rp_send_wr *wrs, uint32_t count, uint32_t *posted)
{
    struct check_qp *qp = qp_of(base);
    rp__lock_hold hold = rp__lock(&rp__check_lock);
    struct rp__site *site = rp__site_here(__builtin_return_address(0));
    rp_status status = RP_OK;
    uint32_t taken = 0;
    while (taken < count && (status = post_one_send(qp, site, &wrs[taken])) == RP_OK)
        taken++;
    if (taken != 0)
        hold_back(qp);
    rp__unlock(&rp__check_lock, hold);
    if (posted != NULL)
        *posted = taken;
    return status;
}

// NOLINTNEXTLINE(readability-non-const-parameter): other backends write the key
static rp_status post_bind(rp_qp *base, const rp_bind_wr *wr, uint32_t *key)
{
    struct check_qp *qp = qp_of(base);
    rp__lock_hold hold = rp__lock(&rp__check_lock);
    const rp_status status =
        add_send(qp, rp__site_here(__builtin_return_address(0)),
                 &(rp_send_wr){.id = wr->id, .opcode = RP_OP_BIND, .flags = wr->flags});
    if (status == RP_OK) {
        struct check_request *request = request_at(qp->held.prev);
        request->bind.wr = *wr;
        request->bind.key = *key;
        request->bind.lkey = rp_mr_lkey(wr->mr);
        hold_back(qp);
    }
    rp__unlock(&rp__check_lock, hold);
    return status;
}

/* Null sets the error message. */
static struct check_request *prepare_receive(struct check_ring *ring,
                                             const struct rp__object *queue, uint32_t max_sge,
                                             struct rp__site *site, uint64_t id)
{
    struct check_request *request = prepare(ring, queue, max_sge, 0);
    if (request != NULL) {
        request->site = site;
        request->id = id;
        request->is_receive = request->has_targets = true;
    }
    return request;
}

/* `status` is what the transport said of the receive. */
static rp_status add_receive(struct check_ring *ring, struct check_request *request,
                             rp_status status)
{
    if (status != RP_OK)
        return status;
    rp__request_claim(request);
    move_to(&ring->posted, request);
    ring->tail++;
    return RP_OK;
}

static rp_status post_one_recv(struct check_qp *qp, struct rp__site *site, const rp_recv_wr *wr)
{
    rp_qp *base = &qp->soft->base;
    if (!rp__recv_wr_valid(base, wr))
        return rp__refuse_recv(base, wr);
    struct check_request *request =
        prepare_receive(&qp->receives, &base->object, base->attr.max_recv_sge, site, wr->id);
    if (request == NULL)
        return RP_ERR_NO_MEMORY;
    rp__request_locate(request, base->pd, wr->sges, wr->sge_count);
    const rp_recv_wr staged = {.id = wr->id, .sges = request->sges, .sge_count = wr->sge_count};
    return add_receive(&qp->receives, request, qp->post_recv(base, &staged, 1, NULL));
}

static rp_status post_recv(rp_qp *base, const rp_recv_wr *wrs, uint32_t count, uint32_t *posted)
{
    rp__lock_hold hold = rp__lock(&rp__check_lock);
    struct rp__site *site = rp__site_here(__builtin_return_address(0));
    rp_status status = RP_OK;
    uint32_t taken = 0;
    while (taken < count && (status = post_one_recv(qp_of(base), site, &wrs[taken])) == RP_OK)
        taken++;
    rp__unlock(&rp__check_lock, hold);
    if (posted != NULL)
        *posted = taken;
    return status;
}

static rp_status post_one_srq_recv(rp_srq *base, struct rp__site *site, const rp_recv_wr *wr)
{
    struct check_srq *srq = srq_of(base);
    struct rp__handles *handles = &check_device_of(&base->object)->srq_receives;
    if (!rp__recv_shape_valid(wr, base->max_sge))
        return rp__refuse_srq_recv(base, wr);
    struct check_request *request =
        prepare_receive(&srq->receives, &base->object, base->max_sge, site, wr->id);
    if (request == NULL)
        return RP_ERR_NO_MEMORY;
    RP__TRY(rp__handles_add(handles, request, &request->handle));
    rp__request_locate(request, base->pd, wr->sges, wr->sge_count);
    const rp_recv_wr staged = {
        .id = SRQ_TAG << 32 | request->handle, .sges = request->sges, .sge_count = wr->sge_count};
    const rp_status status = srq->post_recv(base, &staged, 1, &(uint32_t){0});
    if (status != RP_OK)
        rp__handles_remove(handles, request->handle);
    return add_receive(&srq->receives, request, status);
}

static rp_status post_srq_recv(rp_srq *base, const rp_recv_wr *wrs, uint32_t count,
                               uint32_t *posted)
{
    rp__lock_hold hold = rp__lock(&rp__check_lock);
    struct rp__site *site = rp__site_here(__builtin_return_address(0));
    rp_status status = RP_OK;
    for (*posted = 0;
         *posted < count && (status = post_one_srq_recv(base, site, &wrs[*posted])) == RP_OK;)
        ++*posted;
    rp__unlock(&rp__check_lock, hold);
    return status;
}

/* ---- Completions ----
 *
 * Each function that matches one returns false if the request's memory is gone. `limit` is the
 * position up to which the transport has freed the queue's slots. */

/* A peer that answers, by a send or by a write, may have shown the program that it has the data. */
static bool finish_send(struct check_qp *qp, struct check_request *request)
{
    const bool answered = atomic_load(&qp->peer_writes) != request->peer_writes;
    return rp__request_finish(request, UINT32_MAX,
                              request->has_targets || !answered ? CHECK_VERIFY : 0);
}

static void take_answer(struct check_qp *qp)
{
    RP__LIST_EACH (node, &qp->sends.posted) {
        struct check_request *request = request_at(node);
        if (!request->has_targets)
            finish_send(qp, request);
        move_to(&qp->answered, request);
    }
}

static struct check_request *oldest_send(const struct check_qp *qp, uint32_t limit)
{
    const struct rp__list *list = rp__list_empty(&qp->answered) ? &qp->sends.posted : &qp->answered;
    return !rp__list_empty(list) && is_before(request_at(list->next)->position, limit)
               ? request_at(list->next)
               : NULL;
}

static bool match_send(struct check_qp *qp, uint32_t limit)
{
    bool intact = true;
    for (struct check_request *request; (request = oldest_send(qp, limit)) != NULL;) {
        intact &= finish_send(qp, request);
        retire(&qp->sends, request);
        if (request->signaled)
            break;
    }
    return intact;
}

/* The unsignalled requests before the one that failed have succeeded. True if one has that id. */
static bool match_failed_sends(struct check_qp *qp, const rp_wc *wc, uint32_t limit)
{
    bool found = false;
    bool failed = false;
    for (struct check_request *request; (request = oldest_send(qp, limit)) != NULL;) {
        found |= request->id == wc->id;
        failed |= found || request->signaled;
        if (failed)
            rp__request_fail(request);
        else
            rp__request_finish(request, UINT32_MAX, 0);
        retire(&qp->sends, request);
    }
    return found;
}

static bool finish_receive(struct check_ring *ring, struct check_request *request, const rp_wc *wc)
{
    /* A write with immediate may well aim at the buffer of the receive that it consumes. */
    const bool intact = wc->status != RP_WC_SUCCESS || wc->opcode != RP_WC_RECV ||
                        rp__request_finish(request, wc->length, CHECK_VERIFY);
    retire(ring, request);
    return intact;
}

/* With no `wc`, it retires all up to the limit. */
static bool match_receive(struct check_qp *qp, const rp_wc *wc, uint32_t limit)
{
    RP__LIST_EACH (node, &qp->receives.posted) {
        struct check_request *request = request_at(node);
        if (!is_before(request->position, limit))
            break;
        if (wc != NULL && request->id == wc->id)
            return finish_receive(&qp->receives, request, wc);
        if (wc != NULL && wc->status != RP_WC_SUCCESS)
            break;
        retire(&qp->receives, request);
    }
    return true;
}

static bool match_srq_receive(struct check_device *device, struct check_request *request, rp_wc *wc)
{
    wc->id = request->id;
    rp__handles_remove(&device->srq_receives, request->handle);
    return finish_receive(&srq_of(RP__HANDLE(request->queue, rp_srq))->receives, request, wc);
}

struct check_limits {
    uint32_t sends;
    uint32_t receives;
};

/* A failed completion does not say which queue it is from. */
static bool match(struct check_qp *qp, rp_wc *wc, struct check_limits limits)
{
    const bool succeeded = wc->status == RP_WC_SUCCESS;
    const bool received = succeeded && wc->opcode >= RP_WC_RECV;
    struct check_request *shared =
        wc->id >> 32 == SRQ_TAG && (received || !succeeded)
            ? rp__handles_find(&qp->device->srq_receives, (uint32_t)wc->id)
            : NULL;
    if (received)
        take_answer(qp);
    if (shared != NULL)
        return match_srq_receive(qp->device, shared, wc);
    if (succeeded)
        return received ? match_receive(qp, wc, limits.receives) : match_send(qp, limits.sends);
    return match_failed_sends(qp, wc, limits.sends) || match_receive(qp, wc, limits.receives);
}

/* The first request whose memory is gone fails, and flushes all that follow. False for that one. */
static bool settle(struct check_qp *qp, rp_wc *wc, struct check_limits limits)
{
    const bool flushes = qp->failed;
    if (match(qp, wc, limits) && !flushes)
        return true;
    qp->failed = true;
    /* A CQE's reserved bytes are in use while it waits. */
    const rp_wc failure = {.id = wc->id,
                           .status = flushes ? RP_WC_FLUSH_ERR : RP_WC_LOC_PROT_ERR,
                           .qp_num = wc->qp_num};
    memcpy(wc, &failure, RP__WC_PUBLIC_BYTES);
    return flushes;
}

static struct check_qp *find_qp(const struct check_device *device, uint32_t number)
{
    struct check_qp *qp = device->qps[SOFT_QP_INDEX(number)];
    return qp != NULL && qp->soft->base.core.number == number ? qp : NULL;
}

/* After a poll of `cq`. A queue that completes elsewhere gets a limit that no request is before. */
static struct check_limits limits_after_poll(struct check_qp *qp, const rp_cq *cq)
{
    const rp_qp_attr *attr = &qp->soft->base.attr;
    struct check_limits limits = {qp->sends.tail, qp->receives.tail};
    if (cq != attr->send_cq)
        limits.sends = qp->released - attr->send_depth;
    else if (!qp->resetting)
        limits.sends = qp->released = qp->soft->sq.released;
    if (cq != attr->recv_cq)
        limits.receives -= attr->recv_depth;
    else if (!qp->resetting)
        limits.receives = qp->soft->rq.released;
    return limits;
}

/* False if it has turned one of them into a failure. */
static bool match_polled(rp_cq *cq, rp_wc *wcs, int count)
{
    const struct check_device *device = check_device_of(&cq->object);
    bool intact = true;
    bool failures = false;
    rp__lock_hold hold = rp__lock(&rp__check_lock);
    for (rp_wc *wc = wcs; wc != wcs + count; wc++) {
        struct check_qp *qp = find_qp(device, wc->qp_num);
        failures |= wc->status != RP_WC_SUCCESS;
        if (qp != NULL)
            intact &= settle(qp, wc, limits_after_poll(qp, cq));
    }
    for (int i = 0; failures && i < count; i++) {
        struct check_qp *qp = find_qp(device, wcs[i].qp_num);
        if (qp != NULL && !qp->resetting)
            match_receive(qp, NULL, limits_after_poll(qp, cq).receives);
    }
    rp__unlock(&rp__check_lock, hold);
    return intact;
}

/* The transport knows nothing of a failure that was found here, so its QP is still running. */
RP__COLD static void fail_qps(rp_device *device, const rp_wc *wcs, int count)
{
    rp__cancel_defer();
    rp__mutex_lock(&device->mutex);
    for (int i = 0; i < count; i++) {
        struct soft_qp *qp = soft_qp_find((struct soft_device *)device, wcs[i].qp_num);
        if (qp != NULL && rp__list_linked(&qp->base.object.node) && qp_of(&qp->base)->failed)
            rp__qp_fail(&qp->base);
    }
    rp__mutex_unlock(&device->mutex);
    rp__cancel_allow();
}

static void report_overrun(rp_cq *base)
{
    const struct check_cq *cq = cq_of(base);
    if (!cq->excused)
        rp__report(RP__MISTAKE_CQ_OVERRUN, "Created", cq->site,
                   "CQ %u overflowed its depth of %u, so it and its QPs have failed",
                   base->object.id, (uint32_t)base->depth);
}

static int poll_cq(rp_cq *base, rp_wc *wcs, int max)
{
    struct check_cq *cq = cq_of(base);
    if (rp__check_holds_requests())
        count_poll();
    rp__lock_hold hold = rp__lock(&cq->lock);
    const int count = cq->poll(base, wcs, max);
    const bool intact = count <= 0 || match_polled(base, wcs, count);
    if (count == RP_ERR_OVERRUN)
        report_overrun(base);
    rp__unlock(&cq->lock, hold);
    if (!intact)
        fail_qps(base->object.device, wcs, count);
    return count;
}

/* ---- CQs and SRQs ---- */

static struct rp__site *creation_site(const void *caller)
{
    rp__lock_hold hold = rp__lock(&rp__check_lock);
    struct rp__site *site = rp__site_here(caller);
    rp__unlock(&rp__check_lock, hold);
    return site;
}

static rp_status cq_create(rp_cq *base)
{
    struct check_cq *cq = cq_of(base);
    RP__TRY(check_device_of(&base->object)->inner->cq_create(base));
    cq->site = creation_site(__builtin_return_address(0));
    cq->poll = base->poll;
    base->poll = poll_cq;
    rp__lock_init(&cq->lock, false);
    return RP_OK;
}

static void cq_destroy(rp_cq *base)
{
    if (rp__swcq_is_broken((struct rp__swcq *)base))
        report_overrun(base);
    rp__lock_destroy(&cq_of(base)->lock);
    check_device_of(&base->object)->inner->cq_destroy(base);
}

static void cq_break(rp_cq *base)
{
    struct check_cq *cq = cq_of(base);
    rp__lock_visit(&cq->lock);
    cq->excused = true;
    rp__unlock(&cq->lock, NULL);
    check_device_of(&base->object)->inner->cq_break(base);
}

static rp_status cq_arm(rp_cq *base, rp_arm arm)
{
    /* Arm first, so that the completions of the requests that start now fire the CQ. */
    const rp_status status = check_device_of(&base->object)->inner->cq_arm(base, arm);
    rp__check_start_held();
    return status;
}

static void cq_sleep(rp_cq *base, uint64_t deadline_ns)
{
    rp__check_start_held();
    check_device_of(&base->object)->inner->cq_sleep(base, deadline_ns);
}

static rp_status srq_create(rp_srq *base)
{
    struct check_srq *srq = srq_of(base);
    RP__TRY(check_device_of(&base->object)->inner->srq_create(base));
    srq->site = creation_site(__builtin_return_address(0));
    srq->post_recv = base->post_recv;
    base->post_recv = post_srq_recv;
    ring_init(&srq->receives);
    rp__list_init(&srq->disclaimed);
    return RP_OK;
}

static void srq_destroy(rp_srq *base)
{
    struct check_device *device = check_device_of(&base->object);
    struct check_srq *srq = srq_of(base);
    rp__lock_hold hold = rp__lock(&rp__check_lock);
    rp__list_move_all(&srq->disclaimed, &srq->receives.posted);
    RP__LIST_EACH (node, &srq->receives.posted)
        rp__handles_remove(&device->srq_receives, request_at(node)->handle);
    ring_clear(&srq->receives);
    rp__unlock(&rp__check_lock, hold);
    device->inner->srq_destroy(base);
}

/* A QP that is reset takes its completions with it, and the receives that they had consumed. */
static void disclaim_consumed(rp_srq *base)
{
    struct check_srq *srq = srq_of(base);
    const struct soft_srq *soft = (struct soft_srq *)base;
    const struct soft_hold held = soft_visit(soft->member.group);
    const uint32_t head = soft->queue.head;
    soft_unlock(held);
    RP__LIST_EACH (node, &srq->receives.posted) {
        if (!is_before(request_at(node)->position, head))
            break;
        rp__request_disclaim(request_at(node));
        move_to(&srq->disclaimed, request_at(node));
    }
}

/* ---- QPs ---- */

static void lock_queues(const rp_qp_attr *attr)
{
    const bool send_first = (uintptr_t)attr->send_cq < (uintptr_t)attr->recv_cq;
    rp__lock_visit(&cq_of(send_first ? attr->send_cq : attr->recv_cq)->lock);
    if (attr->recv_cq != attr->send_cq)
        rp__lock_visit(&cq_of(send_first ? attr->recv_cq : attr->send_cq)->lock);
    rp__lock_visit(&rp__check_lock);
}

static void unlock_queues(const rp_qp_attr *attr)
{
    rp__unlock(&rp__check_lock, NULL);
    if (attr->recv_cq != attr->send_cq)
        rp__unlock(&cq_of(attr->recv_cq)->lock, NULL);
    rp__unlock(&cq_of(attr->send_cq)->lock, NULL);
}

static void begin_reset(struct check_qp *qp)
{
    lock_queues(&qp->soft->base.attr);
    start_unprompted(qp);
    stop_holding(qp);
    qp->resetting = true;
    unlock_queues(&qp->soft->base.attr);
}

static void end_reset(struct check_qp *qp, bool destroyed)
{
    const rp_qp *base = &qp->soft->base;
    lock_queues(&base->attr);
    stop_holding(qp);
    rp__list_move_all(&qp->held, &qp->sends.posted);
    rp__list_move_all(&qp->answered, &qp->sends.posted);
    ring_clear(&qp->sends);
    ring_clear(&qp->receives);
    qp->released = qp->signaled_tail = qp->last_fence = RP__FIRST_POSITION;
    qp->failed = qp->resetting = false;
    if (base->attr.srq != NULL)
        disclaim_consumed(base->attr.srq);
    if (destroyed && qp->device->qps[SOFT_QP_INDEX(base->core.number)] == qp)
        qp->device->qps[SOFT_QP_INDEX(base->core.number)] = NULL;
    unlock_queues(&base->attr);
}

static void count_demand(const rp_qp_attr *attr, int64_t sign)
{
    cq_of(attr->send_cq)->demand += (uint64_t)(sign * attr->send_depth);
    cq_of(attr->recv_cq)->demand += (uint64_t)(attr->srq == NULL ? sign * attr->recv_depth : 0);
}

static void judge_depth(const rp_qp *qp, const rp_cq *cq)
{
    const uint64_t needed =
        cq_of(cq)->demand +
        (qp->attr.srq != NULL && cq == qp->attr.recv_cq ? qp->attr.srq->depth : 0);
    if (needed > cq->depth)
        rp__report(RP__MISTAKE_SMALL_CQ, "Created", qp_of(qp)->site,
                   "QP %u: CQ %u has a depth of %u, but its QPs can have %" PRIu64
                   " requests outstanding, and an error completes them all at once",
                   qp->local.qp_num, cq->object.id, (uint32_t)cq->depth, needed);
}

static rp_status qp_create(rp_qp *base)
{
    struct check_device *device = check_device_of(&base->object);
    struct check_qp *qp = qp_of(base);
    RP__TRY(device->inner->qp_create(base));
    *qp = (struct check_qp){.site = creation_site(__builtin_return_address(0)),
                            .post_send = base->post_send,
                            .post_recv = base->post_recv,
                            .soft = (struct soft_qp *)base,
                            .device = device,
                            .released = RP__FIRST_POSITION,
                            .signaled_tail = RP__FIRST_POSITION,
                            .last_fence = RP__FIRST_POSITION,
                            .random = (uint64_t)rp__reports_seed() << 32 | base->object.id};
    base->post_send = post_send;
    base->post_recv = post_recv;
    ring_init(&qp->sends);
    ring_init(&qp->receives);
    rp__list_init(&qp->held);
    rp__list_init(&qp->answered);
    rp__lock_hold hold = rp__lock(&rp__check_lock);
    device->qps[SOFT_QP_INDEX(base->local.qp_num)] = qp;
    rp__unlock(&rp__check_lock, hold);
    count_demand(&base->attr, 1);
    return RP_OK;
}

static void qp_destroy(rp_qp *base)
{
    struct check_qp *qp = qp_of(base);
    begin_reset(qp);
    qp->device->inner->qp_destroy(base);
    end_reset(qp, true);
    count_demand(&base->attr, -1);
}

static void start_own(struct check_qp *qp)
{
    rp__lock_hold hold = rp__lock(&rp__check_lock);
    start_unprompted(qp);
    rp__unlock(&rp__check_lock, hold);
}

/* Requests meet the state that they were posted in. */
static rp_status qp_modify(rp_qp *base, struct rp__transition *transition)
{
    struct check_qp *qp = qp_of(base);
    /* Not at creation, since libraries make QPs that they never use to learn the device's limits.
     */
    if (transition->to == RP_QP_INIT) {
        judge_depth(base, base->attr.send_cq);
        judge_depth(base, base->attr.recv_cq);
    }
    if (transition->to == RP_QP_RESET)
        begin_reset(qp);
    else
        start_own(qp);
    const rp_status status = qp->device->inner->qp_modify(base, transition);
    if (transition->to == RP_QP_RESET)
        end_reset(qp, false);
    else if (transition->to == RP_QP_ERROR)
        start_own(qp);
    return status;
}

static void disconnect(rp_qp *base)
{
    start_own(qp_of(base));
    qp_of(base)->device->inner->disconnect(base);
}

/* Matches the QP's completions where they wait. Each records its queue's limit. */
static void match_waiting(struct check_qp *qp, rp_cq *base)
{
    const struct rp__swcq *cq = (struct rp__swcq *)base;
    for (uint32_t at = cq->head; at != cq->tail; at++) {
        union rp__cqe *cqe = &cq->entries[at & cq->mask];
        if (cqe->wc.qp_num != qp->soft->base.core.number)
            continue;
        struct check_limits limits = {qp->released - qp->soft->base.attr.send_depth,
                                      qp->receives.tail - qp->soft->base.attr.recv_depth};
        *(cqe->private_part.released == &qp->soft->sq.released ? &limits.sends : &limits.receives) =
            cqe->private_part.release_to;
        settle(qp, &cqe->wc, limits);
    }
}

/* A drained QP touches no buffer, so its data cannot wait for the poll. */
static rp_status qp_drain(rp_qp *base, uint64_t deadline_ns)
{
    struct check_qp *qp = qp_of(base);
    rp__device_relock(base->object.device);
    start_own(qp);
    rp__device_unlock(base->object.device);
    if (qp->device->inner->qp_drain != NULL)
        RP__TRY(qp->device->inner->qp_drain(base, deadline_ns));
    rp__device_relock(base->object.device);
    lock_queues(&base->attr);
    const struct soft_hold held = soft_visit(qp->soft->member.group);
    match_waiting(qp, base->attr.send_cq);
    if (base->attr.recv_cq != base->attr.send_cq)
        match_waiting(qp, base->attr.recv_cq);
    soft_unlock(held);
    unlock_queues(&base->attr);
    rp__device_unlock(base->object.device);
    return RP_OK;
}

static void qp_backlog(rp_qp *base, struct rp__qp_backlog *backlog)
{
    struct check_qp *qp = qp_of(base);
    rp__lock_hold hold = rp__lock(&rp__check_lock);
    qp->device->inner->qp_backlog(base, backlog);
    if (!rp__list_empty(&qp->held))
        backlog->sends += qp->sends.tail - request_at(qp->held.next)->position;
    rp__unlock(&rp__check_lock, hold);
}

static uint32_t qp_sends_held(rp_qp *base)
{
    const struct check_qp *qp = qp_of(base);
    rp__lock_hold hold = rp__lock(&rp__check_lock);
    const uint32_t count = qp->sends.tail - qp->released;
    rp__unlock(&rp__check_lock, hold);
    return count;
}

void rp__check_count_answer(rp_qp *qp)
{
    qp_of(qp)->peer_writes++;
}

struct rp__site *rp__check_queue_site(const struct rp__object *object)
{
    if (object->kind == RP__KIND_QP)
        return qp_of(RP__HANDLE(object, rp_qp))->site;
    return object->kind == RP__KIND_CQ ? cq_of(RP__HANDLE(object, rp_cq))->site
                                       : srq_of(RP__HANDLE(object, rp_srq))->site;
}

/* ---- The device ---- */

void rp__check_queues_reset(void)
{
    rp__list_init(&holders);
    holding = false;
}

rp_status rp__check_queues_open(struct check_device *device)
{
    struct rp__device_ops *ops = &device->ops;
    ops->object_size[RP__KIND_QP] =
        check_state_offset(device, RP__KIND_QP) + sizeof(struct check_qp);
    ops->object_size[RP__KIND_CQ] =
        check_state_offset(device, RP__KIND_CQ) + sizeof(struct check_cq);
    ops->object_size[RP__KIND_SRQ] =
        check_state_offset(device, RP__KIND_SRQ) + sizeof(struct check_srq);
    ops->cq_create = cq_create;
    ops->cq_destroy = cq_destroy;
    ops->cq_break = cq_break;
    ops->cq_arm = cq_arm;
    ops->cq_sleep = ops->cq_sleep != NULL ? cq_sleep : NULL;
    ops->srq_create = srq_create;
    ops->srq_destroy = srq_destroy;
    ops->qp_create = qp_create;
    ops->qp_destroy = qp_destroy;
    ops->qp_modify = qp_modify;
    ops->qp_drain = qp_drain;
    ops->qp_backlog = qp_backlog;
    ops->qp_sends_held = qp_sends_held;
    ops->post_bind = post_bind;
    ops->disconnect = disconnect;

    rp__handles_init(&device->srq_receives, 1U << (32 - SRQ_GENERATION_BITS), SRQ_GENERATION_BITS);
    device->timer = (struct rp__watch){
        .fd = rp__fd_adopt(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK)),
        .ready = on_tick};
    if (device->timer.fd < 0)
        return rp__fail_errno(errno, "cannot create the checking mode's timer");
    RP__TRY(rp__loop_watch(device->device->loop, &device->timer, EPOLLIN));
    device->qps = rp__sparse_alloc(QP_TABLE_SIZE);
    return device->qps != NULL ? RP_OK : RP_ERR_NO_MEMORY;
}

void rp__check_queues_close(struct check_device *device)
{
    if (device->timer.fd >= 0)
        rp__loop_unwatch(device->device->loop, &device->timer);
    rp__fd_close(&device->timer.fd);
    rp__sparse_free(device->qps, QP_TABLE_SIZE);
    rp__handles_destroy(&device->srq_receives);
}
