/* Taking and sharing a hub's lock, and setting its timers. */
#include <sched.h>
#include <unistd.h>

#include "msg/hub.h"

#define YIELDS_MAX 100
#define HOLD_MAX_NS (200 * RP__NS_PER_US)
#define RETRY_MIN_NS RP__NS_PER_MS
#define RETRY_MAX_NS (40 * RP__NS_PER_MS)
#define RETRY_SLOWLY_AFTER_NS (10 * RP__NS_PER_S)
#define RETRY_SLOW_NS (500 * RP__NS_PER_MS)

rp_status rp__hub_check_process(const rp_hub *hub)
{
    if (hub->process == getpid())
        return RP_OK;
    return rp_fail(RP_ERR_STATE,
                   "the hub belongs to process %d; a forked child opens its own, and can import an "
                   "exported stream",
                   (int)hub->process);
}

void rp__hub_lock_contended(rp_hub *hub)
{
    atomic_fetch_add_explicit(&hub->contenders, 1, memory_order_relaxed);
    rp__lock_contended(&hub->lock);
    atomic_fetch_sub_explicit(&hub->contenders, 1, memory_order_relaxed);
}

void rp__hub_acquire(rp_hub *hub)
{
    atomic_fetch_add_explicit(&hub->contenders, 1, memory_order_relaxed);
    rp__lock_visit(&hub->lock);
    atomic_fetch_sub_explicit(&hub->contenders, 1, memory_order_relaxed);
    rp__forbid_sleep(hub);
    hub->acquired_ns = rp__now_ns();
}

void rp__hub_release(rp_hub *hub)
{
    rp__hub_unlock(hub, NULL);
}

void rp__hub_let_others_in(rp_hub *hub)
{
    for (int i = 0; i < YIELDS_MAX && atomic_load(&hub->contenders) > 0; i++)
        sched_yield();
}

void rp__hub_yield(rp_hub *hub)
{
    if (atomic_load(&hub->contenders) == 0 || rp__now_ns() - hub->acquired_ns < HOLD_MAX_NS)
        return;
    rp__hub_release(hub);
    rp__hub_let_others_in(hub);
    rp__hub_acquire(hub);
}

void rp__hub_schedule(rp_hub *hub, struct rp__timer *timer, uint64_t when_ns)
{
    const uint64_t now = rp__now_ns();
    when_ns = RP__MAX(when_ns, now);
    if (when_ns != RP__NEVER && (!rp__timer_pending(timer) || timer->deadline_ns > when_ns))
        rp__timer_start(hub->loop, timer, when_ns - now);
}

uint64_t rp__retry_time(uint64_t since_ns)
{
    const uint64_t now = rp__now_ns();
    const uint64_t elapsed = now - RP__MIN(now, since_ns);
    if (elapsed > RETRY_SLOWLY_AFTER_NS)
        return now + RETRY_SLOW_NS;
    return now + RP__MIN(RP__MAX(elapsed / 8, RETRY_MIN_NS), RETRY_MAX_NS);
}
