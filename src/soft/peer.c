#include "soft/peer.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/fd.h"
#include "soft/cm.h"
#include "soft/datagram.h"

#define WARNINGS_PER_PERIOD 100U
#define WARNING_PERIOD_NS (10 * RP__NS_PER_S)

static const rp_gid unknown_gid;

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

void rp__soft_peer_set_gid(struct soft_peer *peer, const rp_gid *gid)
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

/* Strangers can connect as often as they like, and must not be able to flood the log. */
static void warn_of_refusal(struct soft_device *device, const char *cause)
{
    const uint64_t now_ns = rp__now_ns();
    if (now_ns - device->warnings_since_ns >= WARNING_PERIOD_NS) {
        device->warnings_since_ns = now_ns;
        device->warnings = 0;
    }
    if (device->warnings < WARNINGS_PER_PERIOD)
        RP_LOG(RP_LOG_WARN, "%s: dropping a peer: %s%s", device->base.info.name, cause,
               device->warnings + 1 == WARNINGS_PER_PERIOD ? " (no more of these for a while)"
                                                           : "");
    device->warnings += device->warnings < WARNINGS_PER_PERIOD;
}

void rp__soft_peer_drop(struct soft_peer *peer, rp_status status, const char *cause)
{
    // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it cannot tell that freed peers were unlinked
    struct soft_device *device = peer->device;
    /* `cause` may be this thread's error message, which later steps reuse. */
    char kept[RP_TEXT_MAX];
    snprintf(kept, sizeof kept, "%s", cause);
    if (status == RP_ERR_PROTOCOL || status == RP_ERR_PERMISSION)
        warn_of_refusal(device, kept);
    unlist(peer);
    if (status == RP_ERR_DISCONNECTED && peer->state == SOFT_PEER_READY &&
        device->link->network == NULL)
        snprintf(kept, sizeof kept, "%s",
                 peer->said_goodbye
                     ? "the peer closed its device, or dropped the connection"
                     : "the peer's process died, or ended without closing its device");
    peer->loss = kept;
    rp__soft_cm_lose_peer(peer, status, kept);
    device->transport->lose_peer(peer, status == RP_ERR_DISCONNECTED);
    rp__soft_datagram_lose_peer(peer, status);
    rp__timer_stop(&peer->retry);
    rp__timer_stop(&peer->dial_timer);
    device->transport->hang_up(peer, status == RP_ERR_DISCONNECTED);
    device->link->close(peer->socket);
    free(peer);
}

/* ---- Greeting and receiving ---- */

static rp_status greet(struct soft_peer *peer)
{
    peer->state = SOFT_PEER_GREETING;
    return peer->device->transport->greet(peer);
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

rp_status rp__soft_peer_dispatch(struct soft_peer *peer, const struct rp__wire_message *message)
{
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

/* ---- Dialling and accepting ---- */

static rp_status continue_dial(struct soft_peer *peer)
{
    const rp_status status = peer->device->link->finish_dial(peer->socket);
    if (status != RP_ERR_AGAIN)
        return status == RP_OK ? greet(peer) : status;
    rp__timer_start(peer->device->base.loop, &peer->dial_timer, RP__NS_PER_MS);
    return RP_OK;
}

static void on_dial_timer(struct rp__timer *timer)
{
    struct soft_peer *peer = RP__CONTAINER(timer, struct soft_peer, dial_timer);
    const rp_status status = continue_dial(peer);
    if (status != RP_OK)
        rp__soft_peer_drop(peer, status, rp_last_error());
}

/* Takes the socket, also on failure. `start` is the first step on the new peer. */
static rp_status add_peer(struct soft_device *device, struct rp__link_socket *socket,
                          rp_status (*start)(struct soft_peer *), struct soft_peer **added)
{
    const size_t size = device->transport->peer_size;
    struct soft_peer *peer = malloc(size + device->transport->peer_buffer_size);
    if (peer == NULL) {
        device->link->close(socket);
        return rp__fail_errno(ENOMEM, "cannot add a peer");
    }
    memset(peer, 0, size);
    peer->device = device;
    peer->socket = socket;
    peer->serial = ++device->next_serial;
    peer->stream.fd = socket->fd;
    peer->dial_timer.fire = on_dial_timer;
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
    rp__soft_peer_drop(peer, status, cause.text);
    return rp_fail(status, "%s", cause.text);
}

static rp_status dial(struct soft_device *device, const struct rp__link_address *address,
                      struct soft_peer **peer)
{
    struct rp__link_socket *socket = NULL;
    const rp_status status = device->link->dial(address, &socket);
    return status == RP_OK ? add_peer(device, socket, continue_dial, peer) : status;
}

void rp__soft_gid_from_lid(const struct soft_device *device, uint32_t lid, rp_gid *gid)
{
    if (lid != 0 && soft_gid_lid(device, &device->gid) != 0 && soft_gid_equal(gid, &unknown_gid))
        *gid = soft_make_gid(device->node, lid, 0);
}

rp_status rp__soft_peer_by_gid(struct soft_device *device, rp_gid gid, uint32_t lid,
                               struct soft_peer **peer)
{
    struct rp__link_address address;
    const bool may_dial = device->transport->locate(device, &gid, lid, &address);
    *peer = find_by_gid(device, &gid);
    if (*peer != NULL || !may_dial)
        return RP_OK;
    const rp_status status = dial(device, &address, peer);
    if (*peer != NULL)
        rp__soft_peer_set_gid(*peer, &gid);
    return status == RP_ERR_REFUSED || status == RP_ERR_UNREACHABLE ? RP_OK : status;
}

/* TCP doubles its pauses during a partition, and may stay silent for seconds after the end of it.
 * So a new request does not queue behind retransmissions, but gets a connection of its own. */
static void bypass_if_cut_off(struct soft_route *route)
{
    struct soft_peer *peer = route->peer;
    const struct rp__link_network *network = peer->device->link->network;
    if (network == NULL)
        return;
    if (peer->state == SOFT_PEER_READY) {
        if (network->is_cut_off(peer->socket, RP__NS_PER_S))
            rp__list_remove(&route->node);
    } else if (rp__list_empty(&peer->cm_qps) && network->is_cut_off(peer->socket, 0)) {
        rp__soft_peer_drop(peer, RP_ERR_CANCELED, "it is being dialled again");
    }
}

rp_status rp__soft_peer_by_address(struct soft_device *device,
                                   const struct rp__link_address *address, struct soft_peer **peer)
{
    struct soft_route *route = find_route(device, address);
    if (route != NULL) {
        bypass_if_cut_off(route);
        route = find_route(device, address);
    }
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

void rp__soft_acceptor_init(struct soft_device *device, struct soft_acceptor *acceptor)
{
    *acceptor = (struct soft_acceptor){.listener.accepted = on_accepted, .device = device};
}

rp_status rp__soft_acceptor_open(struct soft_device *device, struct rp__link_address *address,
                                 struct soft_acceptor *acceptor)
{
    rp__soft_acceptor_init(device, acceptor);
    return rp__link_listener_open(&acceptor->listener, device->base.loop, device->link, address);
}

rp_status rp__soft_peers_open(struct soft_device *device)
{
    for (size_t i = 0; i < SOFT_PEER_BUCKETS; i++) {
        rp__list_init(&device->peers_by_gid[i]);
        rp__list_init(&device->routes[i]);
    }
    return device->transport->open_address(device);
}

void rp__soft_peers_close(struct soft_device *device, const char *cause)
{
    rp__link_listener_close(&device->acceptor.listener);
    while (!rp__list_empty(&device->peers))
        rp__soft_peer_drop(RP__CONTAINER(device->peers.next, struct soft_peer, node),
                           RP_ERR_DEVICE_LOST, cause);
}
