/* A peer's life: dialling, receiving and dispatching its messages, and its loss. */
#include "soft/peer.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "base/error.h"
#include "soft/binding.h"
#include "soft/cm.h"
#include "soft/datagram.h"
#include "soft/relay.h"

#define QUEUE_LIMIT ((size_t)64 << 20)
#define LOSSY_QUEUE_LIMIT ((size_t)1 << 20)
#define MESSAGES_PER_TURN 256

void rp__soft_peer_send(struct soft_peer *peer, enum soft_message_type type, const void *body,
                        size_t length, int fd)
{
    const rp_status status = rp__wire_send(&peer->wire, type, body, length, fd);
    if (status == RP_OK)
        return;
    /* After a disconnection there may still be last words to read. */
    if (status != RP_ERR_AGAIN && status != RP_ERR_DISCONNECTED)
        peer->broken = true;
    rp__loop_rewatch(peer->device->base.loop, &peer->stream, EPOLLIN | EPOLLOUT);
}

void rp__soft_peer_send_lossy(struct soft_peer *peer, enum soft_message_type type, const void *body,
                              size_t length)
{
    if (rp__wire_queued_bytes(&peer->wire) < LOSSY_QUEUE_LIMIT)
        rp__soft_peer_send(peer, type, body, length, -1);
}

static void peer_free(struct soft_peer *peer)
{
    struct soft_device *device = peer->device;
    rp__list_remove(&peer->node);
    rp__timer_stop(&peer->redial);
    if (peer->state != SOFT_PEER_DIALING)
        rp__loop_unwatch(device->base.loop, &peer->stream);
    if (peer->process.fd >= 0) {
        rp__loop_unwatch(device->base.loop, &peer->process);
        close(peer->process.fd);
    }
    rp__soft_windows_close(peer);
    rp__wire_destroy(&peer->wire);
    device->link->close(peer->socket);
    free(peer);
}

void rp__soft_peer_drop(struct soft_peer *peer, rp_status status, const char *cause)
{
    char kept[RP_TEXT_MAX]; /* `cause` may be this thread's sentence, which the steps below reuse */
    snprintf(kept, sizeof kept, "%s", cause);
    if (status == RP_ERR_PROTOCOL || status == RP_ERR_PERMISSION)
        RP_LOG(RP_LOG_WARN, "%s: dropping a peer: %s", peer->device->base.info.name, kept);
    rp__soft_cm_lose_peer(peer, status, kept);
    rp__soft_binding_lose_peer(peer, status == RP_ERR_DISCONNECTED);
    rp__soft_datagram_lose_peer(peer);
    peer_free(peer);
}

static void remember_port(struct soft_peer *peer, uint32_t node, uint16_t port)
{
    memmove(peer->ports + 1, peer->ports, sizeof peer->ports - sizeof port);
    peer->ports[0] = port;
    peer->node_dialled = node;
}

void rp__soft_peer_forget_port(struct soft_peer *peer, uint16_t port)
{
    for (size_t i = 0; i < SOFT_PEER_PORTS; i++)
        if (peer->ports[i] == port)
            peer->ports[i] = 0;
}

static struct soft_peer *find_by_gid(struct soft_device *device, const rp_gid *gid, bool ready)
{
    RP__LIST_EACH (node, &device->peers) {
        struct soft_peer *peer = RP__CONTAINER(node, struct soft_peer, node);
        if (soft_gid_equal(&peer->gid, gid) && peer->state == SOFT_PEER_READY)
            return peer;
    }
    RP__LIST_EACH (node, &device->peers) {
        struct soft_peer *peer = RP__CONTAINER(node, struct soft_peer, node);
        if (!ready && soft_gid_equal(&peer->gid, gid) && !peer->dialled_by_port)
            return peer;
    }
    return NULL;
}

/* RP_ERR_CANCELED means that the connection only led to a device that is already a peer. */
static rp_status become_ready(struct soft_peer *peer)
{
    struct soft_peer *known = find_by_gid(peer->device, &peer->gid, true);
    /* Of two that were made at once both stay, or each side might close the one that the other
     * kept. */
    if (known != NULL && (int32_t)(known->serial - peer->serial) < 0 && peer->dialled_by_port &&
        !soft_gid_equal(&peer->gid, &peer->device->gid)) {
        remember_port(known, peer->node_dialled, peer->ports[0]);
        rp__soft_cm_meet_peer(peer, known);
        return rp__fail_static(RP_ERR_CANCELED, "the peer is already connected");
    }
    peer->state = SOFT_PEER_READY;
    peer->serial = ++peer->device->next_serial;
    rp__soft_cm_meet_peer(peer, peer);
    rp__soft_binding_meet_peer(peer);
    return RP_OK;
}

static rp_status dispatch(struct soft_peer *peer, const struct rp__wire_message *message)
{
    /* The peer may post datagrams while it is still dialling, ahead of its greeting. */
    const bool in_turn = message->type != SOFT_DATAGRAM;
    if (in_turn && peer->state == SOFT_PEER_GREETING)
        return rp__soft_on_hello(peer, message);
    if (in_turn && peer->state == SOFT_PEER_GREETED) {
        const rp_status status = rp__soft_on_board(peer, message);
        return status == RP_OK ? become_ready(peer) : status;
    }
    bool understood = false;
    if (message->type == SOFT_CAN_READ) {
        peer->reaches_our_process = true;
        understood = true;
    } else if (message->type >= SOFT_SEGMENT && message->type <= SOFT_DROP_SEGMENT) {
        understood = rp__soft_on_segment_note(peer, message);
    } else if (message->type >= SOFT_OFFER && message->type <= SOFT_KICK) {
        understood = rp__soft_on_mailbox_note(peer, message);
    } else if (message->type >= SOFT_CM_REQUEST && message->type <= SOFT_CM_DISCONNECT) {
        understood = rp__soft_on_cm_note(peer, message);
    } else if (message->type == SOFT_RELAY_REQUEST || message->type == SOFT_RELAY) {
        understood = rp__soft_on_relay_note(peer, message);
    } else if (message->type == SOFT_DATAGRAM) {
        understood = rp__soft_on_datagram(peer->device, message->body, message->length);
    }
    return understood ? RP_OK
                      : rp_fail(RP_ERR_PROTOCOL, "the peer sent a malformed message of type %u",
                                message->type);
}

/* RP_OK means that there may be more. */
static rp_status receive_some(struct soft_peer *peer)
{
    rp_status status = RP_OK;
    for (int i = 0; i < MESSAGES_PER_TURN && status == RP_OK; i++) {
        struct rp__wire_message message;
        status = rp__wire_receive(&peer->wire, &message);
        if (status == RP_OK)
            status = dispatch(peer, &message);
    }
    return status;
}

static void on_stream(struct rp__watch *watch, uint32_t events)
{
    struct soft_peer *peer = RP__CONTAINER(watch, struct soft_peer, stream);
    struct rp__loop *loop = peer->device->base.loop;
    if ((events & EPOLLOUT) != 0) {
        /* In this order, so that a sender on the data path cannot have its request undone. */
        rp__loop_rewatch(loop, watch, EPOLLIN);
        const rp_status flushed = rp__wire_flush(&peer->wire);
        if (flushed == RP_ERR_AGAIN)
            rp__loop_rewatch(loop, watch, EPOLLIN | EPOLLOUT);
        else if (flushed != RP_OK && flushed != RP_ERR_DISCONNECTED)
            peer->broken = true;
    }
    const rp_status status = receive_some(peer);
    if (status != RP_OK && status != RP_ERR_AGAIN)
        rp__soft_peer_drop(peer, status, rp_last_error());
    else if (peer->broken)
        rp__soft_peer_drop(peer, RP_ERR_NO_RESOURCES,
                           "a message to the peer was lost: it stopped reading, or this process "
                           "ran out of memory or descriptors");
    else if (status == RP_OK)
        rp__timer_start(loop, &peer->redial, 0);
}

static void on_process_exit(struct rp__watch *watch, uint32_t events)
{
    (void)events;
    struct soft_peer *peer = RP__CONTAINER(watch, struct soft_peer, process);
    peer->we_reach_process = false; /* its number may be reused */
    if (receive_some(peer) != RP_OK)
        rp__soft_peer_drop(peer, RP_ERR_DISCONNECTED, "the peer's process died");
}

bool rp__soft_peer_has_exited(const struct soft_peer *peer)
{
    struct pollfd signs[] = {{.fd = peer->stream.fd, .events = POLLIN},
                             {.fd = peer->process.fd, .events = POLLIN}};
    return poll(signs, RP__COUNT(signs), 0) > 0 &&
           ((signs[0].revents & (POLLHUP | POLLERR)) != 0 || signs[1].revents != 0);
}

static rp_status start_talking(struct soft_peer *peer)
{
    rp_status status = rp__loop_watch(peer->device->base.loop, &peer->stream, EPOLLIN);
    if (status != RP_OK)
        return status;
    peer->state = SOFT_PEER_GREETING;
    rp__wire_set_socket(&peer->wire, peer->socket);
    return rp__soft_greet(peer);
}

static rp_status continue_dial(struct soft_peer *peer)
{
    const rp_status status = peer->device->link->finish_dial(peer->socket);
    if (status != RP_ERR_AGAIN)
        return status == RP_OK ? start_talking(peer) : status;
    rp__timer_start(peer->device->base.loop, &peer->redial, RP__NS_PER_MS);
    return RP_OK;
}

/* Also takes up a turn that ended with messages still buffered. */
static void on_redial(struct rp__timer *timer)
{
    struct soft_peer *peer = RP__CONTAINER(timer, struct soft_peer, redial);
    if (peer->state != SOFT_PEER_DIALING) {
        on_stream(&peer->stream, 0);
        return;
    }
    const rp_status status = continue_dial(peer);
    if (status != RP_OK)
        rp__soft_peer_drop(peer, status, rp_last_error());
}

static struct soft_peer *peer_new(struct soft_device *device, struct rp__link_socket *socket)
{
    struct soft_peer *peer = malloc(sizeof *peer);
    if (peer == NULL) {
        rp__fail_errno(ENOMEM, "cannot add a peer");
        device->link->close(socket);
        return NULL;
    }
    memset(peer, 0, offsetof(struct soft_peer, wire));
    peer->device = device;
    peer->socket = socket;
    peer->serial = ++device->next_serial;
    peer->stream = (struct rp__watch){.fd = socket->fd, .ready = on_stream};
    peer->process = (struct rp__watch){.fd = -1, .ready = on_process_exit};
    peer->redial.fire = on_redial;
    rp__list_init(&peer->shares);
    rp__list_init(&peer->retired_mailboxes);
    rp__wire_init(&peer->wire, NULL, QUEUE_LIMIT);
    rp__list_append(&device->peers, &peer->node);
    return peer;
}

rp_status rp__soft_peer_adopt(struct soft_device *device, struct rp__link_socket *socket)
{
    struct soft_peer *peer = peer_new(device, socket);
    if (peer == NULL)
        return RP_ERR_NO_MEMORY;
    const rp_status status = start_talking(peer);
    if (status != RP_OK)
        rp__soft_peer_drop(peer, status, rp_last_error());
    return status == RP_ERR_PERMISSION || status == RP_ERR_DISCONNECTED ? RP_OK : status;
}

static rp_status dial(struct soft_device *device, const struct rp__link_address *address,
                      struct soft_peer **dialled)
{
    struct rp__link_socket *socket = NULL;
    rp_status status = device->link->dial(address, &socket);
    if (status != RP_OK)
        return status;
    struct soft_peer *peer = peer_new(device, socket);
    if (peer == NULL)
        return RP_ERR_NO_MEMORY;
    status = continue_dial(peer);
    if (status == RP_OK)
        *dialled = peer;
    else
        peer_free(peer);
    return status;
}

rp_status rp__soft_peer_by_gid(struct soft_device *device, const rp_gid *gid,
                               struct soft_peer **peer)
{
    static const rp_gid unknown;
    *peer = NULL;
    if (soft_gid_equal(gid, &unknown))
        return RP_OK;
    *peer = find_by_gid(device, gid, false);
    if (*peer != NULL)
        return RP_OK;
    const struct rp__link_address address = rp__soft_gid_address(device, gid);
    const rp_status status = dial(device, &address, peer);
    if (*peer != NULL)
        (*peer)->gid = *gid;
    return status == RP_ERR_REFUSED || status == RP_ERR_UNREACHABLE ? RP_OK : status;
}

rp_status rp__soft_peer_by_port(struct soft_device *device, uint32_t node, uint16_t port,
                                struct soft_peer **found)
{
    RP__LIST_EACH (link, &device->peers) {
        struct soft_peer *peer = RP__CONTAINER(link, struct soft_peer, node);
        for (size_t i = 0; i < SOFT_PEER_PORTS && peer->node_dialled == node; i++) {
            if (peer->ports[i] == port) {
                *found = peer;
                return RP_OK;
            }
        }
    }
    const struct rp__link_address address = {
        .fabric = device->base.info.name, .node = node, .port = port};
    *found = NULL;
    const rp_status status = dial(device, &address, found);
    if (*found != NULL) {
        (*found)->dialled_by_port = true;
        remember_port(*found, node, port);
    }
    return status;
}
