/* A client's objects: their handles, their quotas and their release. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "base/error.h"
#include "proxy/server/session.h"

/* What a session and its open device take before the client has made anything. */
#define SESSION_DESCRIPTORS 16
#define RELEASE_RETRY_NS (100 * RP__NS_PER_MS)

static const struct {
    const char *name;
    uint8_t descriptors; /* the most that a device keeps for one */
    uint8_t connections;
} kinds[RP__PROXY_KIND_COUNT] = {
    [RP__PROXY_REQUEST] = {"request", 0, 1}, [RP__PROXY_LISTENER] = {"listener", 3, 1},
    [RP__PROXY_QP] = {"QP", 0, 0},           [RP__PROXY_AH] = {"address handle", 0, 0},
    [RP__PROXY_SRQ] = {"SRQ", 0, 0},         [RP__PROXY_CQ] = {"CQ", 2, 0},
    [RP__PROXY_MR] = {"region", 1, 0},       [RP__PROXY_MEMORY] = {"memory", 1, 0},
    [RP__PROXY_PD] = {"PD", 0, 0},
};

static rp_status take_descriptors(struct rp__server *server, uint64_t count, uint64_t limit)
{
    if (atomic_fetch_add(&server->descriptors, count) + count <= limit)
        return RP_OK;
    atomic_fetch_sub(&server->descriptors, count);
    return rp_fail(RP_ERR_NO_RESOURCES,
                   "the daemon's clients hold the %" PRIu64 " descriptors that it can spare; raise "
                   "its RLIMIT_NOFILE and vm.max_map_count",
                   limit);
}

rp_status rp__charge_session(struct rp__server *server)
{
    return take_descriptors(server, SESSION_DESCRIPTORS, server->config.descriptors);
}

void rp__refund_session(struct rp__server *server)
{
    atomic_fetch_sub(&server->descriptors, SESSION_DESCRIPTORS);
}

static rp_status over_quota(enum rp__proxy_resource resource, uint64_t used, uint64_t more,
                            uint64_t quota)
{
    static const char *const cures[RP__PROXY_RESOURCE_COUNT] = {
        [RP__PROXY_OBJECTS] = "objects; raise the daemon's client_objects",
        [RP__PROXY_CONNECTIONS] = "connections; raise the daemon's client_connections",
        [RP__PROXY_DESCRIPTORS] = "descriptors, which regions, CQs and listeners take; use fewer "
                                  "and larger regions, or raise the daemon's RLIMIT_NOFILE",
    };
    if (resource == RP__PROXY_BYTES)
        return rp_fail(RP_ERR_NO_RESOURCES,
                       "cannot have %s more: this client holds %s, and its quota is %s; raise the "
                       "daemon's client_memory",
                       rp__size_text(more).text, rp__size_text(used).text,
                       rp__size_text(quota).text);
    return rp_fail(RP_ERR_NO_RESOURCES, "this client has reached its quota of %" PRIu64 " %s",
                   quota, cures[resource]);
}

static rp_status charge(struct rp__session *session, enum rp__proxy_resource resource,
                        uint64_t more)
{
    const struct rp__server_config *config = &session->server->config;
    const uint64_t used = atomic_load(&session->used[resource]);
    if (more > config->quota[resource] - used)
        return over_quota(resource, used, more, config->quota[resource]);
    /* Objects leave an eighth for admitting clients, so that `rdmaproxy stat` still gets in. */
    return resource != RP__PROXY_DESCRIPTORS
               ? RP_OK
               : take_descriptors(session->server, more,
                                  config->descriptors - config->descriptors / 8);
}

rp_status rp__recharge(struct rp__session *session, struct rp__held *object,
                       enum rp__proxy_resource resource, uint64_t amount)
{
    const uint64_t before = object->cost.of[resource];
    if (amount > before) {
        const rp_status status = charge(session, resource, amount - before);
        if (status != RP_OK) {
            rp__count(&session->counters[RP__PROXY_COUNT_REFUSALS], 1);
            return status;
        }
    } else if (resource == RP__PROXY_DESCRIPTORS) {
        atomic_fetch_sub(&session->server->descriptors, before - amount);
    }
    rp__count(&session->used[resource], amount - before);
    object->cost.of[resource] = amount;
    return RP_OK;
}

static void refund_and_free(struct rp__session *session, struct rp__held *object)
{
    for (enum rp__proxy_resource resource = 0; resource < RP__PROXY_RESOURCE_COUNT; resource++)
        rp__recharge(session, object, resource, 0);
    free(object);
}

rp_status rp__hold(struct rp__session *session, enum rp__proxy_kind kind, uint64_t bytes,
                   struct rp__held **held)
{
    struct rp__held *object = calloc(1, sizeof(*object));
    if (object == NULL) {
        rp__fail_errno(ENOMEM, "the daemon cannot make a %s", kinds[kind].name);
        return RP_ERR_NO_MEMORY;
    }
    object->kind = kind;
    const struct rp__cost cost = {{
        [RP__PROXY_BYTES] = bytes,
        /* A client sees memory and its region as one object, and descriptors bound their number. */
        [RP__PROXY_OBJECTS] = kind != RP__PROXY_MEMORY,
        [RP__PROXY_CONNECTIONS] = kinds[kind].connections,
        [RP__PROXY_DESCRIPTORS] = kinds[kind].descriptors,
    }};
    rp_status status = RP_OK;
    for (enum rp__proxy_resource i = 0; i < RP__PROXY_RESOURCE_COUNT && status == RP_OK; i++)
        status = rp__recharge(session, object, i, cost.of[i]);
    if (status == RP_OK)
        status = rp__handles_add(&session->tables[kind], object, &object->handle);
    if (status != RP_OK) {
        refund_and_free(session, object);
        return status;
    }
    rp__count(&session->object_count[kind], 1);
    *held = object;
    return RP_OK;
}

struct rp__held *rp__find(struct rp__session *session, enum rp__proxy_kind kind, uint32_t handle)
{
    struct rp__held *object = rp__handles_find(&session->tables[kind], handle);
    if (object == NULL)
        rp_fail(RP_ERR_INVALID, "this client has no %s with handle %#x", kinds[kind].name, handle);
    return object;
}

static rp_status release_region(struct rp__held *region)
{
    if (region->mr.real == NULL)
        return RP_OK;
    const rp_status status = rp_mr_destroy(region->mr.real);
    if (status == RP_OK)
        region->mr.memory->memory.regions--;
    return status;
}

/* What the object stands for may never have been made. */
static rp_status release_real(struct rp__session *session, struct rp__held *object)
{
    switch (object->kind) {
    case RP__PROXY_REQUEST:
        if (object->request != NULL)
            rp_reject(object->request, NULL, 0);
        return RP_OK;
    case RP__PROXY_LISTENER:
        if (object->listener != NULL)
            rp__session_unwatch(session, rp_listener_fd(object->listener));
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

rp_status rp__release(struct rp__session *session, struct rp__held *object)
{
    const rp_status status = release_real(session, object);
    if (status != RP_OK)
        return status;
    rp__handles_remove(&session->tables[object->kind], object->handle);
    rp__count(&session->object_count[object->kind], UINT64_MAX);
    refund_and_free(session, object);
    return RP_OK;
}

rp_status rp__conclude(struct rp__session *session, struct rp__held *object, rp_status status,
                       struct rp__proxy_reply *reply)
{
    if (status == RP_OK)
        reply->handle = object->handle;
    else
        rp__release(session, object);
    return status;
}

/* A stopped peer can keep a region busy for as long as it likes. */
static bool release_patiently(struct rp__session *session, struct rp__held *object)
{
    rp_status status;
    while ((status = rp__release(session, object)) == RP_ERR_BUSY &&
           !atomic_load(&session->server->stopping)) {
        const struct timespec pause = rp__timespec(RELEASE_RETRY_NS);
        nanosleep(&pause, NULL);
    }
    if (status != RP_OK)
        RP_LOG(RP_LOG_ERROR, "client %u: %s", session->id, rp_last_error());
    return status == RP_OK;
}

bool rp__release_all(struct rp__session *session)
{
    for (enum rp__proxy_kind kind = 0; kind < RP__PROXY_KIND_COUNT; kind++) {
        struct rp__handles *table = &session->tables[kind];
        for (uint32_t i = 0; i < table->used; i++) {
            if (table->slots[i].item != NULL && !release_patiently(session, table->slots[i].item))
                return false;
        }
        rp__handles_destroy(table);
    }
    return true;
}
