/* Listeners. Owns each one's queue of connection requests, under the device's mutex. */
#include "base/api.h"
#include "core/device.h"
#include "core/qp.h"

#define DEFAULT_BACKLOG 1024

static rp_status start_listener(struct rp__object *object)
{
    rp_listener *listener = RP__HANDLE(object, rp_listener);
    rp__list_init(&listener->core.requests);
    RP__TRY(rp__flag_open(&listener->core.ready));
    rp__cond_open(&listener->core.changed);
    const rp_status status = RP__OP(object->device, listen, listener, listener->core.asked);
    if (status != RP_OK) {
        rp__cond_close(&listener->core.changed);
        rp__flag_close(&listener->core.ready);
        return status;
    }
    if (object->device->lost)
        rp__listener_device_lost(listener);
    RP_LOG(RP_LOG_CM, "listening at %s on %s", listener->address,
           listener->object.device->info.name);
    return RP_OK;
}

static rp_status create_listener(rp_device *device, const char *address, const rp_listen_attr *attr,
                                 rp_listener **listener)
{
    RP__REQUIRE(device);
    RP__REQUIRE(address);
    RP__REQUIRE(listener);
    rp_listen_attr wanted;
    RP__TRY(RP__READ_ATTR(rp_listen_attr, &wanted, attr, 0));
    if (wanted.reserved != 0)
        return rp_fail(RP_ERR_INVALID, "rp_listen_attr.reserved must be zero");
    struct rp__address local;
    RP__TRY(rp__device_resolve(device, address, true, &local));
    const rp_listener model = {
        .object = {.device = device, .kind = RP__KIND_LISTENER},
        .backlog = wanted.backlog != 0 ? wanted.backlog : DEFAULT_BACKLOG,
        .core.asked = &local,
    };
    struct rp__object *made = NULL;
    RP__TRY(rp__object_create(&model.object, start_listener, &made));
    *listener = RP__HANDLE(made, rp_listener);
    return RP_OK;
}

rp_status rp_listen(rp_device *device, const char *address, const rp_listen_attr *attr,
                    rp_listener **listener)
{
    return RP__CONTROL(create_listener(device, address, attr, listener));
}

static rp_request *take_request(rp_listener *listener)
{
    if (listener->core.request_count == 0)
        return NULL;
    rp_request *request = RP__CONTAINER(listener->core.requests.next, rp_request, core.node);
    rp__list_remove(&request->core.node);
    rp__flag_set(&listener->core.ready, --listener->core.request_count != 0);
    RP_LOG(RP_LOG_CM, "connection request from %s at %s", request->conn.peer_address,
           listener->address);
    return request;
}

static rp_status destroy_listener(struct rp__object *object)
{
    rp_listener *listener = RP__HANDLE(object, rp_listener);
    RP__VOID_OP_IF_ANY(object->device, unlisten, listener);
    for (rp_request *request; (request = take_request(listener)) != NULL;)
        rp__request_reject(request, (struct rp__private_data){0});
    RP_LOG(RP_LOG_CM, "no longer listening at %s on %s", listener->address,
           object->device->info.name);
    rp__cond_close(&listener->core.changed);
    rp__flag_close(&listener->core.ready);
    return RP_OK;
}

rp_status rp_listener_destroy(rp_listener *listener)
{
    return RP__CONTROL(listener == NULL ? RP_OK
                                        : rp__object_destroy(&listener->object, destroy_listener));
}

void rp__listener_device_lost(rp_listener *listener)
{
    rp__flag_set(&listener->core.ready, true);
    rp__cond_broadcast(&listener->core.changed);
}

const char *rp_listener_address(const rp_listener *listener)
{
    return listener != NULL ? listener->address : "";
}

uint16_t rp_listener_port(const rp_listener *listener)
{
    return listener != NULL ? listener->port : 0;
}

int rp_listener_fd(const rp_listener *listener)
{
    RP__REQUIRE(listener);
    return listener->core.ready.fd;
}

rp_request *rp__request_arrived(rp_listener *listener, struct rp__private_data data)
{
    rp_device *device = listener->object.device;
    rp__count(&device->counters.cm_received[RP__CM_REQUEST], 1);
    const bool has_room = listener->core.request_count < listener->backlog;
    rp_status status = RP_OK;
    const rp_request model = {.object = {.device = device, .kind = RP__KIND_REQUEST},
                              .conn.state = RP_CONN_CONNECTING};
    struct rp__object *object = has_room ? rp__object_new(&model.object, &status) : NULL;
    if (object == NULL) {
        rp__count(&device->counters.cm_sent[RP__CM_REJECT], 1);
        RP_LOG(RP_LOG_WARN, "rejected a request at %s: %s", listener->address,
               has_room ? rp_last_error()
                        : "the backlog is full; take requests sooner, or raise it");
        return NULL;
    }
    rp_request *request = RP__HANDLE(object, rp_request);
    rp__list_append(&device->objects[RP__KIND_REQUEST], &object->node);
    rp__private_data_store(&request->conn, data);
    rp__list_append(&listener->core.requests, &request->core.node);
    listener->core.request_count++;
    rp__flag_set(&listener->core.ready, true);
    rp__cond_signal(&listener->core.changed);
    return request;
}

static bool has_news(const void *subject)
{
    const rp_listener *listener = subject;
    return listener->core.request_count != 0 || listener->object.device->lost;
}

static rp_status wait_for_request(rp_listener *listener, rp_request **request, int timeout_ms)
{
    RP__REQUIRE(listener);
    RP__REQUIRE(request);
    RP__TRY(rp__check_timeout(timeout_ms));
    const uint64_t deadline = rp__deadline(timeout_ms);
    rp_device *device = listener->object.device;
    RP__TRY(rp__device_enter(device));
    if (timeout_ms != 0)
        rp__loop_spin_until(device->loop, has_news, listener);
    rp_status slept = RP_OK;
    while (!has_news(listener) && slept == RP_OK)
        slept = rp__sleep_on_cond(&listener->core.changed, &device->mutex, deadline, NULL, NULL);

    rp_status status = rp__device_check_alive(device);
    if (status == RP_OK && listener->core.request_count == 0)
        status = slept == RP_ERR_TIMEOUT
                     ? rp__fail_waiting(timeout_ms, "no connection request is waiting")
                     : slept;
    if (status == RP_OK)
        *request = take_request(listener);
    return rp__device_leave(device, status);
}

rp_status rp_listener_wait(rp_listener *listener, rp_request **request, int timeout_ms)
{
    return RP__CONTROL(wait_for_request(listener, request, timeout_ms));
}

static rp_status query_request(const rp_request *request, rp_conn_info *info)
{
    RP__REQUIRE(request);
    RP__REQUIRE(info);
    rp_device *device = request->object.device;
    RP__TRY(rp__device_enter_any(device));
    return rp__device_leave(device, RP__WRITE_INFO(rp_conn_info, info, &request->conn));
}

rp_status rp_request_query(const rp_request *request, rp_conn_info *info)
{
    return RP__CONTROL(query_request(request, info));
}

void rp__request_reject(rp_request *request, struct rp__private_data data)
{
    rp_device *device = request->object.device;
    const struct rp__saved_error before = rp__save_error();
    RP_LOG(RP_LOG_CM, "rejected the request from %s", request->conn.peer_address);
    rp__count(&device->counters.cm_sent[RP__CM_REJECT], 1);
    RP__VOID_OP_IF_ANY(device, reject, request, data);
    rp__object_free(&request->object);
    rp_fail(RP_OK, "%s", before.text);
}

static rp_status reject_request(rp_request *request, struct rp__private_data data)
{
    if (request == NULL)
        return RP_OK;
    rp_device *device = request->object.device;
    RP__TRY(rp__device_enter_any(device));
    const rp_status status = rp__private_data_check(data, RP_REJECT_DATA_MAX, "reject");
    rp__request_reject(request, status == RP_OK ? data : (struct rp__private_data){0});
    rp__device_sync(device, rp__device_leave(device, RP_OK));
    return status;
}

rp_status rp_reject(rp_request *request, const void *private_data, uint32_t length)
{
    return RP__CONTROL(reject_request(request, (struct rp__private_data){private_data, length}));
}
