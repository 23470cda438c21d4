#include "soft/peer.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>

#include "base/error.h"
#include "base/fd.h"
#include "base/random.h"
#include "soft/cm.h"
#include "soft/datagram.h"

#define QUEUE_LIMIT ((size_t)64 << 20)
#define LOSSY_QUEUE_LIMIT ((size_t)1 << 20)
#define MESSAGES_PER_TURN 256

static const rp_gid unknown_gid;

void rp__soft_peer_send(struct soft_peer *peer, uint32_t type, const void *body, size_t length,
                        int fd)
{
    const rp_status status = rp__wire_send(peer->wire, type, body, length, fd);
    if (status == RP_OK)
        return;
    /* A peer that has hung up is dropped once its last messages have been read. */
    if (status != RP_ERR_AGAIN && status != RP_ERR_DISCONNECTED)
        peer->broken = true;
    rp__loop_rewatch(peer->device->base.loop, &peer->stream, EPOLLIN | EPOLLOUT);
}

void rp__soft_peer_send_lossy(struct soft_peer *peer, uint32_t type, const void *body,
                              size_t length)
{
    if (rp__wire_queued_bytes(peer->wire) < LOSSY_QUEUE_LIMIT)
        rp__soft_peer_send(peer, type, body, length, -1);
}

rp_status rp__soft_malformed(const struct rp__wire_message *message)
{
    return rp_fail(RP_ERR_PROTOCOL, "the peer sent a malformed message of type %u", message->type);
}

bool rp__soft_peer_has_hung_up(const struct soft_peer *peer)
{
    struct pollfd stream = {.fd = peer->stream.fd, .events = POLLIN};
    return poll(&stream, 1, 0) > 0 && (stream.revents & (POLLHUP | POLLERR)) != 0;
}

bool rp__soft_peer_is_stopped(const struct soft_peer *peer)
{
    char text[128];
    snprintf(text, sizeof text, "/proc/%d/stat", peer->socket->pid);
    int fd = rp__fd_adopt(open(text, O_RDONLY | O_CLOEXEC));
    const ssize_t length = fd < 0 ? 0 : read(fd, text, sizeof text - 1);
    rp__fd_close(&fd);
    text[RP__MAX(length, 0)] = '\0';
    /* The state follows the program's name, which may itself hold a parenthesis. */
    const char *name_end = strrchr(text, ')');
    return name_end != NULL && name_end[1] == ' ' && (name_end[2] == 'T' || name_end[2] == 't');
}

/* ---- Finding peers ---- */

static struct rp__list *route_bucket(struct soft_device *device,
                                     const struct rp__link_address *address)
{
    uint64_t sum = address->port + address->node;
    for (size_t i = 0; i < sizeof address->ip.bytes; i++)
        sum += address->ip.bytes[i];
    return &device->routes[sum % SOFT_PEER_BUCKETS];
}

static struct soft_route *find_route(struct soft_device *device,
                                     const struct rp__link_address *address)
{
    RP__LIST_EACH (node, route_bucket(device, address)) {
        struct soft_route *route = RP__CONTAINER(node, struct soft_route, node);
        if (route->address.port == address->port && route->address.node == address->node &&
            memcmp(&route->address.ip, &address->ip, sizeof address->ip) == 0)
            return route;
    }
    return NULL;
}

static void add_route(struct soft_peer *peer, const struct rp__link_address *address)
{
    struct soft_route *route = &peer->routes[peer->routes_added++ % SOFT_PEER_ROUTES];
    rp__list_remove(&route->node);
    *route = (struct soft_route){.peer = peer, .address = *address};
    rp__list_append(route_bucket(peer->device, address), &route->node);
}

void rp__soft_forget_route(struct soft_peer *peer, const struct rp__link_address *address)
{
    struct soft_route *route = find_route(peer->device, address);
    if (route != NULL && route->peer == peer)
        rp__list_remove(&route->node);
}

static void set_gid(struct soft_peer *peer, const rp_gid *gid)
{
    peer->gid = *gid;
    rp__list_remove(&peer->gid_node);
    rp__list_append(soft_peer_bucket(peer->device, gid), &peer->gid_node);
}

/* Prefers a ready connection. One dialled by address may yet give way to another, so it does not
 * count before then. */
static struct soft_peer *find_by_gid(struct soft_device *device, const rp_gid *gid)
{
    struct soft_peer *pending = NULL;
    RP__LIST_EACH (node, soft_peer_bucket(device, gid)) {
        struct soft_peer *peer = RP__CONTAINER(node, struct soft_peer, gid_node);
        if (!soft_gid_equal(&peer->gid, gid))
            continue;
        if (peer->state == SOFT_PEER_READY)
            return peer;
        if (pending == NULL && !peer->dialled_by_address)
            pending = peer;
    }
    return pending;
}

/* ---- Loss ---- */

static void unlist(struct soft_peer *peer)
{
    rp__list_remove(&peer->node);
    rp__list_remove(&peer->gid_node);
    for (size_t i = 0; i < SOFT_PEER_ROUTES; i++)
        rp__list_remove(&peer->routes[i].node);
}

/* Fails whatever depends on the peer, and frees it. */
static void drop(struct soft_peer *peer, rp_status status, const char *cause)
{
    // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it cannot tell that freed peers were unlinked
    struct soft_device *device = peer->device;
    /* `cause` may be this thread's error message, which later steps reuse. */
    char kept[RP_TEXT_MAX];
    snprintf(kept, sizeof kept, "%s", cause);
    if (status == RP_ERR_PROTOCOL || status == RP_ERR_PERMISSION)
        RP_LOG(RP_LOG_WARN, "%s: dropping a peer: %s", device->base.info.name, kept);
    unlist(peer);
    /* This also gives datagrams and disconnections that are still queued one more chance. */
    if (status != RP_ERR_DISCONNECTED && peer->state >= SOFT_PEER_GREETING &&
        rp__wire_send(peer->wire, SOFT_GOODBYE, NULL, 0, -1) != RP_OK)
        rp__wire_flush(peer->wire);
    if (status == RP_ERR_DISCONNECTED && peer->state == SOFT_PEER_READY)
        snprintf(kept, sizeof kept, "%s",
                 peer->said_goodbye
                     ? "the peer closed its device, or dropped the connection"
                     : "the peer's process died, or ended without closing its device");
    rp__soft_cm_lose_peer(peer, status, kept);
    device->transport->lose_peer(peer, status == RP_ERR_DISCONNECTED);
    rp__soft_datagram_lose_peer(peer, status);
    rp__timer_stop(&peer->retry);
    if (peer->state != SOFT_PEER_DIALING)
        rp__loop_unwatch(device->base.loop, &peer->stream);
    rp__wire_destroy(peer->wire);
    device->link->close(peer->socket);
    free(peer);
}

/* ---- The greeting ---- */

static rp_status greet(struct soft_peer *peer)
{
    struct soft_device *device = peer->device;
    const rp_status status = rp__loop_watch(device->base.loop, &peer->stream, EPOLLIN);
    if (status != RP_OK)
        return status;
    peer->state = SOFT_PEER_GREETING;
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
    return device->transport->greet(peer);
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
    set_gid(peer, &hello.gid);
    peer->state = SOFT_PEER_GREETED;
    return RP_OK;
}

rp_status rp__soft_peer_ready(struct soft_peer *peer)
{
    struct soft_device *device = peer->device;
    struct soft_peer *known = find_by_gid(device, &peer->gid);
    /* Only a connection that was ready before this one was dialled may take its place. Two that
     * were made at once both stay, or each side might close the one that the other kept. */
    if (known != NULL && known->state == SOFT_PEER_READY &&
        (int32_t)(known->serial - peer->serial) < 0 && peer->dialled_by_address &&
        !soft_gid_equal(&peer->gid, &device->gid)) {
        add_route(known, &peer->routes[0].address);
        rp__soft_cm_meet_peer(peer, known);
        return rp__fail_static(RP_ERR_CANCELED, "the peer is already connected");
    }
    peer->state = SOFT_PEER_READY;
    peer->serial = ++device->next_serial;
    rp__soft_cm_meet_peer(peer, peer);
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
    if (peer->state == SOFT_PEER_GREETING)
        return on_hello(peer, message);
    if (message->type == SOFT_GOODBYE && message->length == 0) {
        peer->said_goodbye = true;
        return RP_OK;
    }
    if (message->type >= SOFT_TRANSPORT_MESSAGES)
        return peer->device->transport->on_message(peer, message);
    return peer->state == SOFT_PEER_READY && rp__soft_on_cm_message(peer, message)
               ? RP_OK
               : rp__soft_malformed(message);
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
        drop(peer, status, rp_last_error());
    else if (peer->broken)
        drop(peer, RP_ERR_NO_RESOURCES,
             "a message to the peer was lost: it stopped reading, or this process ran out of "
             "memory or descriptors");
    else if (status == RP_OK) /* messages that are already buffered make no socket readable */
        rp__timer_start(peer->device->base.loop, &peer->retry, 0);
}

/* ---- Dialling and accepting ---- */

static rp_status continue_dial(struct soft_peer *peer)
{
    const rp_status status = peer->device->link->finish_dial(peer->socket);
    if (status != RP_ERR_AGAIN)
        return status == RP_OK ? greet(peer) : status;
    rp__timer_start(peer->device->base.loop, &peer->retry, RP__NS_PER_MS);
    return RP_OK;
}

static void on_retry(struct rp__timer *timer)
{
    struct soft_peer *peer = RP__CONTAINER(timer, struct soft_peer, retry);
    if (peer->state != SOFT_PEER_DIALING) {
        on_stream(&peer->stream, EPOLLOUT);
        return;
    }
    const rp_status status = continue_dial(peer);
    if (status != RP_OK)
        drop(peer, status, rp_last_error());
}

/* Takes the socket, also on failure. `start` is the first step on the new peer. */
static rp_status add_peer(struct soft_device *device, struct rp__link_socket *socket,
                          rp_status (*start)(struct soft_peer *), struct soft_peer **added)
{
    const size_t size = device->transport->peer_size;
    struct soft_peer *peer = malloc(size + sizeof *peer->wire);
    if (peer == NULL) {
        device->link->close(socket);
        return rp__fail_errno(ENOMEM, "cannot add a peer");
    }
    memset(peer, 0, size);
    peer->device = device;
    peer->socket = socket;
    peer->serial = ++device->next_serial;
    peer->stream = (struct rp__watch){.fd = socket->fd, .ready = on_stream};
    peer->retry.fire = on_retry;
    peer->wire = (struct rp__wire *)(void *)((uint8_t *)peer + size);
    rp__wire_init(peer->wire, NULL, QUEUE_LIMIT);
    rp__list_init(&peer->cm_qps);
    rp__list_init(&peer->conn_requests);
    rp__list_init(&peer->ahs);
    rp__list_append(&device->peers, &peer->node);
    device->transport->add_peer(peer);
    const rp_status status = start(peer);
    if (status == RP_OK) {
        *added = peer;
        return RP_OK;
    }
    /* Saying goodbye to a peer that has hung up fails too, and would replace the message. */
    const struct rp__saved_error cause = rp__save_error();
    drop(peer, status, cause.text);
    return rp_fail(status, "%s", cause.text);
}

static rp_status dial(struct soft_device *device, const struct rp__link_address *address,
                      struct soft_peer **peer)
{
    struct rp__link_socket *socket = NULL;
    const rp_status status = device->link->dial(address, &socket);
    return status == RP_OK ? add_peer(device, socket, continue_dial, peer) : status;
}

struct rp__link_address rp__soft_gid_address(const struct soft_device *device, const rp_gid *gid)
{
    const struct soft_gid_fields fields = soft_gid_fields(gid);
    return (struct rp__link_address){.fabric = device->base.info.name,
                                     .node = be16toh(fields.node),
                                     .port = device->port_base | be16toh(fields.port)};
}

static rp_gid make_gid(uint32_t node, uint64_t port, uint32_t nonce)
{
    const struct soft_gid_fields fields = {
        {0xfe, 0x80}, nonce, htobe16((uint16_t)node), htobe16((uint16_t)port)};
    rp_gid gid;
    memcpy(&gid, &fields, sizeof gid);
    return gid;
}

void rp__soft_gid_from_lid(const struct soft_device *device, uint32_t lid, rp_gid *gid)
{
    if (lid != 0 && soft_gid_lid(device, &device->gid) != 0 && soft_gid_equal(gid, &unknown_gid))
        *gid = make_gid(device->node, lid, 0);
}

rp_status rp__soft_peer_by_gid(struct soft_device *device, const rp_gid *gid,
                               struct soft_peer **peer)
{
    *peer = find_by_gid(device, gid);
    if (*peer != NULL || soft_gid_equal(gid, &unknown_gid))
        return RP_OK;
    const struct rp__link_address address = rp__soft_gid_address(device, gid);
    const rp_status status = dial(device, &address, peer);
    if (*peer != NULL)
        set_gid(*peer, gid);
    return status == RP_ERR_REFUSED || status == RP_ERR_UNREACHABLE ? RP_OK : status;
}

rp_status rp__soft_peer_by_address(struct soft_device *device,
                                   const struct rp__link_address *address, struct soft_peer **peer)
{
    const struct soft_route *route = find_route(device, address);
    *peer = route != NULL ? route->peer : NULL;
    const rp_status status = route != NULL ? RP_OK : dial(device, address, peer);
    if (route == NULL && *peer != NULL) {
        (*peer)->dialled_by_address = true;
        add_route(*peer, address);
    }
    return status;
}

static rp_status on_accepted(struct rp__link_listener *listener, struct rp__link_socket *socket)
{
    struct soft_device *device = RP__CONTAINER(listener, struct soft_acceptor, listener)->device;
    struct soft_peer *peer = NULL;
    if (device->base.lost) {
        device->link->close(socket);
        return RP_OK;
    }
    const rp_status status = add_peer(device, socket, greet, &peer);
    return status == RP_ERR_PERMISSION || status == RP_ERR_DISCONNECTED ? RP_OK : status;
}

rp_status rp__soft_acceptor_open(struct soft_device *device, struct rp__link_address *address,
                                 struct soft_acceptor *acceptor)
{
    *acceptor = (struct soft_acceptor){.listener.accepted = on_accepted, .device = device};
    return rp__link_listener_open(&acceptor->listener, device->base.loop, device->link, address);
}

rp_status rp__soft_peers_open(struct soft_device *device)
{
    for (size_t i = 0; i < SOFT_PEER_BUCKETS; i++) {
        rp__list_init(&device->peers_by_gid[i]);
        rp__list_init(&device->routes[i]);
    }
    struct rp__link_address address = {
        .fabric = device->base.info.name, .node = device->node, .port = RP__LINK_PRIVATE_PORT};
    const rp_status status = rp__soft_acceptor_open(device, &address, &device->acceptor);
    device->port_base = address.port & ~(uint64_t)UINT16_MAX;
    device->gid = make_gid(device->node, address.port, (uint32_t)rp__random() | 1);
    return status;
}

void rp__soft_peers_close(struct soft_device *device, const char *cause)
{
    rp__link_listener_close(&device->acceptor.listener);
    while (!rp__list_empty(&device->peers))
        drop(RP__CONTAINER(device->peers.next, struct soft_peer, node), RP_ERR_DEVICE_LOST, cause);
}
