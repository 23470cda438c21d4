#include "link/wire.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"

struct queued {
    struct rp__list node;
    size_t length;
    size_t sent;
    int fd;
    uint8_t bytes[];
};

void rp__wire_init(struct rp__wire *wire, struct rp__link_socket *socket, size_t queue_limit)
{
    memset(wire, 0, offsetof(struct rp__wire, in));
    wire->socket = socket;
    wire->queue_limit = queue_limit;
    pthread_mutex_init(&wire->send_mutex, NULL);
    rp__list_init(&wire->queue);
}

void rp__wire_set_socket(struct rp__wire *wire, struct rp__link_socket *socket)
{
    pthread_mutex_lock(&wire->send_mutex);
    wire->socket = socket;
    pthread_mutex_unlock(&wire->send_mutex);
}

static void drop_queued(struct rp__wire *wire, struct queued *queued)
{
    rp__list_remove(&queued->node);
    wire->queued_bytes -= queued->length;
    if (queued->fd >= 0)
        close(queued->fd);
    free(queued);
}

void rp__wire_destroy(struct rp__wire *wire)
{
    RP__LIST_EACH (node, &wire->queue)
        drop_queued(wire, RP__CONTAINER(node, struct queued, node));
    while (wire->fd_count > 0)
        close(rp__wire_take_fd(wire));
    pthread_mutex_destroy(&wire->send_mutex);
}

static rp_status enqueue(struct rp__wire *wire, const uint8_t *bytes, size_t length, int fd)
{
    struct queued *queued = malloc(sizeof *queued + length);
    if (queued == NULL)
        return rp__fail_errno(ENOMEM, "cannot queue a message for the peer");
    queued->length = length;
    queued->sent = 0;
    queued->fd = fd < 0 ? -1 : fcntl(fd, F_DUPFD_CLOEXEC, 0);
    if (fd >= 0 && queued->fd < 0) {
        const int error = errno;
        free(queued);
        return rp__fail_errno(error, "cannot queue a descriptor for the peer");
    }
    memcpy(queued->bytes, bytes, length);
    rp__list_append(&wire->queue, &queued->node);
    wire->queued_bytes += length;
    return RP_ERR_AGAIN;
}

static rp_status send_frame(struct rp__wire *wire, const uint8_t *frame, size_t length, int fd)
{
    if (wire->socket == NULL || !rp__list_empty(&wire->queue)) {
        if (wire->queued_bytes + length > wire->queue_limit)
            return rp__fail_static(RP_ERR_QUEUE_FULL, "the peer is not reading its messages");
        return enqueue(wire, frame, length, fd);
    }
    const int sent = wire->socket->link->send(wire->socket, frame, length, fd);
    if (sent == RP_ERR_AGAIN)
        return enqueue(wire, frame, length, fd);
    if (sent < 0)
        return (rp_status)sent;
    return (size_t)sent == length ? RP_OK : enqueue(wire, frame + sent, length - (size_t)sent, -1);
}

rp_status rp__wire_send(struct rp__wire *wire, uint32_t type, const void *body, size_t length,
                        int fd)
{
    if (length > RP__WIRE_BODY_MAX)
        return rp_fail(RP_ERR_LIMIT, "cannot send a control message of %zu bytes: the limit is %d",
                       length, RP__WIRE_BODY_MAX);
    const struct rp__wire_header header = {.type = type, .length = (uint32_t)length};
    uint8_t frame[sizeof header + RP__WIRE_BODY_MAX];
    memcpy(frame, &header, sizeof header);
    if (length != 0)
        memcpy(frame + sizeof header, body, length);
    pthread_mutex_lock(&wire->send_mutex);
    const rp_status status = send_frame(wire, frame, sizeof header + length, fd);
    pthread_mutex_unlock(&wire->send_mutex);
    return status;
}

static rp_status flush_queue(struct rp__wire *wire)
{
    RP__LIST_EACH (node, &wire->queue) {
        if (wire->socket == NULL)
            return RP_ERR_AGAIN;
        struct queued *queued = RP__CONTAINER(node, struct queued, node);
        const int sent =
            wire->socket->link->send(wire->socket, queued->bytes + queued->sent,
                                     queued->length - queued->sent, queued->sent ? -1 : queued->fd);
        if (sent < 0)
            return (rp_status)sent;
        queued->sent += (size_t)sent;
        if (queued->sent < queued->length)
            return RP_ERR_AGAIN;
        drop_queued(wire, queued);
    }
    return RP_OK;
}

rp_status rp__wire_flush(struct rp__wire *wire)
{
    pthread_mutex_lock(&wire->send_mutex);
    const rp_status status = flush_queue(wire);
    pthread_mutex_unlock(&wire->send_mutex);
    return status;
}

static rp_status read_more(struct rp__wire *wire)
{
    memmove(wire->in, wire->in + wire->in_start, wire->in_end - wire->in_start);
    wire->in_end -= wire->in_start;
    wire->in_start = 0;
    int fd = -1;
    const int got = wire->socket->link->recv(wire->socket, wire->in + wire->in_end,
                                             sizeof wire->in - wire->in_end, &fd);
    if (got < 0)
        return (rp_status)got;
    wire->in_end += (size_t)got;
    if (fd == -1)
        return RP_OK;
    if (wire->fd_count == RP__COUNT(wire->fds)) {
        close(fd);
        return rp_fail(RP_ERR_PROTOCOL, "the peer sent descriptors that no message uses");
    }
    wire->fds[wire->fd_count++] = fd;
    return RP_OK;
}

rp_status rp__wire_receive(struct rp__wire *wire, struct rp__wire_message *message)
{
    for (;;) {
        struct rp__wire_header header;
        const size_t held = wire->in_end - wire->in_start;
        if (held >= sizeof header) {
            memcpy(&header, wire->in + wire->in_start, sizeof header);
            if (header.length > RP__WIRE_BODY_MAX)
                return rp_fail(RP_ERR_PROTOCOL,
                               "the peer sent a control message of %u bytes; the limit is %d",
                               header.length, RP__WIRE_BODY_MAX);
            if (held >= sizeof header + header.length) {
                *message = (struct rp__wire_message){header.type, header.length,
                                                     wire->in + wire->in_start + sizeof header};
                wire->in_start += sizeof header + header.length;
                return RP_OK;
            }
        }
        const rp_status status = read_more(wire);
        if (status != RP_OK)
            return status;
    }
}

int rp__wire_take_fd(struct rp__wire *wire)
{
    if (wire->fd_count == 0)
        return -1;
    const int fd = wire->fds[0];
    memmove(wire->fds, wire->fds + 1, --wire->fd_count * sizeof fd);
    return fd;
}
