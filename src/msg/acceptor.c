#include "msg/acceptor.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>

#include "base/text.h"
#include "mem/defaults.h"

#define DEFAULT_BACKLOG 128
#define REQUESTS_MIN 1024
/* How long a control call waits for the addresses that were given up to be free again. */
#define UNBIND_TIMEOUT_MS 2000

/* One path of an acceptor. Its job frees it. */
struct rp__hub_listener {
    struct rp__job job;
    rp_hub *hub;
    rp_acceptor *acceptor; /* null once that is gone */
    uint32_t index;        /* of the path */
    uint32_t device;
    bool binding;          /* a call is making the first attempt, so the job keeps away */
    bool was_bound;        /* only then is it tried again after a failure */
    rp_listener *listener; /* null while the device is away */
    struct rp__hub_context *context;
    struct rp__watch watch;
    uint64_t failing_since_ns;
};

/* A connection request that is being decided. */
struct attempt {
    struct rp__hub_listener *listener;
    rp_request *request; /* null once it has been answered */
    rp_conn_info info;
    struct rp__hello hello;
};

void rp__acceptor_announce(rp_acceptor *acceptor)
{
    rp_hub *hub = acceptor->hub;
    const bool has_channel = !rp__list_empty(&acceptor->queue);
    rp__wake(hub, &acceptor->waiters);
    rp__ready_report(hub, &hub->ready, &acceptor->ready, has_channel ? RP_READY_IN : 0);
    if (acceptor->flag.fd >= 0)
        rp__flag_set(&acceptor->flag, has_channel);
}

void rp__acceptor_enqueue(rp_channel *channel)
{
    channel->in_backlog = true;
    rp__list_remove(&channel->acceptor_node);
    rp__list_append(&channel->acceptor->queue, &channel->acceptor_node);
    rp__acceptor_announce(channel->acceptor);
}

static void leave_backlog(rp_channel *channel, enum rp__holder holder)
{
    channel->in_backlog = false;
    rp__list_remove(&channel->acceptor_node);
    channel->acceptor->unaccepted--;
    rp__channel_set_holder(channel, holder);
    rp__acceptor_announce(channel->acceptor);
}

/* Releases the lock, and the channel may drop the connection or be destroyed meanwhile. */
static enum rp__refusal accept_into(struct attempt *attempt, rp_channel *channel)
{
    struct rp__hub_context *context = attempt->listener->context;
    rp_status status = rp__channel_attach(channel, context);
    struct rp__connection *conn = channel->conn;
    if (status == RP_OK) {
        channel->route.device = context->index;
        memcpy(channel->route.local_address, attempt->info.local_address, RP_ADDRESS_MAX);
        memcpy(channel->route.peer_address, attempt->info.peer_address, RP_ADDRESS_MAX);
        if (!rp__channel_adopt_hello(channel, &attempt->hello))
            return RP__REFUSAL_UNKNOWN;
        status = rp__connection_open(conn);
        channel = conn->channel;
    }
    if (channel == NULL)
        return RP__REFUSAL_STALE;
    if (status != RP_OK) {
        RP_LOG(RP_LOG_WARN, "cannot admit %s: %s", attempt->info.peer_address, rp_last_error());
        if (channel->state == RP_CHANNEL_CONNECTING)
            rp__channel_destroy(channel);
        else
            rp__channel_lose_path(channel, rp_last_error());
        return RP__REFUSAL_NO_RESOURCES;
    }
    uint8_t reply[RP_CONNECT_DATA_MAX];
    rp__channel_write_hello(channel, RP__HELLO_ACCEPT, attempt->hello.epoch, reply);
    const rp_conn_attr attr = {.size = sizeof(attr),
                               .flags = RP_CONN_NONBLOCK,
                               .private_data = reply,
                               .private_data_length = sizeof(reply)};
    rp_qp_info qp = {.size = sizeof(qp)};
    rp__hub_release(context->hub);
    status = rp_accept(attempt->request, conn->qp, &attr);
    if (status == RP_OK)
        rp_qp_query(conn->qp, &qp);
    rp__hub_acquire(context->hub);
    attempt->request = NULL;
    conn->port = qp.port;
    if (status != RP_OK && conn->channel != NULL)
        rp__channel_lose_path(conn->channel, rp_last_error());
    return RP__REFUSAL_NONE;
}

static enum rp__refusal admit_new(struct attempt *attempt)
{
    rp_acceptor *acceptor = attempt->listener->acceptor;
    const struct rp__hello *hello = &attempt->hello;
    if (acceptor->closed)
        return RP__REFUSAL_CLOSED;
    if (hello->is_stream != acceptor->is_stream)
        return RP__REFUSAL_WRONG_KIND;
    /* An earlier attempt that the opener gave up on is replaced; any other channel is not. */
    rp_channel *channel = rp__channel_find(acceptor->hub, hello->id, false);
    if (channel != NULL) {
        if (channel->state != RP_CHANNEL_CONNECTING || channel->holder != RP__HELD_BY_ACCEPTOR ||
            memcmp(channel->secret, hello->proof, RP__SECRET_SIZE) != 0)
            return RP__REFUSAL_STALE;
        rp__channel_destroy(channel);
    }
    if (acceptor->unaccepted >= acceptor->backlog)
        return RP__REFUSAL_FULL;
    if (rp__channel_create(acceptor->hub, acceptor->is_stream, &channel) != RP_OK)
        return RP__REFUSAL_NO_RESOURCES;
    channel->id = hello->id;
    if (rp__channel_join(channel) != RP_OK) {
        rp__channel_destroy(channel);
        return RP__REFUSAL_FULL;
    }
    memcpy(channel->secret, hello->proof, RP__SECRET_SIZE);
    channel->route.accept_epoch = hello->epoch;
    channel->acceptor = acceptor;
    rp__channel_set_holder(channel, RP__HELD_BY_ACCEPTOR);
    rp__list_append(&acceptor->connecting, &channel->acceptor_node);
    acceptor->users++;
    acceptor->unaccepted++;
    rp__channel_seek_path(channel);
    return accept_into(attempt, channel);
}

static enum rp__refusal admit_returning(struct attempt *attempt)
{
    const struct rp__hello *hello = &attempt->hello;
    rp_channel *channel = rp__channel_find(attempt->listener->hub, hello->id, !hello->is_opener);
    if (channel == NULL || channel->acceptor == NULL || channel->state == RP_CHANNEL_FAILED ||
        !rp__hello_proves(attempt->info.private_data, channel->secret))
        return RP__REFUSAL_UNKNOWN;
    if ((int32_t)(hello->epoch - channel->route.accept_epoch) <= 0)
        return RP__REFUSAL_STALE;
    channel->route.accept_epoch = hello->epoch;
    /* After a hand-over the roles have changed for good. */
    channel->route.paths.count = 0;
    if (channel->conn != NULL)
        rp__channel_lose_path(channel, "the peer has moved to another");
    return accept_into(attempt, channel);
}

static enum rp__refusal admit(struct attempt *attempt)
{
    const struct rp__hello *hello = &attempt->hello;
    if (!rp__hello_decode(attempt->info.private_data, &attempt->hello))
        return RP__REFUSAL_VERSION;
    if (attempt->listener->acceptor == NULL)
        return RP__REFUSAL_CLOSED;
    if (attempt->listener->context->retired)
        return RP__REFUSAL_NO_RESOURCES;
    if (hello->kind == RP__HELLO_OPEN && hello->is_opener)
        return admit_new(attempt);
    return hello->kind == RP__HELLO_RESUME ? admit_returning(attempt) : RP__REFUSAL_VERSION;
}

/* Releases the lock. False if no request was waiting. */
static bool answer_request(struct rp__hub_listener *listener)
{
    struct attempt attempt = {.listener = listener, .info.size = sizeof(attempt.info)};
    rp__hub_release(listener->hub);
    if (rp_listener_wait(listener->listener, &attempt.request, 0) == RP_OK)
        rp_request_query(attempt.request, &attempt.info);
    rp__hub_acquire(listener->hub);
    if (attempt.request == NULL)
        return false;
    const enum rp__refusal refusal = admit(&attempt);
    if (attempt.request == NULL)
        return true;
    uint8_t reply[RP_CONNECT_DATA_MAX];
    rp__hello_encode((struct rp__hello){.kind = RP__HELLO_REFUSE, .refusal = (uint8_t)refusal},
                     NULL, reply);
    rp__hub_release(listener->hub);
    RP_LOG(RP_LOG_CM, "refused %s: %s", attempt.info.peer_address, rp__refusal_text(refusal));
    rp_reject(attempt.request, reply, sizeof(reply));
    rp__hub_acquire(listener->hub);
    return true;
}

static struct rp__worker *worker_of(const struct rp__hub_listener *listener)
{
    return &listener->hub->devices[listener->device].worker;
}

static void submit(struct rp__hub_listener *listener)
{
    if (!listener->binding && !rp__list_linked(&listener->job.node))
        rp__worker_submit(worker_of(listener), &listener->job);
}

static void on_request(struct rp__watch *watch, uint32_t events)
{
    (void)events;
    submit(RP__CONTAINER(watch, struct rp__hub_listener, watch));
}

/* Releases the lock. */
static void unbind(struct rp__hub_listener *listener)
{
    rp__loop_unwatch(listener->hub->loop, &listener->watch);
    rp__hub_release(listener->hub);
    rp_listener_destroy(listener->listener);
    rp__hub_acquire(listener->hub);
    listener->listener = NULL;
    rp__context_put(listener->context);
}

/* Releases the lock, and the acceptor may go meanwhile. */
static rp_status bind_at(struct rp__hub_listener *listener, uint16_t port)
{
    rp_hub *hub = listener->hub;
    char address[RP_ADDRESS_MAX];
    rp__with_port(listener->acceptor->paths.list[listener->index].address, port, address);
    listener->context = hub->contexts[listener->device];
    if (listener->context == NULL)
        return rp_fail(RP_ERR_DEVICE_LOST, "cannot listen at %s: %s is lost for now", address,
                       hub->names.devices[listener->device]);
    /* When a port fails, every channel may come back at once. */
    const rp_listen_attr attr = {.size = sizeof(attr),
                                 .backlog = RP__MAX(hub->attr.max_channels, REQUESTS_MIN)};
    listener->context->users++;
    rp__hub_release(hub);
    rp_status status = rp_listen(listener->context->device, address, &attr, &listener->listener);
    rp__hub_acquire(hub);
    if (status != RP_OK) {
        rp__context_put(listener->context);
        return status;
    }
    /* The descriptor stays readable until the job has taken every request. */
    listener->watch = (struct rp__watch){rp_listener_fd(listener->listener), on_request};
    status = rp__loop_watch(hub->loop, &listener->watch, EPOLLIN | EPOLLET);
    if (status != RP_OK) {
        unbind(listener);
    } else if (listener->acceptor != NULL) {
        rp__with_port(address, rp_listener_port(listener->listener),
                      listener->acceptor->paths.list[listener->index].address);
        listener->was_bound = true;
    }
    return status;
}

static void run_listener(struct rp__job *job);

static struct rp__hub_listener *add_listener(rp_acceptor *acceptor, struct rp__path path)
{
    struct rp__hub_listener *listener = malloc(sizeof(*listener));
    if (listener == NULL)
        return NULL;
    *listener = (struct rp__hub_listener){.job.run = run_listener,
                                          .hub = acceptor->hub,
                                          .acceptor = acceptor,
                                          .index = acceptor->paths.count++,
                                          .device = path.device};
    acceptor->paths.list[listener->index] = path;
    acceptor->listeners[listener->index] = listener;
    return listener;
}

static void send_port(rp_channel *channel, uint16_t port)
{
    channel->handover.own_port = port;
    if (channel->conn != NULL)
        rp__queue_control(channel, RP__FRAME_PORT);
}

/* The first listener for a hand-over has been tried. The other devices follow if they can. */
static void finish_handover(rp_acceptor *acceptor)
{
    rp_channel *channel = acceptor->handover;
    const uint32_t devices = acceptor->hub->names.count;
    struct rp__path path = acceptor->paths.list[0];
    for (uint32_t i = 1; i < devices && acceptor->listeners[0]->was_bound; i++) {
        path.device = (path.device + 1) % devices;
        if (add_listener(acceptor, path) != NULL)
            submit(acceptor->listeners[acceptor->paths.count - 1]);
    }
    acceptor->handover = NULL;
    send_port(channel, rp__port_of(path.address));
    rp__channel_advance(channel);
}

static void bind_again(struct rp__hub_listener *listener)
{
    const rp_status status =
        bind_at(listener, rp__port_of(listener->acceptor->paths.list[listener->index].address));
    if (listener->acceptor != NULL && listener->acceptor->handover != NULL)
        finish_handover(listener->acceptor);
    if (status == RP_OK) {
        listener->failing_since_ns = 0;
        submit(listener);
    } else if (listener->was_bound && listener->hub->contexts[listener->device] != NULL) {
        listener->failing_since_ns = RP__OR_DEFAULT(listener->failing_since_ns, rp__now_ns());
        rp__worker_submit_later(worker_of(listener), &listener->job,
                                rp__retry_time(listener->failing_since_ns));
    }
}

static void run_listener(struct rp__job *job)
{
    struct rp__hub_listener *listener = RP__CONTAINER(job, struct rp__hub_listener, job);
    if (listener->listener != NULL && (listener->acceptor == NULL || listener->context->retired))
        unbind(listener);
    if (listener->acceptor == NULL) {
        rp__list_remove(&job->node);
        free(listener);
    } else if (listener->listener == NULL) {
        bind_again(listener);
    } else if (answer_request(listener)) {
        submit(listener); /* behind the other jobs, so that a flood of requests starves none */
    }
}

void rp__acceptors_follow_device(rp_hub *hub, uint32_t device)
{
    RP__LIST_EACH (node, &hub->acceptors) {
        const rp_acceptor *acceptor = RP__CONTAINER(node, rp_acceptor, hub_node);
        for (uint32_t i = 0; i < acceptor->paths.count; i++) {
            if (acceptor->listeners[i]->device == device)
                submit(acceptor->listeners[i]);
        }
    }
}

static rp_acceptor *acceptor_create(rp_hub *hub)
{
    rp_acceptor *acceptor = calloc(1, sizeof(*acceptor));
    if (acceptor == NULL)
        return NULL;
    acceptor->hub = hub;
    acceptor->closed = true;
    acceptor->flag.fd = -1;
    rp__list_init(&acceptor->connecting);
    rp__list_init(&acceptor->queue);
    rp__list_append(&hub->acceptors, &acceptor->hub_node);
    return acceptor;
}

static void acceptor_destroy(rp_acceptor *acceptor)
{
    for (uint32_t i = 0; i < acceptor->paths.count; i++) {
        acceptor->listeners[i]->acceptor = NULL;
        rp__worker_submit_urgent(worker_of(acceptor->listeners[i]), &acceptor->listeners[i]->job);
    }
    rp__list_remove(&acceptor->hub_node);
    free(acceptor);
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

/* It listens at the address that the peer now sees. */
void rp__acceptor_open_for(rp_channel *channel)
{
    const char *local = channel->route.local_address;
    if (!channel->conn->dialled) {
        send_port(channel, rp__port_of(local));
        return;
    }
    struct rp__path path = {.device = channel->route.device};
    if (channel->acceptor != NULL) {
        const char *listening = channel->acceptor->paths.list[0].address;
        rp__with_port(local, rp__port_of(listening), path.address);
        if (rp__port_of(listening) != 0 && strcmp(path.address, listening) == 0) {
            send_port(channel, rp__port_of(listening));
            return;
        }
        rp__acceptor_forget(channel);
    }
    rp__with_port(local, 0, path.address);
    rp_acceptor *acceptor = acceptor_create(channel->hub);
    if (acceptor == NULL || add_listener(acceptor, path) == NULL) {
        if (acceptor != NULL)
            acceptor_destroy(acceptor);
        send_port(channel, 0);
        return;
    }
    acceptor->users = 1;
    acceptor->handover = channel;
    channel->acceptor = acceptor;
    submit(acceptor->listeners[0]);
}

/* For port 0, every device gets the first one's port if it can, so that one address names all. */
static rp_status bind_path(rp_acceptor *acceptor, struct rp__path path,
                           struct rp__writer *addresses)
{
    struct rp__hub_listener *listener = add_listener(acceptor, path);
    if (listener == NULL)
        return rp_fail(RP_ERR_NO_MEMORY, "cannot listen: memory ran out");
    const uint16_t port = rp__port_of(path.address);
    const uint16_t first_port = rp__port_of(acceptor->paths.list[0].address);
    listener->binding = true;
    rp_status status = bind_at(listener, port != 0 ? port : first_port);
    if (status != RP_OK && port == 0 && first_port != 0)
        status = bind_at(listener, 0);
    RP__TRY(status);
    const char *bound = rp_listener_address(listener->listener);
    uint32_t same = 0;
    while (strcmp(rp_listener_address(acceptor->listeners[same]->listener), bound) != 0)
        same++;
    if (same == listener->index)
        rp__write(addresses, "%s%s", addresses->length > 0 ? "," : "", bound);
    return RP_OK;
}

static rp_status listen_on_all(rp_hub *hub, const struct rp__paths *paths, rp_acceptor **created)
{
    rp_acceptor *acceptor = acceptor_create(hub);
    if (acceptor == NULL) {
        rp_fail(RP_ERR_NO_MEMORY, "cannot listen: memory ran out");
        return RP_ERR_NO_MEMORY;
    }
    struct rp__writer addresses = rp__writer_on(acceptor->address, sizeof(acceptor->address));
    for (uint32_t i = 0; i < paths->count; i++) {
        const rp_status status = bind_path(acceptor, paths->list[i], &addresses);
        if (status != RP_OK) {
            acceptor_destroy(acceptor);
            return status;
        }
    }
    for (uint32_t i = 0; i < paths->count; i++) {
        acceptor->listeners[i]->binding = false;
        submit(acceptor->listeners[i]);
    }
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
    RP__TRY(rp__paths_parse(paths, &hub->names, true, rp__resolve_once, &parsed));
    struct rp__call call;
    RP__TRY(rp__call_begin(&call, hub, UNBIND_TIMEOUT_MS));
    rp__workers_await_urgent(&call);
    const rp_status status = listen_on_all(hub, &parsed, acceptor);
    if (status == RP_OK) {
        (*acceptor)->closed = false;
        (*acceptor)->is_stream = is_stream;
        (*acceptor)->backlog = RP__OR_DEFAULT(backlog, DEFAULT_BACKLOG);
    } else {
        rp__workers_await_urgent(&call);
    }
    rp__call_end(&call);
    return status;
}

rp_status rp__acceptor_take(rp_acceptor *acceptor, bool is_stream, rp_channel **channel,
                            int timeout_ms)
{
    RP__REQUIRE(acceptor);
    if (acceptor->is_stream != is_stream)
        return rp_fail(RP_ERR_INVALID, "cannot accept: use rp_%s_accept() on this acceptor",
                       acceptor->is_stream ? "stream" : "channel");
    struct rp__call call;
    RP__TRY(rp__call_begin(&call, acceptor->hub, timeout_ms));
    rp_status status = RP_OK;
    while (status == RP_OK && rp__list_empty(&acceptor->queue))
        status = rp__call_sleep(&call, &acceptor->waiters);
    if (status == RP_OK) {
        *channel = RP__CONTAINER(acceptor->queue.next, rp_channel, acceptor_node);
        leave_backlog(*channel, RP__HELD_BY_CALLER);
    }
    rp__call_end(&call);
    return rp__call_explain(&call, status, "no peer has connected");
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
    struct rp__call call;
    RP__TRY(rp__call_begin(&call, acceptor->hub, 0));
    const rp_status status = acceptor->flag.fd < 0 ? rp__flag_open(&acceptor->flag) : RP_OK;
    rp__acceptor_announce(acceptor);
    const int fd = acceptor->flag.fd;
    rp__call_end(&call);
    return status == RP_OK ? fd : status;
}

static rp_status close_acceptor(rp_acceptor *acceptor)
{
    struct rp__call call;
    RP__TRY(rp__call_begin(&call, acceptor->hub, UNBIND_TIMEOUT_MS));
    acceptor->closed = true;
    acceptor->users++;
    for (; acceptor->unaccepted > 0; rp__hub_yield(call.hub)) {
        const struct rp__list *list =
            rp__list_empty(&acceptor->queue) ? &acceptor->connecting : &acceptor->queue;
        rp_channel *channel = RP__CONTAINER(list->next, rp_channel, acceptor_node);
        leave_backlog(channel, RP__HELD_BY_HUB);
        rp__channel_abandon(channel);
    }
    rp__flag_close(&acceptor->flag);
    if (--acceptor->users == 0) {
        acceptor_destroy(acceptor);
        rp__workers_await_urgent(&call);
    }
    rp__call_end(&call);
    return RP_OK;
}

rp_status rp_acceptor_close(rp_acceptor *acceptor)
{
    return acceptor != NULL ? RP__TRACED(close_acceptor(acceptor)) : RP_OK;
}
