#include "soft/stream/progress.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/syscall.h>

#include "base/api.h"
#include "config/settings.h"
#include "soft/stream/input.h"
#include "soft/stream/requester.h"
#include "soft/stream/responder.h"

/* Short frames are gathered up to about this many bytes for one system call. */
#define BATCH_BYTES (64U << 10)
/* One acknowledgement. */
#define CORKED_BYTES_MAX sizeof(struct stream_frame)
/* Other connections, and the device's mutex, wait for no more than these. */
#define TURN_BYTES ((size_t)1 << 20)
#define TURN_SOCKETS 32
#define TURN_CONTROL_MESSAGES 256

/* A CQ that is never short of completions still does the sockets' work once in this many polls. */
#define POLLS_PER_PROGRESS 16U
#define POLLS_BEFORE_MUTING 32U
/* The progress timer takes over from an application that it finds idle. One that polls only now and
 * then would serve its peers late, so only this many polls, or as many pages moved, count as one.
 */
#define ACTIVITY_PER_POLL 16U
#define BYTES_PER_ACTIVITY 4096U
/* A program that waits for a write by watching memory polls in bursts, and nothing would tell the
 * service thread that a burst has ended. So after that thread has served a one-sided request, it
 * keeps watching until polls have taken this many requests without its help. */
#define REQUESTS_BEFORE_MUTING 256U

static struct stream_device *device_of(const struct stream_peer *peer)
{
    return stream_device_of(peer->soft.device);
}

static int control(struct stream_peer *peer, int operation, bool watching_out)
{
    struct epoll_event event = {.events = EPOLLIN | (watching_out ? EPOLLOUT : 0),
                                .data.ptr = peer};
    peer->watching_out = watching_out;
    return epoll_ctl(device_of(peer)->progress.sockets.fd, operation, peer->soft.socket->fd,
                     &event);
}

/* ---- Writing ---- */

static bool send_frame(struct stream_qp *qp)
{
    qp->responds_next = !qp->responds_next;
    return qp->responds_next ? rp__stream_send_response(qp) || rp__stream_send_request(qp)
                             : rp__stream_send_request(qp) || rp__stream_send_response(qp);
}

static bool has_room(const struct stream_peer *peer)
{
    return peer->output.payload_left == 0 && stream_output_size(&peer->output) < BATCH_BYTES;
}

/* The ready QPs queue a frame each in turn. */
static void fill(struct stream_peer *peer)
{
    while (!rp__list_empty(&peer->ready) && has_room(peer) && !peer->send_failed) {
        struct stream_qp *qp = RP__CONTAINER(peer->ready.next, struct stream_qp, ready_node);
        rp__list_remove(&qp->ready_node);
        if (send_frame(qp))
            stream_mark_ready(qp);
    }
}

/* What the peer sent before a reset can still be read, so the reader is left to end the connection.
 * A frame that was cut short by unmapped memory cannot be finished, and ends it at once. */
static void on_send_failure(struct stream_peer *peer, rp_status status)
{
    rp__stream_abandon_output(peer);
    if (status != RP_ERR_BAD_MEMORY) {
        if (peer->failure == RP_OK)
            snprintf(peer->cause, sizeof peer->cause, "%s", rp_last_error());
        peer->send_error = status;
        return;
    }
    rp__stream_fail(peer, status);
    if (peer->payload_qp != NULL)
        rp__stream_fail_payload(peer->payload_qp);
}

/* Returns the bytes written. With `cork`, the kernel holds them until the next write or push. */
static size_t write_out(struct stream_peer *peer, bool cork)
{
    size_t total = 0;
    peer->deferred = peer->holding = peer->ack_may_wait = false;
    for (fill(peer); !peer->blocked && !peer->send_failed; fill(peer)) {
        const uint32_t size = stream_output_size(&peer->output);
        if (size == 0)
            break;
        const int written = rp__stream_output_write(&peer->output, peer->soft.socket, cork);
        if (written < 0 && written != RP_ERR_AGAIN) {
            on_send_failure(peer, (rp_status)written);
            break;
        }
        peer->corked = cork;
        total += (size_t)RP__MAX(written, 0);
        /* The socket's report of room also brings back a connection whose turn is over. */
        peer->blocked = written != (int)size || total >= TURN_BYTES;
    }
    rp__stream_limit_backlog(peer);
    if (peer->blocked && !peer->watching_out)
        control(peer, EPOLL_CTL_MOD, true);
    if (peer->corked && !cork) {
        stream_network(peer)->push(peer->soft.socket);
        peer->corked = false;
    }
    return total;
}

enum flush_mode {
    FLUSH_ALL,
    FLUSH_NEW,       /* leave what is deferred, corked or held as it is */
    FLUSH_FOR_REPLY, /* cork or hold an acknowledgement where a reply is likely to follow */
};

/* An acknowledgement that waits for a reply is given to the kernel, corked, so that it leaves even
 * if the process exits first. That system call is saved where the requester has no need of it. */
static size_t flush_one(struct stream_peer *peer, enum flush_mode mode)
{
    const bool idle = rp__list_empty(&peer->ready) &&
                      stream_output_size(&peer->output) == (peer->holding ? CORKED_BYTES_MAX : 0);
    if (mode != FLUSH_ALL && (peer->deferred || idle))
        return 0;
    const bool cork = mode == FLUSH_FOR_REPLY && peer->replies && rp__list_empty(&peer->ready) &&
                      stream_output_size(&peer->output) <= CORKED_BYTES_MAX;
    if (mode == FLUSH_FOR_REPLY)
        peer->replies = false;
    peer->holding = cork && peer->ack_may_wait;
    return peer->holding ? 0 : write_out(peer, cork);
}

static size_t flush(struct stream_device *device, enum flush_mode mode)
{
    rp__stream_send_acks(device);
    struct rp__list due;
    rp__list_init(&due);
    rp__list_move_all(&device->busy, &due);
    size_t total = 0;
    while (!rp__list_empty(&due)) {
        struct stream_peer *peer = RP__CONTAINER(due.next, struct stream_peer, busy_node);
        total += flush_one(peer, mode);
        rp__list_remove(&peer->busy_node);
        if (peer->deferred || peer->corked || peer->holding || peer->input.paused)
            stream_mark_busy(peer);
    }
    /* Whatever is left must be done by the service thread if the application makes no more calls.
     */
    if (!rp__list_empty(&device->busy))
        soft_keep_timed(soft_group_of(&device->member));
    if (!rp__list_empty(&device->parked) && !device->progress.in_service)
        rp__flag_set(&device->progress.alert, true);
    return total;
}

void rp__stream_flush(struct stream_device *device)
{
    if (device->progress.working)
        return;
    device->progress.working = true;
    flush(device, FLUSH_NEW);
    device->progress.working = false;
}

void rp__stream_flush_posted(struct stream_peer *peer, bool streaming)
{
    struct stream_progress *progress = &device_of(peer)->progress;
    if (progress->working || !peer->open)
        return;
    progress->posted = peer->replies = true;
    progress->working = true;
    fill(peer);
    peer->deferred = streaming && progress->muted && has_room(peer);
    if (!peer->deferred)
        flush(device_of(peer), FLUSH_NEW);
    progress->working = false;
}

/* ---- Reading ---- */

static size_t serve(struct stream_peer *peer, uint32_t events)
{
    if ((events & EPOLLOUT) != 0 && !peer->blocked && peer->watching_out)
        control(peer, EPOLL_CTL_MOD, false);
    const size_t total = (events & ~(uint32_t)EPOLLOUT) != 0 ? rp__stream_read(peer) : 0;
    /* What has arrived may be the acknowledgement that deferred output was waiting for. */
    if (((events & EPOLLOUT) != 0 && peer->blocked) || (total != 0 && peer->deferred)) {
        peer->blocked &= (events & EPOLLOUT) == 0;
        peer->deferred = false;
        stream_mark_busy(peer);
    }
    return total;
}

static size_t read_sockets(struct stream_device *device)
{
    struct stream_progress *progress = &device->progress;
    size_t total = 0;
    RP__LIST_EACH (node, &device->busy) {
        struct stream_peer *peer = RP__CONTAINER(node, struct stream_peer, busy_node);
        /* An acknowledgement is held for one poll only, or other connections' traffic could keep
         * it back for ever. */
        peer->holding = peer->ack_may_wait = false;
        total += peer->input.paused ? rp__stream_read(peer) : 0;
    }
    /* A lone socket is read without asking first, which saves a system call on every message. */
    if (progress->connection_count == 1) {
        struct stream_peer *peer =
            RP__CONTAINER(progress->connections.next, struct stream_peer, node);
        if (!peer->watching_out)
            return total + serve(peer, EPOLLIN);
    }
    /* libc's epoll_wait() is a cancellation point. */
    struct epoll_event events[TURN_SOCKETS];
    const long count =
        progress->connection_count == 0
            ? 0
            : syscall(SYS_epoll_pwait, progress->sockets.fd, events, TURN_SOCKETS, 0, NULL, 0L);
    for (long i = 0; i < count; i++)
        total += serve(events[i].data.ptr, events[i].events);
    return total;
}

/* `cq` is the one being polled, or null. Returns the bytes moved. */
static size_t work(struct stream_device *device, const struct rp__swcq *cq)
{
    struct stream_progress *progress = &device->progress;
    progress->working = true;
    device->polled_cq = cq;
    const size_t total = read_sockets(device);
    device->polled_cq = NULL;

    if (cq == NULL && device->took_one_sided)
        progress->stay_armed = REQUESTS_BEFORE_MUTING;
    else if (cq != NULL)
        progress->stay_armed -= RP__MIN(progress->stay_armed, device->requests_taken);
    /* Output waits only while the application is busy posting, or has a message to answer. */
    const enum flush_mode mode = cq == NULL || !progress->muted ? FLUSH_ALL
                                 : device->requests_taken != 0  ? FLUSH_FOR_REPLY
                                 : progress->posted             ? FLUSH_NEW
                                                                : FLUSH_ALL;
    device->took_one_sided = progress->posted = false;
    device->requests_taken = 0;
    const size_t written = flush(device, mode);
    progress->working = false;
    return total + written;
}

void rp__stream_work(struct stream_device *device)
{
    if (!device->progress.working)
        work(device, NULL);
}

/* ---- The application's side ---- */

static void set_muted(struct stream_device *device, bool muted)
{
    if (device->progress.muted != muted)
        rp__loop_rewatch(device->soft.base.loop, &device->progress.sockets, muted ? 0 : EPOLLIN);
    device->progress.muted = muted;
}

/* A QP whose work was flushed or given up is still in the list, and would keep the timer running.
 */
static void prune_active(struct soft_group *group)
{
    RP__LIST_EACH (node, &group->active) {
        if (soft_has_outstanding(RP__CONTAINER(node, struct soft_qp, active_node))) {
            rp__list_rotate_past(&group->active, node);
            return;
        }
        rp__list_remove(node);
    }
}

void rp__stream_arm(struct soft_group *group)
{
    struct stream_device *device = stream_device_of(group->device);
    device->progress.polls_since_armed = 0;
    set_muted(device, false);
    rp__stream_work(device);
    prune_active(group);
}

static void poll_sockets(struct stream_device *device, struct soft_group *group,
                         const struct rp__swcq *cq)
{
    struct stream_progress *progress = &device->progress;
    if (!rp__soft_begin_poll(group))
        return;
    if (!progress->muted && ++progress->polls_since_armed >= POLLS_BEFORE_MUTING &&
        progress->stay_armed == 0) {
        soft_keep_timed(group);
        set_muted(device, true);
    }
    progress->activity += 1 + (uint32_t)(work(device, cq) / BYTES_PER_ACTIVITY);
    if (progress->activity >= ACTIVITY_PER_POLL) {
        progress->activity = 0;
        soft_count_poll(group);
    }
}

int rp__stream_poll(rp_cq *base, rp_wc *wcs, int max)
{
    struct soft_cq *cq = (struct soft_cq *)base;
    struct rp__swcq *queue = &cq->queue;
    const struct soft_hold held = soft_lock(&cq->member);
    if (!rp__swcq_has_completions(queue) || ++cq->polls_without_progress % POLLS_PER_PROGRESS == 0)
        poll_sockets(stream_device_of(held.group->device), held.group, queue);
    const uint32_t count = rp__swcq_take(queue, wcs, (uint32_t)max);
    const bool broken = rp__swcq_is_broken(queue) && count == 0;
    soft_unlock(held);
    return RP__UNLIKELY(broken) ? rp__swcq_refuse_poll(queue) : (int)count;
}

/* ---- The service thread's side ---- */

/* Releases the group's lock meanwhile. The connection stays parked, so nobody reads past the
 * control message before it has taken effect. */
static void unpark(struct stream_peer *peer, struct soft_hold *held)
{
    struct stream_device *device = device_of(peer);
    struct soft_cm_message body;
    struct rp__wire_message message = {.body = (const uint8_t *)&body};
    rp_status status = peer->failure;
    if (status == RP_OK) {
        message.type = rp__stream_take_control(peer, &body);
        message.length = message.type == SOFT_GOODBYE ? 0 : sizeof body;
    }
    device->progress.in_service = false;
    soft_unlock(*held);
    if (status != RP_OK)
        rp__soft_peer_drop(&peer->soft, status, peer->cause);
    else if ((status = rp__soft_peer_dispatch(&peer->soft, &message)) != RP_OK)
        rp__soft_peer_drop(&peer->soft, status, rp_last_error());
    *held = stream_visit(device);
    device->progress.in_service = true;
    if (status != RP_OK || peer->failure != RP_OK)
        return;
    rp__list_remove(&peer->parked_node);
    peer->input.paused = true;
    stream_mark_busy(peer);
    rp__stream_work(device);
}

/* In a long transfer the next bytes are moments away, and waking this thread for them would cost
 * the sender more than the wait costs here. So the thread keeps its alert raised for a while, and
 * comes back without sleeping, but releases its locks in between. */
static bool spins_after(struct stream_progress *progress, size_t bytes_moved)
{
    const uint64_t now_ns = rp__now_ns();
    if (bytes_moved > STREAM_COPY_MAX && !progress->muted)
        progress->spin_until_ns = now_ns + rp__setting(RP__SETTING_WAIT_SPIN);
    return now_ns < progress->spin_until_ns;
}

static void run_service(struct stream_device *device)
{
    struct soft_hold held = stream_visit(device);
    device->progress.in_service = true;
    const bool spins = spins_after(&device->progress, work(device, NULL));
    for (int i = 0; i < TURN_CONTROL_MESSAGES && !rp__list_empty(&device->parked); i++)
        unpark(RP__CONTAINER(device->parked.next, struct stream_peer, parked_node), &held);
    device->progress.in_service = false;
    rp__flag_set(&device->progress.alert, spins || !rp__list_empty(&device->parked));
    soft_unlock(held);
}

static void on_sockets(struct rp__watch *watch, uint32_t events)
{
    (void)events;
    run_service(RP__CONTAINER(watch, struct stream_device, progress.sockets));
}

static void on_alert(struct rp__watch *watch, uint32_t events)
{
    (void)events;
    run_service(RP__CONTAINER(watch, struct stream_device, progress.alert_watch));
}

/* ---- Opening and closing ---- */

rp_status rp__stream_add_connection(struct stream_peer *peer)
{
    struct stream_progress *progress = &device_of(peer)->progress;
    if (peer->failure != RP_OK)
        return rp_fail(peer->failure, "%s", peer->cause);
    peer->input.buffer = malloc(STREAM_INPUT_SIZE);
    if (peer->input.buffer == NULL || control(peer, EPOLL_CTL_ADD, false) != 0)
        return rp__fail_errno(errno, "cannot take the connection with %s",
                              rp__stream_address(peer).text);
    rp__list_append(&progress->connections, &peer->node);
    progress->connection_count++;
    peer->open = peer->heard = true;
    stream_mark_busy(peer);
    return RP_OK;
}

/* A close with unread input would be a reset, which can destroy what was just sent. */
static void say_goodbye(struct stream_peer *peer)
{
    const struct stream_frame goodbye = {.type = STREAM_CONTROL, .code = SOFT_GOODBYE};
    struct iovec unread = {peer->input.buffer, STREAM_INPUT_SIZE};
    rp__stream_queue(peer, &goodbye, NULL);
    if (!peer->send_failed)
        rp__stream_output_write(&peer->output, peer->soft.socket, false);
    if (peer->send_failed || stream_output_size(&peer->output) != 0 ||
        peer->failure == RP_ERR_TIMEOUT)
        stream_network(peer)->reset_on_close(peer->soft.socket);
    else
        stream_network(peer)->recv_vector(peer->soft.socket, &unread, 1);
}

void rp__stream_remove_connection(struct stream_peer *peer)
{
    if (rp__list_linked(&peer->node)) {
        if (peer->failure != RP_ERR_DISCONNECTED)
            say_goodbye(peer);
        control(peer, EPOLL_CTL_DEL, false);
        device_of(peer)->progress.connection_count--;
    }
    peer->open = false;
    rp__list_remove(&peer->node);
    rp__list_remove(&peer->busy_node);
    rp__list_remove(&peer->parked_node);
    rp__list_remove(&peer->sending_node);
    rp__stream_abandon_output(peer);
    free(peer->input.buffer);
}

rp_status rp__stream_progress_open(struct stream_device *device)
{
    struct stream_progress *progress = &device->progress;
    rp__list_init(&progress->connections);
    progress->alert.fd = -1;
    progress->sockets =
        (struct rp__watch){.fd = rp__fd_adopt(epoll_create1(EPOLL_CLOEXEC)), .ready = on_sockets};
    if (progress->sockets.fd < 0)
        return rp__fail_errno(errno, "cannot create an epoll set");
    RP__TRY(rp__flag_open(&progress->alert));
    progress->alert_watch = (struct rp__watch){.fd = progress->alert.fd, .ready = on_alert};
    RP__TRY(rp__loop_watch(device->soft.base.loop, &progress->alert_watch, EPOLLIN));
    return rp__loop_watch(device->soft.base.loop, &progress->sockets, EPOLLIN);
}

void rp__stream_progress_close(struct stream_device *device)
{
    struct stream_progress *progress = &device->progress;
    if (progress->alert.fd >= 0)
        rp__loop_unwatch(device->soft.base.loop, &progress->alert_watch);
    if (progress->sockets.fd >= 0)
        rp__loop_unwatch(device->soft.base.loop, &progress->sockets);
    rp__flag_close(&progress->alert);
    rp__fd_close(&progress->sockets.fd);
}
