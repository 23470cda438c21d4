/* How a call waits: it polls for a while, then arms the CQs and sleeps. The service thread is the
 * only one that sleeps on devices, and it wakes the caller whose channel has changed. */
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "msg/hub.h"

#define YIELDS_MAX 100

void rp__hub_lock_contended(rp_hub *hub)
{
    atomic_fetch_add_explicit(&hub->contenders, 1, memory_order_relaxed);
    rp__lock_contended(&hub->lock);
    atomic_fetch_sub_explicit(&hub->contenders, 1, memory_order_relaxed);
}

void rp__hub_let_others_in(rp_hub *hub)
{
    for (int i = 0; i < YIELDS_MAX && atomic_load(&hub->contenders) > 0; i++)
        sched_yield();
}

void rp__wake_sleepers(rp_hub *hub, struct rp__wait_queue *waiters)
{
    hub->sleepers -= waiters->needs_cqs ? waiters->sleepers : 0;
    waiters->sleepers = 0;
    atomic_fetch_add(&waiters->wakeups, 1);
    syscall(SYS_futex, &waiters->wakeups, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static void sleep_on(struct rp__call *call, struct rp__wait_queue *waiters, uint64_t until_ns)
{
    rp_hub *hub = call->hub;
    const uint32_t wakeups = atomic_load(&waiters->wakeups);
    const struct timespec until = rp__timespec(until_ns);
    waiters->sleepers++;
    hub->sleepers += waiters->needs_cqs;
    rp__call_leave(call);
    syscall(SYS_futex, &waiters->wakeups, FUTEX_WAIT_BITSET_PRIVATE, wakeups,
            until_ns == RP__NEVER ? NULL : &until, NULL, FUTEX_BITSET_MATCH_ANY);
    rp__call_relock(call);
    if (atomic_load(&waiters->wakeups) == wakeups) {
        waiters->sleepers--;
        hub->sleepers -= waiters->needs_cqs;
    }
}

static void read_clock(struct rp__call *call)
{
    call->now_ns = rp__now_ns();
    if (call->deadline_ns == 0) {
        call->deadline_ns = call->timeout_ms < 0
                                ? RP__NEVER
                                : call->now_ns + (uint64_t)call->timeout_ms * RP__NS_PER_MS;
        call->heard = true;
    }
    if (call->heard)
        call->spin_until_ns = call->now_ns + call->hub->spin_ns;
    call->heard = false;
    call->polls = 0;
}

bool rp__call_wait_slow(struct rp__call *call, struct rp__wait_queue *waiters)
{
    rp_hub *hub = call->hub;
    if (call->timeout_ms == 0)
        return false;
    read_clock(call);
    if (call->now_ns >= call->deadline_ns)
        return false;
    if (hub->spin_ns == 0 || call->now_ns >= call->spin_until_ns + call->expect_ns) {
        const uint64_t wake_ns = call->wake_ns != 0 ? call->wake_ns : RP__NEVER;
        if (!rp__hub_poll(hub, true)) {
            sleep_on(call, waiters, RP__MIN(call->deadline_ns, wake_ns));
            return true;
        }
    }
    if (atomic_load_explicit(&hub->contenders, memory_order_relaxed) > 0) {
        rp__call_leave(call);
        rp__hub_let_others_in(hub);
        rp__call_relock(call);
    }
    return true;
}

bool rp__call_sleep(struct rp__call *call, struct rp__wait_queue *waiters)
{
    read_clock(call);
    if (call->now_ns >= call->deadline_ns)
        return false;
    sleep_on(call, waiters, call->deadline_ns);
    return true;
}
