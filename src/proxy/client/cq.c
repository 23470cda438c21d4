/* The client's own CQs: polling, arming, sleeping and overrun. */
#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/api.h"
#include "proxy/client/client.h"

/* A daemon that shares this core cannot answer a client that only spins. */
#define EMPTY_POLLS_PER_YIELD 64

static struct completion *entry_at(const struct proxy_cq *cq, uint32_t index)
{
    const uint32_t at = cq->head + index;
    return &cq->entries[at < cq->capacity ? at : at - cq->capacity];
}

static void want_nudges(struct proxy_cq *cq)
{
    const bool wanted =
        cq->arming == ARMED_ANY || (cq->has_sleeper && cq->wakes == &cq->private_wakes);
    if (wanted != cq->wants_nudges)
        atomic_store_explicit(&cq->alarms->by_nudge, wanted, memory_order_relaxed);
    cq->wants_nudges = wanted;
}

static void wake_sleeper(struct proxy_cq *cq)
{
    if (!cq->has_sleeper)
        return;
    cq->has_sleeper = false;
    want_nudges(cq);
    atomic_fetch_add(cq->wakes, 1);
    syscall(SYS_futex, cq->wakes, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void rp__proxy_cq_wake(struct proxy_cq *cq)
{
    if (cq->arming != DISARMED)
        rp__flag_set(&cq->ready, true);
    cq->arming = DISARMED;
    want_nudges(cq);
    wake_sleeper(cq);
}

RP__COLD static void overrun(struct proxy_cq *cq)
{
    if (cq->broken)
        return;
    struct proxy_device *device = device_of(&cq->base.object);
    cq->broken = true;
    cq->unreported = true;
    device->queues_failed = true;
    rp__proxy_summon(device);
    rp__proxy_cq_wake(cq);
}

void rp__proxy_cq_push(struct proxy_cq *cq, const rp_wc *wc, struct proxy_qp *sender,
                       uint32_t request)
{
    if (RP__UNLIKELY(cq->count == cq->capacity)) {
        overrun(cq);
        return;
    }
    *entry_at(cq, cq->count++) = (struct completion){*wc, sender, request};
    if (cq->arming == ARMED_ANY || RP__UNLIKELY(wc->status != RP_WC_SUCCESS))
        rp__proxy_cq_wake(cq);
    else if (RP__UNLIKELY(cq->has_sleeper))
        wake_sleeper(cq);
}

void rp__proxy_cq_disown(struct proxy_cq *cq, const struct proxy_qp *sender)
{
    for (uint32_t i = 0; i < cq->count; i++) {
        if (entry_at(cq, i)->sender == sender)
            entry_at(cq, i)->sender = NULL;
    }
}

static int take(struct proxy_cq *cq, rp_wc *wcs, int max)
{
    if (RP__UNLIKELY(cq->broken))
        return rp_fail(RP_ERR_OVERRUN,
                       "CQ %u overflowed its depth of %u and is unusable; poll it sooner, or make "
                       "it deeper",
                       cq->base.object.id, cq->capacity);
    const uint32_t count = RP__MIN(cq->count, (uint32_t)max);
    for (uint32_t i = 0; i < count; i++) {
        const struct completion *entry = entry_at(cq, i);
        wcs[i] = entry->wc;
        if (entry->sender != NULL)
            entry->sender->sends.released = entry->request + 1;
    }
    cq->count -= count;
    /* Starting afresh keeps a deep CQ that is seldom full in a few cache lines. */
    cq->head = cq->count == 0 ? 0 : (uint32_t)(entry_at(cq, count) - cq->entries);
    return (int)count;
}

static int poll_cq(rp_cq *base, rp_wc *wcs, int max)
{
    struct proxy_cq *cq = (struct proxy_cq *)base;
    struct proxy_device *device = device_of(&base->object);
    rp__lock_hold hold = rp__lock(&device->lock);
    if (rp__ring_has_entry(&device->completions) || RP__UNLIKELY(device->needs_room)) {
        rp__ring_prepare(&device->posts);
        rp__proxy_harvest(device);
    }
    const int count = take(cq, wcs, max);
    device->empty_polls = count == 0 ? device->empty_polls + 1 : 0;
    const bool yield = count == 0 && device->empty_polls % EMPTY_POLLS_PER_YIELD == 0;
    /* Its real CQ wakes the daemon for solicited completions only. */
    if (RP__UNLIKELY(cq->soliciting) && count == 0)
        wake_daemon(device);
    rp__unlock(&device->lock, hold);
    if (RP__UNLIKELY(yield))
        rp__proxy_give_way(device);
    if (count == 0)
        rp__stop_speculating();
    return count;
}

static rp_status allocate_entries(uint32_t depth, struct completion **entries)
{
    *entries = malloc((size_t)depth * sizeof(**entries));
    if (*entries != NULL)
        return RP_OK;
    rp__fail_errno(ENOMEM, "cannot make a CQ of depth %u", depth);
    return RP_ERR_NO_MEMORY;
}

static rp_status create_real(struct proxy_device *device, struct proxy_cq *cq)
{
    struct rp__proxy_call call;
    struct rp__proxy_reply reply;
    rp__proxy_prepare(&call, RP__PROXY_CQ_CREATE, 0)->number = cq->capacity;
    call.cq_vector = cq->base.vector;
    RP__TRY(rp__proxy_call(device, &call, &reply));
    cq->handle = reply.handle;
    cq->alarms = &device->shared->alarms[rp__handle_index(cq->handle) % RP__PROXY_CQS_MAX];
    cq->wakes = device->line.socket->link->coherent ? &cq->alarms->wakes : &cq->private_wakes;
    return rp__proxy_mirror(device, RP__PROXY_CQ, cq->handle, cq);
}

rp_status rp__proxy_cq_create(rp_cq *base)
{
    struct proxy_cq *cq = (struct proxy_cq *)base;
    base->poll = poll_cq;
    cq->capacity = base->depth;
    cq->ready.fd = -1;
    RP__TRY(allocate_entries(cq->capacity, &cq->entries));
    const rp_status status = create_real(device_of(&base->object), cq);
    if (status != RP_OK)
        free(cq->entries);
    return status;
}

void rp__proxy_cq_destroy(rp_cq *base)
{
    struct proxy_cq *cq = (struct proxy_cq *)base;
    struct proxy_device *device = device_of(&base->object);
    rp__lock_visit(&device->lock);
    rp__handles_remove(&device->mirrors[RP__PROXY_CQ], cq->handle);
    cq->arming = DISARMED;
    want_nudges(cq);
    rp__unlock(&device->lock, NULL);
    rp__proxy_destroy(device, RP__PROXY_CQ, cq->handle);
    rp__flag_close(&cq->ready);
    free(cq->entries);
}

/* Leaves `*entries` for the caller to free: the old ones, or on failure the new. */
static rp_status move_entries(struct proxy_cq *cq, uint32_t depth, struct completion **entries)
{
    if (cq->count > depth)
        return rp_fail(RP_ERR_BUSY, "cannot resize CQ %u to depth %u: it holds %u completions",
                       cq->base.object.id, depth, cq->count);
    for (uint32_t i = 0; i < cq->count; i++)
        (*entries)[i] = *entry_at(cq, i);
    struct completion *old = cq->entries;
    cq->entries = *entries;
    cq->head = 0;
    cq->capacity = depth;
    cq->base.depth = depth;
    *entries = old;
    return RP_OK;
}

rp_status rp__proxy_cq_resize(rp_cq *base, uint32_t depth)
{
    struct proxy_cq *cq = (struct proxy_cq *)base;
    struct proxy_device *device = device_of(&base->object);
    struct rp__proxy_call call;
    struct completion *entries = NULL;
    rp__proxy_prepare(&call, RP__PROXY_CQ_RESIZE, cq->handle)->number = depth;
    call.serial = cq->serial;
    RP__TRY(rp__proxy_call(device, &call, NULL));
    if (depth < cq->capacity)
        RP__TRY(rp__proxy_collect(device, cq->handle));
    RP__TRY(allocate_entries(depth, &entries));
    rp__lock_visit(&device->lock);
    const rp_status status = move_entries(cq, depth, &entries);
    rp__unlock(&device->lock, NULL);
    free(entries);
    return status;
}

int rp__proxy_cq_open_fd(rp_cq *base)
{
    struct proxy_cq *cq = (struct proxy_cq *)base;
    RP__TRY(rp__flag_open(&cq->ready));
    return cq->ready.fd;
}

/* Has the daemon tell of the next completion, then looks for one that it may have just missed. */
static void set_alarm(struct proxy_device *device, struct proxy_cq *cq)
{
    if (RP__UNLIKELY(cq->soliciting) && rp__ring_has_room(&device->posts, 1)) {
        const union rp__entry entry = {.post.queue = cq->handle};
        rp__ring_write(&device->posts, RP__ENTRY_UNSOLICIT, &entry, RP__POST_HEAD);
        wake_daemon(device);
        cq->soliciting = false;
    }
    want_nudges(cq);
    rp__ring_fence(&device->posts);
    rp__proxy_harvest(device);
}

/* A call, because a completion that came before the real CQ was armed could be of either kind. */
static rp_status solicit(struct proxy_device *device, struct proxy_cq *cq)
{
    struct rp__proxy_call call;
    struct rp__proxy_reply reply;
    rp__proxy_prepare(&call, RP__PROXY_CQ_SOLICIT, cq->handle)->serial = ++cq->serial;
    RP__TRY(rp__proxy_call(device, &call, &reply));
    if (reply.more) {
        rp__proxy_catch_up(device);
        RP__TRY(rp__proxy_collect(device, cq->handle));
    }
    rp__lock_visit(&device->lock);
    rp__proxy_harvest(device);
    cq->soliciting = true;
    if (cq->arming == ARMED_ANY || cq->has_sleeper) {
        cq->arming = ARMED_ANY;
        set_alarm(device, cq);
    } else {
        cq->arming = ARMED_SOLICITED;
    }
    rp__unlock(&device->lock, NULL);
    return RP_OK;
}

rp_status rp__proxy_cq_arm(rp_cq *base, rp_arm arm)
{
    struct proxy_cq *cq = (struct proxy_cq *)base;
    struct proxy_device *device = device_of(&base->object);
    rp__lock_hold hold = rp__lock(&device->lock);
    rp__proxy_harvest(device);
    rp__flag_set(&cq->ready, false);
    const bool needs_call = arm == RP_ARM_SOLICITED && cq->arming == DISARMED;
    if (arm == RP_ARM_ANY) {
        cq->arming = ARMED_ANY;
        set_alarm(device, cq);
    }
    rp__unlock(&device->lock, hold);
    if (!needs_call)
        return RP_OK;
    pthread_mutex_lock(&device->base.mutex);
    const rp_status status = solicit(device, cq);
    pthread_mutex_unlock(&device->base.mutex);
    return status;
}

/* On a coherent link the daemon wakes the futex itself, sparing the hop through a second thread. */
void rp__proxy_cq_sleep(rp_cq *base, uint64_t deadline_ns)
{
    struct proxy_cq *cq = (struct proxy_cq *)base;
    struct proxy_device *device = device_of(&base->object);
    rp__lock_hold hold = rp__lock(&device->lock);
    const uint32_t wakes = atomic_load(cq->wakes);
    if (cq->arming == ARMED_SOLICITED)
        cq->arming = ARMED_ANY;
    if (cq->wakes != &cq->private_wakes)
        atomic_fetch_add(&cq->alarms->by_futex, 1);
    cq->has_sleeper = cq->count == 0 && !cq->broken && !device->base.lost;
    set_alarm(device, cq);
    const bool sleeps = cq->has_sleeper;
    rp__unlock(&device->lock, hold);
    if (!sleeps)
        return;
    const struct timespec deadline = rp__timespec(deadline_ns);
    syscall(SYS_futex, cq->wakes, FUTEX_WAIT_BITSET, wakes,
            deadline_ns == RP__NEVER ? NULL : &deadline, NULL, FUTEX_BITSET_MATCH_ANY);
    /* Core lets one thread sleep at a time. */
    hold = rp__lock(&device->lock);
    cq->has_sleeper = false;
    want_nudges(cq);
    rp__unlock(&device->lock, hold);
}
