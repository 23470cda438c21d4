#include "msg/acceptor.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/text.h"
#include "mem/defaults.h"

#define DEFAULT_BACKLOG 128

static rp_status listen_at(rp_acceptor *acceptor, uint32_t index, const char *address)
{
    rp_hub *hub = acceptor->hub;
    struct rp__path *path = &acceptor->paths.list[index];
    const struct rp__hub_context *context = hub->contexts[path->device];
    if (context == NULL)
        return rp_fail(RP_ERR_DEVICE_LOST, "cannot listen at %s: %s is lost for now", address,
                       hub->devices.names[path->device]);
    rp_listener *listener = NULL;
    RP__TRY(rp_listen(context->device, address, NULL, &listener));
    const rp_status status = rp__hub_watch(hub, rp_listener_fd(listener), RP__WAKE_LISTENER);
    if (status != RP_OK) {
        rp_listener_destroy(listener);
        return status;
    }
    acceptor->listeners[index] = listener;
    return RP_OK;
}

static void unlisten(rp_acceptor *acceptor, uint32_t index)
{
    if (acceptor->listeners[index] == NULL)
        return;
    rp__hub_unwatch(acceptor->hub, rp_listener_fd(acceptor->listeners[index]));
    rp_listener_destroy(acceptor->listeners[index]);
    acceptor->listeners[index] = NULL;
}

/* For port 0, every device gets the first one's port if it can, so that one address names all. */
static rp_status bind_path(rp_acceptor *acceptor, uint32_t index)
{
    struct rp__path *path = &acceptor->paths.list[index];
    char address[RP_ADDRESS_MAX];
    rp_status status = RP_ERR_ADDRESS_IN_USE;
    if (index > 0 && rp__port_of(path->address) == 0) {
        rp__with_port(path->address, rp__port_of(acceptor->paths.list[0].address), address);
        status = listen_at(acceptor, index, address);
    }
    if (status != RP_OK)
        RP__TRY(listen_at(acceptor, index, path->address));
    rp__with_port(path->address, rp_listener_port(acceptor->listeners[index]), address);
    memcpy(path->address, address, sizeof(address));
    return RP_OK;
}

static void describe_addresses(rp_acceptor *acceptor)
{
    struct rp__writer list = rp__writer_on(acceptor->address, sizeof(acceptor->address));
    for (uint32_t i = 0; i < acceptor->paths.count; i++) {
        const char *address = rp_listener_address(acceptor->listeners[i]);
        uint32_t first = 0;
        while (strcmp(rp_listener_address(acceptor->listeners[first]), address) != 0)
            first++;
        if (first == i)
            rp__write(&list, "%s%s", list.length > 0 ? "," : "", address);
    }
}

static rp_acceptor *acceptor_create(rp_hub *hub)
{
    rp_acceptor *acceptor = calloc(1, sizeof(*acceptor));
    if (acceptor == NULL)
        return NULL;
    acceptor->hub = hub;
    acceptor->flag.fd = -1;
    rp__list_init(&acceptor->queue);
    rp__list_append(&hub->acceptors, &acceptor->hub_node);
    return acceptor;
}

static void acceptor_destroy(rp_acceptor *acceptor)
{
    for (uint32_t i = 0; i < acceptor->paths.count; i++)
        unlisten(acceptor, i);
    rp__list_remove(&acceptor->hub_node);
    free(acceptor);
}

static rp_status listen_on_all(rp_hub *hub, const struct rp__paths *paths, rp_acceptor **created)
{
    rp_acceptor *acceptor = acceptor_create(hub);
    if (acceptor == NULL) {
        rp_fail(RP_ERR_NO_MEMORY, "cannot listen: memory ran out");
        return RP_ERR_NO_MEMORY;
    }
    acceptor->paths = *paths;
    for (uint32_t i = 0; i < paths->count; i++) {
        const rp_status status = bind_path(acceptor, i);
        if (status != RP_OK) {
            acceptor_destroy(acceptor);
            return status;
        }
    }
    describe_addresses(acceptor);
    *created = acceptor;
    return RP_OK;
}

rp_status rp__acceptor_listen(rp_hub *hub, const char *paths, uint32_t backlog, bool is_stream,
                              rp_acceptor **acceptor)
{
    RP__REQUIRE(hub);
    RP__REQUIRE(paths);
    RP__REQUIRE(acceptor);
    struct rp__paths parsed;
    RP__TRY(rp__paths_parse(paths, &hub->devices, true, rp__resolve_once, &parsed));
    RP__TRY(rp__hub_check_process(hub));
    struct rp__call call = rp__call_enter(hub, 0);
    const rp_status status = listen_on_all(hub, &parsed, acceptor);
    if (status == RP_OK) {
        (*acceptor)->is_stream = is_stream;
        (*acceptor)->backlog = RP__OR_DEFAULT(backlog, DEFAULT_BACKLOG);
    }
    rp__call_leave(&call);
    return status;
}

/* Listens at the address that the peer now sees, on whichever devices have it. */
static void listen_beside(rp_acceptor *acceptor, const rp_channel *channel)
{
    const uint32_t devices = channel->hub->devices.count;
    struct rp__paths *paths = &acceptor->paths;
    char address[RP_ADDRESS_MAX];
    rp__with_port(channel->local_address, rp__port_of(paths->list[0].address), address);
    if (paths->count > 0 && strcmp(address, paths->list[0].address) == 0)
        return;
    while (paths->count > 0)
        unlisten(acceptor, --paths->count);
    for (uint32_t i = 0; i < devices; i++) {
        struct rp__path *path = &paths->list[paths->count];
        path->device = (channel->device + i) % devices;
        rp__with_port(channel->local_address, 0, path->address);
        if (bind_path(acceptor, paths->count) == RP_OK)
            paths->count++;
    }
}

uint16_t rp__acceptor_open_for(rp_channel *channel)
{
    if (!channel->conn->dialled)
        return rp__port_of(channel->local_address);
    if (channel->acceptor == NULL) {
        channel->acceptor = acceptor_create(channel->hub);
        if (channel->acceptor == NULL)
            return 0;
        channel->acceptor->closed = true;
        channel->acceptor->users = 1;
    }
    listen_beside(channel->acceptor, channel);
    return rp__port_of(channel->acceptor->paths.list[0].address);
}

static void announce(rp_acceptor *acceptor)
{
    rp__wake(acceptor->hub, &acceptor->waiters);
    if (acceptor->flag.fd >= 0)
        rp__flag_set(&acceptor->flag, !rp__list_empty(&acceptor->queue));
}

void rp__acceptor_enqueue(rp_channel *channel)
{
    rp__list_append(&channel->acceptor->queue, &channel->backlog_node);
    announce(channel->acceptor);
}

static void leave_backlog(rp_channel *channel, enum rp__holder holder)
{
    rp__list_remove(&channel->backlog_node);
    channel->acceptor->unaccepted--;
    channel->holder = holder;
    announce(channel->acceptor);
}

void rp__acceptor_forget(rp_channel *channel)
{
    rp_acceptor *acceptor = channel->acceptor;
    if (acceptor == NULL)
        return;
    if (channel->holder == RP__HELD_BY_ACCEPTOR)
        leave_backlog(channel, RP__HELD_BY_HUB);
    channel->acceptor = NULL;
    if (--acceptor->users == 0 && acceptor->closed)
        acceptor_destroy(acceptor);
}

rp_status rp__acceptor_take(rp_acceptor *acceptor, bool is_stream, rp_channel **channel,
                            int timeout_ms)
{
    RP__REQUIRE(acceptor);
    RP__TRY(rp__check_timeout(timeout_ms));
    if (acceptor->is_stream != is_stream)
        return rp_fail(RP_ERR_INVALID, "cannot accept: use rp_%s_accept() on this acceptor",
                       acceptor->is_stream ? "stream" : "channel");
    RP__TRY(rp__hub_check_process(acceptor->hub));
    struct rp__call call = rp__call_enter(acceptor->hub, timeout_ms);
    while (rp__list_empty(&acceptor->queue) && rp__call_sleep(&call, &acceptor->waiters))
        continue;
    const bool taken = !rp__list_empty(&acceptor->queue);
    if (taken) {
        *channel = RP__CONTAINER(acceptor->queue.next, rp_channel, backlog_node);
        leave_backlog(*channel, RP__HELD_BY_CALLER);
    }
    rp__call_leave(&call);
    return taken ? RP_OK : rp__fail_waiting(timeout_ms, "no peer has connected");
}

void rp__acceptors_leave_device(rp_hub *hub, uint32_t device)
{
    RP__LIST_EACH (node, &hub->acceptors) {
        rp_acceptor *acceptor = RP__CONTAINER(node, rp_acceptor, hub_node);
        for (uint32_t i = 0; i < acceptor->paths.count; i++) {
            if (acceptor->paths.list[i].device == device)
                unlisten(acceptor, i);
        }
    }
}

uint64_t rp__acceptors_relisten(rp_hub *hub, uint64_t now_ns)
{
    uint64_t due_ns = RP__NEVER;
    RP__LIST_EACH (node, &hub->acceptors) {
        rp_acceptor *acceptor = RP__CONTAINER(node, rp_acceptor, hub_node);
        bool deaf = false;
        for (uint32_t i = 0; i < acceptor->paths.count; i++) {
            const struct rp__path *path = &acceptor->paths.list[i];
            if (acceptor->listeners[i] == NULL && hub->contexts[path->device] != NULL)
                deaf |= listen_at(acceptor, i, path->address) != RP_OK;
        }
        acceptor->deaf_since_ns = deaf ? RP__OR_DEFAULT(acceptor->deaf_since_ns, now_ns) : 0;
        if (deaf)
            due_ns = RP__MIN(due_ns, rp__retry_time(now_ns, acceptor->deaf_since_ns));
    }
    return due_ns;
}

rp_status rp_channel_listen(rp_hub *hub, const char *paths, uint32_t backlog,
                            rp_acceptor **acceptor)
{
    return RP__TRACED(rp__acceptor_listen(hub, paths, backlog, false, acceptor));
}

rp_status rp_channel_accept(rp_acceptor *acceptor, rp_channel **channel, int timeout_ms)
{
    RP__REQUIRE(channel);
    return RP__TRACED(rp__acceptor_take(acceptor, false, channel, timeout_ms));
}

const char *rp_acceptor_address(const rp_acceptor *acceptor)
{
    return acceptor != NULL ? acceptor->address : "";
}

int rp_acceptor_fd(rp_acceptor *acceptor)
{
    RP__REQUIRE(acceptor);
    RP__TRY(rp__hub_check_process(acceptor->hub));
    struct rp__call call = rp__call_enter(acceptor->hub, 0);
    rp_status status = RP_OK;
    if (acceptor->flag.fd < 0)
        status = rp__flag_open(&acceptor->flag);
    announce(acceptor);
    const int fd = acceptor->flag.fd;
    rp__call_leave(&call);
    return status == RP_OK ? fd : status;
}

static rp_status close_acceptor(rp_acceptor *acceptor)
{
    if (acceptor == NULL)
        return RP_OK;
    RP__TRY(rp__hub_check_process(acceptor->hub));
    struct rp__call call = rp__call_enter(acceptor->hub, 0);
    RP__LIST_EACH (node, &acceptor->hub->channels) {
        rp_channel *channel = RP__CONTAINER(node, rp_channel, hub_node);
        if (channel->acceptor != acceptor || channel->holder != RP__HELD_BY_ACCEPTOR)
            continue;
        leave_backlog(channel, RP__HELD_BY_HUB);
        rp__channel_abandon(channel);
    }
    rp__flag_close(&acceptor->flag);
    acceptor->closed = true;
    if (acceptor->users == 0)
        acceptor_destroy(acceptor);
    rp__call_leave(&call);
    return RP_OK;
}

rp_status rp_acceptor_close(rp_acceptor *acceptor)
{
    return RP__TRACED(close_acceptor(acceptor));
}
