/* Asking the daemon about itself and its clients. */
#include <stdio.h>

#include "base/api.h"
#include "base/sleep.h"
#include "core/settings.h"
#include "log/log.h"
#include "proxy/protocol/control.h"

#define COUNTER_NAME(id, name) name,

static const char *const counter_names[] = {RP__PROXY_COUNTER_LIST(COUNTER_NAME)};

static const char *const resource_names[RP__PROXY_RESOURCE_COUNT] = {
    [RP__PROXY_BYTES] = "memory",
    [RP__PROXY_OBJECTS] = "objects",
    [RP__PROXY_CONNECTIONS] = "connections",
    [RP__PROXY_DESCRIPTORS] = "descriptors",
};

static const char *const kind_names[RP__PROXY_KIND_COUNT] = {
    [RP__PROXY_REQUEST] = "requests", [RP__PROXY_LISTENER] = "listeners", [RP__PROXY_QP] = "qps",
    [RP__PROXY_AH] = "ahs",           [RP__PROXY_SRQ] = "srqs",           [RP__PROXY_CQ] = "cqs",
    [RP__PROXY_MR] = "mrs",           [RP__PROXY_MEMORY] = "memfds",      [RP__PROXY_PD] = "pds",
};

static void add(rp_proxy_entry *entry, const char *prefix, const char *name, uint64_t value)
{
    rp_counter *counter = &entry->counters[entry->counter_count++];
    snprintf(counter->name, sizeof(counter->name), "%s%s", prefix, name);
    counter->value = value;
}

static void add_all(rp_proxy_entry *entry, const char *prefix, const char *const *names,
                    const uint64_t *values, size_t count)
{
    for (size_t i = 0; i < count; i++)
        add(entry, prefix, names[i], values[i]);
}

static void describe_daemon(const struct rp__control *control,
                            const struct rp__proxy_daemon_record *daemon, rp_proxy_entry *entry)
{
    *entry = (rp_proxy_entry){
        .pid = daemon->pid, .node = -1, .uid = control->socket->uid, .gid = control->socket->gid};
    if (!control->socket->has_credentials)
        entry->node = (int32_t)control->socket->node;
    add(entry, "", "age_s", daemon->uptime_s);
    add(entry, "", "workers", daemon->workers);
    add(entry, "", "clients_now", daemon->clients);
    add(entry, "", "clients_served", daemon->served);
    add(entry, "", "clients_refused", daemon->refused);
    add(entry, "", "clients_dropped", daemon->dropped);
    add_all(entry, "quota_", resource_names, daemon->quota, RP__PROXY_RESOURCE_COUNT);
}

static void describe_client(const struct rp__proxy_client_record *client, rp_proxy_entry *entry)
{
    *entry = (rp_proxy_entry){.id = client->id,
                              .pid = client->pid,
                              .node = client->has_credentials ? -1 : (int32_t)client->node,
                              .uid = client->uid,
                              .gid = client->gid};
    snprintf(entry->device, sizeof(entry->device), "%.*s", RP_NAME_MAX - 1, client->device);
    add(entry, "", "age_s", client->age_s);
    add(entry, "", "worker", client->worker);
    add_all(entry, "", resource_names, client->used, RP__PROXY_RESOURCE_COUNT);
    add_all(entry, "", kind_names, client->objects, RP__PROXY_KIND_COUNT);
    add_all(entry, "", counter_names, client->counters, RP__PROXY_COUNTER_COUNT);
}

static int ask(struct rp__control *control, rp_proxy_entry *entries, int max)
{
    struct rp__proxy_call call;
    struct rp__proxy_reply reply;
    rp__proxy_prepare(&call, RP__PROXY_STAT, 0);
    for (int count = 1;; count++) {
        RP__TRY(rp__control_explain(control, rp__control_call(control, &call, -1, &reply)));
        if (count == 1 && max > 0)
            describe_daemon(control, &reply.stat.daemon, entries);
        if (reply.stat.client.id <= call.number)
            return count;
        if (count < max)
            describe_client(&reply.stat.client, &entries[count]);
        call.number = reply.stat.client.id;
    }
}

static int stat_daemon(rp_proxy_entry *entries, int max)
{
    if (max < 0)
        return rp_fail(RP_ERR_INVALID, "cannot list into %d entries", max);
    if (max > 0)
        RP__REQUIRE(entries);
    struct rp__control control;
    RP__TRY(rp__settings_load());
    RP__TRY(rp__control_open(&control));
    const int count = ask(&control, entries, max);
    rp__control_close(&control);
    return count;
}

int rp_proxy_stat(rp_proxy_entry *entries, int max)
{
    rp__log_start();
    rp__cancel_defer();
    const int count = RP__TRACED(stat_daemon(entries, max));
    rp__cancel_allow();
    return count;
}
