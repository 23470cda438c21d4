#include "soft/mapped/control.h"

#include <endian.h>
#include <sys/epoll.h>

#include "base/error.h"
#include "base/random.h"
#include "soft/datagram.h"

#define QUEUE_LIMIT ((size_t)64 << 20)
#define LOSSY_QUEUE_LIMIT ((size_t)1 << 20)
#define MESSAGES_PER_TURN 256

static const rp_gid unknown_gid;

rp_status rp__mapped_open_address(struct soft_device *device)
{
    struct rp__link_address address = {
        .fabric = device->base.info.name, .node = device->node, .port = RP__LINK_PRIVATE_PORT};
    const rp_status status = rp__soft_acceptor_open(device, &address, &device->acceptor);
    device->port_base = address.port & ~(uint64_t)UINT16_MAX;
    device->gid = soft_make_gid(device->node, address.port, (uint32_t)rp__random() | 1);
    device->lid = soft_gid_lid(device, &device->gid);
    return status;
}

bool rp__mapped_locate(const struct soft_device *device, rp_gid *gid, uint32_t lid,
                       struct rp__link_address *address)
{
    (void)lid;
    *address = soft_gid_address(device, gid);
    return !soft_gid_equal(gid, &unknown_gid);
}

void rp__mapped_send_control(struct soft_peer *peer, uint32_t type, const void *body, size_t length,
                             int fd)
{
    if (type == SOFT_DATAGRAM && rp__wire_queued_bytes(peer->wire) >= LOSSY_QUEUE_LIMIT)
        return;
    const rp_status status = rp__wire_send(peer->wire, type, body, length, fd);
    if (status == RP_OK)
        return;
    /* A peer that has hung up is dropped once its last messages have been read. */
    if (status != RP_ERR_AGAIN && status != RP_ERR_DISCONNECTED)
        peer->broken = true;
    /* While the peer is still being dialled, the hello that follows asks for room instead. */
    if (peer->watched)
        rp__loop_rewatch(peer->device->base.loop, &peer->stream, EPOLLIN | EPOLLOUT);
}

void rp__mapped_send_lossy(struct soft_peer *peer, uint32_t type, const void *body, size_t length)
{
    if (rp__wire_queued_bytes(peer->wire) < LOSSY_QUEUE_LIMIT)
        rp__mapped_send_control(peer, type, body, length, -1);
}

/* ---- The greeting ---- */

rp_status rp__mapped_greet(struct soft_peer *peer)
{
    struct soft_device *device = peer->device;
    const rp_status status = rp__loop_watch(device->base.loop, &peer->stream, EPOLLIN);
    if (status != RP_OK)
        return status;
    peer->watched = true;
    rp__wire_set_socket(peer->wire, peer->socket);
    if (!device->any_user && !rp__link_same_user(peer->socket)) {
        rp__wire_send(peer->wire, SOFT_UNWELCOME, NULL, 0, -1);
        return rp_fail(RP_ERR_PERMISSION,
                       "the peer runs as uid %u and this process as %u; run both as one user, or "
                       "set shm_any_user in both",
                       peer->socket->uid, geteuid());
    }
    const struct soft_hello hello = {SOFT_MAGIC, SOFT_VERSION, device->gid};
    rp__soft_peer_send(peer, SOFT_HELLO, &hello, sizeof hello, -1);
    return RP_OK;
}

static rp_status on_hello(struct soft_peer *peer, const struct rp__wire_message *message)
{
    struct soft_hello hello = {0};
    memcpy(&hello, message->body, RP__MIN(message->length, sizeof hello));
    if (message->type == SOFT_UNWELCOME)
        return rp_fail(RP_ERR_PERMISSION, "the peer accepts only its own user; run both as one "
                                          "user, or set shm_any_user in both");
    if (message->type != SOFT_HELLO || hello.magic != SOFT_MAGIC)
        return rp_fail(RP_ERR_PROTOCOL, "the peer is not a software device");
    if (hello.version != SOFT_VERSION || message->length != sizeof hello)
        return rp_fail(RP_ERR_PROTOCOL,
                       "the peer speaks version %u of the software device's protocol and this "
                       "process version %u; build both with the same release",
                       hello.version, SOFT_VERSION);
    if (!soft_gid_equal(&peer->gid, &unknown_gid) && !soft_gid_equal(&peer->gid, &hello.gid))
        return rp_fail(RP_ERR_UNREACHABLE, "another device has taken the peer's place");
    rp__soft_peer_set_gid(peer, &hello.gid);
    peer->lid = soft_gid_lid(peer->device, &hello.gid);
    peer->state = SOFT_PEER_GREETED;
    return RP_OK;
}

/* ---- Receiving ---- */

static rp_status dispatch(struct soft_peer *peer, const struct rp__wire_message *message)
{
    /* Datagrams that the peer posted while it was still dialling come ahead of its hello. */
    if (message->type == SOFT_DATAGRAM)
        return rp__soft_on_datagram(peer->device, message->body, message->length)
                   ? RP_OK
                   : rp__soft_malformed(message);
    return peer->state == SOFT_PEER_GREETING ? on_hello(peer, message)
                                             : rp__soft_peer_dispatch(peer, message);
}

static void flush(struct soft_peer *peer)
{
    struct rp__loop *loop = peer->device->base.loop;
    /* Stop watching for room before the flush. Afterwards, it could undo the request of a thread
     * that had just queued another message. */
    rp__loop_rewatch(loop, &peer->stream, EPOLLIN);
    const rp_status status = rp__wire_flush(peer->wire);
    if (status == RP_ERR_AGAIN && rp__wire_retry_ns(peer->wire) != 0)
        rp__timer_start(loop, &peer->retry, rp__wire_retry_ns(peer->wire));
    else if (status == RP_ERR_AGAIN)
        rp__loop_rewatch(loop, &peer->stream, EPOLLIN | EPOLLOUT);
    else if (status != RP_OK && status != RP_ERR_DISCONNECTED)
        peer->broken = true;
}

static void on_stream(struct rp__watch *watch, uint32_t events)
{
    struct soft_peer *peer = RP__CONTAINER(watch, struct soft_peer, stream);
    if ((events & EPOLLOUT) != 0)
        flush(peer);
    rp_status status = RP_OK;
    for (int i = 0; i < MESSAGES_PER_TURN && status == RP_OK; i++) {
        struct rp__wire_message message;
        status = rp__wire_receive(peer->wire, &message);
        if (status == RP_OK)
            status = dispatch(peer, &message);
    }
    if (status != RP_OK && status != RP_ERR_AGAIN)
        rp__soft_peer_drop(peer, status, rp_last_error());
    else if (peer->broken)
        rp__soft_peer_drop(
            peer, RP_ERR_NO_RESOURCES,
            "a message to the peer was lost: it stopped reading, or this process ran out of "
            "memory or descriptors");
    else if (status == RP_OK) /* messages that are already buffered make no socket readable */
        rp__timer_start(peer->device->base.loop, &peer->retry, 0);
}

static void on_retry(struct rp__timer *timer)
{
    on_stream(&RP__CONTAINER(timer, struct soft_peer, retry)->stream, EPOLLOUT);
}

void rp__mapped_open_control(struct soft_peer *peer, struct rp__wire *wire)
{
    peer->stream.ready = on_stream;
    peer->retry.fire = on_retry;
    peer->wire = wire;
    rp__wire_init(wire, NULL, QUEUE_LIMIT);
}

void rp__mapped_close_control(struct soft_peer *peer, bool hung_up)
{
    if (peer->watched) {
        /* This also gives datagrams and disconnections that are still queued one more chance. */
        if (!hung_up && rp__wire_send(peer->wire, SOFT_GOODBYE, NULL, 0, -1) != RP_OK)
            rp__wire_flush(peer->wire);
        rp__loop_unwatch(peer->device->base.loop, &peer->stream);
    }
    rp__wire_destroy(peer->wire);
}
