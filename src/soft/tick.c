/* While a domain has requests outstanding, the service thread checks every few milliseconds that
 * the application is still polling it, and stands in if not. An idle device has no timer running.
 */
#include <errno.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "base/error.h"
#include "soft/progress.h"

#define PERIOD_SHORTEST_NS RP__NS_PER_MS
#define PERIOD_POLLED_NS (4 * RP__NS_PER_MS)
#define PERIOD_STUCK_NS (16 * RP__NS_PER_MS)
#define TRIM_DELAY_NS (500 * RP__NS_PER_MS)
#define TRIM_LENGTH_LEAST 128U /* a page of the ring */

/* A timerfd, so that the data path starts the tick without waking a thread. */
static void schedule(struct soft_device *device, uint64_t delay_ns)
{
    const struct itimerspec when = {.it_value = rp__timespec(delay_ns)};
    device->tick_period_ns = delay_ns;
    timerfd_settime(device->tick.fd, 0, &when, NULL);
}

void rp__soft_tick_soon(struct soft_domain *domain, uint64_t delay_ns)
{
    struct soft_device *device = domain->device;
    if (!rp__list_linked(&domain->tick_node)) {
        domain->polls_at_tick = atomic_load_explicit(&domain->polls, memory_order_relaxed);
        rp__list_append(&device->ticking, &domain->tick_node);
    }
    if (device->tick_period_ns == 0 || device->tick_period_ns > 4 * delay_ns)
        schedule(device, delay_ns);
}

void rp__soft_start_ticking(struct soft_domain *domain)
{
    domain->ticking = true;
    pthread_mutex_lock(&domain->device->bell_mutex);
    rp__soft_tick_soon(domain, PERIOD_SHORTEST_NS);
    pthread_mutex_unlock(&domain->device->bell_mutex);
}

/* Gives back the pages of the peer's ring and staging area, if the QP has not sent since the last
 * look. True if it should be looked at again. */
static bool trim_qp(struct soft_qp *qp)
{
    struct soft_transmitter *tx = &qp->tx;
    if (tx->mailbox == NULL ||
        (!tx->staging_dirty && tx->position - tx->trimmed_at < TRIM_LENGTH_LEAST))
        return false;
    if (tx->position != tx->seen_by_trim || tx->position != tx->acked) {
        tx->seen_by_trim = tx->position;
        return true;
    }
    const size_t page = (size_t)getpagesize();
    madvise((uint8_t *)tx->mailbox + page, SOFT_MAILBOX_SIZE - page, MADV_REMOVE);
    tx->trimmed_at = tx->position;
    tx->staging_dirty = false;
    return false;
}

static void trim(struct rp__timer *timer)
{
    struct soft_device *device = RP__CONTAINER(timer, struct soft_device, trim);
    for (uint32_t i = 0; i < device->domain_ids.high_water; i++) {
        struct soft_domain *domain = device->domains[i];
        if (domain == NULL || !domain->needs_trim)
            continue;
        const struct soft_hold held = soft_visit(domain);
        domain->needs_trim = false;
        RP__LIST_EACH (node, &domain->members[SOFT_MEMBER_QP])
            domain->needs_trim |= trim_qp(RP__CONTAINER(node, struct soft_qp, member.node));
        soft_unlock(held);
        if (domain->needs_trim)
            rp__timer_start(device->base.loop, timer, TRIM_DELAY_NS);
    }
}

/* A link that is not coherent has pinned the pages. */
static void trim_later(struct soft_domain *domain)
{
    struct soft_device *device = domain->device;
    domain->needs_trim = device->link->coherent;
    if (domain->needs_trim && !rp__list_linked(&device->trim.node))
        rp__timer_start(device->base.loop, &device->trim, TRIM_DELAY_NS);
}

/* Returns the longest period that suits the domain, or 0 if it needs no more ticks. */
static uint64_t stand_in(struct soft_domain *domain)
{
    const struct soft_hold held = soft_visit(domain);
    const bool urgent = rp__soft_serve(domain);
    domain->ticking =
        !rp__list_empty(&domain->active) || (atomic_load(&domain->chores) & SOFT_CHORE_CQS) != 0;
    const uint64_t period_ns = !domain->ticking ? 0 : urgent ? PERIOD_SHORTEST_NS : PERIOD_STUCK_NS;
    soft_unlock(held);
    return period_ns;
}

/* Called with the bell mutex, which it lets go of while it works. */
static uint64_t tick_domain(struct soft_domain *domain)
{
    const uint32_t polls = atomic_load_explicit(&domain->polls, memory_order_relaxed);
    const uint32_t chores = atomic_fetch_or(&domain->chores, SOFT_CHORE_CLOCKS);
    const bool polled = polls != domain->polls_at_tick;
    domain->polls_at_tick = polls;
    if (polled && (chores & SOFT_CHORE_BELLS) == 0)
        return PERIOD_POLLED_NS;
    pthread_mutex_unlock(&domain->device->bell_mutex);
    const uint64_t period_ns = stand_in(domain);
    pthread_mutex_lock(&domain->device->bell_mutex);
    return period_ns;
}

static void on_tick(struct rp__watch *watch, uint32_t events)
{
    (void)events;
    struct soft_device *device = RP__CONTAINER(watch, struct soft_device, tick);
    pthread_mutex_lock(&device->bell_mutex);
    uint64_t period_ns = RP__MAX(2 * device->tick_period_ns, PERIOD_SHORTEST_NS);
    schedule(device, 0);
    struct rp__list due;
    rp__list_init(&due);
    rp__list_move_all(&device->ticking, &due);
    while (!rp__list_empty(&due)) {
        struct soft_domain *domain = RP__CONTAINER(due.next, struct soft_domain, tick_node);
        rp__list_remove(&domain->tick_node);
        const uint64_t longest_ns = tick_domain(domain);
        if (longest_ns != 0 && !rp__list_linked(&domain->tick_node))
            rp__list_append(&device->ticking, &domain->tick_node);
        if (longest_ns != 0)
            period_ns = RP__MIN(period_ns, longest_ns);
        trim_later(domain);
    }
    if (device->tick_period_ns == 0 && !rp__list_empty(&device->ticking))
        schedule(device, period_ns);
    pthread_mutex_unlock(&device->bell_mutex);
}

rp_status rp__soft_tick_open(struct soft_device *device)
{
    const int fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    if (fd < 0)
        return rp__fail_errno(errno, "cannot create the device's timer");
    device->trim.fire = trim;
    device->tick = (struct rp__watch){.fd = fd, .ready = on_tick};
    const rp_status status = rp__loop_watch(device->base.loop, &device->tick, EPOLLIN);
    if (status != RP_OK) {
        close(fd);
        device->tick.ready = NULL;
    }
    return status;
}

void rp__soft_tick_close(struct soft_device *device)
{
    if (device->tick.ready == NULL)
        return;
    rp__timer_stop(&device->trim);
    rp__loop_unwatch(device->base.loop, &device->tick);
    close(device->tick.fd);
}
