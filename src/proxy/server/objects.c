#include "proxy/server/objects.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* What a session and its open device take before the client has made anything. */
#define SESSION_DESCRIPTORS 16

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

static _Atomic uint64_t descriptors_held; /* by all clients */

static rp_status take_descriptors(uint64_t count, uint64_t limit)
{
    if (atomic_fetch_add(&descriptors_held, count) + count <= limit)
        return RP_OK;
    atomic_fetch_sub(&descriptors_held, count);
    return rp_fail(RP_ERR_NO_RESOURCES,
                   "the daemon's clients hold the %" PRIu64 " descriptors that it can spare; raise "
                   "its RLIMIT_NOFILE and vm.max_map_count",
                   limit);
}

rp_status rp__charge_session(const struct rp__server_config *config)
{
    return take_descriptors(SESSION_DESCRIPTORS, config->descriptors);
}

void rp__refund_session(void)
{
    atomic_fetch_sub(&descriptors_held, SESSION_DESCRIPTORS);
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
    const struct rp__server_config *config = session->config;
    const uint64_t used = atomic_load(&session->used[resource]);
    if (more > config->quota[resource] - used)
        return over_quota(resource, used, more, config->quota[resource]);
    /* Objects leave an eighth for admitting clients, so that `rdmaproxy stat` still gets in. */
    return resource != RP__PROXY_DESCRIPTORS
               ? RP_OK
               : take_descriptors(more, config->descriptors - config->descriptors / 8);
}

rp_status rp__recharge(struct rp__session *session, struct served_object *object,
                       enum rp__proxy_resource resource, uint64_t amount)
{
    const uint64_t before = object->cost[resource];
    if (amount > before) {
        const rp_status status = charge(session, resource, amount - before);
        if (status != RP_OK) {
            rp__count(&session->counters[RP__PROXY_COUNT_REFUSALS], 1);
            return status;
        }
    } else if (resource == RP__PROXY_DESCRIPTORS) {
        atomic_fetch_sub(&descriptors_held, before - amount);
    }
    rp__count(&session->used[resource], amount - before);
    object->cost[resource] = amount;
    return RP_OK;
}

static void refund_and_free(struct rp__session *session, struct served_object *object)
{
    for (enum rp__proxy_resource resource = 0; resource < RP__PROXY_RESOURCE_COUNT; resource++)
        rp__recharge(session, object, resource, 0);
    free(object);
}

rp_status rp__object_add(struct rp__session *session, enum rp__proxy_kind kind, uint64_t bytes,
                         uint32_t *handle, struct served_object **added)
{
    struct served_object *object = calloc(1, sizeof(*object));
    if (object == NULL) {
        rp__fail_errno(ENOMEM, "the daemon cannot make a %s", kinds[kind].name);
        return RP_ERR_NO_MEMORY;
    }
    object->kind = kind;
    object->session = session;
    const uint64_t cost[RP__PROXY_RESOURCE_COUNT] = {
        [RP__PROXY_BYTES] = bytes,
        /* A client sees memory and its region as one object, and descriptors bound their number. */
        [RP__PROXY_OBJECTS] = kind != RP__PROXY_MEMORY,
        [RP__PROXY_CONNECTIONS] = kinds[kind].connections,
        [RP__PROXY_DESCRIPTORS] = kinds[kind].descriptors,
    };
    rp_status status = RP_OK;
    for (enum rp__proxy_resource i = 0; i < RP__PROXY_RESOURCE_COUNT && status == RP_OK; i++)
        status = rp__recharge(session, object, i, cost[i]);
    if (status == RP_OK)
        status = rp__handles_add(&session->tables[kind], object, &object->handle);
    if (status != RP_OK) {
        refund_and_free(session, object);
        return status;
    }
    rp__count(&session->object_count[kind], 1);
    *handle = object->handle;
    *added = object;
    return RP_OK;
}

void rp__object_remove(struct rp__session *session, struct served_object *object)
{
    rp__handles_remove(&session->tables[object->kind], object->handle);
    rp__count(&session->object_count[object->kind], UINT64_MAX);
    refund_and_free(session, object);
}

void rp__notice_init(struct rp__proxy_notice *notice, enum rp__proxy_topic topic,
                     const struct served_object *object)
{
    memset(notice, 0, sizeof(*notice));
    notice->topic = topic;
    if (object != NULL) {
        notice->handle = object->handle;
        notice->serial = object->serial;
    }
}

struct served_object *rp__find(struct rp__session *session, enum rp__proxy_kind kind,
                               uint32_t handle)
{
    struct served_object *object = rp__handles_find(&session->tables[kind], handle);
    if (object == NULL)
        rp_fail(RP_ERR_INVALID, "this client has no %s with handle %#x", kinds[kind].name, handle);
    return object;
}
