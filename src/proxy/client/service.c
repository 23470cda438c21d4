/* What the device's thread does: it acts on the daemon's notices, makes progress while the
 * application does not poll, makes the calls that the data path must not, and handles the loss. */
#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/error.h"
#include "proxy/client/client.h"

#define EACH_OBJECT(node, device, kind) RP__LIST_EACH (node, &(device)->base.objects[kind])
#define OBJECT_AT(node_, type) RP__CONTAINER(node_, type, base.object.node)

void rp__proxy_summon(struct proxy_device *device)
{
    eventfd_write(device->chores.fd, 1);
}

static void on_qp_event(struct proxy_qp *qp, const struct rp__proxy_notice *notice)
{
    const rp_event_type type = (rp_event_type)notice->event;
    const bool current = notice->serial == qp->serial;
    if (type != RP_EVENT_CONNECTED && type != RP_EVENT_CONNECT_FAILED &&
        type != RP_EVENT_DISCONNECTED) {
        if (current && notice->qp.info.state == RP_QP_ERROR)
            rp__proxy_qp_adopt(qp, &notice->qp);
        rp__raise_object_event(&qp->base.object, type);
    } else if (current) {
        rp__proxy_on_connection_event(qp, notice);
    }
}

static void on_cq_notice(struct proxy_device *device, struct proxy_cq *cq,
                         const struct rp__proxy_notice *notice)
{
    rp__lock_visit(&device->lock);
    if (notice->topic == RP__PROXY_SOLICITED && notice->serial == cq->serial && cq->soliciting) {
        cq->soliciting = false;
        rp__proxy_cq_wake(cq);
    } else if (notice->topic == RP__PROXY_CQ_EVENT && !cq->broken) {
        /* The real device fails the QPs, and tells of each. */
        cq->broken = true;
        rp__proxy_cq_wake(cq);
        rp__raise_object_event(&cq->base.object, (rp_event_type)notice->event);
    }
    rp__unlock(&device->lock, NULL);
}

static void on_notice(struct proxy_device *device, const struct rp__proxy_notice *notice)
{
    const rp_event_type type = (rp_event_type)notice->event;
    if (notice->topic == RP__PROXY_DEVICE_EVENT) {
        rp__raise_device_event(&device->base, type, notice->port, notice->code);
    } else if (notice->topic == RP__PROXY_ARRIVAL) {
        rp__proxy_on_arrival(device, notice);
    } else if (notice->topic == RP__PROXY_QP_EVENT) {
        struct proxy_qp *qp = rp__handles_find(&device->mirrors[RP__PROXY_QP], notice->handle);
        if (qp != NULL)
            on_qp_event(qp, notice);
    } else if (notice->topic == RP__PROXY_SRQ_EVENT) {
        rp_srq *srq = rp__handles_find(&device->mirrors[RP__PROXY_SRQ], notice->handle);
        if (srq != NULL)
            rp__raise_object_event(&srq->object, type);
    } else {
        struct proxy_cq *cq = rp__handles_find(&device->mirrors[RP__PROXY_CQ], notice->handle);
        if (cq != NULL)
            on_cq_notice(device, cq, notice);
    }
}

static void answer_nudge(struct proxy_device *device)
{
    struct rp__proxy_shared *shared = device->shared;
    rp__lock_visit(&device->lock);
    atomic_store(&shared->nudges_seen, atomic_load(&shared->nudges_seen) + 1);
    rp__ring_fence(&device->posts);
    rp__proxy_harvest(device);
    rp__ring_fence(&device->posts);
    if (atomic_load(&shared->daemon_needs_room) != 0)
        wake_daemon(device);
    rp__unlock(&device->lock, NULL);
}

/* An overrun that was found here has the consequences that it would have in the device. */
static void report_overrun(struct proxy_device *device, struct proxy_cq *cq)
{
    rp__lock_visit(&device->lock);
    if (cq->unreported) {
        cq->unreported = false;
        rp__raise_object_event(&cq->base.object, RP_EVENT_CQ_ERR);
        EACH_OBJECT(node, device, RP__KIND_QP)
        {
            struct proxy_qp *qp = OBJECT_AT(node, struct proxy_qp);
            if ((qp->base.attr.send_cq != &cq->base && qp->base.attr.recv_cq != &cq->base) ||
                qp->base.state == RP_QP_RESET)
                continue;
            rp__proxy_qp_condemn(qp);
            rp__raise_object_event(&qp->base.object, RP_EVENT_QP_FATAL);
        }
    }
    rp__unlock(&device->lock, NULL);
}

void rp__proxy_do_chores(struct proxy_device *device)
{
    rp__lock_visit(&device->lock);
    const bool pools_want_room = device->pools_want_room;
    const bool queues_failed = device->queues_failed;
    device->pools_want_room = false;
    device->queues_failed = false;
    rp__unlock(&device->lock, NULL);
    if (pools_want_room)
        rp__pools_tend(device, false);
    if (!queues_failed)
        return;
    EACH_OBJECT(node, device, RP__KIND_CQ)
    report_overrun(device, OBJECT_AT(node, struct proxy_cq));
    EACH_OBJECT(node, device, RP__KIND_QP)
    rp__proxy_qp_execute(OBJECT_AT(node, struct proxy_qp));
}

static void flush_everything(struct proxy_device *device, bool wake)
{
    rp__lock_visit(&device->lock);
    rp__proxy_harvest(device);
    device->abandoned = true;
    EACH_OBJECT(node, device, RP__KIND_QP)
    {
        struct proxy_qp *qp = OBJECT_AT(node, struct proxy_qp);
        rp__send_queue_clear(qp, true);
        rp__recv_queue_clear(&qp->receives, true);
    }
    EACH_OBJECT(node, device, RP__KIND_CQ)
    {
        if (wake)
            rp__proxy_cq_wake(OBJECT_AT(node, struct proxy_cq));
    }
    rp__unlock(&device->lock, NULL);
}

/* Work is flushed before the news, and again for what was posted until core shut the gates. */
void rp__proxy_lose(struct proxy_device *device)
{
    const struct rp__proxy_failure *ending = &device->line.ending;
    rp__loop_unwatch(device->base.loop, &device->socket_watch);
    rp__timer_stop(&device->pool_timer);
    flush_everything(device, false);
    rp__device_lose(&device->base,
                    ending->status == RP_ERR_NO_DEVICE ? RP_EVENT_DEVICE_REMOVED
                                                       : RP_EVENT_DEVICE_FATAL,
                    ending->text);
    flush_everything(device, true);
}

static void serve(struct proxy_device *device)
{
    struct rp__line *line = &device->line;
    if (device->base.lost)
        return;
    const bool unsent = rp__wire_flush(&line->wire) == RP_ERR_AGAIN;
    rp__line_receive(line);
    if (line->nudged) {
        line->nudged = false;
        answer_nudge(device);
    }
    while (!rp__list_empty(&line->notices)) {
        struct rp__queued_notice *queued =
            RP__CONTAINER(line->notices.next, struct rp__queued_notice, node);
        rp__list_remove(&queued->node);
        rp__proxy_catch_up(device);
        on_notice(device, &queued->notice);
        free(queued);
    }
    if (line->ending.status != RP_OK)
        rp__proxy_lose(device);
    else if (unsent != device->watches_output)
        rp__loop_rewatch(device->base.loop, &device->socket_watch,
                         unsent ? EPOLLIN | EPOLLOUT : EPOLLIN);
    device->watches_output = unsent;
}

static void on_socket(struct rp__watch *watch, uint32_t events)
{
    (void)events;
    serve(RP__CONTAINER(watch, struct proxy_device, socket_watch));
}

static void on_summons(struct rp__watch *watch, uint32_t events)
{
    (void)events;
    struct proxy_device *device = RP__CONTAINER(watch, struct proxy_device, chores);
    eventfd_t summons;
    eventfd_read(watch->fd, &summons);
    rp__proxy_do_chores(device);
    serve(device);
}

static void on_pool_timer(struct rp__timer *timer)
{
    rp__pools_tend(RP__CONTAINER(timer, struct proxy_device, pool_timer), true);
}

rp_status rp__proxy_service_start(struct proxy_device *device)
{
    struct rp__loop *loop = device->base.loop;
    device->pool_timer.fire = on_pool_timer;
    device->socket_watch = (struct rp__watch){device->line.socket->fd, on_socket};
    device->chores = (struct rp__watch){eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), on_summons};
    if (device->chores.fd < 0)
        return rp__fail_errno(errno, "cannot open %s", device->base.info.name);
    rp_status status = rp__loop_watch(loop, &device->chores, EPOLLIN);
    if (status == RP_OK) {
        status = rp__loop_watch(loop, &device->socket_watch, EPOLLIN);
        if (status != RP_OK)
            rp__loop_unwatch(loop, &device->chores);
    }
    if (status != RP_OK)
        close(device->chores.fd);
    else if (device->line.wire.in_start != device->line.wire.in_end)
        rp__proxy_summon(device);
    return status;
}

void rp__proxy_service_stop(struct proxy_device *device)
{
    if (!device->base.lost)
        rp__loop_unwatch(device->base.loop, &device->socket_watch);
    rp__loop_unwatch(device->base.loop, &device->chores);
    rp__timer_stop(&device->pool_timer);
    close(device->chores.fd);
}
