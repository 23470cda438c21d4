/* Completion queues: their life, and waiting on them. The completions are the backend's. Core owns
 * a CQ's descriptor, set once under the device's mutex, and the turn to sleep, under `turn_mutex`.
 */
#include "core/cq.h"

#include "base/api.h"
#include "base/mutex.h"
#include "config/settings.h"
#include "core/device.h"

#define DEFAULT_DEPTH 4096
/* Few, because a poll that finds nothing may still have done a step of a long copy. */
#define POLLS_PER_CLOCK_READ 4

static rp_status start_cq(struct rp__object *object)
{
    rp_cq *cq = RP__HANDLE(object, rp_cq);
    RP__TRY(RP__OP(object->device, cq_create, cq));
    rp__mutex_init(&cq->core.turn_mutex);
    rp__cond_open(&cq->core.turn_free);
    return RP_OK;
}

static rp_status create_cq(rp_device *device, const rp_cq_attr *attr, rp_cq **cq)
{
    RP__REQUIRE(device);
    RP__REQUIRE(cq);
    rp_cq_attr wanted;
    RP__TRY(RP__READ_ATTR(rp_cq_attr, &wanted, attr, RP_CQ_SINGLE_THREAD));
    RP__TRY(rp__device_check_limit(device, "CQ depth", wanted.depth, device->info.max_cq_depth));
    const rp_cq model = {
        .object = {.device = device,
                   .kind = RP__KIND_CQ,
                   .events = wanted.events,
                   .context = wanted.context},
        .flags = wanted.flags,
        .vector = wanted.vector,
        .depth =
            wanted.depth != 0 ? wanted.depth : RP__MIN(DEFAULT_DEPTH, device->info.max_cq_depth),
        .core = {.spin_ns = rp__setting(RP__SETTING_WAIT_SPIN),
                 .fd = -1,
                 .sleeps_on_fd = device->ops->cq_sleep == NULL},
    };
    struct rp__object *made = NULL;
    RP__TRY(rp__object_create(&model.object, start_cq, &made));
    *cq = RP__HANDLE(made, rp_cq);
    return RP_OK;
}

rp_status rp_cq_create(rp_device *device, const rp_cq_attr *attr, rp_cq **cq)
{
    return RP__CONTROL(create_cq(device, attr, cq));
}

static rp_status destroy_cq(struct rp__object *object)
{
    rp_cq *cq = RP__HANDLE(object, rp_cq);
    rp__cq_leave_group(cq);
    RP__VOID_OP_IF_ANY(object->device, cq_destroy, cq);
    rp__cond_close(&cq->core.turn_free);
    pthread_mutex_destroy(&cq->core.turn_mutex);
    return RP_OK;
}

rp_status rp_cq_destroy(rp_cq *cq)
{
    return RP__CONTROL(cq == NULL ? RP_OK : rp__object_destroy(&cq->object, destroy_cq));
}

static rp_status resize_cq(rp_cq *cq, uint32_t depth)
{
    RP__REQUIRE(cq);
    rp_device *device = cq->object.device;
    RP__TRY(rp__device_check_cap(device, RP_CAP_CQ_RESIZE));
    if (depth == 0)
        return rp_fail(RP_ERR_INVALID, "cannot resize CQ %u to depth 0", cq->object.id);
    RP__TRY(rp__device_check_limit(device, "CQ depth", depth, device->info.max_cq_depth));
    RP__TRY(rp__device_enter(device));
    const rp_status status = device->ops->cq_resize(cq, depth);
    if (status == RP_OK && cq->depth < depth)
        cq->depth = depth;
    return rp__device_leave(device, status);
}

rp_status rp_cq_resize(rp_cq *cq, uint32_t depth)
{
    return RP__CONTROL(resize_cq(cq, depth));
}

uint32_t rp_cq_depth(const rp_cq *cq)
{
    return cq != NULL ? cq->depth : 0;
}

void *rp_cq_context(const rp_cq *cq)
{
    return cq != NULL ? cq->object.context : NULL;
}

int rp__cq_open_fd(rp_cq *cq)
{
    if (cq->core.fd >= 0)
        return cq->core.fd;
    RP__TRY(rp__device_check_alive(cq->object.device));
    const int fd = RP__OP(cq->object.device, cq_open_fd, cq);
    if (fd >= 0)
        cq->core.fd = fd;
    return fd;
}

/* Waiting: spin while that pays, then arm, poll again and sleep. */

/* A timeout that costs no clock read until something has to know the time. */
struct timeout {
    int ms;
    uint64_t deadline_ns; /* 0 until then */
};

static uint64_t deadline_of(struct timeout *timeout)
{
    if (timeout->deadline_ns == 0)
        timeout->deadline_ns = rp__deadline(timeout->ms);
    return timeout->deadline_ns;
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
    return RP__CONTROL(share_fd(cq));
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
    return fd < 0 ? fd : RP__OP(cq->object.device, cq_arm, cq, arm);
}

rp_status rp_cq_arm(rp_cq *cq, rp_arm arm)
{
    return RP__CONTROL(arm_cq(cq, arm));
}

static int spin(rp_cq *cq, rp_wc *wcs, int max, struct timeout *timeout)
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
            until = RP__MIN(now + cq->core.spin_ns, deadline_of(timeout));
        if (now >= until)
            return 0;
    }
}

/* Sleeping. Arming quiets the descriptor, which could swallow the wake-up meant for another thread.
 * So threads take turns: one arms and sleeps, and the next polls when that one leaves. */

/* RP_ERR_TIMEOUT, with no message, if another thread still has the turn at the deadline. */
static rp_status take_turn(rp_cq *cq, uint64_t deadline_ns)
{
    rp__mutex_take(&cq->core.turn_mutex);
    rp_status status = RP_OK;
    while (cq->core.turn_taken && status == RP_OK)
        status =
            rp__sleep_on_cond(&cq->core.turn_free, &cq->core.turn_mutex, deadline_ns, NULL, NULL);
    if (!cq->core.turn_taken)
        status = RP_OK;
    cq->core.turn_taken = true;
    pthread_mutex_unlock(&cq->core.turn_mutex);
    return status;
}

static int end_turn(rp_cq *cq, int result)
{
    rp__mutex_take(&cq->core.turn_mutex);
    const bool alarmed = cq->core.alarmed;
    cq->core.alarmed = false;
    cq->core.turn_taken = false;
    rp__cond_signal(&cq->core.turn_free);
    pthread_mutex_unlock(&cq->core.turn_mutex);
    if (alarmed) {
        rp_device *device = cq->object.device;
        rp__mutex_lock(&device->mutex);
        rp__flag_set(&device->core.alarm, --device->core.failed_sleepers != 0 || device->lost);
        rp__mutex_unlock(&device->mutex);
    }
    return result;
}

void rp__cq_failed(rp_cq *cq)
{
    rp_device *device = cq->object.device;
    rp__mutex_take(&cq->core.turn_mutex);
    if (cq->core.turn_taken && !cq->core.alarmed) {
        cq->core.alarmed = true;
        device->core.failed_sleepers++;
        rp__flag_set(&device->core.alarm, true);
    }
    pthread_mutex_unlock(&cq->core.turn_mutex);
    rp__cq_tell_group(cq);
}

/* Reports a lost device only once the CQ has given up its flushed completions. */
static int poll_unless_lost(rp_cq *cq, rp_wc *wcs, int max)
{
    rp_device *device = cq->object.device;
    int count = cq->poll(cq, wcs, max);
    if (count != 0 || !device->lost)
        return count;
    /* rp__device_lose() flushes under the device's mutex, so take the mutex to wait until it is
     * done. */
    RP__TRY(rp__device_enter_any(device));
    rp__device_leave(device, RP_OK);
    count = cq->poll(cq, wcs, max);
    return count != 0 ? count : rp__device_check_alive(device);
}

static int arm_and_poll(rp_cq *cq, rp_wc *wcs, int max)
{
    const rp_device *device = cq->object.device;
    const rp_status status = RP__OP(device, cq_arm, cq, RP_ARM_ANY);
    const int count = poll_unless_lost(cq, wcs, max);
    return count != 0 ? count : status;
}

struct cq_sleep {
    rp_cq *cq;
    rp_wc *wcs;
    int max;
    uint64_t deadline_ns;
};

static int sleep_on_descriptor(const struct cq_sleep *sleep)
{
    rp_cq *cq = sleep->cq;
    const int fd = open_fd(cq);
    const int count = fd < 0 ? poll_unless_lost(cq, sleep->wcs, sleep->max)
                             : arm_and_poll(cq, sleep->wcs, sleep->max);
    if (count != 0 || fd < 0)
        return count != 0 ? count : fd;
    struct pollfd fds[] = {{.fd = fd, .events = POLLIN},
                           {.fd = cq->object.device->core.alarm.fd, .events = POLLIN}};
    const rp_status status = rp__sleep_on_fds(fds, RP__COUNT(fds), sleep->deadline_ns, NULL, NULL);
    return status == RP_ERR_TIMEOUT ? 0 : status;
}

static int sleep_in_turn(void *argument)
{
    const struct cq_sleep *sleep = argument;
    rp_cq *cq = sleep->cq;
    if (rp__interruptible())
        cq->core.sleeps_on_fd = true;
    int count = poll_unless_lost(cq, sleep->wcs, sleep->max);
    while (count == 0) {
        if (cq->core.sleeps_on_fd)
            count = sleep_on_descriptor(sleep);
        else
            cq->object.device->ops->cq_sleep(cq, sleep->deadline_ns);
        if (count == 0)
            count = poll_unless_lost(cq, sleep->wcs, sleep->max);
        if (count == 0 && sleep->deadline_ns != RP__NEVER && rp__now_ns() >= sleep->deadline_ns)
            break;
    }
    return count;
}

static void end_cancelled_turn(void *argument)
{
    end_turn(((const struct cq_sleep *)argument)->cq, 0);
}

static int sleep_for_any(rp_cq *cq, rp_wc *wcs, int max, uint64_t deadline_ns)
{
    struct cq_sleep sleep = {cq, wcs, max, deadline_ns};
    rp__cancel_defer();
    int result = take_turn(cq, deadline_ns);
    if (result == RP_OK)
        result = end_turn(cq, rp__with_undo(sleep_in_turn, end_cancelled_turn, &sleep));
    else if (result == RP_ERR_TIMEOUT)
        result = 0;
    return rp__allow_cancel_after(result);
}

/* Ends a wait that found nothing. An event loop will now sleep on the descriptor, so arm the CQ,
 * unless another thread is asleep on that descriptor: arming again could erase its wake-up. */
static int give_up(rp_cq *cq, rp_wc *wcs, int max)
{
    const rp_device *device = cq->object.device;
    if (!atomic_load_explicit(&cq->core.fd_shared, memory_order_acquire))
        return device->lost ? poll_unless_lost(cq, wcs, max) : 0;
    rp__cancel_defer();
    if (!cq->core.sleeps_on_fd)
        return rp__allow_cancel_after(arm_and_poll(cq, wcs, max));
    if (take_turn(cq, 0) != RP_OK)
        return rp__allow_cancel_after(poll_unless_lost(cq, wcs, max));
    return rp__allow_cancel_after(end_turn(cq, arm_and_poll(cq, wcs, max)));
}

RP__INLINE int wait_for_any(rp_cq *cq, rp_wc *wcs, int max, struct timeout *timeout)
{
    int count = cq->poll(cq, wcs, max);
    if (count != 0)
        return count;
    if (timeout->ms == 0)
        return give_up(cq, wcs, max);
    if (cq->core.spin_ns != 0 && rp__spin_is_due(&cq->core.spins)) {
        count = spin(cq, wcs, max, timeout);
        if (count != 0) {
            rp__spin_forgive(&cq->core.spins, UINT32_MAX);
            return count;
        }
        rp__spin_missed(&cq->core.spins);
    }
    count = sleep_for_any(cq, wcs, max, deadline_of(timeout));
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
    struct timeout timeout = {.ms = timeout_ms};
    int total = 0;
    while (total < min) {
        const int count = wait_for_any(cq, wcs + total, max - total, &timeout);
        /* Return the completions already copied. A failure lasts, so the next call reports it. */
        if (count <= 0)
            return total != 0 ? total : count;
        if (RP_LOG_ENABLED(RP_LOG_DATA))
            rp__cq_log("rp_cq_wait", wcs + total, count);
        total += count;
        /* Check the deadline here too, or completions that keep arriving one by one would outlast
         * it. */
        if (total < min && timeout_ms > 0 && rp__now_ns() >= deadline_of(&timeout))
            timeout.ms = 0;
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
