/* Async events and the loss of a device. Each event is read and acknowledged within one hold of the
 * device's mutex, so no destroy waits long for an acknowledgement. */
#include <errno.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "core/failure.h"
#include "core/names.h"
#include "ib/ib.h"

#define KERNEL_UEVENTS 1 /* the netlink group that needs no udev */
#define EVENTS_PER_TURN 64

#define SAME_EVENT(name) ((int)RP_EVENT_##name == IBV_EVENT_##name)
_Static_assert(SAME_EVENT(CQ_ERR) && SAME_EVENT(QP_FATAL) && SAME_EVENT(QP_REQ_ERR) &&
                   SAME_EVENT(QP_ACCESS_ERR) && SAME_EVENT(COMM_EST) && SAME_EVENT(SQ_DRAINED) &&
                   SAME_EVENT(PATH_MIG) && SAME_EVENT(PATH_MIG_ERR) && SAME_EVENT(PORT_ACTIVE) &&
                   SAME_EVENT(PORT_ERR) && SAME_EVENT(LID_CHANGE) && SAME_EVENT(PKEY_CHANGE) &&
                   SAME_EVENT(SM_CHANGE) && SAME_EVENT(SRQ_ERR) && SAME_EVENT(SRQ_LIMIT_REACHED) &&
                   SAME_EVENT(CLIENT_REREGISTER) && SAME_EVENT(GID_CHANGE) && SAME_EVENT(WQ_FATAL),
               "events are numbered as in verbs");

rp_status rp__ib_watch(struct ib_device *device, struct rp__watch *watch, int fd,
                       void (*ready)(struct rp__watch *watch, uint32_t epoll_events))
{
    *watch = (struct rp__watch){.fd = fd, .ready = ready};
    fcntl(fd, F_SETFL, O_NONBLOCK);
    const rp_status status = rp__loop_watch(device->handle.loop, watch, EPOLLIN);
    if (status != RP_OK)
        watch->ready = NULL;
    return status;
}

void rp__ib_unwatch(struct ib_device *device, struct rp__watch *watch)
{
    if (watch->ready != NULL)
        rp__loop_unwatch(device->handle.loop, watch);
    watch->ready = NULL;
}

void rp__ib_lose(struct ib_device *device, rp_event_type type)
{
    device->removed |= type == RP_EVENT_DEVICE_REMOVED;
    rp__device_lose(&device->handle, type,
                    device->removed ? "the kernel removed it" : "its driver reports a fatal error");
}

/* An adapter's driver announces its removal as a fatal error. */
static void lose_fatally(struct ib_device *device)
{
    rp__ib_lose(device,
                rp__ib_still_present(device) ? RP_EVENT_DEVICE_FATAL : RP_EVENT_DEVICE_REMOVED);
}

/* Soft-RoCE reports every CQE that it drops, and lets the QPs carry on. */
static void cq_overrun(struct ib_cq *cq)
{
    if ((atomic_fetch_or(&cq->flags, IB_CQ_OVERRUN) & IB_CQ_OVERRUN) != 0)
        return;
    rp__raise_object_event(&cq->handle.object, RP_EVENT_CQ_ERR);
    rp__cq_fail_qps(&cq->handle);
}

static void qp_event(struct ib_qp *qp, enum ibv_event_type type)
{
    /* The event may be older than a reset, so ask for the state where the provider can tell. */
    if (type == IBV_EVENT_QP_FATAL || type == IBV_EVENT_QP_REQ_ERR ||
        type == IBV_EVENT_QP_ACCESS_ERR || type == IBV_EVENT_QP_LAST_WQE_REACHED) {
        if (ib_has_quirk(&qp->handle.object, IB_NO_QP_QUERY) && qp->handle.state > RP_QP_INIT)
            rp__ib_qp_failed(qp);
        rp__ib_qp_refresh(&qp->handle);
    }
    /* An event from before a reset is passed on, but changes nothing. */
    const bool failed = atomic_load(&qp->handle.state) == RP_QP_ERROR;
    const bool said_already = type == IBV_EVENT_QP_LAST_WQE_REACHED &&
                              ib_has_quirk(&qp->handle.object, IB_NO_LAST_WQE_EVENT);
    if (failed && (type == IBV_EVENT_QP_FATAL || type == IBV_EVENT_QP_REQ_ERR ||
                   type == IBV_EVENT_QP_ACCESS_ERR))
        rp__failure_record(&qp->handle, RP_WC_FLUSH_ERR, NULL,
                           rp__event_type_text((rp_event_type)type));
    if (type == IBV_EVENT_QP_FATAL && failed)
        rp__qp_raise_once(&qp->handle, RP_EVENT_QP_FATAL);
    else if (type == IBV_EVENT_QP_LAST_WQE_REACHED && failed)
        rp__ib_qp_left_srq(qp);
    else if (!said_already)
        rp__raise_object_event(&qp->handle.object, (rp_event_type)type);
}

static void srq_event(struct ib_srq *srq, rp_event_type type)
{
    if (type == RP_EVENT_SRQ_LIMIT_REACHED)
        srq->limit = 0;
    rp__raise_object_event(&srq->handle.object, type);
}

static void dispatch(struct ib_device *device, const struct ibv_async_event *event)
{
    const rp_event_type type = (rp_event_type)event->event_type;
    switch (event->event_type) {
    case IBV_EVENT_CQ_ERR:
        cq_overrun(event->element.cq->cq_context);
        break;
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
    case IBV_EVENT_COMM_EST:
    case IBV_EVENT_SQ_DRAINED:
    case IBV_EVENT_PATH_MIG:
    case IBV_EVENT_PATH_MIG_ERR:
    case IBV_EVENT_QP_LAST_WQE_REACHED:
        if (event->element.qp->qp_context != NULL) /* else it is being destroyed */
            qp_event(event->element.qp->qp_context, event->event_type);
        break;
    case IBV_EVENT_SRQ_ERR:
    case IBV_EVENT_SRQ_LIMIT_REACHED:
        srq_event(event->element.srq->srq_context, type);
        break;
    case IBV_EVENT_PORT_ACTIVE:
    case IBV_EVENT_PORT_ERR:
    case IBV_EVENT_LID_CHANGE:
    case IBV_EVENT_PKEY_CHANGE:
    case IBV_EVENT_SM_CHANGE:
    case IBV_EVENT_CLIENT_REREGISTER:
    case IBV_EVENT_GID_CHANGE:
        rp__raise_device_event(&device->handle, type, (uint32_t)event->element.port_num, 0);
        break;
    case IBV_EVENT_WQ_FATAL:
        rp__raise_device_event(&device->handle, type, 0, 0);
        break;
    case IBV_EVENT_DEVICE_FATAL:
        lose_fatally(device);
        break;
    default:
        rp__raise_device_event(&device->handle, RP_EVENT_UNKNOWN, 0, (uint32_t)event->event_type);
    }
}

static void async_ready(struct rp__watch *watch, uint32_t epoll_events)
{
    struct ib_device *device = RP__CONTAINER(watch, struct ib_device, async_watch);
    (void)epoll_events;
    for (int i = 0; i < EVENTS_PER_TURN; i++) {
        struct ibv_async_event event;
        if (rp__rdma.ibv_get_async_event(device->verbs, &event) != 0) {
            if (errno == EAGAIN || errno == EINTR)
                return;
            rp__ib_unwatch(device, watch);
            lose_fatally(device);
            return;
        }
        dispatch(device, &event);
        rp__rdma.ibv_ack_async_event(&event);
    }
}

/* A message is only a hint to look at the list again, so a lost one counts as well. */
static void uevent_ready(struct rp__watch *watch, uint32_t epoll_events)
{
    struct ib_device *device = RP__CONTAINER(watch, struct ib_device, uevent_watch);
    (void)epoll_events;
    char text[512];
    const ssize_t length = recv(watch->fd, text, sizeof text - 1, 0);
    if (length >= 0)
        text[length] = '\0';
    const bool hint = length >= 0 ? strstr(text, "infiniband") != NULL : errno == ENOBUFS;
    if (hint && !rp__ib_still_present(device))
        rp__ib_lose(device, RP_EVENT_DEVICE_REMOVED);
}

/* Soft-RoCE raises no event when it is removed; it just waits for everyone to close it. Where the
 * kernel's announcements cannot be had, the connection manager still tells us. */
static void watch_uevents(struct ib_device *device)
{
    const struct sockaddr_nl kernel = {.nl_family = AF_NETLINK, .nl_groups = KERNEL_UEVENTS};
    int fd = rp__fd_adopt(socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_KOBJECT_UEVENT));
    if (fd >= 0 && (bind(fd, (const struct sockaddr *)&kernel, sizeof kernel) != 0 ||
                    rp__ib_watch(device, &device->uevent_watch, fd, uevent_ready) != RP_OK))
        rp__fd_close(&fd);
}

rp_status rp__ib_events_start(struct ib_device *device)
{
    const rp_status status =
        rp__ib_watch(device, &device->async_watch, device->verbs->async_fd, async_ready);
    if (status == RP_OK)
        watch_uevents(device);
    return status;
}

void rp__ib_events_stop(struct ib_device *device)
{
    rp__ib_unwatch(device, &device->async_watch);
    if (device->uevent_watch.ready != NULL) {
        rp__ib_unwatch(device, &device->uevent_watch);
        close(device->uevent_watch.fd);
    }
}
