#include <sys/epoll.h>

#include "soft/peer.h"

#define REST_NS (50 * RP__NS_PER_MS)

static void resume(struct rp__timer *timer)
{
    struct soft_acceptor *acceptor = RP__CONTAINER(timer, struct soft_acceptor, rest);
    rp__loop_rewatch(acceptor->device->base.loop, &acceptor->watch, EPOLLIN);
}

static void accept_peer(struct rp__watch *watch, uint32_t events)
{
    (void)events;
    struct soft_acceptor *acceptor = RP__CONTAINER(watch, struct soft_acceptor, watch);
    struct soft_device *device = acceptor->device;
    struct rp__link_socket *socket = NULL;
    rp_status status = device->link->accept(acceptor->socket, &socket);
    if (status == RP_OK && device->base.lost)
        device->link->close(socket);
    else if (status == RP_OK)
        status = rp__soft_peer_adopt(device, socket);
    const bool was_failing = acceptor->failing;
    acceptor->failing = status != RP_OK && status != RP_ERR_AGAIN;
    if (!acceptor->failing)
        return;
    if (!was_failing)
        RP_LOG(RP_LOG_ERROR, "%s", rp_last_error());
    /* The socket stays readable while descriptors are short, which would spin this thread. */
    rp__loop_rewatch(device->base.loop, watch, 0);
    rp__timer_start(device->base.loop, &acceptor->rest, REST_NS);
}

rp_status rp__soft_acceptor_open(struct soft_device *device, struct rp__link_address *address,
                                 struct soft_acceptor *acceptor)
{
    struct rp__link_socket *socket = NULL;
    rp_status status = device->link->listen(address, &socket);
    if (status != RP_OK)
        return status;
    *acceptor = (struct soft_acceptor){
        .device = device,
        .watch = {.fd = socket->fd, .ready = accept_peer},
        .rest.fire = resume,
    };
    status = rp__loop_watch(device->base.loop, &acceptor->watch, EPOLLIN);
    if (status == RP_OK)
        acceptor->socket = socket;
    else
        device->link->close(socket);
    return status;
}

void rp__soft_acceptor_close(struct soft_acceptor *acceptor)
{
    if (acceptor->socket == NULL)
        return;
    rp__timer_stop(&acceptor->rest);
    rp__loop_unwatch(acceptor->device->base.loop, &acceptor->watch);
    acceptor->device->link->close(acceptor->socket);
    acceptor->socket = NULL;
}
