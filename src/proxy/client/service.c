#include "proxy/client/service.h"

#include <errno.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/error.h"
#include "base/fd.h"
#include "proxy/client/calls.h"
#include "proxy/client/connection.h"
#include "proxy/client/rings.h"

#define QP_AT(at) RP__CONTAINER(at, struct proxy_qp, base.object.node)
#define CQ_AT(at) RP__CONTAINER(at, struct proxy_cq, queue.base.object.node)

static void on_async_event(struct proxy_qp *qp, const struct rp__proxy_notice *notice, bool failed)
{
    const rp_event_type type = (rp_event_type)notice->event;
    const struct rp__cause cause = rp__cause("%.*s", RP__CAUSE_MAX - 1, notice->text);
    const bool explained = failed && cause.text[0] != '\0' &&
                           (type == RP_EVENT_QP_REQ_ERR || type == RP_EVENT_QP_ACCESS_ERR);
    if (explained)
        rp__failure_record(&qp->base, RP_WC_FLUSH_ERR, NULL, cause.text);
    if (failed)
        rp__proxy_qp_adopt(qp, &notice->qp);
    if (explained)
        rp__raise_explained_event(&qp->base.object, type, cause.text);
    else
        rp__raise_object_event(&qp->base.object, type);
}

static void on_qp_event(struct proxy_qp *qp, const struct rp__proxy_notice *notice)
{
    const rp_event_type type = (rp_event_type)notice->event;
    const bool current = notice->serial == qp->serial;
    if (type != RP_EVENT_CONNECTED && type != RP_EVENT_CONNECT_FAILED &&
        type != RP_EVENT_DISCONNECTED) {
        on_async_event(qp, notice, current && notice->qp.info.state == RP_QP_ERROR);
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
        rp__swcq_signal(&cq->queue, true);
    } else if (notice->topic == RP__PROXY_CQ_EVENT && !rp__swcq_is_broken(&cq->queue)) {
        rp__swcq_break(&cq->queue);
        cq->must_fail_qps = false; /* the real device fails them, and tells of each */
        rp__raise_object_event(&cq->queue.base.object, (rp_event_type)notice->event);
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

static void answer_wakeup(struct proxy_device *device)
{
    struct rp__proxy_shared *shared = device->shared;
    rp__lock_visit(&device->lock);
    atomic_store(&shared->wakeups_seen, atomic_load(&shared->wakeups_seen) + 1);
    rp__ring_fence(&device->posts);
    rp__proxy_take_completions(device);
    rp__ring_fence(&device->posts);
    if (atomic_load(&shared->daemon_needs_room) != 0)
        wake_daemon(device);
    rp__unlock(&device->lock, NULL);
}

/* Does what the data path has asked for. */
static void do_pending_work(struct proxy_device *device)
{
    rp__pools_grow(device);
    rp__proxy_apply_errors(device);
    rp__lock_visit(&device->lock);
    const bool cq_overran = device->cq_overran;
    device->cq_overran = false;
    rp__unlock(&device->lock, NULL);
    if (!cq_overran)
        return;
    RP__LIST_EACH (node, &device->base.objects[RP__KIND_CQ]) {
        if (atomic_exchange(&CQ_AT(node)->must_fail_qps, false))
            rp__cq_fail_qps(&CQ_AT(node)->queue.base);
    }
}

static void flush_everything(struct proxy_device *device, bool wake)
{
    rp__lock_visit(&device->lock);
    rp__proxy_take_completions(device);
    device->abandoned = true;
    RP__LIST_EACH (node, &device->base.objects[RP__KIND_QP]) {
        rp__send_queue_clear(QP_AT(node), true);
        rp__recv_queue_clear(&QP_AT(node)->receives, true);
    }
    RP__LIST_EACH (node, &device->base.objects[RP__KIND_CQ]) {
        if (wake)
            rp__swcq_signal(&CQ_AT(node)->queue, true);
    }
    rp__unlock(&device->lock, NULL);
}

/* Flush before raising the event, so that its reader finds the completions. Flush again afterwards,
 * because other threads can post until core has marked the device lost. */
static void lose(struct proxy_device *device)
{
    const struct rp__proxy_failure *ending = &device->control.ending;
    rp__loop_unwatch(device->base.loop, &device->socket_watch);
    flush_everything(device, false);
    rp__device_lose(&device->base,
                    ending->status == RP_ERR_NO_DEVICE ? RP_EVENT_DEVICE_REMOVED
                                                       : RP_EVENT_DEVICE_FATAL,
                    ending->text);
    flush_everything(device, true);
    rp__proxy_fail_calls(device);
}

static void on_message(struct proxy_device *device, const struct rp__wire_message *message)
{
    struct rp__proxy_notice notice;
    if (message->type == RP__PROXY_WAKEUP) {
        answer_wakeup(device);
    } else if (message->type == RP__PROXY_NOTICE && message->length == sizeof(notice)) {
        memcpy(&notice, message->body, sizeof(notice));
        notice.text[RP_TEXT_MAX - 1] = '\0';
        rp__proxy_catch_up(device); /* whoever gets the event must find its completions */
        on_notice(device, &notice);
    } else {
        rp__proxy_on_answer(device, message);
    }
}

static void serve(struct proxy_device *device)
{
    struct rp__control *control = &device->control;
    struct rp__wire_message message;
    if (device->base.lost)
        return;
    while (rp__control_receive(control, &message))
        on_message(device, &message);
    if (control->ending.status != RP_OK) {
        lose(device);
        return;
    }
    const bool unsent = rp__wire_flush(&control->wire) == RP_ERR_AGAIN;
    const uint64_t retry_ns = unsent ? rp__wire_retry_ns(&control->wire) : 0;
    const bool watches_output = unsent && retry_ns == 0;
    if (retry_ns != 0)
        rp__timer_start(device->base.loop, &device->flush_timer, retry_ns);
    if (watches_output != device->watches_output)
        rp__loop_rewatch(device->base.loop, &device->socket_watch,
                         watches_output ? EPOLLIN | EPOLLOUT : EPOLLIN);
    device->watches_output = watches_output;
}

static void on_socket(struct rp__watch *watch, uint32_t events)
{
    (void)events;
    serve(RP__CONTAINER(watch, struct proxy_device, socket_watch));
}

static void on_wakeup(struct rp__watch *watch, uint32_t events)
{
    (void)events;
    struct proxy_device *device = RP__CONTAINER(watch, struct proxy_device, wakeup);
    eventfd_t count;
    eventfd_read(watch->fd, &count);
    do_pending_work(device);
    serve(device);
}

static void on_flush_timer(struct rp__timer *timer)
{
    serve(RP__CONTAINER(timer, struct proxy_device, flush_timer));
}

rp_status rp__proxy_service_start(struct proxy_device *device)
{
    struct rp__loop *loop = device->base.loop;
    device->flush_timer.fire = on_flush_timer;
    device->socket_watch = (struct rp__watch){device->control.socket->fd, on_socket};
    device->wakeup =
        (struct rp__watch){rp__fd_adopt(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)), on_wakeup};
    if (device->wakeup.fd < 0)
        return rp__fail_errno(errno, "cannot open %s", device->base.info.name);
    rp_status status = rp__loop_watch(loop, &device->wakeup, EPOLLIN);
    if (status == RP_OK) {
        status = rp__loop_watch(loop, &device->socket_watch, EPOLLIN);
        if (status != RP_OK)
            rp__loop_unwatch(loop, &device->wakeup);
    }
    if (status != RP_OK)
        close(device->wakeup.fd);
    else if (device->control.wire.in_start != device->control.wire.in_end)
        rp__proxy_wake_service(device);
    return status;
}

void rp__proxy_service_stop(struct proxy_device *device)
{
    if (!device->base.lost)
        rp__loop_unwatch(device->base.loop, &device->socket_watch);
    rp__loop_unwatch(device->base.loop, &device->wakeup);
    rp__timer_stop(&device->flush_timer);
    close(device->wakeup.fd);
}
