#include "proxy/client/cq.h"

#include "base/api.h"
#include "base/sleep.h"
#include "proxy/client/calls.h"
#include "proxy/client/rings.h"

/* A daemon that shares this core cannot answer a client that only spins. */
#define EMPTY_POLLS_PER_YIELD 64

static void on_flags_changed(struct rp__swcq *queue, uint32_t old_flags)
{
    struct proxy_cq *cq = (struct proxy_cq *)queue;
    struct proxy_device *device = device_of(&queue->base.object);
    const uint32_t by_message =
        RP__SWCQ_ARMED_ANY | (device->link->coherent ? 0 : RP__SWCQ_SLEEPER);
    if (((queue->flags ^ old_flags) & by_message) != 0)
        atomic_store_explicit(&cq->waits->by_message, (queue->flags & by_message) != 0,
                              memory_order_relaxed);
    if ((queue->flags & ~old_flags & RP__SWCQ_BROKEN) != 0) {
        cq->must_fail_qps = true;
        device->cq_overran = true;
        rp__proxy_wake_service(device);
    }
}

static int poll_cq(rp_cq *base, rp_wc *wcs, int max)
{
    struct proxy_cq *cq = (struct proxy_cq *)base;
    struct proxy_device *device = device_of(&base->object);
    rp__lock_hold hold = rp__lock(&device->lock);
    if (rp__ring_has_entry(&device->completions) || RP__UNLIKELY(device->needs_room)) {
        rp__ring_prepare(&device->posts);
        rp__proxy_take_completions(device);
    }
    const int count = RP__UNLIKELY(rp__swcq_is_broken(&cq->queue))
                          ? rp__swcq_refuse_poll(&cq->queue)
                          : (int)rp__swcq_take(&cq->queue, wcs, (uint32_t)max);
    device->empty_polls = count == 0 ? device->empty_polls + 1 : 0;
    const bool yield = count == 0 && device->empty_polls % EMPTY_POLLS_PER_YIELD == 0;
    /* Other completions do not wake the daemon while the real CQ is armed for solicited ones. */
    if (RP__UNLIKELY(cq->soliciting) && count == 0)
        wake_daemon(device);
    rp__unlock(&device->lock, hold);
    if (RP__UNLIKELY(yield))
        rp__proxy_yield_to_daemon(device);
    if (count == 0)
        rp__stop_speculating();
    return count;
}

rp_status rp__proxy_cq_create(rp_cq *base)
{
    struct proxy_cq *cq = (struct proxy_cq *)base;
    struct proxy_device *device = device_of(&base->object);
    struct rp__proxy_call call;
    struct rp__proxy_reply reply;
    base->poll = poll_cq;
    cq->spare_cqes =
        (device->base.info.caps & RP_CAP_CQ_RESIZE) != 0 ? UINT32_MAX : RP__PROXY_CQ_SLACK;
    RP__TRY(rp__swcq_init(&cq->queue, on_flags_changed));
    rp__proxy_prepare(&call, RP__PROXY_CQ_CREATE, 0)->number = base->depth;
    call.cq_vector = base->vector;
    rp_status status = rp__proxy_call(device, &call, &reply);
    if (status == RP_OK) {
        cq->handle = reply.handle;
        cq->waits = &device->shared->cq_waits[rp__handle_index(cq->handle) % RP__PROXY_CQS_MAX];
        status = rp__proxy_mirror(device, RP__PROXY_CQ, cq->handle, cq);
    }
    if (status != RP_OK)
        rp__swcq_destroy(&cq->queue);
    return status;
}

void rp__proxy_cq_destroy(rp_cq *base)
{
    struct proxy_cq *cq = (struct proxy_cq *)base;
    struct proxy_device *device = device_of(&base->object);
    rp__lock_visit(&device->lock);
    rp__handles_remove(&device->mirrors[RP__PROXY_CQ], cq->handle);
    atomic_store_explicit(&cq->waits->by_message, false, memory_order_relaxed);
    rp__unlock(&device->lock, NULL);
    rp__proxy_destroy(device, RP__PROXY_CQ, cq->handle);
    rp__swcq_destroy(&cq->queue);
}

static struct rp__lock *lock_of(struct rp__swcq *cq)
{
    return &device_of(&cq->base.object)->lock;
}

rp_status rp__proxy_cq_resize(rp_cq *base, uint32_t depth)
{
    struct proxy_cq *cq = (struct proxy_cq *)base;
    struct proxy_device *device = device_of(&base->object);
    struct rp__proxy_call call;
    rp__proxy_prepare(&call, RP__PROXY_CQ_RESIZE, cq->handle)->number = depth;
    call.serial = cq->serial;
    RP__TRY(rp__proxy_call(device, &call, NULL));
    if (depth < base->depth)
        RP__TRY(rp__proxy_collect(device, cq->handle));
    return rp__swcq_resize(&cq->queue, depth, lock_of);
}

/* Follows a request to be told of any completion, and takes those that the daemon sent before it
 * could see that request. */
static void expect_any(struct proxy_device *device, struct proxy_cq *cq)
{
    if (RP__UNLIKELY(cq->soliciting) && rp__ring_has_room(&device->posts, 1)) {
        const union rp__entry entry = {.post.queue = cq->handle};
        rp__ring_write(&device->posts, RP__ENTRY_UNSOLICIT, &entry, RP__POST_HEAD);
        wake_daemon(device);
        cq->soliciting = false;
    }
    rp__ring_fence(&device->posts);
    rp__proxy_take_completions(device);
}

struct solicitation {
    struct proxy_cq *cq;
    bool more; /* the ring could not take all that the real CQ held */
};

/* Arms before the next message is read, which may say that the arming has fired. */
static rp_status on_solicited(void *subject, rp_status status, const struct rp__proxy_reply *reply)
{
    struct solicitation *solicitation = subject;
    struct proxy_cq *cq = solicitation->cq;
    struct proxy_device *device = device_of(&cq->queue.base.object);
    RP__TRY(status);
    solicitation->more = reply->more != 0;
    rp__lock_visit(&device->lock);
    rp__proxy_take_completions(device);
    cq->soliciting = true;
    const bool any = (cq->queue.flags & (RP__SWCQ_ARMED_ANY | RP__SWCQ_SLEEPER)) != 0;
    rp__swcq_arm(&cq->queue, any ? RP_ARM_ANY : RP_ARM_SOLICITED);
    if (any)
        expect_any(device, cq);
    rp__unlock(&device->lock, NULL);
    return RP_OK;
}

/* A call, because a completion that came before the real CQ was armed could be of either kind. */
static rp_status solicit(struct proxy_device *device, struct proxy_cq *cq)
{
    struct rp__proxy_call call;
    struct solicitation solicitation = {.cq = cq};
    rp__proxy_prepare(&call, RP__PROXY_CQ_SOLICIT, cq->handle)->serial = ++cq->serial;
    RP__TRY(rp__proxy_call_with(device, &call, -1, on_solicited, &solicitation));
    return solicitation.more ? rp__proxy_collect(device, cq->handle) : RP_OK;
}

rp_status rp__proxy_cq_arm(rp_cq *base, rp_arm arm)
{
    struct proxy_cq *cq = (struct proxy_cq *)base;
    struct proxy_device *device = device_of(&base->object);
    rp__lock_hold hold = rp__lock(&device->lock);
    rp__proxy_take_completions(device);
    const bool needs_call = arm == RP_ARM_SOLICITED && (cq->queue.flags & RP__SWCQ_ARMED) == 0;
    if (!needs_call)
        rp__swcq_arm(&cq->queue, arm);
    if (arm == RP_ARM_ANY)
        expect_any(device, cq);
    rp__unlock(&device->lock, hold);
    if (!needs_call)
        return RP_OK;
    rp__cancel_defer();
    rp__device_relock(&device->base);
    const rp_status status = solicit(device, cq);
    rp__device_unlock(&device->base);
    rp__cancel_allow();
    return status;
}

static void end_sleep(void *subject)
{
    struct rp__swcq *queue = subject;
    struct proxy_device *device = device_of(&queue->base.object);
    rp__lock_hold hold = rp__lock(&device->lock);
    rp__swcq_end_sleep(queue);
    rp__unlock(&device->lock, hold);
}

/* On a coherent link the daemon wakes the futex itself, sparing the hop through a second thread. */
void rp__proxy_cq_sleep(rp_cq *base, uint64_t deadline_ns)
{
    struct proxy_cq *cq = (struct proxy_cq *)base;
    struct proxy_device *device = device_of(&base->object);
    _Atomic uint32_t *futex = device->link->coherent ? &cq->waits->wakes : &cq->private_futex;
    rp__lock_hold hold = rp__lock(&device->lock);
    const uint32_t wakes = atomic_load(futex);
    if ((cq->queue.flags & RP__SWCQ_ARMED) == RP__SWCQ_ARMED_SOLICITED)
        rp__swcq_arm(&cq->queue, RP_ARM_ANY);
    if (device->link->coherent)
        atomic_fetch_add(&cq->waits->by_futex, 1);
    rp__swcq_begin_sleep(&cq->queue, futex);
    expect_any(device, cq);
    const bool sleeps = (cq->queue.flags & RP__SWCQ_SLEEPER) != 0;
    rp__unlock(&device->lock, hold);
    if (!sleeps)
        return;
    rp__sleep_on_futex(futex, wakes, deadline_ns, end_sleep, &cq->queue);
    end_sleep(&cq->queue);
}
