/* Waiting for completions: spin while that pays, then arm, poll again and sleep. */
#include <errno.h>
#include <poll.h>

#include "base/api.h"
#include "core/cq.h"
#include "core/device.h"
#include "log/data.h"

#define POLLS_PER_CLOCK_READ 64

/* A timeout that costs no clock read until something has to know the time. */
struct patience {
    int timeout_ms;
    uint64_t deadline_ns; /* 0 until then */
};

static uint64_t deadline_of(struct patience *patience)
{
    if (patience->deadline_ns == 0)
        patience->deadline_ns = rp__deadline(patience->timeout_ms);
    return patience->deadline_ns;
}

static int open_fd(rp_cq *cq)
{
    const int fd = atomic_load_explicit(&cq->core.fd, memory_order_acquire);
    if (fd >= 0)
        return fd;
    RP__TRY(rp__device_enter(cq->object.device));
    return rp__device_leave(cq->object.device, rp__cq_open_fd(cq));
}

static int share_fd(rp_cq *cq)
{
    RP__REQUIRE(cq);
    const int fd = open_fd(cq);
    if (fd >= 0)
        cq->core.fd_shared = true;
    return fd;
}

int rp_cq_fd(rp_cq *cq)
{
    return RP__TRACED(share_fd(cq));
}

static rp_status arm_cq(rp_cq *cq, rp_arm arm)
{
    RP__REQUIRE(cq);
    if (arm != RP_ARM_ANY && arm != RP_ARM_SOLICITED)
        return rp_fail(RP_ERR_INVALID, "cannot arm CQ %u: %d is not an rp_arm", cq->object.id, arm);
    if (arm == RP_ARM_SOLICITED)
        RP__TRY(rp__device_check_cap(cq->object.device, RP_CAP_ARM_SOLICITED));
    RP__TRY(rp__device_check_alive(cq->object.device));
    const int fd = open_fd(cq);
    return fd < 0 ? fd : cq->object.device->ops->cq_arm(cq, arm);
}

rp_status rp_cq_arm(rp_cq *cq, rp_arm arm)
{
    return RP__TRACED(arm_cq(cq, arm));
}

static int spin(rp_cq *cq, rp_wc *wcs, int max, struct patience *patience)
{
    uint64_t until = 0;
    for (;;) {
        for (int i = 0; i < POLLS_PER_CLOCK_READ; i++) {
            rp__cpu_relax();
            const int count = cq->poll(cq, wcs, max);
            if (count != 0)
                return count;
        }
        const uint64_t now = rp__now_ns();
        if (until == 0)
            until = RP__MIN(now + cq->core.spin_ns, deadline_of(patience));
        if (now >= until)
            return 0;
    }
}

/* Sleeping. Arming quiets the descriptor, which could swallow the wake-up meant for another thread.
 * So threads take turns: one arms and sleeps, and the next polls when that one leaves. */

static bool take_turn(rp_cq *cq, uint64_t deadline_ns)
{
    pthread_mutex_lock(&cq->core.turn_mutex);
    bool in_time = deadline_ns != 0;
    while (cq->core.turn_taken && in_time)
        in_time = rp__cond_wait(&cq->core.turn_free, &cq->core.turn_mutex, deadline_ns);
    const bool taken = !cq->core.turn_taken;
    cq->core.turn_taken = true;
    pthread_mutex_unlock(&cq->core.turn_mutex);
    return taken;
}

static int end_turn(rp_cq *cq, int result)
{
    pthread_mutex_lock(&cq->core.turn_mutex);
    const bool roused = cq->core.roused;
    cq->core.roused = false;
    cq->core.turn_taken = false;
    pthread_cond_signal(&cq->core.turn_free);
    pthread_mutex_unlock(&cq->core.turn_mutex);
    if (roused) {
        rp_device *device = cq->object.device;
        pthread_mutex_lock(&device->mutex);
        rp__flag_set(&device->core.alarm, --device->core.roused_cqs != 0 || device->lost);
        pthread_mutex_unlock(&device->mutex);
    }
    return result;
}

void rp__cq_failed(rp_cq *cq)
{
    rp_device *device = cq->object.device;
    pthread_mutex_lock(&cq->core.turn_mutex);
    if (cq->core.turn_taken && !cq->core.roused) {
        cq->core.roused = true;
        device->core.roused_cqs++;
        rp__flag_set(&device->core.alarm, true);
    }
    pthread_mutex_unlock(&cq->core.turn_mutex);
    rp__cq_tell_group(cq);
}

/* A lost device's flushed work comes first. */
static int poll_unless_lost(rp_cq *cq, rp_wc *wcs, int max)
{
    rp_device *device = cq->object.device;
    int count = cq->poll(cq, wcs, max);
    if (count != 0 || !device->lost)
        return count;
    /* The flush happens under the mutex, and may not be over. */
    RP__TRY(rp__device_enter_any(device));
    rp__device_leave(device, RP_OK);
    count = cq->poll(cq, wcs, max);
    return count != 0 ? count : rp__device_check_alive(device);
}

static int arm_and_poll(rp_cq *cq, rp_wc *wcs, int max)
{
    const rp_device *device = cq->object.device;
    const rp_status status = device->ops->cq_arm(cq, RP_ARM_ANY);
    const int count = poll_unless_lost(cq, wcs, max);
    return count != 0 ? count : status;
}

static int sleep_on_descriptor(rp_cq *cq, rp_wc *wcs, int max, uint64_t deadline_ns)
{
    const int fd = open_fd(cq);
    const int count = fd < 0 ? poll_unless_lost(cq, wcs, max) : arm_and_poll(cq, wcs, max);
    if (count != 0 || fd < 0)
        return count != 0 ? count : fd;
    struct pollfd fds[] = {{.fd = fd, .events = POLLIN},
                           {.fd = cq->object.device->core.alarm.fd, .events = POLLIN}};
    if (poll(fds, RP__COUNT(fds), rp__timeout_until(deadline_ns)) < 0 && errno != EINTR)
        return rp__fail_errno(errno, "cannot wait on CQ %u", cq->object.id);
    return 0;
}

static int sleep_in_turn(rp_cq *cq, rp_wc *wcs, int max, uint64_t deadline_ns)
{
    void (*const backend_sleep)(rp_cq *, uint64_t) = cq->object.device->ops->cq_sleep;
    int count = poll_unless_lost(cq, wcs, max);
    while (count == 0) {
        if (backend_sleep != NULL)
            backend_sleep(cq, deadline_ns);
        else
            count = sleep_on_descriptor(cq, wcs, max, deadline_ns);
        if (count == 0)
            count = poll_unless_lost(cq, wcs, max);
        if (count == 0 && deadline_ns != RP__NEVER && rp__now_ns() >= deadline_ns)
            break;
    }
    return count;
}

/* Leaves an event loop's descriptor quiet and armed, unless a sleeper is seeing to that. */
static int give_up(rp_cq *cq, rp_wc *wcs, int max)
{
    const rp_device *device = cq->object.device;
    if (!atomic_load_explicit(&cq->core.fd_shared, memory_order_acquire))
        return device->lost ? poll_unless_lost(cq, wcs, max) : 0;
    if (device->ops->cq_sleep != NULL)
        return arm_and_poll(cq, wcs, max);
    if (!take_turn(cq, 0))
        return poll_unless_lost(cq, wcs, max);
    return end_turn(cq, arm_and_poll(cq, wcs, max));
}

RP__INLINE int wait_for_any(rp_cq *cq, rp_wc *wcs, int max, struct patience *patience)
{
    int count = cq->poll(cq, wcs, max);
    if (count != 0)
        return count;
    if (patience->timeout_ms == 0)
        return give_up(cq, wcs, max);
    if (cq->core.spin_ns != 0 && rp__spin_is_due(&cq->core.spins)) {
        count = spin(cq, wcs, max, patience);
        if (count != 0) {
            rp__spin_forgive(&cq->core.spins, UINT32_MAX);
            return count;
        }
        rp__spin_missed(&cq->core.spins);
    }
    const uint64_t deadline = deadline_of(patience);
    if (take_turn(cq, deadline))
        count = end_turn(cq, sleep_in_turn(cq, wcs, max, deadline));
    return count != 0 ? count : give_up(cq, wcs, max);
}

RP__COLD static rp_status refuse_wait(const rp_cq *cq, const rp_wc *wcs, int min, int max,
                                      int timeout_ms)
{
    RP__REQUIRE(cq);
    RP__REQUIRE(wcs);
    RP__TRY(rp__check_timeout(timeout_ms));
    return rp_fail(RP_ERR_INVALID,
                   "cannot wait for at least %d and at most %d completions; both must be positive, "
                   "and in that order",
                   min, max);
}

RP__INLINE int wait_for(rp_cq *cq, rp_wc *wcs, int min, int max, int timeout_ms)
{
    if (RP__UNLIKELY(cq == NULL || wcs == NULL || min < 1 || max < min || timeout_ms < RP_FOREVER))
        return refuse_wait(cq, wcs, min, max, timeout_ms);
    struct patience patience = {.timeout_ms = timeout_ms};
    int total = 0;
    while (total < min) {
        const int count = wait_for_any(cq, wcs + total, max - total, &patience);
        /* The failures last, so the next call reports one that completions hide here. */
        if (count <= 0)
            return total != 0 ? total : count;
        if (RP_LOG_ENABLED(RP_LOG_DATA))
            rp__log_completions("rp_cq_wait", wcs + total, count);
        total += count;
        /* A trickle of completions must not put the deadline off. */
        if (total < min && timeout_ms > 0 && rp__now_ns() >= deadline_of(&patience))
            patience.timeout_ms = 0;
    }
    return total;
}

int rp_cq_wait(rp_cq *cq, rp_wc *wcs, int max, int timeout_ms)
{
    return RP__TRACED(wait_for(cq, wcs, 1, max, timeout_ms));
}

int rp_cq_wait_many(rp_cq *cq, rp_wc *wcs, int min, int max, int timeout_ms)
{
    return RP__TRACED(wait_for(cq, wcs, min, max, timeout_ms));
}
