#include "soft/check/hold.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>

#include "base/fd.h"
#include "core/device.h"
#include "soft/check/report.h"

/* A request is held until one of the next few polls, or for one or two ticks if none comes. */
#define HOLD_POLLS 3U
#define TICK_NS RP__NS_PER_MS
#define UNHELD_POSTS_MAX (1U << 16)

static struct rp__list holders;
static _Atomic bool holding;
static _Atomic uint32_t polls; /* those that found a request held */

void rp__check_holds_reset(void)
{
    rp__list_init(&holders);
    holding = false;
}

void rp__check_hold_init(struct check_hold *hold, struct check_sq *sq, const rp_qp *qp)
{
    *hold = (struct check_hold){.sq = sq,
                                .device = check_device_of(&qp->object),
                                .random = (uint64_t)rp__reports_seed() << 32 | qp->object.id};
}

static void set_timer(struct check_device *device)
{
    device->polls_at_tick = polls;
    timerfd_settime(device->timer.fd, 0, &(struct itimerspec){.it_value = rp__timespec(TICK_NS)},
                    NULL);
}

void rp__check_hold_cancel(struct check_hold *hold)
{
    rp__list_remove(&hold->node);
    atomic_store_explicit(&holding, !rp__list_empty(&holders), memory_order_relaxed);
}

/* True if a request is left, which waits for a read. */
static bool start(struct check_hold *hold, bool unprompted)
{
    rp__check_sq_start(hold->sq, unprompted);
    const bool waits = check_sq_held_count(hold->sq) != 0;
    if (waits)
        hold->device->fence_waits = true;
    else
        rp__check_hold_cancel(hold);
    return waits;
}

static struct check_hold *holder_at(struct rp__list *node)
{
    return RP__CONTAINER(node, struct check_hold, node);
}

/* SplitMix64. */
static uint64_t draw(struct check_hold *hold)
{
    uint64_t value = hold->random += UINT64_C(0x9e3779b97f4a7c15);
    value = (value ^ value >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    value = (value ^ value >> 27) * UINT64_C(0x94d049bb133111eb);
    return value ^ value >> 31;
}

void rp__check_hold_back(struct check_hold *hold)
{
    const uint32_t delay = (uint32_t)(draw(hold) % HOLD_POLLS);
    if (rp__list_linked(&hold->node))
        return;
    if (hold->unheld_posts != 0) {
        hold->unheld_posts--;
        start(hold, false);
    }
    if (check_sq_held_count(hold->sq) == 0)
        return;
    hold->polls_left = delay;
    rp__list_append(&holders, &hold->node);
    atomic_store_explicit(&holding, true, memory_order_relaxed);
    if (!hold->device->timer_runs)
        set_timer(hold->device);
    hold->device->timer_runs = true;
}

void rp__check_count_poll(void)
{
    rp__lock_hold held = rp__lock(&rp__check_lock);
    atomic_store_explicit(&polls, polls + 1, memory_order_relaxed);
    RP__LIST_EACH (node, &holders) {
        struct check_hold *hold = holder_at(node);
        if (hold->polls_left != 0) {
            hold->polls_left--;
            continue;
        }
        hold->next_unheld_posts = 0;
        start(hold, false);
    }
    rp__unlock(&rp__check_lock, held);
}

void rp__check_start_held(void)
{
    if (!rp__check_holds_requests())
        return;
    rp__lock_hold held = rp__lock(&rp__check_lock);
    RP__LIST_EACH (node, &holders)
        start(holder_at(node), false);
    rp__unlock(&rp__check_lock, held);
}

bool rp__check_holds_requests(void)
{
    return atomic_load_explicit(&holding, memory_order_relaxed);
}

void rp__check_hold_start(struct check_hold *hold)
{
    bool waits = start(hold, true);
    while (waits && rp__check_sq_pass_fence(hold->sq))
        waits = start(hold, true);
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
        struct check_hold *hold = holder_at(node);
        if (hold->device != device)
            continue;
        hold->unheld_posts = hold->next_unheld_posts;
        hold->next_unheld_posts = RP__MIN(4 * hold->next_unheld_posts + 1, UNHELD_POSTS_MAX);
        rp__check_hold_start(hold);
    }
    device->timer_runs = device->fence_waits;
    if (device->timer_runs)
        set_timer(device);
    else
        timerfd_settime(watch->fd, 0, &(struct itimerspec){0}, NULL);
    rp__unlock(&rp__check_lock, NULL);
}

rp_status rp__check_timer_open(struct check_device *device)
{
    device->timer = (struct rp__watch){
        .fd = rp__fd_adopt(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK)),
        .ready = on_tick};
    if (device->timer.fd < 0)
        return rp__fail_errno(errno, "cannot create the checking mode's timer");
    return rp__loop_watch(device->device->loop, &device->timer, EPOLLIN);
}

void rp__check_timer_close(struct check_device *device)
{
    if (device->timer.fd >= 0)
        rp__loop_unwatch(device->device->loop, &device->timer);
    rp__fd_close(&device->timer.fd);
}
