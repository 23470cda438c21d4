/* Moving a stream to another process. To the peer it is a failover: the new owner has the secret
 * and the queues, and resumes. */
#include <errno.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/fd.h"
#include "msg/progress.h"

#define EXPORT_MAGIC UINT64_C(0x3174726f70786572) /* "rexport1" */

/* The peer must hear of the disconnection before this process exits, or it would take the exit for
 * the stream's end. */
#define DISCONNECT_TIMEOUT_MS 1000

/* The file is this, then each frame to send and each unread one as a 32-bit length and its bytes.
 * It stays on one host, so it is in host order. */
struct export_head {
    uint64_t magic;
    uint64_t id;
    uint8_t secret[RP__SECRET_SIZE];
    uint32_t window;
    uint32_t dial_epoch;
    uint32_t accept_epoch;
    uint32_t tx_acked;
    uint32_t tx_next;
    uint32_t rx_consumed;
    uint32_t rx_next;
    uint32_t segments_lent;
    uint32_t segments_taken;
    uint8_t is_opener;
    uint8_t ends;
    uint8_t peer_ends;
    uint8_t path_count;
    char local_address[RP_ADDRESS_MAX];
    char peer_address[RP_ADDRESS_MAX];
    struct {
        char device[RP_NAME_MAX]; /* empty for any */
        char address[RP_ADDRESS_MAX];
    } paths[RP_HUB_PATHS_MAX];
};

struct file {
    int fd;
    off_t offset;
};

static rp_status put(struct file *file, const void *bytes, size_t length)
{
    const ssize_t written = pwrite(file->fd, bytes, length, file->offset);
    if (written != (ssize_t)length)
        return rp__fail_errno(written < 0 ? errno : ENOSPC, "cannot export the stream");
    file->offset += written;
    return RP_OK;
}

static rp_status not_a_stream(void)
{
    rp_fail(RP_ERR_PROTOCOL, "cannot import: the descriptor holds no exported stream of "
                             "this version, or it has been imported already");
    return RP_ERR_PROTOCOL;
}

static rp_status get(struct file *file, void *bytes, size_t length)
{
    if (pread(file->fd, bytes, length, file->offset) != (ssize_t)length)
        return not_a_stream();
    file->offset += (off_t)length;
    return RP_OK;
}

static rp_status put_frame(struct file *file, const uint8_t *payload, uint32_t length)
{
    RP__TRY(put(file, &length, sizeof(length)));
    return put(file, payload, length);
}

static void describe(const rp_channel *channel, struct export_head *head)
{
    *head = (struct export_head){.magic = EXPORT_MAGIC,
                                 .id = channel->id,
                                 .window = channel->window,
                                 .dial_epoch = channel->route.dial_epoch,
                                 .accept_epoch = channel->route.accept_epoch,
                                 .tx_acked = channel->tx.acked,
                                 .tx_next = channel->tx.next,
                                 .rx_consumed = channel->rx.consumed,
                                 .rx_next = channel->rx.next,
                                 .segments_lent = channel->lending.finished,
                                 .segments_taken = channel->taking.finished,
                                 .is_opener = channel->is_opener,
                                 .ends = channel->ends,
                                 .peer_ends = channel->peer_ends,
                                 .path_count = (uint8_t)channel->route.paths.count};
    memcpy(head->secret, channel->secret, RP__SECRET_SIZE);
    memcpy(head->local_address, channel->route.local_address, RP_ADDRESS_MAX);
    memcpy(head->peer_address, channel->route.peer_address, RP_ADDRESS_MAX);
    if (channel->acceptor != NULL) {
        head->path_count = 1;
        rp__with_port(channel->route.peer_address, channel->handover.peer_port,
                      head->paths[0].address);
        return;
    }
    for (uint32_t i = 0; i < channel->route.paths.count; i++) {
        const struct rp__path *path =
            &channel->route.paths.list[(channel->route.next_path + i) % channel->route.paths.count];
        memcpy(head->paths[i].device, channel->hub->names.devices[path->device], RP_NAME_MAX);
        memcpy(head->paths[i].address, path->address, RP_ADDRESS_MAX);
    }
}

static rp_status write_out(const rp_channel *channel, struct file *file)
{
    struct export_head head;
    describe(channel, &head);
    RP__TRY(put(file, &head, sizeof(head)));
    for (uint32_t sequence = head.tx_acked; sequence != head.tx_next; sequence++) {
        const struct rp__sent_frame *frame = rp__sent_frame(channel, sequence);
        RP__TRY(put_frame(file, frame->buffer ? rp__payload_of(frame->buffer) : frame->payload,
                          frame->length));
    }
    for (uint32_t sequence = head.rx_consumed; sequence != head.rx_next; sequence++) {
        const struct rp__received_frame *frame = rp__received_frame(channel, sequence);
        RP__TRY(put_frame(file, frame->payload, frame->length));
    }
    return RP_OK;
}

static bool can_leave(const rp_channel *channel)
{
    if (rp__peer_closed(channel))
        return true;
    return channel->state != RP_CHANNEL_CONNECTING && channel->out.owner == RP__OWNER_NONE &&
           (channel->acceptor == NULL || channel->handover.has_port);
}

static void stay_on_cancel(struct rp__call *call, struct rp__wait_queue *queue)
{
    (void)call;
    RP__CONTAINER(queue, rp_channel, waiters)->handover.leaving = false;
}

/* The new owner has no listener, so an end that is dialled asks the peer to change roles. */
static rp_status prepare_to_leave(rp_channel *channel, struct rp__call *call)
{
    struct rp__handover *handover = &channel->handover;
    if (channel->in.active)
        return rp_fail(RP_ERR_STATE, "cannot export: first read what a cancelled thread left");
    rp_status status = RP_OK;
    call->undo = stay_on_cancel;
    do {
        if (channel->acceptor != NULL && channel->can_post && !handover->has_port &&
            !handover->asked_port) {
            handover->asked_port = true;
            rp__queue_control(channel, RP__FRAME_ASK_PORT);
            rp__channel_advance(channel);
        }
    } while (!can_leave(channel) && channel->state != RP_CHANNEL_FAILED &&
             (status = rp__call_wait(call, &channel->waiters)) == RP_OK);
    if (rp__channel_state(channel) == RP_CHANNEL_FAILED)
        return (rp_status)rp__channel_explain(channel, "export", channel->problem);
    if (!can_leave(channel))
        return rp__call_explain(call, status, "the peer is not ready for a hand-over");
    if (handover->has_port && handover->peer_port == 0) {
        handover->has_port = false;
        return rp_fail(RP_ERR_REFUSED, "cannot export: the peer could not open a port");
    }
    return RP_OK;
}

static int export(rp_channel *channel, struct rp__call *call)
{
    RP__TRY(prepare_to_leave(channel, call));
    struct file file = {.fd = rp__fd_adopt(memfd_create("rdmaproxy-stream", MFD_CLOEXEC))};
    if (file.fd < 0)
        return rp__fail_errno(errno, "cannot export the stream");
    const rp_status status = write_out(channel, &file);
    if (status != RP_OK)
        close(file.fd);
    return status == RP_OK ? file.fd : status;
}

int rp_stream_export(rp_stream *stream, int timeout_ms)
{
    RP__REQUIRE(stream);
    rp_channel *channel = &stream->channel;
    struct rp__call call;
    RP__TRY(rp__call_begin(&call, channel->hub, timeout_ms));
    channel->handover.leaving = true;
    const int result = export(channel, &call);
    if (result >= 0) {
        const bool can_be_seen_to_die =
            channel->conn != NULL && !channel->conn->context->is_proxied;
        rp__channel_destroy(channel);
        rp__call_restart_uninterruptible(&call, can_be_seen_to_die ? DISCONNECT_TIMEOUT_MS : 0);
        rp__workers_await_urgent(&call);
    } else {
        channel->handover.leaving = false;
    }
    rp__call_end(&call);
    return result;
}

static bool is_text(const char *text, size_t size)
{
    const size_t length = strnlen(text, size);
    for (size_t i = 0; i < length; i++) {
        if (text[i] <= ' ' || text[i] > '~')
            return false;
    }
    return length < size;
}

static rp_status read_head(const rp_hub *hub, struct file *file, struct export_head *head)
{
    RP__TRY(get(file, head, sizeof(*head)));
    bool sound =
        head->magic == EXPORT_MAGIC && head->window >= 1 && head->window <= RP_HUB_WINDOW_MAX &&
        head->tx_next - head->tx_acked <= 2 * head->window &&
        head->rx_next - head->rx_consumed <= head->window && head->is_opener <= 1 &&
        head->ends <= RP__END_FIN && head->peer_ends <= RP__END_BOTH && head->path_count >= 1 &&
        head->path_count <= RP_HUB_PATHS_MAX && is_text(head->local_address, RP_ADDRESS_MAX) &&
        is_text(head->peer_address, RP_ADDRESS_MAX);
    for (uint32_t i = 0; sound && i < head->path_count; i++)
        sound = is_text(head->paths[i].device, RP_NAME_MAX) &&
                is_text(head->paths[i].address, RP_ADDRESS_MAX);
    if (!sound)
        return not_a_stream();
    if (head->window > hub->attr.window)
        return rp_fail(RP_ERR_LIMIT, "cannot import a stream with a window of %u: the hub's is %u",
                       head->window, hub->attr.window);
    return RP_OK;
}

static rp_status get_frame(struct file *file, struct rp__hub_context *context,
                           const rp_buffer **buffer, uint32_t *length)
{
    RP__TRY(get(file, length, sizeof(*length)));
    if (*length == 0 || *length > RP_HUB_FRAME_SIZE)
        return not_a_stream();
    RP__TRY(rp_pool_get(context->pool, buffer));
    const rp_status status = get(file, rp__payload_of(*buffer), *length);
    if (status != RP_OK)
        rp_pool_put(context->pool, *buffer);
    return status;
}

static rp_status read_frames(rp_channel *channel, struct file *file, const struct export_head *head,
                             struct rp__hub_context *context)
{
    struct rp__sent_frames *tx = &channel->tx;
    struct rp__received_frames *rx = &channel->rx;
    const rp_buffer *buffer = NULL;
    uint32_t length = 0;
    tx->acked = tx->sent = tx->next = head->tx_acked;
    rx->reported = rx->released = rx->consumed = rx->next = head->rx_consumed;
    while (tx->next != head->tx_next) {
        RP__TRY(get_frame(file, context, &buffer, &length));
        tx->buffers++;
        *rp__sent_frame(channel, tx->next++) = (struct rp__sent_frame){
            .buffer = buffer, .context = context, .length = length, .remaining = length};
    }
    while (rx->next != head->rx_next) {
        RP__TRY(get_frame(file, context, &buffer, &length));
        *rp__received_frame(channel, rx->next++) = (struct rp__received_frame){
            rp__payload_of(buffer), length, length, RP__NO_SLOT, buffer, context, 0};
    }
    return RP_OK;
}

static void restore(rp_channel *channel, const struct export_head *head)
{
    const struct rp__device_names *devices = &channel->hub->names;
    channel->id = head->id;
    memcpy(channel->secret, head->secret, RP__SECRET_SIZE);
    channel->window = head->window;
    channel->route.dial_epoch = head->dial_epoch;
    channel->route.accept_epoch = head->accept_epoch;
    channel->lending.finished = head->segments_lent;
    channel->taking.finished = head->segments_taken;
    channel->is_opener = head->is_opener;
    channel->ends = head->ends;
    channel->peer_ends = head->peer_ends;
    memcpy(channel->route.local_address, head->local_address, RP_ADDRESS_MAX);
    memcpy(channel->route.peer_address, head->peer_address, RP_ADDRESS_MAX);
    /* A path on a device that this hub lacks is tried on all that it has. */
    for (uint32_t i = 0; i < head->path_count; i++)
        rp__paths_add(&channel->route.paths, devices,
                      rp__device_names_find(devices, head->paths[i].device),
                      head->paths[i].address);
    channel->state = RP_CHANNEL_RESUMING;
}

/* Without the lock, since the file may be slow and the pool may have to grow. */
static rp_status read_stream(struct rp__hub_context *context, int fd, rp_channel **channel)
{
    struct file file = {.fd = fd};
    struct export_head head;
    RP__TRY(read_head(context->hub, &file, &head));
    RP__TRY(rp__channel_create(context->hub, true, channel));
    restore(*channel, &head);
    return read_frames(*channel, &file, &head, context);
}

static rp_status import(struct rp__hub_context *context, int fd, rp_stream **stream)
{
    rp_channel *channel = NULL;
    rp__hub_release(context->hub);
    rp_status status = read_stream(context, fd, &channel);
    rp__hub_acquire(context->hub);
    /* Another thread may have imported the same file meanwhile. */
    if (status == RP_OK)
        status = get(&(struct file){.fd = fd}, &(char){0}, 1);
    if (status == RP_OK)
        status = rp__channel_join(channel);
    /* Two owners would fight over the peer, and the file holds the secret. */
    if (status == RP_OK && ftruncate(fd, 0) != 0)
        status = rp__fail_errno(errno, "cannot import: the descriptor cannot be emptied");
    if (status == RP_OK) {
        rp__channel_set_holder(channel, RP__HELD_BY_CALLER);
        rp__channel_seek_path(channel);
        *stream = RP__CONTAINER(channel, rp_stream, channel);
    } else if (channel != NULL) {
        rp__channel_destroy(channel);
    }
    return status;
}

rp_status rp_stream_import(rp_hub *hub, int fd, rp_stream **stream)
{
    RP__REQUIRE(stream);
    struct rp__call call;
    RP__TRY(rp__call_begin(&call, hub, 0));
    struct rp__hub_context *context = rp__context_get_any(hub);
    rp_status status = RP_ERR_DEVICE_LOST;
    if (context != NULL) {
        /* Unlike flock, this tells apart processes that share the open file. */
        const bool locked = lockf(fd, F_TLOCK, 0) == 0;
        status = locked ? import(context, fd, stream) : not_a_stream();
        if (locked && lockf(fd, F_ULOCK, 0) != 0)
            RP_LOG(RP_LOG_WARN, "an exported stream stays locked until its descriptor is closed");
        rp__context_put(context);
    }
    rp__call_end(&call);
    return status;
}
