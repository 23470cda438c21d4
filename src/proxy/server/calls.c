#include "proxy/server/calls.h"

#include <stdio.h>
#include <string.h>

#include "proxy/server/forward.h"
#include "proxy/server/thread.h"

#define DEVICES_MAX 128
#define RELEASE_RETRY_NS (100 * RP__NS_PER_MS)
#define NO_OBJECT RP__PROXY_KIND_COUNT

static rp_status serve_list(struct rp__session *session, struct served_object *object,
                            const struct rp__proxy_call *call, struct rp__proxy_reply *reply)
{
    (void)object;
    rp_device_entry entries[DEVICES_MAX] = {0};
    const int count = rp_device_list(entries, DEVICES_MAX);
    for (int i = 0; i < RP__MIN(count, DEVICES_MAX); i++) {
        if (rp__server_config_serves(session->config, entries[i].name) &&
            reply->number++ == call->number)
            reply->entry = entries[i];
    }
    return count < 0 ? (rp_status)count : RP_OK;
}

static uint32_t at_most(uint32_t limit, uint64_t quota)
{
    return (uint32_t)RP__MIN(limit, quota);
}

static rp_status describe_device(struct rp__session *session, rp_device *device,
                                 struct rp__proxy_reply *reply)
{
    const struct rp__server_config *config = session->config;
    const uint64_t objects = config->quota[RP__PROXY_OBJECTS];
    rp_device_info *info = &(rp_device_info){.size = sizeof(*info)};
    const rp_status status = rp_device_query(device, info);
    if (status == RP_OK && (info->caps & RP_CAP_MR_IMPORT) == 0)
        return rp_fail(RP_ERR_UNSUPPORTED, "%s cannot work on another process's memory",
                       info->name);
    info->max_message_size = at_most(info->max_message_size, config->max_message);
    info->max_pds = at_most(info->max_pds, objects);
    info->max_cqs = at_most(info->max_cqs, RP__MIN(objects, RP__PROXY_CQS_MAX));
    info->max_qps = at_most(info->max_qps, objects);
    info->max_srqs = at_most(info->max_srqs, objects);
    info->max_ahs = at_most(info->max_ahs, objects);
    session->max_message = info->max_message_size;
    session->caps = info->caps;
    if (session->revision == 0)
        info->caps &= RP__PROXY_CAPS_OF_REVISION_0;
    info->size = sizeof(reply->device.info);
    memcpy(reply->device.info, info, sizeof(reply->device.info));
    reply->device.max_read_sge = info->max_read_sge;
    reply->device.cq_vectors = info->cq_vectors;
    reply->number = RP__PROXY_REVISION;
    return status;
}

static rp_status set_up(struct rp__session *session, rp_device *device,
                        struct rp__proxy_reply *reply)
{
    RP__TRY(describe_device(session, device, reply));
    RP__TRY(rp__memory_share(session, &session->rings, sizeof(struct rp__proxy_shared), reply));
    RP__TRY(rp__watch_events(session, device));
    const struct rp__link *link = session->socket->link;
    session->shared = (struct rp__proxy_shared *)(void *)session->rings.segment.base;
    session->posts = rp__ring_reader(&session->shared->posts);
    session->completions = rp__ring_writer(&session->shared->completions, NULL);
    if (!link->memory->coherent)
        session->completions.flush = link->memory->flush;
    reply->device.staging = session->config->staging;
    return RP_OK;
}

static rp_status serve_open(struct rp__session *session, struct served_object *object,
                            const struct rp__proxy_call *call, struct rp__proxy_reply *reply)
{
    (void)object;
    const struct rp__server_config *config = session->config;
    char name[RP_NAME_MAX];
    snprintf(name, sizeof(name), "%.*s", RP_NAME_MAX - 1, call->device);
    if (session->device != NULL)
        return rp_fail(RP_ERR_STATE, "this client has a device already");
    if (!rp__server_config_serves(config, name))
        return rp_fail(RP_ERR_NO_DEVICE, "the daemon does not serve \"%s\"; it serves %s", name,
                       config->devices[0] != '\0' ? config->devices : "its host's own devices");
    rp_device *device = NULL;
    RP__TRY(rp_device_open(name, NULL, &device));
    session->revision = call->number;
    const rp_status status = set_up(session, device, reply);
    if (status != RP_OK) {
        rp__memory_free(session, &session->rings);
        rp_device_close(device);
        return status;
    }
    session->device = device;
    rp__server_enrol(session, name);
    RP_LOG(RP_LOG_INFO, "client %u (uid %u, pid %d, node %u) opened %s", session->id,
           session->socket->uid, session->socket->pid, session->socket->node, name);
    return RP_OK;
}

static rp_status serve_port(struct rp__session *session, struct served_object *object,
                            const struct rp__proxy_call *call, struct rp__proxy_reply *reply)
{
    (void)object;
    rp_gid_type type = RP_GID_SOFTWARE;
    uint16_t pkey = 0;
    rp_status status;
    if (call->op == RP__PROXY_PORT_GID) {
        status = rp_port_gid(session->device, call->port, call->number, &reply->gid, &type);
        reply->number = type;
    } else if (call->op == RP__PROXY_PORT_PKEY) {
        status = rp_port_pkey(session->device, call->port, call->number, &pkey);
        reply->number = pkey;
    } else {
        reply->port.size = sizeof(reply->port);
        status = rp_port_query(session->device, call->port, &reply->port);
    }
    return status;
}

static rp_status release_region(struct served_object *region)
{
    if (region->mr.real == NULL)
        return RP_OK;
    const rp_status status = rp_mr_destroy(region->mr.real);
    if (status == RP_OK)
        region->mr.memory->memory.regions--;
    return status;
}

/* What the object stands for may never have been made. */
static rp_status release_real(struct rp__session *session, struct served_object *object)
{
    switch (object->kind) {
    case RP__PROXY_REQUEST:
        if (object->request != NULL)
            rp_reject(object->request, NULL, 0);
        return RP_OK;
    case RP__PROXY_LISTENER:
        return rp_listener_destroy(object->listener);
    case RP__PROXY_QP:
        return rp__qp_release(session, object);
    case RP__PROXY_AH:
        return rp_ah_destroy(object->ah);
    case RP__PROXY_SRQ:
        return rp_srq_destroy(object->srq);
    case RP__PROXY_CQ:
        return rp__cq_release(session, object);
    case RP__PROXY_MR:
        return release_region(object);
    case RP__PROXY_MEMORY:
        if (object->memory.regions != 0)
            return rp_fail(RP_ERR_BUSY, "regions are still bound to this memory");
        rp__memory_free(session, &object->memory);
        return RP_OK;
    default:
        return rp_pd_destroy(object->pd);
    }
}

/* The watch goes first: destroying the real object closes the descriptor, and another thread may
 * reuse its number at once. */
static rp_status release(struct rp__session *session, struct served_object *object)
{
    const bool watched = object->watch.ready != NULL;
    if (watched)
        rp__loop_unwatch(session->loop, &object->watch);
    const rp_status status = release_real(session, object);
    if (status == RP_OK)
        rp__object_remove(session, object);
    else if (watched &&
             rp__loop_watch(session->loop, &object->watch, object->watched_events) != RP_OK)
        rp__session_drop(session, "%s", rp_last_error());
    return status;
}

/* A stopped peer can keep a region busy for as long as it likes. */
static bool release_with_retries(struct rp__session *session, struct served_object *object)
{
    rp_status status;
    while ((status = release(session, object)) == RP_ERR_BUSY && !atomic_load(&session->stopping))
        rp__pause(RELEASE_RETRY_NS);
    if (status != RP_OK)
        RP_LOG(RP_LOG_ERROR, "client %u: %s", session->id, rp_last_error());
    return status == RP_OK;
}

bool rp__release_all(struct rp__session *session)
{
    for (enum rp__proxy_kind kind = 0; kind < RP__PROXY_KIND_COUNT; kind++) {
        struct rp__handles *table = &session->tables[kind];
        for (uint32_t i = 0; i < table->used; i++) {
            struct served_object *object = rp__handles_at(table, i);
            if (object != NULL && !release_with_retries(session, object))
                return false;
        }
        rp__handles_destroy(table);
    }
    return true;
}

static rp_status serve_destroy(struct rp__session *session, struct served_object *object,
                               const struct rp__proxy_call *call, struct rp__proxy_reply *reply)
{
    (void)reply;
    if (call->number >= RP__PROXY_KIND_COUNT)
        return rp_fail(RP_ERR_INVALID, "%u is not a kind of object", call->number);
    object = rp__find(session, (enum rp__proxy_kind)call->number, call->handle);
    if (object == NULL)
        return RP_ERR_INVALID;
    /* A client that kept the descriptor would otherwise keep pages that the daemon paid for. */
    if (object->kind == RP__PROXY_MEMORY && object->memory.shared && object->memory.regions == 0 &&
        session->socket->link->memory->coherent)
        rp__segment_discard(&object->memory.segment, 0, object->memory.segment.size);
    return release(session, object);
}

static const struct {
    rp__handler *serve;
    enum rp__proxy_kind kind;    /* of the object that the call names */
    enum rp__proxy_kind creates; /* read only if the handler has put a handle in the reply */
} calls[RP__PROXY_OP_COUNT] = {
    [RP__PROXY_LIST] = {serve_list, NO_OBJECT, NO_OBJECT},
    [RP__PROXY_STAT] = {rp__serve_stat, NO_OBJECT, NO_OBJECT},
    [RP__PROXY_OPEN] = {serve_open, NO_OBJECT, NO_OBJECT},
    [RP__PROXY_PORT_QUERY] = {serve_port, NO_OBJECT, NO_OBJECT},
    [RP__PROXY_PORT_GID] = {serve_port, NO_OBJECT, NO_OBJECT},
    [RP__PROXY_PORT_PKEY] = {serve_port, NO_OBJECT, NO_OBJECT},
    [RP__PROXY_DESTROY] = {serve_destroy, NO_OBJECT, NO_OBJECT},
    [RP__PROXY_PD_CREATE] = {rp__serve_pd_create, NO_OBJECT, RP__PROXY_PD},
    [RP__PROXY_MEMORY_CREATE] = {rp__serve_memory_create, NO_OBJECT, RP__PROXY_MEMORY},
    [RP__PROXY_MEMORY_ADOPT] = {rp__serve_memory_adopt, NO_OBJECT, NO_OBJECT},
    [RP__PROXY_MR_CREATE] = {rp__serve_mr_create, RP__PROXY_PD, RP__PROXY_MR},
    [RP__PROXY_CQ_CREATE] = {rp__serve_cq_create, NO_OBJECT, RP__PROXY_CQ},
    [RP__PROXY_CQ_RESIZE] = {rp__serve_cq_resize, RP__PROXY_CQ, NO_OBJECT},
    [RP__PROXY_CQ_SOLICIT] = {rp__serve_cq_solicit, RP__PROXY_CQ, NO_OBJECT},
    [RP__PROXY_CQ_COLLECT] = {rp__serve_cq_collect, NO_OBJECT, NO_OBJECT},
    [RP__PROXY_QP_CREATE] = {rp__serve_qp_create, RP__PROXY_PD, RP__PROXY_QP},
    [RP__PROXY_QP_MODIFY] = {rp__serve_qp_modify, RP__PROXY_QP, NO_OBJECT},
    [RP__PROXY_QP_QUERY] = {rp__serve_qp_query, RP__PROXY_QP, NO_OBJECT},
    [RP__PROXY_QP_DRAIN] = {rp__serve_qp_drain, RP__PROXY_QP, NO_OBJECT},
    [RP__PROXY_SRQ_CREATE] = {rp__serve_srq_create, RP__PROXY_PD, RP__PROXY_SRQ},
    [RP__PROXY_SRQ_ARM] = {rp__serve_srq_arm, RP__PROXY_SRQ, NO_OBJECT},
    [RP__PROXY_SRQ_QUERY] = {rp__serve_srq_query, RP__PROXY_SRQ, NO_OBJECT},
    [RP__PROXY_AH_CREATE] = {rp__serve_ah_create, RP__PROXY_PD, RP__PROXY_AH},
    [RP__PROXY_AH_REPLY] = {rp__serve_ah_reply, NO_OBJECT, NO_OBJECT},
    [RP__PROXY_MULTICAST_ATTACH] = {rp__serve_multicast_attach, RP__PROXY_QP, NO_OBJECT},
    [RP__PROXY_MULTICAST_DETACH] = {rp__serve_multicast_detach, RP__PROXY_QP, NO_OBJECT},
    [RP__PROXY_LISTEN] = {rp__serve_listen, NO_OBJECT, RP__PROXY_LISTENER},
    [RP__PROXY_CONNECT] = {rp__serve_connect, RP__PROXY_QP, NO_OBJECT},
    [RP__PROXY_ACCEPT] = {rp__serve_accept, RP__PROXY_QP, NO_OBJECT},
    [RP__PROXY_REJECT] = {rp__serve_reject, RP__PROXY_REQUEST, NO_OBJECT},
    [RP__PROXY_DISCONNECT] = {rp__serve_disconnect, RP__PROXY_QP, NO_OBJECT},
    [RP__PROXY_CONFIRM] = {rp__serve_confirm, RP__PROXY_QP, NO_OBJECT},
};

static rp_status dispatch(struct rp__session *session, const struct rp__proxy_call *call,
                          struct rp__proxy_reply *reply)
{
    const enum rp__proxy_kind kind = calls[call->op].kind;
    struct served_object *object = NULL;
    if (kind != NO_OBJECT) {
        object = rp__find(session, kind, call->handle);
        if (object == NULL)
            return RP_ERR_INVALID;
        if (kind == RP__PROXY_QP)
            rp__forward_all_events(session); /* under the serial that they belong to */
        object->serial = call->serial;
    }
    const rp_status status = calls[call->op].serve(session, object, call, reply);
    if (status != RP_OK && reply->handle != 0)
        release(session, rp__find(session, calls[call->op].creates, reply->handle));
    return status;
}

void rp__serve_call(struct rp__session *session, const struct rp__proxy_call *call)
{
    if (call->op >= RP__PROXY_OP_COUNT || (call->op > RP__PROXY_OPEN && session->device == NULL)) {
        rp__session_drop(session, "the client made call %u, which is unknown or too early",
                         call->op);
        return;
    }
    rp__count(&session->counters[RP__PROXY_COUNT_CALLS], 1);
    if (session->device != NULL)
        rp__forward_all_posts(session);
    if (session->ended)
        return;
    /* Padding too, since it would show the client this thread's stack. */
    struct rp__proxy_reply reply;
    memset(&reply, 0, sizeof(reply));
    session->reply_fd = -1;
    const rp_status status = dispatch(session, call, &reply);
    if (status == RP_OK) {
        rp__session_send(session, RP__PROXY_REPLY, &reply, sizeof(reply), session->reply_fd);
    } else {
        const struct rp__proxy_failure failure = rp__failure_of(status);
        rp__session_send(session, RP__PROXY_FAILURE, &failure, sizeof(failure), -1);
    }
}
