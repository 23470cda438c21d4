#include "link/listener.h"

#include <sys/epoll.h>

#include "base/api.h"

#define PAUSE_NS (50 * RP__NS_PER_MS)

static void resume(struct rp__timer *timer)
{
    struct rp__link_listener *listener = RP__CONTAINER(timer, struct rp__link_listener, pause);
    if (rp__loop_watch(listener->loop, &listener->watch, EPOLLIN) != RP_OK)
        rp__timer_start(listener->loop, timer, PAUSE_NS);
}

static rp_status accept_one(struct rp__link_listener *listener)
{
    struct rp__link_socket *socket = NULL;
    if (listener->check_room != NULL)
        RP__TRY(listener->check_room(listener));
    RP__TRY(listener->socket->link->accept(listener->socket, &socket));
    return listener->accepted(listener, socket);
}

static void on_ready(struct rp__watch *watch, uint32_t events)
{
    (void)events;
    struct rp__link_listener *listener = RP__CONTAINER(watch, struct rp__link_listener, watch);
    const rp_status status = accept_one(listener);
    const bool was_failing = listener->failing;
    listener->failing = status != RP_OK && status != RP_ERR_AGAIN;
    if (!listener->failing)
        return;
    if (!was_failing)
        RP_LOG(RP_LOG_ERROR, "%s", rp_last_error());
    /* The caller still waits, so the socket stays readable. Watching it for no events would not
     * do either: a SCIF listener then reports an error, which epoll always delivers. */
    rp__loop_unwatch(listener->loop, watch);
    rp__timer_start(listener->loop, &listener->pause, PAUSE_NS);
}

rp_status rp__link_listener_adopt(struct rp__link_listener *listener, struct rp__loop *loop,
                                  struct rp__link_socket *socket)
{
    listener->loop = loop;
    listener->watch = (struct rp__watch){.fd = socket->fd, .ready = on_ready};
    listener->pause = (struct rp__timer){.fire = resume};
    RP__TRY(rp__loop_watch(loop, &listener->watch, EPOLLIN));
    listener->socket = socket;
    return RP_OK;
}

rp_status rp__link_listener_open(struct rp__link_listener *listener, struct rp__loop *loop,
                                 const struct rp__link *link, struct rp__link_address *address)
{
    struct rp__link_socket *socket = NULL;
    RP__TRY(link->listen(address, &socket));
    const rp_status status = rp__link_listener_adopt(listener, loop, socket);
    if (status != RP_OK)
        link->close(socket);
    return status;
}

void rp__link_listener_close(struct rp__link_listener *listener)
{
    if (listener->socket == NULL)
        return;
    rp__timer_stop(&listener->pause);
    rp__loop_unwatch(listener->loop, &listener->watch);
    listener->socket->link->close(listener->socket);
    listener->socket = NULL;
}
