#include "link/wire.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/api.h"
#include "base/mutex.h"
#include "base/sleep.h"

#define QUEUE_FIRST_SIZE ((size_t)1 << 10)
#define QUEUE_KEPT_SIZE ((size_t)64 << 10)
#define RETRY_FIRST_NS RP__NS_PER_MS
#define RETRY_LONGEST_NS (128 * RP__NS_PER_MS)

/* How a message starts in the queue, where it is unaligned. */
struct queued {
    int fd;
    struct rp__wire_header header;
};

void rp__wire_init(struct rp__wire *wire, struct rp__link_socket *socket, size_t queue_limit)
{
    memset(wire, 0, offsetof(struct rp__wire, in));
    wire->socket = socket;
    wire->queue_limit = queue_limit;
    rp__mutex_init(&wire->send_mutex);
}

void rp__wire_set_socket(struct rp__wire *wire, struct rp__link_socket *socket)
{
    rp__mutex_take(&wire->send_mutex);
    wire->socket = socket;
    pthread_mutex_unlock(&wire->send_mutex);
}

/* Posting can send, and a thread must not be cancelled in sendmsg() with its locks held. */
static void lock_sending(struct rp__wire *wire)
{
    rp__cancel_defer();
    rp__mutex_take(&wire->send_mutex);
}

static void unlock_sending(struct rp__wire *wire)
{
    pthread_mutex_unlock(&wire->send_mutex);
    rp__cancel_allow();
}

static struct queued first_queued(const struct rp__wire *wire)
{
    struct queued first;
    memcpy(&first, wire->queue + wire->queue_start, sizeof first);
    return first;
}

static void drop_first(struct rp__wire *wire)
{
    const struct queued first = first_queued(wire);
    if (first.fd >= 0)
        close(first.fd);
    wire->queue_start += sizeof first + first.header.length;
    wire->queued_bytes -= sizeof first + first.header.length;
    wire->first_sent = 0;
}

void rp__wire_destroy(struct rp__wire *wire)
{
    while (wire->queued_bytes != 0)
        drop_first(wire);
    free(wire->queue);
    while (wire->fd_count > 0)
        close(rp__wire_take_fd(wire));
    pthread_mutex_destroy(&wire->send_mutex);
}

/* It leaves the buffer at most half full, so that each byte is moved only a few times. */
static bool make_room(struct rp__wire *wire, size_t length)
{
    const size_t needed = wire->queued_bytes + length;
    if (wire->queue_start + needed <= wire->queue_capacity)
        return true;
    if (2 * needed > wire->queue_capacity) {
        const size_t capacity = RP__MAX(QUEUE_FIRST_SIZE, rp__next_power_of_two(2 * needed));
        uint8_t *grown = realloc(wire->queue, capacity);
        if (grown == NULL)
            return false;
        wire->queue = grown;
        wire->queue_capacity = capacity;
    }
    memmove(wire->queue, wire->queue + wire->queue_start, wire->queued_bytes);
    wire->queue_start = 0;
    return true;
}

static rp_status enqueue(struct rp__wire *wire, const uint8_t *frame, size_t length, int fd)
{
    if (!make_room(wire, sizeof fd + length))
        return rp__fail_errno(ENOMEM, "cannot queue a message for the peer");
    const int copy = fd < 0 ? -1 : rp__fd_dup(fd);
    if (fd >= 0 && copy < 0)
        return rp__fail_errno(errno, "cannot queue a descriptor for the peer");
    uint8_t *end = wire->queue + wire->queue_start + wire->queued_bytes;
    memcpy(end, &copy, sizeof copy);
    memcpy(end + sizeof copy, frame, length);
    wire->queued_bytes += sizeof copy + length;
    return RP_ERR_AGAIN;
}

/* Sends what is left of a frame after `first_sent`, and advances that. */
static rp_status send_rest(struct rp__wire *wire, const uint8_t *frame, size_t length, int fd)
{
    if (wire->socket == NULL)
        return RP_ERR_AGAIN;
    const size_t done = wire->first_sent;
    const int sent =
        wire->socket->link->send(wire->socket, frame + done, length - done, done == 0 ? fd : -1);
    if (sent == RP_ERR_NO_RESOURCES) {
        const uint64_t doubled = 2 * wire->retry_ns;
        wire->retry_ns = doubled == 0 ? RETRY_FIRST_NS : RP__MIN(doubled, RETRY_LONGEST_NS);
        return RP_ERR_AGAIN;
    }
    wire->retry_ns = 0;
    if (sent < 0)
        return (rp_status)sent;
    wire->first_sent += (size_t)sent;
    return wire->first_sent == length ? RP_OK : RP_ERR_AGAIN;
}

static rp_status send_frame(struct rp__wire *wire, const uint8_t *frame, size_t length, int fd)
{
    if (wire->queued_bytes != 0 && wire->queued_bytes + sizeof fd + length > wire->queue_limit)
        return rp__fail_static(RP_ERR_QUEUE_FULL, "the peer is not reading its messages");
    if (wire->queued_bytes != 0)
        return enqueue(wire, frame, length, fd);
    wire->first_sent = 0;
    const rp_status status = send_rest(wire, frame, length, fd);
    return status != RP_ERR_AGAIN ? status
                                  : enqueue(wire, frame, length, wire->first_sent == 0 ? fd : -1);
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
    lock_sending(wire);
    const rp_status status = send_frame(wire, frame, sizeof header + length, fd);
    unlock_sending(wire);
    return status;
}

static rp_status flush_queue(struct rp__wire *wire)
{
    for (; wire->queued_bytes != 0; drop_first(wire)) {
        const struct queued first = first_queued(wire);
        RP__TRY(send_rest(wire, wire->queue + wire->queue_start + sizeof first.fd,
                          sizeof first.header + first.header.length, first.fd));
    }
    wire->queue_start = 0;
    if (wire->queue_capacity > QUEUE_KEPT_SIZE) {
        free(wire->queue);
        wire->queue = NULL;
        wire->queue_capacity = 0;
    }
    return RP_OK;
}

rp_status rp__wire_flush(struct rp__wire *wire)
{
    lock_sending(wire);
    const rp_status status = flush_queue(wire);
    unlock_sending(wire);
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
